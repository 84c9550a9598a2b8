"""Reads CSV files, allowing any separator, a title above the header, blank rows and compression.

Every cell is read as text, so that ids such as 007 survive. Polars needs 16 bytes for even the
shortest text, which adds up to several times the file's size. So the file is read a block at a
time, and the blocks are kept in memory as compressed Parquet.
"""

import bz2
import csv
import gzip
import io
import lzma
import re
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import polars as pl
import pyarrow as pa
from polars import col

from dotime.errors import DataError
from dotime.tables.file_kinds import PACKED_SUFFIXES, is_hidden

MAX_CSV_BYTES = 2 << 30  # once unpacked
MAX_ROW_CHARACTERS = 16 << 20
MAX_COLUMNS = 50_000
HEADER_LINES = 50  # how far down the header may be
BLOCK_CHARACTERS = 2 << 20
BLOCK_CELLS = 1 << 20
BLOCK_ROWS = 256  # This is a minimum, since each column of a block has a fixed cost.

SEPARATORS = ",;\t|"
SPACED_CELL = r'"(?:[^"]|"")*"|\S+'
LINE = "line in the file"
ID_COLUMNS = ("episode", "var", "name")
# This replaces a quoted "NA" while the file is read, since parsers drop the quotes.
QUOTED_NA = "NA\0"
# A spreadsheet would run such a cell as a formula. Writers prevent that with a leading ', which is
# removed on reading.
FORMULA_START = r"'*[=+\-@\t\r]"
DAMAGE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


@dataclass(frozen=True)
class Header:
    names: list[str]  # empty for a column that has none
    separator: str
    last_line: int
    text: str  # as the file has it
    is_spaced: bool = False  # spaces separate the cells, and are replaced by the separator

    @property
    def is_quoted(self) -> bool:
        """Tell whether every name is in quotes, as R's `write.csv` writes them."""
        return self.text.startswith('"') and self.text.count('"') >= 2 * len(self.names)


class Lines:
    """Reads a file's text in whole lines, and enforces the limits on line and file size."""

    def __init__(self, path: Path, stream: IO[str]) -> None:
        self.path, self._stream = path, stream
        self.n_characters = 0
        self._put_back: list[str] = []

    def __iter__(self) -> Iterator[str]:
        return iter(lambda: self.block(0), "")

    def block(self, size: int) -> str:
        """Read about `size` characters, but at least one line. Return "" at the end of the file."""
        if self._put_back and not size:
            return self._put_back.pop(0)
        start = self._stream.read(size)
        rest = self._stream.readline(MAX_ROW_CHARACTERS + 1)
        if len(rest) > MAX_ROW_CHARACTERS:
            limit = f"{MAX_ROW_CHARACTERS >> 20} MiB"
            raise DataError(f"{self.path}: a line is over the limit of {limit}; use Parquet")
        self.n_characters += len(start) + len(rest)
        if self.n_characters > MAX_CSV_BYTES:
            raise _too_large(self.path)
        earlier, self._put_back = self._put_back, []
        return "".join(earlier) + unicodedata.normalize("NFC", start + rest)

    def put_back(self, lines: list[str]) -> None:
        self._put_back = lines


def read_csv(
    path: Path, required: Collection[str], known: Collection[str], key_of: Callable[[str], str]
) -> tuple[pl.LazyFrame, str]:
    """Return the cells as text, with each row's line number in LINE, and the file's separator.

    `key_of` maps a user's column name to ours. The header is the row that has the `required` names.
    """
    with _text_of(path) as stream, _long_cells_allowed():
        lines = Lines(path, stream)
        header = _find_header(lines, required, known, key_of)
        cells = _compressed(_blocks(lines, header))
    cells = _with_missing(cells, header, key_of, path)
    # The columns were numbered up to this point, since Polars treats some names as patterns.
    names = {str(number): name for number, name in enumerate(header.names) if name}
    return cells.rename(names), header.separator


