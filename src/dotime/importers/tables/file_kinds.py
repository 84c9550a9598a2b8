"""Telling the kinds of table file apart by their names. This imports no engine."""

from pathlib import Path

from dotime.errors import DataError

PARQUET_SUFFIXES = (".parquet", ".pq")
CSV_SUFFIXES = (".csv", ".tsv")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")


def is_table_name(path: Path) -> bool:
    return path.suffix.lower() in (*PARQUET_SUFFIXES, *CSV_SUFFIXES, *WORKBOOK_SUFFIXES)


def is_hidden(name: str) -> bool:
    """Whether a file is the system's or a spreadsheet's own, and not the user's."""
    return name.startswith((".", "~$"))


def refuse_workbook(path: Path) -> None:
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        raise DataError(f"{path}: a workbook cannot be read; save each sheet as CSV UTF-8")
