"""The causal graphs that the published suites do not store, and their known problems."""

from functools import cache
from typing import NamedTuple

from dotime.core.facts import Facts
from dotime.format.manifest import Manifest
from dotime.published.generators import GENERATOR_ENCODINGS, origin_of
from dotime.published.registry import find_release

COLUMN_REPAIR = "x_obs columns put in the order of x_int, hidden variables zeroed"


class Structure(NamedTuple):
    columns: str  # A is the treatment, Y the outcome, U hidden
    edges: str  # a prime marks lag 1
    misordered: tuple[int, ...] | None  # where Identifiability 1.0.0 keeps each column in x_obs


@cache
def graph_of(structure: Structure, continuous: bool) -> Facts:
    """Return a structure's names, edges and hidden variables. Continuous edges all have lag 1."""
    column = structure.columns.index
    edges = {(var, var, 1) for var in range(len(structure.columns))}
    for edge in structure.edges.split():
        source, target = edge.removesuffix("'").split(">")
        lag = 1 if continuous or edge.endswith("'") else 0
        edges.add((column(source), column(target), lag))
    return Facts(
        var_names=tuple(structure.columns),
        edges=tuple(sorted(edges)),
        hidden=(column("U"),) if "U" in structure.columns else (),
    )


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

_MISORDERED = "As stored, x_obs has its columns in another order than x_int; repaired by default."
_SECOND_DRAW = "The arms do not share their noise, so effects include a second noise draw."
_LARGEST_GAP = "Each query reads the variable with the largest gap between the arms."
_SELF_QUERIES = "Some queries read the treatment itself; episodes.effect leaves them out."
_AT_ONSET = "Each query is at the onset step, before any lagged effect can arrive."
_SHARED_RUNS = "It shares runs with {}; drop them from a test set with without()."

# Caveats under a name with no version apply to all of its versions.
_CAVEATS = {
    "dot-Identifiability-v1@1.0.0": [
        _MISORDERED,
        "4.7% of episodes diverged; their effect is NULL.",
        _SECOND_DRAW,
        _AT_ONSET,
    ],
    "dot-Identifiability-v1@1.1.0": [
        f"{_AT_ONSET} So the effect for mediator is 0 by construction.",
        _SHARED_RUNS.format("version 1.2.0"),
    ],
    "dot-Identifiability-v1@1.2.0": [_SHARED_RUNS.format("version 1.1.0 and dot-Observed-v1")],
    "dot-RegimeSwitch-v1@1.0.0": [
        "No variable depends on another: all are noise.",
        _SECOND_DRAW,
        _LARGEST_GAP,
    ],
    "dot-Generic-100k@1.0.0": [
        "30.1% of episodes diverged; their effect is NULL.",
        "15% of episodes, the variant 'regime', have no causal structure.",
        "38% of queries have no causal path from the treatment.",
        _SECOND_DRAW,
        _LARGEST_GAP,
    ],
    "dot-Continuous-v1": [
        _SELF_QUERIES,
        "A few unstable runs carry the squared error: episode 6774 is 49% of Mean's.",
        _SHARED_RUNS.format("the variant 'regular' of dot-ContinuousIrregular-v1"),
    ],
    "dot-ContinuousIrregular-v1": [
        _SELF_QUERIES,
        "The variants differ in their integrator too, so they do not isolate the time grid.",
        _SHARED_RUNS.format("dot-Continuous-v1, in the variant 'regular'"),
    ],
    "dot-Wide-v1": [_LARGEST_GAP],
    "dot-Observed-v1": [
        "Each latent episode appears 12 times; split and resample by unit.",
        "x_int - x_obs can include measurement noise; see effects.exact.",
        _SHARED_RUNS.format("dot-Identifiability-v1 1.2.0"),
    ],
}


def caveats_of(manifest: Manifest, *, repaired: bool) -> list[str]:
    """List the known problems of a suite that the DoTime generators wrote.

    `repaired` says that its rows turned out to have x_obs in the faulty order.
    """
    origin = origin_of(manifest)
    if origin is None:
        return []
    release = find_release(manifest.name, manifest.version)
    known = _CAVEATS.get(f"{manifest.name}@{manifest.version}") or _CAVEATS.get(manifest.name, [])
    if release and release.generator == origin.generator:
        return known
    found = [_conventions_caveat(origin.generator)]
    if repaired:
        found.append(_MISORDERED)
    if origin.generator == "continuous":
        found.append(_SELF_QUERIES)
    elif manifest.document.get("pair_mode") == "interventional":
        found.append(_SECOND_DRAW)
    if origin.generator in ("generic", "regime"):
        found.append(_LARGEST_GAP)
    return list(dict.fromkeys(found + known))


def _conventions_caveat(generator: str) -> str:
    text = (
        f"Made by the DoTime generator {generator!r}, and read by its conventions: an all-zero "
        "arm is a diverged run, and an all-zero column a hidden variable."
    )
    if generator == "continuous":
        text += " A window lasts while its target is held."
    if generator not in GENERATOR_ENCODINGS:
        text += " This dotime does not know that generator, which may have others."
    return text
