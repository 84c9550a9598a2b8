"""Asking Zenodo or the Hugging Face mirror what a release consists of."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote

from dotime.errors import DataError
from dotime.release.manifest import (
    MANIFEST,
    MAX_MANIFEST_BYTES,
    Manifest,
    parse_manifest,
    stays_inside,
)
from dotime.release.registry import Release
from dotime.store.download.http import Client, ServiceError, Transient


class RemoteShard(NamedTuple):
    file: str
    url: str
    md5: str
    size: int | None


class Offer(NamedTuple):
    client: Client
    manifest: bytes
    shards: list[RemoteShard]


def ask_zenodo(release: Release) -> Offer:
    """Its files must agree with its record and with the manifest."""
    host = os.environ.get("DOTIME_ZENODO_URL") or "https://zenodo.org"
    client, record = Client(), f"{host.rstrip('/')}/api/records/{release.zenodo_record_id}"
    listed = client.retrying(
        "the record", lambda: _parse_record(client.read(record, MAX_MANIFEST_BYTES))
    )

    def remote(file: str) -> RemoteShard:
        if file not in listed:
            raise ServiceError(f"the record has no {file}")
        return RemoteShard(file, f"{record}/files/{quote(file, safe='')}/content", *listed[file])

    content, manifest = _get_manifest(client, remote(MANIFEST).url, remote(MANIFEST).md5, release)
    for shard in manifest.shards:
        if shard.md5 not in (None, remote(shard.file).md5):
            raise ServiceError(f"the record and the manifest give {shard.file} different md5s")
    return Offer(client, content, [remote(shard.file) for shard in manifest.shards])


def ask_mirror(release: Release) -> Offer:
    """Its tags move, so its shards count only if they have the published md5s."""
    host = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    base = f"{host.rstrip('/')}/datasets/{release.hf_repo_id}/resolve/v{release.version}"
    token = os.environ.get("HF_TOKEN", "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise ServiceError("HF_TOKEN holds a character that no token has")
    client = Client(token)
    content, manifest = _get_manifest(client, f"{base}/{MANIFEST}", None, release)
    if [(shard.file, shard.md5) for shard in manifest.shards] != list(release.shard_md5.items()):
        raise ServiceError(f"its tag v{release.version} holds other data than was published")
    shards = [
        RemoteShard(file, f"{base}/{file}", md5, None) for file, md5 in release.shard_md5.items()
    ]
    return Offer(client, content, shards)


SERVICES: dict[str, Callable[[Release], Offer]] = {"zenodo": ask_zenodo, "hf": ask_mirror}
TITLES = {"zenodo": "Zenodo", "hf": "Hugging Face"}


def _parse_record(content: bytes) -> dict[str, tuple[str, int]]:
    try:
        listed = {
            str(entry["key"]): (entry["checksum"].removeprefix("md5:"), int(entry["size"]))
            for entry in json.loads(content)["files"]
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Transient("the answer is not a list of files") from None
    for file, (md5, _) in listed.items():
        if not stays_inside(file):
            raise ServiceError(f"the file name {file!r} leaves the suite's folder")
        if not re.fullmatch("[0-9a-f]{32}", md5):
            raise ServiceError(f"{file!r} has no md5")
    return listed


def _get_manifest(
    client: Client, url: str, md5: str | None, release: Release
) -> tuple[bytes, Manifest]:
    def attempt() -> tuple[bytes, Manifest]:
        content = client.read(url, MAX_MANIFEST_BYTES)
        if md5 not in (None, hashlib.md5(content, usedforsecurity=False).hexdigest()):
            raise Transient("its md5 is not the record's")
        try:
            return content, parse_manifest(content, "the answer")
        except DataError as error:
            cause = str(error).replace(client.token, "***") if client.token else str(error)
            raise Transient(cause) from None

    content, manifest = client.retrying(MANIFEST, attempt)
    if (manifest.name, manifest.version) != (release.name, release.version):
        raise ServiceError(f"its manifest is not that of {release}")
    return content, manifest
