"""Shard rows from dense arrays: the one place that decides types, default queries and labels.

It takes two passes. `survey` reads all the slabs for what one episode cannot show, such as which
variables only keep time. After that each slab becomes rows on its own, in any process. No
Python statement runs for each episode, and neither pass needs Polars.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dotime.core.json_columns import (
    json_floats,
    json_indices,
    json_lists,
    json_objects,
    json_values,
)
from dotime.core.metadata import parse_metadata, read_facts
from dotime.core.ragged import Array, Ragged
from dotime.errors import DataError, UsageError
from dotime.format import writer
from dotime.format.shards import BATCH_BYTES, SCHEMA
from dotime.format.writer import RowBatches
from dotime.importers.answer_leaks import refuse_copied_answers
from dotime.importers.experiment import Declared, Slab
from dotime.importers.labels import Labels
from dotime.importers.patterns import Patterns, find_patterns
from dotime.importers.shared_noise import noise_in_doubt
from dotime.store.same_data import Histories, UnitFinder
from dotime.tables.arrow_columns import distinct


@dataclass(frozen=True)
class Survey:
    """What is known of some episodes once all have been seen."""

    origin: str  # how an error starts: with the file, if there is one
    declared: Declared
    labels: Labels
    default_targets: Array  # (episodes, variables)
    keeps_time: Array  # for each variable: whether it is a straight line or a schedule
    notes: dict[str, Any]  # for the manifest

    def of(self, slab: Slab) -> "Survey":
        labels, targets = self.labels[slab.episodes], self.default_targets[slab.episodes]
        return replace(self, labels=labels, default_targets=targets)


def slab_episodes(cells_each: int, labels: Labels) -> int:
    """How many episodes of this size make a slab, and so a batch of rows."""
    size = 16 * (cells_each + len(labels.attributes))
    return int(np.clip(BATCH_BYTES // size, 1, writer.SHARD_EPISODES))


def survey(slabs: Sequence[Slab], labels: Labels, declared: Declared, origin: str = "") -> Survey:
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
    treated, present, is_asked = [], [], np.zeros_like(is_shown)
    for slab in slabs:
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
        slabs, lambda slab: _queries(slab, targets[slab.episodes]), is_asked, declared, origin
    )
    notes = {
        "default_targets": declared.named(is_asked),
        "straight_lines": declared.named(left_out),
    }
    return Survey(origin, declared, labels, targets, keeps_time, {} if has_queries else notes)


def _histories(slab: Slab, declared: Declared) -> Histories:
    """A history ends at the onset or, if there is none, at the first query."""
    ends = slab.length - (declared.targets is not None)
    if slab.queries is not None and not slab.is_treated.all():
        steps, _ = slab.steps_and_variables(slab.queries)
        np.minimum.at(ends, steps.rows, steps.values)
    return Histories(slab.history, slab.starts, np.where(slab.is_treated, slab.onset, ends))


def _default_targets(
    treated: Array, present: Array, patterns: Patterns, labels: Labels, declared: Declared
) -> tuple[Array, Array]:
    """Each episode's variables to ask for, and those that were left out as keeping time."""
    is_treated = treated.any(axis=1, keepdims=True)
    none_left_out = np.zeros_like(patterns.is_line)
    if declared.targets is not None:
        # Controls are not scored beside treated episodes. With none of those, it is a forecast.
        is_asked = is_treated | ~is_treated.any()
        return is_asked & present & declared.flags(declared.targets), none_left_out
    if labels.plans.null_count < len(labels) and labels.has("episode"):
        # A drug that only another plan gives is no outcome of this one.
        _, episodes = distinct(labels.columns["episode"])
        in_any_plan = np.zeros_like(treated)
        np.logical_or.at(in_any_plan, episodes, treated)
        treated = in_any_plan[episodes]
    known = _with_role("hidden", labels, declared) | _with_role("drivers", labels, declared)
    candidates = is_treated & present & ~treated & ~known
    is_candidate = candidates.any(axis=0)
    for left_out in (patterns.is_line | patterns.is_schedule, patterns.is_line):
        if (is_candidate & ~left_out).any():
            return candidates & ~left_out, is_candidate & left_out
    return candidates, none_left_out


