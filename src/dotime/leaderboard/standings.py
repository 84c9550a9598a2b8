"""This module computes a leaderboard's scores, and the intervals of scores and differences.

A score varies with the sample of units and, for a model with several seeds, with the seeds. Its
interval accounts for both. The intervals of the differences are simultaneous: if all models are
equally good, the table calls any of them worse at most 5% of the time, however many there are.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import combinations, product
from math import comb
from operator import add
from typing import Any

import numpy as np
import polars as pl
from polars import col

from dotime.core.ragged import Array, Floats
from dotime.scoring.bootstrap import (
    DRAWS,
    MIN_UNITS,
    Estimate,
    Interval,
    Spread,
    central_interval,
    grouped,
    resampled_scores,
    spread_over_groups,
)
from dotime.scoring.metrics import RELATIVE_LIMITS, STARTS_EPISODE, Metric
from dotime.scoring.sums import UnitSums

# A model that fails on a larger share of episodes gets no rank, since its score is largely the
# baseline's.
MAX_FAILED_SHARE = 0.1
# Scores tie within this share of their size, which allows for a few roundings to float32.
ROUNDING = 1e-6
# Losses near zero tie with the tolerance of a loss that is this share of Mean's.
NEAR_ZERO = 0.1
# A tail's size is the mean of at least this many resamples, since fewer would be too noisy.
MIN_TAIL_DRAWS = 10

Pair = tuple[str, str]


def ties(first: Any, second: Any, size: Any = 0) -> Any:
    """Return whether numbers differ only by rounding.

    `size` is the magnitude of the values that they were computed from.
    """
    with np.errstate(invalid="ignore"):
        largest = np.maximum(np.maximum(abs(first), abs(second)), size)
        is_close = abs(first - second) <= ROUNDING * largest
    return (first == second) | (is_close & np.isfinite(largest))


@dataclass(frozen=True)
class Entrant:
    """The sums of one result on one suite."""

    model: str
    seed: int
    sums: UnitSums  # includes the totals that `totals_for` asks for


def totals_for(metrics: list[Metric]) -> dict[str, pl.Expr]:
    """Return the per-unit totals that standings need, besides the metrics' own sums."""
    totals = {"n_failed": col("error").is_not_null() & STARTS_EPISODE}
    totals["n_sparse"] = col("sparse") & col("scored")
    for metric in metrics:
        arm = metric.arm
        totals |= {f"{arm.prefix}error": arm.error, f"{arm.prefix}size": arm.error.abs()}
        totals[f"failed {metric.name}"] = metric.failed
        if metric.clipped is not None:
            totals[f"clipped {metric.name}"] = metric.clipped
    return totals


@dataclass(frozen=True, eq=False)
class Attempt:
    """The scores of one model with one seed, on one suite."""

    seed: int
    estimate: Estimate
    losses: Floats  # for each unit: lower is better, and a failure is infinite
    signed_errors: Floats
    absolute_errors: Floats


