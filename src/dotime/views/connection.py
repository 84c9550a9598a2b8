"""A DuckDB connection with the views registered."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import duckdb

from dotime.views.engine import file_literal, literal, new_connection, sql_file
from dotime.views.kept import kept_view
from dotime.views.source import KEPT_VIEWS, VIEWS, Source


def open_connection(sources: Sequence[Source]) -> duckdb.DuckDBPyConnection:
    with ExitStack() as stack:
        return _connect(_current(sources, stack), VIEWS)


@contextmanager
def reading(
    sources: Sequence[Source], views: Sequence[str] = VIEWS
) -> Iterator[duckdb.DuckDBPyConnection]:
    """A connection for one block. If a suite's replacement makes that fail, the error says so."""
    with ExitStack() as stack, _connect(_current(sources, stack), views) as connection:
        yield connection


def views_needed(sql: str) -> Sequence[str]:
    """Those that the text names. All, if it names none or can look tables up by other means."""
    words = set(re.findall(r"\w+", sql.lower()))
    looks_up = {"query", "query_table"} & set(re.findall(r"(\w+)\W*\(", sql.lower())) or any(
        word.startswith(("show", "tables", "duckdb_", "pragma", "information_", "sqlite_", "pg_"))
        for word in words
    )
    return VIEWS if looks_up else [view for view in VIEWS if view in words] or VIEWS


def _current(sources: Sequence[Source], stack: ExitStack) -> list[Source]:
    return [replace(one, stored=stack.enter_context(one.stored.reading())) for one in sources]


def _connect(sources: Sequence[Source], views: Sequence[str]) -> duckdb.DuckDBPyConnection:
    connection = new_connection()
    selections = [_selection(connection, number, source) for number, source in enumerate(sources)]

    def create(name: str, selects: Iterable[str]) -> None:
        connection.execute(f"CREATE VIEW {name} AS {' UNION ALL '.join(selects)}")

    def rows_of(path_of: Callable[[Source], Path]) -> list[str]:
        return [
            sql_file("stored_rows").format(
                suite=literal(source.label), file=file_literal(path_of(source)), selected=selected
            )
            for source, selected in zip(sources, selections, strict=True)
        ]

    indexes = rows_of(lambda source: source.index)
    if "episodes" in views:
        create("stored.index", indexes)
    if {"observations", "effects"} & set(views):
        create("stored.runs", map(partial(_runs, connection), sources, indexes))
    if "suites" in views:
        create("stored.suites", map(_description, sources))
    for view in views:
        is_kept = view in KEPT_VIEWS
        create(view, rows_of(partial(kept_view, view=view)) if is_kept else [sql_file(view)])
    return connection


def _selection(connection: duckdb.DuckDBPyConnection, number: int, source: Source) -> str:
    """The condition that the source's episodes meet."""
    selected = "episode BETWEEN {} AND {}".format(*source.bounds)
    if source.has_gaps:
        # As one text: DuckDB binds a list of numbers element by element, a hundred times slower.
        table = f"stored.selection_{number}"
        create = f"CREATE TABLE {table} AS SELECT unnest(?::BIGINT[]) AS episode"
        connection.execute(create, [str(list(source.episodes))])
        selected += f" AND episode IN (FROM {table})"
    return selected


def _runs(connection: duckdb.DuckDBPyConnection, source: Source, index: str) -> str:
    stored = source.stored
    if not stored.starts[-1]:  # no shard to read, but the columns must still have their types
        arrays = "levels AS x_obs, levels AS x_int, levels AS obs_times, [true] AS obs_mask"
        return f"SELECT *, {arrays} FROM ({index})"
    shards = f"[{', '.join(map(file_literal, stored.shards))}]"
    stamps = f"SELECT bit_xor(hash(filename, size, last_modified)) FROM read_blob({shards})"
    return sql_file("stored_runs").format(
        stamps=stamps,
        stamps_when_opened=connection.execute(stamps).fetchall()[0][0],
        changed=literal(f"{stored.folder}: its shards changed after it was opened; open it again"),
        stored_index=index,
        shards=shards,
        repaired=literal(stored.repaired),
        extended=literal(stored.extended),
        obs_times="obs_times" if stored.extended else "NULL",
        obs_mask="obs_mask" if stored.extended else "NULL",
    )


def _description(source: Source) -> str:
    return "SELECT " + ", ".join(f'{literal(v)} AS "{k}"' for k, v in source.describe().items())
