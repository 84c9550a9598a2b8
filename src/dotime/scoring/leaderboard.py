"""Ranking results on the same data, with paired intervals on their differences."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import polars as pl

from dotime.core.numbers import whole_number
from dotime.errors import UsageError, unknown
from dotime.files import StrPath
from dotime.scoring.metrics import interval
from dotime.scoring.results import Results

# Those that one unit has a value of, which a win rate needs. 1 means that lower is better.
DIRECTIONS = {
    **dict.fromkeys(("rmse", "mae", "relative_rmse"), 1),
    **dict.fromkeys(("response_relative_rmse", "forecast_relative_rmse"), 1),
    **dict.fromkeys(("dir_acc_level", "dir_acc_effect"), -1),
}


def compare(
    *results: Results | StrPath | Iterable[Results | StrPath],
    metric: str | None = None,
    pairwise: bool = False,
    seed: int = 0,
) -> pl.DataFrame:
    """A leaderboard, best first, of results or their saved files, or a dict that names them.

    `difference` is from the best, with a 95% interval from resampling the same units for both.
    `win_rate` is the share of units won, averaged over the other models; a tie is half a win.
    `pairwise=True` gives a row for each pair instead.
    """
    runs, seed = _loaded(results), whole_number("seed", seed)
    _check_comparable(runs)
    tallies = [run.tally() for run in runs]
    shared = [name for name in DIRECTIONS if all(name in tally.formulas for tally in tallies)]
    metric = metric or next(run.headline[0] for run in runs if run.headline[0] in shared)
    if metric not in shared:
        raise unknown("metric", metric, shared)
    if not metric.startswith(("response", "forecast")):  # the same units for every kind of model
        tallies = [run.tally(stages=False) for run in runs]
    names, sign = _distinct([run.model for run in runs]), DIRECTIONS[metric]
    totals = [tally.total()[metric] for tally in tallies]
    draws = [tally.draws(seed)[metric] for tally in tallies]
    losses = [sign * tally.values(tally.sums)[metric] for tally in tallies]
    order = sorted(range(len(runs)), key=lambda i: sign * totals[i])

    def win_rate(i: int, j: int) -> float:
        both = ~np.isnan(losses[i]) & ~np.isnan(losses[j])
        own, other = losses[i][both], losses[j][both]
        return float(np.mean((own < other) + 0.5 * (own == other))) if both.any() else np.nan

    def difference(i: int, j: int) -> dict[str, float]:
        low, high = interval(draws[i] - draws[j])
        return {
            "difference": totals[i] - totals[j],
            "difference_ci_low": low,
            "difference_ci_high": high,
        }

    rows: list[dict[str, Any]]
    if pairwise:
        rows = [
            {"model": names[i], "versus": names[j], "metric": metric}
            | {**difference(i, j), "win_rate": win_rate(i, j)}
            for i, j in combinations(order, 2)
        ]
    else:
        rows = [
            {
                "rank": 1 + sum(sign * total < sign * totals[i] for total in totals),
                "model": names[i],
            }
            | dict(
                zip((metric, "ci_low", "ci_high"), (totals[i], *interval(draws[i])), strict=True)
            )
            | difference(i, order[0])
            | {"win_rate": float(np.mean([win_rate(i, j) for j in order if j != i]))}
            | {"n_failed": runs[i].episodes["error"].count()}
            | {"self_reported": runs[i].run.self_reported}
            for i in order
        ]
    return pl.DataFrame(rows).fill_nan(None)


def _loaded(given: Iterable[Results | StrPath | Iterable[Results | StrPath]]) -> list[Results]:
    runs = []
    for item in given:
        if isinstance(item, Results):
            runs.append(item)
        elif isinstance(item, Mapping):
            for name, results in zip(item, _loaded(item.values()), strict=True):
                runs.append(Results(replace(results.run, model=str(name)), results.rows))
        elif isinstance(item, str | os.PathLike):
            runs.append(Results.load(item))
        else:
            runs += _loaded(item)
    return runs


def _check_comparable(runs: list[Results]) -> None:
    if len(runs) < 2:
        raise UsageError("compare needs two results or more")
    for first, other in combinations((results.run for results in runs), 2):
        if other.fingerprint != first.fingerprint:
            cause = f"data ({first.suite}, {first.fingerprint}; {other.suite}, {other.fingerprint})"
        elif _conflict(first.settings, other.settings):
            cause = f"settings ({first.settings}; {other.settings})"
        elif other.selection != first.selection:
            cause = f"selections of {first.suite}"
        else:
            continue
        raise UsageError(
            f"cannot compare {first.model} and {other.model}: they have different {cause}"
        )


def _conflict(first: dict[str, Any], other: dict[str, Any]) -> bool:
    """A setting that is unknown, as what a self-reported model saw is, fits any other."""
    return any(len({first[key], other[key]} - {None}) > 1 for key in first)


def _distinct(names: list[str]) -> list[str]:
    counts = Counter(names)
    return [f"{name} #{i}" if counts[name] > 1 else name for i, name in enumerate(names, 1)]
