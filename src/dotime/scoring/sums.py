"""From the table of results to scores: each metric's sums, for each cell and unit.

Units are what is independent, so they are what intervals resample. All the cells of a breakdown
are summed in one pass, and only the resampling is done a cell at a time. A single result and a
leaderboard both get their scores from here.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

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

    queries: pl.DataFrame  # with the `hidden_columns` of our own metrics
    episodes: pl.DataFrame
    table: Callable[[], pl.LazyFrame]  # as users see it, which only their own losses need
    cells: Array
    units: Array  # numbered in the order of their names
    is_scored: Array


class UnitSums:
    """Sums for each pair of a cell and a unit, in order of cell and then of the unit's name.

    Attributes:
        cells: The cell of each pair.
        units: The unit of each pair.
        sums: For each metric, a row for each of its terms and a column for each pair.
        totals: The sum for each pair of each other expression that was asked for.
    """

    def __init__(
        self, rows: Rows, metrics: Iterable[Metric], totals: Mapping[str, pl.Expr] | None = None
    ) -> None:
        self.metrics, totals = {metric.name: metric for metric in metrics}, totals or {}
        # A stage's errors count even where no query does.
        is_kept = rows.is_scored | any(metric.stage for metric in self.metrics.values())
        n_units = int(rows.units.max()) + 1
        pairs, pair_of_row = np.unique(
            (rows.cells * n_units + rows.units)[is_kept], return_inverse=True
        )
        self.cells, self.units = np.divmod(pairs, n_units)
        add = partial(_added, n_pairs=len(pairs))

        own = [metric for metric in self.metrics.values() if not metric.is_custom]
        terms = [*totals.values(), *(term for metric in own for term in metric.terms)]
        table = rows_for(terms, rows.queries, rows.episodes)
        table = table.hstack([pl.Series(CELL, rows.cells), pl.Series(UNIT, rows.units)])
        kept, scored = _chosen(table, is_kept), _chosen(table, rows.is_scored)
        pair_of_scored = pair_of_row[rows.is_scored[is_kept]]

        self.n_queries = np.bincount(pair_of_scored, minlength=len(pairs))
        self.n_episodes, *others = add(kept, [STARTS_EPISODE, *totals.values()], pair_of_row)
        self.totals = dict(zip(totals, others, strict=True))
        self.sums: dict[str, Floats] = {}
        for name, metric in self.metrics.items():
            if metric.is_custom:
                shown = rows.table().filter(pl.lit(pl.Series(rows.is_scored)))
                losses = custom_losses(shown, metric, len(scored)).to_frame()
                self.sums[name] = add(losses, Metric(name, col("loss")).terms, pair_of_scored)
            elif metric.stage:
                self.sums[name] = add(kept, metric.terms, pair_of_row)
            else:
                self.sums[name] = add(scored, metric.terms, pair_of_scored)
        arms = {metric.arm for metric in self.metrics.values() if metric.has_interval}
        self._widenings = {arm: widening_by_cell(scored, arm) for arm in arms}

    def part(self, cell: int) -> slice:
        """The pairs of one cell."""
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
        """One cell's counts, and then each metric with its 95% interval."""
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


def _added(table: pl.DataFrame, terms: list[pl.Expr], pair_of_row: Array, n_pairs: int) -> Floats:
    """A row of sums for each term. NumPy adds them in a fixed order, so scores repeat exactly."""
    numbers = {str(place): term.cast(pl.Float64).fill_null(0) for place, term in enumerate(terms)}
    columns = table.select(**numbers)
    return np.array([np.bincount(pair_of_row, own.to_numpy(), n_pairs) for own in columns], float)
