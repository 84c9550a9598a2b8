"""From the table of results to scores: each metric's sums, for each cell and unit.

Units are what is independent, so they are what intervals resample. All the cells of a breakdown
are summed in one pass, and only the resampling is done a cell at a time. A single result and a
leaderboard both get their scores from here.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from dotime.core.ragged import Array, Floats
from dotime.errors import UsageError
from dotime.scoring.bootstrap import Estimate, percentile_intervals, studentised_intervals
from dotime.scoring.custom_metrics import custom_losses
from dotime.scoring.events import widening_by_cell
from dotime.scoring.metrics import CELL, STARTS_EPISODE, Metric
from dotime.scoring.results_file import Record


@dataclass(frozen=True)
class Rows:
    """The table of one result, with the cell and the unit of each row."""

    table: pl.LazyFrame
    hidden: list[pl.Series]  # the `hidden_columns` of our own metrics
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
        self.metrics = {metric.name: metric for metric in metrics}
        # A stage's errors count even where no query does.
        is_kept = rows.is_scored | any(metric.stage for metric in self.metrics.values())
        n_units = int(rows.units.max()) + 1
        keys = rows.cells * n_units + rows.units
        pairs = np.unique(keys[is_kept])
        self.cells, self.units = np.divmod(pairs, n_units)
        pair_of_row = pairs.searchsorted(keys)
        scored = _Adder(rows, rows.is_scored, pair_of_row, len(pairs))
        kept = _Adder(rows, is_kept, pair_of_row, len(pairs))

        self.n_queries = scored.counts
        self.n_episodes = kept.total(STARTS_EPISODE)
        self.totals = {name: kept.total(term) for name, term in (totals or {}).items()}
        self.sums = {
            name: (kept if metric.stage else scored).sums(metric)
            for name, metric in self.metrics.items()
        }
        arms = {metric.arm for metric in self.metrics.values() if metric.has_interval}
        self._widenings = {arm: widening_by_cell(scored.table, arm) for arm in arms}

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


class _Adder:
    """Evaluates expressions on some of the rows, and adds their values up for each pair."""

    def __init__(self, rows: Rows, is_chosen: Array, pair_of_row: Array, n_pairs: int) -> None:
        self._shown = rows.table
        self.table = rows.table.with_columns(*rows.hidden, pl.Series(CELL, rows.cells))
        if not is_chosen.all():
            chosen, pair_of_row = pl.lit(pl.Series(is_chosen)), pair_of_row[is_chosen]
            self._shown, self.table = self._shown.filter(chosen), self.table.filter(chosen)
        self._pair_of_row, self._n_pairs = pair_of_row, n_pairs
        self.counts = np.bincount(pair_of_row, minlength=n_pairs)

    def total(self, term: pl.Expr) -> Floats:
        return self._added(self.table.select(term).collect().to_series())

    def sums(self, metric: Metric) -> Floats:
        """A row for each of the metric's terms, which count only where the loss is not null."""
        if metric.is_custom:
            terms = [custom_losses(self._shown, metric, len(self._pair_of_row))]
        else:
            given = [metric.loss, metric.weight, *metric.more_terms]
            named = {str(place): term for place, term in enumerate(given) if term is not None}
            terms = self.table.select(**named).collect().get_columns()
        losses, *others = terms
        counts = self._added(losses.is_not_null()) if losses.has_nulls() else self.counts
        weights = [counts] if metric.weight is None else []
        return np.array([self._added(losses), *weights, *map(self._added, others)], float)

    def _added(self, values: pl.Series) -> Floats:
        numbers = values.cast(pl.Float64).fill_null(0).to_numpy()
        return np.asarray(np.bincount(self._pair_of_row, numbers, self._n_pairs), float)
