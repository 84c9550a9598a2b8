"""Decode a batch of a shard's rows into rows of the index.

Decoding checks each row and resolves the format's ambiguities, such as which row a query means and
which zeros are not real data.

A suite can have millions of rows, so this works a column at a time, on Ragged arrays. Only the
metadata is handled in Python, once for each distinct value.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dotime.core import arms
from dotime.core.facts import Facts
from dotime.core.intervention import InterventionSpec, shape_ambiguity
from dotime.core.metadata import metadata_json, with_facts
from dotime.core.query_rows import self_queries
from dotime.core.ragged import Array, Ragged, spans
from dotime.errors import DataError
from dotime.format.rows import ParsedRows, RowError, check_range, refuse
from dotime.published.conventions import Implied
from dotime.store.index import INDEX

DECODED = pa.schema(list(INDEX)[3:])  # The first three columns depend on the other shards.

# Facts that go in the index under their own names.
_PLAIN_FACTS = (
    *("name", "variant", "unit", "own_schedules", "absent_arm", "measurement_noise", "hidden"),
    *("drivers", "edges", "initial_steps", "state_at_onset", "default_metric", "static", "planned"),
    "is_drawn_graph",
)


class EpisodeError(DataError):
    def __init__(self, path: str, episode: int, cause: object) -> None:
        super().__init__(path, episode, str(cause))
        self.path, self.episode, self.cause = path, episode, str(cause)

    def __str__(self) -> str:
        return f"{self.path}: episode {self.episode}: {self.cause}"


def decode(
    batch: pa.RecordBatch, implied: Callable[[ParsedRows], Implied], *, repair: bool
) -> pa.RecordBatch:
    """Decode a batch into rows of the index. Raise RowError for the first malformed row."""
    try:
        rows = ParsedRows(batch)
        columns = _columns(rows, _RowFacts(rows, implied(rows)), repair)
    except RowError as error:
        if error.row:  # Checks run column by column, so a later one may fail an earlier row.
            decode(batch[: error.row], implied, repair=repair)
        raise
    arrays = [pa.array(columns[column.name], column.type) for column in DECODED]
    return pa.record_batch(arrays, schema=DECODED)


def wrong_answers(batch: pa.RecordBatch, decoded: pa.RecordBatch) -> Array:
    """Flag the rows in which a y_true differs from the cell that its query asks for."""
    asked = Ragged.from_arrow(batch["query_target"])
    steps = Ragged.from_arrow(decoded["query_step"])
    cells = asked.like(steps.values * asked.each(batch["n_vars"].to_numpy()) + asked.values)
    # With no intervention, the observational arm is what there is to predict.
    has_only_obs = asked.each(decoded["absent_arm"].to_numpy(False) == "int")
    in_obs, in_int = (Ragged.from_arrow(batch[arm]).at(cells) for arm in ("x_obs", "x_int"))
    stored = np.where(has_only_obs, in_obs, in_int)
    y_true = Ragged.from_arrow(batch["y_true"]).values
    return asked.any(~np.isclose(y_true, stored, rtol=1e-6, atol=0, equal_nan=True))


class _RowFacts:
    """Each row's facts, stated and implied. Rows with equal facts share one entry of `distinct`."""

    def __init__(self, rows: ParsedRows, implied: Implied) -> None:
        firsts: dict[Any, int] = {}
        own = (rows.metadata_kinds.tolist(), rows.n_vars.tolist(), rows.tier.tolist())
        keys = zip(*own, *implied.values(), strict=True)
        alike = [firsts.setdefault(key, row) for row, key in enumerate(keys)]
        self.first_rows = list(firsts.values())
        self._groups = np.searchsorted(self.first_rows, alike)
        self.distinct = []
        for row in self.first_rows:
            facts = rows.facts[row]
            found = {
                name: values[row] for name, values in implied.items() if values[row] is not None
            }
            if facts.tier is None and rows.tier[row]:
                found["tier"] = int(rows.tier[row])  # an Episode has no other place for that column
            self.distinct.append(facts._replace(**found) if found else facts)

    def spread(self, values: Sequence[Any], kind: pa.DataType) -> pa.Array:
        """Expand one value for each entry of `distinct` to one value for each row."""
        return pa.array(values, kind).take(self._groups)

    def lists(self, name: str, dtype: Any = np.int64) -> Ragged:
        lists = [getattr(facts, name) for facts in self.distinct]
        return Ragged.from_lists(lists, dtype).take(self._groups)

    def each(self, read: Callable[[Facts], Any], dtype: Any = None) -> Array:
        values: Array = np.array([read(facts) for facts in self.distinct], dtype)[self._groups]
        return values


