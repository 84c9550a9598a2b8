"""Derived files: made from suites when first needed, kept in the cache, and disposable."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dotime.files import atomic_file, one_at_a_time, scratch

DERIVED = ".derived"
DECODING_VERSION = 2  # raise it whenever the contents of a derived file change


def writable_derived(root: Path, name: str) -> Path:
    """In the cache, or in the scratch folder if the cache is read-only."""
    path = root / DERIVED / name
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if os.access(path.parent, os.W_OK):
            return path
    return scratch() / DERIVED / name


def derive(
    root: Path, name: str, build: Callable[[Path], object], is_sound: Callable[[Path], bool]
) -> Path:
    """A derived file, built if there is none that is sound."""
    if is_sound(path := root / DERIVED / name):
        return path
    path = writable_derived(root, name)
    with one_at_a_time(path):
        if not is_sound(path):
            with atomic_file(path) as draft:
                build(draft)
    return path
