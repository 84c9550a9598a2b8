"""Divides a suite's units into parts, for `split` and `folds`."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dotime.core.numbers import generator
from dotime.core.ragged import Array
from dotime.errors import UsageError


def checked_shares(fraction: Any) -> list[float]:
    """Return each part's share, given one fraction or a fraction for each part."""
    try:
        shares = np.asarray(fraction)
    except ValueError:  # lists of unequal lengths
        shares = np.asarray(None)
    if shares.dtype.kind not in "if" or shares.ndim > 1 or not ((shares > 0) & (shares < 1)).all():
        raise UsageError(f"a split needs fractions between 0 and 1, not {fraction!r}")
    if not shares.ndim:
        return [shares.item(), 1 - shares.item()]
    if abs(shares.sum() - 1) > 1e-6:
        raise UsageError(f"the fractions {shares.tolist()} sum to {shares.sum():g}, not to 1")
    return list(shares.tolist())


def assign_parts(
    units: Sequence[str],
    strata: Sequence[tuple[Any, ...]] | None,
    shares: list[float],
    seed: int | None,
) -> list[int]:
    """Return each episode's part, given its unit and stratum. Every part gets a unit or more."""
    names = sorted(set(units))
    if len(names) < len(shares):
        raise UsageError(
            f"{len(shares)} parts need at least as many units, but there are {len(names)}"
        )
    random = generator(seed)
    shuffled = [names[number] for number in random.permutation(len(names))]
    parts = np.repeat(np.arange(len(shares)), _sizes(shares, len(names)))
    if strata is not None:
        stratum = _strata_of_units(units, map(repr, strata))
        smallest_stratum = min(Counter(stratum.values()).values())
        if smallest_stratum * min(shares) < 1 - 1e-6:
            # A stratum too small to reach every part would go to the same ones for every seed.
            stratum = _strata_of_units(units, _random_ranks(strata, random))
        shuffled.sort(key=stratum.__getitem__)
        parts = _interleaved(parts)
    part_of = dict(zip(shuffled, parts.tolist(), strict=True))
    return [part_of[unit] for unit in units]


def _sizes(shares: list[float], n_units: int) -> Array:
    ends = [0]
    for number, total in enumerate(np.cumsum(shares[:-1]).tolist(), 1):
        # Every part before and after this boundary must keep at least one unit.
        earliest, latest = ends[-1] + 1, n_units - len(shares) + number
        ends.append(min(max(round(total * n_units), earliest), latest))
    return np.diff([*ends, n_units])


def _interleaved(parts: Array) -> Array:
    """Spread each part evenly, so that any stretch of units has close to each part's share."""
    sizes = np.bincount(parts)
    rank = np.arange(len(parts)) - (np.cumsum(sizes) - sizes)[parts]
    return parts[np.argsort((rank + 0.5) / sizes[parts], kind="stable")]


def _strata_of_units(units: Sequence[str], strata: Iterable[Any]) -> Mapping[str, tuple[Any, ...]]:
    """Return each unit's strata. Units with the same mix of strata are grouped together."""
    found: dict[str, set[Any]] = {}
    for unit, stratum in zip(units, strata, strict=True):
        found.setdefault(unit, set()).add(stratum)
    return {unit: tuple(sorted(labels)) for unit, labels in found.items()}


def _random_ranks(strata: Sequence[tuple[Any, ...]], random: np.random.Generator) -> Iterable[Any]:
    """Replace each column's values in the strata with their ranks in a random order."""
    columns = []
    for values in zip(*strata, strict=True):
        labels = sorted(set(map(repr, values)))
        rank = dict(zip(labels, random.permutation(len(labels)).tolist(), strict=True))
        columns.append([rank[repr(value)] for value in values])
    return zip(*columns, strict=True)