@contextmanager
def _text_of(path: Path) -> Iterator[IO[str]]:
    if path.stat().st_size > MAX_CSV_BYTES:
        raise _too_large(path)
    try:
        with ExitStack() as files:
            content = files.enter_context(_open(path, files))
            yield io.TextIOWrapper(content, encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path}: not UTF-8 text ({error.reason}); save it as CSV UTF-8") from None
    except DAMAGE as error:
        action = "unpacked" if path.suffix.lower() in PACKED_SUFFIXES else "read"
        raise DataError(f"{path}: cannot be {action}: {error}") from None


def _open(path: Path, files: ExitStack) -> Any:
    match path.suffix.lower():
        case ".gz":
            return gzip.open(path)
        case ".bz2":
            return bz2.open(path)
        case ".xz":
            return lzma.open(path)
        case ".zst":
            return pa.input_stream(path, compression="zstd")
        case ".zip":
            return _only_member(files.enter_context(zipfile.ZipFile(path)), path)
    return path.open("rb")


def _only_member(archive: zipfile.ZipFile, path: Path) -> IO[bytes]:
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not is_hidden(Path(member.filename).name)
    ]
    # With any other method, zipfile decompresses everything at once and ignores our size limit.
    methods = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if len(members) != 1 or members[0].compress_type not in methods:
        raise DataError(f"{path}: is not one CSV compressed with Deflate; unpack it first")
    return archive.open(members[0])


def _too_large(path: Path) -> DataError:
    return DataError(f"{path}: over the limit of {MAX_CSV_BYTES >> 30} GiB for a CSV; use Parquet")


@contextmanager
def _long_cells_allowed() -> Iterator[None]:
    """Raise the csv module's global limit on cell size, which exported metadata can exceed."""
    before = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _find_header(
    lines: Lines, required: Collection[str], known: Collection[str], key_of: Callable[[str], str]
) -> Header:
    top = list(islice(lines, HEADER_LINES))
    best = _best_header(_possible_headers(top), required, known, key_of)
    if best is None:
        raise DataError(f"{lines.path}: found no header in its first {HEADER_LINES} lines")
    if set(known).isdisjoint(map(key_of, best.names)):
        # Spaces are tried last, because titles and names have spaces too.
        spaced = _best_header(_spaced_headers(top), required, known, key_of)
        is_usable = not required and len(best.names) > 1
        if spaced and not is_usable and not set(known).isdisjoint(map(key_of, spaced.names)):
            best = spaced
    missing = [name for name in required if name not in map(key_of, best.names)]
    if missing:
        raise DataError(
            f"{lines.path}: found no header with the columns {', '.join(required)}; "
            f"it lacks {', '.join(missing)}"
        )
    if len(best.names) > MAX_COLUMNS:
        raise DataError(f"{lines.path}: over the limit of {MAX_COLUMNS:,} columns")
    for name, count in Counter(filter(None, best.names)).items():
        if count > 1:
            raise DataError(f"{lines.path}: the header has the column {name!r} twice")
    lines.put_back(top[best.last_line :])
    return best


def _best_header(
    headers: Iterator[Header],
    required: Collection[str],
    known: Collection[str],
    key_of: Callable[[str], str],
) -> Header | None:
    """Choose the first header that has the most of the `required` and the `known` names."""
    best, best_rank = None, (0, 0, False)
    for header in headers:
        keys = set(map(key_of, header.names))
        n_required, n_known = len(keys & set(required)), len(keys & set(known))
        rank = (n_required, n_known, len(keys - {""}) > 1)
        if best is None or rank > best_rank:
            best, best_rank = header, rank
        if n_required == len(required) and n_known > 1:  # A title would not have two of our names.
            break
    return best


def _spaced_headers(top: list[str]) -> Iterator[Header]:
    """Yield the lines that could head a table whose cells are separated by spaces."""
    for number, line in enumerate(top, 1):
        cells = re.findall(SPACED_CELL, line)
        below = next((other for other in top[number:] if other.strip()), line)
        if len(cells) > 1 and len(below.split()) > 1:
            names = [cell.strip('"').replace('""', '"').strip() for cell in cells]
            yield Header(names, "\t", number, "\t".join(cells), is_spaced=True)


