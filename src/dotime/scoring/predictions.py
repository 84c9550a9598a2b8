"""This module checks a model's answers one episode at a time, and gathers them in arrays."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dotime.core.numbers import one_per_query
from dotime.core.ragged import Floats
from dotime.errors import ModelError

Levels = tuple[float, ...]  # sorted quantile levels; empty for point predictions
NOT_FINITE = "a prediction is not finite"


class EpisodePrediction(NamedTuple):
    """A model's answers for one episode, as a worker returns them and a checkpoint saves them."""

    episode: int
    levels: Levels
    values: Floats | None  # (levels or 1, queries); None if the model failed
    obs_values: Floats | None  # (queries,), without the intervention; None if failed or not asked
    stage_errors: dict[str, float | None]
    error: str | None
    seconds: float


class Predictions:
    """The answers to all the queries of some episodes, in order. NaN marks a missing answer."""

    def __init__(self, episodes: NDArray[Any], n_queries: NDArray[Any], both_arms: bool) -> None:
        self.episodes, self.n_queries = episodes, n_queries
        self._offsets = np.concatenate([[0], np.cumsum(n_queries)])
        self._positions = np.zeros(episodes.max(initial=0) + 1, np.int64)  # by id
        self._positions[episodes] = np.arange(len(episodes))
        self.is_done = np.zeros(len(episodes), bool)
        self.levels: Levels = ()
        self.values = np.full((1, self._offsets[-1]), np.nan)
        self.obs_values = self.values[0].copy() if both_arms else None
        self.stage_errors: dict[str, Floats] = {}  # each has an entry for each episode
        self.errors: dict[int, str] = {}  # by the episode's position
        self.seconds = 0.0
        self._first_answered: int | None = None

    def add(self, found: EpisodePrediction) -> None:
        position, own = self.place(found.episode)
        if found.values is not None and found.values.size:
            if self._first_answered is None or found.levels != self.levels:
                self._settle_levels(found)
            self.values[:, own] = found.values
        if found.obs_values is not None and self.obs_values is not None:
            self.obs_values[own] = found.obs_values
        if found.stage_errors:
            self.add_stage_errors(position, found.stage_errors)
        if found.error is not None:
            self.errors[position] = found.error
        self.is_done[position] = True
        self.seconds += found.seconds

    def add_stage_errors(self, position: int, errors: Mapping[str, float | None]) -> None:
        for name, error in errors.items():
            if name not in self.stage_errors:
                self.stage_errors[name] = np.full(len(self.episodes), np.nan)
            self.stage_errors[name][position] = error

    def place(self, episode: int) -> tuple[int, slice]:
        """Return an episode's position, and the slice that holds its queries."""
        position, offsets = self._positions.item(episode), self._offsets
        return position, slice(offsets.item(position), offsets.item(position + 1))

    def _settle_levels(self, found: EpisodePrediction) -> None:
        if self._first_answered is None:
            self._first_answered, self.levels = found.episode, found.levels
            if len(found.levels) > 1:
                self.values = self.values.repeat(len(found.levels), axis=0)
        else:
            first, other = (list(levels) or "none" for levels in (self.levels, found.levels))
            raise ModelError(
                f"the model's quantile levels are inconsistent: {first} for episode "
                f"{self._first_answered}, and {other} for episode {found.episode}"
            )


def checked_answer(
    answer: Any, n_queries: int, padded_size: int | None = None
) -> tuple[Levels, Floats]:
    """Return an answer's levels and a copy of its values. Raise ValueError if it is not valid.

    With `padded_size` the answer has that many numbers, of which the first `n_queries` count.
    """
    if type(answer) in (np.ndarray, list):  # a fast path for the usual answer
        plain = np.array(answer, ndmin=2)
        is_plain = plain.shape == (1, n_queries) and plain.dtype.kind == "f"
        if is_plain and math.isfinite(sum(plain.tolist()[0])):
            return (), plain.astype(np.float64, copy=False)
    if answer is None:
        raise ValueError("it returned None")
    levels: Levels = ()
    arrays = [answer]
    if isinstance(answer, Mapping):
        levels = checked_levels(answer)
        arrays = [answer[level] for level in sorted(answer)]
    size = padded_size or n_queries
    values = np.array([one_per_query(array, size)[:n_queries] for array in arrays])
    if not np.isfinite(values).all():
        raise ValueError(NOT_FINITE)
    if levels and crossing(values).any():
        raise ValueError(f"the quantiles cross at query {crossing(values).argmax()}")
    return levels, values


def checked_levels(given: Iterable[Any]) -> Levels:
    """Check quantile levels, sort them, and round them so that float32 and float64 agree."""
    given = list(given)
    for level in given:
        if not isinstance(level, Real) or not 0 < float(level) < 1:
            raise ValueError(f"a quantile level must be a number between 0 and 1, not {level!r}")
    levels = tuple(sorted(round(float(level), 6) for level in given))
    if len(set(levels)) < len(levels):
        raise ValueError(f"the quantile levels {list(levels)} contain a duplicate")
    if 0.5 not in levels:
        raise ValueError(f"the quantile levels {list(levels)} lack 0.5, the point prediction")
    return levels


def crossing(values: Floats) -> NDArray[np.bool_]:
    """Return, for each query, whether a higher quantile level has a lower value."""
    crossed: NDArray[np.bool_] = np.any(values[1:] < values[:-1], axis=0)
    return crossed


def median(levels: Levels, values: Floats) -> Floats:
    point: Floats = values[levels.index(0.5) if levels else 0]
    return point


def quantile_column(level: float) -> str:
    return f"quantile_{level}"
