"""Which episodes and queries a protocol scores, and against which values."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
import polars as pl
from polars import col

from dotime.core.ragged import Ragged
from dotime.errors import UsageError, unknown
from dotime.files import digest
from dotime.scoring.predictions import Predictions, median, quantile_column
from dotime.scoring.references import references, scales
from dotime.scoring.results import Results
from dotime.scoring.run_record import Run
from dotime.scoring.unit_sums import unit_numbers
from dotime.store import index_schema
from dotime.store.admission import admit
from dotime.store.forks import require_polars
from dotime.suite.benchmark_suite import BenchmarkSuite
from dotime.version import VERSION
from dotime.views import scans

Protocol: TypeAlias = Literal["default", "published"]

EPISODE_COLUMNS = [
    name
    for name in index_schema.EPISODE_COLUMNS
    if name not in ("effect", "self_query", "metadata")
]


def check_arms(both_arms: bool, observed_future: bool) -> None:
    if both_arms and observed_future:
        raise UsageError("both_arms asks for the observational arm, which observed_future shows")


class Selection:
    """A suite under a protocol. `episodes` are those that count, in order of id."""

    def __init__(
        self, suite: BenchmarkSuite, protocol: Protocol, observed_future: bool | None
    ) -> None:
        if protocol not in ("default", "published"):
            raise unknown("protocol", protocol, ["default", "published"])
        require_polars("scoring")
        stored, self._published = suite.source.stored.current(), protocol == "published"
        if self._published and stored.repaired:
            stored = admit(stored.folder, stored.root, repair=False)
        self.source = replace(suite.source, stored=stored)
        # It reads any episode by id, and is small to send to a worker.
        self.suite = BenchmarkSuite.over(replace(self.source, episodes=range(0)), suite.format)
        self.settings = {
            "protocol": protocol,
            "observed_future": observed_future,
            "repaired": stored.repaired,
        }
        index = scans.scan_index(self.source)
        # With the diverged ones, which a table of predictions may have too.
        self.all_episodes = every = index.select(
            "episode", *EPISODE_COLUMNS, "attributes", "default_metric"
        ).collect()
        self.episodes = every if self._published else every.filter(~col("diverged"))
        self.ids = self.episodes["episode"].to_numpy()
        if not len(self.ids):
            raise UsageError(f"{suite!r} has no episode to score")
        if not self.episodes["n_queries"].sum():
            raise UsageError(f"{suite!r} has no queries to score; add some with with_queries")
        stated = every["default_metric"].unique().to_list()
        usual = "rmse" if self._published else "scaled_mae"
        self.default_metric: str = (len(stated) == 1 and stated[0]) or usual
        self.is_relative = self.default_metric == "relative_rmse"

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What a result or a checkpoint must share with another."""
        return {
            "fingerprint": self.source.stored.fingerprint,
            "selection": digest(sorted(self.source.episodes), self.ids.tolist())[:16],
            "queries": self.source.questions.digest if self.source.questions else None,
        }

    @cached_property
    def queries(self) -> pl.DataFrame:
        """A row for each query of `episodes`, with its true values."""
        prefix = "stored_" if self._published else ""
        lists = {
            **{name: f"query_{name}" for name in ("var", "step", "time")},
            **{name: f"{prefix}{name}" for name in ("y_true", "y_obs")},
        }
        index = scans.scan_index(self.source).filter(~col("diverged") | self._published)
        values = {
            name: index.filter(col("n_queries") > 0).select(col(stored).explode()).collect()[stored]
            for name, stored in lists.items()
        }
        asked = Ragged(np.empty(len(values["var"]), bool), self.episodes["n_queries"].to_numpy())
        numbers = col("y_true", "y_obs", "effect")
        return (
            pl.DataFrame({"episode": asked.each(self.ids), "query": asked.places, **values})
            .with_columns(effect=col("y_true") - col("y_obs"))
            .with_columns(pl.when(numbers.is_finite()).then(numbers))
        )

    def no_predictions(self, both_arms: bool) -> Predictions:
        return Predictions(self.ids, self.episodes["n_queries"].to_numpy(), both_arms)

    def results(self, predictions: Predictions, **run: Any) -> Results:
        """`run` has the fields of the record that describe the model."""
        columns = dict(self.references)
        queries = self.queries.with_columns(self_query=columns.pop("self_query"))
        errors = pl.repeat(None, len(self.ids), dtype=pl.String, eager=True)
        if predictions.errors:
            errors = errors.scatter(
                *map(list, zip(*sorted(predictions.errors.items()), strict=True))
            )
        episodes = self.episodes.drop("default_metric").with_columns(error=errors)
        if self.is_relative:
            stage_errors = predictions.stage_errors.items()
            episodes = episodes.hstack([pl.Series(*one, nan_to_null=True) for one in stage_errors])
        scale = self._scales(queries, columns.pop("spread"))
        queries = queries.with_columns(
            **self._answers(predictions, columns), **columns, scale=scale
        )
        if len(unasked := episodes.filter(col("n_queries") == 0).select("episode")):
            queries = pl.concat([queries, unasked], how="diagonal").sort("episode", "query")
        shared = episodes["shared_noise"].drop_nulls()
        is_whole = len(self.all_episodes) == self.source.stored.starts[-1]
        record = Run(
            suite=str(self.source.stored),
            **self.identity,
            settings=self.settings,
            default_metric=self.default_metric,
            n_diverged=len(self.all_episodes) - len(self.ids),
            shared_noise=bool(len(shared) and shared.all()),
            whole_suite=is_whole and not self.source.questions,
            official=self.source.stored.official,
            levels=predictions.levels,
            version=VERSION,
            **run,
        )
        return Results(record, queries, episodes)

    @cached_property
    def references(self) -> dict[str, Any]:
        """What each query is measured against."""
        size, start = int(self.episodes["n_queries"].sum()), 0
        columns: dict[str, Any] = {name: np.empty(size) for name in ("mean", "hold", "spread")}
        columns["self_query"] = np.empty(size, bool)
        asked = self.episodes.filter(col("n_queries") > 0)["episode"].to_numpy()
        for chunk in self.suite.reader.chunks(asked):  # type: ignore[arg-type]
            own = slice(start, start := start + len(chunk.rows.query_var.values))
            for name, values in references(chunk).items():
                columns[name][own] = values
        return columns

    def _scales(self, queries: pl.DataFrame, spread: Any) -> Any:
        """Queries that are set apart have scales of their own, so they move no other's."""
        units = unit_numbers(self.episodes).repeat(self.episodes["n_queries"].to_numpy())
        apart = queries["self_query"].to_numpy() & (not self._published)
        unknown = queries["y_true"].is_null().to_numpy()
        return scales(spread, units, queries["var"].to_numpy(), apart, unknown)

    def _answers(self, predictions: Predictions, baselines: dict[str, Any]) -> dict[str, Any]:
        """Where the model gave no answer the baseline's stands in, and `failed` says so."""
        holds = self.episodes["default_metric"].eq_missing("relative_rmse").to_numpy()
        holds = holds.repeat(self.episodes["n_queries"].to_numpy())
        stand_in = np.where(holds, baselines["hold"], baselines["mean"])

        def completed(values: Any) -> Any:
            return np.where(np.isnan(values), stand_in, values)

        point = median(predictions.levels, predictions.values)
        columns = {"prediction": completed(point), "failed": np.isnan(point)}
        for level, values in zip(predictions.levels, predictions.values, strict=False):
            columns[quantile_column(level)] = completed(values)
        if (untreated := predictions.obs_values) is not None:
            columns |= {"obs_prediction": completed(untreated), "obs_failed": np.isnan(untreated)}
        return columns
