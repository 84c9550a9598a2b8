"""This module computes 95% bootstrap intervals by resampling units, on NumPy arrays.

Errors are skewed and a small sample usually lacks the large ones, so percentile intervals cover too
rarely. The studentised bootstrap instead resamples t, the score's deviation divided by its own
standard error, which corrects for how far off that standard error can be.

A score here is a smooth function of sums over the units. The first sum is of the losses, and the
second is their count. Each unit's influence on the score is computed once, so resampling any number
of scores takes one matrix product.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dotime.core.ragged import Floats

Interval: TypeAlias = tuple[float, float]

DRAWS = 1000
MIN_UNITS = 5
NO_INTERVAL = (np.nan, np.nan)
# With more units than this, they are dealt at random into this many groups, which are resampled
# whole. That preserves the skew of their sum, and so the quantiles of t. The standard error is
# still computed from the units.
MAX_GROUPS = 250
# If only one unit differs, a resample without it has no spread and an infinite t. So a resample's
# standard error is at least this share of the sample's, which gives about the binomial bound.
SMALLEST_ERROR_SHARE = 0.2
SLOPE_ERROR = 1e-9  # the relative error of a derivative by central differences


@dataclass(frozen=True, eq=False)
class Estimate:
    """A score, and each unit's influence on it."""

    function: Callable[..., Any]  # takes the sums (or arrays of them); monotonic in the first
    sums: Floats  # a row for each of its arguments, and a column for each unit
    at_most: float = np.inf  # 1 for a share, such as an accuracy
    widening: float = 1  # widens the interval if events are few; NaN means no interval
    # The second sum is a weight and not a count, so a few units may hold most of it.
    is_weighted: bool = False

    @cached_property
    def value(self) -> float:
        return float(self.at(self._totals))

    @cached_property
    def n_units(self) -> int:
        """The number of units that count towards this score."""
        return int(np.count_nonzero(self.sums[1]))

    @cached_property
    def shares(self) -> Floats:
        """Each unit's share of the count."""
        with np.errstate(all="ignore"):
            return np.asarray(self.sums[1] / self._totals[1])

    @cached_property
    def influence(self) -> Floats:
        """Each unit's influence on the score. Their root sum of squares is its standard error."""
        with np.errstate(all="ignore"):
            pulls = self._slopes @ self.sums
            influence = pulls - self.shares * pulls.sum()
            # If every unit has the same score, only the rounding error of the slopes is left.
            is_noise = abs(influence) <= SLOPE_ERROR * (abs(self._slopes) @ abs(self.sums))
        is_even = is_noise.all() and np.isfinite(influence).all()
        if is_even:
            return np.zeros(len(influence))
        return self._jackknifed(influence) if self.is_weighted else np.asarray(influence)

    def interval(self, down: float, up: float) -> Interval:
        """Return the interval, given the two distances from `Spread.distances`."""
        if self.n_units < MIN_UNITS or not np.isfinite(self.value + down + up):
            return NO_INTERVAL
        is_share = self.at_most == 1 and len(self.sums) == 2
        if is_share and self.value in (0, 1):  # every resample agrees, so use the binomial bound
            bound = 0.025 ** (1 / self.n_units)
            return (bound, 1.0) if self.value else (0.0, 1 - bound)
        return self._moved(down), self._moved(up)

    def _jackknifed(self, influence: Floats) -> Floats:
        """Return how far the score moves when each unit is left out.

        A unit with much of the weight pulls the score towards itself, so its plain influence is too
        small.
        """
        with np.errstate(all="ignore"):
            moves = influence / (1 - self.shares)
            return np.asarray(moves - moves.mean())

    def _moved(self, distance: float) -> float:
        """Return the score after changing the total loss enough to move it `distance`, linearly.

        The interval then follows the function's curve. For example, the interval of an RMSE is the
        square root of the interval of the MSE.
        """
        if distance == 0:
            return self.value
        totals = self._totals.copy()
        with np.errstate(all="ignore"):
            totals[0] += distance / self._slopes[0]
        if totals[0] < 0 and self.sums[0].min() >= 0:
            totals[0] = 0
        return min(float(self.at(totals)), self.at_most)

    @cached_property
    def _totals(self) -> Floats:
        with np.errstate(all="ignore"):
            return np.asarray(self.sums.sum(axis=1))

    @cached_property
    def _slopes(self) -> Floats:
        """The function's derivatives, by central differences. A sum of zeros gets a slope of 0."""
        steps = 1e-6 * abs(self.sums).sum(axis=1)
        totals, nudges = self._totals[:, None], np.diag(steps)
        rises = self.at(totals + nudges) - self.at(totals - nudges)
        return np.where(steps == 0, 0, rises / (2 * steps))

    def at(self, totals: Floats) -> Floats:
        """Evaluate the function at other totals, which have a row for each of its arguments."""
        with np.errstate(all="ignore"):
            return np.asarray(self.function(*totals), dtype=np.float64)


