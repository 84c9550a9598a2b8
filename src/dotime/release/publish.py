"""Putting a finished suite folder in place, so that nobody sees half of it."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from dotime.errors import DataError, UsageError
from dotime.files import discard
from dotime.release.manifest import MANIFEST, read_manifest

PREVIOUS_SUFFIX = ".dotime-previous"


def check_destination(destination: Path, *, overwrite: bool) -> None:
    restore_interrupted(destination)
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    try:
        read_manifest(destination)
    except DataError:
        raise UsageError(f"{destination} exists and is not a suite; choose another path") from None
    if not overwrite:
        raise UsageError(
            f"{destination} already holds a suite; replace it with --overwrite (overwrite=True)"
        )


def publish(staged: Path, destination: Path, *, replace: bool) -> None:
    """Move `staged` to `destination`. Other files beside a replaced suite are kept."""
    previous = previous_copy(destination)
    if replace and destination.is_dir():
        for path in filter(Path.is_file, staged.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())  # on disk before the only other copy goes
        _copy_other_files(destination, staged)
        discard(previous)
        destination.rename(previous)
    try:
        staged.rename(destination)
    finally:
        restore_interrupted(destination)
    discard(previous)


def restore_interrupted(destination: Path) -> None:
    """Undo a replacement that was killed between its two renames."""
    if destination.name and not destination.exists():
        with suppress(OSError):
            previous_copy(destination).rename(destination)


def previous_copy(destination: Path) -> Path:
    return destination.with_name(f".{destination.name}{PREVIOUS_SUFFIX}")


def _copy_other_files(old: Path, staged: Path) -> None:
    superseded = {MANIFEST, *(path.name for path in staged.iterdir())}
    with suppress(DataError):
        superseded |= {shard.file for shard in read_manifest(old).shards}
    shutil.copytree(
        old,
        staged,
        symlinks=True,
        dirs_exist_ok=True,
        ignore=lambda folder, _: superseded if Path(folder) == old else (),
    )
