"""Interventions: which variables are treated, at which steps, and with which values.

The four small classes are the named profiles, or functions of the step, that published suites
store.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dotime.core.numbers import real_array
from dotime.errors import DataError, UsageError, first_few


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


class InterventionType(StrEnum):
    """How an intervention acts on a variable.

    HARD sets it to a constant, SOFT adds to it, and TIME_VARYING sets a value for each step.

    Example:
        >>> dotime.InterventionType.SOFT == "soft"
        True
    """

    HARD = "hard"
    SOFT = "soft"
    TIME_VARYING = "time_varying"


@dataclass(eq=False, repr=False)
class InterventionSpec:
    """An intervention. Call it with a step, or an array of steps, to get its value there.

    Attributes:
        targets: The positions of the treated variables.
        times: The steps at which it acts. A stored episode may list only the first one here, so
            use `steps` to get them all.
        intervention_type: "hard", "soft" or "time_varying".
        values: A number, an array of shape (times,) or (times, targets), or a function of the step.
        last_step: The last step at which it acts, if `times` lists only the first.

    Raises:
        DataError: It is unclear whether there is one value for each time or for each target.

    Example:
        >>> spec = dotime.InterventionSpec([0], [5, 6], "hard", 2.0)
        >>> spec.window, spec([4, 5]).tolist()
        (range(5, 7), [nan, 2.0])
    """

    targets: list[int]
    times: list[int]
    intervention_type: InterventionType
    values: Any
    last_step: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self.targets, self.times = list(self.targets), list(self.times)
        if not isinstance(self.intervention_type, InterventionType):
            self.intervention_type = InterventionType(self.intervention_type)
        doubt = shape_ambiguity(self.values, self.times, self.targets)
        if doubt:
            raise DataError(doubt)

    @property
    def window(self) -> range:
        """The steps from the intervention's first to its last, including any gaps."""
        steps = self.steps
        return range(steps[0], steps[-1] + 1) if steps else range(0)

    @property
    def steps(self) -> Sequence[int]:
        """The steps at which the intervention acts, in order. This is `window` without its gaps."""
        return driven_steps(self.times, self.last_step)

    def __call__(self, t: ArrayLike) -> Any:
        """Return the value at step `t`, or NaN if the intervention does not act there.

        The result has the shape of `t`, and one more axis if each target has its own value.
        A fraction of a step is refused. For times on the clock, use the episode's `interpolator`.
        """
        t = np.asarray(t)
        if t.dtype.kind == "f" and (fractions := t[np.floor(t) < t]).size:
            raise UsageError(
                f"an intervention takes whole steps, not {fractions[0]}; for its value at a time "
                "on the clock, call episode.interpolator(time) or problem.interpolator(time)"
            )
        steps, levels = np.asarray(self.steps), self.levels()
        result = np.full(t.shape + levels.shape[1:], np.nan)
        driven = np.isin(t, steps)
        result[driven] = levels[np.searchsorted(steps, t[driven])]
        return result[()]

    def levels(self) -> NDArray[np.float64]:
        """Return the intervention's value at each of `steps`.

        Returns:
            An array of shape (steps,), or (steps, targets) if each target has its own values.

        Raises:
            DataError: The values fit neither the times nor the targets.

        Example:
            >>> dotime.InterventionSpec([0], [5, 6], "hard", 2.0).levels().tolist()
            [2.0, 2.0]
        """
        steps = self.steps
        if type(self.values) in PROFILES.values():
            at = np.arange(steps.start, steps.stop) if isinstance(steps, range) else steps
            return np.asarray(self.values(at), dtype=np.float64)
        if callable(self.values):
            return np.array([self.values(step) for step in steps], dtype=np.float64)
        values = real_array(self.values).astype(np.float64, copy=False)
        n_times, n_targets = len(self.times), len(self.targets)
        if values.shape in ((n_times,), (n_times, n_targets)):
            if n_times <= 1:
                return values.repeat(len(steps), axis=0)
            if isinstance(steps, range):  # the times are in order already
                return values.copy()
            return values[np.unique(self.times, return_index=True)[1]]
        if values.size == 1:
            return np.full(len(steps), values.item())
        if values.shape == (n_targets,):
            return np.tile(values, (len(steps), 1))
        raise DataError(
            f"intervention values of shape {values.shape} fit neither "
            f"its {n_times} times nor its {n_targets} targets"
        )

    def to_dict(self) -> dict[str, Any]:
        """Convert the intervention to the dict that a suite stores.

        Returns:
            A dict of JSON values. A function of your own is stored as its value at each step.

        Example:
            >>> dotime.InterventionSpec([0], [5], "hard", 2.0).to_dict()["values"]
            {'kind': 'scalar', 'data': 2.0}
        """
        times = [int(step) for step in self.times]
        values: dict[str, Any]
        if type(self.values) in PROFILES.values():
            name = type(self.values).__name__
            values = {"kind": "profile", "name": name, "params": asdict(self.values)}
        elif callable(self.values):
            times = [int(step) for step in self.steps]
            levels = self.levels()
            if shape_ambiguity(levels, times, self.targets):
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
        """Make an intervention from the dict that `to_dict` returns.

        Args:
            stored: A dict from `to_dict`.
            last_step: The last step at which it acts, if the dict lists only the first.

        Returns:
            The intervention.

        Example:
            >>> spec = dotime.InterventionSpec([0], [5], "hard", 2.0)
            >>> dotime.InterventionSpec.from_dict(spec.to_dict(), last_step=9).window
            range(5, 10)
        """
        values = stored["values"]
        if values["kind"] == "scalar":
            decoded: Any = float(values["data"])
        elif values["kind"] == "tensor":
            decoded = np.array(values["data"], dtype=np.float64)
            if shape_ambiguity(decoded, stored["times"], stored["targets"]):
                # Older suites stored such values, and meant one for each time.
                decoded = _for_each_target(decoded, stored["targets"])
        else:
            decoded = PROFILES[values["name"]](**values["params"])
        kind = stored["intervention_type"]
        return cls(stored["targets"], stored["times"], kind, decoded, last_step=last_step)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, InterventionSpec):
            return NotImplemented
        # Compared as text, so that NaN equals NaN.
        return str(spelled_out(self).to_dict()) == str(spelled_out(other).to_dict())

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


