"""A Problem as two wide frames, the form that forecasters with covariates take."""

from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from dotime.core.tensors import to_numpy

if TYPE_CHECKING:
    from dotime.inputs.problem import Problem


def past_and_future(problem: "Problem") -> tuple[pl.DataFrame, pl.DataFrame]:
    x_obs, is_observed = to_numpy(problem.x_obs), to_numpy(problem.obs_mask)
    spec, names, onset = problem.intervention, problem.var_names, problem.onset
    steps = np.arange(problem.length)
    doses = np.broadcast_to(
        spec(steps).reshape(len(steps), -1), (len(steps), len(spec.targets))
    ).astype(x_obs.dtype)

    def unused(name: str) -> str:
        return unused(f"_{name}") if name in names else name

    shared: dict[str, Any] = {unused("step"): steps, unused("time"): to_numpy(problem.times)}
    needed = {*spec.targets, *problem.drivers, *problem.query_target.tolist()}
    past = shared | {
        name: x_obs[:, var]
        for var, name in enumerate(names)
        if var in needed or is_observed[:onset, var].any()
    }
    future = shared | {names[var]: x_obs[:, var] for var in sorted(problem.drivers)}
    for var, dose in zip(spec.targets, doses.T, strict=True):
        if spec.intervention_type == "soft":
            added = unused(f"{names[var]}_added")
            past[added] = future[added] = np.nan_to_num(dose)
        else:
            future[names[var]] = dose
    end = int(to_numpy(problem.query_time_idx).max(initial=onset - 1)) + 1
    # Both have their columns in the same order: some forecasters match covariates by position.
    return (
        pl.DataFrame({name: column[:onset] for name, column in past.items()}, nan_to_null=True),
        pl.DataFrame({n: future[n][onset:end] for n in past if n in future}, nan_to_null=True),
    )
