import math

import polars as pl
import pytest

import dotime
from dotime.format import shards
from dotime.format.contracts import Effects, IndexRows, Observations
from dotime.format.report import Report
from dotime.places import Folder
from dotime.views.scans import scan_index
from tests.support import row, write_release


def spoilt(seed):
    cells = row(seed)
    cells["x_obs"][-1] = math.nan
    return cells


def summary(report):
    return [(failure.rule, failure.count, failure.episodes) for failure in report.failures]


@pytest.mark.slow
def test_a_bad_value_in_the_last_row_of_the_last_shard_is_found(tmp_path):
    good = [row(seed) for seed in range(300)]
    report = dotime.validate(write_release(tmp_path, good, [*good, spoilt(0)]))
    assert not report
    assert summary(report) == [("x_obs_is_finite", 1, [600])]
    assert "shard-0001.parquet: release rule x_obs_is_finite fails for 1 row" in repr(report)


@pytest.mark.slow
def test_a_report_counts_across_shards_and_names_the_first_episodes(tmp_path):
    suite = dotime.open_suite(write_release(tmp_path, *([row(), spoilt(1)] for _ in range(7))))
    assert summary(dotime.validate(suite)) == [("x_obs_is_finite", 7, [1, 3, 5, 7, 9])]
    assert dotime.validate(suite[::2])


@pytest.mark.parametrize(
    ("cells", "rule"),
    [
        ({"y_true": [123.0]}, "y_true_is_the_value_in_x_int"),
        ({"obs_mask": [False] * 30}, "obs_mask_marks_the_nan_cells"),
        ({"x_int": [1.0]}, "x_int_fills_its_shape"),
        ({"query_target": [9]}, "query_target_is_a_variable"),
        ({"obs_times": [0.0] * 10}, "obs_times_increase"),
        ({"scm_id": -5}, "scm_id greater_than_or_equal_to(-1)"),
    ],
)
def test_each_rule_finds_all_of_its_rows(tmp_path, cells, rule):
    report = dotime.validate(write_release(tmp_path, [row(), row() | cells], [row() | cells]))
    assert summary(report)[0] == (rule, 2, [1, 2])


def test_a_row_that_does_not_decode_is_reported(tmp_path):
    report = dotime.validate(write_release(tmp_path, [row(), row(metadata_json="{")]))
    assert "Invalid JSON" in report.failures[0].rule
    assert report.failures[0].episodes == [1]


@pytest.mark.parametrize(
    ("view", "contract", "column", "value", "rule"),
    [
        ("observations", Observations, "value", math.inf, "numbers_are_finite"),
        ("observations", Observations, "regime", "both", "regime isin(['obs', 'int'])"),
        ("observations", Observations, "time", None, "time not_nullable"),
        ("effects", Effects, "effect", 99.0, "effect_is_the_difference"),
    ],
)
def test_view_contracts_check_values(demo, view, contract, column, value, rule):
    rows = demo[:3].scan(view).sort("episode").collect()
    rows[len(rows) - 1, column] = value
    report = Report("demo", ["shard"], [0])
    report.check(view, contract, rows)
    assert summary(report) == [(rule, 1, [2])]


@pytest.mark.parametrize(
    ("column", "value", "rule"),
    [
        ("n_queries", 7, "query_lists_have_an_entry_a_query"),
        ("hidden", [99], "variables_exist"),
        ("obs_blank", [-1], "variables_exist"),
        ("driven_steps", [9999], "steps_exist"),
        ("driven_times", [None, 1.0], "times_are_finite"),
        ("levels", [None, math.inf], "numbers_are_finite"),
        ("query_effect", [99.0], "effect_is_the_difference"),
        ("edges", [[0, 1, 0], [0, 1, -1]], "edges_are_not_negative"),
        ("edges", [[1, 1, 1], [1, 1, 0]], "no_instant_self_edge"),
        ("last_step", 9999, "window_is_inside_the_trajectory"),
    ],
)
def test_the_index_contract_checks_values(tmp_path, column, value, rule):
    suite = dotime.open_suite(write_release(tmp_path, [row(0), row(1), row(2)]))
    rows = scan_index(suite.source).collect()
    values = pl.Series(column, [*rows[column][:2].to_list(), value], rows[column].dtype)
    report = Report("s", ["shard"], [0])
    report.check("index", IndexRows, rows.with_columns(values))
    assert summary(report) == [(rule, 1, [2])]


@pytest.mark.slow
def test_every_episode_is_checked_as_stored_and_as_decoded(demo):
    asked = demo[:9].with_queries("SELECT episode, 0 AS var, length - 1 AS step FROM episodes")
    for suite in (demo, demo[5:50:3], asked):
        report = dotime.validate(suite)
        assert report.ok
        assert report.rows_checked == {"release": len(suite), "index": len(suite)}
    assert dotime.validate(demo[:0]).rows_checked == {"release": 0}


@pytest.mark.slow
def test_faults_keep_their_episodes_when_a_shard_is_cut_up(tmp_path, monkeypatch):
    monkeypatch.setattr("dotime.format.shards.BATCH_BYTES", 1000)
    rows = [row(0), row(1), row(2, y_true=[9.0]), row(3), row(4), spoilt(5)]
    suite = dotime.open_suite(write_release(tmp_path, rows, rows))
    wrong, nan = "y_true_is_the_value_in_x_int", "x_obs_is_finite"
    assert summary(dotime.validate(suite)) == [(wrong, 2, [2, 8]), (nan, 2, [5, 11])]
    assert summary(dotime.validate(suite.take([11, 0, 8]))) == [(wrong, 1, [8]), (nan, 1, [11])]


@pytest.mark.slow
def test_each_shard_is_hashed_once_whether_or_not_it_was_opened(tmp_path, monkeypatch):
    folder, hashed, md5_of = write_release(tmp_path, [row(0)], [row(1)]), [], shards.md5_of
    monkeypatch.setattr(shards, "md5_of", lambda path: hashed.append(path.name) or md5_of(path))
    for times in (1, 2):
        assert dotime.validate(folder)
        assert sorted(hashed) == ["shard-0000.parquet"] * times + ["shard-0001.parquet"] * times


def test_damage_to_a_shard_that_left_its_stamps_alone_is_found(tmp_path, monkeypatch):
    stored = dotime.open_suite(write_release(tmp_path, [row(0)], [row(1)])).source.stored
    monkeypatch.setattr(Folder, "stamps", lambda *_: stored.stamps)
    with (tmp_path / "shard-0001.parquet").open("r+b") as damaged:
        damaged.seek(40)
        damaged.write(b"\xff" * 100)
    with pytest.raises(dotime.DataError, match="its md5 is"):
        dotime.validate(tmp_path)
