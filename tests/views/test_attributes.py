import math

import numpy as np
import polars as pl
import pytest
from polars import col

import dotime
from dotime.core.attribute_names import column_names
from dotime.views import attributes
from tests.store.far import _quiet_start, fetched_shards, url_of  # noqa: F401
from tests.support import assert_same_rows, row, write_release


def suite_with(folder, *own, name="mine"):
    rows = [row(n, metadata={"query_time_idx": [7]} | keys) for n, keys in enumerate(own)]
    return dotime.open_suite(write_release(folder / name, rows, name=name))


def columns(*suites):
    """The view without its keys, after checking that both engines agree on it."""
    rows = dotime.query("FROM attributes ORDER BY suite, episode", suites=suites)
    assert_same_rows(rows, dotime.scan("attributes", suites=suites).collect())
    return rows.drop("suite", "episode")


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([1, -(2**63), None], pl.Int64, [1, -(2**63), None]),
        ([1, 2.5, 1e-300], pl.Float64, [1, 2.5, 1e-300]),
        ([True, False, math.nan], pl.Boolean, [True, False, None]),
        ([0.1, math.nan, -math.inf], pl.Float64, [0.1, None, None]),
        (["007", "NaN", "é\"'\n", math.nan], pl.String, ["007", "NaN", "é\"'\n", None]),
        (["2020-01-01", "true"], pl.String, ["2020-01-01", "true"]),
        ([70, "unknown", True], pl.String, ["70", "unknown", "true"]),
        ([2**64 - 1, 10**30, 1], pl.String, [str(2**64 - 1), str(10**30), "1"]),
        ([1, [2], {"a": 3}], pl.Int64, [1, None, None]),
    ],
)
def test_a_column_has_the_type_that_holds_all_its_values(tmp_path, values, dtype, expected):
    column = columns(suite_with(tmp_path, *({"x": value} for value in values)))["x"]
    assert (column.dtype, column.to_list()) == (dtype, expected)


@pytest.mark.slow
def test_any_key_is_a_column_that_where_can_name(tmp_path):
    keys = ["a/b~0", "*", "0", 'q"; --', "$.x", "{0}", "cells", "parsed", "dose (mg)", "größe"]
    suite = suite_with(tmp_path, {}, {key: number for number, key in enumerate(keys)})
    assert columns(suite).row(1, named=True) == {key: n for n, key in enumerate(keys)}
    for number, key in enumerate(keys):
        assert list(suite.where('"{}" = ?'.format(key.replace('"', '""')), [number]).ids) == [1]


@pytest.mark.slow
def test_where_takes_attributes_beside_our_columns(tmp_path):
    weights = [60, 80.5, math.nan, 90]
    suite = suite_with(tmp_path, *({"weight": weight} for weight in weights), {})
    for condition in ("Weight > 70 AND tier = 1", (col("weight") > 70) & (col("tier") == 1)):
        assert list(suite.where(condition).ids) == [1, 3]
        assert list(suite[::-1][:3].where(condition).ids) == [3]
        assert not suite[:0].where(condition)
    assert list(suite.where("weight IS NULL").ids) == [2, 4]
    for condition in ("wieght > 70", col("wieght") > 70):
        with pytest.raises(dotime.UsageError, match="attributes are weight"):
            suite.where(condition)


@pytest.mark.slow
def test_numbers_among_text_are_not_compared_as_text_by_mistake(tmp_path):
    suite = suite_with(tmp_path, {"weight": 8}, {"weight": 100}, {"weight": "unknown"})
    for condition in ("weight > 70", col("weight") > 70):
        with pytest.raises(dotime.UsageError, match=r"(?i)compare"):
            suite.where(condition)
    assert list(suite.where("try_cast(weight AS DOUBLE) > 70").ids) == [1]


def test_an_attribute_with_one_of_our_names_is_renamed_and_where_says_so(tmp_path):
    suite = suite_with(tmp_path, {"length": 3, "Effect": 0, "episode": 9}, {"length": 30})
    assert columns(suite).columns == ["attribute_length", "attribute_Effect", "attribute_episode"]
    assert list(suite.where("attribute_length > 5").ids) == [1]
    assert len(suite.where("episodes.length > 5 AND length(suite) = 4")) == 2
    for condition in ("length > 5", col("length") > 5):
        with pytest.warns(UserWarning, match="is attribute_length") as caught:
            assert len(suite.where(condition)) == 2
        assert caught[0].filename == __file__


def test_keys_that_differ_only_in_case_cannot_be_taken_for_each_other(tmp_path):
    suite = suite_with(tmp_path, {"k": 1, "K": 100})
    assert columns(suite).to_dicts() == [{"k_2": 1, "K_1": 100}]
    with pytest.raises(dotime.UsageError, match="attributes are k_2, K_1"):
        suite.where("k > 50")


