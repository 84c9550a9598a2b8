"""Models to compare with."""

from dotime.baselines.catalog import available, get
from dotime.baselines.chronos2 import Chronos2
from dotime.baselines.regressor import Regressor

__all__ = ["Chronos2", "Regressor", "available", "get"]
