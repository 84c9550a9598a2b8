"""Set up DuckDB connections, and quote the values and names that go into SQL."""

import glob
import os
from functools import cache
from importlib.resources import files
from pathlib import Path

import duckdb

from dotime.errors import UsageError
from dotime.files import NO_ROOM, scratch
from dotime.interrupts import plain_interrupts, stoppable


@plain_interrupts()
def new_connection() -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "temp_directory": str(scratch() / f"spill-{os.urandom(8).hex()}"),
            # Otherwise every shard that a scan passes stays in memory.
            "enable_external_file_cache": False,
        }
    )
    # Parquet statistics skip NaN, which would hide rows from filters on users' own files.
    connection.execute("SET GLOBAL parquet_can_have_nan = true")
    # Parsing the footers of a large suite's files takes longer than many a query.
    connection.execute("SET GLOBAL parquet_metadata_cache = true")
    # Otherwise DuckDB reads whole row groups, even for a query's first few rows.
    connection.execute("SET GLOBAL disable_parquet_prefetching = true")
    # The bar would be written to stdout. Where a notebook cannot show one, setting it fails.
    if connection.execute("SELECT current_setting('enable_progress_bar')").fetchall()[0][0]:
        connection.execute("SET enable_progress_bar = false")
    connection.execute("CREATE SCHEMA stored")
    return connection


def copy_frame(connection: duckdb.DuckDBPyConnection, create: str, frame: object) -> None:
    """Fill a new table from a frame. `create` is the statement, up to its AS."""
    # Copied, because a filter pushed down into Arrow or Polars would compare NaN their way.
    connection.register("incoming frame", frame)
    connection.execute(f'{create} AS FROM "incoming frame"')
    connection.unregister("incoming frame")


def release_memory(connection: duckdb.DuckDBPyConnection) -> bool:
    """Give back the buffers that DuckDB keeps for later queries, and say whether that worked."""
    try:
        connection.execute("SET memory_limit = '64MB'; RESET memory_limit")
    except duckdb.Error:
        return False
    return True


def copy_to_parquet(
    connection: duckdb.DuckDBPyConnection,
    select: str,
    path: Path,
    footer: dict[str, str] | None = None,
) -> None:
    options = "FORMAT parquet, USE_TMP_FILE false"
    if footer:
        pairs = ", ".join(f"{literal(key)}: {literal(text)}" for key, text in footer.items())
        options += f", KV_METADATA {{{pairs}}}"
    run_writing(connection, f"COPY ({select}) TO {literal(str(path))} ({options})")


def run_writing(connection: duckdb.DuckDBPyConnection, statement: str) -> None:
    """Run a statement that writes a file. Ctrl-C stops it, and a failed write is an OSError."""
    try:
        stoppable(lambda: connection.execute(statement), connection.interrupt)
    except (duckdb.IOException, duckdb.TransactionException, duckdb.FatalException) as error:
        code = next((code for code in NO_ROOM if os.strerror(code) in str(error)), None)
        raise (OSError(code, str(error)) if code else OSError(str(error))) from None


def literal(value: object) -> str:
    """Quote a value as SQL. This is needed because a view's definition cannot take parameters."""
    if isinstance(value, str):
        return "'" + value.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    return "NULL" if value is None else str(value)


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def file_literal(path: Path | str) -> str:
    """Quote a path as SQL, escaping `[`, `*` and `?`, which DuckDB would read as a pattern."""
    pattern = glob.escape(str(path))
    if pattern != str(path) and "\\" in Path(path).as_posix():  # in a pattern, it separates folders
        raise UsageError(
            f"{path}: DuckDB cannot read a path that has both a backslash and one of [ * ?; "
            "rename it"
        )
    return literal(pattern)


def read_parquet(*paths: Path | str, **options: object) -> str:
    """Write SQL that reads these files as one table, ignoring Hive-style folder names."""
    settings = "".join(f", {name} = {literal(value)}" for name, value in options.items())
    files = ", ".join(map(file_literal, paths))
    return f"read_parquet([{files}], hive_partitioning = false{settings})"


@cache
def sql_file(name: str) -> str:
    return files("dotime.sql").joinpath(f"{name}.sql").read_text(encoding="utf-8")
