"""Run and score Interfere's protocol: fit, forecast, then refit to predict the response."""

from typing import Any

import numpy as np

from dotime.core.episode import Episode
from dotime.core.metadata import file_layout
from dotime.core.ragged import Floats
from dotime.interfere.methods import FittedMethod
from dotime.interfere.scenario import Scenario

STAGE_OF_ARM = {"obs": "forecast", "int": "response"}
# Each stage's intervention and its true states.
STAGES = {
    "forecast": ("obs_intervention", "forecast_states"),
    "response": ("do_intervention", "causal_resp_states"),
}
STAGE_ERRORS = ("rmse", "rmse_target", "rmse_endogenous", "hold_rmse")


def stage_column(stage: str, error: str) -> str:
    """Name the column for one stage's error, in a table that has both stages in each row."""
    return f"{stage}_{error}"


STAGE_COLUMNS = [stage_column(stage, error) for stage in STAGES for error in STAGE_ERRORS]


def has_stages(episode: Episode) -> bool:
    return bool(file_layout(episode.metadata))


def run_stage(method: Any, scenario: Scenario, stage: str, seed: list[int]) -> Floats:
    """Fit a fresh copy of `method` and simulate. Of the future, it sees only the driven columns."""
    signals, truth = (scenario[key] for key in STAGES[stage])
    training = scenario.train_t, scenario.train_states
    fitted = FittedMethod(method, *training, signals, seed)
    states = fitted.simulate(scenario.forecast_t, *training, signals)
    if not np.isfinite(states[np.isfinite(truth)]).all():
        raise ValueError("simulate returned a value that is not finite")
    return states


def states_from_cells(
    episode: Episode, stage: str, steps: Any, variables: Any, values: Any
) -> tuple[Floats, Any]:
    """Build a stage's states from predicted cells, and list the (step, var) that are missing.

    The first row and the driven columns are given to a method, so they need not be predicted.
    """
    signals, truth = (episode.scenario[key] for key in STAGES[stage])
    states, first = hold(episode.scenario, stage), episode.intervention.window[0]
    states[1:, np.delete(np.arange(episode.n_vars), signals.iv_idxs)] = np.nan
    inside = steps >= first
    states[steps[inside] - first, variables[inside]] = values[inside]
    return states, np.argwhere(np.isfinite(truth) & ~np.isfinite(states)) + np.array([first, 0])


def hold(scenario: Scenario, stage: str) -> Floats:
    """Predict the baseline, which repeats the last training row apart from the driven columns."""
    intervention, truth = (scenario[key] for key in STAGES[stage])
    states: Floats = np.tile(scenario.train_states[-1], (len(truth), 1))
    states[:, intervention.iv_idxs] = truth[:, intervention.iv_idxs]
    return states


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
    names = [stage_column(stage, name) for name in STAGE_ERRORS]
    return dict(zip(names, errors, strict=True))
