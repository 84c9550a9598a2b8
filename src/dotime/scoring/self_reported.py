"""This module has `score`, which scores a table of predictions that were made elsewhere.

Rows are matched to queries by their keys, never by their position.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from polars import col

from dotime.core.numbers import flag, whole_number
from dotime.core.ragged import Floats
from dotime.files import StrPath
from dotime.interfere import stages
from dotime.places import StorageOptions
from dotime.scoring.prediction_table import (
    CELL_KEYS,
    QUERY_KEYS,
    key_columns,
    keyed_predictions,
    open_predictions,
    refuse,
)
from dotime.scoring.predictions import Levels, Predictions, checked_levels, crossing
from dotime.scoring.rescoring import rescore, saved_results
from dotime.scoring.results import Results
from dotime.scoring.task import Protocol, Task, check_arms
from dotime.suite.benchmark_suite import BenchmarkSuite, reader_of
from dotime.suite.locate import SuiteLike
from dotime.suite.opening import as_suite
from dotime.suite.suite_keys import INSIDE_EPISODE
from dotime.tables.clock import on_one_clock
from dotime.tables.keys import episode_names
from dotime.tables.table import Table
from dotime.views.scans import scan


def score(
    predictions: Any,
    suite: SuiteLike,
    *,
    name: str | None = None,
    protocol: Protocol = "default",
    observed_future: bool = False,
    both_arms: bool = False,
    factual: bool = False,
    seed: int = 0,
    cache_dir: StrPath | None = None,
    storage_options: StorageOptions = None,
) -> Results:
    """Score predictions that were made elsewhere. The results are marked as self-reported.

    Args:
        predictions: A frame, a Parquet file or a CSV file with the columns (episode, query,
            prediction). `query` is optional if each episode has only one. Whole trajectories can be
            given as (episode, regime, step, var, prediction) instead. `episode` and `var` may be
            ids or names. Quantiles go in columns such as `quantile_0.1`, or in rows with their
            level in a `quantile` column. Any `var`, `step` or `time` column is checked against the
            query, and `last_observed` against its history. Rows of episodes that are not selected
            are ignored, and a row that names a `failure` needs no prediction. You can also pass
            Results, or a results file, to score its predictions again with the same episodes,
            queries, protocol and seed.
        suite: A suite, or its name or path.
        name: The model's name in the results. It defaults to the file's name.
        protocol: "default" leaves diverged episodes and self-queries out of the scores. "published"
            scores them too, as the DoTime paper does.
        observed_future: Record that the model saw the whole observational arm.
        both_arms: Also score the predictions without the intervention, as `evaluate` does. They
            are the column `obs_prediction`, or the rows whose `regime` is "obs".
        factual: Allow doses that may have reacted to the outcome. The results are then marked as
            a forecast that says nothing about effects.
        seed: The seed of the bootstrap.
        cache_dir: The cache folder. It defaults to $DOTIME_CACHE, or else ~/.cache/dotime.
        storage_options: Options for fsspec, such as credentials, for a suite at a URL.

    Returns:
        The results, with the scores that `evaluate` would give a model with these predictions.

    Raises:
        DataError: A key is missing, repeated, unknown or ambiguous, a prediction is not finite,
            or quantiles cross.
        UsageError: The suite has no queries or no answers, its doses may have reacted to the
            outcome, or `both_arms` comes with `observed_future`.

    Example:
        >>> suite = dotime.load_benchmark("demo")
        >>> answers = suite.query("SELECT episode, query, y_true AS prediction FROM queries")
        >>> dotime.score(answers, suite).pooled["rmse"]
        0.0
    """
    check_arms(both_arms, observed_future)
    factual = flag("factual", factual)
    opened, seed = as_suite(suite, cache_dir, storage_options), whole_number("seed", seed)
    saved = saved_results(predictions)
    if saved is not None:
        options = {"observed_future": observed_future, "both_arms": both_arms, "factual": factual}
        return rescore(saved, opened, name, protocol=protocol, seed=seed, **options)
    task = Task(opened, protocol, True if observed_future else None, factual)
    table, rows = _read(predictions, task)
    if both_arms and "regime" not in rows and "obs_prediction" not in rows:
        raise table.fault(
            "needs a regime column, of 'obs' and 'int', or an obs_prediction column, for both_arms"
        )
    is_cells = "step" in key_columns(table)
    keys = [key for key in (CELL_KEYS if is_cells else QUERY_KEYS) if key in rows]

    # The published protocol may undo a repair of the history that the model was shown.
    if "last_observed" in rows and protocol == "default":
        _refuse_other_histories(table, rows, task.queries, [key for key in keys if key != "regime"])

    found = task.no_predictions(bool(both_arms))
    found.levels, by_level = _by_level(table, rows)
    asked = task.queries.with_columns(regime=pl.lit("int"))
    found.values = np.stack([_answers(table, own, asked, keys) for own in by_level.values()])
    crossed = pl.Series(crossing(found.values))
    refuse(table, "the quantiles cross for", asked.select(keys).filter(crossed))

    medians = by_level[0.5]
    if both_arms:
        untreated = asked.with_columns(regime=pl.lit("obs"), y_true=col("y_obs"))
        column = "prediction" if "regime" in rows else "obs_prediction"
        found.obs_values = _answers(table, medians, untreated, keys, column)
        asked = pl.concat([asked, untreated])
    _add_failures(medians, found)
    unscored = medians.join(asked.select(keys), on=keys, how="anti") if is_cells else rows.clear()
    if task.is_relative and "regime" in rows and (unscored["regime"] == "obs").any():
        _add_stage_errors(table, medians, task.suite, found)
        onsets = task.episodes.select("episode", "onset_step")
        in_stage = (col("step") >= col("onset_step")).fill_null(False)
        unscored = unscored.join(onsets, on="episode", how="left").filter(~in_stage)
    return task.results(
        found,
        model=name or Path(table.origin).stem,
        seed=seed,
        self_reported=True,
        n_unscored_cells=len(unscored),
    )


def _read(predictions: Any, task: Task) -> tuple[Table, pl.DataFrame]:
    """Return the table, and its checked rows for the selected episodes of this suite."""
    table = open_predictions(predictions)
    own = task.source.own_rows(table.rows).drop("start", "end", strict=False)
    table = replace(table, rows=own)
    if "time" in table.columns:
        (table,) = on_one_clock([], [table])
    rows = keyed_predictions(table, episode_names(task.source), scan(task.source, "variables"))
    # Ignore unselected episodes, so that one table can serve a public and a private leaderboard.
    is_stored = col("episode").is_between(0, task.source.stored.starts[-1] - 1)
    rows = rows.filter(col("episode").is_in(task.all_episodes["episode"].implode()) | ~is_stored)
    if rows.is_empty():
        raise table.fault("has no prediction for any of the selected episodes")
    if "step" not in key_columns(table):
        return table, _by_query(table, rows, task)
    cells = rows.select(key for key in CELL_KEYS if key in rows)
    shapes = task.all_episodes.select("episode", "length", "n_vars")
    _refuse_strays(table, cells, shapes, INSIDE_EPISODE)
    return table, rows


def _by_query(table: Table, rows: pl.DataFrame, task: Task) -> pl.DataFrame:
    counts = task.all_episodes.select("episode", "n_queries")
    if "query" not in rows:
        several = counts.filter(col("n_queries") > 1)
        if len(several):
            episode, count = several.row(0)
            raise table.fault(f"needs a query column, since episode {episode} has {count} queries")
        rows = rows.with_columns(query=pl.lit(0, pl.Int64))
    inside = col("query").is_between(0, col("n_queries") - 1)
    _refuse_strays(table, rows.select("episode", "query"), counts, inside)
    return rows


def _refuse_strays(table: Table, keys: pl.DataFrame, sizes: pl.DataFrame, inside: pl.Expr) -> None:
    strays = keys.join(sizes, on="episode", how="left").filter(~inside.fill_null(False))
    refuse(table, "the suite has no", strays.select(keys.columns).unique())


def _refuse_other_histories(
    table: Table, rows: pl.DataFrame, queries: pl.DataFrame, keys: list[str]
) -> None:
    """Raise if `last_observed` shows that the predictions are for other episodes.

    A saved copy of a suite keeps its name but renumbers its episodes, so ids alone can mislead.
    """
    own = queries.select(*keys, "hold", "scale")
    both = own.join(rows.select(*keys, "last_observed"), on=keys, maintain_order="left")
    rounding = 0.1 * col("scale") + 1e-3 * col("hold").abs()  # the table may have been rounded
    differing = both.filter((col("last_observed").fill_nan(None) - col("hold")).abs() > rounding)
    if len(differing):
        raise table.fault(
            f"last_observed does not match the history of episode {differing['episode'][0]}, so "
            "these predictions are for other episodes. A saved copy renumbers its episodes; score "
            "against the suite that was predicted, or from which the copy without answers was saved"
        )


def _by_level(table: Table, rows: pl.DataFrame) -> tuple[Levels, dict[float, pl.DataFrame]]:
    """Return the quantile levels, and the rows of each. Point predictions have the level 0.5."""
    if "quantile" not in rows:
        return (), {0.5: rows}
    given = rows["quantile"].unique().sort()
    try:
        levels = checked_levels(given)
    except ValueError as error:
        raise table.fault(str(error)) from None
    parts = rows.partition_by("quantile", as_dict=True)
    return levels, {level: parts[stated,] for level, stated in zip(levels, given, strict=True)}


def _answers(
    table: Table,
    rows: pl.DataFrame,
    queries: pl.DataFrame,
    keys: list[str],
    column: str = "prediction",
) -> Floats:
    """Return each query's value in `column`. Only failed or unanswerable queries may lack one."""
    checked = [name for name in ("var", "step", "time") if name in rows and name not in keys]
    asked_for = queries.select(*keys, *checked, "y_true")
    rows_given = rows.rename({name: f"{name}_given" for name in checked}).with_columns(given=True)
    if rows.select(keys).equals(queries.select(keys)):  # as in the table that `predict` gives
        answers = asked_for.hstack(rows_given.drop(keys))
    else:
        answers = asked_for.join(rows_given, on=keys, how="left", maintain_order="left")
    for name in checked:
        wrong = answers.filter(_differs(name, rows[name].dtype))
        if len(wrong):
            given, asked = wrong.select(f"{name}_given", name).row(0)
            refuse(table, f"{name} is {given} but the query's is {asked}, for", wrong.select(keys))
    level = f" at quantile {rows['quantile'][0]:g}" if "quantile" in rows else ""
    finite = col(column).is_finite().fill_null(False)
    lacking = answers.filter(col("y_true").is_not_null(), ~finite, col("failure").is_null())
    refuse(table, f"no prediction{level} for", lacking.filter(col("given").is_null()).select(keys))
    refuse(table, f"the {column}{level} is empty or not finite for", lacking.select(keys))
    return answers.select(pl.when(finite).then(column)).to_series().to_numpy()


