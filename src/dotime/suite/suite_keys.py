"""Converts the episode and variable keys in a user's table, such as predictions, to ids.

`dotime.tables.keys` decides whether keys are ids or names. This module passes it each distinct key
once, along with any hint that the table's types and columns give.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import polars as pl
from polars import col

from dotime.errors import UsageError
from dotime.forks import require_polars
from dotime.store.query_override import QueryOverride
from dotime.tables.frames import lazy_frame
from dotime.tables.keys import KeyForm, Names, episode_names, read_keys
from dotime.tables.spreadsheet import LINE
from dotime.tables.table import TEXT_TYPES, Table, read_table
from dotime.views.query import run_query
from dotime.views.scans import scan
from dotime.views.selection import Selection

# This condition needs rows that have their episode's `length` and `n_vars`.
INSIDE_EPISODE = col("step").is_between(0, col("length") - 1) & col("var").is_between(
    0, col("n_vars") - 1
)


def is_whole(name: str) -> pl.Expr:
    """Test whether a float column holds whole numbers, as a step or a query number must."""
    return (col(name) % 1 == 0) & (col(name).abs() <= 2**53)


def episodes_in(frame: pl.DataFrame | pl.LazyFrame, source: Selection) -> list[int]:
    """Return the ids for a frame's `episode` column, in order and without repeats."""
    require_polars("taking a frame's episodes")
    table = Table("the frame", source.own_rows(lazy_frame(frame, "the frame")))
    if "episode" not in table.columns:
        raise UsageError("the frame has no `episode` column")
    keys = table.collect(table.rows.select("episode").unique(maintain_order=True))
    if keys["episode"].has_nulls():
        raise UsageError("a row of the frame has no episode")
    rows = with_ids(table, keys, episode_names(source), scan(source, "variables"))
    return rows["episode"].to_list()


def with_ids(
    table: Table,
    rows: pl.DataFrame,
    episodes: Names,
    variables: pl.LazyFrame,
    *,
    from_sql: bool = False,
    cover_selection: bool = False,
) -> pl.DataFrame:
    """Replace the keys in `episode`, and in `var` if present, with ids. No key may be null.

    `rows` come from `table`, and `variables` has the columns episode, var and name. The caller must
    check for ids that the suite does not have.
    """
    is_view = _has_view_columns(table, episodes, variables)

    keys = rows.select("episode").unique(maintain_order=True)
    ids = read_keys(
        keys["episode"].to_list(),
        [episodes] * len(keys),
        key_form(table, "episode", is_view=is_view, from_sql=from_sql),
        cover_selection=cover_selection,
    )
    rows = _replaced(rows, "episode", keys, ids)
    if "var" not in rows:
        return rows
    return _with_variable_ids(
        rows, variables, key_form(table, "var", is_view=is_view, from_sql=from_sql)
    )


def key_form(table: Table, key: str, *, is_view: bool, from_sql: bool = False) -> KeyForm:
    """Return what a table suggests about whether its keys are ids or names.

    Text suggests names, except in a CSV, where everything is text. A view's columns suggest ids.
    """
    is_text = table.separator is None and table.rows.collect_schema()[key] in TEXT_TYPES
    if is_text:
        return None if is_view and not from_sql else "names"
    return "ids" if is_view or from_sql else None


def _has_view_columns(table: Table, episodes: Names, variables: pl.LazyFrame) -> bool:
    """Tell whether the table looks like a view, with `suite` or the suite's own `name`s."""
    if "suite" in table.columns or "name" not in table.columns:
        return "suite" in table.columns
    given = table.collect(table.rows.select(col("name").cast(pl.String).unique().drop_nulls()))
    of_variables = Names("var", variables.select("name").unique().collect()["name"].to_list())
    return all(episodes.called(name) or of_variables.called(name) for name in given["name"])


def _with_variable_ids(rows: pl.DataFrame, variables: pl.LazyFrame, form: KeyForm) -> pl.DataFrame:
    """Replace `var` with ids. Episodes with the same variable names are handled together."""
    lists = variables.group_by("episode").agg(col("name").sort_by("var")).collect()
    distinct = lists.select("name").unique().with_row_index("list")
    known = [Names("var", names) for names in distinct["name"].to_list()]
    list_of_episode = lists.join(distinct, on="name").select("episode", "list")
    rows = rows.join(list_of_episode, on="episode", how="left", maintain_order="left")
    keys = rows.select("list", "var").drop_nulls().unique(maintain_order=True)
    ids = read_keys(keys["var"].to_list(), [known[number] for number in keys["list"]], form)
    return _replaced(rows, "var", keys, ids).drop("list")


def _replaced(rows: pl.DataFrame, key: str, keys: pl.DataFrame, ids: Sequence[int]) -> pl.DataFrame:
    meaning = keys.with_columns(id=pl.Series(ids, dtype=pl.Int64))
    joined = rows.join(meaning, on=keys.columns, how="left", maintain_order="left")
    return joined.with_columns(col("id").alias(key)).drop("id")


KEYS = ("episode", "step", "var")


def override_for(cells: Any, source: Selection) -> QueryOverride:
    """Read the cells for `with_queries`. Each must lie in a selected episode, and be unique."""
    # Path.is_file would fail on SQL that is too long for a name.
    from_sql = isinstance(cells, str) and not os.path.isfile(cells)  # noqa: PTH113
    if from_sql:
        cells = run_query([source], cells, None, None)
    table = read_table(cells, "queries", KEYS, numbers=["step"], others=["name"])
    table = replace(table, rows=source.own_rows(table.rows))
    rows = table.collect(table.rows.select(*KEYS, LINE))
    if rows.is_empty():
        raise UsageError("with_queries was given no rows")
    _refuse(table, rows.filter(pl.any_horizontal(pl.all().is_null())), "has an empty key")
    _refuse(table, rows.filter(~is_whole("step")), "has a step that is not a whole number")

    variables = scan(source, "variables")
    try:
        rows = with_ids(table, rows, episode_names(source), variables, from_sql=from_sql)
    except UsageError as error:
        raise UsageError(f"{table.origin}: {error}") from None
    shapes = scan(source, "episodes").select("episode", "length", "n_vars").collect()
    rows = rows.cast({"step": pl.Int64}).join(shapes, on="episode", how="left").sort(KEYS)
    _refuse(
        table,
        rows.filter(col("length").is_null()),
        "refers to an episode that is not in this suite",
    )
    _refuse(table, rows.filter(~INSIDE_EPISODE), "is outside its episode")
    _refuse(table, rows.filter(~pl.struct(KEYS).is_first_distinct()), "is a duplicate")
    return QueryOverride(*(rows[key].to_numpy() for key in KEYS))


def _refuse(table: Table, faulty: pl.DataFrame, cause: str) -> None:
    if faulty.is_empty():
        return
    episode, step, var = faulty.select(KEYS).row(0)
    more = f" (and {len(faulty) - 1:,} more)" if len(faulty) > 1 else ""
    cell = f"episode {episode!r}, var {var!r}, step {step}"
    raise UsageError(f"{table.place(faulty)}: the query of {cell} {cause}{more}")
