"""Places the table rows of a chunk of episodes on each episode's grid of times and variables.

A call to Polars or NumPy costs more than the work for one episode, so each step handles all the
episodes of the chunk at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from dotime.core.intervention import InterventionType
from dotime.core.ragged import Array, Ragged, spans
from dotime.format.shards import MAX_CELLS
from dotime.importers.slabs import Slab
from dotime.tables.clock import ROUNDING
from dotime.tables.table import Table

VAR_NUMBER = "number of the variable"  # its position among all, or -1
# An episode with more cells for each value is nearly all missing, which suggests a mistake.
MAX_CELLS_PER_ROW = 100
WINDOW_COLUMNS = {"episode", "plan", "var", "start", "value", "type"}
TYPES = [kind.value for kind in InterventionType]
# A cause is a message, or a function that makes one from the position of the bad row.
Cause = str | Callable[[int], str]


@dataclass(frozen=True)
class ChunkSettings:
    """The settings for reading one chunk of consecutive episodes."""

    first: int
    types: pa.Array  # as the table of episodes states them
    episode_label: Callable[
        [int], str
    ]  # This names an episode in errors, given its position in the suite.
    width: int
    has_names: bool  # If false, an episode's variables end with the last one that it has rows for.
    has_two_arms: bool  # If false, each episode's single run is stored as x_int.
    advice: str  # the remedy that the error about a duplicate cell gives
    dtype: type


@dataclass(frozen=True)
class TableRows:
    """One table's rows for a chunk. A row that applies to several plans appears once for each."""

    table: Table
    frame: pl.DataFrame
    source: Array  # each row's position in the frame
    episode: Array  # each row's episode, counted within the chunk
    settings: ChunkSettings

    def __getitem__(self, name: str) -> Array:
        """Return a column, with NaN for missing numbers. A column that is absent is all NaN."""
        if name not in self.frame:
            return np.full(len(self.source), np.nan)
        values: Array = self.frame[name].to_numpy()[self.source]
        return values

    def cell(self, name: str, row: int) -> object:
        return self.frame[name][int(self.source[row])]

    def take(self, rows: Array) -> Self:
        return replace(self, source=self.source[rows], episode=self.episode[rows])

    def refuse(self, is_bad: Array, cause: Cause) -> None:
        if is_bad.any():
            row = int(is_bad.argmax())
            text = cause if isinstance(cause, str) else cause(row)
            episode = self.settings.episode_label(self.settings.first + self.episode[row])
            raise self.table.fault(f"{episode}: {text}", self.frame[int(self.source[row])])


class ObservedValues(NamedTuple):
    """One file's observations for a chunk, with one value in each long row or wide column."""

    rows: TableRows
    variables: Array  # (rows, 1) or (1, columns)
    values: Array  # (rows, columns)
    columns: Sequence[str] = ()  # their names, if the table is wide

    @property
    def is_filled(self) -> Array:
        """Flag the values that occupy their cell. Empty values in a wide table do not."""
        return ~np.isnan(self.values) if self.columns else np.ones(self.values.shape, bool)

    def describe(self, row: int, column: int) -> str:
        """Name the cell of one value, for an error."""
        var = self.columns[column] if self.columns else self.rows.cell("var", row)
        regime = "int" if self.rows.cell("regime", row) else "obs"
        cell = f"time {self.rows.cell('time', row)}, var {var!r}, regime {regime!r}"
        if not self.columns:
            return cell
        return f"{cell} is {self.values[row, column]} here, but another row has another value"


class Grid(NamedTuple):
    slab: Slab
    has_arms: Array  # (episodes, 2): whether there are rows of the "obs" arm, and of the "int" arm


