"""Some rows of a `Results`, as the arrays that metrics read."""

from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from dotime.core.ragged import Array


class ScoredRows:
    """Gives a column of the queries, or of their episodes, with an entry for each chosen row.

    `positions` are rows of `queries`, in order. `scored` says which of them count: the others
    are there for their episode's stage errors.
    """

    def __init__(
        self,
        queries: pl.DataFrame,
        episodes: pl.DataFrame,
        positions: Array,
        scored: Array,
        stages: list[str],
    ) -> None:
        self.queries, self.episodes, self.stages = queries, episodes, stages
        self.scored, self._positions = scored, pl.Series(positions, dtype=pl.get_index_type())
        self.episode_positions = episodes["episode"].to_numpy().searchsorted(self["episode"])

    def __contains__(self, name: str) -> bool:
        return name in self.queries or name in self.episodes

    def __getitem__(self, name: str) -> Array:
        """A null number is NaN."""
        return self._column(name).to_numpy()

    def flags(self, name: str) -> Any:
        """False where null, and everywhere in results from before the column existed."""
        return self._column(name).fill_null(False).to_numpy() if name in self else np.False_

    @cached_property
    def starts_episode(self) -> Array:
        starts: Array = np.diff(self.episode_positions, prepend=-1) > 0
        return starts

    def episode_means(self, values: Array, counted: Array) -> Array:
        """For each row, the mean of the counted values in its episode."""
        episode = self.starts_episode.cumsum() - 1
        means = np.bincount(episode, np.where(counted, values, 0)) / np.bincount(episode, counted)
        found: Array = means[episode]
        return found

    def _column(self, name: str) -> pl.Series:
        if name not in self.queries:
            return self.episodes[name].gather(self.episode_positions)
        is_all = len(self._positions) == len(self.queries)
        return self.queries[name] if is_all else self.queries[name].gather(self._positions)
