"""Reads the labels and attributes in a table of episodes, and writes them as episode metadata.

Labels are the columns that dotime knows, such as `structure` and `unit`. Any other column is an
attribute. They are held as Arrow arrays, since Polars does not work in a forked process.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dotime.core.facts import Facts
from dotime.core.intervention import InterventionType
from dotime.core.json_columns import joined, json_objects, json_text, json_values
from dotime.core.metadata import (
    AMBIGUOUS_KEYS,
    RESERVED_KEYS,
    metadata_json,
    nest_as_metadata,
    parse_metadata,
    read_facts,
    with_facts,
    with_onset,
)
from dotime.core.ragged import Array, least_in_group
from dotime.errors import DataError, UsageError
from dotime.importers.slabs import Declared
from dotime.tables.arrow_columns import as_text, distinct
from dotime.tables.keys import are_names

# These columns have a meaning in dotime. Any other column is an attribute.
LABELS = {
    **dict.fromkeys(("episode", "name", "structure", "variant", "unit"), pa.string()),
    **dict.fromkeys(("scm_id", "tier"), pa.int64()),
    **dict.fromkeys(("diverged", "shared_noise", "planned"), pa.bool_()),
    **dict.fromkeys(("metadata", "intervention_type"), pa.string()),
}
# These labels are fields of Facts, so the `metadata` column may state them too.
FACT_LABELS = ("name", "variant", "unit", "tier", "diverged", "shared_noise", "planned")
# Only a stored suite's `episodes` view gives these labels. For other tables they are null.
VIEW_LABELS = {"source_episode": pa.int64(), "treated": pa.list_(pa.int64())}
# These facts are computed from the data, so any value in the given metadata is replaced.
DATA_FACTS = ("query_steps", "clean_y_obs", "own_schedules", "absent_arm")
FLAGS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
# This makes the error for a cause and the position of an episode.
EpisodeErrorFactory = Callable[[str, int], DataError]


class Labels:
    """The labels and attributes of some episodes, with one value for each episode in every array.

    `columns` has all the LABELS and VIEW_LABELS. `plans` distinguishes rows with the same
    `episode`.
    """

    def __init__(
        self, columns: dict[str, pa.Array], attributes: dict[str, pa.Array], plans: pa.Array
    ) -> None:
        self.columns, self.attributes, self.plans = columns, attributes, plans

    def __len__(self) -> int:
        return len(self.plans)

    def __getitem__(self, episodes: slice) -> "Labels":
        # Copied, since a pickle of an Arrow slice holds the whole column.
        rows = pa.array(np.arange(*episodes.indices(len(self))))
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        attributes = {name: column.take(rows) for name, column in self.attributes.items()}
        return Labels(columns, attributes, self.plans.take(rows))

    def has(self, name: str) -> bool:
        return bool(self.columns[name].null_count < len(self))

    def flags(self, name: str) -> Array:
        flags: Array = self.columns[name].fill_null(False).to_numpy(zero_copy_only=False)
        return flags

    def stated(self, read: Callable[[Facts], Any]) -> Array:
        """For each episode, apply `read` to the facts that the column `metadata` states."""
        facts, numbers = self._stated_facts
        values: Array = np.array([read(own) for own in facts])[numbers]
        return values

    @cached_property
    def _stated_facts(self) -> tuple[list[Facts], Array]:
        if not self.has("metadata"):
            return [Facts()], np.zeros(len(self), np.int64)
        texts, numbers = distinct(self.columns["metadata"])
        return [read_facts(parse_metadata(text)) for text in texts], numbers

    def with_role(self, role: str, declared: Declared) -> Array:
        """Flag each episode's variables that are "hidden", or that are "drivers"."""
        everywhere, flags = getattr(declared.facts, role), cache(declared.flags)
        return self.stated(lambda stated: flags(everywhere + getattr(stated, role)))

    def without_implied(self, shown_noise: pa.Array) -> "Labels":
        """Drop the labels that a reader would work out anyway, so the metadata stays as given.

        `shown_noise` is the `shared_noise` that the arms show.
        """
        is_noise_unstated = self.stated(lambda stated: stated.shared_noise is None)
        implied = {
            "tier": self.stated(lambda stated: stated.tier or 0),
            "diverged": self.stated(lambda stated: bool(stated.diverged)),
            "shared_noise": pc.if_else(is_noise_unstated, shown_noise, None),
        }
        columns = dict(self.columns)
        for name, values in implied.items():
            is_implied = pc.equal(columns[name], values).fill_null(False)
            columns[name] = pc.if_else(is_implied, None, columns[name])
        return Labels(columns, self.attributes, self.plans)

    def with_units(self, histories: pa.Array) -> "Labels":
        """Fill in the missing units from `histories`, which names each episode's shared history.

        The plans of an episode always share a unit.
        """
        units, ids = self.columns["unit"], self.columns["episode"]
        if self.plans.null_count < len(self):
            # The prefix keeps an episode without a unit out of a unit that happens to have its
            # name.
            own = pc.if_else(pc.is_in(ids, units.drop_null()), joined("episode ", ids), ids)
            of_plans = pc.if_else(self.plans.is_valid(), own, None)
            histories = pc.coalesce(_linking(ids, histories), of_plans)
        columns = self.columns | {"unit": pc.coalesce(units, histories)}
        return Labels(columns, self.attributes, self.plans)

    def metadata(self, shared: Facts, own: Mapping[str, pa.Array], onsets: pa.Array) -> pa.Array:
        """Return each episode's `metadata_json`. `own` has the JSON of more facts, by field."""
        labels = (*FACT_LABELS, "source_episode")
        facts: dict[str, Any] = {name: json_values(self.columns[name]) for name in labels}
        facts |= {name: pc.coalesce(facts.get(name, texts), texts) for name, texts in own.items()}
        for name, value in shared._asdict().items():
            if value != Facts._field_defaults[name]:
                facts[name] = json_text(value)
        attributes = {
            name: json_values(column).fill_null("null") for name, column in self.attributes.items()
        }
        if not self.has("metadata") and AMBIGUOUS_KEYS.isdisjoint(attributes):
            return json_objects(attributes | nest_as_metadata(facts), len(self))
        ours = [json_objects(keys, len(self)) for keys in (attributes, nest_as_metadata(facts))]
        sources = [column.to_pylist() for column in (self.columns["metadata"], *ours, onsets)]
        rows = list(zip(*sources, strict=True))
        merged = {row: _merged(*row) for row in set(rows)}
        return pa.array([merged[row] for row in rows], pa.string())


