"""Writing a suite in parts, on any number of workers, so that a killed run can resume.

A worker makes one part, stores its shards, and leaves a record with their decoded rows. The driver
reads the records in the parts' order and joins them into the index. So it never holds an episode,
and the suite does not depend on who made which part. A part with a sound record is finished.
"""

import json
import math
import pickle
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, is_dataclass
from dataclasses import fields as dataclass_fields
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import xxhash

from dotime.core.numbers import whole_number
from dotime.core.ragged import Array, Ragged
from dotime.errors import DataError, DownloadError, UsageError
from dotime.format.manifest import MAX_SHARDS, Shard
from dotime.format.shards import ARMS
from dotime.format.writer import Content, RowBatches
from dotime.places import Draft, Place
from dotime.progress import progress
from dotime.store.admission import Admitted
from dotime.store.decoding import DECODED
from dotime.store.derived import DECODING_VERSION
from dotime.store.indexing import reading_threads
from dotime.store.seeding import MARKS, marks_of, repeating_parts
from dotime.workers import Mapper, look_ahead, mapping
from dotime.writing.creation import (
    Destination,
    WrittenShard,
    checked_shards,
    describe,
    put_in_place,
    store_shard,
)
from dotime.writing.unit_numbers import SeenUnits, numbered_units, parts_that_share, unit_digests

SAMPLE_SHARE, MIN_SAMPLE = 0.02, 4  # of the finished parts, which a resumed build makes again
CARRYING_TASKS = 32  # under way on an executor, where each holds its part's data
STRAIGHT_LINES = "straight_lines"  # the note of the variables that default queries leave out

# From the notes of the parts and the number of episodes, the notes of the suite.
Conclude = Callable[[list[dict[str, Any]], int], Mapping[str, Any]]


class PartRecord(NamedTuple):
    """What is known of a part once its shards are written."""

    value: str  # a digest of what `make` was given
    content: str  # a digest of what it returned
    notes: dict[str, Any]
    shards: list[WrittenShard]
    marks: Array  # of each episode, to find repeated runs

    @property
    def numbered_units(self) -> pa.Array:
        return numbered_units(shard.rows for shard in self.shards)

    def to_bytes(self) -> bytes:
        head = {
            "version": DECODING_VERSION,
            "value": self.value,
            "content": self.content,
            "notes": self.notes,
            "shards": [[shard.entry, shard.is_float32] for shard in self.shards],
        }
        rows = pa.concat_tables([DECODED.empty_table(), *(shard.rows for shard in self.shards)])
        kind = pa.binary(MARKS.itemsize)
        marks = pa.Array.from_buffers(kind, len(rows), [None, pa.py_buffer(self.marks.tobytes())])
        rows = rows.append_column("marks", marks)
        rows = rows.replace_schema_metadata({"part": json.dumps(head)})
        sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="lz4")
        with pa.ipc.new_stream(sink, rows.schema, options=options) as writer:
            writer.write_table(rows)
        content: bytes = sink.getvalue().to_pybytes()
        return xxhash.xxh3_128_digest(content) + content

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self | None:
        """None if it is cut short or damaged, or if another version of dotime wrote it."""
        if stored[:16] != xxhash.xxh3_128_digest(stored[16:]):
            return None
        rows = pa.ipc.open_stream(stored[16:]).read_all()
        head = json.loads(rows.schema.metadata[b"part"])
        if head["version"] != DECODING_VERSION:
            return None
        shards, first = [], 0
        for listed, is_float32 in head["shards"]:
            entry = Shard(*listed)
            own = rows.slice(first, entry.n_episodes).select(DECODED.names)
            shards.append(WrittenShard(entry, own, is_float32))
            first += len(own)
        marks = np.frombuffer(rows["marks"].combine_chunks().buffers()[1], MARKS, len(rows))
        return cls(head["value"], head["content"], head["notes"], shards, marks)


