"""Ranking models on one suite or several: `compare`, and the rows of its table."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import polars as pl

from dotime.core.numbers import whole_number
from dotime.errors import UsageError
from dotime.forks import require_polars
from dotime.leaderboard.entries import Given, SuiteEntries, by_suite, loaded
from dotime.leaderboard.standings import (
    Pair,
    PaperResampling,
    Resampling,
    Score,
    SuiteStandings,
    has_enough_units,
    metric_score,
    skill_score,
    ties,
)
from dotime.leaderboard.sums import sums_by_unit
from dotime.scoring.bootstrap import NO_INTERVAL, Interval
from dotime.scoring.sums import Key

# What a reader must know of a model before comparing it. Tables and plots show these as marks.
MARK_COLUMNS = {
    "self_reported": pl.Boolean,
    "in_sample": pl.Boolean,
    "observed_future": pl.Boolean,
    "history_limit": pl.Int64,
    "without_graph": pl.Boolean,
    "same_as": pl.String,
    "clipped": pl.Boolean,
}
# The types of all the columns but the metric's and the suites', since a column may be all null.
COLUMNS = {
    **dict.fromkeys(["rank", "n_units", "n_seeds", "n_failed", "versus_n_failed"], pl.Int64),
    **dict.fromkeys(["model", "versus", "metric"], pl.String),
    **dict.fromkeys(["skill", "ci_low", "ci_high", "mean_rank", "win_rate"], pl.Float64),
    **dict.fromkeys(["difference", "difference_ci_low", "difference_ci_high"], pl.Float64),
    "seed_std": pl.Float64,
    **MARK_COLUMNS,
    **{f"versus_{name}": dtype for name, dtype in MARK_COLUMNS.items()},
}
# Where models gave the same predictions, these are taken for the original.
BASELINES = ("Mean", "AR1", "Zero")


def compare(
    *results: Given,
    metric: str | None = None,
    by: Key | Sequence[Key] = (),
    pairwise: bool = False,
    seed: int = 0,
) -> pl.DataFrame:
    """Rank models on one suite or several, best first.

    Runs that have one name and different seeds are averaged. Results that share a seed too, or
    have no name, are not: on one suite they get numbered rows, and on several they are an error.

    Args:
        *results: Results, their saved files or folders of those; lists of any of these; or a dict
            from a model's name to any of these.
        metric: What to rank by. By default each suite's default metric; on one suite, `rmse` if
            some of the results were saved before that one existed. On several suites it must be
            an error, not an accuracy.
        by: Columns of `Results.queries`, or Polars expressions of them. Each combination of their
            values is ranked apart, over the suites that have it, and they come first in the table.
        pairwise: Give a row for each pair of models instead.
        seed: Seeds the bootstrap.

    Returns:
        A row a model, with `rank`, `model`, and a score with its 95% interval (`ci_low`,
        `ci_high`). On one suite the score is the metric. On several it is `skill`: 1 minus the
        geometric mean of the model's metric over Mean's, each ratio clipped to [0.01, 100]; then
        `mean_rank` and a column for each suite follow, and `metric` says what those columns hold.

        `difference` is from the best model; the intervals of all differences hold together, 95% of
        the time. Intervals cover the choice of units and of seeds. They are null under five
        `n_units`, which on several suites counts the smallest. Except under the published protocol,
        they are also null for a raw error such as `rmse`, and for a sparse outcome with fewer than
        15 events.

        `win_rate` is the share of units won, averaged over the other ranked models and the
        suites; a tie is half a win, and a failure a loss. `seed_std` is the standard deviation of
        the score over `n_seeds` runs. A model that failed on over a tenth of a suite's episodes
        has no rank, and comes last; `n_failed` counts its failures in all runs.

        `self_reported`, `in_sample`, `observed_future`, `history_limit` and `without_graph` say
        how any of a model's results were made. `same_as` names a model whose predictions it gave,
        and `clipped` says that a ratio in its score was clipped.

    Raises:
        UsageError: A model lacks a suite or the metric; or results on one suite differ in data,
            queries, protocol, scale or baseline, or are of selections that overlap.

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
    keys = [by] if isinstance(by, Key) else list(by or ())
    key_names = [key if isinstance(key, str) else _output_name(key) for key in keys]
    suites = by_suite(runs, metric, taken=[*COLUMNS, *key_names])
    facts = _facts(suites)
    if pairwise and len(facts) < 2:
        raise UsageError("a table of pairs needs two models or more")
    key_columns, sums = sums_by_unit(suites, keys)
    rows: list[dict[str, Any]] = []
    cell_of_row: list[int] = []
    for (cell,), own in sorted(sums.partition_by("cell", as_dict=True).items()):
        ranking = _Ranking(own, suites, facts, seed)
        rows += ranking.pairs() if pairwise else ranking.rows()
        cell_of_row += [cell] * (len(rows) - len(cell_of_row))
    if not rows:
        raise UsageError("these results have no scored query to compare")
    for name in (key.name for key in key_columns):
        if name in rows[0]:
            raise UsageError(f"the table has its own {name}; use pl.col({name!r}).alias(...)")
    # A column at a time, since Polars would read a name such as "^a.*$" as a pattern.
    columns = [key.alias("").gather(cell_of_row).alias(key.name) for key in key_columns]
    for name in rows[0]:
        values = [None if _is_nan(row[name]) else row[name] for row in rows]
        columns.append(pl.Series(name, values, COLUMNS.get(name, pl.Float64)))
    return pl.DataFrame(columns)


