"""This module fits the linear dynamics of the VARX baseline, and runs them forward.

Each variable of a standardised history gets its own equation. Time is counted in usual steps, the
history's median gap between rows. Over a gap of `d` such steps, a variable keeps `memory ** d` of
its last value. It also gains a linear function of its parents, which builds up over the gap at the
same rate. With regular time stamps this is an ordinary autoregression, with a ridge penalty that
shrinks it towards each variable's own persistence.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from dotime.core.ragged import Array

# Each variable's fit picks its memory and ridge penalty from these grids, which span the useful
# range.
MEMORIES = 1 - np.geomspace(0.999, 1e-4, 48)
PENALTIES = 10 ** np.linspace(-4, 4, 17)
# A variable with more parents keeps only the most correlated, so that wide tables stay fast.
MAX_PARENTS = 64
MIN_ROWS = 3
# Forecasts are clipped to this many standard deviations. Transitions that are each stable can still
# blow up when they alternate.
MAX_VALUE = 1e12

Parents = list[set[tuple[int, int]]]  # for each variable, the (variable, lag) that act on it


@dataclass
class Equation:
    """The fitted equation of one variable. The defaults describe standard normal noise."""

    terms: Array  # the columns of its parents, in the output of `with_lags`
    weights: Array
    # Multiplied by its transpose and the noise variance, this gives the covariance of the weights.
    uncertainty: Array
    centre: Array  # the weighted mean of each term
    level: float = 0.0  # the gain where the terms are at their centre
    level_uncertainty: Array | float = 0.0
    memory: float = 0.0
    noise: float = 1.0  # the standard deviation over one usual step
    residual_correlation: float = 0.0  # at lag 1; high where a linear model fits badly

    def fit_error(self, stacked: Array) -> Array:
        """Return the standard error of the gain at each row of `stacked`."""
        leverage = (((stacked[:, self.terms] - self.centre) @ self.uncertainty) ** 2).sum(axis=1)
        spread: Array = self.noise * np.sqrt(leverage + self.level_uncertainty)
        return spread


def over_gap(memory: Array | float, gap: Array | float) -> tuple[Array, Array, Array]:
    """Return three factors for a gap: the share of the last value kept, the gain and the noise.

    The gain and the noise are relative to those of one usual step.
    """
    kept = np.power(memory, gap)
    return kept, (1 - kept) / (1 - memory), np.sqrt((1 - kept**2) / (1 - memory**2))


def with_lags(values: Array, n_lags: int) -> Array:
    """Extend each row with the `n_lags` rows before it, using zeros before the first row."""
    padded = np.vstack([np.zeros((n_lags, values.shape[1])), values])
    return np.hstack([padded[n_lags - lag : len(padded) - lag] for lag in range(n_lags + 1)])


def fit(
    history: Array, is_observed: Array, gaps: Array, parents: Parents, n_lags: int, penalties: Array
) -> list[Equation]:
    """Fit an equation for each variable. `gaps` has the time before each row, in usual steps."""
    n_vars, stacked = history.shape[1], with_lags(history, n_lags)
    equations = []
    for var, own in enumerate(parents):
        rows = np.flatnonzero(is_observed[n_lags:, var]) + n_lags
        if len(rows) < MIN_ROWS:
            none = np.zeros(0)
            equations.append(
                Equation(none.astype(int), weights=none, uncertainty=np.zeros((0, 0)), centre=none)
            )
            continue
        terms = np.array(sorted(lag * n_vars + source for source, lag in own))
        equation = _equation(
            stacked[rows], gaps[rows], now=var, last=n_vars + var, terms=terms, penalties=penalties
        )
        equations.append(equation)
    return equations


def _equation(
    stacked: Array, gaps: Array, now: int, last: int, terms: Array, penalties: Array
) -> Equation:
    memory = _memory(stacked[:, now], stacked[:, last], gaps)
    kept, gain, noise = over_gap(memory, gaps)
    outcome, unit = (stacked[:, now] - kept * stacked[:, last]) / noise, gain / noise
    if len(terms) > MAX_PARENTS:
        terms = terms[np.argsort(-np.abs(outcome @ stacked)[terms])[:MAX_PARENTS]]
    # Centring leaves the intercept out of the ridge.
    total = unit @ unit
    centre, level = unit**2 @ stacked[:, terms] / total, unit @ outcome / total
    regressors, outcome = (stacked[:, terms] - centre) * unit[:, None], outcome - level * unit

    sizes, axes = np.linalg.eigh(regressors.T @ regressors)
    shrunk = sizes.clip(min=0) + penalties[:, None]
    along, freedom = outcome @ regressors @ axes, len(outcome) - 1
    unexplained = (outcome @ outcome - (along**2 / shrunk).sum(axis=1)).clip(min=1e-30)
    # Choose the penalty that maximises the marginal likelihood of the history.
    complexity = np.log(shrunk / penalties[:, None]).sum(axis=1)
    best = np.argmin(freedom * np.log(unexplained) + complexity)
    weights = axes @ (along / shrunk[best])
    residuals = outcome - regressors @ weights
    return Equation(
        terms,
        weights,
        uncertainty=axes / np.sqrt(shrunk[best]),
        centre=centre,
        level=level,
        level_uncertainty=1 / total,
        memory=memory,
        noise=np.sqrt(unexplained[best] / freedom),
        residual_correlation=max(residuals[1:] @ residuals[:-1] / (residuals @ residuals or 1), 0),
    )


def _memory(now: Array, last: Array, gaps: Array) -> float:
    """Return the persistence that best predicts a variable from its own last value."""
    if (gaps == 1).all():
        return float(np.clip(now @ last / (last @ last or 1), MEMORIES[0], MEMORIES[-1]))
    kept, _, noise = over_gap(MEMORIES[:, None], gaps)
    variance = (((now - kept * last) / noise) ** 2).mean(axis=1).clip(min=1e-30)
    return float(MEMORIES[np.argmin(np.log(variance) + 2 * np.log(noise).mean(axis=1))])


def roll_forward(
    equations: list[Equation], recent: Array, known: Array, added: Array, gaps: Array
) -> tuple[Array, Array]:
    """Return the expected value and the standard deviation of each future cell.

    `recent` has a row for each lag, the oldest first. `known`, `added` and `gaps` have a row for
    each future step. `known` is NaN where a cell must be forecast, and `added` holds the soft
    doses.
    """
    n_lags, n_vars = recent.shape
    weights = np.zeros((n_vars, n_vars * (n_lags + 1)))
    for row, equation in zip(weights, equations, strict=True):
        row[equation.terms] = equation.weights
    memory = np.array([each.memory for each in equations])
    noise = np.array([each.noise for each in equations])
    intercept = np.array([each.level - each.centre @ each.weights for each in equations])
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
        state = transition @ state + response @ inputs[row]
        state = np.minimum(np.maximum(state, -MAX_VALUE), MAX_VALUE)  # `clip` is slower
        expected[row] = state[:n_vars]

    # Noise is independent at each step, but an error in the fitted weights repeats and accumulates.
    stacked = with_lags(np.vstack([recent, expected]), n_lags)[n_lags:]
    fit_error = gain * np.column_stack([equation.fit_error(stacked) for equation in equations])
    covariance, drift = np.zeros((len(state), len(state))), np.zeros((len(state), n_vars))
    variance = np.empty_like(known)
    with np.errstate(over="ignore", invalid="ignore"):
        for row, step in enumerate(steps):
            transition, response = matrices(*step)
            shock = response * noise[row]
            covariance = transition @ covariance @ transition.T + shock @ shock.T
            drift = transition @ drift + response * fit_error[row]
            variance[row] = (covariance.diagonal() + (drift**2).sum(axis=1))[:n_vars]
    spread = np.fmin(np.sqrt(np.abs(variance)), MAX_VALUE) * is_free
    return expected, spread * _widening(equations, len(known))


def _widening(equations: list[Equation], horizon: int) -> Array:
    """Return the factor by which autocorrelated residuals widen each variable's forecast."""
    apart = np.arange(horizon)[:, None]
    correlation = np.array([each.residual_correlation for each in equations]) ** apart
    spread: Array = np.sqrt((2 * correlation.cumsum(axis=0) - 1).cumsum(axis=0) / (apart + 1))
    return spread


def _step(weights: Array, memory: Array, is_free: Array, gap: float) -> tuple[Array, Array]:
    """Return the two matrices of one step.

    `transition` maps the lagged rows to the next ones. `response` maps the step's own inputs to
    their effect on the new row.
    """
    n_vars, size = len(weights), weights.shape[1] - len(weights)
    kept, gain, _ = over_gap(memory, gap)
    acting = weights * (gain * is_free)[:, None]
    acting[:, n_vars : 2 * n_vars] += np.diag(kept * is_free)
    response = np.zeros((size, n_vars))
    response[:n_vars] = np.linalg.inv(np.eye(n_vars) - acting[:, :n_vars])
    transition = np.eye(size, k=-n_vars)
    transition[:n_vars] = response[:n_vars] @ acting[:, n_vars:]
    # An explosive fit is usually an accident of the sample, so it is damped until it is stable.
    growth = np.abs(np.linalg.eigvals(transition)).max()
    if growth > 1:
        transition[:n_vars] /= growth ** (np.arange(size) // n_vars + 1)
    return transition, response
