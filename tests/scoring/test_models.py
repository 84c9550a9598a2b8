"""Every kind of model, on every kind of suite."""

import functools
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import dotime
from dotime import InterventionSpec
from tests.scoring.models import Drift
from tests.support import arms, random_suite, row, suite_of, write_release


def last_value(problem):
    return problem.history[-1, problem.query_target]


class InBatches:
    def __init__(self, answer=last_value):
        self.answer, self.sizes = answer, []

    def predict_batch(self, problems):
        self.sizes.append(len(problems))
        return [self.answer(problem) for problem in problems]


@pytest.mark.slow
@pytest.mark.parametrize("both_arms", [False, True])
@pytest.mark.parametrize("benchmark", ["dotime", "interfere"])
def test_identical_predictions_score_the_same_however_they_came(
    demo, benchmark_folder, benchmark, both_arms
):
    hard = demo.where("intervention_type != 'soft'")[::5]
    suite = hard if benchmark == "dotime" else dotime.open_suite(benchmark_folder)
    expected = dotime.evaluate(last_value, suite, both_arms=both_arms)
    table = pl.concat(
        expected.queries.select("episode", "query", "prediction", regime=pl.lit(regime))
        for regime in ("int", "obs")
    )
    for results in (
        dotime.evaluate(InBatches(), suite, both_arms=both_arms),
        dotime.evaluate(Drift(), suite, both_arms=both_arms),
        dotime.score(table, suite, both_arms=both_arms),
    ):
        np.testing.assert_equal(
            {key: results.pooled[key] for key in expected.pooled}, expected.pooled
        )
        rows = expected.queries.drop("model")
        assert_frame_equal(results.queries[rows.columns], rows)
        assert results.default_metric == expected.default_metric
    if benchmark == "interfere":
        assert (expected.default_metric, expected.pooled["relative_rmse"]) == ("relative_rmse", 1)
        assert expected.pooled.get("obs_relative_rmse") == (1 if both_arms else None)


def test_batches_have_the_size_asked_for(demo):
    dotime.evaluate(model := InBatches(), demo, batch_size=90)
    assert model.sizes == [90, 90, 20]


def test_one_bad_episode_does_not_fail_its_batch(demo):
    model = InBatches(lambda problem: 1 / (problem.id - 7))
    with pytest.raises(dotime.ModelError, match="episode 7: ZeroDivisionError"):
        dotime.evaluate(model, demo[:20])
    results = dotime.evaluate(model, demo[:20], on_error="record")
    assert results.queries.filter("failed")["episode"].to_list() == [7]


def test_a_batch_needs_an_answer_for_each_problem(demo):
    class OnlyTheFirst:
        def predict_batch(self, problems):
            return [0.0]

    with pytest.raises(dotime.ModelError, match=r"batch of episodes .* 1 answers for 3 problems"):
        dotime.evaluate(OnlyTheFirst(), demo[:3])


@pytest.mark.slow
def test_a_worker_loads_the_model_once(demo, tmp_path):
    class Heavy:
        def __init__(self, log):
            self.log = log

        def __setstate__(self, state):
            with state["log"].open("a") as log:
                log.write("x")

        def predict(self, problem):
            return 0

    dotime.evaluate(Heavy(tmp_path / "own"), demo[:40], workers=2)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        dotime.evaluate(Heavy(tmp_path / "given"), demo[:40], executor=executor)
        assert (
            dotime.evaluate(lambda _: 3, demo[:4], executor=executor).queries["prediction"][0] == 3
        )
    assert (tmp_path / "own").read_text() in ("x", "xx")
    assert (tmp_path / "given").read_text() == "x"


class Recording(Drift):
    calls = []  # noqa: RUF012

    def fit(self, t, endog, exog):
        self.calls.append(("fit", t.tolist(), endog.shape[1]))

    def simulate(self, t, prior_states, prior_t, intervention):
        self.calls.append((t.tolist(), intervention.iv_idxs, prior_states[-1].tolist()))
        return super().simulate(t, prior_states, prior_t, intervention)


