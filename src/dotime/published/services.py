"""Ask Zenodo or the Hugging Face mirror for a release's files, and resolve DOIs.

Their answers are checked against the registry, because anyone can publish a record on Zenodo, a
record's files can be edited, and the mirror's tags can move.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import quote

from dotime.errors import DataError, DownloadError, UsageError
from dotime.format.manifest import (
    MANIFEST,
    MAX_MANIFEST_BYTES,
    Manifest,
    Shard,
    folder_name,
    parse_manifest,
    stays_inside,
)
from dotime.published.http import (
    Client,
    Reply,
    ServiceError,
    Transient,
    hub_host,
    offline_variable,
)
from dotime.published.registry import Release, all_releases, find_release, release_in, releases

DOI_PREFIX = "10.5281/zenodo."
ANY_DOI = re.compile(r"(?:doi:\s*|(?:https?://)?(?:dx\.|www\.)?doi\.org/)?(10\.[0-9]+/.*?)/?")
MAX_FOLDER_BYTES = 200  # file systems allow 255, and a replacement needs a longer name


class RemoteShard(NamedTuple):
    file: str
    url: str
    md5: str
    size: int | None


class RemoteSuite(NamedTuple):
    """A release's files at one service, and the client that can fetch them."""

    client: Client
    manifest: bytes
    shards: list[RemoteShard]


class ZenodoRecord(NamedTuple):
    """One version of a suite on Zenodo."""

    id: str
    concept_doi: str | None  # shared by all versions
    manifest: Manifest
    remote_suite: RemoteSuite


def _read_record(record_id: str) -> ZenodoRecord:
    """Fetch a record and check it against its manifest. A concept id gives the newest version."""
    host = os.environ.get("DOTIME_ZENODO_URL") or "https://zenodo.org"
    records = f"{host.rstrip('/')}/api/records"
    client = Client()
    listing = client.retrying(
        "the record",
        lambda: _parse_record(client.read(f"{records}/{record_id}", MAX_MANIFEST_BYTES)),
    )
    version_id = listing.record_id or record_id

    def remote(file: str) -> RemoteShard:
        if file not in listing.files:
            raise ServiceError(f"the record has no {file!r}")
        url = f"{records}/{version_id}/files/{quote(file, safe='')}/content"
        return RemoteShard(file, url, *listing.files[file])

    content, manifest = _get_manifest(client, remote(MANIFEST).url, remote(MANIFEST).md5)
    for shard in manifest.shards:
        if shard.md5 not in (None, remote(shard.file).md5):
            raise ServiceError(f"the record and the manifest give {shard.file!r} different md5s")
    remote_suite = RemoteSuite(client, content, [remote(shard.file) for shard in manifest.shards])
    return ZenodoRecord(version_id, listing.concept_doi, manifest, remote_suite)


def _are_published(shards: Iterable[Shard | RemoteShard], release: Release) -> bool:
    return [(shard.file, shard.md5) for shard in shards] == list(release.shard_md5.items())


def _require_published_md5s(record: ZenodoRecord, release: Release) -> None:
    if not _are_published(record.remote_suite.shards, release):
        raise ServiceError(f"record {record.id} holds other data than was published as {release}")


def ask_zenodo(release: Release) -> RemoteSuite:
    """List a release's files on Zenodo. Records can be edited, so the md5s are checked."""
    record = _read_record(release.zenodo_record_id)
    _require_name(record.manifest, release)
    _require_published_md5s(record, release)
    return record.remote_suite


def ask_mirror(release: Release) -> RemoteSuite:
    """List a release's files on the mirror. Its tags can move, so the md5s are checked."""
    if not release.hf_repo_id:
        raise ServiceError("the mirror has only the suites that `dotime list` shows")
    base = f"{hub_host()}/datasets/{release.hf_repo_id}/resolve/v{release.version}"
    token = os.environ.get("HF_TOKEN", "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise ServiceError(
            "HF_TOKEN holds a space or another character that is not valid in a token"
        )
    client = Client(token)
    content, manifest = _get_manifest(client, f"{base}/{MANIFEST}", None)
    _require_name(manifest, release)
    if not _are_published(manifest.shards, release):
        raise ServiceError(f"its tag v{release.version} holds other data than was published")
    shards = [
        RemoteShard(file, f"{base}/{file}", md5, None) for file, md5 in release.shard_md5.items()
    ]
    return RemoteSuite(client, content, shards)


SERVICES: dict[str, Callable[[Release], RemoteSuite]] = {"zenodo": ask_zenodo, "hf": ask_mirror}
TITLES = {"zenodo": "Zenodo", "hf": "Hugging Face"}


class Listing(NamedTuple):
    files: dict[str, tuple[str, int]]  # each one's md5 and size
    record_id: str | None
    concept_doi: str | None


