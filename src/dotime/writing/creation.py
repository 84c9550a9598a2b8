"""Writing a suite: each shard is checked, decoded and stored on its own, then the manifest."""

import hashlib
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dotime.core.json_columns import collector_paused
from dotime.core.metadata import with_source_episodes
from dotime.core.ragged import Ragged
from dotime.errors import DataError, UsageError
from dotime.format.manifest import (
    CARRIED_INDEX,
    MANIFEST,
    MAX_SHARDS,
    Shard,
    manifest_text,
    parse_manifest,
)
from dotime.format.rows import RowError, refuse
from dotime.format.shards import SCHEMA
from dotime.format.writer import (
    Content,
    RowBatches,
    cut_into_shards,
    encode_shard,
    manifest_document,
)
from dotime.places import Draft, Folder, Place
from dotime.places.folder import FolderDraft
from dotime.published.registry import release_in, releases
from dotime.store.admission import (
    Admitted,
    Findings,
    TemporaryFolder,
    admit,
    carried_key,
    index_key,
    keep_carried_index,
    record_admission,
)
from dotime.store.cache import cache_root
from dotime.store.decoding import DECODED, decode, wrong_answers
from dotime.store.derived import checksum
from dotime.store.index import with_column
from dotime.store.indexing import IndexWriter, read_summary, reading_threads
from dotime.store.shard_files import shard_files
from dotime.workers import look_ahead
from dotime.writing.card_files import refuse_stale_cards

SOURCE_EPISODE = "source_episode"  # a further column of the rows of a copy, for their metadata


class CheckedShard(NamedTuple):
    batches: list[pa.RecordBatch]
    rows: pa.Table  # decoded
    is_float32: bool


class WrittenShard(NamedTuple):
    entry: Shard
    rows: pa.Table
    is_float32: bool


@dataclass(frozen=True)
class Destination:
    place: Place
    root: Path  # the cache
    overwrite: bool = False
    replaces_cards: bool = False  # the caller writes a new card and Croissant file too

    def check(self, name: str) -> None:
        """Refuse a place that holds anything but a suite which may be replaced."""
        if self.place.path:
            self._refuse_reserved_name(self.place.path, name)
        self.place.check_free(overwrite=self.overwrite)
        if self.overwrite and not self.replaces_cards:
            refuse_stale_cards(self.place)

    def _refuse_reserved_name(self, folder: Path, name: str) -> None:
        """Whoever loads a published name from a cache must get the published data."""
        is_reserved = name.lower() in map(str.lower, (*releases(), "demo"))
        if (is_reserved or release_in(folder.name)) and folder.parent in (self.root, cache_root()):
            raise UsageError(
                f"{folder}: in the cache, a published name is kept for that suite's own data; "
                "choose another name, or a path outside the cache"
            )


def create_suite(
    content: Content,
    destination: Destination,
    header: Mapping[str, Any],
    section: Mapping[str, Any],
    *,
    repair: bool = True,
    strict: bool = True,
) -> Admitted:
    """`header` and `section` are as in `manifest_document`, and `strict` as in `checked_shards`."""
    destination.check(header["name"])
    with destination.place.draft() as draft:
        _fill(content, draft, header, section, strict=strict)
        return put_in_place(draft, destination, repair=repair)


def create_temporary(
    content: Content, header: Mapping[str, Any], section: Mapping[str, Any], *, strict: bool = True
) -> Admitted:
    """A suite of exactly these episodes, which goes with its derived files when it is dropped."""
    temporary = TemporaryFolder()
    destination = Destination(Folder(temporary.path / "suite"), root=temporary.path / "cache")
    stored = create_suite(content, destination, header, section, repair=False, strict=strict)
    return replace(stored, temporary=temporary)


def write_suite(
    content: Content, folder: Path, header: Mapping[str, Any], section: Mapping[str, Any]
) -> None:
    """Fill an empty folder that nobody else knows of."""
    _fill(content, FolderDraft(Folder(folder), folder), header, section, strict=True)


def _fill(
    content: Content,
    draft: Draft,
    header: Mapping[str, Any],
    section: Mapping[str, Any],
    *,
    strict: bool,
) -> None:
    def store(numbered: tuple[int, CheckedShard]) -> WrittenShard:
        number, shard = numbered
        return store_shard(shard, draft, f"shard-{number:04d}")

    # Encoding and hashing release the GIL, so they overlap with the making of the next rows.
    checked = enumerate(checked_shards(content, strict=strict))
    threads = reading_threads()
    with closing(look_ahead(store, checked, threads=threads, ahead=threads - 1 or 1)) as shards:
        notes = content.notes if isinstance(content, RowBatches) else {}
        describe(shards, draft, header, [section, notes])


def checked_shards(content: Content, *, strict: bool = True) -> Iterator[CheckedShard]:
    """The content as shards, decoded. With `strict`, what `validate` would fault is refused."""
    first = 0
    for shard in cut_into_shards(content):
        batches, parts = [], []
        for batch in shard.batches:
            try:
                with collector_paused():
                    batch, rows = _checked(batch, strict=strict)
            except RowError as error:
                raise DataError(f"episode {first + error.row}: {error}") from None
            batches.append(batch)
            parts.append(rows)
            first += len(batch)
        yield CheckedShard(batches, pa.Table.from_batches(parts, DECODED), shard.is_float32)


