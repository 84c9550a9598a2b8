"""A suite at an fsspec URL.

An object store cannot rename. So the shards of a new suite go straight to its URL, under names made
from their content, and they become a suite when the manifest arrives.

A URL can hold a password or a signature. Only a pickle may carry those on, so a `Remote` prints
without them, and strips them from whatever error its file system raises.
"""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from dotime.errors import DataError, DownloadError, NotFoundError, UsageError
from dotime.files import scratch, staging_folder
from dotime.format.manifest import (
    CARRIED_INDEX,
    MANIFEST,
    MAX_MANIFEST_BYTES,
    Manifest,
    Shard,
    parse_manifest,
    read_manifest,
)
from dotime.places.place import (
    UNFINISHED,
    Draft,
    Place,
    Published,
    Stamps,
    cleaning_up,
    occupied,
    shard_name,
)

T = TypeVar("T")

RETRY_SECONDS = (0.2, 1.0, 3.0)  # the pause before each further try

_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")
# A password may hold any character. What only has a port after its colon is a host.
_USER = re.compile(r"(?<=://)(?:[^/:\s]*:(?!\d+/)\S*|[^/?\s]*)@")
_QUERY = re.compile(r"\?[^\s'\"]*")
# The files that dotime writes at a URL, apart from the manifest. It deletes no others.
_OURS = re.compile(r"(shard-[\d-]+|dotime-index)-[0-9a-f]{12}\.(parquet|bin)|\.dotime-.*")


class AccessError(DownloadError):
    """The store refused. S3 does so for a missing file too, if its folder may not be listed."""


@dataclass(frozen=True, repr=False)
class Remote(Place):
    url: str
    subfolder: str = ""  # below the URL's own path
    path = None

    def __repr__(self) -> str:
        return "/".join(filter(None, [_without_credentials(self.url).rstrip("/"), self.subfolder]))

    @property
    def key(self) -> str:
        return str(self)

    def __truediv__(self, name: str) -> str:
        return f"{self}/{name}"

    def read(self, name: str, limit: int | None = None) -> bytes:
        """Raises FileNotFoundError, here as in `download`, if there is no such file."""
        bounds = {} if limit is None else {"start": 0, "end": limit}
        return self._request("read", name, lambda fs, path: bytes(fs.cat_file(path, **bounds)))

    def download(self, name: str, to: Path, check: Callable[[Path], object]) -> None:
        """`check` raises DataError if the file came damaged, and then it is fetched again."""

        def fetch(fs: Any, path: str) -> None:
            fs.get_file(path, str(to))
            check(to)

        self._request("read", name, fetch)

    def size(self, name: str) -> int:
        return self._request("read", name, lambda fs, path: int(fs.size(path) or 0))

    def write(self, name: str, content: bytes) -> None:
        self._request("write", name, lambda fs, path: fs.pipe_file(_with_parent(fs, path), content))

    def upload(self, name: str, file: Path) -> None:
        self._request(
            "write", name, lambda fs, path: fs.put_file(str(file), _with_parent(fs, path))
        )

    def names(self) -> list[str]:
        return list(self.listing())

    def listing(self) -> dict[str, int]:
        """The size of each entry, by name. A folder that does not exist has none."""

        def entries(fs: Any, path: str) -> dict[str, int]:
            try:
                found = fs.ls(path, detail=True)
            except FileNotFoundError:
                return {}
            if [entry["type"] for entry in found if entry["name"] == path] == ["file"]:
                raise UsageError(f"{self} is a file, and not a folder")
            below = (entry for entry in found if entry["name"].rstrip("/") != path)
            return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] for entry in below}

        return self._request("list", "", entries)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            try:
                self._request("delete", name, lambda fs, path: fs.rm_file(path))
            except FileNotFoundError:
                continue

    def read_manifest(self) -> Manifest:
        try:
            content = self.read(MANIFEST, limit=MAX_MANIFEST_BYTES + 1)
        except FileNotFoundError:
            raise NotFoundError(f"{self} is not a suite: it has no {MANIFEST}") from None
        manifest = parse_manifest(content, self / MANIFEST)
        for shard in manifest.shards:
            if shard.n_episodes is None or not (shard.md5 or "").isalnum():
                raise DataError(
                    f"{self / MANIFEST}: {shard.file} needs its md5 and n_episodes to be read from "
                    "a URL; copy the folder to this machine instead"
                )
        return manifest

    # Shards are fetched whole and checked against their md5s, so a reader needs no stamps.

    def stamps(self, manifest: Manifest) -> Stamps:
        return []

    def is_shard_unchanged(self, manifest: Manifest, stamps: Stamps, shard: int) -> bool:
        return True

    def read_steadily(self, read: Callable[[], T]) -> T:
        return read()

    def check_free(self, *, overwrite: bool) -> None:
        names = self.names()
        if not all(map(_OURS.fullmatch, names)):
            is_suite = MANIFEST in names and _manifest_if_any(self) is not None
            if not (is_suite and overwrite):
                raise occupied(self, is_suite=is_suite)

    @contextmanager
    def draft(self) -> Iterator[Draft]:
        with staging_folder(scratch() / "draft") as folder:
            try:
                yield RemoteDraft(self, folder)
            except BaseException:
                sent = {path.name for path in folder.glob("shard-*")}
                with suppress(OSError):
                    _delete_unlisted(self, _manifest_if_any(self), only=sent)
                raise

    @contextmanager
    def resumable_draft(self) -> Iterator[tuple[Draft, Place]]:
        records = replace(self, subfolder=UNFINISHED)
        with staging_folder(scratch() / "draft") as folder:
            yield RemoteDraft(self, folder), records
        with cleaning_up(self):
            records.delete(records.names())

    def _request(self, verb: str, name: str, action: Callable[[Any, str], T]) -> T:
        """Do `action` with the file system and the file's path there, trying again if it fails."""
        fs, path = self._locate(name)
        pauses = iter(RETRY_SECONDS)
        while True:
            try:
                fs.invalidate_cache()  # or a listing could be one from before another's write
                return action(fs, path)
            except UsageError:
                raise
            except Exception as error:  # each file system has errors of its own
                if isinstance(error, FileNotFoundError) and verb != "write":
                    raise FileNotFoundError(self / name) from None
                pause = None if isinstance(error, PermissionError) else next(pauses, None)
                if pause is None:
                    raise self._failure(verb, name, error) from None
            time.sleep(pause)

    def _locate(self, name: str) -> tuple[Any, str]:
        if is_offline():
            raise DownloadError(f"{self / name} is needed, but DOTIME_OFFLINE forbids requests")
        try:
            import fsspec

            # Asked for each time: fsspec keeps one for each process, and one fails after a fork.
            fs, folder = fsspec.core.url_to_fs(self.url)
        except ImportError as error:
            raise UsageError(
                f"{self} needs a package that is not installed ({error}). "
                "dotime's `remote` extra has those for S3 and HTTP"
            ) from None
        except Exception as error:
            raise self._failure("open", "", error) from None
        folder, mark, query = folder.partition("?") if "://" in folder else (folder, "", "")
        path = "/".join(filter(None, [folder.rstrip("/"), self.subfolder, name]))
        return fs, path + mark + query

    def _failure(self, verb: str, name: str, error: Exception) -> Exception:
        if isinstance(error, DataError):
            return error
        cause = _without_credentials(f"{type(error).__name__}: {error}")
        for secret in _secrets(self.url):
            cause = cause.replace(secret, "***")
        kind = AccessError if isinstance(error, PermissionError) else DownloadError
        return kind(f"cannot {verb} {self / name}: {cause}")


