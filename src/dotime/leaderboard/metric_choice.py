"""This module chooses a leaderboard's metrics, and checks that all the results have them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations

from dotime.errors import NotFoundError, UsageError, unknown
from dotime.leaderboard.entries import SuiteEntries, incomparable
from dotime.leaderboard.same_data import has_same_scales
from dotime.scoring.custom_metrics import MetricLike, asked_metrics
from dotime.scoring.metrics import EFFECT_SKILL, Metric, known_metric
from dotime.scoring.results import Results
from dotime.scoring.results_file import SCORE_AGAIN


@dataclass(frozen=True)
class BoardMetric:
    """A score of the leaderboard, and the metric that it is made from on each suite."""

    name: str  # the name of its column
    by_suite: list[Metric | None]  # None where a suite has no effects to score
    is_skill: bool  # whether it is an error over several suites, shown relative to Mean's
    is_optional: bool = False  # whether it was added unasked, and is dropped if unavailable


def board_metrics(
    suites: list[SuiteEntries], given: MetricLike | Sequence[MetricLike] | None
) -> list[BoardMetric]:
    """Return the metrics to show, starting with the one that ranks the models.

    `effect_skill` is added at the end if every result has it.
    """
    first, *others = [None] if given is None else asked_metrics(given)
    chosen = [_board_metric(suites, first, ranks=True)]
    chosen += [_board_metric(suites, asked, ranks=False) for asked in others]
    if all(metric.name != EFFECT_SKILL.name for metric in chosen):
        with suppress(NotFoundError, UsageError):
            effects = _board_metric(suites, EFFECT_SKILL.name, ranks=False)
            chosen.append(replace(effects, is_optional=True))
    return chosen


def _board_metric(
    suites: list[SuiteEntries], asked: str | Metric | None, *, ranks: bool
) -> BoardMetric:
    known = known_metric(asked) if isinstance(asked, str) else None
    is_of_effects = known is not None and known.is_of_effects
    is_skill = len(suites) > 1 and not is_of_effects
    has_it = [any(asked in run._metrics for run in suite.runs) for suite in suites]
    by_suite: list[Metric | None] = []
    for suite, is_present in zip(suites, has_it, strict=True):
        if is_of_effects and any(has_it) and not is_present:
            by_suite.append(None)
            continue
        metric = asked or _default_metric(suite, is_skill)
        if isinstance(metric, str):
            metric = _shared_metric(suite, metric, ranks)
        if metric.is_scaled:
            _check_scales(suite)
        if is_skill:
            _check_skill(suite, metric)
        by_suite.append(metric)
    name = next(metric.name for metric in by_suite if metric)
    if is_skill:
        name = "skill" if ranks else f"{name}_skill"
    return BoardMetric(name, by_suite, is_skill)


def _default_metric(suite: SuiteEntries, is_skill: bool) -> str:
    runs, defaults = suite.runs, {run.default_metric for run in suite.runs}
    if len(defaults) == 1:
        return defaults.pop()
    if {"scaled_mae", "scaled_rmse"} <= defaults:
        raise _earlier_scale(next(run for run in runs if run.default_metric == "scaled_mae"))
    if is_skill:
        old = next(run for run in runs if run.run.scale is None)
        raise UsageError(
            f"{old.model} on {suite.label} was saved by an earlier release, and lacks the default "
            "metric that skill uses; score it again, or choose the metric rmse or mae"
        )
    return "rmse"


def _shared_metric(suite: SuiteEntries, name: str, ranks: bool) -> Metric:
    """Return the named metric, after checking that it means the same in all the results."""
    runs = suite.runs
    lacking = [run for run in runs if name not in run._metrics]
    if lacking and known_metric(name):
        raise NotFoundError(f"on {suite.label}: {lacking[0]._lacks(name)}")
    usable = [
        other
        for other, metric in runs[0]._metrics.items()
        if (metric.sign if ranks else metric.has_interval)
        and all(other in run._metrics for run in runs)
    ]
    if name not in usable and name in runs[0]._metrics and not lacking:
        job = "rank models" if ranks else "be a column of a leaderboard"
        raise NotFoundError(
            f"on {suite.label}: {name} cannot {job}; choose from {', '.join(usable)}"
        )
    if name not in usable:
        raise NotFoundError(f"on {suite.label}: {unknown('metric', name, usable)}")
    for one, other in combinations(runs, 2):
        if (
            name.endswith(("relative_rmse", "beats_hold"))
            and one.run.baseline != other.run.baseline
        ):
            cause = f"baselines ({one.run.baseline}; {other.run.baseline})"
        elif name.endswith(("pinball", "coverage")) and one.run.levels != other.run.levels:
            cause = f"quantile levels ({list(one.run.levels)}; {list(other.run.levels)})"
        else:
            continue
        remedy = "score again, or choose another metric"
        raise incomparable(one, other, f"{cause} for {name}; {remedy}")
    return runs[0]._metrics[name]


def _check_skill(suite: SuiteEntries, metric: Metric) -> None:
    if metric.sign <= 0 or metric.stage:
        raise UsageError(
            f"skill divides a model's error by Mean's, but {metric.name} is not such an error; "
            "compare one suite at a time, or choose another metric"
        )
    if all(run.run.scale is None for run in suite.runs):
        raise UsageError(
            f"skill needs Mean's error on {suite.label}, which results of an earlier release do "
            "not hold; score any model there with this release, or compare one suite at a time"
        )


def _check_scales(suite: SuiteEntries) -> None:
    for run in suite.runs:
        if not has_same_scales(run, suite.newest):
            raise _earlier_scale(run)


def _earlier_scale(old: Results) -> UsageError:
    return UsageError(
        f"cannot compare: {old.model} on {old.run.suite} was saved by an earlier release, "
        f"which scaled errors differently; {SCORE_AGAIN}"
    )