@dataclass(frozen=True)
class PartRecords:
    """The records of an unfinished build, in a hidden folder."""

    place: Place

    def __str__(self) -> str:
        return str(self.place)

    def numbers(self) -> list[int]:
        return sorted(int(name) for name in self.place.names() if name.isdecimal())

    def read(self, number: int) -> PartRecord | None:
        with suppress(FileNotFoundError):
            return PartRecord.from_bytes(self.place.read(f"{number:05d}"))
        return None

    def write(self, number: int, record: bytes) -> None:
        self.place.write(f"{number:05d}", record)

    def delete(self, numbers: Iterable[int]) -> None:
        self.place.delete(f"{number:05d}" for number in numbers)


class Assignment(NamedTuple):
    number: int
    value: Any
    value_digest: str = ""
    is_rehearsal: bool = False  # the part is finished, and is made only to be compared


@dataclass(frozen=True)
class PartWriter:
    """What a worker does. If `records` keeps its record, it returns only the part's digest."""

    make: Callable[[Any], Content]
    draft: Draft
    records: PartRecords | None = None

    def __call__(self, task: Assignment) -> bytes:
        content = self.make(task.value)
        digest, shards, marks = xxhash.xxh3_128(), [], [np.empty(0, MARKS)]
        for number, shard in enumerate(checked_shards(content)):
            for batch in shard.batches:
                for arm in ARMS:  # apart, since serializing would copy them
                    digest.update(Ragged.from_arrow(batch[arm]).values.data)
                digest.update(batch.drop_columns(ARMS).serialize())
            if not task.is_rehearsal:
                marks += map(marks_of, shard.batches, shard.rows.to_batches())
                stem = f"shard-{task.number:05d}-{number:03d}"
                shards.append(store_shard(shard, self.draft, stem))
        record = PartRecord(
            value=task.value_digest,
            content=digest.hexdigest(),
            notes=dict(content.notes) if isinstance(content, RowBatches) else {},
            shards=shards,
            marks=np.concatenate(marks),
        )
        if self.records is None:
            return record.to_bytes()
        if not task.is_rehearsal:
            self.records.write(task.number, record.to_bytes())
        return record.content.encode()


@dataclass(frozen=True)
class Job:
    """A suite to write: `make` turns each of `values` into episodes."""

    make: Callable[[Any], Content]
    values: Sequence[Any]
    destination: Destination
    header: Mapping[str, Any]
    section: Mapping[str, Any]
    workers: int
    executor: Any

    def label(self, number: int) -> str:
        value = self.values[number]
        is_plain = isinstance(value, int) and value == number
        return f"part {number}" if is_plain else f"part {number} ({reprlib.repr(value)})"


def write_in_parts(job: Job, conclude: Conclude) -> Admitted:
    """For parts that are read from files. After a failure nothing is kept: files get mended."""
    _check(job)
    with job.destination.place.draft() as draft, ExitStack() as running:
        executor, ahead = job.executor, CARRYING_TASKS if job.executor else 2 * job.workers
        if executor is None and job.workers == 1:
            # Encoding and hashing release the GIL, so they overlap with the parsing of the next.
            executor, ahead = running.enter_context(ThreadPoolExecutor(2)), 1
        writer = PartWriter(job.make, draft)
        run = running.enter_context(mapping(writer, job.workers, executor, "a part"))
        tasks = (Assignment(number, value) for number, value in enumerate(job.values))
        try:
            records = filter(None, map(PartRecord.from_bytes, run(tasks, ahead)))
            return _finish(job, draft, records, conclude)
        except BrokenExecutor as error:
            raise DataError(f"a worker died, so nothing was written: {error}") from error


def build_in_parts(job: Job) -> Admitted:
    """For parts that a simulator makes. Finished ones are kept until the suite is in place."""
    _check(job)
    with job.destination.place.resumable_draft() as (draft, hidden):
        records = PartRecords(hidden)
        job.destination.check(job.header["name"])  # another build may have been first
        # Before any `make`, which could change a part that is a random generator.
        tasks = [Assignment(n, value, _value_digest(value)) for n, value in enumerate(job.values)]
        finished = _finished_parts(tasks, draft, records)
        writer, suspects = PartWriter(job.make, draft, records), set[int]()
        try:
            with mapping(writer, job.workers, job.executor, "make") as run:
                _rehearse(job, run, tasks, finished, records)
                made = _made_records(job, run, tasks, finished, records)
                made = _without_recurring_numbers(job, made)
                distinct = _without_repeated_runs(job, made, suspects)
                return _finish(job, draft, distinct, _joined_notes)
        except _RecurringNumberError:
            suspects.update(_parts_that_share_numbers(records))  # now that the workers have ended
            raise
        finally:
            # A mended `make` would be refused for changing these.
            if suspects:
                records.delete(suspects.intersection(records.numbers()))


