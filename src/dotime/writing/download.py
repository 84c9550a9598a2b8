"""Downloads a published suite into the cache. Its folder appears only once it is verified."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from dotime.errors import DataError, DownloadError, StorageError, first_few, unknown
from dotime.files import discard, locked, staging_folder, stamp
from dotime.format.first_release import (
    restore_interrupted,
)
from dotime.format.manifest import MANIFEST, folder_name, read_manifest
from dotime.format.shards import count_episodes, md5_of
from dotime.format.suite_folder import missing_files
from dotime.places.replacement import publish
from dotime.published.fetch import obtain_all
from dotime.published.http import ServiceError, offline_variable
from dotime.published.registry import DOWNLOADS, Release, record_provenance, releases
from dotime.published.services import SERVICES, TITLES, RemoteSuite


def fetch(release: Release, root: Path, *, force: bool = False, source: str | None = None) -> Path:
    """Return the release's folder in the cache, and download it first if necessary.

    The download comes from `source`, or else from the first service that has the release.
    """
    if source not in (None, *SERVICES):
        raise unknown("source", source, SERVICES)
    name = folder_name(release.name, release.version)
    folder = (root / name).resolve()  # a link to a larger disk stays a link
    restore_interrupted(folder)
    old_manifest = stamp(folder / MANIFEST)

    def arrived() -> bool:
        is_new = not force or stamp(folder / MANIFEST) != old_manifest
        return is_new and not missing_files(folder)

    def download() -> None:
        pool = root / DOWNLOADS / name
        with locked(pool):
            replace = folder.exists()  # checked first: a folder that appears later is complete
            if not arrived():
                services = [source] if source else list(SERVICES)
                _try_each(release, services, pool, folder, force=force, replace=replace)
                discard(pool)

    if not release.is_registered:
        _refuse_namesake(folder, release)
    elif not force:
        _refuse_other_data(folder, release)
    if not arrived():
        _refuse_offline(release, folder)
        try:
            download()
        except OSError as error:
            # If locks do not work here, another process may have finished and removed the partial
            # files.
            if not arrived():
                raise _explained(error, release, root) from None
    if release.name in releases() and not release.is_registered:
        record_provenance(folder, release)
    return folder


def _explained(error: OSError, release: Release, root: Path) -> OSError:
    if isinstance(error, DownloadError | StorageError):
        return error
    return StorageError(
        f"cannot store {release} in {root}: {error.strerror or error}; "
        "fix that and run it again, or set DOTIME_CACHE to another folder"
    )


def _refuse_offline(release: Release, folder: Path) -> None:
    variable = offline_variable()
    if variable is None:
        return
    missing = missing_files(folder)
    if not missing:
        state = "cannot be downloaded again"
    elif folder.exists():
        state = f"lacks {first_few(missing)}"
    else:
        state = "is not in the cache"
    raise DownloadError(
        f"{release} {state}, and {variable} forbids requests. On a connected machine run "
        f"`dotime download {release}`, then copy the folder that it prints to {folder}"
    )


def _refuse_namesake(folder: Path, release: Release) -> None:
    """Refuse to replace other data with a DOI's suite of the same name, even with `force`.

    Anyone can publish a DOI whose suite has this folder's name.
    """
    if not folder.exists():
        return
    try:
        found = read_manifest(folder)
        md5s = [shard.md5 or md5_of(folder / shard.file) for shard in found.shards]
        is_free = (found.name, found.version) == (release.name, release.version)
        is_free = is_free and release.has_shards(md5s)
    except (DataError, OSError):
        is_free = folder.is_dir() and not any(folder.iterdir())
    if not is_free:
        raise DownloadError(
            f"{release.doi} is called {release}, but {folder} holds other data; "
            "move that away or delete it, and run this again"
        )


def _refuse_other_data(folder: Path, release: Release, md5s: list[str] | None = None) -> None:
    """Refuse a folder that holds a different suite, since that may be the user's own data."""
    with suppress(DataError):
        found = read_manifest(folder)
        is_ours = (found.name, found.version) == (release.name, release.version)
        if not is_ours or md5s not in (None, [shard.md5 for shard in found.shards]):
            raise DownloadError(
                f"{folder} holds other data than the published {release}; move it away, "
                f"or replace it with: dotime download {release} --force"
            )


def _try_each(
    release: Release, services: list[str], pool: Path, folder: Path, *, force: bool, replace: bool
) -> None:
    failures = []
    for service in services:
        try:
            remote_suite = SERVICES[service](release)
            if not force and release.is_registered:
                _refuse_other_data(folder, release, [shard.md5 for shard in remote_suite.shards])
            pool.mkdir(parents=True, exist_ok=True)
            partial_copy = None if force else folder
            shards = obtain_all(remote_suite, pool, partial_copy, label=str(release))
            with staging_folder(folder) as staged:
                _assemble(remote_suite, shards, staged)
                if not release.is_registered:
                    _refuse_namesake(folder, release)  # the download may have taken long
                publish(staged, folder, replace=replace)
            return
        except ServiceError as error:
            failures.append(f"{TITLES[service]}: {error}")
    raise DownloadError("\n  ".join([f"could not download {release}:", *failures]))


def _assemble(remote_suite: RemoteSuite, shards: list[Path], staged: Path) -> None:
    (staged / MANIFEST).write_bytes(remote_suite.manifest)
    for remote, path in zip(remote_suite.shards, shards, strict=True):
        target = staged / remote.file
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            target.hardlink_to(path.resolve())  # not moved, so that a kill here loses nothing
        except OSError:
            shutil.copyfile(path, target)
    try:
        count_episodes(staged, read_manifest(staged))
    except DataError as error:
        raise ServiceError(str(error).replace(f"{staged}{os.sep}", "")) from None
