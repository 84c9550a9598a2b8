"""The places where a suite can be stored: a folder on this machine, or a URL.

`Place` is the interface. Other packages read and write through it, whichever kind they are given.
"""

from pathlib import Path

from dotime.files import StrPath, path_of_file_url, path_text, require_local
from dotime.places.folder import Folder
from dotime.places.place import Draft, Place
from dotime.places.remote import is_url, remote_at

__all__ = ["Draft", "Folder", "Place", "is_url", "place_of"]


def place_of(reference: StrPath) -> Place:
    """Return the place that a user means by a path or a URL."""
    text = path_text(reference)
    if text.startswith("file://"):
        text = path_of_file_url(text)
    elif is_url(text):
        return remote_at(text.strip())
    require_local(Path(text))
    return Folder(Path(text).expanduser().resolve())
