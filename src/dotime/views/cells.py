"""Turn a shard's arrays into tables with one row for each cell, and write them as Parquet.

This module decides which values of `observations` and `effects` are NULL. It uses only NumPy and
pyarrow, which still work in a forked process.
"""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from itertools import compress, count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dotime.core.arms import column_cells, repaired
from dotime.core.ragged import Array, Ragged
from dotime.format.shards import read_batches
from dotime.store.index import Columns
from dotime.views.cell_tables import CellTable
from dotime.workers import look_ahead

Cells = Generator[tuple[CellTable, pa.RecordBatch], None, None]

# Large row groups keep the footers quick to parse. The page index still lets a reader skip rows.
ROW_GROUP_ROWS, PAGE_ROWS = 1 << 18, 1 << 16
LONG_EPISODE_STEPS = 4096  # With more steps, a dictionary of them can outweigh the values.
KEY_BYTES = 0.8  # about what a cell's episode, step, variable and lags take in the fast encoding


def cells_of_shard(path: Path, index: Columns, dtype: str) -> Cells:
    """Yield the shard's cells in batches, each with its table. `index` has the shard's rows."""
    done = 0
    for batch in read_batches(path, columns=["x_obs", "x_int", "obs_times", "obs_mask"]):
        rows = index.take(np.arange(done, done + len(batch)))
        yield from _Episodes(batch, rows, dtype).cells()
        done += len(batch)


