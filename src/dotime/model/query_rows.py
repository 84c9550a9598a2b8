"""Which row a `query_time` means. Suites encode it in four ways, and the value does not say."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dotime.errors import DataError

ENCODINGS = ("step", "index/T", "index/(T-1)", "time/span")


class Queries(NamedTuple):
    """One episode's queries, with the data that can confirm their rows."""

    query_time: list[float]
    query_target: list[int]
    y_true: list[float]
    x_int: NDArray[Any]
    obs_times: NDArray[Any] | None

    def rows(self, encoding: str) -> list[int] | None:
        """The rows under `encoding`, or None if one falls between rows or outside them."""
        length = len(self.x_int)
        if encoding == "time/span" and self.obs_times is not None and length > 1:
            elapsed = self.obs_times - self.obs_times[0]
            distance = np.abs(elapsed / elapsed[-1] - np.array(self.query_time)[:, None])
            return distance.argmin(1).tolist() if (distance.min(1) <= 1e-6).all() else None
        scale = {"step": 1, "index/T": length}.get(encoding, length - 1)
        slack = max(1e-3, scale * 2e-7)  # the fractions were rounded to float32
        rows = []
        for time in self.query_time:
            position = time * scale
            if not -0.5 < position < length - 0.5 or abs(position - round(position)) > slack:
                return None
            rows.append(round(position))
        return rows

    def confirms(self, rows: list[int]) -> bool:
        try:
            found = self.x_int[rows, self.query_target]
            return np.allclose(found, self.y_true, rtol=1e-6, atol=0, equal_nan=True)
        except (IndexError, ValueError):
            return False  # a malformed episode, which its decoding reports


def settle_encoding(episodes: Iterable[Queries]) -> str:
    """The one encoding that fits, reading no more episodes than it takes to tell."""
    on_grid, confirmed = set(ENCODINGS), set(ENCODINGS)
    differing: set[frozenset[str]] = set()

    def agree(encodings: set[str]) -> bool:
        return bool(encodings) and not any(pair <= encodings for pair in differing)

    for queries in episodes:
        rows = {name: found for name in on_grid if (found := queries.rows(name)) is not None}
        if not rows:
            break  # a fault of this episode, which its decoding reports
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


def query_rows(queries: Queries, encoding: str | None = None) -> list[int]:
    """The rows of one episode's queries, under `encoding` or the one that its data settles."""
    rows = queries.rows(encoding or settle_encoding([queries]))
    if rows is None:
        read_as = f", read as {encoding}," if encoding else ""
        raise DataError(
            f"query_time {queries.query_time}{read_as} is outside the trajectory "
            f"or between two of its {len(queries.x_int)} rows"
        )
    return rows
