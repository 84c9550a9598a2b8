"""Runs a simulator for each part of a `build`, so that a killed or failed build can resume.

A worker makes one part, stores its shards, and leaves a record with their decoded rows. The main
process reads the records in order, and checks each part against the earlier ones. Before a resumed
build adds anything, it makes some finished parts again, to check that `make` has not changed.
"""

import math
import pickle
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass
from dataclasses import fields as dataclass_fields
from typing import Any, NamedTuple

import numpy as np
import xxhash

from dotime.core.ragged import Ragged
from dotime.errors import DataError, DownloadError, StorageError, UsageError
from dotime.format.shards import ARMS
from dotime.format.writer import Content
from dotime.places import Draft, Place
from dotime.store.indexing import reading_threads
from dotime.store.same_data import MARKS, marks_of, repeating_parts
from dotime.workers import Mapper, look_ahead, mapping
from dotime.writing.checking import checked_shards
from dotime.writing.destination import Destination
from dotime.writing.part_records import PartRecord, PartRecords
from dotime.writing.parts import (
    FinishPart,
    Notes,
    Parts,
    WrittenShard,
    notes_of,
    shard_stem,
    store_shard,
)
from dotime.writing.unit_numbers import SeenUnits, parts_that_share, unit_digests

SAMPLE_SHARE = 0.02  # A resumed build makes this share of the finished parts again.
CHECK_ALL_UP_TO = 8  # With no more finished parts than this, it makes them all again.
# This note lists the variables that the default queries leave out.
STRAIGHT_LINES = "straight_lines"


class Assignment(NamedTuple):
    number: int
    value: Any
    value_digest: str
    is_recheck: bool = False  # the part is finished, and is made only to be compared


@dataclass(frozen=True)
class PartWriter:
    """Make one part, store its shards and its record, and return a digest of its episodes."""

    make: Callable[[Any], Content]
    draft: Draft
    records: PartRecords

    def __call__(self, task: Assignment) -> str:
        content = self.make(task.value)
        digest, shards, marks = xxhash.xxh3_128(), [], [np.empty(0, MARKS)]
        for number, shard in enumerate(checked_shards(content)):
            for batch in shard.batches:
                # The arms are hashed separately, since serializing would copy them.
                for arm in ARMS:
                    digest.update(Ragged.from_arrow(batch[arm]).values.data)
                digest.update(batch.drop_columns(ARMS).serialize())
            if not task.is_recheck:
                marks += map(marks_of, shard.batches, shard.rows.to_batches())
                shards.append(store_shard(self.draft, shard, shard_stem(task.number, number)))
        record = PartRecord(
            value=task.value_digest,
            content=digest.hexdigest(),
            notes=notes_of(content),
            shards=shards,
            marks=np.concatenate(marks),
        )
        if not task.is_recheck:
            self.records.write(task.number, record.to_bytes())
        return record.content


class SimulatedParts(Parts):
    """Parts that a simulator makes. Finished ones are kept until the whole suite is in place."""

    @contextmanager
    def writing(
        self, destination: Destination, finish_part: FinishPart
    ) -> Iterator[tuple[Draft, Iterator[WrittenShard]]]:
        place = destination.place
        with place.resumable_draft() as (draft, hidden):
            place.check_free(overwrite=destination.overwrite)  # another build may have been first
            # The digests come before any `make`, which could change a part that is a generator.
            tasks = [Assignment(n, one, _value_digest(one)) for n, one in enumerate(self.values)]
            records, suspects = PartRecords(hidden), set[int]()
            finished = _finished_parts(tasks, draft, records)
            writer = PartWriter(self.make, draft, records)
            try:
                with mapping(writer, self.workers, self.executor, "make") as run:
                    _recheck_finished(self, run, tasks, finished, records, place)
                    made = _made_records(self, run, tasks, finished, records)
                    made = _without_recurring_numbers(self, made)
                    made = _without_repeated_runs(self, made, suspects)
                    yield draft, _shards_of(made, finish_part)
            except _RecurringNumberError:
                suspects.update(_parts_that_share_numbers(records))  # the workers have ended now
                raise
            finally:
                # If these stayed, a corrected `make` would be refused for changing them.
                if suspects:
                    records.delete(suspects.intersection(records.numbers()))

    def suite_notes(self, notes_of_parts: list[Notes], n_episodes: int) -> dict[str, Any]:
        if not n_episodes:
            raise DataError("make gave no episode for any part")
        return super().suite_notes(notes_of_parts, n_episodes)

    def label(self, number: int) -> str:
        value = self.values[number]
        is_plain = isinstance(value, int) and value == number
        return f"part {number}" if is_plain else f"part {number} ({reprlib.repr(value)})"


def _shards_of(made: Iterable[PartRecord], finish_part: FinishPart) -> Iterator[WrittenShard]:
    for record in made:
        yield from record.shards
        finish_part(record.notes)


def _finished_parts(tasks: list[Assignment], draft: Draft, records: PartRecords) -> dict[int, str]:
    """Return the digest of each part that an earlier run made from the same value."""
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


