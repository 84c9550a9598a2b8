"""Inspect a suite's folder safely while another process may be replacing the suite."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from dotime.errors import DataError
from dotime.files import ends_with, stamp
from dotime.format.manifest import MANIFEST, Manifest, Shard, read_manifest

T = TypeVar("T")

READ_ATTEMPTS = 20


def suite_files(folder: Path, manifest: Manifest) -> list[Path]:
    return [folder / MANIFEST, *(folder / shard.file for shard in manifest.shards)]


def suite_stamps(folder: Path, manifest: Manifest) -> list[list[int]]:
    # Every query calls this, and joining text is several times faster than joining Paths.
    names = [MANIFEST, *(shard.file for shard in manifest.shards)]
    return [stamp(f"{folder}/{name}") for name in names]


def shards_in(folder: Path) -> dict[str, Shard]:
    try:
        return {shard.file: shard for shard in read_manifest(folder).shards}
    except DataError:
        return {}


def read_consistently(folder: Path, read: Callable[[], T]) -> T:
    """Call `read`, and retry if the suite was replaced meanwhile, which can look like damage."""

    def state() -> object:
        shards = shards_in(folder)
        return shards, [stamp(folder / file) for file in (MANIFEST, *shards)]

    for _ in range(READ_ATTEMPTS):
        before = state()
        try:
            result = read()
        except Exception:
            if state() == before:
                raise
        else:
            if state() == before:
                return result
    raise DataError(f"{folder}: the suite kept being replaced while it was read; try again later")


def missing_files(folder: Path) -> list[str]:
    """List the files that are absent or truncated.

    The reference loader downloads straight into the folder, so it can leave such files.
    """

    def look() -> list[str]:
        shards = read_manifest(folder).shards
        return [shard.file for shard in shards if not ends_with(folder / shard.file, b"PAR1")]

    try:
        return read_consistently(folder, look)
    except DataError:
        return [MANIFEST]
