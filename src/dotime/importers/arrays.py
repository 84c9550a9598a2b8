"""Converts the arguments of `from_arrays` to slabs for the builder, copying one slab at a time."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dotime.core.facts import Facts
from dotime.core.numbers import is_tensor, real_array, to_numpy
from dotime.core.ragged import Array, Ragged
from dotime.core.text import require_text
from dotime.errors import DataError, UsageError, unknown
from dotime.format.writer import RowBatches
from dotime.importers.builder import build_rows, slab_episodes
from dotime.importers.labels import LABELS, Labels, read_labels
from dotime.importers.slabs import DECLARATIONS, Slab, declare
from dotime.importers.survey import survey
from dotime.tables.arrow_columns import arrow_column, as_text, distinct
from dotime.tables.keys import column_key
from dotime.tables.spill import LazySequence

ARRAYS = ("x_obs", "x_int", "driven", "shift", "queries", "length", "times")
ARGUMENTS = (*ARRAYS, "var_names", "episodes", *DECLARATIONS)


def read_arrays(arguments: Mapping[str, Any]) -> RowBatches:
    """Build shard rows from the arguments of `from_arrays`, apart from the name and version."""
    for key in arguments.keys() - set(ARGUMENTS):
        raise UsageError(str(unknown("argument of from_arrays", key, ARGUMENTS)))
    given = {key: value for key, value in arguments.items() if value is not None}
    arrays = {name: _as_array(name, given[name]) for name in ARRAYS if name in given}
    n_episodes, n_steps, n_vars = shape = _checked_shape(arrays)
    if "times" in arrays:
        arrays["times"] = np.broadcast_to(_seconds(arrays["times"]), shape[:2])
    cells_each = n_steps * n_vars
    if _is_array_of_flags(given.get("edges")):
        arrays["edges"] = _checked_graphs(given.pop("edges"), n_episodes, n_vars)
        cells_each += math.prod(arrays["edges"].shape[1:])
    names = _checked_names(given.get("var_names"), n_vars)
    declared = declare(names, n_vars, given, as_text=False)
    labels = _labels(given.get("episodes", {}), n_episodes, declared.facts)

    size = slab_episodes(cells_each, labels)
    cuts = [
        _EpisodeRange(arrays, labels, slice(at, at + size)) for at in range(0, n_episodes, size)
    ]
    slabs = LazySequence(lambda number: cuts[number].slab(), len(cuts))
    if "x_int" in arrays and not any(slab.is_treated.any() for slab in slabs):
        raise DataError("no episode has a driven cell within its length; give such runs as x_obs")
    known = survey(slabs, labels, declared)
    batches = (batch for slab in slabs for batch in build_rows(slab, known.of(slab)).batches)
    arms = [_numbers(name, arrays[name][:1, :1]) for name in ("x_obs", "x_int") if name in arrays]
    return RowBatches(batches, np.result_type(np.float32, *arms), known.notes)


class _EpisodeRange:
    """A range of episodes in the user's padded arrays. The first array must be x_obs or x_int."""

    def __init__(self, arrays: Mapping[str, Any], labels: Labels, episodes: slice) -> None:
        self._arrays = {name: array[episodes] for name, array in arrays.items()}
        self._first, self._types = episodes.start, labels.columns["intervention_type"][episodes]
        count, self._n_steps, self._n_vars = next(iter(self._arrays.values())).shape
        self._length = np.full(count, self._n_steps)
        if "length" in arrays:
            length = _numbers("length", self._arrays["length"])
            fits = (length >= 1) & (length <= self._n_steps) & (length == np.round(length))
            self._refuse(~fits, f"length must be a whole number from 1 to {self._n_steps}")
            self._length = length.astype(np.int64)

    def slab(self) -> Slab:
        x_int, driven = self._rows("x_int"), self._cells("driven")
        doses, types = self._doses(driven, x_int)
        return Slab(
            first=self._first,
            length=self._length,
            n_vars=np.full(len(self._length), self._n_vars),
            x_obs=self._rows("x_obs"),
            x_int=x_int,
            times=self._rows("times"),
            driven=driven,
            doses=doses,
            types=types,
            queries=self._cells("queries") if "queries" in self._arrays else None,
            edges=self._edges() if "edges" in self._arrays else None,
        )

    def _edges(self) -> Ragged:
        """List each episode's edges, in order of source, target and lag."""
        numbers = _numbers("edges", self._arrays["edges"])
        is_other: Array = (numbers != 0) & (numbers != 1)
        cause = "edges must be true or false; if they are weights, pass edges != 0"
        self._refuse(np.logical_or.reduce(is_other, axis=(1, 2, 3)), cause)
        cause = "edges: a variable can act on itself only at a lag above 0, and lags count from 0"
        self._refuse(numbers[:, 0].trace(axis1=1, axis2=2) > 0, cause)
        episodes, *triples = np.nonzero(numbers.transpose(0, 2, 3, 1))
        return Ragged(np.column_stack(triples), np.bincount(episodes, minlength=len(numbers)))

    def _cells(self, name: str) -> Ragged:
        """Return each episode's cells that are true in the named boolean array."""
        if name not in self._arrays:
            return Ragged(np.empty(0, np.int64), np.zeros_like(self._length))
        flags = self._arrays[name]
        if type(flags) is not np.ndarray or flags.dtype != bool:
            numbers = _numbers(name, flags)
            flags = numbers == 1
            is_flag = flags | (numbers == 0) | np.isnan(numbers)
            self._refuse(~is_flag, f"{name} must be true or false")
        cells = np.flatnonzero(self._unpadded(flags))
        if name == "queries" and len(cells) < np.count_nonzero(flags):
            is_padding = np.arange(self._n_steps) >= self._length[:, None]
            cause = "a query is past the episode's length, which counts its steps"
            self._refuse(flags & is_padding[..., None], cause)
        ends = cells.searchsorted(self._length.cumsum() * self._n_vars)
        return Ragged(cells, np.diff(ends, prepend=0))

    def _doses(self, driven: Ragged, x_int: Array | None) -> tuple[Array, pa.Array]:
        """Return the dose at each driven cell, and each episode's intervention type if known."""
        types, shift = self._types, self._rows("shift")
        doses = np.empty(0) if x_int is None else x_int.ravel()[driven.values]
        shifts = np.full(len(doses), np.nan) if shift is None else shift.ravel()[driven.values]
        # An episode that states no type is soft if it has a shift.
        if shift is not None:
            has_shift = driven.any(~np.isnan(shifts))
            types = pc.coalesce(types, pc.if_else(has_shift, "soft", pa.scalar(None, pa.string())))
        is_soft = pc.equal(types, "soft").fill_null(False).to_numpy(zero_copy_only=False)
        if shift is not None or is_soft.any():
            is_ignored = driven.any(np.abs(shifts) > 0) & ~is_soft
            self._refuse(is_ignored, "has a shift, but its intervention_type is not soft")
            cause = "a soft intervention needs shift, which says what it adds at each driven cell"
            self._refuse(driven.any(~np.isfinite(shifts)) & is_soft, cause)
            doses = np.where(driven.each(is_soft), shifts, doses)
        self._refuse(driven.any(~np.isfinite(doses)), "a driven cell has no value in x_int")
        return doses, types

    def _rows(self, name: str) -> Array | None:
        if name not in self._arrays:
            return None
        return self._unpadded(_numbers(name, self._arrays[name]))

    def _unpadded(self, array: Array) -> Array:
        """Stack the steps of all the episodes, without their padding."""
        rows = array.reshape(-1, *array.shape[2:])
        if (self._length == self._n_steps).all():
            return np.ascontiguousarray(rows)
        return rows.compress((np.arange(self._n_steps) < self._length[:, None]).ravel(), axis=0)

    def _refuse(self, is_bad: Array, cause: str) -> None:
        if is_bad.any():
            episode, *cell = np.unravel_index(is_bad.argmax(), is_bad.shape)
            place = f", step {cell[0]}, var {cell[1]}" if cell else ""
            raise DataError(f"episode {self._first + episode}{place}: {cause}")


