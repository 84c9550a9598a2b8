"""Hash each simulated run, so that the same run can be recognised in two suites.

Saved results hold these digests, so their definition must not change.
"""

import hashlib
from itertools import pairwise

import numpy as np

from dotime.core.ragged import Array, Ragged
from dotime.store.chunk import Chunk

# Two runs with fewer distinct values than this can match by chance, as flags or counts do.
MIN_DISTINCT_VALUES = 8
FIRST_LOOK = 32  # Looking at this many values is enough to tell for nearly every run.


def chunk_digests(chunk: Chunk) -> Array:
    """Compute a 64-bit digest of each episode's intervened arm, from the onset on.

    That part stays the same if one suite adds measurement noise to another's runs. If it has too
    few distinct values to tell runs apart, as in a zeroed arm, the digest covers both arms.
    """
    rows, x_int = chunk.rows, chunk.grids("x_int")
    onsets = np.where(rows.onset_step >= 0, rows.onset_step, rows.length)
    responses = _canonical([arm[onset:] for arm, onset in zip(x_int, onsets.tolist(), strict=True)])
    contents = _as_bytes(responses)
    is_telling = have_enough_distinct(responses)

    vague = np.flatnonzero(~is_telling)
    if len(vague):
        slots, x_obs, levels = vague.tolist(), chunk.grids("x_obs"), rows.levels.take(vague)
        parts = (
            _canonical([x_obs[slot] for slot in slots]),
            _canonical([x_int[slot] for slot in slots]),
            Ragged(float32_bits(onsets[vague]), np.ones(len(vague), np.int64)),
            levels.like(float32_bits(levels.values)),
        )
        for slot, *own in zip(slots, *map(_as_bytes, parts), strict=True):
            contents[slot] = b"".join(own)

    n_rows = np.where(is_telling, rows.length - onsets, rows.length).tolist()
    digests = [
        hashlib.blake2b(b"(%d, %d)%s" % (length, width, content), digest_size=16).digest()
        for length, width, content in zip(n_rows, rows.n_vars.tolist(), contents, strict=True)
    ]
    return np.frombuffer(b"".join(digests), "<u8")[::2].copy()


def float32_bits(values: Array) -> Array:
    """Return the float32 bits of values, with one form of NaN and of zero, so copies hash alike."""
    with np.errstate(over="ignore"):
        narrow: Array = values.astype(np.float32) + np.float32(0)
    narrow[np.isnan(narrow)] = np.nan
    return narrow.view(np.uint32)


def _canonical(arrays: list[Array]) -> Ragged:
    sizes = np.array([array.size for array in arrays], np.int64)
    return Ragged(float32_bits(np.concatenate(arrays, axis=None)), sizes)


def _as_bytes(bits: Ragged) -> list[bytes]:
    content, bounds = bits.values.tobytes(), bits.offsets * bits.values.itemsize
    return [content[start:end] for start, end in pairwise(bounds.tolist())]


def have_enough_distinct(bits: Ragged) -> Array:
    """Flag the rows that have enough distinct values to rule out a match by chance."""
    is_telling = np.zeros(len(bits), bool)
    runs = np.flatnonzero(bits.sizes >= MIN_DISTINCT_VALUES)
    places = np.minimum(np.arange(FIRST_LOOK), bits.sizes[runs, None] - 1)
    first = np.sort(bits.values[bits.starts[runs, None] + places])
    is_telling[runs] = 1 + (first[:, 1:] != first[:, :-1]).sum(axis=1) >= MIN_DISTINCT_VALUES
    for run in np.flatnonzero(~is_telling & (bits.sizes > FIRST_LOOK)).tolist():
        is_telling[run] = len(np.unique(bits[run])) >= MIN_DISTINCT_VALUES
    return is_telling
