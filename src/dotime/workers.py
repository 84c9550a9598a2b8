"""Spread work over threads, over our own pool of processes, or over a user's executor."""

import os
import pickle
import sys
import threading
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

from dotime.errors import UsageError, wrong_kind
from dotime.interrupts import ignore_ctrl_c, result_of, start_with_ctrl_c_blocked, watch

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

T = TypeVar("T")
R = TypeVar("R")
Mapper = Callable[[Iterable[Any], int], Iterator[Any]]

_sent_at_start: dict[str, bytes] = {}  # in a worker of our own pool: the pickled work
# Each worker keeps the latest job's function, and a lock for calling it, under the job's key.
_loaded: dict[str, tuple[Callable[[Any], Any], threading.Lock]] = {}
_loading = threading.Lock()
# Setting one of these stops the threads of one `look_ahead`.
_looking_ahead: set[threading.Event] = set()


def usable_cores() -> int:
    """Count the cores that this process may use. A cluster's job may get only some of them."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def look_ahead(
    work: Callable[[T], R], items: Iterable[T], *, threads: int, ahead: int
) -> Generator[R, None, None]:
    """Yield results in order, like `map`, while threads work on at most `ahead` later items."""
    abandoned = threading.Event()
    pool = ThreadPoolExecutor(threads, initializer=watch, initargs=(abandoned,))
    _looking_ahead.add(abandoned)
    try:
        yield from _in_order(lambda item: pool.submit(work, item), items, ahead)
    finally:
        abandoned.set()
        _looking_ahead.discard(abandoned)
        pool.shutdown(cancel_futures=True)


def _abandon_all() -> None:
    for abandoned in _looking_ahead.copy():
        abandoned.set()


# Python waits for a pool's threads before it calls the functions of `atexit`, so a stalled read in
# an unfinished iterator would keep the program alive. Only this hook runs earlier.
threading._register_atexit(_abandon_all)  # type: ignore[attr-defined]


def _in_order(submit: Callable[[T], "Future[R]"], items: Iterable[T], ahead: int) -> Iterator[R]:
    tasks = map(submit, items)
    started = deque(islice(tasks, ahead))
    while started:
        started.extend(islice(tasks, 1))
        yield result_of(started.popleft())


@contextmanager
def mapping(work: Callable[[Any], Any], workers: int, executor: Any, what: str) -> Iterator[Mapper]:
    """Yield a function `(items, ahead)` that maps `work` over items, starting `ahead` of them
    early.

    With one worker and no executor, the work runs in this process.
    """
    if workers == 1 and executor is None:
        yield lambda items, _: map(work, items)
        return
    with submitting(work, workers, executor, what) as submit:
        yield partial(_in_order, submit)


@contextmanager
def submitting(
    work: Callable[[T], R], workers: int, executor: Any, what: str
) -> Iterator[Callable[[T], "Future[R]"]]:
    """Yield a function that starts `work` on an item: on `executor`, or on `workers` processes.

    A process unpickles `work` once. Tasks that are unfinished when the block ends are dropped.
    `what` names the user's part of the work, for the error if it cannot be pickled.
    """
    key = uuid.uuid4().hex
    if executor is None:
        from multiprocessing import Pipe

        # Unlike the standard pool, it needs no `if __name__ == "__main__"` and works in a notebook.
        from loky import ProcessPoolExecutor

        pickled = _pickled(work, what)
        # Nothing is ever sent. The system closes our end when this process dies, which the workers
        # notice. They cannot watch `getppid` instead, because on Windows it never changes.
        workers_end, our_end = Pipe(duplex=False)
        start = (workers_end, key, pickled)
        pool = ProcessPoolExecutor(workers, initializer=_start_worker, initargs=start)

        def submit_to_pool(item: T) -> "Future[R]":
            # The pool starts its workers when it is given a task.
            task: Future[R] = start_with_ctrl_c_blocked(
                partial(pool.submit, _run_task, key, None, item)
            )
            return task

        try:
            yield submit_to_pool
        finally:
            pool.shutdown(kill_workers=True)
            workers_end.close()
            our_end.close()
        return

    if workers > 1:
        raise UsageError("give workers or an executor, but not both")
    if hasattr(executor, "get_executor"):  # a Dask client
        executor = executor.get_executor(pure=False)
    if not hasattr(executor, "submit"):
        raise wrong_kind("executor", "a concurrent.futures executor or a Dask client", executor)
    if not isinstance(executor, ThreadPoolExecutor):
        work = partial(_run_task, key, _pickled(work, what))
    unfinished: set[Future[R]] = set()

    def submit(item: T) -> "Future[R]":
        task: Future[R] = executor.submit(work, item)
        unfinished.add(task)
        task.add_done_callback(unfinished.discard)
        return task

    try:
        yield submit
    finally:
        for task in unfinished.copy():
            task.cancel()


def _start_worker(parent: "Connection", key: str, pickled: bytes) -> None:
    def end_with_parent() -> None:
        with suppress(EOFError, OSError):
            parent.recv_bytes()
        os._exit(1)  # a killed run would otherwise leave its workers, and their models, behind

    ignore_ctrl_c()
    threading.Thread(target=end_with_parent, daemon=True).start()
    sys.stdout = sys.stderr  # the parent's stdout may be carrying results
    _sent_at_start[key] = pickled


def _pickled(work: object, what: str) -> bytes:
    import cloudpickle  # for lambdas, and for what a notebook defines

    try:
        pickled: bytes = cloudpickle.dumps(work)
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(f"{what} cannot be sent to other processes: {error}") from error
    return pickled


def _run_task(key: str, pickled: bytes | None, item: Any) -> Any:
    """Run one task in a worker. The worker's threads share one copy of the work.

    They call it in turn, because a model that keeps state during a call would otherwise mix up
    two episodes.
    """
    with _loading:
        if key not in _loaded:
            _loaded.clear()  # free the previous model before the next one is loaded
            _loaded[key] = pickle.loads(pickled or _sent_at_start[key]), threading.Lock()
        work, turn = _loaded[key]
    with turn:
        return work(item)
