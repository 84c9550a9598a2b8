"""The optional table of episode attributes."""

import re
from typing import Any

from dotime.core.facts import Facts
from dotime.core.metadata import (
    RESERVED_KEYS,
    parse_metadata,
    plain_metadata,
    read_facts,
    with_facts,
    with_onset,
)
from dotime.errors import DataError
from dotime.importers.tables.parts import Part
from dotime.importers.tables.spreadsheet import LINE

ATTRIBUTES = (
    *("episode", "name", "structure", "variant", "unit", "scm_id", "tier", "diverged"),
    *("shared_noise", "metadata", "intervention_type"),
)
# The other columns of the `episodes` view, which the arrays settle.
COMPUTED = (
    *("suite", "n_vars", "length", "onset_step", "last_step", "treated", "n_queries"),
    *("effect", "self_query"),
)
# A column that says whether an episode is the only one of its unit.
ALONE = "is alone in its unit"
FLAGS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


class Attributes:
    """An episode's row in the `episodes` table, which is empty if there is none."""

    def __init__(self, part: Part) -> None:
        if part.rows is not None and len(part.rows) > 1:
            raise part.fault("has more than one row", 1)
        self._fault = part.fault
        self.values: dict[str, Any] = {} if part.rows is None else part.rows.row(0, named=True)
        self.values.pop(LINE, None)
        self._is_alone = self.values.pop(ALONE, True)
        self.is_exported = self.values.keys() >= {*ATTRIBUTES, *COMPUTED} - {"suite"}
        try:
            self._metadata = parse_metadata(self.text("metadata"))
            # What the row's metadata states. The other columns overrule it.
            self.facts = read_facts(self._metadata, stored=self.is_exported)
        except DataError as error:
            raise self._fault(error) from None

    def metadata(self, facts: Facts, name: str | None, onset: int | None) -> dict[str, Any]:
        """The row as metadata that states `facts`.

        `name` is the episode's key, unless the keys only count from 0.
        """
        own = self.values.keys() - {*ATTRIBUTES, *(COMPUTED if self.is_exported else ["suite"])}
        if taken := sorted(own & RESERVED_KEYS):
            raise self._fault(
                f"the column {taken[0]!r} means something else in metadata; rename it"
            )
        key, unit = self.text("episode"), self.text("unit")
        if self.is_exported and name:  # a selection, whose keys were positions in another suite
            facts, name = facts._replace(source_episode=self.integer("episode")), None
        elif unit == key and self._is_alone and not name:
            unit = None  # which is what it gets anyway
        tier = self.integer("tier")
        facts = facts._replace(
            name=self.text("name") or name or facts.name,
            variant=self.text("variant") or facts.variant,
            unit=unit or facts.unit,
            tier=facts.tier if tier in (None, facts.tier or 0) else tier,
        )
        attributes = {key: value for key, value in self.values.items() if key in own}
        return with_facts(plain_metadata(with_onset(self._metadata, onset) | attributes), facts)

    def text(self, key: str) -> str | None:
        return None if self.values.get(key) is None else str(self.values[key])

    def integer(self, key: str) -> int | None:
        text = self.text(key)
        try:
            return None if text is None else int(_without_zero_decimals(text))
        except ValueError:
            raise self._fault(f"{key} {text!r} is not an integer") from None

    def flag(self, key: str) -> bool | None:
        text = self.text(key)
        if text is None:
            return None
        if (flag := FLAGS.get(_without_zero_decimals(text.lower()))) is None:
            raise self._fault(f"{key} {text!r} is neither true nor false")
        return flag


def _without_zero_decimals(text: str) -> str:
    """pandas writes 2 as 2.0 in a column that has an empty cell."""
    return re.sub(r"[.,]0{1,2}$", "", text)
