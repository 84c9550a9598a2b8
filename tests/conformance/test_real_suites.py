"""The eleven real suites, against what the reference loader computed for them."""

import json

import numpy as np
import polars as pl
import pytest

import dotime
from tests.support import (
    EPISODE_VIEWS,
    ROOT,
    SHARED,
    assert_engines_agree,
    assert_same_views,
    assert_values_match_arrays,
    needs_shared,
)

pytestmark = [pytest.mark.slow, needs_shared]
EXPECTED = json.loads((SHARED / "expected.json").read_text()) if SHARED.exists() else {"none": {}}
SCORES = (
    json.loads((SHARED / "expected-scores.json").read_text()) if SHARED.exists() else {"none": {}}
)
SAMPLES = [key for key in EXPECTED if not key.startswith("released")]
CONTINUOUS = SHARED / "released" / "dot-Continuous-v1-1.0.0"


@pytest.mark.parametrize("key", EXPECTED)
def test_counts_effects_and_shared_noise(key):
    suite, expected = dotime.open_suite(SHARED / key), EXPECTED[key]
    sql = """SELECT coalesce(structure, '_all'), count(*), sum(diverged), avg(queries.effect)
        FROM episodes JOIN queries USING (episode)"""
    assert {name: facts for name, *facts in suite.query(sql).rows()} == {
        name: [cell["episodes"], cell["diverged"], pytest.approx(cell["avg_effect"], abs=1e-7)]
        for name, cell in expected["by_structure"].items()
    }
    assert (
        suite.query("SELECT bool_and(shared_noise) FROM episodes").item()
        == expected["shared_noise"]
    )
    assert suite.query("SELECT official FROM suites").item() == key.startswith("released")


@pytest.mark.parametrize(
    "key", [k for k in SCORES if "avg_effect_without_self_queries" in SCORES[k]]
)
def test_the_headline_query_leaves_out_self_queries(key):
    sql = "SELECT coalesce(structure, '_all'), avg(effect) FROM episodes"
    expected = SCORES[key]["avg_effect_without_self_queries"]
    assert dict(dotime.query(sql, suites=SHARED / key).rows()) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("key", EXPECTED)
def test_sql_polars_and_the_arrays_agree(key):
    suite = dotime.open_suite(SHARED / key)
    for start in range(0, len(suite), 2500):
        assert_engines_agree(suite[start : start + 2500])
        assert_values_match_arrays(suite[start : start + 2500])
    assert dotime.validate(suite).failures == []


@pytest.mark.parametrize("key", EXPECTED)
def test_a_set_variable_has_the_interventions_value(key):
    gap = dotime.query(
        """SELECT max(abs(value - "int")) FROM interventions
        JOIN effects USING (episode, step, var) WHERE type <> 'soft'""",
        suites=SHARED / key,
    )
    assert gap.item() < 1e-5


@pytest.mark.parametrize("key", SAMPLES)
def test_copies_keep_their_effects_windows_and_flags(key, tmp_path):
    suite = dotime.open_suite(SHARED / key)
    dotime.open_suite(SHARED / key, repair=False).save(tmp_path / "as stored", name="other")
    suite.save(tmp_path / "same name")
    suite.save(tmp_path / "renamed", name="other")
    for copy in map(dotime.open_suite, tmp_path.iterdir()):
        assert_same_views(suite, copy, ignore=("suite", "metadata"))
        assert list(copy) == list(suite)


@pytest.mark.parametrize("key", SAMPLES)
def test_an_export_comes_back_with_the_same_rows(key, tmp_path):
    suite = dotime.open_suite(SHARED / key)
    dotime.export(suite, tmp_path / "tidy", views=EPISODE_VIEWS)
    assert_same_views(suite, dotime.convert(tmp_path / "tidy", out=tmp_path / "back"))


@pytest.mark.parametrize("key", EXPECTED)
@pytest.mark.parametrize("baseline", ["Zero", "Mean", "AR1"])
def test_the_published_protocol_gives_the_reference_scores(key, baseline):
    pooled = dotime.evaluate(baseline, SHARED / key, protocol="published").pooled
    expected = EXPECTED[key]["baselines"][baseline]
    assert {name: pooled[name] for name in expected} == pytest.approx(expected, rel=1e-6, abs=1e-6)
    assert ("dir_acc_effect" in pooled) == ("dir_acc_effect" in expected)


@pytest.mark.parametrize(
    ("baseline", "rmse", "accuracy"),
    [("Zero", 2.74882, 0), ("Mean", 2.74372, 0.50079), ("AR1", 3.40451, 0.50725)],
)
def test_the_papers_rows(baseline, rmse, accuracy):
    pooled = dotime.evaluate(baseline, CONTINUOUS, protocol="published").pooled
    assert (round(pooled["rmse"], 5), round(pooled["dir_acc_level"], 5)) == (rmse, accuracy)
    assert pooled["dir_n_valid_level"] == 8832


def test_observed_intervals_are_as_wide_as_its_nine_units_warrant():
    folder = SHARED / "samples" / "dot-Observed-v1-1.0.0"
    results = dotime.evaluate("Mean", folder, protocol="published")
    pooled, error = results.pooled, (pl.col("prediction") - pl.col("y_true")) ** 2
    assert (pooled["n"], pooled["n_units"]) == (108, 9)

    def width(errors):
        draws = np.random.default_rng(1).choice(errors, (20_000, len(errors))).mean(axis=1) ** 0.5
        return np.ptp(np.quantile(draws, [0.025, 0.975]))

    by_unit = width(results.queries.group_by("unit").agg(error.mean())["prediction"].to_numpy())
    by_row = width(results.queries.select(error)["prediction"].to_numpy())
    assert pooled["rmse_ci_high"] - pooled["rmse_ci_low"] == pytest.approx(by_unit, rel=0.1)
    assert by_unit > 2.5 * by_row
    # The studentised interval allows for there being so few.
    default = dotime.evaluate("Mean", folder).pooled
    assert by_unit < default["rmse_ci_high"] - default["rmse_ci_low"] < 2 * by_unit


def test_the_docs_dose_response_is_not_the_treatments_on_itself():
    sql = next(
        b for b in (ROOT / "docs/guides/query.md").read_text().split("```") if "regr_slope" in b
    )
    slopes = dotime.query(sql.removeprefix("sql"), suites=CONTINUOUS)
    assert round(slopes.filter(structure="back_door")["slope"].item(), 3) == 0.025
