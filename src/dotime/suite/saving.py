"""Writes a copy of a selection, or a list of the user's own Episodes, as a suite."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from dotime.core.episode import Episode, queries_of
from dotime.core.input_limits import InputLimits
from dotime.core.metadata import metadata_json, plain_metadata, with_facts
from dotime.core.query_rows import ENCODINGS, infer_encoding, query_rows
from dotime.core.ragged import Ragged
from dotime.core.text import require_text
from dotime.errors import DataError, UsageError, first_few, wrong_kind
from dotime.files import scratch
from dotime.format.manifest import folder_name
from dotime.format.shards import BATCH_BYTES, SCHEMA
from dotime.format.writer import RowBatches
from dotime.places import Place
from dotime.published import errata
from dotime.published.registry import SuiteMetadata, find_release
from dotime.store.admission import OpenedSuite
from dotime.store.cache import cache_root
from dotime.store.chunk import Chunk
from dotime.store.reader import EpisodeReader
from dotime.suite.exposed_answers import refuse_exposed_answers
from dotime.suite.withholding import public_episodes, public_manifest
from dotime.views.selection import Selection
from dotime.writing.checking import SOURCE_EPISODE
from dotime.writing.destination import Destination, temporary_destination
from dotime.writing.parts import Parts
from dotime.writing.writer import write_suite


class SuiteLabels(NamedTuple):
    """The labels that an author gives a suite. None keeps the current value."""

    name: str | None
    version: str | None
    license: str | None
    description: str | None

    def header(self, name: str, version: str) -> dict[str, Any]:
        """Return the top-level keys of the manifest. `name` and `version` are the defaults."""
        for label, text in self._asdict().items():
            if text is not None:
                require_text(label, text)
        header = {"name": self.name or name, "version": self.version or version}
        if self.name or self.version:
            folder_name(header["name"], header["version"])  # refuses what no folder can be called
        return header if self.license is None else header | {"license": self.license}


def save_copy(
    source: Selection,
    reader: EpisodeReader,
    place: Place,
    labels: SuiteLabels,
    *,
    answers: bool,
    overwrite: bool,
) -> OpenedSuite:
    original = source.stored
    meta, manifest = original.meta, original.manifest
    header = manifest.document | labels.header(meta.name, meta.version)
    section = manifest.dotime | {
        "description": meta.description if labels.description is None else labels.description,
        "doi": meta.doi,
        "caveats": original.caveats,
        # This lets the check for overlap with training data recognise two parts of one suite.
        "origin": manifest.dotime.get("origin") or original.fingerprint,
    }
    if original.repaired:
        section["repairs"] = [errata.COLUMN_REPAIR]
    section.pop("inputs", None)
    if source.limits != InputLimits():
        section["inputs"] = {"history": source.history, "graph": source.graph}
    root = cache_root() if original.root.is_relative_to(scratch()) else original.root
    destination = Destination(place, root, overwrite, repair=original.repair)
    # A further copy of a test set without answers must keep the ids under which it is scored.
    if not answers or manifest.answers_in:
        return _save_without_answers(source, reader, destination, header, section)
    chunks = reader.chunks(source.episodes, make_copies=False)
    rows = RowBatches(_joined(map(_shard_rows, chunks)), original.dtype)
    return write_suite(Parts.single(rows, section), destination, header)


def _save_without_answers(
    source: Selection,
    reader: EpisodeReader,
    destination: Destination,
    header: dict[str, Any],
    section: dict[str, Any],
) -> OpenedSuite:
    original = source.stored
    ids = sorted(source.episodes)  # a selection may be in the order of its answers
    if not original.manifest.answers_in:
        if destination.place.key == original.folder.key:
            raise UsageError(
                f"{destination.place} holds this suite's answers, which a copy without them would "
                "replace; choose another folder"
            )
        refuse_exposed_answers(reader, ids, source.limits)
    header, section = public_manifest(original, header, section)
    episodes = public_episodes(reader, ids, source.limits)
    return write_suite(Parts.single(episodes, section), destination, header)


def _shard_rows(chunk: Chunk) -> pa.RecordBatch:
    """Rebuild shard rows from the index and arrays, so that every convention is explicit."""
    rows, copied = chunk.rows, chunk.copied()
    mask = Ragged.from_arrow(copied["obs_mask"])
    interventions = copied["intervention_json"]
    if rows.arrow("misfit").null_count < len(chunk):  # stored in a shape that is refused now
        interventions = [metadata_json(spec.to_dict()) for spec in chunk.interventions()]
    columns = {
        "scm_id": rows.scm_id,
        "structure": rows.arrow("structure").fill_null(""),
        "tier": rows.arrow("tier").fill_null(0),
        "n_vars": rows.n_vars,
        "length": rows.length,
        "x_obs": copied["x_obs"].cast(SCHEMA.field("x_obs").type),
        "x_int": copied["x_int"].cast(SCHEMA.field("x_int").type),
        "intervention_json": interventions,
        "query_target": rows.arrow("query_var"),
        "query_time": rows.arrow("stored_query_time"),
        "y_true": rows.arrow("stored_y_true"),
        "metadata_json": rows.arrow("metadata"),
        "obs_times": copied["obs_times"],
        "obs_mask": mask.like(mask.values.astype(bool)).to_arrow(empty_as_null=True),
    }
    arrays = [pa.array(columns[column.name], column.type) for column in SCHEMA]
    batch = pa.record_batch(arrays, schema=SCHEMA)
    return batch.append_column(SOURCE_EPISODE, rows.arrow("episode"))


def _joined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Merge small batches, since each batch has a fixed cost and becomes a row group."""
    waiting: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        waiting.append(batch)
        size += batch.nbytes
        if size >= BATCH_BYTES:
            yield pa.concat_batches(waiting)
            waiting, size = [], 0
    if waiting:
        yield pa.concat_batches(waiting)