def _as_array(name: str, array: Any) -> Any:
    """Convert to an array. Masked arrays and tensors are kept, and converted slab by slab."""
    if is_tensor(array) or isinstance(array, np.ndarray):
        return array
    try:
        if isinstance(array, list | tuple) and any(map(np.ma.isMaskedArray, array)):
            return np.ma.stack(array)
        return np.asarray(array)
    except ValueError:
        advice = "" if name == "edges" else ", and give their length"
        raise UsageError(f"{name}: pad the episodes to one shape{advice}") from None


def _numbers(name: str, array: Any) -> Array:
    try:
        return real_array(array)
    except (ValueError, TypeError) as error:
        raise DataError(f"{name}: {error}") from None


def _seconds(times: Any) -> Array:
    plain = to_numpy(times)
    if plain.dtype.kind not in "mM":
        return _numbers("times", times).astype(np.float64, copy=False)
    since = plain - np.datetime64(0, "s") if plain.dtype.kind == "M" else plain
    seconds: Array = since / np.timedelta64(1, "s")
    return seconds


def _checked_shape(arrays: Mapping[str, Any]) -> tuple[int, int, int]:
    arm = "x_obs" if "x_obs" in arrays else "x_int"
    if arm not in arrays:
        raise UsageError("from_arrays needs x_obs, x_int or both")
    if "driven" not in arrays and ("x_int" in arrays or "shift" in arrays):
        needy = "x_int" if "x_int" in arrays else "shift"
        raise UsageError(f"{needy} needs driven, which marks the cells that the intervention set")
    if "driven" in arrays and "x_int" not in arrays:
        raise UsageError("driven marks cells of x_int; give runs under an intervention as x_int")
    shape = tuple(arrays[arm].shape)
    if len(shape) != 3 or 0 in shape:
        raise UsageError(f"{arm} needs the shape (episodes, steps, variables), not {shape}")
    for name, array in arrays.items():
        allowed = {"length": [shape[:1]], "times": [shape[1:2], shape[:2]]}.get(name, [shape])
        if tuple(array.shape) not in allowed:
            needed = " or ".join(map(str, allowed))
            raise UsageError(f"{name} has the shape {tuple(array.shape)}, but needs {needed}")
    return shape


