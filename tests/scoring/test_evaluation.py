import math

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import dotime
from tests.scoring.models import Drift
from tests.support import arms, interfere_document, random_suite, row, write_json, write_release


def noisy_mean(problem):
    noise = np.random.default_rng(problem.id).normal(size=len(problem.query_target))
    return problem.history.sum(0)[problem.query_target] / (problem.onset + 1) + noise


def rmse(errors):
    return math.sqrt(np.mean(np.square(errors)))


def test_metrics_agree_with_their_definitions(demo):
    results = dotime.evaluate(noisy_mean, demo)
    y, y_obs, guess, mean = (
        results.queries.select("y_true", "y_obs", "prediction", "mean").to_numpy().T
    )
    assert y.tolist() == [episode.y_true.item() for episode in demo]
    valid = abs(y - y_obs) >= 0.1
    accuracy = np.mean(np.sign(guess - y_obs)[valid] == np.sign(y - y_obs)[valid])
    expected = {
        "rmse": rmse(guess - y),
        "mae": abs(guess - y).mean(),
        "nmse": rmse(guess - y) ** 2 / y.var(),
        "r2": 1 - rmse(guess - y) ** 2 / y.var(),
        "dir_acc_level": np.mean((np.sign(guess) == np.sign(y))[abs(y) >= 0.1]),
        "dir_acc_effect": accuracy,
        "dir_acc": accuracy,
        "dir_acc_se_effect": math.sqrt(accuracy * (1 - accuracy) / valid.sum()),
        "dir_acc_effect_of_mean": dotime.evaluate("Mean", demo).pooled["dir_acc_effect"],
    }
    assert {name: results.pooled[name] for name in expected} == pytest.approx(expected)
    assert mean[0] == pytest.approx(demo[0].x_obs[: demo[0].intervention.times[0], -1].mean())
    half_width = 1.96 * abs(guess - y).std() / math.sqrt(len(y))
    found = (results.pooled["mae_ci_high"] - results.pooled["mae_ci_low"]) / 2
    assert found == pytest.approx(half_width, rel=0.15)


@pytest.mark.slow
def test_intervals_are_seeded_and_repeats_of_a_unit_do_not_narrow_them(demo):
    once, twelve_times = (dotime.BenchmarkSuite(demo.meta, [*units(demo[:9])] * n) for n in (1, 12))
    low = [
        dotime.evaluate("Mean", s, seed=seed).pooled["rmse_ci_low"]
        for s, seed in ((once, 0), (twelve_times, 0), (once, 1))
    ]
    assert low[0] == pytest.approx(low[1])
    assert low[0] != low[2]


def units(suite):
    for episode in suite:
        episode.metadata["latent_row"] = episode.id
        yield episode


def test_diverged_episodes_and_self_queries_are_set_apart_unless_published(tmp_path):
    x_obs, x_int = arms()
    rows = [row(), row(var=0), row(x=(x_obs, x_int * 0))]
    suite = dotime.open_suite(write_release(tmp_path, rows, name="dot-Generic-100k"))
    results, published = (
        dotime.evaluate("Zero", suite, protocol=p) for p in ("default", "published")
    )
    assert [results.pooled[key] for key in ("n", "n_diverged", "n_self_queries")] == [1, 1, 1]
    assert (results.pooled["rmse"], results.self_queries["rmse"]) == (x_int[7, 2], x_int[7, 0])
    assert results.by("self_query")["n"].to_list() == [1, 1]
    assert results.by("tier")["n"].to_list() == [1]
    assert published.pooled["rmse"] == pytest.approx(rmse([x_int[7, 2], x_int[7, 0], 0]))
    assert "1 diverged episodes left out" in repr(results)


def test_an_answer_in_the_history_or_in_a_driver_is_set_apart_too(tmp_path):
    driver = {"query_time_idx": [7], "dotime": {"drivers": [2]}}
    suite = write_release(tmp_path, [row(), row(step=4), row(metadata=driver)])
    pooled = dotime.evaluate("AR1", suite).pooled
    assert (pooled["n"], pooled["n_self_queries"]) == (1, 2)


