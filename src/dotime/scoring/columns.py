"""The table of results, with a row a query, and those of its columns that follow from others.

In memory the episodes' columns are kept apart, since repeating them for each query would take most
of the space. They are put beside the queries lazily, so only those that are read get repeated.
"""

from collections.abc import Iterable

import numpy as np
import polars as pl
from polars import col

from dotime.scoring.contrasts import HAS_UNTREATED_ARM
from dotime.scoring.scales import on_scale

# The record of the run has these, and they come first in the table.
RUN_COLUMNS = ("suite", "model", "seed", "factual")
# Of a query that has an answer, which the Problem does not give away.
IS_OPEN = col("y_true").is_not_null() & ~col("self_query")


def is_scored(is_published_protocol: bool) -> pl.Expr:
    """Whether a query counts in the pooled scores.

    Nothing tells a model the level of a query with no history, so its error would swamp the
    others'. Such queries count only if no query has a history.
    """
    if is_published_protocol:
        return col("y_true").is_not_null()
    has_history = IS_OPEN & ~col("no_history")
    return has_history | (IS_OPEN & ~has_history.any())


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
    """With `both_arms`, a query that has no other plan makes a contrast with its untreated arm."""
    if "obs_prediction" not in queries:
        return queries
    contrast = col("contrast").fill_null(pl.when(HAS_UNTREATED_ARM).then(pl.int_range(pl.len())))
    return queries.with_columns(rows_for([contrast], queries, episodes).select(contrast))


def horizons(queries: pl.DataFrame, episodes: pl.DataFrame) -> pl.Series:
    """The steps to each query from the onset or, with no intervention, from the first query."""
    onset = col("onset_step")
    if episodes["onset_step"].has_nulls():
        onset = onset.fill_null(col("step").min().over("episode"))
    return rows_for([onset], queries, episodes).select(horizon=col("step") - onset).to_series()


def rows_for(
    expressions: Iterable[pl.Expr], queries: pl.DataFrame, episodes: pl.DataFrame
) -> pl.DataFrame:
    """The queries, with those columns of their episodes that the expressions name."""
    named = {name for expression in expressions for name in expression.meta.root_names()}
    columns = episodes.select(sorted(named & set(episodes.columns) - set(queries.columns)))
    return queries.hstack(columns[episode_positions(queries)]) if columns.width else queries


def episode_positions(queries: pl.DataFrame) -> pl.Series:
    """For each query, the row of its episode. Every episode has a row, and all are in order."""
    return queries.select(col("episode").rle_id()).to_series()


def joined(queries: pl.DataFrame, episodes: pl.DataFrame) -> pl.LazyFrame:
    """The queries, with the columns of their episodes."""
    positions = pl.lit(episode_positions(queries))
    # Unlike a join, a column that nothing reads costs nothing.
    columns = [column for column in episodes if column.name != "episode"]
    return queries.lazy().with_columns(
        pl.lit(column.alias("")).gather(positions).alias(column.name) for column in columns
    )


def with_run_columns(
    rows: pl.LazyFrame, suite: str, model: str, seed: int, factual: bool
) -> pl.LazyFrame:
    """`suite` is name@version. The column has only the name, as it does in the views."""
    name = suite.rpartition("@")[0]
    return rows.select(
        pl.lit(name).alias("suite"),
        pl.lit(model).alias("model"),
        pl.lit(seed, pl.Int64).alias("seed"),
        pl.lit(factual).alias("factual"),
        pl.all(),
    )
