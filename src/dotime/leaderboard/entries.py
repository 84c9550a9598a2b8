"""Sorting results by suite and by model, and refusing those that cannot share a table."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from dotime.errors import NotFoundError, UsageError, unknown
from dotime.files import StrPath
from dotime.scoring.metrics import Metric
from dotime.scoring.results import Results
from dotime.scoring.results_file import SCORE_AGAIN

Given: TypeAlias = "Results | StrPath | Iterable[Given] | Mapping[str, Given]"
RESULTS_SUFFIXES = (".parquet", ".pq")
# What `evaluate` calls a model that has no name. Any number of models may have these.
UNNAMED = ("<lambda>", "partial")


@dataclass(frozen=True)
class SuiteEntries:
    """The results on one suite, or on one selection of it."""

    label: str
    metric: Metric
    runs: list[Results]  # one for each model and seed

    @property
    def newest(self) -> Results:
        """One of the latest release among them, since earlier ones recorded less."""
        return max(self.runs, key=lambda results: results.run.scale or 0)


def loaded(given: Given) -> list[Results]:
    if isinstance(given, Results):
        return [given]
    if isinstance(given, str | os.PathLike):
        return [Results.load(path) for path in results_files(Path(given).expanduser())]
    if isinstance(given, Mapping):
        runs = []
        for name, own in given.items():
            found = loaded(own)
            if not found:
                raise UsageError(f"cannot compare: {name} has no results")
            runs += [renamed(run, str(name)) for run in found]
        return runs
    if not isinstance(given, Iterable):
        raise UsageError(f"compare takes results, their files or folders, not {given!r:.60}")
    return [run for item in given for run in loaded(item)]


def results_files(path: Path) -> list[Path]:
    """The Parquet files of a folder, or else the path itself."""
    if not path.is_dir():
        return [path]
    files = [file for file in path.glob("[!.]*") if file.suffix.lower() in RESULTS_SUFFIXES]
    if not files:
        raise NotFoundError(f"{path}: this folder has no .parquet file of results")
    return sorted(files)


def renamed(results: Results, name: str) -> Results:
    return replace(results, run=replace(results.run, model=name))


def inputs_shown(observed_future: Any, history: Any, without_graph: Any) -> dict[str, str]:
    """How a model's inputs differed from the usual ones: a phrase, and a sentence, for each way."""
    shown = {}
    if observed_future is True:
        shown["observational future"] = "Saw the observational future."
    if isinstance(history, int):
        rows = "row" if history == 1 else f"{history} rows"
        shown[f"history {history}"] = f"Saw only the last {rows} of history."
    if without_graph is True:
        shown["no graph"] = "Saw neither the graph nor the structure."
    return shown


def by_suite(runs: list[Results], metric: str | None, taken: Iterable[str]) -> list[SuiteEntries]:
    """Every model has an entry on every suite. No suite's label is among the `taken` names."""
    if len(runs) < 2:
        raise UsageError("compare needs two results or more")
    groups: list[list[Results]] = []
    for run in runs:
        homes = [own for own in groups if all(_is_same_suite(other, run) for other in own)]
        if homes:
            homes[0].append(run)
        else:
            groups.append([run])
    groups = _named_by_inputs(groups)
    if len(groups) == 1:
        groups = [_numbered(groups[0])]
    labels = _labels([group[0] for group in groups], set(taken))
    models = dict.fromkeys(run.model for group in groups for run in group)
    suites = []
    for label, group in zip(labels, groups, strict=True):
        _check_entries(label, group, models)
        chosen = _ranking_metric(label, group, metric, among_several=len(groups) > 1)
        suites.append(SuiteEntries(label, chosen, group))
    _check_scales(suites)
    return suites


def incomparable(first: Results, other: Results, cause: str) -> UsageError:
    return UsageError(
        f"cannot compare {first.model} and {other.model}: they have different {cause}"
    )


def _is_same_suite(first: Results, other: Results) -> bool:
    """False for results that go in separate columns. Raises for those that can do neither."""
    one, two = first.run, other.run
    if one.fingerprint != two.fingerprint and not _is_rewritten(first, other):
        if one.suite != two.suite:
            return False
        cause = (
            f"data ({one.suite}, {one.fingerprint}; {two.suite}, {two.fingerprint}); "
            "if these are meant as two suites, give each its own name when you make it"
        )
    elif any(one.settings[key] != two.settings[key] for key in ("protocol", "repaired")):
        cause = f"settings ({one.settings}; {two.settings})"
    elif _is_same_request(first, other):
        return True
    elif first._tables.episodes.join(other._tables.episodes, on="episode", how="semi").is_empty():
        return False
    elif one.queries != two.queries:
        cause = f"queries of {one.suite}"
    else:
        cause = f"selections of {one.suite}, which overlap"
    raise incomparable(first, other, cause)


def _is_same_request(first: Results, other: Results) -> bool:
    """Whether the same queries were asked for, in whatever order of selecting and asking."""
    if (first.run.queries, first.run.selection) == (other.run.queries, other.run.selection):
        return True
    return first._tables.asked == other._tables.asked


def _is_rewritten(first: Results, other: Results) -> bool:
    """Whether two releases made one suite, such as a converted archive, in different bytes."""
    truths = ["episode", "query", "var", "step", "time", "y_true", "y_obs"]
    labels = ["episode", "name", "unit", "n_vars", "length", "onset_step"]
    return (
        first.run.version != other.run.version
        and first.run.suite == other.run.suite
        and first._tables.queries[truths].equals(other._tables.queries[truths])
        and first._tables.episodes[labels].equals(other._tables.episodes[labels])
    )


