import dataclasses
import pickle

import numpy as np
import polars as pl
import pytest

import dotime
from tests.support import random_suite, row, run_python, suite_of, write_release


def test_indexing_and_slicing_keep_episode_ids(demo):
    part = demo[10:20][::-2]
    assert [episode.id for episode in part] == [19, 17, 15, 13, 11]
    assert (part[-1].id, part[np.int64(1)].scm_id, demo[-1].id) == (11, 17, 199)
    assert (
        part.query("SELECT episode FROM episodes")["episode"].sort().to_list() == [*part.ids][::-1]
    )
    assert repr(part) == "BenchmarkSuite(demo@1.0.0, 5 of 200 episodes, float32)"
    with pytest.raises(IndexError, match="outside a suite of 5"):
        part[5]


def test_where_takes_polars_or_sql(demo):
    expected = [episode.id for episode in demo[::-1] if episode.metadata["tier"] == 3]
    assert demo[::-1].where(pl.col("tier") == 3).ids == expected
    assert demo[::-1].where("tier = ? -- the hardest", [3]).ids == expected
    assert len(demo.where("tier = 3").where("tier = 2")) == 0
    with pytest.raises(dotime.UsageError, match="teir"):
        demo.where(pl.col("teir") == 3)


def test_take_goes_from_a_query_back_to_arrays(demo):
    cells = demo.query("FROM observations WHERE episode IN (4, 150) ORDER BY episode DESC")
    assert demo[3:].take(cells).ids == demo.take(cells["episode"]).ids == [150, 4]
    other = pl.DataFrame({"suite": ["other"], "episode": [9]})
    assert demo.take(pl.concat([cells.select(other.columns), other])).ids == [150, 4]
    with pytest.raises(dotime.UsageError, match="belong to the suite other"):
        demo.take(other)
    with pytest.raises(dotime.UsageError, match="not a mask"):
        demo.take([True, False])
    with pytest.raises(KeyError, match="has no episode 2, -1"):
        demo[3:].take([2, 3, -1])


def test_structures_partition_a_suite():
    suite, episodes = random_suite(0)
    groups = dict(suite.by_structure())
    assert list(groups) == ["_all", "a", "b"]
    assert sum(map(len, groups.values())) == len(suite)
    assert list(suite.filter("a")) == [episode for episode in episodes if episode.structure == "a"]
    with pytest.warns(UserWarning, match="unknown structure 'absent'"):
        assert len(suite.filter("absent")) == 0


def test_samples_are_seeded(demo):
    assert demo.sample(20, seed=1).ids == demo.sample(20, seed=1).ids != demo.sample(20, seed=2).ids
    assert len(set(demo[50:].sample(150).ids) & set(range(50, 200))) == 150
    with pytest.raises(dotime.UsageError, match="cannot sample 201 of 200"):
        demo.sample(201)


@pytest.mark.parametrize("seed", range(5))
def test_a_split_never_divides_a_unit(tmp_path, seed):
    rows = [row(i, metadata={"query_time_idx": [7], "latent_row": i % 10}) for i in range(40)]
    train, test = dotime.open_suite(write_release(tmp_path, rows)).split(0.8, seed=seed)
    assert (len(train), len(test)) == (32, 8)
    assert not {episode % 10 for episode in train.ids} & {episode % 10 for episode in test.ids}


def test_arrays_are_the_callers_own(demo):
    episode = demo[0]
    episode.x_obs[:] = episode.y_true[:] = episode.query_target[:] = 0
    episode.metadata["graph"]["edges"].clear()
    assert not episode.x_obs.any()
    assert demo[0].x_obs.all()
    assert demo[0].metadata["graph"]["edges"]
    assert dataclasses.replace(demo[0], structure="mine").x_int.shape == (60, 3)
    assert pickle.loads(pickle.dumps(demo[5])) == demo[5] != demo[6]


@pytest.mark.slow
def test_batches_are_padded_and_masked():
    suite, episodes = random_suite(1)
    batches = list(suite.batches(10, shuffle=True, seed=3, observed_future=True))
    ids = np.concatenate([batch["id"] for batch in batches]).tolist()
    assert ids != sorted(ids) == list(range(25))
    assert len(list(suite.batches(10, drop_last=True))) == 2
    for batch in batches:
        for slot, number in enumerate(batch["id"]):
            episode, one = episodes[number], suite.take([number])
            length, n_vars = episode.x_obs.shape
            stored = np.nan_to_num(episode.x_obs)
            np.testing.assert_array_equal(batch["x_obs"][slot, :length, :n_vars], stored)
            values = one.scan().drop_nulls("value").collect()
            for regime in ("obs", "int"):
                assert batch[f"{regime}_mask"][slot].sum() == len(values.filter(regime=regime))
            driven = one.scan("interventions").collect()["value"]
            assert batch["driven"][slot].sum() == len(driven)
            assert batch["driven_value"][slot].sum() == pytest.approx(driven.sum(), abs=1e-5)
            answers = one.scan("queries").collect()["y_true"]
            assert batch["query_mask"][slot].sum() == answers.count()


def test_episodes_made_by_hand_get_their_rows_from_the_whole_suite(demo):
    def bare(episode, step):
        y_true = np.array([0.5])  # which confirms nothing
        return dataclasses.replace(episode, metadata={}, query_time=np.array([step]), y_true=y_true)

    suite = suite_of([bare(demo[0], 1.0), bare(demo[1], 30.0)])
    assert [episode.query_time_idx.item() for episode in suite] == [1, 30]
    with pytest.raises(dotime.DataError, match=r"episode 1: .*outside the trajectory"):
        suite_of([bare(demo[0], 30.0), bare(demo[1], 99.0)])


def test_a_suite_pickles_as_a_small_reference(demo):
    part = demo.filter("mediator")
    assert len(pickle.dumps(part)) < 700
    assert list(pickle.loads(pickle.dumps(part))) == list(part)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_build_and_read_arrays_after_the_parent_used_both_engines(tmp_path, cache, method):
    script = tmp_path / "main.py"
    script.write_text(f"""
import multiprocessing, polars as pl, dotime

def work(suite):
    train, _ = suite.filter("mediator").split(0.5)
    batch = next(train.batches(4))
    return float(batch["x_int"].sum()), suite[-1].intervention.window, len(suite.where("tier = 1"))

if __name__ == "__main__":
    suite = dotime.load_benchmark("demo").where(pl.col("effect") > 0)
    suite.scan().group_by("var").len().collect()
    connection = dotime.connect(suite)
    with multiprocessing.get_context({method!r}).Pool(2) as pool:
        print(pool.map(work, [suite] * 4) == [work(suite)] * 4)
""")
    code = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    assert run_python(code, script) == "True\n"


def test_filter_explains_a_misspelt_structure_and_a_condition(demo):
    with pytest.warns(UserWarning, match="did you mean back_door") as caught:
        assert not demo.filter("backdoor")
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match=r"use where\(\)"):
        demo.filter("tier > 1")
    with pytest.raises(dotime.UsageError, match=r"not Expr; .* use where\(\)"):
        demo.filter(pl.col("tier") > 1)
