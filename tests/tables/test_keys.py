"""A key means the same to `take`, `with_queries` and `score`."""

import itertools
import subprocess
import sys
from uuid import UUID

import numpy as np
import polars as pl
import pytest

import dotime
from dotime.tables.keys import Names, are_names, in_order, plain_key


@pytest.fixture(scope="module")
def numbered():
    """Episodes and variables are both named 1 to 3, and each value spells out the two names."""
    cells = itertools.product([1, 2, 3], range(3), [1, 2, 3])
    rows = pl.DataFrame(list(cells), ["episode", "time", "var"], orient="row")
    rows = rows.with_columns(value=10.0 * pl.col("episode") + pl.col("var"))
    return dotime.from_frame(rows, {"episode": [1, 2, 3], "var": 1, "time": 1})


def asked(suite, cells):
    return suite.with_queries(cells).query("SELECT y_true FROM queries").item()


@pytest.mark.parametrize(
    ("cells", "value"),
    [
        ({"episode": ["1"], "var": "2"}, 12),
        ({"episode": [3], "var": 3}, 33),  # too large for ids
        ({"episode": [0], "var": 0}, 11),  # no names
        ({"episode": [1], "var": 2, "name": "2"}, 23),  # as in a view
        ({"episode": [1.0], "var": "3", "name": "3"}, 23),
    ],
)
def test_keys_with_one_meaning(numbered, cells, value):
    assert asked(numbered, cells | {"step": 2}) == value


@pytest.mark.slow
def test_in_sql_numbers_are_ids_and_text_is_names(numbered):
    assert asked(numbered, "SELECT 1 AS episode, 2 AS var, 2 AS step") == 23
    assert asked(numbered, "SELECT suite, '1' AS episode, '2' AS var, 2 AS step FROM suites") == 12


@pytest.mark.parametrize(
    "cells",
    [
        {"episode": ["1"], "var": 2},
        {"episode": [1], "var": "2"},
        {"episode": [1.0], "var": "2"},
        {"episode": [1], "var": "2", "name": "Ann"},  # not the suite's names
    ],
)
def test_keys_with_two_meanings_are_refused(numbered, cells, tmp_path):
    frame = pl.DataFrame(cells | {"step": 2})
    frame.write_csv(tmp_path / "cells.csv")
    for given in (frame, tmp_path / "cells.csv"):
        with pytest.raises(dotime.UsageError, match="could be ids or names"):
            numbered.with_queries(given)


@pytest.mark.slow
def test_predictions_for_a_selection_may_have_its_numbered_names(numbered):
    table = {"episode": [1, 1, 2, 2], "query": [0, 1, 0, 1], "prediction": [12, 13, 22, 23]}
    cells = "SELECT episode, unnest([1, 2]) AS var, 2 AS step FROM episodes"
    assert dotime.score(table, numbered.with_queries(cells)[:2]).pooled["mae"] == 0


@pytest.mark.slow
def test_uuids_are_names():
    ids = [UUID(int=1), UUID(int=2**127)]
    suite = dotime.from_frame({"episode": ids * 2, "time": [0, 0, 1, 1], "y": [1, 2, 4, 8]})
    for keys in (ids[1:], pl.DataFrame({"episode": ids[1:]})):
        assert suite.take(keys)[0].name == str(ids[1])


def test_a_list_of_keys():
    names = Names("var", ["dose", "7", "1.0", "a\u00a0b", None])
    assert names.ids_of(["dose", np.int64(4), "1.0", "a b"]) == [0, 4, 2, 3]
    assert names.ids_of([7]) == [1]
    assert names.ids_of([9]) == [9]
    with pytest.raises(dotime.UsageError, match="could be ids or names"):
        names.ids_of([1])
    with pytest.raises(dotime.NotFoundError, match="unknown var name '3'"):
        names.ids_of(["3"])


def test_a_repeated_name_is_settled_only_by_a_selection():
    assert Names("episode", ["a", "a"], selected={1}).ids_of(["a"]) == [1]
    with pytest.raises(dotime.UsageError, match="episodes 0, 1 are all named 'a'"):
        Names("episode", ["a", "a"]).ids_of(["a"])


def test_a_new_suites_keys():
    assert in_order(["10", "9", "-1"]) == ["-1", "9", "10"]
    assert in_order(["10", "9", "007"]) == ["007", "10", "9"]
    assert [are_names(keys) for keys in ([0, 1], ["0", "1"], [1, 2])] == [False, False, True]
    keys = ["48.0", "48,00", "1.000", "007.0", " a\u00a0 b\u200b", "e\u0301"]
    assert list(map(plain_key, keys)) == ["48", "48", "1.000", "007.0", "a b", "\u00e9"]


@pytest.mark.slow
def test_the_rule_loads_no_polars():
    check = "import sys, dotime.tables.keys; assert 'polars' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
