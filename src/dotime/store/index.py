"""Building a suite's index: checksum, decode and validate every shard, once."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from dotime.errors import DataError
from dotime.progress import progress
from dotime.release.contracts import Episodes
from dotime.release.manifest import Manifest
from dotime.release.report import Report
from dotime.release.shards import count_episodes, read_batches, verify_md5
from dotime.store.cache import DECODING_VERSION, derive, digest
from dotime.store.decode import decode_shard
from dotime.store.explain import Conventions
from dotime.store.forks import require_polars
from dotime.store.index_schema import complete


def ensure_index(
    folder: Path, manifest: Manifest, root: Path, *, repair: bool, hashed: bool
) -> dict[str, Any]:
    """Verify the shards, and build their index unless the same content has one already.

    `hashed` says that this process has just computed the manifest's md5s from these files.
    """
    paths = [folder / shard.file for shard in manifest.shards]
    counts, extended = count_episodes(folder, manifest)
    with ThreadPoolExecutor(1) as pool:
        unverified = () if hashed else manifest.shards
        checks = {
            shard: pool.submit(verify_md5, folder / shard.file, shard.md5) for shard in unverified
        }
        md5s = [shard.md5 or checks[shard].result() for shard in manifest.shards]
        read_as = (manifest.name, manifest.version, bool(manifest.ours), repair)
        key = digest(DECODING_VERSION, read_as, md5s)

        def verify() -> None:
            for check in checks.values():
                check.result()

        def build(draft: Path) -> None:
            require_polars(f"opening {folder} for the first time")
            try:
                _write_index(draft, manifest, paths, counts, repair)
            finally:
                verify()  # a wrong checksum explains whatever else went wrong

        index = derive(root, f"index/{key}.parquet", build, magic=b"PAR1")
        verify()
    summary = json.loads(pq.read_metadata(index).metadata[b"dotime"])
    return dict(summary, key=key, index=index, md5s=md5s, counts=counts, extended=extended)


def _write_index(
    path: Path, manifest: Manifest, shards: Sequence[Path], counts: Sequence[int], repair: bool
) -> None:
    conventions, starts = Conventions(manifest, shards), [0, *accumulate(counts)]
    summary = {"fits_float32": True, "repaired": False}
    report = Report(manifest.name, shards, starts)
    schema = complete([], 0, 0).to_arrow().schema

    def batches(shard: Path) -> Iterator[pa.RecordBatch]:
        for batch in read_batches(shard):
            summary["fits_float32"] = summary["fits_float32"] and _fits_float32(batch)
            yield batch

    with (
        pq.ParquetWriter(
            path, schema, use_dictionary=False, write_statistics=["shard", "episode"]
        ) as writer,
        progress(f"Checking {manifest.name}", sum(counts), "episodes") as advance,
    ):
        for number, (shard, start) in enumerate(zip(shards, starts, strict=False)):
            findings = decode_shard(batches(shard), shard, start, conventions, repair=repair)
            index = complete(findings, number, start)
            report.check("episodes", Episodes, index.with_columns(suite=pl.lit("")))
            if not report:
                raise DataError(str(report.failures[0]))
            writer.write_table(index.to_arrow())
            summary["repaired"] |= index["obs_columns"].null_count() < len(index)
            advance(len(index))
        writer.add_key_value_metadata({"dotime": json.dumps(summary)})


def _fits_float32(batch: pa.RecordBatch) -> bool:
    for arm in ("x_obs", "x_int"):
        values = batch[arm].values.to_numpy(zero_copy_only=False)
        with np.errstate(over="ignore"):
            changed = values.astype(np.float32) != values
        if changed.any() and not np.isnan(values[changed]).all():
            return False
    return True
