"""A folder to upload: a suite, with its data set card and its Croissant metadata.

Hosts and their readers go by the card and by a pattern of file names, not by the manifest. So no
kill may leave a card beside another suite's shards, and no other file may fit the pattern.
"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from dotime.errors import DataError, UsageError, first_few
from dotime.files import staging_folder
from dotime.format.manifest import CARRIED_INDEX, MANIFEST, manifest_text, read_manifest
from dotime.format.shards import md5_of
from dotime.places import Folder
from dotime.places.replacement import publish
from dotime.progress import progress
from dotime.store.admission import Admitted, forget
from dotime.store.indexing import copy_carried_index
from dotime.suite import cards
from dotime.suite.benchmark_suite import BenchmarkSuite
from dotime.views.source import Source
from dotime.writing.creation import Destination

CARD_FILES = (cards.CARD, cards.CROISSANT)
UNFINISHED = ".dotime-export"  # marks a folder as an export while it has no cards


def write_upload(suite: BenchmarkSuite, folder: Path, *, overwrite: bool) -> None:
    stored = suite.source.stored
    if not stored.meta.license.strip():
        raise UsageError(
            f"{stored} has no licence, so nobody could use it. Give it one, as in "
            f'suite.save(path, license="CC-BY-4.0"), or as "license" in its {MANIFEST}'
        )
    if not len(suite):
        raise UsageError(f"there is no episode of {stored} to export")
    _check_destination(folder, stored, overwrite=overwrite)
    contents = cards.contents_of(suite.source)
    with Folder(folder).draft() as draft:
        staged = draft.folder / "upload"
        if _can_be_copied(suite.source):
            _copy_files(stored.current(), staged)
        else:
            saved = suite.save(staged).source.stored
            forget(saved.folder, saved.root)  # the cache would keep its index under this path
        to_fill = cards.write_cards(staged, contents)
        _check_destination(folder, stored, overwrite=overwrite)  # writing may have taken long
        with _replacing_cards(staged, folder):
            publish(staged, folder, replace=overwrite)
    logging.getLogger("dotime").warning(
        "Before you upload, add to %s what only you know: %s. %s explains each.",
        folder / cards.CROISSANT,
        ", ".join(to_fill),
        cards.CARD,
    )


def _check_destination(folder: Path, original: Admitted, *, overwrite: bool) -> None:
    """Only an earlier export may be replaced: any other suite could be the only copy."""
    Destination(Folder(folder), original.root, overwrite=True).check(original.manifest.name)
    if not (folder / MANIFEST).exists():
        return
    manifest = read_manifest(folder)
    if folder == original.folder.path:
        raise UsageError(f"{folder} is the suite that is being exported; choose another folder")
    has_cards = bool(manifest.dotime) and (folder / cards.CROISSANT).exists()
    if not has_cards and not (folder / UNFINISHED).exists():
        raise UsageError(f"{folder} holds a suite that is no earlier export; choose another folder")
    if not overwrite:
        raise UsageError(
            f"{folder} already holds an export; --overwrite (overwrite=True) replaces it, with "
            f"anything that you added to {cards.CARD} and {cards.CROISSANT}"
        )
    listed = {shard.file for shard in manifest.shards}
    strays = sorted(path.name for path in folder.glob(cards.SHARDS) if path.name not in listed)
    if strays:
        raise UsageError(f"{folder}: hosts would take {first_few(strays)} for shards; move them")


def _can_be_copied(source: Source) -> bool:
    """Whether the files hold just what the suite shows, and state every fact.

    A copy keeps the suite's fingerprint, so the author's results compare with everybody else's.
    """
    stored = source.stored
    if source != Source.whole(stored) or not stored.manifest.dotime:
        return False
    names = [shard.file for shard in stored.manifest.shards]
    fits_pattern = all(fnmatchcase(name, cards.SHARDS) and "/" not in name for name in names)
    return fits_pattern and not stored.repaired and not stored.misfit


def _copy_files(stored: Admitted, folder: Path) -> None:
    folder.mkdir()
    shards = stored.manifest.shards
    with progress("Exporting", len(shards), "shards") as advance:
        for number, path in enumerate(stored.files):
            copy = shutil.copyfile(path, folder / shards[number].file)
            md5 = stored.md5s[number]
            if md5_of(copy) != md5:
                raise DataError(f"{stored.files.name(number)}: its md5 is no longer {md5}")
            advance(1)
    section = stored.manifest.dotime
    index_entry = section.pop("index", None)
    if index_entry and copy_carried_index(stored.files, folder / CARRIED_INDEX, repair=True):
        section["index"] = index_entry | {"file": CARRIED_INDEX}
    else:
        (folder / CARRIED_INDEX).unlink(missing_ok=True)
    document = stored.manifest.document | {"dotime": section}
    (folder / MANIFEST).write_text(manifest_text(document), encoding="utf-8")


@contextmanager
def _replacing_cards(staged: Path, folder: Path) -> Iterator[None]:
    """Take the folder's cards away while the block replaces its suite, and then put in the new."""
    if not folder.exists():
        yield  # the staged folder is renamed, cards and all
        return
    with staging_folder(folder / "old") as old, ExitStack() as undo:
        if not (folder / UNFINISHED).exists():
            (folder / UNFINISHED).touch()
            undo.callback((folder / UNFINISHED).unlink)
        for name in CARD_FILES:
            with suppress(FileNotFoundError):
                (folder / name).rename(old / name)
                undo.callback((old / name).rename, folder / name)
        yield
        undo.pop_all()
    for name in CARD_FILES:
        (staged / name).rename(folder / name)
    (folder / UNFINISHED).unlink()