def _recheck_finished(
    parts: SimulatedParts,
    run: Mapper,
    tasks: list[Assignment],
    finished: dict[int, str],
    records: PartRecords,
    place: Place,
) -> None:
    """Make some finished parts again and compare them, before any new part is added."""
    sample = _sample([tasks[number] for number in sorted(finished)], len(tasks))
    digests = run((task._replace(is_recheck=True) for task in sample), len(sample))
    for task in sample:
        with _errors_naming_part(parts, task.number):
            digest = next(digests)
        if digest != finished[task.number]:
            raise UsageError(
                f"{parts.label(task.number)} came out differently than in the unfinished build of "
                f"{place}, so `make` was edited, or draws from a source that the "
                f"part does not seed. To start again, delete {records}"
            )


def _sample(finished: list[Assignment], n_parts: int) -> list[Assignment]:
    """Choose finished parts that cover every kind of value that `make` may treat differently."""
    if len(finished) <= CHECK_ALL_UP_TO:
        return finished
    last = len(finished) - 1
    # Neighbours are chosen too, since a kind is often the part's number modulo a small number.
    places = {0, 1, 2, last}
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
    """Return the fields of a part that is a dict, a tuple or a dataclass, with their values."""
    fields: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, Mapping):
        fields = value.items()
    elif isinstance(value, tuple | list):
        fields = enumerate(value)
    elif is_dataclass(value):
        fields = ((one.name, getattr(value, one.name)) for one in dataclass_fields(value))
    return {(name, reprlib.repr(setting)) for name, setting in fields}


def _made_records(
    parts: SimulatedParts,
    run: Mapper,
    tasks: list[Assignment],
    finished: dict[int, str],
    records: PartRecords,
) -> Iterator[PartRecord]:
    """Yield every part's record in order, and make the parts that are not finished."""
    ahead = 4 * parts.workers if parts.executor is None else len(tasks)
    digests = run((task for task in tasks if task.number not in finished), ahead)
    left_out = None
    for number in range(len(tasks)):
        with _errors_naming_part(parts, number):
            digest = finished.get(number) or next(digests)
            record = records.read(number)
            if record is None:
                raise UsageError(
                    f"its worker's files are not in {records}. Workers on other machines need a "
                    "shared disk or a URL"
                )
            if record.content != digest:
                records.delete([number])
                raise UsageError(
                    "another build wrote this part too. Wait for that build to end, and try again"
                )
            if record.shards:
                lines = record.notes.get(STRAIGHT_LINES, [])
                left_out = lines if left_out is None else left_out
                if lines != left_out:
                    raise DataError(
                        f"its default queries leave out {lines} because they only track time, but "
                        f"earlier parts left out {left_out}; name the `targets`"
                    )
        yield record


class _RecurringNumberError(DataError):
    pass


def _without_recurring_numbers(
    parts: SimulatedParts, made: Iterable[PartRecord]
) -> Iterator[PartRecord]:
    seen = SeenUnits()
    for number, record in enumerate(made):
        unit = seen.add(record.numbered_units)
        if unit is not None:
            raise _RecurringNumberError(
                f"{parts.label(number)} has a unit numbered {unit}, and so has an earlier part. If "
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
    parts: SimulatedParts, made: Iterable[PartRecord], suspects: set[int]
) -> Iterator[PartRecord]:
    """Yield the records, and raise an error if a part repeats the runs of an earlier one.

    The check runs whenever the number of parts has doubled, which finds repeats early at little
    total cost. Before raising, it adds the repeating and the unchecked parts to `suspects`.
    """
    marks = []
    for count, record in enumerate(made, 1):
        marks.append(record.marks)
        is_time_to_look = count.bit_count() == 1 or count == len(parts.values)
        repeats = repeating_parts(marks) if is_time_to_look else {}
        if repeats:
            suspects.update(repeats, repeats.values(), range(count, len(parts.values)))
            later, earlier = min(repeats.items())
            raise DataError(
                f"{parts.label(later)} repeats runs of {parts.label(earlier)}. Seed each part's "
                "random numbers from the part. If episodes are meant to share a history, give them "
                "one unit, as in episodes={'unit': [...]}"
            )
        yield record


@contextmanager
def _errors_naming_part(parts: SimulatedParts, number: int) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise  # The part is not to blame.
    except (UsageError, DownloadError, DataError) as error:
        kind = next(one for one in (UsageError, DownloadError, DataError) if isinstance(error, one))
        raise kind(f"{parts.label(number)}: {error}") from error
    except BrokenExecutor as error:
        raise DataError(
            f"a worker died while {parts.label(number)} and the next ones were under way. If it "
            "ran out of memory, make the parts smaller. Otherwise the same call resumes"
        ) from error
    except Exception as error:
        raise DataError(f"{parts.label(number)} failed: {type(error).__name__}: {error}") from error


def _value_digest(value: Any) -> str:
    """Hash a part's value. The hash need not be stable: a change only remakes the part."""
    try:
        # Unlike cloudpickle, pickle records a class by its name alone.
        content = pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        content = repr(value).encode(errors="replace")
    return xxhash.xxh3_128_hexdigest(content)
