"""The list of published DoTime suites, with their Zenodo records and their shards' checksums."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from dotime.errors import NotFoundError, unknown
from dotime.files import atomic_file
from dotime.format.manifest import Manifest

AUTHORS = "Dennis Thumm, Billy Tim Anthony and Ying Chen"
DOWNLOADS = ".downloads"  # the cache's folder for unfinished downloads
PROVENANCE = "zenodo-record.json"  # marks a version that is newer than this registry


@dataclass(frozen=True)
class SuiteMetadata:
    """What a suite is called, where it was published and how large it is.

    Attributes:
        name: The suite's name.
        version: Its version.
        zenodo_record_id: The id of this version's record on Zenodo, or "" if it is not published.
        doi: The DOI of all its versions, or "".
        description: A one-line description.
        n_episodes: The number of episodes in the whole suite.
        structures: The names of the causal structures that it contains.
        license: The SPDX name of its licence, or "".
        hf_repo_id: Its mirror on Hugging Face, or "".
        prior_versions: Each earlier version, with its Zenodo record.
        prior_n_episodes: Each earlier version, with its number of episodes.
        query_time_encoding: What its episodes' `query_time` means, if that is known.

    Example:
        >>> dotime.load_benchmark("demo").meta.n_episodes
        200
    """

    name: str
    version: str
    zenodo_record_id: str
    doi: str
    description: str
    n_episodes: int
    structures: tuple[str, ...] = ()
    license: str = ""
    hf_repo_id: str = ""
    prior_versions: tuple[tuple[str, str], ...] = ()
    prior_n_episodes: tuple[tuple[str, int], ...] = ()
    query_time_encoding: str | None = None

    def for_version(self, version: str) -> "SuiteMetadata":
        """Return the metadata of another published version of this suite.

        Args:
            version: A version in `prior_versions`. For this object's own version or "latest", the
                result is this object.

        Returns:
            The metadata with that version's number, Zenodo record and count of episodes.

        Raises:
            NotFoundError: There is no such version. It is a ValueError.

        Example:
            >>> meta = SuiteMetadata("a", "2.0", "22", "", "", 9, prior_versions=(("1.0", "11"),))
            >>> meta.for_version("1.0").zenodo_record_id
            '11'
        """
        if version in (self.version, "latest"):
            return self
        records = dict(self.prior_versions)
        if version not in records:
            raise unknown(f"{self.name} version", version, [self.version, *records])
        count = dict(self.prior_n_episodes).get(version, self.n_episodes)
        return replace(self, version=version, zenodo_record_id=records[version], n_episodes=count)

    @property
    def zenodo_files_url(self) -> str:
        """The address of this version's record in Zenodo's API."""
        return f"https://zenodo.org/api/records/{self.zenodo_record_id}"


@dataclass(frozen=True)
class Release:
    """One published version of a suite."""

    name: str
    version: str
    description: str
    doi: str
    hf_repo_id: str
    generator: str
    query_time_encoding: str
    zenodo_record_id: str
    n_episodes: int
    shard_md5: dict[str, str]

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"

    @property
    def is_registered(self) -> bool:
        """Whether the registry lists this release. It does not if only the DOI is known."""
        return find_release(self.name, self.version) is not None

    def has_shards(self, md5s: Iterable[str | None]) -> bool:
        return list(md5s) == list(self.shard_md5.values())


@cache
def releases() -> dict[str, dict[str, Release]]:
    """Return the published releases by name and version, with the newest version first."""
    published = json.loads(Path(__file__).with_name("published.json").read_bytes())
    found: dict[str, dict[str, Release]] = {}
    for name, suite in published.items():
        versions = suite.pop("versions")
        found[name] = {
            version: Release(name, version, **suite, **facts) for version, facts in versions.items()
        }
    return found


def all_releases() -> list[Release]:
    return [release for versions in releases().values() for release in versions.values()]


def version_history(release: Release | None) -> dict[str, Any]:
    """Return the fields of `SuiteMetadata` that list the versions before a suite's newest."""
    prior = list(releases()[release.name].values())[1:] if release else []
    return {
        "prior_versions": tuple((old.version, old.zenodo_record_id) for old in prior),
        "prior_n_episodes": tuple((old.version, old.n_episodes) for old in prior),
    }


def available_suites() -> list[str]:
    """List the published suites.

    Returns:
        Their names, which `load_benchmark` takes.

    Example:
        >>> "dot-Continuous-v1" in dotime.available_suites()
        True
    """
    return sorted(releases())


def find_release(name: str, version: str = "latest") -> Release | None:
    versions = releases().get(name, {})
    return next(iter(versions.values()), None) if version == "latest" else versions.get(version)


def release_claimed(folder: Path, manifest: Manifest) -> Release | None:
    """Find the release that has this suite's name and version. Its shards are not compared."""
    newest = find_release(manifest.name)
    if newest is None or manifest.dotime:
        return None
    registered = find_release(manifest.name, manifest.version)
    if registered:
        return registered
    with suppress(OSError, ValueError, TypeError, KeyError):
        record = json.loads((folder / PROVENANCE).read_bytes())
        if (record["concept_doi"], record["version"]) == (newest.doi, manifest.version):
            return replace(
                newest,
                version=manifest.version,
                hf_repo_id="",
                zenodo_record_id=str(record["id"]),
                n_episodes=int(record["n_episodes"]),
                shard_md5=dict(record["shard_md5"]),
            )
    return None


def record_provenance(folder: Path, release: Release) -> None:
    """Record that a folder holds a version that was found under a published suite's concept DOI.

    The record is stored beside the shards, so it survives `cache clean` and is copied with them.
    """
    record = {
        "concept_doi": get_release(release.name).doi,
        "version": release.version,
        "id": release.zenodo_record_id,
        "n_episodes": release.n_episodes,
        "shard_md5": release.shard_md5,
    }
    content, path = json.dumps(record, indent=2).encode(), folder / PROVENANCE
    if not path.exists() or path.read_bytes() != content:
        with atomic_file(path) as draft:
            draft.write_bytes(content)


def release_in(folder_name: str) -> Release | None:
    """Find the release whose cache folder has this name, ignoring case."""
    wanted = folder_name.lower()
    for release in all_releases():
        if f"{release.name}-{release.version}".lower() == wanted:
            return release
    return None


def get_release(name: str, version: str = "latest") -> Release:
    if name not in releases():
        raise _with_doi_advice(unknown("published suite", name, available_suites()))
    release = find_release(name, version)
    if release is None:
        raise _with_doi_advice(unknown(f"{name} version", version, releases()[name]))
    return release


def _with_doi_advice(error: NotFoundError) -> NotFoundError:
    return NotFoundError(
        f"{error} (for one that this dotime does not list, run `dotime download DOI` "
        "with its Zenodo DOI)"
    )
