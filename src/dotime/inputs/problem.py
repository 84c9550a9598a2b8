"""All that a model may see of one episode, and nothing else."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cache
from itertools import pairwise, repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from dotime.core.arms import filled
from dotime.core.episode import Episode
from dotime.core.interpolator import Interpolator
from dotime.core.intervention import InterventionSpec, InterventionType, spelled_out
from dotime.core.numbers import ArrayOrTensor, to_numpy
from dotime.core.query_rows import ENCODINGS, asks_only_self_queries, encoded
from dotime.core.ragged import Ragged
from dotime.forks import require_polars
from dotime.inputs.treatments import are_uniform
from dotime.inputs.visibility import Shown, static_values
from dotime.store.chunk import Chunk, narrowed

if TYPE_CHECKING:
    import polars as pl

_KINDS = {kind.value: kind for kind in InterventionType}


@dataclass(eq=False, repr=False)
class Problem:
    """What a model is given: an episode's history, its intervention and its queries.

    The model predicts the intervened value at each (`query_time_idx`, `query_target`). A Problem
    holds copies, and no answer. Get one from `suite.problems()`.

    Where an episode has only one arm, its Problem ends at the last query. Under
    `suite.with_inputs(history=...)` it may start later, and all its rows count from there.

    Attributes:
        x_obs: (length, n_vars). NaN from `onset` on, except for the drivers. Missing cells are
            filled, unless the model is `mask_aware`. A hidden variable is 0.
        obs_mask: (length, n_vars). True where `x_obs` is an observation.
        obs_times: The episode's own clock, or None.
        times: (length,). `obs_times`, or else the row index.
        intervention: What is done, to which variables, and when. Its `times` has every driven row.
        onset: The number of rows of history. It is the intervention's first step or, where the
            state just before that was observed, as on Interfere, the next one.
        drivers: The variables whose future is known.
        query_target: Each query's variable.
        query_time: Each query's time, in the suite's own encoding.
        query_time_idx: Each query's row.
        structure: The name of the causal structure, or None.
        scm_id: As stored, or None.
        id: The episode's id in its suite.
        var_names: Each variable's name: "x0", "x1" and so on if the suite gives none.
        static: The episode's attributes that its suite declares static.
        graph: The causal graph, if it was declared or the structure has a name, and otherwise
            None. It is a dict of `columns`, `latent`, `hidden` and `edges`, with each edge as
            [source, destination, lag].
        first_step: The episode's step at row 0. It is 0 unless the history was cut.

    Example:
        >>> problem = next(dotime.load_benchmark("demo").problems())
        >>> problem.var_names, problem.history.shape
        (['A', 'X', 'Y'], (28, 3))
    """

    x_obs: ArrayOrTensor
    obs_mask: ArrayOrTensor
    obs_times: ArrayOrTensor | None
    times: ArrayOrTensor
    intervention: InterventionSpec
    onset: int
    drivers: list[int]
    query_target: ArrayOrTensor
    query_time: ArrayOrTensor
    query_time_idx: ArrayOrTensor
    structure: str | None
    scm_id: int | None
    id: int | None
    var_names: list[str]
    static: dict[str, Any]
    graph: dict[str, Any] | None
    first_step: int = 0

    @staticmethod
    def from_episode(episode: Episode, *, observed_future: bool = False) -> "Problem":
        """The Problem of one episode. For many, `suite.problems()` is far faster.

        Args:
            episode: Any Episode, from a suite or made by hand.
            observed_future: Show the whole observational arm.

        Returns:
            A Problem of NumPy arrays.

        Example:
            >>> dotime.Problem.from_episode(dotime.load_benchmark("demo")[0]).onset
            28
        """
        return next(problems_in(Shown(Chunk.of([episode]), observed_future, episode.input_limits)))

    @property
    def history(self) -> ArrayOrTensor:
        """The rows of `x_obs` before the onset."""
        return self.x_obs[: self.onset]

    @property
    def interpolator(self) -> Interpolator:
        """The intervention as a function of clock time, as `Episode.interpolator` is."""
        return Interpolator(self.intervention, self.times)

    @property
    def length(self) -> int:
        """The number of rows, those to predict included."""
        return int(self.x_obs.shape[0])

    @property
    def n_vars(self) -> int:
        """The number of variables, hidden ones included."""
        return int(self.x_obs.shape[1])

    @property
    def is_self_query(self) -> bool:
        """Whether the inputs hold every answer: a dose, a driver or the history."""
        treated = self.intervention.targets
        return asks_only_self_queries(
            self.query_target, self.query_time_idx, treated, self.drivers, self.onset
        )

    @property
    def metadata(self) -> dict[str, Any]:
        """The one key of an Episode's metadata that gives nothing away."""
        return {"query_time_idx": self.query_time_idx.tolist()}

    def frames(self) -> "tuple[pl.DataFrame, pl.DataFrame]":
        """The past and the known future as wide frames, for a forecaster that takes covariates.

        Both have `step`, `time`, and a column a variable under its name in `var_names`. What a
        soft intervention adds to a variable is in a column `<name>_added`, 0 where it adds nothing.

        Returns:
            `past`, the history, without the variables that were never observed; and `future`,
            from the onset to the last query, with the treated variables and the drivers. A
            treated variable is null at the steps at which it is not set.

        Example:
            >>> past, future = next(dotime.load_benchmark("demo").problems()).frames()
            >>> past.columns, future.columns, len(future)
            (['step', 'time', 'A', 'X', 'Y'], ['step', 'time', 'A'], 10)
        """
        require_polars("making frames")
        import polars as pl  # which most models do without

        past, future = _past_and_future(self)
        return pl.DataFrame(past, nan_to_null=True), pl.DataFrame(future, nan_to_null=True)

    def __repr__(self) -> str:
        return (
            f"Problem(id={self.id}, structure={self.structure!r}, "
            f"history=({self.onset}, {self.n_vars}), length={self.length}, "
            f"queries={len(self.query_target)}, {self.intervention!r})"
        )


