"""Atomic writes, locks and stamps, for every layer."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TypeAlias

from dotime.errors import UsageError, first_few

StrPath: TypeAlias = str | os.PathLike[str]

PARTIAL_SUFFIX = ".dotime-partial"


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


def discard(folder: Path) -> None:
    """Delete a folder, under another name so that no part of it is left under its own."""
    with suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(aside(folder)), ignore_errors=True)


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


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def stamp(path: Path) -> list[int]:
    """What changes when a file does. The ctime catches an edit that restored the mtime."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def ends_with(path: Path, magic: bytes) -> bool:
    try:
        with path.open("rb") as file:
            file.seek(-len(magic), os.SEEK_END)
            return file.read() == magic
    except OSError:
        return False


@cache
def scratch() -> Path:
    """A private temporary folder that goes when the process that made it ends."""
    from multiprocessing.util import Finalize

    folder = Path(tempfile.mkdtemp(prefix="dotime-"))
    # Unlike atexit, this runs in a forked worker, and never there for its parent's folder.
    Finalize(None, shutil.rmtree, (folder, True), exitpriority=0)
    return folder


@contextmanager
def one_at_a_time(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Spare other processes the same work. Results must not depend on it: flock can be absent.

    Without `wait`, yields False if another process is at work on `path`.
    """
    from filelock import FileLock, Timeout

    with ExitStack() as held:
        is_free = True
        try:
            # A soft lock would outlive a killed process and stop every later one.
            held.enter_context(FileLock(f"{path}.lock", blocking=wait, fallback_to_soft=False))
        except OSError as error:
            is_free = not isinstance(error, Timeout)
        yield is_free
