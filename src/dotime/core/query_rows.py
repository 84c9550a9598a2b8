"""Convert between a query's `query_time` and its row in the episode.

Suites encode the time in one of four ways, and the value alone does not say which.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dotime.core.numbers import to_numpy
from dotime.core.ragged import Array, Ragged
from dotime.errors import DataError, UsageError

ENCODINGS = ("step", "index/T", "index/(T-1)", "time/span")
SPAN_TOLERANCE = 1e-6  # the fractions were rounded to float32


class EpisodeQueries(NamedTuple):
    """One episode's queries, with the data that can confirm their rows."""

    query_time: list[float]
    query_target: list[int]
    y_true: list[float]
    x_int: NDArray[Any]
    obs_times: NDArray[Any] | None

    def rows(self, encoding: str) -> list[int] | None:
        """Decode the rows with `encoding`. Return None if a time does not fall on a row."""
        length = len(self.x_int)
        if encoding == "time/span" and self.obs_times is not None and length > 1:
            return _rows_on_clock(np.array(self.query_time), self.obs_times)
        rows = rows_on_grid(np.array(self.query_time), length, encoding)
        return None if (rows < 0).any() else rows.tolist()

    def confirms(self, rows: list[int]) -> bool:
        try:
            found = self.x_int[rows, self.query_target]
            return np.allclose(found, self.y_true, rtol=1e-6, atol=0, equal_nan=True)
        except (IndexError, ValueError):
            return False  # a malformed episode, which its decoding reports


def rows_on_grid(times: NDArray[Any], length: Any, encoding: str) -> NDArray[np.int64]:
    """Find the row of each time, for an episode without a clock. It is -1 if no row fits."""
    scale = _rows_per_unit(encoding, length)
    with np.errstate(all="ignore"):
        positions = times * scale
        rows = np.rint(positions)
        slack = np.maximum(1e-3, scale * 2e-7)  # the fractions were rounded to float32
        fits = (np.abs(positions - rows) <= slack) & (rows >= 0) & (rows < length)
    return np.where(fits, rows, -1).astype(np.int64)


def encoded(rows: NDArray[Any], clock: NDArray[Any], encoding: str) -> NDArray[np.float64]:
    """Encode rows as `query_time` values. `clock` has the time of every row."""
    if encoding == "time/span":
        elapsed = clock - clock[0]
        return np.asarray(elapsed[rows] / (elapsed[-1] or 1), np.float64)
    return np.asarray(rows / (_rows_per_unit(encoding, len(clock)) or 1), np.float64)


def _rows_per_unit(encoding: str, length: Any) -> Any:
    return {"step": 1, "index/T": length}.get(encoding, length - 1)


def _rows_on_clock(fractions: NDArray[Any], times: NDArray[Any]) -> list[int] | None:
    """Find the rows at these fractions of the time span, or None if one falls between rows."""
    elapsed = times - times[0]
    clock = elapsed / elapsed[-1] if elapsed[-1] > 0 else np.zeros(len(times))
    after = np.searchsorted(clock, fractions).clip(max=len(clock) - 1)
    before = (after - 1).clip(min=0)
    rows = np.where(fractions - clock[before] <= clock[after] - fractions, before, after)
    return rows.tolist() if (np.abs(clock[rows] - fractions) <= SPAN_TOLERANCE).all() else None


def infer_encoding(episodes: Iterable[EpisodeQueries]) -> str:
    """Infer the encoding that fits the episodes, reading only as many of them as it takes."""
    on_grid, confirmed = set(ENCODINGS), set(ENCODINGS)
    differing: set[frozenset[str]] = set()

    def agree(encodings: set[str]) -> bool:
        return bool(encodings) and not any(pair <= encodings for pair in differing)

    for queries in episodes:
        readings = {name: queries.rows(name) for name in on_grid}
        rows = {name: found for name, found in readings.items() if found is not None}
        if not rows:
            break  # This episode is malformed, which decoding reports later.
        on_grid = set(rows)
        confirmed = {name for name in confirmed & on_grid if queries.confirms(rows[name])}
        differing |= {frozenset((a, b)) for a in rows for b in rows if rows[a] != rows[b]}
        if len(on_grid) == 1:
            break
    for candidates in (on_grid, confirmed):
        if agree(candidates):
            return max(candidates, key=ENCODINGS.index)
    raise DataError(
        f"query_time could mean {' or '.join(sorted(confirmed or on_grid))}, and y_true does not "
        "tell which; record each query's row in metadata['query_time_idx']"
    )


