"""This module computes statistics of each variable's history, for the scales and baselines.

The arrays here have a column for each variable of each episode of a chunk, and a row for each step.
A cell that was not observed is NaN.
"""

from typing import NamedTuple

import numpy as np

from dotime.core.arms import filled
from dotime.core.ragged import Array
from dotime.store.chunk import Chunk
from dotime.store.index import Columns, history_rows

# A spread below this share of the largest value is rounding error. The limits allow for sums that
# drift by several units in the last place.
FLOAT32_NOISE, FLOAT64_NOISE = 1e-6, 1e-12


class Histories(NamedTuple):
    """Statistics for each variable of each episode in a chunk, or 0 if it was not observed."""

    n_observed: Array
    history_mean: Array  # of the observed values
    mean: Array  # the Mean baseline's prediction, which includes filled-in values
    hold: Array  # the AR1 baseline's prediction
    spread: Array


def histories(chunk: Chunk) -> Histories:
    values, n_rows = history_columns(chunk)
    is_observed = np.isfinite(values)
    n_observed = is_observed.sum(axis=0)
    is_in_history = np.arange(len(values))[:, None] < n_rows
    completed = np.where(is_observed, values, 0)
    total = column_sums(completed)
    gapped = np.flatnonzero((n_observed > 0) & (n_observed < n_rows))
    if len(gapped):
        completed[:, gapped] = filled(values[:, gapped], len(values)) * is_in_history[:, gapped]
    return Histories(
        n_observed=n_observed,
        history_mean=total / n_observed.clip(min=1),
        mean=(column_sums(completed) if len(gapped) else total) / n_rows.clip(min=1),
        hold=completed[n_rows - 1, np.arange(len(n_rows))].astype(np.float64),
        spread=spreads(values),
    )


def history_ends(rows: Columns, n_history: Array) -> Array:
    """Return the time at which each history ends.

    Times are used because windows that slide along one series have the same number of rows. An
    episode with no intervention and no query is all history, and counts as ending last.
    """
    times: Array = n_history.astype(np.float64)
    is_untreated = rows.onset_step < 0
    times[is_untreated | (rows.driven_times.sizes > 0)] = np.inf
    first_queries = rows.query_time.keep(rows.query_time.each(is_untreated))
    for moments in (rows.driven_times, first_queries):
        np.minimum.at(times, moments.rows, moments.values)
    return times


def history_columns(chunk: Chunk) -> tuple[Array, Array]:
    """Return the histories, and the number of history rows in each column."""
    rows = chunk.rows
    n_rows = history_rows(rows)
    ends = n_rows - (rows.state_at_onset.sizes > 0)
    grids = _observed(chunk, np.arange(len(chunk)))
    grids = [grid[:end] for grid, end in zip(grids, ends.tolist(), strict=True)]
    for slot in np.flatnonzero(rows.state_at_onset.sizes).tolist():
        grids[slot] = np.vstack([grids[slot], rows.state_at_onset[slot]])
    values = _side_by_side(grids, chunk)
    first_column = rows.n_vars.cumsum() - rows.n_vars
    placeholders = rows.hidden.keep(rows.obs_blank.contains(rows.hidden))
    values[:, placeholders.each(first_column) + placeholders.values] = np.nan
    return values, n_rows.repeat(rows.n_vars)


def arm_columns(chunk: Chunk) -> Array:
    """Return each episode's interventional arm, or its observational arm if it has only that."""
    grids = chunk.grids("x_int")
    lacking = np.flatnonzero(chunk.rows.absent_arm == "int")
    if len(lacking):
        for slot, grid in zip(lacking.tolist(), _observed(chunk, lacking), strict=True):
            grids[slot] = grid
    return _side_by_side(grids, chunk)


def _observed(chunk: Chunk, slots: Array) -> list[Array]:
    """Return the arm that each episode's history comes from, with unobserved cells as NaN."""
    is_plan = (chunk.rows.absent_arm == "obs").tolist()
    x_obs = chunk.grids("x_obs") if not all(is_plan) else []
    x_int = chunk.grids("x_int") if any(is_plan) else []
    grids = [x_int[slot] if is_plan[slot] else x_obs[slot] for slot in slots.tolist()]
    if not chunk.may_have("obs_mask"):
        return grids
    masks = chunk.grids("obs_mask")
    return [
        np.where(masks[slot], grid, np.nan) if len(masks[slot]) else grid
        for slot, grid in zip(slots.tolist(), grids, strict=True)
    ]


def _side_by_side(grids: list[Array], chunk: Chunk) -> Array:
    lengths = set(map(len, grids))
    if len(lengths) == 1 and 0 not in lengths:
        return np.concatenate(grids, axis=1, dtype=chunk.dtype)
    ends = chunk.rows.n_vars.cumsum().tolist()
    values = np.full((max(*lengths, 1), ends[-1]), np.nan, chunk.dtype)
    for grid, end in zip(grids, ends, strict=True):
        length, width = grid.shape
        values[:length, end - width : end] = grid
    return values


def spreads(values: Array) -> Array:
    """Return each column's standard deviation, or 0 if it is empty or varies only by rounding."""
    is_known = np.isfinite(values)
    is_whole = is_known.all()
    known = values if is_whole else np.where(is_known, values, 0)
    counts = len(values) if is_whole else is_known.sum(axis=0).clip(min=1)
    largest = abs(known).max(axis=0).astype(np.float64)
    # Divide by the largest value, so that the squares neither overflow nor underflow.
    shares = known / np.where(largest > 0, largest, 1)
    shares -= column_sums(shares) / counts
    if not is_whole:
        shares *= is_known
    shares *= shares
    spread = np.sqrt(column_sums(shares) / counts)
    # Infer the precision from the values, since float32 data may be stored as float64.
    unsure = np.flatnonzero((spread > 0) & (spread <= FLOAT32_NOISE))
    is_float32 = (known[:, unsure].astype(np.float32) == known[:, unsure]).all(axis=0)
    spread[unsure[is_float32 | (spread[unsure] <= FLOAT64_NOISE)]] = 0
    return np.asarray(spread * largest)


def column_sums(values: Array) -> Array:
    """Sum each column from top to bottom, so that its rounding does not depend on the chunk."""
    if values.shape[1] == 1:  # NumPy would use pairwise summation for a single column
        return np.asarray(values.cumsum(axis=0, dtype=np.float64)[-1])
    return np.asarray(values.sum(axis=0, dtype=np.float64))
