"""This module has `Results`, which holds a model's predictions and computes its scores."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
from polars import col

from dotime.core.ragged import Array
from dotime.errors import NotFoundError, UsageError, unknown
from dotime.files import StrPath
from dotime.forks import require_polars
from dotime.format.results_table import gathered, with_attributes
from dotime.scoring.breakdown import BreakdownKey, cells_of
from dotime.scoring.columns import (
    RUN_COLUMNS,
    episode_positions,
    joined,
    with_run_columns,
)
from dotime.scoring.custom_metrics import MetricLike, asked_metrics
from dotime.scoring.metrics import Metric, hidden_columns, known_metric, metrics_for
from dotime.scoring.results_file import (
    SCALE_VERSION,
    SCORE_AGAIN,
    Record,
    read_results,
    stage_table,
    write_results,
)
from dotime.scoring.submission import submission
from dotime.scoring.summary import html_summary, summary, why_no_pairs_of_arms
from dotime.scoring.sums import Rows, UnitSums

IS_ANSWERED_SELF_QUERY = col("self_query").fill_null(False) & col("y_true").is_not_null()
# A breakdown by one of these columns also includes the queries that the column excludes from
# scores.
SET_APART = {"self_query": IS_ANSWERED_SELF_QUERY, "no_history": col("no_history").fill_null(False)}


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """A model's scores on a suite, and the predictions behind them. Printing it gives a summary.

    Get one from `evaluate`, `score` or `Results.load`.

    Attributes:
        run: The record of what was scored and how. Its fields include `suite`, `seed`, `levels`
            (the quantile levels), `variables` (the scored variables' names), `sparse_variables`,
            `whole_suite`, `self_reported`, `in_sample`, `factual` and `n_unscored_cells`. The
            fields `observed_future`, `history` and `graph` say what the model saw.
        _queries: Internal. Use `queries` instead.
        _episodes: Internal. Use `episodes` instead.

    Example:
        >>> results = dotime.evaluate("Mean", "demo")
        >>> results.model, results.default_metric, results.pooled["n"]
        ('Mean', 'scaled_mae', 200)
    """

    run: Record
    _queries: pl.DataFrame  # an episode with no queries has one row, whose query is null
    _episodes: pl.DataFrame  # in order of id

    @property
    def model(self) -> str:
        """The model's name."""
        return self.run.model

    @property
    def fingerprint(self) -> str:
        """A digest of the suite's files."""
        return self.run.fingerprint

    @property
    def settings(self) -> dict[str, Any]:
        """A dict with the run's `protocol`, `repaired` and `observed_future`.

        Results can be compared only if they have the same `protocol` and `repaired`.
        """
        return self.run.settings

    @property
    def default_metric(self) -> str:
        """The metric that ranks models. It depends only on the queries and the protocol."""
        return self.run.default_metric

    @property
    def seconds(self) -> float | None:
        """The seconds spent in the model, summed over workers and resumed runs, or None."""
        return self.run.seconds

    @property
    def queries(self) -> pl.DataFrame:
        """The table of results, with a row for each query and the columns of its episode.

        - `suite`, `model` and `seed` tell the results of several runs apart. `factual` marks a
          forecast that says nothing about effects.
        - `scored` marks the queries that count in the scores. `scaled_mae` is the mean of their
          `scaled_error`. `self_query` and `no_history` say why a query may be left out.
        - `var_name`, `dose` and `horizon` (the steps since the onset) describe the query.
        - `failed` is true where the model failed, and `prediction` then comes from a baseline.
          `mean` and `hold` are the predictions of the Mean and AR1 baselines. Quantiles are in the
          columns `quantile_<level>`.
        - With `both_arms`, `obs_prediction` is the prediction without the intervention, and
          `predicted_effect` is `prediction` minus `obs_prediction`.
        - Queries with the same `contrast` ask for the same variable and step, from the same
          history, under different interventions.
        - `scale`, `history_mean` and `sparse` define how the query's error is scaled.

        Example:
            >>> queries = dotime.evaluate("Mean", "demo").queries
            >>> queries.select("suite", "model", "seed", "var_name", "scored").row(0)
            ('demo', 'Mean', 0, 'Y', True)
        """
        require_polars("reading results")
        return self._table.filter(col("query").is_not_null()).collect()

    @property
    def episodes(self) -> pl.DataFrame:
        """A table with a row for each episode, its `error` if the model failed, and stage RMSEs.

        Your own attributes are columns too. If an attribute's name is already taken, its column is
        called `attribute_<name>`.

        Example:
            >>> dotime.evaluate("Zero", "demo").episodes["error"].count()
            0
        """
        require_polars("reading results")
        return self._marked(self._shown_episodes)

    @property
    def stages(self) -> pl.DataFrame:
        """A table of RMSEs, with a row for each episode and `stage` of the Interfere benchmark.

        It is empty for other suites.

        Example:
            >>> dotime.evaluate("Zero", "demo").stages.columns
            ['episode', 'stage', 'rmse', 'rmse_target', 'rmse_endogenous', 'hold_rmse']
        """
        require_polars("reading results")
        return stage_table(self._episodes).sort("episode", "stage")

    @cached_property
    def pooled(self) -> dict[str, float]:
        """A dict of the metrics over all scored queries, with counts of what was left out.

        A metric's 95% interval is under `<metric>_ci_low` and `<metric>_ci_high`. It is NaN if
        fewer than five units count, or if a sparse outcome has fewer than 15 events.

        Example:
            >>> dotime.evaluate("Zero", "demo").pooled["dir_acc_level"]
            0.0
        """
        require_polars("reading results")
        n_without_queries = self._queries["query"].null_count()
        return self._pooled_sums.summary(0, self.run) | {
            "n_diverged": self.run.n_diverged,
            "n_without_history": self.run.n_without_history,
            "n_queries_without_history": int(self._queries["no_history"].sum()),
            "n_self_queries": int(self._queries["self_query"].sum()),
            "n_without_truth": self._queries["y_true"].null_count() - n_without_queries,
            "n_without_queries": n_without_queries,
            "n_failed": self._episodes["error"].count(),
        }

    @cached_property
    def self_queries(self) -> dict[str, float]:
        """A dict of the metrics over the self-queries, whose answers are in the model's inputs.

        Example:
            >>> dotime.evaluate("Zero", "demo").self_queries["n"]
            0
        """
        require_polars("reading results")
        metrics = [own for own in self._metrics.values() if not (own.stage or own.is_of_effects)]
        return UnitSums(self._rows(IS_ANSWERED_SELF_QUERY), metrics).summary(0, self.run)

    @property
    def headline(self) -> list[str]:
        """The names of the metrics to read first, starting with the default one.

        Example:
            >>> dotime.evaluate("Zero", "demo").headline[:3]
            ['scaled_mae', 'rmse', 'mae']
        """
        default, metrics = self.default_metric, self._metrics
        names = [
            name
            for name, metric in metrics.items()
            if default in metric.printed_beside
            and not ((metric.is_of_effects or metric.arm.prefix) and np.isnan(self.pooled[name]))
        ]
        return sorted(names, key=lambda name: (name != default, not metrics[name].is_of_effects))

    def by(
        self, *keys: BreakdownKey, metric: MetricLike | Sequence[MetricLike] | None = None
    ) -> pl.DataFrame:
        """Break the scores down by columns or expressions.

        The breakdown covers the same queries as `pooled`. A breakdown by "self_query" or
        "no_history" also covers the queries that `pooled` leaves out for that reason.

        Args:
            *keys: What to group by. Each key is a column of `queries` (such as "structure",
                "horizon" or one of your attributes), SQL text (such as "dose > 0 AS raised") or a
                Polars expression. If you pass `metric` and no key, you get one row for all the
                queries.
            metric: The metrics to compute, by default all of them. Pass a name, a Polars expression
                that gives each query's loss (null leaves the query out), or a list of these.

        Returns:
            A frame with a row for each combination of the keys' values. It has the keys, `n`,
            `n_units`, and each metric with its interval.

        Raises:
            UsageError: Neither a key nor a metric is given, or one of them is not valid.
            NotFoundError: These results have no metric of that name.

        Example:
            >>> results = dotime.evaluate("Mean", "demo")
            >>> results.by("structure")["n"].to_list()
            [50, 50, 50, 50]
            >>> is_far = (pl.col("scaled_error") > 2).alias("far")
            >>> results.by("dose > 0 AS raised", metric=is_far).columns
            ['raised', 'n', 'n_episodes', 'n_units', 'far', 'far_ci_low', 'far_ci_high']
        """
        if not keys and metric is None:
            raise UsageError("by() needs a column or an expression; `pooled` has the totals")
        asked = list(self._metrics) if metric is None else asked_metrics(metric)
        cells, sums = self._sums(map(self._metric, asked), keys)
        sums.check_custom_losses()
        with_rows = np.unique(sums.cells).tolist()
        # If there are no cells, summarise an empty one so that the table still has its columns.
        summaries = [sums.summary(cell, self.run) for cell in with_rows or [0]]
        scores = pl.DataFrame(summaries).fill_nan(None).head(len(with_rows))
        key_columns = [gathered(column, with_rows) for column in cells]
        score_columns = [own for own in scores if own.name not in cells]
        return self._marked(pl.DataFrame([*key_columns, *score_columns]))

    def to_submission(self) -> dict[str, Any]:
        """Make an entry for the DoTime authors' leaderboard.

        A model that gives quantiles is entered with its median.

        Returns:
            A dict in their schema `ctp-submission/1`, ready for `json.dump`. It also has
            `self_reported` if the results are self-reported, and `suite_version` if a newer version
            of the suite is published.

        Raises:
            UsageError: The results cannot be submitted. They must use the published protocol on a
                whole suite with its own queries, and a suite with a published name must be the
                published one. The model must not have failed or been scored in sample.

        Example:
            >>> entry = dotime.evaluate("Mean", "demo", protocol="published").to_submission()
            >>> entry["schema"], entry["n_episodes"]
            ('ctp-submission/1', 200)
        """
        return submission(self.run, self.pooled, self.by("structure"), self.queries)

    def save(self, path: StrPath) -> None:
        """Save the results as a Parquet file, with a row for each query and `run` as metadata.

        Args:
            path: The file, which is replaced if it exists.

        Raises:
            OSError: The file cannot be written.

        Example:
            >>> import tempfile
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     dotime.evaluate("Mean", "demo").save(f"{folder}/mean.parquet")
            ...     dotime.Results.load(f"{folder}/mean.parquet").model
            'Mean'
        """
        require_polars("saving results")
        write_results(Path(path).expanduser(), self.run, self._queries, self._episodes)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read results that this or an earlier release saved. `save` has an example.

        Args:
            path: The file.

        Returns:
            The results, with the same point scores as when they were saved.

        Raises:
            NotFoundError: There is no such file.
            DataError: The file is damaged, or is not a results file.
        """
        require_polars("loading results")
        return cls(*read_results(Path(path).expanduser()))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the record and the rows, since cached values can be computed again."""
        return type(self), (self.run, self._queries, self._episodes)

    def __repr__(self) -> str:
        return summary(self)

    def _repr_html_(self) -> str:
        return html_summary(self)

    def _sums(
        self,
        metrics: Iterable[Metric],
        keys: Sequence[BreakdownKey] = (),
        totals: Mapping[str, pl.Expr] | None = None,
    ) -> tuple[pl.DataFrame, UnitSums]:
        """Return each cell's key values, and the metrics' sums. With no keys there is one cell."""
        require_polars("reading results")
        cells, cell_of_row = cells_of(self._table, keys) if keys else (pl.DataFrame(), None)
        apart = [SET_APART[name] for name in cells.columns if name in SET_APART]
        rows = self._rows(pl.any_horizontal("scored", *apart), cell_of_row)
        return cells, UnitSums(rows, metrics, totals)

    def _rows(self, is_scored: pl.Expr, cells: Array | None = None) -> Rows:
        return Rows(
            self._queries.hstack(self._hidden_columns),
            self._episodes,
            table=lambda: self._table,
            cells=np.zeros(len(self._queries), np.int64) if cells is None else cells,
            units=self._unit_numbers[episode_positions(self._queries)],
            is_scored=self._queries.select(is_scored).to_series().to_numpy(),
        )

    def _metric(self, asked: str | Metric) -> Metric:
        if isinstance(asked, Metric):
            return asked
        if asked in self._metrics:
            return self._metrics[asked]
        if known_metric(asked):
            raise NotFoundError(self._lacks(asked))
        raise unknown("metric", asked, self._metrics)

    def _lacks(self, name: str) -> str:
        """Return a message that says why these results lack a built-in metric."""
        metric, has_both_arms = known_metric(name), "obs_prediction" in self._queries
        of_arms = name.startswith(("obs_", "effect_"))
        if metric and metric.is_scaled and self.run.scale is None:
            cause = f"an earlier release saved its results; {SCORE_AGAIN}"
        elif metric and metric.is_of_effects and self.run.factual:
            cause = "it was scored as a factual forecast"
        elif name == "effect_skill" and self.run.scale != SCALE_VERSION and not has_both_arms:
            cause = f"an earlier release did not record a unit's plans; {SCORE_AGAIN}"
        elif of_arms and not has_both_arms:
            cause = "it was scored without both_arms=True"
        elif name in ("effect_skill", "effect_sign"):
            cause = why_no_pairs_of_arms(self)
        elif name.endswith(("pinball", "coverage")):
            cause = "it did not give the quantiles that this needs"
        elif metric and metric.stage:
            cause = "it needs a method with fit and simulate, or a table of whole trajectories"
        else:
            cause = "this metric does not apply to the suite"
        return f"{self.model} has no {name}: {cause}"

    @cached_property
    def _metrics(self) -> dict[str, Metric]:
        require_polars("reading results")
        return {own.name: own for own in metrics_for(self._queries, self._episodes, self.run)}

    @cached_property
    def _pooled_sums(self) -> UnitSums:
        return self._sums(self._metrics.values())[1]

    @cached_property
    def _table(self) -> pl.LazyFrame:
        """The rows of `queries`, and one more for each episode that has no query."""
        rows, run = joined(self._queries, self._shown_episodes), self.run
        return with_run_columns(rows, run.suite, run.model, run.seed, run.factual)

    def _marked(self, table: pl.DataFrame) -> pl.DataFrame:
        """Add a `factual` column to a factual forecast's table, which may be read on its own."""
        return table.with_columns(factual=True) if self.run.factual else table

    @cached_property
    def _shown_episodes(self) -> pl.DataFrame:
        return with_attributes(self._episodes, [*RUN_COLUMNS, *self._queries.columns])

    @cached_property
    def _hidden_columns(self) -> list[pl.Series]:
        return hidden_columns(self._queries, self._episodes, self.run.levels)

    @cached_property
    def _unit_numbers(self) -> Array:
        """The position of each episode's unit in `_unit_names`."""
        units = self._episodes["unit"].to_arrow().dictionary_encode()
        places = pl.Series(units.dictionary).rank("dense").to_numpy().astype(np.int64) - 1
        return np.asarray(places[units.indices.to_numpy()])

    @cached_property
    def _unit_names(self) -> pl.Series:
        return self._episodes["unit"].unique().sort()

    @cached_property
    def _asked_cells(self) -> str:
        """A digest of the queried cells, which does not depend on how they were selected."""
        cells = self._queries.select("episode", "step", "var").drop_nulls()
        return hashlib.sha256(cells.sort(cells.columns).to_numpy().tobytes()).hexdigest()
