import copy
import gc
import pickle

import numpy as np
import pytest

import dotime
from dotime import Problem
from tests.support import SHARED, arms, random_suite, row, suite_of, write_release

SAMPLES = sorted(SHARED.glob("samples/*"))


def problems(suite, **options):
    seen = []
    dotime.evaluate(lambda p: seen.append(p) or np.zeros(len(p.query_target)), suite, **options)
    return seen


def scrambled(episode, rng):
    """With noise for the answers, and for every undriven value from the onset on."""
    episode, steps = copy.deepcopy(episode), episode.intervention.steps
    undriven = np.ones(episode.x_obs.shape, bool)
    undriven[: steps[0] if steps else episode.query_time_idx.min(initial=episode.length)] = False
    undriven[:, list(episode.facts.drivers)] = False
    episode.x_obs[undriven] = rng.normal(size=undriven.sum())
    undriven[np.ix_(steps, episode.intervention.targets)] = False
    episode.x_int[undriven] = rng.normal(size=undriven.sum())
    episode.y_true[:] = rng.normal(size=len(episode.y_true))
    for key in {"y_causal_effect", "y_obs_latent"} & set(episode.metadata):
        episode.metadata[key] = rng.normal(size=len(episode.y_true)).tolist()
    return episode


@pytest.mark.parametrize("source", ["random", "interfere", *SAMPLES], ids=lambda s: str(s)[-24:])
def test_a_problem_does_not_depend_on_the_answers(source, benchmark_folder):
    if source == "random":
        suite = random_suite(0, n=60)[0]
    else:
        suite = dotime.open_suite(benchmark_folder if source == "interfere" else source)
    rng = np.random.default_rng(0)
    noisy = suite_of([scrambled(episode, rng) for episode in suite])
    pairs = list(zip(problems(suite), problems(noisy), strict=True))
    assert pairs
    for original, other in pairs:
        assert pickle.dumps(original) == pickle.dumps(other)


def test_a_problem_owns_its_arrays_and_reaches_nothing_else(benchmark_folder):
    problem = problems(dotime.open_suite(benchmark_folder))[0]
    reached, queue = [], [problem]
    while queue:
        reached.append(thing := queue.pop())
        if isinstance(thing, Problem | dotime.InterventionSpec | dict | list):
            queue += [child for child in gc.get_referents(thing) if not isinstance(child, type)]
    arrays = [thing for thing in reached if isinstance(thing, np.ndarray)]
    assert len(arrays) == 8
    assert all(array.base is None for array in arrays)
    assert not any(isinstance(thing, dotime.Episode) for thing in reached)
    assert not hasattr(problem, "y_true")
    assert not hasattr(problem, "x_int")
    assert list(problem.metadata) == ["query_time_idx"]
    assert np.isfinite(problem.x_obs[problem.onset :]).all(axis=0).tolist() == [
        True,
        False,
        False,
        True,
    ]


def test_observed_future_adds_the_whole_arm_and_is_recorded(demo):
    np.testing.assert_array_equal(problems(demo[:1], observed_future=True)[0].x_obs, demo[0].x_obs)
    assert dotime.evaluate("Mean", demo[:2], observed_future=True).settings["observed_future"]


def test_missing_history_is_filled_unless_the_model_is_mask_aware(tmp_path):
    x_obs, x_int = arms()
    x_obs[:5] = np.array([[np.nan, 2, np.nan, 4, np.nan], [np.nan] * 5, [1, 2, 3, 4, 5]]).T
    suite = dotime.open_suite(write_release(tmp_path, [row(x=(x_obs, x_int), obs_times=None)]))
    (filled,) = problems(suite)
    assert filled.history.T.tolist() == [[3, 2, 2, 4, 4], [0] * 5, [1, 2, 3, 4, 5]]
    assert filled.obs_mask.sum() == 7

    class CountsGaps:
        mask_aware = True

        def predict(self, problem):
            return np.isnan(problem.history).sum()

    assert dotime.evaluate(CountsGaps(), suite).queries.select("prediction", "mean").row(0) == (
        8,
        3,
    )


@pytest.mark.parametrize("observed_future", [False, True])
def test_a_batch_shows_exactly_the_cells_of_a_problem(benchmark_folder, observed_future):
    for suite in (random_suite(0, n=60)[0], dotime.open_suite(benchmark_folder)):
        batch = next(suite.batches(60, observed_future=observed_future))
        assert not batch["x_obs"][~batch["obs_mask"]].any()
        for problem in problems(suite, observed_future=observed_future, protocol="published"):
            own = problem.id, slice(problem.length), slice(problem.n_vars)
            np.testing.assert_array_equal(batch["obs_mask"][own], problem.obs_mask)
            shown = np.where(problem.obs_mask, problem.x_obs, 0)
            np.testing.assert_array_equal(batch["x_obs"][own], shown)
            assert batch["obs_mask"][problem.id].sum() == problem.obs_mask.sum()