def _with_role(role: str, labels: Labels, declared: Declared) -> Array:
    """Flags for the variables that are "hidden" or "drivers", in all episodes or in each."""
    flags = declared.flags(getattr(declared.facts, role))
    if labels.has("metadata"):
        texts, numbers = distinct(labels.columns["metadata"])
        stated = [read_facts(parse_metadata(text)) for text in texts]
        flags = flags | np.array([declared.flags(getattr(own, role)) for own in stated])[numbers]
    return flags


def build_rows(slab: Slab, known: Survey) -> RowBatches:
    """`known` is the survey of this slab's episodes."""
    labels, declared = known.labels, known.declared
    asked = _queries(slab, known.default_targets)
    is_hidden = declared.flags(declared.facts.hidden)
    for cells, verb in ((slab.driven, "is driven"), (asked, "is queried")):
        if is_hidden.any():
            is_bad = cells.any(is_hidden[cells.values % slab.width])
            _refuse(slab, known, is_bad, f"a hidden variable {verb}")
    x_obs, x_int = _stored_arms(slab, known)
    steps, variables = slab.steps_and_variables(asked)
    y_obs = x_obs.ravel()[asked.values]
    y_true = np.where(asked.each(slab.is_treated), x_int.ravel()[asked.values], y_obs)
    interventions, own_schedules = _interventions(slab, known)

    is_driver = _with_role("drivers", labels, declared)
    witnesses = ~slab.treated & ~is_driver & ~known.keeps_time
    in_doubt = noise_in_doubt(slab, witnesses, (x_obs, x_int))
    absent_arm = '"obs"' if slab.x_obs is None else None
    facts = {
        "query_steps": json_indices(steps),
        "own_schedules": _where(own_schedules, "true"),
        "absent_arm": pc.if_else(slab.is_treated, pa.scalar(absent_arm, pa.string()), '"int"'),
        "shared_noise": _where(in_doubt, "null"),
    }
    if slab.edges is not None:
        triples = Ragged(slab.edges.values.ravel(), np.full(len(slab.edges.values), 3))
        facts["edges"] = json_lists(json_indices(triples), slab.edges.sizes)
    if slab.y_obs is not None:
        is_noisy = asked.any(~np.isnan(slab.y_obs) & (slab.y_obs != y_obs))
        clean = json_floats(np.where(np.isnan(slab.y_obs), y_obs, slab.y_obs)).fill_null("null")
        facts["clean_y_obs"] = _where(is_noisy, json_lists(clean, asked.sizes))
        facts["measurement_noise"] = _where(is_noisy, "true")
    columns = {
        "scm_id": labels.columns["scm_id"].fill_null(-1),
        "structure": labels.columns["structure"].fill_null(""),
        "tier": labels.columns["tier"].fill_null(0),
        "n_vars": slab.n_vars,
        "length": slab.length,
        "x_obs": _flattened(x_obs, slab),
        "x_int": _flattened(x_int, slab),
        "intervention_json": interventions,
        "query_target": variables.to_arrow(),
        "query_time": steps.like(steps.values.astype(np.float64)).to_arrow(),
        "y_true": asked.like(y_true).to_arrow(),
        "metadata_json": labels.metadata(declared.facts, facts),
        "obs_times": _clocks(slab),
        "obs_mask": pa.nulls(len(slab), SCHEMA.field("obs_mask").type),
    }
    batch = pa.record_batch([columns[name] for name in SCHEMA.names], schema=SCHEMA)
    return RowBatches(iter([batch]), slab.history.dtype)


def _queries(slab: Slab, targets: Array) -> Ragged:
    """Return the cells that were asked for, or else the last step of each of the `targets`."""
    if slab.queries is not None:
        return slab.queries
    episodes, variables = np.nonzero(targets)
    last_rows = slab.starts + slab.length - 1
    cells = last_rows[episodes] * slab.width + variables
    return Ragged(cells, np.bincount(episodes, minlength=len(slab)))


