"""The record of what was scored and how, which a `Results` keeps beside its rows."""

from dataclasses import dataclass, field
from typing import Any

from dotime.scoring.predictions import Levels

LAST_ROW = "the last row of the history"


@dataclass(frozen=True)
class Run:
    model: str
    suite: str  # name@version
    fingerprint: str  # of the shards
    selection: str  # a digest of the episodes asked for
    settings: dict[str, Any]  # those that make two results incomparable
    default_metric: str
    seed: int  # of the bootstrap, and of a method's generators
    n_diverged: int  # left out
    shared_noise: bool  # so effects are counterfactual, and their direction is scored
    queries: str | None = None  # a digest of the queries, if they are not the stored ones
    whole_suite: bool | None = None  # every episode, with its stored queries
    official: bool = False  # the shards are a published release's
    levels: Levels = ()  # of the quantiles
    baseline: str = LAST_ROW  # what the relative metrics divide by
    self_reported: bool = False  # made elsewhere, so what the model saw is unknown
    in_sample: bool = False  # the model may have been trained on these runs
    n_unscored_cells: int = 0  # of trajectories that were predicted, but that no query asks for
    version: str | None = None  # of dotime
    seconds: float | None = field(default=None, compare=False)
