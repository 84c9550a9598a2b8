import duckdb
import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

import dotime
from dotime.cli import main
from tests.support import ROOT, assert_same_rows, row, run_python, write_release

JOINED = "SELECT suite, count(*) FROM results JOIN episodes USING (suite, episode) ORDER BY 1"


@pytest.fixture(scope="module")
def runs(demo):
    return [dotime.evaluate("Mean", demo[:60]), dotime.evaluate("AR1", demo[:60], both_arms=True)]


def own_suite(folder, seeds=range(6), **manifest):
    rows = [row(n, metadata={"query_time_idx": [7], "Dose": n, "k": 1, "K": 2}) for n in seeds]
    rows.append(row(9, query_target=[], query_time=[], y_true=[], metadata={}))
    return dotime.open_suite(write_release(folder, rows, **manifest))


@pytest.mark.slow
def test_the_mean_scaled_error_is_the_leaderboards_score(runs, cache):
    sql = "SELECT model, var_name, avg(scaled_error) FROM results WHERE scored ORDER BY 1 DESC"
    found = dotime.query(sql, results=runs)
    assert found["model"].to_list() == ["Mean", "AR1"]
    np.testing.assert_allclose(found[:, 2], [run.pooled["scaled_mae"] for run in runs])


@pytest.mark.slow
def test_results_are_joined_only_to_the_queries_that_were_scored(runs, demo):
    sql = "SELECT count(*) FROM results JOIN queries USING (suite, episode, query)"
    assert dotime.query(sql, results=runs).item() == 120
    assert demo[:5].query(sql, results=runs).item() == 10
    asked = demo[:3].with_queries(pl.DataFrame({"episode": [1, 2], "step": [55, 56], "var": 1}))
    run = dotime.evaluate("Mean", asked)
    assert asked.query(sql, results=run).item() == 2
    assert dotime.query("SELECT count(*) AS queries FROM results", results=run).item() == 2
    with pytest.raises(dotime.UsageError, match="scored on other queries"):
        dotime.query(sql, results=run)


@pytest.mark.slow
def test_query_scan_and_connect_give_the_same_rows(runs, demo):
    rows = dotime.scan("results", results=runs).collect()
    assert rows["obs_prediction"].null_count() == 60
    assert_same_rows(dotime.query("FROM results", results=runs), rows)
    assert_same_rows(demo.query("FROM results", results=runs), rows)
    assert_same_rows(demo.scan("results", results=runs).collect(), rows)
    with dotime.connect(results=runs) as connection:
        assert_same_rows(connection.sql("FROM results").pl(), rows)
        assert connection.cursor().sql(JOINED.replace("ORDER", "GROUP")).fetchall() == [
            ("demo", 120)
        ]


@pytest.mark.slow
def test_saved_results_give_the_same_rows_as_the_objects(tmp_path):
    suite = own_suite(tmp_path / "suite")
    runs = [dotime.evaluate(model, suite) for model in ("Mean", "Zero")]
    for run in runs:
        run.save(tmp_path / f"{run.model}.parquet")
    rows = dotime.query("FROM results", results=runs)
    assert rows.select("attribute_Dose", "K_1", "k_2").max().row(0) == (5, 2, 1)
    assert_same_rows(dotime.query("FROM results", results=tmp_path), rows)
    file = tmp_path / "Zero.parquet"
    file.write_bytes(file.read_bytes().replace(b"Zero", b"Hero"))
    with pytest.raises(dotime.DataError, match=r"Zero\.parquet: its checksum is wrong"):
        dotime.query("FROM results", results=tmp_path)


@pytest.mark.slow
def test_the_rows_take_the_label_of_their_suite(runs, demo):
    assert dotime.query(JOINED, results=runs).rows() == [("demo", 120)]
    assert dotime.query(JOINED, results=runs, suites={"a": demo}).rows() == [("a", 120)]
    parts = {"a": demo[:10], "b": demo[10:40]}
    assert dotime.query(JOINED, results=runs, suites=parts).rows() == [("a", 20), ("b", 60)]


@pytest.mark.slow
def test_results_never_join_the_episodes_of_other_data(tmp_path):
    suite = own_suite(tmp_path / "scored")
    newer = own_suite(tmp_path / "newer", range(1, 7), version="2.0.0")
    run, newer_run = (dotime.evaluate("Mean", one) for one in (suite, newer))
    assert dotime.query(JOINED, results=run, suites=suite).rows() == [("mine", 6)]
    assert dotime.query(JOINED, results=run, suites=newer).is_empty()
    assert dotime.query(JOINED, results=[run, newer_run], suites=newer).rows() == [("mine", 6)]
    both = dotime.query(JOINED, results=[run, newer_run], suites=[suite, newer])
    assert both.rows() == [("mine@1.0.0", 6), ("mine@2.0.0", 6)]
    with pytest.raises(dotime.UsageError, match="may mean other episodes"):
        dotime.query(JOINED, results=run, suites=suite[2:].save(tmp_path / "copy"))


