"""This module widens or withholds the intervals of sparse outcomes that have few events.

Rare events account for nearly all of such a score, and resampling cannot draw an event that the
sample lacks. An interval that rests on a few events is therefore much too narrow.
"""

import numpy as np
import polars as pl
from polars import col

from dotime.scoring.metrics import CELL, UNIT, Arm

# With fewer events, 95% intervals on counts cover under 88% of the time (benchmarks/coverage.py).
MIN_EVENTS = 15
# A sample with barely enough events has often had more than its share, which biases its score. So
# intervals are twice as wide at MIN_EVENTS, and shrink to their usual width at this many events.
AMPLE_EVENTS = 25
# Variables with too few events are ignored if they hold at most this share of the queries.
MAX_SHARE = 0.1


def widening_by_cell(rows: pl.DataFrame, arm: Arm) -> dict[int, float]:
    """Return the factor that widens the intervals of each sparse cell. NaN means no interval."""
    limits = [MIN_EVENTS, AMPLE_EVENTS]
    return {
        cell: float(np.interp(count, limits, [2, 1], left=np.nan))
        for cell, count in _event_counts(rows, arm).items()
    }


def _event_counts(rows: pl.DataFrame, arm: Arm) -> dict[int, int]:
    """Count the units with an event in each sparse cell, or those with a surprise if fewer.

    An event is an answer other than the variable's most common one. A surprise is an error of at
    least half the size of a typical event. Surprises matter because the score of a model that
    foresees most events rests on the few that it misses.
    """
    counted = rows.select(arm.truth.alias("truth"), cell=CELL, sparse="sparse").drop_nulls("truth")
    cells, truths = counted["cell"].to_numpy(), counted["truth"].to_numpy()
    n_queries = np.bincount(cells)
    # A sample with no event has a constant answer, so its variable was not classed as sparse.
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
