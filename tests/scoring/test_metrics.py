from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from polars import col
from polars.testing import assert_frame_equal

import dotime
from dotime.scoring import metrics
from tests.scoring.models import Drift, log_tail
from tests.support import row, suite_of, write_release


def test_the_default_metric_depends_on_the_suite_and_the_protocol(demo, benchmark_folder):
    found = [
        dotime.evaluate("Mean", suite, protocol=protocol).default_metric
        for suite in (demo[:3], benchmark_folder)
        for protocol in ("default", "published")
    ]
    assert found == ["scaled_mae", "rmse", "relative_rmse", "relative_rmse"]


def band(problem):
    last = problem.history[-1, problem.query_target].astype(float)
    return {0.9: last + 1, np.float32(0.1): last - 0.5, 0.5: last}


@pytest.mark.slow
def test_quantiles_from_a_model_and_from_a_table(demo, tmp_path):
    results = dotime.evaluate(band, demo, checkpoint=tmp_path / "c")
    columns = results.queries.select("y_true", "hold", "scale", "history_mean")
    y, last, scale, centre = columns.to_numpy().T
    errors = {0.1: y - last + 0.5, 0.5: y - last, 0.9: y - last - 1}
    loss = np.mean([np.where(e > 0, q * e, (q - 1) * e) for q, e in errors.items()], axis=0)
    placed = {
        q: log_tail((y - centre) / scale) - log_tail((y - e - centre) / scale)
        for q, e in errors.items()
    }
    expected = {
        "pinball": loss.mean(),
        "scaled_pinball": np.mean([np.where(e > 0, q * e, (q - 1) * e) for q, e in placed.items()]),
        "coverage": np.mean((last - 0.5 <= y) & (y <= last + 1)),
        "mae": abs(y - last).mean(),
    }
    assert {name: results.pooled[name] for name in expected} == pytest.approx(expected)
    assert dotime.evaluate(band, demo, checkpoint=tmp_path / "c").pooled == results.pooled
    table = pl.concat(
        results.queries.select("episode", prediction=f"quantile_{q}", quantile=q) for q in errors
    )
    assert_frame_equal(dotime.score(table.reverse(), demo, name="band").queries, results.queries)
    for change, message in (
        (table[1:], r"no prediction at quantile 0.1 for .* = \(0, 0\)"),
        (table.with_columns(-col("prediction")), "quantiles cross"),
        (table.filter(col("quantile") != 0.5), "lack 0.5"),
        (table.with_columns(col("quantile") * 100), "between 0 and 1"),
    ):
        with pytest.raises(dotime.DataError, match=message):
            dotime.score(change, demo)
    other = dotime.evaluate(lambda _: {0.5: 0}, demo)
    with pytest.raises(dotime.UsageError, match="different quantile levels"):
        dotime.compare(results, other, metric="pinball")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda _: {0.1: 1, 0.5: 0}, "quantiles cross"),
        (lambda _: {0.1: 0, 0.9: 1}, "lack 0.5"),
        (lambda _: {"median": 0}, "between 0 and 1"),
        (lambda p: {0.5: 0} if p.id else 0, "inconsistent: none for episode 0"),
        (lambda p: {0.5: 0, 0.6 + p.id / 10: 1}, "inconsistent"),
    ],
)
def test_bad_quantiles_are_an_error(demo, answer, cause):
    with pytest.raises(dotime.ModelError, match=cause):
        dotime.evaluate(answer, demo[:3])


@pytest.mark.slow
def test_a_crash_earns_nothing(demo):
    crashed = dotime.evaluate(lambda _: 1 / 0, demo, on_error="record", both_arms=True, name="bad")
    pooled, mean = crashed.pooled, dotime.evaluate("Mean", demo, both_arms=True).pooled
    for name in ("scaled_mae", "obs_rmse", "effect_rmse", "dir_acc_effect_of_mean"):
        assert pooled[name] == pytest.approx(mean[name])
    assert (pooled["dir_acc_level"], pooled["dir_acc_effect"], pooled["n_failed"]) == (0, 0, 200)
    board = dotime.compare(crashed, dotime.evaluate(lambda _: 1e6, demo, name="poor"))
    assert board.select("rank", "model", "win_rate").rows() == [(1, "poor", None), (None, "bad", 0)]
    wide = dotime.evaluate(
        lambda p: {0.1: -1e9, 0.5: 0 / (p.id % 2), 0.9: 1e9}, demo, on_error="record"
    )
    assert wide.pooled["coverage"] == 0.5


