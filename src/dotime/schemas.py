"""The pandera model of each view, for Polars frames.

Use one as you would any `DataFrameModel`: call its `validate`, annotate a function with it, or
subclass it to add checks of your own. `dotime.validate(frame, view=...)` runs the same checks, and
also takes a pandas frame or a LazyFrame, of which pandera itself checks only the types.
"""

from dotime.format.contracts import (
    Attributes,
    Edges,
    Effects,
    Episodes,
    Interventions,
    Observations,
    Queries,
    Suites,
    Variables,
)

__all__ = [
    "Attributes",
    "Edges",
    "Effects",
    "Episodes",
    "Interventions",
    "Observations",
    "Queries",
    "Suites",
    "Variables",
]
