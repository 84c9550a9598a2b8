"""Decide from their values whether episodes belong to the same unit, such as one patient.

A unit is recognised by a series that no other unit has, either of one variable or of all its
variables together. The series must be too detailed to match by chance. A series that many units
share, such as a season or a region's weather, is not evidence. Three jobs depend on this:

- `UnitFinder` names the units of imported episodes that state none.
- `repeating_parts` finds the parts of a build that repeat each other after a mistake in seeding.
- `Footprint` finds the episodes of one suite whose units also occur in another.

`runs` has the digest of a whole run, which stays apart because saved results store it.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from dotime.core.metadata import read_facts
from dotime.core.numbers import scrambled
from dotime.core.ragged import Array, Ragged, flags, least_in_group, padded, spans
from dotime.store.chunk import Chunk
from dotime.store.index import Columns, history_rows
from dotime.store.reader import EpisodeReader
from dotime.store.runs import (
    FIRST_LOOK,
    MIN_DISTINCT_VALUES,
    chunk_digests,
    float32_bits,
    have_enough_distinct,
)

# Counts and rounded values often agree by chance. So each equal value earns points by its digits,
# and it takes ENOUGH points to rule chance out. A fraction that is not rounded has enough alone.
WHOLE, ROUNDED, ENOUGH = 1, 4, 16
ROUNDED_DIGITS, ROUNDED_DECIMALS = 5, 2  # a fraction with no more than either is rounded
SCALES = 10.0 ** np.arange(300)

RECENT_ROWS = 16  # of one variable's history, which are compared to find a unit's other plans
MAX_PLANS = 10  # a series that goes with more histories than this is one that many units share
MAX_SHARED_RUNS = 0.01  # of a part, since episodes that draw 32-bit seeds can meet by chance

# Suites are compared by hashing each series where it reaches 8, 16, 32, ... points. Those places
# are called its milestones.
FIRST_MILESTONE = ENOUGH // 2
CERTAIN_MILESTONE = 3  # at 64 points, no suite is large enough for a match by chance
# A variable identifies units only if at most this share of its series are copies.
MAX_SHARED_SERIES = 0.05
LINE_TOLERANCE = 0.02  # A series is a clock if it stays this close to a line, relative to its rise.


def evidence_points(values: Array) -> Array:
    """Score each value by how strongly a match in another run suggests the same unit."""
    points = np.full(values.shape, WHOLE)
    is_fraction = values > np.floor(values)
    fractions = values[is_fraction].astype(np.float64)
    whole_digits = np.floor(np.log10(np.abs(fractions))) + 1
    decimals = np.clip(ROUNDED_DIGITS - whole_digits, ROUNDED_DECIMALS, len(SCALES) - 1)
    scale = SCALES[decimals.astype(np.int64)]
    rounded = np.rint(fractions * scale) / scale
    # 0.1 + 0.2 is rounded too, and so is a 0.3 that was once a float32.
    is_near = np.abs(fractions - rounded) * scale < 1e-6
    is_rounded = is_near | (rounded.astype(np.float32) == fractions)
    points[is_fraction] = np.where(is_rounded, ROUNDED, ENOUGH)
    return points


def running_sums(lists: Ragged) -> Array:
    """Compute cumulative sums that restart in each list, and wrap around at 2**64."""
    sums = np.zeros(len(lists.values) + 1, np.uint64)
    np.cumsum(lists.values, dtype=np.uint64, out=sums[1:])
    running: Array = sums[1:] - lists.each(sums[lists.starts])
    return running


def _series_digests(values: Array, onsets: Array, n_rows: Array, n_vars: Array | int) -> Array:
    """Hash the end of some variables' histories, or give 0 where that could match by chance.

    `values` is a flattened arm, and `onsets` has the cell that follows each of the histories.
    """
    # Each history is a column, since NumPy is slow along short rows.
    cells = onsets - np.arange(1, RECENT_ROWS + 1)[:, None] * n_vars
    np.maximum(cells, onsets - n_rows * n_vars, out=cells)  # a shorter one repeats its first row
    bits = float32_bits(values.take(cells, mode="clip"))
    digests = scrambled(np.einsum("i,ij", _weights(RECENT_ROWS), bits) + n_rows.astype(np.uint64))
    is_in_doubt = _have_repeats(bits[:MIN_DISTINCT_VALUES])
    in_order = np.sort(bits.T[is_in_doubt])
    n_distinct = 1 + np.count_nonzero(in_order[:, 1:] != in_order[:, :-1], axis=1)
    digests[is_in_doubt] *= n_distinct >= MIN_DISTINCT_VALUES
    return digests


def _have_repeats(columns: Array) -> Array:
    """Flag the short columns that hold a value twice. It is quicker than counting their values."""
    found = np.zeros(columns.shape[1], bool)
    for row in range(1, len(columns)):
        found |= (columns[:row] == columns[row]).any(axis=0)
    return found


class HistoryRows(NamedTuple):
    """The histories of consecutive episodes, as rows of one (rows, variables) array."""

    values: Array
    starts: Array  # each episode's first row
    n_rows: Array  # the length of each episode's history


class UnitFinder:
    """Finds the imported episodes that share a unit, in two passes over batches of them.

    Episodes share a unit if one's history is the start of another's. They also do if one variable
    has the same history in both and then ends differently, as an outcome does under two plans. A
    variable that ends the same too is an outside influence, such as the weather.

    Only the variables in `is_shown` are compared, and only those in `is_witness` earn points.
    """

    def __init__(self, is_shown: Array, is_witness: Array) -> None:
        self._is_shown, self._is_witness = is_shown, is_witness
        self._openings: list[tuple[Array, Array, Array]] = []
        self._series: list[tuple[Array, Array, Array]] = []
        self._n_episodes = 0

    def add(self, histories: HistoryRows, length: Array, last_rows: Array, treated: Array) -> None:
        """Take the first pass over a batch.

        `last_rows` has each episode's final values, and `treated` flags its treated variables.
        """
        values, starts, n_rows = histories
        # A history's opening is its shortest prefix with enough points. Most openings are unique,
        # so the rest of those histories is never read.
        n_vague = _rows_before_enough(histories, np.flatnonzero(self._is_witness))
        ends = (n_vague + 1) * (n_vague < n_rows)
        openings = _history_digests(histories, n_vague, ends, self._is_shown)
        self._openings.append((n_rows, n_vague, openings.values))

        episodes, variables = np.nonzero(self._is_witness & ~treated & np.isfinite(last_rows))
        width = values.shape[1]
        onsets = (starts + n_rows)[episodes] * width + variables
        digests = _series_digests(values.ravel(), onsets, n_rows[episodes], width)
        episodes, variables, digests = (x[digests > 0] for x in (episodes, variables, digests))
        digests += (length[episodes] * width + variables).astype(np.uint64)
        self._series.append((self._n_episodes + episodes, digests, last_rows[episodes, variables]))
        self._n_episodes += len(n_rows)

    def names(self, batches: Iterable[HistoryRows]) -> pa.Array:
        """Name each episode's unit after the values that it shares, or give null.

        `batches` are those that were added. They are read only if some episodes start alike.
        """
        units = self._joined_by_one_variable(self._shared_histories(batches))
        digests, numbers = np.unique(units, return_inverse=True)
        names = pa.array([f"history {digest:016x}" for digest in digests.tolist()], pa.string())
        return names.take(pa.array(numbers, mask=units == 0))

    def _shared_histories(self, batches: Iterable[HistoryRows]) -> Array:
        """Find the digest of the shortest history that each episode shares with another, or 0."""
        n_rows, n_vague, openings = map(np.concatenate, zip(*self._openings, strict=True))
        shared, may_share = np.zeros(len(n_rows), np.uint64), np.zeros(len(n_rows), bool)
        may_share[n_vague < n_rows] = _is_repeated(openings)
        if not may_share.any():
            return shared
        ends, by_batch, first = n_rows * may_share, [], 0
        for batch in batches:
            own = slice(first, first + len(batch.starts))
            by_batch.append(_history_digests(batch, n_vague[own], ends[own], self._is_shown).values)
            first = own.stop
        digests = Ragged(np.concatenate(by_batch), (ends - n_vague)[may_share])

        wholes, forks = digests.values[digests.offsets[1:] - 1], _diverging_openings(digests)
        # A history of one row is not evidence if every episode starts from it, or if most equal
        # openings differ in the very next row. That happens with values that have many digits and
        # yet recur, such as the logarithms of counts.
        n_openings = len(np.unique(digests.values[digests.starts]))
        if (n_openings == 1 and may_share.all()) or 2 * len(forks) >= n_openings:
            wholes = wholes[n_rows[may_share] > 1]
        matches = digests.keep(_are_in(digests.values, np.setdiff1d(wholes, forks)))
        episodes = np.flatnonzero(may_share)[matches.sizes > 0]
        shortest = matches.values[matches.starts[matches.sizes > 0]]
        shared[episodes] = shortest * _is_repeated(shortest)
        return shared

    def _joined_by_one_variable(self, units: Array) -> Array:
        """Merge the `units` that share one variable's history, although other variables differ."""
        episodes, digests, endings = map(np.concatenate, zip(*self._series, strict=True))
        is_repeated = _is_repeated(digests)
        episodes, digests, endings = (x[is_repeated] for x in (episodes, digests, endings))
        if not len(episodes):
            return units
        groups = np.where(units > 0, _first_equal(units), np.arange(len(units)))
        series = _first_equal(digests)
        n_groups = _count_distinct(groups[episodes], series)
        is_link = (n_groups > 1) & (n_groups <= MAX_PLANS) & (_count_distinct(endings, series) > 1)
        linked, series, names = groups[episodes[is_link]], series[is_link], digests[is_link]
        before = np.empty(0, np.uint64)
        while not np.array_equal(names, before):  # the least digest spreads along the links
            before, names = names, least_in_group(least_in_group(names, linked), series)
        merged = units.copy()
        merged[linked] = names
        named: Array = merged[groups]
        return named


