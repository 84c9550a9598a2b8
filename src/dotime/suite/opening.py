"""Provides `load_benchmark` and `open_suite`, which open one suite by name or by path."""

import os
from pathlib import Path

from dotime.errors import NotFoundError, wrong_kind
from dotime.files import StrPath
from dotime.format.manifest import MANIFEST, folder_name
from dotime.format.suite_folder import missing_files
from dotime.places import Folder, StorageOptions, is_url
from dotime.published.registry import find_release, get_release, releases
from dotime.store.cache import cache_root, cached_suites
from dotime.suite import locate
from dotime.suite.benchmark_suite import BenchmarkSuite, suite_over


def load_benchmark(
    name: str,
    version: str = "latest",
    *,
    force_download: bool = False,
    cache_dir: StrPath | None = None,
    storage_options: StorageOptions = None,
    repair: bool = True,
) -> BenchmarkSuite:
    """Open a suite by name, and download it first if it is published and not in the cache.

    Args:
        name: The name of a published suite, of a suite that you converted into the cache, or "demo"
            for the built-in one. It may also be name@version, or a URL.
        version: The version to open. "latest" is the newest that is published or in the cache.
        force_download: Download the suite again. The old copy stays until the new one is verified.
        cache_dir: The cache folder. It defaults to $DOTIME_CACHE, or else ~/.cache/dotime.
        storage_options: Options for fsspec, such as credentials, for a suite at a URL.
        repair: Correct the known errors in the columns of dot-Identifiability-v1 1.0.0. Pass False
            to get that suite as it was published.

    Returns:
        The suite, with all its episodes.

    Raises:
        NotFoundError: No suite has that name or version.
        DownloadError: The suite could not be downloaded.
        DataError: The suite's files are damaged.

    Example:
        >>> len(load_benchmark("demo"))
        200
    """
    if not isinstance(name, str):
        raise wrong_kind("name", "text (open_suite takes a path)", name)
    if not isinstance(version, str):
        raise wrong_kind("version", 'text, such as "1.0.0"', version)
    if is_url(name):
        return open_suite(name, repair=repair, cache_dir=cache_dir, storage_options=storage_options)
    root = cache_root(cache_dir)
    if "@" in name and version == "latest":
        name, _, version = name.partition("@")
    version = locate.version_meant(name, version, cached_suites(root).values())
    if force_download and name in releases():
        get_release(name, version)  # refuses a version that only its DOI can fetch
    release = find_release(name, version)
    if release:
        folder = root / folder_name(name, release.version)
        if force_download or folder not in cached_suites(root) or missing_files(folder):
            from dotime.writing.download import fetch  # `requests` is slow to import

            fetch(release, root, force=force_download)
    else:
        found = locate.find_cached(name, version, root)
        if found is None:
            # Path.is_file would raise an error for a name that is too long to be a path.
            if os.path.isfile(Path(name, MANIFEST)):  # noqa: PTH113
                raise NotFoundError(
                    f"{name!r} is a folder, and load_benchmark takes a suite's name. "
                    f"Use dotime.open_suite({name!r})"
                )
            raise locate.not_cached(name, version, root)
        folder = found
    return suite_over(locate.admit_whole(Folder(folder), root, repair=repair))


def open_suite(
    path: StrPath,
    *,
    repair: bool = True,
    cache_dir: StrPath | None = None,
    storage_options: StorageOptions = None,
) -> BenchmarkSuite:
    """Open a suite from a folder, a zip archive or a URL.

    Interfere files can be opened too, and are converted automatically. For a suite at a URL, only
    the manifest and the index of episodes are fetched at first. Each data file is fetched when it
    is needed.

    Args:
        path: The suite's folder, zip archive or fsspec URL, or the path of the Interfere files.
        repair: Correct the known errors in the columns of dot-Identifiability-v1 1.0.0. Pass False
            to get that suite as it was published.
        cache_dir: The cache folder. It defaults to $DOTIME_CACHE, or else ~/.cache/dotime.
        storage_options: Options for fsspec, such as credentials, for a suite at a URL.

    Returns:
        The suite, with all its episodes.

    Raises:
        NotFoundError: There is nothing at `path`.
        DataError: The files at `path` are damaged, or are not a suite.
        DownloadError: The URL could not be read.

    Example:
        >>> folder = dotime.load_benchmark("demo")[:9].save("nine").path
        >>> len(dotime.open_suite(folder))
        9
    """
    root = cache_root(cache_dir)
    return suite_over(
        locate.admit_whole(locate.folder_at(path, root, storage_options), root, repair=repair)
    )


def as_suite(
    suite: locate.SuiteLike,
    cache_dir: StrPath | None = None,
    storage_options: StorageOptions = None,
) -> BenchmarkSuite:
    if isinstance(suite, BenchmarkSuite):
        return suite
    return suite_over(locate.source_of(suite, cache_root(cache_dir), storage_options))
