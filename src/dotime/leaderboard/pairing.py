"""This module aligns several results, so that models are compared on the same units and cells."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from polars import col

from dotime.core.ragged import Array
from dotime.errors import UsageError
from dotime.leaderboard.entries import SuiteEntries, incomparable
from dotime.leaderboard.standings import ROUNDING, Entrant, SuiteStandings, totals_for
from dotime.scoring.breakdown import BreakdownKey, distinct_rows
from dotime.scoring.columns import with_errors
from dotime.scoring.metrics import Metric
from dotime.scoring.predictions import quantile_column
from dotime.scoring.results import Results
from dotime.scoring.results_file import SCORE_AGAIN
from dotime.scoring.sums import UnitSums


@dataclass(frozen=True)
class PairedSuite:
    """The sums of every result on one suite, all over the same pairs of a cell and a unit."""

    entries: SuiteEntries
    cells: pl.DataFrame  # a row for each cell, with its values of the `by` keys
    clusters: Array  # the cluster of each unit
    entrants: list[Entrant]
    # The Mean baseline, even if it was not entered. It is None if all the results are too old.
    mean: Entrant | None

    def standings(self, metric: Metric, cell: int) -> SuiteStandings | None:
        """Return the models' standings in one cell, or None if it has no scored query."""
        sums = self.entrants[0].sums
        clusters = self.clusters[sums.units[sums.part(cell)]]
        if not len(clusters):
            return None
        mean = None if metric.stage else self.mean
        return SuiteStandings(metric, self.entrants, mean, cell, clusters)

    def has_value(self, metric: Metric) -> bool:
        return bool(self.entrants[0].sums.sums[metric.name][1].any())

    def unpaired(self, metric: Metric, *, with_mean: bool) -> UsageError | None:
        """Return an error if the metric counts different queries for different models."""
        if not metric.is_custom and not metric.is_of_effects:
            return None
        first, *others = [*self.entrants, self.mean] if with_mean and self.mean else self.entrants
        for other in others:
            weights = (own.sums.sums[metric.name][1] for own in (first, other))
            if not np.allclose(next(weights), next(weights), rtol=ROUNDING, atol=0):
                cause = (
                    "its loss is null for different queries"
                    if metric.is_custom
                    else "they have different contrasts; score both with both_arms=True, or both "
                    "without, and score the results of an earlier release again"
                )
                return UsageError(
                    f"cannot compare {first.model} and {other.model} on {self.entries.label} "
                    f"by {metric.name}: {cause}"
                )
        return None


def paired(
    suite: SuiteEntries, metrics: list[Metric], keys: Sequence[BreakdownKey], clusters: Array
) -> PairedSuite:
    first, *others = suite.runs
    cells, first_sums = _summed(first, metrics, keys)
    entrants = [Entrant(first.model, first.run.seed, first_sums)]
    for run in others:
        own_cells, sums = _summed(run, metrics, keys)
        if sums.n_queries.sum() != first_sums.n_queries.sum():
            raise incomparable(first, run, f"scored queries; {SCORE_AGAIN}")
        if not run._unit_names.equals(first._unit_names):
            raise incomparable(first, run, "units, so their scores cannot be paired")
        if not own_cells.equals(cells) or not _have_same_pairs(sums, first_sums):
            raise _unpaired_cells(first, run, cells)
        entrants.append(Entrant(run.model, run.run.seed, sums))
    mean = None
    if suite.newest.run.scale is not None:  # older results do not hold Mean's predictions
        of_mean = _with_predictions_of_mean(suite.newest)
        own_cells, sums = of_mean._sums(metrics, keys, totals_for(metrics))
        if not own_cells.equals(cells) or not _have_same_pairs(sums, first_sums):
            raise _unpaired_cells(first, of_mean, cells)
        mean = Entrant("Mean", 0, sums)
    return PairedSuite(suite, cells, clusters, entrants, mean)


def common_cells(suites: list[PairedSuite]) -> tuple[pl.DataFrame, list[dict[int, int]]]:
    """Return the sorted cells of all suites, and for each suite a map to its own cell numbers."""
    names = suites[0].cells.columns
    if not names:
        return pl.DataFrame(), [{0: 0}] * len(suites)
    # Polars would read a name such as "*" as a pattern, so the columns are numbered instead.
    numbers = [str(number) for number in range(len(names))]
    numbered = [pl.DataFrame(dict(zip(numbers, own.cells, strict=True))) for own in suites]
    try:
        stacked = pl.concat(numbered, how="vertical_relaxed")
    except pl.exceptions.PolarsError:
        raise UsageError(f"{', '.join(names)} has different types in different suites") from None
    cells, places = distinct_rows(
        [own.alias(name) for own, name in zip(stacked, names, strict=True)]
    )
    by_suite = np.split(places, np.cumsum([len(own) for own in numbered])[:-1])
    return cells, [{cell: own for own, cell in enumerate(part.tolist())} for part in by_suite]


def _summed(
    run: Results, metrics: list[Metric], keys: Sequence[BreakdownKey]
) -> tuple[pl.DataFrame, UnitSums]:
    try:
        cells, sums = run._sums(metrics, keys, totals_for(metrics))
        sums.check_custom_losses()
    except UsageError as error:
        raise UsageError(f"{run.model} on {run.run.suite}: {error}") from None
    return cells, sums


def _have_same_pairs(one: UnitSums, other: UnitSums) -> bool:
    names = ("cells", "units", "n_queries")
    return all(np.array_equal(getattr(one, name), getattr(other, name)) for name in names)


def _unpaired_cells(first: Results, other: Results, cells: pl.DataFrame) -> UsageError:
    differing = f"values of {', '.join(cells.columns)}" if cells.width else "units"
    return incomparable(first, other, f"{differing}, so their scores cannot be paired")


def _with_predictions_of_mean(results: Results) -> Results:
    """Return the results that the Mean baseline would get, using the stored column `mean`."""
    answers = dict.fromkeys(["prediction", *map(quantile_column, results.run.levels)], col("mean"))
    answers["failed"] = pl.lit(False)
    if "obs_prediction" in results._queries:
        answers |= {"obs_prediction": col("mean"), "obs_failed": pl.lit(False)}
    queries = with_errors(results._queries.with_columns(**answers))
    episodes = results._episodes.with_columns(error=pl.lit(None, pl.String))
    return Results(replace(results.run, model="Mean"), queries, episodes)
