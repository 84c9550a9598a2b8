"""An episode's intervention, from its rows in the table of interventions."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dotime.core.intervention import InterventionSpec, InterventionType
from dotime.importers.tables.attributes import Attributes
from dotime.importers.tables.parts import Grid, Part, repeats, rounding
from dotime.importers.tables.spreadsheet import LINE


def read_intervention(
    part: Part, grid: Grid, x_int: NDArray[Any], attributes: Attributes
) -> InterventionSpec:
    if part.rows is None:
        if not attributes.is_exported:
            raise part.fault("has no intervention")
        stated = attributes.text("intervention_type") or "hard"
        return InterventionSpec([], [], InterventionType(stated), 0.0)
    steps, rows = _driven_steps(part, part.rows, grid)
    columns, kind = grid.columns(part, part.rows)[rows], _declared_type(part, part.rows)
    given = part.numbers("value")
    values = np.full(len(rows), np.nan) if given is None else given[rows]
    if kind == InterventionType.SOFT and np.isnan(values).any():
        raise part.fault("a soft intervention needs its value", int(rows[np.isnan(values)][0]))
    times, targets = np.unique(steps), np.unique(columns)
    levels = np.empty((len(times), len(targets)))
    cells = np.searchsorted(times, steps) * len(targets) + np.searchsorted(targets, columns)
    if len(again := rows[repeats(cells)]):
        raise part.fault("duplicate cell: a variable is driven twice at one time", int(again[0]))
    if len(cells) < levels.size:
        raise part.fault("its variables are driven at different times; they must share them")
    levels.flat[cells] = np.where(np.isnan(values), x_int[steps, columns], values)
    order = attributes.values.get("treated")
    if not isinstance(order, list) or sorted(order) != targets.tolist():
        order = targets.tolist()
    if (levels == levels.flat[0]).all():
        return InterventionSpec(
            order, times.tolist(), kind or InterventionType.HARD, float(levels.flat[0])
        )
    stored = levels[:, np.searchsorted(targets, order)]
    return InterventionSpec(order, times.tolist(), kind or InterventionType.TIME_VARYING, stored)


def _driven_steps(part: Part, rows: pl.DataFrame, grid: Grid) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each driven cell's step, and the row that it comes from: a row is a time or a window."""
    if "start" not in rows and "end" not in rows:
        return grid.steps(part), np.arange(len(rows))
    if set(rows.columns) <= {"episode", "var", "start", "value", "type", LINE}:
        # With any other column this is left an error, since that may be the end by another name.
        rows = rows.with_columns(end=np.inf)
    if "start" not in rows or "end" not in rows:
        raise part.fault("a window needs the columns start and end; an empty end is the last time")
    starts, ends = rows["start"].to_numpy(), rows["end"].fill_null(np.inf).to_numpy()
    starts, ends = grid.snapped(part, starts), grid.snapped(part, ends)
    if (empty := np.isnan(starts)).any():
        raise part.fault("a row has no start", empty)
    if (early := ~(starts >= grid.times[0] - rounding(grid.times))).any():
        cause = f"start {starts[early][0]} is not within its times, from {grid.times[0]}"
        raise part.fault(cause, early)
    windows = grid.windows(starts, ends)
    if not all(windows):
        cause = "has no observations between an intervention's start and end"
        raise part.fault(cause, list(map(bool, windows)).index(False))
    return np.concatenate(windows), np.arange(len(rows)).repeat(list(map(len, windows)))


def _declared_type(part: Part, rows: pl.DataFrame) -> InterventionType | None:
    kinds = {str(kind).lower() for kind in rows["type"].drop_nulls()} if "type" in rows else set()
    if len(kinds) > 1 or not kinds <= set(InterventionType):
        given = rows["type"].cast(pl.String).str.to_lowercase()
        odd = ~given.is_in(list(InterventionType)) | (given != given.drop_nulls()[0])
        cause = f"needs one type of {', '.join(InterventionType)}, not {sorted(kinds)}"
        raise part.fault(cause, odd.arg_true()[0])
    return InterventionType(kinds.pop()) if kinds else None
