"""Widening or withholding the intervals of sparse outcomes that have few events.

The rare events carry nearly all of such a score, and resampling cannot draw an event that the
sample lacks. An interval from a few of them is much too narrow.
"""

import numpy as np
import polars as pl
from polars import col

from dotime.scoring.metrics import CELL, UNIT, Arm

# With fewer, 95% intervals on counts cover under 88% of the time. See benchmarks/coverage.py.
MIN_EVENTS = 15
# A sample that only just has enough events has often had more than its share, so that its score is
# off. Its intervals are twice as wide, and return to their usual width at this many events.
AMPLE_EVENTS = 25
# Variables that are short of events may hold this share of the queries, and so of the score.
MAX_SHARE = 0.1


def widening_by_cell(rows: pl.DataFrame, arm: Arm) -> dict[int, float]:
    """The factor for the intervals of each cell of sparse outcomes. NaN means no interval."""
    limits = [MIN_EVENTS, AMPLE_EVENTS]
    return {
        cell: float(np.interp(count, limits, [2, 1], left=np.nan))
        for cell, count in _event_counts(rows, arm).items()
    }


def _event_counts(rows: pl.DataFrame, arm: Arm) -> dict[int, int]:
    """For each cell of sparse outcomes, the units with an event, or with a surprise if fewer.

    An event is an answer other than the variable's most common one. A surprise is an error of at
    least half the usual event: a model that foresees most events is judged by the few it misses.
    """
    counted = rows.select(arm.truth.alias("truth"), cell=CELL, sparse="sparse").drop_nulls("truth")
    cells, truths = counted["cell"].to_numpy(), counted["truth"].to_numpy()
    n_queries = np.bincount(cells)
    # A sample with no event at all has one answer throughout, and so was not found to be sparse.
    any_truth = np.zeros(len(n_queries))
    any_truth[cells] = truths
    is_constant = n_queries > 0
    is_constant[cells[truths != any_truth[cells]]] = False
    without_events = dict.fromkeys(np.flatnonzero(is_constant).tolist(), 0)
    if not counted["sparse"].any():
        return without_events

    size = (col("truth") - col("truth").mode().min()).abs()
    is_event, is_surprise = col("size") > 0, 2 * col("error") >= col("usual_size")
    of_sparse = (
        rows.lazy()
        .filter("sparse", arm.truth.is_not_null())
        .select("var", unit=UNIT, cell=CELL, truth=arm.truth, error=arm.error.abs())
        .with_columns(size=size.over("cell", "var"))
        .with_columns(usual_size=col("size").filter(is_event).median().over("cell", "var"))
        .group_by("cell", "var")
        .agg(
            n=pl.len(),
            n_events=col("unit").filter(is_event).n_unique(),
            n_surprises=col("unit").filter(is_surprise).n_unique(),
        )
        .select("cell", "n", count=pl.min_horizontal("n_events", "n_surprises"))
        .with_columns(n_queries=pl.lit(pl.Series(n_queries)).gather(col("cell")))
        .sort("count")
        .filter(col("n").cum_sum().over("cell") > MAX_SHARE * col("n_queries"))
        .group_by("cell")
        .agg(col("count").min())
    )
    return dict(of_sparse.collect().rows()) | without_events
