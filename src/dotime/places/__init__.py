"""The places where a suite can be stored: a folder on this machine, or a URL.

`Place` is the interface. Other packages read and write through it, whichever kind they are given.
"""

import os
from pathlib import Path
from urllib.parse import unquote

from dotime.files import StrPath, require_local
from dotime.places.folder import Folder
from dotime.places.place import Draft, Place
from dotime.places.remote import is_url, remote_at

__all__ = ["Draft", "Folder", "Place", "is_url", "place_of"]


def place_of(reference: StrPath) -> Place:
    """Return the place that a user means by a path or a URL."""
    text = os.fspath(reference)
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    elif is_url(text):
        return remote_at(text.strip())
    require_local(Path(text))
    return Folder(Path(text).expanduser().resolve())