def _add_failures(rows: pl.DataFrame, found: Predictions) -> None:
    """Record the cause that the table gives for each episode that lacks a prediction."""
    causes = dict(rows.select("episode", "failure").drop_nulls().iter_rows())
    if causes:
        is_missing = np.isnan(found.values).any(axis=0)
        if found.obs_values is not None:
            is_missing |= np.isnan(found.obs_values)
        for episode in causes.keys() & set(found.episodes.repeat(found.n_queries)[is_missing]):
            found.errors[found.place(episode)[0]] = causes[episode]


def _differs(name: str, dtype: pl.DataType) -> pl.Expr:
    given, asked = col(f"{name}_given"), col(name)
    if name != "time":
        return given != asked
    # A time may have been rounded, to float32 or in a CSV. The tolerance is capped because dates
    # are large numbers.
    rounding = (1e-6 * asked.abs()).clip(upper_bound=1e-3)
    return (given != asked.cast(dtype)) & ((given - asked).abs() > rounding)


def _add_stage_errors(
    table: Table, rows: pl.DataFrame, suite: BenchmarkSuite, found: Predictions
) -> None:
    parts = rows.partition_by("episode", "regime", as_dict=True)
    reader = reader_of(suite)
    for position, number in enumerate(found.episodes.tolist()):
        episode = reader[number]
        for regime, stage in stages.STAGE_OF_ARM.items():
            own = parts.get((episode.id, regime), rows.clear())
            cells = (own[name].to_numpy() for name in ("step", "var", "prediction"))
            states, lacking = stages.states_from_cells(episode, stage, *cells)
            keys = pl.DataFrame(lacking, ["step", "var"], orient="row")
            keys = keys.with_columns(episode=episode.id, regime=pl.lit(regime))
            refuse(table, "no finite prediction for", keys.select(CELL_KEYS))
            found.add_stage_errors(position, stages.stage_errors(episode.scenario, stage, states))
