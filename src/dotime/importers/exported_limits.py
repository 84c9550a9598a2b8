"""Writes and reads the limits of `with_inputs` in the footers of exported Parquet files."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dotime.core.input_limits import NO_LIMITS, InputLimits
from dotime.errors import DataError
from dotime.tables.file_kinds import is_parquet_name

FOOTER_KEY = "dotime_inputs"


def footer_of(limits: InputLimits) -> dict[str, str]:
    return {} if limits == NO_LIMITS else {FOOTER_KEY: json.dumps(limits._asdict())}


def recorded_limits(tables: Iterable[Any]) -> InputLimits:
    """Return the strictest limits in any of the tables, since a user may have rewritten some."""
    paths = [Path(table).expanduser() for table in tables if isinstance(table, str | os.PathLike)]
    found = [_limits_in(path) for path in paths if is_parquet_name(path) and path.is_file()]
    histories = [limits.history for limits in found if limits.history is not None]
    return InputLimits(min(histories, default=None), all(limits.graph for limits in found))


def _limits_in(path: Path) -> InputLimits:
    import polars as pl

    try:
        with path.open("rb") as file:
            return InputLimits(**json.loads(pl.read_parquet_metadata(file).get(FOOTER_KEY, "{}")))
    except (ValueError, TypeError, pl.exceptions.PolarsError) as error:
        raise DataError(f"{path}: its footer cannot be read ({error})") from None
