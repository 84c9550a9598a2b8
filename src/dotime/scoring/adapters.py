"""This module has an adapter for each kind of model, so that all are called in the same way."""

import inspect
import sys
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, ClassVar

import numpy as np

from dotime import baselines
from dotime.core.numbers import is_tensor
from dotime.errors import ModelError, UsageError
from dotime.inputs.problem import Problem
from dotime.interfere import stages
from dotime.interfere.methods import is_method, simulate_problem
from dotime.interfere.scenario import Scenario
from dotime.interrupts import is_interrupt, plain_interrupts
from dotime.suite.benchmark_suite import BenchmarkSuite, reader_of


class Adapter:
    """The base class of adapters. An `arm` is "int" with the intervention, or "obs" without it."""

    takes_batches: ClassVar[bool] = False  # if so, it implements `answers` instead of `answer`
    takes_tensors: ClassVar[bool] = True
    needs_both_arms: ClassVar[bool] = False

    def __init__(self, model: Any, suite: BenchmarkSuite, seed: int) -> None:
        self.model, self.suite, self.seed = model, suite, seed
        # Errors over whole trajectories, which only Interfere methods have. The runner collects
        # them.
        self.stage_errors: dict[Any, dict[str, float | None]] = {}
        # Users may stop training with Ctrl-C and evaluate inside the `except` block. That earlier
        # interrupt must not count as a new one.
        self._handled_by_caller = sys.exception()

    @staticmethod
    def accepts(model: Any, in_stages: bool) -> bool:
        raise NotImplementedError

    def answer(self, problem: Problem, arm: str) -> Any:
        raise NotImplementedError

    def answers(self, problems: list[Problem]) -> list[Any]:
        raise NotImplementedError

    def failure_context(self, arm: str) -> str:
        """Return a phrase for an error message that says in which arm or stage the model failed."""
        return " without the intervention" if arm == "obs" else ""

    def raise_if_interrupted(self, error: BaseException) -> None:
        """Raise KeyboardInterrupt if Ctrl-C caused the error, even if a library wrapped it."""
        seen = {id(None), id(self._handled_by_caller)}
        cause: Any = error
        while id(cause) not in seen:
            if is_interrupt(cause):
                raise KeyboardInterrupt from None
            seen.add(id(cause))
            cause = cause.__context__


class BatchAdapter(Adapter):
    """Calls an object that has `predict_batch(problems)`."""

    takes_batches = True

    @staticmethod
    def accepts(model: Any, in_stages: bool) -> bool:
        return callable(getattr(model, "predict_batch", None))

    def answers(self, problems: list[Problem]) -> list[Any]:
        count, returned = len(problems), self.model.predict_batch(problems)
        if returned is None or isinstance(returned, Mapping):
            raise ValueError("predict_batch must return a list, with an answer for each problem")
        if hasattr(type(returned), "columns"):
            # From a list of answers, pandas makes a row for each and Polars a column for each.
            raise ValueError(
                "predict_batch returned a data frame, whose rows could be the problems or the "
                "queries; return a list with an answer for each problem, or an array with a row "
                "for each, such as frame.to_numpy()"
            )
        if hasattr(returned, "__len__"):
            answers = list(returned)
        else:  # copy, since a generator may reuse one buffer for every answer
            answers = [_copied(answer) for answer in returned]
        if len(answers) != count:
            raise ValueError(f"it returned {len(answers)} answers for {count} problems")
        return answers


def _copied(answer: Any) -> Any:
    if isinstance(answer, Mapping):
        return {level: _copied(values) for level, values in answer.items()}
    if isinstance(answer, list | tuple):
        return [_copied(value) for value in answer]
    return answer.detach().clone() if is_tensor(answer) else deepcopy(answer)


class ProblemAdapter(Adapter):
    """Calls a function of a Problem, or an object that has `predict(problem)`."""

    @staticmethod
    def accepts(model: Any, in_stages: bool) -> bool:
        if not is_method(model):
            return callable(getattr(model, "predict", model))
        try:  # Interfere's own methods have a `predict` too, which takes more arguments
            return bool(inspect.signature(model.predict).bind(None))
        except (AttributeError, TypeError):
            return False

    def answer(self, problem: Problem, arm: str) -> Any:
        return getattr(self.model, "predict", self.model)(problem)


class MethodAdapter(Adapter):
    """Calls an object that has `fit` and `simulate`, as Interfere's methods do."""

    takes_tensors = False

    @staticmethod
    def accepts(model: Any, in_stages: bool) -> bool:
        return is_method(model)

    def answer(self, problem: Problem, arm: str) -> Any:
        episode = reader_of(self.suite)[problem.id or 0]
        seed = [self.seed, problem.id or 0]
        if not stages.has_stages(episode):
            return simulate_problem(self.model, problem, seed)
        scenario, stage = episode.scenario, stages.STAGE_OF_ARM[arm]
        errors = self.stage_errors.setdefault(problem.id, {})
        # Record the baseline's errors first, so that they remain if the method fails.
        errors |= stages.stage_errors(scenario, stage, stages.hold(scenario, stage))
        states = stages.run_stage(self.model, _as_shown(scenario, problem), stage, seed)
        errors |= stages.stage_errors(scenario, stage, states)
        trajectory = np.concatenate([problem.x_obs[: -len(states)], states])
        # `run_stage` lets a cell be NaN only where its true value is, and those are not scored.
        return np.nan_to_num(trajectory[problem.query_time_idx, problem.query_target])


def _as_shown(scenario: Scenario, problem: Problem) -> Scenario:
    """Trim a scenario's training data to the length of the history that the Problem shows."""
    if not problem.first_step:
        return scenario
    if not problem.onset:
        raise ValueError("there is no history to fit a method on")
    training = {key: scenario[key][-problem.onset :] for key in ("train_times", "train_states")}
    return Scenario(scenario.document | training)


class StagesAdapter(MethodAdapter):
    """Calls a method on Interfere systems, scoring both the forecast and the response."""

    needs_both_arms = True

    @staticmethod
    def accepts(model: Any, in_stages: bool) -> bool:
        return in_stages and is_method(model)

    def failure_context(self, arm: str) -> str:
        return f" in the {stages.STAGE_OF_ARM[arm]} stage"


# A model with several interfaces gets the first that accepts it.
ADAPTERS = (StagesAdapter, BatchAdapter, ProblemAdapter, MethodAdapter)


def adapter_for(model: Any, in_stages: bool) -> type[Adapter]:
    for adapter in ADAPTERS:
        if adapter.accepts(model, in_stages):
            return adapter
    raise UsageError(
        f"a {type(model).__name__} is not a model: expected a function, a baseline's name, "
        "or an object with predict, with predict_batch, or with fit and simulate"
    )


def as_model(model: Any) -> Any:
    """Turn a baseline's name or a class into a model. Return anything else unchanged."""
    if isinstance(model, str):
        model = baselines.get(model)
    if not isinstance(model, type):
        return model
    try:
        with plain_interrupts():
            return model()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ModelError(f"cannot make a {model.__name__} with no arguments: {cause}") from error