def problems_in(shown: Shown, *, fill: bool = True) -> Iterator[Problem]:
    """Each episode's Problem. Its arrays are copies, since a view would reach other episodes."""
    rows = shown.chunk.rows
    lengths, widths = shown.length.tolist(), rows.n_vars.tolist()
    var_names = _var_names(shown)
    columns: dict[str, Iterable[Any]] = {
        "x_obs": _values(shown, fill),
        "obs_mask": _unpadded(shown.obs_mask, lengths, widths),
        "obs_times": _own_clocks(shown),
        "times": _unpadded(shown.times, lengths),
        "intervention": _interventions(shown),
        "onset": shown.onset.tolist(),
        "drivers": _lists(rows.drivers),
        "query_target": _copies(rows.query_var),
        "query_time": _copies(_query_times(shown)),
        "query_time_idx": _copies(shown.query_steps),
        "structure": shown.structures,
        "scm_id": rows.arrow("scm_id").to_pylist(),
        "id": rows.arrow("episode").to_pylist(),
        "var_names": map(list, var_names),
        "static": static_values(shown.chunk),
        "graph": _graphs(shown, var_names),
        "first_step": shown.first_step.tolist(),
    }
    return map(Problem, *(columns[field.name] for field in fields(Problem)))


def without_intervention(problem: Problem) -> Problem:
    """The question of the untreated arm. All else stays, so the history ends where it did."""
    return replace(problem, intervention=InterventionSpec([], [], InterventionType.HARD, 0.0))


def _values(shown: Shown, fill: bool) -> Iterator[ArrayOrTensor]:
    """Each `x_obs`: NaN where withheld, 0 where hidden, and filled where missing if `fill`."""
    x_obs = np.where(shown.obs_mask, shown.x_obs, np.nan)
    n_history = shown.onset * shown.exists.sum(axis=1)
    n_future = (shown.length - shown.onset) * (shown.exists & shown.has_future).sum(axis=1)
    n_shown = shown.obs_mask.reshape(len(x_obs), -1).sum(axis=1, dtype=np.int32)
    needs_filling = (n_shown < n_history + n_future) & fill
    for slot in np.flatnonzero(needs_filling | shown.hidden.any(axis=1)).tolist():
        values, onset = x_obs[slot, : shown.length[slot]], shown.onset[slot]
        if needs_filling[slot]:
            values[:] = filled(values, onset)
        values[:, shown.hidden[slot]] = 0
        values[onset:, ~shown.has_future[slot]] = np.nan
    return _unpadded(x_obs, shown.length.tolist(), shown.chunk.rows.n_vars.tolist())


