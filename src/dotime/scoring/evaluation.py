"""Running a model over a suite and scoring it."""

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

# Scoring works these models' answers out by columns anyway, so they need no Problems.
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
    """Score a model that sees only each episode's `Problem`.

    An answer is a number for each query, or a dict from quantile level to those, with 0.5 among
    the levels. The answers of `predict_batch` may be padded to its batch's most queries.

    Args:
        model: A baseline's name; a function of a Problem, or an object with `predict(problem)`,
            that gives an answer; an object with `predict_batch(problems)` that gives a list of
            answers; or a method with Interfere's `fit` and `simulate`.
        suite: A suite, its name or its path.
        name: The model's name in the results. By default its `name`, or that of its class.
        protocol: "published" scores diverged episodes and self-queries too, on the arrays as
            stored.
        observed_future: Show the model the whole observational arm.
        both_arms: Ask each Problem again with no intervention, to score the model's effects.
            This adds `effect_skill`, `effect_sign`, `effect_rmse` and the `obs_*` metrics.
        trained_on: The suite that the model was trained on, or a list of them. Episodes that
            `suite.without` would drop are then refused. A `baselines.Regressor` knows its own.
        in_sample: Allow episodes that the model was trained on. The results say so.
        factual: Allow doses that may have reacted to the outcome. The results are then marked as
            a forecast that says nothing about effects.
        on_error: "record" goes on after a failure. That episode scores the baseline's error, and
            a miss on direction and coverage.
        batch_size: The number of Problems that `predict_batch` gets at once, at most. No two of
            them are of one unit, and a unit's shorter histories come first.
        workers: The number of processes. Each loads the model once.
        executor: A `concurrent.futures` executor or a Dask client, instead of `workers`.
        checkpoint: A file that keeps the finished episodes. The same call resumes from it.
        seed: Seeds the bootstrap, and the generators that a `fit` and `simulate` method holds
            or takes.
        cache_dir: The cache in which a name is looked up.
        storage_options: Settings for a suite at a URL, such as credentials.

    Returns:
        The scores, with the predictions behind them.

    Raises:
        ModelError: The model raised, or gave an answer that cannot be scored.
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
            doubts=partial(_errors, task),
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
    """Return each query's raw and scaled error. The worst are where a model gets mended."""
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
    owner = getattr(model, "__self__", model)  # of a method, such as `regressor.predict`
    if getattr(owner, "trained_runs", None):
        marks.append(np.frombuffer(owner.trained_runs, np.uint64))
    if not marks:
        return
    # Nothing is trained on a diverged run, and its zeros may equal another's.
    ids = task.ids[~task.episodes["diverged"].to_numpy()]
    # The suite as given, since the published protocol may undo a repair that training saw.
    tested = Footprint(reader_of(suite), ids)
    count = np.any([tested.overlaps(own) for own in marks], axis=0).sum()
    if count:
        raise UsageError(
            f"{name} was trained on the runs or the units of {count:,} of these "
            f"{len(task.ids):,} episodes; drop them with suite.without(train), hold some out "
            "with suite.split, or pass in_sample=True"
        )
