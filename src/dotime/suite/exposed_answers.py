"""Finds the answers that another episode's history would reveal in a public test set.

A patient's history up to day 9 holds the answer for day 8. `evaluate` can order its calls so that a
model never profits from that, but whoever downloads a test set sees all of it at once. An answer
counts as exposed on any of three kinds of evidence:

- Another episode of its unit shows the same variable at the same time, and the unit is one
  individual: its episodes never disagree about the history at any time.
- Another episode, of any unit, shows a series that leads up to the answer, and the two agree in too
  many values for chance.
- Another episode of its unit shows the rows that lead up to the answer, at whatever time. Sliding
  windows often have no clock, and an outcome such as an event says too little by itself.
"""

from collections.abc import Iterator
from functools import cached_property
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

WINDOWS = (1, 2, 3, 4, 8, 16, 32, 128)  # the numbers of steps over which series are compared
ENOUGH_POINTS = FIRST_MILESTONE << CERTAIN_MILESTONE
ENOUGH_IN_A_UNIT = ENOUGH_POINTS // 2  # Within a unit, far fewer series can match by chance.
# A fraction with many digits may still be one of a few levels, as the logarithm of a count is. It
# earns the points of its 24 bits only if its variable hardly ever repeats a value in an episode.
CONTINUOUS_POINTS, MAX_REPEATS = 24, 0.001
# Rows that match in other units too are shared, as the weather is, and are no evidence.
MIN_SHARE_IN_UNIT = 0.9
# The base of the rolling hash is odd, so that it has an inverse modulo 2**64.
BASE = 0x9E3779B97F4A7C15
CELLS_AT_ONCE = 10_000  # limits the memory that their windows take


class _Cells(NamedTuple):
    """Some cells that are asked for or shown. Equal keys mean the same cell."""

    key: Array
    episode: Array


def refuse_exposed_answers(reader: EpisodeReader, ids: list[int], limits: InputLimits) -> None:
    """Raise an error if the inputs of one of these episodes contain an answer of another."""
    pairs = np.concatenate([_in_own_unit(reader, ids, limits), _by_values(reader, ids, limits)])
    if len(pairs):
        asking, showing = min(pairs.tolist())
        raise UsageError(
            f"the history of episode {showing} holds an answer of episode {asking}, so a copy "
            f"without answers would still give it away. That is so for episode "
            f"{first_few(np.unique(pairs[:, 0]).tolist())}. Select one onset for each unit, or "
            "cut the histories with with_inputs(history=...) until they hold no earlier answer"
        )


def _in_own_unit(reader: EpisodeReader, ids: list[int], limits: InputLimits) -> Array:
    """Return (asking, showing) pairs of episodes of one unit, matched by time or else by rows."""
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
    # If a unit's histories disagree, it is a group such as a hospital, or its windows are not on
    # one clock. Equal times then prove nothing, so its episodes are matched by their rows instead.
    disagrees = np.isin(units, unit[state != state[firsts][groups]].astype(np.int64))
    by_time = np.concatenate(pairs)

    # Doses and drivers are left out, since patients share them and windows may code them apart.
    given = np.concatenate([rows.treated.values, rows.drivers.values])
    free = np.setdiff1d(np.arange(rows.n_vars.max()), given)
    by_rows = _by_values(reader, rows.episode[disagrees[rows.episode]].tolist(), limits, free)
    is_in_unit = units[by_rows[:, 0]] == units[by_rows[:, 1]]
    is_in_unit &= is_in_unit.sum() >= MIN_SHARE_IN_UNIT * len(by_rows)
    return np.concatenate([by_time[~disagrees[by_time[:, 0]]], by_rows[is_in_unit]])


def _states(shown: Shown, units: Array) -> Array:
    """Return each distinct history row's unit, a hash of unit and time, and a hash of values."""
    is_history = np.arange(shown.shape[1]) < shown.onset[:, None]
    slot, step = np.nonzero(is_history & shown.obs_mask.any(axis=2))
    cells = _keys(np.arange(shown.shape[2]), float32_bits(shown.x_obs[slot, step]))
    states = (cells * shown.obs_mask[slot, step]).sum(axis=1, dtype=np.uint64)
    moments = _keys(units[slot], _bits(shown.times[slot, step]))
    distinct = np.unique(_keys(moments, states), return_index=True)[1]
    return np.stack([units[slot].astype(np.uint64), moments, states])[:, distinct]


def _by_values(
    reader: EpisodeReader, ids: list[int], limits: InputLimits, together: Array | None = None
) -> Array:
    """Return (asking, showing) pairs of episodes, matched by the values that lead to an answer.

    Those are the values of the answer's variable, or else of all the variables in `together`.
    """
    by_window: dict[int, list[_Cells]] = {}
    for chunk in reader.chunks(ids):
        for run in _runs(chunk):
            for window, answers in _Series(run, together).of_answers(chunk.rows):
                by_window.setdefault(window, []).append(answers)
    asked = {window: _Asked(parts) for window, parts in by_window.items()}

    pairs = [np.empty((0, 2), np.int64)]
    for shown in _shown(reader, ids if asked else [], limits):
        # The values before a shown cell identify it, whether or not they are shown themselves.
        slot, step, var = np.nonzero(shown.obs_mask)
        series = _Series(_runs(shown.chunk)[0], together)
        cells = series.own(np.stack([slot, shown.first_step[slot] + step, var]))
        episodes = shown.chunk.rows.episode[cells[0]]
        for window, own in asked.items():
            pairs.append(own.pairs_with(_Cells(series.hashes(cells, window), episodes)))
    return np.concatenate(pairs)


