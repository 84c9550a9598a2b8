"""This module finds a suite's sparse variables, such as rare events, and computes their scales.

The history of such a variable is mostly flat, and its spread depends on the episode's own risk.
Dividing errors by that spread would favour models that predict too low a risk, so a sparse variable
has one scale for the whole suite.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dotime.core.ragged import Array
from dotime.scoring.histories import arm_columns, column_sums, spreads
from dotime.store.chunk import Chunk

# Two cells never have more than two values, so it takes three to call a variable two-valued.
MIN_CELLS = 3


class Outcomes(NamedTuple):
    """A summary of the cells from the onset on, with an entry for each variable of each episode."""

    n_cells: Array
    n_zeros: Array
    lowest: Array  # NaN if there is no cell
    highest: Array
    has_third_value: Array
    is_treated: Array  # whether the episode has an intervention


def outcomes(chunk: Chunk, arms: Array) -> Outcomes:
    """Summarise a chunk's cells from the onset on. `arms` is the chunk's `arm_columns`."""
    values = _outcome_cells(chunk, arms)
    lowest, highest = np.fmin.reduce(values), np.fmax.reduce(values)
    return Outcomes(
        n_cells=len(values) - np.isnan(values).sum(axis=0, dtype=np.int32),
        n_zeros=(values == 0).sum(axis=0, dtype=np.int32),
        lowest=lowest,
        highest=highest,
        has_third_value=((lowest < values) & (values < highest)).any(axis=0),
        is_treated=(chunk.rows.onset_step >= 0).repeat(chunk.rows.n_vars),
    )


def sparse_scales(parts: list[Outcomes], variables: Array, chunks: Iterable[Chunk]) -> Array:
    """Return, for each variable of each episode, its scale if it is sparse and otherwise 0.

    `variables` has the variable number of each entry in `parts`. The `chunks` are read only if a
    variable is sparse.
    """
    found = Outcomes(*map(np.concatenate, zip(*parts, strict=True)))
    # Control episodes have no onset and are not scored, so they count only for a variable that no
    # treated episode has.
    has_treated_cells = np.bincount(variables, found.is_treated * found.n_cells) > 0
    n_cells = found.n_cells * (found.is_treated == has_treated_cells[variables])
    is_sparse = _are_sparse(found, variables, n_cells)
    if not is_sparse.any():
        return np.zeros(len(variables))

    means, deviations = map(np.concatenate, zip(*map(_moments, chunks), strict=True))
    own = np.flatnonzero(is_sparse[variables] & (n_cells > 0))
    groups, n_variables = variables[own], len(is_sparse)
    weights = n_cells[own] / np.bincount(groups, n_cells[own])[groups]
    offsets = means[own] - np.bincount(groups, weights * means[own])[groups]
    # The variance within episodes plus that between them. `hypot` adds squares without overflow.
    scales = np.zeros(n_variables)
    np.hypot.at(scales, groups, np.sqrt(weights) * np.hypot(deviations[own], offsets))
    return scales[variables]


def _are_sparse(found: Outcomes, variables: Array, n_cells: Array) -> Array:
    """Return whether each variable has just two values, or is 0 in at least half of its cells."""
    counts = n_cells > 0
    lowest, highest = np.full((2, variables.max() + 1), np.nan)
    np.fmin.at(lowest, variables[counts], found.lowest[counts].astype(np.float64))
    np.fmax.at(highest, variables[counts], found.highest[counts].astype(np.float64))
    has_third_value = found.has_third_value.copy()
    for ends in (found.lowest, found.highest):
        has_third_value |= (lowest[variables] < ends) & (ends < highest[variables])
    has_two_values = np.bincount(variables, has_third_value & counts) == 0
    total = np.bincount(variables, n_cells)
    is_mostly_zero = 2 * np.bincount(variables, found.n_zeros * counts) >= total
    return np.asarray((has_two_values | is_mostly_zero) & (lowest < highest) & (total >= MIN_CELLS))


def _moments(chunk: Chunk) -> tuple[Array, Array]:
    """Return the mean and standard deviation of each variable's outcome cells in each episode."""
    values = _outcome_cells(chunk, arm_columns(chunk))
    is_known = ~np.isnan(values)
    means = column_sums(np.where(is_known, values, 0)) / is_known.sum(axis=0).clip(min=1)
    return means, spreads(values)


def _outcome_cells(chunk: Chunk, arms: Array) -> Array:
    """Return the arms with NaN before the onset, and for doses, placeholders and infinities."""
    rows = chunk.rows
    # Interfere's systems have a metric of their own, and have no variable in common.
    is_counted = ~rows.diverged & rows.arrow("default_metric").is_null().to_numpy(False)
    onsets = rows.onset_step.clip(min=0)
    first_rows = np.where(is_counted, onsets, len(arms)).repeat(rows.n_vars)
    first_columns = rows.n_vars.cumsum() - rows.n_vars
    for others in (rows.treated, rows.hidden):
        first_rows[others.each(first_columns) + others.values] = len(arms)
    steps = np.arange(onsets.min(), len(arms))
    values = arms[steps[0] :]
    return np.where((steps[:, None] >= first_rows) & np.isfinite(values), values, np.nan)
