"""Move a finished suite into its folder so that no reader ever sees half of it.

A new folder is simply renamed into place. If the folder exists, the new shards are added under
different names, one rename replaces the manifest, and then the old shards are deleted.
"""

import dataclasses
import errno
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

from dotime.errors import DataError
from dotime.files import (
    atomic_file,
    digest,
    discard,
    draft_beside,
    is_draft,
    locked,
    prepare_to_replace,
    remove_abandoned,
    size_of,
)
from dotime.format.first_release import (
    previous_copy,
    restore_interrupted,
)
from dotime.format.manifest import (
    CARRIED_INDEX,
    MANIFEST,
    Manifest,
    Shard,
    manifest_text,
    read_manifest,
    stays_inside,
)
from dotime.format.suite_folder import shards_in, suite_stamps
from dotime.places.place import Published, cleaning_up, occupied

LOCK = ".dotime"
JOURNAL = ".dotime-replacing"  # lists the old and new shards during a replacement


def check_destination(destination: Path, *, overwrite: bool) -> None:
    restore_interrupted(destination)
    remove_leftovers(destination)
    if not destination.exists():
        return
    if destination.is_dir() and all(
        is_draft(path.name) or path.name.startswith(LOCK) for path in destination.iterdir()
    ):
        return
    remove_leftovers(destination)  # waits for a writer that has just begun to move its shards in
    try:
        read_manifest(destination)
    except DataError:
        raise occupied(destination, is_suite=False) from None
    if not overwrite:
        raise occupied(destination, is_suite=True)


def publish(
    staged: Path, destination: Path, *, replace: bool, keep_names: bool = True
) -> Published:
    """Move the suite in `staged` to `destination`, whose other files stay where they are.

    Shards that replace a suite arrive under unique names. With `keep_names`, they then get their
    original names back. Raises FileExistsError if there is a suite already and `replace` is False.
    """
    manifest = read_manifest(staged)
    restore_interrupted(destination)
    if not destination.exists():
        published = Published(manifest, suite_stamps(staged, manifest))
        try:
            staged.rename(destination)
            return published
        except OSError:
            if not destination.is_dir():  # otherwise another writer was first
                raise
    with locked(destination / LOCK):
        if not replace and (destination / MANIFEST).exists():
            raise FileExistsError(errno.EEXIST, "it already holds a suite", str(destination))
        _finish_replacement(destination)
        old = shards_in(destination)
        names = [shard.file for shard in manifest.shards]
        arriving = [_arriving_name(shard, old) for shard in manifest.shards]
        rounds = [arriving, names] if keep_names and arriving != names else [arriving]
        try:
            with atomic_file(destination / JOURNAL) as draft:
                draft.write_text(json.dumps([*old, *(name for one in rounds for name in one)]))
            for files in rounds:
                _install(staged, manifest, destination, files)
        except BaseException:
            _finish_replacement(destination)
            raise
        with cleaning_up(destination):
            _move_index(staged, destination)
        with cleaning_up(destination):
            for shard in manifest.shards:  # Do this first, since unlinking changes the stamps.
                (staged / shard.file).unlink()
            _finish_replacement(destination)
            if old and destination.name:
                discard(previous_copy(destination))
        manifest = _renamed(manifest, rounds[-1])
        return Published(manifest, suite_stamps(destination, manifest))


def _move_index(staged: Path, folder: Path) -> None:
    """Move the index in. This can come last, since an index that does not fit is ignored."""
    if (staged / CARRIED_INDEX).exists():
        prepare_to_replace(staged / CARRIED_INDEX, folder / MANIFEST)
        (staged / CARRIED_INDEX).replace(folder / CARRIED_INDEX)
    else:
        (folder / CARRIED_INDEX).unlink(missing_ok=True)


def _arriving_name(shard: Shard, old: dict[str, Shard]) -> str:
    """Choose a name for a new shard that the old suite does not use for different content."""
    if not old or (shard.md5 and shard.file in old and old[shard.file].md5 == shard.md5):
        return shard.file
    path = Path(shard.file)
    if shard.md5 and path.stem.endswith(shard.md5[:12]):
        return shard.file  # It is already named after its content.
    return path.with_stem(f"{path.stem}-{digest(shard.md5 or os.urandom(8))[:12]}").as_posix()


def _renamed(manifest: Manifest, files: list[str]) -> Manifest:
    entries = zip(manifest.document["shards"], files, strict=True)
    document = {**manifest.document, "shards": [{**entry, "file": file} for entry, file in entries]}
    shards = (shard._replace(file=file) for shard, file in zip(manifest.shards, files, strict=True))
    return dataclasses.replace(manifest, shards=tuple(shards), document=document)


def _install(staged: Path, manifest: Manifest, folder: Path, files: list[str]) -> None:
    """Add the staged shards to `folder` under the names in `files`, then replace the manifest.

    An old file that is a link is itself replaced, because its target belongs to another suite.
    """
    old = [folder / file for file in shards_in(folder) if (folder / file).exists()]
    with draft_beside(staged / MANIFEST) as draft:
        for number, (shard, file) in enumerate(zip(manifest.shards, files, strict=True)):
            try:
                draft.hardlink_to(staged / shard.file)
            except OSError:
                shutil.copyfile(staged / shard.file, draft)
            prepare_to_replace(draft, old[min(number, len(old) - 1)] if old else folder / MANIFEST)
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            draft.replace(folder / file)
            draft.unlink(missing_ok=True)  # a rename between two links to one file does nothing
        if files == [shard.file for shard in manifest.shards]:
            shutil.copyfile(staged / MANIFEST, draft)
        else:
            draft.write_text(manifest_text(_renamed(manifest, files).document))
        prepare_to_replace(draft, folder / MANIFEST)
        draft.replace(folder / MANIFEST)


def _finish_replacement(folder: Path) -> int:
    """Delete the journal's shards that the manifest does not list, and return their size."""
    try:
        files = json.loads((folder / JOURNAL).read_bytes())
    except (FileNotFoundError, ValueError):
        return 0
    kept, freed = {folder / file for file in (MANIFEST, *shards_in(folder))}, 0
    if (folder / MANIFEST).exists() and not _is_readable(folder):
        return 0  # with the manifest unreadable, any of the shards may still be needed
    for path in {folder / file for file in files if stays_inside(file)} - kept:
        with suppress(OSError):  # Windows does not delete a file that a reader has open
            freed += size_of(path)
            path.unlink()
    (folder / JOURNAL).unlink(missing_ok=True)
    return freed


def _is_readable(folder: Path) -> bool:
    with suppress(DataError):
        return bool(read_manifest(folder))
    return False


def remove_leftovers(folder: Path) -> int:
    """Delete what killed writers left in a suite's folder, and return its size."""
    freed = remove_abandoned(folder)
    if os.path.lexists(folder / JOURNAL):
        with locked(folder / LOCK) as is_alone:
            freed += _finish_replacement(folder) if is_alone else 0
    return freed
