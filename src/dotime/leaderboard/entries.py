"""This module groups results by suite and model, and refuses those that cannot be compared."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from dotime.errors import UsageError
from dotime.files import StrPath
from dotime.format.results_table import results_files
from dotime.leaderboard.same_data import difference_in_data
from dotime.scoring.results import Results

Given: TypeAlias = "Results | StrPath | Iterable[Given] | Mapping[str, Given]"
# The names that `evaluate` gives to unnamed models. Different models may share them.
UNNAMED = ("<lambda>", "partial")


@dataclass(frozen=True)
class SuiteEntries:
    """The results on one suite, or on one selection of it."""

    label: str
    runs: list[Results]  # one for each model and seed

    @property
    def newest(self) -> Results:
        """The result with the latest definition of the scale. Older results record less."""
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


def renamed(results: Results, name: str) -> Results:
    return replace(results, run=replace(results.run, model=name))


def inputs_shown(observed_future: Any, history: Any, without_graph: Any) -> dict[str, str]:
    """Describe each way in which a model's inputs were unusual, as {phrase: sentence}."""
    shown = {}
    if observed_future is True:
        shown["observational future"] = "Saw the observational future."
    if isinstance(history, int):
        rows = "row" if history == 1 else f"{history} rows"
        shown[f"history {history}"] = f"Saw only the last {rows} of history."
    if without_graph is True:
        shown["no graph"] = "Saw neither the graph nor the structure."
    return shown


def by_suite(runs: list[Results], taken: Iterable[str]) -> list[SuiteEntries]:
    """Group results by suite, and check that every model has results on every suite.

    Each suite gets a label, which is never one of the names in `taken`.
    """
    if len(runs) < 2:
        raise UsageError("compare needs two results or more")
    groups = _named_by_inputs(_joined_across_names(_grouped(runs)))
    if len(groups) == 1:
        groups = [_numbered(groups[0])]
    labels = _labels([group[0] for group in groups], set(taken))
    models = dict.fromkeys(run.model for group in groups for run in group)
    suites = []
    for label, group in zip(labels, groups, strict=True):
        _check_entries(label, group, models)
        suites.append(SuiteEntries(label, group))
    return suites


def incomparable(first: Results, other: Results, cause: str) -> UsageError:
    return UsageError(
        f"cannot compare {first.model} and {other.model}: they have different {cause}"
    )


def _grouped(runs: list[Results]) -> list[list[Results]]:
    """Group the results by suite, or by selection of a suite."""
    groups: list[list[Results]] = []
    for run in runs:
        for group in groups:
            if all(_is_same_suite(other, run) for other in _examples(group, run)):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def _examples(group: list[Results], run: Results) -> Iterable[Results]:
    """Return the results in a group that `run` must be checked against.

    One result with the same fingerprint is enough. Otherwise, take one for each fingerprint.
    """
    by_files = {other.fingerprint: other for other in reversed(group)}
    return [by_files[run.fingerprint]] if run.fingerprint in by_files else by_files.values()


def _joined_across_names(groups: list[list[Results]]) -> list[list[Results]]:
    """Merge groups that have the same data under two names, unless they have the same models."""

    def belong_together(one: list[Results], two: list[Results]) -> bool:
        return (
            {run.model for run in one} != {run.model for run in two}
            and _has_same_settings(one[0], two[0])
            and one[0]._asked_cells == two[0]._asked_cells
            and not difference_in_data(one[0], two[0])
        )

    joined: list[list[Results]] = []
    for group in groups:
        home = next((own for own in joined if belong_together(own, group)), None)
        if home is None:
            joined.append(group)
        else:
            home += group
    return joined


def _is_same_suite(first: Results, other: Results) -> bool:
    """Return whether two results are on the same suite and selection.

    Raise if they are neither comparable nor distinct enough to count as two suites.
    """
    one, two = first.run, other.run
    if one.fingerprint != two.fingerprint and one.suite != two.suite:
        return False
    episodes = first._episodes["episode"], other._episodes["episode"]
    if difference := difference_in_data(first, other):
        cause = (
            f"data in {one.suite}, such as {difference}; "
            "if these are meant as two suites, give each its own name when you make it"
        )
    elif not _has_same_settings(first, other):
        cause = f"settings ({one.settings}; {two.settings})"
    elif _is_same_request(first, other):
        return True
    elif not episodes[0].is_in(episodes[1].implode()).any():
        return False
    elif one.queries != two.queries or episodes[0].equals(episodes[1]):
        cause = f"queries of {one.suite}"
    else:
        cause = f"selections of {one.suite}, which overlap"
    raise incomparable(first, other, cause)


def _has_same_settings(first: Results, other: Results) -> bool:
    return all(first.settings[key] == other.settings[key] for key in ("protocol", "repaired"))


def _is_same_request(first: Results, other: Results) -> bool:
    """Return whether both have the same queries, however these were selected."""
    one, two = ((own.fingerprint, own.run.queries, own.run.selection) for own in (first, other))
    return one == two or first._asked_cells == other._asked_cells


def _named_by_inputs(groups: list[list[Results]]) -> list[list[Results]]:
    """Rename a model that ran with different inputs on one suite, so that each gets a row."""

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
    """Return the name and seed. Two results that share both are treated as different models."""
    is_unnamed = run.model.partition(" (")[0] in UNNAMED
    return run.model, None if is_unnamed else run.run.seed


def _numbered(runs: list[Results]) -> list[Results]:
    """Add a number to the names of results that could not otherwise be told apart."""
    counts = Counter(map(_identity, runs))
    shared = {model for (model, _), count in counts.items() if count > 1}
    return [
        renamed(run, f"{run.model} #{number}") if run.model in shared else run
        for number, run in enumerate(runs, 1)
    ]


def _labels(examples: list[Results], taken: set[str]) -> list[str]:
    """Return, for each suite, the shortest label that fits no other suite."""
    choices = []
    for results in examples:
        suite, episodes = results.run.suite, results._episodes
        name = suite.rpartition("@")[0]
        kinds = [episodes[key].unique() for key in ("variant", "structure")]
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
