"""CSV as spreadsheets save it: any separator, a title above the header, decimal commas."""

import csv
from collections.abc import Collection, Iterable
from pathlib import Path

import polars as pl
from polars import col

from dotime.errors import DataError

MAX_CSV_BYTES = 2 << 30
HEADER_LINES = 50  # how far down the header may be
SEPARATORS = ",;\t|"
LINE = "line in the file"
MISSING = ["", "na", "n/a", "#n/a", "null", "none"]


def column_key(header: str) -> str:
    return "_".join(header.lower().split())


def read_csv(path: Path, required: Collection[str]) -> tuple[pl.DataFrame, str]:
    """Every cell as text, so that ids such as 007 survive; and the separator."""
    if path.stat().st_size > MAX_CSV_BYTES:
        raise DataError(f"{path}: over the limit of {MAX_CSV_BYTES >> 30} GiB a CSV; use Parquet")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path}: not UTF-8 text ({error.reason}); save it as CSV UTF-8") from None
    lines = text.split("\n", HEADER_LINES)
    above, separator, header = _find_header(lines[:HEADER_LINES], required, path)
    names = [name.strip() or f"unnamed {number}" for number, name in enumerate(header)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise DataError(f"{path}: the header has the column {repeated[0]!r} twice")
    try:
        # One column too many, to tell a trailing separator from a row that is too long.
        cells = pl.read_csv(
            "\n".join([separator * len(names), *lines[above + 1 :]]).encode(),
            has_header=False,
            separator=separator,
            schema=dict.fromkeys([*names, "\0"], pl.String),
        )
    except pl.exceptions.PolarsError as error:
        cause = str(error).partition("\n")[0]
        raise DataError(f"{path}: a row does not fit the header {names}: {cause}") from None
    tidy = pl.all().str.strip_chars().str.normalize("NFC")
    tidy = tidy.str.replace(r"^'([=+\-@])", "$1")  # the mark that keeps text from being a formula
    cells = (
        cells.select(tidy.replace("", None))
        .with_row_index(LINE, above + 1)
        .filter(pl.any_horizontal(pl.exclude(LINE).is_not_null()))
    )
    if len(long := cells.filter(col("\0").is_not_null())):
        raise DataError(f"{path}: line {long[LINE][0]} has more cells than the header")
    return cells.drop(
        "\0", *(n for n, h in zip(names, header, strict=True) if not h.strip())
    ), separator


def _find_header(
    lines: list[str], required: Collection[str], path: Path
) -> tuple[int, str, list[str]]:
    best: list[str] = []
    for number, line in enumerate(lines):
        for separator in SEPARATORS:
            fields = next(
                csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), []
            )
            found = [name for name in required if name in map(column_key, fields)]
            if len(found) == len(required):
                return number, separator, fields
            best = max(best, found, key=len)
    missing = ", ".join(name for name in required if name not in best)
    raise DataError(
        f"{path}: found no header with the columns {', '.join(required)}; it lacks {missing}"
    )


def parse_numbers(
    cells: pl.DataFrame, columns: Iterable[str], separator: str, origin: str
) -> pl.DataFrame:
    """Text columns as Float64. One decimal mark holds for the whole file."""
    columns = list(columns)
    text = {name: cells[name].str.strip_chars().str.replace("\u2212", "-") for name in columns}
    mark = _decimal_mark(pl.concat(text.values()), separator, origin) if text else "."
    group = "," if mark == "." else "."
    for name, original in text.items():
        grouped = original.str.contains(
            rf"^[+-]?[1-9]\d{{0,2}}([\s'{group}]\d{{3}})+([{mark}]\d*)?$"
        )
        plain = original.str.replace_all(rf"[\s'{group}]", "").zip_with(grouped, original)
        numbers = plain.str.replace(mark, ".", literal=True).cast(pl.Float64, strict=False)
        stray = numbers.is_null() & ~original.str.to_lowercase().is_in(MISSING)
        if stray.any():
            row = stray.arg_true()[0]
            place = f"line {cells[LINE][row]}" if LINE in cells else f"row {row}"
            raise DataError(f"{origin}: {place}: {name} {original[row]!r} is not a number")
        cells = cells.with_columns(numbers.alias(name))
    return cells


def _decimal_mark(numbers: pl.Series, separator: str, origin: str) -> str:
    decimal, doubtful = {}, {}
    for mark in ".,":
        last = numbers.filter(numbers.str.contains(rf"^[+-]?[\d\s.,']*[{mark}]\d+([eE][+-]?\d+)?$"))
        could_be_thousands = last.str.contains(rf"^[+-]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+$")
        decimal[mark], doubtful[mark] = (
            last.filter(~could_be_thousands),
            last.filter(could_be_thousands),
        )
    if len(decimal["."]) and len(decimal[","]):
        raise DataError(
            f"{origin}: mixes decimal points ({decimal['.'][0]}) and commas ({decimal[','][0]})"
        )
    if shown := [mark for mark in ".," if len(decimal[mark])]:
        return shown[0]
    usual, other = ",." if separator == ";" else ".,"
    if len(doubtful[other]):
        raise DataError(
            f"{origin}: in {doubtful[other][0]}, {other!r} could mark decimals or thousands; "
            "save the file with commas between cells, decimal points and no thousands marks"
        )
    return usual
