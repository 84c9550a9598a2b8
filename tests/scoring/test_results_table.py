"""The columns of `results.queries`, and metrics and breakdowns that users write over them."""

import pickle

import duckdb
import numpy as np
import polars as pl
import pytest
from polars import col
from polars.testing import assert_frame_equal

import dotime
from tests.scoring.test_effects import linear, trial
from tests.support import ROOT

NEW = ["suite", "model", "seed", "var_name", "dose", "scored", "scaled_error"]
NEW += ["predicted_effect", "contrast"]
MINE = col("scaled_error").alias("mine")


@pytest.fixture(scope="module")
def runs():
    sql = "SELECT episode, unnest([0, 1, 1]) AS var, unnest([7, 6, 7]) AS step FROM episodes"
    suite = trial(doses=(1.0, 2, -1), name="doses").with_queries(sql)
    return [
        dotime.evaluate(linear(slope), suite, both_arms=True, name=name, seed=seed)
        for name, seed, slope in (("good", 0, 1), ("good", 1, 0.8), ("bad", 0, -1))
    ]


@pytest.mark.slow
def test_a_folder_of_results_is_one_table_in_duckdb(runs, tmp_path):
    for number, run in enumerate(runs):
        run.save(tmp_path / f"{number}.parquet")
    sql = "SELECT suite, model, seed, var_name, avg(scaled_error) FROM read_parquet(?) WHERE scored"
    rows = duckdb.execute(f"{sql} GROUP BY ALL", [f"{tmp_path}/*.parquet"]).fetchall()
    assert {row[:4]: row[4] for row in rows} == pytest.approx(
        {("doses", run.model, run.run.seed, "y"): run.pooled["scaled_mae"] for run in runs}
    )
    queries, columns = runs[1].queries, [*NEW, "horizon"]
    assert_frame_equal(pl.read_parquet(tmp_path / "1.parquet")[columns], queries[columns])
    assert_frame_equal(dotime.Results.load(tmp_path / "1.parquet").queries, queries)
    assert queries["predicted_effect"].to_list() == pytest.approx(0.8 * queries["dose"])
    assert set(queries.select("var", "var_name").rows()) == {(0, "dose"), (1, "y")}


def test_the_dose_is_the_mean_up_to_the_query():
    x, driven = np.zeros((4, 8, 3)), np.zeros((4, 8, 3), bool)
    x[..., 2] = np.random.default_rng(0).normal(size=(4, 8))
    x[0, 4:, 0], driven[0, 4:, 0] = [1, 2, 3, 6], True
    x[1, [4, 7], 0], driven[1, [4, 7], 0] = [2, 4], True
    x[2, 4:, :2], driven[2, 4:, :2] = [1, 5], True
    suite = dotime.from_arrays(x_int=x, driven=driven, targets=[2], episodes={"planned": True})
    sql = "SELECT episode, 2 AS var, unnest([3, 5, 7]) AS step FROM episodes"
    doses = dotime.evaluate("Zero", suite.with_queries(sql)).queries["dose"]
    assert doses.to_list() == [None, 1.5, 3, None, 2, 3, *[None] * 6]


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_every_format_has_the_columns(version, runs):
    results = dotime.Results.load(ROOT / "tests" / "stored" / f"results-format-{version}.parquet")
    queries, pooled = results.queries, results.pooled
    assert queries[NEW].schema == runs[0].queries[NEW].schema
    scored = queries.filter("scored")
    assert len(scored) == pooled["n"]
    assert scored["scaled_error"].mean() == pytest.approx(pooled.get("scaled_mae"))
    assert ("effect_skill" in pooled) == (version > 1)


def test_a_loss_gets_what_our_own_metric_gets(runs):
    for options in ({}, {"by": "horizon"}, {"pairwise": True}):
        ours, mine = (dotime.compare(runs, metric=name, **options) for name in (None, MINE))
        assert mine.drop("metric", strict=False).rows() == ours.drop("metric", strict=False).rows()
    cells = runs[0].by("dose", metric=[MINE, "scaled_mae"])
    assert cells.columns[4:8] == ["mine", "mine_ci_low", "mine_ci_high", "scaled_mae"]
    assert np.allclose(cells[:, 4:7], cells[:, 7:])


def test_a_null_leaves_a_query_out_and_a_window_sees_only_scored_queries(runs):
    scored = runs[0].queries.filter("scored")
    late = pl.when(horizon=2).then("scaled_error")
    worst = col("scaled_error").max().over("episode").alias("worst")
    row = runs[0].by(metric=[late, worst]).row(0, named=True)
    assert row["loss"] == pytest.approx(scored.filter(horizon=2)["scaled_error"].mean())
    assert row["worst"] == pytest.approx(scored.select(worst).mean().item())