class SuiteStandings:
    """Every model's attempts on one suite, or on one cell of a breakdown.

    `clusters` has the cluster of each unit.
    """

    def __init__(
        self,
        metric: Metric,
        entrants: list[Entrant],
        mean: Entrant | None,
        cell: int,
        clusters: Array,
    ) -> None:
        self.metric, self.clusters, self._cell = metric, clusters, cell
        self._part = part = entrants[0].sums.part(cell)
        self._is_sparse = entrants[0].sums.totals["n_sparse"][part].any()
        self.mean = self._attempt(mean) if mean else None
        self.attempts: dict[str, list[Attempt]] = {}
        self.n_failed: dict[str, int] = {}
        self.has_clipped: set[str] = set()
        for entrant in sorted(entrants, key=lambda own: own.seed):
            model, totals = entrant.model, entrant.sums.totals
            self.attempts.setdefault(model, []).append(self._attempt(entrant))
            self.n_failed[model] = self.n_failed.get(model, 0) + int(totals["n_failed"][part].sum())
            if metric.clipped is not None and totals[f"clipped {metric.name}"][part].any():
                self.has_clipped.add(model)
        allowed = MAX_FAILED_SHARE * entrants[0].sums.n_episodes[part].sum()
        self.failed_often = {
            model
            for model, attempts in self.attempts.items()
            if self.n_failed[model] > allowed * len(attempts)
        }
        self.values = {
            model: float(np.mean([attempt.estimate.value for attempt in attempts]))
            for model, attempts in self.attempts.items()
        }

    @property
    def shares(self) -> Floats:
        """Each unit's share of the metric's weight, which is the same for every model."""
        attempts = next(iter(self.attempts.values()))
        return attempts[0].estimate.shares

    @property
    def has_value(self) -> bool:
        """Whether the metric counts any query here. An effect score counts none without effects."""
        return bool((self.shares > 0).any())

    @cached_property
    def usual_loss(self) -> float:
        """The Mean baseline's median loss, which sets the tolerance for ties near zero."""
        if self.metric.is_of_effects:  # these scores are shares of 1
            return 1
        if self.mean is None:
            return 0
        losses = abs(self.mean.losses[np.isfinite(self.mean.losses)])
        return float(np.median(losses)) if len(losses) else 0

    def win_rate(self, model: str, other: str) -> float:
        # Most units have no event, so a model that predicts none would beat the true risk.
        if self._is_sparse:
            return np.nan
        rates = []
        for own, theirs in product(self.attempts[model], self.attempts[other]):
            is_tie = self.tie(own.losses, theirs.losses)
            wins = np.where(is_tie, 0.5, own.losses < theirs.losses)
            counted = wins[~np.isnan(own.losses) & ~np.isnan(theirs.losses)]
            rates.append(counted.sum() / len(counted) if len(counted) else np.nan)
        return sum(rates) / len(rates)

    def widening(self, model: str) -> float:
        """Return the factor that widens the model's intervals, from its seed with most events."""
        return float(np.fmin.reduce([own.estimate.widening for own in self.attempts[model]]))

    def tie(self, first: Any, second: Any) -> Any:
        return ties(first, second, self.usual_loss * NEAR_ZERO)

    def predicts_like(self, model: str, others: Sequence[Attempt]) -> bool:
        """Return whether a model gave the same predictions as the attempts in `others`.

        Each set of predictions must make up the same share of the seeds on both sides.
        """

        def share(attempt: Attempt, among: Sequence[Attempt]) -> float:
            return sum(self._are_alike(attempt, other) for other in among) / len(among)

        attempts = self.attempts[model]
        return bool(others) and all(
            0 < share(own, others) == share(own, attempts) for own in attempts
        )

    def _attempt(self, entrant: Entrant) -> Attempt:
        metric, sums, part = self.metric, entrant.sums, self._part
        estimate = sums.estimate(metric, self._cell)
        losses = metric.sign * estimate.at(estimate.sums)
        return Attempt(
            seed=entrant.seed,
            estimate=estimate,
            losses=np.where(sums.totals[f"failed {metric.name}"][part] > 0, np.inf, losses),
            signed_errors=sums.totals[f"{metric.arm.prefix}error"][part],
            absolute_errors=sums.totals[f"{metric.arm.prefix}size"][part],
        )

    def _are_alike(self, one: Attempt, other: Attempt) -> bool:
        """Return whether two attempts gave the same predictions, apart from rounding."""
        if not self.tie(one.estimate.value, other.estimate.value):
            return False
        is_same_loss = self.tie(one.losses, other.losses) | np.isnan(one.losses)
        size = np.maximum(one.absolute_errors, np.median(one.absolute_errors))
        is_same_error = ties(one.signed_errors, other.signed_errors, size)
        return bool(is_same_loss.all() and is_same_error.all())


@dataclass(frozen=True, eq=False)
class Score:
    """A model's score in the table, averaged over its seeds."""

    value: float
    loss: float  # lower is better
    interval: Callable[[float, float], Interval]  # works like `Estimate.interval`
    slopes: list[float]  # its derivative with respect to the model's value on each suite
    slopes_of_mean: list[float]  # and with respect to the Mean baseline's value
    is_clipped: bool


