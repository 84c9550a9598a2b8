"""A suite's folder on this machine. A new suite is written to a hidden folder, then moved."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from dotime.errors import UsageError
from dotime.files import (
    discard,
    locked,
    remove_abandoned,
    reporting_full_disk,
    require_utf8,
    staging_folder,
    stamp,
)
from dotime.format.first_release import restore_interrupted
from dotime.format.manifest import CARRIED_INDEX, Manifest, Shard, read_manifest
from dotime.format.suite_folder import read_consistently, shards_in, suite_stamps
from dotime.places.place import (
    UNFINISHED,
    Draft,
    Place,
    Published,
    SuiteStamps,
    cleaning_up,
    shard_name,
)
from dotime.places.replacement import check_destination, publish

T = TypeVar("T")


@dataclass(frozen=True)
class Folder(Place):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> str:
        return str(self.path / name)

    @property
    def key(self) -> str:
        return str(self.path.resolve())

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def write(self, name: str, content: bytes) -> None:
        with reporting_full_disk(self.path):
            (self.path / name).write_bytes(content)

    def names(self) -> list[str]:
        return [path.name for path in self.path.iterdir()]

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def read_manifest(self) -> Manifest:
        return read_manifest(self.path)

    def stamps(self, manifest: Manifest) -> SuiteStamps:
        return suite_stamps(self.path, manifest)

    def is_shard_unchanged(self, manifest: Manifest, stamps: SuiteStamps, shard: int) -> bool:
        return stamps[1 + shard] == stamp(self.path / manifest.shards[shard].file)

    def read_consistently(self, read: Callable[[], T]) -> T:
        require_utf8(self.path)
        restore_interrupted(self.path)
        return read_consistently(self.path, read)

    def check_free(self, *, overwrite: bool) -> None:
        require_utf8(self.path)
        try:
            with suppress(FileNotFoundError):
                self.path.stat()  # fails if a name is too long, or if a parent is a file
        except OSError as error:
            raise UsageError(f"cannot write a suite at {self}: {error.strerror}") from None
        check_destination(self.path, overwrite=overwrite)

    @contextmanager
    def draft(self) -> Iterator[Draft]:
        remove_abandoned(self.path.parent)
        # Put the draft inside an existing folder, whose parent may be read-only or on another disk.
        near = self.path / "new" if self.path.is_dir() else self.path
        with staging_folder(near) as folder, reporting_full_disk(self.path):
            yield FolderDraft(self, folder)

    @contextmanager
    def resumable_draft(self) -> Iterator[tuple[Draft, Place]]:
        inside = self.path / UNFINISHED
        beside = self.path.with_name(f".{self.path.name}{UNFINISHED}") if self.path.name else inside
        work = inside if self.path.is_dir() and not beside.exists() else beside  # as in `draft`
        with reporting_full_disk(self.path):
            work.parent.mkdir(parents=True, exist_ok=True)
        with reporting_full_disk(self.path), locked(work):  # a second build waits its turn
            shards = work / "suite"
            shards.mkdir(parents=True, exist_ok=True)
            try:
                yield FolderDraft(self, shards, is_resumable=True), Folder(work)
            except BaseException:
                if all(path == shards for path in work.iterdir()):  # nothing was recorded
                    discard(work)
                raise
            with cleaning_up(self):
                discard(work)


@dataclass(frozen=True)
class FolderDraft(Draft):
    """A draft in a hidden local folder, which holds its shards as well as its manifest.

    If it is resumable, a task from an earlier run may still be writing there. So its shards are
    named after their content, and each is renamed into place once it is complete.
    """

    destination: Folder
    folder: Path
    is_resumable: bool = False

    def add_shard(self, stem: str, content: memoryview, md5: str) -> str:
        name = shard_name(stem, md5 if self.is_resumable else None)
        written = self.folder / f"{stem}.{os.urandom(4).hex()}"
        try:
            with reporting_full_disk(self.destination.path):
                written.write_bytes(content)
                written.replace(self.folder / name)
        finally:
            written.unlink(missing_ok=True)
        return name

    def shard_checker(self) -> Callable[[Shard], bool]:
        from dotime.format.shards import md5_of  # pyarrow is slow to import

        def is_whole(shard: Shard) -> bool:
            path = self.folder / shard.file
            return path.exists() and md5_of(path) == shard.md5

        return is_whole

    def index_name(self, checksum: str) -> str:
        return CARRIED_INDEX

    def publish(self, *, overwrite: bool) -> Published:
        if self.is_resumable:
            listed = shards_in(self.folder)
            for path in self.folder.glob("shard-*"):
                if path.name not in listed:  # it is left from a part that was made again
                    path.unlink()
        try:
            return publish(self.folder, self.destination.path, replace=overwrite, keep_names=False)
        except FileExistsError:
            self.destination.check_free(overwrite=overwrite)  # another writer was first
            raise