def test_a_method_has_the_treatment_as_exogenous_only_inside_the_window():
    x_obs, x_int = arms()
    spec = InterventionSpec([0], [5, 6], "time_varying", np.array([70.0, 80.0]))
    episode = dotime.Episode(
        x_obs,
        x_int,
        spec,
        x_int[8, [0, 2]],
        np.array([0, 2]),
        np.array([8, 8]),
        metadata={"query_time_idx": [8, 8]},
    )
    Recording.calls.clear()
    results = dotime.evaluate(Recording(1), suite_of([episode]))
    history, last = [0, 1, 2, 3, 4], x_obs[4]
    assert Recording.calls == [
        ("fit", history, 2),
        ([4, 5, 6], [0], last.tolist()),
        ("fit", history, 3),
        ([6, 7, 8], [], [80, last[1] + 1, last[2] + 1]),
    ]
    assert results.queries["prediction"].to_list() == [81, last[2] + 2]
    soft = replace(episode, intervention=InterventionSpec([0], [5], "soft", 1.0))
    with pytest.raises(dotime.ModelError, match=r"episode 0: .* soft intervention"):
        dotime.evaluate(Drift(), suite_of([soft]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_method_runs_on_any_episode_with_a_history(seed):
    suite = random_suite(seed)[0].where("intervention_type != 'soft' AND onset_step > 0")
    queries = dotime.evaluate(Drift(), suite).queries.filter(self_query=False)
    assert len(queries)
    assert queries["prediction"].to_list() == queries["hold"].to_list()


@pytest.mark.slow
@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_the_seed_reaches_a_methods_own_generator(benchmark_folder, make):
    class Noisy(Drift):
        def fit(self, t, endog, exog):
            self.step = self.settings["rng"].random()

    def errors(seed):
        (method := Noisy()).settings = {"rng": make()}
        return dotime.evaluate(method, benchmark_folder, seed=seed).pooled["rmse"]

    assert errors(1) == errors(1) != errors(2)


def test_both_arms_asks_again_with_the_same_history_and_no_intervention(tmp_path):
    suite, seen = write_release(tmp_path, [row(0), row(1)]), []

    def model(problem):
        seen.append(problem)
        return 5.0 + 3 * len(problem.intervention.targets)

    results = dotime.evaluate(model, suite, both_arms=True)
    untreated, treated = seen[:2]
    assert (untreated.onset, list(untreated.intervention.steps)) == (5, [])
    np.testing.assert_array_equal(untreated.x_obs, treated.x_obs)
    assert np.isnan(untreated.x_obs[5:]).all()
    assert results.pooled["effect_rmse"] == 2  # the true effect is 1
    assert results.pooled["obs_mae"] == np.mean([abs(arms(seed)[0][7, 2] - 5) for seed in (0, 1)])
    with pytest.raises(dotime.UsageError, match="observed_future shows"):
        dotime.evaluate(model, suite, both_arms=True, observed_future=True)


class MeanOfTargets:
    def fit(self, X, y):
        self.mean = y.mean()

    def predict(self, X):
        return np.full(len(X), self.mean)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"protocol": "published"}, {"workers": 2}])
def test_a_model_is_not_scored_on_runs_that_it_was_trained_on(demo, options):
    model = dotime.baselines.Regressor(MeanOfTargets(), lags=1).fit(demo[:30])
    with pytest.raises(dotime.UsageError, match=r"10 of these 20 episodes.*without.*split"):
        dotime.evaluate(model, demo[20:40], **options)
    allowed = dotime.evaluate(model, demo[20:40], in_sample=True, **options)
    assert "in sample" in repr(allowed)
    assert "in sample" not in repr(dotime.evaluate(model, demo[30:40], **options))


@pytest.mark.slow
def test_other_queries_reach_workers_and_share_nothing_with_the_stored_ones(demo, tmp_path):
    stored = demo[:6]
    asked = stored.with_queries(
        "SELECT episode, n_vars - 1 AS var, unnest(range(onset_step, onset_step + 3)) AS step "
        "FROM episodes"
    )
    results = dotime.evaluate(
        lambda problem: problem.query_time_idx,
        asked,
        workers=2,
        name="m",
        checkpoint=tmp_path / "c",
    )
    assert results.queries["prediction"].to_list() == results.queries["step"].to_list()
    assert results.by("horizon").select("horizon", "n").rows() == [(0, 6), (1, 6), (2, 6)]
    with pytest.raises(dotime.UsageError, match="different queries"):
        dotime.compare(results, dotime.evaluate("Mean", stored))
    with pytest.raises(dotime.UsageError, match="another run: its queries"):
        dotime.evaluate("Mean", stored, name="m", checkpoint=tmp_path / "c")