def _check(job: Job) -> None:
    whole_number("workers", job.workers, 1)
    if len(job.values) > MAX_SHARDS:
        raise UsageError(
            f"{len(job.values):,} parts are over the limit of {MAX_SHARDS:,}; make each larger"
        )
    job.destination.check(job.header["name"])


def _finish(job: Job, draft: Draft, records: Iterable[PartRecord], conclude: Conclude) -> Admitted:
    section = dict(job.section)

    def shards() -> Iterator[WrittenShard]:
        notes, n_episodes = [], 0
        with progress(f"Writing {job.header['name']}", len(job.values), "parts") as advance:
            for record in records:
                notes.append(record.notes)
                n_episodes += len(record.marks)
                yield from record.shards
                advance(1)
        section.update(conclude(notes, n_episodes))

    describe(shards(), draft, job.header, [section])
    return put_in_place(draft, job.destination)


def _joined_notes(notes: list[dict[str, Any]], n_episodes: int) -> dict[str, Any]:
    """Each note is a list of variables."""
    if not n_episodes:
        raise DataError("make gave no episode for any part")
    joined: dict[str, dict[str, None]] = {}
    for own in notes:
        for key, variables in own.items():
            joined.setdefault(key, {}).update(dict.fromkeys(variables))
    return {key: list(variables) for key, variables in joined.items()}


def _finished_parts(tasks: list[Assignment], draft: Draft, records: PartRecords) -> dict[int, str]:
    """The digest of each part that an earlier run made from the same value, and left whole."""
    is_whole = draft.shard_checker()

    def digest_of(number: int) -> str | None:
        record = records.read(number)
        if record is None or record.value != tasks[number].value_digest:
            return None
        return record.content if all(is_whole(shard.entry) for shard in record.shards) else None

    numbers = [number for number in records.numbers() if number < len(tasks)]
    threads = reading_threads()
    digests = look_ahead(digest_of, numbers, threads=threads, ahead=threads)
    return {number: digest for number, digest in zip(numbers, digests, strict=True) if digest}


def _rehearse(
    job: Job, run: Mapper, tasks: list[Assignment], finished: dict[int, str], records: PartRecords
) -> None:
    """Make some finished parts again, before any new one could mix with them."""
    sample = _sample([tasks[number] for number in sorted(finished)], len(tasks))
    digests = run((task._replace(is_rehearsal=True) for task in sample), len(sample))
    for task in sample:
        with _naming(job, task.number):
            digest = next(digests).decode()
        if digest != finished[task.number]:
            raise UsageError(
                f"{job.label(task.number)} came out differently than in the unfinished build of "
                f"{job.destination.place}, so `make` was edited, or draws from a source that the "
                f"part does not seed. To start again, delete {records}"
            )


def _sample(finished: list[Assignment], n_parts: int) -> list[Assignment]:
    """Parts of every kind that `make` may treat differently, as far as their values show that."""
    if not finished:
        return []
    last = len(finished) - 1
    # Neighbours too, since a kind is often the part's number modulo something small.
    places = {*[0, last, 1, 2][: min(MIN_SAMPLE, math.ceil(len(finished) / 2))]}
    places.update(np.linspace(0, last, math.ceil(SAMPLE_SHARE * len(finished)), dtype=int).tolist())
    settings = [_settings(task.value) for task in finished]
    n_choices = Counter(name for name, _ in set().union(*settings))
    covered = set().union(*(settings[place] for place in places))
    for place, own in enumerate(settings):
        # A setting with many values is a seed, and covering it would repeat most of the work.
        if any(n_choices[name] <= math.sqrt(n_parts) + 1 for name, _ in own - covered):
            places.add(place)
            covered |= own
    return [finished[place] for place in sorted(places)]


