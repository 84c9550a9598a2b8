"""Finds the answers that another episode's history would publish.

A patient's history up to day 9 holds the answer for day 8. `evaluate` can order its calls so that a
model never profits from that, but whoever downloads a test set sees all of it at once. An answer
counts as exposed on either of two kinds of evidence:

- Another episode of its unit shows the same variable at the same time, and the unit is one
  individual: its episodes never disagree about the history at any time.
- Another episode, of any unit, shows a series that leads up to the answer, and the two agree in too
  many values for chance.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dotime.core.input_limits import InputLimits
from dotime.core.numbers import scrambled
from dotime.core.ragged import Array, padded
from dotime.errors import UsageError, first_few
from dotime.inputs.visibility import Shown
from dotime.store.chunk import Chunk
from dotime.store.index import Columns
from dotime.store.reader import EpisodeReader
from dotime.store.runs import MIN_DISTINCT_VALUES, float32_bits
from dotime.store.same_data import CERTAIN_MILESTONE, FIRST_MILESTONE, evidence_points

WINDOWS = (8, 16, 32, 128)  # the numbers of steps over which series are compared
ENOUGH_POINTS = FIRST_MILESTONE << CERTAIN_MILESTONE
BASE = 0x9E3779B97F4A7C15  # of a rolling hash; any odd number has an inverse modulo 2**64
QUERIES_AT_ONCE = 10_000  # limits the memory that their windows take


class _Cells(NamedTuple):
    """Some cells that are asked for or shown. Equal keys mean the same cell."""

    key: Array
    episode: Array


def refuse_exposed_answers(reader: EpisodeReader, ids: list[int], limits: InputLimits) -> None:
    """Raise if what a model is shown of one of these episodes holds an answer of another."""
    pairs = np.concatenate([_in_own_unit(reader, ids, limits), _in_any_unit(reader, ids, limits)])
    if len(pairs):
        asking, showing = min(pairs.tolist())
        raise UsageError(
            f"the history of episode {showing} holds an answer of episode {asking}, so a copy "
            f"without answers would still give it away. That is so for episode "
            f"{first_few(np.unique(pairs[:, 0]).tolist())}. Select one onset for each unit, or "
            "cut the histories with with_inputs(history=...) until they hold no earlier answer"
        )


def _in_own_unit(reader: EpisodeReader, ids: list[int], limits: InputLimits) -> Array:
    """Return (asking, showing) pairs of episodes, matched by unit, variable and time."""
    units = reader.index.arrow("unit").dictionary_encode().indices.to_numpy()
    ids = np.array(ids, np.int64)[np.bincount(units[ids])[units[ids]] > 1].tolist()
    if not ids:
        return np.empty((0, 2), np.int64)
    rows = reader.index.take(np.array(ids))
    is_open, episodes = _are_open(rows), rows.query_var.each(rows.episode)
    keys = _keys(units[episodes], _bits(rows.query_time.values), rows.query_var.values)
    asked = _Asked([_Cells(keys[is_open], episodes[is_open])])

    pairs, states = [], []
    for shown in _shown(reader, ids, limits):
        episodes = shown.chunk.rows.episode
        slot, step, var = np.nonzero(shown.obs_mask)
        keys = _keys(units[episodes[slot]], _bits(shown.times[slot, step]), var)
        pairs.append(asked.pairs_with(_Cells(keys, episodes[slot])))
        states.append(_states(shown, units[episodes]))
    unit, moment, state = np.concatenate(states, axis=1)
    _, firsts, groups = np.unique(moment, return_index=True, return_inverse=True)
    # Such a unit is a group, such as a hospital, whose members only share a calendar.
    groups_of_several = unit[state != state[firsts][groups]]
    found = np.concatenate(pairs)
    return found[~np.isin(units[found[:, 0]], groups_of_several.astype(np.int64))]


def _states(shown: Shown, units: Array) -> Array:
    """For the distinct rows of the histories: the unit, a key for it and the time, and a hash."""
    is_history = np.arange(shown.shape[1]) < shown.onset[:, None]
    slot, step = np.nonzero(is_history & shown.obs_mask.any(axis=2))
    cells = _keys(np.arange(shown.shape[2]), float32_bits(shown.x_obs[slot, step]))
    states = (cells * shown.obs_mask[slot, step]).sum(axis=1, dtype=np.uint64)
    moments = _keys(units[slot], _bits(shown.times[slot, step]))
    distinct = np.unique(_keys(moments, states), return_index=True)[1]
    return np.stack([units[slot].astype(np.uint64), moments, states])[:, distinct]


def _in_any_unit(reader: EpisodeReader, ids: list[int], limits: InputLimits) -> Array:
    """Return (asking, showing) pairs of episodes, matched by the values that lead to an answer."""
    by_window: dict[int, list[_Cells]] = {}
    for chunk in reader.chunks(ids):
        for window, cells in _series_of_answers(chunk):
            by_window.setdefault(window, []).append(cells)
    asked = {window: _Asked(parts) for window, parts in by_window.items()}

    pairs = [np.empty((0, 2), np.int64)]
    for shown in _shown(reader, ids if asked else [], limits):
        # The values before a shown cell identify it, whether or not they are shown themselves.
        slot, step, var = np.nonzero(shown.obs_mask)
        hashes = _RollingHashes(_runs(shown.chunk)[0])
        for window, own in asked.items():
            keys = hashes.ending_at(slot, shown.first_step[slot] + step, var, window)
            pairs.append(own.pairs_with(_Cells(keys, shown.chunk.rows.episode[slot])))
    return np.concatenate(pairs)


def _series_of_answers(chunk: Chunk) -> Iterator[tuple[int, _Cells]]:
    """Hash the shortest window before each answer that no other series would match by chance.

    The value without the intervention is an answer too, for `both_arms`.
    """
    rows = chunk.rows
    is_open = _are_open(rows)
    cells = np.stack([rows.query_var.rows, rows.query_step.values, rows.query_var.values])
    for run in _runs(chunk):
        hashes = _RollingHashes(run)
        answered = cells[:, is_open & np.isfinite(run[tuple(cells)])]
        for start in range(0, answered.shape[1], QUERIES_AT_ONCE):
            waiting = answered[:, start : start + QUERIES_AT_ONCE]
            for window in WINDOWS:
                is_telling = _are_telling(run, waiting, window)
                (slot, step, var), waiting = waiting[:, is_telling], waiting[:, ~is_telling]
                if len(slot):
                    keys = hashes.ending_at(slot, step, var, window)
                    yield window, _Cells(keys, rows.episode[slot])


def _are_telling(run: Array, cells: Array, window: int) -> Array:
    """For each of the (slot, step, var) cells, whether the window that ends there is evidence."""
    slot, step, var = cells[:, :, None]
    values = run[slot, (step - np.arange(window)).clip(min=0), var]
    is_new = np.isfinite(values)
    is_new[:, 1:] &= values[:, 1:] != values[:, :-1]
    points = np.minimum(evidence_points(values), FIRST_MILESTONE) * is_new
    in_order = np.sort(values)
    n_distinct = 1 + (in_order[:, 1:] > in_order[:, :-1]).sum(axis=1)
    is_telling: Array = (points.sum(axis=1) >= ENOUGH_POINTS) & (n_distinct >= MIN_DISTINCT_VALUES)
    return is_telling


def _runs(chunk: Chunk) -> tuple[Array, Array]:
    """Return the arm that holds the history and the intervened arm, as padded arrays."""
    rows = chunk.rows
    shape = (len(chunk), int(rows.length.max()), int(rows.n_vars.max()))
    x_obs, x_int = (padded(chunk.grids(arm), shape, chunk.dtype) for arm in ("x_obs", "x_int"))
    return np.where((rows.absent_arm == "obs")[:, None, None], x_int, x_obs), x_int


class _RollingHashes:
    """Hashes of windows of series, which do not depend on the step at which a window lies."""

    def __init__(self, run: Array) -> None:
        n_steps = run.shape[1]
        powers = np.full(n_steps, BASE, np.uint64).cumprod()
        self._inverses = np.full(n_steps, pow(BASE, -1, 2**64), np.uint64).cumprod()
        terms = scrambled(float32_bits(run) + np.uint64(1)) * powers[:, None]
        self._sums = np.pad(terms.cumsum(axis=1), [(0, 0), (1, 0), (0, 0)])

    def ending_at(self, slot: Array, step: Array, var: Array, window: int) -> Array:
        starts = (step + 1 - window).clip(min=0)
        sums: Array = self._sums[slot, step + 1, var] - self._sums[slot, starts, var]
        sums *= self._inverses[step]
        return sums


class _Asked:
    """The cells that are asked for, in a form in which shown cells can be looked up."""

    def __init__(self, parts: list[_Cells]) -> None:
        keys, episodes = map(np.concatenate, zip(*parts, strict=True))
        order = np.lexsort([episodes, keys])
        self._keys, self._episodes = keys[order], episodes[order]

    def pairs_with(self, shown: _Cells) -> Array:
        """Return distinct (asking, showing) pairs of episodes that have a cell in common."""
        keys, showing = shown
        first, end = (self._keys.searchsorted(keys, side) for side in ("left", "right"))
        is_asked = first < end
        # If any other episode asks for a cell, then the first or the last that asks is another.
        askers = self._episodes[np.concatenate([first[is_asked], end[is_asked] - 1])]
        pairs = np.stack([askers, np.tile(showing[is_asked], 2)], axis=1)
        return np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0)


def _shown(reader: EpisodeReader, ids: list[int], limits: InputLimits) -> Iterator[Shown]:
    return (Shown(chunk, limits=limits) for chunk in reader.chunks(ids))


def _are_open(rows: Columns) -> Array:
    """For each query, whether it has an answer that its own inputs do not hold."""
    is_scored = np.isfinite(rows.y_true.values) & ~rows.y_true.each(rows.diverged)
    is_open: Array = is_scored & ~rows.self_queries.values
    return is_open


def _keys(*parts: Array) -> Array:
    """Combine arrays of whole numbers into one hash."""
    keys = np.zeros(1, np.uint64)
    for part in parts:
        keys = scrambled(keys + part.astype(np.uint64) + np.uint64(BASE))
    return keys


def _bits(times: Array) -> Array:
    return np.add(times, 0.0, dtype=np.float64).view(np.uint64)  # adding turns -0.0 into 0.0
