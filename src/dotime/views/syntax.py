"""SQL as a tree, by way of DuckDB's own parser."""

import json
from collections.abc import Iterator
from typing import Any

import duckdb

from dotime.views.engine import literal

Node = dict[str, Any]

_READING_NODES = ("SELECT_NODE", "SET_OPERATION_NODE", "CTE_NODE", "RECURSIVE_CTE_NODE")
# Some other table functions change settings, and some run SQL that is computed.
_READING_TABLE_FUNCTIONS = ("range", "generate_series", "unnest", "json_each", "json_tree")


def parse(connection: duckdb.DuckDBPyConnection, sql: str) -> Node:
    """The tree. Its "error" is true unless every statement is a SELECT."""
    tree: Node = json.loads(_call(connection, "json_serialize_sql", sql))
    return tree


def unparse(connection: duckdb.DuckDBPyConnection, tree: Node) -> str:
    return _call(connection, "json_deserialize_sql", json.dumps(tree))


def nodes(tree: Any) -> Iterator[Node]:
    """Every object in a JSON tree, parents first."""
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    if isinstance(tree, list):
        for child in tree:
            yield from nodes(child)


def only_reads(connection: duckdb.DuckDBPyConnection, sql: str) -> bool:
    """Whether the SQL is sure to leave a connection as it found it."""
    try:
        tree = parse(connection, sql)
        return not tree["error"] and all(map(_only_reads, nodes(tree)))
    except (duckdb.Error, RecursionError):
        return False


def _only_reads(node: Node) -> bool:
    kind = str(node.get("type"))
    if kind == "TABLE_FUNCTION":
        return node["function"].get("function_name") in _READING_TABLE_FUNCTIONS
    if kind == "BASE_TABLE":  # a name with a dot is a file, and reading a database attaches it
        return "." not in node["table_name"]
    if kind.endswith("_NODE"):
        return kind in _READING_NODES
    return str(node.get("function_name")).lower() != "setseed"


def _call(connection: duckdb.DuckDBPyConnection, function: str, text: str) -> str:
    # Quoted, since binding a parameter makes DuckDB import NumPy: a fifth of a warm query's time.
    return str(connection.execute(f"SELECT {function}({literal(text)})").fetchall()[0][0])