def _stored_arms(slab: Slab, known: Survey) -> tuple[Array, Array]:
    """Both arms, with NaN for an absent one, and zeros for hidden variables and diverged runs."""
    hidden, is_diverged = list(known.declared.facts.hidden), known.labels.flags("diverged")
    if len(slab.arms) == 2 and not slab.is_treated.all():
        x_obs, x_int = slab.arms
        differs = ((x_int != x_obs) & ~np.isnan(x_int)).any(axis=1)
        is_bad = Ragged(differs, slab.length).any(differs) & ~slab.is_treated
        _refuse(slab, known, is_bad, "has no intervention, yet an 'int' arm that is not its 'obs'")
    has_obs = ~slab.is_treated | (slab.x_obs is not None)
    stored = []
    arms = {"obs": (slab.history, has_obs), "int": (slab.arms[-1], slab.is_treated)}
    for name, (arm, has_arm) in arms.items():
        is_empty = has_arm & ~slab.has_values(arm).any(axis=1)
        _refuse(slab, known, is_empty & ~is_diverged, f"has no value in its {name!r} arm")
        is_changed = bool(hidden or is_empty.any() or not has_arm.all())
        values = arm.astype(np.float64, order="C", copy=is_changed)
        if is_changed:
            values[:, hidden] = 0
            values[is_empty.repeat(slab.length)] = 0
            values[(~has_arm).repeat(slab.length)] = np.nan
        stored.append(values)
    return stored[0], stored[1]


def _flattened(arm: Array, slab: Slab) -> pa.Array:
    if (slab.n_vars < slab.width).any():
        arm = arm[np.arange(slab.width) < slab.n_vars.repeat(slab.length)[:, None]]
    return Ragged(arm.ravel(), slab.length * slab.n_vars).to_arrow()


def _clocks(slab: Slab) -> pa.Array:
    """Null where time is the step."""
    if slab.times is None:
        return pa.nulls(len(slab), SCHEMA.field("obs_times").type)
    times = Ragged(slab.times, slab.length)
    has_clock = times.any(slab.times != times.places)
    clocks = Ragged(slab.times[times.each(has_clock)], slab.length * has_clock)
    return clocks.to_arrow(empty_as_null=True)


def _interventions(slab: Slab, known: Survey) -> tuple[pa.Array, Array]:
    """Each episode's `intervention_json`, and whether its variables have schedules of their own."""
    doses = slab.driven.like(slab.doses)
    steps, variables = slab.steps_and_variables(slab.driven)
    is_new_time = np.diff(slab.driven.values - variables.values, prepend=-1) > 0
    times = steps.keep(is_new_time)
    episodes, treated = np.nonzero(slab.treated)
    targets = Ragged(treated, np.bincount(episodes, minlength=len(slab)))
    own_schedules = doses.sizes < times.sizes * targets.sizes
    is_unclear = own_schedules & doses.any(~np.isfinite(doses.values))
    _refuse(slab, known, is_unclear, "a driven cell has no value, of its own or in the 'int' arm")

    first_doses = np.zeros(len(slab))
    first_doses[slab.is_treated] = doses.values[doses.starts[slab.is_treated]]
    varies = doses.any(doses.values != doses.each(first_doses))
    data = json_floats(first_doses).fill_null("NaN")
    is_table = varies | own_schedules
    if is_table.any():
        # A row a time and a column a target, with NaN where that target is not driven.
        n_times = times.sizes * is_table
        table = Ragged(np.full(n_times @ targets.sizes, np.nan), n_times * targets.sizes)
        row = is_new_time.cumsum() - 1 - doses.each(times.starts)
        column = slab.treated.cumsum(axis=1)[doses.rows, variables.values] - 1
        places = doses.each(table.starts) + row * doses.each(targets.sizes) + column
        table.values[places[doses.each(is_table)]] = doses.values[doses.each(is_table)]
        rows = json_lists(json_floats(table.values).fill_null("NaN"), targets.sizes.repeat(n_times))
        data = pc.if_else(is_table, json_lists(rows, n_times), data)
    types = pc.coalesce(slab.types, pc.if_else(varies, "time_varying", "hard"))
    members = {
        "targets": json_indices(targets),
        "times": json_indices(times),
        "intervention_type": json_values(types),
        "values": {"kind": pc.if_else(is_table, '"tensor"', '"scalar"'), "data": data},
    }
    return json_objects(members, len(slab)), own_schedules


def _where(flags: Array, texts: pa.Array | str) -> pa.Array:
    return pc.if_else(flags, texts, pa.scalar(None, pa.string()))


def _refuse(slab: Slab, known: Survey, is_bad: Array, cause: str) -> None:
    if is_bad.any():
        position = int(is_bad.argmax())
        name = known.labels.columns["name"][position].as_py()
        episode = slab.first + position if name is None else repr(name)
        raise DataError(f"{known.origin}episode {episode}: {cause}")
