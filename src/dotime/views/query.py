"""Run a user's SQL over the views, and return the result as a Polars frame."""

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeAlias

import duckdb
import polars as pl

from dotime.errors import UsageError, wrong_kind
from dotime.format.view_columns import KEYS
from dotime.interrupts import stoppable
from dotime.views.catalog import Catalog, borrowed
from dotime.views.engine import copy_frame, identifier, release_memory
from dotime.views.planning import prepare_cells_for
from dotime.views.selection import VIEWS, Selection
from dotime.views.syntax import only_reads, with_group_by_all

Params: TypeAlias = Sequence[Any] | Mapping[str, Any] | None
UserTables: TypeAlias = Mapping[str, Any] | None
CheckFiles: TypeAlias = Callable[[list[str]], None] | None

NO_RESULTS = "the view results exists only if you pass results= (--results)"
STREAM_ROWS = 1 << 17
# A connection keeps the memory that its largest query used, unless it is made to release it.
SMALL_QUERY_CPU_SECONDS = 0.1


def run_query(
    sources: Sequence[Selection],
    sql: str,
    params: Params,
    tables: UserTables,
    limit: int | None = None,
) -> pl.DataFrame:
    if not isinstance(tables, Mapping | None):
        raise wrong_kind("tables", "a dict from names to frames", tables)

    def answer(catalog: Catalog) -> pl.DataFrame:
        for name, frame in (tables or {}).items():
            _add_table(catalog.connection, name, frame)
        relation = _run_script(catalog, sql, params)
        if relation is None:
            return pl.DataFrame()
        relation, restore = for_polars(relation if limit is None else relation.limit(limit))
        try:
            frame = pl.DataFrame(relation)
        except pl.exceptions.ComputeError as error:  # how Polars passes on DuckDB's errors
            raise duckdb.Error(str(error).removeprefix("got external error: ")) from None
        return restore(frame)

    with _catalog_for(sources, sql, params, reuse=not tables) as catalog:
        return stoppable(lambda: answer(catalog), catalog.connection.interrupt)


def stream_query(
    sources: Sequence[Selection],
    sql: str,
    params: Params,
    check_files: CheckFiles = None,
    tables: UserTables = None,
) -> Iterator[pl.DataFrame]:
    """Yield a query's result in one or more pieces, since it may not fit in memory.

    After the last piece, `check_files` is called with the files that DuckDB opened.
    """
    with _catalog_for(sources, sql, params, reuse=False) as catalog:
        connection = catalog.connection
        for name, frame in (tables or {}).items():
            _add_table(connection, name, frame)
        if check_files:
            connection.execute("CALL enable_logging('FileSystem', storage = 'memory')")
        pieces = _pieces(catalog, sql, params)
        while True:
            piece = stoppable(lambda: next(pieces, None), connection.interrupt)
            if piece is None:
                break
            yield piece
        if check_files:
            opened = "SELECT DISTINCT path FROM duckdb_logs_parsed('FileSystem')"
            check_files([path for (path,) in connection.execute(opened).fetchall()])


def _pieces(catalog: Catalog, sql: str, params: Params) -> Iterator[pl.DataFrame]:
    relation = _run_script(catalog, sql, params)
    if relation is None:
        yield pl.DataFrame()
        return
    relation, restore = for_polars(relation)
    batches = relation.to_arrow_reader(STREAM_ROWS)
    try:
        first = next(batches, batches.schema.empty_table())
        for batch in chain([first], batches):
            yield restore(pl.DataFrame(batch))
    except OSError as error:  # how Arrow passes on DuckDB's errors
        raise duckdb.Error(str(error)) from None


@contextmanager
def _catalog_for(
    sources: Sequence[Selection], sql: str, params: Params, *, reuse: bool
) -> Iterator[Catalog]:
    """Yield a catalog with the views that a query names, for this thread's sole use.

    With `reuse`, its connection goes back to the pool if the query only reads.
    """
    if isinstance(params, str):
        raise UsageError("params must be a list or a dict of values; name suites with suites=")
    if not isinstance(params, Sized | None):
        raise wrong_kind("params", "a list or a dict of values", params)
    if not isinstance(sql, str):
        raise wrong_kind("the query", "SQL text", sql)
    if re.search("[\ud800-\udfff]", sql):
        raise UsageError("the query is not UTF-8 text")
    with borrowed(sources) as catalog:
        catalog.add_named_in(sql)
        start = time.process_time()
        try:
            may_reuse = reuse and (sql == catalog.last_sql or only_reads(catalog.connection, sql))
            catalog.last_sql = sql
            yield catalog
        except duckdb.Error as error:
            raise UsageError(f"{error}{_attribute_hint(catalog, error)}") from None
        is_small = time.process_time() - start <= SMALL_QUERY_CPU_SECONDS
        catalog.is_reusable = may_reuse and (is_small or release_memory(catalog.connection))


