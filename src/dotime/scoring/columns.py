"""This module builds the table of results, which has a row for each query, and derives columns.

In memory, the episodes' columns are stored separately, since repeating them for each query would
take most of the space. They are joined to the queries lazily, so only the columns that are read get
repeated.
"""

from collections.abc import Iterable

import numpy as np
import polars as pl
from polars import col

from dotime.scoring.contrasts import HAS_UNTREATED_ARM
from dotime.scoring.scales import on_scale

# These columns come from the run's record, and come first in the table.
RUN_COLUMNS = ("suite", "model", "seed", "factual")
# True for a query that has an answer which the model's inputs do not reveal.
IS_SCORABLE = col("y_true").is_not_null() & ~col("self_query")


def is_scored(is_published_protocol: bool) -> pl.Expr:
    """Return an expression for whether a query counts in the pooled scores.

    A model cannot know the level of a variable with no history, so its error would swamp the
    others. Such queries count only if no query has a history.
    """
    if is_published_protocol:
        return col("y_true").is_not_null()
    has_history = IS_SCORABLE & ~col("no_history")
    return has_history | (IS_SCORABLE & ~has_history.any())


def with_errors(queries: pl.DataFrame) -> pl.DataFrame:
    """Add the columns that follow from the predictions: `scaled_error` and `predicted_effect`."""
    effect = pl.lit(None, pl.Float64)
    if "obs_prediction" in queries:
        difference = col("prediction") - col("obs_prediction")
        effect = pl.when(col("failed") | col("obs_failed")).then(0.0).otherwise(difference)
    error = np.abs(on_scale(queries, "prediction") - on_scale(queries, "y_true"))
    return queries.with_columns(
        scaled_error=pl.Series(error, nan_to_null=True), predicted_effect=effect
    )


def with_pairs_of_arms(queries: pl.DataFrame, episodes: pl.DataFrame) -> pl.DataFrame:
    """Pair each query that is in no contrast with its untreated arm, if that was predicted."""
    if "obs_prediction" not in queries:
        return queries
    contrast = col("contrast").fill_null(pl.when(HAS_UNTREATED_ARM).then(pl.int_range(pl.len())))
    return queries.with_columns(rows_for([contrast], queries, episodes).select(contrast))


def horizons(queries: pl.DataFrame, episodes: pl.DataFrame) -> pl.Series:
    """Return the steps from the onset to each query. With no onset, count from the first query."""
    onset = col("onset_step")
    if episodes["onset_step"].has_nulls():
        onset = onset.fill_null(col("step").min().over("episode"))
    return rows_for([onset], queries, episodes).select(horizon=col("step") - onset).to_series()


def rows_for(
    expressions: Iterable[pl.Expr], queries: pl.DataFrame, episodes: pl.DataFrame
) -> pl.DataFrame:
    """Return the queries, joined to the episode columns that the expressions use."""
    named = {name for expression in expressions for name in expression.meta.root_names()}
    columns = episodes.select(sorted(named & set(episodes.columns) - set(queries.columns)))
    return queries.hstack(columns[episode_positions(queries)]) if columns.width else queries


def episode_positions(queries: pl.DataFrame) -> pl.Series:
    """Return the row number of each query's episode.

    This relies on every episode having a row in `queries`, and on both tables being sorted.
    """
    return queries.select(col("episode").rle_id()).to_series()


def joined(queries: pl.DataFrame, episodes: pl.DataFrame) -> pl.LazyFrame:
    """Return the queries with all the columns of their episodes."""
    positions = pl.lit(episode_positions(queries))
    # With `gather`, unlike a join, a column that is never read costs nothing.
    columns = [column for column in episodes if column.name != "episode"]
    return queries.lazy().with_columns(
        pl.lit(column.alias("")).gather(positions).alias(column.name) for column in columns
    )


def with_run_columns(
    rows: pl.LazyFrame, suite: str, model: str, seed: int, factual: bool
) -> pl.LazyFrame:
    """Add `RUN_COLUMNS`. `suite` is name@version, but its column has only the name, as in views."""
    name = suite.rpartition("@")[0]
    return rows.select(
        pl.lit(name).alias("suite"),
        pl.lit(model).alias("model"),
        pl.lit(seed, pl.Int64).alias("seed"),
        pl.lit(factual).alias("factual"),
        pl.all(),
    )
