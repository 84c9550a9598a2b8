"""The interface to a suite's folder or URL, and to a new suite that is being written there."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from dotime.errors import UsageError
from dotime.format.manifest import Manifest, Shard

T = TypeVar("T")

SuiteStamps = list[
    list[int]
]  # The stamps of the manifest and then of each shard. See `files.stamp`.
UNFINISHED = ".dotime-build"  # the hidden folder of a build that can be resumed


class Published(NamedTuple):
    """A suite as it was put in place. Another writer may have replaced it since."""

    manifest: Manifest
    stamps: SuiteStamps


class Place(ABC):
    """A location that holds a suite, or will. It can be pickled, and prints without credentials."""

    path: Path | None  # the folder, if it is on this machine

    @property
    def is_remote(self) -> bool:
        return self.path is None

    @property
    def offline_variable(self) -> str | None:
        """The environment variable that forbids reaching this place, if one does."""
        return None

    @property
    @abstractmethod
    def key(self) -> str:
        """The text that identifies this place in the cache."""

    @abstractmethod
    def __truediv__(self, name: str) -> str:
        """Return a file's full name, for messages."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """Return a file's content, or raise FileNotFoundError."""

    @abstractmethod
    def write(self, name: str, content: bytes) -> None: ...

    @abstractmethod
    def names(self) -> list[str]:
        """List the files and folders that are here."""

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """Delete these files, skipping any that do not exist."""

    @abstractmethod
    def read_manifest(self) -> Manifest: ...

    @abstractmethod
    def stamps(self, manifest: Manifest) -> SuiteStamps:
        """Return values that change whenever a file of the suite does."""

    @abstractmethod
    def is_shard_unchanged(self, manifest: Manifest, stamps: SuiteStamps, shard: int) -> bool:
        """Compare one shard with `stamps`, without looking at the others."""

    @abstractmethod
    def read_consistently(self, read: Callable[[], T]) -> T:
        """Call `read` so that it sees one whole suite, even if a writer replaces it meanwhile."""

    @abstractmethod
    def check_free(self, *, overwrite: bool) -> None:
        """Raise UsageError unless this place is empty, or has a suite and `overwrite` is set."""

    @abstractmethod
    def draft(self) -> AbstractContextManager["Draft"]:
        """Start a new suite. If the block fails, its files are deleted."""

    @abstractmethod
    def resumable_draft(self) -> AbstractContextManager[tuple["Draft", "Place"]]:
        """Start or continue a new suite, and yield it with a hidden place for progress records.

        If the block fails, the shards and the records are kept for the next call.
        """


class Draft(ABC):
    """A suite that is being written, and that no reader sees yet. Workers get a pickled copy."""

    folder: Path  # on this machine; the writer puts the manifest and the index here

    @abstractmethod
    def add_shard(self, stem: str, content: memoryview, md5: str) -> str:
        """Store a shard, and return the file name that it was given."""

    @abstractmethod
    def shard_checker(self) -> Callable[[Shard], bool]:
        """Return a function that says whether a shard from an earlier run is still whole."""

    @abstractmethod
    def index_name(self, checksum: str) -> str:
        """Return the name that the index will have once the suite is published."""

    @abstractmethod
    def publish(self, *, overwrite: bool) -> Published:
        """Put the finished suite in place. A kill leaves either the old suite or the new one."""


def shard_name(stem: str, md5: str | None = None) -> str:
    """Name a shard. With `md5` the name depends on the content, so writers cannot conflict."""
    return f"{stem}-{md5[:12]}.parquet" if md5 else f"{stem}.parquet"


@contextmanager
def cleaning_up(place: object) -> Iterator[None]:
    """Turn an OSError during clean-up into a warning, since the new suite is already in place."""
    try:
        yield
    except OSError as error:
        logging.getLogger("dotime").warning(
            "%s was written, but some files that it no longer needs are still there: %s",
            place,
            error,
        )


def occupied(place: object, *, is_suite: bool) -> UsageError:
    if not is_suite:
        return UsageError(f"{place} exists and is not a suite; choose another path")
    return UsageError(
        f"{place} already holds a suite; replace it with --overwrite (overwrite=True)"
    )
