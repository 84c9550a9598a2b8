"""Supplying the GROUP BY that a SELECT lacks, by way of DuckDB's own parser."""

import json
from typing import Any

import duckdb

from dotime.views.syntax import nodes, parse, unparse


def with_group_by_all(
    connection: duckdb.DuckDBPyConnection, sql: str, params: Any, error: duckdb.Error
) -> str | None:
    """`sql` with GROUP BY ALL on the SELECT that `error` is about; None if that is no cure."""
    if "must appear in the GROUP BY clause" not in str(error):
        return None
    tree = parse(connection, sql)
    position = _error_position(connection, sql, params)
    culprits = [
        node
        for node in nodes(tree)
        if node.get("type") == "SELECT_NODE"
        and any(part.get("query_location") == position for part in nodes(node["select_list"]))
    ]
    if position is None or not culprits:
        return None
    select = culprits[-1]  # the innermost
    if select["group_sets"] or select["aggregate_handling"] != "STANDARD_HANDLING":
        return None  # the user wrote a GROUP BY, and ours would replace it
    select["aggregate_handling"] = "FORCE_AGGREGATES"
    return unparse(connection, tree)


def _error_position(connection: duckdb.DuckDBPyConnection, sql: str, params: Any) -> int | None:
    connection.execute("SET errors_as_json = true")
    try:
        connection.execute(sql, params)  # `sql()` ignores the setting
    except duckdb.BinderException as error:
        details = json.loads(str(error)[str(error).index("{") :])
        return int(details["position"]) if "position" in details else None
    finally:
        connection.execute("SET errors_as_json = false")
    return None
