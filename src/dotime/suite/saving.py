"""Episodes back to disk: a copy of a selection, or a suite of the user's own episodes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from dotime.core.episode import Episode, queries_of
from dotime.core.query_rows import query_rows, settle_encoding
from dotime.errors import DataError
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
            episode.metadata["source_episode"] = episode.id
            yield episode

    meta, manifest = original.meta, original.manifest
    header = {**manifest.document, "name": name or meta.name, "version": version or meta.version}
    if name or version:
        folder_name(header["name"], header["version"])
    ours = {**manifest.ours, "description": meta.description, "doi": meta.doi}
    ours["caveats"] = original.caveats
    if original.repaired:
        ours["repairs"] = [errata.COLUMN_REPAIR]
    root = cache_root() if original.root == scratch() else original.root
    destination = path.expanduser().resolve()
    return create_suite(
        traced(), destination, root, header, ours, overwrite=overwrite, repair=original.repair
    )


def store_episodes(meta: SuiteMetadata, episodes: Iterable[Episode]) -> Admitted:
    episodes = list(episodes)
    release = find_release(meta.name)
    encoding = meta.query_time_encoding or (release and release.query_time_encoding)
    unrecorded = [i for i, ep in enumerate(episodes) if ep.metadata.get("query_time_idx") is None]
    encoding = encoding or settle_encoding(queries_of(episodes[i]) for i in unrecorded)
    for i in unrecorded:
        try:
            rows = query_rows(queries_of(episodes[i]), encoding)
        except DataError as error:
            raise DataError(f"episode {i}: {error}") from None
        episodes[i] = replace(
            episodes[i], metadata={**episodes[i].metadata, "query_time_idx": rows}
        )
    header = {"name": meta.name, "version": meta.version, "license": meta.license}
    ours = {"description": meta.description, "doi": meta.doi}
    return create_temporary(episodes, header, ours)