class Timelines:
    """The sorted times of each episode. A time's position is its row in the stacked arms."""

    def __init__(self, moments: Array, n_episodes: int, is_float32: bool) -> None:
        self._moments = moments
        self.episode = moments.real.astype(np.int64)
        self.times = Ragged(moments.imag.copy(), np.bincount(self.episode, minlength=n_episodes))
        times = self.times.values
        gaps = np.diff(times, append=np.inf)
        gaps[self.times.offsets[1:] - 1] = np.inf
        least_gap = np.minimum.reduceat(gaps, self.times.starts)
        self._slack = np.where(np.isfinite(least_gap), ROUNDING * least_gap, 0)
        with np.errstate(over="ignore"):
            # Fractions that all fit a float32 were most likely made in one.
            fit = ~self.times.any(times.astype(np.float32) != times)
        self._is_float32 = is_float32 | (fit & self.times.any(times != np.floor(times)))

    def find(self, rows: TableRows, times: Array, *, after: bool = False) -> Array:
        """Return the position of each row's first episode time at or after the given time.

        With `after`, a time that equals the given one is skipped.
        """
        wanted = _moments(rows.episode, times)
        return self._moments.searchsorted(wanted, "right" if after else "left")

    def snapped(self, rows: TableRows, name: str) -> Array:
        """Return a column of times, snapped to the episode's times where only rounding differs."""
        given, times, episode = rows[name], self.times.values, rows.episode
        wanted = given.astype(np.float64)
        first, last = self.times.starts[episode], self.times.offsets[episode + 1] - 1
        found = self.find(rows, wanted)
        earlier, later = times[(found - 1).clip(first, last)], times[found.clip(first, last)]
        nearest = np.where(wanted - earlier <= later - wanted, earlier, later)
        with np.errstate(over="ignore", invalid="ignore"):
            spacing = np.spacing(np.abs(nearest).astype(np.float32)).astype(np.float64)
        is_float32 = self._is_float32[episode]
        if given.dtype == np.float32:
            n_near = self.find(rows, wanted + spacing / 2) - self.find(rows, wanted - spacing / 2)
            cause = "a float32 cannot tell its times apart; use float64"
            rows.refuse((n_near > 1) & ~is_float32, cause)
            is_float32 = np.ones_like(is_float32)
        # A float32 product, such as 4003 * 0.1, is off by up to two spacings.
        slack = np.fmax(self._slack[episode], 2 * spacing * is_float32)
        return np.where(np.abs(nearest - wanted) <= slack, nearest, wanted)

    def positions(self, rows: TableRows) -> Array:
        """Return each row's position, found from its `time` or else from its `step`."""
        time, step = self.snapped(rows, "time"), rows["step"]
        has_time = ~np.isnan(time)
        rows.refuse(~has_time & np.isnan(step), "needs a time or a step in each row")
        found = self.find(rows, time)
        is_off = has_time & (self.find(rows, time, after=True) == found)
        rows.refuse(is_off, lambda row: f"has no observations at time {time[row]}")
        whole = np.round(step)
        fits = (whole >= 0) & (whole < self.times.sizes[rows.episode])
        with np.errstate(invalid="ignore"):
            is_off = ~has_time & ~(fits & (np.abs(step - whole) <= ROUNDING))
        rows.refuse(is_off, lambda row: f"has no observations at step {step[row]}")
        return np.where(has_time, found, self.times.starts[rows.episode] + whole).astype(np.int64)


def place(
    settings: ChunkSettings,
    files: Sequence[ObservedValues],
    interventions: TableRows | None,
    queries: TableRows | None,
) -> Grid:
    count = len(settings.types)
    n_vars = np.full(count, settings.width if settings.has_names else 0)
    has_arm = np.zeros((2, count), bool)
    for rows, variables, *_ in files:
        has_arm[rows["regime"].astype(np.int64), rows.episode] = True
        np.maximum.at(n_vars, rows.episode, variables.max(axis=1, initial=0) + 1)
    has_obs, has_int = has_arm
    timelines, arms = _arms(settings, files, n_vars)
    slab = Slab(
        first=settings.first,
        length=timelines.times.sizes,
        n_vars=n_vars,
        x_obs=arms[0] if settings.has_two_arms else None,
        x_int=arms[-1],
        times=timelines.times.values,
        driven=Ragged(np.empty(0, np.int64), np.zeros(count, np.int64)),
        doses=np.empty(0),
        types=settings.types,
        queries=None,
    )
    if interventions:
        slab = _with_interventions(slab, interventions, timelines, has_int)
    if queries:
        slab = _with_queries(slab, queries, timelines, has_obs, has_int)
    return Grid(slab, has_arm.T)


