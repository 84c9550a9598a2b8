"""Batches: what a model may see of several episodes, and for training their answers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dotime.core.episode import Episode
from dotime.core.ragged import Array, Ragged
from dotime.core.tensors import is_tensor, to_numpy, to_tensors
from dotime.errors import UsageError
from dotime.inputs.padding import flags, in_bands, padded, padded_lists
from dotime.inputs.problem import Problem
from dotime.inputs.visibility import (
    Inputs,
    intervention_inputs,
    query_inputs,
    static_inputs,
    visible,
)
from dotime.store.chunk import Chunk, narrowed


def collate(
    episodes: Sequence[Episode] | Sequence[Problem], observed_future: bool = False
) -> dict[str, Any]:
    """Put Episodes or Problems in one set of arrays, padded with zeros.

    B is their number, and T, N and Q the largest length, variable count and query count. The
    inputs are the same for an Episode and for its Problem, so one network can train on the
    first and predict on the second:

    - `x_obs`, `obs_mask` (B, T, N): the cells that a Problem shows, and 0 and False elsewhere.
    - `driven`, `driven_value` (B, T, N): where the intervention acts, and its value.
    - `treated`, `drivers` (B, N), `times` (B, T), `query_target`, `query_time_idx` (B, Q).
    - `id`, `length`, `n_vars`, `n_queries`, `onset`, `first_treated`, `soft`, `time_varying` (B).
    - `structure`, a list, and `static`, a dict with a column for each static attribute.

    Episodes add the answers, which must not go into a model: `x_int`, `int_mask` (B, T, N),
    `y_true`, `query_mask` (B, Q) and `diverged` (B).

    Args:
        episodes: Episodes, or Problems. If their arrays are Tensors, so are the batch's.
        observed_future: Show the whole observational arm of Episodes. It gives the answer away
            where the arms share their noise. A Problem shows what it was made with.

    Returns:
        A dict of the keys above.

    Raises:
        UsageError: There is nothing to collate, or Episodes and Problems are mixed.
        DataError: An Episode's fields do not fit each other.

    Example:
        >>> suite = dotime.load_benchmark("demo")
        >>> dotime.collate([suite[0], suite[1]])["x_obs"].shape
        (2, 60, 3)
        >>> "y_true" in dotime.collate(list(suite[:2].problems()))
        False
    """
    items: list[Any] = list(episodes)
    if not items:
        raise UsageError("cannot collate an empty batch")
    if all(isinstance(item, Problem) for item in items):
        batch = inputs_of(items)
    elif all(isinstance(item, Episode) for item in items):
        batch = training_batch(Chunk.of(items), observed_future)
    else:
        raise UsageError("collate takes Episodes or Problems, and only one of the two")
    return to_tensors(batch) if is_tensor(items[0].x_obs) else batch


def training_batch(chunk: Chunk, observed_future: bool) -> dict[str, Any]:
    batch, rows = visible(chunk, observed_future), chunk.rows
    _, length, width = shape = batch["x_obs"].shape
    x_int = padded(chunk.grids("x_int"), shape, chunk.dtype)
    exists = (np.arange(width) < rows.n_vars[:, None]) & ~flags(rows.int_blank, width)
    int_mask = in_bands(length, (rows.length, exists)) & np.isfinite(x_int)
    y_true = rows.y_true.like(answers(chunk))
    has_answer = ~np.isnan(y_true.values)
    return batch | {
        "x_int": np.where(int_mask, x_int, 0),
        "int_mask": int_mask,
        "y_true": padded_lists(y_true.like(narrowed(np.nan_to_num(y_true.values), chunk.dtype))),
        "query_mask": padded_lists(y_true.like(has_answer)),
        "diverged": rows.diverged,
    }


def answers(chunk: Chunk) -> Array:
    """Each query's answer. It is NaN for a placeholder, and in a diverged episode."""
    y_true = chunk.rows.y_true
    return np.where(y_true.each(chunk.rows.diverged), np.nan, y_true.values)


def inputs_of(problems: Sequence[Problem]) -> Inputs:
    """The inputs that these Problems were cut from."""

    def each(name: str) -> list[Array]:
        return [to_numpy(getattr(problem, name)) for problem in problems]

    def flat(arrays: list[Array]) -> Ragged:
        return Ragged(np.concatenate(arrays), np.array(list(map(len, arrays))))

    grids, specs = each("x_obs"), [problem.intervention for problem in problems]
    length, n_vars = np.array([grid.shape for grid in grids]).T.copy()
    shape = (len(grids), int(length.max()), int(n_vars.max()))
    is_shown = padded(each("obs_mask"), shape, bool)
    x_obs = np.where(is_shown, padded(grids, shape, np.result_type(*{g.dtype for g in grids})), 0)
    return {
        "id": np.array([-1 if problem.id is None else problem.id for problem in problems]),
        "x_obs": x_obs,
        "obs_mask": is_shown,
        "times": padded_lists(flat(each("times"))),
        "length": length,
        "n_vars": n_vars,
        "onset": np.array([problem.onset for problem in problems]),
        "drivers": flags(Ragged.from_lists(problem.drivers for problem in problems), shape[2]),
        **intervention_inputs(
            x_obs,
            np.array([spec.intervention_type.value for spec in specs]),
            Ragged.from_lists(spec.targets for spec in specs),
            Ragged.from_lists(spec.steps for spec in specs),
            flat([spec.levels().ravel() for spec in specs]),
        ),
        **query_inputs(flat(each("query_target")), flat(each("query_time_idx"))),
        "structure": [problem.structure for problem in problems],
        "static": static_inputs([problem.static for problem in problems]),
    }
