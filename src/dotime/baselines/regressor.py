"""This module lets any scikit-learn style regressor be trained and scored as a model."""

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
    history and clipped to between -50 and 50, and predictions are scaled back. A flat history has
    no spread, so `fit` learns a substitute for each variable. Times are in units of the episode's
    mean gap between rows. A static attribute that is text is one-hot encoded, for its 100 most
    common values.

    If an episode has several treatments, their features are summed. These features include the dose
    times each correlation between the target and the treatment. If all training episodes have the
    same variables, the 100 most common pairs of a target and a treatment also get dose columns of
    their own.

    Each call of `fit` trains a fresh copy, and leaves your estimator unchanged. If the estimator
    has a `cv` parameter, as a grid search does, its folds keep all the rows of a unit (such as a
    patient) together. An estimator's own early stopping still holds out single rows.

    Args:
        estimator: Any object with scikit-learn's `fit(X, y)` and `predict(X)`.
        lags: The number of rows of history among the features.

    Attributes:
        estimator: After `fit`, the fitted copy.
        name: The name of the estimator's class, which results show as the model's name.
        trained_runs: Digests of the runs and units that `fit` saw. `evaluate` uses them to refuse
            episodes that the model was trained on.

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

        Training leaves out self-queries, queries with no true value, and diverged episodes. It also
        leaves out queries with no history, unless no query has one. Where an episode has both arms,
        the estimator also learns each query's answer without the intervention.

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
        """Predict one problem.

        Args:
            problem: What the model may see of an episode.

        Returns:
            A number for each query.

        Raises:
            UsageError: The model is not fitted, or was fitted with other static attributes.
        """
        return self.predict_batch([problem])[0]

    def predict_batch(self, problems: Sequence[Problem]) -> list[Array]:
        """Predict several problems in one call of the estimator.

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
    """Return the features and answers to train on, from each arm in which a query has an answer."""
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
    """Fit and return a copy of the estimator, so that the original can be reused on other data."""
    # scikit-learn's clone also drops any earlier fit, which a warm start would continue from.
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
    """Return whether `cv` should be applied to units, since it could split a unit's rows.

    Folds that the user listed row by row, and "prefit", are left alone.
    """
    if cv is None or isinstance(cv, Integral):
        return bool(units.max() + 1 < len(units))
    return hasattr(cv, "get_n_splits") and not hasattr(cv, "test_fold")  # of PredefinedSplit


class _UnitFolds:
    """A scikit-learn splitter that applies the user's `cv` to units. Rows are sorted by unit."""

    def __init__(self, cv: Any, units: Array) -> None:
        self._units, numbers = units, np.arange(units.max() + 1)
        if len(numbers) < 2:
            raise UsageError("a search needs two units or more to train on, and there is one")
        if hasattr(cv, "split"):
            # Some splitters warn that they ignore groups.
            with warnings.catch_warnings(action="ignore"):
                self._folds = list(cv.split(numbers, groups=numbers))
        else:
            tests = np.array_split(numbers, min(cv or DEFAULT_FOLDS, len(numbers)))
            self._folds = [(np.setdiff1d(numbers, test), test) for test in tests]

    def get_n_splits(self, *_: Any, **__: Any) -> int:
        return len(self._folds)

    def split(self, X: Any, *_: Any, **__: Any) -> Iterator[tuple[Array, Array]]:
        units, n_rows = self._units, X.shape[0]
        if n_rows != len(units):
            # A nested search gets only some of the rows, and is not told which. They are still
            # sorted by unit, so contiguous folds split few units.
            for test in np.array_split(np.arange(n_rows), min(max(len(self._folds), 2), n_rows)):
                yield np.setdiff1d(np.arange(n_rows), test), test
            return
        for train, test in self._folds:
            yield np.flatnonzero(np.isin(units, train)), np.flatnonzero(np.isin(units, test))
