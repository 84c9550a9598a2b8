"""This module sums each metric's terms for each cell and unit, and turns the sums into scores.

Units are independent of each other, so intervals resample units. All the cells of a breakdown are
summed in one pass, and only the resampling is done one cell at a time. Both `Results` and
leaderboards get their scores from here.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import polars as pl
from polars import col

from dotime.core.ragged import Array, Floats
from dotime.errors import UsageError
from dotime.scoring.bootstrap import Estimate, percentile_intervals, studentised_intervals
from dotime.scoring.columns import rows_for
from dotime.scoring.custom_metrics import custom_losses
from dotime.scoring.events import widening_by_cell
from dotime.scoring.metrics import CELL, STARTS_EPISODE, UNIT, Metric
from dotime.scoring.results_file import Record


@dataclass(frozen=True)
class Rows:
    """The table of one result, with the cell and the unit of each row."""

    queries: pl.DataFrame  # includes the `hidden_columns` of the built-in metrics
    episodes: pl.DataFrame
    table: Callable[[], pl.LazyFrame]  # the table as users see it, needed only for custom losses
    cells: Array
    units: Array  # numbered in the order of their names
    is_scored: Array


class UnitSums:
    """Sums for each pair of a cell and a unit, in order of cell and then of the unit's name.

    Attributes:
        cells: The cell of each pair.
        units: The unit of each pair.
        sums: For each metric, a row for each of its terms and a column for each pair.
        totals: For each extra expression that was asked for, its sum for each pair.
    """

    def __init__(
        self, rows: Rows, metrics: Iterable[Metric], totals: Mapping[str, pl.Expr] | None = None
    ) -> None:
        self.metrics, totals = {metric.name: metric for metric in metrics}, totals or {}
        # An Interfere stage is scored even in an episode that has no scored query.
        is_kept = rows.is_scored | any(metric.stage for metric in self.metrics.values())
        n_units = int(rows.units.max()) + 1
        pairs, pair_of_row = np.unique(
            (rows.cells * n_units + rows.units)[is_kept], return_inverse=True
        )
        self.cells, self.units = np.divmod(pairs, n_units)
        add = partial(_added, n_pairs=len(pairs))

        terms = {name: own.terms for name, own in self.metrics.items() if not own.is_custom}
        of_stages = {name: own for name, own in terms.items() if self.metrics[name].stage}
        of_queries = {name: own for name, own in terms.items() if name not in of_stages}
        table = rows_for(chain(totals.values(), *terms.values()), rows.queries, rows.episodes)
        table = table.hstack([pl.Series(CELL, rows.cells), pl.Series(UNIT, rows.units)])
        kept = _chosen(table, is_kept)
        is_scored = rows.is_scored[is_kept]
        scored, pair_of_scored = _chosen(kept, is_scored), pair_of_row[is_scored]

        self.n_queries = np.bincount(pair_of_scored, minlength=len(pairs))
        counted = add(kept, {"totals": [STARTS_EPISODE, *totals.values()]}, pair_of_row)
        self.n_episodes, *others = counted["totals"]
        self.totals = dict(zip(totals, others, strict=True))
        self.sums = add(kept, of_stages, pair_of_row) | add(scored, of_queries, pair_of_scored)
        for name, metric in self.metrics.items():
            if metric.is_custom:
                shown = rows.table().filter(pl.lit(pl.Series(rows.is_scored)))
                losses = custom_losses(shown, metric, len(scored)).cast(pl.Float64).to_frame()
                self.sums |= add(losses, {name: Metric(name, col("loss")).terms}, pair_of_scored)
        arms = {metric.arm for metric in self.metrics.values() if metric.has_interval}
        self._widenings = {arm: widening_by_cell(scored, arm) for arm in arms}

    def part(self, cell: int) -> slice:
        """Return the slice of the pairs that belong to one cell."""
        return slice(*self.cells.searchsorted([cell, cell + 1]))

    def estimate(self, metric: Metric, cell: int) -> Estimate:
        sums = self.sums[metric.name][:, self.part(cell)]
        widenings = {} if metric.stage else self._widenings.get(metric.arm, {})
        is_weighted = metric.weight is not None
        return Estimate(metric.value, sums, metric.at_most, widenings.get(cell, 1), is_weighted)

    def check_custom_losses(self) -> None:
        """Raise if a user's loss is NaN, or leaves out every query."""
        for name in (name for name, metric in self.metrics.items() if metric.is_custom):
            losses, counts = self.sums[name]
            if np.isnan(losses).any():
                raise UsageError(
                    f"the metric {name} is NaN for some queries; "
                    "use fill_nan(None) to leave them out"
                )
            if self.n_queries.any() and not counts.any():
                raise UsageError(f"the metric {name} is null for every query")

    def summary(self, cell: int, record: Record) -> dict[str, float]:
        """Return one cell's counts, followed by each metric and its 95% interval."""
        own, is_published = self.part(cell), record.is_published_protocol
        estimates = {name: self.estimate(metric, cell) for name, metric in self.metrics.items()}
        names = [name for name, metric in self.metrics.items() if metric.has_interval]
        method = percentile_intervals if is_published else studentised_intervals
        found = method([estimates[name] for name in names], record.seed)
        intervals = dict(zip(names, found, strict=True))
        summary: dict[str, float] = {
            "n": int(self.n_queries[own].sum()),
            "n_episodes": int(self.n_episodes[own].sum()),
            "n_units": len(self.cells[own]),
        }
        for name, metric in self.metrics.items():
            summary[name] = estimates[name].value
            if name in intervals:
                summary[f"{name}_ci_low"], summary[f"{name}_ci_high"] = intervals[name]
            if metric.figures:
                with np.errstate(all="ignore"):
                    summary |= metric.figures(estimates[name].sums)
        return summary


def _chosen(table: pl.DataFrame, flags: Array) -> pl.DataFrame:
    return table if flags.all() else table.filter(flags)


def _added(
    table: pl.DataFrame, terms: Mapping[str, list[pl.Expr]], pair_of_row: Array, n_pairs: int
) -> dict[str, Floats]:
    """Return an array for each name, with a row for each term and a column for each pair.

    Metrics share many terms, such as the squared error, and each is worked out once. NumPy adds
    them in a fixed order, so scores repeat exactly.
    """
    distinct = {term.meta: term for term in chain(*terms.values())}
    columns = table.select(
        term.fill_null(strategy="zero").alias(str(place))
        for place, term in enumerate(distinct.values())
    )
    sizes = np.bincount(pair_of_row, minlength=n_pairs)

    def summed(column: pl.Series) -> Array:
        if column.dtype == pl.Boolean and column.sum() in (0, len(column)):  # as most counts are
            return sizes * column.any()
        return np.bincount(pair_of_row, column.to_numpy(), n_pairs)

    sums = dict(zip(distinct, map(summed, columns), strict=True))
    return {name: np.array([sums[term.meta] for term in own], float) for name, own in terms.items()}
