"""With noise for every withheld value and every answer, each kind of input stays the same."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import dotime
from dotime.inputs import treatments, visibility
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


def short_name(source):
    return str(source)[-24:]


@pytest.fixture(params=["random", "table", "interfere", *SAMPLES], ids=short_name)
def suite(request, benchmark_folder):
    if request.param == "one arm":
        return one_arm_suite("int", 1)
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


def assert_nothing_tells_them_apart(suite, noisy):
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
def test_no_input_depends_on_an_answer_or_a_withheld_value(suite):
    rng = np.random.default_rng(0)
    assert_nothing_tells_them_apart(suite, suite_of([scrambled(episode, rng) for episode in suite]))


@pytest.mark.slow
def test_no_input_depends_on_history_that_was_cut():
    rng = np.random.default_rng(0)
    suite, noisy = random_suite(0, n=60)[0], []
    for episode, problem in zip(suite, suite.problems(), strict=True):
        noisy.append(scrambled(episode, rng))
        noisy[-1].x_obs[: max(problem.onset - 2, 0)] += 1
    assert_nothing_tells_them_apart(*(s.with_inputs(history=2) for s in (suite, suite_of(noisy))))


def one_arm_suite(arm, future_seed):
    """The same up to each last query. After it the doses, drivers, clocks and lengths differ.

    Variables 0 and 1 may be treated, 2 is a driver, and 3 is asked for.
    """
    past, future = np.random.default_rng(0), np.random.default_rng(future_seed)
    shape, steps = (60, 12, 4), np.arange(12)[:, None]
    onset = past.integers(1, 6, (60, 1, 1))
    last_query = onset + past.integers(0, 4, onset.shape)

    def either(draw):
        return np.where(steps <= last_query, draw(past), draw(future))

    x = either(lambda rng: rng.integers(1, 3, shape).astype(float))  # doses are often constant
    x[..., 2:] = either(lambda rng: rng.normal(size=shape))[..., 2:]
    x[..., 3] += ((steps >= onset) * future.normal(size=onset.shape))[..., 0]
    driven = either(lambda rng: rng.random(shape) < 0.4) & (steps >= onset) & [1, 1, 0, 0]
    driven |= (steps == onset) & [True, False, False, False]
    arms = {"x_int": x, "driven": driven} if arm == "int" else {"x_obs": x}
    return dotime.from_arrays(
        **arms,
        queries=((steps == onset) | (steps == last_query)) & [False, False, False, True],
        length=last_query.ravel() + future.integers(1, 4, 60),
        times=either(lambda rng: rng.random(shape) + 0.1)[..., 0].cumsum(axis=1),
        drivers=[2],
    )


@pytest.mark.slow
@pytest.mark.parametrize("arm", ["obs", "int"])
def test_with_one_arm_no_input_depends_on_anything_after_the_last_query(arm):
    assert_nothing_tells_them_apart(one_arm_suite(arm, 1), one_arm_suite(arm, 2))


def plant_later_rows(patch):
    init = visibility.Shown.__init__
    patch.setattr(visibility.Shown, "__init__", lambda *args: init(*args, uncut=True))


def plant_the_type_of_later_doses(patch):
    between = treatments.Treatments.between

    def leaking(self, *args, **options):
        return replace(between(self, *args, **options), kinds=self.kinds)

    patch.setattr(treatments.Treatments, "between", leaking)


def plant_the_first_row_of_the_response(patch):
    history_rows = visibility.history_rows
    patch.setattr(visibility, "history_rows", lambda rows: history_rows(rows) + 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "plant", [plant_later_rows, plant_the_type_of_later_doses, plant_the_first_row_of_the_response]
)
def test_a_planted_leak_fails_that_test(monkeypatch, plant):
    suites = one_arm_suite("int", 1), one_arm_suite("int", 2)
    plant(monkeypatch)
    with pytest.raises(AssertionError):
        assert_nothing_tells_them_apart(*suites)


def test_with_one_arm_the_doses_up_to_the_last_query_are_shown():
    suite = one_arm_suite("int", 1)
    for episode, problem in zip(suite, suite.problems(), strict=True):
        assert problem.length == episode.query_time_idx.max() + 1
        doses = np.full((2, problem.length, 4), np.nan)
        for grid, spec in zip(doses, (episode.intervention, problem.intervention), strict=True):
            grid[:, spec.targets] = spec(np.arange(problem.length)).reshape(problem.length, -1)
        np.testing.assert_array_equal(*doses)


@pytest.mark.parametrize(
    "suite", ["random", "table", "interfere", "one arm", *SAMPLES], indirect=True, ids=short_name
)
@pytest.mark.parametrize(("observed_future", "history"), [(False, None), (True, None), (False, 2)])
def test_suites_episodes_and_problems_give_the_same_batch(suite, observed_future, history):
    suite = suite[::3][:20].with_inputs(history=history)
    batch = next(suite.batches(20, observed_future=observed_future))
    assert not batch["x_obs"][~batch["obs_mask"]].any()
    of_episodes = dotime.collate(list(suite), observed_future=observed_future)
    np.testing.assert_equal(of_episodes, batch)
    of_problems = dotime.collate(list(suite.problems(observed_future=observed_future)))
    assert batch.keys() - of_problems.keys() == ANSWERS
    assert_same_inputs(batch, of_problems)
