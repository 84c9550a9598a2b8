"""Converts users' frames, Parquet files and folders of Parquet parts to Polars frames.

Polars refuses or mangles some ordinary types, such as UUIDs, integers past 64 bits and offsets like
+05:30, so those are converted on the way in. pandas is imported only for data that came from it.
"""

import json
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from functools import partial
from importlib import import_module
from itertools import groupby
from numbers import Real
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from uuid import UUID

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from polars import col

from dotime.errors import DataError, UsageError, first_few
from dotime.tables.file_kinds import parquet_parts

PART = "file of the row"
EMPTY_PARTITION = "__HIVE_DEFAULT_PARTITION__"
CHANGE_LOGS = ("_delta_log", ".hoodie")
INTERVALS = {"left": "[{}, {})", "right": "({}, {}]", "both": "[{}, {}]", "neither": "({}, {})"}


def column(*names: str) -> pl.Expr:
    """Select columns by their exact names. `col` would treat `*` and `^a.*$` as patterns."""
    return pl.selectors.by_name(names).as_expr()


def lazy_frame(frame: Any, role: str) -> pl.LazyFrame:
    if isinstance(frame, pl.LazyFrame):
        return frame
    if isinstance(frame, pa.Table):
        return _with_uuids(pl.LazyFrame(frame.cast(_in_utc(frame.schema))), frame.schema)
    try:
        rows = _data_frame(frame, role)
    except DataError:
        raise
    except (TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(
            f"{role} must be a frame or a path, and this {type(frame).__name__} cannot be read as "
            f"a table: {cause}"
        ) from None
    objects = [values for values in rows if values.dtype == pl.Object]
    uuids = [values for values in objects if any(isinstance(value, UUID) for value in values)]
    return rows.with_columns(pl.Series(values.name, _texts(values)) for values in uuids).lazy()


def with_pandas_types(rows: pl.LazyFrame, origin: str) -> pl.LazyFrame:
    """Convert pandas periods to their start times, and pandas intervals to text.

    Arrow stores both as bare numbers, which would be misread.
    """
    converted = []
    for name, dtype in rows.collect_schema().items():
        if not isinstance(dtype, pl.BaseExtension) or not dtype.ext_name().startswith("pandas."):
            continue
        stored, notes = column(name).ext.storage(), json.loads(dtype.ext_metadata() or "{}")
        if dtype.ext_name() == "pandas.period":
            starts = partial(_period_starts, frequency=notes.get("freq"), origin=origin)
            converted.append(stored.map_batches(starts, pl.Datetime("us")))
        elif dtype.ext_name() == "pandas.interval":
            ends = stored.struct.field("left"), stored.struct.field("right")
            converted.append(pl.format(INTERVALS[notes["closed"]], *ends).alias(name))
    return rows.with_columns(converted)


def _period_starts(counts: pl.Series, frequency: str, origin: str) -> pl.Series:
    try:
        pandas = import_module("pandas")
    except ImportError:
        raise DataError(f"{origin}: holds pandas Periods; install pandas, or save dates") from None
    no_time = np.iinfo(np.int64).min
    periods = pandas.PeriodIndex.from_ordinals(counts.fill_null(no_time).to_numpy(), freq=frequency)
    return pl.Series(periods.to_timestamp().to_numpy()).cast(pl.Datetime("us"))


def _data_frame(frame: Any, role: str) -> pl.DataFrame:
    if isinstance(frame, pl.DataFrame):
        return frame
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(frame, pandas.DataFrame | pandas.Series):
        return _from_pandas(pandas.DataFrame(frame), role)
    if isinstance(frame, list | tuple) and frame and isinstance(frame[0], Mapping):
        # Polars infers each type from the first rows, so 1.5 after many zeros would become 1.
        names = dict.fromkeys(name for row in frame for name in row)
        frame = {name: [row.get(name) for row in frame] for name in names}
    if not isinstance(frame, Mapping):
        return pl.DataFrame(frame, strict=False, infer_schema_length=None)
    # Polars broadcasts a single value with `col`, which treats some names as patterns. So the
    # columns are numbered at first, and named afterwards.
    columns = {str(number): _plain_column(values) for number, values in enumerate(frame.values())}
    rows = pl.DataFrame(columns, strict=False, infer_schema_length=None)
    rows.columns = [str(name) for name in frame]
    return rows


def _plain_column(values: Any) -> Any:
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(values, pandas.Series | pandas.Index | pandas.Categorical):
        return _pandas_column(pandas.Series(values))
    if isinstance(values, UUID):
        return str(values)
    if isinstance(values, list | tuple) and _needs_text(values):
        return _texts(values)
    return values


def _needs_text(values: Sequence[Any]) -> bool:
    """Tell whether Polars would damage these values unless they are converted to text first.

    For example, it gives all dates the first one's time zone, and drops integers beyond 64 bits.
    """
    kinds = set(map(type, values)) - {type(None)}
    if any(issubclass(kind, date) for kind in kinds):
        zones = {str(getattr(value, "tzinfo", None)) for value in values if value is not None}
        is_offset = any(zone.startswith(("UTC+", "UTC-", "tzoffset", "pytz")) for zone in zones)
        return len(kinds) > 1 or len(zones) > 1 or is_offset
    if kinds == {int}:
        return any(abs(value) >= 2**63 for value in values if value is not None)
    return any(issubclass(kind, UUID) or kind.__name__ == "Interval" for kind in kinds)


def _texts(values: Any) -> list[str | None]:
    return [None if value is None else _text(value) for value in values]


def _text(value: Any) -> str:
    return str(getattr(value, "start_time", value))  # A pandas Period becomes its start time.


def _from_pandas(frame: Any, role: str) -> pl.DataFrame:
    names = [str(name) for name in frame.columns]
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(f"{role}: has the column {name!r} twice")
    columns = {name: values for name, (_, values) in zip(names, frame.items(), strict=True)}
    for level, name in enumerate(frame.index.names):
        if name is not None and str(name) not in columns:
            columns[str(name)] = frame.index.get_level_values(level).to_series()
    return pl.DataFrame({name: _pandas_column(values) for name, values in columns.items()})


def _pandas_column(values: Any) -> pl.Series:
    pandas = sys.modules["pandas"]
    if isinstance(values.dtype, pandas.CategoricalDtype):
        values = pandas.Series(values.to_numpy())
    if isinstance(values.dtype, pandas.PeriodDtype):
        values = values.dt.to_timestamp()
    if isinstance(values.dtype, pandas.IntervalDtype):
        values = values.astype(object)
    if isinstance(values.dtype, pandas.ArrowDtype):
        return lazy_frame(pa.table({"cell": values}), "a column").collect().to_series()
    if isinstance(values.dtype, pandas.DatetimeTZDtype):
        values = values.dt.tz_convert("UTC")
    if values.dtype == object:
        present = values.dropna().tolist()
        kinds = set(map(type, present))
        is_mixed = len(kinds) > 1
        has_moments = any(issubclass(kind, datetime | pandas.Period) for kind in kinds)
        if is_mixed and all(issubclass(kind, Real | np.bool_) for kind in kinds):
            values = pandas.to_numeric(values.map(lambda number: number * 1, na_action="ignore"))
        elif is_mixed or has_moments or _needs_text(present):
            # As text, each value keeps its own zone, and is read as it would be in a CSV.
            values = values.map(_text, na_action="ignore")
    return pl.Series("cell", values, nan_to_null=True)


def scan_file(path: Path) -> pl.LazyFrame:
    schema = _schema_of(path)
    rows = _scan_alike([path.resolve()], schema).drop(PART)
    # pandas stores a RangeIndex only in the file's metadata, so its column is rebuilt here.
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] not in (None, *schema.names):
            count = pl.int_range(pl.len()) * index["step"] + index["start"]
            rows = rows.with_columns(count.alias(str(index["name"])))
    return rows


