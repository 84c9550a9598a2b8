"""Facts: the typed values that describe an episode, besides its arrays."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple


class Facts(NamedTuple):
    """An episode's facts. `dotime.core.metadata` reads and writes them in its metadata."""

    name: str | None = None
    variant: str | None = None
    unit: str | None = None  # shared by episodes that are not independent
    tier: int | None = None
    source_episode: int | None = None  # its id in the suite that it was saved from

    query_steps: tuple[int, ...] | None = None  # the row of each query
    # Each query's value without the intervention, if x_obs does not hold it.
    clean_y_obs: tuple[float | None, ...] | None = None
    last_step: int | None = None  # the window's end, if only its onset is stored
    own_schedules: bool = False  # a NaN value means that the target is untreated at that step
    planned: bool | None = None  # the doses were fixed before the onset, or drawn at random

    diverged: bool | None = None
    # an arm that was never run, and is stored as NaN
    absent_arm: Literal["obs", "int"] | None = None
    shared_noise: bool | Literal["unknown"] | None = None  # None: infer it from the histories
    measurement_noise: bool = False  # x_obs has measurement noise; x_int from the onset on does not

    var_names: tuple[str, ...] | None = None
    latent_names: tuple[str, ...] = ()  # nodes with no column, numbered after the variables
    edges: tuple[tuple[int, int, int], ...] | None = None  # (source, destination, lag)
    is_drawn_graph: bool = False  # the publisher's generator sampled the graph; it was not declared
    hidden: tuple[int, ...] = ()
    drivers: tuple[int, ...] = ()  # external inputs, whose future a model may know

    obs_columns: tuple[int, ...] | None = None  # each variable's column, if x_obs is misordered
    repaired: bool = False

    initial_steps: int = 0  # the rows of an initial condition, which come before the history
    state_at_onset: tuple[float, ...] | None = None  # observed just before the intervention began
    default_metric: str | None = None

    attributes: Mapping[str, Any] = {}  # the user's own numbers, flags and text
    static: tuple[str, ...] = ()  # the attributes that a model may see
