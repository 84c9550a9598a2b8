"""Open a suite. The first time, this verifies its shards and finds or builds its index.

That step is called admission. It leaves a receipt in the cache with the files' sizes and times, so
later opens are almost free. For a remote suite only the manifest is read, and each shard is
verified when it is fetched.

This module imports pyarrow only for a first open, since the import would double a query's time.
"""

import json
import os
import shutil
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from dotime.errors import DataError
from dotime.files import digest, scratch
from dotime.format.first_release import is_from_first_release
from dotime.format.manifest import (
    MANIFEST,
    STRUCTURE_ALIASES,
    Manifest,
    manifest_text,
    parse_manifest,
)
from dotime.places import Place
from dotime.published import errata
from dotime.published.generators import origin_of
from dotime.published.registry import Release, SuiteMetadata, release_claimed, version_history
from dotime.store.cache import cache_root
from dotime.store.derived import (
    DECODING_VERSION,
    DERIVED,
    delete_derived,
    derive,
    derived_in,
    is_sound,
    write_if_room,
)
from dotime.store.shard_files import ShardFiles, shard_files
from dotime.workers import look_ahead

CARRIED = "-carried"  # ends the key of an index that was stored with its suite


class TemporaryFolder:
    """A folder that is deleted when this object is, unless another reader may still need it."""

    _living: ClassVar["weakref.WeakSet[TemporaryFolder]"] = weakref.WeakSet()

    def __init__(self) -> None:
        self.path = scratch() / "suites" / os.urandom(8).hex()
        self._deletion = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
        self._living.add(self)

    def keep(self) -> None:
        """Keep the folder until the process ends."""
        self._deletion.detach()

    @classmethod
    def keep_all(cls) -> None:
        for folder in list(cls._living):
            folder.keep()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=TemporaryFolder.keep_all)


class Findings(NamedTuple):
    """The results of a suite's first open, which its receipt stores."""

    key: str  # identifies the index, and everything that is derived from it
    index_path: Path
    md5s: list[str]
    counts: list[int]
    extended: bool  # the shards have obs_times and obs_mask
    dtype: str
    repaired: bool
    misfit: str | None  # the first episode that would be refused if it were written today


@dataclass(frozen=True, eq=False)
class OpenedSuite:
    """An opened suite: its manifest, its verified shards and the path of its index."""

    folder: Place
    root: Path  # the cache
    repair: bool
    manifest: Manifest
    stamps: list[list[int]]  # of the manifest and the shards; none for a remote suite
    # The fields of Findings.
    key: str
    index: Path
    md5s: list[str]
    counts: list[int]
    extended: bool
    dtype: str
    repaired: bool
    misfit: str | None
    temporary: TemporaryFolder | None = None

    @cached_property
    def files(self) -> ShardFiles:
        return shard_files(self.folder, self.manifest, self.root)

    @property
    def is_remote(self) -> bool:
        return self.folder.is_remote

    @cached_property
    def starts(self) -> list[int]:
        """The first episode of each shard, and then the number of episodes."""
        return [0, *accumulate(self.counts)]

    @cached_property
    def fingerprint(self) -> str:
        return _fingerprint(self.md5s)

    @property
    def release(self) -> Release | None:
        """The published release with this suite's name and version. See `official` for its data."""
        return release_claimed(self.folder.path or self.root, self.manifest)

    @property
    def official(self) -> bool:
        return self.release is not None and self.release.has_shards(self.md5s)

    @property
    def meta(self) -> SuiteMetadata:
        manifest, release = self.manifest, self.release
        structures = map(str, manifest.document.get("structures") or ())
        return SuiteMetadata(
            manifest.name,
            manifest.version,
            release.zenodo_record_id if release else "",
            release.doi if release else str(manifest.dotime.get("doi") or ""),
            release.description if release else str(manifest.dotime.get("description") or ""),
            self.starts[-1],
            tuple(STRUCTURE_ALIASES.get(name, name) for name in structures),
            manifest.document.get("license") or "",
            release.hf_repo_id if release else "",
            query_time_encoding=release.query_time_encoding if release else None,
            **version_history(release),
        )

    @property
    def caveats(self) -> list[str]:
        if self.manifest.dotime:
            stated = self.manifest.dotime.get("caveats") or []
            return [*stated, self.misfit] if self.misfit else stated
        return errata.caveats_of(self.manifest, repaired=self.repaired)

    def __str__(self) -> str:
        return f"{self.manifest.name}@{self.manifest.version}"

    def shard_of(self, episode: int) -> int:
        return bisect_right(self.starts, episode) - 1

    def current(self, shard: int | None = None) -> "OpenedSuite":
        """Check that the suite's files, or just one shard, are unchanged, and return the suite.

        If their stamps changed, it is opened again. That raises DataError if the data is different.
        """
        if self._is_unchanged(shard) and (shard is not None or is_sound(self.index)):
            return self
        again = readmit(self.folder, self.root, self.repair, self.fingerprint)
        return replace(again, temporary=self.temporary)

    @contextmanager
    def reading(self, shard: int | None = None) -> Iterator["OpenedSuite"]:
        """Yield `current()`. If the block fails because the suite was replaced, say so."""
        suite = self.current(shard)
        try:
            yield suite
        except Exception:
            if not suite._is_unchanged():
                suite.current()  # raises if the files are damaged
                raise _replaced(suite.folder) from None
            raise

    def keep(self) -> None:
        """Keep a temporary suite after this object is gone, for a reader that has only its path."""
        if self.temporary:
            self.temporary.keep()

    def __reduce__(self) -> tuple[Any, ...]:
        self.keep()
        # A worker on another machine has a default cache of its own.
        root = None if self.is_remote and self.root == cache_root() else self.root
        return readmit, (self.folder, root, self.repair, self.fingerprint)

    def _is_unchanged(self, shard: int | None = None) -> bool:
        if shard is None:
            return self.stamps == self.folder.stamps(self.manifest)
        return self.folder.is_shard_unchanged(self.manifest, self.stamps, shard)


