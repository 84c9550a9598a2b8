"""What the baselines read from a Problem's graph."""

from collections.abc import Iterable, Sequence

from dotime.inputs.problem import Problem

# Forecasts carry this many rows of every variable, so a longer lag would cost too much.
MAX_LAG = 12

Parents = list[set[tuple[int, int]]]  # for each variable, the (variable, lag) that act on it


def descendants(edges: Iterable[Sequence[int]], node: int) -> set[int]:
    """The node, and all that it reaches at any lag."""
    children: dict[int, set[int]] = {}
    for source, destination, _ in edges:
        children.setdefault(source, set()).add(destination)
    reached, newest = {node}, {node}
    while newest:
        newest = {child for parent in newest for child in children.get(parent, ())} - reached
        reached |= newest
    return reached


def parents_of(problem: Problem, observed: set[int]) -> Parents:
    """What acts on each variable: its own last value, and what the graph says.

    Without a graph, that is every variable's last value, and the present value of the drivers
    and the treatments. No result has a cycle within one step.
    """
    parents: Parents = [{(var, 1)} for var in range(problem.n_vars)]
    if problem.graph is None:
        drivers, treated = set(problem.drivers), set(problem.intervention.targets)
        for var in observed - drivers:
            present = drivers if var in treated else drivers | treated
            parents[var] |= {(source, 1) for source in observed}
            parents[var] |= {(source, 0) for source in present & observed}
        return parents
    edges = _between_observed(problem.graph["edges"], observed)
    same_step = [edge for edge in edges if edge[2] == 0]
    for source, destination, lag in edges:
        in_cycle = lag == 0 and source in descendants(same_step, destination)
        if destination not in problem.drivers:
            parents[destination].add((source, 1 if in_cycle else lag))
    return parents


def _between_observed(edges: list[list[int]], observed: set[int]) -> set[tuple[int, int, int]]:
    """The edges, with each path through hidden variables as one edge of their summed lag."""
    # A hidden variable's own memory would add every longer lag.
    from_hidden = [edge for edge in edges if edge[0] not in observed and edge[0] != edge[1]]
    paths: set[tuple[int, int, int]] = set()
    newest = {(source, end, lag) for source, end, lag in edges if source in observed}
    while newest := {path for path in newest if 0 <= path[2] <= MAX_LAG} - paths:
        paths |= newest
        newest = {
            (source, further, lag + more)
            for source, end, lag in newest
            for hidden, further, more in from_hidden
            if hidden == end
        }
    return {path for path in paths if path[1] in observed}