def _history_digests(histories: HistoryRows, first: Array, end: Array, is_shown: Array) -> Ragged:
    """For each episode's rows from `first` up to `end`, hash its history up to that row."""
    rows = spans(histories.starts, end)
    values = histories.values.take(rows.values, axis=0).astype(np.float64, copy=False)
    values[:, ~is_shown] = 0
    values += 0.0  # -0.0 and 0.0 are equal but have different bits, and so may two NaNs
    values[np.isnan(values)] = np.nan
    bits = values.view(np.uint64)
    bits ^= bits >> 32
    row_hashes = scrambled(bits @ _weights(len(is_shown)) + rows.places.view(np.uint64))
    digests = running_sums(rows.like(row_hashes))
    return Ragged(digests[rows.places >= rows.each(first)], (end - first).clip(min=0))


def _rows_before_enough(histories: HistoryRows, witnesses: Array) -> Array:
    """Count the rows of each history that are too few to rule out a match by chance.

    For a constant history, that is all of its rows.
    """
    n_rows = histories.n_rows
    n_vague, episodes = n_rows.copy(), np.arange(len(n_rows))
    for limit in (2, ENOUGH, None):  # two rows settle most histories
        rows = spans(histories.starts[episodes], n_rows[episodes].clip(0, limit))
        values = histories.values.take(rows.values, axis=0)[:, witnesses]
        is_first = rows.places == 0
        is_new = np.isfinite(values) & ((values != np.roll(values, 1, axis=0)) | is_first[:, None])
        points = (evidence_points(values) * is_new) @ np.ones(len(witnesses), np.int64)
        is_vague = running_sums(rows.like(points.view(np.uint64))) < ENOUGH
        is_flat = ~rows.any((points > 0) & ~is_first) & (rows.sizes > 1)
        own = np.where(is_flat, rows.sizes, rows.keep(is_vague).sizes)
        n_vague[episodes] = own
        episodes = episodes[(own == rows.sizes) & (own < n_rows[episodes])]
        if not len(episodes):
            break
    return n_vague