def _parse_record(answer: Reply) -> Listing:
    try:
        record = json.loads(answer.content)
        if not record.get("files"):
            _refuse_withheld(record.get("metadata") or {})
        listed = {
            str(entry["key"]): (entry["checksum"].removeprefix("md5:"), int(entry["size"]))
            for entry in record["files"]
        }
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise Transient("the answer is not a list of files") from None
    for file, (md5, _) in listed.items():
        if not stays_inside(file):
            raise ServiceError(f"the file name {file!r} leaves the suite's folder")
        if not re.fullmatch("[0-9a-f]{32}", md5):
            raise ServiceError(f"{file!r} has no md5")
    reached = re.search(r"/api/records/([0-9]+)", answer.url)
    return Listing(listed, reached[1] if reached else None, record.get("conceptdoi"))


def _refuse_withheld(metadata: dict[str, Any]) -> None:
    """Raise an error if a record has no files because access to them is restricted."""
    access = metadata.get("access_right")
    if access not in ("restricted", "embargoed", "closed"):
        return
    date = str(metadata.get("embargo_date"))
    has_end = access == "embargoed" and re.fullmatch("[0-9]{4}-[0-9]{2}-[0-9]{2}", date)
    until = f" until {date}" if has_end else ""
    raise ServiceError(
        f"it is {access}{until}, so its files are not public. If you have access, download them "
        "from Zenodo by hand, and open their folder by its path"
    )


def _get_manifest(client: Client, url: str, md5: str | None) -> tuple[bytes, Manifest]:
    def attempt() -> tuple[bytes, Manifest]:
        content = client.read(url, MAX_MANIFEST_BYTES).content
        if md5 not in (None, hashlib.md5(content, usedforsecurity=False).hexdigest()):
            raise Transient("its md5 is not the record's")
        try:
            return content, parse_manifest(content, "the answer")
        except DataError as error:
            cause = str(error).replace(client.token, "***") if client.token else str(error)
            raise Transient(cause) from None

    return client.retrying(MANIFEST, attempt)


def _require_name(manifest: Manifest, release: Release) -> None:
    if (manifest.name, manifest.version) != (release.name, release.version):
        raise ServiceError(f"its manifest is not that of {release}")


def release_of_doi(text: str) -> Release | None:
    """Find the release for a version DOI or a concept DOI. Return None if `text` is not a DOI."""
    match = ANY_DOI.fullmatch(text.strip().lower().replace("%2f", "/"))
    if match is None:
        return None
    doi = match[1]
    record_id = doi.removeprefix(DOI_PREFIX)
    if not re.fullmatch("[0-9]+", record_id):
        raise UsageError(f"{text!r} is not a Zenodo DOI, which looks like {DOI_PREFIX}20919057")
    for release in all_releases():
        if release.zenodo_record_id == record_id:
            return release
    variable = offline_variable()
    if variable:
        raise DownloadError(
            f"{doi} cannot be looked up, as {variable} forbids requests. On a connected machine "
            f"run `dotime download {doi}`, then copy the folder that it prints into the cache"
        )
    try:
        return _release_of(_read_record(record_id))
    except (ServiceError, UsageError) as error:
        raise DownloadError(f"could not download {doi}: {error}") from None


def _release_of(record: ZenodoRecord) -> Release:
    manifest = record.manifest
    _check_folder_name(manifest)
    published = find_release(manifest.name, manifest.version)
    if published:
        _require_published_md5s(record, published)
        return replace(published, zenodo_record_id=record.id)
    _refuse_borrowed_name(record)
    return Release(
        manifest.name,
        manifest.version,
        description="",
        doi=f"{DOI_PREFIX}{record.id}",
        hf_repo_id="",
        generator="",
        query_time_encoding="",
        zenodo_record_id=record.id,
        n_episodes=manifest.document.get("n_episodes") or 0,
        shard_md5={shard.file: shard.md5 for shard in record.remote_suite.shards},
    )


def _check_folder_name(manifest: Manifest) -> None:
    """Refuse a name and version that cannot be printed, or name a folder on every system."""
    name = folder_name(manifest.name, manifest.version)
    is_plain = name.isprintable() and not re.search(r'[<>:"|?*]|^ |[. ]$', name)
    if not is_plain or len(name.encode()) > MAX_FOLDER_BYTES or manifest.version == "latest":
        raise ServiceError(f"its name and version, {name!r}, cannot name a folder in the cache")


def _refuse_borrowed_name(record: ZenodoRecord) -> None:
    """Refuse a record that uses a published suite's name but is not from its publisher.

    A name alone opens the newest cached version, so such a record would replace the real data.
    """
    name, version = record.manifest.name, record.manifest.version
    newest = find_release(name)
    if newest:
        is_borrowed = record.concept_doi != newest.doi
    else:
        is_borrowed = name.lower() in [kept.lower() for kept in (*releases(), "demo")]
    if is_borrowed or release_in(folder_name(name, version)):
        raise ServiceError(
            f"it calls itself {name}@{version}, but that name is reserved for another "
            "suite; download its files by hand, and open their folder by its path"
        )
