"""Building a suite's index from its shards, and holding it to its contract."""

import json
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from dotime.errors import DataError
from dotime.format.contracts import Episodes
from dotime.format.manifest import Manifest
from dotime.format.report import Report
from dotime.format.shards import read_ahead, read_batches
from dotime.progress import progress
from dotime.published.conventions import Conventions
from dotime.store.decoding import decode_shard
from dotime.store.index_schema import complete


def write_index(
    path: Path, manifest: Manifest, shards: Sequence[Path], counts: Sequence[int], repair: bool
) -> None:
    conventions, starts = Conventions(manifest, shards), [0, *accumulate(counts)]
    summary = {"fits_float32": True, "repaired": False}

    def batches() -> Iterator[tuple[int, pa.RecordBatch]]:
        for number, shard in enumerate(shards):
            for batch in read_batches(shard, use_threads=False):  # the other core is decoding
                summary["fits_float32"] = summary["fits_float32"] and _fits_float32(batch)
                yield number, batch

    empty = complete([], 0, 0)
    episodes = [_episodes(empty)]
    options = {
        "use_dictionary": False,
        "write_page_checksum": True,
        "write_statistics": ["shard", "episode"],
    }
    with (
        pq.ParquetWriter(path, empty.to_arrow().schema, **options) as writer,
        progress(f"Checking {manifest.name}", starts[-1], "episodes") as advance,
    ):
        for number, group in groupby(read_ahead(batches()), key=lambda item: item[0]):
            rows, start = (batch for _, batch in group), starts[number]
            findings = decode_shard(rows, shards[number], start, conventions, repair=repair)
            index = complete(findings, number, start)
            writer.write_table(index.to_arrow())
            episodes.append(_episodes(index))
            summary["repaired"] |= index["obs_columns"].null_count() < len(index)
            advance(len(index))
        writer.add_key_value_metadata({"dotime": json.dumps(summary)})
    report = Report(manifest.name, shards, starts)
    report.check("episodes", Episodes, pl.concat(episodes))
    if not report:
        raise DataError(str(report.failures[0]))


def _episodes(index: pl.DataFrame) -> pl.DataFrame:
    """The `episodes` view, less the metadata: that was parsed already, and can be large."""
    blank = pl.lit("")
    return index.with_columns(suite=blank, metadata=blank).select(*Episodes.to_schema().columns)


def _fits_float32(batch: pa.RecordBatch) -> bool:
    for arm in ("x_obs", "x_int"):
        values = batch[arm].values.to_numpy(zero_copy_only=False)
        with np.errstate(over="ignore"):
            changed = values.astype(np.float32) != values
        if changed.any() and not np.isnan(values[changed]).all():
            return False
    return True