def _columns(rows: ParsedRows, facts: _RowFacts, repair: bool) -> dict[str, Any]:
    columns = {
        "structure": rows.structure,
        "scm_id": pa.array(rows.scm_id, mask=rows.scm_id < 0),
        "tier": rows.batch["tier"],
        "n_vars": rows.n_vars,
        "length": rows.length,
    }
    columns |= _intervention_columns(rows, facts.each(lambda known: known.last_step).tolist())
    columns |= _arm_columns(rows, facts, columns["onset_step"], repair=repair)
    columns |= _stored_query_columns(rows, facts, columns)
    fact_columns = _fact_columns(rows, facts)
    misfit = pc.coalesce(columns["misfit"], fact_columns["misfit"])
    return columns | fact_columns | {"misfit": misfit}


def _arm_columns(
    rows: ParsedRows, facts: _RowFacts, onsets: pa.Array, *, repair: bool
) -> dict[str, Any]:
    """Compute the index's columns that describe the arms.

    With `repair`, this also reorders misordered columns in `rows`, and records that in `facts`.
    """
    hidden, orders = facts.lists("hidden"), facts.lists("obs_columns")
    for variables in (hidden, facts.lists("drivers")):
        check_range("the hidden or driver variable", variables, rows.n_vars, "variables")
    awaits_repair = facts.each(lambda known: known.obs_columns is not None)
    if repair and awaits_repair.any():
        _check_orders(orders, rows.n_vars, awaits_repair)
        rows.x_obs = arms.repaired(rows.x_obs, orders, hidden)
        facts.distinct = [
            known._replace(obs_columns=None, repaired=True) if known.obs_columns else known
            for known in facts.distinct
        ]
        awaits_repair[:] = False
    diverged = facts.each(lambda known: bool(known.diverged))
    # Until its repair, x_obs holds its hidden variables as data.
    hidden_in_obs = hidden.keep(hidden.each(~awaits_repair))
    shared_noise = _shared_noise(rows, facts, onsets, diverged)
    is_noisy = facts.each(lambda known: known.measurement_noise)
    return {
        "diverged": diverged,
        "shared_noise": shared_noise,
        "exact": pc.if_else(is_noisy, False, shared_noise),
        "obs_blank": _blank_variables(rows.x_obs, rows, hidden_in_obs, diverged),
        "int_blank": _blank_variables(rows.x_int, rows, hidden, diverged),
        "obs_columns": orders.keep(orders.each(~awaits_repair)).to_arrow(empty_as_null=True),
    }


def _stored_query_columns(
    rows: ParsedRows, facts: _RowFacts, known: dict[str, Any]
) -> dict[str, Any]:
    """Compute the query columns. `known` has the columns of the intervention and the arms."""
    asked, steps = rows.query_var, facts.lists("query_steps")
    times, y_obs, is_observed = _observed_at_queries(rows, facts, steps)
    has_state_at_onset = facts.each(lambda own: own.state_at_onset is not None)
    history_rows = known["onset_step"].fill_null(0).to_numpy() + has_state_at_onset
    treated, drivers = Ragged.from_arrow(known["treated"]), facts.lists("drivers")
    return query_columns(
        asked=asked,
        steps=steps,
        stored_times=rows.query_time,
        stored_y_true=rows.y_true,
        times=times,
        stored_y_obs=y_obs,
        is_observed=is_observed,
        is_self_query=self_queries(asked, steps, treated, drivers, history_rows),
        obs_blank=Ragged.from_arrow(known["obs_blank"]),
        int_blank=Ragged.from_arrow(known["int_blank"]),
        diverged=known["diverged"],
    )


