"""Where things live: suites in the cache root, and disposable files below it."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dotime.errors import DataError
from dotime.files import StrPath, atomic_file, ends_with, one_at_a_time, scratch
from dotime.release.manifest import MANIFEST, Manifest, is_suite_folder, read_manifest
from dotime.release.publish import PREVIOUS_SUFFIX, read_steadily, restore_interrupted

DERIVED = ".derived"
DOWNLOADS = ".downloads"
DECODING_VERSION = 1  # raise it whenever the contents of a derived file change


def cache_root(cache_dir: StrPath | None = None) -> Path:
    chosen = cache_dir or os.environ.get("DOTIME_CACHE") or "~/.cache/dotime"
    return Path(chosen).expanduser().resolve()


class Cached(NamedTuple):
    name: str
    version: str
    manifest: Manifest | None  # None if it cannot be read


def cached_suites(root: Path) -> dict[Path, Cached]:
    """By name, and then from oldest to newest. Damaged ones too, so that none is passed over."""
    for previous in root.glob(f".*{PREVIOUS_SUFFIX}"):
        restore_interrupted(root / previous.name[1:].removesuffix(PREVIOUS_SUFFIX))
    found = {}
    for folder in filter(is_suite_folder, root.glob("[!.]*")):
        try:
            manifest = read_manifest(folder)
        except (DataError, OSError):
            if named := re.fullmatch(r"(.+)-([0-9].*)", folder.name):
                found[folder] = Cached(named[1], named[2], None)
        else:
            if folder.name == f"{manifest.name}-{manifest.version}":  # not someone's backup
                found[folder] = Cached(manifest.name, manifest.version, manifest)
    return dict(
        sorted(found.items(), key=lambda item: (item[1].name, version_order(item[1].version)))
    )


def version_order(version: str) -> list[tuple[int, str]]:
    """Numbers compare as numbers, and 1.0rc1 comes before 1.0."""
    parts = re.findall(r"[0-9]+|[^0-9.]+", version)
    return [*((int(part), "") if part.isdecimal() else (-2, part) for part in parts), (-1, "")]


def missing_files(folder: Path) -> list[str]:
    """What is absent or cut short. The reference loader downloads straight into the folder."""

    def look() -> list[str]:
        shards = read_manifest(folder).shards
        return [shard.file for shard in shards if not ends_with(folder / shard.file, b"PAR1")]

    try:
        return read_steadily(folder, look)
    except DataError:
        return [MANIFEST]


def find_derived(root: Path, name: str) -> Path:
    """Where a derived file is, or else where it can be written."""
    path = root / DERIVED / name
    return path if path.exists() else writable_derived(root, name)


def writable_derived(root: Path, name: str) -> Path:
    """In the cache, or in the scratch folder if the cache is read-only."""
    path = root / DERIVED / name
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if os.access(path.parent, os.W_OK):
            return path
    return scratch() / DERIVED / name


def derive(
    root: Path, name: str, build: Callable[[Path], object], is_sound: Callable[[Path], bool]
) -> Path:
    """A derived file, built if there is none that is sound."""
    if is_sound(path := root / DERIVED / name):
        return path
    path = writable_derived(root, name)
    with one_at_a_time(path):
        if not is_sound(path):
            with atomic_file(path) as draft:
                build(draft)
    return path
