"""From the rows of results to scores: each metric's sums, for each cell and unit.

Units are what is independent, so they are what intervals resample. All the cells of a breakdown
are summed in one pass, and only the resampling is done a cell at a time.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
import polars as pl
from polars import col
from pydantic_core import from_json

from dotime.core.ragged import Array, Floats
from dotime.errors import UsageError, unknown
from dotime.scoring.bootstrap import (
    NO_INTERVAL,
    Estimate,
    percentile_intervals,
    studentised_intervals,
)
from dotime.scoring.events import cells_short_of_events
from dotime.scoring.metrics import Arm, Metric, ScoredRows, metrics_for
from dotime.scoring.predictions import quantile_column
from dotime.scoring.results_file import NO_STAGES, Record, stage_columns

Key: TypeAlias = str | pl.Expr

# With no intervention, the history ends at the first query.
HORIZON = col("step") - col("onset_step").fill_null(col("step").min().over("episode"))
# Of a query that has an answer, which the Problem does not give away.
IS_OPEN = col("y_true").is_not_null() & ~col("self_query")


def apart_without_history(queries: pl.DataFrame, is_published: bool) -> pl.Expr:
    """Of a query that is not pooled because its variable was never observed before.

    Nothing tells a model its level, so its error would swamp the others'. If no query has a
    history, all of them count.
    """
    if is_published or "no_history" not in queries:  # earlier releases lack the column
        return pl.lit(False)
    some_have_history = queries.select((IS_OPEN & ~col("no_history")).any()).item()
    return col("no_history") & bool(some_have_history)


class UnitSums:
    """Sums for each pair of a cell and a unit, in order of cell and then of the unit's name."""

    def __init__(self, rows: ScoredRows, metrics: Iterable[Metric], unit_of_episode: Array) -> None:
        self.rows, self.metrics = rows, {metric.name: metric for metric in metrics}
        self._unit_of_episode = unit_of_episode
        n_units = len(unit_of_episode)  # at most
        pair_of_row = rows.cells * n_units + unit_of_episode[rows.episode_positions]
        pairs, self._pair_of_row = np.unique(pair_of_row, return_inverse=True)
        self.cells, self.units = np.divmod(pairs, n_units)
        self.n_queries = self.count(rows.scored)
        self.n_episodes = self.count(rows.starts_episode)
        with np.errstate(all="ignore"):
            self.sums = {name: self._summed(metric) for name, metric in self.metrics.items()}

    def count(self, flags: Array) -> Array:
        """For each pair, the number of its rows that are flagged."""
        return np.bincount(self._pair_of_row[flags], minlength=len(self.cells))

    def lacks_events(self, metric: Metric, cell: int) -> bool:
        """Whether the metric's score in this cell rests on too few events to have an interval."""
        return metric.has_interval and not metric.stage and cell in self._short_cells[metric.arm]

    def summary(self, cell: int, record: Record) -> dict[str, float]:
        """One cell's counts, and then each metric with its 95% interval."""
        own = slice(*self.cells.searchsorted([cell, cell + 1]))
        estimates = {
            name: Estimate(metric.value, self.sums[name][:, own], metric.at_most)
            for name, metric in self.metrics.items()
            if metric.has_interval
        }
        method = percentile_intervals if record.is_published_protocol else studentised_intervals
        intervals = dict(zip(estimates, method(list(estimates.values()), record.seed), strict=True))
        for name, metric in self.metrics.items():
            if not record.is_published_protocol and self.lacks_events(metric, cell):
                intervals[name] = NO_INTERVAL
        summary: dict[str, float] = {
            "n": int(self.n_queries[own].sum()),
            "n_episodes": int(self.n_episodes[own].sum()),
            "n_units": len(self.cells[own]),
        }
        for name, metric in self.metrics.items():
            with np.errstate(all="ignore"):
                figures = metric.figures(self.sums[name][:, own])
            summary[name] = figures.pop(name)
            if name in intervals:
                summary[f"{name}_ci_low"], summary[f"{name}_ci_high"] = intervals[name]
            summary |= figures
        return summary

    @cached_property
    def _short_cells(self) -> dict[Arm, set[int]]:
        arms = {metric.arm for metric in self.metrics.values() if metric.has_interval}
        return {arm: cells_short_of_events(self.rows, arm, self._unit_of_episode) for arm in arms}

    def _summed(self, metric: Metric) -> Floats:
        """A row for each of the metric's terms."""
        counted, n_pairs = metric.counted(self.rows), len(self.cells)
        terms = (np.where(counted, term, 0) for term in metric.terms(self.rows))
        return np.array([np.bincount(self._pair_of_row, term, n_pairs) for term in terms], float)


