"""What each query is measured against, which is the same for every model."""

from typing import Any

import numpy as np

from dotime.core.ragged import Array
from dotime.inputs.problem import filled
from dotime.inputs.visibility import given_away, visible
from dotime.store.chunk import Chunk

# A history can be flat where the response is not, so the whole arm sets a floor for the spread.
ARM_SHARE = 0.1


def references(chunk: Chunk) -> dict[str, Array]:
    """For each query: `self_query`, the predictions of Mean and of AR1 (`hold`), and `spread`."""
    inputs, asked = visible(chunk, observed_future=False), chunk.rows.query_var
    # Below, a row is one queried variable of one episode, and a column a step.
    _, length, width = inputs["x_obs"].shape
    pairs, pair_of_query = np.unique(asked.rows * width + asked.values, return_inverse=True)
    slots, variables = np.divmod(pairs, width)
    onsets = inputs["onset"][slots]
    in_history = np.arange(length) < onsets[:, None]
    is_observed = inputs["obs_mask"][slots, :, variables] & in_history
    history = np.where(is_observed, inputs["x_obs"][slots, :, variables], np.nan)
    with np.errstate(all="ignore"):
        spread = np.maximum(_std(history), ARM_SHARE * _std(_arms(chunk, slots, variables, length)))
        for row in np.flatnonzero(is_observed.sum(axis=1) < onsets).tolist():
            history[row] = filled(history[row, :, None], onsets[row])[:, 0]
        history = np.where(in_history, history, 0)
        mean = _sum(history) / onsets.clip(min=1)
    hold = history[np.arange(len(pairs)), onsets - 1]
    by_pair = {"mean": mean, "hold": hold, "spread": spread}
    return {name: values[pair_of_query] for name, values in by_pair.items()} | {
        "self_query": given_away(inputs)[asked.rows, asked.places]
    }


def scales(spread: Array, *keys: Array) -> Array:
    """The mean spread over the queries that share all `keys`, or 1 where that is 0."""
    combined = np.ravel_multi_index(keys, [int(key.max()) + 1 for key in keys])
    groups = np.unique(combined).searchsorted(combined)
    means = np.bincount(groups, spread) / np.bincount(groups)
    found: Array = np.where(means > 0, means, 1)[groups]
    return found


def _arms(chunk: Chunk, slots: Array, variables: Array, length: int) -> Array:
    """The intervened arm, or the observational one where there is no other."""
    arms, grids = np.full((len(slots), length), np.nan), chunk.grids("x_int")
    if len(lacking := np.flatnonzero(chunk.rows.absent_arm == "int").tolist()):
        x_obs, masks = chunk.grids("x_obs"), chunk.grids("obs_mask")
        for slot in lacking:
            mask = masks[slot]
            grids[slot] = np.where(mask, x_obs[slot], np.nan) if len(mask) else x_obs[slot]
    for row, slot, var in zip(arms, slots.tolist(), variables.tolist(), strict=True):
        row[: len(grids[slot])] = grids[slot][:, var]
    return arms


def _std(values: Array) -> Any:
    """Of each row's finite cells, and 0 if it has none."""
    known = np.isfinite(values)
    count = known.sum(axis=1).clip(min=1)
    # Measured from one of its own values, a constant row has exactly 0, not a rounding error.
    origin = np.take_along_axis(values, known.argmax(axis=1)[:, None], 1).astype(np.float64)
    shifted = np.where(known, values - origin, 0)
    centred = np.where(known, shifted - (_sum(shifted) / count)[:, None], 0)
    return np.sqrt(_sum(centred**2) / count)


def _sum(values: Array) -> Any:
    """Of each row, from left to right. `sum` rounds in a way that depends on the padding."""
    return np.cumsum(values, axis=1, dtype=np.float64)[:, -1]
