"""What is in the cache, and removing what is not wanted."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dotime.release.manifest import Manifest, folder_name, read_manifest
from dotime.release.publish import PARTIAL_SUFFIX, PREVIOUS_SUFFIX, discard, previous_copy
from dotime.release.registry import find_release, releases
from dotime.store import cache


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
    """Every published version, and then the other suites in the cache."""
    local, entries = cache.cached_suites(root), []
    for release in (release for versions in releases().values() for release in versions.values()):
        folder = root / folder_name(release.name, release.version)
        if folder in local and not cache.missing_files(folder):
            entries.append(_entry(folder, local[folder]))
        else:
            begun = [
                path for path in (folder, root / cache.DOWNLOADS / folder.name) if path.exists()
            ]
            size, state = (
                (sum(map(size_of, begun)), "partial") if begun else (None, "not downloaded")
            )
            entries.append(
                Entry(release.name, release.version, release.n_episodes, size, state, folder)
            )
        local.pop(folder, None)
    return entries + [_entry(folder, manifest) for folder, manifest in local.items()]


def _entry(folder: Path, manifest: Manifest) -> Entry:
    if release := find_release(manifest.name, manifest.version):
        official = release.has_shards(shard.md5 for shard in manifest.shards)
        state = "downloaded" if official else "unofficial"
    else:
        state = "damaged" if cache.missing_files(folder) else "local"
    episodes = manifest.document.get("n_episodes")
    return Entry(manifest.name, manifest.version, episodes, size_of(folder), state, folder)


def verify_suite(entry: Entry) -> None:
    from dotime.release.shards import count_episodes, verify_md5

    manifest = read_manifest(entry.folder)
    count_episodes(entry.folder, manifest)
    for shard in manifest.shards:
        verify_md5(entry.folder / shard.file, shard.md5)


def size_of(folder: Path) -> int:
    return sum(cache.stamp(path)[0] for path in folder.rglob("*") if path.is_file())


def clean(root: Path) -> int:
    """Delete derived and partial files, and return their size."""
    freed = 0
    for folder in _disposable(root):
        freed += size_of(folder)
        shutil.rmtree(folder)
    return freed


def _disposable(root: Path) -> Iterator[Path]:
    cache.cached_suites(root)  # puts back any suite whose replacement was cut short
    for pattern in (cache.DERIVED, cache.DOWNLOADS, f".*{PARTIAL_SUFFIX}", f".*{PREVIOUS_SUFFIX}"):
        yield from (
            path for path in list(root.glob(pattern)) if path.is_dir() and not path.is_symlink()
        )


def remove(entry: Entry, root: Path) -> None:
    discard(previous_copy(entry.folder))
    discard(root / cache.DOWNLOADS / entry.folder.name)
    if entry.folder.is_symlink():
        entry.folder.unlink()  # the data stays where the link pointed
    else:
        discard(entry.folder)
