"""This module has `evaluate`, which runs a model on a suite and scores it."""

from functools import partial
from time import perf_counter
from typing import Any, Literal

import numpy as np

from dotime.baselines.paper import AR1, Mean
from dotime.core.numbers import flag
from dotime.core.ragged import Floats
from dotime.errors import UsageError
from dotime.files import StrPath
from dotime.places import StorageOptions
from dotime.scoring.adapters import adapter_for, as_model
from dotime.scoring.answering import RunOptions, collect_answers, describe_model
from dotime.scoring.predictions import Predictions
from dotime.scoring.results import Results
from dotime.scoring.runner import Runner
from dotime.scoring.task import Protocol, Task, check_arms
from dotime.store.same_data import Footprint
from dotime.suite.benchmark_suite import BenchmarkSuite, reader_of
from dotime.suite.locate import SuiteLike
from dotime.suite.opening import as_suite

# Scoring computes these baselines' predictions for all queries anyway, so they need not be run.
REFERENCE_COLUMNS = {Mean: "mean", AR1: "hold"}


def evaluate(
    model: Any,
    suite: SuiteLike,
    *,
    name: str | None = None,
    protocol: Protocol = "default",
    observed_future: bool = False,
    both_arms: bool = False,
    trained_on: "SuiteLike | list[SuiteLike] | None" = None,
    in_sample: bool = False,
    factual: bool = False,
    on_error: Literal["raise", "record"] = "raise",
    batch_size: int = 64,
    workers: int = 1,
    executor: Any = None,
    checkpoint: StrPath | None = None,
    seed: int = 0,
    cache_dir: StrPath | None = None,
    storage_options: StorageOptions = None,
) -> Results:
    """Run a model on a suite, and score its predictions.

    For each episode, the model gets a `Problem`: the history, the intervention and the queries. It
    must return an answer, which is a number for each query. To give quantiles, it returns a dict
    from each quantile level to such numbers, and the levels must include 0.5. `predict_batch` may
    pad its answers to the largest number of queries in the batch.

    Args:
        model: The model. It can be a baseline's name, a function of a Problem, or an object with
            `predict(problem)`. It can also be an object with `predict_batch(problems)`, which
            returns a list of answers, or a method with Interfere's `fit` and `simulate`.
        suite: A suite, or its name or path.
        name: The model's name in the results. It defaults to the model's `name` attribute, or else
            the name of its function or class.
        protocol: "default" leaves diverged episodes and self-queries out of the scores. "published"
            follows the DoTime paper: it scores them too, and uses the arrays as stored.
        observed_future: Show the model the whole observational arm, and not only the history.
        both_arms: Ask each Problem again with no intervention, to score the model's effects.
            This adds `effect_skill`, `effect_sign`, `effect_rmse` and the `obs_*` metrics.
        trained_on: The suite that the model was trained on, or a list of them. It is then an error
            to score episodes that `suite.without` would drop. A `baselines.Regressor` remembers its
            training data, so it does not need this.
        in_sample: Allow episodes that the model was trained on. The results are marked as in
            sample.
        factual: Allow doses that may have reacted to the outcome. The results are then marked as
            a forecast that says nothing about effects.
        on_error: What to do if the model fails on an episode. "raise" stops. "record" goes on, and
            gives that episode the baseline's error and a miss on direction and coverage.
        batch_size: The most Problems to pass to one call of `predict_batch`. A batch never has two
            episodes of one unit, and a unit's shorter histories come first, so that one episode's
            history cannot reveal another's answer.
        workers: The number of processes. Each loads the model once.
        executor: A `concurrent.futures` executor or a Dask client to use instead of `workers`.
        checkpoint: A file in which to save the finished episodes. Repeat the call to resume.
        seed: The seed of the bootstrap, and of any random generators that a method with `fit` and
            `simulate` holds or takes.
        cache_dir: The cache folder. It defaults to $DOTIME_CACHE, or else ~/.cache/dotime.
        storage_options: Options for fsspec, such as credentials, for a suite at a URL.

    Returns:
        The results, which hold the scores and the predictions.

    Raises:
        ModelError: The model raised an exception, or gave an answer that cannot be scored.
        UsageError: The suite has no queries or no answers, its doses may have reacted to the
            outcome, the model was trained on some of its units, or the checkpoint is of another
            run.

    Example:
        >>> def last_value(problem):
        ...     return problem.history[-1, problem.query_target]
        >>> results = dotime.evaluate(last_value, "demo")
        >>> results.pooled["mae"] == dotime.evaluate("AR1", "demo").pooled["mae"]
        True
    """
    options = RunOptions(on_error, batch_size, workers, executor, checkpoint)
    observed_future = flag("observed_future", observed_future)
    both_arms, factual = flag("both_arms", both_arms), flag("factual", factual)
    in_sample = flag("in_sample", in_sample)
    check_arms(both_arms, observed_future)
    model, opened = as_model(model), as_suite(suite, cache_dir, storage_options)
    about_model = describe_model(model, name, seed)
    name = about_model["model"]
    task = Task(opened, protocol, observed_future, factual)
    adapter = adapter_for(model, in_stages=task.is_relative and not observed_future)
    if not in_sample:
        _refuse_training_data(
            model, name, opened, task, _as_suites(trained_on, cache_dir, storage_options)
        )
    runner = Runner(
        model,
        adapter,
        task.suite,
        observed_future=observed_future,
        both_arms=both_arms,
        record_errors=on_error == "record",
        seed=about_model["seed"],
    )

    is_plain = workers == 1 and executor is None and checkpoint is None and not observed_future
    if is_plain and opened.source.history is None and type(model) in REFERENCE_COLUMNS:
        predictions = _reference_predictions(runner, task)
    else:
        predictions = task.no_predictions(both_arms)
        collect_answers(
            runner,
            predictions,
            options,
            label=f"Scoring {name}",
            identity=lambda: task.identity | task.settings | about_model,
            priorities=partial(_errors, task),
        )
    return task.results(
        predictions, **about_model, in_sample=bool(in_sample), seconds=predictions.seconds
    )


