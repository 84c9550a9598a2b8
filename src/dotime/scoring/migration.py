"""This module converts results that an earlier release saved to the current format.

It runs as the results are loaded, and is the only module that knows what earlier formats lack. A
column that cannot be derived from an old file is null until the predictions are scored again.
"""

from typing import Any

import polars as pl
from polars import col

from dotime.scoring.columns import horizons, is_scored, with_errors, with_pairs_of_arms
from dotime.scoring.predictions import quantile_column

LAST_ROW = "the last row of the history"
# The per-query columns of formats 1 and 2. Later formats list theirs in the file.
EARLY_QUERY_COLUMNS = {
    *("episode", "query", "var", "step", "time", "y_true", "y_obs", "effect", "self_query"),
    *("prediction", "failed", "obs_prediction", "obs_failed", "mean", "hold", "scale"),
}
QUERY_DEFAULTS = {
    "failed": pl.lit(None, pl.Boolean),  # format 1 says only which episodes failed
    "scale": pl.lit(None, pl.Float64),
    "history_mean": pl.lit(None, pl.Float64),  # without it, the scale has no logarithmic tail
    "no_history": pl.lit(False),
    "sparse": pl.lit(False),
    "dose": pl.lit(None, pl.Float64),
    "contrast": pl.lit(None, pl.Int64),  # finding a unit's plans needs the suite
}
EPISODE_DEFAULTS = {
    "planned": pl.lit(None, pl.Boolean),
    "attributes": pl.lit(None, pl.String),
    "run_digest": pl.lit(None, pl.UInt64),
}


def migrated_record(document: dict[str, Any], version: int, columns: list[str]) -> dict[str, Any]:
    """Convert the record of an earlier format to the current one. `columns` are the file's."""
    if version >= 3:  # the fields added since have suitable defaults
        return document
    of_queries = {*EARLY_QUERY_COLUMNS, *map(quantile_column, document.get("levels", ()))}
    document = document | {
        "query_columns": [name for name in columns if name in of_queries],
        "scale": 1 if "scale" in columns else None,
    }
    if version == 1:
        # On Interfere, format 1 compared all models except methods with an earlier row.
        is_relative = document.pop("scenarios")
        is_earlier = is_relative and "response_hold_rmse" not in columns
        document["default_metric"] = "relative_rmse" if is_relative else "rmse"
        document["baseline"] = "the row before the last training row" if is_earlier else LAST_ROW
    return document


def migrated_tables(
    queries: pl.DataFrame,
    episodes: pl.DataFrame,
    variables: tuple[str, ...],
    is_published_protocol: bool,
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Add the current columns to the queries and episodes of formats 1 to 3.

    `variables` has the names of the scored variables. If there is just one, it fills `var_name`.
    """
    episodes = _with_defaults(episodes, EPISODE_DEFAULTS)
    queries = _with_defaults(queries, QUERY_DEFAULTS)
    queries = queries.with_columns(
        horizons(queries, episodes), scored=is_scored(is_published_protocol)
    )
    only_name = pl.lit(variables[0] if len(variables) == 1 else None, pl.String)
    queries = queries.with_columns(var_name=pl.when(col("scored")).then(only_name))
    return with_pairs_of_arms(with_errors(queries), episodes), episodes


def _with_defaults(table: pl.DataFrame, defaults: dict[str, pl.Expr]) -> pl.DataFrame:
    return table.with_columns(**{name: defaults[name] for name in defaults if name not in table})
