"""A chunk is a group of episodes in memory: their rows of the index and views of their arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json

from dotime.core.arms import repaired
from dotime.core.episode import Episode
from dotime.core.intervention import InterventionSpec
from dotime.core.ragged import Array, Ragged
from dotime.errors import DataError
from dotime.format.rows import RowError
from dotime.format.writer import to_batch, to_rows
from dotime.store.decoding import decode
from dotime.store.index import Columns


def as_copied(batch: pa.RecordBatch, dtype: Any, repairs: Columns | None = None) -> pa.RecordBatch:
    """Convert a shard's rows to the layout of an array copy, which NumPy can view directly.

    That layout has no null values, and stores each flag as a whole byte.
    """
    x_obs, x_int, mask = (Ragged.from_arrow(batch[name]) for name in ("x_obs", "x_int", "obs_mask"))
    if repairs:
        x_obs = repaired(x_obs, repairs.obs_columns, repairs.hidden)
    return pa.record_batch(
        {
            **{name: batch[name] for name in ("n_vars", "intervention_json", "obs_times")},
            "x_obs": x_obs.like(x_obs.values.astype(dtype, copy=False)).to_arrow(),
            "x_int": x_int.like(x_int.values.astype(dtype, copy=False)).to_arrow(),
            "obs_mask": mask.like(mask.values.astype(np.uint8)).to_arrow(),
        }
    )


class Block(Columns):
    """One record batch of a shard's array copy, which is its memory-mapped Arrow file."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        super().__init__(batch.column)
        self.batch = batch
        self.widths: list[int] = self.n_vars.tolist()

    def intervention(self, row: int, last_step: int) -> InterventionSpec:
        stored = from_json(self.arrow("intervention_json")[row].as_py())
        return InterventionSpec.from_dict(stored, last_step=None if last_step < 0 else last_step)


@dataclass(frozen=True)
class Chunk:
    rows: Columns
    places: list[tuple[Block, int]]  # each episode's block, and its row there
    dtype: Any

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> Self:
        """Make a chunk from Episode objects, by decoding them as if they were in a shard."""
        rows = list(to_rows(episodes))
        batch = to_batch(rows)
        try:
            index = decode(batch, lambda _: {}, repair=False)
        except RowError as error:
            raise DataError(f"episode {error.row}: {error}") from None
        dtype = np.result_type(*{row[arm].dtype for row in rows for arm in ("x_obs", "x_int")})
        return cls.of_rows([batch], pa.table(index), [episode.id for episode in episodes], dtype)

    @classmethod
    def of_rows(
        cls, batches: list[pa.RecordBatch], decoded: pa.Table, ids: Sequence[int | None], dtype: Any
    ) -> Self:
        """Make a chunk from rows in memory and the result of `decode` for them."""
        index = decoded.append_column("episode", pa.array(ids, pa.int64()))
        blocks = [Block(as_copied(batch, dtype)) for batch in batches]
        places = [(block, row) for block in blocks for row in range(len(block.batch))]
        return cls(Columns(lambda name: index[name].combine_chunks()), places, dtype)

    def __len__(self) -> int:
        return len(self.places)

    def grids(self, column: str) -> list[Array]:
        """Return a read-only (length, n_vars) array per episode. A missing mask has no rows."""
        if column not in self._grids:
            self._grids[column] = [
                getattr(block, column)[row].reshape(-1, block.widths[row])
                for block, row in self.places
            ]
        return list(self._grids[column])

    def stacked(self, column: str) -> Array | None:
        """Return the grids as one read-only array, or None if they are uneven or not adjacent."""
        length, n_vars = self.rows.length, self.rows.n_vars
        if self._stretch is None or np.ptp(length) or np.ptp(n_vars):
            return None
        values: Array = self._stretch[column].flatten().to_numpy()
        return values.reshape(len(self), length[0], n_vars[0])

    def may_have(self, column: str) -> bool:
        """Return False if no episode can have values in `column`: `obs_mask` or `obs_times`."""
        return any(len(getattr(block, column).values) for block in self._blocks)

    def has_grid_of_doses(self) -> Array:
        """Flag the episodes whose intervention values are known to have shape (times, targets)."""
        if self._stretch is None:
            return np.zeros(len(self), bool)
        is_nested = pc.match_substring(self._stretch["intervention_json"], "[[")
        return np.asarray(is_nested.to_numpy(zero_copy_only=False))

    @cached_property
    def _grids(self) -> dict[str, list[Array]]:
        """The views that `grids` has made, since working out the scales asks for them often."""
        return {}

    @cached_property
    def _blocks(self) -> set[Block]:
        return {block for block, _ in self.places}

    @cached_property
    def _stretch(self) -> pa.RecordBatch | None:
        """The episodes' rows, if they follow one another in one block."""
        block, first = self.places[0]
        rows = [row for _, row in self.places]
        is_unbroken = len(self._blocks) == 1 and rows == list(range(first, first + len(rows)))
        return block.batch.slice(first, len(rows)) if is_unbroken else None

    def clocks(self) -> list[Array]:
        """Return each episode's read-only times. They are empty for an episode with no clock."""
        if not self.may_have("obs_times"):
            return [np.empty(0)] * len(self)
        return [block.obs_times[row] for block, row in self.places]

    def copied(self) -> pa.RecordBatch:
        """Gather these episodes' rows from the array copies into one batch."""
        blocks = [block for block, _ in self.places]
        rows = np.array([row for _, row in self.places])
        if len(set(blocks)) == 1:
            return _rows_of(blocks[0].batch, rows)
        slots: dict[Block, list[int]] = {}
        for slot, block in enumerate(blocks):
            slots.setdefault(block, []).append(slot)
        gathered = pa.concat_batches([_rows_of(one.batch, rows[own]) for one, own in slots.items()])
        return _rows_of(gathered, np.argsort(np.concatenate(list(slots.values()))))

    def interventions(self) -> list[InterventionSpec]:
        ends = zip(self.places, self.rows.last_step.tolist(), strict=True)
        return [block.intervention(row, last_step) for (block, row), last_step in ends]


def _rows_of(batch: pa.RecordBatch, rows: Array) -> pa.RecordBatch:
    is_one_stretch = (np.diff(rows) == 1).all()
    return batch.slice(rows[0], len(rows)) if is_one_stretch else batch.take(rows)


def narrowed(values: Array, dtype: Any) -> Array:
    """Copy float64 values into `dtype`, or keep them as float64 if any value would change."""
    with np.errstate(over="ignore"):
        narrow = values.astype(dtype)
    return narrow if narrow.astype(np.float64).tobytes() == values.tobytes() else values.copy()
