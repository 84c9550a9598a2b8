"""This module has `compare`, which ranks models on one suite or several."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import polars as pl

from dotime.core.numbers import whole_number
from dotime.errors import UsageError
from dotime.forks import require_polars
from dotime.format.results_table import gathered
from dotime.leaderboard.clusters import common_clusters
from dotime.leaderboard.entries import Given, SuiteEntries, by_suite, loaded
from dotime.leaderboard.metric_choice import BoardMetric, board_metrics
from dotime.leaderboard.pairing import PairedSuite, common_cells, paired
from dotime.leaderboard.standings import (
    Pair,
    PaperResampling,
    Resampling,
    Score,
    has_enough_units,
    mean_score,
    metric_score,
    skill_score,
    ties,
)
from dotime.scoring.bootstrap import NO_INTERVAL, Interval
from dotime.scoring.breakdown import BreakdownKey
from dotime.scoring.custom_metrics import MetricLike, asked_metrics

# The caveats that a reader must know before comparing a model. Tables and plots show them as marks.
MARK_COLUMNS = {
    "self_reported": pl.Boolean,
    "in_sample": pl.Boolean,
    "factual": pl.Boolean,
    "observed_future": pl.Boolean,
    "history_limit": pl.Int64,
    "without_graph": pl.Boolean,
    "same_as": pl.String,
    "clipped": pl.Boolean,
}
# Over several suites these are means, and the column `<score>_suites` names the suites averaged.
EFFECT_SCORES = ("effect_skill", "effect_sign")
# The types of the fixed columns. They are stated because a column may be all null.
COLUMNS = {
    **dict.fromkeys(["rank", "n_units", "n_seeds", "n_failed", "versus_n_failed"], pl.Int64),
    **dict.fromkeys(["model", "versus", "metric"], pl.String),
    **dict.fromkeys(["skill", "ci_low", "ci_high", "mean_rank", "win_rate"], pl.Float64),
    **dict.fromkeys(["difference", "difference_ci_low", "difference_ci_high"], pl.Float64),
    "seed_std": pl.Float64,
    **dict.fromkeys([f"{name}_suites" for name in EFFECT_SCORES], pl.String),
    **MARK_COLUMNS,
    **{f"versus_{name}": dtype for name, dtype in MARK_COLUMNS.items()},
}
# If one of these baselines and another model predict the same, `same_as` names the baseline.
BASELINES = ("Mean", "AR1", "Zero")


def compare(
    *results: Given,
    metric: MetricLike | Sequence[MetricLike] | None = None,
    by: BreakdownKey | Sequence[BreakdownKey] = (),
    pairwise: bool = False,
    seed: int = 0,
) -> pl.DataFrame:
    """Rank models on one suite or several, best first.

    Results with the same model name and different seeds are averaged. Results that share both a
    name and a seed, or have no name, are treated as different models. On one suite they get
    numbered rows, and on several suites they are an error.

    Args:
        *results: Results objects, saved results files, or folders of such files. You can also pass
            lists of these, or a dict from a model's name to any of these.
        metric: What to rank by. It is a metric's name, or a Polars expression on `Results.queries`
            that gives each query's loss (null leaves the query out). If it is a list, the first
            item ranks and the others become columns. The default is each suite's default metric. On
            several suites it must be an error, `effect_skill` or `effect_sign`.
        by: Columns of `Results.queries`, SQL text or Polars expressions to break the ranking down
            by. Each combination of their values is ranked separately, over the suites that have it.
            These columns come first in the table.
        pairwise: Return a row for each pair of models, instead of for each model.
        seed: The seed of the bootstrap.

    Returns:
        A frame with a row for each model: its `rank`, the `model`, and a score with its 95%
            interval (`ci_low`, `ci_high`). On one suite the score is the metric. On several it is
            `skill`, which is 1 minus the geometric mean over the suites of the model's metric
            divided by the Mean baseline's. Each ratio is clipped to [0.01, 100]. The table then
            also has `mean_rank` and a column for each suite, and `metric` says what those columns
            hold.

        The other metrics follow the score, each with its interval. `effect_skill` is included
        whenever all the results have it. On several suites it is the mean over the suites that have
        a value, which `effect_skill_suites` names. Any other error then becomes `<metric>_skill`.

        `difference` is the model's score minus the best model's. The intervals of the differences
        are simultaneous: all of them hold at once, 95% of the time. Intervals account for the
        sampling of units and of seeds. They are null if `n_units` is under five, and on several
        suites `n_units` is that of the smallest. Except under the published protocol, they are also
        null for an unscaled error such as `rmse`, and for a sparse outcome with fewer than 15
        events.

        `win_rate` is the share of units on which the model beats another, averaged over the other
        ranked models and the suites. A tie counts as half a win, and a failure as a loss. It is
        null for a sparse outcome. `seed_std` is the standard deviation of the score over `n_seeds`
        runs. A model that failed on over a tenth of a suite's episodes has no rank, and comes last.
        `n_failed` counts its failures in all runs.

        `self_reported`, `in_sample`, `factual`, `observed_future`, `history_limit` and
        `without_graph` are set if they apply to any of a model's results. `same_as` names another
        model that gave the same predictions, and `clipped` says that a ratio in the score was
        clipped.

    Raises:
        NotFoundError: A model lacks the metric.
        UsageError: A model has no results on one of the suites, or a loss or a key is not valid. It
            is also raised if results on one suite differ in data, queries, protocol, scale or
            baseline, or if their selections overlap.

    Example:
        >>> board = dotime.compare(dotime.evaluate(name, "demo") for name in ("Zero", "Mean"))
        >>> board.columns[:3]
        ['rank', 'model', 'scaled_mae']
        >>> parts = dotime.load_benchmark("demo").split([0.5, 0.5])
        >>> board = dotime.compare(dotime.evaluate(m, s) for m in ("VARX", "Mean") for s in parts)
        >>> board.select("rank", "model", "skill").row(1)
        (2, 'Mean', 0.0)
    """
    require_polars("comparing results")
    runs, seed = loaded(results), whole_number("seed", seed)
    keys = [by] if isinstance(by, BreakdownKey) else list(by or ())
    entries = by_suite(runs, taken=[*COLUMNS, *map(_key_name, keys), *_score_columns(metric)])
    facts = _facts(entries)
    if pairwise and len(facts) < 2:
        raise UsageError("a table of pairs needs two models or more")
    metrics = board_metrics(entries, metric)
    suites = [
        paired(suite, [own for one in metrics if (own := one.by_suite[number])], keys, clusters)
        for number, (suite, clusters) in enumerate(
            zip(entries, common_clusters(entries), strict=True)
        )
    ]
    metrics = [own for own in metrics if _can_be_shown(own, suites)]
    cells, own_cells = common_cells(suites)
    rows: list[dict[str, Any]] = []
    cell_of_row: list[int] = []
    for cell in range(max(len(cells), 1)):
        places = [own.get(cell) for own in own_cells]
        first, *others = (_Ranking(own, suites, places, facts, seed) for own in metrics)
        if first.suites:
            rows += first.pairs(others) if pairwise else first.rows(others)
        cell_of_row += [cell] * (len(rows) - len(cell_of_row))
    if not rows:
        raise UsageError("these results have no scored query to compare")
    for name in cells.columns:
        if name in rows[0]:
            raise UsageError(
                f"the table has its own {name} column; use pl.col({name!r}).alias(...)"
            )
    # Build one column at a time, since Polars would read a name such as "^a.*$" as a pattern.
    columns = [gathered(key, cell_of_row) for key in cells]
    for name in rows[0]:
        values = [None if _is_nan(row[name]) else row[name] for row in rows]
        columns.append(pl.Series(name, values, COLUMNS.get(name, pl.Float64)))
    return pl.DataFrame(columns)


def _key_name(key: Any) -> str:
    if isinstance(key, pl.Expr):
        return key.meta.output_name(raise_if_undetermined=False) or ""
    return str(key)


def _score_columns(given: MetricLike | Sequence[MetricLike] | None) -> list[str]:
    """Return the names that the metrics' columns may take, so that no suite's label takes one."""
    asked = [] if given is None else asked_metrics(given)
    for name in (own.name for own in asked if not isinstance(own, str)):
        if name in COLUMNS:
            raise UsageError(f"the table has its own {name} column; give your loss another name")
    names = [own if isinstance(own, str) else own.name for own in asked]
    return ["effect_skill", *names, *(f"{name}_skill" for name in names)]


def _can_be_shown(metric: BoardMetric, suites: list[PairedSuite]) -> bool:
    """Return whether to show a metric. Raise if one that was asked for cannot be compared."""
    pairs = [(suite, own) for suite, own in zip(suites, metric.by_suite, strict=True) if own]
    for suite, own in pairs:
        error = suite.unpaired(own, with_mean=metric.is_skill)
        if error and metric.is_optional:
            return False
        if error:
            raise error
    return not metric.is_optional or any(suite.has_value(own) for suite, own in pairs)


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and np.isnan(value)


def _facts(suites: list[SuiteEntries]) -> dict[str, dict[str, Any]]:
    """Return how each model's results were made, in the order in which the models were given."""
    runs = [results.run for suite in suites for results in suite.runs]
    facts = {}
    for model in dict.fromkeys(run.model for run in runs):
        own = [run for run in runs if run.model == model]
        limits = [run.history for run in own if run.history is not None]
        facts[model] = {
            "self_reported": any(run.self_reported for run in own),
            "in_sample": any(run.in_sample for run in own),
            "factual": any(run.factual for run in own),
            "observed_future": any(run.observed_future for run in own),
            "history_limit": min(limits, default=None),
            "without_graph": not all(run.graph for run in own),
        }
    return facts


