"""Tables with one arm, plans, schedules of their own, a column a variable, drivers and statics."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from click.testing import CliRunner
from polars import col

import dotime
from dotime.cli import main
from tests.importers.round_trip import assert_survives
from tests.support import assert_same_views

pytestmark = pytest.mark.usefixtures("cache")

AGES = {"episode": ["007", "b", "c"], "age": [41.5, 60.0, None], "site": ["01", "02", "01"]}
DOSES = {"episode": AGES["episode"], "var": "dose", "start": 2}


def wide(arms=(("obs", None), ("int", None))):
    return pl.DataFrame(
        {
            "episode": episode,
            "time": time,
            "regime": regime,
            "plan": plan,
            "dose": float(arm * (time >= 2)),
            "level": 10.0 * number + time + 100 * arm * (time > 2),
            "rain": time / 4,
        }
        for number, episode in enumerate(AGES["episode"])
        for regime, plan in arms
        for arm in [0 if regime == "obs" else len(plan or "x")]
        for time in range(5)
    )


def long(rows):
    return rows.unpivot(index=["episode", "time", "regime", "plan"], variable_name="var")


OBSERVED, PLANNED = wide([("obs", None)]), wide([("int", None)])
PLANS = wide([("obs", None), ("int", "low"), ("int", "high")])


class LeastSquares:
    def fit(self, features, targets):
        self.weights = np.linalg.lstsq(np.nan_to_num(features), targets, rcond=None)[0]
        return self

    def predict(self, features):
        return np.nan_to_num(features) @ self.weights


@pytest.mark.slow
def test_factual_runs_have_no_other_arm_no_effect_and_nothing_to_score(tmp_path):
    suite = dotime.from_frame(OBSERVED.drop("regime", "plan"))
    assert suite.query("SELECT DISTINCT regime FROM observations").item() == "obs"
    assert suite.query("SELECT count(*) FROM effects").item() == 0
    assert next(iter(suite.batches(3)))["x_obs"][1, :, 1].tolist() == [10, 11, 12, 13, 14]
    with pytest.raises(dotime.UsageError, match="no queries"):
        dotime.evaluate("AR1", suite)
    assert [len(part) for part in suite.split(0.67)] == [2, 1]
    assert len(suite.without(suite[:1])) == 2
    assert_survives(suite, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("later", [False, True])
def test_queries_of_a_factual_run_are_forecasts_with_no_effect(tmp_path, later):
    asked = {"episode": AGES["episode"], "var": "level", "step": 3}
    suite = dotime.from_frame(OBSERVED, queries=None if later else asked)
    suite = suite.with_queries(pl.DataFrame(asked)) if later else suite
    assert suite.query("SELECT y_true, y_obs, effect FROM queries ORDER BY episode").rows() == [
        (value, None, None) for value in (3, 13, 23)
    ]
    assert dotime.evaluate("AR1", suite).pooled["mae"] == 1
    assert_survives(suite, tmp_path)


@pytest.mark.slow
def test_a_plan_alone_shows_its_history_and_drivers_and_nothing_later(tmp_path):
    suite = dotime.from_frame(PLANNED, DOSES, drivers="rain")
    assert suite.query("SELECT DISTINCT regime FROM observations").item() == "int"
    assert suite.query("SELECT DISTINCT var, y_obs, effect FROM queries").rows() == [
        (1, None, None)
    ]
    for observed_future in (False, True):
        shown = next(iter(suite.batches(3, observed_future=observed_future)))["x_obs"][1]
        assert shown.T.tolist() == [[0] * 5, [10, 11, 0, 0, 0], [0, 0.25, 0.5, 0.75, 1]]
    assert dotime.evaluate("AR1", suite).pooled["mae"] == 103
    assert_survives(suite, tmp_path)


@pytest.mark.parametrize("rows", [OBSERVED, PLANNED])
def test_a_plot_draws_the_one_arm(rows):
    suite = dotime.from_frame(rows, DOSES if rows is PLANNED else None)
    lines = [line for axes in dotime.plot(suite[0]).axes for line in axes.lines]
    assert any(np.array_equal(line.get_ydata(), rows["level"][:5]) for line in lines)
    assert not any(np.isnan(np.asarray(line.get_ydata(), float)).all() for line in lines)


@pytest.mark.slow
def test_only_an_export_may_mix_episodes_with_and_without_an_arm(tmp_path):
    kinds = [(OBSERVED,), (PLANNED, DOSES), (wide(), DOSES)]
    episodes = [dotime.from_frame(*tables)[at] for at, tables in enumerate(kinds)]
    assert_survives(dotime.BenchmarkSuite(dotime.from_frame(OBSERVED).meta, episodes), tmp_path)
    for regime, cause in (("obs", "has only the 'int' arm"), ("int", "has an intervention, but")):
        with pytest.raises(dotime.DataError, match=f"episode 'b': {cause}"):
            dotime.from_frame(wide().remove(episode="b", regime=regime), DOSES)


@pytest.mark.slow
def test_each_plan_is_an_episode_and_rows_without_a_plan_hold_for_all(tmp_path):
    queries = {"episode": "b", "var": "level", "time": [4, 3], "plan": [None, "low"]}
    suite = dotime.from_frame(PLANS, DOSES, queries)
    sql = "SELECT name, variant, unit, effect, n_queries FROM episodes WHERE unit = 'b' ORDER BY 1"
    assert suite.query(sql).rows() == [
        ("b/high", "high", "b", 400, 1),
        ("b/low", "low", "b", 300, 2),
    ]
    history_once = PLANS.with_columns(plan=pl.when(col("time") >= 2).then("plan")).unique()
    assert_same_views(dotime.from_frame(history_once, DOSES, queries), suite)
    assert_survives(suite, tmp_path)


@pytest.mark.parametrize(
    ("units", "expected"),
    [(["x", "x", "y"], 2), (["x", None, None], 3), (["b", None, "0"], 3), ([None] * 3, 3)],
)
def test_plans_stay_together_whatever_units_are_given(units, expected):
    suite = dotime.from_frame(PLANS, DOSES, episodes={"episode": AGES["episode"], "unit": units})
    assert suite.query("SELECT count(DISTINCT unit) FROM episodes").item() == expected
    for seed in range(4):
        left, right = ({e.name.split("/")[0] for e in part} for part in suite.split(0.5, seed=seed))
        assert not left & right


def test_an_episode_with_no_row_does_not_join_the_unit_that_has_its_id():
    suite = dotime.from_frame(PLANS, DOSES, episodes={"episode": ["c"], "unit": "b"})
    assert suite.query("SELECT count(DISTINCT unit) FROM episodes").item() == 3


def test_no_plan_is_asked_about_a_variable_that_another_plan_treats():
    doses = [
        {"episode": episode, "var": var, "start": 2, "plan": plan}
        for episode in AGES["episode"]
        for var, plan in (("dose", "low"), ("rain", "high"))
    ]
    assert dotime.from_frame(PLANS, doses).query("SELECT DISTINCT var FROM queries").item() == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hard", "soft"])
def test_two_drugs_on_schedules_of_their_own(tmp_path, kind):
    schedule = [("dose", 2), ("dose", 4), ("rain", 3)]
    doses = [
        {"episode": episode, "var": var, "time": time, "value": 1, "type": kind}
        for episode in AGES["episode"]
        for var, time in schedule
    ]
    suite = dotime.from_frame(wide(), doses)
    driven = suite[:1].query("SELECT var, step FROM interventions ORDER BY ALL").rows()
    assert driven == [(0, 2), (0, 4), (2, 3)]
    assert (
        sorted(zip(*next(iter(suite.batches(1)))["driven"][0].T.nonzero(), strict=True)) == driven
    )
    assert suite.query("SELECT DISTINCT var FROM queries").item() == 1
    assert_survives(suite, tmp_path)


@pytest.mark.slow
def test_wide_long_and_indexed_tables_agree_under_the_users_names():
    expected = dotime.from_frame(long(PLANS), DOSES)
    names = {"episode": "Patient ID", "time": "day", "plan": "arm"}
    rows, doses = PLANS.rename(names), pl.DataFrame(DOSES).rename({"episode": "patient_id"})
    indexed = pd.DataFrame(rows.to_dict(as_series=False)).set_index(["Patient ID", "day"])
    for table in (rows, indexed, rows.with_row_index("Unnamed: 0").reverse()):
        assert_same_views(dotime.from_frame(table, doses, columns=names), expected)


@pytest.mark.parametrize("place", ["episodes", "wide", "long", "both"])
@pytest.mark.parametrize("style", [None, {}, {"separator": ";", "decimal_comma": True}])
def test_only_static_attributes_reach_a_model_with_their_types(tmp_path, place, style):
    attributes = pl.DataFrame(AGES).with_columns(outcome=pl.lit("cured"))
    rows = long(wide()) if place == "long" else wide()
    tables = {"observations": rows if place == "episodes" else rows.join(attributes, on="episode")}
    if place in ("episodes", "both"):
        tables["episodes"] = attributes
    for role, table in tables.items() if style is not None else ():
        tables[role] = tmp_path / f"{role}.csv"
        table.write_csv(tables[role], **style)
    suite = dotime.from_frame(**tables, interventions=DOSES, static=["age", "site"])
    assert [problem.static for problem in suite.problems()] == [
        {"age": age, "site": site} for age, site in zip(AGES["age"], AGES["site"], strict=True)
    ]
    assert suite[0].n_vars == 3
    assert set(next(iter(suite.batches(3)))["static"]) == {"age", "site"}


@pytest.mark.slow
def test_a_wide_column_with_one_value_an_episode_is_no_variable_unless_it_is_named(tmp_path):
    rows = wide().with_columns(died=col("episode") == "b", zero=0)
    for (episode,), own in rows.partition_by("episode", as_dict=True).items():
        own.write_csv(tmp_path / f"{episode}.csv")
    for suite in (dotime.from_frame(rows, DOSES), dotime.convert(tmp_path, interventions=DOSES)):
        assert suite[0].facts.var_names == ("dose", "level", "rain", "zero")
        assert [episode.metadata["died"] for episode in suite] == [0, 1, 0]
        assert not next(iter(suite.problems())).static
    assert dotime.from_frame(rows, DOSES, drivers="died")[0].n_vars == 5
    at_the_end = rows.with_columns(pl.when(time=4).then("died"))
    assert dotime.from_frame(at_the_end, DOSES)[0].n_vars == 5


@pytest.mark.slow
@pytest.mark.parametrize("arms", ["both", "plans", "plans alone"])
def test_an_outcome_for_each_arm_or_plan_never_gets_into_the_history(arms):
    rows = {"both": wide(), "plans": PLANS, "plans alone": PLANS.filter(regime="int")}[arms]
    run = [name for name in ("episode", "regime", "plan") if name in rows]
    rows = rows.with_columns(final=col("level").last().over(run), age=col("episode") == "b")
    with pytest.raises(dotime.DataError, match="'007': final never changes in time"):
        dotime.from_frame(rows, DOSES)
    assert dotime.from_frame(rows.drop("final"), DOSES)[0].n_vars == 3
    with pytest.raises(dotime.DataError, match=r"'final' never changes.*equals the answers"):
        dotime.from_frame(rows, DOSES, drivers="final")
    other = rows.with_columns(col("final") + 0.5)
    assert dotime.from_frame(other, DOSES, drivers="final")[0].n_vars == 4


def test_a_wide_csv_may_have_any_letter_case_and_gaps_in_a_static_column(tmp_path):
    age = pl.when(time=0).then(pl.lit("n/a")).otherwise(pl.lit("41.5"))
    wide().with_columns(age=age).rename(str.upper).write_csv(tmp_path / "runs.csv")
    suite = dotime.from_frame(tmp_path / "runs.csv", DOSES, drivers="rain", static="age")
    assert (suite[0].facts.drivers, suite[0].intervention.targets) == ((2,), [0])
    assert next(iter(suite.problems())).static == {"age": 41.5}


@pytest.mark.slow
def test_statics_reach_features_and_a_regressor(tmp_path):
    episodes = AGES | {"age": [41.5, 60, 7], "outcome": [1, 2, 3]}
    suite = dotime.from_frame(PLANS, DOSES, episodes=episodes, static=["age", "site"])
    columns = " ".join(suite.features(lags=2).columns)
    assert ("age" in columns, "site" in columns, "outcome" in columns) == (True, True, False)
    model = dotime.baselines.Regressor(LeastSquares(), lags=1).fit(suite[:4])
    assert np.isfinite(dotime.evaluate(model, suite[4:]).pooled["mae"])
    assert_survives(suite, tmp_path)
    again = dotime.convert(tmp_path / "tidy", static=["outcome"], drivers=["rain"])
    assert next(iter(again.problems())).static == {"outcome": 1}
    assert again[0].facts.drivers == (2,)


def test_the_command_takes_the_same_options_and_names_the_variables(tmp_path):
    rows = PLANS.join(pl.DataFrame(AGES).drop("site"), on="episode").rename({"episode": "id"})
    rows.write_csv(tmp_path / "visits.csv")
    pl.DataFrame(DOSES).write_csv(tmp_path / "doses.csv")
    words = [
        "convert",
        str(tmp_path / "visits.csv"),
        "--interventions",
        str(tmp_path / "doses.csv"),
    ]
    options = ["--column", "episode=id", "--driver", "rain", "--static", "age"]
    result = CliRunner().invoke(main, [*words, *options])
    assert "took these columns as variables: dose, level, rain\n" in result.stderr
    assert next(iter(dotime.load_benchmark("visits").problems())).static == {"age": 41.5}
    assert "episode=patient_id" in CliRunner().invoke(main, [*words, "--column", "id"]).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observations": wide().with_columns(col("regime").replace("int", "a"))}, "column plan"),
        ({"observations": PLANS.drop("plan")}, "duplicate cell.*regime and plan"),
        ({"observations": OBSERVED}, "no 'int' arm"),
        ({"interventions": None}, "needs a table of interventions"),
        ({"interventions": DOSES | {"plan": "mid"}}, "no observations of the plan 'mid'"),
        ({"interventions": DOSES | {"plan": "low"}}, "'007/high': has no intervention"),
        (
            {
                "observations": wide(),
                "queries": {"episode": "b", "var": "level", "time": [3, 4], "plan": ["a", "b"]},
            },
            "names several plans",
        ),
        ({"episodes": {"episode": "b", "plan": ["low", "high"], "unit": [1, 2]}}, "need one unit"),
        ({"episodes": {"episode": ["b"], "variant": "x"}}, "stored as its variant"),
        ({"observations": PLANS.with_columns(note="regime")}, "note changes to 'int'"),
        (
            {"observations": PLANS.with_columns(col("rain").cast(str).replace("0.5", "wet"))},
            "row 2: rain: 'wet' is not a number",
        ),
        ({"static": ["level"]}, "level changes"),
        ({"static": ["age"]}, "no table has the column 'age'"),
        ({"static": ["unit"]}, "a meaning of its own"),
        ({"drivers": ["snow"]}, "no variable 'snow'"),
        ({"columns": {"patient": "episode"}}, "name comes first"),
        ({"columns": {"unit": "ward"}}, "no table has the column 'ward'"),
        ({"columns": {"time": "rain"}}, "twice, as 'time' and 'rain'"),
    ],
)
def test_slips_are_refused(arguments, message):
    with pytest.raises(dotime.DotimeError, match=message):
        dotime.from_frame(**{"observations": PLANS, "interventions": DOSES} | arguments)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_plans_keep_their_values_and_survive(tmp_path, seed):
    rng = np.random.default_rng(seed)
    arms = [("obs", None)] * (seed % 2) + [("int", "a"), ("int", "b")]
    rows = pl.DataFrame(
        {"episode": episode, "time": time, "regime": regime, "plan": plan}
        | dict(zip("uvy", rng.normal(size=3), strict=True))
        for episode in range(3)
        for times in [np.sort(rng.uniform(0, 9, 6))]
        for regime, plan in arms
        for time in times
        if plan != "b" or episode
    ).sample(fraction=1, shuffle=True, seed=seed)
    cells = long(rows).filter(col("regime") == "int", col("var") != "y")
    doses = (
        cells.group_by("episode", "plan", maintain_order=True)
        .head(3)
        .vstack(cells.group_by("episode", "plan", maintain_order=True).tail(1))
    )
    suite = dotime.from_frame(rows, doses)
    stored = suite.query(
        "SELECT unit::BIGINT, variant, time, value FROM interventions JOIN episodes USING (episode)"
    )
    assert sorted(stored.rows()) == sorted(doses.select("episode", "plan", "time", "value").rows())
    assert_survives(suite, tmp_path)


@pytest.mark.slow
def test_a_final_outcome_is_withheld_from_a_long_table_as_from_a_wide_one():
    rows = PLANNED.with_columns(final=col("level").last().over("episode"))
    expected = dotime.from_frame(rows, DOSES)
    assert_same_views(dotime.from_frame(long(rows), DOSES), expected)
    assert expected[0].n_vars == 3
    at_the_end = long(rows).filter((col("var") != "final") | (col("time") == 4))
    assert dotime.from_frame(at_the_end, DOSES)[0].n_vars == 4
    for table in (rows, long(rows)):
        with pytest.raises(dotime.DataError, match="target 'final' never changes"):
            dotime.from_frame(table, DOSES, targets="final")


@pytest.mark.slow
def test_the_labels_of_a_long_table_have_their_effect_but_for_a_unit_of_measurement():
    is_b = col("episode") == "b"
    rows = long(PLANNED).with_columns(diverged=is_b, structure=pl.lit("chain"))
    sql = "SELECT count(DISTINCT unit), count_if(diverged), min(structure) FROM episodes"
    for unit, n_units in ((is_b, 2), (col("var"), 3), (pl.lit("kg"), 3)):
        suite = dotime.from_frame(rows.with_columns(unit=unit), DOSES)
        assert suite.query(sql).row(0) == (n_units, 1, "chain")