def _check_orders(orders: Ragged, n_vars: Array, stated: Array) -> None:
    variables = spans(0, n_vars)
    refuse(
        stated & ((orders.sizes != n_vars) | variables.any(~orders.contains(variables))),
        lambda i: f"metadata.dotime.obs_columns {orders[i].tolist()} must list each column once",
    )


def _blank_variables(arm: Ragged, rows: ParsedRows, hidden: Ragged, diverged: Array) -> pa.Array:
    """List the variables that are not real data in `arm`: hidden ones, or all if it diverged."""
    zeroed = diverged & arm.is_blank if diverged.any() else diverged
    variables = spans(0, rows.n_vars)
    blank = variables.keep(hidden.contains(variables) | variables.each(zeroed))
    return blank.to_arrow(empty_as_null=True)


def _shared_noise(
    rows: ParsedRows, facts: _RowFacts, onsets: pa.Array, diverged: Array
) -> pa.Array:
    """Say whether the arms share their noise: as stated, or else by comparing their histories."""
    n_history = onsets.fill_null(0).to_numpy() * rows.n_vars * ~diverged
    shown = np.array(arms.shares_noise(rows.x_obs, rows.x_int, n_history), object)
    stated = facts.each(lambda known: known.shared_noise, object)
    is_unstated = facts.each(lambda known: known.shared_noise is None)
    is_unknown = facts.each(lambda known: known.shared_noise == "unknown")
    return pa.array(np.where(is_unstated, shown, stated), pa.bool_(), mask=is_unknown)


def _observed_at_queries(
    rows: ParsedRows, facts: _RowFacts, steps: Ragged
) -> tuple[Array, Array, Array]:
    """Return each query's time, its stored y_obs, and whether that value was observed."""
    asked = rows.query_var
    clean = facts.lists("clean_y_obs", np.float64)
    has_clean = facts.each(lambda known: known.clean_y_obs is not None)
    _check_count("query_time_idx", steps.sizes, asked.sizes)
    _check_count("y_obs_latent", np.where(has_clean, clean.sizes, asked.sizes), asked.sizes)
    check_range("the query's row", steps, rows.length, "rows")
    cells = asked.like(steps.values * asked.each(rows.n_vars) + asked.values)
    y_obs, is_observed = rows.x_obs.at(cells).astype(np.float64), np.ones(len(cells.values), bool)
    masked = asked.each((rows.obs_mask.sizes > 0) & ~has_clean)
    is_observed[masked] = rows.obs_mask.at(cells.keep(masked))
    y_obs[asked.each(has_clean)] = clean.values
    # An episode with only one arm has no effect.
    y_obs[asked.each(facts.each(lambda known: known.absent_arm is not None))] = np.nan
    times, clocked = steps.values.astype(np.float64), asked.each(rows.obs_times.sizes > 0)
    times[clocked] = rows.obs_times.at(steps.keep(clocked))
    return times, y_obs, is_observed


def _check_count(key: str, counts: Array, n_queries: Array) -> None:
    refuse(
        counts != n_queries,
        lambda i: f"metadata.{key} has {counts[i]} entries for {n_queries[i]} queries",
    )