def _is_array_of_flags(edges: Any) -> bool:
    """Tell an array of graphs, perhaps in nested lists, from a list of (source, target, lag)."""
    n_levels = 0
    while isinstance(edges, list | tuple) and edges:
        edges, n_levels = edges[0], n_levels + 1
    is_adjacency_matrix = getattr(edges, "dtype", None) == np.dtype(bool)
    return n_levels + getattr(edges, "ndim", 0) > 2 or is_adjacency_matrix


def _checked_graphs(edges: Any, n_episodes: int, n_vars: int) -> Any:
    graphs = _as_array("edges", edges)
    shape = tuple(graphs.shape)
    if shape[:1] + shape[2:] != (n_episodes, n_vars, n_vars) or not shape[1]:
        raise UsageError(
            f"edges has the shape {shape}, but an array of graphs needs (episodes, lags from 0, "
            f"source, target), which is ({n_episodes}, lags, {n_vars}, {n_vars}) here"
        )
    return graphs


def _checked_names(var_names: Any, n_vars: int) -> tuple[str, ...] | None:
    if var_names is None:
        return None
    names = (var_names,) if isinstance(var_names, str) else tuple(map(str, var_names))
    if not len(names) == len(set(names)) == n_vars:
        raise UsageError(f"var_names needs {n_vars} different names, not {list(names)}")
    for name in names:
        require_text("a name in var_names", name)
    return names


def _labels(episodes: Any, count: int, shared: Facts) -> Labels:
    def fault(cause: str, row: int) -> DataError:
        return DataError(f"episodes: row {row}: {cause}")

    spellings = {column_key(name): name for name in (*shared.static, *LABELS, "plan")}
    columns: dict[str, pa.Array] = {}
    for header, values in _columns(episodes, shared).items():
        name = spellings.get(column_key(str(header)), str(header))
        if name in columns:
            raise UsageError(f"episodes has the column {name!r} twice")
        require_text("episodes: a column's name", name)
        try:
            columns[name] = arrow_column(values, count)
        except UnicodeEncodeError as error:
            raise DataError(f"episodes: {name} {error.object!r} is not valid Unicode") from None
        if len(columns[name]) != count:
            rows = len(columns[name])
            raise UsageError(f"episodes: {name} has {rows:,} rows for {count:,} episodes")
    if "plan" in columns and not {"episode", "unit"} & columns.keys():
        raise UsageError("episodes has a plan column, so it also needs an episode column")
    plans = columns.pop("plan", pa.nulls(count))
    if "episode" in columns:
        if columns["episode"].null_count:
            row = pc.index(columns["episode"].is_null(), True).as_py()
            raise fault("a row has no episode", row)
        ids, variants = (distinct(as_text(keys))[1] for keys in (columns["episode"], plans))
        firsts = np.unique(ids.astype(np.int64) * count + variants, return_index=True)[1]
        repeats = np.setdiff1d(np.arange(count), firsts)
        if len(repeats):
            raise fault("repeats an episode; add a plan column to tell its rows apart", repeats[0])
    return read_labels(columns, plans, shared, fault)


def _columns(episodes: Any, shared: Facts) -> Mapping[Any, Any]:
    if isinstance(episodes, Mapping):
        return episodes
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(episodes, pandas.DataFrame):
        if not episodes.columns.is_unique:
            repeated = episodes.columns[episodes.columns.duplicated()][0]
            raise UsageError(f"episodes has the column {repeated!r} twice")
        levels = [name for name in episodes.index.names if name is not None]
        return {name: episodes.index.get_level_values(name) for name in levels} | dict(episodes)
    # Only a file or a Polars frame needs Polars, which a forked worker cannot use.
    from dotime.importers.table_set import read_episode_columns

    return read_episode_columns(episodes, shared.static)
