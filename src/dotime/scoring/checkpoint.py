"""This module saves a run's finished episodes in a checkpoint, so that the run can resume.

The file has a JSON header that describes the run, and then a line for each episode. Each line
starts with a checksum of the header and of the line's JSON. A line that was cut short or damaged
fails its checksum and is skipped, so its episode is asked again.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from dotime.core.ragged import Array, Floats
from dotime.errors import DataError, ModelError, UsageError
from dotime.files import atomic_file
from dotime.scoring.predictions import EpisodePrediction, Predictions
from dotime.scoring.schedule import Predict, Schedule
from dotime.store.index import Columns

FORMAT = "dotime checkpoint 4"
MAX_HEADER_BYTES = 1 << 20
# On resuming, a sample of the episodes is asked again, and so are those with the largest errors.
MIN_SAMPLE = 16
SAMPLE_SHARE = 0.02
N_WORST = 8  # on each measure, such as the raw and the scaled error
ROUNDING = 1e-5  # the relative tolerance, since a float32 network's answers vary slightly


class Checkpoint:
    """A checkpoint file. Failed episodes are not saved, so that they are retried on resuming."""

    def __init__(self, path: Path, run: dict[str, Any]) -> None:
        self._path, self._run = path, {"format": FORMAT, **run}
        self._header = json.dumps(self._run).encode() + b"\n"
        self._seed = xxh3_64_intdigest(self._header)
        if not path.exists() or not path.stat().st_size:
            with atomic_file(path) as draft:
                draft.write_bytes(self._header)

    def restore(self, predictions: Predictions) -> None:
        """Add the episodes that were answered so far."""
        with self._path.open("rb") as file:
            header, lines_start = file.readline(MAX_HEADER_BYTES), file.tell()
            # A line with the right checksum shows that the header is this run's, but damaged.
            is_ours = header == self._header or any(map(self._content, islice(file, 2)))
            if not is_ours:
                raise self._mismatch_error(header)
            file.seek(lines_start)
            for content in filter(None, map(self._content, file)):
                found = EpisodePrediction(**json.loads(content))
                values = np.array(found.values, np.float64)
                predictions.add(found._replace(levels=tuple(found.levels), values=values))

    @contextmanager
    def appending(self) -> Iterator[None]:
        with self._path.open("a+b", buffering=0) as self._file:
            self._file.seek(-1, 2)
            if self._file.read(1) != b"\n":  # the process was killed in the middle of a line
                self._file.write(b"\n")
            yield

    def keep(self, found: EpisodePrediction) -> None:
        if found.error is None:
            content = json.dumps(found._asdict(), default=np.ndarray.tolist).encode()
            self._file.write(b"%s %s\n" % (self._checksum(content), content))

    def _checksum(self, content: bytes) -> bytes:
        return xxh3_64_hexdigest(content, self._seed).encode()

    def _content(self, line: bytes) -> bytes | None:
        """Return a line's JSON, or None if the line is damaged or belongs to another run."""
        checksum, _, content = line.rstrip(b"\n").partition(b" ")
        return content if checksum == self._checksum(content) else None

    def _mismatch_error(self, header: bytes) -> Exception:
        """Return an error that says why the file is not this run's checkpoint."""
        path = self._path
        try:
            found = json.loads(header)
        except ValueError:
            found = None
        stated_format = found.get("format") if isinstance(found, dict) else None
        if not str(stated_format).startswith("dotime checkpoint"):
            return UsageError(f"{path} exists and is not a checkpoint; choose another path")
        if stated_format != FORMAT:
            return UsageError(
                f"{path} is the checkpoint of another release of dotime; "
                "finish the run with that release, or delete it or choose another path"
            )
        for key, value in self._run.items():
            if found.get(key) != value:
                return _of_another_run(path, f"its {key} is {found.get(key)!r}, not {value!r}")
        return DataError(f"{path}: its first line is damaged; delete it or choose another path")


def confirm_answers(
    path: Path, index: Columns, kept: Predictions, predict: Predict, priorities: list[Floats]
) -> list[EpisodePrediction]:
    """Ask some saved episodes again, and raise if the model now answers differently.

    This is the only way to notice that the model was edited. Each array in `priorities` has a
    number for each query, such as its error, or NaN. The episodes with the largest are asked.

    The schedule may require unfinished episodes to be asked first. Their answers are returned.
    """
    ids = _to_confirm(kept, priorities)
    if not len(ids):
        return []
    earlier = Schedule(index, kept.episodes, batch_size=1).before(ids)
    unfinished = np.intersect1d(earlier, kept.episodes[~kept.is_done])
    typical = float(np.nanmedian(abs(kept.values)))
    new, failed = [], []

    def compare(found: EpisodePrediction) -> None:
        if not _is_as_kept(found, kept, typical):
            cause = f"its model gave other predictions for episode {found.episode}"
            raise _of_another_run(path, cause)

    for found in predict(np.union1d(ids, unfinished)):
        if not kept.is_done[kept.place(found.episode)[0]]:
            new.append(found)
        elif found.error is not None:
            failed.append(found.episode)
        else:
            compare(found)
    # A failure may be temporary, such as a lack of memory, so retry once. If it persists, the saved
    # answer cannot be confirmed.
    for found in predict(np.array(sorted(failed), np.int64)):
        if found.error is not None:
            raise ModelError(
                f"the model failed on episode {found.episode}, which it answered before: "
                f"{found.error}. {path} is unchanged; fix the cause, and then resume"
            )
        compare(found)
    return new


def _to_confirm(kept: Predictions, priorities: list[Floats]) -> Array:
    """Choose a sample of the answered episodes, and those highest in each of `priorities`."""
    answered = kept.episodes[kept.is_done & (kept.n_queries > 0)]
    size = min(max(MIN_SAMPLE, int(SAMPLE_SHARE * len(answered))), len(answered))
    chosen = [np.random.default_rng(0).choice(answered, size, replace=False)]
    for sizes in priorities:
        largest = np.zeros(kept.episodes[-1] + 1)  # by id
        np.fmax.at(largest, kept.episodes.repeat(kept.n_queries), sizes)
        chosen.append(answered[np.argsort(-largest[answered], kind="stable")[:N_WORST]])
    return np.unique(np.concatenate(chosen))


def _is_as_kept(found: EpisodePrediction, kept: Predictions, typical: float) -> bool:
    def agree(now: Any, earlier: Array) -> bool:
        # Rounding varies with the batch and the device, and does not shrink for an answer near 0.
        return np.allclose(now, earlier, rtol=ROUNDING, atol=ROUNDING * typical)

    _, own = kept.place(found.episode)
    if found.levels != kept.levels or not agree(found.values, kept.values[:, own]):
        return False
    return kept.obs_values is None or agree(found.obs_values, kept.obs_values[own])


def _of_another_run(path: Path, cause: str) -> UsageError:
    return UsageError(
        f"{path} is the checkpoint of another run: {cause}; delete it or choose another path"
    )
