"""Check that users' text can be stored, and escape it for display in a document."""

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
    """Replace control characters and others that a document cannot show with a space."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]+", " ", text)


def plain_markdown(text: str) -> str:
    """Escape text so that Markdown shows it literally within a line."""
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def markdown_paragraph(text: str) -> str:
    """Escape text like `plain_markdown`, and also where it could start a list or a rule."""
    return _STARTS_A_BLOCK.sub(r"\1\\", plain_markdown(text).strip())