def _diverging_openings(digests: Ragged) -> Array:
    """Find the openings whose histories differ in the next row, as after a fixed initial value."""
    starts = digests.starts[digests.sizes > 1]
    distinct = np.unique(digests.values[starts + 1], return_index=True)[1]
    continued = digests.values[starts[distinct]]
    return np.unique(continued[_is_repeated(continued)])


# The process that runs a build never sees the episodes, so the workers send it these digests. A
# false alarm would make a build impossible. So a history counts only if it has eight distinct
# values, as for the digest of a run, and otherwise its digest is 0.
MARKS = np.dtype(
    [
        ("run", "<u8"),
        ("is_varied", bool),  # whether the run has enough distinct values
        ("history", "<u8"),
        ("outcomes", "<u8", 2),  # the histories of the first and the last query's variables
        ("answers", "<f4", 2),  # the answers to those two queries
        ("unit", "<u8"),  # 0 if the episode states none
    ]
)


def marks_of(batch: pa.RecordBatch, decoded: pa.RecordBatch) -> Array:
    """Compute the MARKS of each of a shard's rows."""
    rows, marks = Columns(decoded.column), np.zeros(len(batch), MARKS)
    x_obs, x_int = Ragged.from_arrow(batch["x_obs"]), Ragged.from_arrow(batch["x_int"])
    before = _arm_or_the_other(x_obs, x_int, is_absent=rows.absent_arm == "obs")
    after = _arm_or_the_other(x_int, x_obs, is_absent=rows.absent_arm == "int")
    n_rows = rows.onset_step.clip(min=0)
    onsets = before.starts + n_rows * rows.n_vars

    histories = _byte_digests(before.values, before.starts, onsets)
    has_varied_history = _ends_varied(before, n_rows * rows.n_vars)
    marks["history"] = histories * has_varied_history
    marks["run"] = histories ^ _byte_digests(after.values, onsets, after.offsets[1:])
    marks["is_varied"] = has_varied_history | _ends_varied(after, after.sizes * ~has_varied_history)

    asked = rows.query_var
    for slot, queries in enumerate((asked.starts, asked.offsets[1:] - 1)):
        own = np.flatnonzero(asked.sizes > slot)
        own = own[~rows.self_queries.values[queries[own]]]
        cells = onsets[own] + asked.values[queries[own]]
        digests = _series_digests(before.values, cells, n_rows[own], rows.n_vars[own])
        steps = rows.query_step.values[queries[own]].astype(np.uint64)
        marks["outcomes"][own, slot] = (digests + steps) * (digests > 0)
        marks["answers"][own, slot] = float32_bits(rows.y_true.values[queries[own]]).view("f4")

    units = rows.arrow("unit").dictionary_encode()
    unit_digests = np.append(_text_digests(units.dictionary.to_pylist()), np.uint64(0))
    marks["unit"] = unit_digests[units.indices.fill_null(-1)]
    return marks


