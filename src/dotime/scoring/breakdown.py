"""This module breaks results down by columns, SQL text or Polars expressions.

Each of these is called a key, and each combination of the keys' values is called a cell.
"""

from collections.abc import Sequence
from typing import TypeAlias

import duckdb
import numpy as np
import polars as pl

from dotime.core.ragged import Array
from dotime.errors import UsageError, unknown
from dotime.interrupts import stoppable
from dotime.views.engine import identifier, new_connection
from dotime.views.query import for_polars

BreakdownKey: TypeAlias = str | pl.Expr
ROW = "position of the row"


def cells_of(table: pl.LazyFrame, keys: Sequence[BreakdownKey]) -> tuple[pl.DataFrame, Array]:
    """Return a sorted frame with a row for each cell, and the cell number of each query."""
    columns = [column for key in keys for column in _key_columns(table, key)]
    names = [column.name for column in columns]
    if len(set(names)) < len(names):
        raise UsageError(f"the keys {names} repeat a name; rename one with alias() or AS")
    return distinct_rows(columns)


def distinct_rows(columns: list[pl.Series]) -> tuple[pl.DataFrame, Array]:
    """Return the sorted distinct rows of some columns, and each row's position among them."""
    # Polars would read a name such as "*" as a pattern, so the columns are numbered instead.
    numbered = pl.DataFrame({str(number): column for number, column in enumerate(columns)})
    groups = numbered.with_row_index("row").group_by(numbered.columns).agg("row")
    groups = groups.sort(numbered.columns, nulls_last=True)
    members = groups.drop_in_place("row")
    places = np.empty(len(numbered), np.int64)
    places[members.explode()] = np.arange(len(groups)).repeat(members.list.len())
    named = [own.alias(column.name) for own, column in zip(groups, columns, strict=True)]
    return pl.DataFrame(named), places


def collected(rows: pl.LazyFrame) -> pl.DataFrame:
    """Collect a frame that includes a user's expression, and report errors as usage errors."""
    try:
        return rows.collect()
    except pl.exceptions.PolarsError as error:
        raise UsageError(str(error).partition("\n\n")[0]) from None


def _key_columns(table: pl.LazyFrame, key: BreakdownKey) -> list[pl.Series]:
    """Evaluate a key for each row. An expression or SQL text may give several columns."""
    if isinstance(key, pl.Expr):
        return collected(table.select(pl.int_range(pl.len()).alias(ROW), key)).get_columns()[1:]
    if not isinstance(key, str):
        raise UsageError(f"by takes columns, SQL text or Polars expressions, not {key!r:.60}")
    names = table.collect_schema().names()
    if key in names:
        return table.select(pl.nth(names.index(key))).collect().get_columns()
    if key.isidentifier() and key.lower() not in map(str.lower, names):
        raise UsageError(str(unknown("column", key, names)))
    return _from_sql(table, key)


def _from_sql(table: pl.LazyFrame, text: str) -> list[pl.Series]:
    """Evaluate `text` as the list of a SELECT. DuckDB gets only the columns that it mentions."""
    names = table.collect_schema().names()
    mentioned = [
        pl.nth(number)
        for number, name in enumerate(names)
        if identifier(name)[1:-1].lower() in text.lower()
    ]
    rows = table.select(pl.int_range(pl.len()).alias(ROW), *mentioned).collect()
    with new_connection() as connection:

        def answer() -> pl.DataFrame:
            # A window function may reorder the rows.
            selected = connection.from_arrow(rows.to_arrow()).project(f"{identifier(ROW)}, {text}")
            relation, restore = for_polars(selected.order("1"))
            return restore(pl.DataFrame(relation.to_arrow_table()))

        try:
            found = stoppable(answer, connection.interrupt)
        except duckdb.Error as error:
            raise UsageError(f"by {text!r} is neither a column nor valid SQL: {error}") from None
    if not found[ROW].equals(rows[ROW]):
        raise UsageError(f"by {text!r} must give one value for each query")
    return found.get_columns()[1:]
