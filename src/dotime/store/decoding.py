"""Decoding a shard's rows, with every trap resolved, into findings for the index."""

from collections.abc import Iterable
from math import nan
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import to_json

from dotime.core import annotations
from dotime.core.episode import shares_noise
from dotime.core.intervention import InterventionSpec
from dotime.errors import DataError
from dotime.format.rows import Row, check_range, parse_rows
from dotime.published.conventions import Conventions, zero_columns
from dotime.store.index_schema import FINDINGS

Findings = dict[str, Any]


class EpisodeError(DataError):
    def __init__(self, path: Path, episode: int, cause: object) -> None:
        super().__init__(path, episode, str(cause))
        self.path, self.episode, self.cause = path, episode, str(cause)

    def __str__(self) -> str:
        return f"{self.path}: episode {self.episode}: {self.cause}"


def decode_shard(
    batches: Iterable[pa.RecordBatch],
    path: Path,
    first_episode: int,
    conventions: Conventions,
    *,
    repair: bool,
) -> list[pa.StructArray]:
    decoded, episode = [], first_episode
    for batch in batches:
        found = []
        try:
            for row in parse_rows(batch):
                conventions.explain(row)
                found.append(_decode(row, repair))
                episode += 1
        except DataError as error:
            raise EpisodeError(path, episode, error) from None
        decoded.append(pa.array(found, FINDINGS))
    return decoded


def _decode(row: Row, repair: bool) -> Findings:
    metadata, (length, n_vars) = row.metadata, row.x_obs.shape
    found: Findings = {
        "structure": row.structure,
        "scm_id": row.scm_id,
        "tier": row.tier,
        "n_vars": n_vars,
        "length": length,
        "diverged": bool(metadata.get("diverged")),
    }
    _add_intervention(found, row)
    if not annotations.KEYS.isdisjoint(metadata):
        found["obs_columns"] = _repair(row) if repair else None
        _add_annotations(found, row)
    if "shared_noise" not in found and not found["diverged"]:
        found["shared_noise"] = shares_noise(row.x_obs, row.x_int, found.get("onset_step"))
    if found["diverged"]:
        for blank, arm in (("obs_blank", row.x_obs), ("int_blank", row.x_int)):
            if len(zeros := zero_columns(arm)) == n_vars:
                found[blank] = zeros
    _add_queries(found, row)
    if row.tier and "tier" not in metadata:
        metadata["tier"] = row.tier  # an Episode has no other place for it
    found["metadata"] = to_json(metadata)
    return found


def _add_intervention(found: Findings, row: Row) -> None:
    targets = row.intervention["targets"]
    check_range("the intervention's target", targets, found["n_vars"], "variables")
    if len(set(targets)) < len(targets):
        raise DataError(f"the intervention's targets {targets} repeat a variable")
    found["treated"], found["intervention_type"] = targets, row.intervention["intervention_type"]
    try:
        spec = InterventionSpec.from_dict(
            row.intervention, last_step=row.metadata.get("window_end_idx")
        )
        if steps := spec.steps:
            found["onset_step"], found["last_step"] = ends = [steps[0], steps[-1]]
            check_range("the intervention's step", ends, found["length"], "rows")
        found["levels"] = [spec.values] if isinstance(spec.values, float) else spec.levels().ravel()
    except DataError:
        raise
    except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise DataError(f"intervention_json.values: {error}") from None
    if not isinstance(steps, range):
        found["driven_steps"] = steps
    if row.obs_times is not None:
        found["driven_times"] = row.obs_times[np.fromiter(steps, int)]


def _repair(row: Row) -> list[int] | None:
    """Put x_obs in order, if its metadata says that it is not. Returns the order applied."""
    ours = annotations.section(row.metadata, "dotime")
    order: list[int] | None = ours.pop("obs_columns", None)
    if order is not None:
        if sorted(order) != list(range(row.x_obs.shape[1])):
            raise DataError(f"metadata.dotime.obs_columns {order} is not an order of its columns")
        ours["repaired"] = True
        row.x_obs = row.x_obs[:, order]
        row.x_obs[:, [var for var in annotations.hidden_vars(row.metadata) if var in order]] = 0
    return order


def _add_annotations(found: Findings, row: Row) -> None:
    metadata, n_vars = row.metadata, found["n_vars"]
    ours, graph = (annotations.section(metadata, key) for key in ("dotime", "graph"))
    hidden, drivers = annotations.hidden_vars(metadata), annotations.driver_vars(metadata)
    check_range("the hidden or driver variable", hidden + drivers, n_vars, "variables")
    names = annotations.var_names(metadata, n_vars) or [None] * n_vars
    found.update(
        name=annotations.name(metadata),
        variant=annotations.variant(metadata),
        unit=annotations.unit(metadata),
        hidden=hidden,
        drivers=drivers,
        obs_blank=annotations.hidden_obs_columns(metadata) or None,
        int_blank=hidden or None,
        node_names=[*names, *(graph.get("latent") or ())],
        edges=graph.get("edges"),
        initial_steps=ours.get("initial_steps"),
        measurement_noise=annotations.has_measurement_noise(metadata),
        is_scenario=annotations.is_scenario(metadata),
    )
    if "shared_noise" in ours:
        found["shared_noise"] = ours["shared_noise"]


def _add_queries(found: Findings, row: Row) -> None:
    targets, steps = row.query_target, row.metadata["query_time_idx"]
    _one_per_query("query_time_idx", steps, targets)
    check_range("the query's row", steps, found["length"], "rows")
    found["query_var"], found["query_step"], found["stored_y_true"] = targets, steps, row.y_true
    if row.obs_times is not None:
        found["query_time"] = row.obs_times[steps]
    if (latent := row.metadata.get("y_obs_latent")) is not None:
        y_obs = found["stored_y_obs"] = np.array(latent, dtype=np.float64, ndmin=1).tolist()
        _one_per_query("y_obs_latent", y_obs, targets)
    else:
        y_obs = found["stored_y_obs"] = list(map(row.x_obs.item, steps, targets))
        if row.obs_mask is not None:
            y_obs = found["y_obs"] = np.where(row.obs_mask[steps, targets], y_obs, nan).tolist()
    for column, values, arm in (("y_true", row.y_true, "int_blank"), ("y_obs", y_obs, "obs_blank")):
        if blank := found.get(arm):
            found[column] = [nan if v in blank else y for v, y in zip(targets, values, strict=True)]


def _one_per_query(key: str, recorded: list[Any], targets: list[int]) -> None:
    if len(recorded) != len(targets):
        raise DataError(f"metadata.{key} has {len(recorded)} entries for {len(targets)} queries")
