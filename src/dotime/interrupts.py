"""Ctrl-C as a prompt KeyboardInterrupt, whichever engine is at work.

The engines get in the way. DuckDB notices a signal only in some stages of a query, and then raises
a RuntimeError. Polars, once imported, has the system resume any wait that has no time limit.

Only the main thread hears Ctrl-C. It passes the news on by marking the work of its helper threads
as abandoned, and their waits then raise `Abandoned`.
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
    """Ends the work of a helper thread when nobody wants its result any more."""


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
    """Whether an error is Ctrl-C, as it is or as a library passed it on."""
    while error is not None:
        is_from_duckdb = type(error) is RuntimeError and str(error) == "Query interrupted"
        if is_from_duckdb or isinstance(error, KeyboardInterrupt):
            return True
        error = error.__cause__
    return False


@contextmanager
def plain_interrupts() -> Iterator[None]:
    """Raise KeyboardInterrupt in place of any error that stands for one."""
    try:
        yield
    except Exception as error:
        if is_interrupt(error):
            raise KeyboardInterrupt from None
        raise


def spare_imports() -> None:
    """For a command: from now on, Ctrl-C waits a moment for an import to end.

    Cut short, an import leaves its module broken. When pyarrow imports pandas, it also swallows
    the KeyboardInterrupt, and the command would go on.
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

    # Polars adds its own handler to the one that it finds, and a later one would replace both.
    is_free = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    is_main = threading.current_thread() is threading.main_thread()
    if is_free and is_main and "polars" not in sys.modules:
        signal.signal(signal.SIGINT, on_interrupt)


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def result_of(task: "Future[T]") -> T:
    """Like `task.result()`, but Ctrl-C ends the wait."""
    while not task.done():
        raise_if_abandoned()
        with suppress(TimeoutError):
            task.exception(POLL_SECONDS)
    return task.result()


def stoppable(work: Callable[[], T], stop: Callable[[], object]) -> T:
    """Do `work` on another thread, so that this one stays free to hear Ctrl-C and call `stop`."""
    if threading.current_thread() is not threading.main_thread():
        return work()  # only the main thread hears signals
    return _on_helper_thread(work, stop)


def abandonable(work: Callable[[], T]) -> T:
    """Do `work`, which may block for ever, on a thread that Ctrl-C can leave behind."""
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
            stop()  # again and again, since the work may have been between two statements
            time.sleep(POLL_SECONDS)


def start_deaf(start: Callable[[], T]) -> T:
    """Call `start`, whose new processes do not hear Ctrl-C, and should call `leave_to_parent`.

    A terminal sends it to them all, and each would print a traceback, even while it starts up.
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

    # It is left to finish, or there could be a process that nobody knows to end.
    return stoppable(start_with_signal_blocked, stop=lambda: None)


def leave_to_parent() -> None:
    """In a worker: do nothing on Ctrl-C, since the parent ends its workers."""
    # Neither ignored nor blocked, which the programs that a model starts would inherit.
    signal.signal(signal.SIGINT, lambda *_: None)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
