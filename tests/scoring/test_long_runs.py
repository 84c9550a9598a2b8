import functools
import multiprocessing
import os
import pickle
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from polars.testing import assert_frame_equal

import dotime
from tests.support import run_python


@pytest.fixture
def model():
    """Defined in a function, which the standard pickle cannot send."""

    def wobble(problem):
        return problem.history[:, -1].std() + problem.id % 3

    return wobble


def assert_identical(results, expected):
    assert_frame_equal(results.queries, expected.queries, check_exact=True)
    assert (results.run, results.pooled) == (expected.run, expected.pooled)


@pytest.mark.slow
def test_workers_and_executors_give_the_serial_result(demo, model):
    expected = dotime.evaluate(model, demo)
    assert_identical(dotime.evaluate(model, demo, workers=2), expected)
    spawn = multiprocessing.get_context("spawn")
    for executor in (ThreadPoolExecutor(3), ProcessPoolExecutor(2, spawn)):
        with executor:
            assert_identical(dotime.evaluate(model, demo, executor=executor), expected)


@pytest.mark.slow
def test_a_dask_cluster_gives_the_serial_result():
    code = """
        import os, dotime
        from distributed import Client, LocalCluster

        def model(problem):
            return problem.history[:, -1].std() + problem.id % 3

        demo = dotime.load_benchmark("demo")
        loopback = dict(host="127.0.0.1", dashboard_address="127.0.0.1:0")
        with LocalCluster(n_workers=2, **loopback) as cluster, Client(cluster) as client:
            remote = dotime.evaluate(model, demo, executor=client.get_executor())
            pids = dotime.evaluate(lambda _: os.getpid(), demo, executor=client)
        local = dotime.evaluate(model, demo)
        print(remote.queries.equals(local.queries), remote.pooled == local.pooled)
        print(os.getpid() in pids.queries["prediction"].to_list())
    """
    assert run_python(code) == "True True\nFalse\n"


@pytest.mark.slow
def test_tasks_carry_references_not_arrays(benchmark_folder):
    sizes = []

    class Weighing(ProcessPoolExecutor):
        def submit(self, *task):
            sizes.append(len(pickle.dumps(task)))
            return super().submit(*task)

    with Weighing(1, multiprocessing.get_context("spawn")) as executor:
        dotime.evaluate("Mean", benchmark_folder, executor=executor)
    assert len(sizes) == 4
    assert max(sizes) < 2000  # one of these episodes has 2,304 bytes of values


@pytest.mark.slow
def test_a_workers_failure_is_a_clear_error(demo):
    with pytest.raises(dotime.ModelError, match="episode 7: ZeroDivisionError"):
        dotime.evaluate(lambda problem: 1 / (problem.id - 7), demo[:20], workers=2)
    with pytest.raises(dotime.ModelError, match="a worker died"):
        dotime.evaluate(lambda _: os._exit(1), demo[:2], workers=2)


@pytest.mark.slow
def test_workers_end_with_a_killed_run():
    """They hold the pipes, so this returns only once they are gone."""
    code = """
        import os, time, dotime
        def model(problem, parent=os.getpid()):
            os.kill(parent, 9)
            time.sleep(600)
        dotime.evaluate(model, "demo", workers=2)
    """
    assert run_python(code, status=-signal.SIGKILL) == ""


@pytest.mark.slow
def test_a_killed_run_resumes_where_it_stopped(demo, tmp_path):
    code = """
        import os, sys, dotime
        calls = []
        def model(problem):
            if problem.id == int(sys.argv[2]):
                os.kill(os.getpid(), 9)
            calls.append(problem.id)
            return problem.history[:, -1].std()
        dotime.evaluate(model, "demo", checkpoint=sys.argv[1]).save(sys.argv[1] + ".parquet")
        print(len(calls), set(range(119, 200)) <= set(calls))
    """
    run_python(code, checkpoint := tmp_path / "run", 120, status=-signal.SIGKILL)
    os.truncate(checkpoint, checkpoint.stat().st_size - 10)  # a torn last line
    n_calls, did_the_rest = run_python(code, checkpoint, -1).split()
    assert (16 + 81 <= int(n_calls) <= 32 + 81, did_the_rest) == (True, "True")
    assert 16 <= int(run_python(code, checkpoint, -1).split()[0]) <= 32
    expected = dotime.evaluate(lambda problem: problem.history[:, -1].std(), demo, name="model")
    assert_identical(dotime.Results.load(tmp_path / "run.parquet"), expected)


class Constant:
    def __init__(self, value):
        self.value, self.calls = value, 0

    def predict(self, problem):
        self.calls += 1
        return self.value


class Configured:
    def __init__(self, **settings):
        self._settings = settings

    def predict(self, problem):
        return self._settings["value"]


def wrapping(model):
    return lambda problem: model.predict(problem)


def scaled(problem, by):
    return by


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Constant(1), Constant(2)),
        (Configured(value=np.int64(1)), Configured(value=np.int64(2))),
        (wrapping(Constant(1)), wrapping(Constant(2))),
        ("Mean", "AR1"),
        (lambda _: 1, lambda _: 2),
        (functools.partial(scaled, by=1), functools.partial(scaled, by=2)),
    ],
)
def test_a_checkpoint_refuses_another_model(demo, tmp_path, first, second):
    for _ in range(2):
        dotime.evaluate(first, demo[:3], checkpoint=tmp_path / "run")
    with pytest.raises(dotime.UsageError, match="another run: its model"):
        dotime.evaluate(second, demo[:3], checkpoint=tmp_path / "run")


