"""The one rule of what a model may see. Problems, batches, features and frames all come from it.

A model sees the observed cells before the onset, the drivers throughout, the intervention, the
queries and the static attributes.
"""

from typing import Any

import numpy as np
from pydantic_core import from_json

from dotime.core.ragged import Array, Ragged, spans
from dotime.inputs.padding import flags, in_bands, padded, padded_lists
from dotime.store.chunk import Chunk

Inputs = dict[str, Any]


def visible(chunk: Chunk, observed_future: bool) -> Inputs:
    """The input keys of a batch. No value in it depends on an answer or on a withheld cell."""
    rows = chunk.rows
    length, n_vars, onset = rows.length, rows.n_vars, _onsets(chunk)
    shape = (len(chunk), int(length.max()), int(n_vars.max()))
    # Where only x_int was run, the history comes from it, and there is no observational future.
    is_plan = rows.absent_arm == "obs"
    grids = chunk.grids("x_obs")
    if is_plan.any():
        grids = [
            pair[plan]
            for *pair, plan in zip(grids, chunk.grids("x_int"), is_plan.tolist(), strict=True)
        ]
    x_obs = padded(grids, shape, chunk.dtype)
    is_observed = np.isfinite(x_obs)
    for slot, mask in zip(is_observed, chunk.grids("obs_mask"), strict=True):
        if len(mask):
            slot[: len(mask), : mask.shape[1]] &= mask.view(bool)
    for slot in np.flatnonzero(rows.state_at_onset.sizes).tolist():
        if not observed_future:
            cells = slot, onset[slot], slice(n_vars[slot])
            x_obs[cells] = rows.state_at_onset[slot]
            is_observed[cells] = np.isfinite(x_obs[cells])
        onset[slot] += 1
    exists = (np.arange(shape[2]) < n_vars[:, None]) & ~hidden_in_x_obs(chunk)
    drivers = flags(rows.drivers, shape[2])
    has_future = exists & (drivers | (observed_future & ~is_plan)[:, None])
    is_shown = in_bands(shape[1], (onset, exists), (length, has_future)) & is_observed
    x_obs = np.where(is_shown, x_obs, 0)
    # A diverged run's zeros are not observations. Test only the shown cells, or the mask leaks.
    diverged = np.flatnonzero(rows.diverged)
    is_shown[diverged[~x_obs[diverged].any(axis=(1, 2))]] = False
    times = np.arange(shape[1], dtype=np.float64) * (np.arange(shape[1]) < length[:, None])
    for slot, clock in zip(times, chunk.clocks(), strict=True):
        if len(clock):
            slot[: len(clock)] = clock
    window = spans(rows.onset_step, (rows.last_step - rows.onset_step + 1) * (rows.onset_step >= 0))
    if len(rows.driven_steps.values):
        window = window.keep(
            window.each(rows.driven_steps.sizes == 0) | rows.driven_steps.contains(window)
        )
    return {
        "id": rows.episode.copy(),
        "x_obs": x_obs,
        "obs_mask": is_shown,
        "times": times,
        "length": length.copy(),
        "n_vars": n_vars.copy(),
        "onset": onset,
        "drivers": drivers,
        **intervention_inputs(x_obs, rows.intervention_type, rows.treated, window, rows.levels),
        **query_inputs(rows.query_var, rows.query_step),
        "structure": rows.structure.tolist(),
        "static": static_inputs(static_values(chunk)),
    }


def given_away(inputs: Inputs) -> Array:
    """For each query, whether the inputs hold its answer: a dose, a driver or the history."""
    is_known = inputs["treated"] | inputs["drivers"]
    in_history = inputs["query_time_idx"] < inputs["onset"][:, None]
    found: Array = np.take_along_axis(is_known, inputs["query_target"], 1) | in_history
    return found


def hidden_in_x_obs(chunk: Chunk) -> Array:
    """(episodes, variables), True where hidden. An unrepaired x_obs hides no variable."""
    rows = chunk.rows
    return flags(rows.hidden.keep(rows.obs_blank.contains(rows.hidden)), int(rows.n_vars.max()))


def static_values(chunk: Chunk) -> list[dict[str, Any]]:
    """For each episode, the attributes that its suite declares static, and no other."""
    if not len(chunk.rows.static.values):
        return [{} for _ in range(len(chunk))]
    attributes = (from_json(text or "{}") for text in chunk.rows.attributes)
    declared = zip(chunk.rows.static.tuples(), attributes, strict=True)
    return [{name: own.get(name) for name in names} for names, own in declared]


def static_inputs(episodes: list[dict[str, Any]]) -> dict[str, Any]:
    """A column an attribute: an array for numbers and flags, and a list for text."""
    names = dict.fromkeys(name for own in episodes for name in own)
    columns = {name: [own.get(name) for own in episodes] for name in names}
    return {
        name: column if any(isinstance(value, str) for value in column) else np.array(column, float)
        for name, column in columns.items()
    }


def intervention_inputs(
    x_obs: Array, kinds: Array, treated: Ragged, steps: Ragged, levels: Ragged
) -> Inputs:
    """`levels` has an episode's doses: a single one, one per step, or one per step and target."""
    n_episodes, length, width = x_obs.shape
    driven, values = np.zeros(x_obs.size, bool), np.zeros(x_obs.size, x_obs.dtype)
    each_step = steps.take(treated.rows)  # a row for each treated variable
    per_step = levels.sizes // np.maximum(steps.sizes, 1) * (levels.sizes > 1)
    first_level = treated.each(levels.starts) + treated.places * treated.each(per_step > 1)
    level = levels.values[spans(first_level, each_step.sizes, treated.each(per_step)).values]
    cells = (
        each_step.each(treated.rows * length * width + treated.values) + each_step.values * width
    )
    driven[cells] = is_set = np.isfinite(level)
    values[cells] = np.where(is_set, level, 0)
    first_treated = np.full(n_episodes, -1)
    first_treated[treated.sizes > 0] = treated.values[treated.places == 0]
    return {
        "driven": driven.reshape(x_obs.shape),
        "driven_value": values.reshape(x_obs.shape),
        "treated": flags(treated, width),
        "first_treated": first_treated,
        "soft": kinds == "soft",
        "time_varying": kinds == "time_varying",
    }


def query_inputs(variables: Ragged, steps: Ragged) -> Inputs:
    return {
        "query_target": padded_lists(variables),
        "query_time_idx": padded_lists(steps),
        "n_queries": variables.sizes,
    }


def _onsets(chunk: Chunk) -> Array:
    """With no intervention, the history ends at the first query."""
    rows = chunk.rows
    ends: Array = rows.length.copy()
    np.minimum.at(ends, rows.query_step.rows, rows.query_step.values)
    onsets: Array = np.where(rows.onset_step >= 0, rows.onset_step, ends)
    return onsets
