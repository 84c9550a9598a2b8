"""This module orders a model's calls so that one episode cannot reveal another's answer.

For example, a patient's history up to day 9 contains the value that another episode asks for on day
8. So a call gets at most one episode of each unit, and an episode is asked only after those of its
unit with shorter histories are answered. This holds in one process and across workers.
"""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from itertools import islice, pairwise
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from dotime.core.ragged import Array, Ragged
from dotime.errors import DotimeError, ModelError, first_few
from dotime.interrupts import POLL_SECONDS
from dotime.scoring.histories import history_ends
from dotime.scoring.predictions import EpisodePrediction
from dotime.scoring.runner import Calls, Runner
from dotime.store.index import Columns, history_rows
from dotime.workers import submitting

Predict = Callable[[Array], Generator[EpisodePrediction, None, None]]

TASKS = 128  # enough to balance the load, and to lose little work if the run is killed
MAX_TASK_EPISODES = 256
# An executor does not report its size, so a small number of units is divided as if it had this many
# workers.
EXECUTOR_WORKERS = 8
EXECUTOR_TASKS = 1024  # the most tasks submitted at once


class Schedule:
    """The order of the calls for some episodes.

    Neighbouring units form a block, which is asked in rounds. A round is one call, with the next
    episode of each of the block's units. Blocks share no unit, so they can run in parallel.
    """

    def __init__(self, index: Columns, ids: Array, batch_size: int, workers: int = 1) -> None:
        units, turns = _turns(index.take(ids))
        if turns.any():  # a few units with many episodes each must still keep every worker busy
            batch_size = min(batch_size, -(-(units.max() + 1) // workers))
        order = np.lexsort([units, turns, units // batch_size])
        self._ids, self._units, self._turns = ids[order], units[order], turns[order]
        is_new_block = np.diff(self._units // batch_size, prepend=-1, append=-1) != 0
        is_new_turn = np.diff(self._turns, prepend=-1, append=-1) != 0
        self._block_bounds = np.flatnonzero(is_new_block)
        self._call_bounds = np.flatnonzero(is_new_block | is_new_turn)

    def calls(self, start: int = 0, end: int | None = None) -> Calls:
        """Return the calls between two positions in the schedule, in order."""
        end = len(self._ids) if end is None else end
        first, last = self._call_bounds.searchsorted([start, end])
        sizes = np.diff(self._call_bounds[first : last + 1])
        return Calls(self._ids[start:end].tolist(), sizes.tolist())

    def chains(self) -> Iterator[Iterator[Calls]]:
        """Yield chains of tasks for workers. The tasks of one chain must run one after another."""
        size = min(max(len(self._ids) // TASKS, 1), MAX_TASK_EPISODES)
        for start, end in _stretches(self._block_bounds, 0, len(self._ids), size):
            yield (self.calls(*task) for task in _stretches(self._call_bounds, start, end, size))

    def before(self, ids: Array) -> Array:
        """Return the episodes that must be answered before any of these is asked."""
        is_given = np.isin(self._ids, ids)
        last_turn = np.zeros(len(self._ids), np.int64)  # of each unit
        np.maximum.at(last_turn, self._units[is_given], self._turns[is_given])
        earlier: Array = self._ids[self._turns < last_turn[self._units]]
        return earlier


def _turns(rows: Columns) -> tuple[Array, Array]:
    """Return each episode's unit number, and its position in that unit's order of calls."""
    units = rows.arrow("unit").dictionary_encode().indices.to_numpy().astype(np.int64)
    counts = np.bincount(units)
    turns = np.zeros(len(units), np.int64)
    if len(counts) < len(units):
        n_history = history_rows(rows)
        # Among equal histories, ask earlier queries first, since later doses can reveal answers
        # too.
        last_query = np.zeros(len(units), np.int64)
        np.maximum.at(last_query, rows.query_step.rows, rows.query_step.values)
        order = np.lexsort([last_query, n_history, history_ends(rows, n_history), units])
        turns[order] = Ragged(order, counts).places
    return units, turns


def _stretches(bounds: Array, start: int, end: int, size: int) -> Iterator[tuple[int, int]]:
    """Cut the range from `start` to `end` at some of `bounds`, into parts of about `size`."""
    cuts = [start]
    while cuts[-1] < end:
        cuts.append(int(bounds[bounds.searchsorted(min(cuts[-1] + size, end))]))
    return pairwise(cuts)


@contextmanager
def predicting(runner: Runner, batch_size: int, workers: int, executor: Any) -> Iterator[Predict]:
    """Yield a function from episode ids to predictions, in the order in which they finish."""
    if workers == 1 and executor is None:
        yield lambda ids: runner.predict(Schedule(runner.index, ids, batch_size).calls())
        return
    n_workers = workers if executor is None else EXECUTOR_WORKERS
    # Submit only enough tasks to keep the workers busy, so that they read neighbouring shards.
    n_tasks = 4 * workers if executor is None else EXECUTOR_TASKS
    with submitting(partial(_run_task, runner), workers, executor, "the model") as submit:
        yield lambda ids: _run_on_workers(
            Schedule(runner.index, ids, batch_size, n_workers), submit, n_tasks
        )


def _run_task(runner: Runner, calls: Calls) -> list[EpisodePrediction]:
    return list(runner.predict(calls))


def _run_on_workers(
    schedule: Schedule, submit: Callable[[Calls], "Future[Any]"], n_tasks: int
) -> Generator[EpisodePrediction, None, None]:
    chains = schedule.chains()
    running: dict[Future[Any], tuple[Calls, Iterator[Calls]]] = {}
    finished: SimpleQueue[Future[Any]] = SimpleQueue()

    def start_next(chain: Iterator[Calls]) -> None:
        calls = next(chain, None)
        if calls:
            task = submit(calls)
            running[task] = calls, chain
            task.add_done_callback(finished.put)

    while True:
        for chain in islice(chains, n_tasks - len(running)):
            start_next(chain)
        if not running:
            return
        try:
            # Without a timeout, Ctrl-C could not interrupt this wait.
            task = finished.get(timeout=POLL_SECONDS)
        except Empty:
            continue
        calls, chain = running.pop(task)
        yield from _result(task, calls)
        start_next(chain)


def _result(task: "Future[list[EpisodePrediction]]", calls: Calls) -> list[EpisodePrediction]:
    error = task.exception()
    if error and not isinstance(error, DotimeError | KeyboardInterrupt):
        raise ModelError(
            f"a worker died or failed ({type(error).__name__}: {error}); "
            f"it may have been on episode {first_few(calls.ids)}"
        ) from error
    return task.result()
