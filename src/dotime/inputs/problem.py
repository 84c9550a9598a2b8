"""All that a model may see of an episode, and nothing else."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dotime.core import annotations
from dotime.core.episode import Episode
from dotime.core.intervention import InterventionSpec
from dotime.core.tensors import Array, to_numpy


@dataclass(eq=False, repr=False)
class Problem:
    """Copies, under Episode's names. Predict x_int at each (query_time_idx, query_target)."""

    x_obs: Array  # (length, n_vars); NaN from the onset on, except for known drivers
    obs_mask: Array  # (length, n_vars), True where x_obs is an observation, not filled or withheld
    obs_times: Array | None
    times: Array  # (length,) obs_times, or else the row index
    intervention: InterventionSpec
    onset: int
    drivers: list[int]  # the variables whose future is known
    query_target: Array
    query_time: Array
    query_time_idx: Array
    structure: str | None
    scm_id: int | None
    id: int | None

    @classmethod
    def from_episode(
        cls, episode: Episode, *, observed_future: bool = False, fill_missing: bool = True
    ) -> Self:
        spec, rows = episode.intervention, np.array(to_numpy(episode.query_time_idx))
        x_obs = np.array(to_numpy(episode.x_obs))
        if x_obs.dtype.kind != "f":
            x_obs = x_obs.astype(np.float64)
        steps = spec.steps
        onset = steps[0] if steps else int(rows.min(initial=len(x_obs)))
        drivers = annotations.driver_vars(episode.metadata)
        seen = np.isfinite(x_obs)
        if episode.obs_mask is not None:
            seen &= to_numpy(episode.obs_mask)
        if not seen.all():
            x_obs[~seen] = np.nan
            x_obs = filled(x_obs, onset) if fill_missing else x_obs
        if hidden := annotations.hidden_obs_columns(episode.metadata):
            x_obs[:, hidden], seen[:, hidden] = 0, False
        if episode.metadata.get("diverged") and not x_obs[seen].any():
            seen[:] = False  # the zeros stand for a run that blew up
        if not observed_future:
            withheld: Any = np.setdiff1d(range(x_obs.shape[1]), drivers) if drivers else slice(None)
            x_obs[onset:, withheld], seen[onset:, withheld] = np.nan, False
        times = np.array(to_numpy(episode.times))
        values = spec.values if isinstance(spec.values, float) else deepcopy(spec.values)
        return cls(
            x_obs,
            seen,
            None if episode.obs_times is None else times.copy(),
            times,
            InterventionSpec(
                spec.targets, spec.times, spec.intervention_type, values, last_step=spec.last_step
            ),
            onset,
            drivers,
            np.array(to_numpy(episode.query_target), ndmin=1),
            np.array(to_numpy(episode.query_time), ndmin=1),
            rows,
            episode.structure,
            episode.scm_id,
            episode.id,
        )

    @property
    def history(self) -> Array:
        """The rows of x_obs before the onset."""
        return self.x_obs[: self.onset]

    @property
    def length(self) -> int:
        return int(self.x_obs.shape[0])

    @property
    def n_vars(self) -> int:
        return int(self.x_obs.shape[1])

    @property
    def is_self_query(self) -> bool:
        asked = self.query_target.tolist()
        return bool(asked) and set(asked) <= set(self.intervention.targets)

    @property
    def metadata(self) -> dict[str, Any]:
        """The one key that gives nothing away."""
        return {"query_time_idx": self.query_time_idx.tolist()}

    def __repr__(self) -> str:
        return (
            f"Problem(id={self.id}, structure={self.structure!r}, "
            f"history=({self.onset}, {self.n_vars}), length={self.length}, "
            f"queries={len(self.query_target)}, {self.intervention!r})"
        )


def filled(x: NDArray[Any], onset: int) -> NDArray[Any]:
    """Missing cells filled forward, then with the column's pre-onset mean, then with 0."""
    seen = np.isfinite(x)
    if seen.all():
        return x
    latest = np.maximum.accumulate(np.where(seen, np.arange(len(x))[:, None], -1))
    total = x[:onset].sum(axis=0, where=seen[:onset], dtype=np.float64)
    mean = total / seen[:onset].sum(axis=0).clip(min=1)
    return np.where(latest >= 0, np.take_along_axis(x, latest, axis=0), mean).astype(x.dtype)
