"""Implement `connect`: create the views on a new DuckDB connection, or on the user's own."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeAlias

import duckdb
import polars as pl

from dotime.errors import UsageError, first_few
from dotime.format.result_columns import RESULTS
from dotime.format.view_columns import VIEW_COLUMNS
from dotime.interrupts import plain_interrupts
from dotime.views.definitions import Definitions, add_comments
from dotime.views.engine import copy_frame, new_connection
from dotime.views.selection import VIEWS, Selection, current

ResultsFrame: TypeAlias = pl.DataFrame | None

# Helper tables replace those of an earlier call, so no table of the user's may have such a name.
_HELPER_PREFIX = "__dotime_helper_"


@plain_interrupts()
def open_connection(
    sources: Sequence[Selection], results: ResultsFrame = None
) -> duckdb.DuckDBPyConnection:
    connection = new_connection()
    _add_views(connection, sources, results, "stored.", is_temporary=False)
    return connection


@plain_interrupts()
def add_to_connection(
    connection: duckdb.DuckDBPyConnection,
    sources: Sequence[Selection],
    results: ResultsFrame = None,
) -> None:
    """Add the views to a user's connection, or replace those that an earlier call added."""
    if not isinstance(connection, duckdb.DuckDBPyConnection):
        raise UsageError(f"connection must be a DuckDB connection, not {type(connection).__name__}")
    try:
        comments = {view: VIEW_COLUMNS[view].description for view in VIEWS if sources}
        if results is not None:
            comments["results"] = RESULTS.description
        _refuse_taken_names(connection, comments)
        # The views read disposable files, so they must not be saved in a database file.
        in_memory = "SELECT path IS NULL AND NOT readonly FROM duckdb_databases()"
        row = connection.execute(f"{in_memory} WHERE database_name = current_database()").fetchall()
        _add_views(connection, sources, results, _HELPER_PREFIX, is_temporary=not row[0][0])
    except duckdb.Error as error:
        raise UsageError(f"cannot add the views to this connection: {error}") from None


def _refuse_taken_names(connection: duckdb.DuckDBPyConnection, comments: dict[str, str]) -> None:
    """Refuse to replace or hide a user's table. dotime's own views are known by their comments."""
    found = connection.execute("""
        SELECT name, comment, is_view FROM (
            SELECT database_name, schema_name, table_name AS name, comment, false AS is_view
            FROM duckdb_tables()
            UNION ALL
            SELECT database_name, schema_name, view_name, comment, true FROM duckdb_views()
        )
        WHERE in_search_path(database_name, schema_name)
    """).fetchall()
    taken = sorted(
        name
        for name, comment, is_view in found
        if name.lower() in comments and not (is_view and comment == comments[name.lower()])
    )
    if taken:
        raise UsageError(
            f"this connection already has {first_few(taken)}, which dotime will not replace. "
            "Rename yours, or call dotime.connect without a connection"
        )


def _add_views(
    connection: duckdb.DuckDBPyConnection,
    sources: Sequence[Selection],
    results: ResultsFrame,
    prefix: str,
    *,
    is_temporary: bool,
) -> None:
    with current(sources) as sources:
        definitions = Definitions(connection, sources, prefix, is_temporary=is_temporary)
        definitions.prepare_all_cells()  # we will not see the queries, so any may be needed
        selects = {view: definitions.select(view) for view in VIEWS if sources}
    create = "CREATE OR REPLACE TEMP" if is_temporary else "CREATE OR REPLACE"
    for view, select in selects.items():
        connection.execute(f"{create} VIEW {view} AS {select}")
        add_comments(connection, view, VIEW_COLUMNS[view])
    if results is not None:
        copy_frame(connection, f"{create} TABLE {prefix}results", results)
        connection.execute(f"{create} VIEW results AS FROM {prefix}results")
        present = {name: one for name, one in RESULTS.columns.items() if name in results.columns}
        add_comments(connection, "results", RESULTS._replace(columns=present))
    for source in sources:
        source.stored.keep()  # a relation or a cursor can outlive its connection
    reference = weakref.ref(connection)
    claims = [claim for cells in definitions.cells for claim in cells.claims]
    for claim in claims:
        claim.keep_while(lambda: _is_open(reference()))
    weakref.finalize(connection, claims.clear)


def _is_open(connection: duckdb.DuckDBPyConnection | None) -> bool:
    with suppress(duckdb.ConnectionException):
        if connection is not None:
            connection.cursor().close()
            return True
    return False
