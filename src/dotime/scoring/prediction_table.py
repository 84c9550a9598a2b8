"""This module reads a user's table of predictions, which has a row for each query or each cell."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import polars as pl
from polars import col

from dotime.core.episode import Episode
from dotime.errors import UsageError
from dotime.suite.suite_keys import is_whole, key_form, with_ids
from dotime.tables.keys import Names, ambiguous, as_id, column_key
from dotime.tables.table import Table, open_table, typed, with_regimes

CELL_KEYS = ("episode", "regime", "step", "var")
QUERY_KEYS = ("episode", "regime", "query")
VALUES = ("prediction", "obs_prediction", "last_observed")
NUMBERS = (*VALUES, "query", "step", "time", "quantile")
OTHERS = ("regime", "var", "name", "failure")
QUANTILE_HEADER = re.compile(r"quantile_(\d*\.?\d+(?:e-\d+)?)")


def open_predictions(predictions: Any) -> Table:
    """Open the table, and turn any quantile columns into rows with their level in `quantile`."""
    table = open_table(predictions, "predictions", ["episode"], [*NUMBERS, *OTHERS])
    matches = {header: QUANTILE_HEADER.fullmatch(column_key(header)) for header in table.columns}
    levels = {header: float(match[1]) for header, match in matches.items() if match}
    table = _without_stand_ins(typed(table, numbers=[*NUMBERS, *levels]), levels)
    table = _with_quantile_rows(table, levels)
    table.require(["prediction"])
    return with_regimes(table) if "regime" in table.columns else table


def _without_stand_ins(table: Table, quantiles: Iterable[str]) -> Table:
    """Blank the predictions that a baseline supplied, if this is dotime's own table of results."""
    present = set(table.columns)
    if not {"failed", "error"} <= present:
        return table
    flags = {"obs_prediction": "obs_failed"} | dict.fromkeys(["prediction", *quantiles], "failed")
    answers = {
        # A CSV has the flags as text.
        name: pl.when(col(flag).cast(pl.String).str.to_lowercase() == "true")
        .then(None)
        .otherwise(name)
        for name, flag in flags.items()
        if {name, flag} <= present
    }
    return replace(table, rows=table.rows.with_columns(**answers, failure="error"))


def _with_quantile_rows(table: Table, levels: dict[str, float]) -> Table:
    """Turn columns such as `quantile_0.1` into rows. `levels` has each such column's level."""
    # Where the results of several models were joined, a model may have none of these quantiles.
    levels = {name: levels[name] for name in levels if len(table.first(col(name).is_not_null()))}
    if not levels:
        return table
    if "quantile" in table.columns:
        raise table.fault(f"has both a quantile column and {min(levels)}; keep one of the two")
    median = next((name for name in levels if levels[name] == 0.5), None)
    if median is None:
        raise table.fault(f"has {min(levels)}, but no quantile_0.5, which is the point prediction")
    if "prediction" in table.columns:
        # One of the two may have been saved as float32.
        differing = table.first(col("prediction").cast(pl.Float32) != col(median).cast(pl.Float32))
        if len(differing):
            raise table.fault(
                f"prediction differs from {median}; drop either it or the quantile columns",
                differing,
            )
    parts = [
        table.rows.with_columns(prediction=col(name).cast(pl.Float64), quantile=pl.lit(level))
        for name, level in levels.items()
    ]
    return replace(table, rows=pl.concat(parts).drop(levels))


def keyed_predictions(table: Table, episodes: Names, variables: pl.LazyFrame) -> pl.DataFrame:
    """Return the predictions with their keys as ids, after checking that the keys are distinct.

    Any other columns that identify the cell are kept for later checks. `variables` has the columns
    (episode, var, name), and is used to look up variables that are given by name.
    """
    keys = key_columns(table)
    checks = [name for name in ("var", "step", "time") if name in set(table.columns) - set(keys)]
    values = [name for name in VALUES if name in table.columns]
    cause = col("failure") if "failure" in table.columns else pl.lit(None)
    given = table.rows.with_columns(col(values).cast(pl.Float64), failure=cause.cast(pl.String))
    rows = table.collect(given.select(*keys, *checks, *values, "failure"))
    rows = rows.drop(name for name in checks if not rows[name].count())
    for name in rows.drop(*values, "time", "failure", strict=False).columns:
        if rows[name].has_nulls():
            raise table.fault(f"a row has no {name}", table.first(col(name).is_null()))
    for name in {"step", "query"} & set(rows.columns):
        broken = rows.filter(~is_whole(name))[name]
        if len(broken):
            raise table.fault(f"{name} {broken[0]} is not a row's or a query's number")
        rows = rows.cast({name: pl.Int64})
    try:
        rows = with_ids(table, rows, episodes, variables, cover_selection=True)
    except UsageError as error:
        raise table.fault(str(error)) from None
    # A variable has no id if its episode is unknown, which the caller reports.
    known = rows.select(keys).drop_nulls()
    if known.hash_rows().n_unique() < len(known):  # faster than finding the duplicates
        refuse(table, "duplicate predictions for", known.filter(known.is_duplicated()).unique())
    return rows


def episode_predictions(predictions: Any, episode: Episode, var_names: list[str]) -> pl.DataFrame:
    """Return one episode's `keyed_predictions`, knowing only that episode's id and name."""
    table = open_predictions(predictions)
    number = episode.id or 0
    itself = Names("episode", [episode.name], range(number, number + 1))
    keys = table.collect(table.rows.select(col("episode").unique().drop_nulls()))["episode"]
    as_name = [key for key in keys if itself.called(key)]
    as_number = [key for key in keys if episode.id is not None and as_id(key) == episode.id]
    form = key_form(table, "episode", is_view="suite" in table.columns)
    if form == "names" and itself.has_numbers:
        own = as_name
    elif form == "ids" and as_number:
        own = as_number
    else:
        own = list({*as_name, *as_number})
    if not own:
        raise table.fault(f"has no prediction for episode {episode.id}")
    if len(own) > 1:
        raise table.fault(str(ambiguous("episode", own)))
    rows = table.rows.filter(col("episode") == own[0]).with_columns(episode=number)
    names = pl.Series(var_names or [None] * episode.n_vars, dtype=pl.String)
    variables = pl.LazyFrame({"episode": number, "var": range(len(names)), "name": names})
    return keyed_predictions(
        replace(table, rows=rows), itself, variables.cast({"episode": pl.Int64})
    )


def refuse(table: Table, complaint: str, keys: pl.DataFrame) -> None:
    """If `keys` has any rows, raise an error that names the first few."""
    if len(keys):
        first = [f"({', '.join(map(str, key))})" for key in keys.sort(keys.columns).head(5).rows()]
        more = f" and {len(keys) - 5:,} more" if len(keys) > 5 else ""
        raise table.fault(f"{complaint} ({', '.join(keys.columns)}) = {', '.join(first)}{more}")


def key_columns(table: Table) -> list[str]:
    """Return the columns that identify a row, which is either a query or a cell of a trajectory."""
    columns = set(table.columns)
    is_cells = {"step", "var"} <= columns and ("regime" in columns or "query" not in columns)
    keys = CELL_KEYS if is_cells else QUERY_KEYS
    if "regime" in columns and "query" not in columns and len({"step", "var"} & columns) == 1:
        missing = "var" if "step" in columns else "step"
        raise table.fault(f"has a regime column, as trajectories do, but no {missing}")
    return [key for key in (*keys, "quantile") if key in columns]
