"""Small trials with one arm, and results for predictions that are given as numbers."""

import numpy as np
import polars as pl

import dotime


def trial(outcome, dose, **options):
    """The dose is given in the last row, where the outcome is asked for."""
    x = np.dstack([np.zeros(outcome.shape), outcome])
    x[:, -1, 0] = dose
    driven = np.zeros(x.shape, bool)
    driven[:, -1, 0] = True
    return dotime.from_arrays(
        x_int=x, driven=driven, var_names=["dose", "y"], targets=["y"], **options
    )


def scored(suite, predictions, **options):
    table = pl.DataFrame({"episode": list(suite.ids), "prediction": predictions})
    return dotime.score(table, suite, **options)
