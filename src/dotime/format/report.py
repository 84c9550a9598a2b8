"""Check tables against their contracts, and collect the failures in a Report."""

import threading
from bisect import bisect_right
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from dotime.core.notebook import html_table
from dotime.errors import first_few

if TYPE_CHECKING:
    import numpy as np
    import pandera.polars as pa
    import polars as pl
    from numpy.typing import NDArray

    Contract = type[pa.DataFrameModel]

FIRST_EPISODES = 5
_lock = threading.Lock()  # This guards reports, and pandera, whose registries are not thread-safe.


@dataclass
class Failure:
    table: str  # "release" for the stored rows, "index", or a view's name
    rule: str
    count: int  # the number of failing rows
    episodes: list[int]  # the first few, if the rows say which episode they belong to
    file: str  # the file that has the first failing episode

    def __str__(self) -> str:
        where = f", first in episode {first_few(self.episodes)}" if self.episodes else ""
        return (
            f"{self.file}: {self.table} rule {self.rule} fails for {self.count:,} "
            f"row{'s' * (self.count != 1)}{where}"
        )


@dataclass(repr=False)
class Report:
    """The result of `validate`. It is true if every rule held, and prints as a summary.

    Attributes:
        suite: What was checked: a suite as name@version, an export's path, or "the frame".
        shards: The files that were checked.
        starts: The id of the first episode in each of those files.
        rows_checked: The number of rows checked in each table. "release" is the stored episodes,
            "index" is the summary that dotime decoded from them, and any other key is a view.
        failures: Each rule that failed, with its `table`, `rule`, `count`, first `episodes` and
            their `file`.

    Example:
        >>> report = dotime.validate("demo")
        >>> report.ok, report.rows_checked["release"]
        (True, 200)
    """

    suite: str
    shards: Sequence[Path | str]
    starts: Sequence[int]
    rows_checked: dict[str, int] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether every rule held."""
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            return f"{self.suite}: valid ({sum(self.rows_checked.values()):,} rows checked)"
        return "\n".join([f"{self.suite}: not valid", *map(str, self.failures)])

    def _repr_html_(self) -> str:
        checked = [(table, f"{count:,}") for table, count in self.rows_checked.items()]
        if self.ok:
            return html_table(f"{self.suite}: valid", checked, ["table", "rows checked"])
        rows = [
            (one.table, one.rule, f"{one.count:,}", first_few(one.episodes), one.file)
            for one in self.failures
        ]
        headers = ["table", "rule", "failing rows", "first episodes", "file"]
        return html_table(f"{self.suite}: not valid", rows, headers)

    def add(self, table: str, rule: str, episodes: "NDArray[np.int64]") -> None:
        """For dotime's own use: count one failure for each entry of `episodes`."""
        if len(episodes):
            self._count(table, rule, len(episodes), sorted(set(episodes.tolist())))

    def _add_rows(self, table: str, rule: str, rows: "pl.DataFrame") -> None:
        """Count a failure for each row. In a user's frame, `episode` may be missing or wrong."""
        episodes = rows.get_column("episode", default=None)
        first = []
        if episodes is not None and episodes.dtype.is_integer():
            first = episodes.drop_nulls().unique().sort().head(FIRST_EPISODES).to_list()
        self._count(table, rule, len(rows), first)

    def _count(self, table: str, rule: str, count: int, episodes: list[int]) -> None:
        with _lock:
            known = [one for one in self.failures if (one.table, one.rule) == (table, rule)]
            failure = known[0] if known else Failure(table, rule, 0, [], "")
            failure.count += count
            failure.episodes = sorted({*failure.episodes, *episodes})[:FIRST_EPISODES]
            first = failure.episodes[0] if failure.episodes else 0
            failure.file = str(self.shards[bisect_right(self.starts, max(first, 0)) - 1])
            if not known:
                self.failures.append(failure)
            # Shards are checked in parallel, so sort to make the order reproducible.
            self.failures.sort(key=lambda one: one.episodes[:1])

    def check(self, table: str, contract: "Contract", rows: "pl.DataFrame") -> None:
        """For dotime's own use: check `rows` against a contract, and record the failures."""
        unusable = set()
        for name, column in contract.to_schema().columns.items():
            expected, found = column.dtype.type, rows.schema.get(name)
            if found != expected:
                unusable.add(name)
                rule = "exists" if found is None else f"has_type({expected}, not {found})"
                self._count(table, f"{name} {rule}", len(rows), [])
        self.check_columns(table, contract, rows, unusable)
        self.check_rules(table, contract, rows, unusable)

    def check_rules(
        self, table: str, contract: "Contract", rows: "pl.DataFrame", skip: Set[str] = frozenset()
    ) -> None:
        """For dotime's own use: check the rules that look inside lists and across columns."""
        from dotime.format.contracts import rules_of

        for holds in rows.select(rules_of(contract, without=skip)):
            if not holds.all():
                self._add_rows(table, holds.name, rows.filter(~holds))

    def check_columns(
        self, table: str, contract: "Contract", rows: "pl.DataFrame", skip: Set[str] = frozenset()
    ) -> None:
        """For dotime's own use: check each column's type, nulls and range."""
        from pandera.errors import SchemaErrors
        from pandera.polars import DataFrameSchema

        try:
            with _lock:
                self.rows_checked[table] = self.rows_checked.get(table, 0) + len(rows)
                columns = contract.to_schema().columns
                kept = {name: column for name, column in columns.items() if name not in skip}
                # `rows` is not lazy, since pandera checks only the types of a LazyFrame.
                DataFrameSchema(kept).validate(rows, lazy=True)
        except SchemaErrors as errors:
            for error in errors.schema_errors:
                rule = getattr(error.check, "error", None) or getattr(error.check, "name", None)
                words = filter(None, [error.schema.name, str(rule or error.check)])
                failing = rows
                if error.check_output is not None:
                    failing = rows.filter(~error.check_output.lazy().collect().to_series())
                self._add_rows(table, " ".join(words), failing)
