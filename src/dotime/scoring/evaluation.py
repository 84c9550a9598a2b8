"""Running a model over a suite and scoring it."""

import inspect
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from dotime import baselines
from dotime.core.numbers import whole_number
from dotime.errors import ModelError, UsageError, unknown
from dotime.files import StrPath
from dotime.interfere.stages import is_method
from dotime.progress import progress
from dotime.scoring.checkpoint import open_checkpoint
from dotime.scoring.parallel import runner
from dotime.scoring.results import Results
from dotime.scoring.runner import Job, Outcome
from dotime.scoring.selection import Protocol, Task
from dotime.suite.locate import SuiteLike
from dotime.suite.opening import as_suite


def evaluate(
    model: Any,
    suite: SuiteLike,
    *,
    name: str | None = None,
    protocol: Protocol = "default",
    observed_future: bool = False,
    on_error: Literal["raise", "record"] = "raise",
    workers: int = 1,
    executor: Any = None,
    checkpoint: StrPath | None = None,
    seed: int = 0,
) -> Results:
    """Score a model that sees only each episode's `Problem`. docs/scoring.md has the details.

    `model` is a function of a Problem, an object with `predict(problem)`, a baseline's name,
    or an Interfere-style method with `fit` and `simulate`.
    """
    if on_error not in ("raise", "record"):
        raise unknown("on_error", on_error, ["raise", "record"])
    seed, observed_future = whole_number("seed", seed), bool(observed_future)
    model, opened = _as_model(model), as_suite(suite)
    name = name or str(
        getattr(model, "name", None) or getattr(model, "__name__", type(model).__name__)
    )
    task = Task(opened, protocol, observed_future)
    in_stages = is_method(model) and task.scenarios and not observed_future
    if is_method(model) and not in_stages and not _predicts_problems(model):
        raise UsageError(
            "a method with fit and simulate runs on converted Interfere files only, "
            "and without observed_future; for other uses give it a predict(problem) of its own"
        )
    reference = replace(task.source, episodes=range(0))  # each task brings its own episodes
    job = Job(
        model, reference, opened.format, observed_future, on_error == "record", seed, in_stages
    )
    done: dict[int, Outcome] = {}
    with ExitStack() as stack:
        solve, remember = stack.enter_context(runner(job, workers, executor)), None
        if checkpoint is not None:
            run = {**task.data, **task.settings, "model": name, "seed": seed}
            run["mask_aware"] = bool(getattr(model, "mask_aware", False))
            path = Path(checkpoint).expanduser()
            earlier, remember = stack.enter_context(open_checkpoint(path, run, solve))
            done = {o["episode"]: o for o in earlier}
        advance = stack.enter_context(progress(f"Scoring {name}", len(task.ids), "episodes"))
        advance(len(done))
        remaining = [episode for episode in task.ids if episode not in done]
        for outcome in stack.enter_context(closing(solve(remaining))):
            done[outcome["episode"]] = outcome
            if remember:
                remember(outcome)
            advance(1)
    return task.results(done.values(), name, seed)


def _predicts_problems(model: Any) -> bool:
    """Interfere's own methods have a `predict` too, which takes more arguments."""
    try:
        return bool(inspect.signature(model.predict).bind(None))
    except (AttributeError, TypeError):
        return False


def _as_model(model: Any) -> Any:
    if isinstance(model, str):
        model = baselines.get(model)
    if isinstance(model, type):
        try:
            model = model()
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise ModelError(
                f"cannot make a {model.__name__} with no arguments: {cause}"
            ) from error
    if not (is_method(model) or callable(getattr(model, "predict", model))):
        raise UsageError(
            f"a {type(model).__name__} is not a model: expected a function, a baseline's name, "
            "or an object with predict, or with fit and simulate"
        )
    return model
