"""An episode's intervention, from its rows in the table of interventions."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dotime.core.intervention import InterventionSpec, InterventionType
from dotime.importers.tables.attributes import Attributes
from dotime.importers.tables.parts import Grid, Part, rounding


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
        raise part.fault("a soft intervention needs its value")
    times, targets = np.unique(steps), np.unique(columns)
    levels = np.empty((len(times), len(targets)))
    cells = np.searchsorted(times, steps) * len(targets) + np.searchsorted(targets, columns)
    if len(np.unique(cells)) < len(cells):
        raise part.fault("duplicate cell: a variable is driven twice at one time")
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
    if "start" not in rows or "end" not in rows:
        raise part.fault("a window needs the columns start and end; an empty end is the last time")
    starts, ends = rows["start"].to_numpy(), rows["end"].fill_null(np.inf).to_numpy()
    if (early := ~(starts >= grid.times[0] - rounding(grid.times))).any():
        raise part.fault(f"start {starts[early][0]} is not within its times, from {grid.times[0]}")
    windows = grid.windows(starts, ends)
    if not all(windows):
        raise part.fault("has no observations between an intervention's start and end")
    return np.concatenate(windows), np.arange(len(rows)).repeat(list(map(len, windows)))


def _declared_type(part: Part, rows: pl.DataFrame) -> InterventionType | None:
    kinds = {str(kind).lower() for kind in rows["type"].drop_nulls()} if "type" in rows else set()
    if len(kinds) > 1 or not kinds <= set(InterventionType):
        raise part.fault(f"needs one type of {', '.join(InterventionType)}, not {sorted(kinds)}")
    return InterventionType(kinds.pop()) if kinds else None
