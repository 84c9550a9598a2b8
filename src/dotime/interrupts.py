"""Make Ctrl-C raise KeyboardInterrupt promptly, even while DuckDB or Polars is working.

DuckDB notices a signal only in some stages of a query, and then raises a RuntimeError. Importing
Polars makes the operating system resume any interrupted wait that has no time limit.

Only the main thread receives Ctrl-C. It then marks the work of its helper threads as abandoned, and
their waits raise `Abandoned`.
"""

import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")

POLL_SECONDS = 0.05
IMPORT_SECONDS = 3  # the longest that Ctrl-C waits for an import

_this_thread = threading.local()


class Abandoned(BaseException):
    """Raised in a helper thread to stop it when its result is no longer wanted."""


def watch(abandoned: threading.Event) -> None:
    """Make the waits of this thread raise `Abandoned` once the event is set."""
    _this_thread.abandoned = abandoned


def abandonment() -> threading.Event:
    """Return the event that this thread watches, or else one that is never set."""
    return getattr(_this_thread, "abandoned", None) or threading.Event()


def raise_if_abandoned() -> None:
    if abandonment().is_set():
        raise Abandoned


def is_interrupt(error: BaseException | None) -> bool:
    """Return whether an error is a KeyboardInterrupt, or a library's wrapper around one."""
    while error is not None:
        is_from_duckdb = type(error) is RuntimeError and str(error) == "Query interrupted"
        if is_from_duckdb or isinstance(error, KeyboardInterrupt):
            return True
        error = error.__cause__
    return False


@contextmanager
def plain_interrupts() -> Iterator[None]:
    """Turn any error that was caused by Ctrl-C into a plain KeyboardInterrupt."""
    try:
        yield
    except Exception as error:
        if is_interrupt(error):
            raise KeyboardInterrupt from None
        raise


def defer_ctrl_c_during_imports() -> None:
    """Make Ctrl-C wait briefly for a running import to finish. The command line calls this.

    An interrupted import leaves its module broken. When pyarrow imports pandas, it also swallows
    the KeyboardInterrupt, so the command would keep running.
    """
    deadline = math.inf

    def on_interrupt(_: int, frame: FrameType | None) -> None:
        nonlocal deadline
        deadline = min(deadline, time.monotonic() + IMPORT_SECONDS)
        if not _is_importing(frame) or time.monotonic() > deadline:
            raise KeyboardInterrupt
        again = threading.Timer(POLL_SECONDS, signal.raise_signal, [signal.SIGINT])
        again.daemon = True
        again.start()

    # Polars chains its handler to the existing one. Installing ours later would replace both.
    is_free = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    is_main = threading.current_thread() is threading.main_thread()
    if is_free and is_main and "polars" not in sys.modules:
        signal.signal(signal.SIGINT, on_interrupt)


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def result_of(task: "Future[T]") -> T:
    """Wait for a task's result, like `task.result()`, but let Ctrl-C end the wait."""
    while not task.done():
        raise_if_abandoned()
        with suppress(TimeoutError):
            task.exception(POLL_SECONDS)
    return task.result()


def stoppable(work: Callable[[], T], stop: Callable[[], object]) -> T:
    """Run `work` on another thread, so that this one can receive Ctrl-C and call `stop`."""
    if threading.current_thread() is not threading.main_thread():
        return work()  # only the main thread receives signals
    return _on_helper_thread(work, stop)


def abandonable(work: Callable[[], T]) -> T:
    """Run `work`, which may block for ever, on a daemon thread that Ctrl-C does not wait for."""
    raise_if_abandoned()
    return _on_helper_thread(work, stop=None)


def _on_helper_thread(work: Callable[[], T], stop: Callable[[], object] | None) -> T:
    from concurrent.futures import Future  # slow to import, for `dotime --help`

    task: Future[T] = Future()
    abandoned = threading.Event()

    def run() -> None:
        watch(abandoned)
        if task.set_running_or_notify_cancel():
            try:
                task.set_result(work())
            except BaseException as error:
                task.set_exception(error)

    try:
        threading.Thread(target=run, daemon=True).start()
        return result_of(task)
    finally:
        abandoned.set()
        task.cancel()
        while stop and not task.done():
            stop()  # Repeated, since a call that falls between two statements has no effect.
            time.sleep(POLL_SECONDS)


def start_with_ctrl_c_blocked(start: Callable[[], T]) -> T:
    """Call `start` so that the processes it creates begin with Ctrl-C blocked.

    A terminal sends Ctrl-C to every process, and each would print a traceback, even during
    start-up. The new processes should call `ignore_ctrl_c`.
    """
    if not hasattr(signal, "pthread_sigmask"):
        return start()
    from multiprocessing import resource_tracker

    def start_with_signal_blocked() -> T:
        resource_tracker.ensure_running()  # first, since starting it unblocks the signal
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            return start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    # Let it finish even after Ctrl-C, or it could leave a process that is never stopped.
    return stoppable(start_with_signal_blocked, stop=lambda: None)


def ignore_ctrl_c() -> None:
    """Make a worker process do nothing on Ctrl-C, since the parent stops its workers."""
    # Use a handler, because a program that a model starts would inherit an ignored or blocked
    # signal.
    signal.signal(signal.SIGINT, lambda *_: None)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
