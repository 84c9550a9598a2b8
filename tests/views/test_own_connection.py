"""The views in an analyst's own tools: their connection, a database file, and several scans."""

import shutil

import duckdb
import polars as pl
import pytest

import dotime
from dotime.format.view_columns import VIEW_COLUMNS
from dotime.views.definitions import Definitions
from dotime.views.selection import VIEWS
from tests.support import assert_same_rows, row, write_release

SETTINGS = "SELECT name, value FROM duckdb_settings()"


@pytest.fixture
def suite(tmp_path, cache):
    return dotime.open_suite(write_release(tmp_path / "s", [row(0), row(1)], [row(2), row(3)]))


def count(connection, view="observations"):
    return connection.sql(f"SELECT count(*) FROM {view}").fetchall()[0][0]


def assert_has_comments(connection):
    for view in VIEWS:
        described = "SELECT column_name, comment FROM duckdb_columns() WHERE table_name = ?"
        found = dict(connection.execute(described, [view]).fetchall())
        columns = VIEW_COLUMNS[view].columns
        assert {name: found[name] for name in columns} == {
            name: column.description for name, column in columns.items()
        }


@pytest.mark.slow
def test_the_views_join_a_users_tables_and_change_no_setting(suite):
    own = duckdb.connect(config={"threads": 1, "default_order": "desc"})
    own.execute("CREATE TABLE mine AS SELECT 3 AS episode")
    settings = own.sql(SETTINGS).fetchall()
    assert dotime.connect(suite.take([0, 3]), connection=own) is own
    assert count(own, "observations JOIN mine USING (episode)") == 60
    assert count(own.cursor()) == 120
    assert own.sql(SETTINGS).fetchall() == settings
    assert_has_comments(own)
    dotime.connect(suite, connection=own)  # as when a notebook's cell runs again
    assert count(own) == 240


@pytest.mark.parametrize(
    "theirs", ["TABLE Episodes", "VIEW effects", "TEMP TABLE edges", "TEMP VIEW queries"]
)
def test_a_users_table_is_never_replaced_or_hidden(suite, theirs):
    own, name = duckdb.connect(), theirs.split()[-1]
    own.execute(f"CREATE {theirs} AS SELECT 7")
    with pytest.raises(dotime.UsageError, match=f"already has {name}"):
        dotime.connect(suite, connection=own)
    assert own.sql("SHOW TABLES").fetchall() == [(name,)]
    assert own.sql(f"FROM {name}").fetchall() == [(7,)]


def test_a_users_table_of_results_survives(demo):
    own = duckdb.connect()
    own.execute("CREATE TABLE dotime_results AS SELECT 7")
    dotime.connect(demo, results=dotime.evaluate("Mean", demo[:5]), connection=own)
    assert (count(own, "results"), own.sql("FROM dotime_results").fetchall()) == (5, [(7,)])


@pytest.mark.slow
@pytest.mark.parametrize("read_only", [False, True])
def test_a_users_database_file_is_left_as_it_was(suite, tmp_path, read_only):
    with duckdb.connect(tmp_path / "own.duckdb") as own:
        own.execute("CREATE SCHEMA other; CREATE TABLE other.episodes AS SELECT 1")
    with duckdb.connect(tmp_path / "own.duckdb", read_only=read_only) as own:
        assert count(dotime.connect(suite.take([0, 3]), connection=own)) == 120
        assert count(dotime.connect(suite, connection=own)) == 240
    with duckdb.connect(tmp_path / "own.duckdb") as own:
        assert [table[2] for table in own.sql("SHOW ALL TABLES").fetchall()] == ["episodes"]


@pytest.mark.slow
def test_a_connection_that_cannot_take_the_views_is_refused(suite):
    closed = duckdb.connect()
    closed.close()
    for connection in ("own.duckdb", closed, duckdb.connect(config={"enable_external_access": 0})):
        with pytest.raises(dotime.UsageError, match="connection"):
            dotime.connect(suite, connection=connection)


@pytest.mark.slow
def test_every_column_has_its_comment(suite):
    assert_has_comments(dotime.connect(suite))
    sql = "SELECT comment FROM duckdb_columns() WHERE table_name = 'effects' AND column_name = ?"
    assert VIEW_COLUMNS["effects"].columns["exact"].description in suite.query(sql, ["exact"])[:, 0]


@pytest.mark.slow
def test_a_database_file_outlives_the_suites_and_the_cache(suite, cache, tmp_path):
    suites = {"it's all": suite, "some": suite.take([0, 3])}
    expected = {view: dotime.query(f"FROM {view}", suites=suites) for view in VIEWS}
    file = dotime.export(suites, tmp_path / "out" / "b[1]'.duckdb", to="duckdb")
    shutil.rmtree(cache)
    shutil.rmtree(suite.path)
    assert list(file.parent.iterdir()) == [file]
    with duckdb.connect(file, read_only=True) as database:
        assert_has_comments(database)
        for view, rows in expected.items():
            assert_same_rows(pl.DataFrame(database.sql(f"FROM {view}")), rows)


@pytest.mark.slow
def test_a_database_file_appears_whole_or_not_at_all(suite, tmp_path, monkeypatch):
    file = tmp_path / "out" / "bench.duckdb"
    before = dotime.export(suite, file, to="duckdb", views=["episodes"]).read_bytes()
    with pytest.raises(dotime.UsageError, match="use --overwrite"):
        dotime.export(suite, file, to="duckdb")
    with monkeypatch.context() as patch:
        patch.setattr(Definitions, "select", lambda _, view: "SELECT error('stop')")
        with pytest.raises(duckdb.Error, match="stop"):
            dotime.export(suite, file, to="duckdb", overwrite=True)
    assert {path: path.read_bytes() for path in file.parent.iterdir()} == {file: before}
    with duckdb.connect(file) as database:
        database.execute("CREATE TABLE mine AS SELECT 1")
        with pytest.raises(dotime.UsageError, match="is open"):
            dotime.export(suite, file, to="duckdb", overwrite=True)
    dotime.export(suite[:1], file, to="duckdb", overwrite=True)
    with duckdb.connect(file) as database:
        assert count(database) == 60


@pytest.mark.parametrize("name", ["bench.duckdb", "bench.DuckDB"])
def test_a_parquet_folder_is_not_named_like_a_database(suite, tmp_path, name):
    with pytest.raises(dotime.UsageError, match="--to duckdb"):
        dotime.export(suite, tmp_path / name)
    assert not (tmp_path / name).exists()


def test_only_a_database_file_takes_several_suites_and_none_is_overwritten(suite, tmp_path):
    with pytest.raises(dotime.UsageError, match="takes one suite"):
        dotime.export([suite, "demo"], tmp_path / "tidy")
    with pytest.raises(dotime.UsageError, match="a file of a suite"):
        dotime.export(suite, suite.path / "manifest.json", to="duckdb", overwrite=True)


@pytest.mark.parametrize("view", VIEWS)
def test_a_scan_has_the_rows_of_a_query(suite, view):
    suites = {"a": suite[1:], "b": suite.take([0, 2])}
    rows = dotime.query(f"FROM {view}", suites=suites)
    assert_same_rows(dotime.scan(view, suites=suites).collect(), rows)