@dataclass(frozen=True, eq=False)
class Tables:
    """The record and the rows of one result, and the sums that they give."""

    record: Record
    queries: pl.DataFrame  # with one row, whose query is null, for an episode that has none
    episodes: pl.DataFrame  # in order of id
    stages: pl.DataFrame  # of Interfere; each stage's rows are in the order of the episodes

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        """All that these rows can be scored by."""
        nothing = np.zeros(0, np.int64)
        rows = ScoredRows(self.queries, self.episodes, self.stages, nothing, nothing, nothing)
        return {metric.name: metric for metric in metrics_for(rows, self.record)}

    @cached_property
    def unit_names(self) -> pl.Series:
        return self.episodes["unit"].unique().sort()

    @cached_property
    def asked(self) -> str:
        """A digest of the cells that were asked for, however they were selected or ordered."""
        cells = self.queries.select("episode", "step", "var").drop_nulls()
        content = cells.sort(cells.columns).to_numpy().tobytes()
        return hashlib.sha256(content).hexdigest()[:24]

    @cached_property
    def shown_episodes(self) -> pl.DataFrame:
        """The episodes as users see them: with their stages' errors and their own attributes."""
        episodes = self.episodes.hstack(stage_columns(self.stages))
        taken = {*self.queries.columns, *episodes.columns, "horizon", "quantile", "regime"}
        texts = episodes.get_column("attributes", default=pl.Series(dtype=pl.String))
        return episodes.drop("attributes", strict=False).hstack(_attributes(texts, taken))

    def shown_queries(self) -> pl.DataFrame:
        """The queries as users see them: with their episodes' columns and their horizon."""
        is_asked = self.queries["query"].is_not_null()
        queries = self.queries.filter(is_asked)
        positions = self._episode_positions.filter(is_asked)
        columns = self.shown_episodes.get_columns()[1:]  # the first is `episode`
        columns = [gathered(column, positions) for column in columns]
        return queries.hstack([*columns, self._horizons().filter(is_asked)])

    def of_mean(self) -> Self | None:
        """With the predictions of the baseline Mean. None for results too old to hold them."""
        if self.record.scale is None:
            return None
        names = ["prediction", *map(quantile_column, self.record.levels), "obs_prediction"]
        answers = dict.fromkeys(names, col("mean"))
        queries = self.queries.with_columns(**answers, failed=False, obs_failed=False)
        episodes = self.episodes.with_columns(error=pl.lit(None, pl.String))
        return replace(self, queries=queries, episodes=episodes)

    def sums(
        self, metrics: Iterable[Metric], keys: Sequence[Key] = ()
    ) -> tuple[pl.DataFrame, UnitSums]:
        """The values of the keys, a row a cell, and the metrics' sums. No keys give one cell."""
        metrics = list(metrics)
        cells, cell_of_row = self._cells(keys)
        is_scored = col("y_true").is_not_null()
        if "self_query" not in cells and not self.record.is_published_protocol:
            is_scored &= ~col("self_query")
        if "no_history" not in cells:
            is_scored &= ~apart_without_history(self.queries, self.record.is_published_protocol)
        scored = self.queries.select(is_scored).to_series().to_numpy()
        # A stage's errors count even where no query does.
        has_stages = any(metric.stage for metric in metrics)
        positions = np.flatnonzero(scored | has_stages)
        if keys:
            positions = positions[cell_of_row[positions].argsort(kind="stable")]
        rows = ScoredRows(
            self.queries,
            self.episodes,
            self.stages,
            positions=positions,
            cells=cell_of_row[positions],
            scored=scored[positions],
        )
        return cells, UnitSums(rows, metrics, self._unit_of_episode)

    def self_query_sums(self) -> UnitSums:
        is_scored = col("self_query") & col("y_true").is_not_null()
        positions = self.queries.select(is_scored).to_series().arg_true().to_numpy()
        rows = ScoredRows(
            self.queries,
            self.episodes,
            NO_STAGES,
            positions=positions,
            cells=np.zeros(len(positions), np.int64),
            scored=np.ones(len(positions), bool),
        )
        metrics = [metric for metric in self.metrics.values() if not metric.stage]
        return UnitSums(rows, metrics, self._unit_of_episode)

    def unit_table(
        self, metric: Metric, keys: Sequence[Key] = ()
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The cells, as `sums` gives them, and a row for each cell and unit.

        `n_failed` counts episodes, and `failed` says that the metric read a baseline's stand-in.
        """
        cells, sums = self.sums([metric], keys)
        rows, terms = sums.rows, sums.sums[metric.name]
        has_error = self.episodes["error"].is_not_null().to_numpy()[rows.episode_positions]
        with np.errstate(all="ignore"):
            clipped = metric.clipped(rows) & rows.starts_episode
        short = [cell for cell in np.unique(sums.cells).tolist() if sums.lacks_events(metric, cell)]
        table = {
            "cell": sums.cells,
            "unit": self.unit_names.gather(sums.units),
            "sums": pl.Series(terms.T, dtype=pl.Array(pl.Float64, len(terms))),
            "n": sums.n_queries,
            "n_episodes": sums.n_episodes,
            "n_failed": sums.count(has_error & rows.starts_episode),
            "failed": sums.count(metric.failed(rows) & rows.scored) > 0,
            "clipped": sums.count(clipped) > 0,
            "lacks_events": np.isin(sums.cells, short),
        }
        return cells, pl.DataFrame(table)

    @cached_property
    def _unit_of_episode(self) -> Array:
        """Positions in `unit_names`."""
        return self.episodes["unit"].rank("dense").to_numpy().astype(np.int64) - 1

    @cached_property
    def _episode_positions(self) -> pl.Series:
        return self.episodes["episode"].search_sorted(self.queries["episode"])

    def _horizons(self) -> pl.Series:
        onsets = self.episodes["onset_step"].gather(self._episode_positions)
        return self.queries.with_columns(onsets).select(horizon=HORIZON).to_series()

    def _cells(self, keys: Sequence[Key]) -> tuple[pl.DataFrame, Array]:
        """A row for each combination of the keys, in order, and the cell of each query."""
        if not keys:
            return pl.DataFrame(), np.zeros(len(self.queries), np.int64)
        columns = [column for key in keys for column in self._key_columns(key)]
        names = [column.name for column in columns]
        if len(set(names)) < len(names):
            raise UsageError(f"the keys {names} repeat a name; give one another with alias()")
        # Polars would read a name such as "*" as a pattern, so these go by number.
        numbered = pl.DataFrame({str(number): column for number, column in enumerate(columns)})
        groups = numbered.with_row_index("row").group_by(numbered.columns).agg("row")
        groups = groups.sort(numbered.columns, nulls_last=True)
        members = groups.drop_in_place("row")
        cell_of_row = np.empty(len(numbered), np.int64)
        cell_of_row[members.explode()] = np.arange(len(groups)).repeat(members.list.len())
        named = [column.alias(name) for column, name in zip(groups, names, strict=True)]
        return pl.DataFrame(named), cell_of_row

    def _key_columns(self, key: Key) -> list[pl.Series]:
        """With an entry for each row of `queries`. An expression may give several."""
        if not isinstance(key, str):
            return self._evaluated(key)
        if key == "horizon":
            return [self._horizons()]
        if key in self.queries:
            return [self.queries.get_column(key)]
        if key in self.shown_episodes:
            return [gathered(self.shown_episodes.get_column(key), self._episode_positions)]
        names = [*self.queries.columns, *self.shown_episodes.columns, "horizon"]
        raise UsageError(str(unknown("column", key, names)))

    def _evaluated(self, expression: pl.Expr) -> list[pl.Series]:
        # Lazily, so that only the episodes' columns that it reads are repeated for each query.
        episodes = self.shown_episodes.lazy()
        queries = self.queries.hstack([self._horizons()]).lazy()
        rows = queries.join(episodes, on="episode", how="left", maintain_order="left")
        full_height = pl.int_range(pl.len()).alias("position of the row")
        try:
            return rows.select(full_height, expression).collect().get_columns()[1:]
        except pl.exceptions.PolarsError as error:
            raise UsageError(str(error).partition("\n\n")[0]) from None


def gathered(column: pl.Series, positions: Any) -> pl.Series:
    """`column.gather`, which by itself would read a name such as "^a.*$" as a pattern."""
    return column.alias("values").gather(positions).alias(column.name)


def _attributes(texts: pl.Series, taken: set[str]) -> list[pl.Series]:
    """A column for each key of the episodes' JSON objects."""
    texts = texts.fill_null("{}")
    distinct: list[dict[str, Any]] = [from_json(text) for text in texts.unique().sort()]
    positions = texts.rank("dense") - 1
    names = dict.fromkeys(name for own in distinct for name in own)
    columns = []
    for name in names:
        label = name
        while label in taken or (label != name and label in names):
            label = f"attribute_{label}"
        values = pl.Series(label, [own.get(name) for own in distinct], strict=False)
        columns.append(gathered(values, positions))
    return columns