def metric_score(suite: SuiteStandings, model: str) -> Score:
    def interval(down: float, up: float) -> Interval:
        by_seed = [own.estimate.interval(down, up) for own in suite.attempts[model]]
        low, high = np.mean(by_seed, axis=0).tolist()
        return low, high

    value = suite.values[model]
    return Score(
        value,
        loss=(suite.metric.sign or 1) * value,
        interval=interval,
        slopes=[1],
        slopes_of_mean=[0],
        is_clipped=model in suite.has_clipped,
    )


def mean_score(suites: list[SuiteStandings], model: str, values: Sequence[float]) -> Score:
    """Average a model's effect scores over some suites. The score is NaN if there are none."""
    value = float(np.mean(values)) if values else np.nan

    def interval(down: float, up: float) -> Interval:
        low, high = value + down, value + up
        if suites[0].metric.at_most == 1:
            # Resampling cannot move a share of 0 or 1, so such a suite has a bound of its own.
            bounds = np.mean([metric_score(own, model).interval(0, 0) for own in suites], axis=0)
            low, high = max(min(low, bounds[0]), 0), max(high, bounds[1])
        return low, min(high, 1)

    return Score(
        value,
        loss=-value,
        interval=interval,
        slopes=[1 / len(values) for _ in values],
        slopes_of_mean=[0] * len(values),
        is_clipped=False,
    )


def skill_score(suites: list[SuiteStandings], model: str, values: Sequence[float]) -> Score:
    """Return 1 minus the geometric mean over the suites of `values` divided by Mean's."""
    own = np.array(values)
    of_mean = np.array([suite.mean.estimate.value if suite.mean else np.nan for suite in suites])
    with np.errstate(all="ignore"):
        is_like_mean = [suite.tie(*two) for suite, *two in zip(suites, own, of_mean, strict=True)]
        exact = np.where(is_like_mean, 1, own / of_mean)
        ratios = exact.clip(*RELATIVE_LIMITS)
        ratio = float(np.exp(np.log(ratios).mean()))
        is_fixed = (ratios != exact) | (of_mean == 0)  # a clipped ratio has no slope
        weight = ratio / len(suites)
        slopes = np.where(is_fixed, 0, -weight / own)
        slopes_of_mean = np.where(is_fixed, 0, weight / of_mean)
    is_clipped = ((exact < ratios) | (exact > ratios)).any()

    def interval(down: float, up: float) -> Interval:
        """Work with the logarithm of the ratio, so that neither end exceeds 1."""
        with np.errstate(over="ignore"):
            low, high = (1 - ratio * np.exp(-np.array([down, up]) / ratio)).tolist()
        return low, high

    return Score(
        1 - ratio,
        loss=ratio,
        interval=interval,
        slopes=slopes.tolist(),
        slopes_of_mean=slopes_of_mean.tolist(),
        is_clipped=bool(is_clipped) or any(model in suite.has_clipped for suite in suites),
    )


