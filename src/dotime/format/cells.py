"""The type of a shard's `intervention_json` cell."""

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


_VALIDATOR = TypeAdapter(InterventionCell).validator


def parse_intervention(text: str | None) -> dict[str, Any]:
    try:
        cell: dict[str, Any] = _VALIDATOR.validate_json(text or "")
    except ValidationError as error:
        raise DataError(f"intervention_json{describe_fault(error.errors()[0])}") from None
    return cell
