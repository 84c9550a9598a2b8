"""Suites that are made when first asked for, and kept with the cache's disposable files."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dotime.release.publish import staging_folder
from dotime.store import cache

DEMO, DEMO_VERSION = "demo", "1.0.0"


def demo_folder(root: Path) -> Path:
    def write(folder: Path) -> None:
        from dotime.release.writer import write_suite
        from dotime.synthetic import demo_episodes

        header = {"name": DEMO, "version": DEMO_VERSION, "seed": 0, "license": "MIT"}
        ours = {"description": "Built in: a small linear system with known effects"}
        write_suite(demo_episodes(), folder, header, ours)

    return _made_once(root, f"{DEMO}-{DEMO_VERSION}", write)


def _made_once(root: Path, name: str, write: Callable[[Path], object]) -> Path:
    folder = cache.find_derived(root, f"suites/{name}")
    if not folder.exists():
        with staging_folder(folder) as staged:
            write(staged)
            with suppress(OSError):  # another process was first, and wrote the same
                staged.rename(folder)
    return folder
