"""The optional table of episode attributes."""

from typing import Any

from dotime.errors import DataError
from dotime.model import annotations
from dotime.model.intervention import InterventionType
from dotime.release.documents import parse_metadata
from dotime.tables.parts import Part

ATTRIBUTES = (
    *("episode", "name", "structure", "variant", "unit", "scm_id", "tier", "diverged"),
    *("shared_noise", "metadata", "intervention_type"),
)
# The other columns of the `episodes` view, which the arrays settle.
DERIVED = (
    *("suite", "n_vars", "length", "onset_step", "last_step", "treated", "n_queries"),
    *("effect", "self_query"),
)
FLAGS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


class Attributes:
    """An episode's row in the `episodes` table."""

    def __init__(self, part: Part | None) -> None:
        self._part = part
        self.values: dict[str, Any] = {}
        if part and part.rows is not None:
            if len(part.rows) > 1:
                raise part.fault("has more than one row")
            self.values = part.rows.row(0, named=True)
        try:
            self.metadata = parse_metadata(self.values.get("metadata"))
        except DataError as error:
            raise self._fault(error) from None

    def record(self, name: str | None) -> None:
        """Put the row in the metadata, leaving alone what that already says."""
        metadata = self.metadata
        known = (*ATTRIBUTES, *DERIVED)
        metadata |= {key: value for key, value in self.values.items() if key not in known}
        if (tier := self.integer("tier")) not in (None, metadata.get("tier", 0)):
            metadata["tier"] = tier
        if (diverged := self.flag("diverged")) not in (None, bool(metadata.get("diverged"))):
            metadata["diverged"] = diverged
        exported = "metadata" in self.values and "name" in self.values
        for key, label, implied in (
            ("name", self.text("name") or (None if exported else name), annotations.name(metadata)),
            ("variant", self.text("variant"), annotations.variant(metadata)),
            ("unit", self.text("unit") or name, annotations.unit(metadata)),
        ):
            is_position = key == "unit" and not name and label == self.text("episode")
            if label is not None and label != implied and not (is_position and implied is None):
                annotations.annotate(metadata, "dotime", **{key: label})
        if name and exported:
            metadata["source_episode"] = self.values["episode"]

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

    def kind(self) -> InterventionType:
        return InterventionType(self.text("intervention_type") or "hard")

    def _fault(self, cause: object) -> DataError:
        assert self._part
        return self._part.fault(cause)
