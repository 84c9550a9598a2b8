"""Reading a shard for admission, as fast as its size allows."""

from collections.abc import Iterator
from pathlib import Path
from threading import Lock

import numpy as np
import polars as pl
import pyarrow as pa

from dotime.core.ragged import Array, Ragged
from dotime.errors import DataError
from dotime.format.limits import rows_per_batch
from dotime.format.shards import BATCH_BYTES, SCHEMA, conformed, open_shard, read_batches

ARMS = ("x_obs", "x_int")
# Polars decodes lists in half of pyarrow's time, but only a whole row group at once. That is
# worth its memory for shards of these sizes. dotime's own are smaller.
WHOLE_BYTES = range(80 << 20, 160 << 20)
_one_at_a_time = Lock()  # Polars needs several times a column's size while it reads


def narrow_batches(path: Path) -> Iterator[pa.RecordBatch]:
    """As `read_batches`, but an arm is float32 where that changes none of its values."""
    with open_shard(path) as shard:
        rows, n_rows = rows_per_batch(path, shard, BATCH_BYTES), shard.metadata.num_rows
        stored = [name for name in SCHEMA.names if name in shard.schema_arrow.names]
    if BATCH_BYTES * n_rows // rows not in WHOLE_BYTES:
        for batch in read_batches(path, use_threads=False):
            arms = {name: _narrowed(batch[name]) for name in ARMS}
            yield pa.record_batch({name: arms.get(name, batch[name]) for name in SCHEMA.names})
        return
    with _one_at_a_time, open_shard(path):  # which reports a column of the wrong type
        table = _read(path, [name for name in stored if name not in ARMS])
        columns = {field.name: conformed(table, field) for field in SCHEMA}
        for name in ARMS:
            columns[name] = _narrowed(conformed(_read(path, [name]), SCHEMA.field(name)))
    whole = pa.record_batch(columns)
    for start in range(0, n_rows, 3 * rows):  # longer, since they are only views
        yield whole.slice(start, 3 * rows)


def fits_float32(batch: pa.RecordBatch) -> bool:
    return all(batch[name].type.value_type == pa.float32() for name in ARMS)


def _read(path: Path, names: list[str]) -> pa.RecordBatch:
    try:
        frame = pl.read_parquet(path, columns=names, glob=False, hive_partitioning=False)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise DataError(f"{path}: truncated or damaged Parquet ({error})") from None
    return frame.rechunk().to_arrow().to_batches()[0]


def _narrowed(column: pa.Array) -> pa.Array:
    arm = Ragged.from_arrow(column)
    for values in (arm.values[:1000], arm.values):  # the start settles most float64 data
        narrow = _spare_float32(len(values))
        with np.errstate(over="ignore"):
            narrow[:] = values
        changed = narrow != values
        if changed.any() and not np.isnan(narrow[changed]).all():
            return column
    return arm.like(narrow).to_arrow()


def _spare_float32(count: int) -> Array:
    """A large array is cut from one of over 32 MiB, which glibc gives back once it is freed."""
    return np.empty(max(count, 9 << 20) if count > 1 << 20 else count, np.float32)[:count]
