"""Finding the scores of sparse outcomes that rest on too few events to have an interval.

The rare events carry nearly all of such a score, and resampling cannot draw an event that the
sample lacks. An interval from a few of them is much too narrow.
"""

import numpy as np
import polars as pl
from polars import col

from dotime.core.ragged import Array
from dotime.scoring.metrics import Arm, ScoredRows

# With fewer, 95% intervals on counts cover under 88% of the time. See benchmarks/coverage.py.
MIN_EVENTS = 15
# Variables that are short of events may hold this share of the queries, and so of the score.
MAX_SHARE = 0.1


def cells_short_of_events(rows: ScoredRows, arm: Arm, unit_of_episode: Array) -> set[int]:
    """The cells of a breakdown in which too few units have an event, or have one that surprises.

    An event is an answer other than the variable's most common one. A surprise is an error of at
    least half the usual event: a model that foresees most events is judged by the few it misses.
    """
    counted = arm.counted(rows)
    truths, cells = rows[arm.truth][counted], rows.cells[counted]
    n_queries = np.bincount(cells)
    # A sample with no event at all has one answer throughout, and so was not found to be sparse.
    changes = (np.diff(truths) != 0) & (np.diff(cells) == 0)
    is_constant = np.bincount(cells[1:][changes], minlength=len(n_queries)) == 0
    short = set(np.flatnonzero(is_constant).tolist())
    is_sparse = counted & rows.flags("sparse")
    if not is_sparse.any():
        return short

    columns = {
        "cell": rows.cells,
        "var": rows["var"],
        "unit": unit_of_episode[rows.episode_positions],
        "truth": rows[arm.truth],
        "error": abs(arm.errors(rows)),
    }
    size = (col("truth") - col("truth").mode().min()).abs()
    is_event, is_surprise = col("size") > 0, 2 * col("error") >= col("usual_size")
    variables = (
        pl.LazyFrame({name: values[is_sparse] for name, values in columns.items()})
        .with_columns(size=size.over("cell", "var"))
        .with_columns(usual_size=col("size").filter(is_event).median().over("cell", "var"))
        .group_by("cell", "var")
        .agg(
            n=pl.len(),
            n_events=col("unit").filter(is_event).n_unique(),
            n_surprises=col("unit").filter(is_surprise).n_unique(),
        )
        .filter(pl.min_horizontal("n_events", "n_surprises") < MIN_EVENTS)
        .collect()
    )
    n_short = np.bincount(variables["cell"], variables["n"], len(n_queries))
    return short | set(np.flatnonzero(n_short > MAX_SHARE * n_queries).tolist())
