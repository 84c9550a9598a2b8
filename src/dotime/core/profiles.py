"""The named shapes that a time-varying DoTime intervention can follow."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


@dataclass
class StepIntervention:
    step_time: int

    def __call__(self, t: ArrayLike) -> Any:
        return np.where(np.asarray(t) >= self.step_time, 2.0, -2.0)[()]


@dataclass
class RampIntervention:
    start_time: int
    intervention_length: int

    def __call__(self, t: ArrayLike) -> Any:
        return -2.0 + (np.asarray(t) - self.start_time) * (4.0 / self.intervention_length)


@dataclass
class SineIntervention:
    start_time: int
    freq: float

    def __call__(self, t: ArrayLike) -> Any:
        return 2.0 * np.sin(self.freq * (np.asarray(t) - self.start_time))


@dataclass
class TrajectoryIntervention:
    trajectory_dict: dict[int, float]

    def __post_init__(self) -> None:
        # JSON turns the keys into strings, and a lookup by step would then never match.
        points = self.trajectory_dict
        self.trajectory_dict = dict(zip(map(int, points), points.values(), strict=True))

    def __call__(self, t: ArrayLike) -> Any:
        steps = np.asarray(t)
        levels = list(map(self.trajectory_dict.get, steps.ravel().tolist()))  # None becomes NaN
        return np.array(levels, dtype=float).reshape(steps.shape)[()]


PROFILES: dict[str, type] = {
    profile.__name__: profile
    for profile in (StepIntervention, RampIntervention, SineIntervention, TrajectoryIntervention)
}
