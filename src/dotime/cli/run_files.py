"""Where each run's results and checkpoint go."""

import re
from collections.abc import Sequence
from pathlib import Path

from dotime.cli.output import FILE_FORMATS
from dotime.errors import UsageError
from dotime.files import digest

MAX_PART = 60  # characters of a name, so that a file's name fits any file system


def file_stem(model: str, suite: str, seed: int, *settings: object) -> str:
    """Safe on any system. Runs that differ in anything, even in letter case, get different ones."""
    parts = (re.sub(r"[^A-Za-z0-9]+", "-", text).strip("-")[:MAX_PART] for text in (model, suite))
    return "_".join([*filter(None, parts), f"seed{seed}", digest(model, suite, seed, settings)[:8]])


def results_paths(save: Path | None, stems: Sequence[str]) -> Sequence[Path | None]:
    if save is None:
        return [None] * len(stems)
    suffix = "" if save.is_dir() else save.suffix.lower()
    if suffix in (".parquet", ".pq"):
        if len(stems) > 1:
            raise UsageError(f"--save {save} is one file, and {len(stems)} runs need a folder")
        return [save]
    if suffix in FILE_FORMATS or save.is_file():
        raise UsageError("--save takes a .parquet file or a folder")
    return [save / f"{stem}.parquet" for stem in stems]


def checkpoint_paths(checkpoint: Path | None, stems: Sequence[str]) -> Sequence[Path | None]:
    if checkpoint is None or (len(stems) == 1 and not checkpoint.is_dir()):
        return [checkpoint] * len(stems)
    if checkpoint.is_file():
        raise UsageError(
            f"--checkpoint {checkpoint} is a file, and {len(stems)} runs need a folder"
        )
    return [checkpoint / f"{stem}.checkpoint" for stem in stems]
