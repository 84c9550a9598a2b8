"""A run's finished episodes, as JSON lines after a header that says what the run was."""

import json
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dotime.errors import DataError, UsageError
from dotime.files import atomic_file
from dotime.scoring.runner import Outcome

FORMAT = "dotime checkpoint 1"
MIN_RERUN = 16  # episodes
RERUN_SHARE = 0.02


@contextmanager
def open_checkpoint(
    path: Path, run: dict[str, Any], rerun: Callable[[list[int]], Iterable[Outcome]]
) -> Iterator[tuple[list[Outcome], Callable[[Outcome], None]]]:
    """Yield the episodes answered so far, and a function that adds an outcome.

    Nothing tells whether a model was edited, so `rerun` must give a sample of the answers again.
    Failed episodes are left out, since the cause may have been mended.
    """
    header = {"format": FORMAT, **run}
    if not path.exists() or not path.stat().st_size:
        with atomic_file(path) as draft:
            draft.write_text(json.dumps(header) + "\n")
    with path.open("r+b") as file:
        _check_header(path, file.readline(1 << 20), header)
        outcomes, end = [], file.tell()
        for number, line in enumerate(file, 2):
            if line.endswith(b"\n"):  # a kill can tear the last line
                outcomes.append(_parse(path, number, line))
                end += len(line)
        outcomes = [outcome for outcome in outcomes if "error" not in outcome]
        _check_answers(path, outcomes, rerun)
        file.truncate(end)
    with path.open("ab", buffering=0) as log:

        def add(outcome: Outcome) -> None:
            log.write(json.dumps(outcome).encode() + b"\n")

        yield outcomes, add


def _check_header(path: Path, line: bytes, expected: dict[str, Any]) -> None:
    try:
        found = json.loads(line)
    except ValueError:
        found = None
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        raise UsageError(f"{path} exists and is not a checkpoint; choose another path")
    for key, value in expected.items():
        if found.get(key) != value:
            raise UsageError(
                f"{path} is the checkpoint of another run: its {key} is {found.get(key)!r}, "
                f"not {value!r}; delete it or choose another path"
            )


def _check_answers(
    path: Path, outcomes: list[Outcome], rerun: Callable[[list[int]], Iterable[Outcome]]
) -> None:
    answered = {o["episode"]: o["prediction"] for o in outcomes if o["prediction"]}
    size = min(max(MIN_RERUN, int(RERUN_SHARE * len(answered))), len(answered))
    for outcome in rerun(sorted(random.Random(0).sample(sorted(answered), size))):
        # Not exactly equal, since a GPU adds numbers in no fixed order.
        earlier = answered[outcome["episode"]]
        if not np.allclose(outcome["prediction"], earlier, rtol=1e-5, atol=0, equal_nan=True):
            raise UsageError(
                f"{path} is the checkpoint of another run: its model gave other predictions for "
                f"episode {outcome['episode']}; delete it or choose another path"
            )


def _parse(path: Path, number: int, line: bytes) -> Outcome:
    try:
        outcome: Outcome = json.loads(line)
        if Outcome.__required_keys__ <= outcome.keys():
            return outcome
    except (ValueError, AttributeError):
        pass
    raise DataError(f"{path}: line {number} is damaged; delete that line, or the checkpoint")
