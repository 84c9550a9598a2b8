"""One episode from its rows in the long tables."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dotime.model import annotations
from dotime.model.episode import Episode, shares_noise
from dotime.model.intervention import InterventionSpec, InterventionType
from dotime.tables.attributes import Attributes
from dotime.tables.parts import Grid, Part

MAX_CELLS = 50_000_000  # of one arm
MAX_CELLS_PER_ROW = 1000  # beyond this an episode is nearly all missing, by some mistake


def assemble(parts: dict[str, Part], name: str | None, var_names: list[str] | None) -> Episode:
    attributes = Attributes(parts.get("episodes"))
    metadata = attributes.metadata
    grid, (x_obs, x_int) = _arms(parts["observations"], var_names, metadata)
    intervention = _intervention(parts["interventions"], grid, x_int, attributes)
    attributes.record(name)
    _restore_placeholders(x_obs, x_int, metadata)
    onset = intervention.steps[0] if intervention.steps else None
    if "shared_noise" in attributes.values:
        shown = None if metadata.get("diverged") else shares_noise(x_obs, x_int, onset)
        shown = annotations.section(metadata, "dotime").get("shared_noise", shown)
        if (declared := attributes.flag("shared_noise")) != shown:
            annotations.annotate(metadata, "dotime", shared_noise=declared)
    if annotations.is_scenario(metadata) and sum(metadata["interfere"]["rows"].values()) != onset:
        del metadata["interfere"]  # the rows are no longer those of the file
    steps, columns, y_true = _queries(
        parts.get("queries"), grid, x_obs, x_int, intervention, metadata
    )
    return Episode(
        x_obs,
        x_int,
        intervention,
        y_true,
        query_target=columns,
        query_time=steps,
        structure=attributes.text("structure"),
        scm_id=attributes.integer("scm_id"),
        metadata=metadata,
        obs_times=None if np.array_equal(grid.times, np.arange(len(x_obs))) else grid.times,
    )


def _arms(
    part: Part, var_names: list[str] | None, metadata: dict[str, Any]
) -> tuple[Grid, NDArray[Any]]:
    rows = part.rows
    assert rows is not None
    clock, values = rows["time"].to_numpy().astype(np.float64), rows["value"].to_numpy()
    if not np.isfinite(clock).all():
        raise part.fault("a row has no time")
    arm = (rows["regime"] == "int").to_numpy()
    if arm.all() or not arm.any():
        raise part.fault(f"has only the {rows['regime'][0]!r} arm; it needs 'obs' and 'int'")
    present = [str(var) for var in rows["var"].unique()]
    recorded = annotations.section(metadata, "graph").get("columns") or []
    if var_names is None:
        labels = [str(var) for var in range(max(map(int, present)) + 1)]
    else:
        labels = recorded if set(present) <= set(recorded) else var_names
        annotations.annotate(metadata, "graph", columns=labels)
    times, steps = np.unique(clock, return_inverse=True)
    shape = (2, len(times), len(labels))
    if shape[1] * shape[2] > min(MAX_CELLS, MAX_CELLS_PER_ROW * len(rows)):
        raise part.fault(
            f"{shape[1]:,} times x {shape[2]:,} variables from {len(rows):,} rows is over the "
            f"limit of {MAX_CELLS:,} cells, or of {MAX_CELLS_PER_ROW} cells a row"
        )
    grid = Grid(times, labels)
    cells = np.ravel_multi_index((arm.astype(int), steps, grid.columns(part, rows)), shape)
    if (repeated := np.bincount(cells)[cells] > 1).any():
        cell = rows.row(int(repeated.argmax()), named=True)
        raise part.fault(
            "duplicate cell: time {time}, var {var!r}, regime {regime!r}".format(**cell)
        )
    arms = np.full(shape, np.nan, values.dtype)
    arms.flat[cells] = values
    return grid, arms


def _intervention(
    part: Part, grid: Grid, x_int: NDArray[Any], attributes: Attributes
) -> InterventionSpec:
    if part.rows is None:
        if (
            attributes.values.get("onset_step", 0) is not None
            and attributes.values.get("treated") != []
        ):
            raise part.fault("has no intervention")
        return InterventionSpec([], [], attributes.kind(), 0.0)
    columns, values = grid.columns(part, part.rows), part.numbers("value")
    if (starts := part.numbers("start")) is None:
        steps = grid.steps(part)
    else:
        ends = part.numbers("end")
        windows = grid.windows(
            starts, starts + np.inf if ends is None else np.nan_to_num(ends, nan=np.inf)
        )
        if not all(windows):
            raise part.fault("has no observations between an intervention's start and end")
        sizes = [len(window) for window in windows]
        steps, columns = np.concatenate(windows), columns.repeat(sizes)
        values = None if values is None else values.repeat(sizes)
    kinds = (
        {str(kind).lower() for kind in part.rows["type"].drop_nulls()}
        if "type" in part.rows
        else set()
    )
    if len(kinds) > 1 or not kinds <= set(InterventionType):
        raise part.fault(f"needs one type of {', '.join(InterventionType)}, not {sorted(kinds)}")
    if values is None and "soft" in kinds and "value" not in part.rows:
        raise part.fault("a soft intervention needs its value")
    times, targets = np.unique(steps), np.unique(columns)
    levels = np.full((len(times), len(targets)), np.nan)
    cells = np.searchsorted(times, steps) * len(targets) + np.searchsorted(targets, columns)
    if len(np.unique(cells)) < len(cells):
        raise part.fault("duplicate cell: a variable is driven twice at one time")
    if len(cells) < levels.size:
        raise part.fault("its variables are driven at different times; they must share them")
    if values is not None:
        levels.flat[cells] = values
    elif "soft" not in kinds:
        levels.flat[cells] = x_int[steps, columns]
    order = attributes.values.get("treated")
    if not isinstance(order, list) or sorted(order) != targets.tolist():
        order = targets.tolist()
    constant = bool((levels == levels.flat[0]).all())
    kind = InterventionType(kinds.pop() if kinds else "hard" if constant else "time_varying")
    stored = float(levels.flat[0]) if constant else levels[:, np.searchsorted(targets, order)]
    return InterventionSpec(order, times.tolist(), kind, stored)


def _queries(
    part: Part | None,
    grid: Grid,
    x_obs: NDArray[Any],
    x_int: NDArray[Any],
    intervention: InterventionSpec,
    metadata: dict[str, Any],
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[Any]]:
    given: dict[str, Any] = {"y_true": None, "y_obs": None}
    if part is None:  # each untreated variable at the last time
        excluded = intervention.targets + annotations.hidden_vars(metadata)
        columns = np.setdiff1d(np.flatnonzero(np.isfinite(x_int[-1])), excluded)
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
        if len(np.unique(keys)) < len(keys):
            raise part.fault("has the same query twice")
        order = np.argsort(keys)
        steps, columns = steps[order], columns[order]
        given |= {key: found[order] for key in given if (found := part.numbers(key)) is not None}

    def answers(key: str, arm: NDArray[Any]) -> NDArray[Any]:
        stored: NDArray[Any] = arm[steps, columns]
        return stored if given[key] is None else np.where(np.isnan(given[key]), stored, given[key])

    y_obs = answers("y_obs", x_obs)
    differs = not np.array_equal(y_obs, x_obs[steps, columns], equal_nan=True)
    if differs or "y_obs_latent" in metadata:
        metadata["y_obs_latent"] = y_obs.tolist()
    metadata["query_time_idx"] = steps.tolist()
    return steps, columns, answers("y_true", x_int)


def _restore_placeholders(
    x_obs: NDArray[Any], x_int: NDArray[Any], metadata: dict[str, Any]
) -> None:
    """An export has NULL for hidden variables and diverged arms, where arrays have zeros."""
    hidden = [var for var in annotations.hidden_vars(metadata) if var < x_obs.shape[1]]
    for arm in (x_obs, x_int):
        empty = np.isnan(arm).all(axis=0)
        if metadata.get("diverged") and empty.all():
            arm[:] = 0
        arm[:, [var for var in hidden if empty[var]]] = 0
