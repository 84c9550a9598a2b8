"""All that a model may see of one episode, and nothing else."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from dotime.core.episode import Episode, asks_only_treated
from dotime.core.intervention import InterventionSpec
from dotime.core.ragged import Ragged
from dotime.core.tensors import Array
from dotime.inputs.visibility import Inputs, hidden_in_x_obs, static_values, visible
from dotime.store.chunk import Chunk, narrowed

if TYPE_CHECKING:
    import polars as pl


@dataclass(eq=False, repr=False)
class Problem:
    """What a model is given: an episode's history, its intervention and its queries.

    The model predicts the intervened value at each (`query_time_idx`, `query_target`). A Problem
    holds copies, and no answer. Get one from `suite.problems()`.

    Attributes:
        x_obs: (length, n_vars). NaN from `onset` on, except for the drivers. Missing cells are
            filled, unless the model is `mask_aware`. A hidden variable is 0.
        obs_mask: (length, n_vars). True where `x_obs` is an observation.
        obs_times: The episode's own clock, or None.
        times: (length,). `obs_times`, or else the row index.
        intervention: What is done, to which variables, and when.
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
        graph: For a named structure, a dict of `columns`, `latent`, `hidden` and `edges`, each
            edge as [source, destination, lag]. Otherwise None.

    Example:
        >>> problem = next(dotime.load_benchmark("demo").problems())
        >>> problem.var_names, problem.history.shape
        (['A', 'X', 'Y'], (28, 3))
    """

    x_obs: Array
    obs_mask: Array
    obs_times: Array | None
    times: Array
    intervention: InterventionSpec
    onset: int
    drivers: list[int]
    query_target: Array
    query_time: Array
    query_time_idx: Array
    structure: str | None
    scm_id: int | None
    id: int | None
    var_names: list[str]
    static: dict[str, Any]
    graph: dict[str, Any] | None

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
        return next(problems_in(Chunk.of([episode]), observed_future))

    @property
    def history(self) -> Array:
        """The rows of `x_obs` before the onset."""
        return self.x_obs[: self.onset]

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
        """Whether every query reads a treated variable."""
        return asks_only_treated(self.query_target, self.intervention)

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
        from dotime.inputs.frames import past_and_future  # Polars, which most models do without

        return past_and_future(self)

    def __repr__(self) -> str:
        return (
            f"Problem(id={self.id}, structure={self.structure!r}, "
            f"history=({self.onset}, {self.n_vars}), length={self.length}, "
            f"queries={len(self.query_target)}, {self.intervention!r})"
        )


def problems_in(
    chunk: Chunk, observed_future: bool, *, fill: bool = True, inputs: Inputs | None = None
) -> Iterator[Problem]:
    """Cut each episode's Problem from the chunk's inputs. Pass `inputs` if they are at hand."""
    inputs, rows = inputs or visible(chunk, observed_future), chunk.rows
    is_shown, hidden = inputs["obs_mask"], hidden_in_x_obs(chunk)
    x_obs = np.where(is_shown, inputs["x_obs"], np.nan)
    has_future = inputs["drivers"] | (observed_future & (rows.absent_arm != "obs"))[:, None]
    n_future = (rows.length - inputs["onset"]) * (has_future & ~hidden).sum(axis=1)
    n_shown = np.array(list(map(np.count_nonzero, is_shown)))
    is_whole = n_shown == inputs["onset"] * (rows.n_vars - hidden.sum(axis=1)) + n_future
    hidden_vars, asked, steps = hidden.sum(axis=1).tolist(), rows.query_var, rows.query_step
    stored_times = asked.like(narrowed(rows.stored_query_time.values, chunk.dtype))
    distinct = cache(_distinct_names)
    nodes = zip(rows.node_names.tuples(), rows.n_vars.tolist(), strict=True)
    var_names = [distinct(names[:n_vars]).copy() for names, n_vars in nodes]
    columns = zip(
        *(rows.arrow(name).to_pylist() for name in ("length", "n_vars", "scm_id", "episode")),
        inputs["onset"].tolist(),
        inputs["structure"],
        chunk.interventions(),
        chunk.clocks(),
        rows.drivers.tuples(),
        var_names,
        static_values(chunk),
        _graphs(chunk, var_names),
        strict=True,
    )
    for slot, own in enumerate(columns):
        length, n_vars, scm_id, id, onset, structure, spec, clock, drivers, names, static, graph = (
            own
        )
        values, mask = x_obs[slot, :length, :n_vars].copy(), is_shown[slot, :length, :n_vars].copy()
        needs_filling = fill and not is_whole[slot]
        if needs_filling or hidden_vars[slot]:
            if needs_filling:
                values = filled(values, onset)
            values[:, hidden[slot, :n_vars]] = 0
            values[onset:, ~has_future[slot, :n_vars]] = np.nan
        yield Problem(
            values,
            mask,
            clock.copy() if len(clock) else None,
            inputs["times"][slot, :length].copy(),
            spec,
            onset,
            list(drivers),
            asked[slot].copy(),
            stored_times[slot].copy(),
            steps[slot].copy(),
            structure,
            scm_id,
            id,
            names,
            static,
            graph,
        )


def filled(x: Array, onset: int) -> Array:
    """Missing cells filled forward, then with the column's pre-onset mean, then with 0."""
    seen = np.isfinite(x)
    latest = np.maximum.accumulate(np.where(seen, np.arange(len(x))[:, None], -1))
    total = x[:onset].sum(axis=0, where=seen[:onset], dtype=np.float64)
    mean = total / seen[:onset].sum(axis=0).clip(min=1)
    return np.where(latest >= 0, np.take_along_axis(x, latest, axis=0), mean).astype(x.dtype)


def _graphs(chunk: Chunk, names: list[list[str]]) -> Iterator[dict[str, Any] | None]:
    """Only a named structure's graph is shown, since its name gives that away already."""
    rows, edges = chunk.rows, chunk.rows.arrow("edges")
    triples = edges.flatten().flatten().to_numpy().reshape(-1, 3)
    own_edges = Ragged(triples, edges.value_lengths().fill_null(0).to_numpy())
    for slot, (structure, columns) in enumerate(zip(rows.structure, names, strict=True)):
        if not structure or not own_edges.sizes[slot]:
            yield None
            continue
        yield {
            "columns": columns.copy(),
            "latent": rows.node_names[slot][len(columns) :].tolist(),
            "hidden": rows.hidden[slot].tolist(),
            "edges": own_edges[slot].tolist(),
        }


def _distinct_names(names: tuple[Any, ...]) -> list[str]:
    if len(set(names)) == len(names) and None not in names:
        return list(names)
    return [f"{name}_{var}" if name else f"x{var}" for var, name in enumerate(names)]
