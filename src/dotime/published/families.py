"""Which family of systems each episode of dot-Generic-100k was drawn from."""

import numpy as np

from dotime.core.ragged import Array

FAMILIES, BOUNDS = ("chain", "regime", "diverse"), (0.15, 0.30)


def generic_families(seed: int, scm_ids: Array) -> list[str | None]:
    """The generator chose each from the first random number of the episode's own seed."""
    seeds = (seed * 1_000_003 % 2**31 + scm_ids % 2**31) % 2**31
    uniform = (_first_outputs(seeds.astype(np.uint32)) & 0xFFFFFF) / 2**24
    families = np.array(FAMILIES, object)[np.searchsorted(BOUNDS, uniform, side="right")]
    found: list[str | None] = np.where(scm_ids < 0, np.array(None), families).tolist()
    return found


def _first_outputs(seeds: Array) -> Array:
    """Of MT19937, as `numpy.random.RandomState` seeds it, for all the seeds at once.

    The first output depends on words 0, 1 and 397 of the state alone.
    """
    second = word = (seeds ^ (seeds >> 30)) * np.uint32(1812433253) + np.uint32(1)
    for place in range(2, 398):
        word = (word ^ (word >> 30)) * np.uint32(1812433253) + np.uint32(place)
    joined = (seeds & np.uint32(0x80000000)) | (second & np.uint32(0x7FFFFFFF))
    output: Array = word ^ (joined >> 1) ^ ((joined & 1) * np.uint32(0x9908B0DF))
    output ^= output >> 11
    output ^= (output << 7) & np.uint32(0x9D2C5680)
    output ^= (output << 15) & np.uint32(0xEFC60000)
    output ^= output >> 18
    return output
