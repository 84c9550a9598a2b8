"""A table of predictions, of queries or of whole trajectories."""

from dataclasses import replace
from typing import Any

import polars as pl
from polars import col

from dotime.core.episode import Episode
from dotime.errors import UsageError
from dotime.suite.suite_keys import is_whole, key_form, with_ids
from dotime.tables.keys import Names, ambiguous, as_id
from dotime.tables.table import Table, read_table, with_regimes

CELL_KEYS = ("episode", "regime", "step", "var")
QUERY_KEYS = ("episode", "regime", "query")


def open_predictions(predictions: Any) -> Table:
    table = read_table(
        predictions,
        "predictions",
        ("episode", "prediction"),
        numbers=("prediction", "query", "step", "time", "quantile"),
        others=("regime", "var", "name"),
    )
    return with_regimes(table) if "regime" in table.columns else table


def keyed_predictions(table: Table, episodes: Names, variables: pl.LazyFrame) -> pl.DataFrame:
    """`prediction` with distinct keys, and the other columns that say which cell it is of.

    `variables` is (episode, var, name), for keys that are names.
    """
    keys = key_columns(table)
    checks = [name for name in ("var", "step", "time") if name in set(table.columns) - set(keys)]
    rows = table.collect(table.rows.select(*keys, *checks, col("prediction").cast(pl.Float64)))
    rows = rows.drop(name for name in checks if not rows[name].count())
    for name in rows.drop("prediction", "time", strict=False).columns:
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
    repeats = rows.select(keys).drop_nulls().filter(pl.struct(keys).is_duplicated()).unique()
    refuse(table, "duplicate predictions for", repeats)
    return rows


def episode_predictions(predictions: Any, episode: Episode, var_names: list[str]) -> pl.DataFrame:
    """One episode's `keyed_predictions`. An Episode knows its own id and name, and no others."""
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
    """Raise, naming the first few, if there are any `keys`."""
    if len(keys):
        first = [f"({', '.join(map(str, key))})" for key in keys.sort(keys.columns).head(5).rows()]
        more = f" and {len(keys) - 5:,} more" if len(keys) > 5 else ""
        raise table.fault(f"{complaint} ({', '.join(keys.columns)}) = {', '.join(first)}{more}")


def key_columns(table: Table) -> list[str]:
    """A row is of a query, or else of a cell of a trajectory."""
    columns = set(table.columns)
    is_cells = {"step", "var"} <= columns and ("regime" in columns or "query" not in columns)
    keys = CELL_KEYS if is_cells else QUERY_KEYS
    if "regime" in columns and "query" not in columns and len({"step", "var"} & columns) == 1:
        missing = "var" if "step" in columns else "step"
        raise table.fault(f"has a regime column, as trajectories do, but no {missing}")
    return [key for key in (*keys, "quantile") if key in columns]
