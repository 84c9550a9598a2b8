"""The types of the JSON in a suite: the manifest, and a shard's two JSON cells."""

from typing import Annotated, Any, Literal, NotRequired, TypeVar

from pydantic import BeforeValidator, Field, StrictInt, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, from_json
from typing_extensions import TypedDict

from dotime.errors import DataError

T = TypeVar("T")
Index = Annotated[StrictInt, Field(ge=0, lt=2**31)]
# A publisher's key, which free-form metadata may use for something else.
IfObject = Annotated[T | None, BeforeValidator(lambda v: v if isinstance(v, dict) else None)]


class ShardEntry(TypedDict):
    file: str
    n_episodes: NotRequired[int]
    md5: NotRequired[str]


class ManifestSection(TypedDict):
    format: Literal[1]
    dtype: Literal["float32", "float64"]
    repairs: NotRequired[list[str]]
    caveats: NotRequired[list[str]]
    description: NotRequired[str]
    doi: NotRequired[str]
    skipped: NotRequired[list[str]]


class ManifestDocument(TypedDict):
    name: str
    version: str
    schema_version: Literal["1", "2"]
    package_version: NotRequired[str]
    seed: NotRequired[int | None]
    n_episodes: NotRequired[int]
    structures: NotRequired[list[str]]
    license: NotRequired[str]
    shards: list[ShardEntry]
    dotime: NotRequired[ManifestSection]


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


class Graph(TypedDict, total=False):
    columns: list[str] | None
    latent: list[str] | None
    hidden: list[Index] | None
    edges: list[tuple[Index, Index, Index]] | None


class Driver(TypedDict, total=False):
    column: Index
    observed: bool
    known_future: bool


class MetadataSection(TypedDict, total=False):
    name: str | None
    variant: str | None
    unit: str
    shared_noise: bool | None  # overrides what the arms show
    drivers: list[Index]
    initial_steps: Index
    obs_columns: list[Index]  # x_obs awaits its repair: where it keeps each column
    repaired: bool


class MetadataCell(TypedDict, total=False):
    query_time_idx: list[StrictInt] | StrictInt | None
    y_obs_latent: list[float | None] | float | None
    window_end_idx: Index | None
    diverged: bool | None
    graph: IfObject[Graph]
    driver: IfObject[Driver]
    dotime: MetadataSection


_intervention = TypeAdapter(InterventionCell).validator
_metadata = TypeAdapter(MetadataCell).validator


def parse_intervention(text: str | None) -> dict[str, Any]:
    try:
        cell: dict[str, Any] = _intervention.validate_json(text or "")
    except ValidationError as error:
        raise DataError(f"intervention_json{describe(error.errors()[0])}") from None
    return cell


def parse_metadata(text: str | None) -> dict[str, Any]:
    """The whole object, once the keys that we read are known to have their types."""
    try:
        metadata: dict[str, Any] = from_json(text or "{}")
        _metadata.validate_python(metadata)
    except ValidationError as error:
        raise DataError(f"metadata_json{describe(error.errors()[0])}") from None
    except ValueError as error:
        raise DataError(f"metadata_json: Invalid JSON: {error}") from None
    return metadata


def describe(error: ErrorDetails) -> str:
    """The place and the cause, as in `.times[3]: Input should be a valid integer`."""
    place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in error["loc"])
    return f"{place}: {error['msg']}"
