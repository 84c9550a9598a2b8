import gc

import numpy as np
import pytest

import dotime
from dotime import Problem
from tests.support import arms, intervention, random_suite, row, write_release


def problems(suite, **options):
    seen = []
    dotime.evaluate(lambda p: seen.append(p) or np.zeros(len(p.query_target)), suite, **options)
    return seen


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


def test_on_interfere_the_history_runs_through_the_last_training_row(benchmark_folder):
    suite = dotime.open_suite(benchmark_folder)
    problem, data = next(suite.problems()), suite[0].scenario
    np.testing.assert_array_equal(problem.history[1:], data.train_states)
    assert problem.onset == problem.query_time_idx[0] == problem.intervention.window[1]


def test_a_graph_is_shown_unless_the_publisher_drew_it(tmp_path):
    graphs = [{"edges": [[0, 2, 1]]}, {"edges": [[0, 2, 1]], "k_sampled": 2}]
    rows = [row(metadata={"query_time_idx": [7], "graph": graph}) for graph in graphs]
    rows.append(row(structure="unobserved_confounder"))
    suite = dotime.open_suite(write_release(tmp_path, rows, name="dot-Wide-v1"))
    declared, drawn, named = suite.problems()
    assert declared.graph["edges"] == [[0, 2, 1]]
    for copy in (suite.save(tmp_path / "copy").problems(), map(dotime.Problem.from_episode, suite)):
        assert [problem.graph for problem in copy] == [declared.graph, None, named.graph]
    assert (named.var_names, named.graph["hidden"]) == (["A", "U", "Y"], [1])
    assert [1, 2, 0] in named.graph["edges"]
    assert (drawn.var_names, drawn.graph) == (["x0", "x1", "x2"], None)


def test_frames_hold_the_past_and_only_the_known_future(tmp_path):
    x_obs, _ = arms(n_vars=4)
    graph = {"columns": ["dose", "time", "y", "u"], "hidden": [3]}
    metadata = {"query_time_idx": [8], "graph": graph, "dotime": {"drivers": [1]}}
    rows = [
        row(x=(x_obs, x_obs), metadata=metadata, intervention_json=intervention([0], [5, 7], kind))
        for kind in ("hard", "soft")
    ]
    (past, future), (soft_past, soft_future) = (
        problem.frames() for problem in dotime.open_suite(write_release(tmp_path, rows)).problems()
    )
    assert past.columns == ["step", "_time", "dose", "time", "y"]
    np.testing.assert_array_equal(past[:, 2:], x_obs[:5, :3])
    assert future.drop("_time").to_dict(as_series=False) == {
        "step": [5, 6, 7, 8],
        "dose": [2, None, 2, None],
        "time": x_obs[5:9, 1].tolist(),
    }
    assert "dose" not in soft_future
    assert [*soft_past["dose_added"], *soft_future["dose_added"]] == [0] * 5 + [2, 0, 2, 0]


@pytest.mark.parametrize("seed", [0, 1])
def test_the_intervention_is_the_episodes_with_every_driven_step_in_its_times(seed, tmp_path):
    window = row(metadata={"query_time_idx": [7], "window_end_idx": 8})
    stored_as_onset = dotime.open_suite(write_release(tmp_path, [window]))
    assert next(stored_as_onset.problems()).intervention.times == [5, 6, 7, 8]
    suite = random_suite(seed, n=60)[0]
    for part in (suite, suite[::-1], stored_as_onset):
        for episode, problem in zip(part, part.problems(), strict=True):
            assert problem.intervention.times == list(episode.intervention.steps)
            assert problem.intervention == episode.intervention
