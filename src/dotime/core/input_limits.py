"""The limits that `suite.with_inputs` puts on what a model is shown."""

from typing import NamedTuple


class InputLimits(NamedTuple):
    history: int | None = None  # how many of the history's last rows to show; None shows all
    graph: bool = True  # whether to show the graph and the structure's name


NO_LIMITS = InputLimits()
