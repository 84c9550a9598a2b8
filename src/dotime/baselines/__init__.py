"""Baseline models to compare your own model with.

`available` lists the baselines that need no training, and `get` creates one by name. `Regressor`
trains a scikit-learn style estimator on a suite.
"""

from collections.abc import Callable
from typing import Any

from dotime.baselines.chronos2 import Chronos2
from dotime.baselines.paper import AR1, IV2SLS, VAROLS, BackDoorOLS, Mean, NaiveOLS, Zero
from dotime.baselines.regressor import Regressor
from dotime.baselines.varx import VARX
from dotime.errors import unknown

__all__ = ["Chronos2", "Regressor", "available", "get"]

_BASELINES: dict[str, Callable[[], Any]] = {
    model.name: model
    for model in (Zero, Mean, AR1, VAROLS, NaiveOLS, BackDoorOLS, IV2SLS, VARX, Chronos2)
}


def available() -> list[str]:
    """List the names of the baselines, which `get` and `evaluate` accept.

    Returns:
        The name of each baseline, as results show it.

    Example:
        >>> dotime.baselines.available()[:3]
        ['Zero', 'Mean', 'AR1']
    """
    return list(_BASELINES)


def get(name: str) -> Any:
    """Create the baseline that has the given name.

    Args:
        name: One of `available()`.

    Returns:
        A new model, with `name` and `predict(problem)`.

    Raises:
        NotFoundError: No baseline has that name.

    Example:
        >>> problem = next(dotime.load_benchmark("demo").problems())
        >>> dotime.baselines.get("Zero").predict(problem)
        array([0.])
    """
    if name not in _BASELINES:
        raise unknown("baseline", name, _BASELINES)
    return _BASELINES[name]()
