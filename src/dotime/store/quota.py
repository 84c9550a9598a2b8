"""Keep the shards of remote suites, and the copies made of them, under DOTIME_CACHE_LIMIT.

Processes share the limit through claims. A claim is a small file, locked while its owner lives,
that lists the files which the owner is making or reading, with their sizes. To make room for a new
claim, unclaimed files are deleted, starting with the one that was used longest ago.

Measuring the whole cache for each claim would take quadratic time. So a ledger keeps a total that
is never too low, and the cache is measured only when that total would pass the limit.
"""

import json
import os
import re
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, Self

from dotime.errors import UsageError
from dotime.files import (
    delete_if_abandoned,
    human_size,
    locked,
    remove_abandoned,
    reporting_full_disk,
    size_of,
)
from dotime.interrupts import raise_if_abandoned
from dotime.store.derived import REMOTE, delete_derived, derived_in, last_used, writable_derived

CLAIMS = ".claims"  # the subfolder for the claims and the ledger
LIMIT_VARIABLE = "DOTIME_CACHE_LIMIT"
PATIENCE_SECONDS = 60  # how long to wait for room while the other claims stay the same
SPARE_SHARE = 0.1  # An eviction frees this share of the limit, so the next claims need none.

_PREFIXES = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_measured: set[Path] = set()  # a process measures each cache once before it trusts the ledger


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
    """Reserves room for some files or folders, and protects them until it is closed or dropped.

    `sizes` may be estimates. `eviction` differs from that of an earlier claim if any process may
    have deleted files in between.
    """

    def __init__(self, root: Path, sizes: dict[str, int], job: str, remedy: str = "") -> None:
        require_room(sum(sizes.values()), job, remedy)
        for other, is_needed in list(_conditional.items()) if sizes else ():
            if not is_needed():
                other.close()
        held = ExitStack()
        self.close: Callable[[], object] = weakref.finalize(self, _release, held, os.getpid())
        self.eviction = ""
        if not sizes:
            return
        try:
            # Write the claim even with no limit, since another process may have one.
            path = writable_derived(root, f"{REMOTE}/{CLAIMS}/{os.urandom(8).hex()}.claim")
            held.enter_context(locked(path))
            held.callback(path.unlink, missing_ok=True)
            with reporting_full_disk(path.parents[1]):
                self.eviction, missing = _wait_for_room(path, sizes, job)
            held.callback(_report_excess, path, missing)
        except BaseException:
            self.close()
            raise

    def keep_while(self, is_needed: Callable[[], bool]) -> None:
        """Let a later claim of this process close this one, once `is_needed` returns False."""
        _conditional[self] = is_needed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_conditional: "weakref.WeakKeyDictionary[Claim, Callable[[], bool]]" = weakref.WeakKeyDictionary()


def _release(held: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must not release its parent's claim.
        held.close()


class _Ledger(NamedTuple):
    total: int  # the bytes in the cache, plus those that are claimed but not yet written
    eviction: str  # a random name for the latest eviction


def _wait_for_room(claim: Path, sizes: dict[str, int], job: str) -> tuple[str, dict[str, int]]:
    """Write the claim. Return the latest eviction, and the sizes of the files that are missing."""
    claims, folder, limit = claim.parent, claim.parents[1], cache_limit()
    in_the_way, deadline = None, 0.0
    while True:
        with locked(claims / "ledger"):
            missing = {name: size for name, size in sizes.items() if not (folder / name).exists()}
            ledger = _read_ledger(claims, adding=sum(missing.values()))
            is_known_to_fit = ledger and folder in _measured and ledger.total <= (limit or 0)
            if limit is not None and not is_known_to_fit:
                claimed = _claimed(claims) | sizes
                ledger = _evict(folder, claimed, limit) if sum(claimed.values()) <= limit else None
            if ledger or limit is None:
                if ledger:
                    (claims / "ledger").write_text(json.dumps(ledger))
                claim.write_text(json.dumps(sizes))
                return ledger.eviction if ledger else "", missing
        if claimed != in_the_way:
            in_the_way, deadline = claimed, time.monotonic() + PATIENCE_SECONDS
        elif time.monotonic() > deadline:
            require_room(
                sum(claimed.values()),
                f"{job}, with the open connections, scans and jobs that use the cache,",
            )
        raise_if_abandoned()
        time.sleep(0.02)


def _read_ledger(claims: Path, adding: int) -> _Ledger | None:
    """Read and delete the ledger, or return None if the cache must be measured.

    Deleting it means that a crash before it is written back forces a new measurement.
    """
    for report in claims.glob("*.excess"):
        with suppress(OSError):
            report.unlink()
            adding += int(report.stem.partition("-")[2])
    try:
        total, eviction = json.loads((claims / "ledger").read_bytes())
        (claims / "ledger").unlink()
    except (OSError, ValueError):
        return None
    return _Ledger(total + adding, eviction)


def _report_excess(claim: Path, estimates: dict[str, int]) -> None:
    """Tell the next claim by how much the new files are larger than was estimated.

    This cannot write the ledger itself: the garbage collector may call it while that is locked.
    """
    with suppress(OSError):
        excess = sum(size_of(claim.parents[1] / name) - size for name, size in estimates.items())
        if excess > 0:
            claim.with_name(f"{claim.stem}-{excess}.excess").touch()


def claimed_in(root: Path) -> dict[str, int]:
    """The sizes of the files that any process has claimed in this cache, by name."""
    claims = writable_derived(root, f"{REMOTE}/{CLAIMS}/ledger").parent
    with reporting_full_disk(claims.parent), locked(claims / "ledger"):
        return _claimed(claims)


def _claimed(claims: Path) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for claim in claims.glob("*.claim"):
        delete_if_abandoned(claim)
        with suppress(OSError, ValueError):  # it is gone
            sizes |= json.loads(claim.read_bytes())
    return sizes


def _evict(folder: Path, claimed: dict[str, int], limit: int) -> _Ledger:
    """Measure the cache. If it is too full, delete the least recently used unclaimed files."""
    remove_abandoned(folder)
    others = {path: size_of(path) for path in derived_in(folder) if path.name not in claimed}
    total = sum(max(size, size_of(folder / name)) for name, size in claimed.items())
    total += sum(others.values())
    if total > limit:
        for path in sorted(others, key=last_used):
            if total <= limit * (1 - SPARE_SHARE):
                break
            with suppress(OSError):  # Windows does not delete a file that is mapped
                delete_derived(path)
                total -= others[path]
    _measured.add(folder)
    return _Ledger(total, os.urandom(8).hex())
