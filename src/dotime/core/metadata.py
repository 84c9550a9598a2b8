"""Read and write an episode's metadata. No other module knows its keys.

Metadata is free-form JSON. `read_facts` turns it into typed `Facts`, and `with_facts` writes them
back. The keys that dotime adds are under "dotime", and override those of DoTime's publisher.
"""

from collections.abc import Mapping
from numbers import Integral
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, StrictInt, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json
from typing_extensions import TypedDict

from dotime.core.facts import Facts
from dotime.errors import DataError, describe_pydantic_error

Metadata = Mapping[str, Any]
T = TypeVar("T")
Index = Annotated[StrictInt, Field(ge=0, lt=2**31)]
# A user may have used a publisher's key for something else, so ignore it unless it is an object.
IfObject = Annotated[T | None, BeforeValidator(lambda v: v if isinstance(v, dict) else None)]


class Graph(TypedDict, total=False):
    columns: tuple[str, ...] | None
    latent: tuple[str, ...] | None
    hidden: tuple[Index, ...] | None
    edges: tuple[tuple[Index, Index, Index], ...] | None


class Driver(TypedDict, total=False):
    column: Index
    observed: bool
    known_future: bool


class MetadataSection(TypedDict, total=False):
    name: str | None
    variant: str | None
    unit: str | None
    own_schedules: bool
    planned: bool | None
    absent_arm: Literal["obs", "int"] | None
    shared_noise: bool | None
    measurement_noise: bool
    drivers: tuple[Index, ...]
    obs_columns: tuple[Index, ...]
    repaired: bool
    initial_steps: Index
    static: tuple[str, ...]
    last_state: tuple[float | None, ...]


class MetadataCell(TypedDict, total=False):
    query_time_idx: tuple[StrictInt, ...] | StrictInt | None
    y_obs_latent: tuple[float | None, ...] | float | None
    window_end_idx: Index | None
    diverged: bool | None
    graph: IfObject[Graph]
    driver: IfObject[Driver]
    dotime: MetadataSection


_VALIDATOR = TypeAdapter(MetadataCell).validator

# The key under which each fact is written, if it is not in the "dotime" section.
_TOP_KEYS = {
    "tier": "tier",
    "source_episode": "source_episode",
    "query_steps": "query_time_idx",
    "clean_y_obs": "y_obs_latent",
    "last_step": "window_end_idx",
    "diverged": "diverged",
}
_GRAPH_KEYS = {
    "var_names": "columns",
    "latent_names": "latent",
    "hidden": "hidden",
    "edges": "edges",
}
# These keys are common words, so they count as facts only when they are read from a shard.
_EVERYDAY_KEYS = {"schedule": "variant", "observation": "measurement_noise"}
# Only the publisher's generator writes this key in a graph.
_DRAWN_GRAPH_KEY = "k_sampled"
# The publisher's notes on the stored queries.
_QUERY_NOTES = ("y_causal_effect", "self_query", "query_in_window")

# A user's attribute cannot have one of these names.
RESERVED_KEYS = frozenset({"dotime", "graph", *_TOP_KEYS.values()})
# This key keeps the rest of an Interfere file, besides the arms. `dotime.interfere` writes it.
FILE_LAYOUT = "interfere"
# An attribute may have one of these names. `with_facts` then stops it being read as a fact.
AMBIGUOUS_KEYS = frozenset({*_EVERYDAY_KEYS, "obs_cell", "latent_row", "driver"})


def parse_metadata(text: str | None) -> Any:
    try:
        return from_json(text or "{}")
    except ValueError as error:
        raise DataError(f"metadata_json: Invalid JSON: {error}") from None


def metadata_json(metadata: Metadata) -> str:
    return to_json(metadata, fallback=lambda array: array.tolist()).decode()


