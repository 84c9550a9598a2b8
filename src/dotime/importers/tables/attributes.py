"""The optional table of episode attributes."""

from typing import Any

from dotime.core import annotations
from dotime.errors import DataError
from dotime.format.cells import parse_metadata
from dotime.importers.tables.parts import Part

ATTRIBUTES = (
    *("episode", "name", "structure", "variant", "unit", "scm_id", "tier", "diverged"),
    *("shared_noise", "metadata", "intervention_type"),
)
# The other columns of the `episodes` view, which the arrays settle.
DERIVED = (
    *("suite", "n_vars", "length", "onset_step", "last_step", "treated", "n_queries"),
    *("effect", "self_query"),
)
RESERVED = annotations.KEYS - {"schedule", "obs_cell", "latent_row"} | {
    "query_time_idx",
    "window_end_idx",
}
FLAGS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


class Attributes:
    """An episode's row in the `episodes` table, which is empty if there is none."""

    def __init__(self, part: Part) -> None:
        if part.rows is not None and len(part.rows) > 1:
            raise part.fault("has more than one row")
        self._fault = part.fault
        self.values: dict[str, Any] = {} if part.rows is None else part.rows.row(0, named=True)
        self.is_exported = self.values.keys() >= {*ATTRIBUTES, *DERIVED} - {"suite"}
        try:
            self.metadata = parse_metadata(self.text("metadata"))
        except DataError as error:
            raise self._fault(error) from None

    def record(self, name: str | None) -> None:
        """Put the row in the metadata, leaving alone what that already says.

        `name` is the episode's key, unless the keys only count from 0.
        """
        metadata = self.metadata
        own = self.values.keys() - {*ATTRIBUTES, *(DERIVED if self.is_exported else ["suite"])}
        if taken := sorted(own & RESERVED):
            raise self._fault(
                f"the column {taken[0]!r} means something else in metadata; rename it"
            )
        metadata |= {key: value for key, value in self.values.items() if key in own}
        if (tier := self.integer("tier")) not in (None, metadata.get("tier", 0)):
            metadata["tier"] = tier
        if (diverged := self.flag("diverged")) not in (None, bool(metadata.get("diverged"))):
            metadata["diverged"] = diverged
        key, unit = self.text("episode"), self.text("unit")
        implied_unit = annotations.unit(metadata) or (None if name else key)
        if self.is_exported and name:  # a selection, whose keys were positions in another suite
            metadata["source_episode"], name = self.values["episode"], None
        if unit is None and "unit" in self.values:
            unit = f"episode {key}"  # so that it cannot equal another episode's unit
        for field, label, implied in (
            ("name", self.text("name") or name, annotations.name(metadata)),
            ("variant", self.text("variant"), annotations.variant(metadata)),
            ("unit", unit, implied_unit),
        ):
            if label not in (None, implied):
                annotations.annotate(metadata, "dotime", **{field: label})

    def text(self, key: str) -> str | None:
        return None if self.values.get(key) is None else str(self.values[key])

    def integer(self, key: str) -> int | None:
        text = self.text(key)
        try:
            return None if text is None else int(text)
        except ValueError:
            raise self._fault(f"{key} {text!r} is not an integer") from None

    def flag(self, key: str) -> bool | None:
        text = self.text(key)
        if text is not None and text.lower() not in FLAGS:
            raise self._fault(f"{key} {text!r} is neither true nor false")
        return None if text is None else FLAGS[text.lower()]
