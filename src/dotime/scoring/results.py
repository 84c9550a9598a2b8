"""Scores, with a record of what was scored and how."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
from polars import col
from pydantic_core import from_json

from dotime.core.ragged import Array
from dotime.errors import UsageError
from dotime.files import StrPath
from dotime.scoring.metrics import metrics_for
from dotime.scoring.results_file import read_results, write_results
from dotime.scoring.run_record import Run
from dotime.scoring.scored_rows import ScoredRows
from dotime.scoring.submission import submission
from dotime.scoring.summary import summary_text
from dotime.scoring.unit_sums import UnitSums

POSITION = "position of the row"
# With no intervention, the history ends at the first query.
HORIZON = col("step") - col("onset_step").fill_null(col("step").min().over("episode"))


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """A model's scores on a suite, and the predictions behind them. Printing it gives a summary.

    Get one from `evaluate`, `score` or `Results.load`.

    Attributes:
        run: The record of what was scored and how, with `suite`, `seed`, `levels` (of the
            quantiles), `whole_suite`, `self_reported`, `in_sample` and `n_unscored_cells`.
        _queries: For dotime's own use; read `queries`.
        _episodes: For dotime's own use; read `episodes`.

    Example:
        >>> results = dotime.evaluate("Mean", "demo")
        >>> results.model, results.default_metric, results.pooled["n"]
        ('Mean', 'scaled_mae', 200)
    """

    run: Run
    # Kept apart, since an episode's columns repeated for each query would take most of the memory.
    _queries: pl.DataFrame  # with one row, whose query is null, for an episode that has none
    _episodes: pl.DataFrame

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
        """`protocol`, `observed_future` and `repaired`, which results must share to compare."""
        return self.run.settings

    @property
    def default_metric(self) -> str:
        """The metric that ranks models. It depends on the suite and the protocol alone."""
        return self.run.default_metric

    @property
    def seconds(self) -> float | None:
        """The time spent in the model, summed over workers and resumptions. None if unknown."""
        return self.run.seconds

    @property
    def queries(self) -> pl.DataFrame:
        """A row a query, with its episode's columns.

        Beside `y_true` and `prediction` are the predictions of Mean (`mean`) and of AR1 (`hold`),
        the `scale` that scaled metrics divide by, and the `horizon` in steps since the onset.
        `failed` marks a baseline's prediction that stands in for the model's. A model's quantiles
        are `quantile_<level>`, and its answer without the intervention `obs_prediction`.

        Example:
            >>> dotime.evaluate("Zero", "demo").queries["prediction"].max()
            0.0
        """
        rows = self._joined(self.episodes).filter(col("query").is_not_null())
        return rows.with_columns(horizon=HORIZON).collect()

    @cached_property
    def episodes(self) -> pl.DataFrame:
        """A row an episode, with its `error` if the model failed, and any stage RMSEs.

        Your own attributes are columns too: `attribute_<name>` if the name is taken.

        Example:
            >>> dotime.evaluate("Zero", "demo").episodes["error"].count()
            0
        """
        taken = {*self._queries.columns, *self._episodes.columns, "horizon", "quantile", "regime"}
        texts = self._episodes.get_column("attributes", default=pl.Series(dtype=pl.String))
        return self._episodes.drop("attributes", strict=False).hstack(_attributes(texts, taken))

    @cached_property
    def pooled(self) -> dict[str, float]:
        """The metrics over all scored queries, and counts of what was left out.

        A metric's 95% interval is under `<metric>_ci_low` and `<metric>_ci_high`.

        Example:
            >>> dotime.evaluate("Zero", "demo").pooled["dir_acc_level"]
            0.0
        """
        n_without_queries = self._queries["query"].null_count()
        return self._summary(self._pooled_sums, self._episodes) | {
            "n_diverged": self.run.n_diverged,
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
        return self._self_query_sums().summary(self.run.seed)

    @property
    def headline(self) -> list[str]:
        """The names of the metrics to read first, starting with the default one.

        Example:
            >>> dotime.evaluate("Zero", "demo").headline[:3]
            ['scaled_mae', 'rmse', 'mae']
        """
        first = self.default_metric
        if first == "relative_rmse":
            stages = [f"{stage}_" for stage in reversed(self._stages)]
            names = [f"{part}{name}" for part in ("", *stages) for name in (first, "win_rate")]
        else:
            names = [first, "rmse", "mae", "r2", "dir_acc_level"]
            names += ["dir_acc_effect", "dir_acc_effect_of_mean"]
        names += ["pinball" if first == "rmse" else "scaled_pinball", "coverage"]
        names += [f"obs_{first}", "effect_rmse"]
        return [name for name in dict.fromkeys(names) if name in self._pooled_sums.metrics]

    def by(self, *keys: str | pl.Expr) -> pl.DataFrame:
        """Break the scores down.

        It covers the queries that `pooled` does; by "self_query", it covers them all.

        Args:
            *keys: Columns of `queries`, such as "structure", "horizon" or an attribute of your
                own, or Polars expressions of them.

        Returns:
            A row for each cell, with its keys, its `n`, and the metrics with their intervals.

        Raises:
            UsageError: No key is given, or there is no such column.

        Example:
            >>> dotime.evaluate("Mean", "demo").by("structure")["n"].to_list()
            [50, 50, 50, 50]
        """
        if not keys:
            raise UsageError("by() needs a column or an expression; `pooled` has the totals")
        groups = self._cells(keys)
        names, scored = groups.columns[:-1], self._scored(with_self_queries="self_query" in groups)
        summaries = []
        for members in groups[POSITION]:
            positions = np.sort(members.to_numpy())
            own = self._rows(positions, scored[positions], self._stages)
            episodes = self._episodes[own.episode_positions[own.starts_episode]]
            summaries.append(self._summary(self._sums_of(own), episodes))
        metrics = pl.DataFrame(summaries).fill_nan(None).drop(names, strict=False)
        return groups.select(names).hstack(metrics).filter(col("n_episodes") > 0)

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
        return submission(self)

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
        write_results(Path(path).expanduser(), self.run, self._joined(self._episodes))

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read results that this or an earlier release saved. `save` has an example.

        Args:
            path: The file.

        Returns:
            The results, with the numbers that they had.

        Raises:
            NotFoundError: There is no such file.
            DataError: It is damaged, or not a file of results.
        """
        return cls(*read_results(Path(path).expanduser()))

    def __repr__(self) -> str:
        return summary_text(self)

    def _joined(self, episodes: pl.DataFrame) -> pl.LazyFrame:
        return self._queries.lazy().join(
            episodes.lazy(), on="episode", how="left", maintain_order="left"
        )

    def _cells(self, keys: Iterable[str | pl.Expr]) -> pl.DataFrame:
        """A row for each combination of the keys, and last, the positions of its queries."""
        rows = self._joined(self.episodes).with_columns(horizon=HORIZON)
        try:
            cells = rows.select(pl.int_range(pl.len()).alias(POSITION), *keys).collect()
        except pl.exceptions.PolarsError as error:
            raise UsageError(str(error).partition("\n\n")[0]) from None
        names = cells.columns[1:]
        return cells.group_by(names).agg(POSITION).sort(names, nulls_last=True)

    @property
    def _stages(self) -> list[str]:
        names = self._episodes.columns
        return [name.removesuffix("_hold_rmse") for name in names if name.endswith("_hold_rmse")]

    @cached_property
    def _pooled_sums(self) -> UnitSums:
        return self._sums(self._stages)

    def _sums(self, stages: list[str]) -> UnitSums:
        scored = self._scored(with_self_queries=False)
        return self._sums_of(self._rows(np.arange(len(scored)), scored, stages))

    def _self_query_sums(self) -> UnitSums:
        positions = self._queries["self_query"].arg_true().to_numpy()
        return self._sums_of(self._rows(positions, self._scored(True)[positions], []))

    def _scored(self, with_self_queries: bool) -> Array:
        scored = col("y_true").is_not_null()
        if not with_self_queries and self.settings["protocol"] != "published":
            scored &= ~col("self_query")
        return self._queries.select(scored).to_series().to_numpy()

    def _rows(self, positions: Array, scored: Array, stages: list[str]) -> ScoredRows:
        if not stages:  # stage errors count even where no query does
            positions, scored = positions[scored], scored[scored]
        return ScoredRows(self._queries, self._episodes, positions, scored, stages)

    def _sums_of(self, rows: ScoredRows) -> UnitSums:
        run, relative = self.run, self.default_metric == "relative_rmse"
        metrics = metrics_for(rows, run.levels, shared_noise=run.shared_noise, relative=relative)
        return UnitSums(rows, metrics)

    def _summary(self, sums: UnitSums, episodes: pl.DataFrame) -> dict[str, float]:
        summary = sums.summary(self.run.seed)
        for column in episodes:
            if column.name.partition("_")[0] in self._stages:
                # Scales differ by thousands between systems, so a raw error is given within one.
                mean: Any = column.mean()
                summary[column.name] = mean if len(sums.units) == 1 and mean is not None else np.nan
        return summary


def _attributes(texts: pl.Series, taken: Collection[str]) -> list[pl.Series]:
    """A column for each key of the episodes' JSON objects."""
    texts = texts.fill_null("{}")
    distinct = [from_json(text) for text in texts.unique().sort()]
    names, columns = dict.fromkeys(name for own in distinct for name in own), []
    for name in names:
        label = name
        while label in taken or (label != name and label in names):
            label = f"attribute_{label}"
        columns.append(pl.Series(label, [own.get(name) for own in distinct], strict=False))
    return pl.DataFrame(columns)[texts.rank("dense") - 1].get_columns() if columns else []
