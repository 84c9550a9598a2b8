"""Find the shards that a statement reads, so that a query of one episode prepares only one.

DuckDB's optimizer pushes a query's filters down to the tables that it scans. One of those is an
empty table that stands for the unprepared shards, so the filters on it show which shards are
needed. If the plan is not understood, every shard is prepared.
"""

import json
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import duckdb

from dotime.views.catalog import Catalog
from dotime.views.cell_files import prefixes
from dotime.views.engine import literal, new_connection
from dotime.views.selection import Selection
from dotime.views.syntax import Node

# A filter of only these words means the same when DuckDB prints it and parses it again.
_PLAIN_FILTER = re.compile(r"(?:episode|suite|AND|OR|IN|-?\d+|'[\w .@-]*'|[<>=!(), ])+")
# These change between the plan and the run, and the optimizer treats them as constants.
_CLOCKS = re.compile(
    r"\b(?:(?:now|today|age|\w*current\w*|\w*_timestamp)\W*\(|current_|localtime)", re.IGNORECASE
)
# Only these optimizers run for the plan. Others could remove the scan of the empty table.
_PUSHING_OPTIMIZERS = (
    *("expression_rewriter", "filter_pullup", "filter_pushdown"),
    *("cte_inlining", "cte_filter_pusher"),
)
_EXPLAINED = ("SELECT", "COPY", "CREATE", "INSERT")


def prepare_cells_for(catalog: Catalog, sql: str, params: Any) -> None:
    """Prepare the shards that this statement could read."""
    if not catalog.lacks_cells:
        return
    sources = catalog.definitions.sources
    if not (_plans_are_readable() and _plan_shows_all_scans(catalog.connection, sql)):
        catalog.prepare_cells([source.shards for source in sources])
        return
    try:
        plan = _plan(catalog.connection, sql, params)
    except (duckdb.Error, RecursionError) as error:
        # A wrong name fails the statement too, but a PIVOT's columns depend on the rows.
        is_wrong_name = isinstance(error, duckdb.BinderException | duckdb.CatalogException)
        if not is_wrong_name or "pivot" in sql.lower():
            catalog.prepare_cells([source.shards for source in sources])
        return
    for view, filters, limit in _unprepared_scans(plan):
        if limit is None:
            catalog.prepare_cells([_shards(catalog.connection, one, filters) for one in sources])
        else:
            _prepare_first_rows(catalog, view, limit)


@cache
def _plans_are_readable() -> bool:
    """Check that this DuckDB prints plans as expected. Otherwise every scan would be missed."""
    with new_connection() as connection:
        connection.execute("CREATE TABLE stored.unprepared_effects (episode BIGINT)")
        plan = _plan(connection, "FROM stored.unprepared_effects LIMIT 3 OFFSET 4", None)
    return list(_unprepared_scans(plan)) == [("effects", [], 7)]


@cache
def _other_optimizers() -> str:
    with new_connection() as connection:
        names = connection.execute("FROM duckdb_optimizers()").fetchall()
    return ",".join(name for (name,) in names if name not in _PUSHING_OPTIMIZERS)


def _plan_shows_all_scans(connection: duckdb.DuckDBPyConnection, sql: str) -> bool:
    if _CLOCKS.search(sql):
        return False
    (statement,) = connection.extract_statements(sql)
    if statement.type.name != "MULTI":
        return statement.type.name in _EXPLAINED
    # A PIVOT finds its columns in a scan that its plan leaves out. That scan has the same filters
    # if the PIVOT is the whole statement and reads the cells in one place.
    words = re.findall(r"\b(?:pivot\w*|observations|effects)\b", sql.lower())
    lists_by_subquery = re.search(r"\bon\b.*\b(?:select|from)\b", sql.lower(), re.DOTALL)
    return len(words) == 2 and sql.lstrip().lower().startswith("pivot") and not lists_by_subquery


def _plan(connection: duckdb.DuckDBPyConnection, sql: str, params: Any) -> list[Node]:
    connection.execute(f"SET disabled_optimizers = {literal(_other_optimizers())}")
    try:
        rows = connection.execute(f"EXPLAIN (FORMAT json) {sql}", params).fetchall()
    finally:
        connection.execute("RESET disabled_optimizers")
    plan: list[Node] = json.loads(rows[0][1])
    return plan


def _unprepared_scans(
    plan: list[Node], limit: int | None = None
) -> Iterator[tuple[str, list[str], int | None]]:
    """Yield the view, the filters and any row limit of each scan of the empty table."""
    for node in plan:
        details = node.get("extra_info", {})
        _, is_unprepared, view = details.get("Table", "").partition(".unprepared_")
        if is_unprepared:
            filters = details.get("Filters", [])
            filters = [filters] if isinstance(filters, str) else filters
            yield view, filters, None if filters else limit
        elif node["name"] in ("LIMIT", "STREAMING_LIMIT"):
            counts = [details.get("Limit", ""), details.get("Offset", "0")]
            total = sum(map(int, counts)) if all(map(str.isdigit, counts)) else None
            yield from _unprepared_scans(node["children"], total)
        else:
            keeps_rows = node["name"] in ("PROJECTION", "UNION")
            yield from _unprepared_scans(node["children"], limit if keeps_rows else None)


def _shards(
    connection: duckdb.DuckDBPyConnection, source: Selection, filters: list[str]
) -> list[int]:
    """List the source's shards that have an episode which passes these filters."""
    filters = [text.removeprefix("optional: ") for text in filters]
    condition = " AND ".join(f"({text})" for text in filters if _PLAIN_FILTER.fullmatch(text))
    # The plan splits a filter at each line break, even within a text.
    if not condition or any(text.count("'") % 2 for text in filters):
        return source.shards
    starts = source.stored.starts
    bounds = literal([[shard, starts[shard], starts[shard + 1]] for shard in source.shards])
    shards = connection.execute(f"""
        SELECT DISTINCT bounds[1] FROM (
            SELECT bounds, {literal(source.label)} AS suite,
                unnest(range(bounds[2], bounds[3])) AS episode
            FROM (SELECT unnest('{bounds}'::BIGINT[][]) AS bounds)
        )
        WHERE {condition} ORDER BY 1
    """).fetchall()
    return [shard for (shard,) in shards]


def _prepare_first_rows(catalog: Catalog, view: str, n_rows: int) -> None:
    """Prepare ever more of the first shards, until they hold the view's first rows."""
    sources = catalog.definitions.sources
    for number, source in enumerate(sources):
        for shards in prefixes(source.shards):
            catalog.prepare_cells([shards if n == number else [] for n in range(len(sources))])
            if catalog.definitions.has_first_rows(view, number, shards, n_rows):
                return
