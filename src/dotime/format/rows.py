"""A shard's rows one by one, each checked against its own shape."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dotime.core.query_rows import Queries
from dotime.errors import DataError
from dotime.format.cells import parse_intervention, parse_metadata
from dotime.format.manifest import STRUCTURE_ALIASES
from dotime.format.shards import Lists

_PLAIN = (
    "scm_id",
    "structure",
    "tier",
    "n_vars",
    "length",
    "intervention_json",
    "query_target",
    "query_time",
    "y_true",
    "metadata_json",
)


@dataclass(slots=True)
class Row:
    scm_id: int | None
    structure: str | None
    tier: int | None
    x_obs: NDArray[np.float64]
    x_int: NDArray[np.float64]
    intervention: dict[str, Any]
    query_target: list[int]
    query_time: list[float]
    y_true: list[float]
    metadata: dict[str, Any]
    obs_times: NDArray[np.float64] | None
    obs_mask: NDArray[np.bool_] | None

    @property
    def queries(self) -> Queries:
        return Queries(self.query_time, self.query_target, self.y_true, self.x_int, self.obs_times)


def parse_rows(batch: pa.RecordBatch) -> Iterator[Row]:
    """Raises DataError with the cause alone: the caller knows the file and the episode."""
    obs, treated, clocks, masks = (
        Lists(batch[name]) for name in ("x_obs", "x_int", "obs_times", "obs_mask")
    )
    for i, cells in enumerate(zip(*(batch[name].to_pylist() for name in _PLAIN), strict=True)):
        scm_id, structure, tier, n_vars, length, intervention, targets, times, y_true, meta = cells
        if not (n_vars and length and n_vars > 0 and length > 0):
            raise DataError(f"length {length} and n_vars {n_vars} must both be positive")
        shape = (length, n_vars)
        clock, mask = clocks[i], masks[i]
        if clock is not None:
            _shaped("obs_times", clock, (length,))
            if not (np.isfinite(clock).all() and (clock[1:] > clock[:-1]).all()):
                raise DataError("obs_times are not finite and strictly increasing")
        _check_queries(targets, times, y_true, n_vars)
        yield Row(
            None if scm_id is None or scm_id < 0 else scm_id,
            STRUCTURE_ALIASES.get(structure, structure) or None,
            tier,
            _shaped("x_obs", obs[i], shape),
            _shaped("x_int", treated[i], shape),
            parse_intervention(intervention),
            targets,
            times,
            y_true,
            parse_metadata(meta),
            clock,
            None if mask is None else _shaped("obs_mask", mask, shape).astype(bool),
        )


def _shaped(column: str, values: NDArray[Any] | None, shape: tuple[int, ...]) -> NDArray[Any]:
    try:
        return np.asarray(values).reshape(shape)
    except ValueError:
        count = 0 if values is None else len(values)
        expected = " x ".join(map(str, shape))
        raise DataError(f"{column} has {count} values, but its shape needs {expected}") from None


def _check_queries(targets: Any, times: Any, y_true: Any, n_vars: int) -> None:
    for values in (targets, times, y_true):
        if values is None or None in values:
            raise DataError("query_target, query_time or y_true holds a null")
    if not len(targets) == len(times) == len(y_true):
        raise DataError(
            f"query_target, query_time and y_true have {len(targets)}, {len(times)} "
            f"and {len(y_true)} entries; they must agree"
        )
    check_range("query_target", targets, n_vars, "variables")


def check_range(what: str, indices: list[int], size: int, unit: str) -> None:
    if indices and not 0 <= min(indices) <= max(indices) < size:
        stray = next(index for index in indices if not 0 <= index < size)
        raise DataError(f"{what} {stray} is outside the trajectory's {size} {unit}")