@pytest.mark.slow
def test_by_takes_columns_and_expressions(demo):
    table = dotime.evaluate("AR1", demo).by("structure", (pl.col("tier") > 1).alias("hard"))
    cell = dotime.evaluate("AR1", demo.where("structure = 'mediator' AND tier > 1")).pooled
    found = table.filter(structure="mediator", hard=True).row(0, named=True)
    assert (len(table), table["n"].sum()) == (8, 200)
    assert [found[key] for key in ("n", "rmse", "r2_ci_low")] == [
        cell[key] for key in ("n", "rmse", "r2_ci_low")
    ]


@pytest.mark.slow
def test_results_are_saved_whole(tmp_path):
    results = dotime.evaluate(noisy_mean, random_suite(0)[0])
    results.save(tmp_path / "it's [1].parquet")
    loaded = dotime.Results.load(tmp_path / "it's [1].parquet")
    assert_frame_equal(loaded.queries, results.queries)
    assert (loaded.run, repr(loaded)) == (results.run, repr(results))
    results.queries.write_parquet(tmp_path / "plain.parquet")
    with pytest.raises(dotime.DataError, match="not a file of results"):
        dotime.Results.load(tmp_path / "plain.parquet")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: math.nan, "not finite"),
        (lambda: [1, 2], "2 predictions for 1 queries"),
        (lambda: np.ma.masked_all(1), "not finite"),
        (lambda: None, "returned None"),
        (lambda: "1.5", "expected real numbers"),
        (lambda: np.datetime64("2024-01-01"), "expected real numbers"),
        (lambda: np.timedelta64(3, "D"), "expected real numbers"),
        (lambda: 1 + 2j, "expected real numbers"),
        (lambda: np.array(["1"], object), "expected real numbers"),
    ],
)
def test_a_failure_names_the_episode_or_is_recorded(demo, answer, cause):
    def model(problem):
        return answer() if problem.id == 13 else 9.0

    with pytest.raises(dotime.ModelError, match=f"episode 13: .*{cause}"):
        dotime.evaluate(model, demo[10:20])
    results = dotime.evaluate(model, demo[10:20], on_error="record")
    failed = results.queries.filter(pl.col("error").is_not_null())
    assert (results.pooled["n_failed"], results.pooled["n"]) == (1, 10)
    assert failed["prediction"].item() == failed["mean"].item()


def test_a_method_goes_through_the_three_stages(benchmark_folder):
    suite, ratios = dotime.open_suite(benchmark_folder), []
    results = dotime.evaluate(Drift(0.5), suite)
    for episode, found in zip(suite, results.episodes.iter_rows(named=True), strict=True):
        data = episode.scenario
        for stage, truth, free in (
            ("forecast", data.forecast_states, [1, 2]),
            ("response", data.causal_resp_states, [2]),
        ):
            errors = np.zeros_like(truth)
            errors[:, free] = (data.train_states[-1] + 0.5 - truth)[:, free]
            assert found[f"{stage}_rmse"] == pytest.approx(rmse(errors))
            assert found[f"{stage}_rmse_target"] == pytest.approx(rmse(errors[:, 2]))
            assert found[f"{stage}_rmse_endogenous"] == pytest.approx(rmse(errors[:, 2]))
        ratios.append(rmse(errors[:, 2]) / rmse(errors[:, 2] - 0.5))
    assert results.pooled["response_relative_rmse"] == pytest.approx(np.exp(np.log(ratios).mean()))
    assert results.pooled["response_beats_hold"] == np.mean(np.array(ratios) < 1)
    assert math.isnan(results.pooled["response_rmse"])
    assert (
        results.by("name")["response_rmse"].to_list() == results.episodes["response_rmse"].to_list()
    )
    assert dotime.evaluate(Drift(1e200), suite).pooled["forecast_relative_rmse"] == pytest.approx(
        100
    )
    assert dotime.evaluate("AR1", suite).pooled["relative_rmse"] == 1