def repeating_parts(marks_by_part: list[Array]) -> dict[int, int]:
    """Map each part that repeats the episodes of earlier parts to the first of those parts.

    An episode repeats another if it is the same run. It also does if it states another unit, and
    yet has the same history, or an outcome with the same history and another answer.
    """
    sizes = np.array([len(marks) for marks in marks_by_part])
    parts = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    marks = np.concatenate(marks_by_part)

    # For each episode, the earliest part that it repeats, or else its own part.
    originals = np.where(marks["is_varied"], parts[_first_equal(marks["run"])], parts)
    same_history = _first_of_other_unit(marks["history"], marks["unit"], parts)
    originals = np.minimum(originals, parts[same_history])
    for digests, answers in zip(marks["outcomes"].T, marks["answers"].T, strict=True):
        same = _first_of_other_unit(digests, marks["unit"], parts)
        differs = (answers < answers[same]) | (answers > answers[same])
        originals = np.minimum(originals, np.where(differs, parts[same], parts))

    counts = np.bincount(parts[originals < parts], minlength=len(sizes))
    repeats = _identical_parts(marks_by_part)
    for part in np.flatnonzero(counts > MAX_SHARED_RUNS * sizes).tolist():
        repeats[part] = int(originals[parts == part].min())
    return repeats


def _first_of_other_unit(digests: Array, units: Array, parts: Array) -> Array:
    """Find the first episode with the same digest as each one, if it belongs to another unit.

    Otherwise the result is the episode itself. A digest that several units of one part share is a
    common starting state, and does not count.
    """
    itself = np.arange(len(digests))
    first = np.where(digests > 0, _first_equal(digests), itself) if digests.any() else itself
    is_other_unit = ((units != units[first]) | (units == 0)) & (first != itself)
    is_common = np.isin(first, first[is_other_unit & (parts[first] == parts)])
    return np.where(is_other_unit & ~is_common, first, itself)


def _identical_parts(marks_by_part: list[Array]) -> dict[int, int]:
    """Detect duplicate parts by hashing all of their runs, however little each one holds."""
    repeats, firsts = {}, dict[int, int]()
    for part, marks in enumerate(marks_by_part):
        first = firsts.setdefault(xxh3_64_intdigest(marks["run"].tobytes()), part)
        if first < part and len(np.unique(marks["run"])) >= MIN_DISTINCT_VALUES:
            repeats[part] = first
    return repeats


