"""Make and check derived files, which are computed from suites on demand and kept in the cache.

A disk error can change a file without changing its size or times, and the wrong values would then
be read as data. So each derived file has a checksum file beside it, which every process checks
before using it. A file that fails the check is made again.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import xxhash

from dotime.errors import StorageError
from dotime.files import (
    atomic_file,
    discard,
    locked,
    reporting_full_disk,
    scratch,
    staging_folder,
    stamp,
)

DERIVED = ".derived"
REMOTE = "remote"  # the folder of derived files that the cache limit covers
DECODING_VERSION = 5  # raise it whenever the contents of a derived file change
CHECKSUM_SUFFIX = ".xxh3"
READ_BYTES = 1 << 20

StampsByFile = dict[str, list[int]]

_checked: dict[Path, StampsByFile] = {}  # each file's stamps when it last passed its check


def derive(root: Path, name: str, build: Callable[[Path], object]) -> Path:
    """Return the path of a derived file. If it is missing or damaged, `build` first writes it."""
    return _made_once(root, name, partial(_write_derived, build=build))


def derive_folder(root: Path, name: str, build: Callable[[Path], object]) -> Path:
    """Like `derive`, but for a folder of files. `build` is given an empty folder to fill."""

    def write(folder: Path) -> None:
        with staging_folder(folder) as staged:
            build(staged)
            _record(folder, checksum(staged))
            discard(folder)
            try:
                staged.rename(folder)
            except OSError:
                if not is_sound(folder):  # otherwise another process was first, with no lock
                    raise

    return _made_once(root, name, write)


def _made_once(root: Path, name: str, write: Callable[[Path], None]) -> Path:
    path = root / DERIVED / name
    if is_sound(path):
        return path
    if was_checked(spare := scratch() / DERIVED / name) and is_sound(spare):
        return spare

    def write_unless_there(path: Path) -> None:
        with locked(path):
            if not is_sound(path):
                write(path)
                _checked[path] = stamps_of(path)

    return _where_there_is_room(root, name, write_unless_there)


def write_if_room(root: Path, name: str, text: str) -> None:
    """Write a small, optional derived file. It is skipped if there is no room for it."""
    write = partial(_write_derived, build=lambda draft: draft.write_text(text))
    with suppress(StorageError):
        _where_there_is_room(root, name, write)


def _where_there_is_room(root: Path, name: str, write: Callable[[Path], None]) -> Path:
    """Write in the cache, or in the scratch folder if the cache is full or read-only."""
    path = writable_derived(root, name)
    try:
        write(path)
    except StorageError as full:
        # A remote suite's files must stay in the cache, where the cache limit counts them.
        if path.is_relative_to(scratch()) or path.parent.name == REMOTE:
            raise
        try:
            write(path := writable_derived(scratch(), name))
        except StorageError:
            raise full from None
    return path


def _write_derived(path: Path, build: Callable[[Path], object]) -> None:
    """Write a derived file and its checksum, in place of any that is there."""
    with atomic_file(path) as draft:
        build(draft)
        _record(path, checksum(draft))


def writable_derived(root: Path, name: str) -> Path:
    """Return a writable path in the cache, or in the scratch folder if the cache is read-only."""
    path = root / DERIVED / name
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if os.access(path.parent, os.W_OK):
            return path
    path = scratch() / DERIVED / name
    with reporting_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    return path


def is_sound(path: Path) -> bool:
    """Return whether a derived file exists and matches its checksum.

    A process reads the file again only if its stamps have changed.
    """
    try:
        stamps = stamps_of(path)
        if _checked.get(path) == stamps:
            return True
        if _checksum_file(path).read_bytes() != checksum(path).encode():
            return False
    except OSError:
        return False
    _checked[path] = stamps
    return True


def was_checked(path: Path) -> bool:
    """Return whether this process has checked the file, so `is_sound` is likely to be quick."""
    return path in _checked


def stamps_of(path: str | Path) -> StampsByFile:
    """Return the stamp of a file, or of each file below a folder.

    A query calls this hundreds of times, so it must be fast.
    """
    try:
        entries = list(os.scandir(path))
    except (NotADirectoryError, FileNotFoundError):
        return {"": stamp(path)}
    stamps: StampsByFile = {}
    for entry in entries:
        stamps |= stamps_of(entry.path) if entry.is_dir() else {entry.path: stamp(entry.path)}
    return stamps


def distrust_earlier_checks() -> None:
    """Forget earlier checks, so that every derived file is verified again before its next use."""
    _checked.clear()


def checksum(path: Path) -> str:
    """Hash a file, or the names and bytes of a folder's files. This is far faster than md5."""
    state = xxhash.xxh3_128()
    buffer = memoryview(bytearray(READ_BYTES))
    for file in _files_of(path):
        state.update(os.fsencode(file.relative_to(path)))
        with file.open("rb", buffering=0) as content:
            while size := content.readinto(buffer):
                state.update(buffer[:size])
    return state.hexdigest()


def delete_derived(path: Path) -> None:
    if path.is_dir():
        discard(path)
    else:
        path.unlink(missing_ok=True)
    _checksum_file(path).unlink(missing_ok=True)


def derived_in(folder: Path) -> list[Path]:
    """List the derived files and folders in one of the cache's subfolders."""
    paths = (recorded.with_suffix("") for recorded in folder.glob(f"*{CHECKSUM_SUFFIX}"))
    return sorted(path for path in paths if path.exists())


def mark_used(path: Path) -> None:
    """Record a use by touching the checksum file. Touching the file would force a recheck."""
    with suppress(OSError):
        os.utime(_checksum_file(path))


def last_used(path: Path) -> list[int]:
    return stamp(_checksum_file(path))[1:]


def _files_of(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(file for file in path.rglob("*") if file.is_file())
    return [path]


def _checksum_file(path: Path) -> Path:
    return path.with_name(path.name + CHECKSUM_SUFFIX)


def _record(path: Path, value: str) -> None:
    # This need not be atomic: a reader that sees half of it fails the check and waits for the lock.
    _checksum_file(path).write_text(value)
