"""Building a suite's index from its shards, and holding it to its contract."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dotime.core.garbage import collector_paused
from dotime.errors import DataError
from dotime.format.manifest import Manifest
from dotime.format.report import Report
from dotime.format.rows import RowError
from dotime.progress import progress
from dotime.published.conventions import Conventions
from dotime.store.decoding import EpisodeError, decode
from dotime.store.first_read import fits_float32, narrow_batches
from dotime.store.index_schema import EPISODE_COLUMNS, INDEX
from dotime.store.units import Units

THREADS = 2


def write_index(
    path: Path, manifest: Manifest, shards: Sequence[Path], counts: Sequence[int], repair: bool
) -> None:
    conventions, starts = Conventions(manifest, shards), [0, *accumulate(counts)]
    summary: dict[str, Any] = {"fits_float32": True, "repaired": False, "misfit": None}

    def decode_shard(number: int) -> pa.Table:
        parts, first = [], starts[number]
        for batch in narrow_batches(shards[number]):
            try:
                decoded = decode(batch, conventions.implied, repair=repair)
            except RowError as error:
                raise EpisodeError(shards[number], first + error.row, error) from None
            if not fits_float32(batch):
                summary["fits_float32"] = False
            episodes = np.arange(first, first := first + len(batch))
            keys = [np.full(len(batch), number), episodes - starts[number], episodes]
            parts.append(pa.record_batch([*keys, *decoded.columns], schema=INDEX))
        return pa.Table.from_batches(parts, INDEX)

    units, episodes = Units(), []
    with (
        collector_paused(),
        ThreadPoolExecutor(THREADS) as pool,
        open_index_writer(path) as writer,
        progress(f"Checking {manifest.name}", starts[-1], "episodes") as advance,
    ):
        tables = _in_order(pool, decode_shard, range(len(shards)))
        import_module("dotime.format.contracts")  # slow, so done while the shards are read
        for table in map(units.fill, tables):
            for row in table.filter(pc.is_valid(table["misfit"]))[:1].to_pylist():
                fault = EpisodeError(shards[row["shard"]], row["episode"], row["misfit"])
                if not manifest.is_from_first_release:
                    raise fault
                summary["misfit"] = summary["misfit"] or f"Episode {fault.episode}: {fault.cause}."
            writer.write_table(table)
            episodes.append(table.select(["episode", *EPISODE_COLUMNS]).drop("metadata"))
            summary["repaired"] |= table["obs_columns"].null_count < len(table)
            advance(len(table))
        writer.add_key_value_metadata({"dotime": json.dumps(summary)})
    if units.clash():
        _rewrite(path, lambda table: units.settle(table, shared=manifest.is_from_first_release))
    if episodes:
        _check(pa.concat_tables(episodes), Report(manifest.name, shards, starts))


def open_index_writer(path: Path) -> pq.ParquetWriter:
    """Write a shard's rows in one call, so that no row group has rows of two."""
    return pq.ParquetWriter(
        path,
        INDEX,
        use_dictionary=False,
        write_page_checksum=True,
        write_statistics=["shard", "episode"],
    )


def _in_order(
    pool: ThreadPoolExecutor, work: Callable[[int], pa.Table], numbers: Iterable[int]
) -> Iterator[pa.Table]:
    """Like `pool.map`, but only a few results ahead of the reader, which bounds memory."""
    tasks = (pool.submit(work, number) for number in numbers)
    ahead = deque(islice(tasks, 2 * THREADS))

    def results() -> Iterator[pa.Table]:
        while ahead:
            table = ahead.popleft().result()
            ahead.extend(islice(tasks, 1))
            yield table

    return results()


def _rewrite(path: Path, change: Callable[[pa.Table], pa.Table]) -> None:
    with pq.ParquetFile(pa.BufferReader(path.read_bytes())) as old, open_index_writer(path) as new:
        for group in range(old.num_row_groups):
            new.write_table(change(old.read_row_group(group)).cast(INDEX))
        new.add_key_value_metadata({"dotime": old.metadata.metadata[b"dotime"]})


def _check(episodes: pa.Table, report: Report) -> None:
    from dotime.format.contracts import Episodes

    # The metadata was parsed already, and can be large.
    rows = pl.DataFrame(episodes).with_columns(suite=pl.lit(""), metadata=pl.lit(""))
    report.check("episodes", Episodes, rows)
    if not report:
        raise DataError(str(report.failures[0]))
