"""Interfere's three stages: fit, forecast, and refit to forecast the response."""

import inspect
from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dotime.core.episode import Episode
from dotime.core.numbers import real_array
from dotime.interfere.scenario import Scenario

Floats = NDArray[np.float64]

# Each stage's intervention and its true states.
STAGES = {
    "forecast": ("obs_intervention", "forecast_states"),
    "response": ("do_intervention", "causal_resp_states"),
}
STAGE_ERRORS = ("rmse", "rmse_target", "rmse_endogenous", "hold_rmse")
STAGE_COLUMNS = tuple(f"{stage}_{error}" for stage in STAGES for error in STAGE_ERRORS)


def is_method(model: object) -> bool:
    return hasattr(model, "fit") and hasattr(model, "simulate")


def run_stage(method: Any, scenario: Scenario, stage: str, seed: list[int]) -> Floats:
    """Fit a fresh copy of `method` and simulate. It gets copies, and no future but the driven."""
    method, intervention = deepcopy(method), deepcopy(scenario[STAGES[stage][0]])
    method.fit(scenario.train_t.copy(), *intervention.split_exog(scenario.train_states.copy()))
    # The library's default generator is shared, so results would depend on the order of work.
    takes_rng = "rng" in inspect.signature(method.simulate).parameters
    states = method.simulate(
        scenario.forecast_t.copy(),
        prior_states=scenario.train_states.copy(),
        prior_t=scenario.train_t.copy(),
        intervention=intervention,
        **({"rng": np.random.default_rng(seed)} if takes_rng else {}),
    )
    states, truth = real_array(states).astype(np.float64), scenario[STAGES[stage][1]]
    if states.shape != truth.shape:
        raise ValueError(f"simulate returned shape {states.shape}, not {truth.shape}")
    if not np.isfinite(states[np.isfinite(truth)]).all():
        raise ValueError("simulate returned a value that is not finite")
    return states


def hold(scenario: Scenario, stage: str) -> Floats:
    """The baseline: the last training row, with the driven columns as given."""
    intervention, truth = (scenario[key] for key in STAGES[stage])
    states: Floats = np.tile(scenario.train_states[-1], (len(truth), 1))
    states[:, intervention.iv_idxs] = truth[:, intervention.iv_idxs]
    return states


def held_answers(episode: Episode) -> list[float]:
    """The baseline at the queries. A method is given one row more than a Problem's history."""
    answers: list[float] = episode.scenario.train_states[-1, episode.query_target].tolist()
    return answers


def stage_errors(scenario: Scenario, stage: str, states: Floats) -> dict[str, float | None]:
    truth = scenario[STAGES[stage][1]]
    columns = np.arange(truth.shape[1])
    endogenous = np.delete(columns, scenario.causal_resp_exog_idxs)  # in both stages
    target = [] if scenario.target_idx is None else [scenario.target_idx]

    def rmse(predicted: Floats, chosen: Any) -> float | None:
        known = np.isfinite(truth[:, chosen])
        errors = predicted[:, chosen][known] - truth[:, chosen][known]
        # `hypot` does not overflow, where a sum of squares would for a run that blew up.
        total = np.hypot.reduce(errors, initial=0) / np.sqrt(max(errors.size, 1))
        return float(total) if errors.size and not np.isnan(total) else None

    errors = (
        rmse(states, columns),
        rmse(states, target),
        rmse(states, endogenous),
        rmse(hold(scenario, stage), endogenous),
    )
    return {f"{stage}_{name}": error for name, error in zip(STAGE_ERRORS, errors, strict=True)}
