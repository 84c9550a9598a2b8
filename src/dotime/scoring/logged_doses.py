"""This module refuses to score episodes whose doses may have reacted to the outcome.

A model is told the doses up to its last query. In logged data, whoever chose the doses had seen the
outcome so far, so they reveal the answer: more insulin means that glucose was high. A model that
gets the effect backwards can then beat the true model.
"""

import numpy as np
import polars as pl

from dotime.core.numbers import scrambled
from dotime.core.ragged import Array
from dotime.errors import UsageError, first_few
from dotime.inputs.treatments import Treatments
from dotime.scoring.contrasts import may_be_another_individual, numbered
from dotime.scoring.input_digests import dose_digests
from dotime.scoring.scales import Scales
from dotime.store.index import Columns
from dotime.store.reader import EpisodeReader

EPISODES_AT_ONCE = 10_000  # limits the memory that their doses take


def refuse_logged_doses(reader: EpisodeReader, scales: Scales, ids: Array) -> None:
    """Raise if the doses of any of these episodes may have reacted to the outcome."""
    found = _with_logged_doses(reader.index, scales, ids)
    if len(found):
        raise UsageError(
            f"the doses of {len(found):,} of these {len(ids):,} episodes of {reader.suite} may "
            f"have reacted to the outcome (episode {first_few(found.tolist())}). They change after "
            "the onset, and no other arm or plan shows that they were set in advance. Such doses "
            "give the answer away, so a model that has the effect backwards can win. If they were "
            "fixed before the onset or drawn at random, say so where you make the suite: "
            "episodes={'planned': True} for arrays, or a column planned in the table of episodes. "
            "Otherwise pass factual=True (--factual), to score a forecast that says nothing about "
            "effects"
        )


def _with_logged_doses(index: Columns, scales: Scales, ids: Array) -> Array:
    planned = index.arrow("planned")
    is_unstated = planned.is_null().to_numpy(False)
    is_unplanned = ~planned.fill_null(True).to_numpy(False)
    is_suspect = is_unplanned | (is_unstated & (index.absent_arm == "obs"))
    if not is_suspect.any():
        return ids[:0]
    # A null onset is -1. An episode that has only self-queries has no answer to give away.
    ids = ids[is_suspect[ids] & (index.onset_step[ids] >= 0)]
    ids = ids[(index.n_queries[ids] > 0) & ~index.take(ids).self_query]
    if not len(ids):
        return np.empty(0, np.int64)
    is_excused = is_unstated[ids]
    if is_excused.any():
        is_excused[is_excused] = _has_another_plan(index, scales, ids[is_excused])
    if is_excused.all():
        return np.empty(0, np.int64)
    logged: Array = ids[~is_excused & _dose_changes(index.take(ids))]
    return logged


def _dose_changes(rows: Columns) -> Array:
    """Return whether each episode's dose changes, pauses or stops between the onset and a query."""
    last_query = np.maximum.reduceat(rows.query_step.values, rows.query_step.starts)
    n_shown = last_query - rows.onset_step + 1
    n_window = rows.last_step - rows.onset_step + 1
    n_dosed = np.minimum(n_window, n_shown)
    # If all courses have the same length, as single doses do, their end reveals nothing.
    stops = (n_window < n_shown) & (n_window < n_dosed.max())

    window = rows.in_window
    pauses = window.any(~window.values & (window.places < window.each(n_shown)))

    levels = rows.levels
    n_driven = np.where(window.sizes > 0, rows.driven_steps.sizes, n_window)
    levels_a_step = np.where(levels.sizes > n_driven, rows.treated.sizes, 1)
    step, target = np.divmod(levels.places, levels.each(levels_a_step))
    now, first = levels.values, levels.at(levels.like(target))
    differs = (now != first) & ~(np.isnan(now) & np.isnan(first))
    varies = levels.any(differs & (step < levels.each(n_shown)))
    changes: Array = stops | pauses | varies
    return changes


def _has_another_plan(index: Columns, scales: Scales, ids: Array) -> Array:
    """Return whether each episode's unit was also run from the same history with other doses.

    The whole stored suite is searched, so that a user can select just one plan. The same log with a
    later onset or a longer horizon does not count as another plan, and neither does another patient
    of the same hospital.
    """
    units = index.arrow("unit").dictionary_encode().indices.to_numpy()
    starts = _numbered(units, index.onset_step)
    has_company = (np.bincount(starts)[starts] > 1) & (index.onset_step > 0)
    members = np.flatnonzero(has_company)
    digests = scales.digests(members)
    rows = pl.DataFrame(
        {"unit": units[members], "onset_step": index.onset_step[members], **digests}
    )
    is_kept = ~may_be_another_individual(rows).to_numpy()
    is_kept &= np.isin(starts[members], starts[ids])
    members, digests = members[is_kept], {name: own[is_kept] for name, own in digests.items()}
    if not len(members):
        return np.zeros(len(ids), bool)
    groups = _numbered(starts[members], digests["history_digest"])

    # A group has several plans unless each member's doses are a prefix of the longest member's.
    lengths = index.length[members]
    by_length = np.argsort(lengths)
    longest = np.empty(groups.max() + 1, np.int64)
    longest[groups[by_length]] = by_length  # the last assignment stays
    others = longest[groups]
    differs = digests["plan_digest"] != digests["plan_digest"][others]
    shorter = np.flatnonzero(lengths < lengths[others])
    own, theirs = (
        _dose_digests(index, members[side], lengths[shorter]) for side in (shorter, others[shorter])
    )
    differs[shorter] = own != theirs
    return np.isin(ids, members[np.isin(groups, groups[differs])])


def _numbered(first: Array, second: Array) -> Array:
    """Number the distinct pairs of values from 0, and return each pair's number."""
    return numbered(scrambled(scrambled(first.astype(np.uint64)) + second.astype(np.uint64)))


def _dose_digests(index: Columns, ids: Array, ends: Array) -> Array:
    """Compute `dose_digests` for stored episodes, in batches to limit memory."""
    digests = np.zeros(len(ids), np.uint64)
    for start in range(0, len(ids), EPISODES_AT_ONCE):
        own = slice(start, start + EPISODES_AT_ONCE)
        digests[own] = dose_digests(Treatments.stored(index.take(ids[own])), ends[own])
    return digests
