"""Any scikit-learn style regressor as a model."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, Self

import numpy as np

from dotime.core.numbers import real_array, whole_number
from dotime.core.ragged import Array
from dotime.errors import UsageError
from dotime.files import StrPath
from dotime.inputs.batches import inputs_of
from dotime.inputs.features import as_labels, feature_columns
from dotime.inputs.problem import Problem
from dotime.store.reader import CHUNK_CELLS
from dotime.suite.locate import SuiteLike
from dotime.suite.opening import as_suite

# A flat history has no spread to divide by, and one that is nearly flat would give huge numbers.
MAX_SCALED = 50
# A flag for each value of an id would take memory for the square of the episodes.
MAX_LABELS = 100


class Regressor:
    """Train an estimator on `suite.features`, and use it as a model.

    The estimator gets a NumPy array of finite numbers. Values are in units of each episode's own
    history: less its mean, over its spread, and at most 50 from 0. Predictions are scaled back.
    It also gets the dose times each correlation of target and treatment. A static attribute that
    is text becomes a flag for each of its 100 commonest values.

    Args:
        estimator: Any object with scikit-learn's `fit(X, y)` and `predict(X)`.
        lags: The number of rows of history among the features.

    Attributes:
        estimator: After `fit`, a fitted copy that later fits of the original do not change.
        name: The estimator's class, as results show it.
        trained_runs: Digests of the runs that `fit` saw. `evaluate` refuses to score those.

    Raises:
        UsageError: The estimator lacks `fit` or `predict`.

    Example:
        >>> class LeastSquares:
        ...     def fit(self, X, y):
        ...         self.weights = np.linalg.lstsq(X, y, rcond=1e-3)[0]
        ...     def predict(self, X):
        ...         return X @ self.weights
        >>> train, test = dotime.load_benchmark("demo").split(0.8)
        >>> model = dotime.baselines.Regressor(LeastSquares(), lags=2).fit(train)
        >>> dotime.evaluate(model, test).pooled["n"]
        40
    """

    def __init__(self, estimator: Any, lags: int = 8) -> None:
        if isinstance(estimator, type) or not all(
            hasattr(estimator, m) for m in ("fit", "predict")
        ):
            raise UsageError(f"expected an object with fit(X, y) and predict(X), not {estimator!r}")
        self.estimator, self.lags = estimator, whole_number("lags", lags, 1)
        self.name = type(estimator).__name__
        self.trained_runs: frozenset[bytes] = frozenset()
        self._static: dict[str, Any] | None = None

    def fit(self, suite: SuiteLike, *, cache_dir: StrPath | None = None) -> Self:
        """Fit the estimator on the queries that scoring counts.

        Those leave out self-queries, diverged episodes and queries with no true value.

        Args:
            suite: The training suite, its name or its path.
            cache_dir: The cache in which a name is looked up.

        Returns:
            This model.

        Raises:
            UsageError: The suite has no query to train on.
        """
        opened = as_suite(suite, cache_dir)
        rows = opened.features(self.lags).drop_nulls("y_true").filter(self_query=False)
        if rows.is_empty():
            raise UsageError(f"{opened!r} has no query to train on; add some with with_queries")
        self._static = {
            column.name: (column.mean() or 0.0) if column.dtype.is_numeric() else _commonest(column)
            for column in rows
            if column.name.startswith("static_")
        }
        columns = {column.name: column.to_numpy() for column in rows.drop("suite", "y_true")}
        matrix, mean, spread = self._scaled(columns)
        target = ((rows["y_true"].to_numpy() - mean) / spread).clip(-MAX_SCALED, MAX_SCALED)
        self.estimator.fit(matrix, target)
        # The caller may fit the same estimator again, on another fold.
        self.estimator = deepcopy(self.estimator)
        self.trained_runs = frozenset(opened.run_digests())
        return self

    def predict(self, problem: Problem) -> Array:
        """Predict one Problem.

        Args:
            problem: What the model may see of an episode.

        Returns:
            A number for each query.

        Raises:
            UsageError: The model is not fitted, or was fitted with other static attributes.
        """
        return self.predict_batch([problem])[0]

    def predict_batch(self, problems: Sequence[Problem]) -> list[Array]:
        """Predict several Problems in one call of the estimator.

        Args:
            problems: What the model may see of each episode.

        Returns:
            For each problem, a number for each query.

        Raises:
            UsageError: The model is not fitted, or was fitted with other static attributes.
        """
        if not all(isinstance(problem, Problem) for problem in problems):
            raise UsageError("a Regressor predicts Problems; get them from suite.problems()")
        if not problems:
            return []
        parts = (
            self._scaled(feature_columns(inputs_of(group), self.lags))
            for group in _groups(problems)
        )
        matrix, mean, spread = map(np.concatenate, zip(*parts, strict=True))
        scaled = real_array(self.estimator.predict(matrix)).ravel() if len(matrix) else mean
        if len(scaled) != len(matrix):
            raise UsageError(f"{self.name} gave {len(scaled):,} numbers for {len(matrix):,} rows")
        ends = np.cumsum([len(problem.query_target) for problem in problems])
        return np.split(mean + spread * scaled, ends[:-1])

    def _scaled(self, columns: Mapping[str, Array]) -> tuple[Array, Array, Array]:
        """The estimator's matrix, and the mean and spread of each query's variable."""
        if self._static is None:
            raise UsageError("this Regressor is not fitted; call fit(train) first")
        if lacking := sorted(self._static.keys() - columns.keys()):
            raise UsageError(f"this Regressor was fitted with {lacking[0]}, which is absent here")
        scales = {name: _scale(columns, name) for name in ("target", "treatment")}
        matrix = []
        for name, column in columns.items():
            variable, is_lag, _ = name.partition("_lag_")
            if name.startswith("static_"):
                continue
            if name in ("dose", "dose_mean"):
                mean, spread = scales["treatment"]
                matrix.append(dose := _standard(column, mean * ~columns["soft"], spread))
                # An effect is about dose times coupling, which a linear model could not form.
                matrix += [dose * columns[other] for other in columns if other.startswith("corr_")]
            elif is_lag and variable in scales:
                matrix.append(_standard(column, *scales[variable]))
            elif name not in ("episode", "query", "self_query") and not name.endswith(
                ("_mean", "_std")
            ):
                matrix.append(column)
        # In the order of training, since another suite may declare them in another.
        for name, in_training in self._static.items():
            matrix += _static_columns(name, columns[name], in_training)
        numbers = np.nan_to_num(np.column_stack(matrix).astype(np.float64), posinf=0, neginf=0)
        return numbers, *scales["target"]


def _groups(problems: Sequence[Problem]) -> Iterator[Sequence[Problem]]:
    """Consecutive Problems that are small even when padded to the largest among them."""
    start = length = width = 0
    for end, problem in enumerate(problems):
        length, width = max(length, problem.length), max(width, problem.n_vars)
        if end > start and (end + 1 - start) * length * width > CHUNK_CELLS:
            yield problems[start:end]
            start, length, width = end, problem.length, problem.n_vars
    yield problems[start:]


def _scale(columns: Mapping[str, Array], name: str) -> tuple[Array, Array]:
    mean, spread = np.nan_to_num(columns[f"{name}_mean"]), columns[f"{name}_std"]
    return mean, np.where(spread > 0, spread, np.where(mean == 0, 1, np.abs(mean)))


def _standard(values: Array, mean: Array, spread: Array) -> Array:
    scaled: Array = ((values - mean) / spread).clip(-MAX_SCALED, MAX_SCALED)
    return scaled


def _commonest(labels: Iterable[str | None]) -> list[str]:
    counts = Counter(label for label in labels if label is not None)
    return sorted(label for label, _ in counts.most_common(MAX_LABELS))


def _static_columns(name: str, values: Array, in_training: Any) -> list[Array]:
    """A flag for each label seen in training, or a number with its training mean where missing."""
    if isinstance(in_training, list):
        labels = as_labels(values)
        return [labels == label for label in in_training]
    if values.dtype == object:
        raise UsageError(f"this Regressor was fitted with numbers in {name}, which has text here")
    return [np.where(np.isnan(values), in_training, values)]