def query_rows(queries: EpisodeQueries, encoding: str | None = None) -> list[int]:
    """Find the rows of one episode's queries. Without `encoding`, infer it from the data."""
    rows = queries.rows(encoding or infer_encoding([queries]))
    if rows is None:
        read_as = f", read as {encoding}," if encoding else ""
        raise DataError(
            f"query_time {queries.query_time}{read_as} is outside the trajectory "
            f"or between two of its {len(queries.x_int)} rows"
        )
    return rows


def query_time_to_index(
    query_time: ArrayLike, length: int, encoding: str | None = None, times: ArrayLike | None = None
) -> list[int]:
    """Convert encoded query times to row numbers, as the reference loader does.

    An episode of a suite has its rows already, in `query_time_idx`.

    Args:
        query_time: Each query's encoded time, as numbers, an array or a tensor.
        length: The number of rows of the trajectory.
        encoding: One of `QUERY_TIME_ENCODINGS`; a published suite's is in
            `suite.meta.query_time_encoding`. None takes values up to 1 as "index/T" and others
            as steps, which is wrong for the continuous suites.
        times: Each row's time, which "time/span" needs.

    Returns:
        A row for each query. One past either end becomes the first or the last row.

    Raises:
        UsageError: An argument is wrong, or a query falls between two rows. It is a ValueError.

    Example:
        >>> query_time_to_index([0.25, 1.0], 5, "index/(T-1)")
        [1, 4]
    """
    if length < 1:
        raise UsageError(f"length must be 1 or more, not {length}")
    if encoding not in (None, *ENCODINGS):
        raise UsageError(f"unknown encoding {encoding!r}; choose from {', '.join(ENCODINGS)}")
    values = to_numpy(query_time).astype(np.float64).ravel()
    if not np.isfinite(values).all():
        raise UsageError(f"query_time {values} holds a number that is not finite")
    if encoding == "time/span":
        clock = to_numpy([] if times is None else times)
        if clock.size != length:
            raise UsageError(f"the encoding 'time/span' needs `times`, {length} of them")
        rows = _rows_on_clock(values, clock.astype(np.float64).ravel())
    elif encoding is None:
        rows = np.where(values <= 1, np.rint(values * length), np.floor(values)).tolist()
    else:
        positions = values * _rows_per_unit(encoding, length)
        on_rows = np.abs(positions - np.rint(positions)) <= max(1e-3, length * 1e-6)
        rows = np.rint(positions).tolist() if on_rows.all() else None
    if rows is None:
        raise UsageError(
            f"query_time {values}, read as {encoding}, is between two of {length} rows"
        )
    return [int(min(max(row, 0), length - 1)) for row in rows]


def self_queries(
    asked: Ragged, steps: Ragged, treated: Ragged, drivers: Ragged, history_rows: Array
) -> Array:
    """Flag the queries whose answer is among a model's inputs: a dose, a driver or the history.

    With no intervention the history ends before the first query, so `history_rows` may be 0.
    """
    is_in_history = steps.values < steps.each(history_rows)
    found: Array = treated.contains(asked) | drivers.contains(asked) | is_in_history
    return found


def asks_only_self_queries(
    asked: Any, steps: Any, treated: Sequence[int], drivers: Sequence[int], history_rows: int
) -> bool:
    """Return whether one episode has queries, and all of them are self-queries."""
    lists = [np.ravel(to_numpy(asked)), np.ravel(to_numpy(steps)), treated, drivers]
    asked, steps, known, given = (Ragged.from_lists([one]) for one in lists)
    found = self_queries(asked, steps, known, given, np.array([history_rows]))
    return bool(len(found) and found.all())
