"""Checks and decodes episodes before they are written, one shard at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dotime.core.json_columns import collector_paused
from dotime.core.metadata import with_source_episodes
from dotime.core.ragged import Ragged
from dotime.errors import DataError
from dotime.format.rows import RowError, refuse
from dotime.format.shards import SCHEMA
from dotime.format.writer import (
    Content,
    cut_into_shards,
)
from dotime.store.decoding import DECODED, decode, wrong_answers
from dotime.store.index import with_column

SOURCE_EPISODE = "source_episode"  # an extra column in a copy's rows, which goes into metadata


class CheckedShard(NamedTuple):
    batches: list[pa.RecordBatch]
    rows: pa.Table  # decoded
    is_float32: bool


def checked_shards(
    content: Content, *, strict: bool = True, first: int = 0
) -> Iterator[CheckedShard]:
    """Cut the episodes into shards and decode them. Errors count the episodes from `first`.

    With `strict`, an episode that `validate` would report is refused.
    """
    for shard in cut_into_shards(content):
        batches, parts = [], []
        for batch in shard.batches:
            try:
                with collector_paused():
                    batch, rows = _checked(batch, strict=strict)
            except RowError as error:
                raise DataError(f"episode {first + error.row}: {error}") from None
            batches.append(batch)
            parts.append(rows)
            first += len(batch)
        yield CheckedShard(batches, pa.Table.from_batches(parts, DECODED), shard.is_float32)


def _checked(batch: pa.RecordBatch, *, strict: bool) -> tuple[pa.RecordBatch, pa.RecordBatch]:
    """Return the rows to store, and the decoded rows for the index."""
    if strict:
        batch = _with_missing_cells_marked(batch)
    # No conventions are needed, since dotime writes every fact explicitly.
    rows = decode(batch, lambda _: {}, repair=True)
    refuse(rows["misfit"].is_valid().to_numpy(False), lambda row: rows["misfit"][row].as_py())
    if strict:
        _refuse_invalid(batch, rows)
    if SOURCE_EPISODE in batch.schema.names:
        # This comes after decoding, which is quicker while rows have equal metadata.
        sources = batch[SOURCE_EPISODE].to_numpy().tolist()
        stored = indexed = _with_sources(batch["metadata_json"], sources)
        # They differ, for example, if a repair is still to be made.
        if rows["metadata"] != batch["metadata_json"]:
            indexed = _with_sources(rows["metadata"], sources)
        rows = with_column(rows, "metadata", indexed)
        batch = with_column(batch, "metadata_json", stored).select(SCHEMA.names)
    return batch, rows


def _with_sources(metadata: pa.Array, sources: list[int]) -> pa.Array:
    texts = metadata.to_numpy(zero_copy_only=False).tolist()
    return pa.array(with_source_episodes(texts, sources), pa.string())


def _with_missing_cells_marked(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Make each missing cell both masked and NaN in episodes with a mask, as the format asks."""
    mask, x_obs = Ragged.from_arrow(batch["obs_mask"]), Ragged.from_arrow(batch["x_obs"])
    has_mask = mask.sizes > 0
    if not has_mask.any() or (mask.sizes != x_obs.sizes)[has_mask].any():
        return batch  # decoding reports a mask of the wrong size
    is_masked = x_obs.each(has_mask)
    values = x_obs.values.copy()
    values[is_masked] = np.where(mask.values, values[is_masked], np.nan)
    observed = mask.like(~np.isnan(values[is_masked]))
    batch = with_column(batch, "x_obs", x_obs.like(values).to_arrow())
    return with_column(batch, "obs_mask", observed.to_arrow(empty_as_null=True))


def _refuse_invalid(batch: pa.RecordBatch, rows: pa.RecordBatch) -> None:
    refuse(
        wrong_answers(batch, rows),
        lambda _: "y_true is not the value that the episode has at its query's row and variable",
    )
    refuse(batch["scm_id"].to_numpy() < -1, lambda _: "scm_id is negative")
    edges = rows["edges"]
    source, target, lag = edges.flatten().flatten().to_numpy().reshape(-1, 3).T
    is_loop = (source == target) & (lag == 0)
    refuse(
        Ragged(is_loop, np.diff(edges.offsets.to_numpy())).any(is_loop),
        lambda _: "its graph has an edge from a variable to itself at lag 0",
    )
