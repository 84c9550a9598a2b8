"""Opens a user's tables together, renames their columns, aligns their times and finds attributes.

A table may mix variables with attributes, such as an age or a final outcome. An attribute that is
mistaken for a variable would be shown to models and scored, so unclear columns are refused.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl
import pyarrow as pa
from polars import col

from dotime.errors import UsageError, first_few
from dotime.importers.episodes_view import is_episodes_view
from dotime.importers.labels import LABELS
from dotime.tables.arrow_columns import plain_column
from dotime.tables.clock import on_one_clock
from dotime.tables.frames import column
from dotime.tables.keys import as_spelled, column_key, listed
from dotime.tables.numbers import is_quantity, parse_numbers, typed_text
from dotime.tables.observations import ObservationTable, constant_variables
from dotime.tables.spreadsheet import LINE
from dotime.tables.table import (
    CLOCK_COLUMNS,
    EPISODE,
    FILE,
    Table,
    numeric_columns,
    open_table,
    typed,
    with_regimes,
    without_row_numbers,
)

KEYS = ("episode", "time", "regime", "plan")  # of a row of observations
SIDE_NUMBERS = {
    "interventions": (*CLOCK_COLUMNS, "step", "value"),
    "queries": ("time", "step", "query", "y_true", "y_obs"),
}
OUR_COLUMNS = (
    *("time", "var", "value", "regime", "plan", "step", "start", "end", "type", "query"),
    *("y_true", "y_obs", *LABELS),
)


@dataclass(frozen=True)
class TableSet:
    observations: list[ObservationTable]
    timed: dict[str, Table]  # any of interventions and queries
    described: list[Table]  # the table of episodes, then the attributes that observations repeat
    is_one_series: bool  # the observations have no column episode


def open_tables(sources: Sequence[Any], options: Mapping[str, Any]) -> TableSet:
    """Open the observations in `sources`, and the other tables in the `from_frame` `options`."""
    static = list(map(str, listed(options.get("static"))))
    renamed = _checked_columns(options.get("columns"), static)
    headers = {column_key(name): name for name in static}
    headers |= {column_key(theirs): ours for ours, theirs in renamed.items()}
    known = [*KEYS, "var", "value", *LABELS, *static]
    files = [open_table(source, "observations", ["time"], known, headers) for source in sources]
    opened = {}
    for role, numbers in SIDE_NUMBERS.items():
        if role in options:
            optional = ["episode", "plan", "type", *numbers]
            opened[role] = open_table(options[role], role, ["var"], optional, headers)
    if "episodes" in options:
        optional = [*LABELS, "plan", *static]
        opened["episodes"] = open_table(options["episodes"], "episodes", [], optional, headers)
    _check_headers(files, list(opened.values()), renamed)
    is_one_series = "episode" not in files[0].columns
    if is_one_series:
        zero = pl.lit(0, pl.Int64).alias("episode")
        files = [replace(table, rows=table.rows.with_columns(zero)) for table in files]
        opened = {role: replace(t, rows=t.rows.with_columns(zero)) for role, t in opened.items()}

    episodes = opened.pop("episodes", None)
    in_episodes = episodes.columns if episodes else []
    regime = "int" if "interventions" in opened else "obs"
    wanted = {*static, *LABELS} - (_about_variables(files, in_episodes) - renamed.keys())
    split = [_observations(table, static, wanted, in_episodes, regime) for table in files]
    observations = [file for file, _ in split]
    wide = {name for file in observations for name in file.wide}
    timed = {
        role: _typed_side_table(table, SIDE_NUMBERS[role], wide) for role, table in opened.items()
    }
    described = [_with_types(episodes, static)] if episodes else []
    repeated = [attributes for _, attributes in split if len(attributes.columns) > 1]
    if repeated:
        described.append(_one_row_each(_with_types(_distinct_rows(repeated), static)))
    is_one_shape = len({bool(file.wide) for file in observations}) == 1
    if is_one_shape and not is_episodes_view(in_episodes):
        observations, constants = _without_constants(observations, timed, options)
        described += constants

    clocked = on_one_clock([file.table for file in observations], list(timed.values()))
    tables, timed = clocked[: len(files)], dict(zip(timed, clocked[len(files) :], strict=True))
    if len({table.rows.collect_schema()["time"] for table in tables}) > 1:
        # Casting through text makes a float32 400.3 equal to the 400.3 of the other files.
        time = col("time").cast(pl.String).cast(pl.Float64)
        tables = [replace(table, rows=table.rows.with_columns(time)) for table in tables]
    observations = list(map(ObservationTable, tables, (file.wide for file in observations)))
    return TableSet(observations, timed, described, is_one_series)


def _checked_columns(columns: Mapping[str, str] | None, static: list[str]) -> dict[str, str]:
    if not isinstance(columns, Mapping | None):
        raise UsageError("columns must be a dict, such as {'episode': 'patient_id'}")
    renamed = {column_key(str(ours)): str(theirs) for ours, theirs in (columns or {}).items()}
    their_keys = list(map(column_key, renamed.values()))
    for ours, theirs in renamed.items():
        if ours not in OUR_COLUMNS:
            raise UsageError(
                f"columns: {ours!r} is not one of dotime's column names. That name comes first, "
                "as in "
                f"episode=patient_id, and is one of {', '.join(OUR_COLUMNS)}"
            )
        if their_keys.count(column_key(theirs)) > 1:
            raise UsageError(f"columns: {theirs!r} cannot stand for two columns")
    for name in static:
        if column_key(name) in (*LABELS, *KEYS, "var", *their_keys):
            raise UsageError(
                f"static: the column {name!r} has a meaning of its own; copy it under another name"
            )
    return renamed


def _check_headers(files: list[Table], others: list[Table], renamed: dict[str, str]) -> None:
    present = {name for table in (*files, *others) for name in table.columns}
    for ours, theirs in renamed.items():
        if ours not in present:
            raise UsageError(f"columns: no table has the column {theirs!r}")
    if len(files) > 1 or "episode" in present:
        for table in (*files, *others):
            table.require(["episode"])
    has_regimes = any("regime" in table.columns for table in files)
    for table in files:
        if "value" in renamed:  # so it is meant to be long
            table.require(["var", "value"])
        headers = table.columns
        if has_regimes and "regime" not in headers:
            raise table.fault(
                "lacks the column regime, which the other observations have; "
                "if it holds interventions, give it with --interventions"
            )
        ids = [name for name in headers if re.search("(^|[_.])id$", column_key(name))]
        if ids and "episode" not in headers:
            raise table.fault(
                f"lacks the column episode; if that is {ids[0]!r}, say so with "
                f"columns={{'episode': {ids[0]!r}}} or --column episode={ids[0]}"
            )
        if "suite" in headers:
            suites = table.collect(table.rows.select(col("suite").unique().sort()))["suite"]
            if len(suites) > 1:
                mixed = first_few(suites.to_list())
                raise table.fault(f"mixes the suites {mixed}, whose episode keys overlap")


def _about_variables(files: list[Table], described: list[str]) -> set[str]:
    """Return which of the columns `unit` and `name` describe variables rather than episodes.

    In a long table, for example, `unit` may hold "kg".
    """
    found = {"unit", "name"}
    for name in found - set(described):
        tables = [table for table in files if {"var", name} <= set(table.columns)]
        keys = col("episode", "var", name).cast(pl.String)
        cells = [table.collect(table.rows.select(keys).drop_nulls().unique()) for table in tables]
        if cells:
            by = [col(name).n_unique().over(key).max().alias(key) for key in ("episode", "var")]
            most_an_episode, most_a_variable = pl.concat(cells).select(by).fill_null(0).row(0)
            if most_an_episode == 1 < most_a_variable:
                found.remove(name)
    return found


def _observations(
    table: Table, static: list[str], wanted: set[str], described: list[str], regime: str
) -> tuple[ObservationTable, Table]:
    """Split a table of observations into its values and its attributes.

    In a long table the attributes are the `wanted` columns. `described` lists the columns that the
    table of episodes has already.
    """
    table = typed(table, labels=["episode", "var", "plan"])
    if "var" in table.columns:
        table.require(["var", "value"])
        attributes = [name for name in table.columns if name in wanted and name != "episode"]
        wide, values = {}, [col("var"), col("value")]
    else:
        attributes, variables = _attributes_and_variables(
            without_row_numbers(table), static, described
        )
        # The colon keeps a variable apart from our own columns, and reads well in an error.
        wide = {name: f"{name}:" for name in variables}
        values = [column(name).alias(marked) for name, marked in wide.items()]
    repeated = [column(name) for name in attributes if name not in described]
    own = replace(table, rows=table.rows.select("episode", *repeated, LINE))

    headers = table.columns
    if "regime" in headers:
        advice = "; to tell several 'int' arms apart, name them in a column plan"
        table = with_regimes(table, advice)
    arm = col("regime") if "regime" in headers else pl.lit(regime)
    plan = col("plan").cast(pl.String).replace("", None) if "plan" in headers else None
    keys = {"regime": arm, "plan": pl.when(arm == "int").then(plan).cast(pl.String)}
    table = replace(table, rows=table.rows.select("episode", "time", *values, LINE, **keys))
    numbers = ["time", "value", *wide.values()]
    return ObservationTable(typed(table, numbers=numbers), wide), typed(own, labels=LABELS)


def _attributes_and_variables(
    table: Table, static: list[str], described: list[str]
) -> tuple[list[str], list[str]]:
    """Split a wide table's columns into attributes and variables."""
    names = [name for name in table.columns if name not in (*KEYS, "suite")]
    attributes = {*LABELS, *static} - {name for name in described if name not in LABELS}
    variables = numeric_columns(table, [name for name in names if name not in attributes])
    copies = [name for name in variables if name in described]
    if copies:  # They repeat the episodes' attributes, unless they change within an episode.
        changing = table.collect(table.rows.select(_changes(name).any() for name in copies))
        variables = [name for name in variables if name not in copies or changing[name][0]]
    if not variables:
        raise table.fault(f"needs var and value, or a column of numbers; it has {table.columns}")
    return sorted(set(names) - set(variables), key=names.index), variables