def _unpadded(batch: ArrayOrTensor, *sizes: list[int]) -> Iterator[ArrayOrTensor]:
    """A copy of each episode's part of a batch. `sizes` has its extent along each axis."""
    if tuple(map(min, sizes)) == batch.shape[1:]:
        return map(np.ndarray.copy, batch)
    extents = zip(*(map(slice, axis) for axis in sizes), strict=True)
    return (own[extent].copy() for own, extent in zip(batch, extents, strict=True))


def _copies(lists: Ragged) -> Iterator[ArrayOrTensor]:
    values, bounds = lists.values, lists.offsets.tolist()
    return (values[start:end].copy() for start, end in pairwise(bounds))


def _lists(lists: Ragged) -> Iterator[list[Any]]:
    values, bounds = lists.values.tolist(), lists.offsets.tolist()
    return (values[start:end] for start, end in pairwise(bounds))


def _own_clocks(shown: Shown) -> Iterator[ArrayOrTensor | None]:
    """Where the history was cut, time is no longer the row index, so the steps become a clock."""
    has_clock = np.fromiter(map(len, shown.clocks), bool) | (shown.first_step > 0)
    if not has_clock.any():
        return repeat(None)
    clocks = _unpadded(shown.times, shown.length.tolist())
    return (clock if is_own else None for clock, is_own in zip(clocks, has_clock, strict=True))


def _interventions(shown: Shown) -> Iterator[InterventionSpec]:
    """Most are made from the index. It does not say which are profiles, so those are parsed."""
    treatments, rows = shown.treatments, shown.chunk.rows
    levels, is_restated = treatments.levels, shown.ends_at_query
    # Only a number is one level for several steps. Restated values take the importers' forms.
    is_stored_number = (rows.levels.sizes == 1) & (rows.last_step > rows.onset_step)
    is_number = np.where(is_restated, are_uniform(levels), is_stored_number)
    has_every_cell = levels.sizes == treatments.steps.sizes * treatments.targets.sizes
    is_grid = has_every_cell & ~is_number
    if (is_grid & ~is_restated).any():
        is_grid &= is_restated | shown.chunk.has_grid_of_doses()
    first_level = np.where(levels.sizes > 0, np.append(levels.values, 0)[levels.starts], 0)

    episodes = zip(
        map(_KINDS.__getitem__, treatments.kinds.tolist()),
        _lists(treatments.targets),
        _lists(treatments.steps),
        is_number.tolist(),
        first_level.tolist(),
        is_grid.tolist(),
        strict=True,
    )
    for slot, (kind, targets, steps, has_one_level, level, has_grid) in enumerate(episodes):
        if has_one_level:
            yield InterventionSpec(targets, steps, kind, level)
        elif has_grid:
            grid = levels[slot].reshape(len(steps), len(targets)).copy()
            yield InterventionSpec(targets, steps, kind, grid)
        else:
            block, row = shown.chunk.places[slot]
            stored = block.intervention(row, rows.last_step.item(slot))
            yield spelled_out(stored, shown.first_step.item(slot))


def _query_times(shown: Shown) -> Ragged:
    """As stored. Where rows were cut, the same encoding is applied to those that are left."""
    rows, dtype = shown.chunk.rows, shown.chunk.dtype
    stored: Ragged = rows.stored_query_time
    times = stored.values.copy()
    is_cut = stored.each(shown.ends_at_query | (shown.first_step > 0))
    is_step = times == rows.query_step.values
    times[is_cut & is_step] = shown.query_steps.values[is_cut & is_step]

    for slot in np.unique(stored.rows[is_cut & ~is_step]).tolist():
        clock = shown.clocks[slot] if len(shown.clocks[slot]) else np.arange(rows.length[slot])
        cut_clock = shown.times[slot, : shown.length[slot]]
        for encoding in ENCODINGS:
            expected = encoded(rows.query_step[slot], clock, encoding)
            if len(cut_clock) and np.allclose(expected, stored[slot], rtol=1e-6, atol=0):
                own = slice(*stored.offsets[slot : slot + 2])
                times[own] = encoded(shown.query_steps[slot], cut_clock, encoding).astype(dtype)
                break
    return stored.like(narrowed(times, dtype))


