"""This module has VARX, a linear baseline that takes the intervention into account."""

from collections.abc import Iterable, Sequence
from statistics import NormalDist

import numpy as np

from dotime.baselines.dynamics import PENALTIES, Parents, fit, roll_forward
from dotime.baselines.scaling import QUANTILE_LEVELS, ScaledProblem
from dotime.core.numbers import to_numpy
from dotime.core.ragged import Array
from dotime.inputs.problem import Problem

NORMAL_QUANTILES = np.array([NormalDist().inv_cdf(level) for level in QUANTILE_LEVELS])
# Forecasts carry this many rows of every variable, so a longer lag would cost too much.
MAX_LAG = 12


class VARX:
    """Fits linear dynamics to each episode's history, and runs them under its intervention.

    Each variable is regressed on its own last value and on its parents in `problem.graph`. Without
    a graph, the parents are the last values of all variables, and the current values of the
    treatments and drivers. The quantiles come from a normal distribution that covers both the noise
    and the uncertainty of the fit.

    Example:
        >>> problem = next(dotime.load_benchmark("demo").problems())
        >>> quantiles = dotime.baselines.get("VARX").predict(problem)
        >>> quantiles[0.1] < quantiles[0.5]
        array([ True])
    """

    name = "VARX"

    def predict(self, problem: Problem) -> dict[float, Array]:
        """Predict one problem. The observational future is not used, even if it is shown.

        Args:
            problem: What the model may see of an episode.

        Returns:
            A dict from each quantile level, 0.1 to 0.9, to an array with a value for each query.
        """
        scaled, onset = ScaledProblem(problem), problem.onset
        gaps = _gaps(to_numpy(problem.times), onset)
        observed = np.flatnonzero(scaled.is_observed.any(axis=0))
        parents = _parents(problem, set(observed.tolist()))
        n_lags = max(lag for own in parents for _, lag in own)
        # A graph says that these parents act, so the ridge must not erase their weights.
        penalties = PENALTIES[PENALTIES <= 1] if problem.graph else PENALTIES
        equations = fit(scaled.history, scaled.is_observed, gaps, parents, n_lags, penalties)

        # In Interfere data the first dose falls in the history's last row, but that row shows the
        # state before the dose. So the dose is applied to it here.
        known = scaled.known[:onset]
        start = np.where(np.isnan(known), scaled.history, known) + scaled.added[:onset]
        recent = np.vstack([np.zeros((n_lags, problem.n_vars)), start])[-n_lags:]
        future = slice(onset, onset + scaled.horizon)
        expected, spread = roll_forward(
            equations, recent, scaled.known[future], scaled.added[future], gaps[future]
        )
        return scaled.answers(expected[..., None] + spread[..., None] * NORMAL_QUANTILES)


def _gaps(times: Array, onset: int) -> Array:
    """Return the time before each row, in units of the history's median gap."""
    gaps = np.diff(times.astype(np.float64), prepend=times[0])
    usual = gaps[:onset][gaps[:onset] > 0]
    if not len(usual):
        return np.ones(len(times))
    # Rounding keeps a regular clock regular, whatever its floating-point error.
    return (gaps / np.median(usual)).round(3).clip(min=1e-3)


def descendants(edges: Iterable[Sequence[int]], node: int) -> set[int]:
    """Return the node and every node that it reaches, at any lag."""
    children: dict[int, set[int]] = {}
    for source, destination, _ in edges:
        children.setdefault(source, set()).add(destination)
    reached, newest = {node}, {node}
    while newest:
        newest = {child for parent in newest for child in children.get(parent, ())} - reached
        reached |= newest
    return reached


def _parents(problem: Problem, observed: set[int]) -> Parents:
    """Return each variable's parents: its own last value, and its parents in the graph.

    Without a graph, the parents are every variable's last value, and the current value of the
    drivers and the treatments. An edge in a cycle within one step is given a lag of 1.
    """
    parents: Parents = [{(var, 1)} for var in range(problem.n_vars)]
    if problem.graph is None:
        drivers, treated = set(problem.drivers), set(problem.intervention.targets)
        for var in observed - drivers:
            present = drivers if var in treated else drivers | treated
            parents[var] |= {(source, 1) for source in observed}
            parents[var] |= {(source, 0) for source in present & observed}
        return parents
    edges = _between_observed(problem.graph["edges"], observed)
    same_step = [edge for edge in edges if edge[2] == 0]
    for source, destination, lag in edges:
        in_cycle = lag == 0 and source in descendants(same_step, destination)
        if destination not in problem.drivers:
            parents[destination].add((source, 1 if in_cycle else lag))
    return parents


def _between_observed(edges: list[list[int]], observed: set[int]) -> set[tuple[int, int, int]]:
    """Return the edges between observed variables.

    A path through hidden variables becomes one edge, whose lag is the sum of the path's lags.
    """
    # Skip a hidden variable's edge to itself, which would add an edge for every longer lag.
    from_hidden = [edge for edge in edges if edge[0] not in observed and edge[0] != edge[1]]
    paths: set[tuple[int, int, int]] = set()
    newest = {(source, end, lag) for source, end, lag in edges if source in observed}
    while newest:
        newest = {path for path in newest if 0 <= path[2] <= MAX_LAG} - paths
        paths |= newest
        newest = {
            (source, further, lag + more)
            for source, end, lag in newest
            for hidden, further, more in from_hidden
            if hidden == end
        }
    return {path for path in paths if path[1] in observed}
