"""Checks a frame, an export or a suite's own views against the contracts of the views.

Rows are checked a batch at a time, so memory does not grow with their number.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import polars as pl

from dotime.errors import DataError, UsageError
from dotime.format.contracts import VIEW_CONTRACTS
from dotime.format.manifest import MANIFEST
from dotime.format.report import Report
from dotime.format.view_columns import VIEW_COLUMNS
from dotime.progress import progress
from dotime.tables.file_kinds import is_parquet_name, is_table_name
from dotime.tables.frames import column, lazy_frame
from dotime.views.scans import scan
from dotime.views.selection import Selection

ROWS_A_READ = 50_000
# Each call to pandera has a large fixed cost, so small batches are joined up to this size.
BYTES_A_CHECK = 32 << 20


def validate_frame(frame: Any, view: str) -> Report:
    rows = lazy_frame(frame, "what is validated")
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(frame, pandas.DataFrame):
        rows = _with_integers_restored(rows.collect(), view).lazy()
    report = Report("the frame", ["the frame"], [0])
    try:
        _check(report, view, _batches(rows))
    except pl.exceptions.PolarsError as error:
        raise UsageError(f"the frame cannot be computed: {_cause(error)}") from None
    return report


def _with_integers_restored(rows: pl.DataFrame, view: str) -> pl.DataFrame:
    """Restore the integer columns that pandas turned into floats because of a missing value."""
    integers = [name for name, one in VIEW_COLUMNS[view].columns.items() if one.kind is int]
    for values in rows:
        if values.name in integers and values.dtype == pl.Float64 and values.has_nulls():
            whole = values.cast(pl.Int64, strict=False)
            if whole.eq_missing(values).all():
                rows = rows.with_columns(whole)
    return rows


def view_files(path: Path, view: str | None) -> dict[str, Path]:
    """Return the file for each view if the path is an export or a view's file, or else {}."""
    if view and is_table_name(path) and path.is_file():
        if not is_parquet_name(path):
            raise UsageError(
                f"{path} is not a Parquet file. To validate another kind of table, read it into a "
                "Polars or pandas frame and pass that to dotime.validate"
            )
        return {view: path}
    files = _exported_views(path)
    if files and view and view not in files:
        raise UsageError(f"{path}: this export has no {view}.parquet")
    return {name: file for name, file in files.items() if view in (None, name)}


def _exported_views(folder: Path) -> dict[str, Path]:
    """Return the file for each view if the folder is an export, or else {}.

    A user's own tables may be named after views too, but they do not have all of a view's columns.
    """
    files = {view: folder / f"{view}.parquet" for view in VIEW_COLUMNS}
    files = {view: file for view, file in files.items() if file.is_file()}
    if (folder / MANIFEST).exists():
        return {}
    for view, file in files.items():
        with _reading(file) as rows:
            if VIEW_COLUMNS[view].columns.keys() <= set(rows.collect_schema()):
                return files
    return {}


def validate_files(place: Path, files: dict[str, Path]) -> Report:
    """Check each view's Parquet file. `place` names them all in the report."""
    report = Report(str(place), [], [])
    with progress("Validating", len(files), "views") as advance:
        for view, file in files.items():
            of_file = Report(str(file), [file], [0])
            with _reading(file) as rows:
                _check(of_file, view, _batches(rows))
            report.rows_checked |= of_file.rows_checked
            report.failures += of_file.failures
            advance(1)
    return report


@contextmanager
def _reading(file: Path) -> Iterator[pl.LazyFrame]:
    try:
        yield pl.scan_parquet(file, glob=False, hive_partitioning=False)
    except (pl.exceptions.PolarsError, OSError) as error:
        raise DataError(f"{file}: this cannot be read as Parquet: {_cause(error)}") from None


def check_views(report: Report, source: Selection, views: Sequence[str]) -> None:
    """Add the faults of the suite's own views to its report."""
    by_shard = groupby(sorted(source.episodes), source.stored.shard_of)
    parts = [replace(source, episodes=_compact(list(episodes))) for _, episodes in by_shard]
    waiting = {view: _PendingRows(report, view) for view in views}
    with progress("Validating views", len(parts), "shards") as advance:
        # All views of a shard are read together, so that a remote shard is fetched only once.
        for part in parts or [source]:
            for view in views:
                if view != "suites":
                    waiting[view].extend(_batches(scan(part, view)))
            advance(1)
    if "suites" in views:
        waiting["suites"].extend(_batches(scan(source, "suites")))
    for rows in waiting.values():
        rows.check()


def _compact(episodes: list[int]) -> Sequence[int]:
    unbroken = range(episodes[0], episodes[-1] + 1)
    return unbroken if len(unbroken) == len(episodes) else episodes


def _batches(rows: pl.LazyFrame) -> Iterator[pl.DataFrame]:
    """Yield the rows in batches. The first is empty, so the columns are always checked."""
    yield pl.DataFrame(schema=rows.collect_schema())
    yield from rows.collect_batches(chunk_size=ROWS_A_READ)


def _check(report: Report, view: str, batches: Iterable[pl.DataFrame]) -> None:
    waiting = _PendingRows(report, view)
    waiting.extend(batches)
    waiting.check()


class _PendingRows:
    """Collects the rows of a view until there are enough of them to check."""

    def __init__(self, report: Report, view: str) -> None:
        self._report, self._view = report, view
        self._batches: list[pl.DataFrame] = []
        self._size = 0.0
        report.rows_checked.setdefault(view, 0)

    def extend(self, batches: Iterable[pl.DataFrame]) -> None:
        for batch in batches:
            self._batches.append(batch)
            self._size += batch.estimated_size()
            if self._size >= BYTES_A_CHECK:
                self.check()

    def check(self) -> None:
        if self._batches:
            rows, self._batches, self._size = pl.concat(self._batches), [], 0
            self._report.check(self._view, VIEW_CONTRACTS[self._view], _retyped(rows, self._view))


def _retyped(rows: pl.DataFrame, view: str) -> pl.DataFrame:
    """Cast columns to the contract's types where that does not change their meaning.

    This applies to categorical text, and to columns or lists that have no values to show a type.
    """
    casts = []
    for name, declared in VIEW_COLUMNS[view].columns.items():
        found = rows.schema.get(name)
        is_text = declared.kind is str and isinstance(found, pl.Categorical | pl.Enum)
        is_untyped = declared.kind in (list[int], list[str]) and found == pl.List(pl.Null)
        is_all_null = found is not None and 0 < rows[name].null_count() == len(rows)
        if is_all_null:
            casts.append(pl.lit(None, declared.kind).alias(name))
        elif is_text or is_untyped or found == pl.Null:
            casts.append(column(name).cast(declared.kind))
    return rows.with_columns(casts)


def _cause(error: Exception) -> str:
    return str(error).partition("\n\n")[0]