@dataclass(frozen=True, eq=False)
class Spread:
    """The sampling variation of some scores, one in each row. Independent spreads can be added."""

    variance: Floats  # as estimated from the sample
    deviations: Floats  # from the sample's score, with a column for each resample
    variances: Floats  # as each resample would estimate it

    def __add__(self, other: "Spread") -> "Spread":
        return Spread(
            self.variance + other.variance,
            self.deviations + other.deviations,
            self.variances + other.variances,
        )

    @property
    def standard_error(self) -> Floats:
        return np.sqrt(self.variance)

    def t(self) -> Floats:
        """Return each deviation divided by its resample's standard error, or 0 if undefined."""
        with np.errstate(all="ignore"):
            t = self.deviations / np.sqrt(self.variances)
        return np.where(np.isfinite(t), t, 0)

    def distances(self) -> Floats:
        """Return the signed distances from each score to the two ends of its interval."""
        ordered = np.sort(self.t(), axis=1)
        tail = DRAWS // 40
        with np.errstate(invalid="ignore"):
            return np.asarray(-ordered[:, [-tail, tail - 1]] * self.standard_error[:, None])


def studentised_intervals(estimates: Sequence[Estimate], seed: int) -> list[Interval]:
    """Return an interval for each score of the same units, with NaN where there is none."""
    if all(estimate.n_units < MIN_UNITS for estimate in estimates):
        return [NO_INTERVAL] * len(estimates)
    influences = [estimate.influence for estimate in estimates]
    shares = [estimate.shares for estimate in estimates]
    with np.errstate(all="ignore"):
        variance = np.array([influence @ influence for influence in influences])
    spread = spread_over_groups(variance, grouped(influences, seed), grouped(shares, seed), seed)
    distances = spread.distances() * [[estimate.widening] for estimate in estimates]
    return [one.interval(*own) for one, own in zip(estimates, distances.tolist(), strict=True)]


def grouped(rows: Sequence[Floats], seed: int) -> Floats:
    """Sum the columns, one for each unit, into at most `MAX_GROUPS` random groups."""
    n_units = len(rows[0])
    if n_units <= MAX_GROUPS:
        return np.array(rows)
    groups = _groups(n_units, seed)
    return np.array([np.bincount(groups, row) for row in rows])


def spread_over_groups(variance: Floats, influences: Floats, shares: Floats, seed: int) -> Spread:
    """Resample the groups that `grouped` made. All the scores may use one row of `shares`."""
    counts = _counts(influences.shape[1], seed)
    with np.errstate(all="ignore"):
        # One product for all five sums, since most of its time goes on reading the counts.
        terms = [shares, shares**2, influences, influences**2, influences * shares]
        ends = np.cumsum([len(term) for term in terms[:-1]])
        size, share_squares, pulls, squares, products = np.split(np.vstack(terms) @ counts, ends)
        deviations = pulls / size
        # In a resample, each group's influence falls by its share of the deviation.
        squares = squares - 2 * deviations * products + deviations**2 * share_squares
        smallest = SMALLEST_ERROR_SHARE**2 * variance[:, None]
        return Spread(variance, deviations, np.maximum(squares / size**2, smallest))


def percentile_intervals(estimates: Sequence[Estimate], seed: int) -> list[Interval]:
    """Return the percentile intervals that the DoTime paper uses, for scores of the same units."""
    return [central_interval(scores) for scores in resampled_scores(estimates, seed)]


def resampled_scores(estimates: Sequence[Estimate], seed: int) -> list[Floats]:
    """Return each score in each resample of the units, or all NaN if there are too few units."""
    undefined = np.full(DRAWS, np.nan)
    if all(estimate.n_units < MIN_UNITS for estimate in estimates):
        return [undefined] * len(estimates)
    # Many scores share a sum, such as the count, which is then resampled once.
    distinct: dict[bytes, int] = {}
    rows_of_estimate = [
        [distinct.setdefault(row.tobytes(), len(distinct)) for row in estimate.sums]
        for estimate in estimates
    ]
    sums = np.frombuffer(b"".join(distinct)).reshape(len(distinct), -1)
    resampled = _resampled_sums(sums, seed)
    return [
        estimate.at(resampled[rows]) if estimate.n_units >= MIN_UNITS else undefined
        for estimate, rows in zip(estimates, rows_of_estimate, strict=True)
    ]


def central_interval(scores: Floats) -> Interval:
    """Return the central 95% range of the resampled scores, ignoring those that are not finite."""
    defined = scores[np.isfinite(scores)]
    if not len(defined):
        return NO_INTERVAL
    low, high = np.quantile(defined, [0.025, 0.975]).tolist()
    return low, high


def _resampled_sums(sums: Floats, seed: int) -> Floats:
    rng, n_units = np.random.default_rng(seed), sums.shape[1]
    # Take several draws at once, so that sums too large for the CPU cache are read less often.
    at_once = max(8, 50_000 // n_units)
    parts = []
    for start in range(0, DRAWS, at_once):
        counts = _drawn(rng, n_units, min(at_once, DRAWS - start))
        with np.errstate(all="ignore"):
            parts.append(sums @ counts.T)
    return np.hstack(parts)


def _drawn(rng: np.random.Generator, n_units: int, n_draws: int) -> Floats:
    """Draw resamples, and return a row for each that counts how often each unit was drawn."""
    chosen = rng.integers(n_units, size=(n_draws, n_units))
    chosen += n_units * np.arange(n_draws)[:, None]
    counts = np.bincount(chosen.ravel(), minlength=chosen.size)
    return counts.reshape(chosen.shape).astype(np.float64)


@lru_cache(maxsize=8)
def _counts(n_groups: int, seed: int) -> Floats:
    """Return the draws of the groups, cached since most cells have equally many groups."""
    return _drawn(np.random.default_rng(seed), n_groups, DRAWS).T


@lru_cache(maxsize=1)
def _groups(n_units: int, seed: int) -> NDArray[np.intp]:
    return np.random.default_rng(seed).permutation(n_units) % MAX_GROUPS
