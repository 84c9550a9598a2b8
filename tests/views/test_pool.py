"""A query may run on the connection of an earlier one, and nobody can tell."""

import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import polars as pl
import pytest

import dotime
from dotime.views import catalog as pool
from dotime.views import query
from tests.support import row, run_python, write_release

STATE = """
    SELECT table_name FROM duckdb_tables() WHERE table_name NOT LIKE 'unprepared%' UNION ALL
    SELECT view_name FROM duckdb_views() WHERE NOT internal UNION ALL
    SELECT function_name FROM duckdb_functions() WHERE NOT internal UNION ALL
    SELECT name FROM duckdb_variables() UNION ALL
    SELECT database_name FROM duckdb_databases() UNION ALL
    SELECT sequence_name FROM duckdb_sequences() UNION ALL
    SELECT name || '=' || value FROM duckdb_settings() WHERE name <> 'temp_directory' UNION ALL
    SELECT episode::VARCHAR FROM episodes
    ORDER BY 1
"""


@pytest.fixture(autouse=True)
def idle(monkeypatch):
    monkeypatch.setattr(query, "SMALL_QUERY_CPU_SECONDS", 1000)
    monkeypatch.setattr(pool, "_idle", catalogs := [])
    return catalogs


@pytest.fixture
def suite(tmp_path, cache):
    return dotime.open_suite(write_release(tmp_path / "s", [row(0), row(1)], [row(2), row(3)]))


@pytest.mark.slow
def test_queries_that_only_read_share_a_connection(suite, idle):
    assert suite[::2].query("SELECT count(*) FROM episodes").item() == 2
    (first,) = idle
    assert suite[::2].query("SELECT episode FROM queries WHERE episode > ?", [0]).item() == 2
    assert len(dotime.query("SELECT regime, avg(value) FROM observations", suites=suite[::2])) == 2
    assert idle == [first]


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc")
def test_a_large_query_gives_its_memory_back(suite, idle, monkeypatch):
    def private_megabytes():
        return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000

    suite.query("FROM episodes")
    monkeypatch.setattr(query, "SMALL_QUERY_CPU_SECONDS", 0)
    before = private_megabytes()
    wide = ", ".join(f"range + {number}" for number in range(20))
    sql = f"SELECT count(*) FROM (SELECT DISTINCT {wide} FROM range(2_000_000))"
    assert suite.query(sql).item() == 2_000_000
    assert private_megabytes() < before + 150
    (kept,) = idle
    limit = "SELECT current_setting('memory_limit')"
    assert kept.connection.sql(limit).fetchall() == duckdb.connect().sql(limit).fetchall()


@pytest.mark.slow
def test_selections_labels_and_queries_are_not_mixed_up(suite, idle):
    asked = suite.with_queries("SELECT episode, 0 AS var, 7 AS step FROM episodes")
    parts = [suite, asked, suite[:2], suite.take([0, 3]), suite.take([0, 1, 3])]
    for label, part in [*(("a", part) for part in parts), ("b", suite), ("a", suite)]:
        expected = part.scan("queries").with_columns(suite=pl.lit(label)).collect()
        assert dotime.query("FROM queries ORDER BY 2", suites={label: part}).equals(expected)
        assert len(idle) <= pool.MAX_IDLE


@pytest.mark.slow
@pytest.mark.parametrize(
    "sql",
    [
        "CREATE TABLE mine AS SELECT 1",
        "CREATE TEMP VIEW episodes AS SELECT 1 AS episode; SELECT 1",
        "CREATE MACRO mine() AS 1; SELECT mine()",
        "SET VARIABLE mine = 1",
        "ATTACH ':memory:' AS mine",
        "CREATE SEQUENCE mine; SELECT nextval('mine')",
        "SET default_order = 'desc'; SELECT 1",
        "PRAGMA threads = 7",
        "EXPLAIN ANALYZE CREATE TABLE mine AS SELECT 1",
        "FROM enable_logging()",
        "FROM query('FROM enable_' || 'logging()')",
        "WITH gone AS (DELETE FROM stored.selection_0 RETURNING *) FROM gone",
        "CREATE TABLE mine AS SELECT 1; SELECT error('stop')",
        "SELECT count(*) FROM yours",
    ],
)
def test_nothing_is_left_over(suite, idle, sql):
    part = suite[::2]
    before = part.query(STATE)
    part.query("FROM episodes")
    try:
        part.query(sql, tables={"yours": pl.DataFrame({"a": [1]})} if "yours" in sql else None)
    except dotime.UsageError:
        assert "error" in sql
    assert not idle
    assert part.query(STATE).equals(before)


@pytest.mark.parametrize("seed", ["SELECT setseed(0.5)", 'SELECT (0.5)."SetSeed"()'])
def test_a_seed_is_not_left_over(suite, seed):
    draws = {(suite.query(seed), suite.query("SELECT random()").item())[1] for _ in range(2)}
    assert len(draws) == 2


@pytest.mark.slow
def test_a_file_of_your_own_is_read_afresh(suite, tmp_path):
    for value in (1, 2):
        pl.DataFrame({"a": [value]}).write_parquet(tmp_path / "f.parquet")
        with duckdb.connect(tmp_path / "f.duckdb") as database:
            database.execute(f"CREATE OR REPLACE TABLE t AS SELECT {value}")
        for name in ("f.parquet", "f.duckdb"):
            assert suite.query(f"FROM '{tmp_path / name}'").item() == value


@pytest.mark.slow
def test_two_threads_never_have_one_connection(suite):
    suite.query("FROM episodes")
    together = threading.Barrier(6)

    def work(number):
        with pool.borrowed([suite.source]) as catalog:
            together.wait(60)
        sql = "SELECT count(*) + ? FROM queries"
        return catalog, {suite.query(sql, [number]).item() for _ in range(10)}

    with ThreadPoolExecutor(6) as threads:
        catalogs, answers = zip(*threads.map(work, range(6)), strict=True)
    assert len(set(catalogs)) == 6
    assert answers == tuple({4 + number} for number in range(6))


@pytest.mark.slow
def test_a_suite_that_changed_on_disk_is_noticed(suite):
    sql = "SELECT count(*) FROM observations"
    assert suite.query(sql).item() == 240
    os.utime(suite.path / "shard-0000.parquet", (1, 1))
    assert suite.query(sql).item() == 240
    write_release(suite.path, [row(7)], [row(8)])
    with pytest.raises(dotime.DataError, match="replaced after it was opened"):
        suite.query(sql)
    assert dotime.query(sql, suites=suite.path).item() == 120


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["", "views", "index"])
def test_a_cache_that_was_cleaned_is_filled_again(suite, cache, folder):
    asked = suite.with_queries("SELECT episode, 0 AS var, 7 AS step FROM episodes")
    for each in (suite, asked):
        before = each.query(sql := "FROM queries JOIN episodes USING (episode) ORDER BY episode")
        shutil.rmtree(cache / ".derived" / folder)
        assert each.query(sql).equals(before)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_inherits_no_idle_connection_and_both_processes_exit(suite):
    program = """
        import os, sys, dotime
        from dotime.views import catalog as pool, query
        query.SMALL_QUERY_CPU_SECONDS = 1000
        suite = dotime.open_suite(sys.argv[1])
        count = lambda: suite.query("SELECT count(*) FROM observations").item()
        print(count(), len(pool._idle), flush=True)
        if child := os.fork():
            print(os.waitpid(child, 0)[1], count(), len(pool._idle))
        else:
            print(len(pool._idle), count(), count())
    """
    assert run_python(program, suite.path).splitlines() == ["240 1", "0 240 240", "0 240 1"]
