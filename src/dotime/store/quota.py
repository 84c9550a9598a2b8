"""Keeping the shards and array copies of remote suites under DOTIME_CACHE_LIMIT.

Processes share the limit through claims. A claim is a small file, locked while its owner lives,
that lists the files which the owner is making or reading, with their sizes. To make room for a new
claim, unclaimed files are deleted, starting with the one that was used longest ago.
"""

import json
import os
import re
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from dotime.errors import UsageError
from dotime.files import delete_if_abandoned, human_size, locked, remove_abandoned, size_of
from dotime.store.derived import delete_derived, derived_in, last_used, writable_derived

REMOTE = "remote"  # the folder of derived files that the limit covers
LIMIT_VARIABLE = "DOTIME_CACHE_LIMIT"
PATIENCE_SECONDS = 60  # to wait for room while no other claim comes or goes

_PREFIXES = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def cache_limit() -> int | None:
    text = os.environ.get(LIMIT_VARIABLE, "").strip()
    if not text:
        return None
    size = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d\d?)?) *([kmgt]?)(i?)b?", text.lower())
    if size is None:
        raise UsageError(f"{LIMIT_VARIABLE} is {text!r}; give bytes, or a size such as 20GB")
    number, prefix, is_binary = size.groups()
    return int(float(number) * (1024 if is_binary else 1000) ** _PREFIXES[prefix])


def require_room(needed: int, job: str, remedy: str = "") -> None:
    limit = cache_limit()
    if limit is not None and needed > limit:
        raise UsageError(
            f"{job} needs {human_size(needed)} of the cache at once, but {LIMIT_VARIABLE} is "
            f"{human_size(limit)}; raise that{remedy}"
        )


class Claim:
    """Room for these files, which nobody deletes until the claim is closed or dropped."""

    def __init__(self, root: Path, sizes: dict[str, int], job: str, remedy: str = "") -> None:
        require_room(sum(sizes.values()), job, remedy)
        for other, is_needed in list(_conditional.items()) if sizes else ():
            if not is_needed():
                other.close()
        held = ExitStack()
        self.close: Callable[[], object] = weakref.finalize(self, _release, held, os.getpid())
        if not sizes:
            return
        # Written with no limit too, since another process may have one.
        path = writable_derived(root, f"{REMOTE}/.{os.urandom(8).hex()}.claim")
        held.enter_context(locked(path))
        held.callback(path.unlink, missing_ok=True)
        try:
            _wait_for_room(path, sizes, job)
        except BaseException:
            self.close()
            raise

    def keep_while(self, is_needed: Callable[[], bool]) -> None:
        """Let this process close the claim for another, if its owner gives no sign of ending."""
        _conditional[self] = is_needed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_conditional: "weakref.WeakKeyDictionary[Claim, Callable[[], bool]]" = weakref.WeakKeyDictionary()


def _release(held: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        held.close()


def _wait_for_room(claim: Path, sizes: dict[str, int], job: str) -> None:
    folder, limit = claim.parent, cache_limit()
    in_the_way, deadline = None, 0.0
    while True:
        with locked(folder / ".claims"):
            claimed = _claimed(folder) | sizes
            if limit is None or sum(claimed.values()) <= limit:
                if limit is not None:
                    _evict(folder, claimed, room=limit - sum(claimed.values()))
                claim.write_text(json.dumps(sizes))
                return
        if claimed != in_the_way:
            in_the_way, deadline = claimed, time.monotonic() + PATIENCE_SECONDS
        elif time.monotonic() > deadline:
            require_room(
                sum(claimed.values()),
                f"{job}, with the open connections, scans and jobs that use the cache,",
            )
        time.sleep(0.02)


def _claimed(folder: Path) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for claim in folder.glob(".*.claim"):
        delete_if_abandoned(claim)
        with suppress(OSError, ValueError):  # it is gone
            sizes |= json.loads(claim.read_bytes())
    return sizes


def _evict(folder: Path, claimed: dict[str, int], room: int) -> None:
    """Keep as many of the most recently used other files as fit in `room`."""
    remove_abandoned(folder)
    others = [path for path in derived_in(folder) if path.name not in claimed]
    for path in sorted(others, key=last_used, reverse=True):
        with suppress(OSError):  # Windows does not delete a file that is mapped
            room -= size_of(path)
            if room < 0:
                delete_derived(path)
