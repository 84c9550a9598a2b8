import pickle

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

import dotime
from dotime.cli import main
from tests.scoring.models import Drift
from tests.support import SHARED, needs_shared, random_suite


def rows_of_history(problem):
    return np.full(len(problem.query_target), float(len(problem.history)))


@pytest.mark.parametrize("history", [0, 1, 3, 99])
@pytest.mark.parametrize("observed_future", [False, True])
def test_a_problem_is_the_whole_one_without_its_first_rows(history, observed_future):
    suite = random_suite(history, n=60)[0]
    short = suite.with_inputs(history=history)
    pairs = zip(suite.problems(observed_future), short.problems(observed_future), strict=True)
    for whole, cut in pairs:
        first = max(whole.onset - history, 0)
        assert (cut.first_step, cut.onset) == (first, whole.onset - first)
        np.testing.assert_array_equal(cut.times, whole.times[first:])
        np.testing.assert_array_equal(cut.x_obs[cut.obs_mask], whole.x_obs[first:][cut.obs_mask])
        np.testing.assert_array_equal(cut.query_time_idx, (whole.query_time_idx - first).clip(0))
        np.testing.assert_array_equal(cut.query_time, cut.query_time_idx)
        shape = (cut.length, len(cut.intervention.targets))
        doses = (
            np.broadcast_to(one.intervention(np.arange(start, one.length)).T, shape[::-1])
            for one, start in ((cut, 0), (whole, first))
        )
        np.testing.assert_array_equal(*doses)


def test_batches_features_and_frames_are_cut_too(demo):
    whole, short = demo[:4], demo[:4].with_inputs(history=3)
    batch, first = next(short.batches(4)), whole[0].intervention.steps[0] - 3
    assert batch["obs_mask"].any(axis=2).sum(axis=1).tolist() == [3] * 4
    np.testing.assert_array_equal(batch["x_int"][0, : batch["length"][0]], whole[0].x_int[first:])
    at_query = batch["x_int"][range(4), batch["query_time_idx"][:, 0], batch["query_target"][:, 0]]
    np.testing.assert_array_equal(at_query, batch["y_true"][:, 0])
    features, all_features = short.features(lags=4), whole.features(lags=4)
    assert features["target_lag_4"].null_count() == 4
    same = ["target_lag_3", "dose", "horizon", "time_since_onset", "self_query", "y_true"]
    assert features[same].equals(all_features[same])
    past, _ = next(short.problems()).frames()
    assert past["time"].to_list() == [first, first + 1, first + 2]


def test_without_the_graph_no_input_names_the_structure(demo):
    blind = demo[:2].with_inputs(graph=False)
    assert next(demo.problems()).graph
    assert [(one.graph, one.structure) for one in blind.problems()] == [(None, None)] * 2
    assert next(blind.batches(2))["structure"] == [None, None]
    assert blind[0].structure == demo[0].structure


def test_episodes_take_the_limits_along_to_collate(demo):
    short = demo[:5].with_inputs(history=4, graph=False)
    episodes = pickle.loads(pickle.dumps(list(short)))
    np.testing.assert_equal(dotime.collate(episodes), next(short.batches(5)))
    assert dotime.Problem.from_episode(short[0]).onset == 4
    with pytest.raises(dotime.UsageError, match="different with_inputs"):
        dotime.collate([short[0], demo[1]])


@pytest.mark.slow
def test_selections_pickles_and_saved_copies_keep_the_limits(demo, tmp_path):
    short = demo[:20].with_inputs(history=4).with_inputs(graph=False)
    saved = short.save(tmp_path / "short")
    for suite in (
        short.split(0.5)[1],
        short.where("episode > 3"),
        short.with_queries("SELECT episode, 2 AS var, 59 AS step FROM episodes"),
        pickle.loads(pickle.dumps(short)),
        saved,
        dotime.open_suite(saved.path),
    ):
        problem = next(suite.problems())
        assert (problem.onset, problem.graph) == (4, None)
    lifted = saved.with_inputs(history=None, graph=True).save(tmp_path / "whole")
    problem = next(lifted.problems())
    assert (problem.onset, bool(problem.graph)) == (next(demo.problems()).onset, True)