def spelled_out(spec: InterventionSpec, first_step: int = 0) -> InterventionSpec:
    """Return the intervention with every step at which it acts listed in `times`, in order.

    If `first_step` is given, earlier steps are dropped, the rest are renumbered from it, and a
    function of the step is replaced by its values.
    """
    times = list(spec.steps)
    if not first_step and times == spec.times:
        return spec if spec.last_step is None else replace(spec, last_step=None)
    times = [step - first_step for step in times if step >= first_step]
    values = spec.values
    has_a_value_a_step = bool(first_step) if callable(values) else np.ndim(values) > 0
    if has_a_value_a_step:
        values = spec.levels()[len(spec.steps) - len(times) :].copy()
        if shape_ambiguity(values, times, spec.targets):
            values = _for_each_target(values, spec.targets)
    return InterventionSpec(spec.targets, times, spec.intervention_type, values)


def driven_steps(times: Sequence[int], last_step: int | None) -> Sequence[int]:
    """Return the steps at which an intervention acts, in order, as a range if there is no gap."""
    if len(times) == 1 and last_step is not None:
        return range(times[0], max(times[0], last_step) + 1)
    unbroken = range(times[0], times[0] + len(times)) if times else range(0)
    return unbroken if isinstance(times, range) or times == list(unbroken) else sorted(set(times))


def shape_ambiguity(values: Any, times: Sequence[int], targets: Sequence[int]) -> str | None:
    """Return an error message if it is unclear whether the values are per time or per target."""
    n = len(targets)
    if n > 1 and len(times) == n and np.shape(values) == (n,) and np.ptp(real_array(values)):
        return (
            f"the intervention has {n} times, {n} targets and {n} values, which could be one a "
            f"time or one a target; give values of shape ({n}, {n}), a row a time"
        )
    return None


def _for_each_target(per_time: NDArray[Any], targets: Sequence[int]) -> NDArray[Any]:
    return per_time[:, None].repeat(len(targets), axis=1)