@dataclass(frozen=True)
class RemoteDraft(Draft):
    """`folder` gets an empty file for each shard that this machine sent, to undo a failure."""

    destination: Remote
    folder: Path

    def add_shard(self, stem: str, content: memoryview, md5: str) -> str:
        name = shard_name(stem, md5)
        with suppress(OSError):  # a worker on another machine has no such folder
            (self.folder / name).touch()
        self.destination.write(name, bytes(content))
        return name

    def shard_checker(self) -> Callable[[Shard], bool]:
        sizes = self.destination.listing()
        return lambda shard: sizes.get(shard.file) == shard.n_bytes

    def index_name(self, checksum: str) -> str:
        return f"dotime-index-{checksum[:12]}.bin"

    def publish(self, *, overwrite: bool) -> Published:
        remote, manifest = self.destination, read_manifest(self.folder)
        sizes = remote.listing()
        for shard in manifest.shards:
            if sizes.get(shard.file) != shard.n_bytes:
                raise DataError(f"{remote / shard.file}: this shard was written, but is not there")
        old = _manifest_if_any(remote) if MANIFEST in sizes else None
        remote.upload(str(manifest.index_file), self.folder / CARRIED_INDEX)
        remote.write(MANIFEST, (self.folder / MANIFEST).read_bytes())
        stale = {name for name in sizes if _OURS.fullmatch(name) and not name.startswith(".")}
        stale.update(shard.file for shard in (old.shards if old else ()))
        with cleaning_up(remote):
            _delete_unlisted(remote, manifest, only=stale)
        return Published(manifest, remote.stamps(manifest))


def _manifest_if_any(remote: Remote) -> Manifest | None:
    try:
        return remote.read_manifest()
    except (NotFoundError, DataError):
        return None


def _delete_unlisted(remote: Remote, manifest: Manifest | None, only: set[str]) -> None:
    listed = {manifest.index_file, *(shard.file for shard in manifest.shards)} if manifest else ()
    remote.delete(sorted(only.difference(listed)))


def is_url(reference: object) -> bool:
    return isinstance(reference, str) and bool(_URL.match(reference.strip()))


def is_offline() -> bool:
    """HF_HUB_OFFLINE is left to the Hub's own file system: it should not shut off S3."""
    from dotime.published.http import offline_variable  # `requests` is slow to import

    return offline_variable() == "DOTIME_OFFLINE"


def remote_at(url: str) -> Remote:
    location, mark, query = url.rpartition("?") if "?" in _USER.sub("", url) else (url, "", "")
    if location.lower().endswith(".zip") and not url.startswith("zip://"):
        raise UsageError(
            f"{Remote(url)} is a zip archive. Download it, or put zip://FOLDER:: before the URL, "
            "with the name of the suite's folder in it"
        )
    return Remote(location.removesuffix(f"/{MANIFEST}") + mark + query)


def _with_parent(fs: Any, path: str) -> str:
    """An object store has no folders, and would take this for a request to make a bucket."""
    if not fs.async_impl:
        fs.makedirs(path.rpartition("/")[0], exist_ok=True)
    return path


def _without_credentials(text: str) -> str:
    return _QUERY.sub("", _USER.sub("", text))


def _secrets(url: str) -> list[str]:
    """The parts of a URL that a message could repeat on their own, longest first."""
    users = [user.removesuffix("@").split(":", 1)[-1] for user in _USER.findall(url)]
    queries = _QUERY.findall(_USER.sub("", url))
    values = [pair.partition("=")[2] for query in queries for pair in query.split("&")]
    found = {form for secret in (*users, *values) for form in (secret, unquote(secret))}
    return sorted((secret for secret in found if len(secret) > 3), key=len, reverse=True)