def test_a_checkpoint_refuses_other_data_and_settings_and_spares_other_files(demo, tmp_path):
    run = functools.partial(dotime.evaluate, "Mean", checkpoint=tmp_path / "run")
    run(demo[:3])
    before = (tmp_path / "run").read_bytes()
    for cause, suite, options in (
        ("fingerprint", demo[:3].save(tmp_path / "s"), {}),
        ("selection", demo[:4], {}),
        ("observed_future", demo[:3], {"observed_future": True}),
        ("protocol", demo[:3], {"protocol": "published"}),
    ):
        with pytest.raises(dotime.UsageError, match=f"another run: its {cause}"):
            run(suite, **options)
    assert (tmp_path / "run").read_bytes() == before
    (tmp_path / "run").write_text("my notes")
    with pytest.raises(dotime.UsageError, match="is not a checkpoint"):
        run(demo[:3])
    assert (tmp_path / "run").read_text() == "my notes"


OFFSET = 0


class Edited:
    rows = 1

    def summarise(self, recent):
        return recent.mean(axis=0)

    def predict(self, problem):
        return self.summarise(problem.history[-self.rows :, problem.query_target]) + OFFSET


@pytest.mark.parametrize(
    "edit",
    [
        lambda patch: patch.setattr(Edited, "rows", 9),
        lambda patch: patch.setattr(Edited, "summarise", lambda _, recent: -recent[0]),
        lambda patch: patch.setitem(globals(), "OFFSET", 0.01),
    ],
)
def test_a_checkpoint_never_gives_an_edited_model_its_old_score(demo, tmp_path, monkeypatch, edit):
    dotime.evaluate(Edited(), demo, checkpoint=tmp_path / "run")
    edit(monkeypatch)
    with pytest.raises(dotime.UsageError, match="its model gave other predictions"):
        dotime.evaluate(Edited(), demo, checkpoint=tmp_path / "run")


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_rounding_in_an_answer_near_zero_does_not_cost_the_checkpoint(demo, tmp_path, scale):
    def run(noise):
        def band(problem):
            return {0.1: -scale, 0.5: scale * (1e-3 + noise), 0.9: scale}

        return dotime.evaluate(band, demo[:20], checkpoint=tmp_path / "run")

    assert run(0).pooled == run(1e-7).pooled
    with pytest.raises(dotime.UsageError, match="its model gave other predictions"):
        run(1e-3)


def test_a_mended_failure_does_not_stay_in_a_checkpoint(demo, tmp_path):
    run = functools.partial(
        dotime.evaluate, suite=demo, checkpoint=tmp_path / "run", on_error="record"
    )
    assert run(lambda problem: 0 / (problem.id - 7)).pooled["n_failed"] == 1
    assert run(lambda problem: 0).pooled["n_failed"] == 0


@pytest.mark.slow
def test_no_flipped_bit_in_a_checkpoint_changes_a_score(demo, tmp_path):
    def band(problem):
        middle = problem.history[-1, problem.query_target]
        return {0.1: middle - 1, 0.5: middle, 0.9: middle + 1}

    path, rng = tmp_path / "run", np.random.default_rng(0)
    run = functools.partial(dotime.evaluate, band, demo[:50], both_arms=True, checkpoint=path)
    expected, content = run().queries, path.read_bytes()
    header_end = content.index(b"\n")
    places = [*rng.integers(len(content), size=95), 3, 40, header_end, header_end + 1, -1]
    for place in places:
        damaged = bytearray(content)
        damaged[place] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        assert_frame_equal(run().queries, expected, check_exact=True)


@pytest.mark.parametrize("worst", [76, 77, 78])
def test_a_model_that_was_mended_where_it_was_worst_is_another_model(demo, tmp_path, worst):
    run = functools.partial(dotime.evaluate, suite=demo, checkpoint=tmp_path / "run")
    run(lambda problem: 1e4 * (problem.id == worst))
    with pytest.raises(dotime.UsageError, match=f"other predictions for episode {worst}"):
        run(lambda problem: 0)


@pytest.mark.parametrize("on_error", ["raise", "record"])
def test_a_failure_on_resuming_is_no_reason_to_delete_the_checkpoint(demo, tmp_path, on_error):
    run = functools.partial(
        dotime.evaluate, suite=demo[:9], checkpoint=tmp_path / "run", on_error=on_error
    )
    run(lambda problem: 0)
    before = (tmp_path / "run").read_bytes()
    with pytest.raises(dotime.ModelError, match="ZeroDivisionError") as raised:
        run(lambda problem: 0 / (problem.id - 7))
    assert "delete" not in str(raised.value).replace(str(tmp_path), "")
    assert (tmp_path / "run").read_bytes() == before


def test_a_recorded_run_resumes_past_a_failure_that_passes(demo, tmp_path):
    run = functools.partial(
        dotime.evaluate, suite=demo[:9], checkpoint=tmp_path / "run", on_error="record"
    )
    expected, first_answer = run(lambda problem: 0), [None]
    assert_identical(run(lambda problem: first_answer.pop() if first_answer else 0), expected)


def test_a_checkpoint_refuses_other_inputs(demo, tmp_path):
    run = functools.partial(dotime.evaluate, "Zero", checkpoint=tmp_path / "run")
    run(demo[:3])
    for name, value in (("history", 5), ("graph", False)):
        with pytest.raises(dotime.UsageError, match=f"another run: its {name}"):
            run(demo[:3].with_inputs(**{name: value}))


def test_ctrl_c_in_a_worker_is_not_a_failure(demo):
    def interrupted(problem):
        raise KeyboardInterrupt

    with ThreadPoolExecutor(1) as executor, pytest.raises(KeyboardInterrupt):
        dotime.evaluate(interrupted, demo[:3], on_error="record", executor=executor)
