"""Validating a suite that users name."""

import os

from dotime.catalog.validation import validate_folder
from dotime.files import StrPath
from dotime.release.report import Report
from dotime.store.cache import cache_root
from dotime.suite.locate import SuiteLike, find_folder, source_of


def validate(suite: SuiteLike, *, cache_dir: StrPath | None = None) -> Report:
    """Check the checksums, every stored value and every row of every view against its contract.

    The report is true if all is well. A file that cannot be read at all raises DataError.
    """
    root = cache_root(cache_dir)
    if isinstance(suite, str | os.PathLike):
        return validate_folder(find_folder(suite, root), root)
    source = source_of(suite, root)
    stored = source.stored.current()
    return validate_folder(
        stored.folder, stored.root, repair=stored.repair, episodes=source.episodes
    )