class _Episodes:
    """Some episodes of a shard, with NaN in place of each value that is not real data."""

    def __init__(self, batch: pa.RecordBatch, rows: Columns, dtype: str) -> None:
        self.rows = rows
        self.times = Ragged.from_arrow(batch["obs_times"])
        self.onset = np.where(rows.onset_step >= 0, rows.onset_step, rows.length)
        x_obs = repaired(Ragged.from_arrow(batch["x_obs"]), rows.obs_columns, rows.hidden)
        x_int = Ragged.from_arrow(batch["x_int"])
        self.arms = {
            "obs": _without_blanks(x_obs, rows.n_vars, rows.obs_blank, dtype),
            "int": _without_blanks(x_int, rows.n_vars, rows.int_blank, dtype),
        }
        mask = Ragged.from_arrow(batch["obs_mask"])
        if not mask.values.all():
            is_unobserved = x_obs.each(mask.sizes > 0)
            is_unobserved[is_unobserved] = ~mask.values
            self.arms["obs"].values[is_unobserved] = np.nan

    def cells(self) -> Iterator[tuple[CellTable, pa.RecordBatch]]:
        rows, onset = self.rows, self.onset
        initial = rows.initial_steps.clip(0, onset)
        has_clock = {"time": self.times.sizes > 0}
        arms = np.full(len(onset), "both")
        arms[rows.absent_arm == "int"] = "obs"
        arms[rows.absent_arm == "obs"] = "int"
        in_history = np.where((arms == "both") & self._share_history(), "same", arms)
        yield from self._phase("initial", 0 * onset, initial, in_history, has_clock)
        yield from self._phase("train", initial, onset, in_history, has_clock)
        needs = {"effect": self._need_stored_effect(), "in_window": rows.in_window.sizes > 0}
        yield from self._phase("forecast", onset, rows.length, arms, has_clock | needs)

    def _share_history(self) -> Array:
        """Flag the episodes whose arms are bit-for-bit equal before the onset."""
        x_obs, x_int = self.arms.values()
        bits = f"u{x_obs.values.itemsize}"
        differs = x_obs.values.view(bits) != x_int.values.view(bits)
        return ~x_obs.any(differs, self.onset * self.rows.n_vars)

    def _need_stored_effect(self) -> Array:
        """Flag the episodes where `int - obs` would give a number but the effect is NULL."""
        rows, (x_obs, x_int) = self.rows, self.arms.values()
        has_values = (rows.obs_blank.sizes < rows.n_vars) & (rows.int_blank.sizes < rows.n_vars)
        needs: Array = rows.diverged & has_values
        if x_obs.values.dtype == np.float64:  # the difference of two float32 cannot overflow
            with np.errstate(over="ignore", invalid="ignore"):
                needs |= x_obs.any(np.isinf(x_int.values - x_obs.values))
        return needs

    def _phase(
        self, phase: str, first: Array, end: Array, arms: Array, needs: dict[str, Array]
    ) -> Iterator[tuple[CellTable, pa.RecordBatch]]:
        """Yield each episode's cells from step `first` up to `end`, in a batch for each table."""
        remaining = end > first
        while remaining.any():
            like = remaining.argmax()
            chosen = remaining & (arms == arms[like])
            for flags in needs.values():
                chosen &= flags == flags[like]
            also_stored = tuple(compress(needs, (flags[like] for flags in needs.values())))
            table = CellTable(phase, str(arms[like]), also_stored)
            yield table, self._batch(table, first, (end - first) * chosen)
            remaining &= ~chosen

    def _batch(self, table: CellTable, first_step: Array, n_steps: Array) -> pa.RecordBatch:
        rows = self.rows
        n_cells = n_steps * rows.n_vars

        def each(per_episode: Array) -> Array:
            return np.repeat(per_episode, n_cells)

        # 32-bit division is several times faster, and an episode's cell count fits in 32 bits.
        cell = np.arange(n_cells.sum(), dtype=np.int32)
        cell += each((first_step * rows.n_vars - (n_cells.cumsum() - n_cells)).astype(np.int32))
        width = each(rows.n_vars.astype(np.int32))
        step = cell // width
        columns = {"episode": each(rows.episode), "step": step, "var": cell - step * width}
        position = each(self.arms["obs"].starts) + cell
        values = {arm: self.arms[arm].values.take(position) for arm in table.value_columns}
        columns |= {arm: _finite_or_null(values[arm]) for arm in values}
        if table.phase == "forecast":
            exact = rows.arrow("exact")
            is_exact, is_known = exact.fill_null(False), exact.is_valid()
            columns["steps_since_onset"] = step - each(rows.onset_step.astype(np.int32))
            columns["steps_since_end"] = step - each(rows.last_step.astype(np.int32))
            columns["exact"] = _flags(
                each(is_exact.to_numpy(False)), each(is_known.to_numpy(False))
            )
        if "time" in table.also_stored:
            columns["time"] = self.times.values[each(self.times.starts) + step]
        if "effect" in table.also_stored:
            with np.errstate(over="ignore", invalid="ignore"):
                effect = values["int"].astype(np.float64) - values["obs"]
            effect[each(rows.diverged)] = np.nan
            columns["effect"] = _finite_or_null(effect)
        if "in_window" in table.also_stored:
            in_window = columns["steps_since_end"] <= 0
            listed_at = each(rows.in_window.starts) + columns["steps_since_onset"]
            in_window[in_window] = rows.in_window.values[listed_at[in_window]]
            columns["in_window"] = in_window
        batch = pa.record_batch(columns)
        nullable = ("obs", "int", "effect", "exact")
        schema = pa.schema(field.with_nullable(field.name in nullable) for field in batch.schema)
        return pa.record_batch(batch.columns, schema=schema)


def _without_blanks(arm: Ragged, n_vars: Array, blank: Ragged, dtype: str) -> Ragged:
    values = arm.values.astype(dtype)
    is_all_blank = blank.sizes == n_vars
    if is_all_blank.any():
        values[arm.each(is_all_blank)] = np.nan
    values[column_cells(arm, n_vars, blank.keep(blank.each(~is_all_blank))).values] = np.nan
    return arm.like(values)


