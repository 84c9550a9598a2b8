"""`predict` gives a table that scores as `evaluate` does, with or without the answers."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from polars.testing import assert_frame_equal

import dotime
from dotime.cli import main
from tests.scoring.models import Drift
from tests.support import random_suite, suite_of


def band(problem):
    middle = np.nan_to_num(problem.history[-3:, problem.query_target]).sum(axis=0)
    middle = middle + len(problem.intervention.targets) + problem.query_time_idx
    return {0.1: middle - 1, 0.5: middle, 0.9: middle + 2}


def last_value(problem):
    return problem.history[-1, problem.query_target]


@pytest.fixture(scope="module")
def test(demo):
    return demo.split(0.8)[1]


@pytest.fixture(scope="module")
def public(test, tmp_path_factory):
    return test.save(tmp_path_factory.mktemp("public") / "copy", answers=False, name="challenge")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_every_selection_scores_as_it_evaluates(seed, tmp_path):
    suite = random_suite(seed, n=60)[0][5:].with_inputs(history=[None, 2, None][seed])
    table = dotime.predict(band, suite.save(tmp_path / "public", answers=False), both_arms=True)
    assert_frame_equal(table, dotime.predict(band, suite, both_arms=True))
    for part in (suite, suite[::2], suite.where("n_vars > 2")):
        for protocol in ("default", "published"):
            options = {"both_arms": True, "protocol": protocol, "name": "band"}
            expected = dotime.evaluate(band, part, **options)
            assert_frame_equal(dotime.score(table, part, **options).queries, expected.queries)


@pytest.mark.slow
def test_a_method_gives_the_same_answers_on_interfere(benchmark_folder, tmp_path):
    suite = dotime.open_suite(benchmark_folder)
    table = dotime.predict(Drift(0.5), suite.save(tmp_path / "public", answers=False))
    expected = dotime.evaluate(Drift(0.5), suite).pooled["relative_rmse"]
    assert dotime.score(table, suite).pooled["relative_rmse"] == expected


def test_a_suite_without_answers_cannot_be_scored(demo, public):
    blanked = list(demo[:3])
    for episode in blanked:
        episode.x_int[:] = episode.y_true[:] = np.nan
    table = dotime.predict("Mean", public)
    for suite in (public, public[:3], suite_of(blanked)):
        with pytest.raises(dotime.UsageError, match=r"no answers .* dotime\.predict"):
            dotime.evaluate("Mean", suite)
        with pytest.raises(dotime.UsageError, match="no answers"):
            dotime.score(table, suite)


def test_episodes_whose_names_are_numbers_are_not_mixed_up(tmp_path):
    x = np.random.default_rng(0).normal(size=(9, 6, 2))
    driven = np.broadcast_to((np.arange(6) >= 5)[:, None] & [True, False], x.shape)
    suite = dotime.from_arrays(x_int=x, driven=driven, episodes={"episode": range(1, 10)})[1:]
    public = suite.save(tmp_path / "public", answers=False, name="other")
    dotime.predict("AR1", public).write_csv(tmp_path / "p.csv")
    for part in (suite, suite[2:5]):
        scored = dotime.score(tmp_path / "p.csv", part).queries
        assert scored["prediction"].to_list() == scored["hold"].to_list()


def test_a_copy_of_the_copy_keeps_the_ids(test, public, tmp_path):
    again = public[3:6].save(tmp_path / "again")
    assert dotime.predict("Mean", again)["episode"].to_list() == sorted(test.ids)[3:6]


@pytest.mark.slow
def test_a_recorded_failure_scores_as_one(test, public, tmp_path):
    def fragile(problem):
        return band(problem) if problem.history[0, 0] > 0 else 1 / 0

    with pytest.raises(dotime.ModelError, match="ZeroDivisionError"):
        dotime.predict(fragile, public)
    options = {"on_error": "record", "both_arms": True}
    dotime.predict(fragile, public, **options).write_csv(tmp_path / "fragile.csv")
    expected = dotime.evaluate(fragile, test, **options)
    assert 0 < expected.pooled["n_failed"] < len(test)
    scored = dotime.score(tmp_path / "fragile.csv", test, both_arms=True)
    assert_frame_equal(scored.queries, expected.queries)


@pytest.mark.slow
@pytest.mark.parametrize("in_batches", [False, True])
def test_a_model_need_not_answer_where_evaluate_would_not_ask(in_batches, tmp_path):
    x = np.random.default_rng(0).normal(size=(8, 6, 2))
    driven = (np.arange(6) >= np.array([0, 3] * 4)[:, None])[..., None] & [True, False]
    suite = dotime.from_arrays(x_int=x, driven=driven, episodes={"planned": True})
    in_a_list = SimpleNamespace(predict_batch=lambda problems: list(map(last_value, problems)))
    model = in_a_list if in_batches else last_value
    table = dotime.predict(model, suite.save(tmp_path / "public", answers=False))
    assert table["failure"].is_not_null().to_list() == [True, False] * 4
    assert dotime.score(table, suite).pooled["mae"] == dotime.evaluate(model, suite).pooled["mae"]
    with pytest.raises(dotime.ModelError, match="failed on 4 of 4 episodes"):
        dotime.predict(model, suite[::2])


def test_a_checkpoint_resumes_and_knows_its_run(public, tmp_path):
    asked, state = [], {"stop": 30, "shift": 0}

    def model(problem):
        if problem.id == state["stop"]:
            raise KeyboardInterrupt
        asked.append(problem.id)
        return last_value(problem) + state["shift"]

    path = tmp_path / "progress"
    with pytest.raises(KeyboardInterrupt):
        dotime.predict(model, public, checkpoint=path)
    state["stop"] = None
    assert_frame_equal(
        dotime.predict(model, public, checkpoint=path), dotime.predict("AR1", public)
    )
    assert len(asked) < 30 + len(public)
    with pytest.raises(dotime.UsageError, match="another run: its selection"):
        dotime.predict(model, public[1:], checkpoint=path)
    state["shift"] = 1
    with pytest.raises(dotime.UsageError, match="gave other predictions"):
        dotime.predict(model, public, checkpoint=path)


@pytest.mark.slow
def test_workers_give_the_same_table(public):
    assert_frame_equal(dotime.predict(band, public, workers=2), dotime.predict(band, public))


@pytest.mark.parametrize("file", ["p.csv", "p.parquet"])
def test_the_commands(test, public, file, tmp_path):
    def run(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)))

    refused = run("evaluate", public.path, "-m", "AR1")
    assert (refused.exit_code, "dotime predict" in refused.output) == (2, True)
    assert run("predict", public.path, "-m", "AR1", "-o", tmp_path / "p.md").exit_code == 2
    assert run("predict", public.path, "-m", "AR1", "-o", tmp_path / file).exit_code == 0
    where = f"episode IN {tuple(test.ids[:9])}"
    scores = tmp_path / "scores.csv"
    assert run("score", tmp_path / file, "demo", "--where", where, "-o", scores).exit_code == 0
    expected = dotime.evaluate("AR1", test[:9]).pooled["mae"]
    assert pl.read_csv(scores)["mae"].item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("as_csv", [False, True])
def test_failures_in_our_own_table_of_results_stay_failures(demo, as_csv, tmp_path):
    def fragile(problem):
        if problem.id % 4 == len(problem.intervention.targets):
            raise ValueError("no answer")
        return band(problem)

    results = dotime.evaluate(fragile, demo[:12], both_arms=True, on_error="record")
    table = results.queries
    if as_csv:
        table.drop(pl.selectors.nested()).write_csv(tmp_path / "table.csv")
        table = tmp_path / "table.csv"
    again = dotime.score(table, demo[:12], both_arms=True)
    assert again.pooled["n_failed"] == 6
    assert again.pooled == pytest.approx(results.pooled, nan_ok=True)


@pytest.mark.slow
def test_a_table_does_not_fit_a_copy_that_is_numbered_afresh(tmp_path):
    x = np.random.default_rng(0).normal(size=(9, 6, 2))
    driven = np.broadcast_to((np.arange(6) >= 5)[:, None] & [True, False], x.shape)
    test = dotime.from_arrays(x_int=x, driven=driven)[::-1]
    table = dotime.predict("AR1", test.save(tmp_path / "public", answers=False))
    with pytest.raises(dotime.DataError, match="A saved copy renumbers its episodes"):
        dotime.score(table, test.save(tmp_path / "private"))
    table.write_csv(tmp_path / "rounded.csv", float_precision=2)
    scored = dotime.score(tmp_path / "rounded.csv", test)
    assert scored.pooled["mae"] == pytest.approx(abs(x[:, 5, 1] - x[:, 4, 1]).mean(), abs=0.01)