def test_a_failed_stage_scores_as_holding_the_last_row(benchmark_folder):
    with pytest.raises(dotime.ModelError, match=r"episode 0 \(High/A\): .* in the forecast stage"):
        dotime.evaluate(Drift(math.inf), benchmark_folder)
    pooled = dotime.evaluate(Drift(math.inf), benchmark_folder, on_error="record").pooled
    assert (
        pooled["n_failed"],
        pooled["response_relative_rmse"],
        pooled["response_beats_hold"],
    ) == (
        4,
        1,
        0,
    )
    assert (pooled["relative_rmse"], pooled["beats_hold"]) == (1, 0)


def test_cells_with_no_true_value_are_left_out_and_counted(tmp_path):
    content = interfere_document()
    content["causal_resp_states"][-1][2] = math.inf
    pooled = dotime.evaluate(Drift(), write_json(tmp_path / "a.json", content)).pooled
    assert (pooled["n"], pooled["n_without_truth"], pooled["response_relative_rmse"]) == (4, 1, 1)


@pytest.mark.slow
def test_trajectories_score_like_the_method_that_made_them(benchmark_folder):
    suite = dotime.open_suite(benchmark_folder)
    cells = pl.DataFrame(
        {"episode": episode.name, "regime": regime, "step": step, "var": var}
        | {"prediction": episode.scenario.train_states[-1, var] + 0.5}
        for episode in suite
        for regime, free in (("obs", [1, 2]), ("int", [2]))
        for var in free
        for step in episode.intervention.window
    )
    expected = dotime.evaluate(Drift(0.5), suite)
    scored = dotime.score(cells.reverse(), suite, name=expected.model)
    assert_frame_equal(scored.queries, expected.queries)
    assert dotime.score(cells.filter(regime="int"), suite).pooled["rmse"] == expected.pooled["rmse"]
    with pytest.raises(dotime.DataError, match=r"no finite prediction for .* = \(0, obs, 31, 1\)"):
        dotime.score(cells.with_row_index().filter(pl.col("index") != 1), suite)


def test_a_grid_of_predictions_is_refused_since_it_may_be_transposed(tmp_path):
    file = write_json(
        tmp_path / "a.json",
        interfere_document(causal_resp_exog_idxs=[1, 0], forecast_exog_idxs=[0], target_idx=None),
    )
    with pytest.raises(dotime.ModelError, match=r"shape \(2, 5\); return a flat array"):
        dotime.evaluate(lambda _: np.zeros((2, 5)), file)
    assert dotime.evaluate(lambda _: np.zeros((10, 1)), file).pooled["n"] == 10


@pytest.mark.slow
def test_no_flipped_bit_gives_other_results(demo, tmp_path):
    dotime.evaluate("Mean", demo[:3]).save(path := tmp_path / "r.parquet")
    content, rng = path.read_bytes(), np.random.default_rng(0)
    record = content.index(b'{"format"')
    for place in [*rng.integers(len(content), size=100), *range(record, record + 420)]:
        damaged = bytearray(content)
        damaged[place] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        with pytest.raises(dotime.DataError, match=r"r\.parquet"):
            dotime.Results.load(path)


def test_a_seed_is_any_whole_number_that_is_not_negative(demo, tmp_path):
    results = dotime.evaluate("Mean", demo[:5], seed=np.int64(1), observed_future=np.True_)
    results.save(tmp_path / "r.parquet")
    assert dotime.Results.load(tmp_path / "r.parquet").run.seed == 1
    for use in (
        lambda seed: dotime.evaluate("Mean", demo, seed=seed),
        lambda seed: dotime.score(results.queries, demo[:5], seed=seed),
        lambda seed: dotime.compare(results, results, seed=seed),
        lambda seed: demo.sample(3, seed=seed),
        lambda seed: demo.split(0.5, seed=seed),
        lambda seed: demo.batches(3, shuffle=True, seed=seed),
    ):
        for seed in (-1, 0.5, "1"):
            with pytest.raises(dotime.UsageError, match="seed must be a whole number"):
                use(seed)
