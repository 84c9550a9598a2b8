"""The tidy copies of shards: made only where a query needs them, and never changing an answer."""

import errno
import hashlib
import json
import pickle
import shutil
from collections import namedtuple

import duckdb
import numpy as np
import polars as pl
import pytest

import dotime
from dotime.files import size_of
from dotime.store.derived import DECODING_VERSION, distrust_earlier_checks
from dotime.views import cells, planning
from dotime.views.selection import VIEWS
from tests.support import (
    assert_engines_agree,
    assert_same_rows,
    assert_values_match_arrays,
    random_suite,
    row,
    run_python,
    write_release,
)

EVERY_SHARD = {0, 1, 2, 3}


@pytest.fixture
def suite(tmp_path, cache):
    """Episodes 0 to 7, two in each shard."""
    rng = np.random.default_rng(0)
    rows = [row(n, x=tuple(rng.normal(size=(2, 10, 3)))) for n in range(8)]
    shards = [rows[first : first + 2] for first in (0, 2, 4, 6)]
    return dotime.open_suite(write_release(tmp_path / "s", *shards))


def copied(cache):
    return {int(path.name.split("-")[-2]) for path in cache.glob(".derived/cells/*-cells")}


def on_plain_tables(suite, sql):
    with duckdb.connect() as plain:
        for view in ("observations", "effects", "episodes"):
            plain.register("rows", suite.scan(view).collect())
            plain.execute(f"CREATE TABLE {view} AS FROM rows")
        return plain.sql(sql).pl()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sql", "shards"),
    [
        ("FROM observations WHERE episode = 3", {1}),
        ("FROM effects WHERE episode IN (0, 7) AND step > 5", {0, 3}),
        ("FROM observations WHERE episode > 5 AND suite = 'mine'", {3}),
        ("FROM observations WHERE suite = 'other'", set()),
        ("FROM observations WHERE episode = 1 OR value > 2", EVERY_SHARD),
        ("FROM observations WHERE episode = 3.0", EVERY_SHARD),
        ("SELECT count(*), max(episode) FROM observations", EVERY_SHARD),
        ("FROM effects JOIN episodes e USING (episode) WHERE e.episode = 4", {2}),
        ("FROM episodes LEFT JOIN (FROM effects WHERE episode = 4) USING (suite, episode)", {2}),
        ("FROM effects WHERE episode = 0 UNION ALL FROM effects WHERE episode = 6", {0, 3}),
        ("WITH o AS (FROM observations) FROM o WHERE episode = 5", {2}),
        (
            "WITH o AS MATERIALIZED (FROM observations) "
            "FROM o WHERE episode = 5 AND value < (SELECT avg(value) FROM o)",
            EVERY_SHARD,
        ),
        (
            "SELECT episode FROM episodes e WHERE EXISTS "
            "(FROM observations o WHERE o.episode = e.episode + 1 AND o.value > e.episode / 3)",
            EVERY_SHARD,
        ),
        (
            "SELECT episode, (SELECT max(value) FROM observations o WHERE o.episode < e.episode) "
            "FROM episodes e",
            EVERY_SHARD,
        ),
        (
            "WITH RECURSIVE r(n) AS (SELECT 0::BIGINT UNION SELECT episode + 1 "
            "FROM r JOIN effects ON n = episode) FROM r",
            EVERY_SHARD,
        ),
        (
            "FROM (SELECT *, max(value) OVER () AS top FROM observations) WHERE episode = 2",
            EVERY_SHARD,
        ),
        ("FROM observations ORDER BY value LIMIT 3", EVERY_SHARD),
        ("SELECT DISTINCT episode FROM observations LIMIT 8", EVERY_SHARD),
        ("FROM observations WHERE step = 0 AND var = 0 LIMIT 16", EVERY_SHARD),
        ("SELECT count(*) FROM (FROM observations LIMIT 5)", {0}),
        ("SELECT count(*) FROM (FROM observations LIMIT 20 OFFSET 30)", {0, 1}),
        ("SELECT count(*) FROM (FROM observations LIMIT 50%)", EVERY_SHARD),
        ("PIVOT (FROM observations WHERE episode = 2) ON regime USING first(value)", {1}),
        (
            "FROM (PIVOT (SELECT episode, episode AS e FROM effects) ON e) WHERE episode = 0",
            EVERY_SHARD,
        ),
        ("PIVOT (FROM observations) ON regime USING first(value) ORDER BY obs", EVERY_SHARD),
        ("FROM query_table('obser' || 'vations') WHERE episode = 7", {3}),
        ("CREATE TABLE t AS FROM effects WHERE episode = 2; FROM t", {1}),
        ("CREATE VIEW v AS FROM effects; FROM v WHERE episode = 6", {3}),
        ("PREPARE p AS SELECT count(*) FROM effects; EXECUTE p", EVERY_SHARD),
        ("FROM effects WHERE episode = (year(now()) > 0)::INT", EVERY_SHARD),
        ("SELECT step AS age FROM effects WHERE episode = 1", {0}),
        ("SELECT column_name FROM (DESCRIBE observations)", set()),
        ("SELECT count(*) AS observations FROM episodes", set()),
    ],
)
def test_a_first_query_is_right_and_prepares_only_its_shards(suite, cache, sql, shards):
    first = suite.query(sql)
    assert copied(cache) == shards
    expected = on_plain_tables(suite, sql)
    assert sorted(first.rows(), key=str) == sorted(expected.rows(), key=str)


