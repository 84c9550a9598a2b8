"""Build a suite's index one shard at a time, or copy the index that is stored with the suite.

A shard can be decoded on its own, apart from the rows' positions, their ids, and the default units
that are named after the ids. `IndexWriter` adds those. So the worker that writes a shard can also
decode it, and the index is the same as one built from the files.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dotime.core.json_columns import collector_paused
from dotime.core.metadata import metadata_json, parse_metadata, read_facts, with_facts
from dotime.errors import DataError
from dotime.format.first_release import (
    is_from_first_release,
)
from dotime.format.rows import RowError
from dotime.format.shards import ARMS, read_narrowed
from dotime.places.remote import AccessError
from dotime.progress import progress
from dotime.published.conventions import Conventions
from dotime.store.decoding import DECODED, EpisodeError, decode
from dotime.store.derived import checksum
from dotime.store.index import INDEX, with_column
from dotime.store.shard_files import ShardFiles
from dotime.workers import look_ahead, usable_cores

# Shards are read on one thread for each core, as long as the threads fit in this budget.
MEMORY_BUDGET, THREAD_BYTES = 2 << 30, 160 << 20

# A shard's rows as they are stored, and as they are decoded.
Decoded = Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]


class Summary(NamedTuple):
    """Facts about the whole suite, which the index keeps in its Parquet footer."""

    dtype: str
    repaired: bool
    misfit: str | None  # the first episode that would be refused if it were written today


def reading_threads() -> int:
    return min(usable_cores(), MEMORY_BUDGET // THREAD_BYTES)


def write_index(
    path: Path,
    files: ShardFiles,
    counts: list[int],
    *,
    repair: bool,
    verify: Callable[[int, Path], object],
    watch: Callable[[int, Decoded], Decoded] = lambda _, batches: batches,
) -> None:
    """Decode every shard and write the index.

    `verify` first checks each shard's file. `watch` can inspect the rows as they are decoded.
    """
    manifest, starts = files.manifest, [0, *accumulate(counts)]
    conventions = Conventions(manifest, files)
    may_be_float32 = manifest.dotime.get("dtype") != "float64"

    def decoded_batches(shard: int, file: Path) -> Decoded:
        first = starts[shard]
        for batch in read_narrowed(file, THREAD_BYTES):
            try:
                rows = decode(batch, conventions.implied, repair=repair)
            except RowError as error:
                raise EpisodeError(files.name(shard), first + error.row, error) from None
            yield batch, rows
            first += len(batch)

    def decode_shard(shard: int) -> tuple[pa.Table, bool]:
        parts, is_float32 = [], may_be_float32
        with files.opened(shard) as file:
            verify(shard, file)
            for batch, rows in watch(shard, decoded_batches(shard, file)):
                parts.append(rows)
                is_float32 = is_float32 and _is_narrowed(batch)
        return pa.Table.from_batches(parts, DECODED), is_float32

    threads = reading_threads()
    with (
        collector_paused(),
        IndexWriter(path, is_lenient=is_from_first_release(manifest)) as writer,
        progress(f"Checking {manifest.name}", starts[-1], "episodes") as advance,
        closing(
            look_ahead(decode_shard, range(len(files)), threads=threads, ahead=threads)
        ) as done,
    ):
        for shard, (rows, is_float32) in enumerate(done):
            writer.add(rows, files.name(shard), is_float32=is_float32)
            advance(len(rows))


def read_summary(index: Path) -> Summary:
    return Summary(**json.loads(pq.read_metadata(index).metadata[b"dotime"]))


def copy_carried_index(files: ShardFiles, to: Path, *, repair: bool) -> bool:
    """Copy the index that is stored with the suite, and return whether it is intact and usable."""
    entry = files.manifest.dotime["index"]

    def check(copy: Path) -> None:
        if checksum(copy) != entry["checksum"]:
            raise DataError(f"{files.place / entry['file']}: it is damaged")

    try:
        files.copy_index(entry["file"], to, check)
        return pq.read_schema(to).equals(INDEX) and (repair or not read_summary(to).repaired)
    except (FileNotFoundError, IsADirectoryError, PermissionError, AccessError):
        return False
    except (DataError, pa.ArrowException, KeyError, TypeError):  # it is not what it claims to be
        return False


def open_index_file(path: Path) -> pq.ParquetWriter:
    """Open an index for writing. Write each shard in one call, so no row group mixes shards.

    The file is lightly compressed, because opening a remote suite downloads it.
    """
    encodings = {}
    for column in INDEX:
        kind, leaf = column.type, column.name
        while pa.types.is_list(kind):
            kind, leaf = kind.value_type, f"{leaf}.list.element"
        if pa.types.is_floating(kind):
            encodings[leaf] = "BYTE_STREAM_SPLIT"
        elif leaf in ("shard_row", "episode", "scm_id"):
            encodings[leaf] = "DELTA_BINARY_PACKED"
    return pq.ParquetWriter(
        path,
        INDEX,
        compression="zstd",
        compression_level=1,
        use_dictionary=False,
        column_encoding=encodings,
        write_statistics=["shard", "episode"],
    )


class IndexWriter:
    """Writes an index from each shard's decoded rows. The file is complete when the block ends.

    With `is_lenient`, it accepts and reads the rows as dotime 0.3.0 did.
    """

    def __init__(self, path: Path, *, is_lenient: bool = False) -> None:
        self._path, self._is_lenient = path, is_lenient
        self._file = open_index_file(path)
        self._units = _Units()
        self._n_shards = self.n_episodes = 0
        self.summary = Summary(dtype="float32", repaired=False, misfit=None)

    def __enter__(self) -> Self:
        return self

    def add(self, rows: pa.Table, shard_name: str, *, is_float32: bool) -> None:
        places = np.arange(len(rows))
        keys = [np.full(len(rows), self._n_shards), places, self.n_episodes + places]
        table = pa.table([*keys, *rows.columns], schema=INDEX)
        self._note_misfit(table, shard_name)
        if not is_float32:
            self.summary = self.summary._replace(dtype="float64")
        if table["obs_columns"].null_count < len(table):
            self.summary = self.summary._replace(repaired=True)
        self._file.write_table(self._units.fill(table).combine_chunks())
        self._n_shards += 1
        self.n_episodes += len(rows)

    def __exit__(self, failure: object, *_: object) -> None:
        if not self._n_shards:
            self.summary = self.summary._replace(dtype="float64")
        footer = {"dotime": json.dumps(self.summary._asdict())}
        with self._file:
            self._file.add_key_value_metadata(footer)
        clashing = set() if failure else self._units.clashing()
        if not clashing:
            return
        first_draft = pq.ParquetFile(pa.BufferReader(self._path.read_bytes()))
        with open_index_file(self._path) as file:
            for group in range(first_draft.num_row_groups):
                rows = first_draft.read_row_group(group)
                settled = self._units.settle(rows, clashing, shared=self._is_lenient)
                file.write_table(settled.cast(INDEX))
            file.add_key_value_metadata(footer)

    def _note_misfit(self, table: pa.Table, shard_name: str) -> None:
        if table["misfit"].null_count == len(table) or self.summary.misfit:
            return
        first = table.filter(pc.is_valid(table["misfit"]))[:1].to_pylist()[0]
        if not self._is_lenient:
            raise EpisodeError(shard_name, first["episode"], first["misfit"])
        self.summary = self.summary._replace(
            misfit=f"Episode {first['episode']}: {first['misfit']}."
        )


class _Units:
    """Gives each episode that has no unit its own, named after its id unless that name is taken."""

    def __init__(self) -> None:
        self._stated: list[pa.Array] = []  # only the names that could clash with an id
        self._unstated: list[pa.Array] = []

    def fill(self, index: pa.Table) -> pa.Table:
        ids = index["episode"].cast(pa.string())
        stated = pc.unique(index["unit"]).drop_null()
        self._stated.append(stated.filter(pc.match_substring_regex(stated, r"^(episode )*\d+$")))
        self._unstated += ids.filter(pc.is_null(index["unit"])).chunks
        return with_column(index, "unit", pc.coalesce(index["unit"], ids))

    def clashing(self) -> set[str]:
        ids = pa.chunked_array(self._unstated, pa.string())
        return set(ids.filter(pc.is_in(ids, self._taken())).to_pylist()) if len(ids) else set()

    def settle(self, index: pa.Table, clashing: set[str], *, shared: bool) -> pa.Table:
        """Record a unit for each episode whose id is also the name of a stated unit.

        It gets a new name. With `shared`, it joins the existing unit instead, as in dotime 0.3.0.
        """
        taken = self._taken()
        renamed = set(taken.filter(pc.starts_with(taken, "episode")).to_pylist()) | clashing
        units, texts = index["unit"].to_pylist(), index["metadata"].to_pylist()
        for row, episode in enumerate(index["episode"].to_pylist()):
            if str(episode) in clashing:
                while not shared and units[row] in renamed:
                    units[row] = f"episode {units[row]}"
                metadata = parse_metadata(texts[row])
                facts = read_facts(metadata)._replace(unit=units[row])
                texts[row] = metadata_json(with_facts(metadata, facts))
        return with_column(with_column(index, "unit", [units]), "metadata", [texts])

    def _taken(self) -> pa.Array:
        self._stated = [pa.chunked_array(self._stated, pa.string()).combine_chunks()]
        return self._stated[0]


def _is_narrowed(batch: pa.RecordBatch) -> bool:
    return all(batch[arm].type.value_type == pa.float32() for arm in ARMS)
