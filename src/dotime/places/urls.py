"""Take URLs apart, and keep the secrets in them and in storage options out of messages."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

# fsspec's own caches, as in simplecache::s3://lab/prior
CACHE_SCHEMES = ("simplecache", "filecache", "blockcache", "cached")

_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")
_CHAIN_JOINT = re.compile(r"::(?=/|[A-Za-z][\w+.-]*(?:://|::))")
# With these schemes, the name before the @ is a container or a bucket.
_CONTAINER = r"\b(?:abfss?|az|wasbs?|oci|ocilake)://[\w$.-]+@"
_USER = r"[^/:?\[\s]*:(?!\d+/)"  # digits after the colon are a host's port
_LOGINS = (
    rf"{_USER}[^/\s]*(?:/[^?\s]*)?@",  # this one does not run on to an @ in the query
    rf"{_USER}\S*@",  # a password may hold any character
    r"[^/?\s]*@",
)
_LOGIN = re.compile(rf"({_CONTAINER})|(?<=://)({'|'.join(_LOGINS)})")
_PASSWORD = re.compile(r"(://[^/:?\[\s]*):[^/?\s]*@")
_QUERY = re.compile(r"\?[^\s'\"]*")
_PUBLIC_OPTION = re.compile("endpoint|region|host|profile|project|account_name")


def is_url(reference: object) -> bool:
    return isinstance(reference, str) and bool(_URL.match(reference.strip()))


def links_of(url: str) -> list[str]:
    """Split a chained URL, such as zip://suite::s3://lab/all.zip. Most URLs have one link."""
    return _CHAIN_JOINT.split(url)


def scheme_of(link: str) -> str:
    return link.partition("://")[0].lower()


def without_caches(url: str) -> str:
    """Remove fsspec's caches from a chained URL.

    They never notice that a suite was replaced, and dotime keeps the shards in its own cache.
    """
    return "::".join(link for link in links_of(url) if scheme_of(link) not in CACHE_SCHEMES) or url


def split_query(url: str) -> tuple[str, str]:
    """Return the URL up to its query, and the query with its question mark."""
    query = _QUERY.search(_without_login(url))
    start = url.rindex(query[0]) if query and query[0] in url else len(url)
    return url[:start], url[start:]


def without_credentials(text: str) -> str:
    """Remove the login and the query of each URL in a text."""
    return _QUERY.sub("", _without_login(text))


def without_password(url: str) -> str:
    """Remove only a URL's password, and keep the user and query that identify the place."""
    return _PASSWORD.sub(r"\1@", url)


def without_secrets(message: str, url: str, options: Mapping[str, Any]) -> str:
    """Remove secrets from another library's message, which may quote the URL or the options."""
    logins = [login.removesuffix("@").split(":", 1)[-1] for _, login in _LOGIN.findall(url)]
    values = [pair.partition("=")[2] for pair in split_query(url)[1].split("&")]
    given = [
        value
        for name, value in flattened(options)
        if isinstance(value, str) and not _PUBLIC_OPTION.search(name)
    ]
    secrets = {form for text in (*logins, *values, *given) for form in (text, unquote(text))}
    message = without_credentials(message)
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) > 3:
            message = message.replace(secret, "***")
    return message


def flattened(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of nested options, with a name such as client_kwargs.endpoint_url."""
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _without_login(text: str) -> str:
    return _LOGIN.sub(r"\1", text)