def _settings(value: Any) -> set[tuple[Any, str]]:
    """The fields of a part that is a dict, a tuple or a dataclass, with their values."""
    fields: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, Mapping):
        fields = value.items()
    elif isinstance(value, tuple | list):
        fields = enumerate(value)
    elif is_dataclass(value):
        fields = ((one.name, getattr(value, one.name)) for one in dataclass_fields(value))
    return {(name, reprlib.repr(setting)) for name, setting in fields}


def _made_records(
    job: Job, run: Mapper, tasks: list[Assignment], finished: dict[int, str], records: PartRecords
) -> Iterator[PartRecord]:
    """Every part's record in order, making those that are not finished."""
    ahead = 4 * job.workers if job.executor is None else len(tasks)
    digests = run((task for task in tasks if task.number not in finished), ahead)
    left_out = None
    for number in range(len(tasks)):
        with _naming(job, number):
            digest = finished.get(number) or next(digests).decode()
            record = records.read(number)
            if record is None:
                raise UsageError(
                    f"its worker's files are not in {records}. Workers on other machines need a "
                    "shared disk or a URL"
                )
            if record.content != digest:
                records.delete([number])
                raise UsageError(
                    "a task of another build wrote it too. Let that end, and try again"
                )
            if record.shards:
                lines = record.notes.get(STRAIGHT_LINES, [])
                left_out = lines if left_out is None else left_out
                if lines != left_out:
                    raise DataError(
                        f"its default queries leave out {lines} as only keeping time, and those of "
                        f"earlier parts {left_out}; name the `targets`"
                    )
        yield record


class _RecurringNumberError(DataError):
    pass


def _without_recurring_numbers(job: Job, made: Iterable[PartRecord]) -> Iterator[PartRecord]:
    seen = SeenUnits()
    for number, record in enumerate(made):
        unit = seen.add(record.numbered_units)
        if unit is not None:
            raise _RecurringNumberError(
                f"{job.label(number)} has a unit numbered {unit}, and so has an earlier part. If "
                "each part numbers its own units, put the part in their names, as in "
                "episodes={'unit': [f'{part}-{n}' for n in numbers]}. If they are the same units, "
                f"name them with text, such as 'patient {unit}'"
            )
        yield record


def _parts_that_share_numbers(records: PartRecords) -> set[int]:
    finished = ((number, records.read(number)) for number in records.numbers())
    return parts_that_share(
        {number: unit_digests(record.numbered_units) for number, record in finished if record}
    )


def _without_repeated_runs(
    job: Job, made: Iterable[PartRecord], suspects: set[int]
) -> Iterator[PartRecord]:
    """Looks whenever the number of parts has doubled, which is early and yet cheap in all.

    Before it refuses, it adds the parts that repeat or were not looked at to `suspects`.
    """
    marks = []
    for count, record in enumerate(made, 1):
        marks.append(record.marks)
        is_time_to_look = count.bit_count() == 1 or count == len(job.values)
        repeats = repeating_parts(marks) if is_time_to_look else {}
        if repeats:
            suspects.update(repeats, repeats.values(), range(count, len(job.values)))
            later, earlier = min(repeats.items())
            raise DataError(
                f"{job.label(later)} repeats runs of {job.label(earlier)}. Seed each part's random "
                "numbers from the part. If episodes are meant to share a history, give them one "
                "unit, as in episodes={'unit': [...]}"
            )
        yield record


@contextmanager
def _naming(job: Job, number: int) -> Iterator[None]:
    try:
        yield
    except (UsageError, DownloadError, DataError) as error:
        kind = next(one for one in (UsageError, DownloadError, DataError) if isinstance(error, one))
        raise kind(f"{job.label(number)}: {error}") from error
    except BrokenExecutor as error:
        raise DataError(
            f"a worker died while {job.label(number)} and the next ones were under way. If it ran "
            "out of memory, make the parts smaller. Otherwise the same call resumes"
        ) from error
    except Exception as error:
        raise DataError(f"{job.label(number)} failed: {type(error).__name__}: {error}") from error


def _value_digest(value: Any) -> str:
    """If this differs another time, the part is only made again."""
    try:
        content = pickle.dumps(value)  # unlike cloudpickle, it gives a class by its name alone
    except (pickle.PicklingError, AttributeError, TypeError):
        content = repr(value).encode(errors="replace")
    return xxhash.xxh3_128_hexdigest(content)
