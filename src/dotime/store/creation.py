"""Making a suite folder from episodes: written aside, validated, and only then put in place."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dotime.errors import DataError, UsageError
from dotime.files import remove_abandoned, require_utf8, scratch, staging_folder
from dotime.format.manifest import read_manifest
from dotime.format.replacement import check_destination, publish
from dotime.format.writer import Content, write_suite
from dotime.published.registry import release_in, releases
from dotime.store import cache
from dotime.store.admission import Admitted, admit_verified
from dotime.store.decoding import EpisodeError
from dotime.store.first_open import ensure_index
from dotime.store.forks import require_polars


def create_suite(
    episodes: Content,
    destination: Path,
    root: Path,
    header: Mapping[str, Any],
    section: Mapping[str, Any],
    *,
    overwrite: bool = False,
    repair: bool = True,
) -> Admitted:
    """`header` is the manifest's name, version and free keys; `section` its "dotime" section."""
    require_polars("writing a suite")
    require_utf8(destination)
    _refuse_reserved_name(destination, root, header["name"])
    check_destination(destination, overwrite=overwrite)
    remove_abandoned(destination.parent)
    # Inside a folder that exists, since its parent may be read-only or on another disk.
    with staging_folder(destination / "new" if destination.is_dir() else destination) as staged:
        write_suite(episodes, staged, header, section)
        try:
            facts = ensure_index(staged, read_manifest(staged), root, repair=repair, hashed=True)
        except EpisodeError as error:
            raise DataError(f"episode {error.episode}: {error.cause}") from None
        check_destination(destination, overwrite=overwrite)  # writing may have taken long
        try:
            published = publish(staged, destination, replace=overwrite, keep_names=False)
        except FileExistsError:
            check_destination(destination, overwrite=overwrite)  # another writer was first
            raise
    return admit_verified(destination, root, repair, published, facts)


def create_temporary(
    episodes: Content, header: Mapping[str, Any], section: Mapping[str, Any]
) -> Admitted:
    """A suite of exactly these episodes, which lasts as long as this process."""
    root = scratch()
    folder = root / "suites" / os.urandom(8).hex()
    return create_suite(episodes, folder, root, header, section, repair=False)


def _refuse_reserved_name(destination: Path, root: Path, name: str) -> None:
    """Whoever loads a published name from a cache must get the published data."""
    reserved = name.lower() in map(str.lower, (*releases(), "demo")) or release_in(destination.name)
    if reserved and destination.parent in (root, cache.cache_root()):
        raise UsageError(
            f"{destination}: in the cache, a published name is kept for that suite's own data; "
            "choose another name, or a path outside the cache"
        )
