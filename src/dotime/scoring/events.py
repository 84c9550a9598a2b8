"""Finding the scores of sparse outcomes that rest on too few events to have an interval.

The rare events carry nearly all of such a score, and resampling cannot draw an event that the
sample lacks. An interval from a few of them is much too narrow.
"""

import polars as pl
from polars import col

from dotime.scoring.metrics import CELL, Arm

# With fewer, 95% intervals on counts cover under 88% of the time. See benchmarks/coverage.py.
MIN_EVENTS = 15
# Variables that are short of events may hold this share of the queries, and so of the score.
MAX_SHARE = 0.1


def cells_short_of_events(rows: pl.LazyFrame, arm: Arm) -> set[int]:
    """The cells of a breakdown in which too few units have an event, or have one that surprises.

    An event is an answer other than the variable's most common one. A surprise is an error of at
    least half the usual event: a model that foresees most events is judged by the few it misses.
    """
    counted = rows.filter(arm.truth.is_not_null())
    # A sample with no event at all has one answer throughout, and so was not found to be sparse.
    cells = (
        counted.group_by(cell=CELL)
        .agg(
            n_queries=pl.len(),
            is_constant=arm.truth.min() == arm.truth.max(),
            has_sparse=col("sparse").any(),
        )
        .collect()
    )
    short = set(cells.filter("is_constant")["cell"])
    if not cells["has_sparse"].any():
        return short

    size = (col("truth") - col("truth").mode().min()).abs()
    is_event, is_surprise = col("size") > 0, 2 * col("error") >= col("usual_size")
    of_sparse = (
        counted.filter("sparse")
        .select("var", "unit", cell=CELL, truth=arm.truth, error=arm.error.abs())
        .with_columns(size=size.over("cell", "var"))
        .with_columns(usual_size=col("size").filter(is_event).median().over("cell", "var"))
        .group_by("cell", "var")
        .agg(
            n=pl.len(),
            n_events=col("unit").filter(is_event).n_unique(),
            n_surprises=col("unit").filter(is_surprise).n_unique(),
        )
        .filter(pl.min_horizontal("n_events", "n_surprises") < MIN_EVENTS)
        .group_by("cell")
        .agg(col("n").sum())
        .join(cells.lazy(), on="cell")
        .filter(col("n") > MAX_SHARE * col("n_queries"))
    )
    return short | set(of_sparse.collect()["cell"])
