"""Finding out which release a Zenodo DOI stands for. Anyone can publish a record there."""

import re
from dataclasses import replace

from dotime.errors import DownloadError, UsageError
from dotime.format.manifest import Manifest, folder_name
from dotime.published.download.http import ServiceError, offline_variable
from dotime.published.download.services import Record, read_record, require_published_md5s
from dotime.published.registry import Release, all_releases, find_release, release_in, releases

DOI_PREFIX = "10.5281/zenodo."
ANY_DOI = re.compile(r"(?:doi:\s*|(?:https?://)?(?:dx\.|www\.)?doi\.org/)?(10\.[0-9]+/.*?)/?")
MAX_FOLDER_BYTES = 200  # file systems allow 255, and a replacement needs a longer name


def release_of_doi(text: str) -> Release | None:
    """The release that a version's or a concept's DOI names, or None if `text` is no DOI."""
    if not (match := ANY_DOI.fullmatch(text.strip().lower().replace("%2f", "/"))):
        return None
    doi = match[1]
    record_id = doi.removeprefix(DOI_PREFIX)
    if not re.fullmatch("[0-9]+", record_id):
        raise UsageError(f"{text!r} is not a Zenodo DOI, which looks like {DOI_PREFIX}20919057")
    for release in all_releases():
        if release.zenodo_record_id == record_id:
            return release
    if variable := offline_variable():
        raise DownloadError(
            f"{doi} cannot be looked up, as {variable} forbids requests. On a connected machine "
            f"run `dotime download {doi}`, then copy the folder that it prints into the cache"
        )
    try:
        return _release_of(read_record(record_id))
    except (ServiceError, UsageError) as error:
        raise DownloadError(f"could not download {doi}: {error}") from None


def _release_of(record: Record) -> Release:
    manifest = record.manifest
    _check_folder_name(manifest)
    if published := find_release(manifest.name, manifest.version):
        require_published_md5s(record, published)
        return replace(published, zenodo_record_id=record.id)
    _refuse_borrowed_name(record)
    return Release(
        manifest.name,
        manifest.version,
        description="",
        doi=f"{DOI_PREFIX}{record.id}",
        hf_repo_id="",
        query_time_encoding="",
        zenodo_record_id=record.id,
        n_episodes=manifest.document.get("n_episodes") or 0,
        shard_md5={shard.file: shard.md5 for shard in record.remote_suite.shards},
    )


def _check_folder_name(manifest: Manifest) -> None:
    """The name and version become a folder on any system, and are printed."""
    name = folder_name(manifest.name, manifest.version)
    is_plain = name.isprintable() and not re.search(r'[<>:"|?*]|^ |[. ]$', name)
    if not is_plain or len(name.encode()) > MAX_FOLDER_BYTES or manifest.version == "latest":
        raise ServiceError(f"its name and version, {name!r}, cannot name a folder in the cache")


def _refuse_borrowed_name(record: Record) -> None:
    """A published name means its newest cached version, so only its publisher may add one."""
    name, version = record.manifest.name, record.manifest.version
    if newest := find_release(name):
        is_borrowed = record.concept_doi not in (None, newest.doi)
    else:
        is_borrowed = name.lower() in map(str.lower, (*releases(), "demo"))
    if is_borrowed or release_in(folder_name(name, version)):
        raise ServiceError(
            f"it calls itself {name}@{version}, but that name is kept for another suite's own "
            "data; download its files by hand, and open their folder by its path"
        )
