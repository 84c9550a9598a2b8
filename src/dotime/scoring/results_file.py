"""Saved results: one Parquet file, with the run and a checksum in its metadata."""

import hashlib
import io
import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import polars as pl
from polars import col

from dotime.errors import DataError, NotFoundError
from dotime.files import atomic_file
from dotime.scoring.run_record import LAST_ROW, Run

FORMAT_VERSION = 2
# The checksum covers every byte of the file, with this in its own place.
UNSIGNED = b"dotime-sha256:" + b"0" * 64
FIRST_EPISODE_COLUMN = "name"  # the columns before it are the queries'


def write_results(path: Path, run: Run, rows: pl.LazyFrame) -> None:
    record = json.dumps({"format": FORMAT_VERSION, **asdict(run), "checksum": UNSIGNED.decode()})
    rows.sink_parquet(buffer := io.BytesIO(), metadata={"dotime_results": record})
    content = buffer.getvalue()
    before, _, after = content.rpartition(UNSIGNED)
    with atomic_file(path) as draft:
        draft.write_bytes(before + _checksum(content) + after)


def read_results(path: Path) -> tuple[Run, pl.DataFrame, pl.DataFrame]:
    """The record of the run, the queries and the episodes."""
    if not path.is_file():
        raise NotFoundError(f"{path}: no such file")
    content = path.read_bytes()
    damaged = DataError(f"{path}: its checksum is wrong; the file was changed or damaged")
    checksums = re.findall(rb'"checksum": "(dotime-sha256:[0-9a-f]{64})"', content)
    if checksums and checksums[-1] != _checksum(content.replace(checksums[-1], UNSIGNED)):
        raise damaged
    try:
        record = json.loads(pl.read_parquet_metadata(content)["dotime_results"])
        is_known = (version := record.pop("format")) in (1, FORMAT_VERSION)
        tables = _tables(pl.scan_parquet(content)) if is_known else None
    except (pl.exceptions.PolarsError, OSError, KeyError, ValueError):
        raise DataError(f"{path}: not a file of results that dotime saved") from None
    if tables is None:
        raise DataError(f"{path}: saved in a newer format; upgrade dotime to read it")
    if version > 1 and not checksums:
        raise damaged
    record.pop("checksum", None)
    try:
        record = _from_format_1(record, tables[1]) if version == 1 else record
        return Run(**record | {"levels": tuple(record.get("levels", ()))}), *tables
    except (TypeError, KeyError):
        raise DataError(f"{path}: the record of its run is damaged") from None


def _tables(rows: pl.LazyFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    names = rows.collect_schema().names()
    split = names.index(FIRST_EPISODE_COLUMN)
    episodes = rows.filter(col("query").fill_null(0) == 0).select("episode", *names[split:])
    return rows.select(names[:split]).collect().rechunk(), episodes.collect().rechunk()


def _from_format_1(record: dict[str, Any], episodes: pl.DataFrame) -> dict[str, Any]:
    """It has no scales. On Interfere, all but methods were measured against an earlier row."""
    is_relative = record.pop("scenarios")
    is_earlier = is_relative and "response_hold_rmse" not in episodes
    return record | {
        "default_metric": "relative_rmse" if is_relative else "rmse",
        "baseline": "the row before the last training row" if is_earlier else LAST_ROW,
    }


def _checksum(content: bytes) -> bytes:
    return b"dotime-sha256:" + hashlib.sha256(content).hexdigest().encode()