def test_of_a_list_the_first_ranks(runs):
    board = dotime.compare(runs, metric=[(-MINE).alias("upside down"), "effect_sign", "r2"])
    assert board["model"].to_list() == ["bad", "good"]
    assert board.columns[2:14:3] == ["upside down", "effect_sign", "r2", "effect_skill"]
    assert board["effect_sign"].to_list() == [0, 1]
    assert board["r2"][1] == pytest.approx((runs[0].pooled["r2"] + runs[1].pooled["r2"]) / 2)
    assert dotime.format_table(board, "latex").count(r"\textbf") == 3
    pytest.importorskip("matplotlib")
    assert dotime.plot(board).axes[0].get_xlabel() == "upside down (lower is better)"


@pytest.mark.slow
def test_over_suites_a_loss_becomes_a_skill():
    suites = [trial(name=name, seed=seed) for seed, name in enumerate("ab")]
    runs = [dotime.evaluate(model, own) for model in ("AR1", linear(1)) for own in suites]
    board = dotime.compare(runs, metric=[MINE, "scaled_mae"])
    assert board["skill"].to_list() == pytest.approx(board["scaled_mae_skill"].to_list())
    assert "Each suite's metric: mine." in dotime.format_table(board)
    with pytest.raises(dotime.UsageError, match="loss is negative on a"):
        dotime.compare(runs, metric=-col("scaled_error"))


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (col("scaled_error").mean(), "one loss for each query"),
        (col("y_true", "y_obs"), "one loss for each query"),
        (col("unit"), "must give numbers"),
        (col("error_size"), "error_size"),
        (col("horizon") * 0 / 0, "is NaN for some queries"),
        (pl.when(horizon=9).then("horizon"), "null for every query"),
        (MINE.alias("rmse"), "cannot be called 'rmse'"),
        ([MINE, MINE], "repeat a name"),
        ([], "empty list"),
        (abs, "takes a name, a Polars expression"),
    ],
)
def test_a_loss_that_is_none_is_refused(runs, metric, message):
    with pytest.raises(dotime.UsageError, match=message):
        dotime.compare(runs, metric=metric)
    with pytest.raises(dotime.UsageError, match=message):
        runs[0].by("dose", metric=metric)


def test_a_model_cannot_choose_the_queries_that_it_is_scored_on(runs):
    with pytest.raises(dotime.UsageError, match="null for different queries"):
        dotime.compare(runs, metric=pl.when(col("scaled_error") < 1).then("scaled_error"))


def test_a_missing_metric_names_the_model():
    suite = trial()
    band = dotime.evaluate(lambda _: {0.1: -1, 0.5: 0, 0.9: 1}, suite, name="band")
    mean = dotime.evaluate("Mean", suite)
    with pytest.raises(dotime.NotFoundError, match=r"Mean has no pinball: .* quantiles"):
        dotime.compare(band, mean, metric=["mae", "pinball"])
    with pytest.raises(dotime.NotFoundError, match="Mean has no pinball"):
        mean.by("unit", metric="pinball")
    with pytest.raises(dotime.UsageError, match=r"Mean on .*quantile_0\.9"):
        dotime.compare(band, mean, metric=col("quantile_0.9") - col("quantile_0.1"))


@pytest.mark.slow
def test_by_takes_sql(runs):
    expected = runs[0].by((col("dose") > 0).alias("raised"), "horizon")
    assert_frame_equal(runs[0].by("DOSE > 0 AS raised, horizon"), expected)
    assert dotime.compare(runs, by="dose > 0 AS raised")["raised"].to_list()[::2] == [False, True]
    ranked = runs[0].by("dense_rank() OVER (ORDER BY dose DESC) AS place")
    assert ranked["mae"].to_list() == pytest.approx(runs[0].by("dose")["mae"].to_list()[::-1])
    for text, message in (
        ("dos", "unknown column 'dos'"),
        ("dos > 0", "neither a column nor valid SQL"),
        ("avg(dose)", "neither a column nor valid SQL"),
        ("unnest([1, 2])", "one value for each query"),
    ):
        with pytest.raises(dotime.UsageError, match=message):
            runs[0].by(text)


def test_policy_regret_over_a_units_plans():
    predicted, true = col("prediction"), col("y_true")
    chosen = true.filter(predicted == predicted.min()).mean()
    regret = ((chosen - true.min()).over("contrast") / col("scale")).alias("regret")
    suite = trial(doses=(0.0, 1, 2), arms=1)
    runs = [dotime.evaluate(linear(slope), suite) for slope in (-1, 0, 1)]
    by_unit = (
        runs[0].queries.group_by("unit").agg(gap=(true.max() - true.min()) / col("scale").max())
    )
    gap = by_unit["gap"].mean()
    board = dotime.compare(runs, metric=regret)
    assert board["model"].to_list() == ["slope 1", "slope 0", "slope -1"]
    assert board["regret"].to_list() == pytest.approx([0, gap / 2, gap])


def test_results_that_were_read_can_be_sent_to_another_process(runs):
    printed = repr(runs[0])
    assert repr(pickle.loads(pickle.dumps(runs[0]))) == printed