def plain_metadata(metadata: Metadata) -> dict[str, Any]:
    """Copy metadata with JSON types only, converting any NumPy or torch values."""
    try:
        plain: dict[str, Any] = from_json(metadata_json(metadata))
    except ValueError as error:
        raise DataError(f"its metadata cannot be stored as JSON: {error}") from None
    return plain


def read_facts(metadata: Metadata, *, stored: bool = False) -> Facts:
    """Read the facts from metadata, or raise DataError if one has the wrong type.

    `stored` says that the metadata comes from a shard, and not from a user's own Episode.
    """
    try:
        typed = _VALIDATOR.validate_python(metadata)
    except ValidationError as error:
        raise DataError(f"metadata_json{describe_pydantic_error(error.errors()[0])}") from None
    section, graph, driver = (typed.get(key) or {} for key in ("dotime", "graph", "driver"))
    clean_y_obs = _as_tuple(typed.get("y_obs_latent"))
    variant = metadata.get("obs_cell") or (metadata.get("schedule") if stored else None)
    unit = metadata.get("latent_row")
    facts: dict[str, Any] = {
        "variant": variant if isinstance(variant, str) else None,
        "unit": None if unit is None else str(unit),
        "measurement_noise": clean_y_obs is not None,
    }
    observation = metadata.get("observation") if stored else None
    if isinstance(observation, dict) and isinstance(observation.get("measurement", 0), dict | None):
        settings = (observation["measurement"] or {}).values()
        facts["measurement_noise"] = any(setting is not None for setting in settings)
    facts |= section
    if "last_state" in facts:
        facts["state_at_onset"] = facts.pop("last_state")
    if section.get("shared_noise", False) is None:
        facts["shared_noise"] = "unknown"
    hidden = set(graph.get("hidden") or ())
    if "column" in driver and driver.get("observed") is False:
        hidden.add(driver["column"])
    if "column" in driver and driver.get("known_future"):
        facts["drivers"] = (driver["column"],)
    layout = file_layout(metadata)
    if layout:
        facts["default_metric"] = "relative_rmse"
        if "train" in layout["displaced"]:
            facts["state_at_onset"] = tuple(layout["displaced"]["train"]["states"])
    return Facts(
        tier=_integer(metadata.get("tier")),
        source_episode=_integer(metadata.get("source_episode")),
        query_steps=_as_tuple(typed.get("query_time_idx")),
        clean_y_obs=clean_y_obs,
        last_step=typed.get("window_end_idx"),
        diverged=typed.get("diverged"),
        var_names=graph.get("columns") or None,
        latent_names=graph.get("latent") or (),
        edges=graph.get("edges"),
        is_drawn_graph=bool(graph) and _DRAWN_GRAPH_KEY in metadata["graph"],
        hidden=tuple(sorted(hidden)),
        attributes=(_descriptive_keys(layout) if layout else {}) | _attributes(metadata),
        **facts,
    )


def _attributes(metadata: object) -> dict[str, Any]:
    items = metadata.items() if isinstance(metadata, Mapping) else ()
    return {
        key: value
        for key, value in items
        if isinstance(value, str | int | float) and key not in RESERVED_KEYS
    }


def _descriptive_keys(layout: dict[str, Any]) -> dict[str, Any]:
    """Collect the scalar values at the top level of an Interfere file and in its `metadata`."""
    if not isinstance(layout["document"], dict):
        return {}
    top = _attributes(layout["document"])
    return _attributes(layout["document"].get("metadata")) | top


