"""This module decides which episodes and queries a protocol scores, and against which values.

Predictions from a model, from a table and from saved results all become `Results` here, so a
prediction gets the same score wherever it came from.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
import polars as pl
import pyarrow as pa
from polars import col

from dotime.core.ragged import Array, spans
from dotime.errors import UsageError, unknown
from dotime.files import digest
from dotime.forks import require_polars
from dotime.format.episode_columns import EPISODE_COLUMNS
from dotime.interfere.stages import STAGE_COLUMNS
from dotime.scoring.columns import (
    IS_SCORABLE,
    episode_positions,
    horizons,
    is_scored,
    with_errors,
    with_pairs_of_arms,
)
from dotime.scoring.contrasts import contrasts_of_plans
from dotime.scoring.doses import doses
from dotime.scoring.histories import histories
from dotime.scoring.input_digests import INPUT_DIGESTS, input_digests
from dotime.scoring.logged_doses import refuse_logged_doses
from dotime.scoring.predictions import Predictions, median, quantile_column
from dotime.scoring.results import Results
from dotime.scoring.results_file import Record
from dotime.scoring.scales import FROM_HISTORY, Scales, floored
from dotime.store.admission import admit
from dotime.suite.benchmark_suite import BenchmarkSuite, reader_of, suite_over
from dotime.version import VERSION
from dotime.views.scans import scan_index

Protocol: TypeAlias = Literal["default", "published"]

# The episode columns that results keep.
KEPT_COLUMNS = [
    name for name in EPISODE_COLUMNS if name not in ("effect", "self_query", "metadata")
]
# Each column of the queries, and the list column of the index that it comes from.
QUERY_LISTS = {
    "var": "query_var",
    "step": "query_step",
    "time": "query_time",
    "y_true": "y_true",
    "y_obs": "y_obs",
    "self_query": "self_queries",
}
NEARLY_ALL = 0.95  # a few episodes may be too short to show that they share their noise


def check_arms(both_arms: bool, observed_future: bool) -> None:
    if both_arms and observed_future:
        raise UsageError(
            "both_arms asks the model to predict the observational arm, which observed_future "
            "shows it; pass only one of the two"
        )


def _require_answers(suite: BenchmarkSuite, queries: pl.DataFrame) -> None:
    """Raise if the suite has no answers. Those of self-queries do not count, as models see them."""
    unknown_to_models = queries.filter(~col("self_query") | col("self_query").all())
    if suite.source.stored.manifest.answers_in or not unknown_to_models["y_true"].count():
        raise UsageError(
            f"{suite!r} has no answers to score against. To make predictions for whoever holds "
            "them, use dotime.predict(model, suite), or the command dotime predict"
        )


def _asked(index: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each query with its true values, which are null if not finite."""
    numbers = spans(0, index["n_queries"].to_numpy())
    keys = {"episode": numbers.each(index["episode"].to_numpy()), "query": numbers.values}
    queries = pl.DataFrame(keys).hstack(index.select(col(*QUERY_LISTS).explode()))
    names = index["node_names"]
    counts = names.list.len().fill_null(0).to_numpy().astype(np.int64)
    variables = queries["var"].to_numpy()
    places = numbers.each(counts.cumsum() - counts) + variables
    places = pl.Series(pa.array(places, mask=variables >= numbers.each(counts)))
    queries = queries.with_columns(
        effect=col("y_true") - col("y_obs"),
        var_name=names.filter(counts > 0).explode().gather(places),
    )
    values = col("y_true", "y_obs", "effect")
    return queries.with_columns(pl.when(values.is_finite()).then(values))


def _wholly_without_history(queries: pl.DataFrame) -> pl.Series:
    """Return the episodes that have nothing to score for lack of history. Models skip them."""
    if not queries.select((col("no_history") & ~col("scored")).any()).item():
        return queries["episode"].clear()
    by_episode = queries.filter(IS_SCORABLE).group_by("episode").agg(col("no_history").all())
    return by_episode.filter("no_history")["episode"]


