"""Define and read the index, a table with one small row for each episode of a suite.

SQL, Polars and the array readers all get their facts from it.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json

from dotime.core.ragged import Array, Ragged
from dotime.errors import unknown
from dotime.format.episode_columns import EPISODE_COLUMNS

_int, _text, _flag = pa.int64(), pa.string(), pa.bool_()
_ints, _floats, _texts = pa.list_(_int), pa.list_(pa.float64()), pa.list_(_text)

_TYPES = {str: _text, int: _int, float: pa.float64(), bool: _flag, list[int]: _ints}

INDEX = pa.schema(
    {
        "shard": _int,
        "shard_row": _int,
        "episode": _int,
        **{name: _TYPES[column.kind] for name, column in EPISODE_COLUMNS.items()},
        # These lists have an entry for each query. A value that is not real data is null, except in
        # the `stored_` lists.
        "self_queries": pa.list_(_flag),  # the inputs hold the answer
        "query_var": _ints,
        "query_step": _ints,
        "query_time": _floats,
        "y_true": _floats,
        "y_obs": _floats,
        "query_effect": _floats,
        "stored_query_time": _floats,
        "stored_y_true": _floats,
        "stored_y_obs": _floats,
        # The intervention.
        "driven_steps": _ints,  # null where the window has no gaps
        "in_window": pa.list_(_flag),  # for each step of a window that has gaps
        "driven_times": _floats,  # null where time is the step
        "levels": _floats,  # one value, one per step, or one per step and target
        "own_schedules": _flag,
        # The arms.
        "obs_blank": _ints,  # the variables that are not real data in each arm; null if none
        "int_blank": _ints,
        "obs_columns": _ints,  # where x_obs keeps each variable, if it is to be repaired
        "absent_arm": _text,
        "measurement_noise": _flag,
        "exact": _flag,
        # The other facts.
        "hidden": _ints,
        "drivers": _ints,
        "node_names": _texts,  # the variables, then the latent nodes
        "edges": pa.list_(_ints),
        "is_drawn_graph": _flag,
        "initial_steps": _int,
        "state_at_onset": _floats,
        "default_metric": _text,
        "attributes": _text,  # a JSON object
        "static": _texts,
        "misfit": _text,  # a message if the graph or the intervention's values may be misread
    }
)

# These are the columns that `with_queries` replaces.
QUERY_COLUMNS = (
    *("n_queries", "effect", "self_query", "metadata", "self_queries", "query_var", "query_step"),
    *("query_time", "y_true", "y_obs", "query_effect"),
    *("stored_query_time", "stored_y_true", "stored_y_obs"),
)


class Columns:
    """A table whose columns are attributes, each read on first use.

    A list column becomes a Ragged, and any other a NumPy array. A null integer becomes -1.
    """

    def __init__(self, read: Callable[[str], pa.Array]) -> None:
        self.arrow = cache(read)

    def __getattr__(self, name: str) -> Any:
        column = self.arrow(name)
        if pa.types.is_list(column.type):
            unpacked: Any = Ragged.from_arrow(column)
        else:
            is_integer = pa.types.is_integer(column.type)
            unpacked = (column.fill_null(-1) if is_integer else column).to_numpy(False)
        setattr(self, name, unpacked)
        return unpacked

    def take(self, rows: Array) -> "Columns":
        chosen = pa.array(rows, pa.int64())
        return Columns(lambda name: self.arrow(name).take(chosen))


def history_rows(rows: Columns) -> Array:
    """Count each episode's rows of history. With no intervention, it ends at the first query."""
    first_query = rows.length.copy()
    np.minimum.at(first_query, rows.query_step.rows, rows.query_step.values)
    onsets = np.where(rows.onset_step >= 0, rows.onset_step, first_query)
    return np.asarray(onsets + (rows.state_at_onset.sizes > 0))


def with_column(rows: pa.Table | pa.RecordBatch, name: str, values: object) -> Any:
    """Replace the values in one column of a table or a batch."""
    return rows.set_column(rows.schema.get_field_index(name), name, values)


def episode_column(rows: Columns, name: str) -> list[Any]:
    """Return a column of the `episodes` view, or else one of the user's own attributes."""
    if name in EPISODE_COLUMNS:
        return list(rows.arrow(name).to_pylist())
    attributes = [from_json(text or "{}") for text in rows.attributes]
    own = {key for episode in attributes for key in episode}
    if name not in own:
        raise unknown("column", name, [*EPISODE_COLUMNS, *sorted(own)])
    return [episode.get(name) for episode in attributes]


class IndexFile:
    """A memory-mapped index, which stays readable even if its file is deleted."""

    def __init__(self, path: Path) -> None:
        with pa.memory_map(str(path)) as file:
            self._content = file.read_buffer()
        self._footer = footer = pq.read_metadata(pa.BufferReader(self._content))
        self._groups: dict[int, list[int]] = {}
        for number in range(footer.num_row_groups):
            group = footer.row_group(number)
            if group.num_rows:
                self._groups.setdefault(group.column(0).statistics.min, []).append(number)

    def read(self, shard: int | None = None, names: list[str] | None = None) -> pa.Table:
        groups = range(self._footer.num_row_groups) if shard is None else self._groups[shard]
        file = pq.ParquetFile(pa.BufferReader(self._content), metadata=self._footer)
        return file.read_row_groups(groups, names, use_threads=False)

    def shard_sizes(self) -> dict[int, int]:
        """Count the rows of each shard that has any."""
        return {
            shard: sum(self._footer.row_group(group).num_rows for group in groups)
            for shard, groups in self._groups.items()
        }

    def columns(self, shard: int | None = None) -> Columns:
        return Columns(lambda name: self.column(name, shard))

    def column(self, name: str, shard: int | None = None) -> pa.Array:
        return self.read(shard, [name])[name].combine_chunks()