def _var_names(shown: Shown) -> list[tuple[str, ...]]:
    rows, distinct = shown.chunk.rows, cache(_distinct_names)
    nodes = zip(rows.node_names.tuples(), rows.n_vars.tolist(), strict=True)
    return [distinct(names[:n_vars]) for names, n_vars in nodes]


def _distinct_names(names: tuple[Any, ...]) -> tuple[str, ...]:
    if len(set(names)) == len(names) and None not in names:
        return names
    return tuple(f"{name}_{var}" if name else f"x{var}" for var, name in enumerate(names))


def _graphs(shown: Shown, var_names: list[tuple[str, ...]]) -> Iterator[dict[str, Any] | None]:
    """Yield each graph that was declared, or that a named structure implies.

    The graphs that the publisher drew for dot-Wide-v1 are no input of that benchmark.
    """
    rows = shown.chunk.rows
    stored = rows.arrow("edges")
    if not shown.limits.graph or stored.null_count == len(stored):
        return repeat(None)
    is_named = np.array(list(map(bool, shown.structures)))
    is_shown = stored.is_valid().to_numpy(zero_copy_only=False) & (is_named | ~rows.is_drawn_graph)
    triples = stored.flatten().flatten().to_numpy().reshape(-1, 3)
    edges = Ragged(triples, stored.value_lengths().fill_null(0).to_numpy())

    def graph(slot: int) -> dict[str, Any] | None:
        if not is_shown[slot]:
            return None
        return {
            "columns": list(var_names[slot]),
            "latent": rows.node_names[slot][len(var_names[slot]) :].tolist(),
            "hidden": rows.hidden[slot].tolist(),
            "edges": edges[slot].tolist(),
        }

    return map(graph, range(len(var_names)))


def _past_and_future(problem: Problem) -> tuple[dict[str, ArrayOrTensor], dict[str, ArrayOrTensor]]:
    """The columns of a Problem's two frames."""
    x_obs, is_observed = to_numpy(problem.x_obs), to_numpy(problem.obs_mask)
    spec, names, onset = problem.intervention, problem.var_names, problem.onset
    steps = np.arange(problem.length)

    def unused(name: str) -> str:
        return unused(f"_{name}") if name in names else name

    keys = {unused("step"): steps, unused("time"): to_numpy(problem.times)}
    needed = {*spec.targets, *problem.drivers, *problem.query_target.tolist()}
    past = keys | {
        name: x_obs[:, var]
        for var, name in enumerate(names)
        if var in needed or is_observed[:onset, var].any()
    }
    future = keys | {names[var]: x_obs[:, var] for var in sorted(problem.drivers)}
    doses = dose_grid(problem).astype(x_obs.dtype)
    for var in spec.targets:
        if spec.intervention_type == "soft":
            added = unused(f"{names[var]}_added")
            past[added] = future[added] = np.nan_to_num(doses[:, var])
        else:
            future[names[var]] = doses[:, var]

    end = int(to_numpy(problem.query_time_idx).max(initial=onset - 1)) + 1
    # Both have their columns in the same order: some forecasters match covariates by position.
    return (
        {name: column[:onset] for name, column in past.items()},
        {name: future[name][onset:end] for name in past if name in future},
    )


def dose_grid(problem: Problem) -> ArrayOrTensor:
    """(length, n_vars): what the intervention sets or adds, and NaN where it does neither."""
    spec, grid = problem.intervention, np.full((problem.length, problem.n_vars), np.nan)
    if spec.targets and spec.times:
        grid[:, spec.targets] = spec(np.arange(problem.length)).reshape(problem.length, -1)
    return grid