def _changes(name: str) -> pl.Expr:
    """Flag the cells that differ from their episode's first value in this column."""
    return column(name) != column(name).drop_nulls().first().over("episode")


def _typed_side_table(table: Table, numbers: Sequence[str], wide: Collection[str]) -> Table:
    """Convert the cells of a table of interventions or queries to their types."""
    used = table.rows.drop(set(CLOCK_COLUMNS) - set(numbers), strict=False)
    labels = ["episode", "var", "type", "plan"]
    table = typed(replace(table, rows=used), numbers=numbers, labels=labels)
    # A header's letter case does not matter, so neither does that of a `var` that names one.
    var = col("var").cast(pl.String)
    spellings = {name: as_spelled(name, wide) for name in _variables_of(table)} if wide else {}
    return replace(table, rows=table.rows.with_columns(var.replace(spellings)))


def _variables_of(table: Table) -> pl.Series:
    return table.collect(table.rows.select(col("var").cast(pl.String).unique().drop_nulls()))["var"]


def _distinct_rows(files: list[Table]) -> Table:
    """Combine the files' distinct rows in one table, so that each column gets a single type."""
    distinct = []
    for number, table in enumerate(files):
        rows = table.rows.drop_nulls("episode").with_columns(EPISODE)
        rows = rows.unique(pl.exclude(LINE), keep="first", maintain_order=True)
        distinct.append(table.collect(rows).with_columns(pl.lit(number).alias(FILE)))
    cells = pl.concat(distinct, how="diagonal_relaxed")
    return replace(files[0], rows=cells.lazy(), files=tuple(files))


