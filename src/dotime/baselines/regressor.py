"""Any scikit-learn style regressor as a model."""

import warnings
from collections.abc import Iterator, Sequence
from copy import deepcopy
from numbers import Integral
from typing import Any, Self

import numpy as np

from dotime.baselines.design_matrix import Encoding, Features
from dotime.core.numbers import real_array
from dotime.core.ragged import Array
from dotime.errors import UsageError
from dotime.files import StrPath
from dotime.inputs.batches import answers
from dotime.inputs.features import checked_lags
from dotime.inputs.problem import Problem, problems_in, without_intervention
from dotime.inputs.visibility import Shown
from dotime.places import StorageOptions
from dotime.store.same_data import Footprint
from dotime.suite.benchmark_suite import BenchmarkSuite, reader_of
from dotime.suite.locate import SuiteLike
from dotime.suite.opening import as_suite

DEFAULT_FOLDS = 5  # as in scikit-learn


class Regressor:
    """Train an estimator on the features of `suite.features`, and use it as a model.

    The estimator gets a NumPy array of finite numbers. Each value is standardised by its episode's
    history, to at most 50 from 0, and predictions are scaled back. A flat history has no spread,
    so `fit` learns one for each variable. Times are in units of the episode's mean gap between
    rows. A static attribute that is text becomes a flag for each of its 100 commonest values.

    The features of all of an episode's treatments are added up, and include the dose times each
    correlation of target and treatment. If all training episodes have the same variables, each pair
    of a target and a treatment also gets its own doses, for the 100 commonest pairs.

    Each `fit` trains a fresh copy, and leaves your estimator as it is. Where that has a `cv`, as a
    search does, its folds divide units and not rows. Its own early stopping still holds out rows.

    Args:
        estimator: Any object with scikit-learn's `fit(X, y)` and `predict(X)`.
        lags: The number of rows of history among the features.

    Attributes:
        estimator: After `fit`, the fitted copy.
        name: The estimator's class, as results show it.
        trained_runs: Digests of the runs and units that `fit` saw, which `evaluate` refuses.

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
        has_methods = hasattr(estimator, "fit") and hasattr(estimator, "predict")
        if isinstance(estimator, type) or not has_methods:
            raise UsageError(f"expected an object with fit(X, y) and predict(X), not {estimator!r}")
        self.estimator, self.lags = estimator, checked_lags(lags)
        self.name = type(estimator).__name__
        self.trained_runs = b""
        self._original = estimator
        self._encoding: Encoding | None = None

    def fit(
        self,
        suite: SuiteLike,
        *,
        cache_dir: StrPath | None = None,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Fit the estimator on the queries that scoring counts.

        Those leave out self-queries, queries with no true value, diverged episodes, and queries
        with no history unless all are so. Where an episode has both arms, the estimator also
        learns each query's answer without the intervention.

        Args:
            suite: The training suite, its name or its path.
            cache_dir: The cache in which a name is looked up.
            storage_options: Settings for a suite at a URL, such as credentials.

        Returns:
            This model.

        Raises:
            UsageError: The suite has no query to train on.
        """
        opened = as_suite(suite, cache_dir, storage_options)
        features, truths = _examples(opened, self.lags)
        encoding = Encoding(features, truths)
        matrix, target = encoding.matrix(features), encoding.scaled(features, truths)
        reader = reader_of(opened)
        units = reader.index.arrow("unit").take(features.queries["episode"]).dictionary_encode()
        self.estimator = _fitted(self._original, matrix, target, units.indices.to_numpy())
        self._encoding = encoding
        self.trained_runs = Footprint(reader, opened.ids).marks().tobytes()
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
        if self._encoding is None:
            raise UsageError("this Regressor is not fitted; call fit(train) first")
        features = Features.of(problems, self.lags)
        matrix = self._encoding.matrix(features)
        scaled = real_array(self.estimator.predict(matrix)).ravel() if len(matrix) else np.zeros(0)
        if len(scaled) != len(matrix):
            raise UsageError(f"{self.name} gave {len(scaled):,} numbers for {len(matrix):,} rows")
        ends = np.cumsum([len(problem.query_target) for problem in problems])
        return np.split(self._encoding.unscaled(features, scaled), ends[:-1])


