"""Encode episodes as the rows, shards and manifest of the release format.

This module only makes the bytes. The `writing` package stores them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import to_json

from dotime.core.episode import Episode
from dotime.core.metadata import metadata_json, plain_metadata, read_facts, with_facts
from dotime.core.numbers import real_array, to_numpy
from dotime.errors import DataError
from dotime.format.manifest import FORMAT_VERSION, Shard
from dotime.format.shards import BATCH_BYTES, SCHEMA
from dotime.version import VERSION

SHARD_EPISODES = 5000
SHARD_BYTES = 64 << 20


@dataclass(frozen=True)
class RowBatches:
    """Episodes that are already encoded as the rows of a shard."""

    batches: Iterator[pa.RecordBatch]
    dtype: Any  # the type in which the arms were given
    notes: Mapping[str, Any] = field(default_factory=dict)  # for the manifest's "dotime" section


Content: TypeAlias = Iterable[Episode] | RowBatches


class ShardRows(NamedTuple):
    batches: list[pa.RecordBatch]  # each becomes a row group
    is_float32: bool  # whether both arms of every episode were given as float32


def cut_into_shards(content: Content) -> Iterator[ShardRows]:
    """Split episodes into shards by size as well as by count, which bounds the memory used."""
    if isinstance(content, RowBatches):
        is_float32 = np.dtype(content.dtype) == np.float32
        return (ShardRows(batches, is_float32) for batches in _shards_of_batches(content.batches))
    return _shards_of_rows(to_rows(content))


def encode_shard(batches: Iterable[pa.RecordBatch]) -> pa.Buffer:
    """Encode batches as Parquet. BYTE_STREAM_SPLIT helps zstd to compress the arms' numbers."""
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        SCHEMA,
        compression="zstd",
        compression_level=1,
        use_byte_stream_split=["x_obs.list.element", "x_int.list.element"],
        use_dictionary=["structure"],
        write_statistics=False,
        write_page_checksum=True,
    ) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return sink.getvalue()


def manifest_document(
    header: Mapping[str, Any],
    section: Mapping[str, Any],
    shards: Sequence[Shard],
    structures: Iterable[str],
    dtype: str,
) -> dict[str, Any]:
    """Build the contents of a manifest.

    `header` has the name, the version and any extra keys. `section` goes under "dotime".
    """
    return {
        "license": "",
        "seed": None,
        **header,
        "schema_version": "2",
        "package_version": VERSION,
        "n_episodes": sum(shard.n_episodes or 0 for shard in shards),
        "structures": sorted(structures),
        "shards": [shard._asdict() for shard in shards],
        "dotime": {**section, "format": FORMAT_VERSION, "dtype": dtype},
    }


def to_rows(episodes: Iterable[Episode]) -> Iterator[dict[str, Any]]:
    for position, episode in enumerate(episodes):
        try:
            yield _to_row(episode)
        except (ValueError, TypeError, IndexError) as error:
            raise DataError(f"episode {position}: {error}") from error


def _to_row(episode: Episode) -> dict[str, Any]:
    x_obs, x_int = real_array(episode.x_obs), real_array(episode.x_int)
    if x_obs.ndim != 2 or x_obs.shape != x_int.shape:
        raise DataError(f"the arms need one shape (T, N), not {x_obs.shape} and {x_int.shape}")
    mask = None if episode.obs_mask is None else to_numpy(episode.obs_mask)
    if mask is not None and mask.shape != x_obs.shape:
        raise DataError(f"obs_mask has shape {mask.shape}, and x_obs {x_obs.shape}")
    if mask is not None and np.ma.is_masked(episode.x_obs):
        mask = mask.astype(bool) & ~np.ma.getmaskarray(episode.x_obs)
    metadata = plain_metadata(episode.metadata)
    facts, spec = read_facts(metadata), episode.intervention
    if facts.query_steps is None:
        facts = facts._replace(query_steps=tuple(episode.query_time_idx.tolist()))
    window = spec.window
    is_stored_as_its_onset = len(spec.times) == 1 and len(window) > 1
    if window and (is_stored_as_its_onset or facts.last_step):
        facts = facts._replace(last_step=window[-1])
    return {
        "scm_id": -1 if episode.scm_id is None else int(episode.scm_id),
        "structure": episode.structure or "",
        "tier": facts.tier or 0,
        "n_vars": x_obs.shape[1],
        "length": x_obs.shape[0],
        "x_obs": x_obs,
        "x_int": x_int,
        "intervention_json": to_json(spec.to_dict(), fallback=lambda v: v.tolist()).decode(),
        "query_target": to_numpy(episode.query_target),
        "query_time": real_array(episode.query_time),
        "y_true": real_array(episode.y_true),
        "metadata_json": metadata_json(with_facts(metadata, facts)),
        "obs_times": None if episode.obs_times is None else real_array(episode.obs_times),
        "obs_mask": mask,
    }


def _shards_of_rows(rows: Iterator[dict[str, Any]]) -> Iterator[ShardRows]:
    for first in rows:
        batches, dtypes = [], set[Any]()
        for group in _row_groups(chain([first], rows)):
            batches.append(to_batch(group))
            dtypes.update(row[arm].dtype for row in group for arm in ("x_obs", "x_int"))
        yield ShardRows(batches, is_float32=dtypes == {np.dtype(np.float32)})


def _shards_of_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    shard: list[pa.RecordBatch] = []
    count = size = 0
    for batch in batches:
        while len(batch):
            fitting = batch.slice(0, SHARD_EPISODES - count)
            batch = batch.slice(len(fitting))
            shard.append(fitting)
            count += len(fitting)
            size += fitting.nbytes
            if count == SHARD_EPISODES or size >= SHARD_BYTES:
                yield shard
                shard, count, size = [], 0, 0
    if shard:
        yield shard


def _row_groups(rows: Iterator[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """Yield the row groups of one shard. Rows that do not fit stay in `rows`."""
    group: list[dict[str, Any]] = []
    total = flushed = 0
    for count, row in enumerate(rows, 1):
        group.append(row)
        total += 16 * row["x_obs"].size + len(row["metadata_json"]) + len(row["intervention_json"])
        if count == SHARD_EPISODES or total >= SHARD_BYTES:
            break
        if total - flushed >= BATCH_BYTES:
            yield group
            group, flushed = [], total
    if group:
        yield group


def to_batch(rows: list[dict[str, Any]]) -> pa.RecordBatch:
    columns = []
    for column in SCHEMA:
        cells = [row[column.name] for row in rows]
        if pa.types.is_list(column.type):
            dtype = column.type.value_type.to_pandas_dtype()  # a NumPy type, despite the name
            cells = [None if cell is None else np.asarray(cell, dtype).ravel() for cell in cells]
        columns.append(pa.array(cells, column.type))
    return pa.record_batch(columns, schema=SCHEMA)