def _with_types(table: Table, static: Collection[str]) -> Table:
    """Load a table of episodes, with null for NaN, and a CSV's measurements as numbers."""
    cells = table.collect(typed(table, labels=[*LABELS, "plan"]).rows)
    if table.separator:
        texts = [own for own in cells if own.name in static and own.dtype == pl.String]
        numbers = [own.name for own in texts if is_quantity(own.alias(""))]
        cells = parse_numbers(cells, numbers, table.separator, table.fault)
        others = set(table.columns) - {*LABELS, "plan", "suite", *static}
        texts = [own for own in cells if own.name in others and own.dtype == pl.String]
        cells = cells.with_columns(typed_text(own, table.separator) for own in texts)
    floats = pl.selectors.float()
    return replace(table, rows=cells.with_columns(pl.when(floats.is_finite()).then(floats)).lazy())


def _one_row_each(table: Table) -> Table:
    names = [name for name in table.columns if name != "episode"]
    cells = table.collect(table.rows)
    for changes in cells.select(map(_changes, names)):
        if changes.alias("").any():
            row, name = cells.filter(changes).head(1), changes.name
            raise table.fault(
                f"episode {row['episode'][0]!r}: {name} changes to {row[name][0]!r}, but a "
                "column that is text or static must be constant within an episode. Write it as "
                "numbers, drop it, or map it to one of dotime's columns with `columns`",
                row,
            )
    firsts = cells.group_by("episode").agg(pl.all().drop_nulls().first())
    return replace(table, rows=firsts.lazy())


