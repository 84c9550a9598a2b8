"""Episodes from a memory-mapped Arrow copy of each shard, made when it is first needed.

Only pyarrow and NumPy are used here, because both keep working in a forked worker.
"""

from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic_core import from_json

from dotime.core.episode import Episode
from dotime.core.intervention import InterventionSpec
from dotime.files import ends_with
from dotime.format.shards import Lists, read_ahead, read_batches
from dotime.store.admission import Admitted
from dotime.store.derived import derive

_FROM_SHARD = ("intervention_json", "query_target", "query_time", "y_true", "obs_times", "obs_mask")
_FROM_INDEX = ("structure", "scm_id", "n_vars", "last_step", "metadata")


class Block:
    """A record batch of the copy. Each column is unpacked when it is first read."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self._batch = batch

    def grid(self, column: Lists, row: int) -> NDArray[Any]:
        """A copy of one row's list, as (length, n_vars)."""
        bounds = column.bounds
        return column.values[bounds[row] : bounds[row + 1]].reshape(-1, self.n_vars[row]).copy()

    def __getattr__(self, name: str) -> Any:
        column = self._batch[name]
        if pa.types.is_list(column.type):
            column = Lists(column)
        elif pa.types.is_integer(column.type):
            column = column.to_pylist()
        setattr(self, name, column)
        return column


class _OnFirstRead:
    """`functools.cached_property`, less the lock that doubles its cost on Python 3.11."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read, self._name = read, read.__name__

    def __get__(self, episode: object, _: type) -> Any:
        if episode is None:
            return self
        value = episode.__dict__[self._name] = self._read(episode)
        return value


_on_first_read: Callable[[Callable[[Any], Any]], Any] = _OnFirstRead


class StoredEpisode(Episode):
    """An Episode whose fields are copied out of its block when they are first read."""

    _block: Block
    _row: int

    def _narrowed(self, values: NDArray[np.float64]) -> NDArray[Any]:
        """In the arms' dtype, unless that would change a value."""
        with np.errstate(over="ignore"):
            narrow: NDArray[Any] = values.astype(self._block.x_obs.values.dtype)
        return narrow if narrow.astype(np.float64).tobytes() == values.tobytes() else values.copy()

    @_on_first_read
    def x_obs(self) -> Any:
        return self._block.grid(self._block.x_obs, self._row)

    @_on_first_read
    def x_int(self) -> Any:
        return self._block.grid(self._block.x_int, self._row)

    @_on_first_read
    def intervention(self) -> Any:
        stored = from_json(self._block.intervention_json[self._row].as_py())
        return InterventionSpec.from_dict(stored, last_step=self._block.last_step[self._row])

    @_on_first_read
    def y_true(self) -> Any:
        return self._narrowed(self._block.y_true[self._row])

    @_on_first_read
    def query_target(self) -> Any:
        return self._block.query_target[self._row].copy()

    @_on_first_read
    def query_time(self) -> Any:
        return self._narrowed(self._block.query_time[self._row])

    @_on_first_read
    def structure(self) -> Any:
        return self._block.structure[self._row].as_py()

    @_on_first_read
    def scm_id(self) -> Any:
        return self._block.scm_id[self._row]

    @_on_first_read
    def metadata(self) -> Any:
        return from_json(self._block.metadata[self._row].as_py())

    @_on_first_read
    def obs_times(self) -> Any:
        times = self._block.obs_times[self._row]
        return None if times is None else times.copy()

    @_on_first_read
    def obs_mask(self) -> Any:
        masks = self._block.obs_mask
        return None if masks[self._row] is None else self._block.grid(masks, self._row).view(bool)


class EpisodeReader:
    def __init__(self, suite: Admitted) -> None:
        self._suite = suite
        self._mapped: dict[int, tuple[list[int], list[Block]]] = {}

    def __getitem__(self, episode: int) -> Episode:
        shard = self._suite.shard_of(episode)
        starts, blocks = self._mapped.get(shard) or self._map(shard)
        block = bisect_right(starts, episode) - 1
        found = StoredEpisode.__new__(StoredEpisode)
        found._block, found._row, found.id = blocks[block], episode - starts[block], episode
        return found

    def _map(self, shard: int) -> tuple[list[int], list[Block]]:
        suite = self._suite.current()
        name = f"arrays/{suite.key}-{suite.dtype}-{shard:04d}.arrow"
        with suite.reading():
            path = derive(
                suite.root,
                name,
                partial(_write_copy, suite, shard),
                partial(ends_with, magic=b"ARROW1"),
            )
        with pa.memory_map(str(path)) as file:
            batches = pa.ipc.open_file(file).read_all().to_batches()
        starts = list(accumulate(map(len, batches), initial=suite.starts[shard]))
        self._mapped[shard] = starts, [Block(batch) for batch in batches]
        return self._mapped[shard]


def read_index(suite: Admitted, columns: list[str], shard: int | None = None) -> pa.Table:
    """Columns of the index, for the whole suite or for one shard."""
    with pq.ParquetFile(suite.current().index) as index:
        if shard is None:
            return index.read(columns, use_threads=False)
        groups = map(index.metadata.row_group, range(index.num_row_groups))
        wanted = [
            i for i, g in enumerate(groups) if g.num_rows and g.column(0).statistics.min == shard
        ]
        return index.read_row_groups(wanted, columns, use_threads=False)


def _write_copy(suite: Admitted, shard: int, path: Path) -> None:
    index = read_index(suite, [*_FROM_INDEX, "obs_columns", "hidden"], shard)
    writer, done = None, 0
    with pa.OSFile(str(path), "wb") as file:
        for batch in read_ahead(read_batches(suite.shards[shard])):
            decoded = index.slice(done, len(batch))
            done += len(batch)
            columns = {name: batch[name] for name in _FROM_SHARD}
            columns |= {name: decoded[name].combine_chunks() for name in _FROM_INDEX}
            columns["obs_mask"] = _recast(batch["obs_mask"], "bool", stored_as=np.uint8)
            columns["x_int"] = _recast(batch["x_int"], suite.dtype)
            columns["x_obs"] = _recast(batch["x_obs"], suite.dtype, repairs=decoded)
            copy = pa.record_batch(columns)
            writer = writer or pa.ipc.new_file(file, copy.schema)
            writer.write_batch(copy)
        if writer:
            writer.close()
    suite.current()  # nothing may be kept of a shard that changed while it was read


def _recast(
    column: pa.ListArray, dtype: str, *, stored_as: Any = None, repairs: pa.Table | None = None
) -> pa.ListArray:
    """With no null values and whole bytes, so that NumPy can view the mapped file."""
    lists = Lists(column)
    lists.values = lists.values.astype(dtype)
    if repairs is not None and repairs["obs_columns"].null_count < len(repairs):
        orders, hidden = repairs["obs_columns"].to_pylist(), repairs["hidden"].to_pylist()
        for row, order in enumerate(orders):
            if order:
                arm = lists[row].reshape(-1, len(order))
                arm[:] = arm[:, order]
                arm[:, hidden[row]] = 0
    values = lists.values.view(stored_as or dtype)
    return pa.ListArray.from_arrays(lists.offsets, values, mask=column.is_null())
