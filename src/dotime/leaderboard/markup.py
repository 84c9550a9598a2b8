"""This module lays out tables as Markdown and LaTeX, and escapes the text in them.

A LaTeX table must fit an article's text width with no package but booktabs, so it cannot be scaled.
Instead, its width is estimated, and it is set more tightly or split until it fits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from dotime.core.text import one_line, plain_markdown
from dotime.leaderboard.latex_text import UNKNOWN_CHARACTER, escaped, width_of, wrapped

FOOTNOTE_LETTERS = "abcdefghijklmnop"  # Unicode has no raised q
# The text width of the standard article class in ems of each size, for 10 to 12 point type.
TEXT_WIDTHS = {r"\small": 35.5, r"\footnotesize": 38.5}
COLUMN_GAP = 0.8
LONGEST_LINE = 11
NARROWEST_NOTES = 24
BOLD_WIDTH = 1.16
SMALLER_WIDTH = 0.94  # the size of \scriptsize relative to \footnotesize


@dataclass(frozen=True)
class Cell:
    text: str
    interval: str = ""
    marks: tuple[str, ...] = ()  # footnote symbols
    is_best: bool = False


@dataclass(frozen=True)
class TextColumn:
    name: str
    title: str  # the name as a reader would say it
    cells: list[Cell]
    is_numeric: bool
    names_rows: bool  # if so, each part of a split table repeats this column
    starts_topic: bool  # if so, a table that is too wide is best split before this column


@dataclass(frozen=True)
class Note:
    text: str
    mark: str = ""


def markdown(columns: list[TextColumn], notes: list[Note]) -> str:
    padded = []
    for column in columns:
        title = plain_markdown(column.name)
        cells = [_markdown_cell(cell, column.is_numeric) for cell in column.cells]
        width = max(3, len(title), *map(len, cells))
        rule = "-" * (width - 1) + (":" if column.is_numeric else "-")
        align = str.rjust if column.is_numeric else str.ljust
        padded.append([align(text, width) for text in (title, rule, *cells)])
    table = "".join(f"| {' | '.join(row)} |\n" for row in zip(*padded, strict=True))
    if not notes:
        return table
    sentences = [f"{_superscript(note.mark)} {plain_markdown(note.text)}" for note in notes]
    return f"{table}\n{' '.join(sentence.strip() for sentence in sentences)}\n"


def _markdown_cell(cell: Cell, is_numeric: bool) -> str:
    text = cell.text if is_numeric else plain_markdown(cell.text)
    marks = "".join(map(_superscript, cell.marks))
    return f"{text}{marks} {cell.interval}" if cell.interval else text + marks


def _superscript(mark: str) -> str:
    return mark.translate(str.maketrans(FOOTNOTE_LETTERS, "ᵃᵇᶜᵈᵉᶠᵍʰⁱʲᵏˡᵐⁿᵒᵖ"))


@dataclass(frozen=True, eq=False)
class _SetColumn:
    """A column that has been typeset as lines of LaTeX."""

    column: TextColumn
    header: list[str]
    cells: list[list[str]]
    width: float  # in ems, with the gap that follows


def latex(columns: list[TextColumn], notes: list[Note], group_starts: Sequence[int]) -> str:
    """Return LaTeX for one box that holds the table and its notes.

    A vertical gap comes before each row in `group_starts`.
    """
    size, parts = _layout(columns)
    width = min(max(map(_total_width, parts)), TEXT_WIDTHS[size])
    lines = []
    for number, part in enumerate(parts):
        lines += [r"\addlinespace"] if number else []
        lines += _tabular(part, set(group_starts), width if len(parts) > 1 else None)
    if notes:
        width = max(width, NARROWEST_NOTES)
        text = " ".join(map(_latex_note, notes))
        lines += [
            r"\addlinespace",
            rf"\parbox{{{width:.1f}em}}{{\footnotesize\raggedright {text}}}",
        ]
    opening = [
        r"% Needs \usepackage{booktabs}",
        rf"{{{size}\setlength{{\tabcolsep}}{{{COLUMN_GAP / 2}em}}%",
    ]
    if any(r"\dotimechar{" in line for line in lines):
        opening.append(UNKNOWN_CHARACTER)
    return "\n".join([*opening, r"\begin{tabular}{@{}c@{}}", *lines, r"\end{tabular}}", ""])


def _layout(columns: list[TextColumn]) -> tuple[str, list[list[_SetColumn]]]:
    """Choose the largest font size that fits, and split the table into parts if none does."""
    for size, stacked in ((r"\small", False), (r"\footnotesize", False), (r"\footnotesize", True)):
        set_columns = [_set_column(column, stacked) for column in columns]
        if _total_width(set_columns) <= TEXT_WIDTHS[size]:
            return size, [set_columns]
    topics = [one for one in reversed(set_columns) if one.column.starts_topic]
    choices = [_parts(set_columns, TEXT_WIDTHS[size], cut) for cut in (*topics, None)]
    return size, min(choices, key=len)


def _parts(
    columns: list[_SetColumn], width: float, cut: _SetColumn | None
) -> list[list[_SetColumn]]:
    """Split the columns into parts, starting a new one before `cut` and whenever one is full."""
    repeated = [one for one in columns if one.column.names_rows]
    if _total_width(repeated) > width - LONGEST_LINE:
        repeated = []
    parts = [list(repeated)]
    for one in columns:
        if one in repeated:
            continue
        is_full = _total_width([*parts[-1], one]) > width
        if (is_full or one is cut) and len(parts[-1]) > len(repeated):
            parts.append(list(repeated))
        parts[-1].append(one)
    return [sorted(part, key=columns.index) for part in parts]


def _total_width(columns: list[_SetColumn]) -> float:
    return sum(column.width for column in columns) - COLUMN_GAP


def _set_column(column: TextColumn, stacked: bool) -> _SetColumn:
    """Typeset a column. With `stacked`, each interval goes below its value."""
    set_cells = [_set_cell(cell, column.is_numeric, stacked) for cell in column.cells]
    width = max((cell_width for _, cell_width in set_cells), default=0)
    title = one_line(column.title)
    words = wrapped(title, LONGEST_LINE, at_every_break=True)
    width = max(width, *map(width_of, words))
    header = [escaped(line) for line in wrapped(title, width)]
    return _SetColumn(column, header, [lines for lines, _ in set_cells], width + COLUMN_GAP)


def _set_cell(cell: Cell, is_numeric: bool, stacked: bool) -> tuple[list[str], float]:
    """Typeset a cell, and return its lines and their width."""
    texts = [cell.text] if is_numeric else wrapped(one_line(cell.text), LONGEST_LINE)
    lines = [escaped(text) for text in texts]
    widths = [width_of(text) for text in texts]
    if cell.is_best:
        lines[0] = rf"\textbf{{{lines[0]}}}"
        widths[0] *= BOLD_WIDTH
    if cell.marks:
        lines[-1] += _latex_marks(cell.marks)
        widths[-1] += 0.8 * len("".join(cell.marks))
    if cell.interval and stacked:
        lines.append(rf"{{\scriptsize {escaped(cell.interval)}}}")
        widths.append(SMALLER_WIDTH * width_of(cell.interval))
    elif cell.interval:
        lines[-1] += " " + escaped(cell.interval)
        widths[-1] += width_of(" " + cell.interval)
    return lines, max(widths)


def _tabular(columns: list[_SetColumn], group_starts: set[int], width: float | None) -> list[str]:
    """Return a `tabular`, stretched to `width` if given so that a table's parts line up."""
    alignment = "".join("r" if one.column.is_numeric else "l" for one in columns)
    upside_down = _rows([one.header[::-1] for one in columns])  # aligns titles at the bottom
    if width is None:
        begin, end = rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}", r"\end{tabular}"
    else:
        begin = (
            rf"\begin{{tabular*}}{{{width:.1f}em}}{{@{{\extracolsep{{\fill}}}}{alignment}@{{}}}}"
        )
        end = r"\end{tabular*}"
    lines = [begin, r"\toprule"]
    lines += [*reversed(upside_down), r"\midrule"]
    for number, cells in enumerate(zip(*(one.cells for one in columns), strict=True)):
        lines += [r"\addlinespace"] if number in group_starts else []
        lines += _rows(cells)
    return [*lines, r"\bottomrule", end + r" \\"]


def _rows(cells: Sequence[list[str]]) -> list[str]:
    """Join cells into rows of LaTeX, with one row for each line of the tallest cell."""
    return [" & ".join(row) + r" \\" for row in zip_longest(*cells, fillvalue="")]


def _latex_note(note: Note) -> str:
    # Allow breaks inside long words, which would otherwise run into the margin.
    words = [
        r"\allowbreak{}".join(map(escaped, wrapped(word, NARROWEST_NOTES / 2)))
        for word in one_line(note.text).split()
    ]
    return (_latex_marks([note.mark]) + "~" if note.mark else "") + " ".join(words)


def _latex_marks(marks: Sequence[str]) -> str:
    commands = {"†": r"\dagger", "‡": r"\ddagger"}
    signs = ",".join(commands.get(mark, mark) for mark in marks)
    return f"$^{signs}$" if signs in commands.values() else f"$^{{{signs}}}$"
