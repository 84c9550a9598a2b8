"""Running a model on episodes. Workers run this, so it uses neither Polars nor DuckDB."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NotRequired, TypedDict

import numpy as np

from dotime.baselines.naive import AR1, Mean
from dotime.core.episode import Episode
from dotime.core.numbers import one_per_query
from dotime.core.tensors import with_tensors
from dotime.errors import ModelError
from dotime.inputs.problem import Problem, problems_in
from dotime.interfere import stages
from dotime.suite.benchmark_suite import BenchmarkSuite
from dotime.views.source import Source


class Outcome(TypedDict):
    """One episode's predictions, beside the baselines'. It is also a checkpoint's line."""

    episode: int
    prediction: list[float]
    mean: list[float]
    hold: list[float]
    error: NotRequired[str]
    stages: NotRequired[dict[str, float | None]]


@dataclass(frozen=True)
class Job:
    model: Any
    source: Source
    format: str = "numpy"
    observed_future: bool = False
    record_errors: bool = False
    seed: int = 0
    in_stages: bool = False

    def run(self, ids: Sequence[int]) -> Generator[Outcome, None, None]:
        solve = self._simulate if self.in_stages else self._predict
        suite = BenchmarkSuite.over(replace(self.source, episodes=ids))
        fill = not getattr(self.model, "mask_aware", False)
        for chunk in suite.reader.chunks(ids):
            given = problems_in(chunk, self.observed_future, fill=fill)
            for plain, problem in zip(problems_in(chunk, False), given, strict=True):
                outcome = Outcome(
                    episode=plain.id or 0,
                    prediction=[],
                    mean=Mean().predict(plain).tolist(),
                    hold=AR1().predict(plain).tolist(),
                )
                solve(suite.reader[outcome["episode"]], problem, outcome)
                yield outcome

    def _predict(self, episode: Episode, problem: Problem, outcome: Outcome) -> None:
        if self.format == "torch":
            problem = with_tensors(problem)
        try:
            answer = getattr(self.model, "predict", self.model)(problem)
            outcome["prediction"] = self._checked(answer, len(outcome["mean"]))
        except (Exception, SystemExit) as error:
            self._fail(episode, outcome, error)
            is_scenario = episode.facts.default_metric == "relative_rmse"
            outcome["prediction"] = outcome["hold"] if is_scenario else outcome["mean"]

    def _checked(self, answer: Any, n_queries: int) -> list[float]:
        if answer is None:
            raise ValueError("it returned None")
        values = one_per_query(answer, n_queries)
        if not np.isfinite(values).all():
            hint = "; x_obs is NaN from the onset on, unless observed_future=True"
            raise ValueError(f"a prediction is not finite{'' if self.observed_future else hint}")
        predictions: list[float] = values.tolist()
        return predictions

    def _simulate(self, episode: Episode, problem: Problem, outcome: Outcome) -> None:
        scenario, outcome["stages"] = episode.scenario, {}
        held = np.array(stages.held_answers(episode))
        outcome["hold"] = np.where(np.isfinite(held), held, outcome["hold"]).tolist()
        for stage in stages.STAGES:
            try:
                states = stages.run_stage(
                    self.model, scenario, stage, [self.seed, outcome["episode"]]
                )
            except (Exception, SystemExit) as error:
                self._fail(episode, outcome, error, f" in the {stage} stage")
                states = stages.hold(scenario, stage)
            outcome["stages"] |= stages.stage_errors(scenario, stage, states)
        response = states[
            problem.query_time_idx - episode.intervention.window[0], problem.query_target
        ]
        outcome["prediction"] = np.where(np.isfinite(response), response, outcome["hold"]).tolist()

    def _fail(
        self, episode: Episode, outcome: Outcome, error: BaseException, when: str = ""
    ) -> None:
        cause = f"{type(error).__name__}{when}: {error}"
        if not self.record_errors:
            name = f" ({episode.name})" if episode.name else ""
            raise ModelError(f"the model failed on episode {episode.id}{name}: {cause}") from error
        outcome.setdefault("error", cause.encode(errors="replace").decode())