def _moments(episodes: Array, times: Array) -> Array:
    """Pack (episode, time) pairs into complex numbers, which NumPy sorts and searches as pairs."""
    moments = episodes.astype(np.complex128)
    moments.imag = times
    return moments


def _arms(
    settings: ChunkSettings, files: Sequence[ObservedValues], n_vars: Array
) -> tuple[Timelines, Array]:
    """Return each episode's times, and the values in the shape (arms, rows, variables)."""
    given = [rows["time"] for rows, *_ in files]
    for (rows, *_), own in zip(files, given, strict=True):
        rows.refuse(~np.isfinite(own), "a row has no time")
    is_float32 = given[0].dtype == np.float32
    episodes = np.concatenate([rows.episode for rows, *_ in files])
    # With `return_index` NumPy uses a merge sort, which is quick on rows that are in order.
    moments, _, positions = np.unique(_moments(episodes, np.concatenate(given)), True, True)
    exact = Timelines(moments, len(n_vars), is_float32)
    _check_size(files, exact.times.sizes, n_vars)
    n_arms = 1 + settings.has_two_arms

    def cells_at(positions: Array, n_rows: int) -> list[Array]:
        by_file = np.split(positions, np.cumsum([len(times) for times in given])[:-1])
        cells = []
        for (rows, variables, *_), own in zip(files, by_file, strict=True):
            arm = rows["regime"].astype(np.int64) * (n_arms - 1)
            cells.append((arm * n_rows + own)[:, None] * settings.width + variables)
        return cells

    # 0.1 * 3 and 0.3 are one time, unless that would put two values in one cell.
    times = exact.times
    span = times.values[times.offsets[1:] - 1] - times.values[times.starts]
    slack = ROUNDING * span / np.maximum(times.sizes - 1, 1)
    is_new = (times.places == 0) | (np.diff(times.values, prepend=0) > times.each(slack))
    timelines = exact
    if not is_new.all():
        merged = cells_at((is_new.cumsum() - 1)[positions], len(moments))
        for (rows, *_), has_both in zip(files, _conflicts(files, merged), strict=True):
            is_new |= np.isin(exact.episode, rows.episode[has_both.any(axis=1)])
        timelines = Timelines(moments[is_new], len(n_vars), is_float32)
        positions = (is_new.cumsum() - 1)[positions]

    arms: Array = np.full((n_arms, len(timelines.episode), settings.width), np.nan, settings.dtype)
    cells = cells_at(positions, len(timelines.episode))
    hint = "; float32 may have rounded two times to the same value" if is_float32 else ""
    for file, own, is_conflict in zip(files, cells, _conflicts(files, cells), strict=True):
        if is_conflict.any():
            row, column = map(int, np.argwhere(is_conflict)[0])
            cause = f"duplicate cell: {file.describe(row, column)}{hint}; {settings.advice}"
            file.rows.refuse(np.arange(len(own)) == row, cause)
        is_filled = file.is_filled
        arms.ravel()[own[is_filled]] = file.values[is_filled]
    return timelines, arms


def _conflicts(files: Sequence[ObservedValues], cells: Sequence[Array]) -> list[Array]:
    """Flag each value whose cell an earlier row has filled already.

    Wide rows may share a time, as a dose and a sample do, if they agree wherever both have a value.
    """
    repeats = _repeats(cells)
    if not any(file.columns for file in files) or not any(own.any() for own in repeats):
        return repeats
    filled = np.flatnonzero(np.concatenate([file.is_filled.ravel() for file in files]))
    keys = np.concatenate([own.ravel() for own in cells])
    values = np.concatenate([file.values.ravel() for file in files])[filled]
    is_wide = np.concatenate([np.full(file.values.size, bool(file.columns)) for file in files])
    _, firsts, groups = np.unique(keys[filled], return_index=True, return_inverse=True)
    first = firsts[groups]
    agrees = (values == values[first]) & is_wide[filled]
    is_conflict = np.zeros(len(keys), bool)
    is_conflict[filled] = (first != np.arange(len(filled))) & ~agrees
    return _split_like(is_conflict, cells)


