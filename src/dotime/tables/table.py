"""Opens a user's frame, Parquet file or CSV as a `Table` with our column names and types.

`open_table` finds the columns, and `typed` converts their cells to numbers and keys. The rows stay
lazy, so a table may be larger than memory. Each row carries its line number for error messages.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl
from polars import col

from dotime.errors import DataError, NotFoundError
from dotime.files import require_local
from dotime.forks import require_polars
from dotime.tables.file_kinds import is_parquet_name, refuse_foreign
from dotime.tables.frames import column, lazy_frame, scan_file, scan_folder, with_pandas_types
from dotime.tables.keys import column_key, plain_key
from dotime.tables.numbers import MISSING, meant_as_numbers, with_numbers
from dotime.tables.spreadsheet import LINE, read_csv

CLOCK_COLUMNS = ("time", "start", "end")
FILE = "number of the file"
EPISODE = col("episode").cast(pl.String)
DATE_START = (
    r"(?i)^(\d{1,4}[-/.] ?\d{1,2}[-/.] ?\d|\d{4}[-/]\d\d$|\d{8}T"
    r"|([\w,.]+[-/. ]*){0,2}(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))"
)
DURATION_START = r"^\d+(:\d\d| days?)"
KEY_COLUMNS = ("episode", "var", "plan", "unit")
# These are the names that pandas, Dask, readr and Spark give to an unnamed column.
ROW_NUMBERS = r"Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__|\.\.\.1|_c0|^$"
# These are the names of the row numbers that pandas and Polars add. A real variable may have such a
# name too.
POSSIBLE_ROW_NUMBERS = r"(?i)index|level_\d|row_nr|row_?number|column0"
TEXT_TYPES = (pl.String, pl.Categorical, pl.Enum)
REGIMES = {"obs": "obs", "observational": "obs", "int": "int", "interventional": "int"}


@dataclass(frozen=True)
class Table:
    """A user's table, with what is needed to point to one of its rows in an error.

    Besides the user's columns, the rows have LINE, and also FILE if they come from several files.
    """

    origin: str  # the file, or the argument's name
    rows: pl.LazyFrame
    separator: str | None = None  # None unless the table is a CSV file.
    files: tuple["Table", ...] = ()

    @cached_property
    def columns(self) -> list[str]:
        return [name for name in self.rows.collect_schema() if name not in (LINE, FILE)]

    def fault(self, cause: str, row: pl.DataFrame | None = None) -> DataError:
        return DataError(f"{self.place(row)}: {cause}")

    def place(self, row: pl.DataFrame | None) -> str:
        """Describe where the first of these rows is, by its CSV line or its position from 0."""
        if row is None or row.is_empty() or LINE not in row or row[LINE][0] is None:
            return self.origin
        file = self.files[row[FILE][0]] if FILE in row else self
        return f"{file.origin}: {'line' if file.separator else 'row'} {row[LINE][0]}"

    def require(self, names: Collection[str]) -> None:
        missing = [name for name in names if name not in self.columns]
        if missing:
            raise self.fault(f"lacks the column {', '.join(missing)}; it has {self.columns}")

    def first(self, condition: pl.Expr) -> pl.DataFrame:
        return self.collect(self.rows.filter(condition).head(1))

    def collect(self, rows: pl.LazyFrame) -> pl.DataFrame:
        with _errors_naming(self.origin):
            return rows.collect()

    def batches(self, n_rows: int) -> Iterator[pl.DataFrame]:
        with _errors_naming(self.origin):
            yield from self.rows.collect_batches(chunk_size=n_rows)


def read_table(
    source: Any,
    role: str,
    required: Collection[str],
    *,
    numbers: Collection[str] = (),
    others: Collection[str] = (),
) -> Table:
    """Open a table and convert the `numbers` columns to floats.

    `others` are further optional columns, whose cells stay as they are. Names match in any case.
    """
    table = open_table(source, role, required, [*numbers, *others])
    return typed(table, numbers=numbers)


def open_table(
    source: Any,
    role: str,
    required: Collection[str],
    optional: Collection[str],
    headers: Mapping[str, str] | None = None,
) -> Table:
    """Open a table and give the known columns our names, without converting any cells.

    `headers` maps the `column_key` of a user's header to our name for that column.
    """
    require_polars("reading a table")
    is_file = isinstance(source, str | os.PathLike)
    origin = str(source) if is_file else role
    known = {*required, *optional, "suite"}
    names = {name: name for name in known}
    names |= {header: name for header, name in (headers or {}).items() if name in known}

    def key_of(header: str) -> str:
        return names.get(column_key(header), header)

    with _errors_naming(origin):
        if is_file:
            rows, separator = _read_file(Path(source).expanduser(), required, known, key_of)
        else:
            rows, separator = lazy_frame(source, role), None
        if separator is None:
            rows = with_pandas_types(rows, origin).with_row_index(LINE)
        table = Table(origin, rows, separator)
        keys = {header: key_of(header) for header in table.columns}
        for key, count in Counter(keys.values()).items():
            if count > 1:
                both = " and ".join(repr(header) for header in keys if keys[header] == key)
                raise table.fault(f"has the column {key!r} twice, as {both}")
        renamed = {header: key for header, key in keys.items() if key != header}
        table = replace(table, rows=rows.rename(renamed))
        table.require(required)
        return table


def typed(table: Table, *, numbers: Collection[str] = (), labels: Collection[str] = ()) -> Table:
    """Convert the `numbers` columns to floats, and the `labels` columns to integers or text.

    The CLOCK_COLUMNS may still hold dates afterwards, and `on_one_clock` finishes converting them.
    """
    with _errors_naming(table.origin):
        present = set(table.columns)
        rows = _with_numbers(table, [name for name in numbers if name in present])
        schema = rows.collect_schema()
        rows = rows.with_columns(
            _label(table, name, schema[name]) for name in labels if name in present
        )
        return replace(table, rows=rows)


def with_regimes(table: Table, advice: str = "") -> Table:
    spellings = table.collect(table.rows.select(col("regime").cast(pl.String).unique()))["regime"]
    meaning = {text: REGIMES.get(str(text).strip().lower()) for text in spellings}
    strays = [text for text, regime in meaning.items() if regime is None]
    if strays:
        found = "empty" if strays[0] is None else f"{strays[0]!r}{advice}"
        row = table.first(col("regime").cast(pl.String).eq_missing(strays[0]))
        raise table.fault(f"regime must be 'obs' or 'int', not {found}", row)
    regime = col("regime").cast(pl.String).replace_strict(meaning, return_dtype=pl.String)
    return replace(table, rows=table.rows.with_columns(regime))


def numeric_columns(table: Table, names: Sequence[str]) -> list[str]:
    """Return the named columns that hold numbers or booleans, even as text, or that are empty."""
    schema = table.rows.collect_schema()
    texts = [name for name in names if schema[name] in TEXT_TYPES]
    with _errors_naming(table.origin):
        numeric = set(meant_as_numbers(table.rows, texts))
    for name, dtype in schema.items():
        if dtype.is_numeric() or dtype in (pl.Boolean, pl.Null):
            numeric.add(name)
    return [name for name in names if name in numeric]


def without_row_numbers(table: Table) -> Table:
    """Drop the columns in which a frame library numbered the rows."""
    schema = table.rows.collect_schema()
    numbering = [name for name in schema if re.fullmatch(ROW_NUMBERS, name)]
    for name in schema:
        if re.fullmatch(POSSIBLE_ROW_NUMBERS, name) and _counts_rows(table, name):
            numbering.append(name)
    return replace(table, rows=table.rows.drop(numbering))


def _counts_rows(table: Table, name: str) -> bool:
    """Tell whether a column holds row numbers.

    Row numbers are distinct, unless frames were concatenated, in which case most go up by one.
    """
    numbers = col(name).cast(pl.String).str.strip_suffix(".0").cast(pl.UInt32, strict=False)
    counted = table.collect(table.rows.select(numbers))[name].cast(pl.Int64)
    if counted.has_nulls() or counted.is_empty():
        return False
    is_dense = (counted < 10 * len(counted)).all()  # a filter may have taken most rows
    is_distinct = counted.n_unique() == len(counted)
    return (is_distinct and is_dense) or 2 * (counted.diff() == 1).sum() >= len(counted)


def _read_file(
    path: Path, required: Collection[str], known: Collection[str], key_of: Callable[[str], str]
) -> tuple[pl.LazyFrame, str | None]:
    if path.is_dir():
        return scan_folder(path), None
    if not path.is_file():
        require_local(path)
        raise NotFoundError(f"{path}: no such file")
    refuse_foreign(path)
    if is_parquet_name(path):
        return scan_file(path), None
    return read_csv(path, required, known, key_of)


def _with_numbers(table: Table, names: list[str]) -> pl.LazyFrame:
    rows, schema = table.rows, table.rows.collect_schema()
    for name in names:
        if schema[name].is_temporal() and name not in CLOCK_COLUMNS:
            raise table.fault(f"{name} holds dates or durations, not numbers")
    texts = [name for name in names if schema[name] in TEXT_TYPES]
    rows = rows.with_columns(column(*texts).cast(pl.String))
    for name in CLOCK_COLUMNS:
        times = _exact_times(rows, name) if name in texts else None
        if times is not None:
            rows = rows.with_columns(times)
            texts.remove(name)
    rows = with_numbers(rows, texts, table.separator or ",", table.fault)
    floats = [name for name in names if name not in CLOCK_COLUMNS and schema[name] != pl.Float32]
    return rows.with_columns(column(*floats).cast(pl.Float64))


def _exact_times(rows: pl.LazyFrame, name: str) -> pl.Expr | None:
    """Return an expression for times that must not be parsed as floats, or None for other times.

    Dates and durations stay text, and long integers become Int64.
    """
    text = col(name).str.strip_chars()
    is_missing = text.str.to_lowercase().is_in([*MISSING, "nat", "nan", "inf", "infinity"])
    present = pl.when(~is_missing).then(text)
    # Most times are short numbers, which need no closer look.
    is_unusual = (text.str.len_bytes() >= 16) | text.cast(pl.Float64, strict=False).is_null()
    kinds = rows.filter(is_unusual).select(
        has_dates=text.str.contains(f"{DATE_START}|{DURATION_START}").any(),
        has_long_integers=text.str.contains(r"^\d{16,19}$").any(),
    )
    has_dates, has_long_integers = kinds.collect().row(0)
    if has_dates:
        return present
    if not has_long_integers:
        return None
    integers = present.cast(pl.Int64, strict=False)
    are_integers = rows.select(integers.count() == present.count()).collect().item()
    return integers if are_integers else None


def _label(table: Table, name: str, dtype: pl.DataType) -> pl.Expr:
    """Convert a label to integers or text, so that 48, 48.0 and "48.0" give the same key."""
    label = column(name)
    if dtype.is_integer():
        may_overflow = dtype in (pl.UInt64, pl.Int128, pl.UInt128)  # as hashes do
        return label.cast(pl.String if may_overflow else pl.Int64)
    if dtype.is_float():
        return _float_label(table, name, dtype)
    text = label.cast(pl.String)
    if name not in KEY_COLUMNS:
        return text
    unusual = table.rows.select(text).filter(text.str.contains(r"[^!-~]|[.,]00?$")).unique()
    plain = {key: plain_key(key) or None for key in table.collect(unusual)[name]}
    changed = {key: spelling for key, spelling in plain.items() if spelling != key}
    return text.replace(changed) if changed else text


def _float_label(table: Table, name: str, dtype: pl.DataType) -> pl.Expr:
    number = column(name).fill_nan(None)
    if name in KEY_COLUMNS:
        last_exact = 2**24 if dtype == pl.Float32 else 2**53
        row = table.first(number.abs() >= last_exact)
        if len(row):
            cause = "has more digits than a float holds; read the column as integers or text"
            raise table.fault(f"{name} {row[name][0]} {cause}", row)
    whole = pl.when(number % 1 == 0).then(number.cast(pl.Int64, strict=False))
    return whole.cast(pl.String).fill_null(number.cast(pl.String))


@contextmanager
def _errors_naming(origin: str) -> Iterator[None]:
    try:
        yield
    except pl.exceptions.PolarsError as error:
        raise DataError(f"{origin}: {str(error).splitlines()[0]}") from None
