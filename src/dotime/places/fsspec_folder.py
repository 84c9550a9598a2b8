"""A suite that is read and written through fsspec, as on S3, Google Cloud Storage or Azure.

An object store cannot rename. So the shards of a new suite go straight to its URL, under names made
from their content, and they become a suite when the manifest arrives.
"""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from dotime.errors import DataError, DownloadError, NotFoundError, UsageError
from dotime.files import NO_ROOM, reporting_full_disk, scratch, staging_folder
from dotime.format.manifest import CARRIED_INDEX, MANIFEST, Manifest, Shard, read_manifest
from dotime.interrupts import abandonment
from dotime.places.place import (
    UNFINISHED,
    Draft,
    Place,
    Published,
    cleaning_up,
    occupied,
    shard_name,
)
from dotime.places.remote import AccessError, Remote
from dotime.places.urls import links_of, scheme_of, without_secrets

T = TypeVar("T")

RETRY_SECONDS = (0.2, 1.0, 3.0)  # the pause before each further try

# These are the files that dotime writes at a URL, besides the manifest. It deletes no others.
_OURS = re.compile(r"(shard-[\d-]+|dotime-index)-[0-9a-f]{12}\.(parquet|bin)|\.dotime-.*")
# For each group of schemes, the environment variables that choose the server or the account.
_SERVER_VARIABLES = {
    ("s3", "s3a"): ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE"),
    ("abfs", "abfss", "az"): ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_CONNECTION_STRING"),
    ("gs", "gcs"): ("STORAGE_EMULATOR_HOST",),
    ("hf",): ("HF_ENDPOINT",),
}

# A forked child shares its parent's sockets and event queue. If it freed a file system that it
# inherited, it would take the sockets off that queue, and the parent's next request would stall.
# fsspec forgets its file systems in the child, so they are kept alive here.
_kept_alive: dict[tuple[int, int, Remote], Any] = {}


class FsspecFolder(Remote):
    def write(self, name: str, content: bytes) -> None:
        self._request("write", name, lambda fs, path: fs.pipe_file(_with_parent(fs, path), content))

    def upload(self, name: str, file: Path) -> None:
        self._request(
            "write", name, lambda fs, path: fs.put_file(str(file), _with_parent(fs, path))
        )

    def names(self) -> list[str]:
        return list(self.listing())

    def listing(self) -> dict[str, int]:
        """Return the size of each entry, by name. A folder that does not exist has none."""

        def entries(fs: Any, path: str) -> dict[str, int]:
            try:
                found = fs.ls(path, detail=True)
            except FileNotFoundError:
                return {}
            if [entry["type"] for entry in found if entry["name"] == path] == ["file"]:
                raise UsageError(f"{self} is a file, and not a folder")
            below = (entry for entry in found if entry["name"].rstrip("/") != path)
            return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] for entry in below}

        return self._ask("", lambda: self._request("list", "", entries))

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            try:
                self._request("delete", name, lambda fs, path: fs.rm_file(path))
            except FileNotFoundError:
                continue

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

    def _settings(self) -> Mapping[str, Any]:
        schemes = {scheme_of(link) for link in links_of(self.url)}
        with self._opening():
            from fsspec.config import conf  # from its files and FSSPEC_ variables
        variables = {
            name: os.environ[name]
            for group, names in _SERVER_VARIABLES.items()
            for name in names
            if schemes.intersection(group) and os.environ.get(name)
        }
        configured = {scheme: conf.get(scheme, {}) for scheme in schemes}
        return {"options": self.options, "variables": variables, "configured": configured}

    def _read(self, name: str, limit: int | None) -> bytes:
        bounds = {} if limit is None else {"start": 0, "end": limit}
        return self._request("read", name, lambda fs, path: bytes(fs.cat_file(path, **bounds)))

    def _size(self, name: str) -> int:
        return self._request("read", name, lambda fs, path: int(fs.size(path) or 0))

    def _download(self, name: str, to: Path) -> None:
        self._request("read", name, lambda fs, path: fs.get_file(path, str(to)))

    def _request(self, verb: str, name: str, action: Callable[[Any, str], T]) -> T:
        """Do `action` with the file system and the file's path there, trying again if it fails."""
        self._require_online(name)
        fs, folder = self._file_system()
        path = "/".join(filter(None, [folder.rstrip("/"), self.subfolder, name]))
        pauses = iter(RETRY_SECONDS)
        while True:
            try:
                fs.invalidate_cache()  # Otherwise a listing could predate another process's write.
                return action(fs, path)
            except UsageError:
                raise
            except Exception as error:  # each file system has errors of its own
                if isinstance(error, FileNotFoundError) and verb != "write":
                    raise FileNotFoundError(self / name) from None
                if isinstance(error, OSError) and error.errno in NO_ROOM:
                    # In a read, the full disk is the local one, and the caller names the file.
                    with reporting_full_disk(self / name) if verb == "write" else nullcontext():
                        raise
                pause = None if isinstance(error, PermissionError) else next(pauses, None)
                if pause is None or abandonment().wait(pause):
                    raise self._failure(verb, name, error) from None

    def _file_system(self) -> tuple[Any, str]:
        """Return fsspec's file system for this process and thread, and the folder's path in it."""
        from dotime.published.http import timeout_seconds  # `requests` is slow to import

        with self._opening():
            from fsspec.core import url_to_fs

            fs, folder = url_to_fs(self.url, **_copied(self.options))
        _kept_alive[os.getpid(), threading.get_ident(), self] = fs
        if "?" in folder:
            raise UsageError(
                f"{self}: this kind of URL takes no query after a '?', which would become part of "
                "each file's name. Pass a token or other settings as storage_options"
            )
        if "s3" in fs.protocol and os.environ.get("DOTIME_TIMEOUT"):
            fs.connect_timeout = fs.read_timeout = timeout_seconds()  # `config_kwargs` overrule it
        return fs, folder

    @contextmanager
    def _opening(self) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            raise UsageError(
                f"{self} needs a package that is not installed ({error}). "
                "dotime's `remote` extra has fsspec, and what S3 needs"
            ) from None
        except Exception as error:
            raise self._failure("open", "", error) from None

    def _failure(self, verb: str, name: str, error: Exception) -> DownloadError:
        cause = without_secrets(f"{type(error).__name__}: {error}", self.url, self.options)
        kind = AccessError if isinstance(error, PermissionError) else DownloadError
        return kind(f"cannot {verb} {self / name}: {cause}")


@dataclass(frozen=True)
class RemoteDraft(Draft):
    """A draft whose shards are uploaded directly to their destination.

    `folder` gets an empty file for each shard that this machine sent, so a failure can delete them.
    """

    destination: FsspecFolder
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


def _manifest_if_any(remote: FsspecFolder) -> Manifest | None:
    try:
        return remote.read_manifest()
    except (NotFoundError, DataError):
        return None


def _delete_unlisted(remote: FsspecFolder, manifest: Manifest | None, only: set[str]) -> None:
    listed = {manifest.index_file, *(shard.file for shard in manifest.shards)} if manifest else ()
    remote.delete(sorted(only.difference(listed)))


def _with_parent(fs: Any, path: str) -> str:
    """Create the path's folder, except on an object store, where that would create a bucket."""
    if not fs.async_impl:
        fs.makedirs(path.rpartition("/")[0], exist_ok=True)
    return path


def _copied(options: Mapping[str, Any]) -> dict[str, Any]:
    """Copy nested options. fsspec changes them in place, which would change the place's key."""
    return {
        name: _copied(value) if isinstance(value, dict) else value
        for name, value in options.items()
    }