class Task:
    """What a model is asked, and what its answers are measured against.

    Attributes:
        all_episodes: The selected episodes, sorted by id. A table of predictions may cover any.
        episodes: The episodes that count. The default protocol leaves out those that diverged, and
            those with no history.
        queries: A row for each query of `episodes`, with its true values, its scale, and the
            predictions of Mean (`mean`) and of AR1 (`hold`). `no_history` says that its
            variable was never observed before, `sparse` that the variable is sparse, and `scored`
            that the query counts in the pooled scores.
    """

    def __init__(
        self, suite: BenchmarkSuite, protocol: Protocol, observed_future: bool | None, factual: bool
    ) -> None:
        if protocol not in ("default", "published"):
            raise unknown("protocol", protocol, ["default", "published"])
        require_polars("scoring")
        self._is_published = protocol == "published"
        stored = suite.source.stored.current()
        if self._is_published and stored.repaired:
            stored = admit(stored.folder, stored.root, repair=False)
        self.source = replace(suite.source, stored=stored)
        # This empty selection can read any episode by id, and is cheap to send to a worker.
        self.suite = suite_over(replace(self.source, episodes=range(0)), suite.format)
        self.settings = {
            "protocol": protocol,
            "observed_future": observed_future,
            "repaired": stored.repaired,
        }
        prefix = "stored_" if self._is_published else ""
        lists = QUERY_LISTS | {name: prefix + name for name in ("y_true", "y_obs")}
        columns = ["episode", *KEPT_COLUMNS, "attributes", "default_metric"]
        index = scan_index(self.source).select(*columns, "node_names", **lists).collect()
        self.all_episodes = index.select(columns)
        self._is_kept = ~col("diverged") | self._is_published
        self.episodes = self.all_episodes.filter(self._is_kept)
        if self.episodes.is_empty():
            raise UsageError(f"{suite!r} has no episode to score")
        if not self.episodes["n_queries"].sum():
            raise UsageError(f"{suite!r} has no queries to score; add some with with_queries")
        self._n_diverged = len(self.all_episodes) - len(self.episodes)

        asked = _asked(index.filter(self._is_kept, col("n_queries") > 0))
        del index  # its lists take as much memory as the queries do
        _require_answers(suite, asked)

        self._scales = Scales(stored)
        self._digests = self._scales.digests(self.episodes["episode"].to_numpy())
        queries = self._with_references(asked)
        queries = queries.with_columns(no_history=IS_SCORABLE & (col("n_observed") == 0))
        queries = queries.with_columns(scored=is_scored(self._is_published))
        left_out = _wholly_without_history(queries)
        self._n_without_history = len(left_out)
        has_history = ~col("episode").is_in(left_out.implode())
        self.queries = queries.filter(has_history).drop("n_observed")
        self.episodes = self.episodes.with_columns(**self._digests).filter(has_history)
        self.ids = self.episodes["episode"].to_numpy()
        self._is_factual = factual
        if not factual:
            refuse_logged_doses(reader_of(self.suite), self._scales, self.ids)

        self.default_metric = self._default_metric()
        self.is_relative = self.default_metric == "relative_rmse"

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The facts that a checkpoint must share with the run that resumes it."""
        # Include the episodes with no history, so that the digest matches an earlier release's.
        kept = self.all_episodes.filter(self._is_kept)["episode"].to_list()
        return {
            "fingerprint": self.source.stored.fingerprint,
            "selection": digest(sorted(self.source.episodes), kept)[:16],
            "queries": self.source.override.digest if self.source.override else None,
        }

    @property
    def references(self) -> dict[str, Array]:
        """The predictions of Mean (`mean`) and of AR1 (`hold`), from the whole history."""
        return {name: self.queries[name].to_numpy() for name in ("mean", "hold")}

    def no_predictions(self, both_arms: bool) -> Predictions:
        """Return empty Predictions, with room for an answer to each query."""
        return Predictions(self.ids, self.episodes["n_queries"].to_numpy(), both_arms)

    def results(self, predictions: Predictions, **about_model: Any) -> Results:
        """Build the Results. `about_model` has the record's fields that describe the model."""
        cells = (self.queries[name].to_numpy() for name in ("episode", "step"))
        dose = doses(reader_of(self.suite).index, *cells)
        queries = self.queries.with_columns(dose, **self._answers(predictions))
        unasked = self.episodes.filter(col("n_queries") == 0).select("episode")
        if len(unasked):  # give each one empty row, so that the results file has it
            queries = pl.concat([queries, unasked], how="diagonal").sort("episode", "query")
            queries = queries.with_columns(col("scored").fill_null(False))
        contrasts = contrasts_of_plans(queries, self.episodes, episode_positions(queries))
        queries = queries.with_columns(horizons(queries, self.episodes), contrast=contrasts)
        queries = with_pairs_of_arms(with_errors(queries), self.episodes)

        errors = pl.repeat(None, len(self.ids), dtype=pl.String, eager=True)
        if predictions.errors:
            failed = sorted(predictions.errors)
            errors = errors.scatter(failed, [predictions.errors[position] for position in failed])
        episodes = self.episodes.drop("default_metric", *INPUT_DIGESTS).with_columns(
            # Diverged runs are all zeros, so their digests would match each other.
            run_digest=pl.when(~col("diverged")).then("run_digest"),
            error=errors,
        )

        stage_errors = predictions.stage_errors if self.is_relative else {}
        episodes = episodes.with_columns(
            pl.Series(name, stage_errors[name], nan_to_null=True)
            for name in STAGE_COLUMNS
            if name in stage_errors
        )
        return Results(self._record(predictions, about_model), queries, episodes)

    def _record(self, predictions: Predictions, about_model: dict[str, Any]) -> Record:
        source = self.source
        has_every_episode = len(self.all_episodes) == source.stored.starts[-1]
        return Record(
            suite=str(source.stored),
            **self.identity,
            settings=self.settings,
            default_metric=self.default_metric,
            n_diverged=self._n_diverged,
            n_without_history=self._n_without_history,
            shared_noise=self._shares_noise(),
            known_pairs_only=not self._is_published,
            history=source.history,
            graph=source.graph,
            variables=self._variable_names(),
            sparse_variables=self._sparse_names(),
            whole_suite=has_every_episode and not source.override,
            official=source.stored.official,
            levels=predictions.levels,
            factual=self._is_factual,
            version=VERSION,
            **about_model,
        )

    def _default_metric(self) -> str:
        """Return the metric that all episodes state, as Interfere's do, or else the protocol's."""
        stated: list[str | None] = self.all_episodes["default_metric"].unique().to_list()
        if len(stated) == 1 and stated[0]:
            return stated[0]
        if self._is_published:
            return "rmse"
        is_sparse = self._scored().select(col("sparse").any()).collect().item()
        return "scaled_rmse" if is_sparse else "scaled_mae"

    def _with_references(self, queries: pl.DataFrame) -> pl.DataFrame:
        """Add each query's scale and history statistics, such as the Mean baseline's prediction."""
        episodes, variables = queries["episode"].to_numpy(), queries["var"].to_numpy()
        columns = self._scales.at(episodes, variables)
        if self.source.override:
            self._end_histories_at_queries(columns, episodes)
        del columns["floor"]
        return queries.with_columns(**columns)

    def _end_histories_at_queries(self, columns: dict[str, Array], episodes: Array) -> None:
        """Recompute the history statistics of untreated episodes whose queries were replaced.

        With no intervention, a history ends at the first query, so `with_queries` moves its end.
        The stored history may contain the new answers, which must not affect a baseline or a scale.
        The new scale uses only the episode itself, so that its score does not depend on what the
        rest of its unit is asked.
        """
        untreated = self.episodes.filter(col("onset_step").is_null(), col("n_queries") > 0)
        ids = untreated["episode"].to_numpy()
        waiting = np.flatnonzero(np.isin(episodes, ids))
        for chunk in reader_of(self.suite).chunks(ids.tolist()):
            asked, n_vars = chunk.rows.query_var, chunk.rows.n_vars
            positions, waiting = np.split(waiting, [len(asked.values)])
            in_chunk = asked.each(n_vars.cumsum() - n_vars) + asked.values
            found = histories(chunk)
            scales = floored(found.spread[in_chunk], columns["floor"][positions])
            has_moved = found.n_observed[in_chunk] != columns["n_observed"][positions]
            has_moved &= ~columns["sparse"][positions]  # a sparse scale does not depend on history
            columns["scale"][positions[has_moved]] = scales[has_moved]
            for name in FROM_HISTORY:
                columns[name][positions] = getattr(found, name)[in_chunk]
            rows = self.episodes["episode"].to_numpy().searchsorted(chunk.rows.episode)
            self._digests["history_digest"][rows] = input_digests(chunk)["history_digest"]

    def _scored(self) -> pl.LazyFrame:
        """Return the queries whose errors are pooled."""
        return self.queries.lazy().filter("scored")

    def _shares_noise(self) -> bool:
        """Return whether enough episodes share their noise for `dir_acc` to be about effects."""
        if self._is_published:  # as in the paper, ignore episodes where it is unknown
            known = self.episodes["shared_noise"].drop_nulls()
            return bool(len(known) and known.all())
        is_shared = self.episodes["shared_noise"].fill_null(False)
        if is_shared.all() or not is_shared.any():
            return bool(is_shared.all())
        scored = self._scored().select("episode").unique().collect().to_series()
        is_shared = is_shared.filter(self.episodes["episode"].is_in(scored.implode()))
        return bool(is_shared.any() and is_shared.sum() >= NEARLY_ALL * len(is_shared))

    @cached_property
    def _variables(self) -> pl.DataFrame:
        """The scored variables, sorted by position, with their `name`, `label` and `sparse`."""
        named = self._scored().select("var", "sparse", name="var_name")
        distinct = named.unique().sort("var", "name")
        return distinct.with_columns(
            label=pl.coalesce("name", pl.format("var {}", "var"))
        ).collect()

    def _variable_names(self) -> tuple[str, ...]:
        """Return the scored variables' labels, or nothing if none has a name."""
        if not self._variables["name"].count():
            return ()
        return tuple(self._variables["label"].unique(maintain_order=True))

    def _sparse_names(self) -> tuple[str, ...]:
        return tuple(self._variables.filter("sparse")["label"].unique(maintain_order=True))

    def _answers(self, predictions: Predictions) -> dict[str, Any]:
        """Return the prediction columns. A missing answer gets the baseline's, and is `failed`."""
        is_relative = self.episodes["default_metric"].eq_missing("relative_rmse").to_numpy()
        is_relative = is_relative.repeat(self.episodes["n_queries"].to_numpy())
        stand_in = np.where(is_relative, self.references["hold"], self.references["mean"])

        def completed(values: Array) -> Array:
            return np.where(np.isnan(values), stand_in, values)

        point = median(predictions.levels, predictions.values)
        columns = {"prediction": completed(point), "failed": np.isnan(point)}
        for level, values in zip(predictions.levels, predictions.values, strict=False):
            columns[quantile_column(level)] = completed(values)
        if predictions.obs_values is not None:
            columns["obs_prediction"] = completed(predictions.obs_values)
            columns["obs_failed"] = np.isnan(predictions.obs_values)
        return columns
