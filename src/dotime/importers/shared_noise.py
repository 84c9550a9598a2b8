"""Decides whether equal values after the onset show that an episode's arms share their noise."""

from collections.abc import Sequence

import numpy as np

from dotime.core.arms import shares_noise
from dotime.core.ragged import Array, Ragged, spans
from dotime.importers.slabs import Slab
from dotime.store.same_data import ENOUGH, evidence_points, running_sums


def noise_in_doubt(slab: Slab, witnesses: Array, stored: Sequence[Array]) -> Array:
    """Flag the episodes whose arms share a history, but show no shared noise after it.

    `witnesses` flags each episode's variables that could show shared noise. A variable shows it by
    staying equal in both arms after the onset, for long enough to rule out chance (see
    `evidence_points`). That takes at least two values, if two steps follow the onset.

    Histories are compared in the `stored` arms, without the hidden variables, as a reader would.
    """
    if slab.x_obs is None or slab.x_int is None:
        return np.zeros(len(slab), bool)
    x_obs, x_int = slab.x_obs.ravel(), slab.x_int.ravel()
    in_doubt: Array = slab.is_treated.copy()
    # Strictly after the onset, whose row a simulator may copy along with the history.
    n_later = slab.length - slab.onset - 1
    episodes, variables = np.nonzero(witnesses & (n_later > 0)[:, None])
    firsts = (slab.starts + slab.onset + 1)[episodes] * slab.width + variables
    is_open = ~((x_obs[firsts] < x_int[firsts]) | (x_obs[firsts] > x_int[firsts]))
    for limit in (2, None):  # two rows settle most episodes
        episodes, firsts = episodes[is_open], firsts[is_open]
        cells = spans(firsts, n_later[episodes].clip(0, limit), slab.width)
        values, others = x_obs[cells.values], x_int[cells.values]
        has_parted = running_sums(cells.like((values < others) | (values > others))) > 0
        is_new = np.isfinite(values) & (values != x_obs[cells.values - slab.width])
        matches = cells.like(values).keep((values == others) & is_new & ~has_parted)
        points = np.bincount(matches.rows, evidence_points(matches.values), len(matches))
        in_doubt[episodes[(points >= ENOUGH) & (matches.sizes >= cells.sizes.clip(max=2))]] = False
        is_open = in_doubt[episodes] & ~has_parted[cells.offsets[1:] - 1]
    if in_doubt.any():
        arms = [Ragged(arm.ravel(), slab.length * slab.width) for arm in stored]
        in_doubt &= np.array(shares_noise(arms[0], arms[1], slab.onset * slab.width), bool)
    return in_doubt
