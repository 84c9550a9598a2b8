"""Stores a record for each finished part, so that an interrupted build can resume."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import xxhash

from dotime.core.ragged import Array
from dotime.format.manifest import Shard
from dotime.places import Place
from dotime.store.decoding import DECODED
from dotime.store.derived import DECODING_VERSION
from dotime.store.same_data import MARKS
from dotime.writing.parts import (
    WrittenShard,
)
from dotime.writing.unit_numbers import numbered_units


class PartRecord(NamedTuple):
    """The record of a part whose shards have been written."""

    value: str  # a digest of what `make` was given
    content: str  # a digest of what it returned
    notes: dict[str, Any]
    shards: list[WrittenShard]
    marks: Array  # hashes of each episode, used to find repeated runs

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
        """Parse a record. Return None if it is damaged, or from another version of dotime."""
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
    """The records of an unfinished build. Each is a file in a hidden folder."""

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
