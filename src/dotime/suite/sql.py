"""Provides `query`, `scan` and `connect`, which read the views of any number of suites."""

import re

import duckdb
import polars as pl

from dotime.errors import UsageError
from dotime.files import StrPath
from dotime.forks import require_polars
from dotime.format.view_columns import view_named
from dotime.places import StorageOptions
from dotime.store.cache import cache_root
from dotime.suite.locate import SuitesLike
from dotime.suite.query_scope import query_scope
from dotime.views import scans
from dotime.views.connection import add_to_connection, open_connection
from dotime.views.query import NO_RESULTS, Params, UserTables, run_query
from dotime.views.results import GivenResults


def query(
    sql: str,
    params: Params = None,
    *,
    suites: SuitesLike = None,
    tables: UserTables = None,
    results: "GivenResults | None" = None,
    cache_dir: StrPath | None = None,
    storage_options: StorageOptions = None,
) -> pl.DataFrame:
    """Run SQL over the views of one or more suites.

    The views are observations, episodes, queries, effects, interventions, variables, edges,
    attributes and suites. If a SELECT lacks only its GROUP BY clause, GROUP BY ALL is added. This
    function does not download published suites, so fetch them first with `load_benchmark`.

    Args:
        sql: The query, in DuckDB's SQL.
        params: Values for the placeholders in the SQL: a list for `?`, or a dict for `$name`.
        suites: A suite or its name, path or URL, a list of those, or a dict from labels to those.
            It defaults to the newest cached version of every suite, with a warning if there are
            several and the SQL does not mention `suite`.
        tables: A dict of your own frames, which the SQL can use under their keys.
        results: Scoring results to offer as the view `results`, with a row for each model and
            query. Pass what `evaluate` or `score` returned, a saved file, a folder of such files, a
            list, or a dict from model names to results. `suites` then defaults to the suites that
            were scored.
        cache_dir: The cache folder. It defaults to $DOTIME_CACHE, or else ~/.cache/dotime.
        storage_options: Options for fsspec, such as credentials, for a suite at a URL.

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
    suites: SuitesLike = None,
    results: "GivenResults | None" = None,
    cache_dir: StrPath | None = None,
    storage_options: StorageOptions = None,
) -> pl.LazyFrame:
    """Get a view of one or more suites as a Polars LazyFrame.

    Like `dotime.query`, this does not download published suites.

    Args:
        view: The view's name, such as "observations", "episodes" or "effects".
        suites: The suites to read, as in `dotime.query`.
        results: Scoring results to offer as the view `results`, as in `dotime.query`.
        cache_dir: The cache folder. It defaults to $DOTIME_CACHE, or else ~/.cache/dotime.
        storage_options: Options for fsspec, such as credentials, for a suite at a URL.

    Returns:
        A LazyFrame with the same rows that the view has in `dotime.query`.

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
    suites: SuitesLike = None,
    *,
    connection: duckdb.DuckDBPyConnection | None = None,
    results: "GivenResults | None" = None,
    cache_dir: StrPath | None = None,
    storage_options: StorageOptions = None,
) -> duckdb.DuckDBPyConnection:
    """Get an ordinary DuckDB connection that has the views of one or more suites.

    Unlike `dotime.query`, the connection does not add a missing GROUP BY. The first call for a
    suite prepares the data of all its selected episodes, as a first full scan would.

    Args:
        suites: The suites to read, as in `dotime.query`.
        connection: Your own connection to add the views to. Its settings are not changed. If its
            database is a file, the views are temporary, so the file is not changed either.
        results: Scoring results to offer as the view `results`, as in `dotime.query`. If the scored
            suites are neither given nor in the cache, `results` is the only view.
        cache_dir: The cache folder. It defaults to $DOTIME_CACHE, or else ~/.cache/dotime.
        storage_options: Options for fsspec, such as credentials, for a suite at a URL.

    Returns:
        The connection. Close it when you are done.

    Raises:
        NotFoundError: A suite is not in the cache.
        UsageError: Your connection already has a table or view with the name of one of the views.

    Example:
        >>> dotime.connect("demo").sql("SELECT count(*) FROM episodes").fetchall()
        [(200,)]
    """
    scope = query_scope(suites, results, cache_root(cache_dir), storage_options)
    if connection is None:
        return open_connection(scope.sources, scope.results)
    add_to_connection(connection, scope.sources, scope.results)
    return connection
