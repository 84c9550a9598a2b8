"""Episodes back to disk: a copy of a selection, or a suite of the user's own episodes."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dotime.core.episode import Episode, queries_of
from dotime.core.metadata import plain_metadata, with_facts
from dotime.core.query_rows import ENCODINGS, query_rows, settle_encoding
from dotime.errors import DataError, first_few
from dotime.files import scratch
from dotime.format.manifest import folder_name
from dotime.published import errata
from dotime.published.registry import SuiteMetadata, find_release
from dotime.store.admission import Admitted
from dotime.store.cache import cache_root
from dotime.store.creation import create_suite, create_temporary


def save_copy(
    original: Admitted,
    episodes: Iterable[Episode],
    path: Path,
    name: str | None,
    version: str | None,
    overwrite: bool,
) -> Admitted:
    def traced() -> Iterator[Episode]:
        for episode in episodes:
            episode.metadata = with_facts(
                episode.metadata, episode.facts._replace(source_episode=episode.id)
            )
            yield episode

    meta, manifest = original.meta, original.manifest
    header = {**manifest.document, "name": name or meta.name, "version": version or meta.version}
    if name or version:
        folder_name(header["name"], header["version"])
    section = {**manifest.dotime, "description": meta.description, "doi": meta.doi}
    section["caveats"] = original.caveats
    if original.repaired:
        section["repairs"] = [errata.COLUMN_REPAIR]
    root = cache_root() if original.root == scratch() else original.root
    destination = path.expanduser().resolve()
    return create_suite(
        traced(), destination, root, header, section, overwrite=overwrite, repair=original.repair
    )


def store_episodes(meta: SuiteMetadata, episodes: Iterable[Episode]) -> Admitted:
    episodes = list(episodes)
    release = find_release(meta.name)
    encoding = meta.query_time_encoding or (release and release.query_time_encoding)
    unrecorded = [i for i, ep in enumerate(episodes) if _unrecorded(i, ep)]
    encoding = encoding or settle_encoding(queries_of(episodes[i]) for i in unrecorded)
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
    return create_temporary(episodes, header, section)


def _unrecorded(position: int, episode: Episode) -> bool:
    try:
        steps = episode.facts.query_steps
        if steps is not None and (moved := _moved_rows(episode, list(steps))):
            raise DataError(
                f"query_time and y_true are those of the rows {first_few(moved)}, but "
                f"metadata['query_time_idx'] has {first_few(steps)}; change that too, "
                "or use with_queries"
            )
    except DataError as error:
        raise DataError(f"episode {position}: {error}") from None
    return steps is None


def _moved_rows(episode: Episode, recorded: list[int]) -> list[int] | None:
    """The rows to which an edit moved the queries, if it left the recorded rows as they were."""
    with suppress(TypeError, ValueError):  # a malformed episode, which the writer reports
        queries = queries_of(episode)
        if not queries.confirms(recorded):
            readings = list(map(queries.rows, ENCODINGS))
            if recorded not in readings:
                return next((rows for rows in readings if rows and queries.confirms(rows)), None)
    return None
