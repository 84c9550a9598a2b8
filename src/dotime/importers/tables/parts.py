"""The rows that the long tables have for one episode, and where they fall in its arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dotime.errors import DataError
from dotime.importers.tables.table import Table

ROUNDING = 1e-4  # of a step: times that are closer than this are one time


@dataclass(frozen=True)
class Part:
    """The rows that one table has for one episode."""

    table: Table
    key: str
    rows: pl.DataFrame | None

    def fault(self, cause: object, row: int | NDArray[np.bool_] | None = None) -> DataError:
        """`row` is the position of the row at fault, or a mask whose first true marks it."""
        if row is None and self.rows is not None and len(self.rows) == 1:
            row = 0
        if isinstance(row, np.ndarray):
            row = int(row.argmax())
        found = None if row is None or self.rows is None else self.rows.slice(row, 1)
        return self.table.fault(f"episode {self.key!r}: {cause}", found)

    def numbers(self, column: str) -> NDArray[Any] | None:
        """The column with NaN for nulls, or None if it has no value here."""
        if self.rows is None or column not in self.rows or self.rows[column].is_null().all():
            return None
        return self.rows[column].to_numpy()


@dataclass(frozen=True)
class Grid:
    times: NDArray[np.float64]
    labels: list[str]  # of the variables, as the tables spell them
    is_float32: bool = False  # whether the times were given as float32

    def columns(self, part: Part, rows: pl.DataFrame) -> NDArray[np.int64]:
        var = rows["var"].cast(pl.String)
        found = var.cast(pl.Enum(self.labels), strict=False)
        if found.has_nulls():
            row = found.is_null().arg_true()[0]
            cause = "a row has no var" if var[row] is None else f"has no variable {var[row]!r}"
            raise part.fault(cause, row)
        return found.to_physical().to_numpy().astype(np.int64)

    def steps(self, part: Part) -> NDArray[np.int64]:
        for column, clock in (("time", self.times), ("step", np.arange(len(self.times)))):
            if (wanted := part.numbers(column)) is not None:
                if (empty := np.isnan(wanted)).any():
                    raise part.fault(f"a row has no {column}", empty)
                wanted = self.snapped(part, wanted) if column == "time" else wanted
                steps: NDArray[Any] = np.searchsorted(clock, wanted - rounding(clock)).clip(
                    max=len(clock) - 1
                )
                if (off := ~(np.abs(clock[steps] - wanted) <= rounding(clock))).any():
                    raise part.fault(f"has no observations at {column} {wanted[off][0]}", off)
                return steps.astype(np.int64)
        raise part.fault("needs a time or a step in each row", 0)

    def snapped(self, part: Part, wanted: NDArray[Any]) -> NDArray[np.float64]:
        """Times that differ from the grid's only by float32's rounding, as the grid's own."""
        exact = wanted.astype(np.float64)
        if not self.is_float32 and wanted.dtype != np.float32:
            return exact
        nearest = self.times[np.searchsorted((self.times[1:] + self.times[:-1]) / 2, exact)]
        spacing = np.spacing(np.abs(nearest).astype(np.float32)).astype(np.float64)
        if not self.is_float32:
            firsts, ends = (np.searchsorted(self.times, exact + s * spacing) for s in (-0.5, 0.5))
            if (unclear := ends - firsts > 1).any():
                raise part.fault("a float32 cannot tell its times apart; use float64", unclear)
        # A float32 product, such as 4003 * 0.1, is off by up to two spacings.
        return np.where(np.abs(nearest - exact) <= 2 * spacing, nearest, exact)

    def windows(self, starts: NDArray[Any], ends: NDArray[Any]) -> list[range]:
        slack = rounding(self.times)
        firsts = np.searchsorted(self.times, starts - slack)
        return list(map(range, firsts, np.searchsorted(self.times, ends + slack, side="right")))


def was_float32(clock: NDArray[np.float64]) -> bool:
    """Whether times have fractions, and are all float32 values that were made wider."""
    with np.errstate(over="ignore"):
        return bool((clock % 1).any() and (clock.astype(np.float32) == clock).all())


def repeats(keys: NDArray[Any]) -> NDArray[np.bool_]:
    """Which of the keys an earlier one equals."""
    is_repeat = np.ones(len(keys), bool)
    is_repeat[np.unique(keys, return_index=True)[1]] = False
    return is_repeat


def rounding(clock: NDArray[Any]) -> float:
    """How far apart two spellings of one time may be."""
    return ROUNDING * float(np.diff(clock).min()) if len(clock) > 1 else 0.0
