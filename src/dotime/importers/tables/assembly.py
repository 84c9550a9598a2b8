"""One episode from its rows in the long tables."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dotime.core.arms import shares_noise
from dotime.core.episode import Episode
from dotime.core.facts import Facts
from dotime.core.ragged import Ragged
from dotime.format.limits import MAX_CELLS
from dotime.importers.tables.attributes import Attributes
from dotime.importers.tables.driven_cells import read_intervention
from dotime.importers.tables.parts import Grid, Part, repeats, rounding, was_float32

MAX_CELLS_PER_ROW = 100  # beyond this an episode is nearly all missing, by some mistake


def assemble(parts: dict[str, Part], name: str | None, var_names: list[str] | None) -> Episode:
    attributes = Attributes(parts.get("episodes") or replace(parts["observations"], rows=None))
    facts = attributes.facts
    if (diverged := attributes.flag("diverged")) not in (None, bool(facts.diverged)):
        facts = facts._replace(diverged=diverged)
    grid, (x_obs, x_int) = _arms(parts["observations"], var_names, facts)
    if var_names is not None:
        facts = facts._replace(var_names=tuple(grid.labels))
    intervention = read_intervention(parts["interventions"], grid, x_int, attributes)
    _restore_placeholders(x_obs, x_int, facts)
    for regime, arm in (("obs", x_obs), ("int", x_int)):
        if not attributes.is_exported and np.isnan(arm).all():
            raise parts["observations"].fault(f"has no value in its {regime!r} arm")
    onset = intervention.steps[0] if intervention.steps else None
    if "shared_noise" in attributes.values:
        facts = _with_shared_noise(facts, attributes.flag("shared_noise"), x_obs, x_int, onset)
    steps, columns, y_true, y_obs = _queries(
        parts.get("queries"), grid, x_obs, x_int, [*intervention.targets, *facts.hidden]
    )
    facts = facts._replace(query_steps=tuple(steps.tolist()))
    if facts.clean_y_obs is not None:
        facts = facts._replace(clean_y_obs=tuple(y_obs.tolist()))
    elif not np.array_equal(y_obs, x_obs[steps, columns], equal_nan=True):
        facts = facts._replace(clean_y_obs=tuple(y_obs.tolist()), measurement_noise=True)
    return Episode(
        x_obs,
        x_int,
        intervention,
        y_true,
        query_target=columns,
        query_time=steps,
        structure=attributes.text("structure"),
        scm_id=attributes.integer("scm_id"),
        metadata=attributes.metadata(facts, name, onset),
        obs_times=None if np.array_equal(grid.times, np.arange(len(x_obs))) else grid.times,
    )


def _with_shared_noise(
    facts: Facts, declared: bool | None, x_obs: NDArray[Any], x_int: NDArray[Any], onset: int | None
) -> Facts:
    """Stated only where the arms would say otherwise, so that an export comes back unchanged."""
    if facts.shared_noise is None:
        history = np.array([0 if facts.diverged else (onset or 0) * x_obs.shape[1]])
        arms = (Ragged(arm.ravel(), np.array([arm.size])) for arm in (x_obs, x_int))
        if shares_noise(next(arms), next(arms), history) == [declared]:
            return facts
    return facts._replace(shared_noise="unknown" if declared is None else declared)


def _arms(part: Part, var_names: list[str] | None, facts: Facts) -> tuple[Grid, NDArray[Any]]:
    rows = part.rows
    assert rows is not None
    clock, values = rows["time"].to_numpy().astype(np.float64), rows["value"].to_numpy()
    if not np.isfinite(clock).all():
        raise part.fault("a row has no time", ~np.isfinite(clock))
    arm = (rows["regime"] == "int").to_numpy()
    if arm.all() or not arm.any():
        raise part.fault(f"has only the {rows['regime'][0]!r} arm; it needs 'obs' and 'int'")
    present = [str(var) for var in rows["var"].unique()]
    recorded = list(facts.var_names or ())
    if var_names is None:
        labels = [str(var) for var in range(max(map(int, present)) + 1)]
    else:
        labels = recorded if set(present) <= set(recorded) else var_names
    columns = Grid(clock, labels).columns(part, rows)
    times, steps = _distinct_times(clock, arm * len(labels) + columns)
    shape = (2, len(times), len(labels))
    if shape[1] * shape[2] > min(MAX_CELLS, MAX_CELLS_PER_ROW * len(rows)):
        raise part.fault(
            f"{shape[1]:,} times x {shape[2]:,} variables from {len(rows):,} rows is over the "
            f"limit of {MAX_CELLS:,} cells, or of {MAX_CELLS_PER_ROW} cells a row"
        )
    is_narrow = rows["time"].dtype == pl.Float32
    grid = Grid(times, labels, is_narrow or was_float32(times))
    cells = np.ravel_multi_index((arm.astype(int), steps, columns), shape)
    if np.bincount(cells).max() > 1:
        again = int(repeats(cells).argmax())
        cell = "time {time}, var {var!r}, regime {regime!r}".format(**rows.row(again, named=True))
        hint = "; a float32 may have made two times one" if is_narrow else ""
        raise part.fault(f"duplicate cell: {cell}{hint}", again)
    arms = np.full(shape, np.nan, values.dtype)
    arms.flat[cells] = values
    return grid, arms


def _distinct_times(clock: NDArray[Any], series: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The times and each row's step. 0.1 * 3 and 0.3 are one time, unless a series has both."""
    times, steps = np.unique(clock, return_inverse=True)
    is_new = np.diff(times, prepend=-np.inf) > rounding(
        np.linspace(times[0], times[-1], len(times))
    )
    if not is_new.all():
        merged = (is_new.cumsum() - 1)[steps]
        if len(np.unique(series * len(times) + merged)) == len(
            np.unique(series * len(times) + steps)
        ):
            return times[is_new], merged
    return times, steps