class _Ranking:
    """The models in order of one metric, on all the queries or on one cell of a breakdown."""

    def __init__(
        self,
        metric: BoardMetric,
        suites: list[PairedSuite],
        cells: list[int | None],
        facts: dict[str, dict[str, Any]],
        seed: int,
    ) -> None:
        """`cells` has each suite's own number for the cell, or None if it lacks the cell."""
        self.metric, self.name, self.facts, self.seed = metric, metric.name, facts, seed
        self.entries = [suite.entries for suite in suites]
        self.is_skill, self.is_over_suites = metric.is_skill, len(suites) > 1
        self.is_mean = self.is_over_suites and not self.is_skill
        found = {
            suite.entries.label: suite.standings(own, cell)
            for suite, own, cell in zip(suites, metric.by_suite, cells, strict=True)
            if own and cell is not None
        }
        self.by_label = {label: own for label, own in found.items() if own}
        if self.is_mean:
            with_value = {label: own for label, own in self.by_label.items() if own.has_value}
            self.by_label = with_value or self.by_label
        self.suites = list(self.by_label.values())
        if self.is_skill:
            self._check_losses_are_positive()
        scores = {model: self._score(model) for model in facts}
        self.ranked = [
            model
            for model, score in scores.items()
            if not np.isnan(score.loss) and not any(model in s.failed_often for s in self.suites)
        ]
        losses = np.array([scores[model].loss for model in self.ranked])
        self.places = {
            model: 1 + int(((losses < score.loss) & ~self._tie(losses, score.loss)).sum())
            for model, score in scores.items()
        }
        order = sorted(scores, key=lambda model: (model not in self.ranked, self.places[model]))
        self.scores = {model: scores[model] for model in order}

    def rows(self, others: list["_Ranking"]) -> Iterator[dict[str, Any]]:
        """Yield a row for each model. `others` are the rankings by the metrics that do not rank."""
        best = next(iter(self.scores))
        for model in self.scores:
            is_ranked = model in self.ranked
            row: dict[str, Any] = {"rank": self.places[model] if is_ranked else None}
            row |= {"model": model} | self._score_columns(model, prefix="")
            for other in others:
                row |= other._score_columns(model, prefix=f"{other.name}_")
            wins = [self._win_rate(model, other) for other in self.ranked if other != model]
            win_rate = {"win_rate": float(np.mean(wins)) if wins else None}
            if self.is_over_suites:
                row["mean_rank"] = self._mean_rank(model) if is_ranked else None
                row |= win_rate | self._difference(model, best)
            else:
                row |= self._difference(model, best) | win_rate
            row |= self._evidence(others) | self._marks[model]
            yield row | self._seeds(model) | self._by_suite(model)

    def pairs(self, others: list["_Ranking"]) -> Iterator[dict[str, Any]]:
        for model, versus in combinations(self.scores, 2):
            row: dict[str, Any] = {"model": model, "versus": versus, "metric": self.name}
            row |= self._difference(model, versus)
            for other in others:
                difference = other._difference(model, versus)
                row |= {f"{other.name}_{name}": value for name, value in difference.items()}
            row["win_rate"] = self._win_rate(model, versus)
            row |= self._evidence(others) | self._marks[model]
            yield row | {f"versus_{name}": value for name, value in self._marks[versus].items()}

    def _score_columns(self, model: str, prefix: str) -> dict[str, float]:
        low, high = self._intervals[model] if self._has_interval(model) else NO_INTERVAL
        value = self.scores[model].value
        return {self.name: value, f"{prefix}ci_low": low, f"{prefix}ci_high": high}

    def _evidence(self, others: list["_Ranking"]) -> dict[str, Any]:
        """Return the number of units, and the suites that each effect score is averaged over."""
        # Each suite has the same weight, so a large one adds little certainty to a small one.
        evidence: dict[str, Any] = {"n_units": min(len(suite.clusters) for suite in self.suites)}
        for ranking in (own for own in (self, *others) if own.is_mean):
            labels = [label for label, suite in ranking.by_label.items() if suite.has_value]
            evidence[f"{ranking.name}_suites"] = ", ".join(labels) or None
        return evidence

    def _check_losses_are_positive(self) -> None:
        for label, suite in self.by_label.items():
            of_mean = [suite.mean.estimate.value] if suite.mean else []
            if any(value < 0 for value in (*suite.values.values(), *of_mean)):
                raise UsageError(
                    f"skill is a ratio of errors, and {suite.metric.name} is negative on {label}; "
                    "compare one suite at a time, or use a loss that is never under 0"
                )

    def _score(self, model: str, values: Sequence[float] | None = None) -> Score:
        """Compute a model's score from its value on each suite, or from `values` if given."""
        values = [suite.values[model] for suite in self.suites] if values is None else values
        if self.is_skill and self.suites:
            return skill_score(self.suites, model, values)
        if self.is_over_suites or not self.suites:
            return mean_score(self.suites, model, values)
        return metric_score(self.suites[0], model)

    def _tie(self, first: Any, second: Any) -> Any:
        return (
            ties(first, second)
            if self.is_skill or not self.suites
            else self.suites[0].tie(first, second)
        )

    @cached_property
    def _resampling(self) -> Resampling | PaperResampling | None:
        """The resampling that gives the intervals, or None if they would not be reliable."""
        if not self.suites or not has_enough_units(self.suites):
            return None
        if not self.is_over_suites and self.entries[0].runs[0].run.is_published_protocol:
            return PaperResampling(self.suites[0], self.scores, self.seed)
        if any(suite.metric.is_raw for suite in self.suites):
            return None
        return Resampling(self.suites, self.scores, self.seed)

    def _has_interval(self, *models: str) -> bool:
        """Return whether one model's score, or the difference of two, has an interval."""
        if isinstance(self._resampling, Resampling):
            return not np.isnan(self._resampling.widening(*models))
        return self._resampling is not None

    @cached_property
    def _intervals(self) -> dict[str, Interval]:
        return self._resampling.intervals() if self._resampling else {}

    @cached_property
    def _difference_intervals(self) -> dict[Pair, Interval]:
        return self._resampling.difference_intervals(self.ranked) if self._resampling else {}

    def _difference(self, model: str, other: str) -> dict[str, float]:
        own, theirs = self.scores[model], self.scores[other]
        difference = 0 if self._tie(own.loss, theirs.loss) else own.value - theirs.value
        if not self._has_interval(model, other):
            low, high = NO_INTERVAL
        elif model == other or len(self._suites_alike(model, other)) == len(self.suites):
            low, high = 0, 0
        elif (model, other) in self._difference_intervals:
            low, high = self._difference_intervals[model, other]
        else:
            high, low = (-end for end in self._difference_intervals[other, model])
        if difference == 0 and low <= high:  # the interval of a tie must include 0
            low, high = min(low, 0), max(high, 0)
        return {"difference": difference, "difference_ci_low": low, "difference_ci_high": high}

    def _win_rate(self, model: str, other: str) -> float:
        return sum(suite.win_rate(model, other) for suite in self.suites) / len(self.suites)

    def _mean_rank(self, model: str) -> float:
        """Return a model's mean rank over the suites. Tied models share the mean of their ranks."""
        places = []
        for suite in self.suites:
            losses = suite.metric.sign * np.array([suite.values[other] for other in self.ranked])
            loss = suite.metric.sign * suite.values[model]
            is_tie = suite.tie(losses, loss)
            n_better = ((losses < loss) & ~is_tie).sum()
            places.append(n_better + (is_tie.sum() + 1) / 2)
        return float(np.mean(places))

    @cached_property
    def _marks(self) -> dict[str, dict[str, Any]]:
        return {
            model: {
                "n_failed": sum(suite.n_failed[model] for suite in self.suites),
                **self.facts[model],
                "same_as": self._same_as(model),
                "clipped": score.is_clipped,
            }
            for model, score in self.scores.items()
        }

    def _same_as(self, model: str) -> str | None:
        """Name the model that gave the same predictions, such as "Mean" or "Mean on a, b".

        The Mean baseline is checked even if it was not entered.
        """
        if model.casefold() == "mean":
            return None
        models = list(dict.fromkeys([*BASELINES, *self.facts]))
        found: dict[str, list[str]] = {}
        for original in models[: models.index(model)]:
            taken = {label for labels in found.values() for label in labels}
            labels = [one for one in self._suites_alike(model, original) if one not in taken]
            if labels:
                found[original] = labels
        described = [
            original if len(labels) == len(self.suites) else f"{original} on {', '.join(labels)}"
            for original, labels in found.items()
        ]
        return "; ".join(described) or None

    def _suites_alike(self, model: str, other: str) -> list[str]:
        """Return the suites on which two models gave the same predictions."""
        labels = []
        for label, suite in self.by_label.items():
            baseline = [suite.mean] if other == "Mean" and suite.mean else []
            if suite.predicts_like(model, suite.attempts.get(other, baseline)):
                labels.append(label)
        return labels

    def _seeds(self, model: str) -> dict[str, Any]:
        """Return `n_seeds` and `seed_std`.

        `seed_std` uses only the seeds common to all the suites on which the model has several.
        """
        by_seed = [
            {attempt.seed: attempt.estimate.value for attempt in suite.attempts[model]}
            for suite in self.suites
        ]
        varied = [set(values) for values in by_seed if len(values) > 1]
        scores = []
        for seed in sorted(set.intersection(*varied)) if varied else ():
            values = [
                own.get(seed, suite.values[model])
                for own, suite in zip(by_seed, self.suites, strict=True)
            ]
            scores.append(self._score(model, values).value if self.is_over_suites else values[0])
        with np.errstate(all="ignore"):
            # Measured from the first score, equal scores have a spread of exactly 0.
            spread = float(np.std(np.subtract(scores, scores[0]), ddof=1)) if scores[1:] else None
        return {"n_seeds": min(map(len, by_seed)), "seed_std": spread}

    def _by_suite(self, model: str) -> dict[str, Any]:
        if not self.is_over_suites:
            return {}
        metrics = {
            suite.label: own.name if own else self.name
            for suite, own in zip(self.entries, self.metric.by_suite, strict=True)
        }
        values = {label: suite.values[model] for label, suite in self.by_label.items()}
        return {"metric": _described(metrics)} | {label: values.get(label) for label in metrics}


def _described(metrics: dict[str, str]) -> str:
    """Describe the suites' metrics, as in "scaled_mae; relative_rmse on interfere"."""
    names = list(metrics.values())
    usual = max(names, key=names.count)
    others = [f"{name} on {label}" for label, name in metrics.items() if name != usual]
    return "; ".join([usual, *others])
