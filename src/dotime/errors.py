"""The errors that dotime raises, and the phrases they share."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any


class DotimeError(Exception):
    """The base class of every error that dotime raises on purpose."""


class DataError(DotimeError, ValueError):
    """A file or table is damaged or invalid. The message gives the file, episode and cause."""


class UsageError(DotimeError, ValueError):
    """The call itself is wrong: an argument, an option or the SQL."""


class NotFoundError(UsageError, KeyError):
    """No suite, view or episode goes by that name."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes


class DownloadError(DotimeError, OSError):
    """A published suite could not be fetched, or a URL could not be read or written."""


class StorageError(DotimeError, OSError):
    """A file could not be stored on this machine, as on a full disk. The message has the path."""


class ModelError(DotimeError):
    """A model raised, or returned something that cannot be scored."""


class InstallError(DotimeError, ImportError):
    """The installed packages do not work together, such as pyarrow 26 and NumPy 1.

    The message says what to install.
    """


def first_few(items: Sequence[object], limit: int = 5) -> str:
    """Join the first `limit` items for a message, and say how many more there are."""
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def unknown(kind: str, name: object, choices: Iterable[str]) -> NotFoundError:
    """Make the error for an unknown name. It suggests similar names, or else lists valid ones."""
    by_folded = {choice.casefold(): choice for choice in choices}
    wanted = str(name).casefold()
    near = [folded for folded in by_folded if wanted and wanted in folded]
    near = near or get_close_matches(wanted, by_folded)
    if near:
        advice = f"did you mean {first_few([by_folded[folded] for folded in near])}?"
    elif by_folded:
        advice = f"choose from {first_few(list(by_folded.values()), 12)}"
    else:
        advice = "there are none"
    return NotFoundError(f"unknown {kind} {name!r}; {advice}")


def wrong_kind(name: str, wanted: str, value: object) -> UsageError:
    """Make the error for an argument of the wrong type. It omits the value, which may be large."""
    given = "None" if value is None else type(value).__name__
    return UsageError(f"{name} must be {wanted}, not {given}")


def describe_pydantic_error(error: Mapping[str, Any]) -> str:
    """Format one of pydantic's errors, as in `.times[3]: Input should be a valid integer`."""
    place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in error["loc"])
    return f"{place}: {error['msg']}"
