"""A DuckDB connection with the views registered."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from importlib.resources import files
from pathlib import Path

import duckdb

from dotime.errors import UsageError
from dotime.files import scratch
from dotime.views.source import VIEWS, Source


def open_connection(sources: Sequence[Source]) -> duckdb.DuckDBPyConnection:
    with ExitStack() as stack:
        return _connect(_current(sources, stack))


@contextmanager
def reading(sources: Sequence[Source]) -> Iterator[duckdb.DuckDBPyConnection]:
    """A connection for one block. If a suite's replacement makes that fail, the error says so."""
    with ExitStack() as stack, _connect(_current(sources, stack)) as connection:
        yield connection


def _current(sources: Sequence[Source], stack: ExitStack) -> list[Source]:
    return [replace(one, stored=stack.enter_context(one.stored.reading())) for one in sources]


def _connect(sources: Sequence[Source]) -> duckdb.DuckDBPyConnection:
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
    # The bar would be written to stdout. Where a notebook cannot show one, setting it fails.
    if connection.execute("SELECT current_setting('enable_progress_bar')").fetchall()[0][0]:
        connection.execute("SET enable_progress_bar = false")
    connection.execute("CREATE SCHEMA stored")
    indexes = [_index(connection, number, source) for number, source in enumerate(sources)]
    parts = {
        "stored.index": indexes,
        "stored.runs": map(partial(_runs, connection), sources, indexes),
        "stored.suites": map(_description, sources),
    }
    for name, selects in parts.items():
        connection.execute(f"CREATE VIEW {name} AS {' UNION ALL '.join(selects)}")
    for view in VIEWS:
        connection.execute(f"CREATE VIEW {view} AS {_sql(view)}")
    return connection


def _index(connection: duckdb.DuckDBPyConnection, number: int, source: Source) -> str:
    selected = "episode BETWEEN {} AND {}".format(*source.bounds)
    if source.has_gaps:
        # As one text: DuckDB binds a list of numbers element by element, a hundred times slower.
        table = f"stored.selection_{number}"
        create = f"CREATE TABLE {table} AS SELECT unnest(?::BIGINT[]) AS episode"
        connection.execute(create, [str(list(source.episodes))])
        selected += f" AND episode IN (FROM {table})"
    return _sql("stored_index").format(
        suite=literal(source.label), index=_file(source.stored.index), selected=selected
    )


def _runs(connection: duckdb.DuckDBPyConnection, source: Source, index: str) -> str:
    stored = source.stored
    if not stored.starts[-1]:  # no shard to read, but the columns must still have their types
        arrays = "levels AS x_obs, levels AS x_int, levels AS obs_times, [true] AS obs_mask"
        return f"SELECT *, {arrays} FROM ({index})"
    shards = f"[{', '.join(map(_file, stored.shards))}]"
    stamps = f"SELECT bit_xor(hash(filename, size, last_modified)) FROM read_blob({shards})"
    return _sql("stored_runs").format(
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


def literal(value: object) -> str:
    """A value as SQL. Views cannot take parameters, so their few constants are quoted here."""
    if isinstance(value, str):
        return "'" + value.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    return "NULL" if value is None else str(value)


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _file(path: Path) -> str:
    """DuckDB reads `[`, `*` and `?` in any path as a pattern."""
    pattern = glob.escape(str(path))
    if pattern != str(path) and "\\" in path.as_posix():  # in a pattern, it separates folders
        raise UsageError(
            f"{path}: DuckDB cannot read a path that has both a backslash and one of [ * ?; "
            "rename it"
        )
    return literal(pattern)


@cache
def _sql(name: str) -> str:
    return files("dotime.sql").joinpath(f"{name}.sql").read_text(encoding="utf-8")
