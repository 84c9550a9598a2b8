"""This module decides from the values in two results whether they come from the same data.

The bytes of a suite depend on the version of pyarrow that wrote it, so two results with different
fingerprints may still have the same runs, queries, answers and scales.
"""

import numpy as np
import polars as pl
from polars import col

from dotime.leaderboard.standings import ROUNDING
from dotime.scoring.results import Results

CELL_COLUMNS = ["episode", "step", "var"]


def difference_in_data(first: Results, other: Results) -> str | None:
    """Describe a difference in the episodes that both results have, or return None.

    An example is "the answers of episode 7".
    """
    if first.fingerprint == other.fingerprint:
        return None
    runs = ["run_digest", "n_vars", "length", "onset_step"]
    # A release may define the scale anew, which says nothing about the data.
    scales = ["scale"] if first.run.scale == other.run.scale else []
    episodes = [results._episodes for results in (first, other)]
    cells = [_cells(results) for results in (first, other)]
    for subject, tables, keys, names in (
        ("runs", episodes, ["episode"], runs),
        ("answers", cells, CELL_COLUMNS, ["time", "y_true", "y_obs"]),
        ("histories", cells, CELL_COLUMNS, ["history_mean", *scales]),
    ):
        episode = _first_difference(tables, keys, names)
        if episode is not None:
            return f"the {subject} of episode {episode}"
    return None


def has_same_scales(first: Results, other: Results) -> bool:
    """Return whether both results scale errors alike, even if different releases made them."""
    if first.run.scale == other.run.scale:
        return True
    if 1 in (first.run.scale, other.run.scale):  # the first definition had no logarithmic tail
        return False
    cells = [_cells(results).drop_nulls("y_true") for results in (first, other)]
    return _first_difference(cells, CELL_COLUMNS, ["scale"]) is None


def _cells(results: Results) -> pl.DataFrame:
    """Return one row for each queried (episode, step, var), even if several queries ask for it."""
    return results._queries.filter(col("query").is_not_null()).unique(CELL_COLUMNS)


def _first_difference(tables: list[pl.DataFrame], keys: list[str], names: list[str]) -> int | None:
    """Return the lowest episode in which two tables differ, or None.

    A column that is all null in either table, as in older results, is skipped.
    """
    names = [name for name in names if all(table[name].count() for table in tables)]
    one, two = (table.select(*keys, *names) for table in tables)
    rows = one.join(two, on=keys)
    differs = np.zeros(len(rows), bool)
    for name in names:
        own, theirs = rows[name], rows[f"{name}_right"]
        if own.dtype.is_float():  # another version of NumPy may add in another order
            differs |= ~np.isclose(own, theirs, rtol=ROUNDING, atol=0, equal_nan=True)
        else:
            differs |= own.ne_missing(theirs).to_numpy()
    return int(rows["episode"].to_numpy()[differs].min()) if differs.any() else None
