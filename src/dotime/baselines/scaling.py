"""This module standardises a Problem for the baselines that forecast step by step."""

import numpy as np

from dotime.core.numbers import to_numpy
from dotime.core.ragged import Array
from dotime.inputs.problem import Problem, dose_grid

QUANTILE_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


class ScaledProblem:
    """A Problem with each variable standardised by the mean and spread of its history.

    Attributes:
        history, is_observed: (onset, n_vars). The history is filled where it was not observed.
        varies: (n_vars,). Whether each variable's history varies.
        known: (length, n_vars). The values that the intervention sets, and those of the drivers.
            Other cells are NaN.
        added: (length, n_vars). What a soft intervention adds to the other cells.
        horizon: The number of rows from the onset to the last query.
    """

    def __init__(self, problem: Problem) -> None:
        x_obs, self.onset = to_numpy(problem.x_obs), problem.onset
        self.steps, self.asked = to_numpy(problem.query_time_idx), to_numpy(problem.query_target)
        self.horizon = int(self.steps.max(initial=self.onset - 1)) + 1 - self.onset
        self.is_observed = to_numpy(problem.obs_mask)[: self.onset]
        history = x_obs[: self.onset].astype(np.float64)
        count = self.is_observed.sum(axis=0).clip(min=1)
        self.mean = history.sum(axis=0, where=self.is_observed) / count
        deviations = np.where(self.is_observed, history - self.mean, 0)
        spread = np.hypot.reduce(deviations, axis=0, initial=0) / np.sqrt(count)  # cannot overflow
        # The spread of a constant is rounding error, which must not be blown up into a signal.
        self.varies = spread > 1e-12 * np.abs(self.mean)

        doses = dose_grid(problem)
        is_driven, is_soft = np.isfinite(doses), problem.intervention.intervention_type == "soft"
        added = np.where(is_driven & is_soft, doses, 0)
        drivers = np.where(np.isin(np.arange(problem.n_vars), problem.drivers), x_obs, np.nan)
        given = np.where(is_driven & (not is_soft), doses, drivers + added)
        # Use the episode's own precision, so that a cell which is set equals its true value.
        self._given = given.astype(x_obs.dtype)
        self.scale = spread if self.varies.all() else self._with_flat(spread, added)
        self.history = (history - self.mean) / self.scale * self.varies
        self.known = (self._given - self.mean) / self.scale
        self.added = np.where(np.isnan(self.known), added, 0) / self.scale
        self._given[: self.onset] = history

    def _with_flat(self, spread: Array, added: Array) -> Array:
        """Return the spreads, with a substitute for each variable whose history is flat.

        The substitute is the variable's largest known change, or failing that its absolute mean, or
        failing that 1. A fixed number would make a dose in grams look a thousand times larger than
        the same dose in kilograms.
        """
        moves = np.fmax(abs(self._given - self.mean), abs(added))
        largest = moves.max(axis=0, initial=0)
        level = np.where(self.mean, abs(self.mean), 1)
        has_moved = largest > 1e-6 * abs(self.mean)  # by more than float32's rounding error
        return np.where(self.varies, spread, np.where(has_moved, largest, level))

    def answers(self, quantiles: Array) -> dict[float, Array]:
        """Return the queries' quantiles in the data's own units.

        `quantiles` is standardised, and has the shape (horizon, n_vars, levels).
        """
        given = self._given[self.steps, self.asked].astype(np.float64)
        answers, is_open = np.tile(given, (len(QUANTILE_LEVELS), 1)), np.isnan(given)
        rows, asked = self.steps[is_open] - self.onset, self.asked[is_open]
        answers[:, is_open] = self.mean[asked] + self.scale[asked] * quantiles[rows, asked].T
        return dict(zip(QUANTILE_LEVELS, answers, strict=True))
