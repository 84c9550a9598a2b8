"""The one frame that models are ranked from: sums by cell, suite, model, seed and unit.

Suites may hold the same units or runs, as the variants of dot-Observed-v1 do. Such units form one
cluster, which is resampled whole.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import polars as pl
from polars import col

from dotime.core.ragged import Array
from dotime.errors import UsageError
from dotime.leaderboard.entries import SuiteEntries, incomparable
from dotime.scoring.metrics import Metric, ScoredRows, Values
from dotime.scoring.results import Results
from dotime.scoring.results_file import SCORE_AGAIN
from dotime.scoring.sums import Key, Tables


class SignedError(Metric):
    """Two models with the same loss and signed error on every unit gave the same predictions."""

    label, sign = "signed error", 0

    def terms(self, rows: ScoredRows) -> list[Values]:
        errors = self.arm.errors(rows)
        return [errors, 1, abs(errors)]


def sums_by_unit(
    suites: list[SuiteEntries], keys: Sequence[Key]
) -> tuple[list[pl.Series], pl.DataFrame]:
    """The keys' values in each cell of a breakdown, and the frame.

    Its `cell`, `suite`, `seed`, `unit` and `cluster` are numbers from 0. A null `model` is the
    baseline Mean, entered or not. In a cell of a suite, all runs have their units in one order.
    """
    runs = [run for suite in suites for run in suite.runs]
    models = pl.Enum(list(dict.fromkeys(run.model for run in runs)))
    seeds = sorted({run.run.seed for run in runs})
    cells_by_suite, frames = [], []
    for suite in suites:
        cells, frame = _suite_sums(suite, keys, models, seeds)
        cells_by_suite.append(cells)
        frames.append(frame)
    key_columns, cell_numbers = _common_cells(cells_by_suite)
    clusters = _common_clusters(suites)
    renumbered = [
        frame.with_columns(
            suite=pl.lit(number, pl.UInt32),
            cell=cell_numbers[number].gather(frame["cell"]),
            cluster=clusters[number].gather(frame["unit"]),
        )
        for number, frame in enumerate(frames)
    ]
    return key_columns, pl.concat(renumbered)


def _suite_sums(
    suite: SuiteEntries, keys: Sequence[Key], models: pl.Enum, seeds: list[int]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """With the suite's own numbers for its cells and its units."""
    entered: list[tuple[Results, Tables, str | None]] = [
        (run, run._tables, run.model) for run in suite.runs
    ]
    mean = suite.newest._tables.of_mean()
    if mean is not None and not suite.metric.stage:
        entered.append((suite.newest, mean, None))
    first = suite.runs[0]
    frames: list[pl.DataFrame] = []
    for run, tables, model in entered:
        cells, rows = _run_sums(run, tables, suite.metric, keys)
        places = rows.select("cell", "unit", "n")
        if not frames:
            first_cells, first_places = cells, places
            units = tables.unit_names.search_sorted(rows["unit"])
        elif places["n"].sum() != first_places["n"].sum():
            raise incomparable(first, run, f"scored queries; {SCORE_AGAIN}")
        elif not cells.equals(first_cells) or not places.equals(first_places):
            differing = f"values of {', '.join(cells.columns)}" if keys else "units"
            raise incomparable(first, run, f"{differing}, so their scores cannot be paired")
        labelled = rows.drop("n").with_columns(
            col("cell", "n_episodes", "n_failed").cast(pl.UInt32),
            unit=units,
            model=pl.lit(model, models),
            seed=pl.lit(seeds.index(run.run.seed), pl.UInt32),
        )
        frames.append(labelled)
    return first_cells, pl.concat(frames)