def scan_folder(folder: Path) -> pl.LazyFrame:
    """Scan all the Parquet parts in a folder as one table. Folders named key=value add columns."""
    for log in CHANGE_LOGS:
        if (folder / log).exists():
            raise DataError(
                f"{folder}: only its {log} says which parts are current; read it with its own "
                "library and pass the frame, or write it as plain Parquet"
            )
    root = folder.resolve()
    parts = parquet_parts(root)
    if not parts:
        raise DataError(f"{folder}: the folder has no Parquet file")
    alike: list[tuple[pa.Schema, list[Path]]] = []
    for schema, run in groupby(parts, _schema_of):
        earlier = next((paths for other, paths in alike if other == schema), None)
        if earlier is None:
            alike.append((schema, list(run)))
        else:
            earlier.extend(run)
    scans = {paths[0]: _scan_alike(paths, schema) for schema, paths in alike}
    rows = _joined({path: with_pandas_types(scan, str(path)) for path, scan in scans.items()})

    # The keys are parsed here, because Polars would also take keys from the parent folders.
    keys = {part.as_posix(): _partition(part.relative_to(root)) for part in parts}
    names = dict.fromkeys(name for found in keys.values() for name in found)
    stored = rows.collect_schema()
    for name in (name for name in names if name not in stored):
        values = _partition_column([found.get(name) for found in keys.values()])
        rows = rows.with_columns(col(PART).replace_strict(list(keys), values).alias(name))
    return rows.drop(PART)