class Resampling:
    """Estimates how the models' scores and their differences vary over units and seeds."""

    def __init__(self, suites: list[SuiteStandings], scores: dict[str, Score], seed: int) -> None:
        self.scores = scores
        clusters = np.unique(np.concatenate([suite.clusters for suite in suites]))
        influences = np.zeros((len(scores), len(clusters)))
        shares = np.zeros(len(clusters))
        # A unit is resampled among the units of the smallest suite that has it. Otherwise a large
        # suite's many units would make a small suite's score look more certain than it is.
        stratum_of_cluster = np.full(len(clusters), -1)
        by_size = sorted(enumerate(suites), key=lambda pair: _size_order(pair[1]))
        for stratum, (number, suite) in enumerate(by_size):
            places = clusters.searchsorted(suite.clusters)
            for row, model in enumerate(scores):
                influence = _influence(suite, number, model, scores[model])
                influences[row] += np.bincount(places, influence, len(clusters))
            shares += np.bincount(places, suite.shares, len(clusters))
            unplaced = places[stratum_of_cluster[places] < 0]
            stratum_of_cluster[unplaced] = stratum
        self.strata = []
        for stratum in np.unique(stratum_of_cluster).tolist():
            is_own = stratum_of_cluster == stratum
            if shares[is_own].any():
                self.strata.append(_Stratum(influences[:, is_own], shares[is_own], seed + stratum))
        self.seeds = _spread_over_seeds(suites, scores, seed)
        self._widenings = {model: [suite.widening(model) for suite in suites] for model in scores}

    def widening(self, *models: str) -> float:
        """Return the factor that widens the interval of a score, or of the difference of two.

        NaN means that there is no interval. A difference can draw on the events of either model,
        but each suite must have enough events of its own.
        """
        return float(np.fmin.reduce([self._widenings[model] for model in models]).max())

    def intervals(self) -> dict[str, Interval]:
        spread = reduce(add, [stratum.of_models() for stratum in self.strata], self.seeds)
        widened = spread.distances() * [[self.widening(model)] for model in self.scores]
        distances = dict(zip(self.scores, widened.tolist(), strict=True))
        return {model: score.interval(*distances[model]) for model, score in self.scores.items()}

    def difference_intervals(self, ranked: Sequence[str]) -> dict[Pair, Interval]:
        """Return simultaneous intervals for each pair of models, in the order of the scores.

        Two models that differ on only a few units have a t statistic with very heavy tails, which
        would dominate a common critical value. So each pair's |t| is first divided by the size of
        its own tail, and the pairs share a critical value for that ratio. A pair with an unranked
        model has its own critical value, so that it does not widen the other intervals.
        """
        models = list(self.scores)
        errors: dict[Pair, float] = {}
        tails: dict[Pair, float] = {}
        own_critical: dict[Pair, float] = {}
        largest = np.zeros(DRAWS)
        for row, model in enumerate(models[:-1]):
            parts = [stratum.of_differences(row) for stratum in self.strata]
            spread = reduce(add, parts, _differences_over_seeds(self.seeds, row))
            sizes = abs(spread.t())
            later = models[row + 1 :]
            for other, error, size in zip(later, spread.standard_error, sizes, strict=True):
                errors[model, other] = error
                if ties(error, 0, self.scores[model].loss) or not size.any():  # t is only noise
                    continue
                tails[model, other] = _tail_size(size, comb(len(ranked), 2))
                if model in ranked and other in ranked:
                    np.maximum(largest, size / tails[model, other], out=largest)
                else:
                    own_critical[model, other] = _critical_value(size)
        shared = _critical_value(largest)
        found = {}
        for pair, error in errors.items():
            difference = self.scores[pair[0]].value - self.scores[pair[1]].value
            margin = max(shared * tails.get(pair, 0), own_critical.get(pair, 0)) * float(error)
            margin *= self.widening(*pair)
            found[pair] = (difference - margin, difference + margin)
        return found


class PaperResampling:
    """Computes the published protocol's percentile intervals, on one suite."""

    def __init__(self, suite: SuiteStandings, scores: dict[str, Score], seed: int) -> None:
        estimates = [own.estimate for model in scores for own in suite.attempts[model]]
        resampled = iter(resampled_scores(estimates, seed))
        seeds = _spread_over_seeds([suite], scores, seed)
        from_seeds = seeds.t() * seeds.standard_error[:, None]
        self.draws = {
            model: np.mean([next(resampled) for _ in suite.attempts[model]], axis=0) + noise
            for model, noise in zip(scores, from_seeds, strict=True)
        }

    def intervals(self) -> dict[str, Interval]:
        return {model: central_interval(draws) for model, draws in self.draws.items()}

    def difference_intervals(self, ranked: Sequence[str]) -> dict[Pair, Interval]:
        with np.errstate(invalid="ignore"):
            return {
                (model, other): central_interval(self.draws[model] - self.draws[other])
                for model, other in combinations(self.draws, 2)
            }


def has_enough_units(suites: list[SuiteStandings]) -> bool:
    """Return whether every suite has enough units for an interval. Suites weigh equally."""
    return all(len(np.unique(own.clusters[own.shares > 0])) >= MIN_UNITS for own in suites)