def _check_size(files: Sequence[ObservedValues], length: Array, n_vars: Array) -> None:
    n_values = sum(
        np.bincount(rows.episode, minlength=len(length)) * values.shape[1]
        for rows, _, values, _ in files
    )
    is_over = length * n_vars > np.minimum(MAX_CELLS, MAX_CELLS_PER_ROW * n_values)
    first = int(is_over.argmax())
    for rows, *_ in files:
        rows.refuse(
            is_over[first] & (rows.episode == first),
            f"{length[first]:,} times x {n_vars[first]:,} variables is over the limit of "
            f"{MAX_CELLS:,} cells, or of {MAX_CELLS_PER_ROW} cells for each value given",
        )


def _repeats(keys: Sequence[Array]) -> list[Array]:
    """Flag each key that equals an earlier one. The keys must be small integers."""
    flat = np.concatenate([own.ravel() for own in keys])
    is_repeat = np.full(len(flat), np.bincount(flat).max(initial=0) > 1)
    if is_repeat.any():
        is_repeat[np.unique(flat, return_index=True)[1]] = False
    return _split_like(is_repeat, keys)


def _split_like(flat: Array, arrays: Sequence[Array]) -> list[Array]:
    pieces = np.split(flat, np.cumsum([own.size for own in arrays])[:-1])
    return [piece.reshape(own.shape) for piece, own in zip(pieces, arrays, strict=True)]


def _cells(rows: TableRows, positions: Array, slab: Slab) -> Array:
    def unknown(row: int) -> str:
        var = rows.cell("var", row)
        return "a row has no var" if var is None else f"has no variable {var!r}"

    variables = rows[VAR_NUMBER]
    rows.refuse((variables < 0) | (variables >= slab.n_vars[rows.episode]), unknown)
    cells: Array = positions * slab.width + variables
    return cells


def _with_interventions(slab: Slab, rows: TableRows, timelines: Timelines, has_int: Array) -> Slab:
    windows = _windows(rows, timelines)
    rows = rows.take(windows.rows)  # one for each driven cell
    cells = _cells(rows, windows.values, slab)
    rows.refuse(_repeats([cells])[0], "duplicate cell: a variable is driven twice at one time")
    cause = "has an intervention, but its observations have no 'int' arm"
    rows.refuse(~has_int[rows.episode], cause)
    order = cells.argsort()
    rows, cells = rows.take(order), cells[order]
    types, given = _types(rows, slab.types), rows["value"]
    rows.refuse(np.isinf(given), "its value is infinite")
    is_soft = pc.equal(types, "soft").fill_null(False).to_numpy(zero_copy_only=False)
    is_given = ~np.isnan(given) | is_soft[rows.episode]
    doses = np.where(is_given, given, slab.arms[-1].ravel()[cells])
    driven = Ragged(cells, np.bincount(rows.episode, minlength=len(slab)))
    return replace(slab, driven=driven, doses=doses, types=types)


