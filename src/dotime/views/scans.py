"""The views as Polars LazyFrames, which read the same files as DuckDB does."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from threading import Lock
from typing import Any

import polars as pl
from polars import col
from polars.io.plugins import register_io_source
from polars.lazyframe.resolver import FilterExpr, LazyFrameResolver, ResolvedLazyFrameProps

from dotime.errors import StorageError, unknown
from dotime.format.episode_columns import EPISODE_COLUMNS
from dotime.format.view_columns import KEYS, VIEW_COLUMNS
from dotime.views.cell_files import CellFiles, Part, prefixes
from dotime.views.cell_tables import CELL_VIEWS
from dotime.views.definitions import cached_view
from dotime.views.query import run_query
from dotime.views.selection import VIEWS, Selection, current

KEY_NAMES = tuple(KEYS)

_expression = cache(pl.sql_expr)
_collections = count()


def scan(source: Selection, view: str, together: Sequence[Selection] = ()) -> pl.LazyFrame:
    """Scan one suite's view, with the columns that it has when scanned `together` with others."""
    if view not in VIEWS:
        raise unknown("view", view, VIEWS)
    if view in CELL_VIEWS:
        return _CellScan(source, view).lazy()
    source = source.current()
    if view == "suites":
        text = pl.String()
        types = {"license": text, "doi": text, "caveats": pl.List(text)}
        return pl.LazyFrame([source.describe()], schema_overrides=types)
    if view == "episodes":
        return scan_index(source).select(*KEY_NAMES, *EPISODE_COLUMNS)
    together = together or [source]
    try:
        return _scan_file(source, cached_view(source, view, together))
    except StorageError:
        return run_query(together, f"FROM {view} WHERE suite = ?", [source.label], None).lazy()


def scan_index(source: Selection) -> pl.LazyFrame:
    return _scan_file(source, source.index)


def _scan_file(source: Selection, path: Path) -> pl.LazyFrame:
    rows = _selected(source, pl.scan_parquet(path, glob=False, hive_partitioning=False))
    if source.stored.temporary:
        rows = _before_reading(rows, source.stored.current)  # This keeps the temporary files alive.
    return rows.select(pl.lit(source.label).alias("suite"), pl.all())


def _selected(source: Selection, rows: pl.LazyFrame) -> pl.LazyFrame:
    if len(source.episodes) < source.stored.starts[-1]:
        rows = rows.filter(col("episode").is_between(*source.bounds))
    if source.has_gaps:
        rows = rows.filter(col("episode").is_in(pl.Series(source.episodes).implode()))
    return rows


def _before_reading(rows: pl.LazyFrame, check: Callable[[], object]) -> pl.LazyFrame:
    """Call `check` for each batch. The frame then keeps it, and what it refers to, alive."""

    def checked(frame: pl.DataFrame) -> pl.DataFrame:
        check()
        return frame

    return rows.map_batches(
        checked, predicate_pushdown=True, projection_pushdown=True, validate_output_schema=False
    )


class _CellScan(LazyFrameResolver):
    """A scan of `observations` or `effects` that prepares only the shards that a query reads.

    Polars calls `resolve_lazyframe` each time that the frame is collected.
    """

    def __init__(self, source: Selection, view: str) -> None:
        self.source, self.view = source, view
        self._cells, self._lock = CellFiles(source.stored, _raise_if_interrupted), Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _CellScan, (self.source, self.view)

    def schema(self) -> pl.Schema:
        return pl.Schema({name: c.kind for name, c in VIEW_COLUMNS[self.view].columns.items()})

    def resolve_lazyframe(
        self,
        *,
        projection: list[str] | None,
        limit: int | None,
        filters: list[FilterExpr],
        filter_drop_columns_idx: int | None,
        **_: Any,
    ) -> tuple[pl.LazyFrame, ResolvedLazyFrameProps]:
        conditions = [one.expr for one in filters]
        wanted = None if projection is None else projection[:filter_drop_columns_idx]
        with self._lock, current([self.source]) as (source,):
            if limit is None:
                rows = self._rows(source, _shards(source, conditions), conditions, wanted)
            else:  # Polars applies the limit before the filters
                rows = _project(_filtered(self._first_rows(source, limit), conditions), wanted)
        # With a new key each time, Polars never reuses a plan whose files may be gone.
        return rows, ResolvedLazyFrameProps(
            version_key=str(next(_collections)), applied_filters=set(range(len(filters)))
        )

    def _first_rows(self, source: Selection, limit: int) -> pl.LazyFrame:
        """Prepare ever more of the first shards, until they hold the view's first rows."""
        for shards in prefixes(source.shards):
            self._cells.prepare(source.stored, shards)
            parts = self._cells.parts(self.view, shards)
            if parts and _has_rows(source, parts[0], limit):
                break
        return self._rows(source, shards, [], None).head(limit)

    def _rows(
        self,
        source: Selection,
        shards: list[int],
        conditions: list[pl.Expr],
        wanted: list[str] | None,
    ) -> pl.LazyFrame:
        """Scan the rows of these shards that meet the conditions. `wanted` lists the columns."""
        self._cells.prepare(source.stored, shards)
        suite, parts = pl.lit(source.label).alias("suite"), []
        has_whole_shards = source.has_whole_shards
        for part in self._cells.parts(self.view, shards):
            columns = [suite, *(_expression(sql).alias(name) for name, sql in part.select.items())]
            remaining = _undecided_conditions(conditions, columns)
            if remaining is None:
                continue
            if wanted == [] and not remaining and has_whole_shards:
                parts.append(pl.LazyFrame(height=part.n_rows))
                continue
            rows = _scan_part(part)
            rows = rows if has_whole_shards else _selected(source, rows)
            parts.append(_project(_filtered(rows.select(columns), remaining), wanted))
        if streamed := [shard for shard in shards if shard in self._cells.streamed]:
            rows = _selected(source, _streamed(source, streamed, self.view))
            parts.append(_project(_filtered(rows.select(suite, pl.all()), conditions), wanted))
        return pl.concat(parts) if parts else _project(pl.LazyFrame(schema=self.schema()), wanted)


