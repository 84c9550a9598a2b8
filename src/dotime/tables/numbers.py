"""Parses numbers in text, allowing decimal commas, thousands separators, and true or false."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import polars as pl
from polars import col

from dotime.errors import DataError
from dotime.tables.frames import column

# This makes the error for a cause and the row where it was found.
RowErrorFactory = Callable[[str, pl.DataFrame], DataError]

MISSING = ["", "na", "n/a", "#n/a", "null", "none", "."]  # NONMEM, SAS and Stata write "."
BATCH_CELLS = 1 << 18
FLAGS = {"true": 1.0, "false": 0.0}
NUMBER = r"^[+\-\u2212]?[\d\s.,']*\d\.?([eE][+-]?\d+)?$"


def meant_as_numbers(rows: pl.LazyFrame, names: list[str]) -> list[str]:
    """Return the text columns that hold at least one number, or are empty."""
    # Checking the first rows is cheap, and decides most columns.
    first = column(*names).cast(pl.String).str.replace(",", ".", literal=True)
    starts_so = _where_any(rows.head(100), first.cast(pl.Float64, strict=False).is_finite())
    words = _words(column(*(name for name in names if name not in starts_so)))
    text = _where_any(rows, words.is_not_null()) - _where_any(rows, _is_number(words))
    return [name for name in names if name not in text]


def _where_any(rows: pl.LazyFrame, conditions: pl.Expr) -> set[str]:
    """Return the names of the columns in which any cell meets the condition."""
    found = rows.select(conditions.any()).collect()
    return {flag.name for flag in found if flag.item()}


def is_quantity(text: pl.Series) -> bool:
    """Tell whether a text column holds measurements such as 41.5, not labels such as 007 or 3a."""
    words = _words(col("cell")).drop_nulls()
    is_code = words.str.contains(r"^(0\d+|\d{16,})$").any()
    has_fraction = words.str.contains(r"^-?\d+[.,]\d+$").any()
    is_measured = ~is_code & (_is_number(words).all() | has_fraction)
    return bool(text.alias("cell").to_frame().select(is_measured).item())


def typed_text(text: pl.Series, separator: str) -> pl.Series:
    """Convert a CSV column to booleans, integers or floats if all its cells allow that."""
    cells = text.alias("cell").to_frame()
    words = cells.select(_words(col("cell"))).to_series()
    if words.is_null().all():  # With no number beside it, NA may be a country code.
        return text
    if words.drop_nulls().is_in(list(FLAGS)).all():
        return (words == "true").alias(text.name)
    if not is_quantity(cells["cell"]):
        return text
    if words.str.contains(r"^[+-]?[0-9]{1,15}$").all():
        return words.cast(pl.Int64).alias(text.name)
    try:
        numbers = parse_numbers(cells, ["cell"], separator, lambda cause, _: DataError(cause))
    except DataError:
        return text
    return numbers["cell"].alias(text.name)


def _words(text: pl.Expr) -> pl.Expr:
    """Convert text to lower case, with null for markers of a missing value such as NA."""
    words = text.cast(pl.String).str.strip_chars().str.to_lowercase()
    return words.replace([*MISSING, "nan"], None)


def _is_number(words: pl.Expr) -> pl.Expr:
    return words.str.contains(NUMBER) | words.is_in([*FLAGS, "inf", "-inf"])


def parse_numbers(
    cells: pl.DataFrame, columns: Iterable[str], separator: str, fault: RowErrorFactory
) -> pl.DataFrame:
    """Apply `with_numbers` to rows that are in memory."""
    return with_numbers(cells.lazy(), list(columns), separator, fault).collect()


def with_numbers(
    rows: pl.LazyFrame, names: list[str], separator: str, fault: RowErrorFactory
) -> pl.LazyFrame:
    """Convert text columns to Float64, using the same decimal mark for all of them.

    The cells are checked now, a batch at a time, and parsed whenever the rows are collected.
    """
    if not names:
        return rows
    text = column(*names)
    is_odd = text.is_not_null() & text.cast(pl.Float64, strict=False).is_null()
    with_odd_cells = _where_any(rows, is_odd)
    odd = [name for name in names if name in with_odd_cells]
    # Files with semicolons often use decimal commas, so even 1.234 may mean 1234 there.
    mark = _decimal_mark(rows, names, separator, fault) if odd or separator == ";" else "."
    if mark == ",":
        odd = names
    hard = _hard_columns(rows, odd, mark, fault)
    easy = [name for name in names if name not in hard]
    return rows.with_columns(
        _number(_trimmed(column(*hard)), mark), _plain_number(column(*easy), mark)
    )


def _hard_columns(
    rows: pl.LazyFrame, names: list[str], mark: str, fault: RowErrorFactory
) -> set[str]:
    """Return the columns that need the slow parser, `_number`.

    Raise an error for any cell that is neither a number nor missing.
    """
    cell = col("cell")
    hard: set[str] = set()
    for batch, cells in _batches(rows, names):
        parsed = cells.with_columns(number=_number(_trimmed(cell), mark))
        is_missing = _trimmed(cell).str.to_lowercase().is_in(MISSING)
        strays = parsed.filter(col("number").is_null()).filter(~is_missing)
        if len(strays):
            position, text, _ = strays.row(0)
            number, row = divmod(position, len(batch))
            raise fault(f"{names[number]} {text.strip()!r} is not a number", batch[row])
        differing = parsed.filter(col("number").ne_missing(_plain_number(cell, mark)))
        hard.update(names[number] for number in (differing["position"] // len(batch)).unique())
    return hard


def _batches(rows: pl.LazyFrame, names: list[str]) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    """Yield each batch of rows, with the named columns stacked into (position, cell) rows."""
    if not names:
        return
    for batch in rows.collect_batches(chunk_size=max(BATCH_CELLS // len(names), 256)):
        cells = pl.concat([batch[name].alias("cell") for name in names], rechunk=True)
        yield batch, cells.to_frame().with_row_index("position")


def _trimmed(text: pl.Expr) -> pl.Expr:
    return text.str.strip_chars().str.replace("\u2212", "-", literal=True)


def _plain_number(text: pl.Expr, mark: str) -> pl.Expr:
    with_point = text if mark == "." else text.str.replace(mark, ".", literal=True)
    return with_point.cast(pl.Float64, strict=False)


def _number(text: pl.Expr, mark: str) -> pl.Expr:
    """Parse numbers with thousands separators, and true or false. Other text becomes null."""
    group = "," if mark == "." else "."
    is_grouped = text.str.contains(
        rf"^[+-]?[1-9]\d{{0,2}}([\s'\u2019{group}]\d{{3}})+([{mark}]\d*)?$"
    )
    digits = (
        pl.when(is_grouped).then(text.str.replace_all(rf"[\s'\u2019{group}]", "")).otherwise(text)
    )
    flag = text.str.to_lowercase().replace_strict(FLAGS, default=None, return_dtype=pl.Float64)
    return _plain_number(digits, mark).fill_null(flag)


def _decimal_mark(
    rows: pl.LazyFrame, names: list[str], separator: str, fault: RowErrorFactory
) -> str:
    """Work out whether the decimal mark is a point or a comma.

    If no number shows which it is, use the mark that usually goes with the file's separator.
    """
    counts: Counter[str] = Counter()
    decimal: dict[str, tuple[str, pl.DataFrame]] = {}  # for each mark, a number and its row
    doubtful: dict[str, tuple[str, pl.DataFrame]] = {}
    for batch, cells in _batches(rows, names):
        trimmed = cells.with_columns(_trimmed(col("cell")))
        for mark in ".,":
            is_last = col("cell").str.contains(rf"^[+-]?[\d\s.,']*[{mark}]\d+([eE][+-]?\d+)?$")
            may_group = col("cell").str.contains(rf"^[+-]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+$")
            marked = trimmed.filter(is_last)
            sure, unsure = marked.filter(~may_group), marked.filter(may_group)
            counts[mark] += len(sure)
            for examples, found in ((decimal, sure), (doubtful, unsure)):
                if len(found) and mark not in examples:
                    position, cell = found.row(0)
                    examples[mark] = cell, batch[position % len(batch)]
    if len(decimal) == 2:
        rarer = min(decimal, key=counts.__getitem__)
        cause = f"mixes decimal points ({decimal['.'][0]}) and commas ({decimal[','][0]})"
        raise fault(cause, decimal[rarer][1])
    if decimal:
        return next(iter(decimal))
    usual, other = (",", ".") if separator == ";" else (".", ",")
    if other in doubtful:
        cell, row = doubtful[other]
        raise fault(
            f"in {cell}, {other!r} could mark decimals or thousands; "
            "save the file with commas between cells, decimal points and no thousands marks",
            row,
        )
    return usual