@pytest.mark.slow
def test_an_export_keeps_the_limits_even_if_a_table_is_edited(demo, tmp_path, benchmark_folder):
    tidy = dotime.export(demo[:9].with_inputs(history=5, graph=False), tmp_path / "tidy")
    pl.read_parquet(tidy / "episodes.parquet").write_parquet(tidy / "episodes.parquet")
    tables = [tidy / f"{view}.parquet" for view in ("observations", "interventions")]
    for back in (dotime.convert(tidy, out=tmp_path / "back"), dotime.from_frame(*tables)):
        problem = next(dotime.open_suite(back.path).problems())
        assert (len(problem.history), problem.graph) == (5, None)
    dotime.export(demo[:9], tidy, overwrite=True)
    assert next(dotime.convert(tidy, out=tmp_path / "whole").problems()).graph
    short = dotime.open_suite(benchmark_folder).with_inputs(history=5)
    with pytest.raises(dotime.UsageError, match="cannot record the limits"):
        dotime.export(short, tmp_path / "files", to="interfere")


@pytest.mark.slow
def test_models_see_less_and_the_scores_yardsticks_stay(demo):
    short = demo[:20].with_inputs(history=1)
    seen = dotime.evaluate(rows_of_history, short, workers=2)
    assert (set(seen.queries["prediction"]), seen.run.history) == ({1}, 1)
    mean, hold = dotime.evaluate("Mean", short), dotime.evaluate("AR1", demo[:20])
    same = ["prediction", "scale", "mean"]
    assert mean.queries[same].equals(hold.queries[same])
    assert len(dotime.compare(mean, hold)) == 2


@pytest.mark.slow
def test_a_method_is_fitted_on_no_more_rows_and_its_signals_hold_no_more(benchmark_folder):
    sizes = set()

    class Counts(Drift):
        def fit(self, t, endog, exog):
            sizes.add(len(t))

        def simulate(self, t, prior_states, prior_t, intervention):
            sizes.add(len(prior_t))
            with pytest.raises(dotime.UsageError, match="outside the data"):
                intervention.eval_at_times(prior_t - 0.1)
            return super().simulate(t, prior_states, prior_t, intervention)

    suite = dotime.open_suite(benchmark_folder)
    results = dotime.evaluate(Counts(), suite.with_inputs(history=5))
    assert sizes == {5}
    assert results.queries.equals(dotime.evaluate(Drift(), suite, name=results.model).queries)


@pytest.mark.slow
@pytest.mark.parametrize("history", [0, 1])
def test_every_baseline_copes_with_next_to_no_history(history):
    suite = random_suite(3, n=30)[0].with_inputs(history=history)
    for name in set(dotime.baselines.available()) - {"Chronos-2"}:
        assert dotime.evaluate(name, suite).pooled["n_failed"] == 0
    assert len(suite.features(2)) == suite.query("SELECT count(*) FROM queries").item()


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("name", ["Continuous-v1", "ContinuousIrregular-v1", "Generic-100k"])
def test_a_query_time_that_is_a_fraction_still_means_its_row(name):
    suite = dotime.open_suite(SHARED / "samples" / f"dot-{name}-1.0.0")
    for problem in suite.with_inputs(history=7).problems():
        rows = dotime.benchmarks.query_time_to_index(
            problem.query_time, problem.length, suite.meta.query_time_encoding, problem.times
        )
        assert rows == problem.query_time_idx.tolist()


@pytest.mark.parametrize("options", [{"history": -1}, {"history": 2.5}, {"graph": "no"}])
def test_bad_limits_are_refused(demo, options):
    with pytest.raises(dotime.UsageError, match="must be"):
        demo.with_inputs(**options)


@pytest.mark.slow
def test_the_command_limits_the_inputs_and_guards_too(demo, tmp_path):
    words = ["evaluate", "demo", "-m", "Mean", "--save", str(tmp_path / "runs")]
    for options in ([], ["--history", "2", "--no-graph"]):
        assert CliRunner().invoke(main, [*words, *options]).exit_code == 0
    runs = [dotime.Results.load(file).run for file in (tmp_path / "runs").iterdir()]
    assert {(run.history, run.graph) for run in runs} == {(None, True), (2, False)}
    train = demo[:3].save(tmp_path / "train")
    refused = CliRunner().invoke(main, [*words, "--trained-on", str(train.path)])
    assert refused.exit_code
    assert "3 of these 200" in refused.output
