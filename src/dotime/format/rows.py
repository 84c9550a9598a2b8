"""Parse a batch of a shard's rows into NumPy columns, and check that each row is well formed."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
import pyarrow as pa
from pydantic import Field, StrictInt, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from dotime.core.metadata import parse_metadata, read_facts
from dotime.core.query_rows import EpisodeQueries
from dotime.core.ragged import Array, Ragged
from dotime.errors import DataError, describe_pydantic_error
from dotime.format.manifest import STRUCTURE_ALIASES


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


def parse_intervention(text: str | None) -> dict[str, Any]:
    try:
        return _parse(text or "")
    except ValidationError as error:
        raise DataError(f"intervention_json{describe_pydantic_error(error.errors()[0])}") from None


T = TypeVar("T")


class RowError(DataError):
    """An error in one row of a batch. The caller adds the file and the episode to the message."""

    def __init__(self, row: int, cause: object) -> None:
        super().__init__(str(cause))
        self.row = row


def refuse(is_bad: Array, cause: Callable[[int], str]) -> None:
    """Raise RowError for the first row that `is_bad` marks."""
    if is_bad.any():
        row = int(is_bad.argmax())
        raise RowError(row, cause(row))


def check_range(what: str, indices: Ragged, sizes: Array, unit: str) -> None:
    outside = (indices.values < 0) | (indices.values >= indices.each(sizes))
    if outside.any():
        stray, row = indices.values[outside.argmax()], indices.rows[outside.argmax()]
        raise RowError(row, f"{what} {stray} is outside the trajectory's {sizes[row]} {unit}")


def map_rows(read: Callable[[Any], T], cells: Iterable[Any]) -> list[T]:
    """Apply `read` to each cell, and turn its DataError into a RowError for that row."""
    found: list[T] = []
    try:
        found.extend(map(read, cells))
    except DataError as error:
        raise RowError(len(found), error) from None
    return found


def _texts(column: pa.Array) -> list[Any]:
    texts: list[Any] = column.to_numpy(zero_copy_only=False).tolist()  # faster than to_pylist
    return texts


class ParsedRows:
    """The parsed columns of a batch that has the schema `shards.SCHEMA`.

    Rows with the same metadata text share one parsed copy of it.
    """

    def __init__(self, batch: pa.RecordBatch) -> None:
        self.batch = batch
        self.length, self.n_vars, self.tier, self.scm_id = (
            batch[name].fill_null(absent).to_numpy()
            for name, absent in (("length", 0), ("n_vars", 0), ("tier", 0), ("scm_id", -1))
        )
        self.x_obs, self.x_int, self.obs_times, self.obs_mask = (
            Ragged.from_arrow(batch[name]) for name in ("x_obs", "x_int", "obs_times", "obs_mask")
        )
        self.query_var, self.query_time, self.y_true = (
            Ragged.from_arrow(batch[name]) for name in ("query_target", "query_time", "y_true")
        )
        self._check_shapes()
        self._check_queries()
        structures = batch["structure"].fill_null("").dictionary_encode()
        names = [
            STRUCTURE_ALIASES.get(name, name) or None for name in structures.dictionary.to_pylist()
        ]
        self.structure: list[str | None] = np.array(names, object)[structures.indices].tolist()
        self.interventions = map_rows(parse_intervention, _texts(batch["intervention_json"]))
        self._parse_metadata()

    def _parse_metadata(self) -> None:
        texts = self.batch["metadata_json"].fill_null("").dictionary_encode()
        self.metadata_kinds: Array = texts.indices.to_numpy()  # equal for rows with equal text
        try:
            metadata = map_rows(parse_metadata, _texts(texts.dictionary))
            facts = map_rows(lambda one: read_facts(one, stored=True), metadata)
        except RowError as error:
            raise RowError(int(np.argmax(self.metadata_kinds == error.row)), error) from None
        kinds = self.metadata_kinds.tolist()
        self.metadata = [metadata[kind] for kind in kinds]
        self.facts = [facts[kind] for kind in kinds]

    def __len__(self) -> int:
        return len(self.batch)

    def queries(self, row: int) -> EpisodeQueries:
        return EpisodeQueries(
            self.query_time[row].tolist(),
            self.query_var[row].tolist(),
            self.y_true[row].tolist(),
            self.x_int[row].reshape(self.length[row], -1),
            self.obs_times[row] if self.obs_times.sizes[row] else None,
        )

    def _check_shapes(self) -> None:
        length, n_vars = self.length, self.n_vars
        refuse(
            (length <= 0) | (n_vars <= 0),
            lambda i: f"length {length[i]} and n_vars {n_vars[i]} must both be positive",
        )
        self._check_size("obs_times", self.obs_times, length)
        times = self.obs_times.values
        stalls = np.append(False, times[1:] <= times[:-1])[: len(times)] & (
            self.obs_times.places > 0
        )
        refuse(
            self.obs_times.any(stalls | ~np.isfinite(times)),
            lambda _: "obs_times are not finite and strictly increasing",
        )
        for name in ("x_obs", "x_int", "obs_mask"):
            self._check_size(name, getattr(self, name), length, n_vars)

    def _check_size(self, name: str, column: Ragged, *shape: Array) -> None:
        # floats cannot overflow
        is_wrong = column.sizes != np.prod(shape, axis=0, dtype=np.float64)
        if name.startswith("obs_"):
            is_wrong &= self.batch[name].is_valid().to_numpy(zero_copy_only=False)
        refuse(
            is_wrong,
            lambda i: (
                f"{name} has {column.sizes[i]} values, "
                f"but its shape needs {' x '.join(str(axis[i]) for axis in shape)}"
            ),
        )

    def _check_queries(self) -> None:
        for name in ("query_target", "query_time", "y_true"):
            column = self.batch[name]
            if column.null_count or column.flatten().null_count:
                refuse(
                    np.array([cell is None or None in cell for cell in column.to_pylist()]),
                    lambda _: "query_target, query_time or y_true holds a null",
                )
        targets, times, answers = self.query_var.sizes, self.query_time.sizes, self.y_true.sizes
        refuse(
            (targets != times) | (targets != answers),
            lambda i: (
                f"query_target, query_time and y_true have {targets[i]}, {times[i]} "
                f"and {answers[i]} entries; they must agree"
            ),
        )
        check_range("query_target", self.query_var, self.n_vars, "variables")
