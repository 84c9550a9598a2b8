"""The shards of an unfinished download, kept under their md5s.

Nothing here relies on a lock. Each process writes to files of its own, and a shard gets its
final name only once it has been verified.
"""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dotime.files import stamp
from dotime.release.shards import md5_of
from dotime.store.download.http import Client, Transient
from dotime.store.download.services import RemoteShard

MAX_SHARD_BYTES = 16 << 30
ABANDONED_SECONDS = 3600  # a newer part may belong to a process that is only waiting


def obtain(
    shard: RemoteShard,
    pool: Path,
    leftover: Path | None,
    client: Client,
    advance: Callable[[int], object],
) -> Path:
    """The verified shard. `leftover` is another program's copy, which may be whole or a start."""
    finished = pool / shard.md5
    for whole in (finished, leftover):
        if whole and whole.is_file() and md5_of(whole) == shard.md5:
            advance(whole.stat().st_size)
            return whole
    starts = list(pool.glob(f"{shard.md5}.*.part"))
    part = pool / f"{shard.md5}.{os.urandom(8).hex()}.part"
    part.touch()
    candidates = [*starts, *([leftover] if leftover and leftover.is_file() else [])]
    with suppress(FileNotFoundError, ValueError):
        shutil.copyfile(max(candidates, key=stamp), part)
    for path in starts:
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                path.unlink()
    advance(part.stat().st_size)
    client.retrying(shard.file, _attempts(shard, part, client, advance))
    return part.replace(finished)


def _attempts(
    shard: RemoteShard, part: Path, client: Client, advance: Callable[[int], object]
) -> Callable[[], None]:
    furthest = part.stat().st_size

    def attempt() -> None:
        nonlocal furthest
        try:
            with part.open("a+b") as file:
                if file.tell() != shard.size:
                    client.append(shard.url, file, shard.size or MAX_SHARD_BYTES, advance)
                if shard.size and file.tell() < shard.size:
                    raise Transient("the connection was cut")
        except Transient as error:
            error.progressed = part.stat().st_size > furthest
            furthest = max(furthest, part.stat().st_size)
            raise
        if (actual := md5_of(part)) != shard.md5:
            advance(-part.stat().st_size)
            part.write_bytes(b"")
            raise Transient(f"its md5 is {actual}, not {shard.md5}")

    return attempt
