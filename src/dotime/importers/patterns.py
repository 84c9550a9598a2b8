"""Finds variables that only track time, such as a counter, an age or a `post` dummy.

A model can work these out, so using them as targets would inflate its score. They are also equal in
any two runs, so they are no evidence of a shared history or shared noise. Each search ends once it
has ruled out every variable, which for most data takes a few episodes.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dotime.core.ragged import Array, Ragged
from dotime.importers.slabs import Slab

FIRST_LOOK = 8  # This many episodes are checked first, which rules out nearly every real variable.
LINE_TOLERANCE = 1e-3  # A line may bend by this fraction of its rise.
LEAST_RISE = 5  # A line of rounded values must rise by this many units of its last decimal.
LEAST_TREADS = 3  # A staircase needs this many complete treads, which are its flat stretches.
# With more distinct times than this, the episodes are taken not to share a schedule.
MOST_MOMENTS = 100_000
MOST_CELLS = 10_000_000  # moments times variables, to bound the memory


class Patterns(NamedTuple):
    """The patterns that were found, each as one flag for each variable."""

    is_line: Array  # straight in each episode, perhaps rounded to whole numbers
    is_schedule: Array  # the same in all the episodes, or a copy of the treatment
    is_attribute: Array  # constant within each episode, but different between episodes


class _Runs:
    """Some consecutive episodes of a slab."""

    def __init__(self, slab: Slab, first: int, end: int) -> None:
        self.slab, self.episodes = slab, slice(first, end)
        self.length = slab.length[first:end]
        self.rows = slice(slab.starts[first], slab.starts[first] + self.length.sum())

    def series(self, variables: Array) -> Iterator[Ragged]:
        """Yield each distinct arm's values, with one list for each variable in each episode."""
        arms = [arm[self.rows, variables].T.ravel() for arm in self.slab.arms]
        if len(arms) == 2 and np.array_equal(arms[0], arms[1], equal_nan=True):
            arms.pop()
        return (Ragged(values, np.tile(self.length, len(variables))) for values in arms)

    def clock(self, name: str) -> Array:
        """Return each row's "step", "time" or "step since the onset" (-inf in a control)."""
        slab = self.slab
        if name == "time" and slab.times is not None:
            return slab.times[self.rows]
        steps = Ragged(np.empty(self.length.sum()), self.length).places
        if name != "step since the onset":
            return steps
        onset = np.where(slab.is_treated, slab.onset, np.inf)[self.episodes]
        return steps - onset.repeat(self.length)


def find_patterns(slabs: Sequence[Slab]) -> Patterns:
    is_line, is_attribute = _straight_lines(slabs)
    is_line |= _staircases(slabs, ~is_line)
    first_treated = next((slab for slab in slabs if slab.is_treated.any()), None)
    is_schedule, is_free = np.zeros_like(is_line), ~is_line
    clocks = ["step"] if slabs[0].times is None else ["step", "time"]
    if first_treated:
        is_free &= ~first_treated.treated[first_treated.is_treated.argmax()]
        is_schedule |= _copies_of_treatment(slabs, is_free)
        clocks.append("step since the onset")
    for clock in clocks:
        is_schedule |= _schedules(slabs, is_free & ~is_schedule, clock)
    # If every variable looks like a schedule, the episodes agree only because they were cut from
    # one series.
    is_schedule &= (is_free & ~is_schedule).any()
    return Patterns(is_line, is_schedule, is_attribute)


def _search(slabs: Sequence[Slab], is_open: Array) -> Iterator[tuple[_Runs, Array]]:
    """Yield groups of episodes, each with the variables that are not yet ruled out.

    The caller rules a variable out by clearing its flag in `is_open`.
    """
    for slab in slabs if is_open.any() else ():
        for first, end in ((0, FIRST_LOOK), (FIRST_LOOK, len(slab))):
            if first < len(slab):
                yield _Runs(slab, first, end), np.flatnonzero(is_open)
            if not is_open.any():
                return


