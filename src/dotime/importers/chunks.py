"""Splits tables of any size and row order into parts that each hold whole episodes.

One pass sorts the rows into chunks of episodes. Each chunk is then made dense and surveyed, and is
kept on disk until its part is written. So only one chunk is in memory at a time.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from polars import col

from dotime.core.input_limits import NO_LIMITS
from dotime.core.ragged import Array, Ragged, spans
from dotime.errors import DataError, UsageError, first_few
from dotime.format import writer
from dotime.importers.builder import build_rows
from dotime.importers.episodes_view import (
    common_names,
    is_episodes_view,
    recorded_labels,
    without_computed,
)
from dotime.importers.exported_limits import recorded_limits
from dotime.importers.grids import VAR_NUMBER, ChunkSettings, Grid, ObservedValues, TableRows, place
from dotime.importers.labels import LABELS, Labels, read_labels, typed_label
from dotime.importers.slabs import Slab, declare
from dotime.importers.survey import as_recorded, survey
from dotime.importers.table_set import TableSet, columns_of, open_tables
from dotime.progress import progress
from dotime.tables.keys import are_names, in_order
from dotime.tables.observations import ObservationTable
from dotime.tables.spill import LazySequence, Spill
from dotime.tables.table import EPISODE, Table
from dotime.tables.typos import check_lone_ids, check_spellings
from dotime.writing.parts import Parts

CHUNK_CELLS = 1_000_000
# Batches are large, since each batch of a shuffled table adds a piece to every chunk.
BATCH_CELLS = 4_000_000
# With this few variables, the number of rows is a fair estimate of the number of cells.
FEW_VARIABLES = 8
ID_NUMBER, PLAN_NUMBER = "number of the episode", "number of the plan"


def read_tables(sources: Sequence[Any], options: Mapping[str, Any]) -> Parts:
    """Read tables as parts for the writer.

    `sources` hold the observations, and `options` holds any other arguments of `from_frame`.
    """
    tables = open_tables(sources, options)
    roster = Roster(tables)
    described = _episode_columns(tables, roster)
    plans = pa.array(roster.plans, pa.string()).take(pa.array(roster.plan, mask=roster.plan < 0))
    origin = (tables.described or [tables.observations[0].table])[0].origin

    def fault(cause: str, episode: int) -> DataError:
        return DataError(f"{origin}: {roster.episode_label(episode)}: {cause}")

    wide = sorted({name for file in tables.observations for name in file.wide})
    notes: dict[str, Any] = {"wide_columns": wide} if wide else {}
    limits = recorded_limits([*sources, *options.values()])
    if limits != NO_LIMITS:
        notes["inputs"] = limits._asdict()
    names: Sequence[str] | None = roster.variables if are_names(roster.variables) else None
    is_view = is_episodes_view(described)
    if is_view:
        names = names or common_names(described, fault)
    declared = declare(names, len(roster.variables), options, as_text=True)
    if is_view and "queries" in tables.timed and not roster.plans:
        if declared.targets is not None:
            raise UsageError(
                "targets has no effect when queries are given; leave out targets or the exported "
                "table of queries"
            )
        labels = recorded_labels(described, declared.facts, fault)
        slabs, has_arms = _slabs(tables, roster, labels)
        known = as_recorded(labels, declared, has_arms, f"{roster.origin}: ")
    else:
        _refuse_empty_tables(tables)
        given = without_computed(described) if is_view else described
        labels = read_labels(given, plans, declared.facts, fault)
        slabs, has_arms = _slabs(tables, roster, labels)
        _check_interventions(tables, roster, slabs, has_arms)
        known = survey(slabs, labels, declared, f"{roster.origin}: ")
    parts = LazySequence(lambda n: partial(build_rows, slabs[n], known.of(slabs[n])), len(slabs))
    return Parts(parts, notes | known.notes)


def _refuse_empty_tables(tables: TableSet) -> None:
    for table in (*tables.described, tables.timed.get("queries")):
        if table and table.first(pl.lit(True)).is_empty():
            raise table.fault("has no rows; if that is meant, leave this table out")


def _check_interventions(
    tables: TableSet, roster: "Roster", slabs: Sequence[Slab], has_arms: Array
) -> None:
    """Refuse interventions that a stored suite may have, but that are likely mistakes in tables."""
    doses = tables.timed.get("interventions")
    if not doses:
        return
    is_treated, lacks_shift = [], []
    for slab in slabs:
        is_soft = pc.equal(slab.types, "soft").fill_null(False).to_numpy(zero_copy_only=False)
        is_treated.append(slab.is_treated)
        lacks_shift.append(is_soft & slab.driven.any(np.isnan(slab.doses)))
    for episode in np.flatnonzero(np.concatenate(lacks_shift)).tolist():
        is_own = EPISODE.eq(roster.ids[roster.id[episode]])
        if "value" in doses.columns:
            is_own &= col("value").cast(pl.Float64).fill_nan(None).is_null()
        cause = "a soft intervention needs its value, which is what it adds"
        raise doses.fault(f"{roster.episode_label(episode)}: {cause}", doses.first(is_own))
    treated = np.concatenate(is_treated)
    for episode in np.flatnonzero(treated & ~has_arms[:, 0] & roster.has_two_arms).tolist():
        raise DataError(
            f"{roster.origin}: {roster.episode_label(episode)}: has only the 'int' arm, while "
            "other episodes have both; if that is meant, make a suite of each kind"
        )
    if len(doses.first(pl.lit(True))) and not treated.any():
        raise doses.fault(
            "no intervention starts within its episode's times; check that this table and the "
            "observations use the same time unit and origin"
        )


class Roster:
    """Lists the suite's episodes in order: one for each id, or one for each of an id's plans.

    `id` and `plan` have each episode's position in `ids` and in `plans`, with -1 for no plan.
    """

    def __init__(self, tables: TableSet) -> None:
        files = tables.observations
        self.origin = first_few([file.table.origin for file in files])
        self.variables = _variables(files)
        runs = pl.concat(_runs(file, len(self.variables)) for file in files)
        if runs.is_empty():
            raise DataError(f"{self.origin}: has no rows")
        self.ids = in_order(runs["episode"].unique())
        self.plans = in_order(runs["plan"].drop_nulls().unique())
        self._enums = pl.Enum(self.ids), pl.Enum(self.plans)
        check_lone_ids(runs, [file.table for file in files])
        for table in (*tables.timed.values(), *tables.described):
            _check_keys(table, runs)
        self.dtype = np.float32 if all(file.is_float32 for file in files) else np.float64

        runs = self.numbered(runs)
        ids, plans, is_int = (runs[name].to_numpy() for name in (ID_NUMBER, PLAN_NUMBER, "regime"))
        if is_int.any() and "interventions" not in tables.timed:
            raise UsageError(
                f"{self.origin} has an 'int' arm, so it needs a table of interventions; "
                "give that as interventions=, or with --interventions FILE"
            )
        self.has_two_arms = bool(np.isin(ids[is_int], ids[~is_int]).any())
        has_plan = plans >= 0
        is_episode = has_plan | ~np.isin(ids, ids[has_plan])
        self._keys = np.unique(self._key(ids, plans)[is_episode])
        self.id, plans_from_one = np.divmod(self._keys, len(self.plans) + 1)
        self.plan = plans_from_one - 1
        self._of_id = Ragged(self.id, np.bincount(self.id))
        copies = np.where(has_plan, 1, self._of_id.sizes[ids])
        self._cut_into_chunks(np.bincount(ids, weights=copies * runs["cells"].to_numpy()))

    def _cut_into_chunks(self, cells_of_id: Array) -> None:
        """End each chunk after one shard's worth of episodes, or sooner if they are large."""
        # This is the load of a full chunk, whether it is filled by episodes or by cells.
        full = writer.SHARD_EPISODES * CHUNK_CELLS
        by_cells = cells_of_id.astype(np.int64) * writer.SHARD_EPISODES
        load = np.maximum(by_cells, self._of_id.sizes * CHUNK_CELLS)
        places = (load.cumsum() - load) // full
        _, first_ids, self.chunk_of_id = np.unique(places, return_index=True, return_inverse=True)
        self.chunk_starts = [*self._of_id.starts[first_ids].tolist(), len(self)]

    def __len__(self) -> int:
        return len(self._keys)

    def episode_label(self, episode: int) -> str:
        plan = f", plan {self.plans[self.plan[episode]]!r}" if self.plan[episode] >= 0 else ""
        return f"episode {self.ids[self.id[episode]]!r}{plan}"

    def numbered(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Add the position of each row's id and plan."""
        ids, plans = self._enums
        plan = _position("plan", plans) if self.plans and "plan" in rows else pl.lit(-1, pl.Int32)
        episode = _position("episode", ids)
        return rows.with_columns(episode.alias(ID_NUMBER), plan.alias(PLAN_NUMBER))

    def episodes_of(self, rows: pl.DataFrame) -> Ragged:
        """Return the episodes that each `numbered` row applies to.

        A row without a plan applies to all the plans of its id.
        """
        ids, plans = (rows[name].to_numpy() for name in (ID_NUMBER, PLAN_NUMBER))
        first, count = self._of_id.starts[ids], self._of_id.sizes[ids]
        has_plan = plans >= 0
        first[has_plan] = self._keys.searchsorted(self._key(ids[has_plan], plans[has_plan]))
        count[has_plan] = 1
        return spans(first, count)

    def _key(self, ids: Array, plans: Array) -> Array:
        keys: Array = ids.astype(np.int64) * (len(self.plans) + 1) + plans + 1
        return keys


def _position(name: str, labels: pl.Enum) -> pl.Expr:
    found = col(name).cast(pl.String).cast(labels, strict=False)
    return found.to_physical().cast(pl.Int32).fill_null(-1)


def _variables(files: list[ObservationTable]) -> list[str]:
    names = {name for file in files for name in file.wide}
    long = [file.table for file in files if not file.wide]
    for table in long:
        found = table.collect(table.rows.select(col("var").unique().cast(pl.String)))["var"]
        if found.has_nulls():
            raise table.fault("a row has no var", table.first(col("var").is_null()))
        names.update(found)
    if len(long) == len(files):
        check_spellings(long, names)
    return in_order(names)


def _runs(file: ObservationTable, n_vars: int) -> pl.DataFrame:
    """Return a row for each run in the file, with its count of rows and its estimated cells."""
    table, cells = file.table, pl.len().cast(pl.Int64) * (n_vars if file.wide else 1)
    if not file.wide and n_vars > FEW_VARIABLES:
        cells = col("time").n_unique().cast(pl.Int64) * n_vars
    runs = table.rows.group_by("episode", "plan", col("regime") == "int")
    found = table.collect(runs.agg(cells=cells, rows=pl.len()).with_columns(EPISODE))
    if found["episode"].has_nulls():
        raise table.fault("a row has no episode", table.first(col("episode").is_null()))
    return found


def _check_keys(table: Table, runs: pl.DataFrame) -> None:
    """Refuse a row for an episode or plan that has no observations."""
    plan = col("plan").cast(pl.String) if "plan" in table.columns else pl.lit(None, pl.String)
    keys = table.collect(table.rows.select(EPISODE, plan=plan.replace("", None)).unique())
    if keys["episode"].has_nulls():
        raise table.fault("a row has no episode", table.first(col("episode").is_null()))
    strays = keys.join(runs, "episode", "anti")["episode"].unique().sort().to_list()
    if strays:
        cause = f"episode {first_few(list(map(repr, strays)))} has no observations"
        raise table.fault(cause, table.first(EPISODE.eq(strays[0])))
    named = keys.drop_nulls().sort("episode", "plan")
    if runs["plan"].is_not_null().any():
        faulty = named.join(runs, ["episode", "plan"], "anti", maintain_order="left")
        cause = "has no observations of the plan {!r}"
    else:  # Without plans, the rows of several plans would be read as one schedule.
        faulty = named.filter(~col("episode").is_first_distinct())
        cause = "names several plans, such as {!r}, but the observations have no column plan"
    for episode, name in faulty.head(1).rows():
        row = table.first(EPISODE.eq(episode) & plan.eq(name))
        raise table.fault(f"episode {episode!r}: {cause.format(name)}", row)


def _episode_columns(tables: TableSet, roster: Roster) -> dict[str, pa.Array]:
    """Return the labels and attributes, with a value for each of the roster's episodes."""
    described = {}
    for table in tables.described:
        cells = table.collect(table.rows)
        episodes = roster.episodes_of(roster.numbered(cells))
        row_of = np.full(len(roster), -1)
        row_of[episodes.values[::-1]] = episodes.rows[::-1]  # The first row wins.

        def fault(cause: str, row: int, table: Table = table, cells: Any = cells) -> DataError:
            return table.fault(f"episode {str(cells['episode'][row])!r}: {cause}", cells[row])

        repeats = episodes.rows[row_of[episodes.values] != episodes.rows]
        if len(repeats):
            raise fault("has more than one row", int(repeats[0]))
        rows = pa.array(row_of, mask=row_of < 0)
        for name, values in columns_of(table).items():
            typed = typed_label(name, values, fault) if name in LABELS else values
            described[name] = typed.take(rows)
    if roster.plans:
        described.pop("plan", None)
    return described | {"episode": pa.array(roster.ids, pa.string()).take(roster.id)}


def _slabs(tables: TableSet, roster: Roster, labels: Labels) -> tuple[Sequence[Slab], Array]:
    """Return the slabs, which are kept on disk, and flags for the arms that each episode has."""
    spill, has_arms = Spill(), []
    for grid in _grids(tables, roster, labels.columns["intervention_type"]):
        spill.add(len(spill), grid.slab)
        has_arms.append(grid.has_arms)
    return LazySequence(lambda number: spill.read(number)[0], len(spill)), np.concatenate(has_arms)


def _grids(tables: TableSet, roster: Roster, types: pa.Array) -> Iterator[Grid]:
    files = tables.observations
    sources = [*(file.table for file in files), *tables.timed.values()]
    dealt, no_rows = _spilled_by_chunk(sources, roster)
    position = {name: number for number, name in enumerate(roster.variables)}
    advice = "arms are told apart by the columns regime and plan"
    if tables.is_one_series:
        advice = (
            "the table has no episode column, so it is read as one series; "
            "name its column of ids in `columns`"
        )
    starts = roster.chunk_starts
    with progress("Reading", len(roster), "episodes") as advance:
        for number, (first, end) in enumerate(pairwise(starts)):
            settings = ChunkSettings(
                first=first,
                types=types.take(np.arange(first, end)),
                episode_label=roster.episode_label,
                width=len(position),
                has_names=are_names(roster.variables),
                has_two_arms=roster.has_two_arms,
                advice=advice,
                dtype=roster.dtype,
            )
            rows = []
            for source, table in enumerate(sources):
                frame = pl.concat([no_rows[source], *dealt.read((number, source))])
                episodes = roster.episodes_of(frame)
                rows.append(
                    TableRows(table, frame, episodes.rows, episodes.values - first, settings)
                )
            values = [_values(own, file, position) for file, own in zip(files, rows, strict=False)]
            timed = dict(zip(tables.timed, rows[len(files) :], strict=True))
            yield place(settings, values, timed.get("interventions"), timed.get("queries"))
            advance(end - first)


def _spilled_by_chunk(sources: list[Table], roster: Roster) -> tuple[Spill, list[pl.DataFrame]]:
    """Sort the rows into a spill, keyed by (chunk number, table number).

    Also return an empty frame with each table's columns.
    """
    variables, spill, no_rows = pl.Enum(roster.variables), Spill(), []

    def compact(rows: pl.DataFrame) -> pl.DataFrame:
        rows = roster.numbered(rows).drop("episode", "plan", strict=False)
        if "var" in rows:
            rows = rows.with_columns(_position("var", variables).alias(VAR_NUMBER))
        if "regime" in rows:
            rows = rows.with_columns(col("regime").cast(pl.String) == "int")
        return rows

    for source, table in enumerate(sources):
        schema = table.rows.collect_schema()
        batch_rows = max(1, BATCH_CELLS // len(schema))
        no_rows.append(compact(pl.DataFrame(schema=schema)))
        for batch in map(compact, table.batches(batch_rows)):
            chunks = roster.chunk_of_id[batch[ID_NUMBER].to_numpy()]
            order = chunks.argsort(kind="stable")
            numbers, starts = np.unique(chunks[order], return_index=True)
            for number, own in zip(numbers.tolist(), np.split(order, starts[1:]), strict=False):
                spill.add((number, source), batch[own])
    return spill, no_rows


def _values(rows: TableRows, file: ObservationTable, position: Mapping[str, int]) -> ObservedValues:
    if not file.wide:
        return ObservedValues(rows, rows[VAR_NUMBER][:, None], rows["value"][:, None])
    variables = np.array([[position[name] for name in file.wide]])
    values = rows.frame.select(file.wide.values()).to_numpy()[rows.source]
    return ObservedValues(rows, variables, values, list(file.wide))