def _without_spaces(text: str, header: Header, path: Path, above: int) -> str:
    """Put the separator between cells. Every row must be full, since a gap would shift cells."""
    cells = pl.Series([text]).str.split("\n").explode().str.extract_all(SPACED_CELL)
    counts = cells.list.len()
    for row in ((counts > 0) & (counts != len(header.names))).arg_true().head(1):
        raise DataError(
            f"{path}: line {above + row + 1} has {counts[row]} cells and the header has "
            f"{len(header.names)}. The columns are separated by spaces, so write NA in each empty "
            "cell, quote any text with a space and leave out row names, or save the file as CSV"
        )
    joined: str = cells.list.join(header.separator).str.join("\n").item()
    return joined


def _possible_headers(top: list[str]) -> Iterator[Header]:
    for first, line in enumerate(top):
        if not line.strip() or line.lower().startswith("sep="):  # Excel's hint
            continue
        # In a tie, the separator that occurs most often in the line wins.
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            reader = csv.reader(top[first:], delimiter=separator, skipinitialspace=True)
            try:
                cells = next(reader)
            except csv.Error:
                continue
            names = [re.sub(f"^'({FORMULA_START})", r"\1", cell).strip() for cell in cells]
            last_line = first + reader.line_num
            yield Header(names, separator, last_line, "".join(top[first:last_line]).strip("\n"))