def _straight_lines(slabs: Sequence[Slab]) -> tuple[Array, Array]:
    """Flag the variables that are linear in step or time, and the attributes among them."""
    lines = _Lines(slabs[0].width)
    is_open = np.ones(slabs[0].width, bool)
    lowest, highest = np.full((2, len(is_open)), np.nan)  # of the first values
    for runs, variables in _search(slabs, is_open):
        arms = list(runs.series(variables))
        if len(arms) == 2:  # a small effect may hide in a steep trend
            with np.errstate(invalid="ignore"):
                arms.append(arms[0].like(arms[1].values - arms[0].values))
        times = None if runs.slab.times is None else np.tile(runs.clock("time"), len(variables))
        for series in arms:
            lines.measure(series, variables, times)
        is_open &= lines.bend <= lines.last_decimal
        first_rows = runs.slab.history[runs.slab.starts[runs.episodes]]
        lowest = np.fmin(lowest, np.fmin.reduce(first_rows))
        highest = np.fmax(highest, np.fmax.reduce(first_rows))
    # Any two values lie on a line, as does an outcome measured at the start and the end.
    is_shown = (lines.count > 2) | ((lines.count == 2) & (lines.rise == 0))
    # An age that was saved with one to three decimals may be off the line by one in the last.
    allowed = np.where(lines.rise >= LEAST_RISE * lines.last_decimal, lines.last_decimal, 0)
    is_line = is_shown & (lines.bend <= allowed)
    return is_line, is_line & (lines.rise == 0) & (lowest < highest)


class _Lines:
    """Tracks each variable's largest bend, rise and count of values, and its finest decimal."""

    def __init__(self, n_vars: int) -> None:
        self.bend, self.rise, self.count = np.zeros((3, n_vars))
        self.last_decimal = np.full(n_vars, 0.1)

    def measure(self, series: Ragged, variables: Array, times: Array | None) -> None:
        def record(greatest: Array, of_series: Array) -> None:
            np.maximum.at(greatest, variables, of_series.reshape(len(variables), -1).max(axis=1))

        is_number = np.isfinite(series.values)
        if not is_number.all():
            series = series.keep(is_number)
        record(self.count, series.sizes)
        values = series.values
        with np.errstate(all="ignore"):
            rise = _greatest(series, np.abs(values - values[series.each(series.starts)]))
            if not rise.any():
                return
            rounding = 4 * np.finfo(values.dtype).eps * _greatest(series, np.abs(values))
            bend = _distance_from_line(series, np.flatnonzero(is_number))
            if times is not None:
                bend = np.minimum(bend, _distance_from_line(series, times[is_number]))
            record(self.rise, rise)
            record(self.bend, np.where(bend <= LINE_TOLERANCE * rise + rounding, 0, bend))
            for digits, finer in ((1, 0.01), (2, 0.001), (3, 0)):
                has_more = ~(_greatest(series, np.abs(values - values.round(digits))) <= rounding)
                is_finer = has_more.reshape(len(variables), -1).any(axis=1)
                np.minimum.at(self.last_decimal, variables[is_finer], finer)


def _distance_from_line(series: Ragged, clock: Array) -> Array:
    """Return each series' greatest distance from the line through its first and last values."""
    first, last = series.each(series.starts), series.each(series.offsets[1:] - 1)
    values = series.values.astype(np.float64)
    fraction = np.nan_to_num((clock - clock[first]) / (clock[last] - clock[first]))
    line = values[first] * (1 - fraction) + values[last] * fraction
    return _greatest(series, np.abs(values - line))


def _greatest(series: Ragged, values: Array) -> Array:
    """Return the greatest of the `values` in each series, or 0 for an empty series."""
    return np.where(series.sizes > 0, np.maximum.reduceat(np.append(values, 0), series.starts), 0)