def test_a_pivot_takes_its_columns_from_every_shard(suite):
    assert len(suite.query("FROM effects WHERE episode = 0"))
    sql = "PIVOT (SELECT episode FROM episodes) ON episode IN (FROM effects SELECT episode)"
    assert suite.query(sql).width == 8


def test_each_parameter_prepares_its_own_shard(suite, cache):
    for episode, shards in ((3, {1}), (2, {1}), (7, {1, 3})):
        assert suite.query("SELECT count(*) FROM observations WHERE episode = ?", [episode]).item()
        assert copied(cache) == shards


def test_a_plan_that_cannot_be_read_costs_only_time(suite, cache, monkeypatch):
    monkeypatch.setattr(planning, "_unprepared_scans", lambda plan: [])
    monkeypatch.setattr(planning, "_plans_are_readable", planning._plans_are_readable.__wrapped__)
    assert len(suite.query("FROM observations WHERE episode = 3")) == 60
    assert copied(cache) == EVERY_SHARD


@pytest.mark.parametrize(
    ("narrow", "shards"),
    [
        (lambda rows: rows.head(5), {0}),
        (lambda rows: rows.head(50).select(pl.len()), {0, 1}),
        (lambda rows: rows.head(5).filter(episode=3), {0}),
        (lambda rows: rows.filter(episode=3, regime="int"), {1}),
        (lambda rows: rows.filter((pl.col("episode") > 5) & (pl.col("step") == 1)), {3}),
        (lambda rows: rows.filter(pl.col("episode").is_in([0, 5]), phase="train"), {0, 2}),
        (lambda rows: rows.filter(suite="other"), set()),
        (lambda rows: rows.filter(episode=7).head(3), {3}),
        (lambda rows: rows.filter(pl.col("episode") == pl.col("episode").max()), EVERY_SHARD),
        (lambda rows: rows.filter((pl.col("episode") == 1) | (pl.col("value") > 2)), EVERY_SHARD),
        (lambda rows: rows.filter(pl.col("regime") != "obs").select(pl.len()), EVERY_SHARD),
    ],
)
def test_a_first_scan_is_right_and_prepares_only_its_shards(suite, cache, narrow, shards):
    rows = suite.scan("observations")
    assert not copied(cache)
    first = narrow(rows).collect()
    assert copied(cache) == shards
    assert_same_rows(first, narrow(rows.collect().lazy()).collect())


