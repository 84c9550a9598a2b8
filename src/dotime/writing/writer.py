"""Writes every new suite. `build`, `convert`, `save` and the importers all call `write_suite`.

Each shard is checked, decoded and stored on its own, and its decoded rows go into the index. The
manifest is written last. So the writer never holds more than a few shards.
"""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from dotime.errors import StorageError, UsageError
from dotime.format.manifest import (
    CARRIED_INDEX,
    MANIFEST,
    MAX_SHARDS,
    Manifest,
    Shard,
    manifest_text,
    parse_manifest,
)
from dotime.format.writer import (
    manifest_document,
)
from dotime.places import Draft
from dotime.progress import progress
from dotime.store.admission import (
    Findings,
    OpenedSuite,
    admit,
    carried_key,
    index_key,
    keep_carried_index,
    record_admission,
)
from dotime.store.derived import checksum
from dotime.store.indexing import IndexWriter, read_summary
from dotime.store.shard_files import shard_files
from dotime.writing.destination import Destination
from dotime.writing.parts import Notes, Parts, WrittenShard


def write_suite(parts: Parts, destination: Destination, header: Mapping[str, Any]) -> OpenedSuite:
    """Write the parts as one suite, put it in place, and open it.

    `header` has the suite's name and version, and any other keys for the top of its manifest.
    """
    parts.check()
    destination.check(header["name"])
    notes_of_parts: list[Notes] = []
    bar = progress(f"Writing {header['name']}", len(parts.values), "parts")
    with bar if parts.shows_progress else nullcontext(lambda _: None) as advance:

        def finish_part(notes: Notes) -> None:
            notes_of_parts.append(notes)
            advance(1)

        with parts.writing(destination, finish_part) as (draft, shards):
            contents = _write_index(shards, draft)
            n_episodes = sum(shard.n_episodes or 0 for shard in contents.shards)
            section = parts.suite_notes(notes_of_parts, n_episodes)
            return _put_in_place(
                draft, _write_manifest(draft, header, section, contents), destination
            )


class _Contents(NamedTuple):
    """The facts about the episodes that go into the manifest."""

    shards: list[Shard]
    structures: set[str]
    dtype: str


def _write_index(shards: Iterable[WrittenShard], draft: Draft) -> _Contents:
    entries, structures = [], set()
    with IndexWriter(draft.folder / CARRIED_INDEX) as index:
        for shard in shards:
            index.add(shard.rows, shard.entry.file, is_float32=shard.is_float32)
            entries.append(shard.entry)
            if len(entries) > MAX_SHARDS:
                raise UsageError(f"the suite has more than the limit of {MAX_SHARDS:,} shards")
            structures.update(shard.rows["structure"].unique().drop_null().to_pylist())
    return _Contents(entries, structures, index.summary.dtype)


def _write_manifest(
    draft: Draft, header: Mapping[str, Any], section: Notes, contents: _Contents
) -> Manifest:
    # A copy's section still names the index of the suite that it was saved from.
    section = {key: value for key, value in section.items() if key != "index"}
    document = manifest_document(header, section, *contents)
    manifest = parse_manifest(manifest_text(document).encode(), "the new suite's manifest")
    index_checksum = checksum(draft.folder / CARRIED_INDEX)
    manifest.document["dotime"]["index"] = {
        "file": draft.index_name(index_checksum),
        "key": index_key(manifest, [str(shard.md5) for shard in manifest.shards], repair=True),
        "checksum": index_checksum,
    }
    (draft.folder / MANIFEST).write_text(manifest_text(manifest.document), encoding="utf-8")
    return manifest


def _put_in_place(draft: Draft, manifest: Manifest, destination: Destination) -> OpenedSuite:
    """Publish the draft, and open it without reading its shards again."""
    place, root, repair = destination.place, destination.root, destination.repair
    own_index = draft.folder / CARRIED_INDEX
    summary = read_summary(own_index)
    index = None
    if repair or not summary.repaired:  # the carried index describes the repaired episodes
        files = shard_files(place, manifest, root)
        index = keep_carried_index(files, repair, lambda to: shutil.copyfile(own_index, to))

    destination.check(manifest.name)  # writing may have taken long
    manifest, stamps = draft.publish(overwrite=destination.overwrite)
    if index is None:
        try:
            opened = admit(place, root, repair=repair)
        except StorageError as error:
            raise StorageError(f"{place} was written, but cannot be opened: {error}") from None
    else:
        md5s = [str(shard.md5) for shard in manifest.shards]
        counts = [shard.n_episodes or 0 for shard in manifest.shards]
        found = Findings(carried_key(manifest, repair), index, md5s, counts, bool(counts), *summary)
        opened = record_admission(shard_files(place, manifest, root), repair, stamps, found)
    return replace(opened, temporary=destination.temporary)
