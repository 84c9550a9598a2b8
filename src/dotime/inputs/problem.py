"""Defines `Problem`, which holds everything that a model may see of one episode."""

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
    """The input to a model: an episode's history, its intervention and its queries.

    The model predicts the value under the intervention at each pair of `query_time_idx` and
    `query_target`. A Problem holds copies of the data, and does not hold the answers. Get Problems
    from `suite.problems()`.

    If an episode has only one arm (only a treated or only an untreated run), its Problem ends at
    the last query. With `suite.with_inputs(history=...)` a Problem may start after the episode's
    first step, and all its row numbers then count from that later start.

    Attributes:
        x_obs: The observed values, in the shape (length, n_vars). They are NaN from `onset` on,
            except for the drivers. Missing cells are filled in, unless the model is `mask_aware`. A
            hidden variable is 0.
        obs_mask: True where `x_obs` holds a real observation, in the same shape.
        obs_times: The time of each row if the episode has its own times, and otherwise None.
        times: The time of each row. This is `obs_times`, or else the row index.
        intervention: What is done, to which variables, and when. Its `times` lists every row at
            which it acts.
        onset: The number of rows of history. This is the intervention's first step. If the state
            just before the intervention was observed, as in Interfere, it is the next step.
        drivers: The positions of the variables whose future values are known in advance.
        query_target: The position of each query's variable.
        query_time: Each query's time, encoded as the suite stores it.
        query_time_idx: Each query's row.
        structure: The name of the causal structure, or None.
        scm_id: The stored id of the causal model that generated the episode, or None.
        id: The episode's id in its suite.
        var_names: Each variable's name. These are "x0", "x1" and so on if the suite gives none.
        static: The attributes that the suite declares static, such as an age, by name.
        graph: The causal graph if it was declared or the structure has a name, and otherwise None.
            It is a dict of `columns`, `latent`, `hidden` and `edges`, with each edge as [source,
            destination, lag].
        first_step: The episode's step that row 0 holds. It is 0 unless the history was shortened.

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
        """Make the Problem for one episode. For many episodes, `suite.problems()` is far faster.

        Args:
            episode: Any Episode, from a suite or made by hand.
            observed_future: Show the model the whole untreated run, not only the history.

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
        """The number of rows, including those to predict."""
        return int(self.x_obs.shape[0])

    @property
    def n_vars(self) -> int:
        """The number of variables, including hidden ones."""
        return int(self.x_obs.shape[1])

    @property
    def is_self_query(self) -> bool:
        """Whether every query asks for a value in the inputs: a dose, a driver or history."""
        treated = self.intervention.targets
        return asks_only_self_queries(
            self.query_target, self.query_time_idx, treated, self.drivers, self.onset
        )

    @property
    def metadata(self) -> dict[str, Any]:
        """A dict of just `query_time_idx`, since other metadata could reveal the answers."""
        return {"query_time_idx": self.query_time_idx.tolist()}

    def frames(self) -> "tuple[pl.DataFrame, pl.DataFrame]":
        """Return the past and the known future as wide frames, for forecasters with covariates.

        Both frames have the columns `step` and `time`, and variables under their `var_names`. The
        amount that a soft intervention adds to a variable is in the column `<name>_added`, which is
        0 at the steps where nothing is added.

        Returns:
            The Polars frames `past` and `future`. `past` holds the history, without the variables
            that were never observed. `future` runs from the onset to the last query, and holds the
            treated variables and the drivers. A treated variable is null at the steps where the
            intervention does not set it.

        Example:
            >>> past, future = next(dotime.load_benchmark("demo").problems()).frames()
            >>> past.columns, future.columns, len(future)
            (['step', 'time', 'A', 'X', 'Y'], ['step', 'time', 'A'], 10)
        """
        require_polars("making frames")
        import polars as pl  # imported here because most models do not need it

        past, future = _past_and_future(self)
        return pl.DataFrame(past, nan_to_null=True), pl.DataFrame(future, nan_to_null=True)

    def __repr__(self) -> str:
        return (
            f"Problem(id={self.id}, structure={self.structure!r}, "
            f"history=({self.onset}, {self.n_vars}), length={self.length}, "
            f"queries={len(self.query_target)}, {self.intervention!r})"
        )


def problems_in(shown: Shown, *, fill: bool = True) -> Iterator[Problem]:
    """Yield each episode's Problem. Arrays are copied, as a view would expose other episodes."""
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
    """Return the same Problem with no intervention. Its history still ends at the onset."""
    return replace(problem, intervention=InterventionSpec([], [], InterventionType.HARD, 0.0))


def _values(shown: Shown, fill: bool) -> Iterator[ArrayOrTensor]:
    """Yield each `x_obs`, with NaN where withheld and 0 where hidden. `fill` fills gaps."""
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
    """Yield a copy of each episode's part of a batch. `sizes` gives its extent on each axis."""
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
    """Yield each episode's `obs_times`, or None if its times are just the row index.

    If the history was shortened, the steps no longer equal the row index, so they become the times.
    """
    has_clock = np.fromiter(map(len, shown.clocks), bool) | (shown.first_step > 0)
    if not has_clock.any():
        return repeat(None)
    clocks = _unpadded(shown.times, shown.length.tolist())
    return (clock if is_own else None for clock, is_own in zip(clocks, has_clock, strict=True))


def _interventions(shown: Shown) -> Iterator[InterventionSpec]:
    """Yield each episode's intervention.

    Most are rebuilt from the index. The index does not record which doses are profiles (functions
    of time), so interventions that may be profiles are parsed from the shard.
    """
    treatments, rows = shown.treatments, shown.chunk.rows
    levels, is_restated = treatments.levels, shown.ends_at_query
    # One stored level for several steps means a constant dose. An intervention that was cut at the
    # last query takes the form that the importers would give it.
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
    """Return the stored query times, encoded again for any episode whose rows were cut."""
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

    The randomly drawn graphs of dot-Wide-v1 are withheld, since that benchmark does not show them.
    """
    rows = shown.chunk.rows
    stored = rows.arrow("edges")
    if not shown.limits.graph or stored.null_count == len(stored):
        return repeat(None)
    is_named = np.array(list(map(bool, shown.structures)))
    is_shown = stored.is_valid().to_numpy(zero_copy_only=False) & (is_named | ~rows.is_drawn_graph)
    triples = stored.flatten().flatten().to_numpy().reshape(-1, 3)
    edges = Ragged(triples, stored.value_lengths().fill_null(0).to_numpy())

    def graph(slot: int, nodes: list[str], hidden: list[int]) -> dict[str, Any] | None:
        if not is_shown[slot]:
            return None
        names = var_names[slot]
        return {
            "columns": list(names),
            "latent": nodes[len(names) :],
            "hidden": hidden,
            "edges": edges[slot].tolist(),
        }

    return map(graph, range(len(var_names)), _lists(rows.node_names), _lists(rows.hidden))


def _past_and_future(problem: Problem) -> tuple[dict[str, ArrayOrTensor], dict[str, ArrayOrTensor]]:
    """Return the columns of the two frames of `Problem.frames`."""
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
    """Return what the intervention sets or adds, as (length, n_vars), with NaN elsewhere."""
    spec, grid = problem.intervention, np.full((problem.length, problem.n_vars), np.nan)
    if spec.targets and spec.times:
        grid[:, spec.targets] = spec(np.arange(problem.length)).reshape(problem.length, -1)
    return grid
