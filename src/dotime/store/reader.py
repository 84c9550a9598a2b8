"""Read a suite's episodes, one at a time or in chunks.

Parquet cannot read a single row cheaply. So arrays come from a memory-mapped Arrow copy of each
shard, called its array copy, which is made when it is first needed.

If the order of reading is known, the copies are not needed: each shard is decoded into memory just
before it is used, and dropped after its last episode. Remote suites are read that way, since they
may not fit on the disk.

This module uses only pyarrow and NumPy, because both still work in a forked process.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cache, cached_property, partial
from itertools import accumulate, count, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic_core import from_json

from dotime.core.episode import Episode
from dotime.core.ragged import Array
from dotime.format.shards import read_batches
from dotime.store.admission import OpenedSuite
from dotime.store.chunk import Block, Chunk, as_copied, narrowed
from dotime.store.derived import DERIVED, REMOTE, derive, is_sound, mark_used
from dotime.store.index import QUERY_COLUMNS, Columns, IndexFile
from dotime.store.quota import Claim, require_room
from dotime.store.shard_files import RemoteShardFiles
from dotime.workers import look_ahead

CHUNK_CELLS = 1 << 20  # the most cells in one arm of a chunk, including padding
CHUNK_EPISODES = 512
SHARDS_AHEAD = 2
STREAM_BYTES = 2 << 30  # the most bytes of decoded shards that one pass may hold at once
# The cache is thrashing once this many shards have been fetched again, and less than this share of
# each was read.
MAX_REFETCHES, USED_SHARE = 8, 0.1
IN_ORDER = ", or read the episodes in their stored order, or through batches()"


class LoadedShard(NamedTuple):
    starts: list[int]  # the first episode of each block, and then the end
    blocks: list[Block]
    rows: Columns  # the shard's rows of the index


class _Window:
    """The shards that a streaming pass currently holds, with their rows of the index."""

    def __init__(self, shards: dict[int, LoadedShard]) -> None:
        self.shards = shards
        in_order = [shards[number] for number in sorted(shards)]
        self._blocks = [block for shard in in_order for block in shard.blocks]
        self._first_ids = np.array([start for shard in in_order for start in shard.starts[:-1]])
        self._first_rows = np.cumsum([0, *(len(block.batch) for block in self._blocks)])
        self._rows = Columns(lambda name: pa.concat_arrays([s.rows.arrow(name) for s in in_order]))

    def chunk(self, ids: Array, dtype: Any) -> Chunk:
        numbers = np.searchsorted(self._first_ids, ids, side="right") - 1
        rows = ids - self._first_ids[numbers]
        blocks = [self._blocks[number] for number in numbers.tolist()]
        places = list(zip(blocks, rows.tolist(), strict=True))
        return Chunk(self._rows.take(self._first_rows[numbers] + rows), places, dtype)


def open_reader(suite: OpenedSuite, index: Path) -> "EpisodeReader":
    """Open a reader. `index` is the suite's own, or one in which some queries were replaced."""
    return (RemoteReader if suite.is_remote else EpisodeReader)(suite, index)


