"""The type of a shard's `intervention_json` cell."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from dotime.errors import DataError, describe_fault


class Scalar(TypedDict):
    kind: Literal["scalar"]
    data: float


class Tensor(TypedDict):
    kind: Literal["tensor"]
    data: Any


class Profile(TypedDict):
    kind: Literal["profile"]
    name: Literal[
        "StepIntervention", "RampIntervention", "SineIntervention", "TrajectoryIntervention"
    ]
    params: dict[str, Any]


class InterventionCell(TypedDict):
    targets: list[StrictInt]
    times: list[StrictInt]
    intervention_type: Literal["hard", "soft", "time_varying"]
    values: Annotated[Scalar | Tensor | Profile, Field(discriminator="kind")]


_parse: Callable[[str], dict[str, Any]] = TypeAdapter(InterventionCell).validator.validate_json
_COUNTING = ", ".join(map(str, range(1000)))
_PLACES = {number[0]: number.start() for number in re.finditer("[0-9]+", _COUNTING)}


def parse_intervention(text: str | None) -> dict[str, Any]:
    """The cell. Its `times` may be a range."""
    # Most of a published cell is a window, step by step, and parsing that slows a first open.
    before, key, rest = (text or "").partition('"times": [')
    times, bracket, after = rest.partition("]")
    if before.count("{") == 1 and (window := _window(times)):
        try:
            cell = _parse(before + key + bracket + after)
            if not cell["times"]:
                cell["times"] = window
                return cell
        except ValidationError:
            pass  # reported below, with its place in the whole text
    try:
        return _parse(text or "")
    except ValidationError as error:
        raise DataError(f"intervention_json{describe_fault(error.errors()[0])}") from None


def _window(times: str) -> range | None:
    """The range that a text such as "7, 8, 9" spells out, if it does."""
    first, last = times.partition(",")[0], times.rpartition(" ")[2]
    is_near = first in _PLACES and last in _PLACES
    if is_near and _COUNTING[_PLACES[first] : _PLACES[last] + len(last)] == times:
        return range(int(first), int(last) + 1)
    return None