def _named_by_inputs(groups: list[list[Results]]) -> list[list[Results]]:
    """A model that was shown different inputs on one suite gets a row for each."""

    def inputs(results: Results) -> str:
        run = results.run
        return ", ".join(inputs_shown(run.observed_future, run.history, not run.graph))

    varied = set()
    for group in groups:
        distinct = {(run.model, inputs(run)) for run in group}
        counts = Counter(model for model, _ in distinct)
        varied |= {model for model, count in counts.items() if count > 1}

    def named(run: Results) -> Results:
        if run.model in varied and inputs(run):
            return renamed(run, f"{run.model} ({inputs(run)})")
        return run

    return [[named(run) for run in group] for group in groups]


def _identity(run: Results) -> tuple[str, int | None]:
    """Two results on a suite that have the same may be of different models."""
    is_unnamed = run.model.partition(" (")[0] in UNNAMED
    return run.model, None if is_unnamed else run.run.seed


def _numbered(runs: list[Results]) -> list[Results]:
    counts = Counter(map(_identity, runs))
    shared = {model for (model, _), count in counts.items() if count > 1}
    return [
        renamed(run, f"{run.model} #{number}") if run.model in shared else run
        for number, run in enumerate(runs, 1)
    ]


def _labels(examples: list[Results], taken: set[str]) -> list[str]:
    """For each suite, the shortest description that fits no other."""
    choices = []
    for results in examples:
        suite, episodes = results.run.suite, results._tables.episodes
        name = suite.rpartition("@")[0]
        kinds = [episodes[key].unique() for key in ("variant", "structure") if key in episodes]
        parts = [f"{name} ({kind[0]})" for kind in kinds if len(kind) == 1 and kind[0]]
        size = f"{suite} ({len(episodes)} episodes"
        choices.append([name, suite, *parts, f"{size})", f"{size} from {episodes['episode'][0]})"])
    counts = Counter([*taken, *(label for own in choices for label in own)])
    return [next((label for label in own if counts[label] == 1), own[-1]) for own in choices]


def _check_entries(label: str, runs: list[Results], models: Iterable[str]) -> None:
    entered = {run.model for run in runs}
    for model in models:
        if model not in entered:
            raise UsageError(
                f"cannot compare: {model} has no results on {label}, which {runs[0].model} "
                "has; score it there, or leave that model or that suite out"
            )
    (model, seed), count = Counter(map(_identity, runs)).most_common(1)[0]
    if count > 1 and seed is None:
        raise UsageError(
            f"{count} results on {label} are called {model}; give each model its own name"
        )
    if count > 1:
        raise UsageError(
            f"{count} results on {label} are called {model} and have seed {seed}; give "
            "each model its own name, or each run of one model its own seed"
        )


def _ranking_metric(
    label: str, runs: list[Results], asked: str | None, *, among_several: bool
) -> Metric:
    first, *others = (run._tables.metrics for run in runs)
    shared = [name for name in first if first[name].sign and all(name in own for own in others)]
    defaults = {run.default_metric for run in runs}
    if not asked and {"scaled_mae", "scaled_rmse"} <= defaults:
        raise _earlier_scale(next(run for run in runs if run.default_metric == "scaled_mae"))
    if not asked and len(defaults) > 1 and among_several:
        old = next(run for run in runs if run.run.scale is None)
        raise UsageError(
            f"{old.model} on {label} was saved by an earlier release, and lacks the default "
            "metric that skill uses; score it again, or choose the metric rmse or mae"
        )
    name = asked or (defaults.pop() if len(defaults) == 1 else "rmse")
    if name not in shared:
        raise NotFoundError(f"on {label}: {unknown('metric', name, shared)}")
    for one, other in combinations(runs, 2):
        if name.endswith("relative_rmse") and one.run.baseline != other.run.baseline:
            cause = f"baselines ({one.run.baseline}; {other.run.baseline})"
        elif name.endswith("pinball") and one.run.levels != other.run.levels:
            cause = f"quantile levels ({list(one.run.levels)}; {list(other.run.levels)})"
        else:
            continue
        remedy = "score again, or choose another metric"
        raise incomparable(one, other, f"{cause} for {name}; {remedy}")
    metric = first[name]
    if among_several and (metric.sign < 0 or metric.stage):
        raise UsageError(
            f"skill is a ratio to an error of Mean, which {name} is not; "
            "compare one suite at a time, or choose another metric"
        )
    if among_several and all(run.run.scale is None for run in runs):
        raise UsageError(
            f"skill needs Mean's error on {label}, which results of an earlier release do "
            "not hold; add any model scored there by this one, or compare one suite at a time"
        )
    return metric


def _check_scales(suites: list[SuiteEntries]) -> None:
    scaled = [suite for suite in suites if suite.metric.is_scaled]
    runs = [run for suite in scaled for run in suite.runs]
    if len({run.run.scale == 1 for run in runs}) > 1:  # the first definition had no log tail
        raise _earlier_scale(next(run for run in runs if run.run.scale == 1))
    for suite in scaled:
        newest = suite.newest
        for run in suite.runs:
            if run.run.scale != newest.run.scale and not _has_same_scales(run, newest):
                raise _earlier_scale(run)


def _has_same_scales(first: Results, other: Results) -> bool:
    cell = ["episode", "step", "var"]
    one, two = (run._queries.sort(cell)["scale"].drop_nulls() for run in (first, other))
    return len(one) == len(two) and np.allclose(one, two, rtol=1e-9, atol=0)


def _earlier_scale(old: Results) -> UsageError:
    return UsageError(
        f"cannot compare: {old.model} on {old.run.suite} was saved by an earlier release, "
        f"which scaled errors differently; {SCORE_AGAIN}"
    )
