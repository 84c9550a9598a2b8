"""Scoring predictions that were made elsewhere. Rows match by key, never by position."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from polars import col

from dotime.baselines.naive import Zero
from dotime.core.episode import Episode
from dotime.core.numbers import whole_number
from dotime.importers.tables.table import Table
from dotime.interfere import stages
from dotime.scoring.prediction_table import CELL_KEYS, keyed_rows, open_predictions, refuse
from dotime.scoring.results import Results
from dotime.scoring.runner import Job
from dotime.scoring.selection import Protocol, Task
from dotime.suite.locate import SuiteLike
from dotime.suite.opening import as_suite

REGIME_OF_STAGE = {"forecast": "obs", "response": "int"}


def score(
    predictions: Any,
    suite: SuiteLike,
    *,
    name: str | None = None,
    protocol: Protocol = "default",
    observed_future: bool = False,
    seed: int = 0,
) -> Results:
    """Score a frame, Parquet file or CSV of (episode, query, prediction).

    `query` is optional where each episode has one. Whole trajectories are
    (episode, regime, step, var, prediction). `observed_future` records what the model saw.
    """
    opened = as_suite(suite)
    task, seed = (
        Task(opened, protocol, True if observed_future else None),
        whole_number("seed", seed),
    )
    table = open_predictions(predictions)
    table = replace(table, rows=task.source.own_rows(table.rows))
    variables = opened.scan("variables").select("episode", "var", "name")
    rows = keyed_rows(table, task.episodes.select("episode", "name"), variables)
    is_cells = "step" in rows
    answers = _match_cells(table, rows, task) if is_cells else _match_queries(table, rows, task)
    by_episode = dict(
        answers.group_by("episode").agg(col("prediction").sort_by("query")).iter_rows()
    )
    outcomes = list(Job(Zero(), task.source).run(task.ids))  # for the baselines beside them
    for outcome in outcomes:
        outcome["prediction"] = by_episode.get(outcome["episode"], [])
    if task.scenarios and "regime" in rows and (rows["regime"] == "obs").any():
        parts = rows.partition_by("episode", as_dict=True)
        for outcome, episode in zip(outcomes, opened.take(task.ids), strict=True):
            outcome["hold"] = stages.held_answers(episode)
            outcome["stages"] = _stage_errors(
                table, parts.get((episode.id,), rows.clear()), episode
            )
    return task.results(outcomes, name or Path(table.origin).stem, seed, self_reported=True)


def _match_queries(table: Table, rows: pl.DataFrame, task: Task) -> pl.DataFrame:
    if "query" not in rows:
        if len(several := task.episodes.filter(col("n_queries") > 1)):
            episode, count = several.select("episode", "n_queries").row(0)
            raise table.fault(f"needs a query column, since episode {episode} has {count} queries")
        rows = rows.with_columns(query=pl.lit(0, pl.Int64))
    keys = ["episode", "query"]
    refuse(
        table,
        "the selected episodes have no",
        rows.select(keys).join(task.queries, on=keys, how="anti"),
    )
    return _answers(table, rows, task, keys)


def _match_cells(table: Table, rows: pl.DataFrame, task: Task) -> pl.DataFrame:
    keys = [key for key in CELL_KEYS if key in rows]
    inside = col("step").is_between(0, col("length") - 1) & col("var").is_between(
        0, col("n_vars") - 1
    )
    shapes = task.episodes.select("episode", "length", "n_vars")
    strays = rows.join(shapes, on="episode", how="left").filter(~inside.fill_null(False))
    refuse(table, "the selected episodes have no", strays.select(keys))
    return _answers(table, rows, task, keys)


def _answers(table: Table, rows: pl.DataFrame, task: Task, keys: list[str]) -> pl.DataFrame:
    """Each scored query's prediction. One with no true value needs none."""
    answers = (
        task.queries.filter(col("episode").is_in(task.ids))
        .with_columns(regime=pl.lit("int"))
        .join(rows.with_columns(given=True), on=keys, how="left")
    )
    needed = answers.filter(col("y_true").is_not_null())
    refuse(table, "no prediction for", needed.filter(col("given").is_null()).select(keys))
    finite = col("prediction").is_finite().fill_null(False)
    refuse(table, "the prediction is empty or not finite for", needed.filter(~finite).select(keys))
    return answers


def _stage_errors(table: Table, rows: pl.DataFrame, episode: Episode) -> dict[str, float | None]:
    scenario, onset = episode.scenario, episode.intervention.window[0]
    errors: dict[str, float | None] = {}
    for stage, regime in REGIME_OF_STAGE.items():
        intervention, truth = (scenario[key] for key in stages.STAGES[stage])
        # What a method is given need not be predicted: the first row and the driven columns.
        states = stages.hold(scenario, stage)
        states[1:, np.delete(np.arange(episode.n_vars), intervention.iv_idxs)] = np.nan
        given = rows.filter(col("regime") == regime, col("step") >= onset)
        states[given["step"].to_numpy() - onset, given["var"].to_numpy()] = given[
            "prediction"
        ].to_numpy()
        steps, variables = np.nonzero(np.isfinite(truth) & ~np.isfinite(states))
        lacking = pl.DataFrame({"step": steps + onset, "var": variables})
        keys = lacking.with_columns(episode=episode.id, regime=pl.lit(regime)).select(CELL_KEYS)
        refuse(table, "no finite prediction for", keys)
        errors |= stages.stage_errors(scenario, stage, states)
    return errors
