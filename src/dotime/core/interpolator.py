"""Evaluate an intervention at any time on an episode's clock, including between two steps."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dotime.core.intervention import InterventionSpec
from dotime.core.numbers import real_array
from dotime.errors import DataError, UsageError


class Interpolator:
    """An intervention as a function of time. Call it with a time or an array of times.

    The value is linear between two adjacent steps at which the intervention acts. It is NaN where
    the intervention does not act: before the onset, after the last step, and across a gap. For a
    soft intervention it is the amount that is added.

    The result has the shape of the times. If each target has its own values, the result has one
    more axis, in the order of `targets`.
    """

    def __init__(self, intervention: InterventionSpec, clock: ArrayLike) -> None:
        clock = real_array(clock).astype(np.float64)
        steps = np.asarray(intervention.steps, np.int64)
        if len(steps) and not 0 <= steps[0] <= steps[-1] < len(clock):
            raise DataError(
                f"the intervention acts at steps {steps[0]} to {steps[-1]}, "
                f"but the episode has {len(clock)} steps"
            )
        self._shortest_step = np.diff(clock).min() if len(clock) > 1 else 1.0
        if not self._shortest_step > 0:
            raise DataError("obs_times must increase from each step to the next")
        self.targets = list(intervention.targets)
        self._times, self._levels = clock[steps], intervention.levels()
        self._is_next_driven = np.append(np.diff(steps) == 1, False)

    def __call__(self, t: ArrayLike) -> Any:
        try:
            given = real_array(t)
        except ValueError as error:
            raise UsageError(f"a time must be a number on the episode's clock: {error}") from None
        shape = given.shape + self._levels.shape[1:]
        if not self._levels.size:
            return np.full(shape, np.nan)[()]
        with np.errstate(invalid="ignore", over="ignore"):  # an infinite time or value gives NaN
            return self._values_at(given.ravel()).reshape(shape)[()]

    def _values_at(self, given: NDArray[Any]) -> NDArray[np.float64]:
        """Return a row for each time, with a column for each target that has its own values."""
        t, times = given.astype(np.float64), self._times
        levels = self._levels.reshape(len(times), -1)
        before = np.maximum(np.searchsorted(times, t, side="right") - 1, 0)
        after = np.minimum(before + 1, len(times) - 1)

        values = np.full((len(t), levels.shape[1]), np.nan)
        is_between = self._is_next_driven[before] & (t > times[before])
        left, right = before[is_between], after[is_between]
        share = (t[is_between] - times[left]) / (times[right] - times[left])
        values[is_between] = levels[left] + share[:, None] * (levels[right] - levels[left])

        # A computed time, such as 3 * 0.1, can miss the first or last driven step by rounding.
        rounding = np.maximum(1e-6 * self._shortest_step, 4 * np.spacing(np.abs(given)))
        rounding = np.minimum(rounding, self._shortest_step / 4)
        nearest = np.where(t - times[before] <= times[after] - t, before, after)
        is_at_step = np.abs(t - times[nearest]) <= rounding
        return np.where(is_at_step[:, None] & np.isnan(values), levels[nearest], values)

    def __repr__(self) -> str:
        when = f"t={self._times[0]:g}..{self._times[-1]:g}" if len(self._times) else "no times"
        return f"Interpolator(targets={self.targets}, {when})"
