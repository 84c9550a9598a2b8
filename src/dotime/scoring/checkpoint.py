"""A run's finished episodes, as JSON lines after a header that says what the run was."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dotime.errors import DataError, UsageError
from dotime.files import atomic_file
from dotime.scoring.job import Outcome

FORMAT = "dotime checkpoint 1"
SAMPLE = 8  # episodes


@contextmanager
def open_checkpoint(
    path: Path, run: dict[str, Any], state: str, rerun: Callable[[list[int]], Iterable[Outcome]]
) -> Iterator[tuple[list[Outcome], Callable[[Outcome], None]]]:
    """Yield the outcomes so far, and a function that adds one.

    `state` is the model's digest. If that has changed, `rerun` must show that its answers have not.
    """
    header = {"format": FORMAT, **run}
    if not path.exists() or not path.stat().st_size:
        with atomic_file(path) as draft:
            draft.write_text(json.dumps({**header, "state": state}) + "\n")
    with path.open("r+b") as file:
        found = _check_header(path, file.readline(1 << 20), header)
        outcomes, end = [], file.tell()
        for number, line in enumerate(file, 2):
            if line.endswith(b"\n"):  # a kill can tear the last line
                outcomes.append(_parse(path, number, line))
                end += len(line)
        if found.get("state") != state:
            _check_answers(path, outcomes, rerun)
        file.truncate(end)
    with path.open("ab", buffering=0) as log:

        def add(outcome: Outcome) -> None:
            log.write(json.dumps(outcome).encode() + b"\n")

        yield outcomes, add


def _check_header(path: Path, line: bytes, expected: dict[str, Any]) -> dict[str, Any]:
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
    return found


def _check_answers(
    path: Path, outcomes: list[Outcome], rerun: Callable[[list[int]], Iterable[Outcome]]
) -> None:
    answered = [outcome for outcome in outcomes if "error" not in outcome and outcome["prediction"]]
    sample = {outcome["episode"]: outcome for outcome in answered[:: len(answered) // SAMPLE + 1]}
    for outcome in rerun(sorted(sample)):
        if json.dumps(outcome) != json.dumps(sample[outcome["episode"]]):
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