def admit(folder: Place, root: Path, *, repair: bool = True) -> OpenedSuite:
    return folder.read_consistently(lambda: _admit(folder, root, repair, manifest_at(folder, root)))


def readmit(folder: Place, root: Path | None, repair: bool, fingerprint: str) -> OpenedSuite:
    """Reopen a suite, perhaps in another process. Raise DataError if its data has changed."""
    root = root or cache_root()
    known = _cached_manifest(folder, root)
    if known and _fingerprint([shard.md5 for shard in known.shards]) == fingerprint:
        return _admit(folder, root, repair, known)
    admitted = admit(folder, root, repair=repair)
    if admitted.fingerprint != fingerprint:
        raise _replaced(folder)
    return admitted


def manifest_at(folder: Place, root: Path) -> Manifest:
    """Read a suite's manifest. The cache keeps a copy of a remote one, for use offline."""
    known = _cached_manifest(folder, root)
    if known and folder.offline_variable:
        return known
    manifest = folder.read_manifest()
    if folder.is_remote and manifest != known:
        write_if_room(root, _manifest_name(folder), manifest_text(manifest.document))
    return manifest


def _admit(folder: Place, root: Path, repair: bool, manifest: Manifest) -> OpenedSuite:
    stamps = folder.stamps(manifest)
    for receipt in _read_cached(root, _receipt_name(folder, repair)):
        recorded = json.loads(receipt)
        if [recorded["manifest"], recorded["stamps"]] == [digest(manifest.document), stamps]:
            found = Findings(**recorded["findings"])
            found = found._replace(index_path=Path(found.index_path))
            if is_sound(found.index_path):
                return OpenedSuite(folder, root, repair, manifest, stamps, *found)
    files = shard_files(folder, manifest, root)
    return record_admission(files, repair, stamps, first_open(files, repair=repair))


def record_admission(
    files: ShardFiles, repair: bool, stamps: list[list[int]], found: Findings
) -> OpenedSuite:
    """Write a receipt for the findings and the files' stamps, and return the opened suite."""
    receipt = {
        "manifest": digest(files.manifest.document),
        "stamps": stamps,
        "findings": found._asdict(),
    }
    write_if_room(files.root, _receipt_name(files.place, repair), json.dumps(receipt, default=str))
    return OpenedSuite(files.place, files.root, repair, files.manifest, stamps, *found)


