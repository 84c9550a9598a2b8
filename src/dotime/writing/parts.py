"""Defines the writer's input: parts that each become some shards, here or on workers.

The shards are the same whichever process makes them. A worker stores its part's shards itself, and
sends back only their decoded rows.
"""

import hashlib
import operator
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import pyarrow as pa

from dotime.core.numbers import whole_number
from dotime.errors import DataError, UsageError
from dotime.format.manifest import MAX_SHARDS, Shard
from dotime.format.writer import Content, RowBatches, encode_shard
from dotime.places import Draft
from dotime.store.indexing import reading_threads
from dotime.workers import look_ahead, mapping
from dotime.writing.checking import CheckedShard, checked_shards
from dotime.writing.destination import Destination

# At most this many tasks run on an executor at once, since each holds its part's data.
EXECUTOR_TASKS = 32

Notes = Mapping[str, Any]  # keys for the "dotime" section of the manifest
FinishPart = Callable[[Notes], None]


class WrittenShard(NamedTuple):
    entry: Shard
    rows: pa.Table  # decoded
    is_float32: bool


@dataclass(frozen=True)
class Parts:
    """The episodes of a new suite. `make` turns each of `values` into some of them.

    By default each value is a function to call. If writing fails, nothing is kept.
    """

    values: Sequence[Any]
    notes: Notes = field(default_factory=dict)
    make: Callable[[Any], Content] = operator.call
    workers: int = 1
    executor: Any = None
    strict: bool = True  # as in `checked_shards`
    shows_progress: bool = True

    @classmethod
    def single(cls, content: Content, notes: Notes, *, strict: bool = True) -> Self:
        """Return one part of any size, whose episodes are read as they are written."""
        return cls([lambda: content], notes, strict=strict, shows_progress=False)

    def check(self) -> None:
        whole_number("workers", self.workers, 1)
        if len(self.values) > MAX_SHARDS:
            raise UsageError(
                f"there are more than the limit of {MAX_SHARDS:,} parts; use fewer, larger parts"
            )

    @contextmanager
    def writing(
        self, destination: Destination, finish_part: FinishPart
    ) -> Iterator[tuple[Draft, Iterator[WrittenShard]]]:
        """Yield a draft, and an iterator that writes the shards to it in order.

        The iterator calls `finish_part` with the notes of each part.
        """
        is_here = self.workers == 1 and self.executor is None
        write = self._write_here if is_here else self._write_on_workers
        with destination.place.draft() as draft, closing(write(draft, finish_part)) as shards:
            yield draft, shards

    def suite_notes(self, notes_of_parts: list[Notes], n_episodes: int) -> dict[str, Any]:
        """Merge the notes once all parts are written. Each note of a part is a list of strings."""
        joined: dict[str, dict[str, None]] = {}
        for own in notes_of_parts:
            for key, texts in own.items():
                if key not in joined:
                    joined[key] = dict.fromkeys(self.notes.get(key, ()))
                joined[key].update(dict.fromkeys(texts))
        return {**self.notes, **{key: list(texts) for key, texts in joined.items()}}

    def _write_here(
        self, draft: Draft, finish_part: FinishPart
    ) -> Generator[WrittenShard, None, None]:
        def checked() -> Iterator[tuple[CheckedShard, str]]:
            n_episodes = 0
            for part, value in enumerate(self.values):
                content = self.make(value)
                shards = checked_shards(content, strict=self.strict, first=n_episodes)
                for number, shard in enumerate(shards):
                    n_episodes += len(shard.rows)
                    yield shard, shard_stem(self._part_in_names(part), number)
                finish_part(notes_of(content))

        # Encoding and hashing release the GIL, so they can run while the next rows are made.
        threads = reading_threads()
        return look_ahead(
            lambda pair: store_shard(draft, *pair),
            checked(),
            threads=threads,
            ahead=threads - 1 or 1,
        )

    def _write_on_workers(
        self, draft: Draft, finish_part: FinishPart
    ) -> Generator[WrittenShard, None, None]:
        write = partial(_write_part, self.make, draft, self.strict)
        tasks = ((self._part_in_names(part), value) for part, value in enumerate(self.values))
        ahead = 2 * self.workers if self.executor is None else EXECUTOR_TASKS
        try:
            with mapping(write, self.workers, self.executor, "a part") as run:
                for shards, notes in run(tasks, ahead):
                    yield from shards
                    finish_part(notes)
        except BrokenExecutor as error:
            raise DataError(f"a worker died, so nothing was written: {error}") from error

    def _part_in_names(self, part: int) -> int | None:
        return part if len(self.values) > 1 else None


def _write_part(
    make: Callable[[Any], Content], draft: Draft, strict: bool, task: tuple[int | None, Any]
) -> tuple[list[WrittenShard], Notes]:
    part, value = task
    content = make(value)
    shards = enumerate(checked_shards(content, strict=strict))
    written = [store_shard(draft, shard, shard_stem(part, number)) for number, shard in shards]
    return written, notes_of(content)


def notes_of(content: Content) -> dict[str, Any]:
    return dict(content.notes) if isinstance(content, RowBatches) else {}


def shard_stem(part: int | None, number: int) -> str:
    """Name a shard so that the files sort in the suite's order. A lone part needs no number."""
    return f"shard-{number:04d}" if part is None else f"shard-{part:05d}-{number:03d}"


def store_shard(draft: Draft, shard: CheckedShard, stem: str) -> WrittenShard:
    content = encode_shard(shard.batches)
    md5 = hashlib.md5(content, usedforsecurity=False).hexdigest()
    name = draft.add_shard(stem, memoryview(content), md5)
    entry = Shard(file=name, n_episodes=len(shard.rows), md5=md5, n_bytes=len(content))
    return WrittenShard(entry, shard.rows, shard.is_float32)
