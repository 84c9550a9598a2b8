import math

import polars as pl
import pytest

import dotime
from dotime.format.contracts import Effects, Observations
from dotime.format.report import Report
from tests.support import row, write_release


def spoilt(seed):
    cells = row(seed)
    cells["x_obs"][-1] = math.nan
    return cells


def summary(report):
    return [(failure.rule, failure.count, failure.episodes) for failure in report.failures]


def test_a_bad_value_in_the_last_row_of_the_last_shard_is_found(tmp_path):
    good = [row(seed) for seed in range(300)]
    report = dotime.validate(write_release(tmp_path, good, [*good, spoilt(0)]))
    assert not report
    assert summary(report) == [("x_obs_is_finite", 1, [600])]
    assert "shard-0001.parquet: release rule x_obs_is_finite fails for 1 row" in repr(report)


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


def test_every_row_of_every_view_is_checked(demo):
    checked = dotime.validate("demo").rows_checked
    assert checked.pop("release") == 200
    assert checked == {view: demo.scan(view).select(pl.len()).collect().item() for view in checked}
    assert len(checked) == 7