def _run_sums(
    run: Results, tables: Tables, metric: Metric, keys: Sequence[Key]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    try:
        cells, rows = tables.unit_table(metric, keys)
    except UsageError as error:
        raise UsageError(f"{run.model} on {run.run.suite}: {error}") from None
    signed = SignedError(metric.arm, metric.stage)
    _, sums = tables.sums([signed], keys)
    errors, _, sizes = sums.sums[signed.name]
    return cells, rows.with_columns(signed_error=errors, absolute_error=sizes)


def _common_cells(cells_by_suite: list[pl.DataFrame]) -> tuple[list[pl.Series], list[pl.Series]]:
    """The cells of all the suites, in order, and the place among them of each suite's cells."""
    names = cells_by_suite[0].columns
    if not names:
        return [], [pl.Series([0], dtype=pl.UInt32)] * len(cells_by_suite)
    # Polars would read a name such as "*" as a pattern, so the keys go by number.
    numbers = [str(number) for number in range(len(names))]
    parts = [pl.DataFrame(dict(zip(numbers, cells, strict=True))) for cells in cells_by_suite]
    try:
        stacked = pl.concat(parts, how="vertical_relaxed").with_row_index("row")
    except pl.exceptions.PolarsError:
        raise UsageError(f"{', '.join(names)} has another type in each suite") from None
    common = stacked.group_by(numbers).agg("row").sort(numbers, nulls_last=True)
    places = common.select("row").with_row_index("cell").explode("row").sort("row")["cell"]
    key_columns = [common[number].alias(name) for number, name in zip(numbers, names, strict=True)]
    starts = np.cumsum([0, *map(len, cells_by_suite)]).tolist()
    return key_columns, [places[start:end] for start, end in pairwise(starts)]


def _common_clusters(suites: list[SuiteEntries]) -> list[pl.Series]:
    """For each suite, the cluster of each of its units, in order of their names.

    Units are in one cluster if they have a run or a name in common, since the plans of one patient
    share no run. A name may pair strangers, but resampling them together does no harm.
    """
    if len(suites) == 1:
        n_units = len(suites[0].runs[0]._tables.unit_names)
        return [pl.int_range(n_units, dtype=pl.UInt32, eager=True)]
    units = pl.concat(_units_of(suite, number) for number, suite in enumerate(suites))
    # Numbered by name, so that the order in which suites were given changes nothing.
    units = units.with_columns(number=pl.struct("name", "stored").rank("dense") - 1)
    runs = pl.concat(_runs_of(suite, number) for number, suite in enumerate(suites))
    runs = runs.join(units, on=["suite", "name"])
    runs = runs.filter(col("suite").n_unique().over("run") > 1)
    by_run = runs.select("number", other=col("number").min().over("run"))
    # Runs may pair units otherwise than their names do. Following both would chain them all.
    paired = runs.filter(col("stored").n_unique().over("run") > 1)["number"].implode()
    by_name = units.select("number", other=col("number").min().over("name"))
    links = pl.concat([by_run, by_name.filter(~col("number").is_in(paired))])
    lowest = _connected(len(units), links["number"].to_numpy(), links["other"].to_numpy())
    units = units.with_columns(cluster=pl.Series(lowest, dtype=pl.UInt32).gather(units["number"]))
    return [own["cluster"] for own in units.partition_by("suite")]


def _units_of(suite: SuiteEntries, number: int) -> pl.DataFrame:
    tables = suite.runs[0]._tables
    units = tables.unit_names.to_frame("name")
    return units.with_columns(suite=number, stored=pl.lit(tables.record.fingerprint))


def _runs_of(suite: SuiteEntries, number: int) -> pl.DataFrame:
    """The digest of each episode's run, with its unit. Results of earlier releases have none."""
    episodes = suite.newest._tables.episodes
    digest = col("run_digest") if "run_digest" in episodes else pl.lit(None, pl.UInt64)
    return episodes.select(name="unit", run=digest, suite=number).drop_nulls("run")


def _connected(size: int, first: Array, second: Array) -> Array:
    """For each number under `size`, the lowest that the links from first to second lead to."""
    lowest = np.arange(size)
    while not np.array_equal(lowest[first], lowest[second]):
        one, other = lowest[first], lowest[second]
        np.minimum.at(lowest, np.maximum(one, other), np.minimum(one, other))
        while not np.array_equal(lowest, lowest[lowest]):
            lowest = lowest[lowest]
    return lowest
