"""What was done, to which variables, and when."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dotime.core.numbers import real_array
from dotime.core.profiles import PROFILES
from dotime.errors import DataError, first_few


class InterventionType(StrEnum):
    HARD = "hard"  # set to a constant
    SOFT = "soft"  # add to the variable's own value
    TIME_VARYING = "time_varying"  # set to c(t)


@dataclass(eq=False, repr=False)
class InterventionSpec:
    """An intervention. Call it with a step, or an array of steps, for its value there."""

    targets: list[int]
    times: list[int]  # row indices, as stored
    intervention_type: InterventionType
    values: Any  # a number, an array of (times,) or (times, targets), or a function of the step
    # The continuous suites store only the onset in `times`; this completes their window.
    last_step: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self.targets, self.times = list(self.targets), list(self.times)
        if not isinstance(self.intervention_type, InterventionType):
            self.intervention_type = InterventionType(self.intervention_type)
        if doubt := doubt_about_shape(self.values, self.times, self.targets):
            raise DataError(doubt)

    @property
    def window(self) -> range:
        """The steps from the onset to the last driven one."""
        steps = self.steps
        return range(steps[0], steps[-1] + 1) if steps else range(0)

    @property
    def steps(self) -> Sequence[int]:
        """The driven steps in order: the window, less any gaps."""
        return driven_steps(self.times, self.last_step)

    def __call__(self, t: ArrayLike) -> Any:
        """The value at step `t`, NaN where nothing is driven.

        The result has the shape of `t`, and one more axis if each target has its own value.
        """
        t = np.asarray(t)
        steps, levels = np.asarray(self.steps), self.levels()
        result = np.full(t.shape + levels.shape[1:], np.nan)
        driven = np.isin(t, steps)
        result[driven] = levels[np.searchsorted(steps, t[driven])]
        return result[()]

    def levels(self) -> NDArray[np.float64]:
        """The value at each of `steps`: shape (steps,), or (steps, targets) if they differ."""
        steps = self.steps
        if type(self.values) in PROFILES.values():
            at = np.arange(steps.start, steps.stop) if isinstance(steps, range) else steps
            return np.asarray(self.values(at), dtype=np.float64)
        if callable(self.values):
            return np.array([self.values(step) for step in steps], dtype=np.float64)
        values = real_array(self.values).astype(np.float64, copy=False)
        n_times, n_targets = len(self.times), len(self.targets)
        if values.shape in ((n_times,), (n_times, n_targets)):
            rows = np.unique(self.times, return_index=True)[1]
            return values[rows] if n_times > 1 else values.repeat(len(steps), axis=0)
        if values.size == 1:
            return np.full(len(steps), values.item())
        if values.shape == (n_targets,):
            return np.tile(values, (len(steps), 1))
        raise DataError(
            f"intervention values of shape {values.shape} fit neither "
            f"its {n_times} times nor its {n_targets} targets"
        )

    def to_dict(self) -> dict[str, Any]:
        """The stored form. A function that is no named profile is stored as its values."""
        times = [int(step) for step in self.times]
        values: dict[str, Any]
        if type(self.values) in PROFILES.values():
            name = type(self.values).__name__
            values = {"kind": "profile", "name": name, "params": asdict(self.values)}
        elif callable(self.values):
            times = [int(step) for step in self.steps]
            if doubt_about_shape(levels := self.levels(), times, self.targets):
                levels = _for_each_target(levels, self.targets)
            values = {"kind": "tensor", "data": levels.tolist()}
        else:
            data = real_array(self.values)
            values = {"kind": "tensor" if data.ndim else "scalar", "data": data.tolist()}
        return {
            "targets": [int(target) for target in self.targets],
            "times": times,
            "intervention_type": self.intervention_type.value,
            "values": values,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], *, last_step: int | None = None) -> Self:
        values = stored["values"]
        if values["kind"] == "scalar":
            decoded: Any = float(values["data"])
        elif values["kind"] == "tensor":
            decoded = np.array(values["data"], dtype=np.float64)
            if doubt_about_shape(decoded, stored["times"], stored["targets"]):
                decoded = _for_each_target(decoded, stored["targets"])  # as suites stored it once
        else:
            decoded = PROFILES[values["name"]](**values["params"])
        kind = stored["intervention_type"]
        return cls(stored["targets"], stored["times"], kind, decoded, last_step=last_step)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, InterventionSpec):
            return NotImplemented
        # Compared as text, so that NaN equals NaN.
        return self.window == other.window and str(self.to_dict()) == str(other.to_dict())

    def __repr__(self) -> str:
        window = self.window
        when = f"steps {window[0]}..{window[-1]}" if window else "no steps"
        if callable(self.values):
            what = type(self.values).__name__
        else:
            values = np.asarray(self.values)
            what = f"values {values.shape}" if values.ndim else f"value {values:.4g}"
        targets = first_few(self.targets)
        return f"InterventionSpec({self.intervention_type}, targets [{targets}], {when}, {what})"


def driven_steps(times: list[int], last_step: int | None) -> Sequence[int]:
    """The distinct times in order, as a range if they have no gaps."""
    if len(times) == 1 and last_step is not None:
        return range(times[0], max(times[0], last_step) + 1)
    unbroken = range(times[0], times[0] + len(times)) if times else range(0)
    return unbroken if times == list(unbroken) else sorted(set(times))


def doubt_about_shape(values: Any, times: Sequence[int], targets: Sequence[int]) -> str | None:
    """A complaint if the values could be one a time or one a target, and that matters."""
    n = len(targets)
    if n > 1 and len(times) == n and np.shape(values) == (n,) and np.ptp(real_array(values)):
        return (
            f"the intervention has {n} times, {n} targets and {n} values, which could be one a "
            f"time or one a target; give values of shape ({n}, {n}), a row a time"
        )
    return None


def _for_each_target(per_time: NDArray[Any], targets: Sequence[int]) -> NDArray[Any]:
    return per_time[:, None].repeat(len(targets), axis=1)