def _attribute_hint(catalog: Catalog, error: duckdb.Error) -> str:
    """Say where to find a column that a query lacks, if it is one of the user's attributes."""
    missing = re.search(r'(?:Referenced column|not have a column named) "([^"]+)"', str(error))
    if missing is None or missing[1].lower() in KEYS:
        return ""
    try:
        catalog.add(["attributes"])
        columns = catalog.connection.sql("FROM attributes").columns
    except duckdb.Error:  # the user's script may have replaced the view or failed a transaction
        return ""
    if missing[1].lower() not in map(str.lower, columns):
        return ""
    return (
        f"\n{missing[1]!r} is a column of the view attributes. "
        "To use it, add JOIN attributes USING (suite, episode)"
    )


def _run_script(catalog: Catalog, sql: str, params: Params) -> duckdb.DuckDBPyRelation | None:
    """Run each statement, and return the last one's result. Only the last gets the parameters."""
    statements = [
        _without_semicolon(one.query) for one in catalog.connection.extract_statements(sql)
    ]
    if not statements:
        raise UsageError("the query is empty")
    for statement in statements[:-1]:
        _run(catalog, statement, None)
    return _run(catalog, statements[-1], _bindable(params))


def _without_semicolon(statement: str) -> str:
    """Remove a closing semicolon and any comments after it, which a relation cannot wrap."""
    text, tokens = statement.encode(), duckdb.tokenize(statement)  # their offsets are in bytes
    starts = [start for start, kind in tokens if kind != duckdb.token_type.comment]
    while starts and text.startswith(b";", starts[-1]):
        text = text[: starts.pop()]
    return text.decode()


def _bindable(value: Any) -> Any:
    """Convert NumPy values and ranges to Python values and lists, which DuckDB can bind."""
    if isinstance(value, Mapping):
        return {key: _bindable(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_bindable(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _run(catalog: Catalog, sql: str, params: Params) -> duckdb.DuckDBPyRelation | None:
    has_all_views = False
    while True:
        try:
            prepare_cells_for(catalog, sql, params)
            return catalog.connection.sql(sql, params=params)
        except duckdb.CatalogException as error:
            if "with name results does not exist" in str(error).lower():
                raise UsageError(NO_RESULTS) from None
            if has_all_views:
                raise
            # The name may have been computed. If it is misspelt, DuckDB can now suggest the view.
            catalog.add_all()
            has_all_views = True
        except duckdb.BinderException as error:
            grouped = with_group_by_all(catalog.connection, sql, params, error)
            if grouped is None:
                raise
            sql = grouped


def _add_table(connection: duckdb.DuckDBPyConnection, name: str, frame: Any) -> None:
    if not isinstance(name, str):
        raise wrong_kind("a name in tables", "text", name)
    if frame is None:  # DuckDB explains other values that are not tables
        raise wrong_kind(f"tables[{name!r}]", "a frame", frame)
    if name.lower() in VIEWS:
        raise UsageError(f"tables= cannot use the name {name!r}, because a view has it")
    rows = frame.collect() if hasattr(frame, "collect") else frame
    copy_frame(connection, f"CREATE TABLE {identifier(name)}", rows)


# Types that Polars has no counterpart for, or would get as raw bytes.
_AS_TEXT = {
    "interval",
    "union",
    "bit",
    "bignum",
    "variant",
    "time with time zone",
    "geometry",
    "uhugeint",
}


def for_polars(
    relation: duckdb.DuckDBPyRelation,
) -> tuple[duckdb.DuckDBPyRelation, Callable[[pl.DataFrame], pl.DataFrame]]:
    """Return a relation that Polars accepts, and a function that restores its names and types."""
    columns: dict[str, str] = {}
    durations, sums = [], []
    for number, (label, kind) in enumerate(zip(relation.columns, relation.types, strict=True), 1):
        name, repeat = label, 0
        while name in columns or (repeat and name in relation.columns):
            repeat += 1
            name = f"{label}_{repeat}"
        columns[name] = f"#{number}"
        if kind.id == "interval":
            columns[name] = f"epoch_us(#{number})"
            durations.append(name)
        elif kind.id == "hugeint":
            sums.append(name)
        elif _needs_text(kind):
            columns[name] += "::VARCHAR"
    selected = ", ".join(f"{value} AS c{number}" for number, value in enumerate(columns.values()))

    def restore(frame: pl.DataFrame) -> pl.DataFrame:
        frame.columns = list(columns)
        for name in durations:
            frame.replace_column(frame.get_column_index(name), frame[name].cast(pl.Duration("us")))
        for name in sums:  # DuckDB sums integers in 128 bits, which arrive as decimals
            narrow = frame[name].cast(pl.Int64, strict=False)
            if narrow.null_count() == frame[name].null_count():
                frame.replace_column(frame.get_column_index(name), narrow)
        return frame

    return relation.project(selected), restore


def _needs_text(kind: Any) -> bool:
    if kind.id in ("list", "array", "struct", "map"):
        return any(hasattr(child, "id") and _needs_text(child) for _, child in kind.children)
    return kind.id in _AS_TEXT