def test_names_are_distinct_and_only_clashing_keys_are_renamed():
    rng = np.random.default_rng(0)
    pool = ["a", "A", "a_1", "A_2", "x", "X", "attribute_x", "attribute_X_1", "", "a\0", "a "]
    for _ in range(300):
        keys = [pool[n] for n in rng.permutation(len(pool))[: rng.integers(1, len(pool))]]
        names = column_names(keys, taken=["x"])
        assert len({name.lower() for name in names.values()} - {"x", ""}) == len(keys)
        assert names == column_names(keys[::-1], taken=["x"])
        folded = [key.lower().replace("\0", " ") for key in keys]
        for key, fold in zip(keys, folded, strict=True):
            if folded.count(fold) == 1 and fold not in ("x", "") and "\0" not in key:
                assert names[key] == key


@pytest.mark.slow
def test_several_suites_share_their_columns(tmp_path, demo):
    first = suite_with(tmp_path, {"age": 1, "site": 2, "own": True}, name="a")
    second = suite_with(tmp_path, {"site": "north", "age": 1.5}, name="b")
    assert columns(first, second, demo[:1]).to_dict(as_series=False) == {
        "age": [1, 1.5, None],
        "site": ["2", "north", None],
        "own": [True, None, None],
    }
    assert columns(first).row(0) == (1, 2, True)


def test_past_the_limit_the_most_common_attributes_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(attributes, "MAX_ATTRIBUTES", 2)
    suite = suite_with(tmp_path, *({f"rare {n}": 1, "common": n} for n in range(5)))
    assert columns(suite).columns == ["common", "rare 0"]


@pytest.mark.slow
def test_interferes_description_can_be_queried(benchmark_folder):
    suite = dotime.open_suite(benchmark_folder)
    assert len(suite.where("model_description LIKE '%Cowan' AND variant = 'Low'")) == 2


@pytest.mark.slow
def test_an_export_has_the_view_and_converts_back(tmp_path):
    suite = suite_with(tmp_path, {"weight": 60.5, "length": 3}, {"site": "north"})
    folder = dotime.export(suite, tmp_path / "tidy")
    assert_same_rows(pl.read_parquet(folder / "attributes.parquet"), suite.query("FROM attributes"))
    assert columns(dotime.convert(folder, out=tmp_path / "again")).equals(columns(suite))


@pytest.mark.slow
def test_a_remote_suites_attributes_need_no_shard(tmp_path):
    saved = suite_with(tmp_path, {"weight": 60}, {"weight": 80}).save(tmp_path / "saved")
    remote = dotime.open_suite(url_of(saved.path), cache_dir=tmp_path / "another cache")
    assert list(remote.where("weight > 70").ids) == [1]
    assert columns(remote)["weight"].to_list() == [60, 80]
    assert not fetched_shards()


@pytest.mark.slow
@pytest.mark.parametrize(("separator", "mark"), [(",", "."), (";", ",")])
def test_a_csvs_attributes_get_their_types(tmp_path, demo, separator, mark):
    lines = [
        "episode|age|weight|zip|smoker|note|seed",
        f"0|30|61.5|007|TRUE|1.5|{2**64}",
        "1|NA|NA|123|false|unknown|1",
        "2|+50|90|5||2|2",
    ]
    file = tmp_path / "patients.csv"
    file.write_text("\n".join(lines).replace("|", separator).replace(".", mark))
    folder = dotime.export(demo[:3], tmp_path / "in", views=["observations", "interventions"])
    found = columns(dotime.convert(folder, episodes=file, out=tmp_path / "trial"))
    assert found["age"].dtype == pl.Int64
    assert found.to_dict(as_series=False) == {
        "age": [30, None, 50],
        "weight": [61.5, None, 90],
        "zip": ["007", "123", "5"],
        "smoker": [True, False, None],
        "note": [f"1{mark}5", "unknown", "2"],
        "seed": [str(2**64), "1", "2"],
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "sql",
    ["SELECT Age FROM episodes", "SELECT e.age FROM episodes e", "FROM queries WHERE age > 1"],
)
def test_an_attribute_sought_in_another_view_is_pointed_to(tmp_path, sql):
    suite = suite_with(tmp_path, {"age": 41})
    with pytest.raises(dotime.UsageError, match="JOIN attributes USING"):
        suite.query(sql)


@pytest.mark.slow
def test_an_unknown_column_is_not_called_an_attribute(tmp_path):
    with pytest.raises(dotime.UsageError, match="weight") as caught:
        suite_with(tmp_path, {"age": 41}).query("SELECT weight FROM episodes")
    assert "attributes" not in str(caught.value)
