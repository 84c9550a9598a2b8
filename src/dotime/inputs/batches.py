"""Episodes of different shapes as one set of padded arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dotime.core import annotations
from dotime.core.episode import Episode
from dotime.core.tensors import like, to_numpy
from dotime.errors import UsageError
from dotime.inputs.problem import Problem


def collate(episodes: Sequence[Episode], observed_future: bool = False) -> dict[str, Any]:
    """Pad with zeros to the largest T, N and Q. A mask is True where there is data.

    docs/python.md lists the keys. Episodes of Tensors give Tensors.
    """
    if not len(episodes):
        raise UsageError("cannot collate an empty batch")
    each = [_arrays(episode, observed_future) for episode in episodes]
    batch = {key: like(episodes[0].x_obs, _padded([one[key] for one in each])) for key in each[0]}
    return {**batch, "structure": [episode.structure for episode in episodes]}


def _arrays(episode: Episode, observed_future: bool) -> dict[str, NDArray[Any]]:
    x_obs, x_int, spec = to_numpy(episode.x_obs), to_numpy(episode.x_int), episode.intervention
    problem = Problem.from_episode(episode, observed_future=observed_future, fill_missing=False)
    obs_mask, int_mask = problem.obs_mask, np.isfinite(x_int)
    int_mask[:, (hidden := annotations.hidden_vars(episode.metadata))] = False
    diverged = bool(episode.metadata.get("diverged"))
    if diverged and not x_int[int_mask].any():
        int_mask[:] = False
    driven, driven_value = np.zeros_like(obs_mask), np.zeros_like(x_int)
    if spec.steps and spec.targets:
        cells = np.asarray(spec.steps)[:, None], spec.targets
        driven[cells], driven_value[cells] = True, spec.levels().reshape(len(spec.steps), -1)
    y_true, asked = to_numpy(episode.y_true).ravel(), to_numpy(episode.query_target).ravel()
    answerable = [not diverged and var not in hidden for var in asked.tolist()]
    return {
        "id": np.array(-1 if episode.id is None else episode.id),
        "x_obs": np.where(obs_mask, x_obs, 0),
        "x_int": x_int,
        "obs_mask": obs_mask,
        "int_mask": int_mask,
        "times": to_numpy(episode.times),
        "length": np.array(episode.length),
        "n_vars": np.array(episode.n_vars),
        "onset": np.array(problem.onset),
        "driven": driven,
        "driven_value": driven_value,
        "soft": np.array(spec.intervention_type == "soft"),
        "diverged": np.array(diverged),
        "query_target": asked,
        "query_time_idx": to_numpy(episode.query_time_idx),
        "y_true": y_true,
        "query_mask": np.isfinite(y_true) & np.array(answerable, bool),
    }


def _padded(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    if not arrays[0].ndim:
        return np.array(arrays)
    shape = np.max([array.shape for array in arrays], axis=0)
    batch = np.zeros((len(arrays), *shape), np.result_type(*{array.dtype for array in arrays}))
    for slot, array in zip(batch, arrays, strict=True):
        slot[tuple(map(slice, array.shape))] = array
    return batch