def read_labels(
    given: Mapping[str, pa.Array], plans: pa.Array, shared: Facts, fault: EpisodeErrorFactory
) -> Labels:
    """Sort the user's columns into labels and attributes, and check them.

    `plans` holds each episode's plan, or null.
    """
    attributes = _attributes(given, fault)
    nothing = pa.nulls(len(plans))
    columns = {name: typed_label(name, given.get(name, nothing), fault) for name in LABELS}
    columns |= {name: pa.nulls(len(plans), kind) for name, kind in VIEW_LABELS.items()}
    plans, ids = as_text(plans), columns["episode"]
    has_plans = plans.null_count < len(plans)

    if has_plans or ("episode" in given and are_names(ids.to_pylist())):
        columns["name"] = pc.coalesce(columns["name"], ids)
    labels = Labels(columns, attributes, plans)
    if labels.has("metadata"):  # The metadata supplies any label that no column gives.
        stated, numbers = stated_facts(columns["metadata"], shared.var_names, fault)
        for name in FACT_LABELS:
            values = [getattr(facts, name) for facts in stated]
            if name == "shared_noise":
                values = [None if value == "unknown" else value for value in values]
            columns[name] = pc.coalesce(columns[name], pa.array(values, LABELS[name]).take(numbers))
    _check_static(labels, shared.static, fault)
    if has_plans:
        episodes, units = distinct(ids)[1], distinct(columns["unit"])[1]
        has_other_unit = pc.and_(ids.is_valid(), units != least_in_group(units, episodes))
        has_other_variant = pc.not_equal(columns["variant"], plans)
        for is_bad, cause in (
            (has_other_variant, "its plan is stored as its variant; rename the variant column"),
            (has_other_unit, "its plans share their history, so they need one unit"),
        ):
            if pc.any(is_bad).as_py():
                raise fault(cause, pc.index(is_bad, True).as_py())
        columns["variant"] = pc.coalesce(plans, columns["variant"])
        columns["name"] = pc.coalesce(joined(columns["name"], "/", plans), columns["name"])
    return labels


def _check_static(labels: Labels, static: Sequence[str], fault: EpisodeErrorFactory) -> None:
    attributes = labels.attributes
    for name in static:
        if name in attributes:
            if pa.types.is_nested(attributes[name].type) or attributes[name].type == pa.binary():
                raise fault(f"the static column {name!r} must hold numbers, flags or text", 0)
        elif not labels.stated(partial(_has_attribute, name)).any():
            raise UsageError(f"static: no table has the column {name!r}; there are {[*attributes]}")


