"""This module has the baselines of the DoTime paper.

Zero, Mean, AR1 and VAR-OLS ignore the intervention. NaiveOLS, BackDoorOLS and IV2SLS regress the
queried variable on the treatment.
"""

import numpy as np

from dotime.baselines.varx import descendants
from dotime.core.numbers import to_numpy
from dotime.core.ragged import Array
from dotime.inputs.problem import Problem

MIN_HISTORY = 4
BACK_DOOR_STRUCTURES = ("back_door", "observed_confounder", "confounder_mediator")
# An instrument that explains less of the treatment's variance is too weak to use.
MIN_EXPLAINED = 0.1


class Zero:
    """Predicts 0.

    Example:
        >>> dotime.evaluate("Zero", "demo").model
        'Zero'
    """

    name = "Zero"

    def predict(self, problem: Problem) -> Array:
        """Predict one problem.

        Args:
            problem: What the model may see of an episode.

        Returns:
            A number for each query.
        """
        return np.zeros(len(problem.query_target))


class Mean:
    """Predicts the queried variable's mean before the onset.

    Example:
        >>> dotime.evaluate("Mean", "demo").model
        'Mean'
    """

    name = "Mean"

    def predict(self, problem: Problem) -> Array:
        """Predict one problem.

        Args:
            problem: What the model may see of an episode.

        Returns:
            A number for each query.
        """
        history = to_numpy(problem.history)
        if not len(history):
            return Zero().predict(problem)
        # Add row by row, as scoring does, because `sum` would round differently.
        means = history.cumsum(axis=0, dtype=np.float64)[-1] / len(history)
        predictions: Array = means[to_numpy(problem.query_target)]
        return predictions


class AR1:
    """Predicts the queried variable's last value before the onset.

    Example:
        >>> dotime.evaluate("AR1", "demo").model
        'AR1'
    """

    name = "AR1"

    def predict(self, problem: Problem) -> Array:
        """Predict one problem.

        Args:
            problem: What the model may see of an episode.

        Returns:
            A number for each query.
        """
        if not problem.onset:
            return Zero().predict(problem)
        last = to_numpy(problem.x_obs[problem.onset - 1])
        predictions: Array = last[to_numpy(problem.query_target)]
        return predictions


class VAROLS:
    """A vector autoregression with three lags, which predicts one step past the rows it is shown.

    It ignores the intervention and the query's step. It is normally fitted to the history. With
    `observed_future=True` it is fitted to the whole observational arm, as in the paper.

    Example:
        >>> dotime.evaluate("VAR-OLS", "demo").model
        'VAR-OLS'
    """

    name = "VAR-OLS"

    def predict(self, problem: Problem) -> Array:
        """Predict one problem.

        Args:
            problem: What the model may see of an episode.

        Returns:
            A number for each query.
        """
        lags, x_obs = 3, to_numpy(problem.x_obs).astype(np.float64)
        shown = x_obs if np.isfinite(x_obs).all() else x_obs[: problem.onset]
        if len(shown) <= lags:
            return Mean().predict(problem)
        mean, asked = shown.mean(axis=0), to_numpy(problem.query_target)
        centred = shown - mean
        lagged = np.hstack([centred[lags - lag : len(shown) + 1 - lag] for lag in (1, 2, 3)])
        predictions: Array = (mean + lagged[-1] @ _ridge(lagged[:-1], centred[lags:], 1e-3))[asked]
        return predictions


class _TreatmentRegression:
    """The base of the baselines that regress each queried variable on the first treatment.

    Where `_level` gives no estimate, the prediction is the mean of the variable's history.
    """

    def predict(self, problem: Problem) -> Array:
        """Predict one problem.

        Args:
            problem: What the model may see of an episode.

        Returns:
            A number for each query.
        """
        answers, asked = Mean().predict(problem), to_numpy(problem.query_target)
        if problem.onset >= MIN_HISTORY and problem.intervention.targets:
            history = to_numpy(problem.history).astype(np.float64)
            for var in np.unique(asked).tolist():
                level = self._level(problem, history, problem.intervention.targets[0], var)
                if level is not None:
                    answers[asked == var] = level
        return answers

    def _level(self, problem: Problem, history: Array, treated: int, var: int) -> float | None:
        raise NotImplementedError


