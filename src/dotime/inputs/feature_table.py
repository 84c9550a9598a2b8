"""A suite's features as one Polars frame, built a chunk of episodes at a time."""

from collections.abc import Iterable

import polars as pl

from dotime.core.numbers import whole_number
from dotime.errors import UsageError
from dotime.inputs.batches import answers
from dotime.inputs.features import feature_columns
from dotime.inputs.visibility import visible
from dotime.store.chunk import Chunk

MAX_LAGS = 1000


def feature_table(chunks: Iterable[Chunk], label: str, lags: int) -> pl.DataFrame:
    if (lags := whole_number("lags", lags, 1)) > MAX_LAGS:
        raise UsageError(f"lags must be {MAX_LAGS:,} or fewer, not {lags:,}")
    parts = []
    for chunk in chunks:
        columns = feature_columns(visible(chunk, observed_future=False), lags)
        columns = {name: c.tolist() if c.dtype == object else c for name, c in columns.items()}
        parts.append(pl.DataFrame(columns | {"y_true": answers(chunk)}, nan_to_null=True))
    if not parts:
        raise UsageError("a suite with no episode has no features")
    table = pl.concat(parts, how="diagonal_relaxed")
    return table.select(pl.lit(label).alias("suite"), pl.exclude("y_true"), "y_true")