@pytest.mark.slow
@pytest.mark.parametrize("view", ["observations", "effects"])
@pytest.mark.parametrize("episodes", [range(6), [5, 1, 2]])
def test_pages_of_rows_are_parts_of_the_whole_view(tmp_path, cache, view, episodes):
    """The first shard lacks the tables that come first by name."""
    rng = np.random.default_rng(0)
    rows = [row(n, obs_times=list(np.arange(10) / 2)) for n in range(2)]
    rows += [row(n, x=tuple(rng.normal(size=(2, 10, 3)))) for n in range(2, 6)]
    whole = dotime.open_suite(write_release(tmp_path / "s", rows[:2], rows[2:4], rows[4:]))
    suites = {"a": whole.take(episodes), "b": whole[4:]}
    frame = dotime.scan(view, suites=suites)
    offsets = [0, 10, 20, 40, 80, 170, 250, 350]
    pages = [dotime.query(f"FROM {view} LIMIT 10 OFFSET {n}", suites=suites) for n in offsets]
    by_sql, by_polars = dotime.query(f"FROM {view}", suites=suites), frame.collect()
    for offset, page in zip(offsets, pages, strict=True):
        # For a selection with gaps DuckDB makes a join, whose rows have no order.
        assert page.equals(by_sql.slice(offset, 10)) or isinstance(episodes, list)
        assert frame.slice(offset, 10).collect().equals(by_polars.slice(offset, 10))


def test_a_filter_is_not_tried_on_shards_outside_the_selection(suite):
    is_wanted = pl.col("episode").map_elements({2: False, 3: True}.__getitem__, pl.Boolean)
    assert len(suite[2:4].scan("observations").filter(is_wanted).collect()) == 60


def test_a_line_of_a_label_is_not_taken_for_a_filter(suite):
    label = "a\nepisode=1\nb"
    rows = dotime.query("FROM observations WHERE suite = ?", [label], suites={label: suite})
    assert len(rows) == 480


@pytest.mark.slow
def test_a_selection_prepares_only_its_shards(suite, cache):
    part = suite.take([2, 7])
    assert part.query("SELECT count(*) FROM observations").item() == 120
    assert part.scan("observations").select(pl.len()).collect().item() == 120
    assert dotime.connect(part).sql("SELECT count(*) FROM observations").fetchall() == [(120,)]
    assert copied(cache) == {1, 3}


@pytest.mark.slow
def test_a_damaged_or_deleted_copy_is_made_again(suite, cache):
    frame = suite.scan("observations")
    expected = suite.query("FROM observations")
    for file in cache.glob(".derived/cells/*-0001-cells/*.parquet"):
        content = bytearray(file.read_bytes())
        content[len(content) // 3] ^= 1
        file.write_bytes(content)
    assert_same_rows(frame.collect(), expected)
    next(cache.glob(".derived/cells/*-0002-cells/forecast*")).unlink()
    assert_same_rows(suite.query("FROM observations"), expected)
    shutil.rmtree(cache / ".derived")
    assert_same_rows(frame.collect(), expected)
    assert_same_rows(pickle.loads(pickle.dumps(frame)).collect(), expected)


@pytest.mark.slow
def test_another_process_checks_only_the_copies_that_it_reads(suite):
    suite.query("FROM observations")
    code = """
        import sys, dotime
        from dotime.store import derived
        dotime.query("FROM observations WHERE episode = 3", suites=sys.argv[1])
        print(sum(path.parent.name == "cells" for path in derived._checked))
    """
    assert run_python(code, suite.path).strip() == "1"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_full_disk_gives_the_same_rows(cache, monkeypatch, seed):
    suite, _ = random_suite(seed)
    expected = {view: suite.query(f"FROM {view}") for view in ("observations", "effects")}
    for folder in list(suite.source.stored.root.glob(".derived/cells")):
        shutil.rmtree(folder)
    distrust_earlier_checks()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(0))
    for view, rows in expected.items():
        assert_same_rows(suite.query(f"FROM {view}"), rows)
        assert_same_rows(suite.scan(view).collect(), rows)
        assert_same_rows(suite[3:9:2].scan(view).collect(), suite[3:9:2].query(f"FROM {view}"))
        assert len(suite.scan(view).head(3).collect()) == 3
        twice = f"SELECT (SELECT count(*) FROM {view}) + (SELECT count(step) FROM {view})"
        for connection in (dotime.connect(suite).cursor(), dotime.connect(suite)):
            assert connection.sql(twice).fetchall() == [(2 * len(rows),)]
    assert not list(suite.source.stored.root.glob(".derived/cells/*"))


@pytest.mark.slow
def test_a_frame_gives_each_row_once_after_the_disk_has_room_again(suite, monkeypatch):
    frame = suite.scan("observations")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(0))
        assert len(frame.collect()) == 480
    assert len(suite.query("FROM observations")) == len(frame.collect()) == 480


