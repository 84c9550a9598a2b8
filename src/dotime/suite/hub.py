"""Writes a folder to upload, which holds a suite, its data set card and its Croissant file.

Hosts and their readers rely on the card and on a pattern of file names, and ignore the manifest.
So a killed export must not leave a card beside another suite's shards, and no other file may match
the pattern.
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
from dotime.store.admission import OpenedSuite, forget
from dotime.store.indexing import copy_carried_index
from dotime.suite.benchmark_suite import BenchmarkSuite
from dotime.suite.cards import contents_of, write_card
from dotime.suite.croissant import check_address, write_croissant
from dotime.suite.dataset_info import SHARDS
from dotime.views.selection import Selection
from dotime.writing.card_files import CARD, CROISSANT
from dotime.writing.destination import Destination

CARD_FILES = (CARD, CROISSANT)
UNFINISHED = ".dotime-export"  # marks a folder as an export while it has no cards
HUB_FOLDER_FILES = 10_000  # the most that the Hugging Face Hub takes in one folder


def write_upload(suite: BenchmarkSuite, folder: Path, *, url: str | None, overwrite: bool) -> None:
    if url is not None:
        check_address(url)
    stored = suite.source.stored
    if not stored.meta.license.strip():
        raise UsageError(
            f"{stored} has no licence, so nobody could use it. Give it one, as in "
            f'suite.save(path, license="CC-BY-4.0"), or as "license" in its {MANIFEST}'
        )
    if not len(suite):
        raise UsageError(f"there is no episode of {stored} to export")
    _check_destination(folder, stored, overwrite=overwrite)
    contents = contents_of(suite.source)
    with Folder(folder).draft() as draft:
        staged = draft.folder / "upload"
        if _can_be_copied(suite.source):
            _copy_files(stored.current(), staged)
        else:
            saved = suite.save(staged).source.stored
            forget(saved.folder, saved.root)  # the cache would keep its index under this path
        to_fill = write_croissant(staged, url)
        write_card(staged, contents, to_fill)
        _check_destination(folder, stored, overwrite=overwrite)  # writing may have taken long
        with _replacing_cards(staged, folder):
            publish(staged, folder, replace=overwrite)
    _advise(folder, list(to_fill), has_address=url is not None)


def _advise(folder: Path, to_fill: list[str], *, has_address: bool) -> None:
    warn = logging.getLogger("dotime").warning
    warn(
        "Before you upload, add to %s what only you know: %s. %s explains each.",
        folder / CROISSANT,
        ", ".join(to_fill),
        CARD,
    )
    if not has_address:
        warn(
            "%s finds the data only while it lies beside the shards. To submit it on its own, "
            "export with --url (url=), the address that the folder will have.",
            CROISSANT,
        )
    n_files = len(list(folder.iterdir()))
    if n_files >= HUB_FOLDER_FILES:  # the Hub adds a .gitattributes file
        warn(
            f"%s has {n_files:,} files, and the Hugging Face Hub takes at most "
            f"{HUB_FOLDER_FILES:,} in a folder, with one of its own. `suite.save(path)` merges "
            "small shards, so export the saved copy.",
            folder,
        )


def _check_destination(folder: Path, original: OpenedSuite, *, overwrite: bool) -> None:
    """Refuse to replace anything but an earlier export. Another suite may be the only copy."""
    destination = Destination(Folder(folder), original.root, overwrite=True, replaces_cards=True)
    destination.check(original.manifest.name)
    if not (folder / MANIFEST).exists():
        return
    manifest = read_manifest(folder)
    if folder == original.folder.path:
        raise UsageError(f"{folder} is the suite that is being exported; choose another folder")
    has_cards = bool(manifest.dotime) and (folder / CROISSANT).exists()
    if not has_cards and not (folder / UNFINISHED).exists():
        raise UsageError(
            f"{folder} holds a suite that is not an earlier export; choose another folder"
        )
    if not overwrite:
        raise UsageError(
            f"{folder} already holds an export; --overwrite (overwrite=True) replaces it, with "
            f"anything that you added to {CARD} and {CROISSANT}"
        )
    listed = {shard.file for shard in manifest.shards}
    strays = sorted(path.name for path in folder.glob(SHARDS) if path.name not in listed)
    if strays:
        raise UsageError(f"{folder}: hosts would mistake {first_few(strays)} for shards; move them")


def _can_be_copied(source: Selection) -> bool:
    """Tell whether the stored files hold exactly this selection, with every fact explicit.

    A copy keeps the suite's fingerprint, so the author's results compare with everybody else's.
    """
    stored = source.stored
    if source != Selection.whole(stored) or not stored.manifest.dotime:
        return False
    names = [shard.file for shard in stored.manifest.shards]
    fits_pattern = all(fnmatchcase(name, SHARDS) and "/" not in name for name in names)
    return fits_pattern and not stored.repaired and not stored.misfit


def _copy_files(stored: OpenedSuite, folder: Path) -> None:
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
    """Remove the old cards while the block replaces the suite, and then add the new ones."""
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
