import pickle

import numpy as np
import pytest

import dotime
from dotime import Episode, InterventionSpec
from tests.support import interfere_document, random_suite, write_json

nan = np.nan
CLOCK = np.array([0.0, 1, 3, 7, 8, 10, 20])


def episode_with(spec, clock=CLOCK):
    arm = np.zeros((len(CLOCK), 3))
    return Episode(arm, arm, spec, np.zeros(1), np.zeros(1, int), np.zeros(1), obs_times=clock)


@pytest.mark.parametrize("kind", ["time_varying", "soft"])
def test_it_is_linear_in_clock_time_and_nan_across_a_gap(kind):
    at = episode_with(InterventionSpec([0], [1, 2, 3, 5], kind, [2.0, 4, 0, 9])).interpolator
    times = [0.99, 1, 2, 3, 4, 7, 7.01, 8, 9.99, 10, 10.01, nan, np.inf, -np.inf]
    expected = [nan, 2, 3, 4, 3, 0, nan, nan, nan, 9, nan, nan, nan, nan]
    np.testing.assert_array_equal(at(times), expected)
    assert isinstance(at(2), float)
    assert at(np.ones((2, 0, 4))).shape == (2, 0, 4)


def test_without_a_clock_the_time_is_the_step():
    spec = InterventionSpec([0], [2], "hard", 1.5, last_step=4)
    values = episode_with(spec, clock=None).interpolator([1.5, 2, 3.5, 4, 4.5])
    np.testing.assert_array_equal(values, [nan, 1.5, 1.5, 1.5, nan])


def test_targets_on_their_own_schedules_are_nan_where_each_is_not_driven():
    driven = np.zeros((1, 7, 3), bool)
    driven[0, 1:3, 0] = driven[0, 2:4, 2] = True
    x_int = np.arange(21.0).reshape(1, 7, 3)
    episode = dotime.from_arrays(x_int=x_int, driven=driven, times=CLOCK[None])[0]
    assert episode.interpolator.targets == [0, 2]
    expected = [[3, nan], [4.5, nan], [6, 8], [nan, 9.5], [nan, 11]]
    np.testing.assert_array_equal(episode.interpolator([1, 2, 3, 5, 7]), expected)


def test_a_time_that_misses_the_window_by_rounding_is_inside_it():
    clock = np.array([0, 0.1, 0.2, 0.3, 120.1, 120.2, 120.3])
    at = episode_with(InterventionSpec([0], [3, 5], "time_varying", [1.0, 2]), clock).interpolator
    assert at([3 * 0.1, 0.7 - 0.4, 120.2]).tolist() == [1, 1, 2]
    assert at(np.float32(120.2)) == 2


@pytest.mark.parametrize("seed", range(2))
def test_at_every_step_it_equals_the_intervention_and_it_pickles(seed):
    for episode in random_suite(seed)[0]:
        at, times = pickle.loads(pickle.dumps(episode.interpolator)), episode.times
        levels = episode.intervention(np.arange(episode.length))
        np.testing.assert_array_equal(at(times), levels)
        halfway = at((times[:-1].astype(float) + times[1:]) / 2)
        np.testing.assert_allclose(halfway, (levels[:-1] + levels[1:]) / 2, atol=1e-12)


def test_it_agrees_with_interferes_interpolation(tmp_path):
    document = interfere_document(causal_resp_exog_idxs=[3, 2, 0, 1], target_idx=None)
    episode = dotime.open_suite(write_json(tmp_path / "A.json", document))[0]
    signals = episode.scenario.do_intervention
    times = np.linspace(*episode.scenario.forecast_t[[0, -1]], 101)
    columns = [signals.iv_idxs.index(var) for var in episode.interpolator.targets]
    assert len(columns) == 2
    expected = signals.eval_at_times(times)[:, columns]
    np.testing.assert_allclose(episode.interpolator(times), expected, atol=1e-12)


def test_a_model_gets_the_same_function_whatever_history_it_sees(demo):
    problem = next(demo.with_inputs(history=3).problems())
    times = np.linspace(0, 59, 200)
    np.testing.assert_array_equal(
        problem.interpolator(times - problem.first_step + problem.times[0]),
        demo[0].interpolator(times),
    )


def test_an_intervention_refuses_a_fraction_of_a_step(demo):
    spec = demo[0].intervention
    assert spec(float(spec.window[0])) == spec(spec.window[0])
    for steps in (30.5, [1, 30.5], -0.5):
        with pytest.raises(dotime.UsageError, match=r"not -?3?0\.5.*episode\.interpolator"):
            spec(steps)


def test_what_is_no_time_or_no_clock_is_refused():
    spec = InterventionSpec([0], [1, 2], "hard", 1.0)
    with pytest.raises(dotime.UsageError, match="must be a number"):
        episode_with(spec).interpolator(np.datetime64("2020-01-01"))
    with pytest.raises(dotime.DataError, match="must increase"):
        episode_with(spec, CLOCK[::-1]).interpolator(1)
    with pytest.raises(dotime.DataError, match="has 7 steps"):
        episode_with(InterventionSpec([0], [9], "hard", 1.0)).interpolator(1)
