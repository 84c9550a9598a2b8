"""Turns Interfere's JSON files into parts for the writer, with a group of files in each part."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dotime.errors import DataError, first_few
from dotime.format.writer import RowBatches, cut_into_shards
from dotime.interfere.discovery import JsonFile, find_files, in_groups
from dotime.interfere.episodes import CAVEAT, read_episodes
from dotime.writing.parts import Notes, Parts


@dataclass(frozen=True)
class FileParts(Parts):
    """Parts that leave out their bad files, and list them in the note "skipped"."""

    skip_bad: bool = False

    def suite_notes(self, notes_of_parts: list[Notes], n_episodes: int) -> dict[str, Any]:
        """Record the bad files of all the parts, or refuse them all in one error."""
        notes = super().suite_notes(notes_of_parts, n_episodes)
        faults = notes["skipped"]
        if faults and not (self.skip_bad and n_episodes):
            count = f"{len(faults)} bad file{'s' if len(faults) > 1 else ''}"
            advice = f" (--skip-bad converts the other {n_episodes})" if n_episodes else ""
            raise DataError("\n  ".join([f"{count}, so nothing was written{advice}:", *faults]))
        if not self.skip_bad:
            del notes["skipped"]
        return notes


def read_interfere(paths: list[Path], faults: list[str], *, skip_bad: bool) -> Parts:
    """Return the parts for the files at `paths`. `faults` describes bad files found earlier."""
    files = find_files(paths, faults)
    if not files and not faults:
        raise DataError(f"found no JSON file in {first_few(paths)}")
    parts = [partial(_rows, group, first) for first, group in in_groups(files)]
    return FileParts(parts, {"caveats": [CAVEAT], "skipped": faults}, skip_bad=skip_bad)


def _rows(files: dict[str, JsonFile], first: int) -> RowBatches:
    faults: list[str] = []
    shards = cut_into_shards(read_episodes(files, first, faults))
    batches = [batch for shard in shards for batch in shard.batches]
    return RowBatches(iter(batches), "float64", {"skipped": faults})
