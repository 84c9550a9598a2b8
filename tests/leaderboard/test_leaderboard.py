import itertools

import numpy as np
import polars as pl
import pytest
from polars import col

import dotime
from tests.support import ROOT

STORED = ROOT / "tests" / "stored"


@pytest.fixture(scope="module")
def suites(demo):
    return demo[:60], dotime.open_suite(STORED / "interfere-format-1" / "suite")


def on_each(suites, *models, **options):
    return [dotime.evaluate(model, suite, **options) for model in models for suite in suites]


def constant(value):
    return lambda problem: np.full(len(problem.query_target), value)


@pytest.mark.slow
def test_skill_follows_its_definition_whoever_else_is_entered(suites):
    errors = {
        model: np.array([run.pooled[run.default_metric] for run in on_each(suites, model)])
        for model in ("Zero", "AR1", "Mean")
    }
    board = dotime.compare(iter(on_each(suites, *errors)))
    assert board.columns[:7] == [
        *("rank", "model", "skill", "ci_low", "ci_high", "mean_rank", "win_rate")
    ]
    assert board["skill"].is_sorted(descending=True)
    assert board["metric"][0] == "scaled_mae; relative_rmse on bench"
    for row in board.iter_rows(named=True):
        own = errors[row["model"]]
        assert [row["demo"], row["bench"]] == pytest.approx(own)
        assert row["skill"] == pytest.approx(1 - np.prod(own / errors["Mean"]) ** 0.5)
        assert row["mean_rank"] == 1 + sum((other < own).mean() for other in errors.values())


@pytest.mark.slow
def test_a_skills_interval_depends_on_no_other_entry_and_no_order(demo):
    suites, scores = (demo[:60], demo[60:90], demo[90:120]), ["skill", "ci_low", "ci_high"]
    board = dotime.compare(on_each(suites, "Zero", "AR1", "Mean"))
    assert board.filter(model="Mean")[scores].row(0) == (0, 0, 0)  # paired with itself
    alone = dotime.compare(on_each(suites[::-1], "Zero"))
    assert alone["ci_low"][0] < alone["skill"][0] < alone["ci_high"][0]
    assert alone[scores].row(0) == pytest.approx(board.filter(model="Zero")[scores].row(0))


@pytest.mark.slow
def test_a_perfect_model_is_clipped_and_marked_as_self_reported(suites):
    truths = "SELECT episode, query, y_true AS prediction FROM queries"
    oracle = [dotime.score(suite.query(truths), suite) for suite in suites]
    runs = {"oracle": oracle, "mean": on_each(suites, "Mean")}
    board = dotime.compare(runs, metric="mae")
    assert board.select("skill", "win_rate", "self_reported").rows() == [
        (pytest.approx(0.99), 1, True),
        (0, 0, False),
    ]
    (pair,) = dotime.compare(runs, metric="mae", pairwise=True).iter_rows(named=True)
    assert (pair["metric"], pair["difference"]) == ("skill", pytest.approx(0.99))
    assert (pair["self_reported"], pair["versus_self_reported"]) == (True, False)
    with pytest.raises(dotime.UsageError, match="dir_acc_level is not"):
        dotime.compare(runs, metric="dir_acc_level")
    with pytest.raises(dotime.UsageError, match="on demo: oracle has no relative_rmse"):
        dotime.compare(runs, metric="relative_rmse")


@pytest.mark.slow
def test_seeds_are_averaged_with_their_spread(suites):
    seeds = [on_each(suites, constant(seed), name="m", seed=seed) for seed in range(3)]
    errors = [runs[0].pooled["scaled_mae"] for runs in seeds]
    one = dotime.compare(runs[0] for runs in seeds)
    assert one.select("scaled_mae", "n_seeds", "seed_std").rows() == [
        pytest.approx((np.mean(errors), 3, np.std(errors, ddof=1)))
    ]
    skills = [dotime.compare(runs)["skill"][0] for runs in seeds]
    assert dotime.compare(seeds).select("demo", "seed_std").rows() == [
        pytest.approx((np.mean(errors), np.std(skills, ddof=1)))
    ]


@pytest.mark.slow
def test_models_that_share_a_name_and_a_seed_are_never_averaged(suites):
    runs = on_each(suites, constant(0), constant(1))
    assert dotime.compare(runs[::2])["model"].sort().to_list() == ["<lambda> #1", "<lambda> #2"]
    with pytest.raises(dotime.UsageError, match="2 results on demo are called <lambda>"):
        dotime.compare(runs)
    assert set(dotime.compare({"a": runs[:2], "b": runs[2:]})["model"]) == {"a", "b"}


def test_a_model_that_lacks_a_suite_is_named(suites):
    with pytest.raises(dotime.UsageError, match="AR1 has no results on bench"):
        dotime.compare(on_each(suites, "Mean", "AR1")[:3])
    with pytest.raises(dotime.UsageError, match="mine has no results"):
        dotime.compare({"mine": [], "Mean": on_each(suites, "Mean")})


