"""Numbers in text, with decimal commas, thousands marks and flags among them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import polars as pl
from polars import col

from dotime.errors import DataError
from dotime.tables.frames import column

Fault = Callable[[str, pl.DataFrame], DataError]  # makes the error for a cause and a row

MISSING = ["", "na", "n/a", "#n/a", "null", "none", "."]  # NONMEM, SAS and Stata write "."
BATCH_CELLS = 1 << 18
FLAGS = {"true": 1.0, "false": 0.0}
NUMBER = r"^[+\-\u2212]?[\d\s.,']*\d\.?([eE][+-]?\d+)?$"


def meant_as_numbers(rows: pl.LazyFrame, names: list[str]) -> list[str]:
    """The text columns that hold a number, or nothing at all."""
    # The first rows settle most columns, and cheaply.
    first = column(*names).cast(pl.String).str.replace(",", ".", literal=True)
    starts_so = _where_any(rows.head(100), first.cast(pl.Float64, strict=False).is_finite())
    words = _words(column(*(name for name in names if name not in starts_so)))
    text = _where_any(rows, words.is_not_null()) - _where_any(rows, _is_number(words))
    return [name for name in names if name not in text]


def _where_any(rows: pl.LazyFrame, conditions: pl.Expr) -> set[str]:
    """The columns in which a cell meets its condition."""
    found = rows.select(conditions.any()).collect()
    return {flag.name for flag in found if flag.item()}


def is_quantity(text: pl.Series) -> bool:
    """Whether text measures something, as 41.5 does, and is no label, as 007 or 3a is."""
    words = _words(col("cell")).drop_nulls()
    is_code = words.str.contains(r"^(0\d+|\d{16,})$").any()
    has_fraction = words.str.contains(r"^-?\d+[.,]\d+$").any()
    is_measured = ~is_code & (_is_number(words).all() | has_fraction)
    return bool(text.alias("cell").to_frame().select(is_measured).item())


def typed_text(text: pl.Series, separator: str) -> pl.Series:
    """A CSV's column as flags, integers or floats if all its cells are such, and else as it is."""
    cells = text.alias("cell").to_frame()
    words = cells.select(_words(col("cell"))).to_series()
    if words.is_null().all():  # with no number beside it, NA may be a country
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
    """In lower case, and null where the text says that it is missing."""
    words = text.cast(pl.String).str.strip_chars().str.to_lowercase()
    return words.replace([*MISSING, "nan"], None)


def _is_number(words: pl.Expr) -> pl.Expr:
    return words.str.contains(NUMBER) | words.is_in([*FLAGS, "inf", "-inf"])


def parse_numbers(
    cells: pl.DataFrame, columns: Iterable[str], separator: str, fault: Fault
) -> pl.DataFrame:
    """`with_numbers`, for rows that are in memory."""
    return with_numbers(cells.lazy(), list(columns), separator, fault).collect()


def with_numbers(
    rows: pl.LazyFrame, names: list[str], separator: str, fault: Fault
) -> pl.LazyFrame:
    """Text columns as Float64. One decimal mark holds for them all.

    The cells are checked now, a batch at a time, and parsed whenever the rows are collected.
    """
    if not names:
        return rows
    text = column(*names)
    is_odd = text.is_not_null() & text.cast(pl.Float64, strict=False).is_null()
    with_odd_cells = _where_any(rows, is_odd)
    odd = [name for name in names if name in with_odd_cells]
    # Between semicolons, even 1.234 may not be what it seems.
    mark = _decimal_mark(rows, names, separator, fault) if odd or separator == ";" else "."
    if mark == ",":
        odd = names
    hard = _hard_columns(rows, odd, mark, fault)
    easy = [name for name in names if name not in hard]
    return rows.with_columns(
        _number(_trimmed(column(*hard)), mark), _plain_number(column(*easy), mark)
    )


def _hard_columns(rows: pl.LazyFrame, names: list[str], mark: str, fault: Fault) -> set[str]:
    """Those that need all of `_number`, which is slow. A cell that is no number is an error."""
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
    """Each batch of rows, and its (position, cell) with the named columns laid end to end."""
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
    """Null where the text is no number."""
    group = "," if mark == "." else "."
    is_grouped = text.str.contains(
        rf"^[+-]?[1-9]\d{{0,2}}([\s'\u2019{group}]\d{{3}})+([{mark}]\d*)?$"
    )
    digits = (
        pl.when(is_grouped).then(text.str.replace_all(rf"[\s'\u2019{group}]", "")).otherwise(text)
    )
    flag = text.str.to_lowercase().replace_strict(FLAGS, default=None, return_dtype=pl.Float64)
    return _plain_number(digits, mark).fill_null(flag)


def _decimal_mark(rows: pl.LazyFrame, names: list[str], separator: str, fault: Fault) -> str:
    """The mark that some number shows to be the decimal one, or else the separator's usual one."""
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
