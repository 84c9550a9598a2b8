"""This module has `predict`, which runs a model and returns the table that `score` reads."""

import logging
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import polars as pl

from dotime.core.numbers import flag
from dotime.core.ragged import Floats
from dotime.errors import ModelError, UsageError
from dotime.files import StrPath, digest
from dotime.forks import require_polars
from dotime.inputs.visibility import Shown
from dotime.places import StorageOptions
from dotime.scoring.adapters import adapter_for, as_model
from dotime.scoring.answering import RunOptions, collect_answers, describe_model
from dotime.scoring.predictions import Predictions, median, quantile_column
from dotime.scoring.runner import Runner
from dotime.suite.benchmark_suite import BenchmarkSuite, reader_of, suite_over
from dotime.suite.locate import SuiteLike
from dotime.suite.opening import as_suite
from dotime.suite.withholding import ids_for_scoring


def predict(
    model: Any,
    suite: SuiteLike,
    *,
    both_arms: bool = False,
    on_error: Literal["raise", "record"] = "raise",
    batch_size: int = 64,
    workers: int = 1,
    executor: Any = None,
    checkpoint: StrPath | None = None,
    seed: int = 0,
    cache_dir: StrPath | None = None,
    storage_options: StorageOptions = None,
) -> pl.DataFrame:
    """Run a model on a suite, and return its predictions as a table that `score` accepts.

    The suite does not need to hold the answers, so it can be the test set of a challenge.

    Args:
        model: Any model that `evaluate` takes.
        suite: A suite, or its name or path.
        both_arms: Also ask each Problem with no intervention, so that effects can be scored.
        on_error: What to do if the model fails on an episode. "raise" stops. "record" goes on, and
            `score` later counts the failure. A failure on an episode that diverged or has no
            history is always recorded, since such episodes are usually not scored.
        batch_size: The most Problems to pass to one call of `predict_batch`.
        workers: The number of processes. Each loads the model once.
        executor: A `concurrent.futures` executor or a Dask client to use instead of `workers`.
        checkpoint: A file in which to save the finished episodes. Repeat the call to resume.
        seed: The seed of any random generators that a method with `fit` and `simulate` holds or
            takes.
        cache_dir: The cache folder. It defaults to $DOTIME_CACHE, or else ~/.cache/dotime.
        storage_options: Options for fsspec, such as credentials, for a suite at a URL.

    Returns:
        A frame with a row for each query, and the columns `suite`, `episode`, `query`, `step`,
        `var` and `prediction`. For a copy that was saved without answers, `suite` and `episode`
        refer to the original suite. `last_observed` is the variable's value at the end of the
        history, which lets `score` notice a suite whose episodes are numbered differently.
        Quantiles add columns such as `quantile_0.1`, and `both_arms` adds `obs_prediction`. Where
        the model failed, the predictions are null and `failure` gives the cause.

    Raises:
        ModelError: The model raised an exception, or gave an answer that cannot be scored.
        UsageError: The suite has no queries, or the checkpoint is of another run.

    Example:
        >>> test = dotime.load_benchmark("demo")[100:]
        >>> table = dotime.predict("AR1", test.save("test-set", answers=False))
        >>> dotime.score(table, test).pooled == dotime.evaluate("AR1", test).pooled
        True
    """
    require_polars("predicting")
    options = RunOptions(on_error, batch_size, workers, executor, checkpoint)
    model, opened = as_model(model), as_suite(suite, cache_dir, storage_options)
    about_model, source = describe_model(model, None, seed), opened.source.current()
    runner = Runner(
        model,
        adapter_for(model, in_stages=False),
        suite_over(replace(source, episodes=range(0)), opened.format),  # small to send to a worker
        observed_future=False,
        both_arms=flag("both_arms", both_arms),
        record_errors=on_error == "record",
        seed=about_model["seed"],
        excuses_unscored=True,
    )
    ids = np.sort(np.asarray(source.episodes, np.int64))
    ids = ids[runner.index.n_queries[ids] > 0]
    if not len(ids):
        raise UsageError(f"{opened!r} has no queries to answer; add some with with_queries")
    predictions = Predictions(ids, runner.index.n_queries[ids], runner.both_arms)

    def identity() -> dict[str, Any]:
        return {
            "protocol": None,  # unlike a run of `evaluate`, this one asks about every episode
            "fingerprint": source.stored.fingerprint,
            "repaired": source.stored.repaired,
            "selection": digest(ids.tolist())[:16],
            "queries": source.override.digest if source.override else None,
            **about_model,
        }

    label = f"Running {about_model['model']}"
    collect_answers(
        runner, predictions, options, label=label, identity=identity, priorities=_extremes
    )
    _report_failures(predictions, are_allowed=runner.record_errors)
    return _table(runner.suite, predictions)


def _extremes(kept: Predictions) -> list[Floats]:
    """Return the predictions' sizes. With no answers, the largest are the likeliest to be wrong."""
    return [abs(kept.values).max(axis=0)]


def _report_failures(predictions: Predictions, *, are_allowed: bool) -> None:
    if not predictions.errors:
        return
    first, count = min(predictions.errors), len(predictions.errors)
    summary = (
        f"the model failed on {count:,} of {len(predictions.episodes):,} episodes, first on "
        f"episode {predictions.episodes[first]}: {predictions.errors[first]}"
    )
    if count == len(predictions.episodes) and not are_allowed:
        raise ModelError(summary)
    logging.getLogger("dotime").warning("%s. The column failure has the causes.", summary)


def _table(suite: BenchmarkSuite, predictions: Predictions) -> pl.DataFrame:
    reader, source = reader_of(suite), suite.source
    rows = reader.index.take(predictions.episodes)
    asked = rows.query_var
    columns = {
        "episode": asked.each(np.array(ids_for_scoring(reader, predictions.episodes.tolist()))),
        "query": asked.places,
        "step": rows.query_step.values,
        "var": asked.values,
        "last_observed": _last_observed(suite, predictions.episodes.tolist()),
        "prediction": median(predictions.levels, predictions.values),
        **dict(zip(map(quantile_column, predictions.levels), predictions.values, strict=False)),
    }
    if predictions.obs_values is not None:
        columns["obs_prediction"] = predictions.obs_values
    # A `suite` column tells `score` that the episodes are ids, even if their names are numbers.
    name = pl.lit(source.stored.manifest.answers_in or source.label).alias("suite")
    table = pl.DataFrame(columns, nan_to_null=True).select(name, pl.all())
    if not predictions.errors:
        return table
    causes = pl.Series(map(predictions.errors.get, range(len(asked))), dtype=pl.String)
    return table.with_columns(failure=causes.gather(asked.rows))


def _last_observed(suite: BenchmarkSuite, ids: list[int]) -> Floats:
    """Return the last value of each query's variable in the history that a model sees, or NaN."""
    parts = []
    for chunk in reader_of(suite).chunks(ids):
        shown, asked = Shown(chunk, limits=suite.source.limits), chunk.rows.query_var
        last_rows = shown.onset[asked.rows] - 1
        cells = asked.rows, last_rows, asked.values
        parts.append(np.where(shown.obs_mask[cells] & (last_rows >= 0), shown.x_obs[cells], np.nan))
    return np.concatenate(parts, dtype=np.float64)
