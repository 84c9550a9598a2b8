"""Read shards in batches of bounded size, and refuse a shard that exceeds the size limits."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dotime.core.ragged import Array, Ragged
from dotime.errors import DataError
from dotime.forks import can_use_polars
from dotime.format.manifest import MANIFEST, Manifest

_floats = pa.list_(pa.float64())
SCHEMA = pa.schema(
    {
        "scm_id": pa.int64(),
        "structure": pa.string(),
        "tier": pa.int64(),
        "n_vars": pa.int64(),
        "length": pa.int64(),
        "x_obs": _floats,
        "x_int": _floats,
        "intervention_json": pa.string(),
        "query_target": pa.list_(pa.int64()),
        "query_time": _floats,
        "y_true": _floats,
        "metadata_json": pa.string(),
        "obs_times": _floats,
        "obs_mask": pa.list_(pa.bool_()),
    }
)
ARMS = ["x_obs", "x_int"]
SCHEMA_2_COLUMNS = ("obs_times", "obs_mask")
BATCH_BYTES = 8 << 20
# Values are narrowed in pieces, since the first piece rules out most float64 data.
NARROWED_AT_ONCE = 1 << 20

_reading_whole = Lock()


@contextmanager
def open_shard(path: Path) -> Iterator[pq.ParquetFile]:
    if not path.is_file():
        raise DataError(f"{path}: the manifest lists this shard, but it is missing")
    try:
        # With no buffer, pyarrow would hold a whole one-row-group shard in memory.
        with pq.ParquetFile(
            path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        ) as shard:
            yield shard
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise  # The operating system failed, so the file may be sound.
        raise DataError(f"{path}: truncated or damaged Parquet ({error})") from None


def count_episodes(folder: Path, manifest: Manifest) -> tuple[list[int], bool]:
    """Count the episodes in each shard, and say whether the shards have schema 2's columns."""
    counts, extended = [], set()
    for shard in manifest.shards:
        count, has_columns = inspect_shard(folder / shard.file)
        if shard.n_episodes not in (None, count):
            raise DataError(
                f"{folder / shard.file}: holds {count} episodes, "
                f"but the manifest says {shard.n_episodes}"
            )
        counts.append(count)
        extended.add(has_columns)
    if len(extended) > 1:
        raise DataError(f"{folder}: only some of the shards have obs_times and obs_mask")
    if manifest.document.get("n_episodes") not in (None, sum(counts)):
        raise DataError(
            f"{folder / MANIFEST}: n_episodes is {manifest.document['n_episodes']}, "
            f"but its shards hold {sum(counts)}"
        )
    return counts, any(extended)


def inspect_shard(path: Path) -> tuple[int, bool]:
    """Check a shard's columns. Return its number of episodes and whether it has schema 2's."""
    with open_shard(path) as shard:
        schema, n_episodes = shard.schema_arrow, shard.metadata.num_rows
    extended = any(name in schema.names for name in SCHEMA_2_COLUMNS)
    for name in SCHEMA.names:
        if name not in schema.names and (extended or name not in SCHEMA_2_COLUMNS):
            raise DataError(f"{path}: the column {name!r} is missing")
    # These are read by DuckDB and Polars too, which convert less freely than `read_batches`.
    for name in {"x_obs", "x_int", *SCHEMA_2_COLUMNS} & set(schema.names):
        kind, items = schema.field(name).type, SCHEMA.field(name).type.value_type
        is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
        if n_episodes and kind != pa.null() and not (is_list and kind.value_type == items):
            raise DataError(f"{path}: the column {name!r} is {kind}, not a list of {items}")
    for name in schema.names:
        if name.lower() in ("file_index", "file_row_number"):
            raise DataError(f"{path}: the column name {name!r} is one that DuckDB reserves")
    return n_episodes, extended


