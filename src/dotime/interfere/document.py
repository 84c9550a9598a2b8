"""Parse and check one Interfere file, and convert between its segments and two arms.

A file has four segments: the initial condition, the training data, the forecast without the
intervention, and the response to it. Consecutive segments can both have a row for the time at which
they meet. The arms keep the later row, and the earlier one is saved in the layout as "displaced".
"""

import codecs
import reprlib
from collections.abc import Mapping
from itertools import chain
from typing import IO, Annotated, Any, NamedTuple, NotRequired

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import (
    BeforeValidator,
    FailFast,
    SkipValidation,
    StrictInt,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import from_json, to_json
from typing_extensions import TypedDict

from dotime.core.json_columns import collector_paused
from dotime.core.ragged import Floats
from dotime.errors import DataError, describe_pydantic_error

# Parsed JSON takes up to 40 times its text. These keep any one file under 1 GB of memory.
MAX_FILE_BYTES = 64 << 20
MAX_VALUES = 2_000_000
MAX_CONTAINERS = 500_000
MAX_OTHER_BYTES = 4 << 20  # of all keys but the times and states
MAX_NESTING = 100

# pyarrow checks these as it converts them, in half the time.
Times = SkipValidation[list[float]]
States = SkipValidation[list[list[float]]]
# Some JSON writers have only floats.
ColumnIndex = Annotated[
    StrictInt, BeforeValidator(lambda v: int(v) if isinstance(v, float) and v.is_integer() else v)
]
ColumnIndices = Annotated[list[ColumnIndex], FailFast()]


class InterfereDocument(TypedDict):
    metadata: NotRequired[Any]
    model_description: NotRequired[Any]
    initial_condition_times: Times
    initial_condition_states: States
    train_times: Times
    train_states: States
    train_exog_idxs: ColumnIndices
    forecast_times: Times
    forecast_states: States
    forecast_exog_idxs: ColumnIndices
    causal_resp_times: Times
    causal_resp_states: States
    causal_resp_exog_idxs: ColumnIndices
    target_idx: NotRequired[ColumnIndex | None]


_keys = TypeAdapter(InterfereDocument)


def read_document(file: IO[bytes], size: int) -> dict[str, Any]:
    """Parse a file, with arrays for its times and states. Errors name the key and the cause."""
    _check_size(size)
    content = file.read(size or MAX_FILE_BYTES + 1)  # a pipe has no size
    _check_size(len(content))
    _check_counts(content)
    with collector_paused():
        document = _parse(content.removeprefix(codecs.BOM_UTF8))
    _check_shapes(document)
    _check_times(document)
    _check_indices(document)
    return document


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise DataError(
            f"{size / 2**20:,.1f} MiB is over the limit of {MAX_FILE_BYTES >> 20} MiB for one file"
        )


def _check_counts(content: bytes) -> None:
    """Estimate the counts from the punctuation, even inside text, before parsing the file."""
    characters = np.frombuffer(content, np.uint8)
    for what, marks, limit in (
        ("rows, lists and objects", b"[{", MAX_CONTAINERS),
        ("values", b",", MAX_VALUES),
    ):
        if len(content) <= limit:
            continue
        count = sum(np.count_nonzero(characters == mark) for mark in marks)
        if count > limit:
            raise DataError(f"about {count:,} {what} are over the limit of {limit:,} for one file")


def _parse(content: bytes) -> dict[str, Any]:
    try:
        document: dict[str, Any] = from_json(content)
        document.update(_keys.validate_python(document))
    except ValidationError as error:
        causes = (describe_pydantic_error(fault).lstrip(".: ") for fault in error.errors()[:5])
        raise DataError("; ".join(causes).replace("Field required", "the key is missing")) from None
    except ValueError as error:
        raise DataError(f"not valid JSON in UTF-8: {error}") from None
    for key, value in document.items():
        if key in ARRAY_KEYS:
            document[key] = _to_array(key, value, may_hold_long_text=len(content) > MAX_OTHER_BYTES)
        elif _nested_deeper(value, MAX_NESTING):
            raise DataError(f"{key:.40}: nested deeper than the limit of {MAX_NESTING} levels")
    other = {key: value for key, value in document.items() if key not in ARRAY_KEYS}
    if len(to_json(other)) > MAX_OTHER_BYTES:
        raise DataError(
            f"the keys besides times and states are over the limit of {MAX_OTHER_BYTES >> 20} MiB"
        )
    return document


def _to_array(key: str, values: Any, *, may_hold_long_text: bool) -> NDArray[Any]:
    is_table = key.endswith("_states")
    lists = values if is_table else [values]
    # pyarrow would quote all of a stray text in its error, at many times the text's size.
    if not isinstance(values, list) or set(map(type, lists)) - {list}:
        raise DataError(_first_fault(key, values))
    if may_hold_long_text and set(map(type, chain.from_iterable(lists))) - {int, float}:
        raise DataError(_first_fault(key, values))
    try:
        rows = pa.array(lists, pa.list_(pa.float64()))
    except (pa.ArrowException, TypeError, OverflowError):
        raise DataError(_first_fault(key, values)) from None
    cells, offsets = rows.values.to_numpy(zero_copy_only=False), rows.offsets.to_numpy()
    # pyarrow lets null through as NaN, and true and false as 1 and 0.
    sound = not rows.values.null_count
    doubtful = np.flatnonzero((cells == 0) | (cells == 1))
    if sound and len(doubtful):
        at = np.unique(offsets.searchsorted(doubtful, "right") - 1).tolist()
        sound = bool not in map(type, chain.from_iterable(lists[row] for row in at))
    if not sound:
        raise DataError(_first_fault(key, values))
    if not is_table:
        whole = values and type(values[0]) is int and set(map(type, values)) == {int}
        return np.array(cells, dtype=np.int64 if whole else np.float64)
    widths = np.diff(offsets)
    ragged = np.flatnonzero(widths != widths[:1])
    if len(ragged):
        row = ragged[0]
        raise DataError(
            f"{key}: ragged rows: row {row} has {widths[row]} values, row 0 {widths[0]}"
        )
    return np.array(cells).reshape(len(rows), widths[0] if len(rows) else 0)


def _first_fault(key: str, values: Any) -> str:
    if not isinstance(values, list):
        return f"{key}: expected a list, found {reprlib.repr(values)}"
    rows = values if key.endswith("_states") else [values]
    for number, row in enumerate(rows):
        place = f"{key}[{number}]" if rows is values else key
        if not isinstance(row, list):
            return f"{place}: expected a row of numbers, found {reprlib.repr(row)}"
        for column, cell in enumerate(row):
            if type(cell) not in (int, float):
                shown = to_json(cell)[:40].decode(errors="ignore")
                return f"{place}[{column}]: {shown} is not a number"
            if type(cell) is int and abs(cell) > 2**53:
                return f"{place}[{column}]: {cell!s:.40} is too large an integer for float64"
    return f"{key}: not a list of numbers"


def _nested_deeper(value: Any, levels: int) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return False
    return levels == 0 or any(_nested_deeper(child, levels - 1) for child in value)


def _check_shapes(document: dict[str, Any]) -> None:
    n_vars = document["train_states"].shape[1]
    for segment in SEGMENTS:
        key, times = f"{segment}_states", document[f"{segment}_times"]
        states = document[key]
        if len(states) != len(times):
            raise DataError(f"{key}: {len(states)} rows, but {segment}_times has {len(times)}")
        if segment != "initial_condition" and (len(states) < 2 or not n_vars):
            raise DataError(f"{key}: needs at least two rows and one column")
    for segment in SEGMENTS:
        key = f"{segment}_states"
        if len(document[key]) and document[key].shape[1] != n_vars:
            width = document[key].shape[1]
            raise DataError(f"{key}: {width} columns, but train_states has {n_vars}")
        document[key] = document[key].reshape(-1, n_vars)


def _check_times(document: dict[str, Any]) -> None:
    earlier = np.empty(0)
    for key in (f"{segment}_times" for segment in SEGMENTS[:-1]):
        times = document[key]
        if not np.isfinite(times).all():
            raise DataError(f"{key}: holds a time that is not finite")
        stalls = np.flatnonzero(np.diff(times) <= 0)
        if len(stalls):
            i = stalls[0] + 1
            raise DataError(f"{key}[{i}]: times out of order: {times[i]} follows {times[i - 1]}")
        kept = earlier[:-1] if share_a_time(earlier, times) else earlier
        if len(kept) and times[0] <= kept[-1]:
            raise DataError(f"{key}[0]: times out of order: {times[0]} follows {earlier[-1]}")
        earlier = times
    if not np.array_equal(document["causal_resp_times"], earlier):
        lengths = f"{len(document['causal_resp_times'])} and {len(earlier)} times"
        raise DataError(f"causal_resp_times: differs from forecast_times ({lengths})")


def _check_indices(document: dict[str, Any]) -> None:
    n_vars, target = document["train_states"].shape[1], document.get("target_idx")
    lists = {f"{segment}_exog_idxs": document[f"{segment}_exog_idxs"] for segment in SEGMENTS[1:]}
    for key, indices in {**lists, "target_idx": [] if target is None else [target]}.items():
        for index in indices:
            if not 0 <= index < n_vars:
                raise DataError(f"{key}: index {index} is out of range for {n_vars} columns")
        if len(set(indices)) < len(indices):
            raise DataError(f"{key}: {indices} repeats an index")
    if not set(lists["forecast_exog_idxs"]) < set(lists["causal_resp_exog_idxs"]):
        raise DataError("causal_resp_exog_idxs: must hold forecast_exog_idxs and at least one more")


HISTORY = ("initial_condition", "train")
SEGMENTS = (*HISTORY, "forecast", "causal_resp")
ARRAY_KEYS = tuple(f"{segment}_{part}" for segment in SEGMENTS for part in ("times", "states"))


class Arms(NamedTuple):
    times: Floats
    x_obs: Floats
    x_int: Floats
    layout: dict[str, Any]  # everything else in the file, as JSON values


def share_a_time(earlier: NDArray[Any], later: NDArray[Any]) -> bool:
    """Return whether `later` starts at the time that `earlier` ends, allowing for rounding."""
    if len(earlier) == 0:
        return False
    step = later[1] - later[0] if len(later) > 1 else 0
    return bool(abs(later[0] - earlier[-1]) <= 1e-6 * step)


def join_segments(document: Mapping[str, Any]) -> Arms:
    """Join a file's segments into two arms, and record the layout that `split_segments` needs."""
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
