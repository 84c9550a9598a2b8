"""Reading a suite's episodes, one at a time or many at once."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import from_json

from dotime.core.episode import Episode
from dotime.store.admission import Admitted
from dotime.store.arrays import map_copy
from dotime.store.chunk import Block, Chunk, narrowed
from dotime.store.columns import Columns, IndexFile

CHUNK_CELLS = 1 << 20  # of one arm, padding included
CHUNK_EPISODES = 512


class EpisodeReader:
    def __init__(self, suite: Admitted, index: Path) -> None:
        self.suite, self._file = suite, IndexFile(index)
        self.index = self._file.columns()
        self._shard_index = cache(self._file.columns)
        self._mapped: dict[int, tuple[list[int], list[Block]]] = {}

    def __getitem__(self, episode: int) -> Episode:
        found = StoredEpisode.__new__(StoredEpisode)
        found._reader, found.id, found._id = self, episode, episode
        found._block, found._row = self._place(episode)
        return found

    def chunk(self, ids: Sequence[int]) -> Chunk:
        rows = self.index.take(np.asarray(ids, np.int64))
        return Chunk(rows, [self._place(episode) for episode in ids], self.suite.dtype)

    def chunks(self, ids: Sequence[int]) -> Iterator[Chunk]:
        """All of `ids` in their order, in chunks that are small even when padded."""
        order, start = np.asarray(ids, np.int64), 0
        is_one_pass = bool((np.diff(order) > 0).all())
        while start < len(order):
            ahead = order[start : start + CHUNK_EPISODES]
            length, n_vars = (
                np.maximum.accumulate(sizes[ahead])
                for sizes in (self.index.length, self.index.n_vars)
            )
            size = max(
                1, int((np.arange(1, len(ahead) + 1) * length * n_vars <= CHUNK_CELLS).sum())
            )
            if is_one_pass:  # unmap the previous shard, which counts towards memory use
                self._mapped.pop(self.suite.shard_of(ahead[0]) - 1, None)
            yield self.chunk(ahead[:size].tolist())
            start += size

    def metadata(self, episode: int) -> Any:
        """Read by shard, since the whole column can be large."""
        shard = self.suite.shard_of(episode)
        texts = self._shard_index(shard).arrow("metadata")
        return from_json(texts[episode - self.suite.starts[shard]].as_py())

    @cached_property
    def dtype(self) -> str:
        return self.suite.dtype

    def _place(self, episode: int) -> tuple[Block, int]:
        shard = self.suite.shard_of(episode)
        starts, blocks = self._mapped.get(shard) or self._map(shard)
        block = bisect_right(starts, episode) - 1
        return blocks[block], episode - starts[block]

    def _map(self, shard: int) -> tuple[list[int], list[Block]]:
        batches = map_copy(self.suite, self._file, shard)
        starts = list(accumulate(map(len, batches), initial=self.suite.starts[shard]))
        mapped = self._mapped[shard] = starts, [Block(batch) for batch in batches]
        return mapped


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