def test_a_unit_that_carries_an_error_is_named(demo):
    table = demo.scan("queries").select(
        "episode", prediction=col("y_true") + pl.when(episode=17).then(199**0.5).otherwise(1)
    )
    text = repr(dotime.score(table, demo))
    assert "rmse: unit '17' alone is 50% of the squared error" in text
    assert "absolute error" not in text
    assert "alone" not in repr(dotime.score(table.head(100), demo[:100]))


def test_by_groups_by_a_users_own_attributes(tmp_path):
    own = [{"site": "a", "mean": 1}, {"site": "b"}, {"site": "a"}]
    rows = [row(i, metadata={"query_time_idx": [7], **one}) for i, one in enumerate(own)]
    dotime.evaluate("Mean", write_release(tmp_path / "s", rows)).save(tmp_path / "r.parquet")
    results = dotime.Results.load(tmp_path / "r.parquet")
    assert results.by("site").select("site", "n").rows() == [("a", 2), ("b", 1)]
    assert results.queries["attribute_mean"].to_list() == [1, None, None]
    assert results.seconds > 0
    assert results.run.whole_suite


def test_a_suite_with_no_queries_says_so(demo):
    none = np.zeros(0, int)
    unasked = replace(demo[0], y_true=none, query_target=none, query_time=none, metadata={})
    for use in (dotime.evaluate, dotime.score):
        with pytest.raises(dotime.UsageError, match="has no queries to score"):
            use("Mean", suite_of([unasked]))


def test_a_renamed_attribute_does_not_take_the_name_of_another():
    runs, attributes = np.ones((1, 3, 1)), {"mean": [1], "attribute_mean": [2]}
    suite = dotime.from_arrays(
        runs, queries=np.arange(3).reshape(1, 3, 1) == 2, episodes=attributes
    )
    episodes = dotime.evaluate("Mean", suite).episodes
    assert episodes.select("attribute_attribute_mean", "attribute_mean").row(0) == (1, 2)


@pytest.mark.parametrize("name", ["*", "^a.*$", "^.*$", "0", "row", "values"])
def test_an_attribute_named_like_a_pattern_is_one_column(name, tmp_path):
    own = [{name: value, "age": age} for age, value in enumerate("aaba")]
    rows = [row(i, metadata={"query_time_idx": [7], **one}) for i, one in enumerate(own)]
    dotime.evaluate("Mean", write_release(tmp_path / "s", rows)).save(tmp_path / "r.parquet")
    results = dotime.Results.load(tmp_path / "r.parquet")
    for table in (results.queries, results.episodes):
        assert table.get_column(name).to_list() == list("aaba")
    assert [cell[:2] for cell in results.by(name).rows()] == [("a", 3), ("b", 1)]
    cells = results.by(name, col("age") > 0)
    assert cells.columns[:3] == [name, "age", "n"]
    assert [cell[:3] for cell in cells.rows()] == [("a", False, 1), ("a", True, 2), ("b", True, 1)]


def spread_out(demo):
    sql = "SELECT episode, n_vars - 1 AS var, unnest([50, 55]) AS step FROM episodes"
    return demo.with_queries(sql)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["default", "published"])
def test_a_cell_has_the_scores_and_intervals_of_its_selection(demo, protocol):
    def scored(suite):
        return dotime.evaluate(band, suite, both_arms=True, protocol=protocol, seed=3)

    suite = spread_out(demo[::2])
    for cell in scored(suite).by("structure").fill_null(np.nan).iter_rows(named=True):
        pooled = scored(suite.filter(cell.pop("structure"))).pooled
        assert cell == pytest.approx({name: pooled[name] for name in cell}, nan_ok=True)


def test_there_is_no_interval_under_five_units(demo):
    suite = spread_out(demo[:9])
    for protocol in ("default", "published"):
        cells = dotime.evaluate("Mean", suite, protocol=protocol).by(col("episode") < 5)
        assert cells.select("n", "n_units").rows() == [(8, 4), (10, 5)]
        for name in ("scaled_mae_ci_low", "rmse_ci_high"):
            assert cells[name].is_null().to_list() == [True, False]
    assert "[" not in repr(dotime.evaluate("Mean", suite[:4]))


def test_a_breakdown_of_nothing_is_empty(demo):
    doses = demo[:3].with_queries("SELECT episode, 0 AS var, 50 AS step FROM episodes")
    results = dotime.evaluate("Mean", doses)
    assert results.by("structure").select("structure", "n", "scaled_mae").is_empty()
    assert results.by("self_query").select("self_query", "n").rows() == [(True, 3)]


def test_only_honest_intervals_are_printed(demo):
    results = dotime.evaluate(band, demo, both_arms=True)
    lines = {line.split()[0]: line for line in repr(results).splitlines()[1:]}
    without = [name for name in results.headline if "[" not in lines[name]]
    assert without == ["rmse", "mae", "r2", "effect_rmse"]
    assert results.pooled["rmse_ci_low"] < results.pooled["rmse"] < results.pooled["rmse_ci_high"]