def _checked(batch: pa.RecordBatch, *, strict: bool) -> tuple[pa.RecordBatch, pa.RecordBatch]:
    """The rows to store, and those of the index."""
    if strict:
        batch = _with_missing_cells_marked(batch)
    rows = decode(batch, lambda _: {}, repair=True)  # what dotime writes states every fact
    refuse(rows["misfit"].is_valid().to_numpy(False), lambda row: rows["misfit"][row].as_py())
    if strict:
        _refuse_invalid(batch, rows)
    if SOURCE_EPISODE in batch.schema.names:
        # Only now, since rows with equal metadata are decoded once.
        sources = batch[SOURCE_EPISODE].to_numpy().tolist()
        stored = indexed = _with_sources(batch["metadata_json"], sources)
        if rows["metadata"] != batch["metadata_json"]:  # as where a repair is still to be made
            indexed = _with_sources(rows["metadata"], sources)
        rows = with_column(rows, "metadata", indexed)
        batch = with_column(batch, "metadata_json", stored).select(SCHEMA.names)
    return batch, rows


def _with_sources(metadata: pa.Array, sources: list[int]) -> pa.Array:
    texts = metadata.to_numpy(zero_copy_only=False).tolist()
    return pa.array(with_source_episodes(texts, sources), pa.string())


def _with_missing_cells_marked(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Where there is a mask, the format has a missing cell both masked and NaN."""
    mask, x_obs = Ragged.from_arrow(batch["obs_mask"]), Ragged.from_arrow(batch["x_obs"])
    has_mask = mask.sizes > 0
    if not has_mask.any() or (mask.sizes != x_obs.sizes)[has_mask].any():
        return batch  # decoding reports a mask of the wrong size
    is_masked = x_obs.each(has_mask)
    values = x_obs.values.copy()
    values[is_masked] = np.where(mask.values, values[is_masked], np.nan)
    observed = mask.like(~np.isnan(values[is_masked]))
    batch = with_column(batch, "x_obs", x_obs.like(values).to_arrow())
    return with_column(batch, "obs_mask", observed.to_arrow(empty_as_null=True))


def _refuse_invalid(batch: pa.RecordBatch, rows: pa.RecordBatch) -> None:
    refuse(
        wrong_answers(batch, rows),
        lambda _: "y_true is not the value that the episode has at its query's row and variable",
    )
    refuse(batch["scm_id"].to_numpy() < -1, lambda _: "scm_id is negative")
    edges = rows["edges"]
    source, target, lag = edges.flatten().flatten().to_numpy().reshape(-1, 3).T
    is_loop = (source == target) & (lag == 0)
    refuse(
        Ragged(is_loop, np.diff(edges.offsets.to_numpy())).any(is_loop),
        lambda _: "its graph has an edge from a variable to itself at lag 0",
    )


def store_shard(shard: CheckedShard, draft: Draft, stem: str) -> WrittenShard:
    content = encode_shard(shard.batches)
    md5 = hashlib.md5(content, usedforsecurity=False).hexdigest()
    name = draft.add_shard(stem, memoryview(content), md5)
    entry = Shard(file=name, n_episodes=len(shard.rows), md5=md5, n_bytes=len(content))
    return WrittenShard(entry, shard.rows, shard.is_float32)


def describe(
    shards: Iterable[WrittenShard],
    draft: Draft,
    header: Mapping[str, Any],
    sections: Iterable[Mapping[str, Any]],
) -> None:
    """Write the index and the manifest of these shards.

    `sections` are read after the last shard, so whatever makes the episodes may add to them.
    """
    entries, structures, folder = [], set(), draft.folder
    with IndexWriter(folder / CARRIED_INDEX) as index:
        for shard in shards:
            index.add(shard.rows, shard.entry.file, is_float32=shard.is_float32)
            entries.append(shard.entry)
            if len(entries) > MAX_SHARDS:
                raise UsageError(f"the suite has more than the limit of {MAX_SHARDS:,} shards")
            structures.update(shard.rows["structure"].unique().drop_null().to_pylist())
    section = {key: value for one in sections for key, value in one.items() if key != "index"}
    document = manifest_document(header, section, entries, structures, index.summary.dtype)
    manifest = parse_manifest(manifest_text(document).encode(), "the new suite's manifest")
    index_checksum = checksum(folder / CARRIED_INDEX)
    document["dotime"]["index"] = {
        "file": draft.index_name(index_checksum),
        "key": index_key(manifest, [str(entry.md5) for entry in entries], repair=True),
        "checksum": index_checksum,
    }
    (folder / MANIFEST).write_text(manifest_text(document), encoding="utf-8")


def put_in_place(draft: Draft, destination: Destination, *, repair: bool = True) -> Admitted:
    """Make a finished draft the destination's suite, and open that without reading it again."""
    place, root = destination.place, destination.root
    manifest = parse_manifest((draft.folder / MANIFEST).read_bytes(), MANIFEST)
    own_index = draft.folder / CARRIED_INDEX
    summary = read_summary(own_index)
    index = None
    if repair or not summary.repaired:  # otherwise this opening needs another index
        files = shard_files(place, manifest, root)
        index = keep_carried_index(files, repair, lambda to: shutil.copyfile(own_index, to))

    destination.check(manifest.name)  # writing may have taken long
    manifest, stamps = draft.publish(overwrite=destination.overwrite)
    if index is None:
        return admit(place, root, repair=repair)
    md5s = [str(shard.md5) for shard in manifest.shards]
    counts = [shard.n_episodes or 0 for shard in manifest.shards]
    found = Findings(carried_key(manifest, repair), index, md5s, counts, bool(counts), *summary)
    return record_admission(shard_files(place, manifest, root), repair, stamps, found)
