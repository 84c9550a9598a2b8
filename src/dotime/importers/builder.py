"""Builds shard rows from slabs, whether the slabs came from tables or from arrays.

Given a `Survey`, each slab can be built independently and in any process. The work is vectorised:
no Python code runs for each episode, unless the episodes bring their own metadata. This module does
not need Polars.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dotime.core.arms import shares_noise
from dotime.core.json_columns import (
    json_floats,
    json_indices,
    json_lists,
    json_objects,
    json_values,
)
from dotime.core.ragged import Array, Ragged
from dotime.format import writer
from dotime.format.shards import BATCH_BYTES, SCHEMA
from dotime.format.writer import RowBatches
from dotime.importers.labels import Labels
from dotime.importers.shared_noise import noise_in_doubt
from dotime.importers.slabs import Slab
from dotime.importers.survey import Survey, queries_of


def slab_episodes(cells_each: int, labels: Labels) -> int:
    """Return how many episodes of this size go into one slab, and so into one batch of rows."""
    size = 16 * (cells_each + len(labels.attributes))
    return int(np.clip(BATCH_BYTES // size, 1, writer.SHARD_EPISODES))


def build_rows(slab: Slab, known: Survey) -> RowBatches:
    """Build the shard rows for a slab. `known` is the survey of this slab's episodes."""
    labels, declared = known.labels, known.declared
    asked = queries_of(slab, known.default_targets)
    is_hidden = declared.flags(declared.facts.hidden)
    for cells, verb in ((slab.driven, "is driven"), (asked, "is queried")):
        if is_hidden.any():
            is_bad = cells.any(is_hidden[cells.values % slab.width])
            known.refuse(slab, is_bad, f"a hidden variable {verb}")
    has_obs, has_int = known.has_arms.T
    x_obs, x_int = (_stored_arm(slab, known, regime) for regime in ("obs", "int"))
    steps, variables = slab.steps_and_variables(asked)
    y_obs = x_obs.ravel()[asked.values]
    y_true = np.where(asked.each(has_int), x_int.ravel()[asked.values], y_obs)
    if known.is_export and slab.y_true is not None:
        # A stored answer may differ from its cell by rounding, and must come back as it was.
        y_true = np.where(np.isnan(slab.y_true), y_true, slab.y_true)
    interventions, own_schedules = _interventions(slab, known)

    facts = {
        "query_steps": json_indices(steps),
        "own_schedules": _where(own_schedules, "true"),
        "absent_arm": pc.coalesce(_where(~has_int, '"int"'), _where(~has_obs, '"obs"')),
    }
    if known.keeps_time is not None:
        witnesses = ~slab.treated & ~labels.with_role("drivers", declared) & ~known.keeps_time
        is_unstated = labels.columns["shared_noise"].is_null().to_numpy(zero_copy_only=False)
        in_doubt = noise_in_doubt(slab, witnesses, (x_obs, x_int))
        facts["shared_noise"] = _where(in_doubt & is_unstated, "null")
    if slab.edges is not None:
        triples = Ragged(slab.edges.values.ravel(), np.full(len(slab.edges.values), 3))
        facts["edges"] = json_lists(json_indices(triples), slab.edges.sizes)
    if slab.y_obs is not None:
        is_noisy = asked.any(~np.isnan(slab.y_obs) & (slab.y_obs != y_obs))
        has_clean = is_noisy | labels.stated(lambda stated: stated.clean_y_obs is not None)
        clean = json_floats(np.where(np.isnan(slab.y_obs), y_obs, slab.y_obs)).fill_null("null")
        facts["clean_y_obs"] = _where(has_clean, json_lists(clean, asked.sizes))
        facts["measurement_noise"] = _where(is_noisy, "true")
    written = labels
    if labels.has("metadata"):
        facts["last_step"] = _last_steps(slab, labels)
        written = labels.without_implied(_shown_noise(slab, labels, x_obs, x_int))
    onsets = pa.array(slab.onset, mask=~slab.is_treated)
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
        "metadata_json": written.metadata(declared.facts, facts, onsets),
        "obs_times": _clocks(slab),
        "obs_mask": pa.nulls(len(slab), SCHEMA.field("obs_mask").type),
    }
    batch = pa.record_batch([columns[name] for name in SCHEMA.names], schema=SCHEMA)
    return RowBatches(iter([batch]), slab.history.dtype)