def _schema_of(path: Path) -> pa.Schema:
    try:
        with path.open("rb") as file:
            return pq.read_schema(file)
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{path}: cannot be read as Parquet: {error}") from None


def _scan_alike(paths: list[Path], schema: pa.Schema) -> pl.LazyFrame:
    """Scan files that share a schema, and put each row's file name in the column PART."""
    names = [path.as_posix() for path in paths]
    readable = _in_utc(schema)
    if readable == schema:
        rows = pl.scan_parquet(names, glob=False, hive_partitioning=False, include_file_paths=PART)
        return _with_uuids(rows, schema)
    from pyarrow.dataset import dataset  # slow to import

    scans = []
    for name in names:
        scan = pl.scan_pyarrow_dataset(dataset(name, readable), allow_pyarrow_filter=False)
        scans.append(scan.with_columns(pl.lit(name).alias(PART)))
    return _with_uuids(pl.concat(scans), schema)


def _in_utc(schema: pa.Schema) -> pa.Schema:
    """Replace time zones that are bare offsets with UTC. The instants do not change."""
    fields = []
    for field in schema:
        is_offset = (getattr(field.type, "tz", None) or "").startswith(("+", "-"))
        fields.append(field.with_type(pa.timestamp(field.type.unit, "UTC")) if is_offset else field)
    return pa.schema(fields)


def _with_uuids(rows: pl.LazyFrame, schema: pa.Schema) -> pl.LazyFrame:
    """Convert UUIDs from 16 bytes to the text that a CSV would have."""
    names = [field.name for field in schema if field.type == pa.uuid()]
    digits = column(*names).bin.encode("hex")
    return rows.with_columns(digits.str.replace("(.{8})(.{4})(.{4})(.{4})", "$1-$2-$3-$4-"))


def _joined(scans: dict[Path, pl.LazyFrame]) -> pl.LazyFrame:
    """Concatenate parts whose column types may differ.

    This happens when a column holds only whole numbers, or only nulls, in one of the parts.
    """
    schemas = {path: scan.collect_schema() for path, scan in scans.items()}
    first, *others = schemas
    if not others:
        return scans[first]
    for path in others:
        unshared = sorted(set(schemas[first]) ^ set(schemas[path]))
        if unshared:
            raise DataError(
                f"{path}: this part and {first} need the same columns, "
                f"but one lacks {first_few(unshared)}"
            )
    casts = []
    for name in schemas[first]:
        types = {schema[name] for schema in schemas.values()} - {pl.Null()}
        if len({_kind(dtype) for dtype in types}) > 1:
            found = " and ".join(sorted(map(str, types)))
            raise DataError(
                f"{first.parent}: the parts have {name} as {found}; give it one type in all of them"
            )
        if len(types) > 1 and all(dtype.is_float() for dtype in types):
            # Casting through text makes a float32 400.3 equal to the 400.3 of the other parts.
            casts.append(column(name).cast(pl.String).cast(pl.Float64))
        elif len(types) > 1 and all(getattr(dtype, "time_zone", None) for dtype in types):
            casts.append(column(name).cast(pl.Datetime("ns", "UTC")))
        elif len(types) > 1 and types & {pl.String(), pl.Categorical()}:
            casts.append(column(name).cast(pl.String))
    return pl.concat([scan.with_columns(casts) for scan in scans.values()], how="diagonal_relaxed")


def _kind(dtype: pl.DataType) -> object:
    """Classify a type. Types of the same kind can share a column without changing meaning."""
    if dtype in (pl.Date, pl.Datetime):
        return "date", getattr(dtype, "time_zone", None) is None
    return dtype.base_type() if dtype.is_temporal() else "number or text"


def _partition(part: Path) -> dict[str, str | None]:
    pairs = [name.split("=", 1) for name in part.parent.parts if "=" in name]
    return {unquote(key): None if text == EMPTY_PARTITION else unquote(text) for key, text in pairs}


def _partition_column(texts: list[str | None]) -> pl.Series:
    """Convert partition values to integers, unless that would damage an id such as 007."""
    are_integers = all(
        re.fullmatch(r"0|[1-9][0-9]{0,17}", text) for text in texts if text is not None
    )
    values = pl.Series(texts, dtype=pl.String)
    return values.cast(pl.Int64) if are_integers else values
