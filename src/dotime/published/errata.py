"""What the published suites leave unsaid or get wrong."""

from typing import Any, NamedTuple

CONTINUOUS_SUITES = ("dot-Continuous-v1", "dot-ContinuousIrregular-v1")
MISORDERED_RELEASE = ("dot-Identifiability-v1", "1.0.0")
COLUMN_REPAIR = "x_obs columns put in the order of x_int, hidden variables zeroed"


class Structure(NamedTuple):
    columns: str  # A is the treatment, Y the outcome, U hidden
    edges: str  # a prime marks lag 1
    misordered: tuple[int, ...] | None  # where Identifiability 1.0.0 keeps each column in x_obs

    def graph(self, *, continuous: bool) -> dict[str, Any]:
        """In the shape that newer suites record in their metadata."""
        column = self.columns.index
        edges = {(var, var, 1) for var in range(len(self.columns))} | {
            (column(edge[0]), column(edge[2]), int(continuous or edge.endswith("'")))
            for edge in self.edges.split()
        }
        return {
            "n": len(self.columns),
            "columns": list(self.columns),
            "latent": [],
            "hidden": [column("U")] if "U" in self.columns else [],
            "edges": [list(edge) for edge in sorted(edges)],
        }


STRUCTURES = {
    "bi_variate": Structure("AY", "A>Y", (0, 1)),
    "back_door": Structure("AXY", "A>Y X>A X>Y X>Y'", (1, 0, 2)),
    "observed_confounder": Structure("AXY", "X>A X>Y'", (2, 0, 1)),
    "mediator": Structure("AMY", "A>M' M>Y", (0, 1, 2)),
    "front_door": Structure("AUMY", "A>M U>A U>Y M>Y M>Y'", (1, 0, 2, 3)),
    "confounder_mediator": Structure("AXMY", "A>M X>A X>Y' M>Y", (1, 0, 2, 3)),
    "instrumental_variable": Structure("AUXY", "A>Y U>A U>Y X>A", (2, 0, 1, 3)),
    "unobserved_confounder": Structure("AUY", "U>A U>Y", (1, 0, 2)),
    "bow_graph": Structure("AUY", "A>Y U>A U>Y", None),
}

_SECOND_DRAW = "The arms do not share their noise, so effects include a second noise draw."
_LARGEST_GAP = "Each query reads the variable with the largest gap between the arms."
_SELF_QUERIES = "Some queries read the treatment itself and inflate effects; see self_query."

# Under a name for all of its versions, or under name@version.
_CAVEATS = {
    "dot-Identifiability-v1@1.0.0": [
        "As stored, x_obs has its columns in another order than x_int; repaired by default.",
        "4.7% of episodes diverged; their effect is NULL.",
        _SECOND_DRAW,
    ],
    "dot-RegimeSwitch-v1@1.0.0": [
        "No variable depends on another: all are noise.",
        _SECOND_DRAW,
        _LARGEST_GAP,
    ],
    "dot-Generic-100k@1.0.0": [
        "30.1% of episodes diverged; their effect is NULL.",
        "15% of episodes have no causal structure.",
        _SECOND_DRAW,
        _LARGEST_GAP,
    ],
    "dot-Continuous-v1": [_SELF_QUERIES],
    "dot-ContinuousIrregular-v1": [_SELF_QUERIES],
    "dot-Wide-v1": [_LARGEST_GAP],
    "dot-Observed-v1": [
        "Each latent episode appears 12 times; split and resample by unit.",
        "x_int - x_obs can include measurement noise; see effects.exact.",
    ],
}


def caveats(name: str, version: str) -> list[str]:
    return _CAVEATS.get(f"{name}@{version}", _CAVEATS.get(name, []))
