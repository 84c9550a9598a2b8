"""The published DoTime suites: where they are, and what their shards must hash to."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from dotime.errors import unknown


@dataclass(frozen=True)
class SuiteMetadata:
    name: str
    version: str
    zenodo_record_id: str
    doi: str
    description: str
    n_episodes: int
    structures: tuple[str, ...] = ()
    license: str = "CC-BY-4.0"
    hf_repo_id: str = ""
    query_time_encoding: str | None = None

    @property
    def zenodo_files_url(self) -> str:
        return f"https://zenodo.org/api/records/{self.zenodo_record_id}"


@dataclass(frozen=True)
class Release:
    """One published version of a suite."""

    name: str
    version: str
    description: str
    doi: str
    hf_repo_id: str
    query_time_encoding: str
    zenodo_record_id: str
    n_episodes: int
    shard_md5: dict[str, str]

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"

    def has_shards(self, md5s: Iterable[str | None]) -> bool:
        return list(md5s) == list(self.shard_md5.values())


@cache
def releases() -> dict[str, dict[str, Release]]:
    """By name and version, newest version first."""
    published = json.loads(Path(__file__).with_name("published.json").read_bytes())
    found: dict[str, dict[str, Release]] = {}
    for name, suite in published.items():
        found[name] = {
            version: Release(name, version, **suite, **facts)
            for version, facts in suite.pop("versions").items()
        }
    return found


def available_suites() -> list[str]:
    """The names of the published suites."""
    return sorted(releases())


def find_release(name: str, version: str = "latest") -> Release | None:
    versions = releases().get(name, {})
    return next(iter(versions.values()), None) if version == "latest" else versions.get(version)


def release_in(folder_name: str) -> Release | None:
    """The release that a cache folder of this name is kept for, in any letter case."""
    published = (release for versions in releases().values() for release in versions.values())
    return next(
        (r for r in published if f"{r.name}-{r.version}".lower() == folder_name.lower()), None
    )


def get_release(name: str, version: str = "latest") -> Release:
    if name not in releases():
        raise unknown("published suite", name, available_suites())
    if release := find_release(name, version):
        return release
    raise unknown(f"{name} version", version, releases()[name])
