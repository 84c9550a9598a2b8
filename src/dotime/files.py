"""File helpers that every layer uses: atomic writes, locks and detecting changed files.

A file or folder is first written under a hidden name, as a draft, and then renamed into place.
"""

import errno
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TypeAlias

from dotime.errors import StorageError, UsageError, first_few, wrong_kind
from dotime.interrupts import abandonment, raise_if_abandoned

StrPath: TypeAlias = str | os.PathLike[str]

PARTIAL_SUFFIX = ".dotime-partial"
LOCK_SUFFIX = ".lock"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# On average, one write may list this many of its folder's entries to look for dead drafts.
NAMES_PER_WRITE = 50

_writes_until_sweep: dict[Path, int] = {}


@contextmanager
def reporting_full_disk(path: StrPath) -> Iterator[None]:
    """Turn a full disk or an exceeded quota into a StorageError that names `path`."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM or isinstance(error, StorageError):
            raise
        failure = StorageError(
            f"cannot write {path}: {os.strerror(error.errno)}. Free some space there and try again"
        )
        failure.errno = error.errno
        raise failure from None


@contextmanager
def draft_beside(path: Path) -> Iterator[Path]:
    """Yield an unused hidden path beside `path`, and delete anything at it when the block ends.

    The name is locked meanwhile, which tells `remove_abandoned` that its writer is alive.
    """
    draft = path.with_name(f".{os.urandom(8).hex()}{PARTIAL_SUFFIX}")
    with reporting_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _sweep_when_due(path.parent)
        with locked(draft):
            try:
                yield draft
            finally:
                _delete(draft)


def _sweep_when_due(folder: Path) -> None:
    """Delete dead drafts, but rarely in a large folder, or filling it would take quadratic time."""
    remaining = _writes_until_sweep.pop(folder, 0) - 1
    if remaining < 0:
        names = _names_in(folder)
        _remove_drafts(folder, names)
        remaining = len(names) // NAMES_PER_WRITE
    if remaining:
        _writes_until_sweep[folder] = remaining


def remove_abandoned(folder: Path) -> int:
    """Delete the drafts that killed writers left in a folder, and return their size."""
    return _remove_drafts(folder, _names_in(folder))


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208
    except OSError:
        return []


def _remove_drafts(folder: Path, names: list[str]) -> int:
    drafts = {name.removesuffix(LOCK_SUFFIX) for name in names if is_draft(name)}
    return sum(delete_if_abandoned(folder / name) for name in drafts)


def delete_if_abandoned(path: Path) -> int:
    """Delete `path` if the process that locked it has ended, and return the bytes freed."""
    with suppress(OSError), locked(path, wait=False) as is_free:
        if is_free and _lock_excludes_others(path):
            size = size_of(path)
            _delete(path)
            return size
    return 0


def _lock_excludes_others(path: Path) -> bool:
    """Test that locks work here. Where every lock is granted, a file in use looks abandoned."""
    with locked(path, wait=False) as is_granted_twice:
        return not is_granted_twice


def is_draft(name: str) -> bool:
    return name.startswith(".") and name.removesuffix(LOCK_SUFFIX).endswith(PARTIAL_SUFFIX)


def size_of(path: Path) -> int:
    """Count the bytes in a file, or in all the files below a folder."""
    files = filter(Path.is_file, [path, *path.rglob("*")])
    return sum(found[0] for found in map(stamp, files) if found)


def human_size(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:.{min(power, 1)}f} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"


def _delete(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` if the block succeeds.

    A replaced file keeps its permissions. If `path` is a symbolic link, its target is replaced.
    """
    require_local(path)
    target = _link_target(path)
    with draft_beside(target) as draft:
        try:
            if target.exists():
                draft.touch(0o600)  # the old file may be private
            yield draft
            prepare_to_replace(draft, target)
            draft.replace(target)
        except OSError as error:
            if error.errno and error.filename in (None, draft, str(draft)):
                error.filename = str(path)  # the name that the user knows
            raise


def _link_target(path: Path) -> Path:
    target = Path(os.path.realpath(path))
    if os.path.lexists(target) and not target.is_file():
        raise UsageError(f"{path} exists and is not a file")
    return target


def prepare_to_replace(new: Path, old: Path) -> None:
    """If `old` exists, flush `new` to disk and give it the same group and permissions."""
    try:
        status = old.stat()
    except FileNotFoundError:
        return
    # Windows syncs only a handle that can write. Some file systems have no modes or groups.
    with suppress(PermissionError), new.open("r+b") as file:
        os.fsync(file.fileno())
    with suppress(OSError, AttributeError):
        os.chown(new, -1, status.st_gid)
    with suppress(OSError):
        new.chmod(status.st_mode & 0o777)


@contextmanager
def staging_folder(destination: Path) -> Iterator[Path]:
    """Yield an empty hidden folder beside `destination`, which lasts as long as the block."""
    with draft_beside(destination) as staged:
        staged.mkdir()
        yield staged


