"""Inspect and rewrite a user's SQL, with DuckDB's own parser wherever possible."""

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import duckdb

from dotime.errors import UsageError
from dotime.views.engine import literal

Node = dict[str, Any]

_READING_NODES = ("SELECT_NODE", "SET_OPERATION_NODE", "CTE_NODE", "RECURSIVE_CTE_NODE")
# Some other table functions change settings, and some run SQL that is computed.
_READING_TABLE_FUNCTIONS = ("range", "generate_series", "unnest", "json_each", "json_tree")


def parse(connection: duckdb.DuckDBPyConnection, sql: str) -> Node:
    """Parse SQL into a tree. Its "error" is true unless every statement is a SELECT."""
    tree: Node = json.loads(_call(connection, "json_serialize_sql", sql))
    return tree


def unparse(connection: duckdb.DuckDBPyConnection, tree: Node) -> str:
    return _call(connection, "json_deserialize_sql", json.dumps(tree))


def nodes(tree: Any) -> Iterator[Node]:
    """Yield every object in a JSON tree, parents first."""
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    if isinstance(tree, list):
        for child in tree:
            yield from nodes(child)


def tables_named(connection: duckdb.DuckDBPyConnection, sql: str) -> set[str]:
    """Return the tables that a SELECT reads, in lower case. Other statements give an empty set."""
    try:
        tables = (
            node for node in nodes(parse(connection, sql)) if node.get("type") == "BASE_TABLE"
        )
        return {table["table_name"].lower() for table in tables}
    except (duckdb.Error, RecursionError):
        return set()


def only_reads(connection: duckdb.DuckDBPyConnection, sql: str) -> bool:
    """Return whether the SQL is certain to leave the connection unchanged."""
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


def with_group_by_all(
    connection: duckdb.DuckDBPyConnection, sql: str, params: Any, error: duckdb.Error
) -> str | None:
    """Add GROUP BY ALL to the SELECT that caused `error`. Return None if that would not help."""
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
    function = _volatile_call(connection, select["select_list"])
    if function:
        raise UsageError(
            f"this SELECT needs a GROUP BY, and dotime cannot add one: {function}() would be "
            "computed once for each group, and not for each row. Compute it in a subquery, as in "
            "SELECT half, count(*) FROM (SELECT random() < 0.5 AS half FROM episodes)"
        )
    select["aggregate_handling"] = "FORCE_AGGREGATES"
    return unparse(connection, tree)


def _volatile_call(connection: duckdb.DuckDBPyConnection, expressions: list[Node]) -> str | None:
    """Find a function such as `random` that is called outside any aggregate, even through a macro.

    Such a call reads no column, so GROUP BY ALL takes it for a constant and does not group by it.
    """
    calls = [node for node in nodes(expressions) if node.get("class") == "FUNCTION"]
    suspects = [
        call
        for call in calls
        if call["function_name"] not in ("count_star", "error")
        and not any(part.get("class") == "COLUMN_REF" for part in nodes(call))
    ]
    if not suspects:  # listing the functions would slow every query that lacks its GROUP BY
        return None
    functions = connection.execute(
        "SELECT lower(function_name), function_type, stability, macro_definition "
        "FROM duckdb_functions() WHERE function_name <> 'error'"
    ).fetchall()
    aggregates = {name for name, kind, _, _ in functions if kind == "aggregate"}
    volatile = {name for name, _, stability, _ in functions if stability == "VOLATILE"}
    macros = {name: set(re.findall(r"(\w+)\"?\(", body)) for name, _, _, body in functions if body}
    while callers := {name for name in macros.keys() - volatile if macros[name] & volatile}:
        volatile |= callers
    in_aggregates = {
        id(part) for call in calls if call["function_name"] in aggregates for part in nodes(call)
    }
    names = (call["function_name"] for call in suspects if id(call) not in in_aggregates)
    return next((name for name in names if name.lower() in volatile), None)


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


# A comment, a string, a quoted name, or a bare name with dots, as in FROM runs.csv.
_TOKEN = re.compile(
    r"""--[^\n]*|/\*.*?\*/|'((?:[^']|'')*)'|"((?:[^"]|"")*)"|\$\$(.*?)\$\$|\b(\w+(?:\.\w+)+)""",
    re.DOTALL,
)


def files_named(sql: str, params: Iterable[object] = ()) -> Iterator[str]:
    """Yield every file that a string, a name or a parameter could refer to, expanding patterns."""
    texts = [
        single.replace("''", "'") or double.replace('""', '"') or dollars or bare
        for single, double, dollars, bare in _TOKEN.findall(sql)
    ]
    for value in params:
        texts += map(str, value if isinstance(value, list) else [value])
    for text in dict.fromkeys(texts):
        path = os.path.expanduser(text.removeprefix("file://"))  # noqa: PTH111
        if re.search(r"[./\\]", path) and "\0" not in path:  # a lone '*' is more likely text
            yield path
            yield from glob.iglob(path, recursive=True)  # noqa: PTH207
