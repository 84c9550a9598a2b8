"""Fitted dynamics, run forward under an intervention."""

from functools import lru_cache

import numpy as np

from dotime.baselines.dynamics import Equation, over_gap, with_lags
from dotime.core.tensors import Array

# In standard deviations. Steps that are each stable can still grow when they alternate.
MAX_VALUE = 1e12


def roll_forward(
    equations: list[Equation], recent: Array, known: Array, added: Array, gaps: Array
) -> tuple[Array, Array]:
    """The expected value and the standard deviation of each future cell.

    `recent` has a row for each lag, the oldest first. `known`, which is NaN where a cell is free,
    `added` and `gaps` have a row for each future step.
    """
    n_lags, n_vars = recent.shape
    weights = np.zeros((n_vars, n_vars * (n_lags + 1)))
    for row, equation in zip(weights, equations, strict=True):
        row[equation.terms] = equation.weights
    memory, noise, intercept = np.array(
        [(each.memory, each.noise, each.level - each.centre @ each.weights) for each in equations]
    ).T
    is_free = np.isnan(known)
    _, gain, noise_gain = over_gap(memory, gaps[:, None])
    gain, noise = gain * is_free, noise * noise_gain * is_free
    inputs = np.nan_to_num(known) + added + gain * intercept

    @lru_cache(maxsize=8)
    def matrices(free: bytes, gap: float) -> tuple[Array, Array]:
        return _step(weights, memory, np.frombuffer(free, bool), gap)

    steps = [(free.tobytes(), gap) for free, gap in zip(is_free, gaps.tolist(), strict=True)]
    state, expected = recent[::-1].ravel(), np.empty_like(known)
    for row, step in enumerate(steps):
        transition, response = matrices(*step)
        state = np.minimum(
            np.maximum(transition @ state + response @ inputs[row], -MAX_VALUE), MAX_VALUE
        )
        expected[row] = state[:n_vars]

    # Noise is new at each step. An error in the fitted weights is repeated, so it adds up.
    stacked = with_lags(np.vstack([recent, expected]), n_lags)[n_lags:]
    doubt = gain * np.column_stack([equation.doubt(stacked) for equation in equations])
    covariance, drift = np.zeros((len(state), len(state))), np.zeros((len(state), n_vars))
    variance = np.empty_like(known)
    with np.errstate(over="ignore", invalid="ignore"):
        for row, step in enumerate(steps):
            transition, response = matrices(*step)
            shock = response * noise[row]
            covariance = transition @ covariance @ transition.T + shock @ shock.T
            drift = transition @ drift + response * doubt[row]
            variance[row] = (covariance.diagonal() + (drift**2).sum(axis=1))[:n_vars]
    spread = np.fmin(np.sqrt(np.abs(variance)), MAX_VALUE) * is_free
    return expected, spread * _widening(equations, len(known))


def _widening(equations: list[Equation], horizon: int) -> Array:
    """How much further a sum of each variable's residuals strays than if they were independent."""
    apart = np.arange(horizon)[:, None]
    correlation = np.array([each.residual_correlation for each in equations]) ** apart
    return np.sqrt((2 * correlation.cumsum(axis=0) - 1).cumsum(axis=0) / (apart + 1))


def _step(weights: Array, memory: Array, is_free: Array, gap: float) -> tuple[Array, Array]:
    """What takes the lagged rows to the next ones, and what the step's own inputs add to them."""
    n_vars, size = len(weights), weights.shape[1] - len(weights)
    kept, gain, _ = over_gap(memory, gap)
    acting = weights * (gain * is_free)[:, None]
    acting[:, n_vars : 2 * n_vars] += np.diag(kept * is_free)
    response = np.zeros((size, n_vars))
    response[:n_vars] = np.linalg.inv(np.eye(n_vars) - acting[:, :n_vars])
    transition = np.eye(size, k=-n_vars)
    transition[:n_vars] = response[:n_vars] @ acting[:, n_vars:]
    # An explosive fit is more often an accident than the truth, so it is damped to a steady one.
    if (growth := np.abs(np.linalg.eigvals(transition)).max()) > 1:
        transition[:n_vars] /= growth ** (np.arange(size) // n_vars + 1)
    return transition, response