def _arm_or_the_other(arm: Ragged, other: Ragged, is_absent: Array) -> Ragged:
    if not is_absent.any():
        return arm
    return arm.like(np.where(arm.each(is_absent), other.values, arm.values))


def _ends_varied(arm: Ragged, n_cells: Array) -> Array:
    """Check whether each episode's first `n_cells` end with enough distinct values."""
    ends, is_varied = arm.starts + n_cells, n_cells >= MIN_DISTINCT_VALUES
    own = np.flatnonzero(is_varied)
    last_few = arm.values[ends[own] - np.arange(1, MIN_DISTINCT_VALUES + 1)[:, None]]
    own = own[_have_repeats(float32_bits(last_few))]
    n_last = np.minimum(n_cells[own], FIRST_LOOK)
    cells = spans(ends[own] - n_last, n_last)
    is_varied[own] = have_enough_distinct(cells.like(float32_bits(arm.values[cells.values])))
    return is_varied


class _Milestones(NamedTuple):
    """An entry for each series at each milestone that it reaches.

    If one series continues another, then it passes through the other's last milestone.
    """

    episode: Array
    variable: Array  # -1 for all of an episode's variables together
    number: Array  # of the milestone, from 0
    digest: Array  # of the series up to there
    is_last: Array  # within the history, or within the whole episode


class Footprint:
    """Recognises some episodes of a suite, and their units, in any other suite.

    A unit's name, such as "3", means nothing in another suite. So two units are the same only if:

    - they have one name in one stored suite, or in copies that were saved from it;
    - an episode of each has the same run; or
    - a series of one is the start of a series of the other, and is its own on both sides.

    Each piece of evidence is a 64-bit mark. A fitted model keeps the marks of its training suite,
    so it does not need that suite again.
    """

    def __init__(self, reader: EpisodeReader, ids: Sequence[int] | Array) -> None:
        self._reader = reader
        stored = reader.suite
        self._origin: str = stored.manifest.dotime.get("origin") or stored.fingerprint
        names = reader.index.arrow("unit")
        selected = names.take(pa.array(np.asarray(ids, np.int64))).dictionary_encode()
        self._names, self._unit_of_selected = selected.dictionary, selected.indices.to_numpy()
        # The units' other episodes count too, even if they are not selected.
        numbers = pc.index_in(names, self._names).fill_null(-1).to_numpy()
        self._episodes = np.flatnonzero(numbers >= 0)
        self._units = numbers[self._episodes]
        self._selected = self._episodes.searchsorted(ids)

    def marks(self) -> Array:
        """Return the marks that a model must keep to recognise this suite's units later."""
        series = self._own_series
        last = ~series.digest[series.is_last]  # inverted, which makes it a mark of another kind
        origin = _text_digests([self._origin])
        return np.concatenate([origin, self._name_marks, self._runs, series.digest, last])

    def overlaps(self, marks: Array) -> Array:
        """For each selected episode, tell whether the marks of another suite hold its unit."""
        is_known_unit = _are_in(self._name_marks, marks)
        is_known_run = _are_in(self._runs, marks)
        # The zeros of a diverged run equal those of any other, and say nothing about its unit.
        is_live = ~self._reader.index.diverged[self._episodes]
        is_known_unit[self._units[is_known_run & is_live]] = True
        # Within one suite the units are known, and a split by them must not be refused.
        if _text_digests([self._origin])[0] not in marks:
            series = self._own_series
            is_continued = series.is_last & _are_in(series.digest, marks)
            continues = _are_in(~series.digest, marks)
            is_known_unit[self._units_of(series.episode[is_continued | continues])] = True
        found: Array = is_known_unit[self._unit_of_selected] | is_known_run[self._selected]
        return found

    def _units_of(self, episodes: Array) -> Array:
        units: Array = self._units[self._episodes.searchsorted(episodes)]
        return units

    @cached_property
    def _name_marks(self) -> Array:
        """Hash each unit's name. A default name, made from an id, is valid only in this copy."""
        reader, names = self._reader, self._names.to_pylist()
        scopes = [self._origin] * len(names)
        fingerprint = reader.suite.fingerprint
        if self._origin != fingerprint:
            for episode, unit in zip(self._episodes.tolist(), self._units.tolist(), strict=True):
                if names[unit] == str(episode) and not read_facts(reader.metadata(episode)).unit:
                    scopes[unit] = fingerprint
        return _text_digests([f"{scope} {name}" for scope, name in zip(scopes, names, strict=True)])

    @cached_property
    def _runs(self) -> Array:
        digests = map(chunk_digests, self._reader.chunks(self._episodes.tolist()))
        return np.concatenate([np.empty(0, np.uint64), *digests])

    @cached_property
    def _own_series(self) -> _Milestones:
        """Find the milestones that identify a unit."""
        kinds = (np.int32, np.int32, np.int8, np.uint64, bool)
        found = [_Milestones(*(np.empty(0, kind) for kind in kinds))]
        found += map(_milestones, self._reader.chunks(self._episodes.tolist()))
        every = _Milestones(*map(np.concatenate, zip(*found, strict=True)))
        is_own = np.zeros(len(every.digest), bool)
        was_shared = np.ones(every.variable.max(initial=0) + 2, bool)
        for number in range(every.number.max(initial=-1) + 1):
            entries = np.flatnonzero(every.number == number)
            variables = every.variable[entries] + 1
            units = self._units_of(every.episode[entries])
            has_one_unit, is_shared = _sharing(every.digest[entries], units, variables)
            is_shared = np.pad(is_shared, (0, len(was_shared) - len(is_shared)))
            if number < CERTAIN_MILESTONE:
                # If half as many values tell this suite's units apart, then a match by chance
                # with a suite of its size is unlikely too.
                is_evidence = ~is_shared & ~was_shared
            else:
                is_evidence = ~is_shared
                is_evidence[0] = True  # all variables together, even if other units are duplicates
            is_own[entries], was_shared = has_one_unit & is_evidence[variables], is_shared
        return _Milestones(*(column[is_own] for column in every))


