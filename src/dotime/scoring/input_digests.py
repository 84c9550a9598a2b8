"""This module hashes a model's inputs, to find the plans that start from the same history."""

import json

import numpy as np
from xxhash import xxh3_64_intdigest

from dotime.core.numbers import scrambled
from dotime.core.ragged import Array
from dotime.inputs.treatments import Treatments
from dotime.inputs.visibility import Shown, static_values
from dotime.store.chunk import Chunk

INPUT_DIGESTS = ("history_digest", "plan_digest")


def input_digests(chunk: Chunk) -> dict[str, Array]:
    """Return two hashes for each episode: of its intervention, and of its other model inputs."""
    shown = Shown(chunk, uncut=True)
    history = _grid_digests(shown.x_obs, shown.obs_mask) + _static_digests(chunk)
    if chunk.may_have("obs_times"):
        is_history = np.arange(shown.shape[1]) < shown.onset[:, None]
        is_stated = is_history & (shown.times != np.arange(shown.shape[1]))
        history = history + scrambled(_grid_digests(shown.times[..., None], is_stated[..., None]))
    plan = dose_digests(shown.treatments, chunk.rows.length)
    return {
        "history_digest": scrambled(history + shown.onset.astype(np.uint64)),
        "plan_digest": plan + (shown.treatments.kinds == "soft").astype(np.uint64),
    }


def dose_digests(treatments: Treatments, ends: Array) -> Array:
    """Return a hash for each episode of its doses before the step given in `ends`."""
    doses, steps, variables = treatments.cells()
    counts = np.isfinite(doses.values) & (steps < doses.each(ends))
    places = scrambled((steps << 32 | variables).astype(np.uint64))
    hashes = scrambled(places + (doses.values + 0.0).view(np.uint64))
    digests = np.zeros(len(ends), np.uint64)
    np.add.at(digests, doses.rows[counts], hashes[counts])
    return digests


def _grid_digests(values: Array, is_set: Array) -> Array:
    """Hash each episode's set cells in an (episodes, steps, variables) array, ignoring padding."""
    steps, variables = np.indices(values.shape[1:], np.uint64)
    bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # adding turns -0.0 into 0.0
    bits ^= bits >> 32  # whole numbers differ only in their high bits, which a product would lose
    bits += np.uint64(1)
    bits *= is_set
    weights = scrambled(np.asarray(steps << 32 | variables) + np.uint64(1)) | np.uint64(1)
    return np.asarray(bits.reshape(len(bits), -1) @ weights.ravel())


def _static_digests(chunk: Chunk) -> Array:
    digests = np.zeros(len(chunk), np.uint64)
    if len(chunk.rows.static.values):
        texts = chunk.rows.arrow("attributes").fill_null("").dictionary_encode().indices
        _, firsts, kinds = np.unique(texts, return_index=True, return_inverse=True)
        distinct = static_values(Chunk(chunk.rows.take(firsts), [], chunk.dtype))
        found = [xxh3_64_intdigest(json.dumps(own, sort_keys=True).encode()) for own in distinct]
        digests += np.array(found, np.uint64)[kinds]
    return digests
