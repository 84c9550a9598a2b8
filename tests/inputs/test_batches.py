import multiprocessing
import sys
from dataclasses import replace

import numpy as np
import pytest

import dotime
from dotime import collate
from tests.support import random_suite


def make(part, dtype=np.float32, **more):
    rng = np.random.default_rng(part)
    x_obs = rng.normal(size=(6, 12, 3)).astype(dtype)
    driven = (np.arange(12)[:, None] >= rng.integers(4, 9, (6, 1, 1))) & [True, False, False]
    return {
        "x_obs": x_obs,
        "x_int": x_obs + driven.any(axis=2, keepdims=True),
        "driven": driven,
        "var_names": ["A", "U", "Y"],
        "targets": ["Y"],
        "hidden": ["U"],
        "edges": [("U", "A", 0), ("A", "Y", 1)],
        "episodes": {"age": rng.random(6), "site": list("aabbcc")},
        "static": ["age", "site"],
    } | more


def assert_same_batch(found, expected):
    np.testing.assert_equal(found, expected)
    for key, value in expected.items():
        assert getattr(found[key], "dtype", None) == getattr(value, "dtype", None), key


@pytest.mark.parametrize("observed_future", [False, True])
@pytest.mark.parametrize(
    "changes",
    [{}, {"dtype": np.float64}, {"x_obs": None}, {"length": [12, 9, 10, 11, 12, 10]}],
    ids=str,
)
def test_a_simulators_arrays_give_the_batch_of_their_suite(changes, observed_future):
    arguments = make(0, times=np.arange(12) ** 1.5, **changes)
    suite = dotime.from_arrays(**arguments)
    expected = next(suite.batches(6, observed_future=observed_future))
    assert_same_batch(collate(arguments, observed_future), expected)
    unnumbered = (replace(episode, id=None) for episode in suite)
    assert_same_batch(collate(unnumbered, observed_future), expected)


def test_several_parts_make_one_batch_that_shares_no_memory_with_them():
    parts = [make(part, np.float64) for part in range(2)]
    batch = collate(parts)
    assert batch["id"].tolist() == list(range(12))
    np.testing.assert_array_equal(batch["x_obs"][6:], collate(parts[1])["x_obs"])
    assert not np.shares_memory(collate(parts[0])["x_int"], parts[0]["x_int"])


def test_bad_arrays_are_refused_as_from_arrays_refuses_them(demo):
    with pytest.raises(dotime.DataError, match="episode 0"):
        collate(make(0, times=-np.arange(12)))
    with pytest.raises(dotime.UsageError, match="x_obz"):
        collate(make(0, x_obz=1))
    for items in ([], [demo[0], next(demo.problems())], [make(0), demo[0]]):
        with pytest.raises(dotime.UsageError, match="collate"):
            collate(items)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_collates_and_writes_no_file(demo):
    dotime.evaluate("Mean", demo)  # so that the engines' threads exist at the fork
    expected = collate(make(0))

    def work():
        def refuse_writing(event, arguments):
            is_written = event == "open" and set(str(arguments[1])) & set("wax+")
            assert not is_written, arguments
            assert event != "os.mkdir", arguments

        sys.addaudithook(refuse_writing)
        assert_same_batch(collate(make(0)), expected)

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def float_types(batch):
    arrays = [*batch.values(), *batch["static"].values()]
    return {one.dtype for one in arrays if isinstance(one, np.ndarray) and one.dtype.kind == "f"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_all_floats_of_a_batch_have_one_type(dtype):
    suite = dotime.from_arrays(**make(0, dtype, times=np.arange(12) / 7))
    for batch in (next(suite.batches(6)), collate(suite.problems())):
        assert float_types(batch) == {np.dtype(dtype)}
    assert len(float_types(next(random_suite(1)[0].batches(25)))) == 1


@pytest.mark.parametrize(
    ("start", "step", "origin"),
    [(0.3, 0.1, 0), (1935, 1, 0), (1.7e9, 1, 1.7e9), (1.7e9, 86400 * 30, 1.7e9), (5e3, 1e-3, 5e3)],
)
def test_a_clock_counts_from_its_start_where_float32_needs_that(start, step, origin):
    times = start + step * np.arange(12)
    arguments = make(0, times=times, length=[12, 10] * 3)
    found = collate(arguments)["times"]
    np.testing.assert_array_equal(found[0], (times - origin).astype(np.float32))
    assert found[1, 10:].tolist() == [0, 0]
    np.testing.assert_array_equal(collate(make(0, np.float64, times=times))["times"][0], times)
