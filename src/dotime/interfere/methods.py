"""Run a method that has Interfere's `fit` and `simulate` interface on any Problem."""

import inspect
import random
from copy import deepcopy
from itertools import groupby
from typing import Any

import numpy as np

from dotime.core.numbers import real_array
from dotime.core.ragged import Floats
from dotime.inputs.problem import Problem
from dotime.interfere.scenario import Signals


def is_method(model: object) -> bool:
    return hasattr(model, "fit") and hasattr(model, "simulate")


class FittedMethod:
    """A fresh copy of a method, fitted with the columns of `signals` as exogenous.

    The method is given copies of all arrays, so it may change them.
    """

    def __init__(
        self, method: Any, times: Floats, states: Floats, signals: Signals, seed: list[int]
    ) -> None:
        self._method, self._rng = _seeded_copy(method, seed), np.random.default_rng(seed)
        self._method.fit(times.copy(), *signals.split_exog(states.copy()))

    def simulate(
        self, times: Floats, prior_times: Floats, prior_states: Floats, signals: Signals
    ) -> Floats:
        # The library's default generator is shared, so results would depend on the order of work.
        takes_rng = "rng" in inspect.signature(self._method.simulate).parameters
        answer = self._method.simulate(
            times.copy(),
            prior_states=prior_states.copy(),
            prior_t=prior_times.copy(),
            intervention=deepcopy(signals),
            **({"rng": self._rng} if takes_rng else {}),
        )
        states, shape = real_array(answer).astype(np.float64), (len(times), prior_states.shape[1])
        if states.shape != shape:
            raise ValueError(f"simulate returned shape {states.shape}, not {shape}")
        return states


def simulate_problem(method: Any, problem: Problem, seed: list[int]) -> Floats:
    """Predict each of a problem's queries with the method.

    The future is split into stretches in which the same variables are set from outside. For each
    stretch, the method is fitted on the history with those variables as exogenous, and simulates on
    from the end of the previous stretch.
    """
    if problem.intervention.targets and problem.intervention.intervention_type == "soft":
        raise ValueError(
            "a method with fit and simulate can set a variable but not add to it, as this soft "
            "intervention does; select with suite.where(\"intervention_type != 'soft'\")"
        )
    onset, times = problem.onset, problem.times
    end = int(problem.query_time_idx.max(initial=-1)) + 1
    if end and not onset:
        raise ValueError("there is no history to fit a method on")
    # A variable that was never observed is a column of zeros, which makes most fits singular.
    is_used = problem.obs_mask.any(axis=0)
    is_used[[*problem.intervention.targets, *problem.query_target]] = True
    states = _known_states(problem)[:, is_used]
    fits: dict[tuple[int, ...], FittedMethod] = {}
    start = onset
    for driven, steps in groupby([_known_columns(row) for row in states[onset:end]]):
        stop = start + len(list(steps))
        if len(driven) < states.shape[1]:
            signals = Signals(driven, times[:stop], states[:stop])
            if driven not in fits:
                fits[driven] = FittedMethod(method, times[:onset], states[:onset], signals, seed)
            # As in Interfere, the first time is that of the last known row.
            simulated = fits[driven].simulate(
                times[start - 1 : stop], times[:start], states[:start], signals
            )[1:]
            free = np.delete(np.arange(states.shape[1]), list(driven))
            if not np.isfinite(simulated[:, free]).all():
                raise ValueError("simulate returned a value that is not finite")
            states[start:stop, free] = simulated[:, free]
        start = stop
    answers: Floats = states[problem.query_time_idx, (is_used.cumsum() - 1)[problem.query_target]]
    return answers


def _known_states(problem: Problem) -> Floats:
    """Combine the history, the drivers and the doses, with NaN in the cells to simulate."""
    states: Floats = problem.x_obs.astype(np.float64)
    onset, spec = problem.onset, problem.intervention
    states[onset:, np.delete(np.arange(problem.n_vars), problem.drivers)] = np.nan
    if spec.targets and onset < problem.length:
        doses = spec(np.arange(onset, problem.length)).reshape(problem.length - onset, -1)
        states[onset:, spec.targets] = np.where(
            np.isfinite(doses), doses, states[onset:, spec.targets]
        )
    return states


def _known_columns(row: Floats) -> tuple[int, ...]:
    return tuple(np.flatnonzero(np.isfinite(row)).tolist())


def _seeded_copy(method: Any, seed: list[int]) -> Any:
    """Deep-copy a method, and seed every random generator in it from `seed`."""
    copied_parts: dict[int, Any] = {}
    copy, seeds = deepcopy(method, copied_parts), np.random.SeedSequence(seed)
    for part in copied_parts.values():
        if isinstance(part, np.random.Generator):
            part.bit_generator.state = type(part.bit_generator)(seeds.spawn(1)[0]).state
        elif isinstance(part, np.random.RandomState | random.Random):
            part.seed(int(seeds.spawn(1)[0].generate_state(1)[0]))
    return copy
