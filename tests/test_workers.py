"""Workers of our own pool and of a Dask cluster."""

import signal

import pytest

from tests.support import run_python

pytestmark = pytest.mark.slow


def test_workers_end_with_their_parent_where_getppid_never_changes():
    """That is so on Windows. The workers hold our pipes, so this returns once they are gone."""
    code = """
        import os, time
        from dotime.workers import submitting

        def work(_, parent=os.getpid()):
            os.getppid = lambda: parent
            os.kill(parent, 9)
            time.sleep(60)
            os.write(1, b"still running")
            os._exit(0)

        with submitting(work, 2, None, "the work") as submit:
            submit(0).result()
    """
    assert run_python(code, status=-signal.SIGKILL) == ""


def test_the_threads_of_a_dask_worker_load_a_model_once_and_do_not_mix_its_state(tmp_path):
    code = """
        import sys, time, dotime
        from distributed import Client, LocalCluster

        class Model:
            def __init__(self, log):
                self.log = log

            def __setstate__(self, state):
                self.__dict__ = state
                with open(self.log, "a") as log:
                    log.write("loaded ")
                time.sleep(0.2)

            def predict(self, problem):
                self.fitted = problem.id
                time.sleep(0.005)
                return self.fitted

        suite = dotime.load_benchmark("demo")[:64]
        loopback = dict(host="127.0.0.1", dashboard_address="127.0.0.1:0")
        with LocalCluster(n_workers=1, threads_per_worker=4, **loopback) as cluster:
            with Client(cluster) as client:
                results = dotime.evaluate(Model(sys.argv[1]), suite, executor=client)
        print(results.queries["prediction"].to_list() == list(range(64)))
    """
    assert run_python(code, tmp_path / "log") == "True\n"
    assert (tmp_path / "log").read_text() == "loaded "