def _reference_predictions(runner: Runner, task: Task) -> Predictions:
    predictions, began = task.no_predictions(runner.both_arms), perf_counter()
    predictions.values = task.references[REFERENCE_COLUMNS[type(runner.model)]][None]
    predictions.obs_values = predictions.values[0] if runner.both_arms else None
    predictions.seconds = perf_counter() - began
    return predictions


def _errors(task: Task, kept: Predictions) -> list[Floats]:
    """Return each query's raw and scaled error. An edit to a model likely changes the worst."""
    queries = task.queries
    with np.errstate(all="ignore"):
        # The farthest quantile, or the answer without the intervention, may be what was wrong.
        errors = abs(kept.values - queries["y_true"].to_numpy()).max(axis=0)
        if kept.obs_values is not None:
            errors = np.fmax(errors, abs(kept.obs_values - queries["y_obs"].to_numpy()))
        if task.settings["protocol"] == "default":
            errors[~queries["scored"].to_numpy()] = np.nan
        return [errors, errors / queries["scale"].to_numpy()]


def _as_suites(
    given: Any, cache_dir: StrPath | None, storage_options: StorageOptions
) -> list[BenchmarkSuite]:
    if given is None:
        return []
    several = given if isinstance(given, list | tuple) else [given]
    return [as_suite(suite, cache_dir, storage_options) for suite in several]


def _refuse_training_data(
    model: Any, name: str, suite: BenchmarkSuite, task: Task, trained_on: list[BenchmarkSuite]
) -> None:
    marks = [Footprint(reader_of(train), train.ids).marks() for train in trained_on]
    owner = getattr(model, "__self__", model)  # for a bound method, such as `regressor.predict`
    if getattr(owner, "trained_runs", None):
        marks.append(np.frombuffer(owner.trained_runs, np.uint64))
    if not marks:
        return
    # Skip diverged runs. No model is trained on them, and their zeros would match each other.
    ids = task.ids[~task.episodes["diverged"].to_numpy()]
    # Use the suite as it was given, since the published protocol may undo a repair that the
    # training data had.
    tested = Footprint(reader_of(suite), ids)
    count = np.any([tested.overlaps(own) for own in marks], axis=0).sum()
    if count:
        raise UsageError(
            f"{name} was trained on the runs or the units of {count:,} of these "
            f"{len(task.ids):,} episodes; drop them with suite.without(train), hold some out "
            "with suite.split, or pass in_sample=True"
        )
