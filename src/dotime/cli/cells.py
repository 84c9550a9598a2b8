"""This module writes a command's result as CSV, JSON, Markdown or LaTeX.

SQL can return values that Polars cannot hand to Python, such as an infinite date or a map whose
keys are lists. Those become text, so that every result can be printed in every format.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import polars as pl
from pydantic_core import to_json

from dotime.tables.spreadsheet import FORMULA_START

# Python's range of dates, in days from 1970, with a day to spare at each end for time zones.
_YEARS_1_TO_9999 = (-719_161, 2_932_895)
_PER_DAY = {"ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9, "D": 1}


def as_csv(frames: Iterator[pl.DataFrame]) -> Iterator[str]:
    for number, frame in enumerate(frames):
        names = _escape_formulas(pl.Series(frame.columns, dtype=pl.String))
        columns = dict(zip(names, map(_csv_column, frame), strict=True))
        yield pl.DataFrame(columns).write_csv(include_header=number == 0)


def _csv_column(column: pl.Series) -> pl.Series:
    column = _unnamed(column)
    if column.dtype.is_nested():
        column = _as_text(column, _json)
    elif column.dtype in (pl.Binary, pl.Duration):
        column = _as_text(column, str)
    elif column.dtype in (pl.Date, pl.Datetime):
        near, far = _split_dates(column)
        if far.count():
            lines = near.to_frame().write_csv(include_header=False).splitlines()
            column = far.fill_null(pl.Series([line or None for line in lines], dtype=pl.String))
    is_text = column.dtype in (pl.String, pl.Categorical, pl.Enum)
    return _escape_formulas(column.cast(pl.String)) if is_text else column


def _escape_formulas(text: pl.Series) -> pl.Series:
    """Put an apostrophe before text that a spreadsheet would run as a formula.

    dotime removes the apostrophe again when it reads a CSV file.
    """
    is_number = text.str.contains(r"^[+-][0-9]+(\.[0-9]+)?$")
    return text.zip_with(is_number, text.str.replace(f"^({FORMULA_START})", "'$1"))


def as_json(frames: Iterator[pl.DataFrame]) -> Iterator[str]:
    for number, frame in enumerate(frames):
        yield (",\n " if number else "[") + ",\n ".join(map(_json, _python_rows(frame)))
    yield "]\n"


def _json(value: Any) -> str:
    return to_json(value, inf_nan_mode="null", bytes_mode="hex").decode()


def for_paper(frames: Iterator[pl.DataFrame], format: Any) -> Iterator[str]:
    from dotime.leaderboard.paper_table import MAX_ROWS, format_table  # slow to import

    table = next(frames)
    for more in frames:
        table = table.vstack(more)
        if len(table) > MAX_ROWS:  # enough for `format_table` to refuse it
            break
    columns = []
    for column in table.head(MAX_ROWS + 1):
        is_plain = column.dtype.is_numeric() or column.dtype == pl.Boolean
        columns.append(column if is_plain else _as_text(column, str))
    yield format_table(pl.DataFrame(columns), format)


def _as_text(column: pl.Series, spell: Callable[[Any], str]) -> pl.Series:
    texts = [None if value is None else spell(value) for value in python_values(column)]
    return pl.Series(column.name, texts, pl.String)


def _unnamed(column: pl.Series) -> pl.Series:
    """Rename the column, since Polars treats a name such as `*` or `^a.*$` as a pattern."""
    return column.alias("cell")


def python_values(column: pl.Series) -> list[Any]:
    """Convert a column to a list, using text for dates and map keys that Python cannot hold."""
    column, kind = _unnamed(column), column.dtype
    if not _has_dates_or_maps(kind):
        return column.to_list()
    if isinstance(kind, pl.Date | pl.Datetime):
        near, far = _split_dates(column)
        return [text or value for text, value in zip(far, near.to_list(), strict=True)]
    values: list[Any]
    if isinstance(kind, pl.Struct):
        values = _python_rows(column.struct.unnest())
    elif isinstance(kind, pl.Map):
        entries = column.cast(pl.List(pl.Struct({"key": kind.key, "value": kind.value})))
        values = [
            {_key(entry["key"]): entry["value"] for entry in row or ()}
            for row in python_values(entries)
        ]
    else:
        values = [row if row is None else python_values(row) for row in column]
    return [None if null else value for null, value in zip(column.is_null(), values, strict=True)]


def _python_rows(frame: pl.DataFrame) -> list[dict[str, Any]]:
    names, rows = frame.columns, zip(*map(python_values, frame), strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]


def _split_dates(column: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Split dates into two columns: those that Python can hold, and the others as text.

    Each column is null where the other has a value.
    """
    unit: Any = getattr(column.dtype, "time_unit", "D")
    ticks = column.to_physical()
    infinity = 2**31 - 1 if unit == "D" else 2**63 - 1  # as DuckDB stores it
    first_day, last_day = _YEARS_1_TO_9999
    low = max(first_day * _PER_DAY[unit], 1 - infinity)
    high = min(last_day * _PER_DAY[unit], infinity - 1)
    far = ((ticks < low) | (ticks > high)).arg_true()
    names = {infinity: "infinity", -infinity: "-infinity"}
    texts = [names.get(tick) or str(np.datetime64(tick, unit)) for tick in ticks.gather(far)]
    blank = pl.repeat(None, len(column), dtype=pl.String, eager=True)
    if not texts:
        return column, blank
    return column.clone().scatter(far, None), blank.scatter(far, texts)


def _key(key: Any) -> Any:
    """Make a map's key safe for JSON, which would write infinity as the key "None"."""
    is_plain = isinstance(key, str | int) or (isinstance(key, float) and np.isfinite(key))
    return key if is_plain else str(key)


def _has_dates_or_maps(kind: Any) -> bool:
    if isinstance(kind, pl.Struct):
        return any(_has_dates_or_maps(field.dtype) for field in kind.fields)
    if isinstance(kind, pl.List | pl.Array):
        return _has_dates_or_maps(kind.inner)
    return isinstance(kind, pl.Date | pl.Datetime | pl.Map)
