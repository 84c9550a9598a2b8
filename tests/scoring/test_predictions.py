import itertools
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from matplotlib import pyplot
from polars.testing import assert_frame_equal

import dotime
from tests.support import random_suite


@pytest.fixture(scope="module")
def results(demo):
    return dotime.evaluate("Mean", demo[:8])


@pytest.fixture
def table(results):
    return results.queries.select("episode", "query", "prediction")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("keys", [["query"], ["step", "var"]])
def test_rows_match_by_key(seed, keys):
    suite, _ = random_suite(seed)
    expected = dotime.evaluate(lambda problem: problem.query_time_idx + np.sqrt(problem.id), suite)
    shuffled = expected.queries.select("episode", *keys, "prediction").sample(
        fraction=1, shuffle=True, seed=0
    )
    scored = dotime.score(shuffled, suite, name=expected.model)
    assert_frame_equal(scored.queries, expected.queries)


def test_files_score_like_frames(demo, results, table, tmp_path):
    table.write_parquet(tmp_path / "p.parquet")
    text = table.drop("query").rename(str.upper).write_csv(separator=";", decimal_comma=True)
    (tmp_path / "p.csv").write_text(f"\ufeffMy model;\n{text};\n\n")
    for name in ("p.parquet", "p.csv"):
        again = dotime.score(tmp_path / name, demo[:8], name="Mean")
        assert_frame_equal(again.queries, results.queries)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t[7:], r"no prediction for \(episode, query\) = \(0, 0\), .* and 2 more"),
        (lambda t: pl.concat([t, t[3]]), r"duplicate predictions for .* = \(3, 0\)"),
        (
            lambda t: t.with_columns(pl.col("episode") + 1),
            r"no prediction for .* = \(0, 0\)$",
        ),
        (lambda t: t.with_columns(pl.col("episode") + 8), "no prediction for any of the selected"),
        (
            lambda t: pl.concat([t, t[0].with_columns(pl.col("episode") + 200)]),
            r"the suite has no .* = \(200, 0\)",
        ),
        (lambda t: t.with_columns(query=1), r"the suite has no .* = \(0, 1\)"),
        (lambda t: t.with_columns(pl.col("episode") / 2), "unknown episode name '0.5'"),
        (lambda t: t.with_columns(prediction=np.inf), "not finite"),
        (lambda t: t.with_columns(prediction=None), "empty or not finite"),
        (lambda t: t.with_columns(prediction=pl.date(2024, 1, 1)), "prediction holds dates"),
        (lambda t: t.with_columns(prediction=pl.lit("2024-01-01")), "prediction"),
        (lambda t: t.drop("episode"), "lacks the column episode"),
    ],
)
def test_bad_keys_and_values_are_named(demo, table, change, message):
    with pytest.raises(dotime.DataError, match=message):
        dotime.score(change(table), demo[:8])


def test_query_is_needed_where_an_episode_has_several(benchmark_folder):
    with pytest.raises(dotime.DataError, match="needs a query column, since episode 0 has 5"):
        dotime.score({"episode": [0, 1, 2, 3], "prediction": [0.0] * 4}, benchmark_folder)


@pytest.fixture
def numbered():
    """Episodes named 1 to 3, and variables named 1 to 3. Each value spells out both names."""
    cells = itertools.product([1, 2, 3], [0, 1], [1, 2, 3], ["obs", "int"])
    rows = pl.DataFrame(list(cells), ["episode", "time", "var", "regime"], orient="row")
    rows = rows.with_columns(value=10.0 * pl.col("episode") + pl.col("var"))
    suite = dotime.from_frame(rows, {"episode": [1, 2, 3], "var": 3, "time": 1})
    return suite, rows.rename({"time": "step", "value": "prediction"})


@pytest.mark.slow
def test_numeric_names_are_not_taken_for_indices(numbered):
    suite, by_name = numbered
    assert dotime.score(by_name, suite).pooled["rmse"] == 0
    untreated = by_name.filter(pl.col("var") < 3)
    with pytest.raises(dotime.DataError, match=r"var keys .* could be ids or names"):
        dotime.score(untreated, suite)
    by_index = suite.query("SELECT *, value AS prediction FROM observations")
    assert dotime.score(by_index, suite).pooled["rmse"] == 0


@pytest.mark.slow
def test_a_plot_draws_its_own_episodes_predictions(numbered, demo):
    suite, by_name = numbered
    figure = dotime.plot(suite[1], dotime.score(by_name, suite))
    assert figure.axes[0].lines[-1].get_ydata() == [21]
    pyplot.close(figure)
    with pytest.raises(dotime.DataError, match=r"episode keys .* could be ids or names"):
        dotime.plot(suite[1], by_name)
    with pytest.raises(dotime.UsageError, match="did not score this episode"):
        dotime.plot(demo[1], dotime.score(by_name, suite))