def discard(folder: Path) -> None:
    """Delete a folder. It is renamed first, so a kill cannot leave half of it under its name."""
    if os.path.lexists(folder):
        with suppress(FileNotFoundError), draft_beside(folder) as hidden:
            folder.rename(hidden)


@contextmanager
def new_files(folder: Path, *, overwrite: bool, last: str = "") -> Iterator[Path]:
    """Yield a folder to fill, whose files move into `folder` if the block succeeds.

    All the old files are removed before any new one arrives, so a kill never leaves a mixture. The
    file named `last` is removed first and added last, so its presence means the set is complete.
    """
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} exists and is not a folder")
    existed = folder.exists()
    try:
        with staging_folder(folder / "files") as staged:
            yield staged
            files = [path.relative_to(staged) for path in staged.rglob("*") if path.is_file()]
            files.sort(key=lambda file: (str(file) == last, file))
            with locked(folder / ".dotime"):
                taken = sorted(str(file) for file in files if (folder / file).exists())
                if taken and not overwrite:
                    raise UsageError(
                        f"{folder} already has {first_few(taken)}; use --overwrite (overwrite=True)"
                    )
                _replace_together({_link_target(folder / file): staged / file for file in files})
    finally:
        if not existed:
            with suppress(OSError):
                folder.rmdir()  # only if it is still empty


def _replace_together(sources: dict[Path, Path]) -> None:
    """Replace each key's file with its value's. After an error, all the old files are restored."""
    with ExitStack() as stack:
        # A link can lead to another disk, so each file first moves next to its target.
        parents = {target.parent for target in sources}
        near = {parent: stack.enter_context(staging_folder(parent / "files")) for parent in parents}
        removals, arrivals = [], []
        for number, (target, source) in enumerate(sources.items()):
            new, old = (near[target.parent] / f"{age}-{number}" for age in ("new", "old"))
            shutil.move(source, new)
            prepare_to_replace(new, target)
            arrivals.append((new, target))
            if target.exists():
                removals.append((target, old))
        with ExitStack() as undo:
            for source, target in (*reversed(removals), *arrivals):
                source.replace(target)
                undo.callback(target.replace, source)
            undo.pop_all()


def path_text(reference: StrPath) -> str:
    """Return a path argument as text, or refuse a value that cannot be a path."""
    text = os.fspath(reference) if isinstance(reference, os.PathLike) else reference
    if not isinstance(text, str):
        raise wrong_kind("a path", "text or a Path", text)
    if "\0" in text:
        raise UsageError(f"{text!a}: a path cannot contain a NUL character")
    if text.startswith("~") and os.path.expanduser(text) == text:  # noqa: PTH111 (it never raises)
        raise UsageError(f"{text}: there is no such home folder; for a name with ~, put ./ first")
    return text


def path_of_file_url(url: str) -> str:
    """Return the path that a file:// URL names. On Windows, file:///C:/a is C:\\a."""
    from urllib.request import url2pathname  # slow to import

    return url2pathname(re.sub("^file://(localhost(?=/))?", "", url))


def require_local(path: Path) -> None:
    """Refuse a Path made from a URL. The error omits the URL, which may hold a password."""
    first = path.parts[0] if path.parts else ""
    if re.fullmatch(r"[A-Za-z][\w+.-]+:", first) and not Path(first).exists():
        raise UsageError(
            f"{first}//...: only a suite can be at a URL, and you must give the URL as text, not "
            "as a Path. Other files must be on this machine"
        )


def require_utf8(path: Path) -> None:
    """Refuse a path that is not UTF-8, because Arrow, Polars and DuckDB cannot open it."""
    if re.search("[\ud800-\udfff]", str(path)):
        raise UsageError(f"{str(path)!a}: this path is not UTF-8 text; rename it")


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def stamp(path: StrPath) -> list[int]:
    """Return a file's size, mtime and ctime, to detect changes, or [] if it is missing.

    The ctime catches an edit that restored the mtime.
    """
    try:
        status = os.stat(path)  # noqa: PTH116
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
    """Return a private temporary folder, which is deleted when the process that made it ends."""
    from multiprocessing.util import Finalize

    folder = Path(tempfile.mkdtemp(prefix="dotime-"))
    # Unlike atexit, this also runs in a forked worker, and only for the worker's own folder.
    Finalize(None, shutil.rmtree, (folder, True), exitpriority=0)
    return folder


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Hold a lock that leaves no file behind, and yield whether it is held.

    It yields False if the file system has no locks, so correctness must not depend on the lock.
    With `wait=False`, it also yields False if someone else holds the lock.
    """
    from filelock import FileLock

    file = Path(f"{path}{LOCK_SUFFIX}")
    with ExitStack() as held:
        try:
            # A soft lock would outlive a killed process, and stop every later one.
            lock = FileLock(file, blocking=wait, fallback_to_soft=False, thread_local=False)
            held.enter_context(lock.acquire(cancel_check=abandonment().is_set))
            is_held = True
        except OSError:
            if wait:
                raise_if_abandoned()
            is_held = False
        try:
            yield is_held
        finally:
            if is_held or wait:
                # Deleting it while it is held is safe: filelock retries on a deleted file.
                _delete(file)
