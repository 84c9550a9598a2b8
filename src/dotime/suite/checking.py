"""Validating a suite that users name."""

import os

from dotime.catalog.validation import validate_folder
from dotime.files import StrPath, require_utf8
from dotime.release.publish import read_steadily
from dotime.release.report import Report
from dotime.store.cache import cache_root
from dotime.suite.locate import SuiteLike, find_folder, source_of


def validate(suite: SuiteLike, *, cache_dir: StrPath | None = None) -> Report:
    """Check the checksums, every stored value and every row of every view against its contract.

    The report is true if all is well. A file that cannot be read at all raises DataError.
    """
    root = cache_root(cache_dir)
    if isinstance(suite, str | os.PathLike):
        folder = find_folder(suite, root)
        require_utf8(folder)
        return read_steadily(folder, lambda: validate_folder(folder, root))
    source = source_of(suite, root)

    def check() -> Report:
        stored = source.stored.current()
        return validate_folder(
            stored.folder, stored.root, repair=stored.repair, episodes=source.episodes
        )

    return read_steadily(source.stored.folder, check)
