"""Supplying the GROUP BY that a SELECT lacks, by way of DuckDB's own parser."""

import json
from collections.abc import Iterator
from typing import Any

import duckdb

from dotime.views.engine import literal

Node = dict[str, Any]


def with_group_by_all(
    connection: duckdb.DuckDBPyConnection, sql: str, params: Any, error: duckdb.Error
) -> str | None:
    """`sql` with GROUP BY ALL on the SELECT that `error` is about; None if that is no cure."""
    if "must appear in the GROUP BY clause" not in str(error):
        return None
    tree = json.loads(_call(connection, "json_serialize_sql", sql))
    position = _error_position(connection, sql, params)
    culprits = [
        node
        for node in _nodes(tree)
        if node.get("type") == "SELECT_NODE"
        and any(part.get("query_location") == position for part in _nodes(node["select_list"]))
    ]
    if position is None or not culprits:
        return None
    select = culprits[-1]  # the innermost
    if select["group_sets"] or select["aggregate_handling"] != "STANDARD_HANDLING":
        return None  # the user wrote a GROUP BY, and ours would replace it
    select["aggregate_handling"] = "FORCE_AGGREGATES"
    return _call(connection, "json_deserialize_sql", json.dumps(tree))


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


def _call(connection: duckdb.DuckDBPyConnection, function: str, text: str) -> str:
    # Quoted, since binding a parameter makes DuckDB import NumPy: a fifth of a warm query's time.
    return str(connection.execute(f"SELECT {function}({literal(text)})").fetchall()[0][0])


def _nodes(tree: Any) -> Iterator[Node]:
    """Every object in a JSON tree, parents first."""
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    if isinstance(tree, list):
        for child in tree:
            yield from _nodes(child)
