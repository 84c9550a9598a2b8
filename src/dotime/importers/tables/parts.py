"""The rows that the long tables have for one episode, and where they fall in its arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dotime.errors import DataError
from dotime.importers.tables.table import Table


@dataclass(frozen=True)
class Part:
    """The rows that one table has for one episode."""

    table: Table
    key: str
    rows: pl.DataFrame | None

    def fault(self, cause: object) -> DataError:
        return self.table.fault(f"episode {self.key!r}: {cause}")

    def numbers(self, column: str) -> NDArray[Any] | None:
        """The column with NaN for nulls, or None if it has no value here."""
        if self.rows is None or column not in self.rows or self.rows[column].is_null().all():
            return None
        return self.rows[column].to_numpy()


@dataclass(frozen=True)
class Grid:
    times: NDArray[np.float64]
    labels: list[str]  # of the variables, as the tables spell them

    def columns(self, part: Part, rows: pl.DataFrame) -> NDArray[np.int64]:
        var = rows["var"].cast(pl.String)
        found = var.cast(pl.Enum(self.labels), strict=False)
        if found.has_nulls():
            raise part.fault(f"has no variable {var.filter(found.is_null())[0]!r}")
        return found.to_physical().to_numpy().astype(np.int64)

    def steps(self, part: Part) -> NDArray[np.int64]:
        for column, clock in (("time", self.times), ("step", np.arange(len(self.times)))):
            if (wanted := part.numbers(column)) is not None:
                steps: NDArray[Any] = np.searchsorted(clock, wanted - rounding(clock)).clip(
                    max=len(clock) - 1
                )
                if (off := ~(np.abs(clock[steps] - wanted) <= rounding(clock))).any():
                    raise part.fault(f"has no observations at {column} {wanted[off][0]}")
                return steps.astype(np.int64)
        raise part.fault("needs a time or a step in each row")

    def windows(self, starts: NDArray[Any], ends: NDArray[Any]) -> list[range]:
        slack = rounding(self.times)
        firsts = np.searchsorted(self.times, starts - slack)
        return list(map(range, firsts, np.searchsorted(self.times, ends + slack, side="right")))


def rounding(clock: NDArray[Any]) -> float:
    """How far apart two spellings of one time may be."""
    return 1e-4 * float(np.diff(clock).min()) if len(clock) > 1 else 0.0
