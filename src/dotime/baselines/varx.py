"""A linear baseline that follows the intervention."""

from statistics import NormalDist

import numpy as np

from dotime.baselines.dynamics import PENALTIES, fit
from dotime.baselines.graphs import parents_of
from dotime.baselines.rollout import roll_forward
from dotime.baselines.scaling import QUANTILE_LEVELS, ScaledProblem
from dotime.core.tensors import Array, to_numpy
from dotime.inputs.problem import Problem

NORMAL_QUANTILES = np.array([NormalDist().inv_cdf(level) for level in QUANTILE_LEVELS])


class VARX:
    """Linear dynamics, fitted on each episode's history and rolled forward under its intervention.

    Each variable is regressed on its own last value and its parents in `problem.graph`. With no
    graph, the parents are all last values, and the present values of the treatments and drivers.
    The quantiles are normal, from the noise and from the uncertainty of the fit.

    Example:
        >>> problem = next(dotime.load_benchmark("demo").problems())
        >>> quantiles = dotime.baselines.get("VARX").predict(problem)
        >>> quantiles[0.1] < quantiles[0.5]
        array([ True])
    """

    name = "VARX"

    def predict(self, problem: Problem) -> dict[float, Array]:
        """Predict one Problem. The observational future is not used, even if it is shown.

        Args:
            problem: What the model may see of an episode.

        Returns:
            For each level from 0.1 to 0.9, that quantile of each query.
        """
        scaled, onset = ScaledProblem(problem), problem.onset
        gaps = _gaps(to_numpy(problem.times), onset)
        parents = parents_of(problem, set(np.flatnonzero(scaled.is_observed.any(axis=0)).tolist()))
        n_lags = max(lag for own in parents for _, lag in own)
        # A graph says that these parents act, so the ridge must not erase their weights.
        penalties = PENALTIES[PENALTIES <= 1] if problem.graph else PENALTIES
        equations = fit(scaled.history, scaled.is_observed, gaps, parents, n_lags, penalties)

        # On Interfere the first dose falls in the history's last row, which shows the state before.
        known = scaled.known[:onset]
        start = np.where(np.isnan(known), scaled.history, known) + scaled.added[:onset]
        recent = np.vstack([np.zeros((n_lags, problem.n_vars)), start])[-n_lags:]
        future = slice(onset, onset + scaled.horizon)
        expected, spread = roll_forward(
            equations, recent, scaled.known[future], scaled.added[future], gaps[future]
        )
        return scaled.answers(expected[..., None] + spread[..., None] * NORMAL_QUANTILES)


def _gaps(times: Array, onset: int) -> Array:
    """The time before each row, in units of the history's median gap."""
    gaps = np.diff(times.astype(np.float64), prepend=times[0])
    usual = gaps[:onset][gaps[:onset] > 0]
    if not len(usual):
        return np.ones(len(times))
    # Rounding keeps a regular clock regular, whatever its floating-point error.
    return (gaps / np.median(usual)).round(3).clip(min=1e-3)