class _Stratum:
    """A set of units that is resampled separately from the others."""

    def __init__(self, influences: Floats, shares: Floats, seed: int) -> None:
        self.influences, self.seed = influences, seed
        self.shares = grouped([shares / shares.sum()], seed)
        groups = grouped(list(influences), seed)
        with np.errstate(invalid="ignore"):
            self.groups = groups - self.shares * groups.sum(axis=1, keepdims=True)

    def of_models(self) -> Spread:
        return self._spread(self.influences, self.groups)

    def of_differences(self, row: int) -> Spread:
        """Return the spread of the differences between one model and each later one."""
        with np.errstate(invalid="ignore"):
            influences = self.influences[row] - self.influences[row + 1 :]
            return self._spread(influences, self.groups[row] - self.groups[row + 1 :])

    def _spread(self, influences: Floats, groups: Floats) -> Spread:
        variance = np.einsum("ij,ij->i", influences, influences)
        return spread_over_groups(variance, groups, self.shares, self.seed)


def _size_order(suite: SuiteStandings) -> tuple[int, int]:
    return len(suite.clusters), int(suite.clusters.min())


def _influence(suite: SuiteStandings, number: int, model: str, score: Score) -> Floats:
    influence = np.zeros(len(suite.clusters))
    with np.errstate(invalid="ignore"):
        if score.slopes[number]:
            own = np.mean([attempt.estimate.influence for attempt in suite.attempts[model]], axis=0)
            influence += score.slopes[number] * own
        if score.slopes_of_mean[number] and suite.mean:
            influence += score.slopes_of_mean[number] * suite.mean.estimate.influence
    return influence


def _spread_over_seeds(suites: list[SuiteStandings], scores: dict[str, Score], seed: int) -> Spread:
    """Return the spread due to seeds. There are too few to resample, so it is assumed normal."""
    variance = np.zeros(len(scores))
    deviations, variances = np.zeros((2, len(scores), DRAWS))
    for row, (model, score) in enumerate(scores.items()):
        # One seed on several suites is one training run, so its deviations add up across them.
        pulls: dict[int, float] = {}
        counts = []
        for suite, slope in zip(suites, score.slopes, strict=True):
            attempts = suite.attempts[model]
            if len(attempts) > 1 and slope:
                counts.append(len(attempts))
                weight = slope / np.sqrt(len(attempts) * (len(attempts) - 1))
                for attempt in attempts:
                    pull = weight * (attempt.estimate.value - suite.values[model])
                    pulls[attempt.seed] = pulls.get(attempt.seed, 0) + pull
        if counts:
            rng = np.random.default_rng([seed, zlib.crc32(model.encode(errors="replace"))])
            freedom = min(counts) - 1
            variance[row] = sum(pull * pull for pull in pulls.values())
            deviations[row] = np.sqrt(variance[row]) * rng.standard_normal(DRAWS)
            variances[row] = variance[row] * rng.chisquare(freedom, DRAWS) / freedom
    return Spread(variance, deviations, variances)


def _differences_over_seeds(seeds: Spread, row: int) -> Spread:
    """Return the spread due to seeds of the differences between one model and each later one.

    The seeds of two models are treated as independent, even if their numbers are equal.
    """
    later = slice(row + 1, None)
    with np.errstate(invalid="ignore"):
        return Spread(
            seeds.variance[row] + seeds.variance[later],
            seeds.deviations[row] - seeds.deviations[later],
            seeds.variances[row] + seeds.variances[later],
        )


def _tail_size(sizes: Array, n_pairs: int) -> float:
    """Estimate the critical value at a level of 5% / `n_pairs`, as far as the draws allow."""
    n_largest = max(DRAWS // 10 // max(n_pairs, 1), MIN_TAIL_DRAWS)
    return float(np.sort(sizes)[-n_largest:].mean())


def _critical_value(sizes: Array) -> float:
    """Return the 95th percentile."""
    return float(np.sort(sizes)[-(DRAWS // 20)])