def _windows(rows: TableRows, timelines: Timelines) -> Ragged:
    """Return the positions that each row drives: one time, a window, or none if it never starts."""
    headers = set(rows.table.columns)
    if not headers & {"start", "end"}:
        return Ragged(timelines.positions(rows), np.ones(len(rows.episode), np.int64))
    # If the table has an unknown column, a missing `end` is an error, since that column may be the
    # end under another name.
    if "start" not in headers or not ("end" in headers or headers <= WINDOW_COLUMNS):
        raise rows.table.fault(
            "a window needs the columns start and end; an empty end is the last time"
        )
    start, end = timelines.snapped(rows, "start"), timelines.snapped(rows, "end")
    is_single = ~np.isnan(rows["time"]) | ~np.isnan(rows["step"])
    rows.refuse(is_single & ~np.isnan(start), "a row has a start, and a time or step too; give one")
    earliest = timelines.times.values[timelines.times.starts[rows.episode]]
    latest = timelines.times.values[timelines.times.offsets[rows.episode + 1] - 1]
    rows.refuse(
        start < earliest,
        lambda row: (
            f"start {start[row]} is before its first time, {earliest[row]}, which could mean "
            "always treated or never; for always, give that first time, and for never, leave "
            "start empty"
        ),
    )
    begins = start <= latest
    first = timelines.find(rows, start)
    past_the_end = timelines.find(rows, np.where(np.isnan(end), np.inf, end), after=True)
    sizes = begins * (past_the_end - first)
    rows.refuse(begins & (sizes < 1), "has no observations between an intervention's start and end")
    first[is_single], sizes[is_single] = timelines.positions(rows.take(is_single)), 1
    return spans(first, sizes)


def _types(rows: TableRows, stated: pa.Array) -> pa.Array:
    """Return each episode's intervention type from its rows, or else from the table of episodes."""
    if "type" not in rows.frame:
        return stated
    words = rows.frame["type"].cast(pl.String).str.to_lowercase().replace("", None)
    rows = rows.take(words.is_not_null().to_numpy()[rows.source])
    numbers = words.replace_strict(TYPES, range(len(TYPES)), default=-1).to_numpy()[rows.source]
    own = np.full(len(stated), -1)
    own[rows.episode[::-1]] = numbers[::-1]  # The first row of each episode wins.
    rows.refuse(
        (numbers < 0) | (numbers != own[rows.episode]),
        lambda row: f"needs one type of {', '.join(TYPES)}, not {rows.cell('type', row)!r}",
    )
    types = pa.array(TYPES).take(pa.array(own, mask=own < 0))
    differs = pc.not_equal(types, stated).fill_null(False).to_numpy(zero_copy_only=False)
    rows.refuse(differs[rows.episode], "its type differs from its intervention_type in episodes")
    return pc.coalesce(types, stated)


def _with_queries(
    slab: Slab, rows: TableRows, timelines: Timelines, has_obs: Array, has_int: Array
) -> Slab:
    cells = _cells(rows, timelines.positions(rows), slab)
    numbers = rows["query"]
    is_numbered = np.isin(rows.episode, rows.episode[~np.isnan(numbers)])
    keys = _moments(rows.episode, np.where(is_numbered, np.nan_to_num(numbers, nan=np.inf), cells))
    order = keys.argsort(kind="stable")
    rows, cells, keys = rows.take(order), cells[order], keys[order]
    rows.refuse(np.diff(keys, prepend=-1) == 0, "has the same query twice")
    y_true, y_obs = rows["y_true"], rows["y_obs"]
    rows.refuse(np.isinf(y_obs), "its y_obs is infinite")
    has_both = (has_obs & has_int)[rows.episode]
    rows.refuse(~np.isnan(y_obs) & ~has_both, "y_obs needs an episode with both arms")
    # An answer must equal its arm's value. If the observations lack that value, it is filled in.
    in_int = has_int[rows.episode]
    for arm, is_own in ((slab.history, ~in_int), (slab.arms[-1], in_int)):
        is_given = is_own & ~np.isnan(y_true)
        is_new = is_given & np.isnan(arm.ravel()[cells])
        arm.ravel()[cells[is_new]] = y_true[is_new]
        is_other = is_given & ~np.isclose(y_true, arm.ravel()[cells], rtol=5e-7, atol=0)
        cause = "y_true is not the observations' value there; correct one, or drop y_true"
        rows.refuse(is_other, cause)
    queries = Ragged(cells, np.bincount(rows.episode, minlength=len(slab)))
    clean_y_obs = y_obs if "y_obs" in rows.frame else None
    return replace(slab, queries=queries, y_true=y_true, y_obs=clean_y_obs)
