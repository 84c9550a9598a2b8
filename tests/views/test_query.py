import datetime
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import polars as pl
import pyarrow.parquet as pq
import pytest

import dotime
from dotime.views.selection import VIEWS
from tests.support import assert_engines_agree, assert_same_rows, row, write_release


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT structure, avg(effect) FROM episodes {}",
        "select 'é; group by' AS s, upper(structure), count(*) from episodes where tier = $1 {};",
        "SELECT tier, max(effect) FROM episodes {} HAVING count(*) > 1 ORDER BY 2 LIMIT 2 -- hm",
        "WITH m AS (SELECT tier, max(onset_step) a FROM episodes {}) SELECT 1 AS one FROM m",
        "SELECT tier, max(a) FROM (SELECT tier, structure, min(effect) a FROM episodes {0}) {0}",
        "SELECT tier, count(*) FROM episodes {} UNION ALL SELECT tier, 0 FROM episodes",
        "SELECT 'é;', tier, count(*) FROM episodes {}; /* the end; */ -- really",
        "SELECT tier, pi() * 2 AS turn, max(floor(random())) AS zero FROM episodes {}",
        "SELECT zero, count(*) FROM (SELECT floor(random()) AS zero FROM episodes) {}",
        "CREATE VIEW v AS FROM episodes; SELECT tier, count(*) FROM v {}",
    ],
)
def test_a_select_that_lacks_only_its_group_by_gets_one(demo, sql):
    params = [2] if "$1" in sql else None
    assert_same_rows(
        demo.query(sql.format(""), params), demo.query(sql.format("GROUP BY ALL"), params)
    )


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT structure, tier, avg(effect) FROM episodes GROUP BY tier", "GROUP BY clause"),
        ("SELECT avg(effect) FROM episodes ORDER BY structure", "GROUP BY clause"),
        ("SELECT structure, avg(efect) FROM episodes", 'Candidate bindings: "effect"'),
        ("FROM episode", 'Did you mean "episodes"'),
        ("SELECT value FROM episodes, observation", 'Did you mean "observations"'),
        ("SELEC 1", "syntax error"),
        ("FROM sources", "does not exist"),
        ("SELECT structure::INT FROM episodes", "Could not convert"),
        ("  -- nothing", "empty"),
    ],
)
def test_other_faults_keep_duckdbs_message(demo, sql, message):
    with pytest.raises(dotime.UsageError, match=message):
        demo.query(sql)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT structure, random() < 0.5, count(*) FROM episodes",
        "SELECT 0.5 AS p, structure, RANDOM() < p, count(*) FROM episodes",
        "FROM (SELECT structure, uuid(), avg(effect) FROM episodes)",
        "CREATE MACRO draw() AS random(); CREATE MACRO coin(p) AS draw() < p; "
        "SELECT structure, coin(0.5), count(*) FROM episodes",
    ],
)
def test_no_group_by_is_added_where_a_random_value_would_be_drawn_once_a_group(demo, sql):
    with pytest.raises(dotime.UsageError, match=r"cannot add one: (random|uuid|coin)\(\)"):
        demo.query(sql)


def test_a_connection_takes_standard_sql_only(demo):
    with dotime.connect(demo[:5]) as connection:
        assert sorted(connection.sql("SHOW TABLES").fetchall()) == sorted((view,) for view in VIEWS)
        assert connection.cursor().sql("SELECT count(*) FROM episodes").fetchall() == [(5,)]
        with pytest.raises(duckdb.BinderException):
            connection.sql("SELECT structure, avg(effect) FROM episodes")


def test_parameters_and_table_names_stay_text(demo):
    hostile = "x'; DROP VIEW episodes; --"
    assert demo.query("SELECT $v", {"v": hostile}).item() == hostile
    frame = pl.DataFrame({"episode": [3, 4], "guess": [1.0, 2.0]})
    for given in (frame, frame.lazy(), frame.to_arrow()):
        sql = 'SELECT sum(guess) FROM episodes JOIN "a""b" USING (episode)'
        assert demo.query(sql, tables={'a"b': given}).item() == 3
    with pytest.raises(dotime.UsageError, match="because a view has it"):
        demo.query("SELECT 1", tables={"Episodes": frame})


def test_our_own_values_can_be_parameters(demo):
    sql = "SELECT episode FROM queries WHERE y_true = ? AND var = ? AND episode IN ?"
    assert demo.query(sql, [demo[3].y_true[0], demo[3].query_target[0], demo[:5].ids]).item() == 3


