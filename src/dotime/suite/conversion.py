"""Making suites from Interfere files and from users' own long tables."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dotime.core.episode import Episode
from dotime.errors import NotFoundError, UsageError, first_few
from dotime.files import StrPath
from dotime.format.manifest import folder_name, is_suite_folder
from dotime.importers.tables import long_tables
from dotime.importers.tables.table import TABLE_SUFFIXES
from dotime.interfere import episodes as interfere
from dotime.store.cache import cache_root
from dotime.store.creation import create_suite, create_temporary
from dotime.suite.benchmark_suite import BenchmarkSuite
from dotime.suite.on_demand import DEFAULT_VERSION, default_name
from dotime.views.source import VIEWS, Source

SIDE_TABLES = ("interventions", "queries", "episodes")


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
    ours: dict[str, Any] = {}
    side = {"interventions": interventions, "queries": queries, "episodes": episodes}
    if tables := [table for path in paths for table in _tables_at(path)]:
        if others := [path for path in paths if not _tables_at(path)]:
            raise UsageError(f"convert tables ({first_few(tables)}) apart from {first_few(others)}")
        found = _from_table_files(tables, side)
    elif any(table is not None for table in side.values()):
        raise UsageError("interventions, queries and episodes go with a CSV or Parquet source")
    else:
        ours = {"caveats": [interfere.CAVEAT], **({"skipped": []} if skip_bad else {})}
        found = interfere.read_episodes(paths, ours.get("skipped"))
    header = {"name": name, "version": version}
    stored = create_suite(found, destination, root, header, ours, overwrite=overwrite)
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


def _tables_at(path: Path) -> list[Path]:
    """A table file, or all those of a folder that has observations or interventions."""
    if not path.is_dir():
        return [path] if path.suffix.lower() in TABLE_SUFFIXES else []
    files = [file for file in sorted(path.iterdir()) if file.suffix.lower() in TABLE_SUFFIXES]
    visible = [file for file in files if not file.name.startswith((".", "~$"))]
    return visible if {"observations", "interventions"} & {f.stem.lower() for f in visible} else []


def _from_table_files(files: list[Path], side: dict[str, Any]) -> Iterator[Episode]:
    """A file named after a view is that table. Any other holds observations."""
    named = {
        Path(table).resolve() for table in side.values() if isinstance(table, str | os.PathLike)
    }
    observations: list[Path] = []
    by_name: dict[str, Path] = {}
    for file in (file for file in files if file.resolve() not in named):
        role = file.stem.lower()
        if role == "observations" or role not in VIEWS:
            observations.append(file)
        elif by_name.setdefault(role, file) != file:
            raise UsageError(f"both {by_name[role]} and {file} are the {role} table; give one")
    tables = [by_name.get(role) if side[role] is None else side[role] for role in SIDE_TABLES]
    if not observations or tables[0] is None:
        raise UsageError(
            "converting tables needs one of observations and one of interventions; "
            "give that with --interventions FILE"
        )
    return long_tables.read_episodes(observations, *tables)
