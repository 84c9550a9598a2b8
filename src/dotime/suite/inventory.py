"""Lists, verifies and removes the suites and derived files in the cache."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dotime.files import (
    discard,
    is_draft,
    locked,
    remove_abandoned,
    size_of,
)
from dotime.format.first_release import (
    previous_copy,
)
from dotime.format.manifest import folder_name, read_manifest
from dotime.format.suite_folder import missing_files, read_consistently
from dotime.places import Folder
from dotime.places.replacement import remove_leftovers
from dotime.published.registry import DOWNLOADS, find_release, release_claimed, releases
from dotime.store import cache
from dotime.store.admission import forget
from dotime.store.derived import DERIVED, delete_derived, derived_in, is_sound


class Entry(NamedTuple):
    name: str
    version: str
    episodes: int | None
    size: int | None  # bytes on this disk
    state: str
    folder: Path

    @property
    def is_published(self) -> bool:
        return find_release(self.name, self.version) is not None

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"


def inventory(root: Path) -> list[Entry]:
    """List every published version, and then the other suites in the cache."""
    local, entries = cache.cached_suites(root), []
    for release in (release for versions in releases().values() for release in versions.values()):
        folder = root / folder_name(release.name, release.version)
        if folder in local and not missing_files(folder):
            entries.append(_entry(folder, local[folder]))
        else:
            begun = [path for path in (folder, root / DOWNLOADS / folder.name) if path.exists()]
            size, state = (
                (sum(map(size_of, begun)), "partial") if begun else (None, "not downloaded")
            )
            entries.append(
                Entry(release.name, release.version, release.n_episodes, size, state, folder)
            )
        local.pop(folder, None)
    return entries + [_entry(folder, suite) for folder, suite in local.items()]


def _entry(folder: Path, suite: cache.Cached) -> Entry:
    manifest, state = suite.manifest, "local"
    if manifest is None or missing_files(folder):
        state = "damaged"
    elif release := release_claimed(folder, manifest):
        state = "downloaded" if release.has_shards(s.md5 for s in manifest.shards) else "unofficial"
    episodes = manifest.document.get("n_episodes") if manifest else None
    return Entry(suite.name, suite.version, episodes, size_of(folder), state, folder)


def verify_suite(entry: Entry) -> None:
    from dotime.format.shards import count_episodes, verify_md5

    def verify() -> None:
        manifest = read_manifest(entry.folder)
        count_episodes(entry.folder, manifest)
        for shard in manifest.shards:
            verify_md5(entry.folder / shard.file, shard.md5)

    read_consistently(entry.folder, verify)


def delete_damaged_derived(root: Path) -> list[Path]:
    """Check every derived file. Those that fail are deleted, to be made again when needed."""
    damaged = []
    for folder in sorted(root.glob(f"{DERIVED}/*/")):
        for path in derived_in(folder):
            with locked(path):  # waits for a process that is just making it
                if not is_sound(path):
                    damaged.append(path)
                    delete_derived(path)
    return damaged


def clean(root: Path) -> int:
    """Delete derived and partial files, but none that is being written, and return their size."""
    cache.cached_suites(root)  # puts back any suite whose replacement was cut short
    freed = remove_abandoned(root) + remove_abandoned(root / DOWNLOADS)
    freed += _delete_derived(root / DERIVED)
    for folder in list(root.glob("[!.]*/")):
        freed += remove_leftovers(folder)
        if not missing_files(folder):  # otherwise the earlier copy may be the only one
            freed += _delete(previous_copy(folder))
    for pool in list(root.glob(f"{DOWNLOADS}/*/")):
        with locked(pool, wait=False) as is_idle:
            freed += _delete(pool) if is_idle else 0
    return freed


def _delete_derived(path: Path) -> int:
    """Delete the derived files, except drafts that are being written. Return the bytes freed."""
    if path.is_symlink() or not path.exists():
        return 0
    if not path.is_dir():
        size = size_of(path)
        path.unlink(missing_ok=True)
        return size
    freed = remove_abandoned(path)
    freed += sum(_delete_derived(one) for one in list(path.iterdir()) if not is_draft(one.name))
    with suppress(OSError):
        path.rmdir()
    return freed


def _delete(folder: Path) -> int:
    if folder.is_symlink() or not folder.is_dir():
        return 0
    size = size_of(folder)
    shutil.rmtree(folder)
    return size


def remove(entry: Entry, root: Path) -> None:
    forget(Folder(entry.folder), root)
    discard(previous_copy(entry.folder))
    discard(root / DOWNLOADS / entry.folder.name)
    if entry.folder.is_symlink():
        entry.folder.unlink()  # the data stays where the link pointed
    else:
        discard(entry.folder)
