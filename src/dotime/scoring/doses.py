"""This module computes the `dose` column of results, which sums up each query's intervention."""

import numpy as np
import polars as pl

from dotime.core.ragged import Array
from dotime.inputs.treatments import Treatments
from dotime.store.index import Columns


def doses(index: Columns, episodes: Array, steps: Array) -> pl.Series:
    """Return each query's dose: the intervention's value or, if that varies, its mean so far.

    The mean is over the treated steps up to the query. The dose is null before the onset, and where
    several variables each get their own value. `episodes` and `steps` have an entry for each query.
    """
    levels, onsets = index.levels, index.onset_step[episodes]
    has_begun, n_levels = (onsets >= 0) & (onsets <= steps), levels.sizes[episodes]
    found = np.full(len(episodes), np.nan)
    is_constant = has_begun & (n_levels == 1)
    found[is_constant] = levels.values[levels.starts[episodes[is_constant]]]
    varies = has_begun & (n_levels > 1) & (index.treated.sizes[episodes] == 1)
    if varies.any():
        ids, slots = np.unique(episodes[varies], return_inverse=True)
        given, given_at, _ = Treatments.stored(index.take(ids)).cells()
        rows = pl.DataFrame({"slot": given.rows, "dose": given.values}, nan_to_null=True)
        total, count = pl.col("dose").fill_null(0).cum_sum(), pl.col("dose").cum_count()
        means = rows.select((total / count).over("slot")).to_series().to_numpy()
        keys = given.rows << 32 | given_at
        found[varies] = means[keys.searchsorted(slots << 32 | steps[varies], side="right") - 1]
    return pl.Series("dose", found, nan_to_null=True)
