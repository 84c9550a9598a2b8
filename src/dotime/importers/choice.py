"""Chooses the importer for a path.

Every query imports this module, so each importer is imported only once it is chosen.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dotime.errors import DataError, UsageError, first_few
from dotime.format.manifest import MANIFEST
from dotime.tables.file_kinds import (
    has_parts,
    is_foreign,
    is_hidden,
    is_table_name,
    is_text_file,
    refuse_foreign,
    table_stem,
)
from dotime.views.selection import VIEWS

if TYPE_CHECKING:
    from dotime.writing.parts import Parts

INTERFERE_SUFFIXES = (".json", ".zip")
SIDE_TABLES = ("interventions", "queries", "episodes")
READABLE = "Interfere JSON (.json, .zip) or a table (.csv, .tsv, .csv.gz, .parquet)"


def import_paths(
    paths: list[Path], options: Mapping[str, Any] | None = None, *, skip_bad: bool = False
) -> "Parts":
    """Import the episodes from files and folders, which must be all tables or all Interfere files.

    `options` holds the arguments of `from_frame` that the user gave. They apply only to tables.
    """
    # Text files are tables, whatever their extension, unless they stand beside Interfere's files.
    expected = bool(options) or all(is_text_file(path) and not direct_files(path) for path in paths)
    tables = {path: _tables_at(path, expected=expected) for path in paths}
    others = [path for path in paths if not tables[path]]
    files = [file for found in tables.values() for file in found]
    if files and others:
        raise UsageError(
            f"tables ({first_few(files)}) cannot be converted together with {first_few(others)}; "
            "convert them separately"
        )
    if files:
        return _from_tables(files, options or {})
    if options:
        raise UsageError(f"{', '.join(options)}: these options apply only to CSV or Parquet tables")
    sources = [path for path in paths if direct_files(path)]
    faults = [_unreadable(path) for path in sorted(set(paths) - set(sources))]
    if faults and not (skip_bad and sources):
        raise DataError(first_few(faults))
    from dotime.importers.interfere_files import read_interfere

    return read_interfere(sources, faults, skip_bad=skip_bad)


def direct_files(path: Path) -> list[Path]:
    """List the files at `path` that can be opened as a suite without `convert`, if any."""
    if not path.is_dir():
        is_direct = path.suffix.lower() in INTERFERE_SUFFIXES and not is_table_name(path)
        return [path] if is_direct else []
    from dotime.interfere.discovery import json_files_in

    return sorted(json_files_in(path))


def files_to_open(path: Path) -> list[Path]:
    """Return the `direct_files`, or raise an error that says what `path` is instead."""
    if _tables_at(path, expected=False):
        refuse_foreign(path)
        what = "holds tables" if path.is_dir() else "is a table"
        lack = f" (it has no {MANIFEST})" if path.is_dir() else ""
        raise UsageError(f"{path} is not a suite{lack}: it {what}; make one with `dotime convert`")
    files = direct_files(path)
    if files:
        return files
    if path.is_dir():
        raise DataError(f"{path} is not a suite: it has no {MANIFEST}, no JSON file and no table")
    raise UsageError(f"{path} is not a suite folder, nor {READABLE}")


def _unreadable(path: Path) -> str:
    if path.is_dir():
        return f"found no JSON file and no table in {path}"
    return f"{path}: its name is not that of {READABLE}"


def _tables_at(path: Path, *, expected: bool) -> list[Path]:
    """List the tables in a file or folder. If a table is `expected`, unusual names count too."""
    if not path.is_dir():
        is_table = is_table_name(path) or (expected and path.suffix.lower() != ".json")
        return [path] if is_table else []
    tables = [
        entry
        for entry in sorted(path.iterdir())
        if not is_hidden(entry.name)
        and (is_table_name(entry) or (entry.name.lower() in VIEWS and has_parts(entry)))
    ]
    # A workbook or Stata file beside other tables is most likely what they were saved from.
    tables = [at for at in tables if not is_foreign(at)] or tables
    if {"observations", "interventions"} & set(map(_role, tables)):
        return tables
    if not (expected or is_table_name(path)) and direct_files(path):
        return []
    # Parquet parts form one table. Other files in a folder are separate tables, since one of them
    # may hold interventions, queries or episodes.
    is_one = not tables or is_table_name(path) or _role(path) in VIEWS or any(path.glob("*=*/"))
    return [path] if is_one and has_parts(path) else tables


def _role(table: Path) -> str:
    return table_stem(table).lower()


def _from_tables(files: list[Path], options: Mapping[str, Any]) -> "Parts":
    """Import table files. A file named after a view is that table, and others are observations."""
    from dotime.importers.chunks import read_tables

    side = [options[role] for role in SIDE_TABLES if role in options]
    named = {Path(t).expanduser().resolve() for t in side if isinstance(t, str | os.PathLike)}
    observations: list[Path] = []
    by_name: dict[str, Path] = {}
    for file in (file for file in files if file.resolve() not in named):
        refuse_foreign(file)
        role = _role(file)
        if role == "observations" or role not in VIEWS:
            observations.append(file)
        elif by_name.setdefault(role, file) != file:
            raise UsageError(f"both {by_name[role]} and {file} are the {role} table; give one")
    if not observations:
        raise UsageError(f"a table of observations is needed in addition to {first_few(files)}")
    # An exported attributes file can be skipped, since the episodes file repeats it. A user's own
    # attributes file must not be ignored silently.
    attributes = by_name.get("attributes")
    if attributes and not (attributes.suffix == ".parquet" and "episodes" in by_name):
        raise UsageError(f"{attributes}: give a table of attributes with episodes= (--episodes)")
    found = {role: by_name[role] for role in SIDE_TABLES if role in by_name}
    return read_tables(observations, {**found, **options})