class NaiveOLS(_TreatmentRegression):
    """Regresses the queried variable on the treatment and its own last value, with no adjustment.

    It predicts the mean fitted value with the treatment set to the dose.

    Example:
        >>> dotime.evaluate("NaiveOLS", "demo").model
        'NaiveOLS'
    """

    name = "NaiveOLS"

    def _level(self, problem: Problem, history: Array, treated: int, var: int) -> float | None:
        return _adjusted_mean(problem, history, treated, var, [])


class BackDoorOLS(_TreatmentRegression):
    """`NaiveOLS` adjusted for the observed confounders, in the structures that have them.

    In any other structure it predicts the history's mean.

    Example:
        >>> dotime.evaluate("BackDoorOLS", "demo").model
        'BackDoorOLS'
    """

    name = "BackDoorOLS"

    def _level(self, problem: Problem, history: Array, treated: int, var: int) -> float | None:
        base, _, driver = (problem.structure or "").partition("+")
        if driver:
            applies = driver.endswith("_observed") and base in (*BACK_DOOR_STRUCTURES, "bi_variate")
        else:
            applies = base in BACK_DOOR_STRUCTURES
        if not applies:
            return None
        left_out = {treated, var}
        # Recognise the outcome by its having no descendants, since it may be in any column.
        if problem.graph and descendants(problem.graph["edges"], var) == {var}:
            left_out |= descendants(problem.graph["edges"], treated) | {*problem.graph["hidden"]}
        adjusted = [other for other in range(problem.n_vars) if other not in left_out]
        return _adjusted_mean(problem, history, treated, var, adjusted)


class IV2SLS(_TreatmentRegression):
    """Two-stage least squares, with every other variable as an instrument.

    It predicts the history's mean outside the structure `instrumental_variable`, and where the
    instruments explain under a tenth of the treatment's variance.

    Example:
        >>> dotime.evaluate("IV2SLS", "demo").model
        'IV2SLS'
    """

    name = "IV2SLS"

    def _level(self, problem: Problem, history: Array, treated: int, var: int) -> float | None:
        if problem.structure != "instrumental_variable":
            return None
        treatment, outcome = history[:, treated], history[:, var]
        instruments = _with_intercept(np.delete(history, [treated, var], axis=1))
        fitted = instruments @ _ridge(instruments, treatment)
        if not fitted.var() >= MIN_EXPLAINED * treatment.var() > 0:
            return None
        slope = _ridge(_with_intercept(fitted), outcome)[1]
        return float(outcome.mean() + slope * (_dose(problem, treatment) - treatment.mean()))


def _adjusted_mean(
    problem: Problem, history: Array, treated: int, var: int, adjusted: list[int]
) -> float:
    present = history[1:]
    regressors = _with_intercept(present[:, [treated, *adjusted]], history[:-1, var])
    typical = regressors.mean(axis=0)
    typical[1] = _dose(problem, present[:, treated])
    return float(typical @ _ridge(regressors, present[:, var]))


def _dose(problem: Problem, treatment: Array) -> float:
    """Return the intervention's value if it is one number, and otherwise the treatment's mean."""
    values = problem.intervention.values
    is_number = not callable(values) and np.ndim(values) == 0 and np.isfinite(float(values))
    return float(values if is_number else treatment.mean())


def _with_intercept(*columns: Array) -> Array:
    return np.column_stack([np.ones(len(columns[0])), *columns])


def _ridge(regressors: Array, outcome: Array, penalty: float = 1e-6) -> Array:
    # The normal equations would be singular for large values in collinear columns.
    left, singular, right = np.linalg.svd(regressors, full_matrices=False)
    is_real = singular > singular[0] * np.finfo(float).eps * max(regressors.shape)
    coefficients: Array = (right.T * (is_real * singular / (singular**2 + penalty))) @ (
        left.T @ outcome
    )
    return coefficients
