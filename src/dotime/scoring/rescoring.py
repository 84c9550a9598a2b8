"""This module scores saved results again, for example if an earlier release used another scale.

Passing the predictions as a plain table would lose the rest of the record: failures, quantiles, the
seed, and the fact that dotime itself ran the model.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
from polars import col

from dotime.core.ragged import Floats
from dotime.errors import UsageError
from dotime.interfere.stages import STAGE_COLUMNS
from dotime.scoring.predictions import quantile_column
from dotime.scoring.results import Results
from dotime.scoring.results_file import is_results_file
from dotime.scoring.task import Protocol, Task
from dotime.suite.benchmark_suite import BenchmarkSuite, suite_over

CELL_COLUMNS = ["episode", "step", "var"]
KEPT_FIELDS = ("self_reported", "in_sample", "n_unscored_cells", "revision", "seconds")


def saved_results(given: Any) -> Results | None:
    """Return `given` as Results if it is Results or a results file, and otherwise None."""
    if isinstance(given, str | os.PathLike) and is_results_file(Path(given).expanduser()):
        return Results.load(given)
    return given if isinstance(given, Results) else None


def rescore(
    saved: Results,
    suite: BenchmarkSuite,
    name: str | None,
    *,
    protocol: Protocol = "default",
    observed_future: bool = False,
    both_arms: bool = False,
    factual: bool = False,
    seed: int = 0,
) -> Results:
    """Score saved predictions again, on the episodes of the suite that they cover.

    An option that is left at its default keeps its recorded value.
    """
    run = saved.run
    if both_arms and "obs_prediction" not in saved._queries:
        raise UsageError(f"the results of {run.model} have no predictions for both_arms")
    task = Task(
        _as_it_was_asked(saved, suite),
        protocol=run.settings["protocol"] if protocol == "default" else protocol,
        observed_future=True if observed_future else run.observed_future,
        factual=bool(factual) or run.factual,
    )
    # A cell may be asked for twice, so the order among equal cells is a key too.
    repeat = pl.int_range(pl.len()).over(CELL_COLUMNS).alias("repeat")
    asked = task.queries.select(*CELL_COLUMNS, repeat, truth="y_true")
    rows = asked.join(
        saved._queries.with_columns(repeat),
        on=[*CELL_COLUMNS, "repeat"],
        how="left",
        maintain_order="left",
    )
    for misfits, cause in (
        (rows.filter(col("query").is_null()), "they lack a query of episode"),
        (rows.filter(col("truth").ne_missing(col("y_true"))), "a true value differs in episode"),
    ):
        if len(misfits):
            raise _other_data(saved, suite, f"{cause} {misfits['episode'][0]}")

    predictions = task.no_predictions(both_arms="obs_prediction" in rows)
    episodes = saved._episodes.filter(col("episode").is_in(task.episodes["episode"].implode()))
    # If the results do not say which queries failed, assume that all of a failed episode's did.
    failures = episodes.drop_nulls("error")["episode"].implode()
    rows = rows.with_columns(col("failed").fill_null(col("episode").is_in(failures)))
    columns = [quantile_column(level) for level in run.levels] or ["prediction"]
    predictions.levels = run.levels
    predictions.values = _answers(rows, columns, "failed")
    if predictions.obs_values is not None:
        predictions.obs_values = _answers(rows, ["obs_prediction"], "obs_failed")[0]
    predictions.errors = dict(episodes.select("error").with_row_index().drop_nulls().rows())
    for column in (name for name in STAGE_COLUMNS if name in episodes):
        predictions.stage_errors[column] = episodes[column].to_numpy()
    kept = {field: getattr(run, field) for field in KEPT_FIELDS}
    return task.results(predictions, model=name or run.model, seed=seed or run.seed, **kept)


def _as_it_was_asked(saved: Results, suite: BenchmarkSuite) -> BenchmarkSuite:
    """Return the suite with the episodes, queries and input limits that the results used."""
    run, source = saved.run, suite.source
    scored = set(saved._episodes["episode"])
    if max(scored) >= source.stored.starts[-1]:
        raise _other_data(saved, suite, f"it has no episode {max(scored)}")
    # An episode that was left out has no row in the results, but is included in their counts.
    n_selected = len(scored) + run.n_diverged + run.n_without_history
    if n_selected != len(suite) or not scored <= set(suite.ids):
        source = replace(source, episodes=sorted(scored.intersection(suite.ids)))
    if not source.episodes:
        raise _other_data(saved, suite, "they share no episode")
    suite = suite_over(replace(source, history=run.history, graph=run.graph))
    if run.queries and not source.override:
        is_selected = col("episode").is_in(pl.Series(source.episodes).implode())
        cells = saved._queries.drop_nulls("query").filter(is_selected).select(CELL_COLUMNS)
        return suite.with_queries(cells.with_columns(suite=pl.lit(source.label)))
    return suite


def _answers(rows: pl.DataFrame, columns: list[str], failed: str) -> Floats:
    """Return the columns as rows of an array, with NaN where the model gave no answer."""
    return rows.select(pl.when(~col(failed)).then(col(columns))).to_numpy().T


def _other_data(saved: Results, suite: BenchmarkSuite, cause: str) -> UsageError:
    return UsageError(
        f"the results of {saved.model} are for {saved.run.suite}, and do not fit {suite!r}: {cause}"
    )
