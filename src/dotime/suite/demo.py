"""Simulates a small linear causal model with known effects, for the demo, tests and benchmarks."""

from collections.abc import Iterator

import numpy as np

from dotime.core.episode import Episode
from dotime.core.intervention import InterventionSpec, InterventionType
from dotime.core.metadata import with_facts
from dotime.core.ragged import Floats
from dotime.published.errata import STRUCTURES, graph_of

DEMO_STRUCTURES = ("back_door", "front_door", "mediator", "observed_confounder")
MEMORY, COUPLING, NOISE = 0.5, 0.4, 0.3  # the weights of self-edges, other edges and noise


def simulate(weights: Floats, noise: Floats, held: Floats | None = None) -> Floats:
    """Run x[t] = x[t - 1] @ weights + noise[t], except where `held` gives a value.

    `weights` is (..., N, N), and `noise` and `held` are (..., T, N). `held` is NaN in free cells.
    """
    run = np.zeros_like(noise)
    for step in range(noise.shape[-2]):
        state = (run[..., step - 1, None, :] @ weights)[..., 0, :] + noise[..., step, :]
        if held is not None:
            state = np.where(np.isnan(held[..., step, :]), state, held[..., step, :])
        run[..., step, :] = state
    return run


def demo_episodes(count: int, length: int = 60, seed: int = 0) -> Iterator[Episode]:
    """Yield episodes in which A is held fixed for ten steps, and Y is queried at the last one."""
    rng, per_structure = np.random.default_rng(seed), count // len(DEMO_STRUCTURES)
    for number, structure in enumerate(DEMO_STRUCTURES):
        graph = graph_of(STRUCTURES[structure], continuous=True)
        n_vars = len(STRUCTURES[structure].columns)
        weights = np.zeros((n_vars, n_vars))
        for src, dst, _ in graph.edges or ():
            weights[src, dst] = MEMORY if src == dst else COUPLING
        noise = rng.normal(0, NOISE, (per_structure, length, n_vars))
        onsets = rng.integers(length // 3, length - 15, per_structure).tolist()
        values = rng.uniform(0.5, 2.5, per_structure).astype(np.float32).tolist()
        held = np.full_like(noise, np.nan)
        for i, onset in enumerate(onsets):
            held[i, onset : onset + 10, 0] = values[i]
        arms = np.stack([simulate(weights, noise), simulate(weights, noise, held)], 1)
        arms[..., list(graph.hidden)] = 0
        for i, (x_obs, x_int) in enumerate(arms.astype(np.float32)):
            window = list(range(onsets[i], onsets[i] + 10))
            yield Episode(
                x_obs,
                x_int,
                InterventionSpec([0], window, InterventionType.HARD, values[i]),
                y_true=x_int[window[-1], -1:],
                query_target=np.array([n_vars - 1]),
                query_time=np.array(window[-1:], np.float32),
                structure=structure,
                scm_id=number * per_structure + i,
                metadata=with_facts({}, graph._replace(tier=1 + i % 3, query_steps=(window[-1],))),
            )
