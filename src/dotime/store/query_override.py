"""Build a second index for `with_queries`, in which new queries replace the stored ones."""

import hashlib
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from dotime.core.metadata import (
    metadata_json,
    parse_metadata,
    read_facts,
    with_facts,
    without_query_notes,
)
from dotime.core.query_rows import self_queries
from dotime.core.ragged import Array, Ragged
from dotime.errors import UsageError
from dotime.store.admission import OpenedSuite
from dotime.store.decoding import query_columns
from dotime.store.derived import derive
from dotime.store.index import INDEX, QUERY_COLUMNS, Columns, IndexFile, with_column
from dotime.store.indexing import open_index_file
from dotime.store.reader import EpisodeReader, open_reader


@dataclass(frozen=True, eq=False)
class QueryOverride:
    """Queries that replace a suite's own.

    They are distinct and within range, and are sorted by episode, step and variable.
    """

    episode: Array
    step: Array
    var: Array
    # The episodes that the new index has rows for, in order, if it is not the whole suite's.
    selection: Array | None = None

    @cached_property
    def digest(self) -> str:
        return _digest(np.stack([self.episode, self.step, self.var]))

    @cached_property
    def key(self) -> str:
        """The text that tells this index from others of the same suite."""
        return self.digest if self.selection is None else self.digest + _digest(self.selection)

    def index_for(self, suite: OpenedSuite) -> Path:
        """Return the path of the index, building it if necessary."""
        name = f"index/{suite.key}-{self.key}.parquet"
        return derive(suite.root, name, partial(self._write, suite))

    def _write(self, suite: OpenedSuite, path: Path) -> None:
        stored, reader = IndexFile(suite.index), open_reader(suite, suite.index)
        selection = np.arange(suite.starts[-1]) if self.selection is None else self.selection
        counts = np.bincount(np.searchsorted(selection, self.episode), minlength=len(selection))
        steps, variables = Ragged(self.step, counts), Ragged(self.var, counts)
        bounds = np.searchsorted(selection, suite.starts)
        with open_index_file(path) as writer:
            for shard in np.flatnonzero(np.diff(bounds)).tolist():
                own = np.arange(bounds[shard], bounds[shard + 1])
                table = stored.read(shard).take(selection[own] - suite.starts[shard])
                rows = Columns(table.combine_chunks().to_batches()[0].column)
                new = _columns(reader, rows, steps.take(own), variables.take(own))
                for name in QUERY_COLUMNS:
                    values = pa.array(new[name], INDEX.field(name).type)
                    table = with_column(table, name, values)
                writer.write_table(table.cast(INDEX))


def _digest(values: Array) -> str:
    return hashlib.sha256(values.astype(np.int64).tobytes()).hexdigest()[:24]


def _columns(
    reader: EpisodeReader, rows: Columns, steps: Ragged, asked: Ragged
) -> dict[str, object]:
    y_true, y_obs = np.empty((2, len(steps.values)))
    times, is_observed = steps.values.astype(np.float64), np.ones(len(y_obs), bool)
    chosen = np.flatnonzero(steps.sizes)
    arrays = (
        episode
        for chunk in reader.chunks(rows.episode[chosen].tolist())
        for episode in zip(
            *map(chunk.grids, ("x_obs", "x_int", "obs_mask")), chunk.clocks(), strict=True
        )
    )
    for row, (x_obs, x_int, mask, clock) in zip(chosen.tolist(), arrays, strict=True):
        own, cells = slice(*steps.offsets[row : row + 2]), (steps[row], asked[row])
        # With no intervention, the observational arm is what there is to predict.
        y_true[own] = (x_obs if rows.absent_arm[row] == "int" else x_int)[cells]
        y_obs[own] = np.nan if rows.measurement_noise[row] or rows.absent_arm[row] else x_obs[cells]
        if len(mask):
            is_observed[own] = mask[cells]
        if len(clock):
            times[own] = clock[steps[row]]
    is_placeholder = rows.int_blank.contains(asked) | ~np.isfinite(y_true)
    if is_placeholder.any():
        first = is_placeholder.argmax()
        row = asked.rows[first]
        cause = "the cell is missing"
        if asked.values[first] in rows.hidden[row]:
            cause = "the variable is hidden"
        elif rows.diverged[row]:
            cause = "the run diverged; select with where('NOT diverged') first"
        raise UsageError(
            f"episode {rows.episode[row]} has no value of var {asked.values[first]} "
            f"at step {steps.values[first]} to predict: {cause}"
        )
    history_rows = rows.onset_step + (rows.state_at_onset.sizes > 0)
    columns = query_columns(
        asked=asked,
        steps=steps,
        stored_times=steps.like(steps.values.astype(np.float64)),
        stored_y_true=steps.like(y_true),
        times=times,
        stored_y_obs=y_obs,
        is_observed=is_observed,
        is_self_query=self_queries(asked, steps, rows.treated, rows.drivers, history_rows),
        obs_blank=rows.obs_blank,
        int_blank=rows.int_blank,
        diverged=rows.diverged,
    )
    return columns | {
        "metadata": list(map(cache(_with_query_steps), rows.metadata, steps.tuples()))
    }


def _with_query_steps(text: str, steps: tuple[int, ...]) -> str:
    metadata = without_query_notes(parse_metadata(text))
    facts = read_facts(metadata)
    unknown = (None,) * len(steps) if facts.measurement_noise else None
    return metadata_json(
        with_facts(metadata, facts._replace(query_steps=steps, clean_y_obs=unknown))
    )
