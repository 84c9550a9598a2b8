"""The kinds of model. Each adapter asks one kind for its answers to some Problems."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from dotime import baselines
from dotime.core.tensors import with_tensors
from dotime.errors import ModelError, UsageError
from dotime.inputs.problem import Problem
from dotime.interfere import stages
from dotime.interfere.methods import is_method, simulate_problem
from dotime.suite.benchmark_suite import BenchmarkSuite


@dataclass
class Adapter:
    """An arm is "int", with the intervention, or "obs", without it."""

    model: Any
    suite: BenchmarkSuite
    seed: int
    # Scores of whole episodes that only this kind of model has, until the runner takes them.
    stage_errors: dict[Any, dict[str, float | None]] = field(default_factory=dict)

    takes_batches: ClassVar[bool] = False
    needs_both_arms: ClassVar[bool] = False

    @staticmethod
    def accepts(model: Any, in_stages: bool) -> bool:
        raise NotImplementedError

    def answers(self, problems: list[Problem], arm: str) -> Sequence[Any]:
        raise NotImplementedError

    def occasion(self, arm: str) -> str:
        """When a failure happened, for its message."""
        return " without the intervention" if arm == "obs" else ""

    def _formatted(self, problems: list[Problem]) -> list[Problem]:
        return problems if self.suite.format == "numpy" else list(map(with_tensors, problems))


class BatchAdapter(Adapter):
    """An object with `predict_batch(problems)`."""

    takes_batches = True

    @staticmethod
    def accepts(model: Any, in_stages: bool) -> bool:
        return callable(getattr(model, "predict_batch", None))

    def answers(self, problems: list[Problem], arm: str) -> Sequence[Any]:
        count, answers = len(problems), self.model.predict_batch(self._formatted(problems))
        if answers is None or isinstance(answers, Mapping):
            raise ValueError("predict_batch must return a list, with an answer for each problem")
        if len(answers := list(answers)) != count:
            raise ValueError(f"it returned {len(answers)} answers for {count} problems")
        return list(answers)


class ProblemAdapter(Adapter):
    """A function of a Problem, or an object with `predict(problem)`."""

    @staticmethod
    def accepts(model: Any, in_stages: bool) -> bool:
        if not is_method(model):
            return callable(getattr(model, "predict", model))
        try:  # Interfere's own methods have a `predict` too, which takes more arguments
            return bool(inspect.signature(model.predict).bind(None))
        except (AttributeError, TypeError):
            return False

    def answers(self, problems: list[Problem], arm: str) -> Sequence[Any]:
        return list(map(getattr(self.model, "predict", self.model), self._formatted(problems)))


class MethodAdapter(Adapter):
    """An object with `fit` and `simulate`, as in Interfere."""

    @staticmethod
    def accepts(model: Any, in_stages: bool) -> bool:
        return is_method(model)

    def answers(self, problems: list[Problem], arm: str) -> Sequence[Any]:
        return [self._answer(problem, arm) for problem in problems]

    def _answer(self, problem: Problem, arm: str) -> Any:
        episode, seed = self.suite.reader[problem.id or 0], [self.seed, problem.id or 0]
        if not stages.has_stages(episode):
            return simulate_problem(self.model, problem, seed)
        scenario, stage = episode.scenario, stages.STAGE_OF_ARM[arm]
        errors = self.stage_errors.setdefault(problem.id, {})
        # These stand if the method fails.
        errors |= stages.stage_errors(scenario, stage, stages.hold(scenario, stage))
        states = stages.run_stage(self.model, scenario, stage, seed)
        errors |= stages.stage_errors(scenario, stage, states)
        trajectory = np.concatenate([problem.x_obs[: -len(states)], states])
        # `run_stage` lets a cell be NaN only where its true value is, and those are not scored.
        return np.nan_to_num(trajectory[problem.query_time_idx, problem.query_target])


class StagesAdapter(MethodAdapter):
    """A method on a suite of Interfere systems, where both of its stages are always scored."""

    needs_both_arms = True

    @staticmethod
    def accepts(model: Any, in_stages: bool) -> bool:
        return in_stages and is_method(model)

    def occasion(self, arm: str) -> str:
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
    """A baseline for its name, and an instance for a class."""
    if isinstance(model, str):
        model = baselines.get(model)
    if not isinstance(model, type):
        return model
    try:
        return model()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ModelError(f"cannot make a {model.__name__} with no arguments: {cause}") from error
