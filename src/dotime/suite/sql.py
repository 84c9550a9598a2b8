"""SQL over any number of suites."""

import re
import warnings

import duckdb
import polars as pl

from dotime.errors import first_few
from dotime.files import StrPath
from dotime.forks import require_polars
from dotime.store.cache import cache_root
from dotime.suite.locate import Suites, sources_of
from dotime.views import scans
from dotime.views.connection import add_to_connection, open_connection
from dotime.views.query import Params, Tables, run_query
from dotime.views.source import Source


def query(
    sql: str,
    params: Params = None,
    *,
    suites: Suites = None,
    tables: Tables = None,
    cache_dir: StrPath | None = None,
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
    sources = sources_of(suites, cache_root(cache_dir))
    if suites is None and not re.search(r"\bsuites?\b", sql, re.IGNORECASE):
        _warn_if_pooled(sources)
    return run_query(sources, sql, params, tables)


def scan(
    view: str = "observations", *, suites: Suites = None, cache_dir: StrPath | None = None
) -> pl.LazyFrame:
    """Get a view of any number of suites as a Polars LazyFrame. Nothing is downloaded.

    Args:
        view: The view's name, such as "observations", "episodes" or "effects".
        suites: As in `dotime.query`.
        cache_dir: The cache. By default $DOTIME_CACHE, or else ~/.cache/dotime.

    Returns:
        A LazyFrame with the rows that `dotime.query` gives for that view.

    Raises:
        NotFoundError: No view has that name, or a suite is not in the cache.

    Example:
        >>> dotime.scan("observations", suites="demo").filter(episode=7).collect().shape
        (360, 8)
    """
    require_polars("a scan")
    sources = [source.current() for source in sources_of(suites, cache_root(cache_dir))]
    if suites is None and view != "suites":
        _warn_if_pooled(sources)
    return pl.concat(scans.scan(one, view, sources) for one in sources)


def _warn_if_pooled(sources: list[Source]) -> None:
    if len(sources) > 1:
        labels = first_few([source.label for source in sources])
        warnings.warn(
            f"this pools all {len(sources)} suites in the cache ({labels}), so its answer will "
            "change when you add one. Name the suites that you mean with suites=",
            stacklevel=3,
        )


def connect(
    suites: Suites = None,
    *,
    connection: duckdb.DuckDBPyConnection | None = None,
    cache_dir: StrPath | None = None,
) -> duckdb.DuckDBPyConnection:
    """Get a plain DuckDB connection that has the views. It takes standard SQL only.

    The first call for a suite prepares all of its selected shards, as a first full scan would.

    Args:
        suites: As in `dotime.query`.
        connection: Your own connection, to add the views to. Its settings stay as they are. If its
            database is a file, the views are temporary, so that the file does not change.
        cache_dir: The cache. By default $DOTIME_CACHE, or else ~/.cache/dotime.

    Returns:
        The connection, which is yours to close.

    Raises:
        NotFoundError: A suite is not in the cache.
        UsageError: Your connection has a table or view with the name of one of the views.

    Example:
        >>> dotime.connect("demo").sql("SELECT count(*) FROM episodes").fetchall()
        [(200,)]
    """
    sources = sources_of(suites, cache_root(cache_dir))
    if connection is None:
        return open_connection(sources)
    add_to_connection(connection, sources)
    return connection
