"""The published baselines. None of them looks at the intervention."""

import numpy as np

from dotime.core.tensors import Array, to_numpy
from dotime.inputs.problem import Problem


class Zero:
    """Predicts 0."""

    name = "Zero"

    def predict(self, problem: Problem) -> Array:
        return np.zeros(len(problem.query_target))


class Mean:
    """Predicts the queried variable's mean before the onset."""

    name = "Mean"

    def predict(self, problem: Problem) -> Array:
        history = to_numpy(problem.history)
        means = np.add.reduce(history, 0, np.float64) / max(len(history), 1)
        return means[to_numpy(problem.query_target)]


class AR1:
    """Predicts the queried variable's last value before the onset."""

    name = "AR1"

    def predict(self, problem: Problem) -> Array:
        if not problem.onset:
            return Zero().predict(problem)
        last = to_numpy(problem.x_obs[problem.onset - 1])
        return last[to_numpy(problem.query_target)]
