import numpy as np
import polars as pl
import pytest

import dotime
from dotime.importers import builder
from tests.importers.round_trip import assert_survives
from tests.support import assert_same_views

pytestmark = pytest.mark.usefixtures("cache")


def random_arrays(seed, arms=("x_obs", "x_int")):
    rng = np.random.default_rng(seed)
    shape = (7, 8, 4)
    given = {arm: rng.normal(size=shape) for arm in arms} | {"length": rng.integers(5, 9, 7) * 1.0}
    for arm in arms:
        given[arm][:, :4, 2:][rng.random((7, 4, 2)) < 0.2] = np.nan
    if "x_int" in arms:
        given["driven"] = np.zeros(shape, bool)
        given["driven"][:, 3:, :2] = rng.random((7, 5, 2)) < 0.5
        given["driven"][:, 4, 0] = given["driven"][0, 3:, :2] = True
        given["x_int"][:2, 3:, :2] = 1.5
    if seed % 2:
        given["times"] = rng.uniform(0.5, 1, shape[:2]).cumsum(axis=1)
    episodes = {"unit": rng.integers(0, 3, 7) * 1.0, "age": rng.normal(size=7), "secret": range(7)}
    labels = {"var_names": list("abcd"), "drivers": ["c"], "episodes": episodes, "static": ["age"]}
    return given | labels


def as_tables(given):
    def cells(mask):
        episode, step, var = np.nonzero(mask & (np.arange(8) < given["length"][:, None])[..., None])
        time = given["times"][episode, step] if "times" in given else step
        rows = {"episode": episode, "time": time, "var": np.array(given["var_names"])[var]}
        return pl.DataFrame(rows), (episode, step, var)

    rows, at = cells(np.ones((7, 8, 4), bool))
    arms = [
        rows.with_columns(value=given[f"x_{regime}"][at], regime=pl.lit(regime))
        for regime in ("obs", "int")
        if f"x_{regime}" in given
    ]
    driven = cells(given["driven"])[0] if "driven" in given else None
    return pl.concat(arms), driven, None, given["episodes"] | {"episode": range(7)}


@pytest.mark.slow
@pytest.mark.parametrize("arms", [("x_obs",), ("x_int",), ("x_obs", "x_int")])
@pytest.mark.parametrize("seed", range(4))
def test_arrays_give_what_their_tables_give_and_survive(tmp_path, monkeypatch, seed, arms):
    monkeypatch.setattr(builder, "BATCH_BYTES", 1200)  # two episodes a slab
    monkeypatch.setattr("dotime.format.writer.SHARD_EPISODES", 5)
    given = random_arrays(seed, arms)
    suite = dotime.from_arrays(**given)
    assert list(suite.source.stored.counts) == [5, 2]
    tables = dotime.from_frame(*as_tables(given), drivers=["c"], static=["age"])
    assert_same_views(suite, tables, ignore=("suite", "metadata"))
    assert set(next(iter(suite.problems())).static) == {"age"}
    assert_survives(suite, tmp_path)


class Tensor:
    """What dotime uses of torch's, which cannot be read directly when it has a gradient."""

    def __init__(self, array):
        self._array, self.shape = array, array.shape

    def __getitem__(self, at):
        return Tensor(self._array[at])

    def detach(self):
        return self

    def cpu(self):
        return self._array


@pytest.mark.slow
def test_masked_arrays_tensors_and_lists_read_alike_and_are_left_unchanged():
    given = random_arrays(1)
    before = given["driven"].copy()
    plain = {name: value for name, value in given.items() if isinstance(value, np.ndarray)}
    for wrap in (Tensor, np.ndarray.tolist, lambda a: np.ma.array(np.nan_to_num(a), mask=a != a)):
        wrapped = {name: wrap(array) for name, array in plain.items()}
        assert_same_views(dotime.from_arrays(**given | wrapped), dotime.from_arrays(**given))
    assert (given["driven"] == before).all()


def test_float32_stays_float32_and_dates_become_seconds():
    days = np.arange(3).astype("datetime64[D]")
    episode = dotime.from_arrays(np.ones((2, 3, 1), np.float32), times=days)[1]
    assert (episode.x_obs.dtype, episode.times.tolist()) == (np.float32, [0, 86400, 172800])


def test_queries_are_in_order_of_step_then_variable():
    given, asked = random_arrays(0), np.zeros((7, 8, 4), bool)
    asked[0, 3:5, 2:] = True
    rows = dotime.from_arrays(**given, queries=asked).query(
        "SELECT step, var FROM queries ORDER BY query"
    )
    assert rows.rows() == [(3, 2), (3, 3), (4, 2), (4, 3)]


def test_an_episode_and_a_plan_name_the_rows_and_make_the_unit():
    episodes = {"episode": [5.0, 5, 5, 5, 8, 8, 8], "plan": list("abcdabc")}
    suite = dotime.from_arrays(**random_arrays(0) | {"episodes": episodes, "static": ()})
    assert (suite[4].name, suite[4].facts.unit, suite[4].facts.variant) == ("8/a", "8", "a")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x_obs": None, "x_int": None}, "x_obs, x_int or both"),
        ({"driven": None}, "x_int needs driven"),
        ({"x_int": None}, "give runs under an intervention as x_int"),
        ({"x_obs": np.zeros((7, 8))}, r"needs the shape \(episodes"),
        ({"x_obs": [[[1]], [[1], [2]]]}, "pad the episodes"),
        ({"x_obs": np.full((7, 8, 4), "1")}, "expected real numbers"),
        ({"x_obs": np.full((7, 8, 4), np.nan)}, "episode 0: has no value in its .obs. arm"),
        ({"driven": np.ones((7, 4, 8))}, "driven has the shape"),
        ({"driven": np.full((7, 8, 4), 2.5)}, "must be true or false"),
        ({"driven": np.zeros((7, 8, 4))}, "no episode has a driven cell"),
        ({"driven": np.ones((7, 8, 4))}, "a driven cell has no value"),
        ({"queries": np.ones((7, 8, 4))}, "past the episode's length"),
        *(({"length": [8] * 6 + [n]}, "episode 6: length must") for n in (0, 9, 5.5, np.nan)),
        ({"times": np.zeros(8)}, "strictly increasing"),
        ({"var_names": list("aabc")}, "4 different names"),
        ({"drivers": [4]}, "no variable '4'"),
        ({"episodes": {"age": [1, 2]}}, "2 rows for 7 episodes"),
        ({"episodes": {"age": range(7), "episode": 1}}, "repeats an episode"),
        ({"episodes": {"age": range(7), "plan": 1}}, "needs an episode column"),
        ({"episodes": None}, "no table has the column 'age'"),
    ],
)
def test_slips_are_refused(change, message):
    with pytest.raises(dotime.DotimeError, match=message):
        dotime.from_arrays(**random_arrays(0) | change)


def test_a_drug_that_only_another_plan_gives_is_not_asked_for_by_default():
    driven = np.zeros((3, 4, 3), bool)
    driven[[0, 1, 2], 2, [0, 1, 0]] = True
    x_int = np.random.default_rng(0).normal(size=driven.shape)
    episodes = {"episode": list("aab"), "plan": [1, 2, 1]}
    suite = dotime.from_arrays(x_int=x_int, driven=driven, episodes=episodes)
    assert [episode.query_target.tolist() for episode in suite] == [[2], [2], [1, 2]]