def store_episodes(meta: SuiteMetadata, episodes: Iterable[Episode]) -> OpenedSuite:
    if not isinstance(meta, SuiteMetadata):
        raise wrong_kind("meta", "a SuiteMetadata, such as another suite's `meta`", meta)
    if not isinstance(episodes, Iterable):
        raise wrong_kind("episodes", "a list of Episodes", episodes)
    episodes = list(episodes)
    for position, episode in enumerate(episodes):
        if not isinstance(episode, Episode):
            raise wrong_kind(f"episodes[{position}]", "an Episode", episode)
    release = find_release(meta.name)
    encoding = meta.query_time_encoding or (release and release.query_time_encoding)
    unrecorded = [i for i, ep in enumerate(episodes) if _lacks_query_steps(i, ep)]
    encoding = encoding or infer_encoding(queries_of(episodes[i]) for i in unrecorded)
    for i in unrecorded:
        try:
            rows = query_rows(queries_of(episodes[i]), encoding)
        except DataError as error:
            raise DataError(f"episode {i}: {error}") from None
        facts = episodes[i].facts._replace(query_steps=tuple(rows))
        metadata = with_facts(plain_metadata(episodes[i].metadata), facts)
        episodes[i] = replace(episodes[i], metadata=metadata)
    header = {"name": meta.name, "version": meta.version, "license": meta.license}
    section = {"description": meta.description, "doi": meta.doi}
    return write_suite(
        Parts.single(episodes, section, strict=False), temporary_destination(), header
    )


def _lacks_query_steps(position: int, episode: Episode) -> bool:
    try:
        steps = episode.facts.query_steps
        moved = None if steps is None else _moved_rows(episode, list(steps))
        if steps is not None and moved:
            raise DataError(
                f"query_time and y_true are those of the rows {first_few(moved)}, but "
                f"metadata['query_time_idx'] has {first_few(steps)}; change that too, "
                "or use with_queries"
            )
    except DataError as error:
        raise DataError(f"episode {position}: {error}") from None
    return steps is None


def _moved_rows(episode: Episode, recorded: list[int]) -> list[int] | None:
    """Return the queries' new rows if a user moved them but left the recorded rows unchanged."""
    with suppress(TypeError, ValueError):  # a malformed episode, which the writer reports
        queries = queries_of(episode)
        if not queries.confirms(recorded):
            readings = list(map(queries.rows, ENCODINGS))
            if recorded not in readings:
                return next((rows for rows in readings if rows and queries.confirms(rows)), None)
    return None
