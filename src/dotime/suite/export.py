"""Provides `export`, which writes a suite in formats that other programs read."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, cast

from dotime.core.input_limits import NO_LIMITS
from dotime.errors import UsageError, unknown
from dotime.files import StrPath, new_files, require_utf8
from dotime.importers.exported_limits import footer_of
from dotime.interfere.episodes import write_files
from dotime.places import StorageOptions, place_of
from dotime.store.cache import cache_root
from dotime.suite.hub import write_upload
from dotime.suite.locate import SuiteLike, SuitesLike, is_one_suite, sources_of
from dotime.suite.opening import as_suite
from dotime.suite.protection import refuse_overwrite
from dotime.tables.keys import listed
from dotime.views.export import write_database, write_parquet
from dotime.views.selection import VIEWS

FORMATS = ("parquet", "duckdb", "interfere", "hub")


def export(
    suite: SuitesLike,
    out: StrPath,
    *,
    to: Literal["parquet", "duckdb", "interfere", "hub"] = "parquet",
    views: Sequence[str] | None = None,
    url: str | None = None,
    overwrite: bool = False,
    cache_dir: StrPath | None = None,
    storage_options: StorageOptions = None,
) -> Path:
    """Export a suite as Parquet tables, a DuckDB file, Interfere JSON or a folder to upload.

    Args:
        suite: A suite, or its name, path or URL. For "duckdb" it may also be several suites, as in
            `dotime.query`.
        out: The local folder to write to. For "duckdb" it is the file to write.
        to: The format. "parquet" writes one file for each view. "duckdb" writes one database file
            with a table for each view. "interfere" writes JSON files, for a suite that was
            converted from them. "hub" writes the suite with a data set card and Croissant metadata,
            ready to upload.
        views: The views to write, for "parquet" and "duckdb". By default all are written.
        url: For "hub", the http(s) address that the uploaded folder will have, or its page on
            Hugging Face or Zenodo. The Croissant file then points there, so that it works without
            the other files.
        overwrite: Replace files that have the same names, or for "hub" an earlier export. Old and
            new files are never left mixed.
        cache_dir: The cache folder. It defaults to $DOTIME_CACHE, or else ~/.cache/dotime.
        storage_options: Options for fsspec, such as credentials, for a suite at a URL.

    Returns:
        The path of the folder, or of the DuckDB file.

    Raises:
        UsageError: An output file belongs to a suite, or exists and `overwrite` is False. For
            "hub", it is also raised if the suite has no licence.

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
    if url is not None and to != "hub":
        raise UsageError('url goes in the Croissant file, which only an export to "hub" has')
    if to == "parquet" and folder.suffix.lower() == ".duckdb":
        raise UsageError(
            f"{folder} would be a folder of Parquet files. To write a database, "
            'use --to duckdb (to="duckdb")'
        )
    if to == "duckdb":
        _export_database(
            suite, folder, listed(views) or VIEWS, cache_dir, storage_options, overwrite=overwrite
        )
        return folder
    if not is_one_suite(suite):
        raise UsageError(f'an export to "{to}" takes one suite, not {type(suite).__name__}')
    suite = cast("SuiteLike", suite)
    if to == "hub":
        if views:
            raise UsageError('an export to "hub" holds the suite itself, so it takes no views')
        write_upload(
            as_suite(suite, cache_dir, storage_options), folder, url=url, overwrite=overwrite
        )
        return folder

    views = listed(views) or VIEWS
    origin = suite if isinstance(suite, str | os.PathLike) else as_suite(suite).path

    def protect(files: Iterable[StrPath]) -> None:
        refuse_overwrite([("--out", folder / file) for file in files], suites=[origin])

    if to == "parquet":
        protect({f"{view}.parquet" for view in views})
    opened = as_suite(suite, cache_dir, storage_options)
    if to == "interfere" and opened.source.limits != NO_LIMITS:
        raise UsageError(
            "Interfere's files cannot record the limits of with_inputs. Export the suite in "
            "another format, or lift them first: suite.with_inputs(history=None, graph=True)"
        )
    # The observations come last, so that `convert` refuses an export that was interrupted.
    with new_files(folder, overwrite=overwrite, last="observations.parquet") as staged:
        if to == "parquet":
            write_parquet(opened.source, staged, views, footer_of(opened.source.limits))
        else:
            write_files(opened, len(opened), staged)
            protect(path.relative_to(staged) for path in staged.rglob("*") if path.is_file())
    return folder


def _export_database(
    suites: SuitesLike,
    file: Path,
    views: Sequence[str],
    cache_dir: StrPath | None,
    storage_options: StorageOptions,
    *,
    overwrite: bool,
) -> None:
    # A single suite is opened in the same way as for the other formats.
    opened = as_suite(suites, cache_dir, storage_options) if is_one_suite(suites) else suites  # type: ignore[arg-type]
    sources = sources_of(opened, cache_root(cache_dir), storage_options)
    refuse_overwrite([("--out", file)], suites=[str(one.stored.folder) for one in sources])
    if file.exists() and not overwrite:
        raise UsageError(f"{file} exists; use --overwrite (overwrite=True)")
    write_database(sources, file, views)