class EpisodeReader:
    def __init__(self, suite: OpenedSuite, index: Path) -> None:
        self.suite, self.dtype = suite, suite.dtype
        self._stored = IndexFile(suite.index)
        self._asked = self._stored if index == suite.index else IndexFile(index)
        every_id = range(suite.starts[-1])
        self.index = Columns(partial(_index_column, self._stored, self._asked, None, every_id))
        self._shard_index = cache(self._asked.columns)
        self._mapped: dict[int, LoadedShard] = {}

    def __getitem__(self, episode: int) -> Episode:
        found = StoredEpisode.__new__(StoredEpisode)
        found._reader, found.id, found._id = self, episode, episode
        found._block, found._row = self._place(episode)
        return found

    def chunk(self, ids: Sequence[int]) -> Chunk:
        rows = self.index.take(np.asarray(ids, np.int64))
        return Chunk(rows, [self._place(episode) for episode in ids], self.dtype)

    def chunks(self, ids: Sequence[int], *, make_copies: bool = True) -> Iterator[Chunk]:
        """Yield the episodes of `ids` in order, in chunks that are small even when padded.

        With `make_copies=False`, array copies are made only if streaming would take too much
        memory.
        """
        order, bounds = np.asarray(ids, np.int64), [0]
        while bounds[-1] < len(order):
            ahead = order[bounds[-1] : bounds[-1] + CHUNK_EPISODES]
            length = np.maximum.accumulate(self.index.length[ahead])
            n_vars = np.maximum.accumulate(self.index.n_vars[ahead])
            fits = np.arange(1, len(ahead) + 1) * length * n_vars <= CHUNK_CELLS
            bounds.append(bounds[-1] + max(1, int(fits.sum())))
        return self.chunks_between(order, bounds, make_copies=make_copies)

    def chunks_between(
        self, order: Array, bounds: Sequence[int], *, make_copies: bool = True
    ) -> Iterator[Chunk]:
        """Yield a chunk of `order` between each two consecutive `bounds`, which start at 0."""
        if not make_copies:
            visits = self._visits(order[: bounds[-1]])
            if self._peak_bytes(visits) <= STREAM_BYTES:
                return self._streamed(order, bounds, visits)
        return self._from_copies(order, bounds)

    def metadata(self, episode: int) -> Any:
        """Return an episode's metadata. It is read by shard, as the whole column can be large."""
        rows = self._shard_index(self.suite.shard_of(episode))
        return from_json(rows.arrow("metadata")[rows.episode.searchsorted(episode)].as_py())

    def _place(self, episode: int) -> tuple[Block, int]:
        shard = self.suite.shard_of(episode)
        starts, blocks, _ = self._mapped.get(shard) or self._map(shard)
        block = bisect_right(starts, episode) - 1
        return blocks[block], episode - starts[block]

    def _from_copies(self, order: Array, bounds: Sequence[int]) -> Iterator[Chunk]:
        is_one_pass = bool((np.diff(order) > 0).all())
        for start, end in pairwise(bounds):
            if is_one_pass:  # unmap the previous shard, which counts towards memory use
                self._mapped.pop(self.suite.shard_of(order[start]) - 1, None)
            yield self.chunk(order[start:end].tolist())

    def _map(self, shard: int) -> LoadedShard:
        with self.suite.reading(shard):
            path = derive(self.suite.root, self._copy_name(shard), partial(self._write_copy, shard))
        self._mapped[shard] = mapped = self._read_copy(shard, path)
        return mapped

    def _copy_name(self, shard: int) -> str:
        folder = REMOTE if self.suite.is_remote else "arrays"
        return f"{folder}/{self.suite.key}-{shard:04d}.arrow"

    def _read_copy(self, shard: int, path: Path) -> LoadedShard:
        with pa.memory_map(str(path)) as file:
            batches = pa.ipc.open_file(file).read_all().to_batches()
        return self._loaded(shard, batches)

    def _loaded(self, shard: int, batches: list[pa.RecordBatch]) -> LoadedShard:
        starts = list(accumulate(map(len, batches), initial=self.suite.starts[shard]))
        ids = range(starts[0], starts[-1])
        rows = Columns(partial(_index_column, self._stored, self._asked, shard, ids))
        return LoadedShard(starts, [Block(batch) for batch in batches], rows)

    def _write_copy(self, shard: int, path: Path) -> None:
        # Decompression releases the GIL, so the next batches are read while this one is written.
        batches = self._copied_batches(shard)
        arriving = look_ahead(lambda _: next(batches, None), count(), threads=1, ahead=3)
        with closing(arriving), pa.OSFile(str(path), "wb") as file:
            batch: Any = next(arriving)
            with pa.ipc.new_file(file, batch.schema) as writer:
                while batch is not None:
                    writer.write_batch(batch)
                    batch = next(arriving)

    def _copied_batches(self, shard: int) -> Iterator[pa.RecordBatch]:
        rows, done = self._stored.columns(shard), 0
        with self.suite.files.opened(shard) as path:
            for batch in read_batches(path, use_threads=True):
                own = np.arange(done, done + len(batch))
                yield as_copied(batch, self.dtype, rows.take(own) if self.suite.repaired else None)
                done += len(batch)
        self.suite.current(shard)  # This raises if the shard changed while it was read.

    def _visits(self, order: Array) -> "_Visits":
        shard_of_episode = np.searchsorted(self.suite.starts, order, side="right") - 1
        shards, first = np.unique(shard_of_episode, return_index=True)
        last = len(order) - 1 - np.unique(shard_of_episode[::-1], return_index=True)[1]
        by_arrival = np.argsort(first)
        return _Visits(shards[by_arrival], first[by_arrival], last[by_arrival])

    def _peak_bytes(self, visits: "_Visits") -> int:
        """Estimate the most memory that streaming holds at once, not counting the largest shard."""
        sizes = self._copy_sizes[visits.shards]
        times = np.concatenate([visits.first, visits.last + 0.5])
        held = np.cumsum(np.concatenate([sizes, -sizes])[np.argsort(times)])
        return int(held.max(initial=0) - sizes.max(initial=0))

    @cached_property
    def _copy_sizes(self) -> Array:
        """The estimated size in bytes of each shard's array copy."""
        length, n_vars = self.index.length, self.index.n_vars
        arms = length * n_vars * 2 * np.dtype(self.dtype).itemsize
        rest = 200 + 8 * length + length * n_vars  # the intervention, and a clock and a mask
        total = np.concatenate([[0], np.cumsum(arms + rest)])
        sizes: Array = np.diff(total[self.suite.starts])
        return sizes

    def _streamed(self, order: Array, bounds: Sequence[int], visits: "_Visits") -> Iterator[Chunk]:
        shards = visits.shards.tolist()
        last_visit = dict(zip(shards, visits.last.tolist(), strict=True))
        arriving = look_ahead(self._load, shards, threads=SHARDS_AHEAD, ahead=SHARDS_AHEAD)
        window, n_arrived = _Window({}), 0
        with closing(arriving):
            for start, end in pairwise(bounds):
                held = {n: shard for n, shard in window.shards.items() if last_visit[n] >= start}
                while n_arrived < len(shards) and visits.first[n_arrived] < end:
                    held[shards[n_arrived]] = next(arriving)
                    n_arrived += 1
                if held.keys() != window.shards.keys():
                    window = _Window(held)
                yield window.chunk(order[start:end], self.dtype)

    def _load(self, shard: int) -> LoadedShard:
        """Load a shard from its array copy if there is one, or else decode it into memory."""
        copy = self.suite.root / DERIVED / self._copy_name(shard)
        with self.suite.reading(shard):
            if is_sound(copy):
                with suppress(FileNotFoundError):  # another process may have needed its room
                    return self._read_copy(shard, copy)
            return self._loaded(shard, list(self._copied_batches(shard)))