def _examples(suite: BenchmarkSuite, lags: int) -> tuple[Features, Array]:
    """The features and the answer of each query to train on, in each arm that has an answer."""
    parts, truths = [], []
    for chunk in reader_of(suite).chunks(suite.ids):
        rows, y_true = chunk.rows, answers(chunk)
        problems = list(problems_in(Shown(chunk, limits=suite.source.limits), fill=False))
        is_scored = ~np.isnan(y_true) & ~rows.self_queries.values
        parts.append(Features.of(problems, lags).where(is_scored))
        truths.append(y_true[is_scored])

        # Without these examples, a prediction for no intervention would be an extrapolation.
        y_obs = rows.y_obs.values
        is_paired = is_scored & ~np.isnan(y_obs) & rows.y_obs.each(rows.onset_step >= 0)
        if is_paired.any():
            untreated = list(map(without_intervention, problems))
            parts.append(Features.of(untreated, lags).where(is_paired))
            truths.append(y_obs[is_paired])
    if not any(map(len, parts)):
        raise UsageError(f"{suite!r} has no query to train on; add some with with_queries")
    features = Features.joined(parts)
    has_history = ~np.isnan(features.queries["target_mean"])
    if has_history.all() or not has_history.any():
        return features, np.concatenate(truths)
    return features.where(has_history), np.concatenate(truths)[has_history]


def _fitted(original: Any, matrix: Array, target: Array, units: Array) -> Any:
    """A fitted copy. The original may go on to another fold, and must not remember this one."""
    # scikit-learn's own copy also forgets any earlier fit, from which a warm start would go on.
    is_sklearn = hasattr(original, "__sklearn_clone__")
    estimator = original.__sklearn_clone__() if is_sklearn else deepcopy(original)
    parameters = estimator.get_params() if hasattr(estimator, "get_params") else {}
    splitters = {
        name: cv
        for name, cv in parameters.items()
        if name.rpartition("__")[2] == "cv" and _may_divide_units(cv, units)
    }
    if splitters:
        order = units.argsort(kind="stable")
        matrix, target = matrix[order], target[order]
        folds = {name: _UnitFolds(cv, units[order]) for name, cv in splitters.items()}
        estimator.set_params(**folds)
    estimator.fit(matrix, target)
    return estimator


def _may_divide_units(cv: Any, units: Array) -> bool:
    """Rows that the user listed, and "prefit", stay as they are."""
    if cv is None or isinstance(cv, Integral):
        return bool(units.max() + 1 < len(units))
    return hasattr(cv, "get_n_splits") and not hasattr(cv, "test_fold")  # of PredefinedSplit


class _UnitFolds:
    """A scikit-learn splitter that applies the user's `cv` to units. Rows are in order of unit."""

    def __init__(self, cv: Any, units: Array) -> None:
        self._units, numbers = units, np.arange(units.max() + 1)
        if len(numbers) < 2:
            raise UsageError("a search needs two units or more to train on, and there is one")
        if hasattr(cv, "split"):
            with warnings.catch_warnings(action="ignore"):  # some say that they need no groups
                self._folds = list(cv.split(numbers, groups=numbers))
        else:
            tests = np.array_split(numbers, min(cv or DEFAULT_FOLDS, len(numbers)))
            self._folds = [(np.setdiff1d(numbers, test), test) for test in tests]

    def get_n_splits(self, *_: Any, **__: Any) -> int:
        return len(self._folds)

    def split(self, X: Any, *_: Any, **__: Any) -> Iterator[tuple[Array, Array]]:
        units, n_rows = self._units, X.shape[0]
        if n_rows != len(units):
            # A search within a search gets some of the rows, and is not told which. They are still
            # in order of unit, so stretches of them divide few units.
            for test in np.array_split(np.arange(n_rows), min(max(len(self._folds), 2), n_rows)):
                yield np.setdiff1d(np.arange(n_rows), test), test
            return
        for train, test in self._folds:
            yield np.flatnonzero(np.isin(units, train)), np.flatnonzero(np.isin(units, test))
