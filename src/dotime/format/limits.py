"""The limits on a shard's size, checked before anything large is decompressed."""

from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dotime.errors import DataError

MAX_EPISODES = 5_000_000
MAX_CELLS = 50_000_000  # of one arm of one episode
MAX_TEXT_BYTES, MAX_TEXT_BYTES_AN_EPISODE = 256 << 20, 128 << 10  # the two are added
# A shard with no more values than this beyond its shapes is read, so its error names the episode.
SPARE_VALUES = 4_000_000
LISTS = ("x_obs", "x_int", "obs_mask", "obs_times", "query_target", "query_time", "y_true")
TEXTS = ("structure", "intervention_json", "metadata_json")


def rows_per_batch(path: Path, shard: pq.ParquetFile, batch_bytes: int) -> int:
    """How many rows take about `batch_bytes`. Raises DataError for a shard past the limits."""
    footer = shard.metadata
    if footer.num_rows > MAX_EPISODES:
        raise DataError(f"{path}: {footer.num_rows:,} episodes, over the limit of {MAX_EPISODES:,}")
    n_values, n_bytes, n_stored = Counter[str](), Counter[str](), Counter[str]()
    for group in map(footer.row_group, range(footer.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            name = chunk.path_in_schema.partition(".")[0]
            n_values[name] += chunk.num_values
            n_bytes[name] += chunk.total_uncompressed_size
            n_stored[name] += chunk.total_compressed_size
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
    if (largest := min(cells.max(initial=0), most_values)) > MAX_CELLS:
        raise DataError(
            f"{path}: an episode has {cells.max():,.0f} cells, over the limit of {MAX_CELLS:,}"
        )
    limit = MAX_TEXT_BYTES + MAX_TEXT_BYTES_AN_EPISODE * footer.num_rows
    text = sum(n_bytes[name] for name in TEXTS)
    if text <= limit:  # Parquet stores a repeated text once, so a small column can unpack to a lot
        text += sum(_unpacked_size(path, name) for name in TEXTS if n_stored[name] < 1 << 18)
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
