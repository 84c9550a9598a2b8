"""Joining an Interfere file's segments into two arms, and splitting them again without loss.

Each segment starts at the time at which the one before ended, often with other states. The
later row stands in the arms; the displaced one is kept in the layout.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

HISTORY = ("initial_condition", "train")
SEGMENTS = (*HISTORY, "forecast", "causal_resp")
ARRAY_KEYS = tuple(f"{segment}_{part}" for segment in SEGMENTS for part in ("times", "states"))


class Arms(NamedTuple):
    times: Floats
    x_obs: Floats
    x_int: Floats
    layout: dict[str, Any]  # all else that the file holds, as JSON values


def share_a_time(earlier: NDArray[Any], later: NDArray[Any]) -> bool:
    """Whether `later` starts where `earlier` ends, give or take rounding."""
    if len(earlier) == 0:
        return False
    step = later[1] - later[0] if len(later) > 1 else 0
    return bool(abs(later[0] - earlier[-1]) <= 1e-6 * step)


def join_segments(document: Mapping[str, Any]) -> Arms:
    rows, displaced = {}, {}
    for segment, following in zip(HISTORY, SEGMENTS[1:], strict=False):
        times, states = document[f"{segment}_times"], document[f"{segment}_states"]
        seam = share_a_time(times, document[f"{following}_times"])
        rows[segment] = len(times) - seam
        if seam:
            displaced[segment] = {"time": times[-1].item(), "states": states[-1].tolist()}

    def joined(part: str, future: str) -> Floats:
        history = [document[f"{segment}_{part}"][: rows[segment]] for segment in HISTORY]
        return np.concatenate([*history, document[f"{future}_{part}"]], dtype=np.float64)

    layout = {
        # An array's key is kept without its value, so that the keys come back in their order.
        "document": {key: None if key in ARRAY_KEYS else value for key, value in document.items()},
        "integers": [key for key in ARRAY_KEYS if document[key].dtype.kind == "i"],
        "rows": rows,
        "displaced": displaced,
    }
    times = joined("times", "forecast")
    return Arms(times, joined("states", "forecast"), joined("states", "causal_resp"), layout)


def split_segments(
    layout: Mapping[str, Any], times: Floats, x_obs: Floats, x_int: Floats
) -> dict[str, Any]:
    initial, onset = np.cumsum([layout["rows"][segment] for segment in HISTORY])
    spans = (slice(initial), slice(initial, onset), slice(onset, None), slice(onset, None))
    document = dict(layout["document"])
    for segment, span, arm in zip(SEGMENTS, spans, (x_obs, x_obs, x_obs, x_int), strict=True):
        last = layout["displaced"].get(segment)
        for key, kept, field in (
            (f"{segment}_times", times[span], "time"),
            (f"{segment}_states", arm[span], "states"),
        ):
            whole = kept if last is None else np.concatenate([kept, [last[field]]])
            document[key] = whole.astype(np.int64 if key in layout["integers"] else np.float64)
    return document
