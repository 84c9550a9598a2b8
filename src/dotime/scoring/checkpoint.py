"""A run's finished episodes, as JSON lines after a header that says what the run was."""

import json
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dotime.errors import DataError, ModelError, UsageError
from dotime.files import atomic_file
from dotime.scoring.predictions import EpisodePrediction, Predictions

FORMAT = "dotime checkpoint 2"
MIN_RERUN = 16  # episodes
RERUN_SHARE = 0.02
ROUNDING = 1e-5  # the share by which a float32 network's answers may differ

Rerun = Callable[[list[int]], Iterable[EpisodePrediction]]


@contextmanager
def open_checkpoint(
    path: Path, run: dict[str, Any], predictions: Predictions, rerun: Rerun
) -> Iterator[Callable[[EpisodePrediction], None]]:
    """Add the episodes answered so far to `predictions`, and yield a function that keeps one more.

    Nothing tells whether a model was edited, so `rerun` must give a sample of the answers again.
    Failed episodes are not kept, since the cause may be mended.
    """
    header = {"format": FORMAT, **run}
    if not path.exists() or not path.stat().st_size:
        with atomic_file(path) as draft:
            draft.write_text(json.dumps(header) + "\n")
    with path.open("r+b") as file:
        _check_header(path, file.readline(1 << 20), header)
        answered, end = [], file.tell()
        for number, line in enumerate(file, 2):
            if line.endswith(b"\n"):  # a kill can tear the last line
                found = _restore(path, number, line, predictions)
                answered += [found.episode] * bool(np.size(found.values))  # type: ignore[arg-type]
                end += len(line)
        _check_answers(path, sorted(set(answered)), predictions, rerun)
        file.truncate(end)
    with path.open("ab", buffering=0) as log:

        def keep(found: EpisodePrediction) -> None:
            if found.error is None:
                log.write(json.dumps(found._asdict(), default=np.ndarray.tolist).encode() + b"\n")

        yield keep


def _check_header(path: Path, line: bytes, expected: dict[str, Any]) -> None:
    try:
        found = json.loads(line)
    except ValueError:
        found = None
    if not isinstance(found, dict) or not str(found.get("format")).startswith("dotime checkpoint"):
        raise UsageError(f"{path} exists and is not a checkpoint; choose another path")
    if found["format"] != FORMAT:
        raise UsageError(
            f"{path} is the checkpoint of another release of dotime; "
            "finish the run with that release, or delete it or choose another path"
        )
    for key, value in expected.items():
        if found.get(key) != value:
            raise _of_another_run(path, f"its {key} is {found.get(key)!r}, not {value!r}")


def _check_answers(path: Path, answered: list[int], kept: Predictions, rerun: Rerun) -> None:
    size = min(max(MIN_RERUN, int(RERUN_SHARE * len(answered))), len(answered))
    typical = np.nanmedian(abs(kept.values)) if answered else 0

    def agree(now: Any, earlier: Any) -> bool:
        # Rounding varies with the batch and the device, and does not shrink for an answer near 0.
        return now is not None and np.allclose(now, earlier, ROUNDING, ROUNDING * typical)

    for found in rerun(sorted(random.Random(0).sample(answered, size))):
        _, own = kept.place(found.episode)
        same = found.levels == kept.levels and agree(found.values, kept.values[:, own])
        if not same or not (
            kept.obs_values is None or agree(found.obs_values, kept.obs_values[own])
        ):
            cause = f"its model gave other predictions for episode {found.episode}"
            raise _of_another_run(path, cause)


def _of_another_run(path: Path, cause: str) -> UsageError:
    return UsageError(
        f"{path} is the checkpoint of another run: {cause}; delete it or choose another path"
    )


def _restore(path: Path, number: int, line: bytes, predictions: Predictions) -> EpisodePrediction:
    try:
        found = EpisodePrediction(**json.loads(line))
        values = np.array(found.values, np.float64)
        found = found._replace(levels=tuple(found.levels), values=values)
        position, own = predictions.place(found.episode)
        fits = values.shape[1:] == (own.stop - own.start,) and np.isfinite(values).all()
        if fits and predictions.episodes[position] == found.episode:
            predictions.add(found)
            return found
    except (ValueError, TypeError, IndexError, AttributeError, ModelError):
        pass
    raise DataError(f"{path}: line {number} is damaged; delete that line, or the checkpoint")