def _has_attribute(name: str, stated: Facts) -> bool:
    return name in stated.attributes


def _attributes(given: Mapping[str, pa.Array], fault: EpisodeErrorFactory) -> dict[str, pa.Array]:
    attributes = {name: column for name, column in given.items() if name not in (*LABELS, "suite")}
    for name in sorted(attributes.keys() & RESERVED_KEYS):
        raise fault(f"the column {name!r} means something else in metadata; rename it", 0)
    return attributes


def stated_facts(
    metadata: pa.Array, var_names: Sequence[str] | None, fault: EpisodeErrorFactory
) -> tuple[list[Facts], Array]:
    """Parse a metadata column. Return the distinct facts, and each episode's index in them."""
    texts, numbers = distinct(metadata)
    stated = []
    for number, text in enumerate(texts):
        try:
            facts = read_facts(parse_metadata(text))
            if var_names and facts.var_names not in (None, tuple(var_names)):
                raise DataError(
                    f"its metadata has the variables {facts.var_names}, which are not the "
                    "suite's in order; declare the graph with edges= and hidden= instead"
                )
        except DataError as error:
            raise fault(str(error), int((numbers == number).argmax())) from None
        stated.append(facts)
    return stated, numbers


def typed_label(name: str, column: pa.Array, fault: EpisodeErrorFactory) -> pa.Array:
    """Convert a user's column of numbers or text to the type that LABELS gives for `name`."""
    kind = LABELS[name]
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    if kind != pa.string() and column.type == kind:
        return column
    if kind == pa.string() and name != "intervention_type":
        return as_text(column)
    texts, numbers = distinct(as_text(column))
    values = []
    for number, text in enumerate(texts):
        try:
            values.append(None if text is None else _parsed(name, text))
        except ValueError as error:
            raise fault(f"{name} {text!r} is {error}", int((numbers == number).argmax())) from None
    return pa.array(values, kind).take(numbers)


def _parsed(name: str, text: str) -> Any:
    # pandas writes 2 as 2.0 in a column that has an empty cell.
    word = re.sub(r"[.,]0{1,2}$", "", text.strip().lower())
    if name == "intervention_type":
        if word not in tuple(InterventionType):
            raise ValueError(f"not one of {', '.join(InterventionType)}")
        return word
    if LABELS[name] == pa.bool_():
        if word not in FLAGS:
            raise ValueError("neither true nor false")
        return FLAGS[word]
    if not re.fullmatch(r"[+-]?\d{1,19}", word) or abs(int(word)) >= 2**63:
        raise ValueError("not an integer")
    return int(word)


def _merged(given_text: str | None, attributes: str, ours: str, onset: int | None) -> str:
    """Add the attributes to the given metadata, and let our facts overrule what either says."""
    given = parse_metadata(given_text)
    stated, found = read_facts(given), read_facts(parse_metadata(ours))
    changes = {
        name: value
        for name, value in found._asdict().items()
        if name in DATA_FACTS or value != Facts._field_defaults[name]
    }
    for role in ("hidden", "drivers"):
        if role in changes:
            changes[role] = tuple(sorted({*changes[role], *getattr(stated, role)}))
    # The given metadata then already says whether noise is the cause.
    if stated.clean_y_obs is not None:
        changes.pop("measurement_noise", None)
    metadata = with_onset(given, onset) | parse_metadata(attributes)
    return metadata_json(with_facts(metadata, stated._replace(**changes)))


def _linking(ids: pa.Array, histories: pa.Array) -> pa.Array:
    """Name the groups of episodes that shared histories link, directly or through other plans.

    All the plans in a group get the same name. An episode that is linked to no other gets null.
    """
    names = pc.unique(histories).drop_null().sort()
    own = pc.index_in(histories, names).fill_null(len(names)).to_numpy()
    is_shared, (_, episodes) = own < len(names), distinct(ids)
    linked, before = own, np.empty(0)
    # The smallest name spreads through shared episodes and shared histories until nothing changes.
    while not np.array_equal(linked, before):
        before = linked
        linked = least_in_group(linked, episodes)
        linked = np.where(is_shared, least_in_group(linked, own), linked)
    is_one_episode = least_in_group(episodes, linked) == -least_in_group(-episodes, linked)
    return names.take(pa.array(linked, mask=is_one_episode | (linked == len(names))))
