"""With noise for every withheld value and every answer, each kind of input stays the same."""

import copy
import pickle

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import dotime
from tests.support import SHARED, random_suite, suite_of

SAMPLES = sorted(SHARED.glob("samples/*")) + sorted(SHARED.glob("interfere/*.zip"))
ANSWERS = {"x_int", "int_mask", "y_true", "query_mask", "diverged"}


def users_table():
    rng = np.random.default_rng(0)
    runs = pl.DataFrame(
        {"episode": patient, "time": 1.5 * day, "var": var, "regime": regime, "value": rng.normal()}
        for patient in "abc"
        for day in range(9)
        for var in ("dose", "level")
        for regime in ("obs", "int")
    ).sample(fraction=0.9, seed=0)
    doses = {"episode": list("abc"), "var": "dose", "start": 6, "end": 9, "value": 1.0}
    return dotime.from_frame(runs, doses, episodes={"episode": list("abc"), "outcome": [1, 2, 3]})


@pytest.fixture(params=["random", "table", "interfere", *SAMPLES], ids=lambda s: str(s)[-24:])
def suite(request, benchmark_folder):
    if request.param in ("random", "table"):
        return random_suite(0, n=60)[0] if request.param == "random" else users_table()
    return dotime.open_suite(benchmark_folder if request.param == "interfere" else request.param)


def scrambled(episode, rng):
    episode, steps = copy.deepcopy(episode), episode.intervention.steps
    withheld = np.ones(episode.x_obs.shape, bool)
    withheld[: steps[0] if steps else episode.query_time_idx.min(initial=episode.length)] = False
    withheld[:, list(episode.facts.drivers)] = False
    withheld[:, list(episode.facts.hidden)] = True
    episode.x_obs[withheld] = rng.normal(size=withheld.sum())
    if episode.obs_mask is not None:
        episode.obs_mask[withheld] = rng.random(withheld.sum()) < 0.5
    episode.x_int[:] = rng.normal(size=episode.x_int.shape)
    episode.y_true[:] = rng.normal(size=len(episode.y_true))
    for key in {"y_causal_effect", "y_obs_latent"} & set(episode.metadata):
        episode.metadata[key] = rng.normal(size=len(episode.y_true)).tolist()
    episode.metadata["outcome"] = rng.normal()
    return episode


def assert_same_inputs(batch, other):
    assert batch.keys() - ANSWERS == other.keys() - ANSWERS
    for key in batch.keys() - ANSWERS:
        np.testing.assert_equal(batch[key], other[key], key)
        assert getattr(batch[key], "dtype", None) == getattr(other[key], "dtype", None), key


@pytest.mark.slow
def test_no_input_depends_on_an_answer_or_a_withheld_value(suite):
    rng = np.random.default_rng(0)
    noisy = suite_of([scrambled(episode, rng) for episode in suite])
    for problem, other in zip(suite.problems(), noisy.problems(), strict=True):
        assert pickle.dumps(problem) == pickle.dumps(other)
        for frames in zip(problem.frames(), other.frames(), strict=True):
            assert_frame_equal(*frames, check_exact=True)
    for batches in zip(suite.batches(7), noisy.batches(7), strict=True):
        assert_same_inputs(*batches)
    tables = [one.features(lags=3).drop("suite") for one in (suite, noisy)]
    assert_frame_equal(*(table.drop("y_true") for table in tables), check_exact=True)
    assert not tables[0].equals(tables[1])


@pytest.mark.slow
@pytest.mark.parametrize("observed_future", [False, True])
def test_suites_episodes_and_problems_give_the_same_batch(suite, observed_future):
    suite = suite[::3][:20]
    batch = next(suite.batches(20, observed_future=observed_future))
    assert not batch["x_obs"][~batch["obs_mask"]].any()
    of_episodes = dotime.collate(list(suite), observed_future=observed_future)
    np.testing.assert_equal(of_episodes, batch)
    of_problems = dotime.collate(list(suite.problems(observed_future=observed_future)))
    assert batch.keys() - of_problems.keys() == ANSWERS
    assert_same_inputs(batch, of_problems)