def _sharing(digests: Array, units: Array, variables: Array) -> tuple[Array, Array]:
    """Flag the series that only one unit has, and the variables whose series units often share.

    A region's weather is such a variable, even for a patient who is alone in the region.
    """
    repeated = np.flatnonzero(_is_repeated(digests))
    n_units = np.ones(len(digests), np.int64)
    n_units[repeated] = _count_distinct(units[repeated], _first_equal(digests[repeated]))
    n_copies = np.bincount(variables, 1 - 1 / n_units)
    return n_units == 1, n_copies > np.maximum(1, MAX_SHARED_SERIES * np.bincount(variables))


def _milestones(chunk: Chunk) -> _Milestones:
    """Hash each variable's series, and all of them together, at each milestone.

    No digest depends on the order of the variables, or on the rows in which one is missing.
    """
    onsets = history_rows(chunk.rows)
    values = _observed_series(chunk, onsets)
    is_value = np.isfinite(values)
    steps = np.arange(values.shape[2], dtype=np.int32)
    latest = values
    if not is_value.all():
        latest = np.take_along_axis(values, np.maximum.accumulate(is_value * steps, axis=2), axis=2)
    # A value that stays as it was is no new evidence.
    is_new = is_value & ~_are_clocks(values, is_value)[..., None]
    is_new[..., 1:] &= latest[..., 1:] != latest[..., :-1]

    points, hashes = np.zeros(values.shape, np.int32), np.zeros(values.shape, np.uint64)
    new = values[is_new]
    # One value is never enough, since the millions of pairs of two suites would match some.
    points[is_new] = np.minimum(evidence_points(new), FIRST_MILESTONE)
    places = is_value.cumsum(axis=2, dtype=np.uint64)[is_new]
    hashes[is_new] = scrambled(places << np.uint64(32) | float32_bits(new))
    points, hashes = (
        np.concatenate([x.sum(axis=1, keepdims=True), x], axis=1).cumsum(axis=2)
        for x in (points, hashes)
    )

    total = points[..., -1]
    in_history = points[np.arange(len(chunk)), :, (onsets - 1).clip(0, steps[-1])]
    in_history[onsets == 0] = 0
    n_milestones = int(total.max() // FIRST_MILESTONE).bit_length()
    goals = FIRST_MILESTONE << np.arange(n_milestones)
    slot, series, number = np.nonzero(total[..., None] >= goals)
    # With an offset for each series, the points of all of them are in ascending order.
    offsets = np.arange(total.size).reshape(total.shape) * (total.max() + 1)
    ascending = (points + offsets[..., None]).ravel()
    goal = goals[number]
    digests = hashes.ravel()[ascending.searchsorted(offsets[slot, series] + goal)]
    is_last = (total[slot, series] // goal == 1) | (in_history[slot, series] // goal == 1)
    episodes = chunk.rows.episode[slot].astype(np.int32)
    return _Milestones(episodes, series.astype(np.int32) - 1, number.astype("i1"), digests, is_last)


def _observed_series(chunk: Chunk, onsets: Array) -> Array:
    """Return each history followed by its response, as (episodes, variables, steps) in float32.

    Missing cells and padding are NaN. So are drivers and doses, which are set from outside.
    """
    rows = chunk.rows
    shape = (len(chunk), int(rows.length.max(initial=1)), int(rows.n_vars.max()))
    with np.errstate(over="ignore"):
        x_obs, x_int = (padded(chunk.grids(arm), shape, np.float32) for arm in ("x_obs", "x_int"))
    steps = np.arange(shape[1])
    is_future = steps >= onsets[:, None]
    from_int = (is_future | (rows.absent_arm == "obs")[:, None]) & (rows.absent_arm != "int")[
        :, None
    ]
    values = np.where(from_int[..., None], x_int, x_obs).transpose(0, 2, 1).copy()
    is_absent = flags(rows.drivers, shape[2]) | (np.arange(shape[2]) >= rows.n_vars[:, None])
    is_dose = flags(rows.treated, shape[2])[..., None] & is_future[:, None]
    values[is_absent[..., None] | is_dose | (steps >= rows.length[:, None, None])] = np.nan
    return values


def _are_clocks(values: Array, is_value: Array) -> Array:
    """Flag the series that are straight lines, such as dates, which unrelated units share."""
    steps = np.arange(values.shape[2], dtype=np.float32)
    first = is_value.argmax(axis=2)[..., None]
    last = len(steps) - 1 - is_value[..., ::-1].argmax(axis=2)[..., None]
    start, end = (np.take_along_axis(values, at, axis=2) for at in (first, last))
    with np.errstate(all="ignore"):
        fraction = (steps - first.astype(np.float32)) / (last - first).astype(np.float32)
        is_off = np.abs(values - start - (end - start) * fraction) > LINE_TOLERANCE * abs(
            end - start
        )
    found: Array = ~is_off.any(axis=2) & (is_value.sum(axis=2) > 2)
    return found


def _weights(count: int) -> Array:
    """Return odd random-looking factors, with which a sum of values depends on their order."""
    weights: Array = scrambled(np.arange(1, count + 1, dtype=np.uint64)) | np.uint64(1)
    return weights


def _text_digests(texts: list[str]) -> Array:
    return np.array([xxh3_64_intdigest(text.encode()) for text in texts], np.uint64)


def _byte_digests(values: Array, starts: Array, ends: Array) -> Array:
    cells = values.data
    bounds = zip(starts.tolist(), ends.tolist(), strict=True)
    return np.array([xxh3_64_intdigest(cells[start:end]) for start, end in bounds], np.uint64)


def _are_in(keys: Array, others: Array) -> Array:
    if len(others) > 4 * len(keys):  # A hash table is slow to fill, so fill it with the fewer.
        others = others[_are_in(others, keys)]
    found: Array = pc.is_in(pa.array(keys), pa.array(others)).to_numpy(zero_copy_only=False)
    return found.copy()


def _first_equal(keys: Array) -> Array:
    """For each key, find the position at which it first occurs."""
    # Most keys occur once, and sorting to see that is several times quicker than `np.unique`.
    found, repeated = np.arange(len(keys)), np.flatnonzero(_is_repeated(keys))
    _, firsts, groups = np.unique(keys[repeated], return_index=True, return_inverse=True)
    found[repeated] = repeated[firsts[groups]]
    return found


def _is_repeated(keys: Array) -> Array:
    """For each key, tell whether another equals it."""
    in_order = np.sort(keys)
    repeats = in_order[1:][in_order[1:] == in_order[:-1]]
    return _are_in(keys, repeats) if len(repeats) else np.zeros(len(keys), bool)


def _count_distinct(values: Array, groups: Array) -> Array:
    """For each value, count the distinct values in its group. Groups are small integers."""
    pairs = np.unique(groups * len(values) + _first_equal(values))
    counts: Array = np.bincount(pairs // max(len(values), 1))[groups]
    return counts
