"""The simplest published baselines. None of them looks at the intervention."""

import numpy as np

from dotime.core.tensors import Array, to_numpy
from dotime.inputs.problem import Problem


class Zero:
    """Predicts 0.

    Example:
        >>> dotime.evaluate("Zero", "demo").model
        'Zero'
    """

    name = "Zero"

    def predict(self, problem: Problem) -> Array:
        """Predict one Problem.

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
        """Predict one Problem.

        Args:
            problem: What the model may see of an episode.

        Returns:
            A number for each query.
        """
        history = to_numpy(problem.history)
        means = history.cumsum(0, np.float64)[-1:].sum(0) / max(len(history), 1)
        return means[to_numpy(problem.query_target)]


class AR1:
    """Predicts the queried variable's last value before the onset.

    Example:
        >>> dotime.evaluate("AR1", "demo").model
        'AR1'
    """

    name = "AR1"

    def predict(self, problem: Problem) -> Array:
        """Predict one Problem.

        Args:
            problem: What the model may see of an episode.

        Returns:
            A number for each query.
        """
        if not problem.onset:
            return Zero().predict(problem)
        last = to_numpy(problem.x_obs[problem.onset - 1])
        return last[to_numpy(problem.query_target)]
