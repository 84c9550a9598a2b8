"""A selection of a suite's episodes, which is what the views and the readers work on."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from dotime.core.input_limits import InputLimits
from dotime.errors import UsageError, first_few
from dotime.format.view_columns import VIEW_COLUMNS
from dotime.store.admission import OpenedSuite

if TYPE_CHECKING:
    import polars as pl

    from dotime.store.query_override import QueryOverride

VIEWS = tuple(VIEW_COLUMNS)


@dataclass(frozen=True)
class Selection:
    """Some episodes of an opened suite. A BenchmarkSuite holds one as its `source` of rows."""

    label: str  # the `suite` column
    stored: OpenedSuite
    episodes: Sequence[int]  # distinct, in any order
    override: "QueryOverride | None" = None  # asked instead of the stored queries
    # What a model is shown. Views, scales and the score's baselines do not depend on these.
    history: int | None = None  # only this many last rows of history, or all of them
    graph: bool = True  # the graph and the structure's name

    @classmethod
    def whole(cls, stored: OpenedSuite) -> Self:
        limits = InputLimits(**stored.manifest.dotime.get("inputs") or {})  # as it was saved
        episodes = range(stored.starts[-1])
        return cls(
            stored.manifest.name, stored, episodes, history=limits.history, graph=limits.graph
        )

    @property
    def limits(self) -> InputLimits:
        return InputLimits(self.history, self.graph)

    def current(self) -> Self:
        """Return this selection, after checking that the suite's files have not changed."""
        return self._over(self.stored.current())

    def _over(self, stored: OpenedSuite) -> Self:
        return self if stored is self.stored else replace(self, stored=stored)

    @property
    def index(self) -> Path:
        return self.override.index_for(self.stored) if self.override else self.stored.index

    @property
    def key(self) -> str:
        """The cache key of the index, and of the views that are made from it."""
        return f"{self.stored.key}-{self.override.key}" if self.override else self.stored.key

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The lowest and the highest episode."""
        episodes = self.episodes
        if not episodes:
            return 0, -1
        ends = (episodes[0], episodes[-1]) if isinstance(episodes, range) else episodes
        return min(ends), max(ends)

    @property
    def has_gaps(self) -> bool:
        lowest, highest = self.bounds
        return highest - lowest + 1 > len(self.episodes)

    @cached_property
    def shards(self) -> list[int]:
        """The shards that hold these episodes, in order."""
        shard_of, (lowest, highest) = self.stored.shard_of, self.bounds
        if self.has_gaps or not self.episodes:
            return sorted(set(map(shard_of, self.episodes)))
        return [n for n in range(shard_of(lowest), shard_of(highest) + 1) if self.stored.counts[n]]

    @property
    def has_whole_shards(self) -> bool:
        """Whether these are all the episodes of their shards, so that no row needs filtering."""
        return len(self.episodes) == sum(self.stored.counts[shard] for shard in self.shards)

    def own_rows(self, frame: "pl.LazyFrame") -> "pl.LazyFrame":
        """Keep only this suite's rows if there is a `suite` column, as ids repeat across suites."""
        import polars as pl

        if "suite" not in frame.collect_schema():
            return frame
        label = pl.col("suite").cast(pl.String)
        present = frame.select(label.unique().sort()).collect().to_series().to_list()
        names = [self.label, f"{self.label}@{self.stored.manifest.version}"]
        if present and not set(present) & set(names):
            raise UsageError(f"the rows belong to the suite {first_few(present)}, not {self.label}")
        return frame.filter(label.is_in(names))

    def describe(self) -> dict[str, Any]:
        """Return this source's row of the `suites` view."""
        stored, manifest = self.stored, self.stored.manifest
        return {
            "suite": self.label,
            "name": manifest.name,
            "version": manifest.version,
            "n_episodes": len(self.episodes),
            "license": manifest.document.get("license") or None,
            "doi": stored.meta.doi or None,
            "fingerprint": stored.fingerprint,
            "official": stored.official,
            "caveats": stored.caveats,
            "path": str(stored.folder),
        }


@contextmanager
def current(sources: Sequence[Selection]) -> Iterator[list[Selection]]:
    """Yield the sources after checking their files. A replaced suite raises a clear error."""
    with ExitStack() as stack:
        yield [one._over(stack.enter_context(one.stored.reading())) for one in sources]
