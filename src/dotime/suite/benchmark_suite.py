"""A lazy sequence of episodes."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import numpy as np

from dotime.core.episode import Episode
from dotime.core.numbers import generator
from dotime.core.tensors import torch, with_tensors
from dotime.errors import NotFoundError, UsageError, first_few, unknown
from dotime.files import StrPath
from dotime.inputs.batches import collate
from dotime.published.registry import SuiteMetadata
from dotime.store.arrays import EpisodeReader, read_index
from dotime.store.forks import require_polars
from dotime.views.source import Source

if TYPE_CHECKING:
    import polars as pl

    from dotime.views.query import Params, Tables

NO_STRUCTURE = "_all"


class BenchmarkSuite:
    """Episodes that are read only when touched. A selection is a suite too, and copies nothing.

    It pickles as a reference to its folder, so it is cheap to hand to workers.
    """

    source: Source
    format: str = "numpy"

    def __init__(self, meta: SuiteMetadata, episodes: Iterable[Episode]) -> None:
        """A suite of your own episodes. It lasts as long as this process, unless you save it."""
        from dotime.suite.saving import store_episodes

        self.source, self.meta = Source.whole(store_episodes(meta, episodes)), meta

    @classmethod
    def over(cls, source: Source, format: str = "numpy") -> Self:
        suite = cls.__new__(cls)
        suite.source, suite.format = source, format
        return suite

    def __reduce__(self) -> tuple[Any, ...]:
        return self.over, (self.source, self.format)

    @cached_property
    def meta(self) -> SuiteMetadata:
        return self.source.stored.meta

    @property
    def path(self) -> Path:
        return self.source.stored.folder

    @property
    def ids(self) -> Sequence[int]:
        """The `episode` key of each episode, in this suite's order."""
        return self.source.episodes

    def __len__(self) -> int:
        return len(self.source.episodes)

    def __iter__(self) -> Iterator[Episode]:
        return map(self._episode, self.source.episodes)

    @overload
    def __getitem__(self, key: int | str) -> Episode: ...
    @overload
    def __getitem__(self, key: slice) -> Self: ...
    def __getitem__(self, key: int | str | slice) -> Episode | Self:
        """An episode by position or name, or a slice of the suite."""
        if isinstance(key, slice):
            return self._subset(self.ids[key])
        if isinstance(key, str):
            return self._episode(self._id_of(key))
        try:
            episode = self.source.episodes[key]
        except IndexError:
            raise IndexError(f"position {key} is outside a suite of {len(self)} episodes") from None
        except TypeError:
            raise TypeError(
                "index a suite by position, name or slice; for several, use take()"
            ) from None
        return self._episode(episode)

    def __repr__(self) -> str:
        total = self.source.stored.starts[-1]
        count = f"{len(self):,}" + (f" of {total:,}" if len(self) < total else "")
        kind = self.source.stored.dtype + (" tensors" if self.format == "torch" else "")
        return f"BenchmarkSuite({self.meta.name}@{self.meta.version}, {count} episodes, {kind})"

    def where(self, condition: "pl.Expr | str", params: "Params" = None) -> Self:
        """The episodes whose row in the `episodes` view meets a Polars or SQL condition."""
        if isinstance(condition, str):
            matches = self.query(f"SELECT episode FROM episodes WHERE {condition}", params)
        else:
            from polars.exceptions import PolarsError

            try:
                matches = self.scan("episodes").filter(condition).select("episode").collect()
            except PolarsError as error:
                raise UsageError(str(error).partition("\n\n")[0]) from None
        kept = set(matches["episode"].to_list())
        return self._subset([episode for episode in self.ids if episode in kept])

    def take(self, episodes: "Iterable[int | str] | pl.DataFrame | pl.LazyFrame") -> Self:
        """The episodes with these ids or names, or those of a frame's `episode` column.

        They keep the order given, and each is taken once.
        """
        keys: Any = self._ids_in(episodes) if hasattr(episodes, "collect_schema") else episodes
        ids = [self._id_of(key) for key in keys]
        present = self.ids if isinstance(self.ids, range) else set(self.ids)
        if strays := [episode for episode in ids if episode not in present]:
            raise NotFoundError(f"{self!r} has no episode {first_few(strays)}")
        return self._subset(list(dict.fromkeys(ids)))

    def filter(self, structure: str) -> Self:
        """The episodes of one structure; none, if it does not occur."""
        return self._subset(self._groups("structure").get(structure, []))

    def by_structure(self) -> Iterator[tuple[str, Self]]:
        """Each structure's name and episodes. Those without one come under "_all"."""
        groups = self._groups("structure")
        return ((name, self._subset(groups[name])) for name in sorted(groups))

    def sample(self, n: int, *, seed: int | None = 0) -> Self:
        """`n` episodes at random, in this suite's order."""
        if not 0 <= n <= len(self):
            raise UsageError(f"cannot sample {n} of {len(self)} episodes")
        positions = generator(seed).choice(len(self), n, replace=False)
        return self._subset([self.ids[position] for position in sorted(positions.tolist())])

    def split(self, fraction: float, *, seed: int | None = 0) -> tuple[Self, Self]:
        """Two suites that share no unit, the first with `fraction` of the units."""
        units = self._groups("unit")
        if not 0 < fraction < 1 or len(units) < 2:
            raise UsageError(
                f"a split needs a fraction between 0 and 1 and two units or more, "
                f"not {fraction} and {len(units)}"
            )
        names = sorted(units)
        count = min(max(round(fraction * len(names)), 1), len(names) - 1)
        chosen = generator(seed).permutation(len(names))[:count]
        first = {episode for unit in chosen for episode in units[names[unit]]}
        return (
            self._subset([episode for episode in self.ids if episode in first]),
            self._subset([episode for episode in self.ids if episode not in first]),
        )

    def query(
        self, sql: str, params: "Params" = None, *, tables: "Tables" = None
    ) -> "pl.DataFrame":
        """`dotime.query` over these episodes alone."""
        from dotime.views.query import run_query

        return run_query([self.source], sql, params, tables)

    def scan(self, view: str = "observations") -> "pl.LazyFrame":
        """A view as a LazyFrame, with the rows that SQL gives."""
        from dotime.views.scans import scan

        require_polars("a scan, or a Polars condition,")
        return scan(self.source, view)

    def batches(
        self,
        size: int,
        *,
        shuffle: bool = False,
        seed: int | None = 0,
        drop_last: bool = False,
        observed_future: bool = False,
    ) -> Iterator[dict[str, Any]]:
        """Padded arrays with masks, `size` episodes at a time; see `dotime.collate`."""
        if size < 1:
            raise UsageError(f"the batch size must be at least 1, not {size}")
        order = generator(seed).permutation(self.ids).tolist() if shuffle else self.ids
        starts = range(0, len(order) - (size - 1 if drop_last else 0), size)
        return (
            collate([*map(self._episode, order[start : start + size])], observed_future)
            for start in starts
        )

    def with_format(self, format: Literal["numpy", "torch"]) -> Self:
        """The same episodes, with NumPy arrays or torch Tensors as their fields."""
        if format not in ("numpy", "torch"):
            raise unknown("format", format, ["numpy", "torch"])
        if format == "torch":
            torch()
        suite = self._subset(self.ids)
        suite.format = format
        return suite

    def save(
        self,
        path: StrPath,
        *,
        name: str | None = None,
        version: str | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Write these episodes as a suite folder at `path`, and return that suite."""
        from dotime.suite.saving import save_copy

        episodes = map(self._reader.__getitem__, self.ids)
        saved = save_copy(self.source.stored, episodes, Path(path), name, version, overwrite)
        return self.over(Source.whole(saved), self.format)

    @cached_property
    def _reader(self) -> EpisodeReader:
        return EpisodeReader(self.source.stored)

    def _episode(self, episode: int) -> Episode:
        found = self._reader[episode]
        return found if self.format == "numpy" else with_tensors(found)

    def _subset(self, ids: Sequence[int]) -> Self:
        if isinstance(ids, list) and ids and ids == list(run := range(ids[0], ids[0] + len(ids))):
            ids = run
        suite = self.over(replace(self.source, episodes=ids), self.format)
        suite.meta, suite._reader = self.meta, self._reader
        return suite

    def _groups(self, column: str) -> dict[str, list[int]]:
        # Without Polars, so that it works in a forked worker.
        labels = read_index(self.source.stored, [column])[column].to_pylist()
        groups: dict[str, list[int]] = {}
        for episode in self.ids:
            groups.setdefault(labels[episode] or NO_STRUCTURE, []).append(episode)
        return groups

    @cached_property
    def _named(self) -> dict[str, list[int]]:
        return {name: ids for name, ids in self._groups("name").items() if name != NO_STRUCTURE}

    def _id_of(self, name: Any) -> int:
        if isinstance(name, bool | np.bool_):
            raise UsageError("take() wants ids or names, not a mask; select with where()")
        if not isinstance(name, str):
            return operator.index(name)
        if name not in self._named:
            raise unknown("episode name", name, self._named)
        if len(ids := self._named[name]) > 1:
            raise UsageError(f"the episodes {first_few(ids)} are all named {name!r}")
        return ids[0]

    def _ids_in(self, frame: Any) -> Iterable[Any]:
        require_polars("taking a frame's episodes")
        if "episode" not in frame.collect_schema():
            raise UsageError("the frame has no `episode` column")
        rows = self.source.own_rows(frame.lazy())
        ids: list[Any] = (
            rows.select("episode").unique(maintain_order=True).collect()["episode"].to_list()
        )
        return ids