def _queries(
    part: Part | None,
    grid: Grid,
    x_obs: NDArray[Any],
    x_int: NDArray[Any],
    excluded: list[int],
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[Any], NDArray[Any]]:
    """Each query's step, variable, y_true and y_obs."""
    given: dict[str, Any] = {"y_true": None, "y_obs": None}
    if part is None:  # each untreated variable at the last time
        columns = np.setdiff1d(np.flatnonzero(np.isfinite(x_int).any(axis=0)), excluded)
        steps = np.full_like(columns, len(x_int) - 1)
    elif part.rows is None:
        steps = columns = np.empty(0, np.int64)
    else:
        steps, columns, numbers = (
            grid.steps(part),
            grid.columns(part, part.rows),
            part.numbers("query"),
        )
        keys = steps * len(grid.labels) + columns if numbers is None else numbers
        if (again := repeats(keys)).any():
            raise part.fault("has the same query twice", again)
        order = np.argsort(keys)
        steps, columns = steps[order], columns[order]
        given |= {key: found[order] for key in given if (found := part.numbers(key)) is not None}

    def answers(key: str, arm: NDArray[Any]) -> NDArray[Any]:
        stored: NDArray[Any] = arm[steps, columns]
        return stored if given[key] is None else np.where(np.isnan(given[key]), stored, given[key])

    return steps, columns, answers("y_true", x_int), answers("y_obs", x_obs)


def _restore_placeholders(x_obs: NDArray[Any], x_int: NDArray[Any], facts: Facts) -> None:
    """An export has NULL for hidden variables and diverged arms, where arrays have zeros."""
    hidden = [var for var in facts.hidden if var < x_obs.shape[1]]
    for arm in (x_obs, x_int):
        empty = np.isnan(arm).all(axis=0)
        if facts.diverged and empty.all():
            arm[:] = 0
        arm[:, [var for var in hidden if empty[var]]] = 0
