"""Find the cache folder, and list the suites that it holds."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from dotime.errors import DataError
from dotime.files import StrPath, path_text, require_utf8
from dotime.format.first_release import (
    restore_all_interrupted,
)
from dotime.format.manifest import Manifest, is_suite_folder, read_manifest


def cache_root(cache_dir: StrPath | None = None) -> Path:
    given = None if cache_dir is None else path_text(cache_dir)
    root = Path(given or os.environ.get("DOTIME_CACHE") or "~/.cache/dotime").expanduser().resolve()
    require_utf8(root)
    return root


class Cached(NamedTuple):
    name: str
    version: str
    manifest: Manifest | None  # None if it cannot be read


def cached_suites(root: Path) -> dict[Path, Cached]:
    """List the cached suites by name, oldest version first. Damaged ones are included."""
    restore_all_interrupted(root)
    found = {}
    for folder in filter(is_suite_folder, root.glob("[!.]*")):
        try:
            manifest = read_manifest(folder)
        except (DataError, OSError):
            named = re.fullmatch(r"(.+)-([0-9].*)", folder.name)
            if named:
                found[folder] = Cached(named[1], named[2], None)
        else:
            if folder.name == f"{manifest.name}-{manifest.version}":  # not someone's backup
                found[folder] = Cached(manifest.name, manifest.version, manifest)
    return dict(
        sorted(found.items(), key=lambda item: (item[1].name, version_order(item[1].version)))
    )


def version_order(version: str) -> list[tuple[int, str]]:
    """Return a sort key in which numbers compare as numbers, and 1.0rc1 comes before 1.0."""
    parts = re.findall(r"[0-9]+|[^0-9.]+", version)
    return [*((int(part), "") if part.isdecimal() else (-2, part) for part in parts), (-1, "")]
