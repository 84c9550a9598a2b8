"""Derived files: made from suites when first needed, kept in the cache, and disposable.

A disk can change a file without changing its stamps, and a wrong value from here would be taken
for data. So each has a checksum in a file beside it, which every process checks before it uses
the bytes. One that fails is made again.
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
    needing_room,
    scratch,
    staging_folder,
    stamp,
)

DERIVED = ".derived"
REMOTE = "remote"  # the folder of derived files that the cache limit covers
DECODING_VERSION = 5  # raise it whenever the contents of a derived file change
CHECKSUM_SUFFIX = ".xxh3"
READ_BYTES = 1 << 20

Stamps = dict[str, list[int]]

_checked: dict[Path, Stamps] = {}  # the stamps that each had when it last passed


def derive(root: Path, name: str, build: Callable[[Path], object]) -> Path:
    """The path of a derived file. Unless a sound one is there, `build` writes it to a draft."""
    return _made_once(root, name, partial(_write_derived, build=build))


def derive_folder(root: Path, name: str, build: Callable[[Path], object]) -> Path:
    """As `derive`, for files that belong together. `build` fills an empty folder."""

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


def keep_note(root: Path, name: str, text: str) -> None:
    """Write a small derived file that only saves work later, unless there is no room for it."""
    write = partial(_write_derived, build=lambda draft: draft.write_text(text))
    with suppress(StorageError):
        _where_there_is_room(root, name, write)


def _where_there_is_room(root: Path, name: str, write: Callable[[Path], None]) -> Path:
    """Write in the cache, or in the scratch folder if the cache is full or read-only."""
    path = writable_derived(root, name)
    try:
        write(path)
    except StorageError as full:
        # The cache limit could not count the files of a remote suite anywhere else.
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
    """In the cache, or in the scratch folder if the cache is read-only."""
    path = root / DERIVED / name
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if os.access(path.parent, os.W_OK):
            return path
    path = scratch() / DERIVED / name
    with needing_room(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    return path


def is_sound(path: Path) -> bool:
    """Whether it is there, with the bytes that were written. A process reads them only once."""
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
    """Whether this process has read it already, so that `is_sound` is likely to be quick."""
    return path in _checked


def stamps_of(path: str | Path) -> Stamps:
    """The stamp of a file, or of each file below a folder. A query takes hundreds of these."""
    try:
        entries = list(os.scandir(path))
    except (NotADirectoryError, FileNotFoundError):
        return {"": stamp(path)}
    stamps: Stamps = {}
    for entry in entries:
        stamps |= stamps_of(entry.path) if entry.is_dir() else {entry.path: stamp(entry.path)}
    return stamps


def distrust_earlier_checks() -> None:
    """Have every derived file read again before its next use."""
    _checked.clear()


def checksum(path: Path) -> str:
    """Of a file, or of the names and bytes of a folder's files. It costs far less than an md5."""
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
    """The derived files and folders of one kind."""
    paths = (recorded.with_suffix("") for recorded in folder.glob(f"*{CHECKSUM_SUFFIX}"))
    return sorted(path for path in paths if path.exists())


def mark_used(path: Path) -> None:
    """Kept as the time of its checksum, since a change to its own would have it checked again."""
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
    # Not atomic, and need not be: a reader that meets half of it waits for the lock.
    _checksum_file(path).write_text(value)