def read_batches(
    path: Path, *, columns: Sequence[str] = SCHEMA.names, use_threads: bool = False
) -> Iterator[pa.RecordBatch]:
    """Yield the shard's rows in `SCHEMA`'s types, with nulls for columns that schema 1 lacks."""
    schema = pa.schema(map(SCHEMA.field, columns))
    with open_shard(path) as shard:
        rows = rows_per_batch(path, shard, BATCH_BYTES)
        stored = [name for name in columns if name in shard.schema_arrow.names]
        for batch in shard.iter_batches(rows, columns=stored, use_threads=use_threads):
            yield pa.record_batch([_conformed(batch, field) for field in schema], schema=schema)


def read_narrowed(path: Path, memory: int) -> Iterator[pa.RecordBatch]:
    """Yield batches like `read_batches`, but with an arm as float32 where that loses nothing.

    Polars decodes lists in 60% of pyarrow's time, but it reads whole columns and cannot run in a
    forked process. So it is used only for a shard that unpacks to at most `memory` bytes.
    """
    with open_shard(path) as shard:
        rows, n_rows = rows_per_batch(path, shard, BATCH_BYTES), shard.metadata.num_rows
        stored = [name for name in SCHEMA.names if name in shard.schema_arrow.names]
    if not n_rows or BATCH_BYTES * n_rows // rows > memory or not can_use_polars():
        for batch in read_batches(path):
            arms = {name: _narrowed(batch[name]) for name in ARMS}
            yield pa.record_batch({name: arms.get(name, batch[name]) for name in SCHEMA.names})
        return
    # One shard and one arm at a time, since Polars needs several times a column's size meanwhile.
    with _reading_whole, open_shard(path):  # open_shard reports a column of the wrong type
        others = _read_whole(path, [name for name in stored if name not in ARMS])
        columns = {field.name: _conformed(others, field) for field in SCHEMA}
        for name in ARMS:
            columns[name] = _narrowed(_conformed(_read_whole(path, [name]), SCHEMA.field(name)))
    whole = pa.record_batch(columns)
    for start in range(0, n_rows, 3 * rows):  # Larger batches cost nothing, as they are views.
        yield whole.slice(start, 3 * rows)


def _read_whole(path: Path, names: list[str]) -> pa.RecordBatch:
    import polars as pl

    try:
        frame = pl.read_parquet(path, columns=names, glob=False, hive_partitioning=False)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise DataError(f"{path}: truncated or damaged Parquet ({error})") from None
    return frame.rechunk().to_arrow().to_batches()[0]


def _narrowed(column: pa.Array) -> pa.Array:
    arm = Ragged.from_arrow(column)
    narrow = _spare_float32(len(arm.values))
    for start in range(0, len(narrow), NARROWED_AT_ONCE):
        piece = slice(start, start + NARROWED_AT_ONCE)
        with np.errstate(over="ignore"):
            narrow[piece] = arm.values[piece]
        is_changed = narrow[piece] != arm.values[piece]
        if is_changed.any() and not np.isnan(narrow[piece][is_changed]).all():
            return column
    return arm.like(narrow).to_arrow()


def _spare_float32(count: int) -> Array:
    """Allocate a float32 array. A large one gets over 32 MiB, so glibc releases it once freed."""
    return np.empty(max(count, 9 << 20) if count > 1 << 20 else count, np.float32)[:count]


def _conformed(batch: pa.RecordBatch, field: pa.Field) -> pa.Array:
    """Cast the batch's column to the field's type, or return nulls if it lacks that column."""
    if field.name not in batch.schema.names:
        return pa.nulls(len(batch), field.type)
    column = batch[field.name]
    return column if column.type == field.type else column.cast(field.type)


def md5_of(path: Path) -> str:
    md5 = hashlib.md5(usedforsecurity=False)
    # Read large blocks, because after each read this thread must wait for the GIL.
    with path.open("rb", buffering=0) as file:
        buffer = memoryview(bytearray(min(path.stat().st_size + 1, BATCH_BYTES)))
        while size := file.readinto(buffer):
            md5.update(buffer[:size])
    return md5.hexdigest()


