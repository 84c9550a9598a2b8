"""Spreading a job over an executor. A task carries the model, a path and episode ids."""

import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from typing import Any

from dotime.errors import DotimeError, ModelError, UsageError, first_few
from dotime.scoring.runner import Job, Outcome

Runner = Callable[[Sequence[int]], Generator[Outcome, None, None]]

TASKS = 128  # enough to balance the load, and to lose little to a kill
MAX_TASK_EPISODES = 256


@contextmanager
def runner(job: Job, workers: int, executor: Any) -> Iterator[Runner]:
    """Yield a function from episode ids to their outcomes, in the order in which they finish."""
    if workers < 1 or (workers > 1 and executor is not None):
        raise UsageError("give workers of 1 or more, or an executor, but not both")
    if hasattr(executor, "get_executor"):  # a Dask client
        executor = executor.get_executor(pure=False)
    if workers == 1:
        yield job.run if executor is None else partial(_spread, job, executor, cancel_rest=True)
        return
    # Unlike the standard pool, it needs no `if __name__ == "__main__"` and works in a notebook.
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(os.getpid(),))
    try:
        # Shutting down drops the other tasks, and trips over any that were cancelled.
        yield partial(_spread, job, pool, cancel_rest=False)
    finally:
        pool.shutdown(kill_workers=True)


def _start_worker(parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)  # a killed run would otherwise leave its workers, and their models, behind

    threading.Thread(target=end_with_parent, daemon=True).start()
    sys.stdout = sys.stderr  # the parent's may be carrying results


def _spread(
    job: Job, executor: Executor, ids: Sequence[int], *, cancel_rest: bool
) -> Generator[Outcome, None, None]:
    parcel = job if isinstance(executor, ThreadPoolExecutor) else _packed(job)
    size = min(max(len(ids) // TASKS, 1), MAX_TASK_EPISODES)
    chunks = (ids[start : start + size] for start in range(0, len(ids), size))
    tasks = {executor.submit(_run_task, parcel, chunk): chunk for chunk in chunks}
    try:
        for task in as_completed(tasks):
            if (error := task.exception()) and not isinstance(error, DotimeError):
                raise ModelError(
                    f"a worker died or failed ({type(error).__name__}: {error}); "
                    f"it may have been on episode {first_few(tasks[task])}"
                ) from error
            yield from task.result()
    finally:
        for task in tasks if cancel_rest else ():
            task.cancel()


def _packed(job: Job) -> bytes:
    import cloudpickle  # for lambdas, and models defined in a notebook

    try:
        packed: bytes = cloudpickle.dumps(job)
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(f"the model cannot be sent to other processes: {error}") from error
    return packed


def _run_task(parcel: Job | bytes, ids: Sequence[int]) -> list[Outcome]:
    job: Job = pickle.loads(parcel) if isinstance(parcel, bytes) else parcel
    return list(job.run(ids))