def _output_name(key: Any) -> str:
    if not isinstance(key, pl.Expr):
        raise UsageError(f"by takes names of columns or Polars expressions, not {key!r:.60}")
    return key.meta.output_name(raise_if_undetermined=False) or ""


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and np.isnan(value)


def _facts(suites: list[SuiteEntries]) -> dict[str, dict[str, Any]]:
    """How each model's results were made, in the order in which the models were given."""
    runs = [results.run for suite in suites for results in suite.runs]
    facts = {}
    for model in dict.fromkeys(run.model for run in runs):
        own = [run for run in runs if run.model == model]
        limits = [run.history for run in own if run.history is not None]
        facts[model] = {
            "self_reported": any(run.self_reported for run in own),
            "in_sample": any(run.in_sample for run in own),
            "observed_future": any(run.observed_future for run in own),
            "history_limit": min(limits, default=None),
            "without_graph": not all(run.graph for run in own),
        }
    return facts


class _Ranking:
    """The models in order, on all the queries or on one cell of a breakdown."""

    def __init__(
        self,
        sums: pl.DataFrame,
        entries: list[SuiteEntries],
        facts: dict[str, dict[str, Any]],
        seed: int,
    ) -> None:
        self.entries, self.facts, self.seed = entries, facts, seed
        self.by_label = {
            entries[number].label: SuiteStandings(own, entries[number].metric)
            for (number,), own in sums.partition_by("suite", as_dict=True).items()
        }
        self.suites = list(self.by_label.values())
        # Each suite has the same weight, so a large one adds little certainty to a small one.
        self.n_units = min(len(suite.clusters) for suite in self.suites)
        self.is_skill = len(entries) > 1
        self.name = "skill" if self.is_skill else entries[0].metric.name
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

    def rows(self) -> Iterator[dict[str, Any]]:
        intervals = self._resampling.intervals() if self._resampling else {}
        best = next(iter(self.scores))
        for model, score in self.scores.items():
            is_ranked = model in self.ranked
            low, high = intervals[model] if self._has_interval(model) else NO_INTERVAL
            row: dict[str, Any] = {"rank": self.places[model] if is_ranked else None}
            row |= {"model": model, self.name: score.value, "ci_low": low, "ci_high": high}
            wins = [self._win_rate(model, other) for other in self.ranked if other != model]
            win_rate = {"win_rate": float(np.mean(wins)) if wins else None}
            if self.is_skill:
                row["mean_rank"] = self._mean_rank(model) if is_ranked else None
                row |= win_rate | self._difference(model, best)
            else:
                row |= self._difference(model, best) | win_rate
            row["n_units"] = self.n_units
            yield row | self._marks[model] | self._seeds(model) | self._by_suite(model)

    def pairs(self) -> Iterator[dict[str, Any]]:
        for model, other in combinations(self.scores, 2):
            yield {
                "model": model,
                "versus": other,
                "metric": self.name,
                **self._difference(model, other),
                "win_rate": self._win_rate(model, other),
                "n_units": self.n_units,
                **self._marks[model],
                **{f"versus_{name}": value for name, value in self._marks[other].items()},
            }

    def _score(self, model: str) -> Score:
        if self.is_skill:
            return skill_score(self.suites, model, [suite.values[model] for suite in self.suites])
        return metric_score(self.suites[0], model)

    def _tie(self, first: Any, second: Any) -> Any:
        return ties(first, second) if self.is_skill else self.suites[0].tie(first, second)

    @cached_property
    def _resampling(self) -> Resampling | PaperResampling | None:
        """None where no interval would be honest."""
        if not has_enough_units(self.suites):
            return None
        if not self.is_skill and self.entries[0].runs[0].run.is_published_protocol:
            return PaperResampling(self.suites[0], self.scores, self.seed)
        if any(suite.metric.is_raw for suite in self.suites):
            return None
        return Resampling(self.suites, self.scores, self.seed)

    def _has_interval(self, *models: str) -> bool:
        """Whether one model's score has an interval, or the difference of two."""
        if isinstance(self._resampling, Resampling):
            return not any(suite.lacks_events(*models) for suite in self.suites)
        return self._resampling is not None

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
        if difference == 0 and low <= high:  # rounding is no evidence
            low, high = min(low, 0), max(high, 0)
        return {"difference": difference, "difference_ci_low": low, "difference_ci_high": high}

    def _win_rate(self, model: str, other: str) -> float:
        return sum(suite.win_rate(model, other) for suite in self.suites) / len(self.suites)

    def _mean_rank(self, model: str) -> float:
        """Models that tie on a suite share the mean of their places."""
        places = []
        for suite in self.suites:
            errors = np.array([suite.values[other] for other in self.ranked])
            is_tie = suite.tie(errors, suite.values[model])
            n_better = ((errors < suite.values[model]) & ~is_tie).sum()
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
        """As "Mean", or "Mean on a, b" if on some suites only. Mean need not have been entered."""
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
        """The suites on which two models gave the same predictions."""
        labels = []
        for label, suite in self.by_label.items():
            baseline = [suite.mean] if other == "Mean" and suite.mean else []
            if suite.predicts_like(model, suite.attempts.get(other, baseline)):
                labels.append(label)
        return labels

    def _seeds(self, model: str) -> dict[str, Any]:
        """The spread is over the seeds that are on every suite where the model has several."""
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
            scores.append(
                skill_score(self.suites, model, values).value if self.is_skill else values[0]
            )
        with np.errstate(all="ignore"):
            # Measured from the first score, equal scores have a spread of exactly 0.
            spread = float(np.std(np.subtract(scores, scores[0]), ddof=1)) if scores[1:] else None
        return {"n_seeds": min(map(len, by_seed)), "seed_std": spread}

    def _by_suite(self, model: str) -> dict[str, Any]:
        if not self.is_skill:
            return {}
        metrics = {suite.label: suite.metric.name for suite in self.entries}
        values = {label: suite.values[model] for label, suite in self.by_label.items()}
        return {"metric": _described(metrics)} | {label: values.get(label) for label in metrics}


def _described(metrics: dict[str, str]) -> str:
    """As "scaled_mae; relative_rmse on interfere"."""
    names = list(metrics.values())
    usual = max(names, key=names.count)
    others = [f"{name} on {label}" for label, name in metrics.items() if name != usual]
    return "; ".join([usual, *others])
