"""Identifies the format of a table file, mostly from its name.

This module imports neither Polars nor DuckDB, so it is cheap to import.
"""

import os
from pathlib import Path

from dotime.errors import DataError

PARQUET_SUFFIXES = (".parquet", ".pq")
CSV_SUFFIXES = (".csv", ".tsv")
# For each format that we cannot read, this gives its name and a function that can read it.
FOREIGN_FORMATS = {
    ".dta": ("a Stata file", "pandas.read_stata"),
    ".sav": ("an SPSS file", "pandas.read_spss"),
    ".zsav": ("an SPSS file", "pandas.read_spss"),
    ".sas7bdat": ("a SAS file", "pandas.read_sas"),
    ".xpt": ("a SAS file", "pandas.read_sas"),
    ".feather": ("an Arrow file", "polars.read_ipc"),
    ".rds": ("an R file", "pyreadr.read_r"),
    ".rda": ("an R file", "pyreadr.read_r"),
    ".rdata": ("an R file", "pyreadr.read_r"),
    ".xlsx": ("an Excel workbook", "pandas.read_excel"),
    ".xlsm": ("an Excel workbook", "pandas.read_excel"),
    ".xlsb": ("an Excel workbook", "pandas.read_excel"),
    ".xls": ("an Excel workbook", "pandas.read_excel"),
    ".ods": ("an OpenDocument workbook", "pandas.read_excel"),
    ".numbers": ("a Numbers workbook", None),
}
PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")


def is_table_name(path: Path) -> bool:
    if path.suffix.lower() in PACKED_SUFFIXES:
        return Path(path.stem).suffix.lower() in CSV_SUFFIXES or is_parquet_name(path)
    return path.suffix.lower() in (*PARQUET_SUFFIXES, *CSV_SUFFIXES, *FOREIGN_FORMATS)


def is_parquet_name(path: Path) -> bool:
    """Tell whether a file is named like a Parquet file.

    pandas suggests names such as runs.parquet.gz for ordinary Parquet that is compressed inside.
    """
    name = Path(path.stem) if path.suffix.lower() in PACKED_SUFFIXES else path
    return name.suffix.lower() in PARQUET_SUFFIXES


def table_stem(path: Path) -> str:
    """Return the name without its suffixes, such as `runs` for runs.csv or runs.csv.gz."""
    is_packed = path.suffix.lower() in PACKED_SUFFIXES and is_table_name(path)
    return Path(path.stem).stem if is_packed else path.stem


def is_hidden(name: str) -> bool:
    """Tell whether a file is a hidden system file or a spreadsheet's lock file."""
    return name.startswith((".", "~$"))


def is_foreign(path: Path) -> bool:
    """Tell whether a file is named like a table in another program's format, such as Stata's."""
    return path.suffix.lower() in FOREIGN_FORMATS


def is_text_file(path: Path) -> bool:
    """Tell whether a file is text. Other programs' binary formats have a zero byte early on."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b"\0" not in file.read(4096)


def refuse_foreign(path: Path) -> None:
    """Refuse a file in another program's format, unless it is really text under that suffix."""
    if not is_foreign(path) or is_text_file(path):
        return
    kind, reader = FOREIGN_FORMATS[path.suffix.lower()]
    or_frame = f", or read it with {reader} and pass the frame" if reader else ""
    part = "each sheet" if kind.endswith("workbook") else "it"
    raise DataError(f"{path}: is {kind}, which cannot be read; save {part} as CSV UTF-8{or_frame}")


def parquet_parts(folder: Path) -> list[Path]:
    """List the Parquet files under a folder, skipping markers and drafts such as _temporary."""

    def is_data(name: str) -> bool:
        return not is_hidden(name) and (not name.startswith("_") or "=" in name)

    def refuse(error: OSError) -> None:
        raise error

    parts: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = filter(is_data, folders)
        parts += filter(_is_part, (Path(parent, name) for name in names if is_data(name)))
    return sorted(parts)


def _is_part(path: Path) -> bool:
    if path.suffix or not path.is_file():
        return is_parquet_name(path)
    with path.open("rb") as file:  # Hive and Athena give their parts no suffix
        return file.read(4) == b"PAR1"


def has_parts(path: Path) -> bool:
    return path.is_dir() and bool(parquet_parts(path))
