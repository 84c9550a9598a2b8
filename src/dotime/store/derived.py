"""Derived files: made from suites when first needed, kept in the cache, and disposable.

A disk can change a file without changing its stamps, and a wrong value from here would be taken
for data. So each has a checksum in a file beside it, which every process checks before it uses
the bytes. One that fails is made again.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import xxhash

from dotime.files import atomic_file, discard, locked, scratch, staging_folder, stamp

DERIVED = ".derived"
DECODING_VERSION = 5  # raise it whenever the contents of a derived file change
CHECKSUM_SUFFIX = ".xxh3"
READ_BYTES = 1 << 20

_checked: dict[Path, list[list[int]]] = {}  # the stamps that each had when it last passed


def derive(root: Path, name: str, build: Callable[[Path], object]) -> Path:
    """The path of a derived file. Unless a sound one is there, `build` writes it to a draft."""
    return _made_once(root, name, lambda path: write_derived(path, build))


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
    path = writable_derived(root, name)
    with locked(path):
        if not is_sound(path):
            write(path)
    return path


def write_derived(path: Path, build: Callable[[Path], object]) -> None:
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
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def is_sound(path: Path) -> bool:
    """Whether it is there, with the bytes that were written. A process reads them only once."""
    try:
        stamps = [stamp(file) for file in _files_of(path)]
        if _checked.get(path) == stamps:
            return True
        if _checksum_file(path).read_bytes() != checksum(path).encode():
            return False
    except OSError:
        return False
    _checked[path] = stamps
    return True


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
