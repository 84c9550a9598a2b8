"""Decides what a model may see. Problems, batches, features and frames are all built from this.

A model sees the observed cells before the onset, the drivers at all times, the intervention, the
queries and the static attributes. If an episode has only one arm, all of these end at the last
query, because a later dose may have reacted to the answer. `with_inputs` can also drop the start of
the history.
"""

from functools import cached_property
from typing import Any

import numpy as np
from pydantic_core import from_json

from dotime.core.input_limits import NO_LIMITS, InputLimits
from dotime.core.ragged import Array, Ragged, flags, in_bands, padded, padded_lists
from dotime.inputs.treatments import Treatments
from dotime.store.chunk import Chunk
from dotime.store.index import history_rows

Inputs = dict[str, Any]


class Shown:
    """What a model may see of a chunk. No value depends on an answer or on a withheld cell.

    Each episode's stored rows from `first_step` up to `end` are shown, and all other steps here
    count from `first_step`. Arrays of cells have the shape (episodes, rows, variables), and are
    padded with zeros. `uncut` keeps the rows after the last query. It is for plots, and must not be
    used for models.
    """

    def __init__(
        self,
        chunk: Chunk,
        observed_future: bool = False,
        limits: InputLimits = NO_LIMITS,
        *,
        uncut: bool = False,
    ) -> None:
        rows = chunk.rows
        self.chunk, self.observed_future, self.limits = chunk, observed_future, limits
        history_end = history_rows(rows)
        n_history = history_end if limits.history is None else limits.history
        self.first_step: Array = (history_end - n_history).clip(min=0)
        self.onset: Array = history_end - self.first_step

        # Where only x_int was run, the history comes from it, and there is no observational future.
        self._is_plan = rows.absent_arm == "obs"
        has_one_arm = self._is_plan | (rows.absent_arm == "int")
        self.ends_at_query: Array = has_one_arm & (rows.query_step.sizes > 0) & (not uncut)
        after_queries = history_end.copy()
        np.maximum.at(after_queries, rows.query_step.rows, rows.query_step.values + 1)
        self.end: Array = np.where(self.ends_at_query, after_queries, rows.length)
        self.length: Array = self.end - self.first_step
        self.shape = (len(chunk), int(self.length.max(initial=1)), int(rows.n_vars.max()))

        self.drivers = flags(rows.drivers, self.shape[2])
        self.hidden = hidden_in_x_obs(chunk)
        self.exists: Array = (np.arange(self.shape[2]) < rows.n_vars[:, None]) & ~self.hidden
        shows_all = observed_future & ~self._is_plan
        self.has_future: Array = self.drivers | shows_all[:, None]
        self.x_obs, self.obs_mask = self._cells()

    def inputs(self) -> Inputs:
        """Return the entries of a batch that a model may see."""
        rows = self.chunk.rows
        return {
            "id": rows.episode.copy(),
            "x_obs": self.x_obs,
            "obs_mask": self.obs_mask,
            "times": self.times,
            "length": self.length,
            "n_vars": rows.n_vars.copy(),
            "onset": self.onset,
            "first_step": self.first_step,
            "drivers": self.drivers,
            **self.treatments.inputs(self.shape, self.chunk.dtype),
            **query_inputs(rows.query_var, self.query_steps),
            "structure": self.structures,
            "static": static_inputs(static_values(self.chunk)),
        }

    def arm(self, column: str) -> Array:
        """Return a copy of "x_obs" or "x_int" for the shown rows, including withheld cells."""
        stacked, first = self.chunk.stacked(column), self.first_step[0]
        if stacked is None or (self.first_step != first).any() or self.length.min() < self.shape[1]:
            return padded(self._cut(self.chunk.grids(column)), self.shape, self.chunk.dtype)
        return stacked[:, first : self.end[0]].copy()

    def _cut(self, arrays: list[Array]) -> list[Array]:
        """Cut each episode's array to the rows that are shown."""
        if (self.length == self.chunk.rows.length).all():
            return arrays
        bounds = zip(arrays, self.first_step.tolist(), self.end.tolist(), strict=True)
        return [array[first:end] for array, first, end in bounds]

    @cached_property
    def clocks(self) -> list[Array]:
        """Return each episode's stored times, which are empty if its time is just the step."""
        return self.chunk.clocks()

    @cached_property
    def times(self) -> Array:
        """Return each shown row's stored time, or else its step number before any cut."""
        rows = np.arange(self.shape[1], dtype=np.float64)
        times: Array = (self.first_step[:, None] + rows) * (rows < self.length[:, None])
        if self.chunk.may_have("obs_times"):
            for own, clock in zip(times, self._cut(self.clocks), strict=True):
                own[: len(clock)] = clock
        return times

    @cached_property
    def treatments(self) -> Treatments:
        stored = Treatments.stored(self.chunk.rows)
        if self.first_step.any() or self.ends_at_query.any():
            return stored.between(self.first_step, self.end, restate=self.ends_at_query)
        return stored

    @cached_property
    def query_steps(self) -> Ragged:
        """Return each query's row among the shown rows.

        A query in the dropped part of the history points at row 0. Scoring excludes such queries.
        """
        steps = self.chunk.rows.query_step
        shifted: Ragged = steps.like((steps.values - steps.each(self.first_step)).clip(min=0))
        return shifted

    @cached_property
    def structures(self) -> list[str | None]:
        stored: list[str | None] = self.chunk.rows.structure.tolist()
        return stored if self.limits.graph else [None] * len(stored)

    def _cells(self) -> tuple[Array, Array]:
        """Return the shown values, with 0 in all other cells, and the mask of shown cells."""
        x_obs, is_observed = self._observations()
        history = (self.onset, self.exists)
        future = (self.length, self.exists & self.has_future)
        is_shown = in_bands(self.shape[1], history, future) & is_observed
        x_obs = np.where(is_shown, x_obs, 0)
        # A diverged run's zeros are not observations. Only the shown cells are tested, since the
        # mask would otherwise reveal something about the withheld ones.
        diverged = np.flatnonzero(self.chunk.rows.diverged)
        is_shown[diverged[~x_obs[diverged].any(axis=(1, 2))]] = False
        return x_obs, is_shown

    def _observations(self) -> tuple[Array, Array]:
        """Return the arm that holds the history, and a mask of its observed cells."""
        chunk, rows = self.chunk, self.chunk.rows
        values = self.arm("x_int" if self._is_plan.all() else "x_obs")
        if self._is_plan.any() and not self._is_plan.all():
            values[self._is_plan] = self.arm("x_int")[self._is_plan]

        is_observed = np.isfinite(values)
        if chunk.may_have("obs_mask"):
            for own, mask in zip(is_observed, self._cut(chunk.grids("obs_mask")), strict=True):
                own[: len(mask), : mask.shape[1]] &= mask.view(bool)

        # The history's last row is the state just before the intervention, which no arm holds.
        has_state = (rows.state_at_onset.sizes > 0) & (self.onset > 0) & (not self.observed_future)
        for slot in np.flatnonzero(has_state).tolist():
            last_row = slot, self.onset[slot] - 1, slice(rows.n_vars[slot])
            values[last_row] = rows.state_at_onset[slot]
            is_observed[last_row] = np.isfinite(values[last_row])
        return values, is_observed


