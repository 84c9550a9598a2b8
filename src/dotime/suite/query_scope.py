"""Decides which suites and results a query covers, from its `suites` and `results` arguments."""

import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from dotime.errors import NotFoundError, UsageError, first_few
from dotime.places import StorageOptions
from dotime.suite.locate import SuitesLike, find_cached, source_of, sources_of
from dotime.views.engine import new_connection
from dotime.views.query import UserTables, run_query
from dotime.views.results import GivenResults, Run, results_view, runs_of
from dotime.views.selection import VIEWS, Selection
from dotime.views.syntax import tables_named


@dataclass(frozen=True)
class QueryScope:
    sources: list[Selection]
    results: pl.DataFrame | None = None
    is_whole_cache: bool = False
    # These suites were scored but are not in the cache. If there are any, `sources` is left empty,
    # since a join would silently drop their results.
    missing: list[str] = field(default_factory=list)

    def tables_for(self, sql: str, tables: UserTables) -> UserTables:
        """Return the user's tables plus the results, after checking that the SQL can run."""
        if self.results is None or not isinstance(tables, Mapping | None):
            return tables
        if self.missing:
            with new_connection() as connection:
                named = tables_named(connection, str(sql))
            self.require_suites(named or re.findall(r"\w+", str(sql).lower()))
        if any(str(name).lower() == "results" for name in tables or ()):
            raise UsageError("tables= cannot use the name 'results', because a view has it")
        if self.sources and re.search(r"\bqueries\b", str(sql), re.IGNORECASE):
            self._refuse_other_queries(str(sql))
        return {**(tables or {}), "results": self.results}

    def _refuse_other_queries(self, sql: str) -> None:
        """After `with_queries`, the same query number means another variable or step."""
        with new_connection() as connection:
            if not {"results", "queries"} <= tables_named(connection, sql):
                return
        unmatched = """
            SELECT model, suite FROM results SEMI JOIN episodes USING (suite, episode)
            ANTI JOIN queries USING (suite, episode, query, var, step) LIMIT 1
        """
        rows = run_query(self.sources, unmatched, None, {"results": self.results})
        if len(rows):
            model, suite = rows.row(0)
            raise UsageError(
                f"{model} was scored on other queries than those of {suite}, so its results cannot "
                "be joined to the view queries. Pass the suite that was scored with suites="
            )

    def require_suites(self, views: Iterable[str]) -> None:
        needed = sorted(set(views) & set(VIEWS))
        if self.missing and needed:
            raise NotFoundError(
                f"{needed[0]} needs the suites that were scored, and the cache does not have this "
                f"data: {first_few(self.missing)}. Pass them with suites= (--suite)"
            )

    def warn_if_pooled(self) -> None:
        if self.is_whole_cache and len(self.sources) > 1:
            labels = first_few([source.label for source in self.sources])
            warnings.warn(
                f"this pools all {len(self.sources)} suites in the cache ({labels}), so its answer "
                "will change when you add one. Name the suites that you mean with suites=",
                stacklevel=3,
            )


def query_scope(
    suites: SuitesLike, results: "GivenResults | None", root: Path, options: StorageOptions = None
) -> QueryScope:
    """Return what a query covers: `suites`, or else the scored suites, or else the cache."""
    if results is None:
        return QueryScope(sources_of(suites, root, options), is_whole_cache=suites is None)
    runs = runs_of(results)
    if suites is not None:
        sources = sources_of(suites, root, options)
        return QueryScope(sources, results_view(runs, sources))
    one_of_each = {(run.suite, run.fingerprint): run for run in runs}
    folders = {key: _cached_folder(run, root) for key, run in one_of_each.items()}
    missing = [suite for (suite, _), folder in folders.items() if folder is None]
    sources = [] if missing else sources_of(list(filter(None, folders.values())), root)
    return QueryScope(sources, results_view(runs, sources), missing=missing)


def _cached_folder(run: Run, root: Path) -> Path | None:
    """Return the cached folder of a run's suite, if it holds the same data that was scored."""
    name, _, version = run.suite.rpartition("@")
    folder = find_cached(name, version, root)
    is_same = folder and source_of(folder, root).stored.fingerprint == run.fingerprint
    return folder if is_same else None
