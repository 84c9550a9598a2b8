"""Spreading a run over an executor, in tasks of a few episode ids."""

import os
import pickle
import sys
import threading
import time
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from typing import Any

from dotime.core.numbers import whole_number
from dotime.errors import DotimeError, ModelError, UsageError, first_few
from dotime.scoring.predictions import EpisodePrediction
from dotime.scoring.runner import Runner

Predict = Callable[[Sequence[int]], Generator[EpisodePrediction, None, None]]

TASKS = 128  # enough to balance the load, and to lose little to a kill
MAX_TASK_EPISODES = 256

_sent_at_start: dict[str, bytes] = {}  # in a worker of our own pool: the pickled runner
_loaded = threading.local()  # in any worker: the last run's key and runner


@contextmanager
def predicting(runner: Runner, workers: int, executor: Any) -> Iterator[Predict]:
    """Yield a function from episode ids to predictions, in the order in which they finish."""
    if whole_number("workers", workers, 1) > 1 and executor is not None:
        raise UsageError("give workers or an executor, but not both")
    if hasattr(executor, "get_executor"):  # a Dask client
        executor = executor.get_executor(pure=False)
    key, spread = uuid.uuid4().hex, partial(_spread, runner.batch_size)
    if isinstance(executor, ThreadPoolExecutor):
        yield partial(spread, executor, lambda ids: list(runner.predict(ids)), cancel_rest=True)
    elif executor is not None:
        task = partial(_run_task, key, _pickled(runner))
        yield partial(spread, executor, task, cancel_rest=True)
    elif workers == 1:
        yield runner.predict
    else:
        # Unlike the standard pool, it needs no `if __name__ == "__main__"` and works in a notebook.
        from loky import ProcessPoolExecutor

        start = (os.getpid(), key, _pickled(runner))
        pool = ProcessPoolExecutor(workers, initializer=_start_worker, initargs=start)
        try:
            # Shutting down drops the other tasks, and trips over any that were cancelled.
            yield partial(spread, pool, partial(_run_task, key, None), cancel_rest=False)
        finally:
            pool.shutdown(kill_workers=True)


def _start_worker(parent: int, key: str, pickled: bytes) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)  # a killed run would otherwise leave its workers, and their models, behind

    threading.Thread(target=end_with_parent, daemon=True).start()
    sys.stdout = sys.stderr  # the parent's may be carrying results
    _sent_at_start[key] = pickled


def _spread(
    batch_size: int,
    executor: Executor,
    work: Callable[[Sequence[int]], list[EpisodePrediction]],
    ids: Sequence[int],
    *,
    cancel_rest: bool,
) -> Generator[EpisodePrediction, None, None]:
    # Whole batches, so that a model is given the same ones as in a serial run.
    size = max(min(len(ids) // TASKS, MAX_TASK_EPISODES) // batch_size, 1) * batch_size
    parts = (ids[start : start + size] for start in range(0, len(ids), size))
    tasks = {executor.submit(work, part): part for part in parts}
    try:
        for task in as_completed(tasks):
            part = tasks.pop(task)  # or every result would stay in memory
            if (error := task.exception()) and not isinstance(error, DotimeError):
                raise ModelError(
                    f"a worker died or failed ({type(error).__name__}: {error}); "
                    f"it may have been on episode {first_few(part)}"
                ) from error
            yield from task.result()
    finally:
        for task in tasks if cancel_rest else ():
            task.cancel()


def _pickled(runner: Runner) -> bytes:
    import cloudpickle  # for lambdas, and models defined in a notebook

    try:
        pickled: bytes = cloudpickle.dumps(runner)
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(f"the model cannot be sent to other processes: {error}") from error
    return pickled


def _run_task(key: str, pickled: bytes | None, ids: Sequence[int]) -> list[EpisodePrediction]:
    if getattr(_loaded, "key", None) != key:
        _loaded.runner = pickle.loads(pickled or _sent_at_start[key])
        _loaded.key = key
    return list(_loaded.runner.predict(ids))