def _stored_arm(slab: Slab, known: Survey, regime: str) -> Array:
    """Return an arm with NaN if it is absent, and zeros for hidden variables and diverged runs."""
    labels, declared = known.labels, known.declared
    arm = slab.history if regime == "obs" else slab.arms[-1]
    is_absent = ~known.has_arms[:, int(regime == "int")]
    is_zero = np.tile(declared.flags(declared.facts.hidden), (len(slab), 1))
    # Columns that the reader will reorder are not zeroed here. The reader does that afterwards.
    if regime == "obs":
        is_zero[labels.stated(lambda stated: stated.obs_columns is not None)] = False
    is_diverged = labels.flags("diverged")
    if labels.has("metadata") or is_diverged.any():
        is_empty = ~slab.has_values(arm)
        is_zero |= is_empty & labels.with_role("hidden", declared)
        is_zero[is_diverged & is_empty.all(axis=1)] = True
    values = arm.astype(np.float64, order="C", copy=bool(is_zero.any() or is_absent.any()))
    if is_zero.any():
        np.copyto(values, 0, where=is_zero.repeat(slab.length, axis=0))
    if is_absent.any():
        values[is_absent.repeat(slab.length)] = np.nan
    return values


def _last_steps(slab: Slab, labels: Labels) -> pa.Array:
    """Where the metadata states the intervention's last step, return the true one as JSON."""
    driven, last = slab.driven, np.zeros(len(slab), np.int64)
    last_cells = driven.values[driven.offsets[1:][slab.is_treated] - 1]
    last[slab.is_treated] = last_cells // slab.width - slab.starts[slab.is_treated]
    is_stated = labels.stated(lambda stated: stated.last_step is not None)
    return json_values(pa.array(last, mask=~(is_stated & slab.is_treated)))


def _shown_noise(slab: Slab, labels: Labels, x_obs: Array, x_int: Array) -> pa.Array:
    """Return the `shared_noise` that a reader would work out from the stored arms."""
    in_obs, in_int = (Ragged.from_arrow(_flattened(arm, slab)) for arm in (x_obs, x_int))
    n_history = slab.onset * slab.n_vars * (slab.is_treated & ~labels.flags("diverged"))
    return pa.array(shares_noise(in_obs, in_int, n_history), pa.bool_())


def _flattened(arm: Array, slab: Slab) -> pa.Array:
    if (slab.n_vars < slab.width).any():
        arm = arm[np.arange(slab.width) < slab.n_vars.repeat(slab.length)[:, None]]
    return Ragged(arm.ravel(), slab.length * slab.n_vars).to_arrow()


def _clocks(slab: Slab) -> pa.Array:
    """Return each episode's times, or null if they are just its step numbers."""
    if slab.times is None:
        return pa.nulls(len(slab), SCHEMA.field("obs_times").type)
    times = Ragged(slab.times, slab.length)
    has_clock = times.any(slab.times != times.places)
    clocks = Ragged(slab.times[times.each(has_clock)], slab.length * has_clock)
    return clocks.to_arrow(empty_as_null=True)


def _interventions(slab: Slab, known: Survey) -> tuple[pa.Array, Array]:
    """Return each episode's `intervention_json`, and whether its targets' schedules differ."""
    doses = slab.driven.like(slab.doses)
    steps, variables = slab.steps_and_variables(slab.driven)
    is_new_time = np.diff(slab.driven.values - variables.values, prepend=-1) > 0
    times = steps.keep(is_new_time)
    targets = _targets(slab, known.labels)
    own_schedules = doses.sizes < times.sizes * targets.sizes
    is_unclear = own_schedules & doses.any(~np.isfinite(doses.values))
    known.refuse(slab, is_unclear, "a driven cell has no value, of its own or in the 'int' arm")

    first_doses = np.zeros(len(slab))
    first_doses[slab.is_treated] = doses.values[doses.starts[slab.is_treated]]
    varies = doses.any(doses.values != doses.each(first_doses))
    data = json_floats(first_doses).fill_null("NaN")
    is_table = varies | own_schedules
    if is_table.any():
        # The table has a row for each time and a column for each target, with NaN where that target
        # is not driven.
        n_times = times.sizes * is_table
        table = Ragged(np.full(n_times @ targets.sizes, np.nan), n_times * targets.sizes)
        row = is_new_time.cumsum() - 1 - doses.each(times.starts)
        column_of = np.zeros(slab.treated.shape, np.int64)
        column_of[targets.rows, targets.values] = targets.places
        column = column_of[doses.rows, variables.values]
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


def _targets(slab: Slab, labels: Labels) -> Ragged:
    """Return each episode's treated variables, in the order that its labels give if that fits."""
    episodes, variables = np.nonzero(slab.treated)
    targets = Ragged(variables, np.bincount(episodes, minlength=len(slab)))
    if labels.has("treated"):
        listed = Ragged.from_arrow(labels.columns["treated"])
        fits = (listed.sizes == targets.sizes) & ~targets.any(~listed.contains(targets))
        targets.values[targets.each(fits)] = listed.values[listed.each(fits)]
    return targets


def _where(flags: Array, texts: pa.Array | str) -> pa.Array:
    return pc.if_else(flags, texts, pa.scalar(None, pa.string()))