def _runs(chunk: Chunk) -> tuple[Array, Array]:
    """Return the arm that holds the history and the intervened arm, padded with NaN."""
    rows = chunk.rows
    shape = (len(chunk), int(rows.length.max()), int(rows.n_vars.max()))
    _, steps, variables = np.indices(shape, sparse=True)
    exists = (steps < rows.length[:, None, None]) & (variables < rows.n_vars[:, None, None])
    x_obs, x_int = (
        np.where(exists, padded(chunk.grids(arm), shape, chunk.dtype), np.nan)
        for arm in ("x_obs", "x_int")
    )
    return np.where((rows.absent_arm == "obs")[:, None, None], x_int, x_obs), x_int


class _Series:
    """One arm of some episodes, as one series for each variable or one for those in `together`.

    Cells are given as an array with three rows: slots, steps and variables.
    """

    def __init__(self, run: Array, together: Array | None) -> None:
        self._run = run
        self._together = None if together is None else together[together < run.shape[2]]
        # Of shape (slots, steps, series, the variables of a series).
        self._values = run[..., None] if together is None else run[:, :, None, self._together]

    def own(self, cells: Array) -> Array:
        """Keep only the cells whose variable is part of a series."""
        return cells if self._together is None else cells[:, np.isin(cells[2], self._together)]

    def of_answers(self, rows: Columns) -> Iterator[tuple[int, _Cells]]:
        """Hash the shortest window before each answer that no other would match by chance.

        The value without the intervention is an answer too, for `both_arms`.
        """
        cells = np.stack([rows.query_var.rows, rows.query_step.values, rows.query_var.values])
        answered = self.own(cells[:, _are_open(rows) & np.isfinite(self._run[tuple(cells)])])
        at_once = CELLS_AT_ONCE // max(self._values.shape[3], 1) + 1
        for start in range(0, answered.shape[1], at_once):
            waiting = answered[:, start : start + at_once]
            for window in WINDOWS:
                is_telling = self._are_telling(waiting, window)
                found, waiting = waiting[:, is_telling], waiting[:, ~is_telling]
                if found.size:
                    yield window, _Cells(self.hashes(found, window), rows.episode[found[0]])

    def hashes(self, cells: Array, window: int) -> Array:
        """Hash the window that ends at each cell, in a way that does not depend on its step."""
        slot, step, series = self._places(cells)
        sums, inverses = self._running_sums
        starts = (step + 1 - window).clip(min=0)
        hashes: Array = (sums[slot, step + 1, series] - sums[slot, starts, series]) * inverses[step]
        return hashes if self._together is None else _keys(hashes, cells[2])

    def _places(self, cells: Array) -> Array:
        return cells if self._together is None else cells * [[1], [1], [0]]

    def _are_telling(self, cells: Array, window: int) -> Array:
        """Flag the (slot, step, var) cells whose preceding window would not match by chance."""
        slot, step, series = self._places(cells)[:, :, None]
        values = self._values[slot, (step - np.arange(window)).clip(min=0), series]
        is_new = np.isfinite(values)
        is_new[:, 1:] &= values[:, 1:] != values[:, :-1]
        points = np.minimum(evidence_points(values), FIRST_MILESTONE) * is_new
        is_unique = (points == FIRST_MILESTONE) & self._is_continuous[series]
        total = np.where(is_unique, CONTINUOUS_POINTS, points).sum(axis=(1, 2))
        in_order = np.sort(values.reshape(len(values), window * values.shape[2]))
        n_distinct = 1 + (in_order[:, 1:] > in_order[:, :-1]).sum(axis=1)
        is_varied = is_unique.any(axis=(1, 2)) | (n_distinct >= MIN_DISTINCT_VALUES)
        enough = ENOUGH_POINTS if self._together is None else ENOUGH_IN_A_UNIT
        is_telling: Array = (total >= enough) & is_varied
        return is_telling

    @cached_property
    def _is_continuous(self) -> Array:
        in_order = np.sort(self._values, axis=1)
        later, earlier = in_order[:, 1:], in_order[:, :-1]
        n_repeats, n_rises = (own.sum(axis=(0, 1)) for own in (later == earlier, later > earlier))
        is_continuous: Array = n_repeats < MAX_REPEATS * n_rises
        return is_continuous

    @cached_property
    def _running_sums(self) -> tuple[Array, Array]:
        """Return the rolling hash's running sums, and factors that shift a hash to step 0."""
        _, n_steps, _, width = self._values.shape
        powers = np.full(n_steps, BASE, np.uint64).cumprod()
        inverses = np.full(n_steps, pow(BASE, -1, 2**64), np.uint64).cumprod()
        places = np.arange(1, width + 1, dtype=np.uint64) << np.uint64(32)
        terms = scrambled(float32_bits(self._values) + places) * np.isfinite(self._values)
        rows = terms.sum(axis=3, dtype=np.uint64) * powers[:, None]
        return np.pad(rows.cumsum(axis=1), [(0, 0), (1, 0), (0, 0)]), inverses


class _Asked:
    """Holds the queried cells, sorted so that shown cells can be looked up among them."""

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
    """Flag the queries that have an answer which is not already among their own inputs."""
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
