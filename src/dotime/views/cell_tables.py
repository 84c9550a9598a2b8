"""The definitions of `observations` and `effects`, which DuckDB and Polars both use.

A cell is one variable at one step of an episode. The cells of a shard are kept in a few Parquet
tables, split so that each view is a plain union of their columns. An engine then reads them as it
would read a tidy table, and it skips a whole table when a query filters on `phase` or `regime`.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from dotime.format.view_columns import SQL_TYPES

CELL_VIEWS = ("observations", "effects")
PHASES = ("initial", "train", "forecast")

# Most episodes need no column for these, because the expression gives the right value.
USUALLY_COMPUTED = {
    "time": "CAST(step AS DOUBLE)",
    "effect": '"int" - obs',
    "in_window": "steps_since_end <= 0",
}

# Maps each column of a view to an SQL expression of a table's columns.
Select = dict[str, str]


class CellTable(NamedTuple):
    """Describes one table of cells, which all have the same phase, arms and columns."""

    phase: str
    # "both"; "obs" or "int" if the other arm is absent; or "same" if the arms are equal in this
    # phase, so that their values are stored once.
    arms: str
    also_stored: tuple[str, ...]  # those of USUALLY_COMPUTED that have a column here

    def file_name(self, n_rows: int) -> str:
        """Name the table's file. The name has the row count, so counting need not open it."""
        return "-".join([self.phase, self.arms, *self.also_stored]) + f".{n_rows}.parquet"

    @property
    def value_columns(self) -> tuple[str, ...]:
        if self.phase == "forecast" or self.arms == "both":
            return ("obs", "int")
        return ("int",) if self.arms == "int" else ("obs",)

    @property
    def columns(self) -> dict[str, type]:
        """The stored columns. Those of type float may be stored in 32 bits."""
        columns: dict[str, type] = {"episode": int, "step": int, "var": int}
        columns |= dict.fromkeys(self.value_columns, float)
        if self.phase == "forecast":
            columns |= {"steps_since_onset": int, "steps_since_end": int, "exact": bool}
        return columns | {name: bool if name == "in_window" else float for name in self.also_stored}

    def expression(self, name: str) -> str:
        return name if name in self.also_stored else USUALLY_COMPUTED[name]


@cache
def table_named(name: str) -> CellTable:
    """Parse the part of a file's name before the first dot into its table."""
    phase, arms, *also_stored = name.split("-")
    return CellTable(phase, arms, tuple(also_stored))


def rows_in(path: str) -> int:
    return int(path.rsplit(".", 2)[1])


def selects(view: str, tables: Iterable[CellTable]) -> Iterator[tuple[CellTable, Select]]:
    """Yield the columns that a view selects from each table, apart from `suite`.

    The view is the union of these selects. In this order, an episode's rows come by arm and then by
    step.
    """
    tables = sorted(tables, key=lambda table: (PHASES.index(table.phase), table))
    if view == "effects":
        yield from ((table, _effects(table)) for table in tables if table.phase == "forecast")
        return
    for arm in ("obs", "int"):
        for table in tables:
            if table.arms in (arm, "both", "same"):
                yield table, _observations(table, arm)


def _observations(table: CellTable, arm: str) -> Select:
    return {
        "episode": "episode",
        "time": table.expression("time"),
        "var": "var",
        "value": "obs" if table.arms == "same" else f'"{arm}"',
        "regime": f"'{arm}'",
        "step": "step",
        "phase": f"'{table.phase}'",
    }


def _effects(table: CellTable) -> Select:
    return {
        "episode": "episode",
        "var": "var",
        "step": "step",
        "time": table.expression("time"),
        "obs": "obs",
        "int": '"int"',
        "effect": table.expression("effect"),
        "steps_since_onset": "steps_since_onset",
        "steps_since_end": "steps_since_end",
        "in_window": table.expression("in_window"),
        "exact": "exact",
    }


def cell_sql(table: CellTable, select: Select, rows: str) -> str:
    """Write a select as a DuckDB query of `rows`, first widening their numbers to 64 bits."""
    widened = (f'"{name}"::{SQL_TYPES[kind]} AS "{name}"' for name, kind in table.columns.items())
    columns = (f'{expression} AS "{name}"' for name, expression in select.items())
    return f"SELECT {', '.join(columns)} FROM (SELECT {', '.join(widened)} FROM {rows})"
