"""The Episode class: two runs of a system, with and without an intervention, and its queries."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from dotime.core.facts import Facts
from dotime.core.input_limits import NO_LIMITS, InputLimits
from dotime.core.interpolator import Interpolator
from dotime.core.intervention import InterventionSpec
from dotime.core.metadata import plain_metadata, read_facts
from dotime.core.notebook import html_table
from dotime.core.numbers import ArrayOrTensor, like, to_numpy
from dotime.core.query_rows import EpisodeQueries, asks_only_self_queries, query_rows
from dotime.errors import DataError, first_few

if TYPE_CHECKING:
    from dotime.interfere.scenario import Scenario


@dataclass(eq=False, repr=False)
class Episode:
    """One pair of runs, with and without an intervention, and the queries asked about it.

    A query asks for the value of one variable at one step of the run with the intervention. An
    Episode includes the answers, so use `suite.batches` or `suite.problems` to train or predict.
    You may change its arrays, because each `suite[i]` makes new ones.

    Attributes:
        x_obs: The run without the intervention, of shape (length, n_vars). It can hold values that
            are not real data, such as the zeros of a hidden variable or of a diverged run.
        x_int: The run with the intervention, of the same shape.
        intervention: What was done, to which variables, and when.
        y_true: Each query's answer.
        query_target: The variable that each query asks for.
        query_time: Each query's time, in the suite's own encoding. `query_time_idx` has the rows.
        structure: The name of the causal structure, or None.
        scm_id: The id that the generator gave the causal model, or None.
        metadata: The stored metadata, plus what dotime inferred. `facts` gives it as typed fields.
        obs_times: The time of each row, or None if time is the row index.
        obs_mask: A boolean array that is True where `x_obs` was observed, or None.
        id: The episode's position in its stored suite, which is the `episode` column in SQL.
        input_limits: The limits set by the suite's `with_inputs`, which `collate` applies.

    Example:
        >>> episode = dotime.load_benchmark("demo")[7]
        >>> answer = episode.x_int[episode.query_time_idx, episode.query_target]
        >>> bool(answer == episode.y_true)
        True
    """

    x_obs: ArrayOrTensor
    x_int: ArrayOrTensor
    intervention: InterventionSpec
    y_true: ArrayOrTensor
    query_target: ArrayOrTensor
    query_time: ArrayOrTensor
    structure: str | None = None
    scm_id: int | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    obs_times: ArrayOrTensor | None = None
    obs_mask: ArrayOrTensor | None = None
    id: int | None = field(default=None, kw_only=True)
    input_limits: InputLimits = field(default=NO_LIMITS, kw_only=True)

    @property
    def n_vars(self) -> int:
        """The number of variables, hidden ones included."""
        return int(self.x_obs.shape[-1])

    @property
    def length(self) -> int:
        """The number of steps in each of the two runs."""
        return int(self.x_obs.shape[0])

    @property
    def facts(self) -> Facts:
        """The values that dotime reads from `metadata`, as a named tuple."""
        try:
            return read_facts(self.metadata)
        except DataError:
            return read_facts(plain_metadata(self.metadata))

    @property
    def name(self) -> str | None:
        """The name of the file that the episode came from, your own id for it, or None."""
        return self.facts.name

    @property
    def times(self) -> ArrayOrTensor:
        """The time of each row: `obs_times` if there are any, and otherwise the row index."""
        if self.obs_times is not None:
            return self.obs_times
        return like(self.x_obs, np.arange(self.length, dtype=np.float64))

    @property
    def interpolator(self) -> Interpolator:
        """The intervention as a function of the time on this episode's clock, `times`.

        Call it with a time or an array of times. It is linear between adjacent steps at which the
        intervention acts, and NaN where it does not act. The result has the shape of the times,
        with one more axis if each target has its own values.
        """
        return Interpolator(self.intervention, self.times)

    @property
    def query_time_idx(self) -> ArrayOrTensor:
        """The row of each query."""
        rows: Any = self.facts.query_steps
        if rows is None:
            rows = query_rows(queries_of(self))
        return like(self.x_obs, np.array(rows, dtype=np.int64, ndmin=1))

    @property
    def is_self_query(self) -> bool:
        """Whether all answers are among a model's inputs, so that nothing is left to predict.

        That is so if each query asks for a treated variable, for a driver (a variable whose future
        is given), or for a step in the history.
        """
        facts, spec = self.facts, self.intervention
        history_rows = spec.window.start + (facts.state_at_onset is not None)
        return asks_only_self_queries(
            self.query_target, self.query_time_idx, spec.targets, facts.drivers, history_rows
        )

    @cached_property
    def scenario(self) -> "Scenario":
        """The episode as the Interfere file that it was converted from."""
        from dotime.interfere.episodes import scenario_of  # imported late to avoid a cycle

        return scenario_of(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # A subclass that reads its fields lazily is pickled as a plain Episode.
        return object.__new__, (Episode,), {f.name: getattr(self, f.name) for f in fields(self)}

    def __eq__(self, other: object) -> bool:
        """Compare the data, with NaN equal to NaN. `id` and `metadata` are not compared."""
        if not isinstance(other, Episode):
            return NotImplemented
        labels = ("structure", "scm_id", "intervention")
        arrays = ("x_obs", "x_int", "y_true", "query_target", "query_time_idx", "times")
        return all(getattr(self, name) == getattr(other, name) for name in labels) and all(
            np.array_equal(getattr(self, name), getattr(other, name), equal_nan=True)
            for name in arrays
        )

    def __repr__(self) -> str:
        labels = {"id": self.id, "name": self.name, "structure": self.structure}
        known = "".join(f"{key}={value!r}, " for key, value in labels.items() if value is not None)
        return (
            f"Episode({known}shape=({self.length}, {self.n_vars}), "
            f"queries={to_numpy(self.y_true).size}, {self.intervention!r})"
        )

    def _repr_html_(self) -> str:
        facts, spec = self.facts, self.intervention
        names = dict(enumerate(facts.var_names or ()))
        treated = first_few([names.get(var, var) for var in spec.targets], 12)
        steps = spec.window and f"steps {spec.window[0]} to {spec.window[-1]}"
        known = {
            "name": facts.name,
            "structure": self.structure,
            "variant": facts.variant,
            "unit": facts.unit,
            "shape": f"{self.length:,} steps, {self.n_vars:,} variables",
            "variables": first_few(list(names.values()), 12) or None,
            "intervention": (
                f"{spec.intervention_type.value}, on {treated}, at {steps}" if steps else "none"
            ),
            "queries": f"{to_numpy(self.y_true).size:,}",
            "diverged": facts.diverged or None,
        }
        rows = [row for row in known.items() if row[1] is not None]
        title = "Episode" if self.id is None else f"Episode {self.id}"
        return html_table(title, [*rows, *facts.attributes.items()])


def queries_of(episode: Episode) -> EpisodeQueries:
    times = episode.obs_times
    return EpisodeQueries(
        to_numpy(episode.query_time).ravel().tolist(),
        to_numpy(episode.query_target).ravel().tolist(),
        to_numpy(episode.y_true).ravel().tolist(),
        to_numpy(episode.x_int),
        None if times is None else to_numpy(times),
    )
