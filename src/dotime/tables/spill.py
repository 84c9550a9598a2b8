"""Helps to process more rows than fit in memory, one piece at a time."""

import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from dotime.files import reporting_full_disk

Item = TypeVar("Item")


class Spill:
    """Stores values under keys in an unnamed temporary file, so a kill leaves nothing behind."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        self._places: dict[Any, list[int]] = {}
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._places)

    def add(self, key: Any, value: Any) -> None:
        self._places.setdefault(key, []).append(self._file.seek(0, os.SEEK_END))
        with reporting_full_disk(f"a temporary file in {tempfile.gettempdir()} (TMPDIR)"):
            pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()

    def read(self, key: Any) -> list[Any]:
        values = []
        with self._lock:
            for start in self._places.get(key, ()):
                self._file.seek(start)
                values.append(pickle.load(self._file))
        return values


class LazySequence(Sequence[Item]):
    """A sequence that makes each item on request, and keeps only the latest one in memory."""

    def __init__(self, make: Callable[[int], Item], count: int) -> None:
        self._make, self._count = lru_cache(maxsize=1)(make), count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: Any) -> Any:
        return self._make(range(self._count)[number])
