"""Finds a suite from a name, name@version, path, URL or suite object."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeAlias

from dotime.errors import DataError, NotFoundError, UsageError, unknown, wrong_kind
from dotime.files import StrPath
from dotime.format.first_release import (
    restore_interrupted,
)
from dotime.format.manifest import MANIFEST
from dotime.format.suite_folder import missing_files
from dotime.places import Folder, Place, StorageOptions, is_url, place_of
from dotime.published.registry import available_suites, get_release, release_in, releases
from dotime.store import cache
from dotime.store.admission import admit
from dotime.suite import on_demand
from dotime.views.selection import Selection


class HasSource(Protocol):
    """Stands for BenchmarkSuite, which cannot be imported here because it imports this module."""

    source: Selection


SuiteLike: TypeAlias = "str | os.PathLike[str] | HasSource"
SuitesLike: TypeAlias = "SuiteLike | Iterable[SuiteLike] | Mapping[str, SuiteLike] | None"


def find_folder(reference: StrPath, root: Path, options: StorageOptions = None) -> Place:
    """Find the folder for a name, name@version, path or URL, without downloading anything."""
    if not isinstance(reference, str) or is_url(reference):
        return folder_at(reference, root, options)
    name, _, version = reference.partition("@")
    folder = find_cached(name, version or "latest", root)
    if folder:
        return Folder(folder)
    if Path(reference).name != reference or Path(reference).exists():
        return folder_at(reference, root, options)
    raise not_cached(name, version or "latest", root)


def find_cached(name: str, version: str, root: Path) -> Path | None:
    if name == on_demand.DEMO and version in ("latest", on_demand.DEMO_VERSION):
        return on_demand.demo_folder(root)
    local = cache.cached_suites(root)
    wanted = (name, version_meant(name, version, local.values()))
    return next((at for at, suite in local.items() if (suite.name, suite.version) == wanted), None)


def version_meant(name: str, version: str, local: Iterable[cache.Cached]) -> str:
    """Resolve "latest" to the newest version that is published or in the cache."""
    if version != "latest" or name == on_demand.DEMO:
        return version
    known = [*releases().get(name, ()), *(suite.version for suite in local if suite.name == name)]
    return max(known, key=cache.version_order, default=version)


def not_cached(name: str, version: str, root: Path) -> NotFoundError:
    local = cache.cached_suites(root).values()
    versions = [suite.version for suite in local if suite.name == name]
    if name in releases():
        release = get_release(name, version)
        other = f", or name the cached {name}@{versions[-1]}" if versions else ""
        return NotFoundError(
            f"{release} is not in the cache at {root}; run: dotime download {release}{other}"
        )
    if versions:
        return unknown(f"{name} version", version, versions)
    return unknown("suite", name, [on_demand.DEMO, *available_suites(), *(s.name for s in local)])


def admit_whole(place: Place, root: Path, *, repair: bool = True) -> Selection:
    """Open a suite. If a downloaded one is damaged, the error says how to fetch it again."""
    try:
        return Selection.whole(admit(place, root, repair=repair))
    except DataError as error:
        folder = place.path
        if folder is None or folder.parent != root:
            raise
        release = release_in(folder.name)
        if release is None:
            raise
        force = "" if missing_files(folder) else " --force"
        raise DataError(f"{error}. To repair it, run: dotime download {release}{force}") from None


def folder_at(reference: StrPath, root: Path, options: StorageOptions = None) -> Place:
    place = place_of(reference, options)
    return Folder(_suite_folder(place.path, root)) if place.path else place


def _suite_folder(path: Path, root: Path) -> Path:
    restore_interrupted(path)
    if not path.exists():
        raise NotFoundError(f"{path}: no such file or folder")
    if path.name == MANIFEST:
        return path.parent
    if path.is_dir() and ((path / MANIFEST).exists() or any(path.glob("shard-*.parquet"))):
        return path
    return on_demand.unzipped_suite(path, root) or on_demand.converted_folder(path, root)


def source_of(suite: SuiteLike, root: Path, options: StorageOptions = None) -> Selection:
    if isinstance(suite, str | os.PathLike):
        return admit_whole(find_folder(suite, root, options), root)
    if not isinstance(getattr(suite, "source", None), Selection):
        raise UsageError(f"expected a suite, its name or its path, not {type(suite).__name__}")
    return suite.source


def is_one_suite(suites: object) -> bool:
    """Return whether this names or is a single suite, rather than a collection of them."""
    return isinstance(suites, str | os.PathLike) or hasattr(suites, "source")


def sources_of(suites: SuitesLike, root: Path, options: StorageOptions = None) -> list[Selection]:
    """Open the suites of one query, and give each a distinct label."""
    if suites is None:
        return _all_cached(root)
    if is_one_suite(suites):
        return [source_of(suites, root, options)]  # type: ignore[arg-type]
    if isinstance(suites, Mapping):
        sources = [
            replace(source_of(suite, root, options), label=key) for key, suite in suites.items()
        ]
    elif isinstance(suites, Iterable):
        sources = _labelled([source_of(suite, root, options) for suite in suites])
    else:
        raise wrong_kind("suites", "a suite, its name or its path, or a list of those", suites)
    if not sources:
        raise UsageError("suites is empty; name at least one, or pass None for all in the cache")
    return sources


def _all_cached(root: Path) -> list[Selection]:
    """Open the newest cached version of each suite.

    It is labelled name@version if a newer version is published, since the bare name means that one.
    """
    newest = {suite.name: (at, suite) for at, suite in cache.cached_suites(root).items()}
    if not newest:
        raise NotFoundError(
            f"there is no suite in the cache at {root}. Run `dotime download NAME` "
            "(`dotime list` has the names) or `dotime convert FILES`, or name the built-in "
            "suite: --suite demo, or suites='demo'"
        )
    sources = []
    for name, (folder, suite) in newest.items():
        is_meant = version_meant(name, "latest", [suite]) == suite.version
        label = name if is_meant else f"{name}@{suite.version}"
        sources.append(replace(source_of(folder, root), label=label))
    return sources


def _labelled(sources: list[Selection]) -> list[Selection]:
    versions = Counter(name for name, _ in {(s.label, s.stored.manifest.version) for s in sources})
    labelled: dict[str, Selection] = {}
    for source in sources:
        if versions[source.label] > 1:
            source = replace(source, label=f"{source.label}@{source.stored.manifest.version}")
        other = labelled.setdefault(source.label, source)
        if (other.key, other.episodes) != (source.key, source.episodes):
            raise UsageError(
                f"two suites or selections would both be called {source.label!r}; save one under "
                "another name, or label them in a dict, as in suites={'a': ..., 'b': ...}"
            )
    return list(labelled.values())
