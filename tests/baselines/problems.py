"""Problems whose right answers are known, and checks that hold for any baseline."""

from dataclasses import replace

import numpy as np

from dotime import InterventionSpec, Problem

NOTHING = InterventionSpec([], [], "hard", 0.0)


def problem_of(history, intervention=NOTHING, queries=(), *, future=None, edges=None, **changes):
    """`queries` are (step, var). `future` is 20 rows of NaN, unless it has drivers' values."""
    onset, n_vars = history.shape
    x_obs = np.vstack([history, np.full((20, n_vars), np.nan) if future is None else future])
    steps, variables = np.array(queries, dtype=int).reshape(-1, 2).T
    names = [f"x{var}" for var in range(n_vars)]
    problem = Problem(
        x_obs=x_obs,
        obs_mask=np.isfinite(x_obs),
        obs_times=None,
        times=np.arange(len(x_obs), dtype=float),
        intervention=intervention,
        onset=onset,
        drivers=[] if future is None else np.flatnonzero(np.isfinite(future[0])).tolist(),
        query_target=variables,
        query_time=steps,
        query_time_idx=steps,
        structure=None,
        scm_id=None,
        id=None,
        var_names=names,
        static={},
        graph=edges and {"columns": names, "latent": [], "hidden": [], "edges": edges},
    )
    return replace(problem, **changes)


def assert_sound(answer, problem):
    """A finite number for each query, at each level and in order."""
    levels = [answer[level] for level in sorted(answer)] if isinstance(answer, dict) else [answer]
    assert np.shape(levels)[1:] == (len(problem.query_target),)
    assert np.isfinite(levels).all()
    assert (np.diff(levels, axis=0) >= 0).all()
