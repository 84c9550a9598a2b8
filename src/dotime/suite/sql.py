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
    """Run SQL over the views. A SELECT that lacks only its GROUP BY gets GROUP BY ALL.

    `params` are bound to `?` or `$name`. `suites` are names, paths or suites, and default to
    the newest cached version of each. `tables` names frames of your own to join with.
    """
    return run_query(sources_of(suites, cache_root(cache_dir)), sql, params, tables)


def connect(
    suites: Suites = None, *, cache_dir: StrPath | None = None
) -> duckdb.DuckDBPyConnection:
    """A plain DuckDB connection with the views registered. It takes standard SQL only."""
    return open_connection(sources_of(suites, cache_root(cache_dir)))
