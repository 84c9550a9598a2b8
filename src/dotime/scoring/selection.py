"""Which episodes and queries a protocol scores, and against which values."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import polars as pl
from polars import col

from dotime.errors import UsageError, unknown
from dotime.files import digest
from dotime.interfere.stages import STAGE_COLUMNS
from dotime.scoring.results import QUERY_COLUMNS, QUERY_COLUMNS_OF_MODELS, Results, Run
from dotime.store import index_schema
from dotime.store.admission import admit
from dotime.store.forks import require_polars
from dotime.suite.benchmark_suite import BenchmarkSuite
from dotime.views import scans

Protocol: TypeAlias = Literal["default", "published"]

EPISODE_COLUMNS = [
    name
    for name in index_schema.EPISODE_COLUMNS
    if name not in ("effect", "self_query", "metadata")
]


class Task:
    def __init__(
        self, suite: BenchmarkSuite, protocol: Protocol, observed_future: bool | None
    ) -> None:
        if protocol not in ("default", "published"):
            raise unknown("protocol", protocol, ["default", "published"])
        require_polars("scoring")
        stored, published = suite.source.stored.current(), protocol == "published"
        if published and stored.repaired:
            stored = admit(stored.folder, stored.root, repair=False)
        self.source = replace(suite.source, stored=stored)
        self.settings = {
            "protocol": protocol,
            "observed_future": observed_future,
            "repaired": stored.repaired,
        }
        index = scans.scan_index(self.source)
        if published:
            as_stored = {name: col(f"stored_{name}") for name in ("y_true", "y_obs")}
            index = index.with_columns(**as_stored).with_columns(
                query_effect=col("y_true") - col("y_obs")
            )
        numbers = col("y_true", "y_obs", "effect")
        # As with a treated variable, the Problem gives these answers away.
        is_shown = (col("step") < col("onset_step")) | col("drivers").list.contains(col("var"))
        lists = {
            "query": pl.int_ranges("n_queries"),
            **{name: col(f"query_{name}") for name in ("var", "step", "time")},
            **{name: col(name) for name in ("y_true", "y_obs")},
            "effect": col("query_effect"),
        }
        # All of the selection. `ids` are the episodes that count.
        self.queries = (
            index.select("episode", "treated", **lists)
            .explode(list(lists))
            .select("episode", *lists, self_query=col("treated").list.contains(col("var")))
            .with_columns(pl.when(numbers.is_finite()).then(numbers))
            .join(index.select("episode", "onset_step", "drivers"), on="episode")
            .with_columns(col("self_query") | is_shown.fill_null(False))
            .drop("onset_step", "drivers")
            .collect()
        )
        self.episodes = index.select(
            "episode", *EPISODE_COLUMNS, is_scenario=col("default_metric").is_not_null()
        ).collect()
        scored = self.episodes if published else self.episodes.filter(~col("diverged"))
        self.ids: list[int] = scored["episode"].sort().to_list()
        if not self.ids:
            raise UsageError(f"{suite!r} has no episode to score")
        self.scenarios = bool(self.episodes["is_scenario"].all())

    @property
    def data(self) -> dict[str, Any]:
        """What a result or a checkpoint must share with another."""
        asked = [self.source.questions.digest] if self.source.questions else []
        return {
            "fingerprint": self.source.stored.fingerprint,
            "selection": digest(sorted(self.source.episodes), self.ids, *asked)[:16],
        }

    def results(
        self,
        finished: Iterable[Mapping[str, Any]],
        model: str,
        seed: int,
        self_reported: bool = False,
    ) -> Results:
        outcomes = sorted(finished, key=lambda outcome: outcome["episode"])
        per_episode = {
            "episode": self.ids,
            "error": pl.Series([o.get("error") for o in outcomes], dtype=pl.String),
        }
        if "stages" in outcomes[0]:
            for name in STAGE_COLUMNS:
                per_episode[name] = pl.Series(
                    [o["stages"][name] for o in outcomes], dtype=pl.Float64
                )
        episodes = pl.DataFrame(per_episode).join(
            self.episodes, on="episode", maintain_order="left"
        )
        queries = self.queries.join(episodes, on="episode", how="semi").sort("episode", "query")
        queries = queries.select("episode", *QUERY_COLUMNS).with_columns(
            pl.Series(name, [value for outcome in outcomes for value in outcome[name]], pl.Float64)
            for name in QUERY_COLUMNS_OF_MODELS
        )
        rows = episodes.join(queries, on="episode", how="left").sort("episode", "query")
        rest = pl.exclude(*queries.columns, *EPISODE_COLUMNS, "is_scenario")
        shared = episodes["shared_noise"].drop_nulls()
        run = Run(
            model,
            str(self.source.stored),
            **self.data,
            settings=self.settings,
            seed=seed,
            n_diverged=len(self.episodes) - len(self.ids),
            shared_noise=bool(len(shared) and shared.all()),
            scenarios=self.scenarios,
            self_reported=self_reported,
        )
        return Results(run, rows.select(*queries.columns, *EPISODE_COLUMNS, rest))
