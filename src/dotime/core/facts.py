"""What is known of an episode beyond its arrays."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple


class Facts(NamedTuple):
    """`dotime.core.metadata` reads these from an episode's metadata, and writes them to it."""

    name: str | None = None
    variant: str | None = None
    unit: str | None = None  # shared by episodes that are not independent
    tier: int | None = None
    source_episode: int | None = None  # its id in the suite that it was saved from

    query_steps: tuple[int, ...] | None = None  # the row of each query
    clean_y_obs: tuple[float | None, ...] | None = None  # at each query, if x_obs does not have it
    last_step: int | None = None  # of a window that is stored as its onset alone
    own_schedules: bool = False  # a NaN among the intervention's values means "not driven here"
    planned: bool | None = None  # the doses were fixed before the onset, or drawn at random

    diverged: bool | None = None
    absent_arm: Literal["obs", "int"] | None = None  # never run, and stored as NaN
    shared_noise: bool | Literal["unknown"] | None = None  # None lets the arms' history decide
    measurement_noise: bool = False  # x_obs is a noisy reading, and x_int from the onset on is not

    var_names: tuple[str, ...] | None = None
    latent_names: tuple[str, ...] = ()  # nodes with no column, numbered after the variables
    edges: tuple[tuple[int, int, int], ...] | None = None  # (source, destination, lag)
    is_drawn_graph: bool = False  # the publisher's generator drew it; nobody declared it
    hidden: tuple[int, ...] = ()
    drivers: tuple[int, ...] = ()  # driven from outside, so a model may know their future

    obs_columns: tuple[int, ...] | None = None  # x_obs awaits its repair: where each variable is
    repaired: bool = False

    initial_steps: int = 0  # rows of an initial condition, before the history proper
    state_at_onset: tuple[float, ...] | None = None  # observed just before the intervention began
    default_metric: str | None = None

    attributes: Mapping[str, Any] = {}  # the user's own numbers, flags and text
    static: tuple[str, ...] = ()  # the attributes that a model may see