def _without_constants(
    files: list[ObservationTable], timed: dict[str, Table], options: Mapping[str, Any]
) -> tuple[list[ObservationTable], list[Table]]:
    """Take out the variables that change between episodes but never within one.

    They are returned as attributes. Those that the user names as variables stay.
    """
    variables, runs = constant_variables(files, reserved=LABELS)
    # Either no variable is constant, or all are, as when each episode has one time.
    if not 1 < runs.width <= len(variables):
        return files, []
    roles = [options.get(role) for role in ("targets", "hidden", "drivers")]
    named = [key for keys in roles for key in listed(keys)]
    edges = [edge for edge in options.get("edges", ()) if isinstance(edge, Iterable)]
    named += [key for edge in edges for key in list(edge)[:2]]
    named += [key for table in timed.values() for key in _variables_of(table)]
    unnamed = set(variables) - {as_spelled(str(key), variables) for key in named}
    still = [name for name in variables if name in unnamed and f"{name}:" in runs]
    by_episode = runs.group_by("episode")
    least, most = (ends.sort("episode") for ends in (by_episode.min(), by_episode.max()))
    constants = []
    for name in still:
        values = least[f"{name}:"]
        differing = least["episode"].filter(values != most[values.name])
        if len(differing):
            raise files[0].table.fault(
                f"episode {differing[0]!r}: {name} never changes in time but differs between its "
                "arms or plans, so as a variable it could give the answer away. Drop it, move it "
                "to the table of episodes, or name it in the interventions, the queries or drivers"
            )
        if values.n_unique() > 1:
            constants.append(values.alias(name))
    rest = [file.without([values.name for values in constants]) for file in files]
    attributes = pl.DataFrame([least["episode"], *constants])
    return rest, [Table(files[0].table.origin, attributes.lazy())] if constants else []


def columns_of(table: Table) -> dict[str, pa.Array]:
    """Return the user's columns in a table of episodes, as Arrow arrays."""
    cells = table.collect(table.rows).to_arrow()
    return {name: plain_column(cells[name]) for name in table.columns}


def read_episode_columns(source: Any, static: Sequence[str]) -> dict[str, pa.Array]:
    """Read the `episodes` argument of `from_arrays` from a file or a Polars frame."""
    headers = {column_key(name): name for name in static}
    table = open_table(source, "episodes", [], [*LABELS, "plan", *static], headers)
    return columns_of(_with_types(table, static))
