"""SQL over any number of suites."""

import re

import duckdb
import polars as pl

from dotime.errors import UsageError
from dotime.files import StrPath
from dotime.forks import require_polars
from dotime.format.view_columns import view_named
from dotime.places import StorageOptions
from dotime.store.cache import cache_root
from dotime.suite.locate import Suites
from dotime.suite.query_scope import query_scope
from dotime.views import scans
from dotime.views.connection import add_to_connection, open_connection
from dotime.views.query import NO_RESULTS, Params, UserTables, run_query
from dotime.views.results import GivenResults


def query(
    sql: str,
    params: Params = None,
    *,
    suites: Suites = None,
    tables: UserTables = None,
    results: "GivenResults | None" = None,
    cache_dir: StrPath | None = None,
    storage_options: StorageOptions = None,
) -> pl.DataFrame:
    """Run SQL over the views of any number of suites. Nothing is downloaded.

    The views are observations, episodes, queries, effects, interventions, variables, edges,
    attributes and suites. A SELECT that lacks only its GROUP BY gets GROUP BY ALL.

    Args:
        sql: The query, in DuckDB's SQL.
        params: The values of its `?` (a list) or `$name` (a dict).
        suites: Names, paths or suites, or a dict that labels them. By default the newest cached
            version of each suite, with a warning if there are several and the SQL does not
            mention `suite`.
        tables: Frames of your own to join with, by the names that the SQL uses.
        results: What `evaluate` or `score` returned, a saved file, a folder of those, a list, or a
            dict that names the models. Their `queries` become the view `results`, and `suites`
            then defaults to the suites that were scored.
        cache_dir: The cache. By default $DOTIME_CACHE, or else ~/.cache/dotime.
        storage_options: Settings for a suite at a URL, such as credentials.

    Returns:
        The result, as a Polars frame.

    Raises:
        NotFoundError: A suite is not in the cache.
        UsageError: The SQL is not valid.

    Example:
        >>> dotime.query("SELECT structure, avg(effect) FROM episodes", suites="demo").shape
        (4, 2)
        >>> runs = [dotime.evaluate(model, "demo") for model in ("Mean", "AR1")]
        >>> dotime.query("SELECT model, avg(scaled_error) FROM results", results=runs).shape
        (2, 2)
    """
    scope = query_scope(suites, results, cache_root(cache_dir), storage_options)
    if not re.search(r"\bsuites?\b", str(sql), re.IGNORECASE):
        scope.warn_if_pooled()
    return run_query(scope.sources, sql, params, scope.tables_for(sql, tables))


def scan(
    view: str = "observations",
    *,
    suites: Suites = None,
    results: "GivenResults | None" = None,
    cache_dir: StrPath | None = None,
    storage_options: StorageOptions = None,
) -> pl.LazyFrame:
    """Get a view of any number of suites as a Polars LazyFrame. Nothing is downloaded.

    Args:
        view: The view's name, such as "observations", "episodes" or "effects".
        suites: As in `dotime.query`.
        results: As in `dotime.query`.
        cache_dir: The cache. By default $DOTIME_CACHE, or else ~/.cache/dotime.
        storage_options: Settings for a suite at a URL, such as credentials.

    Returns:
        A LazyFrame with the rows that `dotime.query` gives for that view.

    Raises:
        NotFoundError: No view has that name, or a suite is not in the cache.

    Example:
        >>> dotime.scan("observations", suites="demo").filter(episode=7).collect().shape
        (360, 8)
    """
    require_polars("a scan")
    if view == "results" and results is None:
        raise UsageError(NO_RESULTS)
    scope = query_scope(suites, results, cache_root(cache_dir), storage_options)
    if view == "results" and scope.results is not None:
        return scope.results.lazy()
    view_named(view)
    scope.require_suites([view])
    if view != "suites":
        scope.warn_if_pooled()
    sources = [source.current() for source in scope.sources]
    return pl.concat(scans.scan(one, view, sources) for one in sources)


def connect(
    suites: Suites = None,
    *,
    connection: duckdb.DuckDBPyConnection | None = None,
    results: "GivenResults | None" = None,
    cache_dir: StrPath | None = None,
    storage_options: StorageOptions = None,
) -> duckdb.DuckDBPyConnection:
    """Get a plain DuckDB connection that has the views. It takes standard SQL only.

    The first call for a suite prepares all of its selected shards, as a first full scan would.

    Args:
        suites: As in `dotime.query`.
        connection: Your own connection, to add the views to. Its settings stay as they are. If its
            database is a file, the views are temporary, so that the file does not change.
        results: As in `dotime.query`. If their suites are neither given nor in the cache, `results`
            is the only view.
        cache_dir: The cache. By default $DOTIME_CACHE, or else ~/.cache/dotime.
        storage_options: Settings for a suite at a URL, such as credentials.

    Returns:
        The connection, which is yours to close.

    Raises:
        NotFoundError: A suite is not in the cache.
        UsageError: Your connection has a table or view with the name of one of the views.

    Example:
        >>> dotime.connect("demo").sql("SELECT count(*) FROM episodes").fetchall()
        [(200,)]
    """
    scope = query_scope(suites, results, cache_root(cache_dir), storage_options)
    if connection is None:
        return open_connection(scope.sources, scope.results)
    add_to_connection(connection, scope.sources, scope.results)
    return connection