def _blocks(lines: Lines, header: Header) -> Iterator[pl.DataFrame]:
    """Yield the rows below the header in blocks of bounded size. There is always at least one."""
    n_columns = len(header.names)
    block_rows = max(BLOCK_CELLS // n_columns, BLOCK_ROWS)
    block_characters = max(BLOCK_CHARACTERS, 8 * BLOCK_ROWS * n_columns)
    is_blank = col("text").str.contains(rf'^[\s"{header.separator}]*$')
    # Concatenated files repeat their header. With one column, such a line may be a value instead.
    spellings = [header.text, _quoted(header.names, header.separator)]
    is_header = col("text").str.strip_prefix("\ufeff").is_in(spellings) & (n_columns > 1)
    last_line, n_cells = header.last_line, 0
    for text in iter(lambda: lines.block(block_characters), ""):
        if header.is_spaced:
            text = _without_spaces(text, header, lines.path, last_line)
        rows, last_line = _rows_in(text, lines, header.separator, last_line)
        rows = rows.remove(is_blank | is_header)
        n_cells += len(rows) * n_columns
        if n_cells > 16 * BLOCK_CELLS + 4 * lines.n_characters:
            raise DataError(f"{lines.path}: most rows have far fewer cells than the header")
        for piece in rows.iter_slices(block_rows):
            yield _cells_of(piece, header, lines.path)
    if not n_cells:
        schema = {str(number): pl.String for number, name in enumerate(header.names) if name}
        yield pl.DataFrame(schema={**schema, LINE: pl.Int64})


def _rows_in(text: str, lines: Lines, separator: str, above: int) -> tuple[pl.DataFrame, int]:
    """Split a block into rows, each with its `text` and the number of its first LINE.

    Also return the last line that was read, which is past the block if a quoted cell continues.
    """
    text = _with_quoted_na(text, separator).removesuffix("\n")
    texts = pl.Series("text", [text]).str.split("\n").explode()
    cell = f'(?:[^"{separator}]*|"(?:[^"]|"")*")'
    if '"' not in text or texts.str.contains(f"^{cell}(?:[{separator}]{cell})*$").all():
        numbers = pl.int_range(above + 1, above + 1 + len(texts), eager=True)
        return pl.DataFrame({"text": texts, LINE: numbers}), above + len(texts)

    # Polars would misread a quote inside a cell, as in 5" pipe, and does not count lines.
    later = (_with_quoted_na(line, separator) for line in lines)
    own = (line + "\n" for line in texts)
    reader = csv.reader(chain(own, later), delimiter=separator, skipinitialspace=True, strict=True)
    rows = []
    while reader.line_num < len(texts):
        line = above + reader.line_num + 1
        try:
            cells = next(reader)
        except csv.Error as error:
            cause = f"a quote is not closed, or text follows it ({error})"
            raise DataError(f"{lines.path}: line {line}: {cause}") from None
        rows.append((_quoted(cells, separator), line))
    schema = {"text": pl.String, LINE: pl.Int64}
    return pl.DataFrame(rows, schema, orient="row"), above + reader.line_num


def _quoted(cells: list[str], separator: str) -> str:
    return separator.join('"' + cell.replace('"', '""') + '"' for cell in cells)


def _with_quoted_na(text: str, separator: str) -> str:
    inside_cell = rf"[^{separator}\n]"
    return re.sub(rf'"NA"(?<!{inside_cell}"NA")(?!{inside_cell})', QUOTED_NA, text)


def _cells_of(rows: pl.DataFrame, header: Header, path: Path) -> pl.DataFrame:
    # Read one extra column, to tell a trailing separator from a row that is too long.
    n_columns = len(header.names)
    surplus = str(n_columns)
    text = header.separator * n_columns + "\n" + rows["text"].str.join("\n").item() + "\n"
    schema = {str(number): pl.String for number in range(n_columns + 1)}
    try:
        cells = pl.read_csv(
            text.encode(), separator=header.separator, has_header=False, schema=schema
        )[1:]
    except pl.exceptions.ComputeError:
        records = csv.reader(rows["text"], delimiter=header.separator)
        too_long = pl.Series([len(record) > n_columns + 1 for record in records])
        if not too_long.any():
            raise
    else:
        too_long = cells[surplus].str.strip_chars().fill_null("") != ""
    if too_long.any():
        line = rows[LINE].filter(too_long)[0]
        raise DataError(f"{path}: line {line} has more cells than the header")
    tidy = pl.all()
    if "'" in text:
        tidy = tidy.str.replace(f"^'({FORMULA_START})", "$1")
    tidy = tidy.str.strip_chars()
    named = [str(number) for number, name in enumerate(header.names) if name]
    return cells.select(named).select(pl.when(tidy != "").then(tidy)).with_columns(rows[LINE])


def _compressed(blocks: Iterator[pl.DataFrame]) -> pl.LazyFrame:
    first, second = next(blocks), next(blocks, None)
    if second is None:
        return first.lazy()
    packed = []
    for block in chain([first, second], blocks):
        buffer = io.BytesIO()
        block.write_parquet(buffer, compression="lz4", statistics=False)
        packed.append(buffer.getvalue())
    return pl.scan_parquet(packed)


def _with_missing(
    cells: pl.LazyFrame, header: Header, key_of: Callable[[str], str], path: Path
) -> pl.LazyFrame:
    """Decide for each column whether NA is a missing value or the text "NA".

    R writes a bare NA for a missing cell, and quotes the text "NA". Other programs leave a missing
    cell empty, and do not quote. A file from R's `write.csv` can be recognised because all its text
    is quoted.
    """
    text = pl.exclude(LINE)
    evidence = cells.select(
        bare=pl.concat_list((text == "NA").any()),
        quoted=pl.concat_list((text == QUOTED_NA).any()),
        empty=pl.concat_list(text.has_nulls()),
    ).collect()
    numbers = [number for number, name in enumerate(header.names) if name]
    meanings = []
    for number, has_bare, has_quoted, has_empty in zip(numbers, *evidence.row(0), strict=True):
        if not has_bare and not has_quoted:
            continue
        column, key = col(str(number)), key_of(header.names[number])
        is_from_r = header.is_quoted or has_quoted
        is_text = not is_from_r and (key in ID_COLUMNS or has_empty)
        if key == "unit" and not is_from_r and not is_text:
            _refuse_unit_na(cells, column, path)
        meanings.append(column.replace({QUOTED_NA: "NA", "NA": "NA" if is_text else None}))
    return cells.with_columns(meanings)


def _refuse_unit_na(cells: pl.LazyFrame, unit: pl.Expr, path: Path) -> None:
    """Refuse an ambiguous NA among named units.

    A wrong guess either way would change which episodes count as independent.
    """
    if cells.select(unit.str.contains(r"^(NA|\d+)$").all()).collect().item():
        return
    line = cells.filter(unit == "NA").select(col(LINE).min()).collect().item()
    raise DataError(
        f"{path}: line {line}: the unit NA could be a name or a missing cell; "
        'write "NA" in quotes, or leave the cell empty'
    )
