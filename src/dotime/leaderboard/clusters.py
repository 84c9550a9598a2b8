"""This module finds the units that several suites have in common.

Suites may hold the same units or runs, as the variants of dot-Observed-v1 do. Their scores are then
not independent, so such units form one cluster, which the bootstrap resamples as a whole.
"""

import numpy as np
import polars as pl
from polars import col

from dotime.core.ragged import Array
from dotime.leaderboard.entries import SuiteEntries


def common_clusters(suites: list[SuiteEntries]) -> list[Array]:
    """Return an array for each suite with the cluster of each unit, in order of unit name.

    Units are in one cluster if they share a run or a name. Names count because a patient's
    different plans share no run. Unrelated units may happen to share a name, but resampling them
    together does no harm.
    """
    if len(suites) == 1:
        return [np.arange(len(suites[0].runs[0]._unit_names))]
    units = pl.concat(_units_of(suite, number) for number, suite in enumerate(suites))
    # Number the units by name, so that the order of the suites does not matter.
    units = units.with_columns(number=pl.struct("name", "stored").rank("dense") - 1)
    runs = pl.concat(_runs_of(suite, number) for number, suite in enumerate(suites))
    runs = runs.join(units, on=["suite", "name"])
    runs = runs.filter(col("suite").n_unique().over("run") > 1)
    by_run = runs.select("number", other=col("number").min().over("run"))
    # Runs and names may match units differently, and following both would chain all the units
    # together. So a unit that is matched by a run is not also matched by name.
    paired = runs.filter(col("stored").n_unique().over("run") > 1)["number"].implode()
    by_name = units.select("number", other=col("number").min().over("name"))
    links = pl.concat([by_run, by_name.filter(~col("number").is_in(paired))])
    lowest = _connected(len(units), links["number"].to_numpy(), links["other"].to_numpy())
    units = units.with_columns(cluster=pl.Series(lowest, dtype=pl.UInt32).gather(units["number"]))
    return [own["cluster"].to_numpy() for own in units.partition_by("suite")]


def _units_of(suite: SuiteEntries, number: int) -> pl.DataFrame:
    first = suite.runs[0]
    units = first._unit_names.to_frame("name")
    return units.with_columns(suite=number, stored=pl.lit(first.fingerprint))


def _runs_of(suite: SuiteEntries, number: int) -> pl.DataFrame:
    """Return each episode's run digest and unit. Results of earlier releases have no digests."""
    episodes = suite.newest._episodes
    return episodes.select(name="unit", run="run_digest", suite=number).drop_nulls("run")


def _connected(size: int, first: Array, second: Array) -> Array:
    """Label each node below `size` with the lowest node in its connected component.

    There is an edge from each `first[i]` to `second[i]`.
    """
    lowest = np.arange(size)
    while not np.array_equal(lowest[first], lowest[second]):
        one, other = lowest[first], lowest[second]
        np.minimum.at(lowest, np.maximum(one, other), np.minimum(one, other))
        while not np.array_equal(lowest, lowest[lowest]):
            lowest = lowest[lowest]
    return lowest
