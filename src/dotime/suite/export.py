"""Writing a suite out for other programs."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from dotime.core.input_limits import NO_LIMITS
from dotime.errors import UsageError, unknown
from dotime.files import StrPath, new_files, require_utf8
from dotime.importers.exported_limits import footer_of
from dotime.interfere.episodes import write_files
from dotime.interrupts import plain_interrupts
from dotime.places import place_of
from dotime.progress import progress
from dotime.suite.hub import write_upload
from dotime.suite.locate import SuiteLike
from dotime.suite.opening import as_suite
from dotime.suite.protection import refuse_overwrite
from dotime.tables.keys import listed
from dotime.views.connection import Catalog, current
from dotime.views.engine import copy_to_parquet
from dotime.views.source import VIEWS, Source

FORMATS = ("parquet", "interfere", "hub")


def export(
    suite: SuiteLike,
    out: StrPath,
    *,
    to: Literal["parquet", "interfere", "hub"] = "parquet",
    views: Sequence[str] | None = None,
    url: str | None = None,
    overwrite: bool = False,
    cache_dir: StrPath | None = None,
) -> Path:
    """Write a suite for other programs: a Parquet file a view, Interfere files, or an upload.

    Args:
        suite: A suite, its name, its path or its URL.
        out: The local folder to fill.
        to: "parquet"; "interfere", for a suite that was converted from such files; or "hub", for
            the suite with a data set card and Croissant metadata, ready to upload.
        views: For "parquet", the views to write. By default all eight.
        url: For "hub", the http(s) address that the folder will have, or its page on Hugging Face
            or Zenodo. The Croissant file then points there, so that it works on its own.
        overwrite: Replace files of the same names, or for "hub" an earlier export. Old and new
            files are never left mixed.
        cache_dir: The cache. By default $DOTIME_CACHE, or else ~/.cache/dotime.

    Returns:
        The folder.

    Raises:
        UsageError: A file exists and `overwrite` is False, or it belongs to a suite. For "hub",
            also if the suite has no licence.

    Example:
        >>> [file.name for file in dotime.export("demo", "tidy", views=["queries"]).iterdir()]
        ['queries.parquet']
    """
    if to not in FORMATS:
        raise unknown("format", to, FORMATS)
    place = place_of(out)
    folder = place.path
    if folder is None:
        raise UsageError(f"export writes a local folder, not {place}; `save` can write to a URL")
    require_utf8(folder)
    if to == "hub":
        if views:
            raise UsageError('an export to "hub" holds the suite itself, so it takes no views')
        write_upload(as_suite(suite, cache_dir), folder, url=url, overwrite=overwrite)
        return folder
    if url is not None:
        raise UsageError('url goes in the Croissant file, which only an export to "hub" has')

    views = listed(views) or VIEWS
    origin = suite if isinstance(suite, str | os.PathLike) else as_suite(suite).path

    def protect(files: Iterable[StrPath]) -> None:
        refuse_overwrite([("--out", folder / file) for file in files], suites=[origin])

    if to == "parquet":
        protect({f"{view}.parquet" for view in views})
    opened = as_suite(suite, cache_dir)
    if to == "interfere" and opened.source.limits != NO_LIMITS:
        raise UsageError(
            "Interfere's files cannot record the limits of with_inputs. Export the suite in "
            "another format, or lift them first: suite.with_inputs(history=None, graph=True)"
        )
    # Without observations, `convert` refuses the folder of an export that was cut short.
    with new_files(folder, overwrite=overwrite, last="observations.parquet") as staged:
        if to == "parquet":
            write_views(opened.source, staged, views)
        else:
            write_files(opened, len(opened), staged)
            protect(path.relative_to(staged) for path in staged.rglob("*") if path.is_file())
    return folder


def write_views(source: Source, folder: Path, views: Sequence[str]) -> None:
    for view in views:
        if view not in VIEWS:
            raise unknown("view", view, VIEWS)
    with (
        plain_interrupts(),
        current([source]) as sources,
        Catalog(sources).add(views) as connection,
        progress("Exporting", len(views), "views") as done,
    ):
        # Keeping the order would buffer whole shards.
        connection.execute("SET preserve_insertion_order = false")
        # Without these, DuckDB holds a shard's columns whole, and keeps the memory that it frees.
        connection.execute("SET disable_parquet_prefetching = true")
        connection.execute("SET allocator_bulk_deallocation_flush_threshold = '16MB'")
        # `effects` needs the most memory, so it goes before the others leave theirs behind.
        for view in sorted(views, key=lambda view: view != "effects"):
            # Not every engine reads Parquet's JSON type.
            columns = "* REPLACE (metadata::VARCHAR AS metadata)" if view == "episodes" else "*"
            select, file = f"SELECT {columns} FROM {view}", folder / f"{view}.parquet"
            copy_to_parquet(connection, select, file, footer_of(source.limits))
            done(1)
