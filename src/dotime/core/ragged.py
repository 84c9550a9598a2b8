"""Hold arrays of different sizes, flat or padded, so NumPy can work on many episodes at once."""

from collections.abc import Iterable, Sequence, Sized
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float64]


class Ragged:
    """Rows of different lengths in one flat array: row i is `values[offsets[i] : offsets[i + 1]]`.

    A null list becomes an empty row.
    """

    def __init__(self, values: Array, sizes: Array) -> None:
        self.values, self.sizes = values, sizes
        self.offsets = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        self.starts = self.offsets[:-1]

    @classmethod
    def from_lists(cls, lists: Iterable[Any], dtype: Any = np.int64) -> Self:
        rows: list[Sized] = [() if row is None else row for row in lists]
        values = np.array(list(chain.from_iterable(rows)), dtype)  # type: ignore[arg-type]
        return cls(values, np.fromiter(map(len, rows), np.int64, len(rows)))

    @classmethod
    def from_arrow(cls, column: pa.Array) -> Self:
        """Wrap an Arrow list column. Null numbers become NaN and null flags become False.

        Numbers without nulls are not copied.
        """
        offsets = column.offsets.to_numpy()
        values = column.values[offsets[0] : offsets[-1]]
        if values.null_count and pa.types.is_boolean(values.type):
            values = values.fill_null(False)
        return cls(values.to_numpy(zero_copy_only=False), np.diff(offsets).astype(np.int64))

    def to_arrow(self, *, empty_as_null: bool = False, finite_only: bool = False) -> pa.Array:
        values = pa.array(self.values, mask=~np.isfinite(self.values) if finite_only else None)
        nulls = pa.array(self.sizes == 0) if empty_as_null else None
        return pa.ListArray.from_arrays(self.offsets.astype(np.int32), values, mask=nulls)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, row: int) -> Array:
        bounds = self._bounds
        return self.values[bounds[row] : bounds[row + 1]]

    @cached_property
    def _bounds(self) -> list[int]:
        bounds: list[int] = self.offsets.tolist()
        return bounds

    @cached_property
    def rows(self) -> Array:
        """The row of each value."""
        return np.repeat(np.arange(len(self)), self.sizes)

    @cached_property
    def places(self) -> Array:
        """The position of each value in its row."""
        return np.arange(len(self.values)) - self.each(self.starts)

    @cached_property
    def is_blank(self) -> Array:
        """Whether each row holds only zeros and NaN."""
        blank: Array = ~self.any((self.values > 0) | (self.values < 0))
        return blank

    def each(self, per_row: Array) -> Array:
        """Repeat each row's entry of `per_row` once for each of that row's values."""
        return np.repeat(per_row, self.sizes)

    def like(self, values: Array) -> "Ragged":
        """Make a Ragged with the same row sizes and other values."""
        other = Ragged.__new__(Ragged)  # This saves adding up the sizes again.
        other.values, other.sizes = values, self.sizes
        other.offsets, other.starts = self.offsets, self.starts
        return other

    def take(self, rows: Array) -> "Ragged":
        positions = spans(self.starts[rows], self.sizes[rows])
        return positions.like(self.values[positions.values])

    def keep(self, wanted: Array) -> "Ragged":
        """Keep the values for which `wanted` is True, each in its own row."""
        return Ragged(self.values[wanted], np.bincount(self.rows[wanted], minlength=len(self)))

    def at(self, places: "Ragged") -> Array:
        """Pick from each row the values at the positions in the same row of `places`."""
        found: Array = self.values[places.each(self.starts) + places.values]
        return found

    def any(self, flags: Array, first: Array | None = None) -> Array:
        """Say whether each row has a set flag. `first` limits how many of them are checked."""
        sizes = self.sizes if first is None else first
        edges = np.stack([self.starts, self.starts + sizes], axis=1).ravel()
        found: Array = np.logical_or.reduceat(np.append(flags, False), edges)[::2] & (sizes > 0)
        return found

    def contains(self, other: "Ragged") -> Array:
        """Say for each index in `other` whether it occurs in the same row of this Ragged."""
        if not len(self.values):
            return np.zeros(len(other.values), bool)
        # Both are nearly in order already, so this is several times quicker than `np.isin`.
        own, wanted = np.sort(self.rows << 32 | self.values), other.rows << 32 | other.values
        found: Array = own.take(own.searchsorted(wanted), mode="clip") == wanted
        return found

    def tuples(self) -> list[tuple[Any, ...]]:
        values, bounds = tuple(self.values.tolist()), self._bounds
        return list(map(values.__getitem__, map(slice, bounds, bounds[1:])))


def spans(starts: Any, sizes: Array, strides: Any = 1) -> Ragged:
    """Make ranges: row i has `sizes[i]` numbers from `starts[i]`, `strides[i]` apart."""
    counting = Ragged(np.empty(sizes.sum(), np.int8), sizes)
    first, step = (counting.each(x) if np.ndim(x) else x for x in (starts, strides))
    return counting.like(first + counting.places * step)


def least_in_group(values: Array, groups: Array) -> Array:
    """For each value, find the least in its group. Groups are numbered from 0."""
    least = np.full(groups.max(initial=0) + 1, values.max(initial=0))
    np.minimum.at(least, groups, values)
    found: Array = least[groups]
    return found


def padded(grids: Sequence[Array], shape: tuple[int, int, int], dtype: Any) -> Array:
    if all(grid.shape == shape[1:] for grid in grids):
        return np.array(grids, dtype)
    batch = np.zeros(shape, dtype)
    for slot, grid in zip(batch, grids, strict=True):
        length, width = grid.shape
        slot[:length, :width] = grid
    return batch


def padded_lists(lists: Ragged, min_width: int = 0) -> Array:
    batch = np.zeros((len(lists), lists.sizes.max(initial=min_width)), lists.values.dtype)
    batch[lists.rows, lists.places] = lists.values
    return batch


def flags(indices: Ragged, width: int) -> Array:
    """Make a boolean array of shape (episodes, width) that is True at each episode's indices."""
    marked = np.zeros((len(indices), width), bool)
    marked[indices.rows, indices.values] = True
    return marked


def in_bands(length: int, *bands: tuple[Array, Array]) -> Array:
    """Make a mask of shape (episodes, length, variables) from consecutive bands of steps.

    A band is a pair: the step at which it ends in each episode, and a mask of the variables that
    are True in it. Everything after the last band is False.
    """
    ends, patterns = zip(*bands, strict=True)
    n_episodes, width = patterns[0].shape
    heights = np.diff(np.stack(ends, axis=1), prepend=0, append=length)
    rows = np.stack([*patterns, np.zeros_like(patterns[0])], axis=1).reshape(-1, width)
    return rows.repeat(heights.ravel(), axis=0).reshape(n_episodes, length, width)