def with_facts(metadata: Metadata, facts: Facts, stated: Facts | None = None) -> dict[str, Any]:
    """Return a copy of `metadata` from which `read_facts` reads exactly `facts`.

    If the caller has already read the facts of `metadata`, it can pass them as `stated`.
    """
    stated = stated or read_facts(metadata, stored=True)
    changed = {
        name for name, new, old in zip(Facts._fields, facts, stated, strict=True) if new != old
    }
    changed |= {name for key, name in _EVERYDAY_KEYS.items() if key in metadata}
    if "clean_y_obs" in changed:
        changed.add("measurement_noise")  # which a reader would otherwise infer from it
    if facts.query_steps is not None:
        changed.add("query_steps")  # as a list, even where it was one number
    is_new_graph = facts.var_names and facts.edges and not metadata.get("graph")
    if is_new_graph:
        changed |= _GRAPH_KEYS.keys()  # write all of it, as the newer published suites do
    values = {name: _as_lists(getattr(facts, name)) for name in changed}
    if values.get("shared_noise") == "unknown":
        values["shared_noise"] = None
    written = dict(metadata)
    for key, value in nest_as_metadata(values).items():
        if key == "graph" and is_new_graph:
            value = {"n": len(facts.var_names or ())} | value
        is_merged = key in ("graph", "dotime") and isinstance(metadata.get(key), dict)
        written[key] = metadata[key] | value if is_merged else value
    for name in ("obs_columns", "shared_noise"):  # these are unset by leaving them out
        if name in changed and getattr(facts, name) is None:
            del written["dotime"][name]
    return written


def nest_as_metadata(values: Mapping[str, Any]) -> dict[str, Any]:
    """Arrange values for fields of Facts under the nested keys that metadata uses for them."""
    top, graph, section = {}, {}, {}
    for name in sorted(values, key=Facts._fields.index):  # the same text in every process
        if name in _TOP_KEYS:
            top[_TOP_KEYS[name]] = values[name]
        elif name in _GRAPH_KEYS:
            graph[_GRAPH_KEYS[name]] = values[name]
        elif name in MetadataSection.__annotations__:
            section[name] = values[name]
    return top | {key: inner for key, inner in (("graph", graph), ("dotime", section)) if inner}


def with_state_at_onset(metadata: Metadata, state: list[float]) -> dict[str, Any]:
    """Record the state just before the intervention, for an episode with no Interfere layout."""
    return {**metadata, "dotime": metadata.get("dotime", {}) | {"last_state": state}}


def with_source_episodes(texts: list[str], episodes: list[int]) -> list[str]:
    """Add to each metadata text the id that its episode has in the suite being copied."""
    key = _TOP_KEYS["source_episode"]
    openings = {}  # each distinct text, up to where the id goes
    for text in set(texts):
        others = {name: value for name, value in parse_metadata(text).items() if name != key}
        openings[text] = metadata_json(others | {key: 0}).removesuffix("0}")
    return [f"{openings[text]}{episode}}}" for text, episode in zip(texts, episodes, strict=True)]


def without_query_notes(metadata: Metadata) -> dict[str, Any]:
    """Drop the publisher's notes on the stored queries, for use when those are replaced."""
    return {key: value for key, value in metadata.items() if key not in _QUERY_NOTES}


def published_effect(metadata: Metadata) -> Any:
    """Return the effect that the publisher recorded. It is unreliable, but identifies a build."""
    return metadata.get("y_causal_effect")


def file_layout(metadata: Metadata) -> dict[str, Any] | None:
    layout = metadata.get(FILE_LAYOUT)
    is_layout = isinstance(layout, dict) and layout.keys() >= {"document", "rows", "displaced"}
    return layout if is_layout else None


def with_onset(metadata: Metadata, onset: int | None) -> dict[str, Any]:
    """Drop the layout of the Interfere file from the metadata if an edit has moved the onset."""
    layout = file_layout(metadata)
    is_stale = layout and sum(layout["rows"].values()) != onset
    return {key: value for key, value in metadata.items() if not (is_stale and key == FILE_LAYOUT)}


def _as_tuple(value: Any) -> Any:
    return value if value is None or isinstance(value, tuple) else (value,)


def _as_lists(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    return list(map(list, value)) if value and isinstance(value[0], tuple) else list(value)


def _integer(value: Any) -> int | None:
    return int(value) if isinstance(value, Integral) else None
