"""Writing episodes as a suite folder in the release format."""

import json
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import PydanticSerializationError, to_json

from dotime.core.episode import Episode
from dotime.core.tensors import to_numpy
from dotime.errors import DataError
from dotime.format.manifest import FORMAT_VERSION, MANIFEST
from dotime.format.shards import BATCH_BYTES, SCHEMA, md5_of
from dotime.version import VERSION

SHARD_EPISODES = 5000
SHARD_BYTES = 64 << 20


def write_suite(
    episodes: Iterable[Episode], folder: Path, header: Mapping[str, Any], ours: Mapping[str, Any]
) -> None:
    """Fill an empty folder. `header` and `ours` go in the manifest, read after the last episode."""
    structures: set[str] = set()
    dtypes: set[Any] = set()

    def rows() -> Iterator[dict[str, Any]]:
        for position, episode in enumerate(episodes):
            try:
                row = _to_row(episode)
            except (ValueError, TypeError, IndexError, PydanticSerializationError) as error:
                raise DataError(f"episode {position}: {error}") from error
            structures.add(row["structure"])
            dtypes.update((row["x_obs"].dtype, row["x_int"].dtype))
            yield row

    shards = _write_shards(rows(), folder)
    single = dtypes == {np.dtype(np.float32)}
    manifest = {
        "license": "",
        "seed": None,
        **header,
        "schema_version": "2",
        "package_version": VERSION,
        "n_episodes": sum(shard["n_episodes"] for shard in shards),
        "structures": sorted(structures - {""}),
        "shards": shards,
        "dotime": {**ours, "format": FORMAT_VERSION, "dtype": "float32" if single else "float64"},
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def _to_row(episode: Episode) -> dict[str, Any]:
    x_obs, x_int = to_numpy(episode.x_obs), to_numpy(episode.x_int)
    if x_obs.ndim != 2 or x_obs.shape != x_int.shape:
        raise DataError(f"the arms need one shape (T, N), not {x_obs.shape} and {x_int.shape}")
    mask = episode.obs_mask
    if mask is not None and tuple(mask.shape) != x_obs.shape:
        raise DataError(f"obs_mask has shape {tuple(mask.shape)}, and x_obs {x_obs.shape}")
    metadata = {**episode.metadata, "query_time_idx": episode.query_time_idx.tolist()}
    window, n_times = episode.intervention.window, len(episode.intervention.times)
    if window and (len(window) > n_times == 1 or "window_end_idx" in metadata):
        metadata["window_end_idx"] = window[-1]
    tier = metadata.get("tier")
    return {
        "scm_id": -1 if episode.scm_id is None else int(episode.scm_id),
        "structure": episode.structure or "",
        "tier": int(tier) if isinstance(tier, int | np.integer) else 0,
        "n_vars": x_obs.shape[1],
        "length": x_obs.shape[0],
        "x_obs": x_obs,
        "x_int": x_int,
        "intervention_json": _json(episode.intervention.to_dict()),
        "query_target": to_numpy(episode.query_target),
        "query_time": to_numpy(episode.query_time),
        "y_true": to_numpy(episode.y_true),
        "metadata_json": _json(metadata),
        "obs_times": None if episode.obs_times is None else to_numpy(episode.obs_times),
        "obs_mask": None if mask is None else to_numpy(mask),
    }


def _json(value: Any) -> str:
    return to_json(value, fallback=lambda array: array.tolist()).decode()


def _write_shards(rows: Iterator[dict[str, Any]], folder: Path) -> list[dict[str, Any]]:
    """Cut by bytes as well as by count, so that memory does not depend on the episodes' size."""
    shards: list[tuple[Path, int, Future[str]]] = []
    # Encoding and hashing release the GIL, so they overlap with the making of the next rows.
    with ThreadPoolExecutor(1) as encoder, ThreadPoolExecutor(1) as hasher:
        for first in rows:
            path = folder / f"shard-{len(shards):04d}.parquet"
            count = _write_shard(chain([first], rows), path, encoder)
            shards.append((path, count, hasher.submit(md5_of, path)))
    return [{"file": path.name, "n_episodes": n, "md5": md5.result()} for path, n, md5 in shards]


def _write_shard(rows: Iterator[dict[str, Any]], path: Path, encoder: ThreadPoolExecutor) -> int:
    count = 0
    writing: Future[None] | None = None
    with pq.ParquetWriter(
        path, SCHEMA, compression="snappy", use_dictionary=["structure"], write_statistics=False
    ) as writer:
        try:
            for group in _row_groups(rows):
                count += len(group)
                if writing:
                    writing.result()
                writing = encoder.submit(writer.write_batch, _to_batch(group))
        finally:
            if writing:
                writing.result()
    return count


def _row_groups(rows: Iterator[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """The groups of one shard. Rows that do not fit stay in `rows`."""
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


def _to_batch(rows: list[dict[str, Any]]) -> pa.RecordBatch:
    columns = []
    for field in SCHEMA:
        cells = [row[field.name] for row in rows]
        if pa.types.is_list(field.type):
            dtype = field.type.value_type.to_pandas_dtype()  # a NumPy type, despite the name
            cells = [None if cell is None else np.asarray(cell, dtype).ravel() for cell in cells]
        columns.append(pa.array(cells, field.type))
    return pa.record_batch(columns, schema=SCHEMA)
