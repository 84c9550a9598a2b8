"""Vectorised checks and repairs of the stored values of many episodes.

An arm is one of an episode's two runs. Here it is a Ragged with one row for each episode, which
holds that episode's (length, n_vars) array in row-major order.
"""

import numpy as np

from dotime.core.ragged import Array, Ragged, spans


def column_cells(arm: Ragged, n_vars: Array, columns: Ragged) -> Ragged:
    """Return the positions in `arm.values` of the cells of each variable that `columns` lists."""
    width = columns.each(n_vars)
    return spans(columns.each(arm.starts) + columns.values, columns.each(arm.sizes) // width, width)


def blank_columns(arm: Ragged, n_vars: Array, among: Array) -> Ragged:
    """Find the variables that hold only zeros and NaN, in the episodes that `among` marks."""
    variables = spans(0, n_vars * among)
    last_row = arm.values[variables.each(arm.offsets[1:] - n_vars) + variables.values]
    candidates = variables.keep(~(np.abs(last_row) > 0))
    cells = column_cells(arm, n_vars, candidates)
    return candidates.keep(cells.like(arm.values[cells.values]).is_blank)


def shares_noise(x_obs: Ragged, x_int: Ragged, n_cells: Array) -> list[bool | None]:
    """Say for each episode whether its arms agree in their first `n_cells` cells.

    The answer is None if either arm has no value there.
    """
    first, other = x_obs.values[x_obs.starts], x_int.values[x_int.starts]
    differs = (first < other) | (first > other)
    is_known = n_cells > 0
    if (is_known & ~differs).any():  # otherwise the first cells show that all the arms differ
        in_obs, in_int = ~np.isnan(x_obs.values), ~np.isnan(x_int.values)
        differs = x_obs.any((x_obs.values != x_int.values) & (in_obs | in_int), n_cells)
        is_known = x_obs.any(in_obs, n_cells) & x_int.any(in_int, n_cells)
    verdicts: list[bool | None] = np.where(is_known, ~differs, np.array(None)).tolist()
    return verdicts


def repaired(x_obs: Ragged, obs_columns: Ragged, hidden: Ragged) -> Ragged:
    """Reorder the columns of x_obs to match x_int, and set its hidden variables to zero.

    Episodes that have no `obs_columns` are left as they are.
    """
    if not len(obs_columns.values):
        return x_obs
    values, n_vars = x_obs.values.copy(), obs_columns.sizes
    in_order = column_cells(x_obs, n_vars, obs_columns.like(obs_columns.places))
    values[in_order.values] = x_obs.values[column_cells(x_obs, n_vars, obs_columns).values]
    values[column_cells(x_obs, n_vars, hidden.keep(hidden.each(n_vars > 0))).values] = 0
    return x_obs.like(values)


def filled(x: Array, onset: int) -> Array:
    """Fill missing cells forward. Fill any before that with the mean before the onset, or 0."""
    seen = np.isfinite(x)
    latest = np.maximum.accumulate(np.where(seen, np.arange(len(x))[:, None], -1))
    total = x[:onset].sum(axis=0, where=seen[:onset], dtype=np.float64)
    mean = total / seen[:onset].sum(axis=0).clip(min=1)
    return np.where(latest >= 0, np.take_along_axis(x, latest, axis=0), mean).astype(x.dtype)