def hidden_in_x_obs(chunk: Chunk) -> Array:
    """Flag the variables that are hidden in x_obs, in the shape (episodes, variables).

    If a suite was opened without repairs, its x_obs may still show a variable that is meant to be
    hidden. Such a variable is not flagged.
    """
    rows = chunk.rows
    return flags(rows.hidden.keep(rows.obs_blank.contains(rows.hidden)), int(rows.n_vars.max()))


def static_values(chunk: Chunk) -> list[dict[str, Any]]:
    """Return each episode's static attributes. Its other attributes are withheld."""
    if not len(chunk.rows.static.values):
        return [{} for _ in range(len(chunk))]
    attributes = (from_json(text or "{}") for text in chunk.rows.attributes)
    declared = zip(chunk.rows.static.tuples(), attributes, strict=True)
    return [{name: own.get(name) for name in names} for names, own in declared]


def static_inputs(episodes: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a column for each attribute: an array for numbers and booleans, a list for text."""
    names = dict.fromkeys(name for own in episodes for name in own)
    columns = {name: [own.get(name) for own in episodes] for name in names}
    return {
        name: column if any(isinstance(value, str) for value in column) else np.array(column, float)
        for name, column in columns.items()
    }


def query_inputs(variables: Ragged, steps: Ragged) -> Inputs:
    return {
        "query_target": padded_lists(variables),
        "query_time_idx": padded_lists(steps),
        "n_queries": variables.sizes,
    }
