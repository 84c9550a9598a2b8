"""HTTP GET with timeouts, bounded retries and resumption.

Messages are built from status codes and exception types alone, never from what a server or
`requests` says: that could hold a token or a signed URL.
"""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import IO, NamedTuple, TypeVar

import requests
from urllib3.exceptions import ReadTimeoutError

from dotime.errors import DownloadError, UsageError
from dotime.version import VERSION

T = TypeVar("T")

ATTEMPTS = 4  # in a row without progress
MAX_ATTEMPTS = 40
FIRST_PAUSE = 0.5  # seconds, doubled each time
MAX_PAUSE = 300
MAX_FILE_BYTES = 16 << 30
# Zenodo has answered the default agent of `requests` with 403. The URL is the benchmark's paper.
USER_AGENT = f"dotime/{VERSION} (+https://arxiv.org/abs/2607.27263)"
CAUSES = {
    401: "a missing or wrong login or token, or no such repository",
    403: "refused",
    404: "not found",
    410: "deleted",
}


class ServiceError(DownloadError):
    """This service cannot supply the suite, though another may. `status` is its HTTP status."""

    def __init__(self, cause: str, *, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


class Transient(Exception):
    """A temporary failure, after which the request should be tried again."""

    def __init__(self, cause: str, *, wait: float = 0, status: int | None = None) -> None:
        super().__init__(cause)
        self.wait, self.status, self.progressed = wait, status, False


class SessionWithoutNetrc(requests.Session):
    """A session that ignores ~/.netrc. `trust_env = False` would also ignore proxies and CAs."""

    def __init__(self, private_headers: Iterable[str]) -> None:
        super().__init__()
        self._private_headers = ["Authorization", *private_headers]

    def rebuild_auth(
        self, prepared_request: requests.PreparedRequest, response: requests.Response
    ) -> None:
        """On a redirect, drop credentials if the host or port changes, and never add any."""
        old, new = response.request.url, prepared_request.url
        if self.should_strip_auth(old, new):  # type: ignore[no-untyped-call]
            for name in self._private_headers:
                prepared_request.headers.pop(name, None)


class Reply(NamedTuple):
    content: bytes
    url: str  # after any redirects


@dataclass
class Client:
    token: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # for the first host only
    cancelled: threading.Event = field(default_factory=threading.Event)

    def retrying(self, what: str, attempt: Callable[[], T]) -> T:
        failures = 0
        for count in range(1, MAX_ATTEMPTS + 1):
            try:
                return attempt()
            except ServiceError as error:
                raise ServiceError(f"{what}: {error}", status=error.status) from None
            except Transient as error:
                cause, wait, status = str(error), error.wait, error.status
                failures = 1 if error.progressed else failures + 1
            if wait > MAX_PAUSE:
                raise ServiceError(f"{what}: {cause}, and asks for a wait of {wait:.0f} s")
            if wait > 5:
                logging.getLogger("dotime").warning("%s: %s; waiting %.0f s", what, cause, wait)
            pause = max(wait, FIRST_PAUSE * 2 ** (failures - 1))
            if failures == ATTEMPTS or count == MAX_ATTEMPTS or self.cancelled.wait(pause):
                break
        raise ServiceError(f"{what}: {cause} (tried {count} times)", status=status)

    def read(self, url: str, limit: int) -> Reply:
        content = bytearray()
        with self._get(url) as response:
            for chunk in response.iter_content(1 << 16):
                content += chunk
                if len(content) > limit:
                    raise ServiceError(f"the answer is larger than {limit:,} bytes")
        return Reply(bytes(content), response.url)

    def size(self, url: str) -> int:
        """Return a file's size, or 0 if it is unknown. It uses GET, as signed links may forbid
        HEAD.
        """
        with self._get(url, "0-0") as response:
            header = "Content-Range" if response.status_code == 206 else "Content-Length"
            size = response.headers.get(header, "").rpartition("/")[2]
        return int(size) if size.isdecimal() else 0

    def download(
        self,
        what: str,
        url: str,
        file: IO[bytes],
        *,
        size: int | None = None,
        advance: Callable[[int], object] = lambda _: None,
        verify: Callable[[], object] = lambda: None,
    ) -> None:
        """Fill `file`, resuming after failures. `verify` may empty it and raise Transient."""
        furthest = file.tell()

        def attempt() -> None:
            nonlocal furthest
            try:
                if file.tell() != size:
                    self._append(url, file, size or MAX_FILE_BYTES, advance)
                if size and file.tell() < size:
                    raise Transient("the connection was cut")
            except Transient as error:
                error.progressed = file.tell() > furthest
                furthest = max(furthest, file.tell())
                raise
            finally:
                file.flush()
            verify()

        self.retrying(what, attempt)

    def _append(
        self, url: str, file: IO[bytes], limit: int, advance: Callable[[int], object]
    ) -> None:
        """Add the rest of `url` to `file`, or start the file again if the server insists."""
        offset = file.seek(0, os.SEEK_END)
        with self._get(url, f"{offset}-" if offset else "") as response:
            resumed = response.headers.get("Content-Range", "").startswith(f"bytes {offset}-")
            if not (response.status_code == 206 and resumed):
                advance(-offset)
                file.seek(0)
                file.truncate()
                if response.status_code != 200:
                    raise Transient("the server would not resume at the right place")
            for chunk in response.iter_content(1 << 16):
                if self.cancelled.is_set():
                    raise ServiceError("cancelled")
                if file.tell() + len(chunk) > limit:
                    raise ServiceError(f"the answer is larger than {limit:,} bytes")
                advance(file.write(chunk))

    @contextmanager
    def _get(self, url: str, byte_range: str = "") -> Iterator[requests.Response]:
        if self.cancelled.is_set():
            raise ServiceError("cancelled")
        headers = {"User-Agent": USER_AGENT, **self.headers, "Accept-Encoding": "identity"}
        if byte_range:
            headers["Range"] = f"bytes={byte_range}"
        timeout = timeout_seconds()
        try:
            # `auth` is given even with no token, since `requests` would fill it from ~/.netrc.
            with (
                SessionWithoutNetrc(self.headers) as session,
                session.get(
                    url, headers=headers, auth=self._authorise, timeout=timeout, stream=True
                ) as response,
            ):
                _check(response, is_ranged=bool(byte_range))
                yield response
        except requests.exceptions.SSLError:
            raise ServiceError("the TLS certificate or handshake was refused") from None
        except requests.exceptions.ChunkedEncodingError:
            raise Transient("the connection was cut") from None
        except (requests.Timeout, requests.ConnectionError) as error:
            # A silence in the middle of an answer arrives as a ConnectionError.
            if isinstance(error, requests.Timeout) or isinstance(error.args[0], ReadTimeoutError):
                raise Transient(f"no answer for {timeout:g} s") from None
            raise Transient("no connection") from None
        except (requests.RequestException, ValueError) as error:
            raise ServiceError(f"the request failed ({type(error).__name__})") from None

    def _authorise(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self.token:
            request.headers["Authorization"] = f"Bearer {self.token}"
        else:
            request.prepare_auth(None)  # a login that the user wrote into the host's URL
        return request


def _check(response: requests.Response, *, is_ranged: bool) -> None:
    status = response.status_code
    is_page = "html" in response.headers.get("Content-Type", "")
    if status in (429, 503):
        cause = "rate limited (HTTP 429)" if status == 429 else "unavailable (HTTP 503)"
        raise Transient(cause, wait=_requested_wait(response))
    if status >= 500 or status == 408:
        raise Transient(f"server error (HTTP {status})")
    if status == 403 and response.history:
        # The next attempt gets a new link.
        raise Transient("the signed link was refused (HTTP 403)", status=status)
    if status == 416 and is_ranged:
        return
    if status not in (200, 206):
        raise ServiceError(f"{CAUSES.get(status, 'failed')} (HTTP {status})", status=status)
    if is_page:
        raise ServiceError(
            "got an HTML page instead of the file; a proxy or login may be in the way",
            status=status,
        )


def _requested_wait(response: requests.Response) -> float:
    headers, waits = response.headers, [0.0]
    after = headers.get("Retry-After", "")
    with suppress(ValueError):
        if after.isdigit():
            waits.append(int(after))
        else:
            waits.append(parsedate_to_datetime(after).timestamp() - time.time())
    if response.status_code == 429:
        with suppress(ValueError):
            waits.append(int(headers.get("X-RateLimit-Reset", "")) - time.time())
        waits += map(int, re.findall(r";\s*t=([0-9]{1,9})", headers.get("RateLimit", "")))
    return max(waits)


def hub_host() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def offline_variable(*, for_hub: bool = True) -> str | None:
    """Return the environment variable that forbids requests, if one does."""
    for variable in ("DOTIME_OFFLINE", "HF_HUB_OFFLINE") if for_hub else ("DOTIME_OFFLINE",):
        if os.environ.get(variable, "").strip().upper() in ("1", "ON", "YES", "TRUE"):
            return variable
    return None


def timeout_seconds() -> float:
    text = os.environ.get("DOTIME_TIMEOUT") or "30"
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not float(text):
        raise UsageError(f"DOTIME_TIMEOUT must be a positive number of seconds, not {text!r}")
    return float(text)