@pytest.mark.slow
def test_results_can_be_queried_without_their_suite_but_not_joined(tmp_path, cache):
    run = dotime.evaluate("Mean", own_suite(tmp_path / "scored"))
    for _ in range(2):
        assert dotime.query("SELECT count(*) AS episodes FROM results", results=run).item() == 6
        with pytest.raises(dotime.NotFoundError, match=r"mine@1\.0\.0.*suites="):
            dotime.query(JOINED, results=run)
        with pytest.raises(dotime.NotFoundError, match=r"mine@1\.0\.0"):
            dotime.scan("episodes", results=run)
        assert dotime.connect(results=run).sql("SHOW TABLES").fetchall() == [("results",)]
        own_suite(cache / "mine-1.0.0", range(1, 7))  # other data under the same name


@pytest.mark.slow
def test_runs_that_nothing_tells_apart_are_refused_until_they_are_named(runs, demo):
    short = dotime.evaluate("Mean", demo[:60].with_inputs(history=2))
    sql = "SELECT model, count(*) FROM results ORDER BY 1"
    with pytest.raises(dotime.UsageError, match="two of these results are of Mean on demo"):
        dotime.query(sql, results=[runs[0], short])
    named = dotime.query(sql, results={"long": runs[0], "short": short})
    assert named.rows() == [("long", 60), ("short", 60)]
    rest = dotime.evaluate("Mean", demo[60:70])
    assert dotime.query(sql, results=[runs[0], rest]).rows() == [("Mean", 70)]


@pytest.mark.slow
def test_a_users_own_table_called_results_is_left_alone(runs, demo):
    connection = duckdb.connect()
    for given in (runs, runs[0]):
        dotime.connect(demo, connection=connection, results=given)
    assert connection.sql("SELECT count(*) FROM results").fetchall() == [(60,)]
    connection.execute("DROP VIEW results; CREATE TABLE results AS SELECT 7")
    dotime.connect(demo, connection=connection)
    with pytest.raises(dotime.UsageError, match="already has results"):
        dotime.connect(demo, connection=connection, results=runs)
    assert connection.sql("FROM results").fetchall() == [(7,)]
    mine = {"results": runs[0].queries.head(1)}
    assert len(demo.query("FROM results", tables=mine)) == 1
    with pytest.raises(dotime.UsageError, match="because a view has it"):
        dotime.query("FROM results", tables=mine, results=runs)


def test_wrong_calls_say_what_to_do(runs, demo):
    for call in (lambda: demo.query("FROM results"), lambda: dotime.scan("results", suites=demo)):
        with pytest.raises(dotime.UsageError, match="results="):
            call()
    for given, remedy in [([], "is empty"), (runs[0].queries, "tables="), (3, "not int")]:
        with pytest.raises(dotime.UsageError, match=remedy):
            dotime.query("FROM results", results=given)


def test_the_command_takes_files_and_folders_of_any_format(runs, tmp_path):
    def command(*words):
        return CliRunner().invoke(main, ["query", *map(str, words)])

    file = tmp_path / "mean.parquet"
    runs[0].save(file)
    shown = command(JOINED, "--results", tmp_path, "--format", "csv").stdout
    assert shown.splitlines()[1] == "demo,60"
    for given in (file, tmp_path):
        assert "would overwrite" in command("FROM results", "--results", given, "-o", file).stderr
    for old in sorted(ROOT.glob("tests/stored/results-[123]*.parquet")):
        shown = command("SELECT count(*) FROM results WHERE scored", "--results", old).stdout
        assert int(shown.split()[-1]) == dotime.Results.load(old).pooled["n"]
        with pytest.raises(dotime.UsageError, match=r"Pass dotime\.Results\.load"):
            dotime.query("FROM results", results=old)


@pytest.mark.slow
def test_querying_saved_results_imports_nothing_that_scores(runs, tmp_path):
    runs[0].save(tmp_path / "mean.parquet")
    code = """
        import sys, dotime
        rows = dotime.query("FROM results", results=sys.argv[1])
        print(len(rows), "dotime.scoring" in sys.modules)
    """
    assert run_python(code, tmp_path) == "60 False\n"
