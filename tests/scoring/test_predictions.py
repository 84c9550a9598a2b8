import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import dotime
from tests.support import random_suite


@pytest.fixture(scope="module")
def results(demo):
    return dotime.evaluate("Mean", demo[:8])


@pytest.fixture
def table(results):
    return results.queries.select("episode", "query", "prediction")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("keys", [["query"], ["step", "var"]])
def test_rows_match_by_key(seed, keys):
    suite, _ = random_suite(seed)
    expected = dotime.evaluate(lambda problem: problem.query_time_idx + np.sqrt(problem.id), suite)
    shuffled = expected.queries.select("episode", *keys, "prediction").sample(
        fraction=1, shuffle=True, seed=0
    )
    assert_frame_equal(dotime.score(shuffled, suite).rows, expected.rows)


def test_files_score_like_frames(demo, results, table, tmp_path):
    table.write_parquet(tmp_path / "p.parquet")
    text = table.drop("query").rename(str.upper).write_csv(separator=";", decimal_comma=True)
    (tmp_path / "p.csv").write_text(f"\ufeffMy model;\n{text};\n\n")
    for name in ("p.parquet", "p.csv"):
        assert_frame_equal(dotime.score(tmp_path / name, demo[:8]).rows, results.rows)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t[7:], r"no prediction for \(episode, query\) = \(0, 0\), .* and 2 more"),
        (lambda t: pl.concat([t, t[3]]), r"duplicate predictions for .* = \(3, 0\)"),
        (lambda t: t.with_columns(pl.col("episode") + 1), r"the suite has no .* = \(8, 0\)"),
        (lambda t: t.with_columns(query=1), r"the suite has no .* = \(0, 1\)"),
        (lambda t: t.with_columns(pl.col("episode") / 2), "unknown episode '0.5'"),
        (lambda t: t.with_columns(prediction=np.inf), "not finite"),
        (lambda t: t.with_columns(prediction=None), "empty or not finite"),
        (lambda t: t.drop("episode"), "lacks the column episode"),
    ],
)
def test_bad_keys_and_values_are_named(demo, table, change, message):
    with pytest.raises(dotime.DataError, match=message):
        dotime.score(change(table), demo[:8])


def test_query_is_needed_where_an_episode_has_several(benchmark_folder):
    with pytest.raises(dotime.DataError, match="needs a query column, since episode 0 has 5"):
        dotime.score({"episode": [0, 1, 2, 3], "prediction": [0.0] * 4}, benchmark_folder)
