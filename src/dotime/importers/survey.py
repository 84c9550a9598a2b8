"""Inspects all the episodes before any is built, to infer what the user did not declare.

One episode alone cannot show which variables only track time, or which episodes share a history.
This pass also refuses data that is most likely a mistake. It does not need Polars.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dotime.core.ragged import Array, Ragged
from dotime.errors import DataError, UsageError
from dotime.importers.answer_leaks import refuse_copied_answers
from dotime.importers.labels import Labels
from dotime.importers.patterns import Patterns, find_patterns
from dotime.importers.slabs import Declared, Slab
from dotime.store.same_data import HistoryRows, UnitFinder
from dotime.tables.arrow_columns import distinct


@dataclass(frozen=True)
class Survey:
    """What the survey of the whole suite found, for all its episodes or for one slab's."""

    origin: str  # the prefix for errors, which names the file if there is one
    declared: Declared
    labels: Labels
    default_targets: Array  # (episodes, variables)
    has_arms: Array  # (episodes, 2): whether the "obs" arm is stored, and whether the "int" arm is
    # Flags the variables that are straight lines or schedules. None if nothing is to be inferred.
    keeps_time: Array | None
    notes: dict[str, Any]  # for the manifest

    @property
    def is_export(self) -> bool:
        return self.keeps_time is None

    def of(self, slab: Slab) -> "Survey":
        own = slab.episodes
        targets, has_arms = self.default_targets[own], self.has_arms[own]
        return replace(self, labels=self.labels[own], default_targets=targets, has_arms=has_arms)

    def refuse(self, slab: Slab, is_bad: Array, cause: str) -> None:
        """Raise an error for the first bad episode. This must be the survey of that slab."""
        _refuse(slab, self.labels.columns["name"], self.origin, is_bad, cause)


def as_recorded(labels: Labels, declared: Declared, has_arms: Array, origin: str) -> Survey:
    """Return a survey that infers nothing, for episodes that were exported from a stored suite."""
    return Survey(origin, declared, labels, np.empty((len(labels), 0), bool), has_arms, None, {})


def survey(slabs: Sequence[Slab], labels: Labels, declared: Declared, origin: str = "") -> Survey:
    """Check all the slabs, and infer the units, default targets and variables that track time."""
    has_queries = slabs[0].queries is not None
    if has_queries and declared.targets is not None:
        raise UsageError("targets chooses the default queries; give either targets or queries")
    patterns = find_patterns(slabs)
    for name in declared.named(patterns.is_attribute & declared.flags(declared.targets or ())):
        raise DataError(
            f"{origin}the target {name!r} never changes within an episode, so its history gives "
            "the answer away. If it is a final outcome, leave it empty at all times but the last"
        )
    keeps_time = patterns.is_line | patterns.is_schedule
    is_shown = ~declared.flags(declared.facts.hidden)
    is_witness = is_shown & ~declared.flags(declared.facts.drivers) & ~keeps_time

    units = UnitFinder(is_shown, is_witness)
    lacks_units = labels.columns["unit"].null_count > 0
    treated, present, has_arms, is_asked = [], [], [], np.zeros_like(is_shown)
    is_diverged = labels.flags("diverged")
    for slab in slabs:
        refuse = partial(_refuse, slab, labels.columns["name"][slab.episodes], origin)
        has_arms.append(_checked_arms(slab, is_diverged[slab.episodes], refuse))
        if lacks_units:
            last_rows = slab.arms[-1][slab.starts + slab.length - 1]
            units.add(_histories(slab, declared), slab.length, last_rows, slab.treated)
        treated.append(slab.treated)
        present.append(slab.has_values(slab.arms[-1]))
        if slab.queries is not None:
            is_asked[slab.queries.values % slab.width] = True
    if lacks_units:
        labels = labels.with_units(units.names(_histories(slab, declared) for slab in slabs))
    targets, left_out = _default_targets(
        np.concatenate(treated), np.concatenate(present), patterns, labels, declared
    )
    if not has_queries:
        is_asked = np.logical_or.reduce(targets)
    refuse_copied_answers(
        slabs, lambda slab: queries_of(slab, targets[slab.episodes]), is_asked, declared, origin
    )
    notes = {
        "default_targets": declared.named(is_asked),
        "straight_lines": declared.named(left_out),
    }
    notes = {} if has_queries else notes
    return Survey(origin, declared, labels, targets, np.concatenate(has_arms), keeps_time, notes)


