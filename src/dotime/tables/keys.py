"""Decides whether a user's key for an episode or a variable is an id or a name.

Ids count from 0, and users' own keys are kept as names. Names are often numbers too, such as
patients 1 to 10, so the key 2 may mean either. All the keys of a column are read the same way, and
a column that makes sense both ways is refused.

Forked workers use this module, so it must not import Polars.
"""

import operator
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any, Literal, TypeVar
from uuid import UUID

import numpy as np

from dotime.errors import UsageError, first_few, unknown
from dotime.store.index import IndexFile
from dotime.views.selection import Selection

AnyKey = TypeVar("AnyKey")
# This says whether the way the keys were given marks them as ids or as names.
KeyForm = Literal["ids", "names"] | None

# This matches a whole number as programs write it, such as 48 or 48.0. It does not match 007, which
# is a name, or 1.000, which may be a thousand.
WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]*)(?:[.,]00?)?")
# This matches terminal colour codes, the padding of fixed-width exports, and zero-width marks.
INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\0\u00ad\u200b\u200e\u200f\u2060\ufeff]")
MAX_ID_LENGTH = 18  # digits, so that an id fits in 64 bits


def plain_key(key: object) -> str:
    """Convert a key to text, without a trailing `.0`, invisible characters or extra spaces."""
    text = str(key)
    if not text.isascii() or not text.isprintable():
        text = unicodedata.normalize("NFC", INVISIBLE.sub("", text))
    text = " ".join(text.split())
    number = WHOLE_NUMBER.fullmatch(text)
    return number[1] if number else text


def column_key(header: str) -> str:
    """Normalise a header, so that spellings that differ in case or spacing compare equal."""
    return plain_key(header).lower().replace(" ", "_")


def in_order(keys: Iterable[AnyKey]) -> list[AnyKey]:
    """Sort a new suite's keys into the order of its ids.

    They are sorted as numbers if all are whole numbers, and as text otherwise.
    """
    by_text = sorted(keys, key=str)
    numbers = [WHOLE_NUMBER.fullmatch(str(key)) for key in by_text]
    if not all(numbers):
        return by_text
    return sorted(by_text, key=lambda key: int(plain_key(key)))


def are_names(keys_in_order: Iterable[object]) -> bool:
    """Tell whether a new suite keeps its keys as names. Keys 0, 1, 2 and so on are just ids."""
    return any(str(key) != str(position) for position, key in enumerate(keys_in_order))


