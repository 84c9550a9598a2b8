"""Metrics' sums for each unit, and the bootstrap that resamples the units."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from dotime.core.ragged import Array
from dotime.scoring.metrics import Metric
from dotime.scoring.predictions import Floats
from dotime.scoring.scored_rows import ScoredRows

DRAWS = 1000


class UnitSums:
    """Each method gives a metric's value by its name: in all, for each unit, or in resamples."""

    def __init__(self, rows: ScoredRows, metrics: Iterable[Metric]) -> None:
        self.metrics = {metric.name: metric for metric in metrics}
        own, unit_of_row = _units_of(rows)
        self.units = own["unit"].unique().sort()
        self.n_queries, self.n_episodes = int(rows.scored.sum()), len(own)

        def summed(values: Any, counted: Array) -> Floats:
            weights = np.where(counted, values, 0)
            return np.bincount(unit_of_row, weights, len(self.units)).astype(np.float64)

        # Many metrics share a sum, such as the count, which is then kept and resampled once.
        distinct: dict[bytes, int] = {}
        self._terms: dict[str, list[int]] = {}
        with np.errstate(all="ignore"):
            for name, metric in self.metrics.items():
                counted = metric.counted(rows)
                sums = (summed(term, counted).tobytes() for term in metric.terms(rows))
                self._terms[name] = [distinct.setdefault(one, len(distinct)) for one in sums]
        self._sums = np.frombuffer(b"".join(distinct)).reshape(len(distinct), len(self.units))

    def total(self, name: str) -> float:
        return float(self._value(name, self._sums.sum(axis=1)))

    def by_unit(self, name: str) -> Floats:
        return self._value(name, self._sums)

    def draws(self, seed: int) -> dict[str, Floats]:
        """Each metric in each resample. Equal units and seeds give equal resamples."""
        rng, n = np.random.default_rng(seed), len(self.units)
        drawn = np.full((len(self._sums), DRAWS), np.nan)
        # Sums that outgrow the processor's cache are read once for several draws.
        counts = np.empty((8 if n > 50_000 else 1, n))
        for start in range(0, DRAWS if n > 1 else 0, len(counts)):
            for row in counts:
                row[:] = np.bincount(rng.integers(n, size=n), minlength=n)
            with np.errstate(all="ignore"):
                drawn[:, start : start + len(counts)] = self._sums @ counts.T
        return {name: self._value(name, drawn) for name in self.metrics}

    def summary(self, seed: int) -> dict[str, float]:
        """Counts, then each metric with its 95% interval."""
        draws, totals = self.draws(seed), self._sums.sum(axis=1)
        summary: dict[str, float] = {
            "n": self.n_queries,
            "n_episodes": self.n_episodes,
            "n_units": len(self.units),
        }
        for name, metric in self.metrics.items():
            summary[name] = self.total(name)
            if metric.has_interval:
                summary[f"{name}_ci_low"], summary[f"{name}_ci_high"] = interval(draws[name])
            with np.errstate(all="ignore"):
                summary |= metric.details(*totals[self._terms[name]])
        return summary

    def largest_share(self, name: str) -> tuple[str, float]:
        """The unit that adds most to an error metric, and its share of the total."""
        errors = self._sums[self._terms[name][0]]
        worst = int(errors.argmax())
        with np.errstate(all="ignore"):
            share = 1 if np.isinf(errors[worst]) else errors[worst] / errors.sum()
        return self.units[worst], float(share)

    def _value(self, name: str, sums: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return np.asarray(self.metrics[name].value(*sums[self._terms[name]]))


def failed_units(rows: ScoredRows, metric: Metric) -> Array:
    """For each unit, whether the model failed on an answer that the metric reads."""
    failures: Array = np.bincount(_units_of(rows)[1], metric.failed(rows) & rows.scored)
    return failures > 0


def _units_of(rows: ScoredRows) -> tuple[pl.DataFrame, Array]:
    """Each episode's unit, and the number of each row's."""
    own = rows.episodes.select("unit")[rows.episode_positions[rows.starts_episode]]
    return own, unit_numbers(own)[rows.starts_episode.cumsum() - 1]


def unit_numbers(episodes: pl.DataFrame) -> Array:
    """Each episode's unit, numbered in the order of the units' names."""
    return (episodes["unit"].rank("dense") - 1).to_numpy().astype(np.intp)


def interval(draws: Floats) -> tuple[float, float]:
    """The 95% percentile interval of the resamples in which a metric is defined."""
    if not len(defined := draws[np.isfinite(draws)]):
        return np.nan, np.nan
    low, high = np.quantile(defined, [0.025, 0.975]).tolist()
    return low, high
