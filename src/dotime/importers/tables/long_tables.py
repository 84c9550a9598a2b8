"""Reading a set of long tables an episode at a time, whatever the order of their rows."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import polars as pl
from polars import col

from dotime.core.episode import Episode
from dotime.errors import first_few
from dotime.importers.tables.assembly import assemble
from dotime.importers.tables.attributes import ALONE, ATTRIBUTES
from dotime.importers.tables.chunks import read_chunks
from dotime.importers.tables.clock import on_one_clock
from dotime.importers.tables.parts import Part
from dotime.importers.tables.spreadsheet import LINE
from dotime.importers.tables.table import CLOCK_COLUMNS, Table, read_table, stack, with_regimes
from dotime.progress import progress

CHUNK_ROWS = 4_000_000  # of observations in memory at once


def read_episodes(
    observations: Sequence[Any], interventions: Any, queries: Any, episodes: Any
) -> Iterator[Episode]:
    tables = _open(observations, interventions, queries, episodes)
    values = tables["observations"]
    sizes = dict(values.collect(values.rows.group_by("episode").len()).iter_rows())
    labels = values.collect(values.rows.select(col("var").unique()))["var"].to_list()
    if not sizes:
        raise values.fault("has no rows")
    for key, seen in (("episode", sizes), ("var", labels)):
        if None in seen:
            raise values.fault(f"a row has no {key}", values.first(col(key).is_null()))
    for table in tables.values():
        _check_keys(table, {str(key) for key in sizes})
    _check_spellings(values, labels)
    ids, variables = _in_order(list(sizes)), [str(label) for label in _in_order(labels)]
    # Keys that only count from 0 are positions. Any others are names, and are kept.
    named = [str(key) for key in ids] != _counting(len(ids))
    var_names = None if variables == _counting(len(variables)) else variables
    chunks = list(_chunks(ids, sizes))
    chunk_of = {key: number for number, chunk in enumerate(chunks) for key in chunk}
    readers = {role: read_chunks(table, chunk_of) for role, table in tables.items()}
    with progress("Converting", len(ids), "episodes") as advance:
        for chunk in chunks:
            parts = {role: next(reader) for role, reader in readers.items()}
            for key in chunk:
                found = {
                    role: Part(tables[role], key, rows.pop(key, None))
                    for role, rows in parts.items()
                }
                yield assemble(found, key if named else None, var_names)
                advance(1)


def _open(
    observations: Sequence[Any], interventions: Any, queries: Any, episodes: Any
) -> dict[str, Table]:
    keys = ("episode", "var")
    columns = (*keys, "time", "value", "regime")
    files = [
        with_regimes(read_table(one, "observations", columns, numbers=columns[2:4], labels=keys))
        for one in observations
    ]
    for file in files:
        _check_one_suite(file)
    files = [replace(file, rows=file.rows.select(*columns, LINE)) for file in files]
    numbers = (*CLOCK_COLUMNS, "step", "value")
    labels = (*keys, "type")
    timed = {
        "interventions": read_table(
            interventions, "interventions", keys, numbers=numbers, labels=labels
        )
    }
    if queries is not None:
        asked = ("time", "step", "query", "y_true", "y_obs")
        table = read_table(queries, "queries", keys, numbers=asked, labels=keys)
        timed["queries"] = replace(table, rows=table.rows.drop("start", "end", strict=False))
    clocked = on_one_clock(files, list(timed.values()))
    tables = {
        "observations": stack(clocked[: len(files)], columns),
        **dict(zip(timed, clocked[len(files) :], strict=True)),
    }
    if episodes is not None:
        table = read_table(episodes, "episodes", ["episode"], labels=ATTRIBUTES)
        alone = col("unit").is_unique() if "unit" in table.columns else pl.lit(True)
        tables["episodes"] = replace(table, rows=table.rows.with_columns(alone.alias(ALONE)))
    return tables


def _check_one_suite(table: Table) -> None:
    if "suite" in table.columns:
        suites = table.collect(table.rows.select(col("suite").unique().sort()))["suite"].to_list()
        if len(suites) > 1:
            raise table.fault(f"mixes the suites {first_few(suites)}, whose episode keys overlap")


def _check_keys(table: Table, known: set[str]) -> None:
    keys = table.collect(table.rows.select(col("episode").unique()))["episode"]
    if keys.has_nulls():
        raise table.fault("a row has no episode", table.first(col("episode").is_null()))
    if strays := sorted({str(key) for key in keys} - known):
        row = table.first(col("episode").cast(pl.String) == strays[0])
        raise table.fault(f"episode {first_few(list(map(repr, strays)))} has no observations", row)


def _check_spellings(table: Table, labels: list[Any]) -> None:
    """`x` and `X` are two variables if they share a cell somewhere. If not, one may be a slip."""
    spellings: dict[str, list[Any]] = {}
    for label in sorted(labels):
        folded = unicodedata.normalize("NFKC", str(label)).casefold().strip(" .")
        spellings.setdefault(folded, []).append(label)
    for alike in (group for group in spellings.values() if len(group) > 1):
        rows = table.rows.filter(col("var").is_in(alike))
        cells = rows.group_by("episode", "time", "regime")
        if table.collect(cells.len().select(col("len").max())).item() == 1:
            raise table.fault(
                f"the variables {alike[0]!r} and {alike[1]!r} never occur at one time, so they may "
                "be one; spell them alike, or more differently",
                table.collect(rows.sort(pl.len().over("var"), maintain_order=True).head(1)),
            )


def _counting(n: int) -> list[str]:
    return [str(number) for number in range(n)]


def _in_order(labels: list[Any]) -> list[Any]:
    """By number if all are integers, as a CSV's are in text, and otherwise as text."""
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,18}", str(label)) for label in labels):
        return sorted(labels, key=int)
    return sorted(labels)


def _chunks(ids: list[Any], sizes: dict[Any, int]) -> Iterator[list[str]]:
    chunk, rows = [], 0
    for key in ids:
        chunk.append(str(key))
        if (rows := rows + sizes[key]) >= CHUNK_ROWS:
            yield chunk
            chunk, rows = [], 0
    if chunk:
        yield chunk
