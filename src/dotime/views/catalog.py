"""The DuckDB connections that `query` runs on, and a small pool that keeps them for reuse."""

import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from dotime.format.view_columns import VIEW_COLUMNS
from dotime.interrupts import plain_interrupts
from dotime.views.cell_tables import CELL_VIEWS
from dotime.views.definitions import Definitions, add_comments, one_row
from dotime.views.engine import new_connection
from dotime.views.selection import VIEWS, Selection, current

_LISTINGS = ("show", "tables", "duckdb_", "pragma", "information_schema", "sqlite_", "pg_")


class Catalog:
    """A connection whose views are created on demand, since creating each one takes time.

    `observations` and `effects` cover only the shards whose tidy copies are prepared. In place of
    the other shards they read an empty table, which `planning.py` looks for in each statement's
    plan.
    """

    def __init__(self, sources: Sequence[Selection]) -> None:
        self.connection, self._made = new_connection(), set[str]()
        # Its sources are dropped while it is idle, or it would keep temporary suites alive.
        self.definitions = Definitions(self.connection, sources)
        self._identities = [_identity(source) for source in sources]
        self._has_comments = False
        self.lacks_cells = False  # whether `observations` or `effects` leaves out some shards
        self.is_reusable = False
        # If the catalog was reused, this query is known to be read-only.
        self.last_sql: str | None = None

    @property
    def must_close(self) -> bool:
        """Whether it holds room in the cache or streams a shard, and so must not stay open."""
        return any(cells.claims or cells.streamed for cells in self.definitions.cells)

    def matches(self, sources: Sequence[Selection]) -> bool:
        """Return whether these sources, as they are on disk now, would give the same views."""
        return list(map(_identity, sources)) == self._identities

    def add(self, views: Iterable[str]) -> None:
        for view in views:
            if view in self._made:
                continue
            if view in CELL_VIEWS:
                self._define_cells(view)
                select = f"FROM stored.{view}"
            else:
                select = self.definitions.select(view)
            self.connection.execute(f"CREATE VIEW {view} AS {select}")
            self._made.add(view)

    def add_all(self) -> None:
        """Add every view, so that it can be listed or suggested."""
        self.add(VIEWS)
        for view in () if self._has_comments else VIEWS:
            add_comments(self.connection, view, VIEW_COLUMNS[view])
        self._has_comments = True

    def add_named_in(self, sql: str) -> None:
        """Add the views that the text names, or all of them if it lists tables."""
        words = set(re.findall(r"\w+", sql.lower()))
        self.add(view for view in VIEWS if view in words)
        if any(word.startswith(_LISTINGS) for word in words):
            self.add_all()

    def prepare_cells(self, shards: Sequence[Iterable[int]]) -> None:
        """Extend `observations` and `effects` to cover these shards of each source."""
        definitions, is_changed = self.definitions, False
        for source, cells, wanted in zip(
            definitions.sources, definitions.cells, shards, strict=True
        ):
            if missing := [shard for shard in wanted if shard not in cells]:
                cells.prepare(source.stored, missing)
                is_changed = True
        for view in self._made.intersection(CELL_VIEWS) if is_changed else ():
            self._define_cells(view)

    def close(self) -> None:
        self.connection.close()
        self.definitions.close()

    def _define_cells(self, view: str) -> None:
        sources = zip(self.definitions.sources, self.definitions.cells, strict=True)
        self.lacks_cells = any(n not in cells for one, cells in sources for n in one.shards)
        select = self.definitions.select(view)
        if self.lacks_cells:
            table = f"stored.unprepared_{view}"
            empty = f"{one_row(view, {})} LIMIT 0"
            self.connection.execute(f"CREATE TABLE IF NOT EXISTS {table} AS {empty}")
            select += f" UNION ALL FROM {table}"
        self.connection.execute(f"CREATE OR REPLACE VIEW stored.{view} AS {select}")


def _identity(source: Selection) -> tuple[object, ...]:
    stored = source.stored
    return source.label, source.key, stored.folder, stored.root, stored.stamps, source.episodes


MAX_IDLE = 4

_idle: list[Catalog] = []  # the least recently used first
_lock = threading.RLock()


@contextmanager
def borrowed(sources: Sequence[Selection]) -> Iterator[Catalog]:
    """Yield a catalog for this thread's sole use, from the pool if possible.

    It returns to the pool if the block succeeds and sets `is_reusable`. Otherwise it is closed.
    """
    with plain_interrupts(), current(sources) as sources:
        catalog = _take(sources) or _new(sources)
        catalog.is_reusable = False
        try:
            yield catalog
        except BaseException:
            catalog.connection.interrupt()  # a result that is half read keeps its query running
            catalog.close()
            raise
        if catalog.is_reusable and not catalog.must_close:
            _put_back(catalog)
        else:
            catalog.close()


def _new(sources: Sequence[Selection]) -> Catalog:
    catalog = Catalog(sources)
    # Otherwise a table's name in a user's query could mean one of dotime's Python variables.
    catalog.connection.execute("SET python_enable_replacements = false")
    return catalog


def _take(sources: Sequence[Selection]) -> Catalog | None:
    with _lock:
        catalog = next((one for one in reversed(_idle) if one.matches(sources)), None)
        if catalog is None:
            return None
        _idle.remove(catalog)
    if catalog.definitions.files_changed():
        catalog.close()
        return None
    catalog.definitions.sources = sources
    return catalog


def _put_back(catalog: Catalog) -> None:
    catalog.definitions.sources = []
    with _lock:
        _idle.append(catalog)
        _close_all_but(MAX_IDLE)


def _close_all_but(count: int) -> None:
    while len(_idle) > count:
        _idle.pop(0).close()


def _before_fork() -> None:
    """Close idle connections. A child lacks their threads, so it could not use or close them."""
    _lock.acquire()
    _close_all_but(0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release
    )
