"""Models to compare with."""

from dotime.baselines.catalog import available, get
from dotime.baselines.regressor import Regressor

__all__ = ["Regressor", "available", "get"]
