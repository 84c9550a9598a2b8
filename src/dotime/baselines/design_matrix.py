"""This module turns Problems into the design matrix that `Regressor` gives its estimator.

Values are standardised by each episode's own history, and times are divided by its mean gap between
rows, so units of measurement do not matter. Every treatment has the same features, and these are
summed over the treatments, so the order of the variables does not matter either.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dotime.core.ragged import Array
from dotime.errors import UsageError
from dotime.inputs.batches import inputs_of
from dotime.inputs.features import as_labels, feature_columns
from dotime.inputs.problem import Problem
from dotime.inputs.visibility import Inputs
from dotime.store.reader import CHUNK_CELLS

NamedArrays: TypeAlias = dict[str, Array]

# Standardised values are clipped to this, since a nearly flat history would give huge ones.
MAX_SCALED = 50
# One-hot columns are limited, since encoding an id would take memory quadratic in the episodes.
MAX_LABELS = 100
# Each pair of a target and a treatment adds columns, up to this many pairs.
MAX_PAIRS = 100
TIMES = ("time_since_onset", "time_since_end")
UNSCALED = ("in_window", "horizon", "soft", "time_varying", *TIMES)
DOSES = ("dose", "dose_mean")


@dataclass(frozen=True)
class Features:
    """The features of some queries, in the data's own units.

    Attributes:
        queries: A row for each query, with the features of its target. The column `layout`
            identifies the set of variable names in the query's episode.
        treatments: A row for each query and treatment. The column `row` is the query's position in
            `queries`.
    """

    queries: NamedArrays
    treatments: NamedArrays

    def __len__(self) -> int:
        return len(self.queries["episode"])

    @staticmethod
    def of(problems: Sequence[Problem], lags: int) -> "Features":
        return Features.joined([_features(group, lags) for group in _groups(problems)])

    @staticmethod
    def joined(parts: Sequence["Features"]) -> "Features":
        starts = np.cumsum([0, *map(len, parts)])
        treatments = [
            part.treatments | {"row": part.treatments["row"] + start}
            for part, start in zip(parts, starts, strict=False)
        ]
        return Features(_stacked([part.queries for part in parts]), _stacked(treatments))

    def where(self, is_kept: Array) -> "Features":
        """Return the queries for which `is_kept` is true, with their treatments."""
        rows = self.treatments["row"]
        treatments = self.treatments | {"row": is_kept.cumsum()[rows] - 1}
        return Features(
            {name: column[is_kept] for name, column in self.queries.items()},
            {name: column[is_kept[rows]] for name, column in treatments.items()},
        )


class Encoding:
    """Turns features into a design matrix, with scales and labels learned from training data."""

    def __init__(self, features: Features, answers: Array) -> None:
        queries, treatments = features.queries, features.treatments
        self._static = {
            name: _commonest(column, MAX_LABELS) if column.dtype == object else _mean_or_0(column)
            for name, column in queries.items()
            if name.startswith("static_")
        }
        self._target = _Scale(queries, "target", answers - _mean(queries, "target"))
        self._treatment = _Scale(
            treatments, "treatment", treatments["dose_mean"] - _no_dose(treatments)
        )
        # Where episodes have different variables, a name such as "x3" means something new in each.
        has_one_layout = len(set(queries["layout"])) == 1
        pairs = _commonest(_pairs(features), MAX_PAIRS) if has_one_layout else []
        self._pairs = {pair: number for number, pair in enumerate(pairs) if len(pairs) > 1}

    def matrix(self, features: Features) -> Array:
        queries = features.queries
        lacking = sorted(self._static.keys() - queries.keys())
        if lacking:
            raise UsageError(f"this Regressor was fitted with {lacking[0]}, which is absent here")
        mean, spread = self._target.of(queries)
        columns = [_standard(own, mean, spread) for own in _named(queries, "target_lag_")]
        columns += [*_named(queries, "autocorr_lag_"), *(queries[name] for name in UNSCALED)]
        columns += self._treatment_columns(features)
        # Keep the order of training, since another suite may declare its attributes in another
        # order.
        for name, in_training in self._static.items():
            columns += _static_columns(name, queries[name], in_training)
        return _finite(np.column_stack(columns).astype(np.float64, copy=False))

    def scaled(self, features: Features, answers: Array) -> Array:
        return _standard(answers, *self._target.of(features.queries))

    def unscaled(self, features: Features, predictions: Array) -> Array:
        mean, spread = self._target.of(features.queries)
        answers: Array = mean + spread * predictions
        return answers

    def _treatment_columns(self, features: Features) -> list[Array]:
        """Return the features summed over each query's treatments, then each pair's doses.

        A pair is the name of a target together with the name of a treatment.
        """
        treatments, rows = features.treatments, features.treatments["row"]
        mean, spread = self._treatment.of(treatments)
        history = [_standard(own, mean, spread) for own in _named(treatments, "treatment_lag_")]
        doses = [_standard(treatments[name], _no_dose(treatments), spread) for name in DOSES]
        correlations = _named(treatments, "corr_lag_")
        # An effect is roughly dose times correlation, and a linear model cannot form that product.
        effects = [dose * correlation for dose in doses for correlation in correlations]
        terms = [np.ones(len(rows)), *history, *correlations, *doses, *effects]
        columns = [np.bincount(rows, _finite(term), len(features)) for term in terms]

        # A history may not show what a drug does, for example before its first dose. Columns for
        # each named pair let the estimator learn that from other episodes.
        if self._pairs:
            numbers = np.array([self._pairs.get(pair, -1) for pair in _pairs(features)], np.int64)
            is_known = numbers >= 0
            for dose in doses:
                by_pair = np.zeros((len(self._pairs), len(features)))
                by_pair[numbers[is_known], rows[is_known]] = dose[is_known]
                columns += list(by_pair)
        return columns


class _Scale:
    """Gives the mean and spread with which to standardise each row's target or treatment.

    Both come from the variable's history. A flat history has no spread, so it gets the median
    distance that the variable moved in training. That median is over the training episodes with a
    flat history, or over all of them if there are none.
    """

    def __init__(self, columns: NamedArrays, role: str, moves: Array) -> None:
        has_moved = abs(moves) > 0
        sizes, names = abs(moves[has_moved]), columns[f"{role}_name"][has_moved]
        is_flat = ~(columns[f"{role}_std"][has_moved] > 0)
        self._role = role
        self._by_name = _medians(names, sizes) | _medians(names[is_flat], sizes[is_flat])
        self._of_others = float(np.median(sizes)) if len(sizes) else 1.0

    def of(self, columns: NamedArrays) -> tuple[Array, Array]:
        spread = columns[f"{self._role}_std"].copy()
        is_flat = ~(spread > 0)
        names = columns[f"{self._role}_name"][is_flat]
        spread[is_flat] = [self._by_name.get(name, self._of_others) for name in names]
        return _mean(columns, self._role), spread


def _groups(problems: Sequence[Problem]) -> Iterator[Sequence[Problem]]:
    """Split the problems into consecutive groups that stay small when padded to one shape."""
    start = length = width = 0
    for end, problem in enumerate(problems):
        length, width = max(length, problem.length), max(width, problem.n_vars)
        if end > start and (end + 1 - start) * length * width > CHUNK_CELLS:
            yield problems[start:end]
            start, length, width = end, problem.length, problem.n_vars
    yield problems[start:]


def _features(problems: Sequence[Problem], lags: int) -> Features:
    inputs = inputs_of(problems)
    slots = np.arange(len(problems)).repeat(inputs["n_queries"])
    names = np.full(inputs["treated"].shape, "", object)
    for own, problem in zip(names, problems, strict=True):
        own[: problem.n_vars] = problem.var_names

    # `feature_columns` describes one treatment, so it is called for each episode's first treatment,
    # then for its second, and so on.
    places = inputs["treated"].cumsum(axis=1) * inputs["treated"]
    treatments = []
    for place in range(1, places.max(initial=1) + 1):
        has_one: Any = (places == place).any(axis=1)
        variables = np.where(has_one, (places == place).argmax(axis=1), -1)
        columns = feature_columns(inputs | {"first_treated": variables}, lags)
        of_treatment = {name: columns.pop(name) for name in [*columns] if _is_of_treatment(name)}
        of_treatment |= {
            "soft": columns["soft"],
            "row": np.arange(len(slots)),
            "treatment_name": names[slots, variables[slots]],
        }
        treatments.append({name: own[has_one[slots]] for name, own in of_treatment.items()})

    gaps = _usual_gaps(inputs)[slots]
    layouts = np.array([repr(sorted(problem.var_names)) for problem in problems], object)
    # Rounding keeps a regular clock regular, whatever its floating-point error.
    columns |= {name: (columns[name] / gaps).round(3) for name in TIMES}
    columns["target_name"] = names[slots, inputs["query_target"][slots, columns["query"]]]
    return Features(columns | {"layout": layouts[slots]}, _stacked(treatments))


def _is_of_treatment(feature: str) -> bool:
    return feature in DOSES or feature.startswith(("treatment_", "corr_"))


def _usual_gaps(inputs: Inputs) -> Array:
    """Return each episode's mean time between the rows of its history.

    If the history has fewer than two rows, all of the episode's rows are used.
    """
    times, onset, length = (np.asarray(inputs[key]) for key in ("times", "onset", "length"))
    n_gaps = np.where(onset > 1, onset, length) - 1
    span = times[np.arange(len(times)), n_gaps] - times[:, 0]
    return np.where(span > 0, span / n_gaps.clip(min=1), 1)


def _stacked(parts: Sequence[NamedArrays]) -> NamedArrays:
    """Concatenate tables. A static attribute may be missing from some, or be text in only some."""
    sizes = [len(next(iter(part.values()))) for part in parts]
    stacked = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        pieces = [
            part[name] if name in part else np.full(size, np.nan)
            for part, size in zip(parts, sizes, strict=True)
        ]
        if len({piece.dtype == object for piece in pieces}) > 1:
            pieces = list(map(as_labels, pieces))
        stacked[name] = np.concatenate(pieces)
    return stacked


def _pairs(features: Features) -> Iterator[tuple[str, str]]:
    """Return the names of the target and the treatment for each row of `features.treatments`."""
    targets = features.queries["target_name"][features.treatments["row"]]
    return zip(targets, features.treatments["treatment_name"], strict=True)


def _named(columns: NamedArrays, prefix: str) -> list[Array]:
    return [column for name, column in columns.items() if name.startswith(prefix)]


def _medians(names: Array, values: Array) -> dict[str, float]:
    by_name = defaultdict(list)
    for name, value in zip(names, values.tolist(), strict=True):
        by_name[name].append(value)
    return {name: float(np.median(own)) for name, own in by_name.items()}


def _mean(columns: NamedArrays, role: str) -> Array:
    """Return the mean of each history, or 0 where there is no history."""
    mean: Array = np.nan_to_num(columns[f"{role}_mean"])
    return mean


def _no_dose(treatments: NamedArrays) -> Array:
    """Return the neutral dose: 0 for a soft intervention, and otherwise the treatment's mean."""
    return np.where(treatments["soft"], 0, _mean(treatments, "treatment"))


def _standard(values: Array, mean: Array, spread: Array) -> Array:
    scaled: Array = ((values - mean) / spread).clip(-MAX_SCALED, MAX_SCALED)
    return scaled


def _finite(values: Array) -> Array:
    finite: Array = np.nan_to_num(values, posinf=0, neginf=0)
    return finite


def _mean_or_0(values: Array) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else 0.0


def _commonest(labels: Iterable[Any], limit: int) -> list[Any]:
    """Return the `limit` most common labels, sorted.

    Ties are broken by the label, so that the order of the rows does not matter.
    """
    counts = Counter(label for label in labels if label is not None)
    return sorted(sorted(counts, key=lambda label: (-counts[label], label))[:limit])


def _static_columns(name: str, values: Array, in_training: Any) -> list[Array]:
    """Encode a static attribute as columns of the matrix.

    Text is one-hot encoded with the labels seen in training. A missing number is replaced by the
    training mean.
    """
    if isinstance(in_training, list):
        labels = as_labels(values)
        return [labels == label for label in in_training]
    if values.dtype == object:
        raise UsageError(f"this Regressor was fitted with numbers in {name}, which has text here")
    return [np.where(np.isnan(values), in_training, values)]
