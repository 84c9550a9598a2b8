"""Any DuckDB result as a Polars frame, repeated names and odd types included."""

from collections.abc import Callable
from typing import Any

import duckdb
import polars as pl

# Types that Polars has no counterpart for, or would get as raw bytes.
_AS_TEXT = {
    "interval",
    "union",
    "bit",
    "bignum",
    "variant",
    "time with time zone",
    "geometry",
    "uhugeint",
}


def for_polars(
    relation: duckdb.DuckDBPyRelation,
) -> tuple[duckdb.DuckDBPyRelation, Callable[[pl.DataFrame], pl.DataFrame]]:
    """A relation that Polars accepts, and a function that restores its names and types."""
    columns: dict[str, str] = {}
    durations, sums = [], []
    for number, (label, kind) in enumerate(zip(relation.columns, relation.types, strict=True), 1):
        name, repeat = label, 0
        while name in columns or (repeat and name in relation.columns):
            name = f"{label}_{(repeat := repeat + 1)}"
        columns[name] = f"#{number}"
        if kind.id == "interval":
            columns[name] = f"epoch_us(#{number})"
            durations.append(name)
        elif kind.id == "hugeint":
            sums.append(name)
        elif _needs_text(kind):
            columns[name] += "::VARCHAR"
    selected = ", ".join(f"{value} AS c{number}" for number, value in enumerate(columns.values()))

    def restore(frame: pl.DataFrame) -> pl.DataFrame:
        frame.columns = list(columns)
        for name in durations:
            frame.replace_column(frame.get_column_index(name), frame[name].cast(pl.Duration("us")))
        for name in sums:  # DuckDB sums integers in 128 bits, which arrive as decimals
            narrow = frame[name].cast(pl.Int64, strict=False)
            if narrow.null_count() == frame[name].null_count():
                frame.replace_column(frame.get_column_index(name), narrow)
        return frame

    return relation.project(selected), restore


def _needs_text(kind: Any) -> bool:
    if kind.id in ("list", "array", "struct", "map"):
        return any(hasattr(child, "id") and _needs_text(child) for _, child in kind.children)
    return kind.id in _AS_TEXT