def _raise_if_interrupted() -> None:
    """A resolver runs on a thread that gets no signals. After Ctrl-C, any query there raises."""
    pl.select(1)


def _project(rows: pl.LazyFrame, wanted: list[str] | None) -> pl.LazyFrame:
    """Select the wanted columns, or all for None. With no columns, the row count is kept."""
    if wanted is None:
        return rows
    return rows.select(wanted) if wanted else rows.drop("*")


def _filtered(rows: pl.LazyFrame, conditions: Sequence[pl.Expr]) -> pl.LazyFrame:
    return rows.filter(conditions) if conditions else rows


def _reads_only(condition: pl.Expr, names: Sequence[str]) -> bool:
    read = condition.meta.root_names()
    return bool(read) and set(read) <= set(names)


def _shards(source: Selection, conditions: list[pl.Expr]) -> list[int]:
    """List the source's shards that have an episode which meets these conditions."""
    on_keys = [condition for condition in conditions if _reads_only(condition, KEY_NAMES)]
    if not on_keys:
        return source.shards
    starts = pl.Series(source.stored.starts)
    episodes = pl.select(episode=pl.int_range(starts[-1]), suite=pl.lit(source.label))
    # A user's function may fail on an episode that is not selected, so those go first.
    if len(source.episodes) < len(episodes):
        episodes = _selected(source, episodes.lazy()).collect()
    ids = episodes.filter(on_keys)["episode"]
    matching = set((starts.search_sorted(ids, side="right") - 1).unique())
    return [shard for shard in source.shards if shard in matching]


def _undecided_conditions(
    conditions: list[pl.Expr], columns: list[pl.Expr]
) -> list[pl.Expr] | None:
    """Return the conditions that a table's rows still need testing for, or None if none can pass.

    Polars would read a whole table to test a column that has one value in it, such as `regime`.
    """
    constants = [column for column in columns if not column.meta.root_names()]
    names = [column.meta.output_name() for column in constants]
    decided = [condition for condition in conditions if _reads_only(condition, names)]
    if decided and pl.select(constants).filter(decided).is_empty():
        return None
    return [condition for condition in conditions if not _reads_only(condition, names)]


def _has_rows(source: Selection, part: Part, n_rows: int) -> bool:
    """Whether the part has at least so many rows of the source's episodes."""
    if source.has_whole_shards:
        return part.n_rows >= n_rows
    count = _selected(source, _scan_part(part)).head(n_rows).select(pl.len())
    return bool(count.collect().item() == n_rows)


def _scan_part(part: Part) -> pl.LazyFrame:
    return pl.scan_parquet(
        part.paths,
        glob=False,
        hive_partitioning=False,
        # The reader widens the numbers, since a cast would hide the statistics from filters.
        schema=pl.Schema(part.table.columns),
        cast_options=pl.ScanCastOptions(integer_cast="upcast", float_cast="upcast"),
        # No file has this prefix. It makes the two arms' scans differ, since Polars would otherwise
        # merge them and keep every row in memory for the second arm.
        hidden_file_prefix=f"no file {part.select.get('regime')}",
    )


def _streamed(source: Selection, shards: list[int], view: str) -> pl.LazyFrame:
    from dotime.views.cell_stream import CellStream

    stream = CellStream(source.stored, shards, view)

    def frames(
        columns: list[str] | None, condition: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        for batch in stream.batches():
            frame = pl.DataFrame(batch)
            if limit is not None:
                frame = frame.head(limit)
                limit -= len(frame)
            frame = frame if condition is None else frame.filter(condition)
            yield frame if columns is None else frame.select(columns)
            if limit == 0:
                return

    return register_io_source(frames, schema=pl.Schema(stream.schema))
