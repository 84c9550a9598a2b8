"""Linear dynamics, fitted to a standardised history one variable at a time.

Over a gap of `d` usual steps a variable keeps `memory ** d` of its last value, and gains a linear
function of its parents, which builds up over the gap at the same rate. On a regular clock that is
an ordinary autoregression, whose ridge shrinks it towards each variable's own persistence.
"""

from dataclasses import dataclass

import numpy as np

from dotime.baselines.graphs import Parents
from dotime.core.tensors import Array

# The candidates that each variable's history chooses from. They span all that can matter.
MEMORIES = 1 - np.geomspace(0.999, 1e-4, 48)
PENALTIES = 10 ** np.linspace(-4, 4, 17)
# Beyond this many parents only the most correlated count, so that wide tables stay quick.
MAX_PARENTS = 64
MIN_ROWS = 3


@dataclass
class Equation:
    """One variable's fit. By default, noise of unit variance about 0."""

    terms: Array  # its parents' places in the rows of a step and its lags, laid end to end
    weights: Array
    uncertainty: Array  # times its transpose, the weights' covariance over the noise's variance
    centre: Array  # of the terms
    level: float = 0.0  # the gain where the terms are at their centre
    level_uncertainty: float = 0.0
    memory: float = 0.0
    noise: float = 1.0  # the standard deviation over one usual step
    residual_correlation: float = 0.0  # between neighbours; high where a line is the wrong model

    def doubt(self, stacked: Array) -> Array:
        """The standard error of the gain, at each row of `stacked`."""
        leverage = (((stacked[:, self.terms] - self.centre) @ self.uncertainty) ** 2).sum(axis=1)
        return self.noise * np.sqrt(leverage + self.level_uncertainty)


def over_gap(memory: Array, gap: Array) -> tuple[Array, Array, Array]:
    """The share of the last value kept, and the gain and noise relative to one usual step's."""
    kept = memory**gap
    return kept, (1 - kept) / (1 - memory), np.sqrt((1 - kept**2) / (1 - memory**2))


def with_lags(values: Array, n_lags: int) -> Array:
    """Each row followed by those before it, and by 0 where there are none."""
    padded = np.vstack([np.zeros((n_lags, values.shape[1])), values])
    return np.hstack([padded[n_lags - lag : len(padded) - lag] for lag in range(n_lags + 1)])


def fit(
    history: Array, is_observed: Array, gaps: Array, parents: Parents, n_lags: int, penalties: Array
) -> list[Equation]:
    """An equation for each variable. `gaps` has the time before each row, in usual steps."""
    n_vars, stacked = history.shape[1], with_lags(history, n_lags)
    equations = []
    for var, own in enumerate(parents):
        rows = np.flatnonzero(is_observed[n_lags:, var]) + n_lags
        if len(rows) < MIN_ROWS:
            none = np.zeros(0)
            equations.append(Equation(none.astype(int), none, np.zeros((0, 0)), none))
            continue
        terms = np.array(sorted(lag * n_vars + source for source, lag in own))
        equations.append(_equation(stacked[rows], gaps[rows], var, n_vars + var, terms, penalties))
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
    # The penalty under which the history is likeliest, with the weights integrated out.
    best = np.argmin(
        freedom * np.log(unexplained) + np.log(shrunk / penalties[:, None]).sum(axis=1)
    )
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
    """The persistence that best explains a variable by itself."""
    if (gaps == 1).all():
        return float(np.clip(now @ last / (last @ last or 1), MEMORIES[0], MEMORIES[-1]))
    kept, _, noise = over_gap(MEMORIES[:, None], gaps)
    variance = (((now - kept * last) / noise) ** 2).mean(axis=1).clip(min=1e-30)
    return float(MEMORIES[np.argmin(np.log(variance) + 2 * np.log(noise).mean(axis=1))])
