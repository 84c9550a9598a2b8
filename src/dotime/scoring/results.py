"""Scores, with a record of what was scored and how."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from dotime.errors import UsageError, first_few
from dotime.files import StrPath
from dotime.forks import require_polars
from dotime.scoring.bootstrap import MIN_UNITS
from dotime.scoring.events import MIN_EVENTS
from dotime.scoring.results_file import (
    NO_STAGES,
    SCALE_VERSION,
    Record,
    read_results,
    write_results,
)
from dotime.scoring.submission import submission
from dotime.scoring.sums import Tables, UnitSums, apart_without_history, gathered

# One unit's share of an error is worth a remark only where there are many units.
MANY_UNITS, LARGE_SHARE = 100, 0.1
FACTUAL_NOTE = (
    "Factual forecast: the doses may have reacted to the outcome, "
    "so these scores say nothing about effects."
)
PRINTED_COUNTS = {
    "n_diverged": "diverged episodes left out",
    "n_without_history": "episodes with no history left out",
    "n_without_truth": "queries with no true value left out",
    "n_without_queries": "episodes have no query",
    "n_failed": "episodes failed, and score the baseline's error and a miss",
}


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """A model's scores on a suite, and the predictions behind them. Printing it gives a summary.

    Get one from `evaluate`, `score` or `Results.load`.

    Attributes:
        run: The record of what was scored and how, with `suite`, `seed`, `levels` (of the
            quantiles), `variables` (by name), `sparse_variables`, `whole_suite`, `self_reported`,
            `in_sample`, `factual` and `n_unscored_cells`. `observed_future`, `history` and `graph`
            say what the model saw.
        _queries: For dotime's own use; read `queries`.
        _episodes: For dotime's own use; read `episodes`.
        _stage_errors: For dotime's own use; read `stages`.

    Example:
        >>> results = dotime.evaluate("Mean", "demo")
        >>> results.model, results.default_metric, results.pooled["n"]
        ('Mean', 'scaled_mae', 200)
    """

    run: Record
    _queries: pl.DataFrame
    _episodes: pl.DataFrame
    _stage_errors: pl.DataFrame = field(default_factory=NO_STAGES.clone)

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
        """`protocol` and `repaired`, which results must share to compare; `observed_future`."""
        return self.run.settings

    @property
    def default_metric(self) -> str:
        """The metric that ranks models. It depends on the queries and the protocol alone."""
        return self.run.default_metric

    @property
    def seconds(self) -> float | None:
        """The time spent in the model, summed over workers and resumptions. None if unknown."""
        return self.run.seconds

    @property
    def queries(self) -> pl.DataFrame:
        """A row a query, with its episode's columns.

        Beside `y_true` and `prediction` are the predictions of Mean (`mean`) and of AR1 (`hold`),
        the `scale` and `history_mean` that scaled metrics use, and the `horizon` in steps since the
        onset. `failed` marks a baseline's prediction that stands in for the model's. A model's
        quantiles are `quantile_<level>`, and its answer without the intervention `obs_prediction`.
        `self_query` and `no_history` mark the queries that the default protocol scores apart, and
        `sparse` those of a sparse variable, such as a rare event.

        Example:
            >>> dotime.evaluate("Zero", "demo").queries["prediction"].max()
            0.0
        """
        return self._tables.shown_queries()

    @property
    def episodes(self) -> pl.DataFrame:
        """A row an episode, with its `error` if the model failed, and any stage RMSEs.

        Your own attributes are columns too: `attribute_<name>` if the name is taken.

        Example:
            >>> dotime.evaluate("Zero", "demo").episodes["error"].count()
            0
        """
        return self._tables.shown_episodes

    @property
    def stages(self) -> pl.DataFrame:
        """A row for each episode and `stage` of Interfere, with its RMSEs. Elsewhere it is empty.

        Example:
            >>> dotime.evaluate("Zero", "demo").stages.columns
            ['episode', 'stage', 'rmse', 'rmse_target', 'rmse_endogenous', 'hold_rmse']
        """
        require_polars("reading results")
        return self._stage_errors.sort("episode", "stage")

    @cached_property
    def pooled(self) -> dict[str, float]:
        """The metrics over all scored queries, and counts of what was left out.

        A metric's 95% interval is under `<metric>_ci_low` and `<metric>_ci_high`. It is NaN if
        fewer than five units count, or if a sparse outcome has fewer than 15 events.

        Example:
            >>> dotime.evaluate("Zero", "demo").pooled["dir_acc_level"]
            0.0
        """
        require_polars("reading results")
        n_without_queries = self._queries["query"].null_count()
        no_history = self._queries.get_column("no_history", default=pl.Series(dtype=pl.Boolean))
        return self._pooled_sums.summary(0, self.run) | {
            "n_diverged": self.run.n_diverged,
            "n_without_history": self.run.n_without_history,
            "n_queries_without_history": int(no_history.sum()),
            "n_self_queries": int(self._queries["self_query"].sum()),
            "n_without_truth": self._queries["y_true"].null_count() - n_without_queries,
            "n_without_queries": n_without_queries,
            "n_failed": self._episodes["error"].count(),
        }

    @cached_property
    def self_queries(self) -> dict[str, float]:
        """The metrics over the queries whose answer the Problem gives away.

        Example:
            >>> dotime.evaluate("Zero", "demo").self_queries["n"]
            0
        """
        return self._tables.self_query_sums().summary(0, self.run)

    @property
    def headline(self) -> list[str]:
        """The names of the metrics to read first, starting with the default one.

        Example:
            >>> dotime.evaluate("Zero", "demo").headline[:3]
            ['scaled_mae', 'rmse', 'mae']
        """
        default, metrics = self.default_metric, self._tables.metrics
        names = [name for name, metric in metrics.items() if metric.is_printed(default)]
        return sorted(names, key=lambda name: name != default)

    def by(self, *keys: str | pl.Expr) -> pl.DataFrame:
        """Break the scores down.

        It covers the queries that `pooled` does. By "self_query" or "no_history", it also covers
        those that this column sets apart.

        Args:
            *keys: Columns of `queries`, such as "structure", "horizon" or an attribute of your
                own, or Polars expressions of them.

        Returns:
            A row for each cell, with its keys, `n`, `n_units`, and the metrics with intervals.

        Raises:
            UsageError: No key is given, or there is no such column.

        Example:
            >>> dotime.evaluate("Mean", "demo").by("structure")["n"].to_list()
            [50, 50, 50, 50]
        """
        if not keys:
            raise UsageError("by() needs a column or an expression; `pooled` has the totals")
        cells, sums = self._tables.sums(self._tables.metrics.values(), keys)
        with_rows = np.unique(sums.cells).tolist()
        # With no cell, the summary of an empty one still gives the columns.
        summaries = [sums.summary(cell, self.run) for cell in with_rows or [0]]
        scores = pl.DataFrame(summaries).fill_nan(None).head(len(with_rows))
        key_columns = [gathered(column, with_rows) for column in cells]
        return pl.DataFrame([*key_columns, *(own for own in scores if own.name not in cells)])

    def to_submission(self) -> dict[str, Any]:
        """Make an entry for the DoTime authors' leaderboard.

        A model that gives quantiles is entered with its median.

        Returns:
            A dict in their schema `ctp-submission/1`, ready for `json.dump`. It also has
            `self_reported` if the results are, and `suite_version` if a newer one is published.

        Raises:
            UsageError: The results are not of the published protocol on a whole suite with its
                own queries, the suite is not the published one of its name, or the model failed
                on an episode or was scored in sample.

        Example:
            >>> entry = dotime.evaluate("Mean", "demo", protocol="published").to_submission()
            >>> entry["schema"], entry["n_episodes"]
            ('ctp-submission/1', 200)
        """
        return submission(self.run, self.pooled, self.by("structure"), self.queries)

    def save(self, path: StrPath) -> None:
        """Write one Parquet file, a row a query, with the run in its metadata.

        Args:
            path: The file, which is replaced if it exists.

        Raises:
            OSError: It cannot be written.

        Example:
            >>> import tempfile
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     dotime.evaluate("Mean", "demo").save(f"{folder}/mean.parquet")
            ...     dotime.Results.load(f"{folder}/mean.parquet").model
            'Mean'
        """
        require_polars("saving results")
        tables = self._queries, self._episodes, self._stage_errors
        write_results(Path(path).expanduser(), self.run, *tables)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read results that this or an earlier release saved. `save` has an example.

        Args:
            path: The file.

        Returns:
            The results, with the point scores that they had.

        Raises:
            NotFoundError: There is no such file.
            DataError: It is damaged, or not a file of results.
        """
        require_polars("loading results")
        return cls(*read_results(Path(path).expanduser()))

    def __repr__(self) -> str:
        run, pooled = self.run, self.pooled
        size = "{n:,} queries, {n_episodes:,} episodes, {n_units:,} units".format(**pooled)
        lines = [f"{run.model} on {run.suite} ({', '.join(_conditions(run))}): {size}"]
        lines += map(self._metric_line, self.headline)
        if run.variables:
            lines.append(f"variables scored: {first_few(run.variables, 12)}")
        lines += [*_how_to_read(run), *self._too_few_events()]
        lines += [*self._dominant_units(), *self._without_history(), *self._what_was_set_apart()]
        return "\n  ".join(lines)

    @property
    def _tables(self) -> Tables:
        require_polars("reading results")
        return self._made_tables

    @cached_property
    def _made_tables(self) -> Tables:
        return Tables(self.run, self._queries, self._episodes, self._stage_errors)

    @cached_property
    def _pooled_sums(self) -> UnitSums:
        return self._tables.sums(self._tables.metrics.values())[1]

    def _metric_line(self, name: str) -> str:
        line = f"{name:<24}{self.pooled[name]:>9.4g}"
        low, high = (self.pooled.get(f"{name}_ci_{end}", np.nan) for end in ("low", "high"))
        if np.isnan(low) or self._tables.metrics[name].is_raw:
            return line
        return f"{line}  [{low:.4g}, {high:.4g}]"

    def _too_few_events(self) -> list[str]:
        sums = self._pooled_sums
        lacks_events = sums.lacks_events(sums.metrics[self.default_metric], 0)
        if not lacks_events or self.run.is_published_protocol or len(sums.units) < MIN_UNITS:
            return []
        return [
            f"no intervals: fewer than {MIN_EVENTS} units have an event (an answer other than the "
            "most common one), or the model misses fewer than that"
        ]

    def _dominant_units(self) -> list[str]:
        sums = self._pooled_sums
        if len(sums.units) <= MANY_UNITS:
            return []
        lines = []
        for name in self.headline:
            total, errors = sums.metrics[name].total, sums.sums[name][0]
            worst = errors.argmax()
            with np.errstate(all="ignore"):
                share = 1 if np.isinf(errors[worst]) else errors[worst] / errors.sum()
            if total and share > LARGE_SHARE:
                unit = self._tables.unit_names[int(sums.units[worst])]
                lines.append(f"{name}: unit {unit!r} alone is {share:.0%} of the {total}")
        return lines

    def _without_history(self) -> list[str]:
        count = self.pooled["n_queries_without_history"]
        if not count:
            return []
        is_apart = apart_without_history(self._queries, self.run.is_published_protocol)
        if self._queries.select(is_apart.any()).item():
            return [f"{count:,} queries with no history scored apart: see by('no_history')"]
        is_all = count == self.pooled["n"]
        which = "no query has a history" if is_all else f"{count:,} queries have no history"
        return [f"{which}: nothing tells a model the level, and Mean and AR1 predict 0"]

    def _what_was_set_apart(self) -> list[str]:
        run, pooled = self.run, self.pooled
        lines = [f"{pooled[key]:,} {text}" for key, text in PRINTED_COUNTS.items() if pooled[key]]
        if run.n_unscored_cells:
            count = run.n_unscored_cells
            lines.append(f"{count:,} predicted cells not scored: no query asks for them")
        if pooled["n_self_queries"] and not run.is_published_protocol:
            n_apart, rmse = pooled["n_self_queries"], self.self_queries["rmse"]
            lines.append(f"{n_apart:,} self-queries scored apart: rmse {rmse:.4g}")
        if "dir_acc_effect" in pooled and run.known_pairs_only:
            n_shared, n_episodes = self._episodes["shared_noise"].sum(), len(self._episodes)
            if n_shared < n_episodes:
                lines.append(
                    f"effects are scored only where the arms are known to share their noise: "
                    f"{n_shared:,} of {n_episodes:,} episodes"
                )
        return lines


def _how_to_read(run: Record) -> list[str]:
    lines = []
    if run.factual:
        lines.append(FACTUAL_NOTE)
    if run.default_metric == "scaled_rmse":
        lines += [
            "scaled_rmse is the default metric, because these variables are sparse (they have two "
            f"values, or are mostly 0): {first_few(run.sparse_variables, 12)}",
            'an absolute error would rank "no event" above the true risk',
        ]
        if run.levels:
            lines.append("this model gave quantiles, so its median is scored in place of its mean")
    return lines


def _conditions(run: Record) -> list[str]:
    """What a reader must know before comparing these scores with others."""
    holds = {
        f"{run.settings['protocol']} protocol": True,
        "observed_future": run.observed_future,
        f"history of {run.history} row{'s' * (run.history != 1)}": run.history is not None,
        "no graph": not run.graph,
        "repaired": run.settings["repaired"],
        "self-reported": run.self_reported,
        "in sample": run.in_sample,
        "factual forecast": run.factual,
        "own queries": run.queries,
        "an earlier release's scale": run.scale not in (None, SCALE_VERSION),
    }
    return [condition for condition in holds if holds[condition]]
