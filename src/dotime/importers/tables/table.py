"""A frame, Parquet file or CSV from a user, with known columns in known types."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
from polars import col

from dotime.errors import DataError, NotFoundError, UsageError
from dotime.importers.tables.file_kinds import PARQUET_SUFFIXES, refuse_workbook
from dotime.importers.tables.spreadsheet import LINE, column_key, parse_numbers, read_csv
from dotime.store.forks import require_polars

CLOCK_COLUMNS = ("time", "start", "end")
ISO_DATE = r"^\d{4}-\d\d-\d\d"
REGIMES = {"obs": "obs", "observational": "obs", "int": "int", "interventional": "int"}


@dataclass(frozen=True)
class Table:
    origin: str  # the file, or the argument's name
    rows: pl.LazyFrame

    @property
    def columns(self) -> list[str]:
        return self.rows.collect_schema().names()

    def fault(self, cause: str) -> DataError:
        return DataError(f"{self.origin}: {cause}")

    def collect(self, rows: pl.LazyFrame) -> pl.DataFrame:
        with _blaming(self.origin):
            return rows.collect()

    def batches(self, n_rows: int) -> Iterator[pl.DataFrame]:
        with _blaming(self.origin):
            yield from self.rows.collect_batches(chunk_size=n_rows)


def read_table(
    source: Any,
    role: str,
    required: Collection[str],
    *,
    numbers: Collection[str] = (),
    labels: Collection[str] = (),
) -> Table:
    """`numbers` become floats and `labels` integers or text. Both match in any letter case."""
    require_polars("reading a table")
    is_file = isinstance(source, str | os.PathLike)
    origin = str(source) if is_file else role
    with _blaming(origin):
        rows, separator = (
            _read_file(Path(source), required) if is_file else (_lazy(source, role), ",")
        )
        known, stored = {*required, *numbers, *labels, "suite"}, rows.collect_schema().names()
        keys = [key if (key := column_key(name)) in known else name for name in stored]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise DataError(f"{origin}: has the column {repeated[0]!r} twice")
        if missing := [name for name in required if name not in keys]:
            raise DataError(f"{origin}: lacks the column {', '.join(missing)}; it has {stored}")
        rows = rows.rename(dict(zip(stored, keys, strict=True)))
        rows = _with_numbers(rows, [name for name in numbers if name in keys], separator, origin)
        schema = rows.collect_schema()
        rows = rows.with_columns(_label(name, schema[name]) for name in labels if name in keys)
        return Table(origin, rows.drop(LINE, strict=False))


def with_regimes(table: Table) -> Table:
    spellings = table.collect(table.rows.select(col("regime").cast(pl.String).unique()))["regime"]
    meaning = {text: REGIMES.get(str(text).strip().lower()) for text in spellings}
    if strays := [text for text, regime in meaning.items() if regime is None]:
        found = "empty" if strays[0] is None else repr(strays[0])
        raise table.fault(f"regime must be 'obs' or 'int', not {found}")
    regime = col("regime").cast(pl.String).replace_strict(meaning, return_dtype=pl.String)
    return Table(table.origin, table.rows.with_columns(regime))


def _read_file(path: Path, required: Collection[str]) -> tuple[pl.LazyFrame, str]:
    if not (path := path.expanduser()).is_file():
        raise NotFoundError(f"{path}: no such file")
    refuse_workbook(path)
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return pl.scan_parquet(path.resolve(), glob=False, hive_partitioning=False), ","
    cells, separator = read_csv(path, required)
    return cells.lazy(), separator


def _lazy(frame: Any, role: str) -> pl.LazyFrame:
    try:
        return frame if isinstance(frame, pl.LazyFrame) else pl.DataFrame(frame).lazy()
    except (TypeError, ValueError):
        raise UsageError(f"{role} must be a frame or a path, not {type(frame).__name__}") from None


def _with_numbers(
    rows: pl.LazyFrame, names: list[str], separator: str, origin: str
) -> pl.LazyFrame:
    schema = rows.collect_schema()
    if text := [name for name in names if schema[name] == pl.String]:
        cells = rows.collect()
        dates = [
            name
            for name in text
            if cells[name].str.contains(ISO_DATE).all(ignore_nulls=True) and cells[name].count()
        ]
        cells = cells.with_columns(col(dates).str.to_datetime(time_zone="UTC"))
        rows = parse_numbers(cells, [n for n in text if n not in dates], separator, origin).lazy()
        schema = rows.collect_schema()
    for name in names:
        if schema[name].is_temporal() and name not in CLOCK_COLUMNS:
            raise DataError(f"{origin}: {name} holds dates or durations, not numbers")
    return rows.with_columns(_number(name, schema[name]) for name in names)


def _number(name: str, dtype: pl.DataType) -> pl.Expr:
    if dtype in (pl.Date, pl.Datetime):
        return col(name).dt.epoch("us") / 1e6
    if dtype == pl.Duration:
        return col(name).dt.total_microseconds() / 1e6
    return col(name) if dtype == pl.Float32 else col(name).cast(pl.Float64)


def _label(name: str, dtype: pl.DataType) -> pl.Expr:
    if dtype.is_integer():
        return col(name).cast(pl.Int64)
    text = col(name).cast(pl.String)
    return text.str.strip_suffix(".0") if dtype.is_float() else text


@contextmanager
def _blaming(origin: str) -> Iterator[None]:
    try:
        yield
    except pl.exceptions.PolarsError as error:
        raise DataError(f"{origin}: {str(error).splitlines()[0]}") from None
