"""Models to compare with."""

from dotime.baselines.regressor import Regressor

__all__ = ["Regressor"]
