"""Creates the demo, converted Interfere files and unzipped suites when they are first needed.

They are kept among the cache's disposable files.
"""

import os
import re
import shutil
import zipfile
import zlib
from functools import partial
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from dotime.errors import DataError, UsageError, first_few
from dotime.files import digest, human_size, stamp
from dotime.format.manifest import MANIFEST, MAX_MANIFEST_BYTES, parse_manifest
from dotime.importers.choice import files_to_open, import_paths
from dotime.store.derived import derive_folder
from dotime.tables.file_kinds import table_stem

if TYPE_CHECKING:
    from dotime.writing.parts import Parts

# This is part of the cache's keys. Raise it whenever the demo or a converted Interfere file comes
# out differently, so that an old cache agrees with a fresh one. A test checks this.
CONVERSION_VERSION = 1

DEMO, DEMO_VERSION, DEMO_EPISODES = "demo", "1.0.0", 200
DEFAULT_VERSION = "1.0.0"
# An archive may unpack to this many bytes plus this multiple of its own size. Shards are compressed
# already, so a real suite hardly grows.
MAX_UNZIPPED_BYTES, MAX_UNZIPPED_RATIO = 256 << 20, 20


def demo_folder(root: Path) -> Path:
    def write(folder: Path) -> None:
        from dotime.suite.demo import demo_episodes
        from dotime.writing.parts import Parts

        header = {"name": DEMO, "version": DEMO_VERSION, "seed": 0, "license": "MIT"}
        section = {"description": "Built in: a small linear system with known effects"}
        _fill(folder, Parts.single(demo_episodes(DEMO_EPISODES), section), header)

    key = digest(CONVERSION_VERSION, version("numpy"))  # NumPy may change its random streams
    return derive_folder(root, f"suites/{DEMO}-{key}", write)


def converted_folder(path: Path, root: Path) -> Path:
    """Convert the files at `path`, unless the cache has them as they are now."""

    def write(folder: Path) -> None:
        header = {"name": default_name(path), "version": DEFAULT_VERSION}
        _fill(folder, import_paths([path]), header)

    stamps = [(str(file), stamp(file)) for file in files_to_open(path)]
    return derive_folder(root, f"suites/{digest(CONVERSION_VERSION, str(path), stamps)}", write)


def _fill(folder: Path, parts: "Parts", header: dict[str, Any]) -> None:
    """Write a suite with a private cache, since its folder is about to be renamed."""
    from dotime.writing.destination import temporary_destination
    from dotime.writing.writer import write_suite  # pyarrow is slow to import

    write_suite(parts, temporary_destination(folder), header)


def unzipped_suite(path: Path, root: Path) -> Path | None:
    """Unpack the suite in a zip archive and return its folder. Return None for other files."""
    if not path.is_file() or not zipfile.is_zipfile(path):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            members = [PurePosixPath(name) for name in archive.namelist()]
            members = [member for member in members if "__MACOSX" not in member.parts]
            shard_folders = {one.parent for one in members if one.suffix == ".parquet"}
            folders = sorted(
                shard_folders & {one.parent for one in members if one.name == MANIFEST}
            )
            if not folders:
                return None
            if len(folders) > 1:
                raise UsageError(f"{path} holds several suites: {first_few(folders)}; unpack it")
            name = f"suites/{digest(str(path), stamp(path))}"
            return derive_folder(root, name, partial(_unzip, archive, folders[0]))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise DataError(f"{path}: this zip archive cannot be read ({error})") from None


def _unzip(archive: zipfile.ZipFile, inside: PurePosixPath, folder: Path) -> None:
    """Extract only the files that the manifest lists, since their names have been checked."""
    members = {PurePosixPath(member.filename): member for member in archive.infolist()}
    origin = f"{archive.filename}: {inside / MANIFEST}"
    with archive.open(members[inside / MANIFEST]) as file:
        manifest = parse_manifest(file.read(MAX_MANIFEST_BYTES + 1), origin)
    names = [MANIFEST, *(shard.file for shard in manifest.shards)]
    missing = [name for name in names if inside / name not in members]
    if missing:
        raise DataError(f"{origin} lists {first_few(missing)}, which the archive lacks")
    if manifest.index_file and inside / manifest.index_file in members:
        names.append(manifest.index_file)
    size = sum(members[inside / name].file_size for name in names)
    if size > MAX_UNZIPPED_BYTES + MAX_UNZIPPED_RATIO * Path(str(archive.filename)).stat().st_size:
        raise DataError(f"{archive.filename}: it unpacks to {human_size(size)}; unpack it yourself")
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with archive.open(members[inside / name]) as packed, (folder / name).open("wb") as file:
            shutil.copyfileobj(packed, file)


def default_name(source: Path | str) -> str:
    """Name a suite after a path or a URL."""
    if isinstance(source, str):
        stem = source.rpartition("/")[2]
    else:
        is_file = os.path.isfile(source)  # noqa: PTH113 (it never raises)
        stem = table_stem(source) if is_file else source.name
    return re.sub(r"[\\@\x00-\x1f\ud800-\udfff]", "_", stem).lstrip(".")[:100] or "converted"
