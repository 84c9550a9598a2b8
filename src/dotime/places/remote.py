"""The base class for suites at a URL, whichever protocol is used to read them.

A URL and its storage options can hold secrets. A `Remote` keeps them when it is pickled, but it
prints without them, and its key in the cache is a digest.
"""

import re
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from dotime.errors import DataError, DownloadError, NotFoundError
from dotime.files import digest
from dotime.format.manifest import MANIFEST, MAX_MANIFEST_BYTES, Manifest, parse_manifest
from dotime.interrupts import abandonable
from dotime.places.place import Place, SuiteStamps
from dotime.places.urls import (
    flattened,
    links_of,
    scheme_of,
    without_credentials,
    without_password,
)

T = TypeVar("T")

DOWNLOAD_ATTEMPTS = 4  # the most attempts for a file that keeps arriving damaged

_PASSWORD_OPTION = re.compile("password|passphrase|secret", re.IGNORECASE)


class AccessError(DownloadError):
    """The host denied access. S3 also does so for a missing file in a folder it may not list."""


@dataclass(frozen=True, repr=False)
class Remote(Place):
    """A suite at a URL. Each method raises FileNotFoundError if its file does not exist."""

    url: str
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    subfolder: str = ""  # below the URL's own path
    path = None

    def __repr__(self) -> str:
        return "/".join(filter(None, [without_credentials(self.url).rstrip("/"), self.subfolder]))

    @property
    def key(self) -> str:
        """A digest of the URL and the settings, any of which can change where the URL leads.

        Passwords are left out, because a weak one could be guessed from the digest.
        """
        settings = flattened(self._settings())
        counted = sorted(pair for pair in settings if not _PASSWORD_OPTION.search(pair[0]))
        return digest(without_password(self.url), self.subfolder, counted)

    @property
    def offline_variable(self) -> str | None:
        from dotime.published.http import offline_variable  # `requests` is slow to import

        # Clusters often set HF_HUB_OFFLINE for their models, and still read from their own store.
        return offline_variable(for_hub="hf" in map(scheme_of, links_of(self.url)))

    def __truediv__(self, name: str) -> str:
        return f"{self}/{name}"

    def read(self, name: str, limit: int | None = None) -> bytes:
        return self._ask(name, lambda: self._read(name, limit))

    def size(self, name: str) -> int:
        return self._ask(name, lambda: self._size(name))

    def download(self, name: str, to: Path, check: Callable[[Path], object]) -> None:
        """Download a file, and try again if `check` raises DataError because it is damaged."""
        for remaining in reversed(range(DOWNLOAD_ATTEMPTS)):
            to.write_bytes(b"")
            self._ask(name, lambda: self._download(name, to))
            try:
                check(to)
                return
            except DataError:
                if not remaining:
                    raise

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

    def stamps(self, manifest: Manifest) -> SuiteStamps:
        return []

    def is_shard_unchanged(self, manifest: Manifest, stamps: SuiteStamps, shard: int) -> bool:
        return True

    def read_consistently(self, read: Callable[[], T]) -> T:
        return read()

    def _ask(self, name: str, request: Callable[[], T]) -> T:
        """Make a read-only request on a thread that Ctrl-C can abandon if it stalls."""
        self._require_online(name)
        return abandonable(request)

    def _require_online(self, name: str) -> None:
        if variable := self.offline_variable:
            raise DownloadError(f"{self / name} is needed, but {variable} forbids requests")

    @abstractmethod
    def _settings(self) -> Mapping[str, Any]:
        """Return the settings that decide where the URL leads."""

    @abstractmethod
    def _read(self, name: str, limit: int | None) -> bytes: ...

    @abstractmethod
    def _size(self, name: str) -> int: ...

    @abstractmethod
    def _download(self, name: str, to: Path) -> None: ...
