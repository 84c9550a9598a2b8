"""What an importer returns: parts that each become rows on their own, in any process."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from dotime.core.episode import Episode
from dotime.errors import DataError
from dotime.format.writer import RowBatches, cut_into_shards
from dotime.writing.parts import Notes, Parts

# It can be pickled. Its notes have any bad files that it left out, as "skipped".
Part = Callable[[], RowBatches]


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


def rows_of_episodes(episodes: Iterable[Episode], dtype: Any, **notes: Any) -> RowBatches:
    batches = [batch for shard in cut_into_shards(episodes) for batch in shard.batches]
    return RowBatches(iter(batches), dtype, notes)
