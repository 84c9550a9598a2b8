"""Defines what an importer gives the builder: dense arrays, and the user's declarations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pyarrow as pa

from dotime.core.facts import Facts
from dotime.core.numbers import whole_number
from dotime.core.ragged import Array, Ragged
from dotime.errors import NotFoundError, UsageError, first_few
from dotime.tables.keys import Names, as_spelled, listed

DECLARATIONS = ("targets", "hidden", "drivers", "edges", "static")


@dataclass(frozen=True)
class Slab:
    """The arrays of some consecutive episodes, with their steps stacked so that none needs padding.

    An arm has a row for each step of each episode, and a column for each variable. A cell is a
    position in the flattened arm, and a driven cell is one that an intervention sets. An episode
    with no driven cell has a single run, which is in `history`.
    """

    first: int  # the position of the first episode among all
    length: Array
    n_vars: Array  # the columns beyond an episode's own are missing
    x_obs: Array | None
    x_int: Array | None
    times: Array | None  # the time of each row
    driven: Ragged  # each episode's cells, in order
    doses: Array  # for each driven cell: what it is set to, or what a soft intervention adds
    types: pa.Array  # each episode's type of intervention, or null if it is not stated
    queries: Ragged | None  # cells, in the order in which they are asked
    y_true: Array | None = None  # for each query: the answer as it was given, or NaN
    y_obs: Array | None = None  # for each query: the clean value, if x_obs is a noisy reading
    edges: Ragged | None = None  # each episode's own graph, as rows of (source, target, lag)

    def __len__(self) -> int:
        return len(self.length)

    @property
    def episodes(self) -> slice:
        return slice(self.first, self.first + len(self))

    @property
    def arms(self) -> list[Array]:
        return [arm for arm in (self.x_obs, self.x_int) if arm is not None]

    @property
    def history(self) -> Array:
        """Return the arm that a model's history is taken from."""
        return self.arms[0]

    @property
    def width(self) -> int:
        return int(self.history.shape[1])

    @cached_property
    def starts(self) -> Array:
        """Return each episode's first row."""
        starts: Array = self.length.cumsum() - self.length
        return starts

    @cached_property
    def is_treated(self) -> Array:
        return self.driven.sizes > 0

    @cached_property
    def treated(self) -> Array:
        """Flag the variables that have a driven cell, in the shape (episodes, variables)."""
        flags = np.zeros((len(self), self.width), bool)
        flags[self.driven.rows, self.driven.values % self.width] = True
        return flags

    @cached_property
    def onset(self) -> Array:
        """Return each episode's first driven step, or its length if it has none."""
        first_cells = self.driven.values[self.driven.starts[self.is_treated]]
        onset = self.length.copy()
        onset[self.is_treated] = first_cells // self.width - self.starts[self.is_treated]
        return onset

    def steps_and_variables(self, cells: Ragged) -> tuple[Ragged, Ragged]:
        rows = cells.values // self.width
        steps = rows - cells.each(self.starts)
        return cells.like(steps), cells.like(cells.values - rows * self.width)

    def has_values(self, arm: Array) -> Array:
        """Flag the variables that have a number in this arm, in the shape (episodes, variables)."""
        found: Array = np.isfinite(arm[self.starts])
        if not found.all():  # otherwise the first step has settled it
            found = np.logical_or.reduceat(np.isfinite(arm), self.starts, axis=0)
        return found


@dataclass(frozen=True)
class Declared:
    """The user's declarations for all the episodes, with variables given by position."""

    facts: Facts
    names: tuple[str, ...]  # Variables without names are named by their positions.
    targets: tuple[int, ...] | None

    def flags(self, variables: Iterable[int]) -> Array:
        return np.isin(np.arange(len(self.names)), list(variables))

    def named(self, flags: Array) -> list[str]:
        return [self.names[var] for var in np.flatnonzero(flags)]


def declare(
    var_names: Sequence[str] | None, n_vars: int, given: Mapping[str, Any], *, as_text: bool
) -> Declared:
    """Check the DECLARATIONS in `given`, and convert their variables to positions.

    With `as_text`, the key 2 means the variable named "2" if there is one, as it would in a table.
    """
    names = tuple(var_names or map(str, range(n_vars)))
    known = Names("variable", var_names or (), range(n_vars))

    def position(key: Any, role: str) -> int:
        spelled = as_spelled(str(key), names) if as_text or isinstance(key, str) else key
        with suppress(NotFoundError):
            (found,) = known.ids_of([spelled])
            if found in known.ids:
                return found
        raise UsageError(f"{role}: there is no variable {str(key)!r}; there are {first_few(names)}")

    roles = {
        role: tuple(sorted({position(key, role) for key in listed(given.get(role))}))
        for role in ("targets", "hidden", "drivers")
    }
    for role, other in combinations(roles, 2):
        for var in set(roles[role]) & set(roles[other]):
            raise UsageError(f"{names[var]!r} cannot be in both {role} and {other}")
    facts = Facts(
        var_names=names if var_names else None,
        hidden=roles["hidden"],
        drivers=roles["drivers"],
        edges=_edges(given["edges"], position) if "edges" in given else None,
        static=tuple(map(str, listed(given.get("static")))),
    )
    return Declared(facts, names, roles["targets"] if "targets" in given else None)


def _edges(edges: Any, position: Callable[[Any, str], int]) -> tuple[tuple[int, int, int], ...]:
    found = []
    for edge in edges:
        if getattr(edge, "ndim", 1) > 1:
            raise UsageError(
                "edges: an array of graphs goes with arrays, whose episodes have an order. For "
                "tables, give one list of (source, target, lag), or put each episode's graph in "
                "the column metadata of the table of episodes"
            )
        if isinstance(edge, str) or not hasattr(edge, "__len__") or len(edge) != 3:
            raise UsageError(
                f"edges: each is (source, target, lag), as in ('dose', 'level', 1), not {edge!r}"
            )
        source, target = (position(key, "edges") for key in edge[:2])
        lag = whole_number("edges: a lag", edge[2])
        if source == target and lag == 0:
            raise UsageError(f"edges: {edge[0]!r} can act on itself only at a lag above 0")
        found.append((source, target, lag))
    return tuple(dict.fromkeys(found))
