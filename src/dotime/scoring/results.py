"""Scores, with a record of what was scored and how."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import polars as pl
from polars import col

from dotime.errors import DataError, UsageError
from dotime.files import StrPath
from dotime.interfere.stages import STAGE_COLUMNS, STAGES
from dotime.scoring.metrics import Tally
from dotime.scoring.results_file import read_results, write_results

POSITION = "position of the row"
QUERY_COLUMNS = ("query", "var", "step", "time", "self_query", "y_true", "y_obs", "effect")
QUERY_COLUMNS_OF_MODELS = ("prediction", "mean", "hold")


@dataclass(frozen=True)
class Run:
    model: str
    suite: str  # name@version
    fingerprint: str  # of the shards
    selection: str  # a digest of the episodes asked for
    settings: dict[str, Any]  # those that make two results incomparable
    seed: int
    n_diverged: int  # left out
    shared_noise: bool  # so effects are counterfactual, and their direction is scored
    scenarios: bool  # Interfere systems, which are pooled by relative error
    self_reported: bool = False  # made elsewhere, so what the model saw is unknown


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    run: Run
    rows: pl.DataFrame  # a row a query with its episode's columns; one row for an episode with none

    @property
    def model(self) -> str:
        return self.run.model

    @property
    def fingerprint(self) -> str:
        return self.run.fingerprint

    @property
    def settings(self) -> dict[str, Any]:
        return self.run.settings

    @property
    def queries(self) -> pl.DataFrame:
        """A row a query: the truth, the prediction, and those of Mean and of AR1 (`hold`)."""
        return self.rows.filter(col("query").is_not_null())

    @property
    def episodes(self) -> pl.DataFrame:
        """A row an episode, with its `error` if the model failed, and any stage RMSEs."""
        per_query = [*QUERY_COLUMNS, *QUERY_COLUMNS_OF_MODELS]
        return self.rows.drop(per_query).unique("episode", maintain_order=True)

    @cached_property
    def pooled(self) -> dict[str, float]:
        """The metrics over all scored queries, and counts of what was left out."""
        queries = self.queries
        return self.tally().summary(self.run.seed) | {
            "n_diverged": self.run.n_diverged,
            "n_self_queries": int(queries["self_query"].sum()),
            "n_without_truth": queries["y_true"].null_count(),
            "n_without_queries": self.rows["query"].null_count(),
            "n_failed": int(self.episodes["error"].count()),
        }

    @cached_property
    def self_queries(self) -> dict[str, float]:
        """The metrics over the queries whose answer the Problem gives away."""
        return self.tally(self.rows.filter("self_query"), stages=False).summary(self.run.seed)

    def by(self, *keys: str | pl.Expr) -> pl.DataFrame:
        """The metrics in each cell of columns or expressions of `queries`, with its `n`.

        It covers the queries that `pooled` does; by "self_query", it covers them all.
        """
        if not keys:
            raise UsageError("by() needs a column or an expression; `pooled` has the totals")
        try:
            cells = self.rows.select(pl.int_range(pl.len()).alias(POSITION), *keys)
        except pl.exceptions.PolarsError as error:
            cause = str(error).partition("\n\n")[0]
            raise UsageError(cause) from None
        names, rows = cells.columns[1:], self._scored(with_self_queries="self_query" in cells)
        groups = cells.group_by(names).agg(POSITION).sort(names, nulls_last=True)
        summaries = [
            self.tally(rows[members]).summary(self.run.seed) for members in groups[POSITION]
        ]
        metrics = pl.DataFrame(summaries).fill_nan(None).drop(names, strict=False)
        table = groups.select(names).hstack(metrics)
        return table.filter(col("n_episodes") > 0)

    def tally(self, rows: pl.DataFrame | None = None, *, stages: bool = True) -> Tally:
        rows = self._scored(with_self_queries=False) if rows is None else rows
        if not stages or STAGE_COLUMNS[0] not in rows:  # stage errors count where no query does
            rows = rows.drop(STAGE_COLUMNS, strict=False).filter(col("y_true").is_not_null())
        return Tally(rows, effects=self.run.shared_noise, relative=self.run.scenarios)

    def _scored(self, *, with_self_queries: bool) -> pl.DataFrame:
        if with_self_queries or self.settings["protocol"] == "published":
            return self.rows
        return self.rows.with_columns(pl.when(~col("self_query")).then("y_true").alias("y_true"))

    def save(self, path: StrPath) -> None:
        """One Parquet file of `rows`, with the run in its metadata."""
        write_results(Path(path).expanduser(), asdict(self.run), self.rows)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        record, rows = read_results(Path(path).expanduser())
        try:
            return cls(Run(**record), rows)
        except TypeError:
            raise DataError(f"{path}: the record of its run is damaged") from None

    @property
    def headline(self) -> list[str]:
        """The metrics to read first, the ranking one first."""
        if STAGE_COLUMNS[0] in self.rows:
            return [f"{s}_{m}" for s in reversed(STAGES) for m in ("relative_rmse", "win_rate")]
        if self.run.scenarios:
            return ["relative_rmse", "win_rate"]
        effect = ["dir_acc_effect", "dir_acc_effect_of_mean"] if self.run.shared_noise else []
        return ["rmse", "mae", "r2", "dir_acc_level", *effect]

    def __repr__(self) -> str:
        pooled, run = self.pooled, self.run
        notes = [f"{run.settings['protocol']} protocol"]
        notes += [key for key, value in run.settings.items() if value is True]
        notes += ["self-reported"] * run.self_reported
        size = "{n:,} queries, {n_episodes:,} episodes, {n_units:,} units".format(**pooled)
        lines = [f"{run.model} on {run.suite} ({', '.join(notes)}): {size}"]
        for name in self.headline:
            low, high = pooled.get(f"{name}_ci_low"), pooled.get(f"{name}_ci_high")
            spread = f"  [{low:.4g}, {high:.4g}]" if low is not None and low == low else ""
            lines.append(f"  {name:<24}{pooled[name]:>9.4g}{spread}")
        counts = {
            "n_diverged": "diverged episodes left out",
            "n_without_truth": "queries with no true value left out",
            "n_without_queries": "episodes have no query",
            "n_failed": "episodes failed, and score the baseline's prediction",
        }
        lines += [f"  {pooled[key]:,} {text}" for key, text in counts.items() if pooled[key]]
        if pooled["n_self_queries"] and run.settings["protocol"] != "published":
            rmse = self.tally(self.rows.filter("self_query")).total()["rmse"]
            lines.append(
                f"  {pooled['n_self_queries']:,} self-queries scored apart: rmse {rmse:.4g}"
            )
        return "\n".join(lines)