def test_scored_predictions_are_self_reported_and_still_compare(demo, results, table, tmp_path):
    dotime.score(table, demo[:8], name="mine").save(tmp_path / "r.parquet")
    scored = dotime.Results.load(tmp_path / "r.parquet")
    assert scored.settings["observed_future"] is None
    assert "self-reported" in repr(scored)
    assert "self-reported" not in repr(results)
    with_future = dotime.evaluate("Mean", demo[:8], observed_future=True)
    for other in (results, with_future):
        board = dotime.compare(scored, other)
        assert dict(board.select("model", "self_reported").rows()) == {"mine": True, "Mean": False}
    board = dotime.compare(scored, results, with_future)
    assert sorted(board.select("self_reported", "observed_future").rows()) == [
        (False, False),
        (False, True),
        (True, False),
    ]


def test_names_of_other_episodes_are_not_taken_for_positions(numbered):
    suite, _ = numbered
    with pytest.raises(dotime.DataError, match=r"episode keys .* could be ids or names"):
        dotime.score({"episode": [1], "query": [0], "prediction": [0.0]}, suite.take(["2"]))


@pytest.mark.slow
@pytest.mark.parametrize("column", ["var", "step", "time"])
def test_a_column_that_disagrees_with_the_query_is_refused(demo, results, column):
    table = results.queries.select("episode", "query", column, "prediction")
    assert dotime.score(table, demo[:8]).pooled == results.pooled
    with pytest.raises(dotime.DataError, match=f"{column} is .* but the query's is"):
        dotime.score(table.with_columns(pl.col(column) - 1), demo[:8])


@pytest.mark.slow
def test_cells_that_no_query_asks_for_are_counted(demo):
    cells = demo[:2].query("SELECT *, value AS prediction FROM observations")
    assert f"{len(cells) - 2} predicted cells not scored" in repr(dotime.score(cells, demo[:2]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "day",
    [
        lambda n: date(2024, 1, 20 + n),
        lambda n: datetime(2024, 1, 20 + n, 8, 30),
        lambda n: f"{20 + n}.01.2024",
        lambda n: timedelta(days=n),
    ],
)
def test_predictions_may_have_the_dates_that_the_suite_was_made_from(day):
    runs = {"episode": "a", "time": [day(n) for n in range(4)], "dose": [0, 0, 1, 1], "y": range(4)}
    suite = dotime.from_frame(runs, {"episode": ["a"], "var": "dose", "start": [day(2)]})
    table = {"episode": ["a"], "time": [day(3)], "prediction": [1.0], "end": ["soon"]}
    assert dotime.score(table, suite).pooled["mae"] == 2
    with pytest.raises(dotime.DataError, match="but the query's is"):
        dotime.score(table | {"time": [day(2)]}, suite)


def test_an_arm_that_the_model_saw_is_not_scored(demo, table):
    both = pl.concat(table.with_columns(regime=pl.lit(arm)) for arm in ("obs", "int"))
    with pytest.raises(dotime.UsageError, match="which observed_future shows"):
        dotime.score(both, demo[:8], both_arms=True, observed_future=True)


@pytest.fixture(scope="module")
def with_quantiles(demo):
    def band(problem):
        middle = problem.history[-1, problem.query_target] + len(problem.intervention.targets)
        return {1e-5: middle - 2, 0.5: middle, 0.9: middle + 1}

    return dotime.evaluate(band, demo[:8], both_arms=True)


@pytest.mark.slow
def test_the_rows_of_results_score_as_the_results_did(demo, with_quantiles, tmp_path):
    rows = with_quantiles.queries
    answers = rows.select("episode", "query", "obs_prediction", "^quantile_.*$")
    text = answers.rename(str.upper).write_csv(separator=";", decimal_comma=True)
    (tmp_path / "p.csv").write_text(f"My model;\n{text}")
    for table in (rows, answers.reverse(), answers.to_pandas(), tmp_path / "p.csv"):
        scored = dotime.score(table, demo[:8], both_arms=True)
        assert scored.run.levels == (1e-5, 0.5, 0.9)
        assert scored.pooled == pytest.approx(with_quantiles.pooled, nan_ok=True)


def test_empty_quantile_columns_and_other_names_are_no_quantiles(demo, results, table):
    more = table.with_columns(pl.lit(None, pl.Float64).alias("quantile_0.1"), quantile_loss=1.0)
    assert dotime.score(more, demo[:8]).pooled == results.pooled


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.with_columns(prediction=0.0), "row 0: prediction differs from quantile_0.5"),
        (lambda t: t.drop("quantile_0.5"), "no quantile_0.5"),
        (lambda t: t.with_columns(quantile=0.5), "both a quantile column and"),
        (lambda t: t.rename({"quantile_0.9": "quantile_90"}), "between 0 and 1, not 90"),
        (lambda t: t.rename({"quantile_0.9": "quantile_0.1"}), "the quantiles cross"),
        (lambda t: t.rename({"quantile_0.9": "quantile_0.50"}), "duplicate predictions"),
        (lambda t: t.with_columns(obs_prediction=None), "the obs_prediction .*is empty"),
        (lambda t: t.select("episode", "query"), "lacks the column prediction"),
    ],
)
def test_faulty_columns_of_answers_are_named(demo, with_quantiles, change, message):
    with pytest.raises(dotime.DataError, match=message):
        dotime.score(change(with_quantiles.queries), demo[:8], both_arms=True)