class Names:
    """Looks up episodes of a suite, or variables of an episode, by name.

    `names` is in the order of the ids, and is empty if nothing is named. `ids` defaults to one id
    for each name, from 0. `selected` holds the ids in the current selection, which are preferred
    when several episodes share a name.
    """

    def __init__(
        self,
        kind: str,
        names: Sequence[str | None],
        ids: range | None = None,
        selected: Container[int] | None = None,
    ) -> None:
        self.kind, self.names = kind, names
        self.ids = range(len(names)) if ids is None else ids
        self.selected = self.ids if selected is None else selected

    def ids_of(self, keys: Sequence[Any]) -> list[int]:
        """Convert a Python list of keys to ids. Text counts as a name. The range is not checked."""
        keys = [str(key) if isinstance(key, UUID) else key for key in keys]
        for key in keys:
            if isinstance(key, bool | np.bool_):
                raise UsageError(f"give each {self.kind} by its id or name, not a mask")
            is_whole = hasattr(key, "__index__") and getattr(key, "ndim", 0) == 0
            if not isinstance(key, str) and not is_whole:
                raise UsageError(f"give {self.kind} ids or names, not {key!r}")
        texts = [key for key in keys if isinstance(key, str)]
        numbers = [operator.index(key) for key in keys if not isinstance(key, str)]
        of_texts = iter(read_keys(texts, [self] * len(texts), "names"))
        of_numbers = iter(read_keys(numbers, [self] * len(numbers), None))
        return [next(of_texts if isinstance(key, str) else of_numbers) for key in keys]

    def id_of_name(self, name: str) -> int:
        """Return the selected id that has this name."""
        if not any(one in self.selected for one in self.called(name)):
            own = (text for one, text in self._pairs() if one in self.selected)
            raise unknown(f"{self.kind} name", name, own)
        return _by_name([name], [self])[0]

    def called(self, key: object) -> list[int]:
        """Return the ids that have this name, matching it exactly or else through `plain_key`."""
        found = self._by_name.get(str(key)) or self._by_plain_name.get(plain_key(key), [])
        if len(found) > 1:
            return [one for one in found if one in self.selected] or found
        return found

    @cached_property
    def has_numbers(self) -> bool:
        return any(map(WHOLE_NUMBER.fullmatch, self._by_name))

    def _pairs(self) -> Iterator[tuple[int, str]]:
        pairs = zip(self.ids, self.names, strict=False)
        return ((one, name) for one, name in pairs if name is not None)

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = defaultdict(list)
        for one, name in self._pairs():
            found[name].append(one)
        return found

    @cached_property
    def _by_plain_name(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = defaultdict(list)
        for name, ids in self._by_name.items():
            found[plain_key(name)] += ids
        return found


def episode_names(source: Selection) -> Names:
    """Return the episode names of the whole stored suite.

    Using the whole suite makes a key mean the same episode in every selection.
    """
    column = IndexFile(source.stored.index).columns().arrow("name")
    names = [] if column.null_count == len(column) else column.to_pylist()
    selected = source.episodes if isinstance(source.episodes, range) else set(source.episodes)
    return Names("episode", names, range(len(column)), selected)


def read_keys(
    keys: Sequence[Any], known: Sequence[Names], form: KeyForm, *, cover_selection: bool = False
) -> list[int]:
    """Convert keys to ids, looking each key up in the matching item of `known`.

    The caller checks that the ids are in range. `cover_selection` says that the keys should cover
    the selected episodes, as those of predictions do. The keys are then read as names if they all
    lie in the selection as names, but not as ids.
    """
    numbers = _as_numbers(keys)
    distinct = set(known)
    if numbers is None or (form == "names" and any(names.has_numbers for names in distinct)):
        return _by_name(keys, known)
    if not all(names.called(key) for key, names in zip(keys, known, strict=True)):
        return numbers
    named = [names.called(key) for key, names in zip(keys, known, strict=True)]
    are_selected_names = cover_selection and all(
        ids[0] in names.selected for ids, names in zip(named, known, strict=True)
    )
    allowed = (names.selected if are_selected_names else names.ids for names in known)
    if not all(number in ids for number, ids in zip(numbers, allowed, strict=True)):
        return _by_name(keys, known)
    if form == "ids" or all(ids == [number] for ids, number in zip(named, numbers, strict=True)):
        return numbers
    raise ambiguous(known[0].kind, sorted(set(numbers)))


def ambiguous(kind: str, keys: Sequence[object]) -> UsageError:
    return UsageError(
        f"the {kind} keys {first_few(keys)} could be ids or names, which differ here; give names "
        "as text, in a list, a frame or Parquet, or give ids in a table that has the suite's name "
        "in a `suite` column"
    )


def as_id(key: object) -> int | None:
    """Return a key as an id if it is a whole number, and None otherwise."""
    text = str(key) if isinstance(key, Integral) else plain_key(key)
    is_id = len(text) <= MAX_ID_LENGTH and WHOLE_NUMBER.fullmatch(text)
    return int(text) if is_id else None


def _as_numbers(keys: Sequence[Any]) -> list[int] | None:
    if set(map(type, keys)) == {int} and max(map(abs, keys)) < 2**63:  # as in a table of ids
        return list(keys)
    numbers = []
    for key in keys:
        number = key if type(key) is int and abs(key) < 2**63 else as_id(key)
        if number is None:
            return None
        numbers.append(number)
    return numbers


def _by_name(keys: Sequence[Any], known: Sequence[Names]) -> list[int]:
    found = [names.called(key) for key, names in zip(keys, known, strict=True)]
    strays = [at for at, ids in enumerate(found) if len(ids) != 1]
    if not strays:
        return [ids[0] for ids in found]
    # One typo among ids makes all the keys count as names, so report the typo and not an id.
    at = next((at for at in strays if as_id(keys[at]) is None), strays[0])
    key, names = str(keys[at]), known[at]
    if found[at]:
        raise UsageError(f"the {names.kind}s {first_few(found[at])} are all named {key!r}")
    raise unknown(f"{names.kind} name", key, filter(None, names.names))


def listed(keys: Any) -> tuple[Any, ...]:
    """Return the distinct keys in an argument that may be None, one key or several."""
    if keys is None:
        return ()
    is_single = isinstance(keys, str) or not isinstance(keys, Iterable)
    return (keys,) if is_single else tuple(dict.fromkeys(keys))


def as_spelled(name: str, names: Collection[str]) -> str:
    """Return the only item of `names` that matches `name` apart from case and spacing.

    If there is no such item, or there are several, return `name` unchanged.
    """
    if name in names:
        return name
    alike = [other for other in names if column_key(other) == column_key(name)]
    return alike[0] if len(alike) == 1 else name
