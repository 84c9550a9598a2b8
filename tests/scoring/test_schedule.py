"""No episode is shown with, or before, one of its unit whose answer it holds."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dotime


def one_step_suite(units, onsets, **more):
    x = np.random.default_rng(0).normal(size=(max(units) + 1, 20, 2))[units]
    driven = (np.arange(20) == np.array(onsets)[:, None])[..., None] & [True, False]
    return dotime.from_arrays(
        x_int=x, driven=driven, queries=driven[..., ::-1], episodes={"unit": units}, **more
    )


@pytest.fixture(scope="module")
def patients():
    """Units of any size, mixed up, with each one's days in no order."""
    rng = np.random.default_rng(0)
    units, onsets = rng.integers(9, size=70), rng.integers(2, 20, size=70)
    return one_step_suite(units, onsets), units, onsets


def logging_model(log, in_batches=True, fails_on=()):
    class Logs:
        def predict(self, problem):
            return self.answers([problem])[0]

        def answers(self, problems):
            ids = [problem.id for problem in problems]
            time.sleep(ids[0] % 3 / 1000)  # so that threads overtake each other
            with log.open("a") as file:
                file.write(json.dumps(ids) + "\n")
            return [None if id in fails_on else 0 for id in ids]

    if in_batches:
        Logs.predict_batch = Logs.answers
    return Logs()


def checked_calls(log, units, onsets):
    calls, latest = [json.loads(line) for line in log.read_text().splitlines()], {}
    for call in calls:
        assert len(set(units[call])) == len(call)
        for episode in call:
            assert onsets[episode] >= latest.get(units[episode], 0)
            latest[units[episode]] = onsets[episode]
    log.unlink()
    return calls


@pytest.mark.parametrize(
    ("way", "in_batches"),
    [("serial", True), ("serial", False), ("threads", True), ("threads", False), ("workers", True)],
)
def test_a_call_has_one_episode_of_a_unit_and_shorter_ones_come_first(
    patients, tmp_path, way, in_batches
):
    suite, units, onsets = patients
    with ThreadPoolExecutor(4) as threads:
        options = {"serial": {}, "threads": {"executor": threads}, "workers": {"workers": 2}}[way]
        model = logging_model(tmp_path / "log", in_batches)
        dotime.evaluate(model, suite.with_inputs(history=1), batch_size=4, **options)
    calls = checked_calls(tmp_path / "log", units, onsets)
    assert sorted(episode for call in calls for episode in call) == list(range(70))
    if way == "serial":
        assert max(map(len, calls)) == (4 if in_batches else 1)


def test_resuming_keeps_that_order_for_what_failed_and_what_is_asked_again(patients, tmp_path):
    suite, units, onsets = patients
    log, failing = tmp_path / "log", set(range(0, 70, 3))
    options = {"checkpoint": tmp_path / "run", "on_error": "record"}
    dotime.evaluate(logging_model(log, fails_on=failing), suite, **options)
    log.unlink()
    assert dotime.evaluate(logging_model(log), suite, **options).pooled["n_failed"] == 0
    asked = {episode for call in checked_calls(log, units, onsets) for episode in call}
    assert failing < asked < set(range(70))


def test_windows_of_one_length_come_in_the_order_of_their_clocks(tmp_path):
    starts, log = np.array([30, 10, 40, 20]), tmp_path / "log"
    suite = one_step_suite([0] * 4, [9] * 4, times=starts[:, None] + np.arange(20.0))
    dotime.evaluate(logging_model(log), suite)
    assert checked_calls(log, np.zeros(4), starts) == [[1], [3], [0], [2]]


def test_independent_episodes_fill_their_batches_in_order(demo, tmp_path):
    log = tmp_path / "log"
    dotime.evaluate(logging_model(log), demo[:10], batch_size=4)
    assert checked_calls(log, np.arange(10), np.zeros(10)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
