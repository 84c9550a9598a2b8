"""The `results` view: the rows of some runs, labelled so that they join the other views.

This module imports nothing that scores. It needs only a run's table and a few facts about it.
"""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

import polars as pl
from polars import col

from dotime.errors import UsageError
from dotime.format.results_table import (
    FORMAT_VERSION,
    open_results,
    results_files,
    with_attributes,
)
from dotime.views.selection import Selection


class Scored(Protocol):
    """What this module reads of `dotime.Results`."""

    @property
    def run(self) -> Any: ...
    @property
    def queries(self) -> pl.DataFrame: ...


GivenResults: TypeAlias = (
    "Scored | str | os.PathLike[str] | Iterable[GivenResults] | Mapping[str, GivenResults]"
)


class Run(NamedTuple):
    suite: str  # name@version
    fingerprint: str  # of the suite's shards
    rows: pl.DataFrame


def runs_of(given: GivenResults) -> list[Run]:
    runs = _runs(given)
    if not runs:
        raise UsageError("results is empty; give at least one run")
    return runs


def _runs(given: Any) -> list[Run]:
    if isinstance(given, str | os.PathLike):
        return [_read(file) for file in results_files(Path(given).expanduser())]
    if hasattr(type(given), "queries") and hasattr(given, "run"):
        return [Run(given.run.suite, given.run.fingerprint, given.queries)]
    if isinstance(given, Mapping):
        return [
            run._replace(rows=run.rows.with_columns(model=pl.lit(str(name))))
            for name, own in given.items()
            for run in runs_of(own)
        ]
    if not isinstance(given, Iterable) or hasattr(given, "columns"):
        raise UsageError(
            f"results takes what evaluate or score returned, or the files or folders that they "
            f"were saved in, not {type(given).__name__}; give a frame of your own with tables="
        )
    return [run for item in given for run in _runs(item)]


def _read(path: Path) -> Run:
    file, record, version = open_results(path)
    if version < FORMAT_VERSION:
        raise UsageError(
            f"{path}: an earlier release saved these results, and their new columns must be "
            "computed first. Pass dotime.Results.load(path) in place of the path"
        )
    # An episode that has no query is saved as a row with no `query`.
    rows = pl.DataFrame(file.read()).filter(col("query").is_not_null())
    return Run(record["suite"], record["fingerprint"], with_attributes(rows))


def results_view(runs: Sequence[Run], sources: Sequence[Selection]) -> pl.DataFrame:
    """Concatenate the runs' rows. A column that a run lacks is null in its rows."""
    versions = Counter(suite.rpartition("@")[0] for suite in {run.suite for run in runs})
    parts = []
    for run in runs:
        name = run.suite.rpartition("@")[0]
        label = _label(run, run.suite if versions[name] > 1 else name, sources)
        parts.append(run.rows.with_columns(suite=label))
    _refuse_repeats(parts)
    return pl.concat(parts, how="diagonal_relaxed")


def _label(run: Run, own_label: str, sources: Sequence[Selection]) -> pl.Expr:
    """Find the label that the run's suite has in the other views, by matching its fingerprint."""
    same = [source for source in sources if source.stored.fingerprint == run.fingerprint]
    if len(same) == 1:
        return pl.lit(same[0].label)
    if not same and any(source.label == own_label for source in sources):
        if all(str(source.stored) != run.suite for source in sources):
            return pl.lit(run.suite)  # another version, whose episodes must not join these
        raise UsageError(
            f"these results were scored on different data from this {run.suite}, so their "
            "episode numbers may mean other episodes. Pass the suite that was scored. A saved "
            "copy does not count, since saving numbers the episodes afresh"
        )
    label = pl.lit(own_label)
    for source in reversed(same):  # selections of one suite, such as a training and a test set
        is_selected = col("episode").is_in(pl.Series(source.episodes, dtype=pl.Int64).implode())
        label = pl.when(is_selected).then(pl.lit(source.label)).otherwise(label)
    return label


def _refuse_repeats(parts: list[pl.DataFrame]) -> None:
    """Refuse runs with the same suite, model and seed, which SQL would silently average."""
    keys = pl.concat(rows.select("suite", "model", "seed", "episode").unique() for rows in parts)
    repeated = keys.filter(keys.is_duplicated())
    if len(repeated):
        suite, model, seed, *_ = repeated.row(0)
        raise UsageError(
            f"two of these results are of {model} on {suite} with seed {seed}, so their rows "
            "cannot be told apart. Leave one out, or name them: results={'a': ..., 'b': ...}"
        )
