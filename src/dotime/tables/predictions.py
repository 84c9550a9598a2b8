"""A table of predictions, of queries or of whole trajectories."""

from collections.abc import Iterable
from typing import Any

import polars as pl
from polars import col

from dotime.catalog.source import Source
from dotime.errors import first_few
from dotime.model.episode import Episode
from dotime.tables.table import Table, read_table, with_regimes

CELL_KEYS = ("episode", "regime", "step", "var")


def read_predictions(
    predictions: Any,
    names: Iterable[tuple[str | None, int]] = (),
    *,
    source: Source | None = None,
    only: Episode | None = None,
) -> tuple[Table, pl.DataFrame]:
    """Rows of distinct integer keys and `prediction`. `names` pairs episodes' names and ids."""
    table = read_table(
        predictions,
        "predictions",
        ("episode", "prediction"),
        numbers=("prediction", "query", "step", "var"),
        labels=("episode", "regime"),
    )
    if "regime" in table.columns:
        table, keys = with_regimes(table), list(CELL_KEYS)
        if missing := [key for key in keys if key not in table.columns]:
            raise table.fault(f"has a regime column, as trajectories do, but no {missing[0]}")
    else:
        keys = [key for key in ("episode", "query") if key in table.columns]
        if keys == ["episode"] and {"step", "var"} <= set(table.columns):
            keys += ["step", "var"]
    own = source.own_rows(table.rows) if source else table.rows
    if only is not None:
        names = [(only.name, only.id or 0)]
        own = own.filter(col("episode").cast(pl.String).is_in([str(only.id), only.name]))
    rows = table.collect(own.select(*keys, "prediction"))
    for key in keys:
        if rows[key].has_nulls():
            raise table.fault(f"a row has no {key}")
        if rows[key].dtype.is_float() and len(broken := rows[key].filter(rows[key] % 1 != 0)):
            raise table.fault(f"{key} {broken[0]} is not a whole number")
    rows = table.collect(
        rows.lazy().with_columns(
            _episode_ids(table, rows["episode"], names),
            col(key for key in keys if key not in ("episode", "regime")).cast(pl.Int64),
            col("prediction").cast(pl.Float64),
        )
    )
    refuse(
        table,
        "duplicate predictions for",
        rows.select(keys).filter(pl.struct(keys).is_duplicated()).unique(),
    )
    return table, rows


def refuse(table: Table, complaint: str, keys: pl.DataFrame) -> None:
    """Raise, naming the first few, if there are any `keys`."""
    if len(keys):
        first = [f"({', '.join(map(str, key))})" for key in keys.sort(keys.columns).head(5).rows()]
        more = f" and {len(keys) - 5:,} more" if len(keys) > 5 else ""
        raise table.fault(f"{complaint} ({', '.join(keys.columns)}) = {', '.join(first)}{more}")


def _episode_ids(
    table: Table, keys: pl.Series, names: Iterable[tuple[str | None, int]]
) -> pl.Series:
    if keys.dtype != pl.String:
        return keys
    whole = keys.str.extract(r"^(0|[1-9][0-9]{0,17})([.,]0{1,2})?$")
    if not whole.has_nulls():
        return whole.cast(pl.Int64)
    ids = {name: episode for name, episode in names if name is not None}
    if strays := sorted(set(keys if ids else keys.filter(whole.is_null())) - set(ids)):
        raise table.fault(f"unknown episode {first_few([repr(stray) for stray in strays])}")
    return keys.replace_strict(ids, return_dtype=pl.Int64)
