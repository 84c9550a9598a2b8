"""Builds padded batches of model inputs, and adds the answers to batches for training."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dotime.core.episode import Episode
from dotime.core.numbers import to_numpy
from dotime.core.ragged import Array, Ragged, flags, in_bands, padded, padded_lists
from dotime.inputs.problem import Problem
from dotime.inputs.treatments import Treatments
from dotime.inputs.visibility import Inputs, Shown, query_inputs, static_inputs
from dotime.store.chunk import Chunk

# Times are shifted to start at 0 if float32 would round them by more than this share of a step.
MAX_CLOCK_ERROR = 1e-3
MAX_WHOLE_FLOAT32 = 2**24


def training_batch(shown: Shown) -> dict[str, Any]:
    return _in_one_float_type(shown.inputs() | _answer_keys(shown))


def problem_batch(problems: Sequence[Problem]) -> Inputs:
    return _in_one_float_type(inputs_of(problems))


def whole_arrays(episode: Episode) -> dict[str, Any]:
    """Return a batch of one episode for plotting, with both arms whole and times as stored."""
    shown = Shown(Chunk.of([episode]), observed_future=True, uncut=True)
    return shown.inputs() | _answer_keys(shown)


def answers(chunk: Chunk) -> Array:
    """Return each query's answer, with NaN if it is not real data or the episode diverged."""
    y_true = chunk.rows.y_true
    return np.where(y_true.each(chunk.rows.diverged), np.nan, y_true.values)


def inputs_of(problems: Sequence[Problem]) -> Inputs:
    """Combine Problems into the padded inputs of one batch."""

    def each(name: str) -> list[Array]:
        return [to_numpy(getattr(problem, name)) for problem in problems]

    def flat(arrays: list[Array]) -> Ragged:
        return Ragged(np.concatenate(arrays), np.array(list(map(len, arrays))))

    grids, specs = each("x_obs"), [problem.intervention for problem in problems]
    length, n_vars = np.array([grid.shape for grid in grids]).T.copy()
    shape = (len(grids), int(length.max(initial=1)), int(n_vars.max()))
    dtype = np.result_type(*{grid.dtype for grid in grids})
    is_shown = padded(each("obs_mask"), shape, bool)
    treatments = Treatments(
        kinds=np.array([spec.intervention_type.value for spec in specs]),
        targets=Ragged.from_lists(spec.targets for spec in specs),
        steps=Ragged.from_lists(spec.steps for spec in specs),
        levels=flat([spec.levels().ravel() for spec in specs]),
    )
    return {
        "id": np.array([-1 if problem.id is None else problem.id for problem in problems]),
        "x_obs": np.where(is_shown, padded(grids, shape, dtype), 0),
        "obs_mask": is_shown,
        "times": padded_lists(flat(each("times")), min_width=1),
        "length": length,
        "n_vars": n_vars,
        "onset": np.array([problem.onset for problem in problems]),
        "first_step": np.array([problem.first_step for problem in problems]),
        "drivers": flags(Ragged.from_lists(problem.drivers for problem in problems), shape[2]),
        **treatments.inputs(shape, dtype),
        **query_inputs(flat(each("query_target")), flat(each("query_time_idx"))),
        "structure": [problem.structure for problem in problems],
        "static": static_inputs([problem.static for problem in problems]),
    }


def _answer_keys(shown: Shown) -> dict[str, Array]:
    chunk, rows = shown.chunk, shown.chunk.rows
    _, length, width = shown.shape
    x_int = shown.arm("x_int")
    exists = (np.arange(width) < rows.n_vars[:, None]) & ~flags(rows.int_blank, width)
    int_mask = in_bands(length, (shown.length, exists)) & np.isfinite(x_int)
    y_true = answers(chunk)
    return {
        "x_int": np.where(int_mask, x_int, 0),
        "int_mask": int_mask,
        "y_true": padded_lists(rows.y_true.like(np.nan_to_num(y_true).astype(chunk.dtype))),
        "query_mask": padded_lists(rows.y_true.like(~np.isnan(y_true))),
        "diverged": rows.diverged,
    }


def _in_one_float_type(batch: dict[str, Any]) -> dict[str, Any]:
    """Cast all floats to the type of `x_obs`, since some devices have no float64."""
    dtype, times = batch["x_obs"].dtype, batch["times"]
    if dtype == np.float32:
        times = _fitting_float32(times, batch["length"])
    static = {
        name: column if isinstance(column, list) else column.astype(dtype)
        for name, column in batch["static"].items()
    }
    return batch | {"times": times.astype(dtype, copy=False), "static": static}


def _fitting_float32(times: Array, length: Array) -> Array:
    """Shift an episode's times to start at 0 if float32 could not represent its steps well.

    The choice depends on how large the times are, not on how they happen to round, so that similar
    episodes are treated the same way.
    """
    n_gaps = (length - 1).clip(min=0)
    start, end = times[:, 0], times[np.arange(len(times)), n_gaps]
    size = np.maximum(abs(start), abs(end))
    rounding = size * np.finfo(np.float32).eps / 2
    is_blurred = rounding * n_gaps > MAX_CLOCK_ERROR * (end - start)
    origin = np.where(is_blurred | (size >= MAX_WHOLE_FLOAT32), start, 0)
    if not origin.any():
        return times
    return np.where(np.arange(times.shape[1]) < length[:, None], times - origin[:, None], 0)
