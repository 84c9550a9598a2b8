import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dotime
from dotime.format.contracts import VIEW_CONTRACTS
from dotime.views.selection import VIEWS
from tests.support import (
    assert_engines_agree,
    assert_same_rows,
    assert_values_match_arrays,
    random_suite,
    row,
    write_release,
)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_sql_polars_and_the_arrays_agree(seed):
    suite, _ = random_suite(seed)
    for selection in (suite, suite[3:20:4], suite[:0]):
        assert_engines_agree(selection)
        assert_values_match_arrays(selection)
    assert dotime.validate(suite).failures == []


@pytest.mark.parametrize("seed", range(4))
def test_the_interventions_view_is_the_callable(seed):
    suite, _ = random_suite(seed)
    expected = [
        (episode.id, var, step, episode.times[step], float(value))
        for episode in suite
        for step in episode.intervention.steps
        for var, value in np.broadcast(episode.intervention.targets, episode.intervention(step))
    ]
    found = suite.query("SELECT episode, var, step, time, value FROM interventions").rows()
    assert sorted(found) == sorted(expected)


@pytest.mark.slow
def test_effects_are_the_difference_of_observations_from_the_onset_on():
    suite, _ = random_suite(2)
    by_hand = """
        SELECT episode, var, step, o.value AS obs, i.value AS "int", step - onset_step AS since
        FROM observations o JOIN observations i USING (episode, var, step)
        JOIN episodes USING (episode)
        WHERE o.regime = 'obs' AND i.regime = 'int' AND o.phase = 'forecast'
    """
    view = 'SELECT episode, var, step, obs, "int", steps_since_onset AS since FROM effects'
    assert_same_rows(suite.query(view), suite.query(by_hand))


@pytest.mark.slow
@pytest.mark.parametrize("arm", ["obs", "int"])
def test_an_absent_arm_has_no_rows(arm):
    values, driven = np.arange(24.0).reshape(2, 4, 3), np.zeros((2, 4, 3), bool)
    values[0, 1, 1], driven[:, 2, 0] = np.nan, True
    given = {"x_obs": values} if arm == "obs" else {"x_int": values, "driven": driven}
    suite = dotime.from_arrays(**given, times=np.tile([0, 0.5, 2, 3], (2, 1)))
    assert_engines_agree(suite)
    assert suite.scan("observations").collect()["regime"].to_list() == [arm] * 24


def test_the_demo_has_its_known_effects(demo):
    """Holding A at v moves Y towards v * 0.4 / (1 - 0.5), and not at all where A has no path."""
    slopes = demo.query("""
        SELECT structure, regr_slope(e.effect, t.value - t.obs)
        FROM episodes e JOIN (
            SELECT episode, avg("int") AS value, avg(obs) AS obs
            FROM effects WHERE var = 0 AND in_window
        ) t USING (episode)
    """)
    assert dict(slopes.rows())["back_door"] == pytest.approx(0.8, abs=0.1)
    assert dict(slopes.rows())["observed_confounder"] == 0


@pytest.mark.parametrize("view", VIEWS)
def test_each_view_has_the_columns_of_its_contract(demo, view):
    columns = VIEW_CONTRACTS[view].to_schema().columns
    assert demo.scan(view).collect_schema() == {name: c.dtype.type for name, c in columns.items()}


def test_lazy_frames_join_and_collect_twice(demo):
    arms = (demo.scan("observations").filter(regime=regime, episode=3) for regime in ("obs", "int"))
    joined = pl.LazyFrame.join(*arms, on=["suite", "episode", "step", "var"]).join(
        demo.scan("episodes"), "episode"
    )
    assert len(joined.collect()) == len(joined.collect()) == 180


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_shards_may_differ_in_how_their_writer_typed_them(tmp_path, order):
    """With no schema, pyarrow types a column of None as null."""
    clock = {"obs_times": [2.0 * step for step in range(10)], "obs_mask": [True] * 30}
    tables = [
        pa.Table.from_pylist([row(0, obs_times=None, obs_mask=None, extra="x")]),
        pl.DataFrame([row(1, **clock)]).to_arrow().slice(0, 0),
        pl.DataFrame([row(1, **clock)]).to_arrow(),
    ][::order]
    shards = [{"file": f"{number}.parquet"} for number in range(3)]
    write_release(tmp_path, schema_version="2", shards=shards, n_episodes=2)
    for shard, table in zip(shards, tables, strict=True):
        pq.write_table(table, tmp_path / shard["file"])
    suite = dotime.open_suite(tmp_path)
    assert_engines_agree(suite)
    assert_values_match_arrays(suite)
    assert suite.query("SELECT max(time) FROM observations").item() == 18
