"""Holds a long or wide table of observations, and finds the variables that are constant in time.

A run is the series of one episode under one regime and plan.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import polars as pl
from polars import col

from dotime.tables.keys import are_names
from dotime.tables.table import EPISODE, Table

COLUMNS_AT_ONCE = 100  # Polars takes 300 kB for each column that it aggregates


@dataclass(frozen=True)
class ObservationTable:
    """The observations from one file or frame.

    The table has the key columns, and then either `var` and `value` or one column for each
    variable.
    """

    table: Table
    wide: dict[str, str]  # This maps each variable to its column. It is empty for a long table.

    @property
    def is_float32(self) -> bool:
        schema = self.table.rows.collect_schema()
        return all(schema[name] == pl.Float32 for name in self.wide.values() or ["value"])

    def without(self, names: list[str]) -> Self:
        if self.wide or not names:
            wide = {name: own for name, own in self.wide.items() if name not in names}
            return replace(self, wide=wide)
        rows = self.table.rows.filter(~col("var").cast(pl.String).is_in(names).fill_null(False))
        return replace(self, table=replace(self.table, rows=rows))


def constant_variables(
    files: list[ObservationTable], reserved: Collection[str]
) -> tuple[list[str], pl.DataFrame]:
    """Return all the variable names, and the values of those that are constant within every run.

    The frame has a row for each run, with its episode and a column for each constant variable. In
    long tables, variables with `reserved` names never count as constant.
    """
    return _constants_in_wide(files) if files[0].wide else _constants_in_long(files, reserved)


def _constants_in_long(
    files: list[ObservationTable], reserved: Collection[str]
) -> tuple[list[str], pl.DataFrame]:
    """Find the constant variables of long tables. Each needs a value at all of a run's times."""
    run, value = ["episode", "regime", "plan"], col("value").cast(pl.Float64).fill_nan(None)
    summary = {"least": value.min(), "most": value.max(), "count": value.count()}
    keys = col(*run, "var").cast(pl.String)
    series = pl.concat(
        file.table.collect(file.table.rows.group_by(*run, "var").agg(**summary).with_columns(keys))
        for file in files
    )
    if len(files) > 1:
        series = series.group_by(*run, "var").agg(pl.min("least"), pl.max("most"), pl.sum("count"))
    variables = series["var"].drop_nulls().unique().sort().to_list()
    is_level = (col("least") == col("most")) & (col("count") == pl.max("count").over(run))
    moving = series.filter(col("count") > 0, ~is_level)["var"].unique()
    # Variables that are only numbered all stay, since removing one would renumber the later ones.
    still = set(variables) - {*moving, *reserved} if are_names(variables) else set()
    levels = series.filter(col("var").is_in(still)).with_columns(col("var") + ":")
    return variables, levels.pivot("var", index=run, values="least").drop("regime", "plan")


def _constants_in_wide(files: list[ObservationTable]) -> tuple[list[str], pl.DataFrame]:
    variables = sorted({name for file in files for name in file.wide})
    found = []
    for first in range(0, len(variables), COLUMNS_AT_ONCE):
        names = variables[first : first + COLUMNS_AT_ONCE]
        runs = pl.concat((_constant_values(file, names) for file in files), how="diagonal")
        found += [own for own in runs.drop("episode") if not own.is_nan().any()]
    return variables, pl.DataFrame([runs["episode"], *found])


def _constant_values(file: ObservationTable, names: list[str]) -> pl.DataFrame:
    """Return a row for each run with each variable's constant value, or NaN if it has none."""
    levels = []
    n_times = col("time").n_unique()  # a dose and a sample may have a row each at one time
    for name in file.wide.keys() & names:
        values = col(file.wide[name]).cast(pl.Float64).fill_nan(None)
        is_level = (values.min() == values.max()) & (values.count() >= n_times)
        is_empty = values.count() == 0
        levels.append(pl.when(is_level | is_empty).then(values.min()).otherwise(float("nan")))
    runs = file.table.rows.group_by(EPISODE, "regime", "plan").agg(levels)
    return file.table.collect(runs.sort("episode", "regime", "plan").drop("regime", "plan"))