def _finite_or_null(values: Array) -> pa.Array:
    buffers = [_bitmap(np.isfinite(values)), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _flags(values: Array, is_known: Array) -> pa.Array:
    return pa.Array.from_buffers(pa.bool_(), len(values), [_bitmap(is_known), _bitmap(values)])


def _bitmap(flags: Array) -> pa.Buffer:
    """Pack flags into bits. NumPy does this ten times faster than pyarrow converts a mask."""
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def write_cells(shard: Path, index: Columns, dtype: str, folder: Path, is_alone: bool) -> None:
    """Write the shard's cells into the folder, as one Parquet file for each table.

    If no other shard is being written, a second thread makes the next batches meanwhile. With many
    shards that would only take memory.
    """
    is_long = bool((index.length > LONG_EPISODE_STEPS).any())
    is_compact = is_long or _fast_size(index, dtype) > shard.stat().st_size
    batches = cells_of_shard(shard, index, dtype)
    arriving = look_ahead(lambda _: next(batches, None), count(), threads=1, ahead=3)
    with closing(batches), closing(arriving), ExitStack() as files:
        writers: dict[CellTable, _Writer] = {}
        while cells := next(arriving if is_alone else batches, None):
            table, batch = cells
            if table not in writers:
                writer = _Writer(folder, table, batch.schema, is_compact, is_long)
                writers[table] = files.enter_context(closing(writer))
            writers[table].write(batch)
    # Arrow would otherwise keep what each shard's thread freed, which adds up over a suite.
    pa.default_memory_pool().release_unused()


def _fast_size(index: Columns, dtype: str) -> float:
    """Estimate the bytes that the shard's cells take if their values are not compressed."""
    n_vars, length = index.n_vars, index.length
    n_obs = (n_vars - index.obs_blank.sizes) * (index.absent_arm != "obs")
    n_int = (n_vars - index.int_blank.sizes) * (index.absent_arm != "int")
    shared_steps = index.onset_step.clip(0) * index.arrow("exact").fill_null(False).to_numpy(False)
    n_values = (n_obs * length + n_int * (length - shared_steps)).sum()
    return float(n_values * np.dtype(dtype).itemsize + KEY_BYTES * (n_vars * length).sum())


class _Writer:
    """Writes batches of any size to one Parquet file, in full row groups.

    The fast encoding leaves the values uncompressed. The compact one compresses them as a shard
    does, and is used where the copy would otherwise be larger than the shard.
    """

    def __init__(
        self, folder: Path, table: CellTable, schema: pa.Schema, is_compact: bool, is_long: bool
    ) -> None:
        self._table, self._draft, self._n_rows = table, folder / table.file_name(0), 0
        values = [name for name in ("obs", "int", "effect") if name in schema.names]
        flags = [name for name in ("exact", "in_window") if name in schema.names]
        encodings = dict.fromkeys(flags, "RLE")
        codecs = dict.fromkeys(schema.names, "zstd" if is_compact else "lz4")
        if is_compact:
            encodings |= dict.fromkeys(values, "BYTE_STREAM_SPLIT")
        else:
            codecs |= dict.fromkeys(values, "none")
        if is_long:
            encodings |= {name: "DELTA_BINARY_PACKED" for name in schema.names if "step" in name}
            encodings |= {name: "BYTE_STREAM_SPLIT" for name in schema.names if name == "time"}
        keys = [name for name in schema.names if name not in (*values, *encodings)]
        self._file = pq.ParquetWriter(
            self._draft,
            schema,
            use_dictionary=keys,
            column_encoding=encodings,
            compression=codecs,
            store_schema=False,
            write_batch_size=1 << 14,
            max_rows_per_page=PAGE_ROWS,
            write_page_index=True,
        )
        self._waiting = schema.empty_table()

    def write(self, batch: pa.RecordBatch) -> None:
        self._n_rows += len(batch)
        rows = pa.concat_tables([self._waiting, pa.table(batch)])
        in_full_groups = len(rows) - len(rows) % ROW_GROUP_ROWS
        if in_full_groups:
            self._file.write_table(rows[:in_full_groups], ROW_GROUP_ROWS)
        self._waiting = rows[in_full_groups:]

    def close(self) -> None:
        with self._file:
            if len(self._waiting):
                self._file.write_table(self._waiting)
        self._draft.rename(self._draft.with_name(self._table.file_name(self._n_rows)))
