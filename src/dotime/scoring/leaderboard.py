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
from dotime.scoring.results import Results
from dotime.scoring.unit_sums import UnitSums, interval

# A model that failed on more of the episodes has no rank: its score is largely the baseline's.
MAX_FAILED_SHARE = 0.1


def compare(
    *results: Results | StrPath | Iterable[Results | StrPath],
    metric: str | None = None,
    pairwise: bool = False,
    seed: int = 0,
) -> pl.DataFrame:
    """Rank results on the same data, best first.

    Args:
        *results: Results or their saved files, lists of them, or a dict that names them.
        metric: What to rank by. By default the suite's default metric, or `rmse` if some of the
            results were saved before that one existed.
        pairwise: Give a row for each pair of models instead.
        seed: Seeds the bootstrap.

    Returns:
        A row a model, with the metric and its 95% interval. `difference` is from the best, with an
        interval from resampling the same units for both. `win_rate` is the share of units won,
        averaged over the other models; a tie is half a win, and a failure a loss. A model that
        failed on over a tenth of the episodes has no rank, and comes last.

    Raises:
        UsageError: The results differ in data, queries, selection, settings or baseline, or one of
            them lacks the metric.

    Example:
        >>> board = dotime.compare(dotime.evaluate(name, "demo") for name in ("Zero", "Mean"))
        >>> board.columns[:3]
        ['rank', 'model', 'scaled_mae']
    """
    runs, seed = _loaded(results), whole_number("seed", seed)
    _check_comparable(runs)
    metric = _ranking_metric(runs, metric)
    sums = [_sums_for(run, metric) for run in runs]
    names, sign = _distinct([run.model for run in runs]), sums[0].metrics[metric].sign
    totals = [own.total(metric) for own in sums]
    draws = [own.draws(seed)[metric] for own in sums]
    losses = [np.where(own.has_failure, np.inf, sign * own.by_unit(metric)) for own in sums]
    failed = [run._episodes["error"].count() for run in runs]
    ranked = [i for i, run in enumerate(runs) if failed[i] <= MAX_FAILED_SHARE * len(run._episodes)]
    order = sorted(range(len(runs)), key=lambda i: (i not in ranked, sign * totals[i]))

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

    def rank(i: int) -> int | None:
        return 1 + sum(sign * totals[j] < sign * totals[i] for j in ranked) if i in ranked else None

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
                "rank": rank(i),
                "model": names[i],
            }
            | dict(
                zip((metric, "ci_low", "ci_high"), (totals[i], *interval(draws[i])), strict=True)
            )
            | difference(i, order[0])
            | {"win_rate": float(np.mean([win_rate(i, j) for j in order if j != i]))}
            | {"n_failed": failed[i]}
            | {"self_reported": runs[i].run.self_reported, "in_sample": runs[i].run.in_sample}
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
                runs.append(replace(results, run=replace(results.run, model=str(name))))
        elif isinstance(item, str | os.PathLike):
            runs.append(Results.load(item))
        else:
            runs += _loaded(item)
    return runs


def _check_comparable(runs: list[Results]) -> None:
    if len(runs) < 2:
        raise UsageError("compare needs two results or more")
    for pair in combinations(runs, 2):
        first, other = (results.run for results in pair)
        if other.fingerprint != first.fingerprint and not _is_rewritten(*pair):
            cause = f"data ({first.suite}, {first.fingerprint}; {other.suite}, {other.fingerprint})"
        elif _conflict(first.settings, other.settings):
            cause = f"settings ({first.settings}; {other.settings})"
        elif other.queries != first.queries:
            cause = f"queries of {first.suite}"
        elif other.selection != first.selection:
            cause = f"selections of {first.suite}"
        else:
            continue
        raise UsageError(
            f"cannot compare {first.model} and {other.model}: they have different {cause}"
        )


def _is_rewritten(first: Results, other: Results) -> bool:
    """Whether two releases made one suite, such as a converted archive, in different bytes."""
    truths = ["episode", "query", "var", "step", "time", "y_true", "y_obs"]
    labels = ["episode", "name", "unit", "n_vars", "length", "onset_step"]
    return (
        first.run.version != other.run.version
        and first.run.suite == other.run.suite
        and first._queries[truths].equals(other._queries[truths])
        and first._episodes[labels].equals(other._episodes[labels])
    )


def _ranking_metric(runs: list[Results], asked: str | None) -> str:
    first, *others = (run._pooled_sums.metrics for run in runs)
    shared = [name for name in first if first[name].sign and all(name in own for own in others)]
    name = asked or (runs[0].default_metric if runs[0].default_metric in shared else "rmse")
    if name not in shared:
        raise unknown("metric", name, shared)
    for one, other in combinations(runs, 2):
        if name.endswith("relative_rmse") and one.run.baseline != other.run.baseline:
            cause = f"baselines ({one.run.baseline}; {other.run.baseline})"
        elif name.endswith("pinball") and one.run.levels != other.run.levels:
            cause = f"quantile levels ({list(one.run.levels)}; {list(other.run.levels)})"
        else:
            continue
        raise UsageError(
            f"cannot compare {one.model} and {other.model} on {name}: they have different "
            f"{cause}; score them again, or choose another metric"
        )
    return name


def _sums_for(results: Results, metric: str) -> UnitSums:
    """Stage errors can add units, which must not count for a metric that other models have too."""
    is_of_queries = results._stages and metric.partition("_")[0] not in results._stages
    return results._sums([]) if is_of_queries else results._pooled_sums


def _conflict(first: dict[str, Any], other: dict[str, Any]) -> bool:
    """A setting that is unknown, as what a self-reported model saw is, fits any other."""
    return any(len({first[key], other[key]} - {None}) > 1 for key in first)


def _distinct(names: list[str]) -> list[str]:
    counts = Counter(names)
    return [f"{name} #{i}" if counts[name] > 1 else name for i, name in enumerate(names, 1)]
