"""Recognising one simulated run in two suites, by its values."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from dotime.core.ragged import Array
from dotime.store.reader import EpisodeReader

# Two runs can agree by chance in fewer distinct values than this, as flags or counts do.
TELLING_VALUES = 8


def run_digests(reader: EpisodeReader, ids: Sequence[int]) -> Iterator[bytes]:
    """For each episode, a digest of the intervened arm from the onset on.

    That part stays the same where a suite adds measurement noise to another's runs. Where it
    holds too little to tell runs apart, as in a zeroed arm, the digest covers both arms.
    """
    for chunk in reader.chunks(ids):
        rows = chunk.rows
        onsets = np.where(rows.onset_step >= 0, rows.onset_step, rows.length).tolist()
        arms = zip(
            chunk.grids("x_obs"), chunk.grids("x_int"), onsets, rows.levels.tuples(), strict=True
        )
        for x_obs, x_int, onset, levels in arms:
            parts = [_canonical(x_int[onset:])]
            if not _is_telling(parts[0]):
                parts = [*map(_canonical, (x_obs, x_int, np.array([onset, *levels])))]
            digest = hashlib.blake2b(repr(parts[0].shape).encode(), digest_size=16)
            for part in parts:
                digest.update(part.data)
            yield digest.digest()


def _canonical(values: Array) -> Array:
    """In float32, with one NaN and one zero, so that a copy in another type is recognised."""
    with np.errstate(over="ignore"):
        narrow: Array = values.astype(np.float32) + np.float32(0)
    narrow[np.isnan(narrow)] = np.nan
    return narrow


def _is_telling(values: Array) -> bool:
    bits = values.view(np.uint32).ravel()
    return len(set(bits[:64].tolist())) >= TELLING_VALUES or len(np.unique(bits)) >= TELLING_VALUES
