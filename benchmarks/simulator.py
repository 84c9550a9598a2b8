"""This module is a toy simulator, whose episodes have 48 steps and 4 float32 variables."""

import numpy as np

PART_EPISODES, LENGTH = 10_000, 48
DECLARED = {
    "var_names": ["A", "X", "M", "Y"],
    "targets": ["Y"],
    "edges": [("X", "A", 0), ("X", "Y", 0), ("A", "M", 1), ("M", "Y", 0)],
}


def make(part, n=PART_EPISODES):
    """From an onset of its own, each episode's treatment is held at a dose of its own."""
    rng = np.random.default_rng(part)
    x_obs = rng.standard_normal((n, LENGTH, 4), np.float32)
    x_obs[:, :, 0] += x_obs[:, :, 1]
    x_int, driven = x_obs.copy(), np.zeros(x_obs.shape, bool)
    driven[:, :, 0] = np.arange(LENGTH) >= rng.integers(16, 40, (n, 1))
    doses = rng.standard_normal((n, 1), np.float32)
    x_int[:, :, 0] = np.where(driven[:, :, 0], doses, x_obs[:, :, 0])
    for arm in (x_obs, x_int):
        arm[:, 1:, 2] += arm[:, :-1, 0]
        arm[:, :, 3] += arm[:, :, 1] + arm[:, :, 2]
    return {"x_obs": x_obs, "x_int": x_int, "driven": driven, **DECLARED}
