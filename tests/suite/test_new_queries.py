import pickle
import shutil

import numpy as np
import polars as pl
import pytest

import dotime
from tests.support import (
    arms,
    assert_engines_agree,
    assert_same_rows,
    assert_same_views,
    random_suite,
    row,
    write_release,
)

HORIZONS = """SELECT episode, n_vars - 1 AS var, unnest(range(onset_step, onset_step + 10)) AS step
    FROM episodes"""


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_views_arrays_batches_and_copies_all_see_the_new_queries(seed, tmp_path):
    part = random_suite(seed, n=40)[0][5::2]
    cells = part.query(
        """SELECT episode, var, step, time, "int" AS y_true, obs AS y_obs, effect FROM effects
        WHERE "int" IS NOT NULL AND hash(episode, var, step) % 3 = 0 ORDER BY step DESC"""
    )
    asked = part.with_queries(cells)
    assert asked.ids == part.ids
    assert_same_rows(asked.query("FROM queries").select(cells.columns), cells)
    assert_engines_agree(asked)
    assert dotime.validate(asked)
    for episode, problem in zip(asked, asked.problems(), strict=True):
        own = cells.filter(episode=episode.id).sort("step", "var")
        assert episode.y_true.tolist() == own["y_true"].to_list()
        for holder in (episode, problem):
            assert holder.query_time_idx.tolist() == own["step"].to_list()
            assert holder.query_target.tolist() == own["var"].to_list()
    assert next(asked.batches(99))["n_queries"].sum() == len(asked.features()) == len(cells)
    saved = asked.save(tmp_path / "s")
    assert list(saved) == list(asked)
    renumbered = part.save(tmp_path / "t").with_queries(saved.query("FROM queries"))
    assert_same_views(saved, renumbered, ignore=("suite", "metadata"))


@pytest.mark.slow
def test_the_original_keeps_its_queries_and_a_worker_gets_the_new_ones(cache):
    demo = dotime.load_benchmark("demo")[:6].save(cache.parent / "s")
    asked = demo.with_queries(HORIZONS)
    sent = pickle.dumps(asked[2:])
    shutil.rmtree(cache)
    assert [len(episode.y_true) for episode in pickle.loads(sent)] == [10] * 4
    both = dotime.query(
        "SELECT suite, count(*) FROM queries ORDER BY 1", suites={"a": demo, "b": asked}
    )
    assert both.rows() == [("a", 6), ("b", 60)]
    with pytest.raises(dotime.UsageError, match="would both be called"):
        dotime.query("FROM queries", suites=[demo, asked])
    results = dotime.evaluate("Mean", asked, workers=2)
    assert results.pooled["n"] == 60
    with pytest.raises(dotime.UsageError, match="cannot compare"):
        dotime.compare(results, dotime.evaluate("Mean", demo))


@pytest.mark.slow
def test_a_noisy_reading_is_never_taken_for_the_clean_value(tmp_path):
    metadata = {"query_time_idx": [7], "y_obs_latent": [1.0], "y_causal_effect": [5.0]}
    suite = dotime.open_suite(write_release(tmp_path / "s", [row(metadata=metadata), row()]))
    asked = suite.with_queries("SELECT episode, 2 AS var, unnest([6, 8]) AS step FROM episodes")
    for version in (asked, asked.save(tmp_path / "copy")):
        sql = """SELECT count(y_true), count(y_obs), avg(effect) FROM queries
            GROUP BY episode ORDER BY episode"""
        assert version.query(sql).rows() == [(2, 0, None), (2, 2, 1)]
        assert "y_causal_effect" not in version[0].metadata


def test_variables_and_episodes_can_be_named(demo, benchmark_folder):
    asked = demo.with_queries({"episode": [0, 60], "var": "Y", "step": 50})
    assert asked.query("SELECT var FROM queries ORDER BY episode").rows() == [(2,), (3,)]
    files = dotime.open_suite(benchmark_folder)
    assert (
        files.with_queries({"episode": ["Low/A"], "var": 2, "step": 33})["Low/A"].y_true.size == 1
    )


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([(0, 2, 10)], "row 0: the query of episode 0, var 2, step 10 is outside its episode"),
        ([(0, 3, 5)], "is outside its episode"),
        ([(0, -1, 5)], "is outside its episode"),
        ([(9, 2, 5)], "not in this suite"),
        ([(0, 2, 5), (0, 2, 5)], "is a duplicate"),
        ([(0, 2, 5.5)], "not a whole number"),
        ([(0, None, 5)], "has an empty key"),
        ([(0, "Q", 5)], "unknown var name 'Q'"),
        ([], "no rows"),
        (
            [(1, 1, 5)],
            "episode 1 has no value of var 1 at step 5 to predict: the variable is hidden",
        ),
        ([(2, 2, 5)], "the run diverged"),
        ([(0, 1, 9)], "the cell is missing"),
    ],
)
def test_a_cell_that_cannot_be_asked_is_refused(tmp_path, cells, message):
    x_obs, x_int = arms()
    gap = x_int.copy()
    gap[9, 1] = np.nan
    pairs = [(x_obs, gap), (x_obs * [1, 0, 1], x_int * [1, 0, 1]), (x_obs, x_int * 0)]
    suite = dotime.open_suite(
        write_release(tmp_path, [row(x=x) for x in pairs], name="dot-Wide-v1")
    )
    with pytest.raises(dotime.UsageError, match=message):
        suite.with_queries(pl.DataFrame(cells, ["episode", "var", "step"], orient="row"))


@pytest.mark.slow
def test_numbers_that_could_be_ids_or_names_are_refused():
    keys = [(e, t, regime) for e in (1, 2, 3) for t in range(3) for regime in ("obs", "int")]
    runs = pl.DataFrame(keys, ["episode", "time", "regime"], orient="row").with_columns(
        var=0, value=1.0
    )
    suite = dotime.from_frame(runs, {"episode": [1, 2, 3], "var": 0, "time": 1})
    cells = pl.DataFrame({"episode": [1, 2], "var": 0, "step": 2})
    for use, keys in ((suite.take, [1, 2]), (suite.take, cells), (suite.with_queries, cells)):
        with pytest.raises(dotime.UsageError, match="could be ids or names"):
            use(keys)
    assert suite.take(["1", "2"]).ids == range(2)
    assert suite.take(suite.query("FROM episodes WHERE episode > 0")).ids == range(1, 3)
    assert suite.take(suite.ids).ids == range(3)


def test_ids_may_come_as_floats_or_from_a_csv_file(demo, tmp_path):
    cells = pl.DataFrame({"episode": [0, 1], "var": [2, 1], "step": [40, 41]})
    cells.write_csv(tmp_path / "cells.csv")
    for same in (cells.cast(pl.Float64), tmp_path / "cells.csv", str(tmp_path / "cells.csv")):
        assert list(demo[:2].with_queries(same)) == list(demo[:2].with_queries(cells))