def _fact_columns(rows: ParsedRows, facts: _RowFacts) -> dict[str, pa.Array]:
    columns: dict[str, list[Any]] = {
        name: [getattr(known, name) for known in facts.distinct] for name in _PLAIN_FACTS
    }
    columns |= {"metadata": [], "attributes": [], "node_names": [], "misfit": []}
    for row, known in zip(facts.first_rows, facts.distinct, strict=True):
        n_vars, metadata = int(rows.n_vars[row]), rows.metadata[row]
        names = known.var_names if len(known.var_names or ()) == n_vars else None
        columns["node_names"].append([*(names or [None] * n_vars), *known.latent_names])
        columns["metadata"].append(metadata_json(with_facts(metadata, known, rows.facts[row])))
        columns["attributes"].append(metadata_json(known.attributes) if known.attributes else None)
        columns["misfit"].append(_misfit(known, n_vars))
    return {name: facts.spread(values, INDEX.field(name).type) for name, values in columns.items()}


def _misfit(facts: Facts, n_vars: int) -> str | None:
    if facts.var_names and len(facts.var_names) != n_vars:
        return f"metadata.graph.columns has {len(facts.var_names)} names for {n_vars} variables"
    n_latent = len(facts.latent_names)
    for edge in facts.edges or ():
        if edge[0] >= n_vars + n_latent or edge[1] >= n_vars + n_latent:
            return (
                f"metadata.graph.edges has {list(edge)}, but there are "
                f"{n_vars} variables and {n_latent} latent nodes"
            )
    return None


def _intervention_columns(rows: ParsedRows, last_steps: Sequence[int | None]) -> dict[str, Any]:
    """Compute the index's columns that describe the intervention.

    `last_steps` has the end of each window that is stored as its onset alone.
    """
    cells = rows.interventions
    treated = _indices([cell["targets"] for cell in cells])
    check_range("the intervention's target", treated, rows.n_vars, "variables")
    refuse(
        _distinct(treated).sizes < treated.sizes,
        lambda i: f"the intervention's targets {cells[i]['targets']} repeat a variable",
    )
    stored_times = _indices([cell["times"] for cell in cells])
    check_range("the intervention's step", stored_times, rows.length, "rows")
    times = _distinct(stored_times)

    is_driven = times.sizes > 0
    onset, last = np.zeros((2, len(rows)), np.int64)
    onset[is_driven] = times.values[times.starts[is_driven]]
    last[is_driven] = times.values[times.offsets[1:][is_driven] - 1]
    gapped = times.keep(times.each(last - onset >= times.sizes))
    stated_last = np.nan_to_num(np.array(last_steps, np.float64)).astype(np.int64)
    last = np.where(stored_times.sizes == 1, np.maximum(last, stated_last), last)
    check_range("the intervention's step", Ragged(last, np.ones_like(last)), rows.length, "rows")

    n_steps = last - onset + 1
    gapped_window = spans(onset, n_steps * (gapped.sizes > 0))
    in_window = gapped_window.like(gapped.contains(gapped_window))
    timed = spans(onset, n_steps * (is_driven & (rows.obs_times.sizes > 0)))
    timed = timed.keep(timed.each(gapped.sizes == 0) | gapped.contains(timed))
    is_as_listed = _are_ascending(stored_times) & ((times.sizes > 1) | (n_steps == 1))
    levels, misfits = _levels(cells, last_steps, is_as_listed)
    return {
        "intervention_type": [cell["intervention_type"] for cell in cells],
        "treated": treated.to_arrow(),
        "onset_step": pa.array(onset, mask=~is_driven),
        "last_step": pa.array(last, mask=~is_driven),
        "driven_steps": gapped.to_arrow(empty_as_null=True),
        "in_window": in_window.to_arrow(empty_as_null=True),
        "driven_times": timed.like(rows.obs_times.at(timed)).to_arrow(empty_as_null=True),
        "levels": levels.to_arrow(finite_only=True),
        "misfit": pa.array(misfits, pa.string()),
    }


def _indices(lists: list[Any]) -> Ragged:
    try:
        return Ragged.from_arrow(pa.array(lists, pa.list_(pa.int64())))
    except (OverflowError, pa.ArrowInvalid):
        return Ragged.from_lists(lists, object)  # `check_range` then refuses the huge value.


