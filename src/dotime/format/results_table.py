"""Open files of saved results without importing the scoring code, so that SQL can read them.

Such a file is Parquet. Its metadata holds a record of the run and a checksum, as JSON.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl
from pydantic_core import from_json

from dotime.core.attribute_names import column_names
from dotime.errors import DataError, NotFoundError
from dotime.files import require_local

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

FORMAT_VERSION = 4
METADATA_KEY = "dotime_results"
# The checksum covers the whole file, with this placeholder where the checksum is stored.
UNSIGNED = b"dotime-sha256:" + b"0" * 64
RESULTS_SUFFIXES = (".parquet", ".pq")


def checksum(content: bytes) -> bytes:
    return b"dotime-sha256:" + hashlib.sha256(content).hexdigest().encode()


def open_results(path: Path) -> tuple["ParquetFile", dict[str, Any], int]:
    """Check the file, and return it with the record of its run and its format's version."""
    # Imported here, because every query imports this module and most need no pyarrow.
    import pyarrow as pa
    import pyarrow.parquet as pq

    if not path.is_file():
        require_local(path)
        raise NotFoundError(f"{path}: no such file")
    content = path.read_bytes()
    wrong_checksum = DataError(f"{path}: its checksum is wrong; the file was changed or damaged")
    checksums = re.findall(rb'"checksum": "(dotime-sha256:[0-9a-f]{64})"', content)
    if checksums and checksums[-1] != checksum(content.replace(checksums[-1], UNSIGNED)):
        raise wrong_checksum
    # Format 1 has no checksum, so these bytes may be damaged. Polars can abort the process on such
    # a file, where pyarrow raises.
    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        document = json.loads((file.metadata.metadata or {})[METADATA_KEY.encode()])
        version = document.pop("format")
    except (pa.ArrowException, OSError, KeyError, ValueError, TypeError, AttributeError):
        raise DataError(f"{path}: not a file of results that dotime saved") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise DataError(f"{path}: saved in a newer format; upgrade dotime to read it")
    if version > 1 and not checksums:
        raise wrong_checksum
    return file, document, version


def results_files(path: Path) -> list[Path]:
    """List the Parquet files in a folder. A path that is not a folder is returned alone."""
    if not path.is_dir():
        return [path]
    files = [file for file in path.glob("[!.]*") if file.suffix.lower() in RESULTS_SUFFIXES]
    if not files:
        raise NotFoundError(f"{path}: this folder has no .parquet file of results")
    return sorted(files)


def with_attributes(rows: pl.DataFrame, other_columns: Iterable[str] = ()) -> pl.DataFrame:
    """Replace the JSON of the user's attributes with a column for each of its keys."""
    texts = rows["attributes"].fill_null("{}")
    distinct: list[dict[str, Any]] = [from_json(text) for text in texts.unique().sort()]
    positions = texts.rank("dense") - 1
    keys = list(dict.fromkeys(key for own in distinct for key in own))
    names = column_names(keys, taken=[*other_columns, *rows.columns, "quantile", "regime"])
    columns = [
        gathered(
            pl.Series(name, [_real(own.get(key)) for own in distinct], strict=False), positions
        )
        for key, name in names.items()
    ]
    return rows.drop("attributes").hstack(columns)


def _real(value: Any) -> Any:
    """Treat NaN and infinities as missing values, as the `attributes` view does."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def gathered(column: pl.Series, positions: Any) -> pl.Series:
    """Gather from a column. `Series.gather` alone would read a name like "^a.*$" as a pattern."""
    return column.alias("values").gather(positions).alias(column.name)
