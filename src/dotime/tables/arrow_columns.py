"""Converts a user's column to an Arrow array.

Forked workers use this module, so it must not import Polars.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dotime.core.json_columns import json_values
from dotime.core.numbers import is_tensor, to_numpy
from dotime.core.ragged import Array

MISSING = ("None", "nan", "NaT", "<NA>")  # as Python, NumPy and pandas print it


def arrow_column(values: Any, count: int) -> pa.Array:
    """Convert numbers, booleans, text, dates or lists to an Arrow array.

    A single value is repeated `count` times, and NaN becomes null.
    """
    if np.ma.isMaskedArray(values) or is_tensor(values) or getattr(values, "ndim", 1) != 1:
        values = (values if np.ma.isMaskedArray(values) else to_numpy(values)).tolist()
    if isinstance(values, Iterator):
        values = list(values)
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
        return arrow_column([values], 1).take(np.zeros(count, np.int64))
    with suppress(pa.ArrowException, OverflowError):
        column = plain_column(pa.array(values, from_pandas=True))
        if not isinstance(column, pa.ExtensionArray):
            return column
    # Arrow cannot convert mixed types, or objects such as UUIDs and the bins of `pd.cut`.
    # Otherwise one missing value would turn the label (0, 2] into (0.0, 2.0].
    if hasattr(values, "cat"):
        values = values.cat.rename_categories(str)
    cells = [None if str(cell) in MISSING else cell for cell in values]
    kinds = {type(cell) for cell in cells if cell is not None}
    if all(issubclass(kind, Real | np.bool_) for kind in kinds) and len(kinds) > 1:
        return pa.array([None if cell is None else float(cell) for cell in cells])
    return pa.array([None if cell is None else str(cell) for cell in cells], pa.string())


def plain_column(column: pa.Array) -> pa.Array:
    """Convert a column to one unchunked array of a basic type, such as float64 or string."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column, pa.DictionaryArray):
        column = plain_column(column.dictionary).take(column.indices)
    if pa.types.is_decimal(column.type):
        return column.cast(pa.float64())
    is_text = column.type in (pa.large_string(), pa.string_view())
    return column.cast(pa.string()) if is_text else column


def as_text(column: pa.Array) -> pa.Array:
    """Convert a column to text.

    48.0 becomes "48", because pandas turns a column of ids into floats if one cell is empty.
    """
    if pa.types.is_floating(column.type):
        values = column.to_numpy(zero_copy_only=False)
        is_whole = (values == np.floor(values)) & (np.abs(values) < 2.0**63)
        wholes = pa.array(np.where(is_whole, values, 0).astype(np.int64))
        return pc.if_else(is_whole, wholes.cast(pa.string()), column.cast(pa.string()))
    if pa.types.is_nested(column.type):
        return json_values(column)
    return column.cast(pa.string())


def distinct(column: pa.Array) -> tuple[list[Any], Array]:
    """Return the column's distinct values, and each cell's position among them."""
    encoded = column.dictionary_encode(null_encoding="encode")
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