def _are_ascending(indices: Ragged) -> Array:
    is_step_back = np.zeros(len(indices.values) + 1, bool)
    is_step_back[1:-1] = indices.values[1:] <= indices.values[:-1]
    is_step_back[indices.starts] = False
    ascending: Array = ~indices.any(is_step_back[:-1])
    return ascending


def _distinct(indices: Ragged) -> Ragged:
    """Sort each row's values and remove duplicates."""
    if _are_ascending(indices).all():
        return indices
    pairs = np.unique(indices.rows << 32 | indices.values)
    return Ragged(pairs & 0xFFFFFFFF, np.bincount(pairs >> 32, minlength=len(indices)))


def _levels(
    cells: list[dict[str, Any]], last_steps: Sequence[int | None], is_as_listed: Array
) -> tuple[Ragged, list[str | None]]:
    """Return the interventions' values, and a message for each whose shape is ambiguous.

    `is_as_listed` marks the episodes whose `times` are their driven steps, in order.
    """
    levels: list[Any] = []
    misfits: list[str | None] = [None] * len(cells)
    for row, (cell, has_its_steps) in enumerate(zip(cells, is_as_listed.tolist(), strict=True)):
        values = cell["values"]
        if values["kind"] == "scalar":
            levels.append([values["data"]])
            continue
        try:
            if has_its_steps and values["kind"] == "tensor":
                data = np.array(values["data"], np.float64)
                if data.shape == (len(cell["times"]), len(cell["targets"])):
                    levels.append(data.ravel())  # the usual case, which needs no InterventionSpec
                    continue
            spec = InterventionSpec.from_dict(cell, last_step=last_steps[row])
            levels.append(spec.levels().ravel())
            misfits[row] = shape_ambiguity(values.get("data"), spec.times, spec.targets)
        except DataError as error:
            raise RowError(row, error) from None
        except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
            raise RowError(row, f"intervention_json.values: {error}") from None
    return Ragged.from_arrow(pa.array(levels, pa.list_(pa.float64()))), misfits


def query_columns(
    *,
    asked: Ragged,
    steps: Ragged,
    stored_times: Ragged,
    stored_y_true: Ragged,
    times: Array,
    stored_y_obs: Array,
    is_observed: Array,
    is_self_query: Array,
    obs_blank: Ragged,
    int_blank: Ragged,
    diverged: Array,
) -> dict[str, Any]:
    """Compute the index's columns that describe the queries.

    `asked` has each query's variable. `diverged` has an entry for each episode, and the other plain
    arrays have one for each query.
    """
    y_true = np.where(int_blank.contains(asked), np.nan, stored_y_true.values)
    y_obs = np.where(obs_blank.contains(asked) | ~is_observed, np.nan, stored_y_obs)
    with np.errstate(all="ignore"):
        effects = np.where(asked.each(diverged), np.nan, y_true - y_obs)
        # A treatment's effect on itself is the dose, which would swamp the mean.
        counted = asked.like(effects).keep(np.isfinite(effects) & ~is_self_query)
        effect = np.bincount(counted.rows, counted.values, len(asked)) / counted.sizes
    return {
        "n_queries": asked.sizes,
        "effect": pa.array(effect, mask=~np.isfinite(effect)),
        "self_query": (asked.sizes > 0) & ~asked.any(~is_self_query),
        "self_queries": asked.like(is_self_query).to_arrow(),
        "query_var": asked.to_arrow(),
        "query_step": steps.to_arrow(),
        "query_time": asked.like(times).to_arrow(),
        "y_true": asked.like(y_true).to_arrow(finite_only=True),
        "y_obs": asked.like(y_obs).to_arrow(finite_only=True),
        "query_effect": asked.like(effects).to_arrow(finite_only=True),
        "stored_query_time": stored_times.to_arrow(),
        "stored_y_true": stored_y_true.to_arrow(),
        "stored_y_obs": asked.like(stored_y_obs).to_arrow(),
    }
