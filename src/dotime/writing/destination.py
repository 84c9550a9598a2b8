"""Describes where a new suite is written, and checks that it may be written there."""

from dataclasses import dataclass
from pathlib import Path

from dotime.core.numbers import flag
from dotime.core.text import require_text
from dotime.errors import UsageError
from dotime.places import Folder, Place
from dotime.published.registry import release_in, releases
from dotime.store.admission import (
    TemporaryFolder,
)
from dotime.store.cache import cache_root
from dotime.writing.card_files import refuse_stale_cards


@dataclass(frozen=True)
class Destination:
    place: Place
    root: Path  # the cache
    overwrite: bool = False
    replaces_cards: bool = False  # the caller writes a new card and Croissant file too
    repair: bool = True  # how the suite is opened once it is written
    temporary: TemporaryFolder | None = None

    def check(self, name: str) -> None:
        """Refuse a place that is not empty, unless it holds a suite that may be replaced."""
        flag("overwrite", self.overwrite)
        if self.place.path:
            self._refuse_reserved_name(self.place.path, name)
        else:
            require_text("the URL", str(self.place))
        self.place.check_free(overwrite=self.overwrite)
        if self.overwrite and not self.replaces_cards:
            refuse_stale_cards(self.place)

    def _refuse_reserved_name(self, folder: Path, name: str) -> None:
        """Refuse a published name inside the cache, where it must mean the published data."""
        is_reserved = name.lower() in map(str.lower, (*releases(), "demo"))
        if (is_reserved or release_in(folder.name)) and folder.parent in (self.root, cache_root()):
            raise UsageError(
                f"{folder}: in the cache, a published name is kept for that suite's own data; "
                "choose another name, or a path outside the cache"
            )


def temporary_destination(folder: Path | None = None) -> Destination:
    """Return a destination with a private cache, which is deleted when the suite is dropped.

    The suite itself is deleted too, unless it is given a `folder`. Its episodes are not repaired.
    """
    temporary = TemporaryFolder()
    place = Folder(folder or temporary.path / "suite")
    return Destination(place, temporary.path / "cache", repair=False, temporary=temporary)
