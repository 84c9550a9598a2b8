"""Refuses typos in observations that would split one episode or variable in two."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from itertools import combinations

import polars as pl
from polars import col

from dotime.tables.table import EPISODE, Table

MOST_WORDS = 20  # Only this many words of an id are searched for another id.


def check_spellings(tables: list[Table], variables: Collection[str]) -> None:
    """Refuse similar names in long tables, such as `x` and `X`, unless they occur at one time."""
    spellings = defaultdict(list)
    for name in sorted(variables):
        spellings[unicodedata.normalize("NFKC", name).casefold().strip(" .")].append(name)
    for alike in spellings.values():
        if len(alike) > 1:
            _check_alike(tables, alike)


def _check_alike(tables: list[Table], alike: list[str]) -> None:
    var = col("var").cast(pl.String)
    keys = [EPISODE, col("time"), col("regime"), col("plan")]
    rows = pl.concat(table.rows.filter(var.is_in(alike)).select(*keys, var) for table in tables)
    if tables[0].collect(rows.group_by(keys).len().select(col("len").max())).item() > 1:
        return
    rarest = tables[0].collect(rows.group_by("var").len().sort("len", "var"))["var"][0]
    cause = (
        f"the variables {alike[0]!r} and {alike[1]!r} never occur at the same time, "
        "so one may be a typo for the other"
    )
    _refuse_first(
        tables, var == rarest, f"{cause}; correct it, or give them clearly different names"
    )


def check_lone_ids(runs: pl.DataFrame, tables: list[Table]) -> None:
    """Refuse an episode with a single row whose id looks like a typo for another id.

    It would otherwise pass for an episode that was never treated. `runs` has the columns `episode`
    and `rows`, a count, and may list an episode several times.
    """
    sizes = runs.group_by("episode").agg(col("rows").sum()).sort("episode")
    lone, usual = (sizes.filter(own)["episode"] for own in (col("rows") == 1, col("rows") > 2))
    if not 0 < len(lone) <= len(usual):
        return
    by_words = {_words(name): name for name in usual}
    for name in lone:
        words = _words(name)[:MOST_WORDS]
        phrases = (words[first:end] for first, end in combinations(range(len(words) + 1), 2))
        for other in filter(None, map(by_words.get, phrases)):
            cause = f"episode {name!r} has one row, and may be a typo for {other!r}"
            _refuse_first(tables, EPISODE.eq(name), f"{cause}; correct it, or drop the row")


def _words(name: str) -> tuple[str, ...]:
    """Split an id into words. A number keeps its sign and decimals, so 1.5 differs from 1."""
    return tuple(re.findall(r"-?\d[\w.]*|\w+", unicodedata.normalize("NFKC", name).casefold()))


def _refuse_first(tables: list[Table], is_bad: pl.Expr, cause: str) -> None:
    for table in tables:
        row = table.first(is_bad)
        if len(row):
            raise table.fault(cause, row)
