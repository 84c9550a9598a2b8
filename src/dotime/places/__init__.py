"""The places where a suite can be stored: a folder on this machine, or a URL.

`Place` is the interface, in `place.py`. Other packages read and write through it, so they need not
know which kind they have. `place_of` makes one from a path or a URL.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from dotime.errors import UsageError, wrong_kind
from dotime.files import StrPath, path_of_file_url, path_text, require_local
from dotime.format.manifest import MANIFEST
from dotime.places import urls
from dotime.places.folder import Folder
from dotime.places.fsspec_folder import FsspecFolder
from dotime.places.place import Draft, Place
from dotime.places.urls import is_url

__all__ = ["Draft", "Folder", "Place", "StorageOptions", "is_url", "place_of"]

StorageOptions: TypeAlias = Mapping[str, Any] | None


def place_of(reference: StrPath, storage_options: StorageOptions = None) -> Place:
    """Return the place that a user means by a path or a URL. A path needs no options."""
    if not isinstance(storage_options, Mapping | None):
        raise wrong_kind("storage_options", "a dict", storage_options)
    text = path_text(reference)
    if is_url(text):
        text = urls.without_caches(text.strip())
    if text.startswith("file://"):
        text = path_of_file_url(text)
    elif is_url(text):
        return _remote_at(text, storage_options or {})
    require_local(Path(text))
    return Folder(Path(text).expanduser().resolve())


def _remote_at(url: str, given: Mapping[str, Any]) -> Place:
    location, query = urls.split_query(url)
    scheme, is_chained = urls.scheme_of(url), len(urls.links_of(url)) > 1
    if location.lower().endswith(".zip") and not is_chained:
        raise UsageError(
            f"{urls.without_credentials(url)} is a zip archive. Download it, or put zip://FOLDER:: "
            "before the URL, with the name of the suite's folder in it"
        )
    location = location.removesuffix(f"/{MANIFEST}")
    url = (location if location.endswith("://") else location.removesuffix("/")) + query
    options = {name: value for name, value in given.items() if name not in urls.CACHE_SCHEMES}
    # The Hub's buckets have no commits, so fsspec can write them like any other store.
    if is_chained or scheme not in ("http", "https", "hf") or url.startswith("hf://buckets/"):
        return FsspecFolder(url, options)
    from dotime.places.web import HubFolder, WebFolder  # `requests` is slow to import

    if isinstance(options.get(scheme), Mapping):  # as fsspec allows: {"https": {...}}
        options |= options.pop(scheme)
    place = (HubFolder if scheme == "hf" else WebFolder)(url, options)
    place.check_arguments()
    return place
