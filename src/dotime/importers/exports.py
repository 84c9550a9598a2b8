"""Tables that `export` wrote, as episodes again.

Their metadata records all that was declared or inferred, so nothing is inferred anew. They may also
hold what a user's own tables may not, such as a mix of episodes with one arm and with two.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dotime.core.arms import shares_noise
from dotime.core.episode import Episode
from dotime.core.facts import Facts
from dotime.core.intervention import InterventionSpec, InterventionType
from dotime.core.metadata import parse_metadata, plain_metadata, read_facts, with_facts, with_onset
from dotime.core.ragged import Array, Ragged
from dotime.errors import UsageError
from dotime.format.episode_columns import EPISODE_COLUMNS
from dotime.format.writer import RowBatches
from dotime.importers.experiment import DECLARATIONS, declare
from dotime.importers.grids import Grid
from dotime.importers.labels import LABELS, Fault, attributes_of, stated_facts, typed_label
from dotime.importers.parts import Part, rows_of_episodes
from dotime.tables.keys import are_names

# The columns of the `episodes` view that the arrays settle.
COMPUTED = tuple(name for name in EPISODE_COLUMNS if name not in LABELS)
# Enough to know an export by, also one from a release whose view had fewer columns.
HALLMARKS = {*LABELS, "n_vars", "length", "onset_step", "last_step", "treated", "n_queries"}
HALLMARKS -= {"planned"}
NO_ATTRIBUTES = {*LABELS, "treated", "source_episode"}
VarNames = Sequence[str] | None


def is_export(described: Mapping[str, pa.Array]) -> bool:
    return described.keys() >= HALLMARKS


def without_computed(described: Mapping[str, pa.Array]) -> dict[str, pa.Array]:
    return {name: column for name, column in described.items() if name not in COMPUTED}


def common_names(described: Mapping[str, pa.Array], fault: Fault) -> VarNames:
    """The names of the variables, if all the episodes have the same."""
    stated, _ = stated_facts(described["metadata"], None, fault)
    recorded = {facts.var_names for facts in stated}
    return recorded.pop() if len(recorded) == 1 else None


def part_maker(
    described: Mapping[str, pa.Array], names: VarNames, options: Mapping[str, Any], fault: Fault
) -> Callable[[Grid], Part]:
    """`described` has the `episodes` view, and `names` are the observations' for the variables."""
    declarations = {name: options[name] for name in DECLARATIONS if name in options}
    if "targets" in declarations:
        raise UsageError("targets chooses the default queries; leave out the exported queries")
    stated_facts(described["metadata"], names, fault)  # to refuse bad JSON by its episode
    labels = {name: described[name] for name in (*LABELS, "treated") if name in described}
    ids, units = labels["episode"], labels["unit"]
    if are_names(ids.to_pylist()):  # a selection, whose ids were positions in another suite
        labels["source_episode"] = typed_label("scm_id", ids, fault)
    else:  # an episode that is alone in its unit gets its id as the unit's name anyway
        shared = units.filter(pc.not_equal(units, ids))
        labels["unit"] = pc.if_else(pc.is_in(units, shared), units, None)
    rows = pa.table(labels | attributes_of(without_computed(described), fault))
    make_rows = partial(_rows, names, declarations)
    return lambda grid: partial(make_rows, grid, rows[grid.slab.episodes].to_pylist())


def _rows(
    names: VarNames, declarations: dict[str, Any], grid: Grid, rows: list[dict[str, Any]]
) -> RowBatches:
    episodes = []
    for number, row in enumerate(rows):
        metadata = parse_metadata(row["metadata"])
        facts = _labelled(read_facts(metadata, stored=True), row)
        facts = facts._replace(var_names=tuple(names) if names else facts.var_names)
        added = {name: row[name] for name in row if name not in NO_ATTRIBUTES}
        metadata |= plain_metadata(added)
        if declarations:
            facts = _declared(facts, grid.slab.n_vars[number], declarations, metadata)
        episodes.append(_episode(grid, number, row, metadata, facts))
    return rows_of_episodes(episodes, grid.slab.history.dtype)


def _labelled(facts: Facts, row: dict[str, Any]) -> Facts:
    """The row's columns overrule its metadata, since a user may have edited them."""
    names = ("name", "variant", "unit", "planned", "source_episode")
    labels = {name: row[name] for name in names if row.get(name) is not None}
    if row["tier"] not in (None, facts.tier or 0):
        labels["tier"] = row["tier"]
    if row["diverged"] not in (None, bool(facts.diverged)):
        labels["diverged"] = row["diverged"]
    return facts._replace(**labels)


def _declared(
    facts: Facts, n_vars: int, declarations: dict[str, Any], metadata: dict[str, Any]
) -> Facts:
    declared = declare(facts.var_names, n_vars, declarations, as_text=True).facts
    for name in declared.static:
        if name not in metadata:
            raise UsageError(f"static: the exported episodes have no attribute {name!r}")
    changed = {name: getattr(declared, name) for name in declarations}
    changed["hidden"] = tuple(sorted({*facts.hidden, *declared.hidden}))
    return facts._replace(**changed)