def test_the_variables_that_were_scored_and_the_inputs_are_printed(tmp_path):
    x = np.random.default_rng(0).normal(size=(3, 8, 4))
    driven, queries = np.zeros((2, *x.shape), bool)
    driven[:, 5:, 0] = queries[:, 7, [0, 1, 3]] = True
    names = ["dose", "weight", "age", "pulse"]
    named, unnamed = (
        dotime.from_arrays(
            x_int=x, driven=driven, queries=queries, var_names=own, episodes={"planned": True}
        )
        for own in (names, None)
    )
    dotime.evaluate("Mean", named.with_inputs(history=2, graph=False)).save(tmp_path / "r.parquet")
    text = repr(dotime.Results.load(tmp_path / "r.parquet"))
    assert "  variables scored: weight, pulse\n" in text
    assert "(default protocol, history of 2 rows, no graph)" in text
    assert "variables" not in repr(dotime.evaluate("Mean", unnamed))


def test_a_metric_that_is_listed_is_printed_broken_down_and_ranked(demo, monkeypatch):
    overshoot = metrics.Metric("overshoot", metrics.INTERVENED.error.clip(0))

    def listed(*arguments):
        return [*metrics.metrics_for(*arguments), overshoot]

    monkeypatch.setattr("dotime.scoring.results.metrics_for", listed)
    low, high = (dotime.evaluate(lambda _, v=v: v, demo, name=str(v)) for v in (-1e6, 0))
    expected = (-high.queries["y_true"]).clip(0).mean()
    assert f"overshoot{expected:>24.4g}  [" in repr(high)
    assert high.by("structure")["overshoot"].mean() == pytest.approx(expected)
    assert dotime.compare(high, low, metric="overshoot")["model"][0] == low.model


def test_stage_scores_have_a_table_of_their_own(benchmark_folder, tmp_path):
    dotime.evaluate(Drift(0.5), benchmark_folder).save(tmp_path / "r.parquet")
    results = dotime.Results.load(tmp_path / "r.parquet")
    stages = results.stages
    assert stages["stage"].to_list() == ["forecast", "response"] * 4
    response = stages.filter(stage="response")
    assert response["rmse"].equals(results.episodes["response_rmse"])
    ratios = (response["rmse_endogenous"] / response["hold_rmse"]).to_numpy()
    assert results.pooled["response_relative_rmse"] == pytest.approx(ratios.prod() ** 0.25)
    assert results.pooled["response_beats_hold"] == (ratios < 1).mean()
    assert np.isnan(results.pooled["response_rmse"])
    assert results.by("episode")["response_rmse"].equals(response["rmse"])


@pytest.mark.parametrize("others", [None, False])
@pytest.mark.parametrize(("n_shared", "dir_acc"), [(1, "level"), (30, "level"), (39, "effect")])
def test_an_effect_has_a_direction_only_where_the_noise_is_shared(n_shared, dir_acc, others):
    x_obs = np.full((40, 8, 3), 5.0)
    x_obs[:, :, 2] += np.random.default_rng(0).random((40, 8))
    x_int = x_obs.copy()
    x_int[:n_shared, 5:, :2] = 4  # the last variable shows that these share their noise
    x_int[n_shared:, 5:] = 6
    x_int[:, 5, 1] += np.linspace(0, 0.5, 40)  # with only two values, the outcome would be sparse
    driven = np.broadcast_to((np.arange(8) >= 5)[:, None] & [True, False, False], x_obs.shape)
    stated = {"shared_noise": [None] * n_shared + [others] * (40 - n_shared)}
    suite = dotime.from_arrays(x_obs, x_int, driven=driven, targets=[1], episodes=stated)
    results = dotime.evaluate(lambda _: -1, suite)
    pooled = results.pooled
    assert (pooled["dir_acc_effect"], pooled["dir_n_valid_effect"]) == (1, n_shared)
    assert pooled["dir_acc"] == {"level": 0, "effect": 1}[dir_acc]
    assert f"share their noise: {n_shared} of 40 episodes" in repr(results)
    assert "dir_acc_effect" not in dotime.evaluate("Mean", suite[n_shared:]).pooled
    if others is None:
        published = dotime.evaluate(lambda _: -1, suite, protocol="published")
        earlier = replace(
            results, run=replace(results.run, known_pairs_only=False, shared_noise=True)
        )
        assert published.pooled["dir_acc"] == earlier.pooled["dir_acc"] == n_shared / 40
