"""The 30 real-format files, and the real `interfere` methods where they are installed."""

import json
import warnings
import zipfile

import numpy as np
import polars as pl
import pytest

import dotime
from tests.support import (
    SHARED,
    assert_engines_agree,
    assert_same_views,
    assert_values_match_arrays,
    needs_shared,
)

pytestmark = [pytest.mark.slow, needs_shared]
ARCHIVE = SHARED / "interfere" / "InterfereBenchmark-sample.zip"
# Forecast and response RMSE, from Interfere's documented example.
DOCUMENTED = {
    ("SINDy", "AttractingFixedPoint4D"): (0.00015056, 17.0972),
    ("VAR", "AttractingFixedPoint4D"): (0.00025828, 0.113676),
    ("SINDy", "LotkaVoltera3"): (0.752787, 0.686167),
    ("VAR", "LotkaVoltera3"): (0.0560694, 0.0283964),
}


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    return dotime.convert(ARCHIVE, out=tmp_path_factory.mktemp("interfere"))


@pytest.fixture
def interfere():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # its dependencies' own
        yield pytest.importorskip("interfere", reason="needs the peers: tests/conformance/run")


def test_the_files_convert_from_the_zip_and_come_back_exactly(suite, tmp_path):
    dotime.export(suite, tmp_path, to="interfere")
    with zipfile.ZipFile(ARCHIVE) as archive:
        for episode in suite:
            source = archive.read(f"InterfereBenchmark1.1.1/{episode.name}.json")
            assert json.loads((tmp_path / f"{episode.name}.json").read_bytes()) == json.loads(
                source
            )
    assert len(suite) == 30


def test_every_view_works(suite, tmp_path):
    assert_engines_agree(suite)
    assert_values_match_arrays(suite)
    assert dotime.validate(suite)
    assert_same_views(
        suite, dotime.convert(dotime.export(suite, tmp_path / "t"), out=tmp_path / "s")
    )


@pytest.mark.parametrize(("method", "system"), DOCUMENTED)
def test_real_methods_give_the_documented_errors(suite, interfere, method, system):
    expected = pytest.approx(DOCUMENTED[method, system], rel=5e-5)
    data, by_hand = suite[f"Deterministic/{system}"].scenario, []
    for driven, truth in (
        ("obs_intervention", "forecast_states"),
        ("do_intervention", "causal_resp_states"),
    ):
        model = getattr(interfere, method)()
        model.fit(data["train_t"], *data[driven].split_exog(data["train_states"]))
        states = model.simulate(
            data["forecast_t"], data["train_states"], data["train_t"], data[driven]
        )
        by_hand.append(np.sqrt(np.mean((states - data[truth]) ** 2)))
    assert by_hand == expected
    results = dotime.evaluate(getattr(interfere, method)(), suite.take([f"Deterministic/{system}"]))
    assert (results.pooled["forecast_rmse"], results.pooled["response_rmse"]) == expected


def test_a_real_method_scores_the_same_in_two_processes(suite, interfere):
    runs = [
        dotime.evaluate(interfere.VAR(), suite[::4], workers=workers, on_error="record")
        for workers in (1, 2)
    ]
    assert runs[0].queries.equals(runs[1].queries)


def test_a_real_method_runs_on_dotime_episodes(interfere):
    continuous = dotime.open_suite(SHARED / "released" / "dot-Continuous-v1-1.0.0")
    episodes = continuous.where("intervention_type != 'soft'").sample(60)
    results = dotime.evaluate(interfere.VAR(), episodes, both_arms=True)
    assert results.pooled["n"] + results.pooled["n_self_queries"] == 60
    # Inside the window, the treatment is the dose.
    dosed = results.queries.filter("self_query", pl.col("step") <= pl.col("last_step"))
    assert len(dosed)
    assert dosed["prediction"].to_list() == pytest.approx(dosed["y_true"].to_list(), abs=1e-6)
    # With no intervention, it is statsmodels' own forecast from the history.
    from statsmodels.tsa.api import VAR

    problem = next(episodes.filter("back_door").problems())
    history, (step,), (var,) = problem.history, problem.query_time_idx, problem.query_target
    by_hand = VAR(history.astype(float)).fit(1).forecast(history[-1:], step - problem.onset + 1)
    found = results.queries.filter(episode=problem.id)["obs_prediction"].item()
    assert found == pytest.approx(by_hand[-1, var])


def test_a_statsmodels_forecaster_runs_on_interfere_through_frames(suite, interfere):
    from statsmodels.tsa.api import AutoReg

    def autoregression(problem):
        past, future = (frame.drop("step", "time") for frame in problem.frames())
        target = past[problem.var_names[problem.query_target[0]]].to_numpy()
        fit = AutoReg(target, 2, exog=past[future.columns].to_numpy()).fit()
        return fit.forecast(len(future), exog=future.to_numpy())

    results = dotime.evaluate(autoregression, suite)
    assert results.pooled["n_episodes"] == 30
    assert results.pooled["relative_rmse"] < 1