@pytest.mark.slow
def test_a_model_that_crashes_on_one_suite_changes_no_other_row(suites):
    sound = on_each(suites, "Zero", "AR1", "Mean")
    crashed = dotime.evaluate(lambda _: 1 / 0, suites[1], on_error="record")
    bad = {"bad": [dotime.evaluate("VARX", suites[0]), crashed]}
    board = dotime.compare(bad, sound)
    assert board[:3].equals(dotime.compare(sound))
    assert board.select("rank", "model", "mean_rank").row(3) == (None, "bad", None)
    assert dotime.compare(crashed, sound[1::2])[:3].equals(dotime.compare(sound[1::2]))


@pytest.mark.slow
def test_suites_with_one_name_get_distinct_columns(demo, tmp_path):
    def labels(*suites):
        return dotime.compare(on_each(suites, "Zero")).columns[-len(suites) :]

    assert labels(demo[:5], demo[5:10], demo[10:20]) == [
        "demo@1.0.0 (5 episodes from 0)",
        "demo@1.0.0 (5 episodes from 5)",
        "demo@1.0.0 (10 episodes)",
    ]
    kinds = ["back_door", "front_door"]
    by_structure = [demo.where("structure = ?", [kind]) for kind in kinds]
    assert labels(*by_structure) == [f"demo ({kind})" for kind in kinds]
    saved = [
        demo[size : 2 * size].save(tmp_path / str(size), name=name, version=version)
        for size, name, version in [(4, "rank", "1"), (5, "s", "1"), (6, "s", "2"), (7, "s", "2")]
    ]
    assert labels(*saved[:3]) == ["rank@1", "s@1", "s@2"]
    with pytest.raises(dotime.UsageError, match=r"different data.*give each its own name"):
        labels(*saved[2:])


@pytest.mark.slow
def test_each_cell_of_a_breakdown_is_the_table_of_its_episodes(demo, suites):
    runs = on_each([demo], "Zero", "Mean")
    board = dotime.compare(runs, by="structure", metric="mae")
    assert (board.columns[:2], len(board)) == (["structure", "rank"], 8)
    for (structure,), cell in board.group_by("structure"):
        part = demo.where(f"structure = '{structure}'")
        expected = dotime.compare(on_each([part], "Zero", "Mean"), metric="mae")
        assert cell.drop("structure").rows() == [pytest.approx(row) for row in expected.rows()]
    several = dotime.compare(on_each(suites, "Zero"), by=[(col("episode") < 30).alias("early")])
    assert several.select("early", col("bench").is_null()).rows() == [(False, True), (True, False)]
    for by, cause in [
        ("prediction", "different values of prediction"),
        ("colour", "Zero on demo@1.0.0.*colour"),
        (pl.col("tier").alias("model"), "has its own model"),
    ]:
        with pytest.raises(dotime.UsageError, match=cause):
            dotime.compare(runs, by=by)


@pytest.mark.slow
def test_old_results_join_several_suites_only_on_a_metric_that_they_have(demo):
    old, suite = STORED / "results-format-1.parquet", STORED / "suite-format-1"
    runs = {"old": [old, dotime.evaluate("AR1", demo)], "new": on_each([suite, demo], "Zero")}
    with pytest.raises(dotime.UsageError, match=r"old on .* earlier release"):
        dotime.compare(runs)
    board = dotime.compare(runs, metric="rmse").filter(model="old")
    assert board.row(0)[-2] == pytest.approx(dotime.Results.load(old).pooled["rmse"])
    with pytest.raises(dotime.UsageError, match="skill needs Mean's error"):
        dotime.compare({"old": runs["old"]})


@pytest.mark.slow
@pytest.mark.parametrize(("metric", "rate"), [("obs_mae", 0), ("effect_rmse", 0), ("mae", 0.5)])
def test_a_failure_without_the_intervention_loses_on_the_metrics_that_read_it(demo, metric, rate):
    def wild(problem):
        return 1e6 if problem.intervention.targets else -1e6

    def fragile(problem):
        return 1e6 / len(problem.intervention.targets)

    runs = on_each([demo[:5]], wild, fragile, both_arms=True, on_error="record")
    assert dotime.compare(runs, metric=metric).filter(model="fragile")["win_rate"][0] == rate


def test_a_failed_forecast_stage_wins_nothing(suites):
    class Wild:
        def fit(self, t, endog, exog):
            pass

        def simulate(self, t, prior_states, prior_t, intervention):
            return np.full((len(t), prior_states.shape[1]), 1e9)

    class Fragile(Wild):
        stages = itertools.count()  # shared by the copies; the forecast comes first

        def fit(self, t, endog, exog):
            assert next(self.stages) % 2

    runs = on_each(suites[1:], Wild(), Fragile(), on_error="record")
    board = dotime.compare(runs, metric="forecast_relative_rmse")
    assert board.filter(model="Fragile")["win_rate"][0] == 0
