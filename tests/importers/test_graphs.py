"""Graphs that are declared with `edges`, for a whole suite or for each episode."""

import numpy as np
import pytest

import dotime
from tests.importers.test_builder import pair, rows

pytestmark = pytest.mark.usefixtures("cache")


def graphs(seed=0):
    flags = np.random.default_rng(seed).random((4, 2, 3, 3)) < 0.4
    flags[:, 0] &= ~np.eye(3, dtype=bool)
    flags[2] = False
    return flags


def as_lists(flags):
    return [sorted(np.argwhere(own)[:, [1, 2, 0]].tolist()) for own in flags]


def shown(suite):
    return [problem.graph and problem.graph["edges"] for problem in suite.problems()]


def test_a_declared_graph_reaches_models_without_a_structure():
    suite = dotime.from_arrays(**pair(), edges=[("A", "Y", 1)], hidden=["U"])
    graph = {"columns": ["A", "U", "Y"], "latent": [], "hidden": [1], "edges": [[0, 2, 1]]}
    assert [problem.graph for problem in suite.problems()] == [graph] * 4
    assert shown(suite.with_inputs(graph=False)) == [None] * 4
    assert shown(dotime.from_arrays(**pair(), edges=[])) == [[]] * 4
    assert shown(dotime.from_arrays(**pair())) == [None] * 4


@pytest.mark.parametrize("form", [np.asarray, np.float32, np.ndarray.tolist, list])
def test_each_episode_may_have_its_own_graph(form, monkeypatch):
    monkeypatch.setattr("dotime.format.writer.SHARD_EPISODES", 3)
    assert shown(dotime.from_arrays(**pair(), edges=form(graphs()))) == as_lists(graphs())


def test_an_array_of_triples_is_still_one_graph():
    assert shown(dotime.from_arrays(**pair(), edges=np.array([[0, 2, 1]]))) == [[[0, 2, 1]]] * 4


@pytest.mark.slow
def test_graphs_survive_a_build_and_an_export(tmp_path):
    def make(part):
        arrays = pair()
        arms = {arm: arrays[arm] + part for arm in ("x_obs", "x_int")}
        return arrays | arms | {"edges": graphs(part), "episodes": {"metadata": '{"a": 1}'}}

    built = dotime.build(make, 2, tmp_path / "built")
    expected = as_lists(graphs(0)) + as_lists(graphs(1))
    back = dotime.convert(dotime.export(built, tmp_path / "tidy"), out=tmp_path / "back")
    assert shown(built) == shown(back) == expected
    stored = built.query("SELECT src, dst, lag FROM edges WHERE episode = 5 ORDER BY ALL")
    assert list(map(list, stored.rows())) == expected[5]
    assert dotime.validate(built).ok


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        (graphs()[:, 0], r"needs \(episodes, lags from 0, source, target\)"),
        (graphs()[0, 0], r"has the shape \(3, 3\)"),
        (graphs()[:3], r"which is \(4, lags, 3, 3\)"),
        (graphs()[:, :0], "has the shape"),
        (graphs() * 0.5, "episode 0: edges must be true or false"),
        (np.ones((4, 1, 3, 3)), "episode 0: .*only at a lag above 0"),
    ],
)
def test_a_faulty_array_of_graphs_is_refused(edges, message):
    with pytest.raises(dotime.DotimeError, match=message):
        rows(**pair(), edges=edges)


def test_tables_have_no_order_for_an_array_of_graphs():
    table = {"episode": 0, "time": [0, 1, 2], "a": [1, 3, 2], "b": 2, "c": [0, 0, 1]}
    with pytest.raises(dotime.UsageError, match="column metadata"):
        dotime.from_frame(table, edges=graphs())
