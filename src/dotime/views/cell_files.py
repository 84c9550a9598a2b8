"""Find or make the tidy copies of shards, which `observations` and `effects` read.

A tidy copy is a folder in the cache with a Parquet file for each table of cells. If there is no
room for one, the shard is streamed instead, which is slower but gives the same rows.
"""

import errno
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dotime.errors import StorageError
from dotime.files import size_of
from dotime.progress import progress
from dotime.store.admission import OpenedSuite
from dotime.store.derived import DERIVED, REMOTE, derive_folder, is_sound, mark_used, was_checked
from dotime.store.quota import Claim, cache_limit, claimed_in
from dotime.store.shard_files import FETCHES, RemoteShardFiles
from dotime.views.cell_tables import CellTable, Select, rows_in, selects, table_named
from dotime.workers import look_ahead, usable_cores

if TYPE_CHECKING:
    from dotime.store.index import IndexFile

MAX_THREADS = 6  # each takes about 100 MB
SHARDS_SHARE = 0.25  # Copies leave at least this share of the cache limit unclaimed.
# A copy may exceed its shard's size by this, since tiny files are mostly footer.
FOOTER_BYTES = 1 << 15


class Part(NamedTuple):
    """One branch of the union that makes a view."""

    table: CellTable
    select: Select
    paths: list[str]  # a file for each shard that has this table

    @property
    def n_rows(self) -> int:
        return sum(map(rows_in, self.paths))


class CellFiles:
    """The copies that one connection or LazyFrame reads. Closing it lets the cache evict them."""

    def __init__(
        self, suite: OpenedSuite, check_interrupt: Callable[[], object] = lambda: None
    ) -> None:
        self._check_interrupt = check_interrupt  # called after each shard that is prepared
        self.key, self.root, self.is_remote = suite.key, suite.root, suite.is_remote
        self.folders: dict[int, Path] = {}  # by shard
        self.streamed: set[int] = set()  # the shards that there was no room for
        self.claims: list[Claim] = []
        self._claimed: dict[int, int] = {}  # the bytes for each shard's copy

    def __contains__(self, shard: int) -> bool:
        return shard in self.folders or shard in self.streamed

    def parts(self, view: str, shards: Iterable[int]) -> list[Part]:
        """What the view takes from these shards' copies, in the order of its rows.

        The first part is always one that the first shard has. So its rows in the first few shards
        are the view's first rows, whatever the later shards hold, and a head needs only those few.
        """
        files: dict[CellTable, list[str]] = {}
        first = None
        for folder in (self.folders[shard] for shard in shards if shard in self.folders):
            for name in os.listdir(folder):  # noqa: PTH208
                table = table_named(name.partition(".")[0])
                files.setdefault(table, []).append(f"{folder}{os.sep}{name}")
            first = first or next(selects(view, files), None)
        in_order = sorted(selects(view, files), key=lambda part: part != first)
        return [Part(table, select, files[table]) for table, select in in_order]

    def prepare(self, suite: OpenedSuite, shards: Iterable[int]) -> None:
        """Check each shard's copy, or make it. Afterwards it is in `folders` or in `streamed`."""
        shards = list(shards)
        if isinstance(suite.files, RemoteShardFiles):
            shards = self._claim(suite.files, shards)
        derived, missing = self.root / DERIVED, []
        for shard in shards:
            folder = derived / self._name(shard)
            if was_checked(folder) and is_sound(folder):
                self._record(shard, folder)
            else:
                missing.append(shard)
        if missing:
            self._check_or_make(suite, missing)
        for shard in self.folders.keys() & shards if self.is_remote else ():
            mark_used(self.folders[shard])

    def close(self) -> None:
        for claim in self.claims:
            claim.close()

    def _record(self, shard: int, folder: Path | None) -> None:
        """A shard that was both copied and streamed would give its rows twice."""
        if folder:
            self.folders[shard] = folder
            self.streamed.discard(shard)
        else:
            self.folders.pop(shard, None)
            self.streamed.add(shard)

    def _name(self, shard: int) -> str:
        return f"{REMOTE if self.is_remote else 'cells'}/{self.key}-{shard:04d}-cells"

    def _claim(self, files: RemoteShardFiles, shards: list[int]) -> list[int]:
        """Claim room under the cache limit, and return the shards that got some."""
        sizes = {n: sum(files.sizes([n]).values()) for n in shards if n not in self._claimed}
        limit, room, taken = cache_limit(), math.inf, {}
        if limit is not None and sizes:
            # Shards need room too, while a copy is made or for the other jobs of a program that
            # holds on to these copies.
            for_shards = max(sum(sorted(sizes.values())[-FETCHES:]), limit * SHARDS_SHARE)
            taken = claimed_in(self.root)
            room = limit - for_shards - sum(taken.values())
        wanted = {}
        for shard, size in sizes.items():
            is_shared = Path(self._name(shard)).name in taken  # so it costs no more room
            if is_shared or (room := room - size - FOOTER_BYTES) >= 0:
                wanted[shard] = size + FOOTER_BYTES
            else:
                self.streamed.add(shard)
        names = {Path(self._name(shard)).name: size for shard, size in wanted.items()}
        self.claims.append(Claim(self.root, names, f"reading the values of {files.place}"))
        self._claimed |= wanted
        return [shard for shard in shards if shard in self._claimed]

    def _check_or_make(self, suite: OpenedSuite, shards: list[int]) -> None:
        threads = FETCHES if self.is_remote else min(usable_cores(), MAX_THREADS)
        index = cache(partial(open_index, suite))
        make = partial(self._copy_of, suite, index, len(shards) == 1)
        total = sum(suite.counts[shard] for shard in shards)
        with (
            closing(look_ahead(make, shards, threads=threads, ahead=threads)) as folders,
            progress(f"Preparing {suite.manifest.name}", total, "episodes", wait=0.5) as advance,
        ):
            for shard, folder in zip(shards, folders, strict=True):
                self._record(shard, folder)
                advance(suite.counts[shard])
                self._check_interrupt()

    def _copy_of(
        self, suite: OpenedSuite, index: Callable[[], "IndexFile"], is_alone: bool, shard: int
    ) -> Path | None:
        """Find or make the shard's copy. Return its folder, or None if there is no room."""

        def write(folder: Path) -> None:
            # This imports pyarrow, which a query needs only to make a copy.
            from dotime.views.cells import write_cells

            with suite.reading(shard), suite.files.opened(shard) as file:
                # A copy only saves time, so it must not take the disk's last space.
                has_room = shutil.disk_usage(folder).free > 2 * file.stat().st_size
                if has_room:
                    write_cells(file, index().columns(shard), suite.dtype, folder, is_alone)
            suite.current(shard)  # This raises if the shard changed while it was read.
            is_over_limit = cache_limit() and size_of(folder) > self._claimed.get(shard, math.inf)
            if is_over_limit or not has_room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        try:
            return derive_folder(self.root, self._name(shard), write)
        except StorageError:
            return None


def prefixes(shards: list[int]) -> Iterator[list[int]]:
    """Yield the first shard, then the first two, the first four and so on, ending with them all."""
    count = 1
    while count < len(shards):
        yield shards[:count]
        count *= 2
    yield shards


def open_index(suite: OpenedSuite) -> "IndexFile":
    from dotime.store.index import IndexFile

    return IndexFile(suite.index)