@pytest.mark.slow
def test_a_cache_that_fills_up_is_left_clean(suite, cache, monkeypatch):
    write_cells = cells.write_cells

    def fill_the_cache(shard, index, dtype, folder, is_alone):
        write_cells(shard, index, dtype, folder, is_alone)
        if folder.is_relative_to(cache):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cells, "write_cells", fill_the_cache)
    assert suite.query("SELECT count(value) FROM observations").item() == 480
    assert not list(cache.glob(".derived/cells/*"))


@pytest.mark.slow
def test_every_view_is_answered_where_no_file_can_be_written(suite):
    code = """
        import resource, signal, sys, dotime
        from dotime.views.selection import VIEWS
        suite = dotime.open_suite(sys.argv[1])
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))
        for view in VIEWS:
            print(len(suite.query(f"FROM {view}")), len(suite.scan(view).collect()))
    """
    counts = [tuple(map(int, line.split())) for line in run_python(code, suite.path).splitlines()]
    assert counts == [(len(suite.query(f"FROM {view}")),) * 2 for view in VIEWS]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shares_noise", [True, False])
def test_the_copies_are_no_larger_than_the_suite(cache, dtype, shares_noise):
    rng = np.random.default_rng(0)
    x_obs, x_int = rng.normal(size=(2, 3000, 60, 4)).astype(dtype)
    after_onset = np.arange(60) >= rng.integers(20, 50, (3000, 1))
    if shares_noise:
        x_int = np.where(after_onset[:, :, None], x_int, x_obs)
    driven = after_onset[:, :, None] & (np.arange(4) == 0)
    suite = dotime.from_arrays(x_obs, x_int, driven=driven)
    assert suite.query("SELECT count(value) FROM observations").item() == 2 * x_obs.size
    assert size_of(suite.source.stored.root / ".derived/cells") <= size_of(suite.path)


@pytest.mark.slow
@pytest.mark.parametrize("times", [None, np.arange(30_000) / 10])
def test_the_copy_of_a_long_series_is_no_larger_than_the_suite(cache, times):
    x_obs, x_int = np.random.default_rng(0).normal(size=(2, 1, 30_000, 2)).astype(np.float32)
    x_int[:, :10_000] = x_obs[:, :10_000]
    driven = np.zeros(x_obs.shape, bool)
    driven[:, 10_000:10_100, 0] = True
    suite = dotime.from_arrays(x_obs, x_int, driven=driven, times=times)
    assert_same_rows(suite.query("FROM effects"), suite.scan("effects").collect())
    assert_values_match_arrays(suite)
    assert size_of(suite.source.stored.root / ".derived/cells") <= size_of(suite.path)


@pytest.mark.slow
def test_an_effect_is_null_where_it_overflows_or_the_run_diverged(tmp_path, cache):
    huge = np.full((10, 3), 1e308)
    rows = [
        row(0, x=(-huge, huge)),
        row(1, x=(huge / 2, huge)),
        row(2, x=(huge / 2, huge), metadata={"diverged": True}),
    ]
    suite = dotime.open_suite(write_release(tmp_path, rows))
    counts = suite.query(
        "SELECT episode, count(effect) > 0, count(obs) > 0 FROM effects ORDER BY 1"
    )
    assert counts.rows() == [(0, False, True), (1, True, True), (2, False, True)]
    assert_engines_agree(suite)
    assert_values_match_arrays(suite)


def test_the_layout_of_the_copies_changes_only_with_the_decoding_version(tmp_path, cache):
    """If this fails, raise DECODING_VERSION, or caches will keep copies in the old layout."""
    x = np.arange(30.0).reshape(10, 3)
    clock = {"obs_times": [2.0**step for step in range(10)], "obs_mask": [True, False] * 15}
    rows = [row(0, x=(x, x)), row(1, x=(x, x + 1), **clock)]
    dotime.open_suite(write_release(tmp_path, rows)).query("FROM observations")
    files = sorted(cache.glob(".derived/cells/*/*.parquet"))
    content = [(file.name, pl.read_parquet(file).to_dict(as_series=False)) for file in files]
    digest = hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
    assert digest == {5: "56c426c3d8b41346"}[DECODING_VERSION]
