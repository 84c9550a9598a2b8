"""Finds units that are named by the same whole number in several parts of a build.

A simulator that counts its patients from 0 in every part does not mean them to be the same
patients. If they were merged, splits and confidence intervals would count far too few units.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from dotime.core.ragged import Array


def numbered_units(decoded: Iterable[pa.Table]) -> pa.Array:
    """Return the distinct unit names in these rows that are whole numbers."""
    chunks = [chunk for rows in decoded for chunk in rows["unit"].chunks]
    names = pc.unique(pa.chunked_array(chunks, pa.string())).drop_null()
    return names.filter(pc.match_substring_regex(names, r"^-?\d+(\.0+)?$"))


def unit_digests(names: pa.Array) -> Array:
    texts = names.cast(pa.binary()).to_numpy(zero_copy_only=False)
    return np.fromiter(map(xxh3_64_intdigest, texts), np.uint64, len(texts))


class SeenUnits:
    """A set of names that takes 8 bytes for each, where a Python set would take about 100."""

    def __init__(self) -> None:
        # Each is sorted and over twice as long as the next, so there are only a few to search.
        self._digests: list[Array] = []

    def add(self, names: pa.Array) -> str | None:
        """Add the names. If one of them was added before, return it instead."""
        if not len(names):
            return None
        digests = unit_digests(names)
        for seen in self._digests:
            is_seen = seen.take(seen.searchsorted(digests), mode="clip") == digests
            if is_seen.any():
                return str(names[int(is_seen.argmax())])
        while self._digests and len(self._digests[-1]) <= 2 * len(digests):
            digests = np.concatenate([self._digests.pop(), digests])
        digests.sort()
        self._digests.append(digests)
        return None


def parts_that_share(digests_by_part: Mapping[int, Array]) -> set[int]:
    """Return the parts that share a unit with another part."""
    every = np.concatenate([np.empty(0, np.uint64), *digests_by_part.values()])
    every.sort()
    shared = pa.array(np.unique(every[1:][every[1:] == every[:-1]]))
    joined = pa.chunked_array(list(digests_by_part.values()), pa.uint64())
    is_shared = pc.is_in(joined, shared).to_numpy()
    sizes = [len(digests) for digests in digests_by_part.values()]
    return set(np.unique(np.repeat(list(digests_by_part), sizes)[is_shared]).tolist())