def _checked_arms(slab: Slab, is_diverged: Array, refuse: Callable[[Array, str], None]) -> Array:
    """Return which arms each episode has. One that was never treated has only "obs"."""
    if len(slab.arms) == 2 and not slab.is_treated.all():
        x_obs, x_int = slab.arms
        differs = ((x_int != x_obs) & ~np.isnan(x_int)).any(axis=1)
        is_bad = Ragged(differs, slab.length).any(differs) & ~slab.is_treated
        refuse(is_bad, "has no intervention, but its 'int' arm differs from its 'obs' arm")
    if slab.queries is not None and slab.y_obs is not None:
        is_bad = slab.queries.any(~np.isnan(slab.y_obs)) & ~slab.is_treated
        refuse(is_bad, "y_obs needs an episode with both arms")
    has_obs = ~slab.is_treated | (slab.x_obs is not None)
    arms = {"obs": (slab.history, has_obs), "int": (slab.arms[-1], slab.is_treated)}
    for name, (arm, has_arm) in arms.items():
        is_empty = has_arm & ~slab.has_values(arm).any(axis=1)
        refuse(is_empty & ~is_diverged, f"has no value in its {name!r} arm")
    return np.column_stack([has_obs, slab.is_treated])


def _histories(slab: Slab, declared: Declared) -> HistoryRows:
    """Return the histories. Each ends at the onset or, if there is none, at the first query."""
    ends = slab.length - (declared.targets is not None)
    if slab.queries is not None and not slab.is_treated.all():
        steps, _ = slab.steps_and_variables(slab.queries)
        np.minimum.at(ends, steps.rows, steps.values)
    return HistoryRows(slab.history, slab.starts, np.where(slab.is_treated, slab.onset, ends))


def _default_targets(
    treated: Array, present: Array, patterns: Patterns, labels: Labels, declared: Declared
) -> tuple[Array, Array]:
    """Flag each episode's variables to query, and the variables left out for only tracking time."""
    is_treated = treated.any(axis=1, keepdims=True)
    none_left_out = np.zeros_like(patterns.is_line)
    if declared.targets is not None:
        # Controls get queries only if no episode is treated, which makes the suite a forecasting
        # task.
        is_asked = is_treated | ~is_treated.any()
        return is_asked & present & declared.flags(declared.targets), none_left_out
    if labels.plans.null_count < len(labels) and labels.has("episode"):
        # A variable that another plan of the episode treats is not an outcome of this plan.
        _, episodes = distinct(labels.columns["episode"])
        in_any_plan = np.zeros_like(treated)
        np.logical_or.at(in_any_plan, episodes, treated)
        treated = in_any_plan[episodes]
    known = labels.with_role("hidden", declared) | labels.with_role("drivers", declared)
    candidates = is_treated & present & ~treated & ~known
    is_candidate = candidates.any(axis=0)
    for left_out in (patterns.is_line | patterns.is_schedule, patterns.is_line):
        if (is_candidate & ~left_out).any():
            return candidates & ~left_out, is_candidate & left_out
    return candidates, none_left_out


def queries_of(slab: Slab, targets: Array) -> Ragged:
    """Return the cells that were asked for, or else the last step of each of the `targets`."""
    if slab.queries is not None:
        return slab.queries
    episodes, variables = np.nonzero(targets)
    last_rows = slab.starts + slab.length - 1
    cells = last_rows[episodes] * slab.width + variables
    return Ragged(cells, np.bincount(episodes, minlength=len(slab)))


def _refuse(slab: Slab, names: pa.Array, origin: str, is_bad: Array, cause: str) -> None:
    if is_bad.any():
        position = int(is_bad.argmax())
        name = names[position].as_py()
        episode = slab.first + position if name is None else repr(name)
        raise DataError(f"{origin}episode {episode}: {cause}")