class _Visits(NamedTuple):
    """The shards that a pass reads, in order, with where each is first and last used."""

    shards: Array
    first: Array
    last: Array


class RemoteReader(EpisodeReader):
    """Reads a remote suite within the cache limit, and refuses a job that would exceed it."""

    def __init__(self, suite: OpenedSuite, index: Path) -> None:
        super().__init__(suite, index)
        assert isinstance(suite.files, RemoteShardFiles)
        self._files = suite.files
        # Keep the last shards, since a worker's next task often needs the same one.
        self._latest: dict[int, LoadedShard] = {}
        self._fetched: set[int] = set()
        self._n_refetches = self._n_read = 0
        self._eviction = ""

    def chunks_between(
        self, order: Array, bounds: Sequence[int], *, make_copies: bool = True
    ) -> Iterator[Chunk]:
        visits = self._visits(order[: bounds[-1]])
        largest_shard = max(self._files.sizes(visits.shards.tolist()).values(), default=0)
        require_room(largest_shard, f"reading a shard of {self.suite.folder}")
        if self._peak_bytes(visits) <= STREAM_BYTES:
            return self._streamed(order, bounds, visits)
        needed = int(self._copy_sizes[visits.shards].sum()) + largest_shard
        require_room(needed, f"reading {self.suite.folder} in this order", IN_ORDER)
        return self._from_copies(order, bounds)

    def _load(self, shard: int) -> LoadedShard:
        loaded = self._latest.get(shard) or super()._load(shard)
        self._latest = {**dict(list(self._latest.items())[-1:]), shard: loaded}
        return loaded

    def _place(self, episode: int) -> tuple[Block, int]:
        self._n_read += 1
        return super()._place(episode)

    def _map(self, shard: int) -> LoadedShard:
        folder = self.suite.root / DERIVED
        copy = folder / self._copy_name(shard)
        if shard in self._fetched and not copy.exists():
            self._note_refetch(shard)
        self._fetched.add(shard)
        sizes = {copy.name: int(self._copy_sizes[shard]), **self._files.sizes([shard])}
        with Claim(self.suite.root, sizes, f"reading an episode of {self.suite.folder}") as claim:
            # A deleted file takes up disk space while it is mapped.
            if claim.eviction != self._eviction:
                self._eviction = claim.eviction
                for other in list(self._mapped):
                    if not (folder / self._copy_name(other)).exists():
                        self._mapped.pop(other, None)
            mapped = super()._map(shard)
        mark_used(copy)
        return mapped

    def _note_refetch(self, shard: int) -> None:
        self._n_refetches += 1
        if self._n_refetches < MAX_REFETCHES:
            return
        episodes_each = self._n_read / self._n_refetches
        self._n_refetches = self._n_read = 0
        if episodes_each < USED_SHARE * self.suite.counts[shard]:
            needed = int(self._copy_sizes.sum()) + sum(self._files.sizes([shard]).values())
            require_room(needed, f"reading {self.suite.folder} at random", IN_ORDER)