def _staircases(slabs: Sequence[Slab], candidates: Array) -> Array:
    """Flag the variables that go up by 1 at a fixed interval, as an age in whole years does.

    A count of events also goes up by 1, but not at a fixed interval.
    """
    first_rows = slabs[0].history[: slabs[0].length[0]]
    is_open = candidates & ~(first_rows > np.floor(first_rows)).any(axis=0)
    least_period, n_treads = np.zeros((2, len(is_open)))
    most_period = np.full(len(is_open), np.inf)
    for runs, variables in _search(slabs, is_open):
        for series in runs.series(variables):
            is_number = np.isfinite(series.values)
            times = np.tile(runs.clock("time"), len(variables))[is_number]
            series = series.keep(is_number)
            var = variables[series.rows // len(runs.length)]
            rise = np.where(series.places > 0, np.diff(series.values, prepend=0), np.nan)
            is_open[var[(rise < 0) | (rise > 1) | (series.values % 1 != 0)]] = False
            firsts = np.flatnonzero(rise != 0)  # of each tread
            ends = np.append(firsts, len(rise))[1:]
            np.maximum.at(least_period, var[firsts], times[ends - 1] - times[firsts])
            is_whole = (rise[firsts] == 1) & (np.append(rise, np.nan)[ends] == 1)
            firsts, ends = firsts[is_whole], ends[is_whole]
            np.minimum.at(most_period, var[firsts], times[ends] - times[firsts - 1])
            np.add.at(n_treads, var[firsts], 1)
        is_open &= least_period < most_period
    found: Array = is_open & (n_treads >= LEAST_TREADS)
    return found


def _copies_of_treatment(slabs: Sequence[Slab], candidates: Array) -> Array:
    """Flag the variables that copy the dose, or whether one is given, in all treated episodes."""
    is_open, is_dose, is_flag = (candidates.copy() for _ in range(3))
    for runs, variables in _search(slabs, is_open):
        slab, values = runs.slab, runs.slab.arms[-1][runs.rows]
        is_control = ~slab.is_treated[runs.episodes].repeat(runs.length)
        treatment = slab.treated[runs.episodes].argmax(axis=1).repeat(runs.length)
        doses = values[np.arange(len(values)), treatment]
        is_driven = np.zeros(len(slab.history), bool)
        is_driven[slab.driven.values // slab.width] = True
        for is_copy, original in ((is_dose, doses), (is_flag, is_driven[runs.rows])):
            is_equal = values[:, variables] == original[:, None]
            is_copy[variables] &= is_equal[~is_control].all(axis=0)
        is_open &= is_dose | is_flag
    return is_open


def _schedules(slabs: Sequence[Slab], candidates: Array, clock: str) -> Array:
    """Flag the variables whose value at each moment of this clock is the same in all episodes."""
    is_open = candidates.copy()
    moments, schedule = np.empty(0), np.empty((0, len(is_open)))
    n_values = np.zeros(len(is_open))
    for runs, variables in _search(slabs, is_open):
        times, values = runs.clock(clock), runs.slab.arms[-1][runs.rows, variables]
        places = moments.searchsorted(times)
        new = np.unique(times[np.append(moments, np.nan)[places] != times])
        if len(moments) + len(new) > min(MOST_MOMENTS, MOST_CELLS // len(is_open)):
            return np.zeros_like(is_open)
        if len(new):
            schedule = np.insert(schedule, moments.searchsorted(new), np.nan, axis=0)
            moments = np.union1d(moments, new)
            places = moments.searchsorted(times)
        for var, own in zip(variables, values.T, strict=True):
            is_value, known = ~np.isnan(own), schedule[:, var]
            is_first = is_value & np.isnan(known[places])
            known[places[is_first]] = own[is_first]
            is_open[var] = not (is_value & (known[places] != own)).any()
            n_values[var] += np.count_nonzero(is_value)
    # If the episodes share few moments, their agreement is no evidence.
    n_moments = np.isfinite(schedule).sum(axis=0)
    found: Array = is_open & (n_moments > 1) & (n_values >= 2 * n_moments)
    return found
