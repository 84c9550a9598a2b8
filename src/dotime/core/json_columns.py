"""Build JSON text for a whole Arrow column at once, which is much faster than row by row.

The text has no spaces, and equal values always give equal text. An Arrow null means no value.
"""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import to_json

from dotime.core.ragged import Array, Ragged


def joined(*pieces: pa.Array | str) -> pa.Array:
    """Concatenate the pieces row by row. A row is null if any of its pieces is null."""
    return pc.binary_join_element_wise(*pieces, "")


def json_text(value: Any) -> str:
    return to_json(value, fallback=str).decode()


def json_values(column: pa.Array) -> pa.Array:
    kind = column.type
    if column.null_count == len(column):
        return pa.nulls(len(column), pa.string())
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return column.cast(pa.string())
    if pa.types.is_floating(kind):
        return json_floats(column.to_numpy(zero_copy_only=False))
    if (
        kind == pa.string()
        and not pc.any(pc.match_substring_regex(column, r'["\\\x00-\x1f]')).as_py()
    ):
        return joined('"', column, '"')
    values = column.to_pylist()
    return pa.array([None if value is None else json_text(value) for value in values], pa.string())


def json_floats(values: Array) -> pa.Array:
    """Convert floats to JSON text, with an Arrow null for each value that is not finite."""
    values = values.astype(np.float64, copy=False)
    texts = pa.array(values, mask=~np.isfinite(values)).cast(pa.string())
    # Arrow spells 2.0 as 2, which would come back as an integer. From 1e10 on it has an exponent.
    is_bare = (values == np.floor(values)) & (np.abs(values) < 1e10)
    return pc.if_else(is_bare, joined(texts, ".0"), texts) if is_bare.any() else texts


def json_lists(items: pa.Array, sizes: Array) -> pa.Array:
    """Group consecutive `items` into JSON lists of the given `sizes`."""
    offsets = np.append(0, sizes.cumsum()).astype(np.int32)
    return joined("[", pc.binary_join(pa.ListArray.from_arrays(offsets, items), ","), "]")


def json_indices(lists: Ragged) -> pa.Array:
    """Convert lists of small integers to JSON. A lookup table is faster than formatting each."""
    spellings = pa.array(np.arange(lists.values.max(initial=0) + 1)).cast(pa.string())
    return json_lists(spellings.take(lists.values), lists.sizes)


def json_objects(members: Mapping[str, Any], count: int) -> pa.Array:
    """Build `count` JSON objects from their members.

    A member is a column of JSON, one JSON text for all the objects, or a mapping of nested members.
    Null members and empty nested objects are left out.
    """
    pieces: list[Any] = [pa.repeat("", count)]
    for key, texts in members.items():
        label = f",{json_text(key)}:"
        if isinstance(texts, Mapping):
            inner = json_objects(texts, count)
            pieces.append(pc.if_else(pc.equal(inner, "{}"), "", joined(label, inner)))
        elif isinstance(texts, str):
            pieces.append(label + texts)
        elif texts.null_count == 0:
            pieces += [label, texts]
        elif texts.null_count < count:
            pieces.append(joined(label, texts).fill_null(""))
    return joined("{", pc.ascii_ltrim(joined(*pieces), ","), "}")


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which many short-lived lists would trigger again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
