"""Download the shards of a release so that an interrupted download can resume.

Shards are kept under their md5s in a folder called the pool. Nothing there relies on a lock,
because a cluster's file system may have none. Each process writes its own partial file, and a shard
gets its final name only once it is verified. A process deletes the partial files that it finds, so
killed downloads do not pile up. A running process loses nothing by that, as it keeps its file open.
"""

import hashlib
import multiprocessing
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import BufferedRandom
from multiprocessing.pool import ThreadPool
from pathlib import Path

from dotime.files import atomic_file, stamp
from dotime.format.shards import md5_of
from dotime.interrupts import POLL_SECONDS
from dotime.progress import progress
from dotime.published.http import Client, Transient
from dotime.published.services import RemoteShard, RemoteSuite

CONNECTIONS = 4


def obtain_all(
    remote_suite: RemoteSuite, pool: Path, partial_copy: Path | None, label: str
) -> list[Path]:
    total = sum(shard.size or 0 for shard in remote_suite.shards)  # the mirror gives no sizes
    # This pool's threads are daemons, so a stalled one does not hold up Ctrl-C.
    with progress(label, total, "B") as advance, ThreadPool(CONNECTIONS) as threads:

        def job(shard: RemoteShard) -> tuple[str, Path]:
            leftover = partial_copy / shard.file if partial_copy else None
            return shard.file, obtain(shard, pool, leftover, remote_suite.client, advance)

        arrivals = threads.imap_unordered(job, remote_suite.shards)
        found: dict[str, Path] = {}
        try:
            while len(found) < len(remote_suite.shards):
                # An endless wait may not notice Ctrl-C.
                with suppress(multiprocessing.TimeoutError):
                    file, path = arrivals.next(POLL_SECONDS)
                    found[file] = path
        except Exception:
            remote_suite.client.cancelled.set()
            threads.close()
            threads.join()  # before another service's threads take over their files
            raise
        finally:
            remote_suite.client.cancelled.set()
    return [found[shard.file] for shard in remote_suite.shards]


def obtain(
    shard: RemoteShard,
    pool: Path,
    leftover: Path | None,
    client: Client,
    advance: Callable[[int], object],
) -> Path:
    """Download one shard unless it is already here, verify it, and return its path.

    `leftover` is another program's copy, which may be complete or partial.
    """
    finished = pool / shard.md5
    for whole in (finished, leftover):
        if whole and whole.is_file() and md5_of(whole) == shard.md5:
            advance(whole.stat().st_size)
            return whole
    part = pool / f"{shard.md5}.{os.urandom(8).hex()}.part"
    earlier = sorted(pool.glob(f"{shard.md5}.*.part"), key=stamp)  # a stamp starts with the size
    shorter, longest = earlier[:-1], earlier[-1:]
    _delete(shorter)
    starts = [*longest, leftover] if leftover and leftover.is_file() else longest
    with part.open("a+b") as file:
        if starts:
            with suppress(FileNotFoundError), max(starts, key=stamp).open("rb") as start:
                shutil.copyfileobj(start, file)
            file.flush()
        _delete(longest)
        advance(file.tell())
        verify = partial(_verify, file, shard.md5, advance)
        client.download(
            shard.file, shard.url, file, size=shard.size, advance=advance, verify=verify
        )
        try:
            part.replace(finished)
        except (FileNotFoundError, PermissionError):  # deleted, or on Windows still open
            file.seek(0)
            with atomic_file(finished) as draft, draft.open("wb") as copy:
                shutil.copyfileobj(file, copy)
    _delete([part])
    return finished


def _delete(parts: list[Path]) -> None:
    for part in parts:
        with suppress(FileNotFoundError, PermissionError):
            part.unlink()


def _verify(file: BufferedRandom, md5: str, advance: Callable[[int], object]) -> None:
    """Check the file's md5. If it is wrong, empty the file so the next attempt starts afresh."""
    file.seek(0)
    actual = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if actual != md5:
        advance(-file.tell())
        file.seek(0)
        file.truncate()
        raise Transient(f"its md5 is {actual}, not {md5}")