def first_open(
    files: ShardFiles,
    *,
    repair: bool,
    make_index: Callable[..., None] | None = None,
    use_carried: bool = True,
) -> Findings:
    """Verify the shards of a suite in a folder, and find its index or make it.

    If `make_index` is given, it is called instead of `indexing.write_index`.
    """
    from dotime.store import indexing

    manifest, stamps = files.manifest, files.place.stamps(files.manifest)
    counts, extended = files.layout()
    verified: dict[int, str] = {}

    def verify(shard: int, path: Path) -> None:
        if shard not in verified:
            verified[shard] = files.verify(shard, path)

    def verify_the_rest() -> None:
        threads, shards = indexing.reading_threads(), files.to_verify()
        list(look_ahead(lambda pair: verify(*pair), shards, threads=threads, ahead=threads))
        # The md5s and the index come from separate reads, so the files must not change between
        # them.
        if files.place.stamps(manifest)[1:] != stamps[1:]:
            raise DataError(
                f"{files.place}: its shards changed while they were read; open it again"
            )

    def decode_shards(draft: Path) -> None:
        write = make_index or indexing.write_index
        write(draft, files, counts, repair=repair, verify=verify)
        verify_the_rest()

    if not all(shard.md5 for shard in manifest.shards):
        verify_the_rest()
    md5s = [shard.md5 or verified[number] for number, shard in enumerate(manifest.shards)]
    key = index_key(manifest, md5s, repair=repair)
    carried = None
    if use_carried and not is_sound(files.root / DERIVED / _index_name(key)):
        carried = carried_index(files, md5s, repair=repair)
    key, index = carried or (key, derive(files.root, _index_name(key), decode_shards))
    verify_the_rest()
    return Findings(key, index, md5s, counts, extended, *indexing.read_summary(index))


def index_key(manifest: Manifest, md5s: list[str], *, repair: bool) -> str:
    """Hash everything that an index depends on."""
    read_as = (origin_of(manifest), is_from_first_release(manifest), manifest.dotime.get("dtype"))
    return digest(DECODING_VERSION, read_as, repair, md5s)


def carried_key(manifest: Manifest, repair: bool) -> str:
    """Return the cache key of an index that was stored with its suite.

    It differs from `index_key`, so a wrong index from elsewhere cannot pass for one built here.
    """
    return digest(manifest.dotime["index"], repair) + CARRIED


def keep_carried_index(files: ShardFiles, repair: bool, copy: Callable[[Path], object]) -> Path:
    return derive(files.root, _index_name(carried_key(files.manifest, repair)), copy)


class _UnusableIndexError(Exception):
    pass


def carried_index(files: ShardFiles, md5s: list[str], *, repair: bool) -> tuple[str, Path] | None:
    """Copy the suite's own index to the cache. Return its key and path, or None if unusable."""
    from dotime.store.indexing import copy_carried_index

    entry = files.manifest.dotime.get("index")
    if not entry or entry["key"] != index_key(files.manifest, md5s, repair=True):
        return None

    def copy(draft: Path) -> None:
        if not copy_carried_index(files, draft, repair=repair):
            raise _UnusableIndexError

    try:
        return carried_key(files.manifest, repair), keep_carried_index(files, repair, copy)
    except _UnusableIndexError:
        return None


def forget(folder: Place, root: Path) -> None:
    """Delete a suite's receipts and derived files from the cache."""
    for repair in (True, False):
        name = _receipt_name(folder, repair)
        for receipt in _read_cached(root, name):
            key = json.loads(receipt)["findings"]["key"]
            for kind in root.glob(f"{DERIVED}/*/"):
                for path in derived_in(kind):
                    if path.name.startswith(key):
                        delete_derived(path)
        delete_derived(root / DERIVED / name)


def _read_cached(root: Path, name: str) -> Iterator[bytes]:
    """Yield the content of a small derived file from the cache, then from the scratch folder."""
    for base in (root, scratch()):
        path = base / DERIVED / name
        with suppress(OSError):  # the cache may be cleaned at any moment
            if is_sound(path):
                yield path.read_bytes()


def _cached_manifest(place: Place, root: Path) -> Manifest | None:
    for content in _read_cached(root, _manifest_name(place)):
        return parse_manifest(content, place / MANIFEST)
    return None


def _index_name(key: str) -> str:
    return f"index/{key}.parquet"


def _manifest_name(place: Place) -> str:
    return f"manifests/{digest(place.key)}.json"


def _receipt_name(place: Place, repair: bool) -> str:
    return f"receipts/{digest(DECODING_VERSION, place.key, repair)}.json"


def _fingerprint(md5s: list[Any]) -> str:
    return digest(*md5s)[:16]


def _replaced(folder: Place) -> DataError:
    return DataError(f"{folder}: the suite was replaced after it was opened; open it again")
