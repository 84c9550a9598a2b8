"""Find the JSON files among some files, folders and zip archives, and name each one."""

import os
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from dotime.errors import DataError
from dotime.format.manifest import is_suite_folder, stays_inside
from dotime.interfere.document import read_document

MAX_ARCHIVE_MEMBERS = 100_000
GROUP_BYTES, GROUP_FILES = 16 << 20, 5000  # the most that one worker converts at a time
MEMBER_MARK = b"PK\x01\x02"  # starts each entry of an archive's list of members


@dataclass(frozen=True)
class JsonFile:
    origin: str  # for messages
    parts: tuple[str, ...]  # its folders, then its stem
    place: Path | zipfile.ZipInfo
    archive: Path | None = None

    @property
    def size(self) -> int:
        if isinstance(self.place, zipfile.ZipInfo):
            return self.place.file_size
        return self.place.stat().st_size if self.place.is_file() else 0

    def read(self, archives: Mapping[Path, zipfile.ZipFile]) -> dict[str, Any]:
        """Parse the file. An archive's member is read in memory, and never unpacked to disk."""
        try:
            if isinstance(self.place, Path):
                with self.place.open("rb") as file:
                    return read_document(file, self.size)
            assert self.archive
            if self.place.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                # zipfile unpacks the other methods whole, whatever size the archive states.
                raise DataError("is not compressed with Deflate; unpack the archive first")
            with archives[self.archive].open(self.place) as member:
                return read_document(member, self.size)
        except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise DataError(f"cannot be read: {error}") from None


def find_files(sources: Iterable[Path], faults: list[str]) -> dict[str, JsonFile]:
    """Return the files by name, sorted. Add a message to `faults` for each unusable source."""
    files: list[JsonFile] = []
    loose: set[Path] = set()
    for source in sorted(set(sources)):
        if source.is_dir():
            loose.update(json_files_in(source))
        elif source.suffix.lower() == ".zip":
            files += _members(source, faults)
        else:
            loose.add(source)
    files += [JsonFile(str(path), (*path.parts[1:-1], path.stem), path) for path in sorted(loose)]
    return _named(files)


def in_groups(files: dict[str, JsonFile]) -> Iterator[tuple[int, dict[str, JsonFile]]]:
    """Split the files into consecutive groups, and yield each with its first file's position."""
    group: dict[str, JsonFile] = {}
    size = 0
    for count, (name, file) in enumerate(files.items(), 1):
        group[name] = file
        size += file.size
        if size >= GROUP_BYTES or len(group) == GROUP_FILES or count == len(files):
            yield count - len(group), group
            group, size = {}, 0


def json_files_in(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    visited = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(parent)
        if is_suite_folder(Path(parent)) or real in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        yield from (Path(parent, name) for name in names if _is_json(name) and not _is_hidden(name))


def _is_json(name: str) -> bool:
    return name.lower().endswith(".json")


def _is_hidden(name: str) -> bool:
    return name == "__MACOSX" or (name.startswith(".") and name != "..")


def _count_members(path: Path) -> int:
    """Estimate an archive's members without zipfile, which builds an object for each."""
    with path.open("rb") as file:
        return sum(block.count(MEMBER_MARK) for block in iter(lambda: file.read(1 << 20), b""))


def _members(path: Path, faults: list[str]) -> list[JsonFile]:
    if _count_members(path) > MAX_ARCHIVE_MEMBERS:
        faults.append(f"{path}: has more than the limit of {MAX_ARCHIVE_MEMBERS:,} members")
        return []
    try:
        with zipfile.ZipFile(path) as archive:
            listed = archive.infolist()
    except zipfile.BadZipFile:
        with path.open("rb") as file:
            head = file.read(1024).lower()
        is_page = b"<html" in head or b"<!doctype" in head
        cause = "an HTML page; download the archive again" if is_page else "damaged or cut short"
        faults.append(f"{path}: not a zip archive: it is {cause}")
        return []
    members = []
    for info in listed:
        inner, origin = PureWindowsPath(info.filename), f"{path}/{info.filename}"
        if not _is_json(info.filename) or any(map(_is_hidden, inner.parts)):
            continue
        if not stays_inside(info.filename):
            faults.append(f"{origin}: the member's path leaves the archive")
            continue
        parts = (*path.parts[1:-1], path.stem, *inner.parts[:-1], inner.stem)
        members.append(JsonFile(origin, parts, info, path))
    return members


def _named(files: list[JsonFile]) -> dict[str, JsonFile]:
    """Name each file folder/stem, adding more folders only if two files would share a name."""
    by_parts: dict[tuple[str, ...], JsonFile] = {}
    for file in files:
        other = by_parts.setdefault(file.parts, file)
        if other is not file:
            raise DataError(
                f"{other.origin} and {file.origin} would get the same episode name; leave one out"
            )
    named: dict[str, JsonFile] = {}
    depth = 2
    while files:
        uses = Counter(file.parts[-depth:] for file in files)
        named |= {"/".join(f.parts[-depth:]): f for f in files if uses[f.parts[-depth:]] == 1}
        files = [file for file in files if uses[file.parts[-depth:]] > 1]
        depth += 1
    return dict(sorted(named.items()))
