"""SQL over any number of suites."""

import duckdb
import polars as pl

from dotime.files import StrPath
from dotime.store.cache import cache_root
from dotime.suite.locate import Suites, sources_of
from dotime.views.connection import open_connection
from dotime.views.query import Params, Tables, run_query


def query(
    sql: str,
    params: Params = None,
    *,
    suites: Suites = None,
    tables: Tables = None,
    cache_dir: StrPath | None = None,
) -> pl.DataFrame:
    """Run SQL over the views of any number of suites. Nothing is downloaded.

    The views are observations, episodes, queries, effects, interventions, variables, edges and
    suites. A SELECT that lacks only its GROUP BY gets GROUP BY ALL.

    Args:
        sql: The query, in DuckDB's SQL.
        params: The values of its `?` (a list) or `$name` (a dict).
        suites: Names, paths or suites, or a dict that labels them. By default the newest cached
            version of each suite.
        tables: Frames of your own to join with, by the names that the SQL uses.
        cache_dir: The cache. By default $DOTIME_CACHE, or else ~/.cache/dotime.

    Returns:
        The result, as a Polars frame.

    Raises:
        NotFoundError: A suite is not in the cache.
        UsageError: The SQL is not valid.

    Example:
        >>> dotime.query("SELECT structure, avg(effect) FROM episodes", suites="demo").shape
        (4, 2)
    """
    return run_query(sources_of(suites, cache_root(cache_dir)), sql, params, tables)


def connect(
    suites: Suites = None, *, cache_dir: StrPath | None = None
) -> duckdb.DuckDBPyConnection:
    """Open a plain DuckDB connection that has the views. It takes standard SQL only.

    Args:
        suites: As in `dotime.query`.
        cache_dir: The cache. By default $DOTIME_CACHE, or else ~/.cache/dotime.

    Returns:
        The connection, which is yours to close.

    Raises:
        NotFoundError: A suite is not in the cache.

    Example:
        >>> dotime.connect("demo").sql("SELECT count(*) FROM episodes").fetchall()
        [(200,)]
    """
    return open_connection(sources_of(suites, cache_root(cache_dir)))
