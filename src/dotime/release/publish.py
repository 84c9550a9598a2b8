"""Putting a finished suite folder in place, so that nobody sees half of it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dotime.errors import DataError, UsageError, first_few
from dotime.release.manifest import MANIFEST, read_manifest

PARTIAL_SUFFIX = ".dotime-partial"
PREVIOUS_SUFFIX = ".dotime-previous"


def aside(path: Path) -> Path:
    """An unused hidden name beside `path`, on the same file system."""
    return path.with_name(f".{os.urandom(8).hex()}{PARTIAL_SUFFIX}")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = aside(path)
    try:
        yield draft
        draft.replace(path)
    except OSError as error:
        if error.filename in (draft, str(draft)):
            error.filename = str(path)  # the name that the user knows
        raise
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def staging_folder(destination: Path) -> Iterator[Path]:
    staged = aside(destination)
    staged.mkdir(parents=True)
    try:
        yield staged
    finally:
        shutil.rmtree(staged, ignore_errors=True)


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


def discard(folder: Path) -> None:
    """Delete a folder, under another name so that no part of it is left under its own."""
    with suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(aside(folder)), ignore_errors=True)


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


@contextmanager
def new_files(folder: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a folder to fill, whose files move into `folder` if the block succeeds."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} exists and is not a folder")
    existed = folder.exists()
    try:
        with staging_folder(folder / "files") as staged:
            yield staged
            files = [path.relative_to(staged) for path in staged.rglob("*") if path.is_file()]
            taken = sorted(str(file) for file in files if (folder / file).exists())
            if taken and not overwrite:
                raise UsageError(
                    f"{folder} already has {first_few(taken)}; use --overwrite (overwrite=True)"
                )
            for file in files:
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                (staged / file).replace(folder / file)
    finally:
        if not existed:
            with suppress(OSError):
                folder.rmdir()  # only if it is still empty