@pytest.mark.parametrize("in_batches", [False, True])
def test_stop_iteration_is_one_episodes_failure(demo, in_batches):
    def model(problem):
        return next(iter([])) if problem.id == 7 else 0

    if in_batches:
        model = SimpleNamespace(predict_batch=functools.partial(map, model))
    assert dotime.evaluate(model, demo[:20], on_error="record").pooled["n_failed"] == 1
    with pytest.raises(dotime.ModelError, match="episode 7"):
        dotime.evaluate(model, demo[:20])


@pytest.mark.parametrize("method", ["predict", "predict_batch"])
def test_ctrl_c_ends_a_recording_run_even_inside_another_error(demo, method):
    calls = []

    def wrapped(_):
        calls.append(None)
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt as error:
            raise RuntimeError("Query interrupted") from error

    with pytest.raises(KeyboardInterrupt):
        dotime.evaluate(SimpleNamespace(**{method: wrapped}), demo[:5], on_error="record")
    assert len(calls) == 1


def test_a_failure_is_recorded_after_ctrl_c_ended_the_training(demo):
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        results = dotime.evaluate(lambda problem: 0 / problem.id, demo[:5], on_error="record")
    assert results.pooled["n_failed"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("as_quantiles", [False, True])
def test_answers_may_be_padded_as_the_queries_are(demo, as_quantiles):
    suite = demo[:9].with_queries(
        "SELECT episode, 2 AS var, unnest(range(50, 51 + episode % 3)) AS step FROM episodes"
    )

    def steps(problems, extra=0):
        batch = dotime.collate(problems)
        is_real = np.arange(3) < batch["n_queries"][:, None]
        rows = np.pad(np.where(is_real, batch["query_time_idx"], np.nan), [(0, 0), (0, extra)])
        return [{0.5: row, 0.9: row + 1} for row in rows] if as_quantiles else rows

    queries = dotime.evaluate(SimpleNamespace(predict_batch=steps), suite).queries
    assert queries["prediction"].to_list() == queries["step"].to_list()
    with pytest.raises(dotime.ModelError, match="4 predictions for 1 queries"):
        dotime.evaluate(SimpleNamespace(predict_batch=functools.partial(steps, extra=1)), suite)


@pytest.mark.parametrize("wrap", [lambda b: b, lambda b: {0.5: b}, lambda b: [b]])
def test_a_model_may_fill_one_buffer_for_every_answer(demo, wrap):
    buffer = np.zeros(1)

    def predict(problem):
        buffer[:] = problem.id
        return wrap(buffer)

    for model in (predict, SimpleNamespace(predict_batch=functools.partial(map, predict))):
        assert dotime.evaluate(model, demo[:4]).queries["prediction"].to_list() == [0, 1, 2, 3]


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table])
def test_a_data_frame_of_answers_is_refused(demo, frame, batch_size):
    """With as many problems as queries, its labels or its columns would pass for the answers."""
    suite = demo[:2].with_queries(
        f"SELECT episode, 2 AS var, unnest(range(50, 50 + {batch_size})) AS step FROM episodes"
    )

    def answers(problems):
        return np.array([suite[problem.id].y_true for problem in problems])

    def in_a_frame(problems):
        return frame({str(query): column for query, column in enumerate(answers(problems).T)})

    with pytest.raises(dotime.ModelError, match=r"a data frame, .* frame\.to_numpy"):
        dotime.evaluate(SimpleNamespace(predict_batch=in_a_frame), suite, batch_size=batch_size)
    as_array = dotime.evaluate(SimpleNamespace(predict_batch=answers), suite, batch_size=batch_size)
    assert as_array.pooled["mae"] == 0