def verify_md5(path: Path, expected: str | None) -> str:
    actual = md5_of(path)
    if expected and actual != expected:
        raise DataError(
            f"{path}: its md5 is {actual}, but the manifest says {expected}; "
            "the shard was changed or damaged"
        )
    return actual


MAX_EPISODES = 5_000_000
MAX_CELLS = 50_000_000  # of one arm of one episode
MAX_TEXT_BYTES, MAX_TEXT_BYTES_AN_EPISODE = 256 << 20, 128 << 10  # the two are added
# A shard may hold this many more values than its shapes need and still be read, so that the error
# can name the faulty episode.
SPARE_VALUES = 4_000_000
LISTS = ("x_obs", "x_int", "obs_mask", "obs_times", "query_target", "query_time", "y_true")
TEXTS = ("structure", "intervention_json", "metadata_json")


def rows_per_batch(path: Path, shard: pq.ParquetFile, batch_bytes: int) -> int:
    """Estimate how many rows fit in `batch_bytes`. Raise DataError for a shard past the limits."""
    footer = shard.metadata
    if footer.num_rows > MAX_EPISODES:
        raise DataError(f"{path}: {footer.num_rows:,} episodes, over the limit of {MAX_EPISODES:,}")
    n_values, n_bytes, n_stored = Counter[str](), Counter[str](), Counter[str]()
    may_repeat = set()
    for group in map(footer.row_group, range(footer.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            name = chunk.path_in_schema.partition(".")[0]
            n_values[name] += chunk.num_values
            n_bytes[name] += chunk.total_uncompressed_size
            n_stored[name] += chunk.total_compressed_size
            if not set(chunk.encodings) <= {"PLAIN", "RLE"}:
                may_repeat.add(name)
    shapes = shard.read(["length", "n_vars"], use_threads=False)
    length, n_vars = (column.cast(pa.float64()).fill_null(0).to_numpy() for column in shapes)
    cells = length.clip(min=0) * n_vars.clip(min=0)
    for name in LISTS:
        if n_values[name] > cells.sum() + len(cells) + SPARE_VALUES:
            raise DataError(
                f"{path}: {name} has {n_values[name]:,} values, "
                f"but the episodes' shapes need {cells.sum():,.0f} at most"
            )
    most_values = max(n_values[name] for name in LISTS)
    largest = min(cells.max(initial=0), most_values)
    if largest > MAX_CELLS:
        raise DataError(
            f"{path}: an episode has {cells.max():,.0f} cells, over the limit of {MAX_CELLS:,}"
        )
    limit = MAX_TEXT_BYTES + MAX_TEXT_BYTES_AN_EPISODE * footer.num_rows
    text = sum(n_bytes[name] for name in TEXTS)
    if text <= limit:  # Parquet stores a repeated text once, so a small column can unpack to a lot
        small = [name for name in may_repeat.intersection(TEXTS) if n_stored[name] < 1 << 18]
        text += sum(_unpacked_size(path, name) for name in small)
    if text > limit:
        raise DataError(
            f"{path}: {text >> 20:,} MiB of text, over the limit of {limit >> 20:,} MiB"
        )
    size = text + 8 * sum(n_values[name] for name in LISTS)
    # The second bound is for a shard in which a few episodes are far larger than the rest.
    return max(1, int(min(batch_bytes * len(cells) / max(size, 1), batch_bytes / max(largest, 1))))


def _unpacked_size(path: Path, name: str) -> int:
    with pq.ParquetFile(path, read_dictionary=[name]) as shard:
        chunks = shard.read([name], use_threads=False)[name].chunks
    sizes = (
        pc.binary_length(chunk.dictionary).take(chunk.indices).fill_null(0).to_numpy()
        for chunk in chunks
        if pa.types.is_dictionary(chunk.type)
    )
    return sum(int(part.sum(dtype=np.int64)) for part in sizes)