def _index_column(
    stored: IndexFile, asked: IndexFile, shard: int | None, ids: range, name: str
) -> pa.Array:
    """Read an index column for `ids`, which are a shard's episodes or the whole suite's.

    A query column comes from `asked`, and is null for an episode that `asked` does not have.
    """
    if asked is stored or name not in QUERY_COLUMNS:
        return stored.column(name, shard)
    episodes = asked.column("episode", shard).to_numpy()
    rows = np.full(len(ids), -1)
    rows[episodes - ids.start] = np.arange(len(episodes))
    return asked.column(name, shard).take(pa.array(rows, mask=rows < 0))


class _OnFirstRead:
    """`functools.cached_property` without its lock, which on Python 3.11 doubles a read's cost."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read, self._name = read, read.__name__

    def __get__(self, episode: object, _: type) -> Any:
        if episode is None:
            return self
        value = episode.__dict__[self._name] = self._read(episode)
        return value


_on_first_read: Callable[[Callable[[Any], Any]], Any] = _OnFirstRead


class StoredEpisode(Episode):
    """An Episode whose fields are copied out of the suite when they are first read."""

    _reader: EpisodeReader
    _block: Block
    _row: int
    _id: int

    @property
    def _index(self) -> Columns:
        return self._reader.index

    @_on_first_read
    def x_obs(self) -> Any:
        block, row = self._block, self._row
        return block.x_obs[row].reshape(-1, block.widths[row]).copy()

    @_on_first_read
    def x_int(self) -> Any:
        block, row = self._block, self._row
        return block.x_int[row].reshape(-1, block.widths[row]).copy()

    @_on_first_read
    def intervention(self) -> Any:
        return self._block.intervention(self._row, int(self._index.last_step[self._id]))

    @_on_first_read
    def y_true(self) -> Any:
        return narrowed(self._index.stored_y_true[self._id], self._reader.dtype)

    @_on_first_read
    def query_target(self) -> Any:
        return self._index.query_var[self._id].copy()

    @_on_first_read
    def query_time(self) -> Any:
        return narrowed(self._index.stored_query_time[self._id], self._reader.dtype)

    @_on_first_read
    def structure(self) -> Any:
        return self._index.structure[self._id]

    @_on_first_read
    def scm_id(self) -> Any:
        return self._index.arrow("scm_id")[self._id].as_py()

    @_on_first_read
    def metadata(self) -> Any:
        return self._reader.metadata(self._id)

    @_on_first_read
    def obs_times(self) -> Any:
        times = self._block.obs_times[self._row]
        return times.copy() if len(times) else None

    @_on_first_read
    def obs_mask(self) -> Any:
        mask = self._block.obs_mask[self._row]
        return mask.reshape(-1, self._block.widths[self._row]).astype(bool) if len(mask) else None
