"""Reading what an episode's metadata says about it.

Metadata is free-form, so our own keys live under "dotime", and a publisher's key counts
only where it has the publisher's shape.
"""

from collections.abc import Mapping
from typing import Any

Metadata = Mapping[str, Any]

# Every key that this module reads.
KEYS = {
    *("dotime", "interfere", "graph", "driver", "obs_cell", "schedule", "latent_row"),
    *("observation", "y_obs_latent"),
}


def section(metadata: Metadata, key: str) -> dict[str, Any]:
    value = metadata.get(key)
    return value if isinstance(value, dict) else {}


def annotate(metadata: dict[str, Any], key: str, **facts: Any) -> None:
    """Add `facts` to one section, without changing an object that others may hold."""
    metadata[key] = {**section(metadata, key), **facts}


def name(metadata: Metadata) -> str | None:
    return section(metadata, "dotime").get("name")


def variant(metadata: Metadata) -> str | None:
    label = section(metadata, "dotime").get(
        "variant", metadata.get("obs_cell") or metadata.get("schedule")
    )
    return label if isinstance(label, str) else None


def unit(metadata: Metadata) -> str | None:
    """The label shared by episodes that are not independent."""
    label = section(metadata, "dotime").get("unit", metadata.get("latent_row"))
    return None if label is None else str(label)


def var_names(metadata: Metadata, n_vars: int) -> list[Any] | None:
    names = section(metadata, "graph").get("columns")
    return list(names) if names and len(names) == n_vars else None


def hidden_vars(metadata: Metadata) -> list[int]:
    hidden = set(section(metadata, "graph").get("hidden") or ())
    driver = section(metadata, "driver")
    if driver.get("observed") is False and "column" in driver:
        hidden.add(driver["column"])
    return sorted(hidden)


def hidden_obs_columns(metadata: Metadata) -> list[int]:
    """The hidden columns of x_obs: none, while it awaits its repair and holds them as data."""
    return [] if "obs_columns" in section(metadata, "dotime") else hidden_vars(metadata)


def driver_vars(metadata: Metadata) -> list[int]:
    """The variables driven from outside, whose future a model may know."""
    driver = section(metadata, "driver")
    if driver.get("known_future") and "column" in driver:
        return [driver["column"]]
    return list(section(metadata, "dotime").get("drivers", ()))


def is_scenario(metadata: Metadata) -> bool:
    """Whether the episode was converted from an Interfere file."""
    return "displaced" in section(metadata, "interfere")


def has_measurement_noise(metadata: Metadata) -> bool:
    """Whether x_obs is a noisy reading of the run, while x_int from the onset on is not."""
    observation = section(metadata, "observation")
    if "measurement" in observation:
        return any(setting is not None for setting in section(observation, "measurement").values())
    return metadata.get("y_obs_latent") is not None