def test_results_that_polars_would_reject(demo):
    sql = (
        "SELECT 1 a, 2 a, 3 a_1, INTERVAL 36 HOUR i, [INTERVAL 1 DAY] l, sum(tier) s FROM episodes"
    )
    assert demo[:2].query(sql).row(0, named=True) == {
        **{"a": 1, "a_2": 2, "a_1": 3},
        **{"i": datetime.timedelta(hours=36), "l": "[1 day]", "s": 3},
    }
    assert demo.query("SELECT episode FROM episodes ORDER BY 1 DESC")["episode"][0] == 199


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "neighbour"),
    [("it's [v1]", "it's v"), ("a*b", "axb"), ("a?b", "axb"), ("scm_id=7", "b"), ("ü ß{0}", "u")],
)
def test_odd_paths_read_only_the_intended_files(tmp_path, name, neighbour):
    write_release(tmp_path / neighbour / "s", [row(5), row(6)])
    folder = write_release(tmp_path / name / "s", [row(1)], name=name)
    suite = dotime.open_suite(folder, cache_dir=tmp_path / name / "episode=9")
    assert_engines_agree(suite)
    assert suite.query("SELECT suite, episode, scm_id FROM episodes").rows() == [(name, 0, 1)]
    assert suite.query("SELECT sum(value) FROM observations WHERE regime = 'obs'").item() == sum(
        row(1)["x_obs"]
    )
    out = dotime.export(suite, tmp_path / name / "out", views=["episodes"])
    assert [path.name for path in out.iterdir()] == ["episodes.parquet"]


@pytest.mark.parametrize("condition", ["x > 100", "x <> 1", "x = 'nan'::DOUBLE", "x < 100"])
def test_filters_on_nan_match_an_in_memory_table(demo, tmp_path, condition):
    frame = pl.DataFrame({"x": [1.0, math.nan, 1.0]})
    pq.write_table(frame.to_arrow(), path := tmp_path / "f.parquet")
    in_memory = "(VALUES (1.0::DOUBLE), ('nan'), (1)) t(x)"
    counts = {
        demo.query(f"SELECT count(*) FROM {table} WHERE {condition}", tables={"mine": frame}).item()
        for table in (in_memory, "mine", f"'{path}'")
    }
    assert len(counts) == 1


@pytest.mark.slow
def test_nan_in_a_suite_is_null_to_every_filter(tmp_path):
    rows = [row(0, obs_times=None), row(1, y_true=[math.nan]), row(2, y_true=[math.inf])]
    suite = dotime.open_suite(write_release(tmp_path, rows))
    assert suite.where("effect > 0").ids == suite.where(pl.col("effect") > 0).ids == range(1)
    assert suite.where("effect IS NULL").ids == range(1, 3)


@pytest.mark.slow
def test_eight_threads_open_and_query_at_once(tmp_path, cache):
    folder = write_release(tmp_path / "s", [row(0)], [row(1)])

    def work(number):
        sql = "SELECT regime, sum(n) FROM observations, mine"
        tables = {"mine": pl.DataFrame({"n": [number]})}
        total = dotime.query(sql, suites=folder, tables=tables)["sum(n)"].sum()
        return total, dotime.open_suite(folder)[1].scm_id, len(dotime.load_benchmark("demo"))

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(work, range(16))) == [(120 * n, 1, 200) for n in range(16)]


@pytest.mark.slow
def test_spills_are_private_and_no_extension_is_fetched(demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with dotime.connect(demo) as connection:
        connection.execute("SET memory_limit = '40MB'; SET threads = 1")
        connection.execute("CREATE TABLE big AS SELECT random() FROM range(8000000)")
        spills = connection.sql("SELECT path FROM duckdb_temporary_files()").fetchall()
        assert spills
        assert Path(spills[0][0]).parents[1].stat().st_mode & 0o077 == 0
        assert not list(tmp_path.iterdir())
        for setting in ("autoinstall_known_extensions", "autoload_known_extensions"):
            assert connection.sql(f"SELECT current_setting('{setting}')").fetchall() == [(False,)]


def test_pooling_the_whole_cache_unawares_gives_a_warning(cache):
    count = "SELECT count(*) FROM episodes"
    write_release(cache / "a-1.0.0", [row(0)], name="a")
    assert dotime.query(count).item() == 1
    write_release(cache / "b-1.0.0", [row(1)], name="b")
    for call in (lambda: dotime.query(count), lambda: dotime.scan("episodes")):
        with pytest.warns(UserWarning, match=r"pools all 2 suites in the cache \(a, b\)") as caught:
            call()
        assert caught[0].filename == __file__
    assert dotime.query(count, suites=["a", "b"]).item() == 2
    assert dotime.query(f"{count} WHERE Suite = 'a'").item() == 1
    assert len(dotime.query("FROM suites")) == 2
