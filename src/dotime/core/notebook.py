"""The small HTML tables that suites, episodes, results and reports show in a notebook."""

from collections.abc import Sequence
from html import escape

from dotime.core.text import one_line

MAX_ROWS = 40
MAX_CHARACTERS = 300
# Jupyter would otherwise typeset the text between two dollar signs.
_NO_MATHS = "tex2jax_ignore mathjax_ignore"


def html_table(
    title: str,
    rows: Sequence[Sequence[object]],
    headers: Sequence[str] = (),
    notes: Sequence[str] = (),
) -> str:
    """Make a table with a title above it and notes below it. Every value is escaped."""
    lines = [_row("th", headers)] if headers else []
    lines += [_row("td", row) for row in rows[:MAX_ROWS]]
    if len(rows) > MAX_ROWS:
        notes = [f"and {len(rows) - MAX_ROWS:,} more rows", *notes]
    return (
        f'<div class="{_NO_MATHS}"><p><strong>{_text(title)}</strong></p>'
        f"<table>{''.join(lines)}</table>"
        f"{''.join(f'<div><small>{_text(note)}</small></div>' for note in notes[:MAX_ROWS])}</div>"
    )


def _row(tag: str, values: Sequence[object]) -> str:
    cells = (f'<{tag} style="text-align: left">{_text(value)}</{tag}>' for value in values)
    return f"<tr>{''.join(cells)}</tr>"


def _text(value: object) -> str:
    text = one_line(str(value))
    return escape(text if len(text) <= MAX_CHARACTERS else f"{text[:MAX_CHARACTERS]}…")
