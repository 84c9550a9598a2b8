"""Suites that dotime reads with its own downloader: on a web server, or on the Hugging Face Hub.

Neither needs another package, and neither can be written.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, NoReturn
from urllib.parse import quote, unquote

from dotime.errors import DownloadError, UsageError, first_few
from dotime.interrupts import abandonment
from dotime.places.remote import AccessError, Remote
from dotime.places.urls import split_query
from dotime.published.http import MAX_FILE_BYTES, Client, ServiceError, hub_host

_HUB_URL = re.compile(
    r"hf://(?:models/|(?P<kind>datasets/|spaces/))?+(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/?]+))?(?P<folder>/[^?]*)?",
    re.IGNORECASE,
)


class WebFolder(Remote):
    OPTIONS: ClassVar[dict[str, tuple[type, ...]]] = {"headers": (Mapping,)}
    HOW_TO_WRITE = "Save the suite in a folder, and copy that to the server"

    def check_arguments(self) -> None:
        for name, value in self.options.items():
            if name not in self.OPTIONS:
                known = first_few(list(self.OPTIONS))
                raise UsageError(f"{self} has no storage option {name!r}; it takes {known}")
            if not isinstance(value, self.OPTIONS[name]):
                raise UsageError(f"the storage option {name!r} cannot be a {type(value).__name__}")

    def address(self, name: str) -> str:
        """Return the URL that a file is requested from."""
        location, query = split_query(self.url.partition("#")[0])
        return f"{location.rstrip('/')}/{quote(name)}{query}"

    def _client(self) -> Client:
        return Client(headers=self.options.get("headers", {}), cancelled=abandonment())

    def _settings(self) -> Mapping[str, Any]:
        return self.options

    def _read(self, name: str, limit: int | None) -> bytes:
        address, most = self.address(name), limit or MAX_FILE_BYTES
        with self._requesting(name) as client:
            return client.retrying(self / name, lambda: client.read(address, most).content)

    def _size(self, name: str) -> int:
        with self._requesting(name) as client:
            return client.retrying(self / name, lambda: client.size(self.address(name)))

    def _download(self, name: str, to: Path) -> None:
        # "r+" does not make the file again if the caller has given up and deleted it.
        with self._requesting(name) as client, to.open("r+b") as file:
            client.download(self / name, self.address(name), file)

    @contextmanager
    def _requesting(self, name: str) -> Iterator[Client]:
        try:
            yield self._client()
        except ServiceError as error:
            if error.status in (404, 410):
                raise FileNotFoundError(self / name) from None
            # Status 200 here means an HTML page, which some hosts send for a missing file.
            kind = AccessError if error.status in (200, 401, 403) else DownloadError
            raise kind(f"cannot read {error}") from None

    def _refuse_writing(self) -> NoReturn:
        raise UsageError(f"{self} can only be read. {self.HOW_TO_WRITE}")

    def write(self, name: str, content: bytes) -> NoReturn:
        self._refuse_writing()

    def names(self) -> NoReturn:
        self._refuse_writing()

    def delete(self, names: Iterable[str]) -> NoReturn:
        self._refuse_writing()

    def check_free(self, *, overwrite: bool) -> NoReturn:
        self._refuse_writing()

    def draft(self) -> NoReturn:
        self._refuse_writing()

    def resumable_draft(self) -> NoReturn:
        self._refuse_writing()


class HubFolder(WebFolder):
    """A folder in a repository, such as hf://datasets/OWNER/NAME@REVISION/FOLDER.

    The manifest names every file, so nothing is listed, and the Hub's API is never called.
    """

    OPTIONS: ClassVar[dict[str, tuple[type, ...]]] = {
        "token": (str, bool, type(None)),
        "endpoint": (str, type(None)),
    }
    HOW_TO_WRITE = (
        'Each file would be a commit of its own. Use dotime.export(suite, FOLDER, to="hub"), '
        "and upload that folder"
    )

    def check_arguments(self) -> None:
        super().check_arguments()
        self.address("")

    def address(self, name: str) -> str:
        parts = _HUB_URL.fullmatch(self.url)
        if parts is None:
            raise UsageError(
                f"{self} should look like hf://datasets/OWNER/NAME, perhaps with @REVISION and "
                '/FOLDER after it. Pass a token as storage_options={"token": ...}'
            )
        repository = f"{self._host()}/{parts['kind'] or ''}{parts['repository']}"
        revision = quote(unquote(parts["revision"] or "main"), safe="")
        file = f"{(parts['folder'] or '').rstrip('/')}/{name}"
        return f"{repository}/resolve/{revision}{quote(file)}"

    def _host(self) -> str:
        return str(self.options.get("endpoint") or hub_host()).rstrip("/")

    def _settings(self) -> Mapping[str, Any]:
        return {"endpoint": self._host()}

    def _client(self) -> Client:
        return Client(self._token(), cancelled=abandonment())

    def _token(self) -> str | None:
        given = self.options.get("token")
        if given is False or isinstance(given, str):
            return given or None
        try:
            from huggingface_hub.utils import get_token_to_send
        except ImportError:
            return os.environ.get("HF_TOKEN", "").strip()
        # This also finds the token of `hf auth login`.
        token: str | None = get_token_to_send(given)
        return token
