"""Running SQL over the views, for a Polars frame."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import duckdb
import polars as pl

from dotime.catalog.connection import identifier, open_connection
from dotime.catalog.grouping import with_group_by_all
from dotime.catalog.source import VIEWS, Source
from dotime.errors import UsageError

Params: TypeAlias = Sequence[Any] | Mapping[str, Any] | None
Tables: TypeAlias = Mapping[str, Any] | None

# Types that Polars has no counterpart for, or would get as raw bytes.
_AS_TEXT = {"interval", "union", "bit", "bignum", "variant", "time with time zone", "geometry"}


def run_query(sources: Sequence[Source], sql: str, params: Params, tables: Tables) -> pl.DataFrame:
    """The last statement's result, from a connection that no other thread or fork shares."""
    if isinstance(params, str):
        raise UsageError("params must be a list or a dict of values; name suites with suites=")
    with open_connection(sources) as connection:
        try:
            connection.execute("SET python_enable_replacements = false")  # our variables
            for name, frame in (tables or {}).items():
                _add_table(connection, name, frame)
            statements = [statement.query for statement in connection.extract_statements(sql)]
            if not statements:
                raise UsageError("the query is empty")
            for statement in statements[:-1]:
                _run(connection, statement, None)
            relation = _run(connection, statements[-1], params)
            return pl.DataFrame() if relation is None else _to_polars(relation)
        except duckdb.Error as error:
            for source in sources:
                source.stored.current()  # a shard that changed meanwhile is the real cause
            raise UsageError(str(error)) from None


def _run(
    connection: duckdb.DuckDBPyConnection, sql: str, params: Params
) -> duckdb.DuckDBPyRelation | None:
    while True:
        try:
            return connection.sql(sql, params=params)
        except duckdb.BinderException as error:
            if (grouped := with_group_by_all(connection, sql, params, error)) is None:
                raise
            sql = grouped


def _add_table(connection: duckdb.DuckDBPyConnection, name: str, frame: Any) -> None:
    if name.lower() in VIEWS:
        raise UsageError(f"tables= cannot use the name {name!r}, which is a view's")
    # Copied, because a filter pushed down into Arrow or Polars would compare NaN their way.
    connection.register("incoming frame", frame.collect() if hasattr(frame, "collect") else frame)
    connection.execute(f'CREATE TABLE {identifier(name)} AS FROM "incoming frame"')
    connection.unregister("incoming frame")


def _to_polars(relation: duckdb.DuckDBPyRelation) -> pl.DataFrame:
    columns: dict[str, str] = {}
    durations, sums = [], []
    for number, (label, kind) in enumerate(zip(relation.columns, relation.types, strict=True), 1):
        name, repeat = label, 0
        while name in columns or (repeat and name in relation.columns):
            name = f"{label}_{(repeat := repeat + 1)}"
        columns[name] = f"#{number}"
        if kind.id == "interval":
            columns[name] = f"epoch_us(#{number})"
            durations.append(name)
        elif kind.id == "hugeint":
            sums.append(name)
        elif _needs_text(kind):
            columns[name] += "::VARCHAR"
    selected = ", ".join(f"{value} AS c{number}" for number, value in enumerate(columns.values()))
    frame = pl.DataFrame(relation.project(selected))
    frame.columns = list(columns)
    for name in durations:
        frame.replace_column(frame.get_column_index(name), frame[name].cast(pl.Duration("us")))
    for name in sums:  # DuckDB sums integers in 128 bits, which arrive as decimals
        narrow = frame[name].cast(pl.Int64, strict=False)
        if narrow.null_count() == frame[name].null_count():
            frame.replace_column(frame.get_column_index(name), narrow)
    return frame


def _needs_text(kind: Any) -> bool:
    if kind.id in ("list", "array", "struct", "map"):
        return any(hasattr(child, "id") and _needs_text(child) for _, child in kind.children)
    return kind.id in _AS_TEXT
