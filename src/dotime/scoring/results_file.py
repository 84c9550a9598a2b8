"""Saved results: one Parquet file, with the run and a checksum in its metadata."""

import hashlib
import io
import json
import re
from pathlib import Path
from typing import Any

import polars as pl

from dotime.errors import DataError, NotFoundError
from dotime.files import atomic_file

FORMAT_VERSION = 2
# The checksum covers every byte of the file, with this in its own place.
UNSIGNED = b"dotime-sha256:" + b"0" * 64


def write_results(path: Path, run: dict[str, Any], rows: pl.DataFrame) -> None:
    record = json.dumps({"format": FORMAT_VERSION, **run, "checksum": UNSIGNED.decode()})
    rows.write_parquet(buffer := io.BytesIO(), metadata={"dotime_results": record})
    content = buffer.getvalue()
    before, _, after = content.rpartition(UNSIGNED)
    with atomic_file(path) as draft:
        draft.write_bytes(before + _checksum(content) + after)


def read_results(path: Path) -> tuple[dict[str, Any], pl.DataFrame]:
    """The record of the run, and the rows."""
    if not path.is_file():
        raise NotFoundError(f"{path}: no such file")
    content = path.read_bytes()
    damaged = DataError(f"{path}: its checksum is wrong; the file was changed or damaged")
    checksums = re.findall(rb'"checksum": "(dotime-sha256:[0-9a-f]{64})"', content)
    if checksums and checksums[-1] != _checksum(content.replace(checksums[-1], UNSIGNED)):
        raise damaged
    try:
        record = json.loads(pl.read_parquet_metadata(content)["dotime_results"])
        version, rows = record.pop("format"), pl.read_parquet(content)
    except (pl.exceptions.PolarsError, OSError, KeyError, ValueError):
        raise DataError(f"{path}: not a file of results that dotime saved") from None
    if version not in (1, FORMAT_VERSION):
        raise DataError(f"{path}: saved in a newer format; upgrade dotime to read it")
    if version > 1 and not checksums:
        raise damaged
    record.pop("checksum", None)
    return record, rows


def _checksum(content: bytes) -> bytes:
    return b"dotime-sha256:" + hashlib.sha256(content).hexdigest().encode()
