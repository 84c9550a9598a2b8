"""This module runs a model on episodes. Workers run it, so it avoids Polars and DuckDB."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from time import perf_counter
from typing import Any, NamedTuple

from dotime.core.numbers import with_tensors
from dotime.core.ragged import Floats
from dotime.errors import ModelError, first_few
from dotime.inputs.problem import Problem, problems_in, without_intervention
from dotime.inputs.visibility import Shown
from dotime.scoring.adapters import Adapter
from dotime.scoring.histories import histories
from dotime.scoring.predictions import (
    NOT_FINITE,
    EpisodePrediction,
    Levels,
    checked_answer,
    median,
)
from dotime.store.index import Columns
from dotime.suite.benchmark_suite import BenchmarkSuite, reader_of

Answer = tuple[Levels, Floats] | str  # or the cause of a recorded failure
MODEL_FAILURES = (Exception, SystemExit)


class Calls(NamedTuple):
    ids: list[int]  # the episodes, in the order in which they are asked
    sizes: list[int]  # how many of them each call of the model gets


@dataclass(frozen=True)
class Runner:
    """Calls a model on episodes. An `arm` is "int" with the intervention, or "obs" without it."""

    model: Any
    adapter: type[Adapter]
    suite: BenchmarkSuite
    observed_future: bool
    both_arms: bool
    record_errors: bool
    seed: int
    excuses_unscored: bool = False  # never raise for an episode that scoring would leave out

    @property
    def index(self) -> Columns:
        return reader_of(self.suite).index

    def predict(self, calls: Calls) -> Generator[EpisodePrediction, None, None]:
        adapter = self.adapter(self.model, self.suite, self.seed)
        ask = self._in_batches if adapter.takes_batches else self._one_by_one
        for episode, treated, untreated, seconds in ask(adapter, calls):
            levels: Levels = ()
            values = obs_values = error = None
            if isinstance(treated, str):
                error = treated
            else:
                levels, values = treated
            if isinstance(untreated, str):
                error = untreated
            elif untreated and self.both_arms:
                obs_values = median(*untreated)
            stages = adapter.stage_errors.pop(episode, {})
            yield EpisodePrediction(episode, levels, values, obs_values, stages, error, seconds)

    # These two yield each episode, its answers with and without the intervention, and its seconds.

    def _one_by_one(
        self, adapter: Adapter, calls: Calls
    ) -> Iterator[tuple[int, Answer, Answer | None, float]]:
        asks_both = self.both_arms or adapter.needs_both_arms
        obs_problems = self._problems(calls.ids, "obs") if asks_both else repeat(None)
        episodes = zip(calls.ids, self._problems(calls.ids, "int"), obs_problems, strict=False)
        for episode, problem, obs_problem in episodes:
            began = perf_counter()
            untreated = self._ask(adapter, episode, obs_problem, "obs") if obs_problem else None
            treated = self._ask(adapter, episode, problem, "int")
            yield episode, treated, untreated, perf_counter() - began

    def _in_batches(
        self, adapter: Adapter, calls: Calls
    ) -> Iterator[tuple[int, Answer, Answer | None, float]]:
        remaining, arms = iter(calls.ids), ("obs", "int") if self.both_arms else ("int",)
        problems = {arm: self._problems(calls.ids, arm) for arm in arms}
        for size in calls.sizes:
            ids = list(islice(remaining, size))
            batches = {arm: list(islice(problems[arm], size)) for arm in arms}
            began = perf_counter()
            answers = {arm: self._ask_batch(adapter, ids, batches[arm], arm) for arm in arms}
            seconds = (perf_counter() - began) / size
            yield from zip(ids, answers["int"], answers.get("obs", repeat(None)), repeat(seconds))

    def _problems(self, ids: Sequence[int], arm: str) -> Iterator[Problem]:
        fill, limits = not getattr(self.model, "mask_aware", False), self.suite.source.limits
        problems: Iterator[Problem] = chain.from_iterable(
            problems_in(Shown(chunk, self.observed_future, limits), fill=fill)
            for chunk in reader_of(self.suite).chunks(ids)
        )
        if arm == "obs":
            problems = map(without_intervention, problems)
        if self.suite.format == "torch" and self.adapter.takes_tensors:
            problems = map(with_tensors, problems)
        return problems

    def _ask(self, adapter: Adapter, episode: int, problem: Problem, arm: str) -> Answer:
        n_queries = len(problem.query_target)  # read first, since the model may modify the problem
        try:
            return checked_answer(adapter.answer(problem, arm), n_queries)
        except MODEL_FAILURES as error:
            return self._failure(adapter, [episode], error, arm)

    def _ask_batch(
        self, adapter: Adapter, ids: list[int], problems: list[Problem], arm: str
    ) -> list[Answer]:
        n_queries = [len(problem.query_target) for problem in problems]
        try:
            answers = adapter.answers(problems)
        except MODEL_FAILURES as error:
            adapter.raise_if_interrupted(error)
            if len(ids) == 1:
                return [self._failure(adapter, ids, error, arm)]
            # Retry one at a time, so that a bad episode does not fail its batch and can be named.
            alone = [
                self._ask_batch(adapter, [episode], [problem], arm)[0]
                for episode, problem in zip(ids, self._problems(ids, arm), strict=True)
            ]
            if not self.record_errors and not any(isinstance(own, str) for own in alone):
                self._failure(adapter, ids, error, arm)
            return alone

        padded_size = _padded_size(answers, max(n_queries)) if len(set(n_queries)) > 1 else None
        checked: list[Answer] = []
        for episode, answer, size in zip(ids, answers, n_queries, strict=True):
            try:
                checked.append(checked_answer(answer, size, padded_size))
            except Exception as error:
                checked.append(self._failure(adapter, [episode], error, arm))
        return checked

    def _failure(self, adapter: Adapter, ids: list[int], error: BaseException, arm: str) -> str:
        """Return the cause of a failure if it is to be recorded, and otherwise raise."""
        adapter.raise_if_interrupted(error)
        cause = f"{type(error).__name__}{adapter.failure_context(arm)}: {error}"
        if cause.endswith(NOT_FINITE) and arm == "obs":
            cause += "; in this arm the intervention has no targets, and its dose is NaN"
        elif cause.endswith(NOT_FINITE) and not self.observed_future:
            cause += "; x_obs is NaN from the onset on, unless observed_future=True"
        if self.record_errors or (len(ids) == 1 and self._is_excused(ids[0])):
            return cause.encode(errors="replace").decode()
        if len(ids) > 1:
            where = f"the batch of episodes {first_few(ids)}, though on none of them alone"
        else:
            name = reader_of(self.suite)[ids[0]].name
            where = f"episode {ids[0]}" + (f" ({name})" if name else "")
        raise ModelError(f"the model failed on {where}: {cause}") from error

    def _is_excused(self, episode: int) -> bool:
        """Return whether `evaluate` would skip the episode, as it diverged or has no history."""
        if not self.excuses_unscored:
            return False
        chunk = reader_of(self.suite).chunk([episode])
        asked = chunk.rows.query_var.values[~chunk.rows.self_queries.values]
        has_history = histories(chunk).n_observed[asked].any() or not len(asked)
        return bool(chunk.rows.diverged[0] or not has_history)


def _padded_size(answers: list[Any], most_queries: int) -> int | None:
    """Return `most_queries` if all the answers are padded to it, as by `collate`, or else None."""
    try:
        arrays = (answer[0.5] if isinstance(answer, dict) else answer for answer in answers)
        return most_queries if all(len(array) == most_queries for array in arrays) else None
    except (TypeError, KeyError):
        return None
