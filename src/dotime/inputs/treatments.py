"""Holds the interventions of many episodes as flat arrays, and cuts them to the rows shown.

Dropping the later doses is not enough. The list of treated variables, and whether the dose varies,
could also reveal those doses, so both are recomputed from the doses that remain.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dotime.core.ragged import Array, Ragged, flags, spans
from dotime.store.index import Columns


@dataclass(frozen=True)
class Treatments:
    kinds: Array  # "hard", "soft" or "time_varying"
    targets: Ragged
    steps: Ragged  # the steps at which the intervention acts, in order
    # An episode has one dose in all, one for each step, or one for each step and target. A NaN dose
    # leaves the variable alone.
    levels: Ragged

    @staticmethod
    def stored(rows: Columns) -> "Treatments":
        n_steps = np.where(rows.onset_step >= 0, rows.last_step - rows.onset_step + 1, 0)
        steps = spans(rows.onset_step, n_steps)
        if len(rows.driven_steps.values):
            has_no_gaps = steps.each(rows.driven_steps.sizes == 0)
            steps = steps.keep(has_no_gaps | rows.driven_steps.contains(steps))
        return Treatments(rows.intervention_type, rows.treated, steps, rows.levels)

    def between(self, first: Array, end: Array, restate: Array) -> "Treatments":
        """Keep each episode's steps from `first` up to `end`, and count them from `first`.

        Where `restate` is True, the targets and the kind are recomputed, as if the intervention had
        never acted at any other step.
        """
        doses, steps, targets = self._doses, self.steps, self.targets
        shifted = steps.like(steps.values - steps.each(first))
        is_inside = (shifted.values >= 0) & (steps.values < steps.each(end))
        is_given = is_inside[doses.step] & np.isfinite(doses.levels.values)

        step_is_kept = is_inside & ~steps.each(restate)
        step_is_kept[doses.step[is_given]] = True
        target_is_kept = ~targets.each(restate)
        target_is_kept[doses.target[is_given]] = True
        levels = doses.levels.keep(step_is_kept[doses.step] & target_is_kept[doses.target])

        is_constant = are_uniform(doses.levels.keep(is_given))
        kinds = np.where(is_constant, "hard", "time_varying").astype(object)
        kinds = np.where(restate & (self.kinds != "soft"), kinds, self.kinds)
        return Treatments(kinds, targets.keep(target_is_kept), shifted.keep(step_is_kept), levels)

    def inputs(self, shape: tuple[int, ...], dtype: Any) -> dict[str, Array]:
        """Return the batch entries that describe the intervention, for `x_obs` of this shape."""
        levels, steps, variables = self.cells()
        targets, (_, length, width) = self.targets, shape
        cells = (levels.rows * length + steps) * width + variables
        is_set = np.isfinite(levels.values)

        driven, values = np.zeros(shape, bool), np.zeros(shape, dtype)
        driven.ravel()[cells] = is_set
        values.ravel()[cells] = np.where(is_set, levels.values, 0)
        first_treated = np.full(len(targets), -1)
        first_treated[targets.sizes > 0] = targets.values[targets.places == 0]
        return {
            "driven": driven,
            "driven_value": values,
            "treated": flags(targets, width),
            "first_treated": first_treated,
            "soft": self.kinds == "soft",
            "time_varying": self.kinds == "time_varying",
        }

    def cells(self) -> tuple[Ragged, Array, Array]:
        """Return the dose at each driven step and target, with its step and its variable."""
        doses = self._doses
        return doses.levels, self.steps.values[doses.step], self.targets.values[doses.target]

    @cached_property
    def _doses(self) -> "_Doses":
        cells = spans(0, self.steps.sizes * self.targets.sizes)
        step, target = np.divmod(cells.values, cells.each(self.targets.sizes))
        is_by_step = self.levels.sizes > 1
        is_by_target = self.levels.sizes > self.steps.sizes
        place = np.where(cells.each(is_by_target), cells.values, step) * cells.each(is_by_step)
        return _Doses(
            levels=cells.like(self.levels.at(cells.like(place))),
            step=cells.each(self.steps.starts) + step,
            target=cells.each(self.targets.starts) + target,
        )


@dataclass(frozen=True)
class _Doses:
    """The doses, with one entry for each driven step and target of each episode."""

    levels: Ragged
    step: Array  # the position in `steps.values`
    target: Array  # the position in `targets.values`


def are_uniform(levels: Ragged) -> Array:
    """Flag the episodes whose doses are all equal."""
    firsts = levels.values[levels.each(levels.starts)]
    uniform: Array = ~levels.any(levels.values != firsts)
    return uniform
