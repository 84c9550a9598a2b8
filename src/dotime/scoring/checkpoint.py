"""A run's finished episodes, as JSON lines after a header that says what the run was."""

import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from dotime.errors import DataError, UsageError
from dotime.release.publish import atomic_file
from dotime.scoring.job import Outcome
from dotime.store.cache import digest

FORMAT = "dotime checkpoint 1"


@contextmanager
def open_checkpoint(
    path: Path, run: dict[str, Any]
) -> Iterator[tuple[list[Outcome], Callable[[Outcome], None]]]:
    """Yield the outcomes so far, and a function that adds one."""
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


def _parse(path: Path, number: int, line: bytes) -> Outcome:
    try:
        outcome: Outcome = json.loads(line)
        if Outcome.__required_keys__ <= outcome.keys():
            return outcome
    except (ValueError, AttributeError):
        pass
    raise DataError(f"{path}: line {number} is damaged; delete that line, or the checkpoint")


def identity(model: Any) -> str:
    """What tells two models apart: the name and the plain parameters, though not the weights."""
    if isinstance(model, partial):
        return f"{identity(model.func)} with {_plain([*model.args, model.keywords])}"
    if inspect.ismethod(model):
        return f"{identity(model.__self__)}.{model.__name__}"
    if inspect.isfunction(model):
        closed = inspect.getclosurevars(model).nonlocals.values()
        # Not the lists that it closes over, which tend to be logs that grow.
        numbers = [value for value in closed if isinstance(value, int | float | str)]
        name, code = model.__qualname__, model.__code__
        if model.__name__ == "<lambda>":
            name += digest(code.co_code, code.co_names, _plain(code.co_consts))[:8]
        return f"{name}{_plain([*(model.__defaults__ or ()), *numbers])}"
    names = inspect.signature(type(model).__init__).parameters
    settings = {name: getattr(model, name) for name in names if hasattr(model, name)}
    return f"{type(model).__qualname__}{_plain(settings)}"


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return value if isinstance(value, int | float | str | None) else type(value).__name__
