"""Making suites from files and from frames."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dotime.errors import NotFoundError, UsageError
from dotime.files import StrPath
from dotime.format.manifest import folder_name, is_suite_folder
from dotime.importers.choice import import_paths
from dotime.importers.tables import long_tables
from dotime.store.cache import cache_root
from dotime.store.creation import create_suite, create_temporary
from dotime.suite.benchmark_suite import BenchmarkSuite
from dotime.suite.on_demand import DEFAULT_VERSION, default_name
from dotime.views.source import Source


def convert(
    sources: StrPath | Iterable[StrPath],
    *,
    name: str | None = None,
    version: str = DEFAULT_VERSION,
    out: StrPath | None = None,
    overwrite: bool = False,
    skip_bad: bool = False,
    interventions: Any = None,
    queries: Any = None,
    episodes: Any = None,
    cache_dir: StrPath | None = None,
) -> BenchmarkSuite:
    """Make one suite of Interfere JSON (files, folders, globs, zips), or of CSV or Parquet tables.

    It goes in the folder `out`, or else in the cache, where the next query sees it. `skip_bad`
    leaves out bad JSON files and lists them in the manifest. The three tables are `from_frame`'s.
    """
    given = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    paths = sorted({path for source in given for path in _expand(source)})
    if not paths:
        raise UsageError("name at least one file, folder or archive to convert")
    root = cache_root(cache_dir)
    name = name or (default_name(paths[0]) if len(paths) == 1 else "converted")
    in_cache = root / folder_name(name, version)
    destination = in_cache if out is None else Path(out).expanduser().resolve()
    side = {"interventions": interventions, "queries": queries, "episodes": episodes}
    found = import_paths(paths, side, skip_bad=skip_bad)
    header = {"name": name, "version": version}
    stored = create_suite(
        found.episodes, destination, root, header, found.notes, overwrite=overwrite
    )
    return BenchmarkSuite.over(Source.whole(stored))


def from_frame(
    observations: Any,
    interventions: Any,
    queries: Any = None,
    episodes: Any = None,
    *,
    name: str = "frame",
    version: str = DEFAULT_VERSION,
) -> BenchmarkSuite:
    """A suite of your own paired runs. It lasts as long as this process, unless you save it.

    Each table is a frame or a path; docs/own-data.md has the optional columns.
    observations: (episode, time, var, value, regime). interventions: (episode, var, time, value).
    queries: (episode, var, time). episodes: (episode, structure, unit, ...).
    """
    folder_name(name, version)
    found = long_tables.read_episodes([observations], interventions, queries, episodes)
    stored = create_temporary(found, {"name": name, "version": version}, {})
    return BenchmarkSuite.over(Source.whole(stored))


def _expand(source: StrPath) -> list[Path]:
    """A path that exists is itself, even if it has brackets or stars in it."""
    path = Path(source).expanduser()
    matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    # A link keeps its own name, since that becomes the episode's.
    found = [
        match.resolve() if match.is_dir() else match.parent.resolve() / match.name
        for match in matches
        if match is path or "__MACOSX" not in match.parts
    ]
    if not found:
        raise NotFoundError(
            f"{source}: no such file or folder, and nothing matches it as a pattern"
        )
    if suites := list(filter(is_suite_folder, found)):
        raise UsageError(f"{suites[0]} is a suite already; open it by its path")
    return found
