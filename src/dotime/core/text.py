"""Users' text, checked for storage or made fit to stand in a document."""

import re
import reprlib

from dotime.errors import UsageError, wrong_kind

# An underscore inside a word is plain text already.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
_STARTS_A_BLOCK = re.compile(r"^([0-9]+(?=[.)](?: |$))|(?=[-+=]))")


def require_text(label: str, value: object) -> None:
    """Refuse what cannot be stored as UTF-8, such as a file name that Python could not decode."""
    if not isinstance(value, str):
        raise wrong_kind(label, "text", value)
    if re.search("[\ud800-\udfff]", value):
        raise UsageError(f"{label} is not valid Unicode: {reprlib.repr(value)}")


def one_line(text: str) -> str:
    """With a space for what no document can show: control characters, and non-characters."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]+", " ", text)


def plain_markdown(text: str) -> str:
    """Markdown that shows this text, inside a line."""
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def markdown_paragraph(text: str) -> str:
    """As `plain_markdown`, for the start of a line, where a list or a rule could begin."""
    return _STARTS_A_BLOCK.sub(r"\1\\", plain_markdown(text).strip())
