import json
from collections import defaultdict
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from polars import col
from polars.testing import assert_frame_equal

import dotime
from tests.scoring.models import log_tail
from tests.support import SHARED, needs_shared, random_episode, random_suite, suite_of

SCORES = json.loads((SHARED / "expected-scores.json").read_text()) if SHARED.exists() else {}


def treated(x, onsets, **more):
    """One arm. Variable 0 is set from the onset on, and the last row of variable 1 is asked for."""
    driven, queries = np.zeros((2, *x.shape), bool)
    driven[:, :, 0] = np.arange(x.shape[1]) >= np.reshape(onsets, (-1, 1))
    queries[:, -1, 1] = True
    episodes = {"planned": True} | more.pop("episodes", {})
    return dotime.from_arrays(x_int=x, driven=driven, queries=queries, episodes=episodes, **more)


def scaled_mae(model, suite):
    return dotime.evaluate(model, suite).pooled["scaled_mae"]


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("key", [key for key in SCORES if "scaled_mae_log_tail" in SCORES[key]])
def test_scaled_mae_on_the_real_suites(key):
    for baseline, expected in SCORES[key]["scaled_mae_log_tail"].items():
        assert scaled_mae(baseline, SHARED / key) == pytest.approx(expected, rel=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_the_references_are_the_baselines_predictions(seed):
    suite, _ = random_suite(seed)
    for baseline, column in (("Mean", "mean"), ("AR1", "hold")):
        model = dotime.baselines.get(baseline).predict
        queries = dotime.evaluate(model, suite, protocol="published", name=baseline).queries
        assert queries["prediction"].to_list() == queries[column].to_list()
        by_columns = dotime.evaluate(baseline, suite, protocol="published").queries
        assert_frame_equal(by_columns, queries, check_exact=True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_the_scale_is_as_defined(seed, monkeypatch):
    monkeypatch.setattr("dotime.store.reader.CHUNK_EPISODES", 7)
    rng = np.random.default_rng(seed)
    episodes = [random_episode(rng) for _ in range(60)]
    for episode in episodes:
        episode.metadata["dotime"] = {"unit": f"u{rng.integers(25)}"}
    suite = suite_of(episodes)
    units = suite.query("SELECT unit FROM episodes ORDER BY episode")["unit"]
    in_history, in_arm, centres, ends = defaultdict(list), defaultdict(list), {}, {}
    for episode, problem, unit in zip(episodes, suite.problems(), units, strict=True):
        for var in range(episode.n_vars * (not episode.metadata.get("diverged"))):
            seen = problem.history[problem.obs_mask[: problem.onset, var], var]
            end = (problem.times[problem.onset] if problem.onset < episode.length else np.inf,)
            ends[problem.id] = end = (*end, problem.onset)
            in_history[unit, episode.structure, var] += [(end, seen.std())] if len(seen) else []
            in_arm[episode.structure, var] += filter(None, [episode.x_int[:, var].std()])
            centres[problem.id, var] = seen.mean() if len(seen) else 0
    results = dotime.evaluate(lambda problem: np.full(len(problem.query_target), 3.0), suite)
    errors = []
    for query in results.queries.iter_rows(named=True):
        var = query["var"]
        of_unit = in_history[query["unit"], query["structure"], var]
        h = np.mean([spread for end, spread in of_unit if end <= ends[query["episode"]]] or 0)
        scale = max(h, np.median(in_arm[query["structure"], var] or 0) / 10) or 1
        assert query["scale"] == pytest.approx(scale)
        if query["y_true"] is not None and not (query["self_query"] or query["no_history"]):
            z = (np.array([3, query["y_true"]]) - centres[query["episode"], var]) / scale
            errors.append(abs(np.diff(log_tail(z))))
    assert results.pooled["scaled_mae"] == pytest.approx(np.mean(errors))


@pytest.mark.parametrize("clock", [None, "sliding", "from the onset"])
def test_a_later_history_does_not_move_an_earlier_scale(clock):
    series = np.random.default_rng(0).normal(size=(14, 2)) * np.arange(1, 15)[:, None]
    onsets = np.array([8, 4, 6, 12, 10])
    starts = onsets - 4 if clock == "sliding" else 0 * onsets
    rows = np.minimum(starts[:, None] + np.arange(14), 13)
    at_onset = (np.arange(14) == (onsets - starts)[:, None])[..., None]
    origins = {"sliding": starts, "from the onset": -onsets}
    suite = dotime.from_arrays(
        x_int=series[rows],
        driven=at_onset & [True, False],
        times=np.arange(14.0) + origins[clock][:, None] if clock else None,
        length=onsets - starts + 1,
        episodes={"unit": "a"},
    )
    spreads = np.array([series[a:b, 1].std() for a, b in zip(starts, onsets, strict=True)])
    expected = [spreads[onsets <= onset].mean() for onset in onsets]
    assert dotime.evaluate("Zero", suite).queries["scale"].to_list() == pytest.approx(expected)


def test_a_units_histories_count_only_within_their_structure():
    x = np.random.default_rng(0).normal(size=(2, 9, 2)) * [[[1e200]], [[1]]]
    suite = treated(x, 6, episodes={"unit": "a", "structure": ["large", "small"]})
    scale = dotime.evaluate("Zero", suite).queries["scale"][1]
    assert scale == pytest.approx(x[1, :6, 1].std())


def test_where_no_query_has_a_history_all_are_flagged_and_scored(tmp_path):
    suite = treated(20 + np.random.default_rng(0).normal(size=(8, 6, 2)), 0)
    dotime.evaluate("Mean", suite).save(tmp_path / "r.parquet")
    published = dotime.evaluate("Mean", suite, protocol="published")
    for results in (dotime.Results.load(tmp_path / "r.parquet"), published):
        assert results.queries["no_history"].all()
        assert (results.pooled["n"], results.pooled["n_queries_without_history"]) == (8, 8)
        assert results.by("no_history").select("no_history", "n").rows() == [(True, 8)]
        assert "no query has a history" in repr(results)
    assert len(dotime.compare(tmp_path / "r.parquet", dotime.evaluate(lambda _: 20, suite))) == 2


@pytest.mark.slow
def test_true_quantiles_win_after_a_flat_history():
    x = np.zeros((200, 30, 2))
    x[:, 20:, 1] = np.random.default_rng(1).lognormal(0, 1, (200, 1))
    suite, truth = treated(x, 20), np.quantile(x[:, -1, 1], [0.1, 0.5, 0.9])

    def scores(factor):
        answer = dict(zip([0.1, 0.5, 0.9], truth * factor, strict=True))
        pooled = dotime.evaluate(lambda _: answer, suite).pooled
        return np.array([pooled["scaled_mae"], pooled["scaled_pinball"]])

    assert (scores(1) < np.minimum(scores(0.7), scores(1.4))).all()


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1e-200, 1000, 1e200])
def test_the_unit_of_measurement_moves_no_score(factor):
    x = np.random.default_rng(0).normal(size=(8, 12, 2))
    x[:4, :8] = 0
    assert scaled_mae("AR1", treated(x * factor, 8)) == pytest.approx(
        scaled_mae("AR1", treated(x, 8))
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_noise_is_no_variation(dtype):
    shares = np.random.default_rng(0).dirichlet([1] * 5, 20).astype(dtype).sum(axis=1)
    assert np.ptp(shares) > 0
    x = np.stack([np.arange(20, dtype=dtype), shares], axis=1)[None]
    for stored in (x, x.astype(np.float64)):
        assert scaled_mae(lambda _: 1.001, treated(stored, 15)) == pytest.approx(0.001, rel=1e-3)


def test_small_variation_around_a_large_level_counts():
    x = 1e6 + np.random.default_rng(0).normal(0, 1e-3, (1, 20, 2))
    scale = dotime.evaluate("Mean", treated(x, 15)).queries["scale"].item()
    assert scale == pytest.approx(x[0, :15, 1].std(), rel=1e-5)


def test_the_largest_prediction_has_a_finite_error():
    x = np.random.default_rng(0).normal(0, 1e-3, (1, 20, 2))
    assert 7000 < scaled_mae(lambda _: 1e308, treated(x, 15)) < 7200


def test_variables_are_matched_by_name():
    x = np.random.default_rng(0).normal(size=(2, 12, 3)) * [1, 1, 1000]
    first = treated(x[:1], 8, var_names=["a", "kg", "g"], episodes={"unit": ["one"]})[0]
    other = treated(x[1:, :, [0, 2, 1]], 8, var_names=["a", "g", "kg"], episodes={"unit": ["one"]})[
        0
    ]
    scales = dotime.evaluate("Mean", suite_of([first, other])).queries["scale"]
    assert scales.to_list() == pytest.approx(x[:, :8, 1:].std(axis=1).mean(axis=0))


@pytest.mark.slow
def test_no_selection_query_or_input_moves_a_scale():
    x = np.random.default_rng(0).normal(size=(12, 10, 3)) * np.arange(1, 13)[:, None, None]
    x[::3, :6] = 0
    suite = treated(x, 6, episodes={"unit": np.arange(12) // 2, "odd": np.arange(12) % 2})
    whole, columns = dotime.evaluate("Zero", suite), ["scale", "history_mean", "mean", "hold"]
    more = suite.with_queries("SELECT episode, unnest([1, 2]) AS var, 9 AS step FROM episodes")
    less_input = dotime.suite.benchmark_suite.suite_over(replace(suite.source, history=2))
    for other in (more, less_input):
        found = dotime.evaluate("Zero", other).queries.filter(var=1)
        assert_frame_equal(found[columns], whole.queries[columns], check_exact=True)
    parts = [scaled_mae("Zero", suite[odd::2]) for odd in (0, 1)]
    assert whole.by("odd")["scaled_mae"].to_list() == pytest.approx(parts)


def test_no_baseline_sees_the_answer_to_an_earlier_query_without_an_intervention():
    x = np.random.default_rng(0).normal(size=(3, 10, 2))
    suite = dotime.from_arrays(x, queries=np.broadcast_to(np.arange(10)[:, None] == 9, x.shape))
    earlier = suite.with_queries("SELECT episode, 1 AS var, 4 + episode AS step FROM episodes")
    queries = dotime.evaluate("AR1", earlier).queries
    assert queries["prediction"].to_list() == [x[0, 3, 1], x[1, 4, 1], x[2, 5, 1]]
    assert queries["scale"].to_list() == pytest.approx([x[i, : 4 + i, 1].std() for i in range(3)])


@pytest.mark.slow
@pytest.mark.parametrize("stored_step", [None, 2, 11])
def test_the_same_cells_score_the_same_however_they_were_asked_for(stored_step):
    x = np.random.default_rng(0).normal(size=(8, 12, 2))
    x[:, 7:] += 30
    x[::3, :7] = 0  # these need the floor
    steps = np.broadcast_to(np.arange(12)[:, None], x.shape)
    stored = dotime.from_arrays(x, queries=(steps == 7) | (steps == 9))
    other = dotime.from_arrays(x, queries=steps == stored_step if stored_step else None)
    asked = other.with_queries(stored.query("SELECT episode, var, step FROM queries"))
    columns = ["episode", "step", "var", "scale", "history_mean", "mean", "hold"]
    found, expected = (dotime.evaluate("AR1", suite).queries[columns] for suite in (asked, stored))
    assert_frame_equal(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("step", [5, 9])
def test_no_selection_moves_the_scale_of_a_history_that_ends_at_a_new_query(step):
    x = np.random.default_rng(0).normal(size=(6, 10, 1))
    suite = dotime.from_arrays(x, targets=[0], episodes={"unit": np.arange(6) // 3})
    sql = f"SELECT episode, 0 AS var, {step} AS step FROM episodes"
    whole = dotime.evaluate("Mean", suite.with_queries(sql)).queries["scale"]
    for part in (suite.with_queries(sql)[::2], suite[::2].with_queries(sql)):
        assert dotime.evaluate("Mean", part).queries["scale"].equals(whole[::2])
    as_stored = dotime.evaluate("Mean", suite).queries["scale"]
    assert whole.equals(as_stored) == (step == 9)


@pytest.mark.slow
def test_a_query_with_no_history_is_scored_apart_from_the_rest_of_its_episode(tmp_path):
    x = np.random.default_rng(0).normal(size=(8, 9, 3)) + np.array([0, 0, 500])
    x[:3, :6, 2] = np.nan
    driven = np.broadcast_to((np.arange(9) >= 6)[:, None] & [True, False, False], x.shape)
    suite = dotime.from_arrays(
        x_int=x, driven=driven, episodes={"odd": np.arange(8) % 2, "planned": True}
    )
    results = dotime.evaluate("AR1", suite)
    errors = abs(x[:, -1, 1:] - x[:, 5, 1:])
    assert results.pooled["mae"] == pytest.approx(np.nanmean(errors))
    assert (results.pooled["n"], results.pooled["n_queries_without_history"]) == (13, 3)
    assert "3 queries with no history scored separately" in repr(results)
    assert results.by("no_history").select("no_history", "n").rows() == [(False, 13), (True, 3)]
    parts = [scaled_mae("AR1", suite[odd::2]) for odd in (0, 1)]
    assert results.by("odd")["scaled_mae"].to_list() == pytest.approx(parts)
    results.save(tmp_path / "r.parquet")
    assert dotime.Results.load(tmp_path / "r.parquet").pooled["n"] == 13
    alone = suite[:3].with_queries("SELECT episode, 2 AS var, 8 AS step FROM episodes")
    assert dotime.evaluate("AR1", alone).pooled["n"] == 3
    assert dotime.evaluate("AR1", suite, protocol="published").pooled["n"] == 16


def test_episodes_with_no_history_are_left_out_and_counted():
    x = 100 + np.random.default_rng(0).normal(size=(8, 9, 2))
    x[1, :6, 1] = np.nan  # it has rows, but none of what is asked for
    suite = treated(x, [0, *[6] * 7])
    results = dotime.evaluate(lambda problem: problem.history[-1, 1], suite)
    assert results.queries["episode"].to_list() == [2, 3, 4, 5, 6, 7]
    assert (results.pooled["n_without_history"], results.pooled["n_diverged"]) == (2, 0)
    assert "2 episodes with no history left out" in repr(results)
    table = pl.DataFrame({"episode": range(8), "prediction": x[:, 5, 1]})
    for given in (table, table.filter(col("episode") > 1)):
        assert dotime.score(given, suite).pooled["scaled_mae"] == results.pooled["scaled_mae"]
    for kept, n in (
        (dotime.evaluate("Mean", suite[:2]), 2),
        (dotime.evaluate("Mean", suite, protocol="published"), 8),
    ):
        assert (kept.pooled["n"], kept.pooled["n_without_history"]) == (n, 0)


def test_scales_are_worked_out_once_and_again_if_damaged(cache, monkeypatch, tmp_path):
    suite = treated(np.random.default_rng(0).normal(size=(6, 9, 2)), 6).save(tmp_path / "suite")
    expected = scaled_mae("Mean", suite)
    (path,) = suite.source.stored.root.glob(f".derived/scales/{suite.source.stored.key}*.arrow")
    with monkeypatch.context() as patch:
        patch.setattr("dotime.store.reader.EpisodeReader.chunks", None)
        assert scaled_mae("Mean", suite) == expected
    scale = dotime.evaluate("Mean", suite).queries["scale"].to_numpy()[:1].tobytes()
    path.write_bytes(path.read_bytes().replace(scale, np.float64(1e3).tobytes()))
    assert scaled_mae("Mean", suite) == expected


@pytest.mark.parametrize("metric", [None, "mae"])
def test_results_that_scored_an_episode_with_no_history_are_told_the_remedy(metric):
    suite = treated(np.random.default_rng(0).normal(size=(6, 9, 2)), [0, *[6] * 5])
    every = dotime.evaluate("AR1", suite, protocol="published")
    settings = every.settings | {"protocol": "default"}
    run = replace(every.run, settings=settings, default_metric="scaled_mae", scale=1)
    old = replace(every, run=run, _queries=every._queries.with_columns(no_history=False))
    new = dotime.evaluate("Mean", suite)
    with pytest.raises(dotime.UsageError, match=r"dotime\.score\(results, suite\)"):
        dotime.compare(old, new, metric=metric)
    assert len(dotime.compare(dotime.score(old, suite), new, metric=metric)) == 2