def _episode(
    grid: Grid, number: int, row: dict[str, Any], metadata: dict[str, Any], facts: Facts
) -> Episode:
    slab = grid.slab
    assert slab.queries is not None
    assert slab.times is not None
    first, length = slab.starts[number], slab.length[number]
    x_obs, x_int = (arm[first : first + length, : slab.n_vars[number]] for arm in slab.arms)
    absent: Any = None
    for regime, arm, is_there in (("int", x_int, grid.has_int), ("obs", x_obs, grid.has_obs)):
        if is_there[number]:
            _restore_placeholders(arm, facts)
        else:
            absent = regime
    intervention, own_schedules = _intervention(grid, number, row["treated"])
    onset = intervention.times[0] if intervention.times else None

    asked = slice(*slab.queries.offsets[number : number + 2])
    steps, variables = np.divmod(slab.queries[number] - first * slab.width, slab.width)
    answers = (x_obs if absent == "int" else x_int)[steps, variables]
    y_true = np.where(np.isnan(grid.y_true[asked]), answers, grid.y_true[asked])
    in_arm = x_obs[steps, variables]
    y_obs = in_arm if slab.y_obs is None else slab.y_obs[asked]
    facts = _with_y_obs(facts, y_obs, in_arm, has_both_arms=not absent)
    facts = _with_shared_noise(facts, row["shared_noise"], (x_obs, x_int), onset or 0)
    facts = facts._replace(
        query_steps=tuple(steps.tolist()), absent_arm=absent, own_schedules=own_schedules
    )
    times = slab.times[first : first + length]
    return Episode(
        x_obs,
        x_int,
        intervention,
        y_true,
        query_target=variables,
        query_time=steps,
        structure=row["structure"],
        scm_id=row["scm_id"],
        metadata=with_facts(with_onset(metadata, onset), facts),
        obs_times=None if (times == np.arange(length)).all() else times,
    )


def _with_y_obs(facts: Facts, y_obs: Array, in_arm: Array, *, has_both_arms: bool) -> Facts:
    """A query's y_obs that differs from x_obs is its value without measurement noise."""
    y_obs = np.where(np.isnan(y_obs), in_arm, y_obs)
    if facts.clean_y_obs is None:
        if not has_both_arms or np.array_equal(y_obs, in_arm, equal_nan=True):
            return facts
        return facts._replace(clean_y_obs=tuple(y_obs.tolist()), measurement_noise=True)
    recorded = np.array(facts.clean_y_obs, float)  # which spells a missing value as null
    is_same = np.array_equal(recorded, y_obs, equal_nan=True)
    return facts if is_same else facts._replace(clean_y_obs=tuple(y_obs.tolist()))


def _with_shared_noise(facts: Facts, shared: Any, arms: Sequence[Array], onset: int) -> Facts:
    """Stated only where the arms would say otherwise, so that the metadata stays as it was."""
    x_obs, x_int = (Ragged(arm.ravel(), np.array([arm.size])) for arm in arms)
    n_history = np.array([0 if facts.diverged else arms[0][:onset].size])
    if facts.shared_noise is None and shares_noise(x_obs, x_int, n_history) == [shared]:
        return facts
    return facts._replace(shared_noise="unknown" if shared is None else shared)


def _intervention(grid: Grid, number: int, order: Any) -> tuple[InterventionSpec, bool]:
    """The intervention, and whether its variables have schedules of their own.

    `order` is the row's `treated`, which is a list unless the export went through a CSV.
    """
    slab = grid.slab
    doses = slab.doses[slice(*slab.driven.offsets[number : number + 2])]
    steps, variables = np.divmod(slab.driven[number] - slab.starts[number] * slab.width, slab.width)
    times, targets = sorted(set(steps.tolist())), sorted(set(variables.tolist()))
    if not isinstance(order, list) or sorted(order) != targets:
        order = targets
    kind = InterventionType(slab.types[number].as_py() or "hard")
    own_schedules = len(doses) < len(times) * len(targets)
    if (doses == doses[:1]).all() and not own_schedules:
        return InterventionSpec(order, times, kind, float(doses[0]) if times else 0.0), False
    levels = np.full((len(times), slab.width), np.nan)
    levels[np.searchsorted(times, steps), variables] = doses
    return InterventionSpec(order, times, kind, levels[:, order]), own_schedules


def _restore_placeholders(arm: Array, facts: Facts) -> None:
    """An export has NULL for hidden variables and diverged arms, where arrays have zeros."""
    if facts.diverged and np.isnan(arm).all():
        arm[:] = 0
    # Until its repair, x_obs holds its hidden variables as data.
    hidden = [var for var in facts.hidden if var < arm.shape[1]]
    if facts.obs_columns:
        hidden = [var for var in hidden if np.isnan(arm[:, var]).all()]
    arm[:, hidden] = 0
