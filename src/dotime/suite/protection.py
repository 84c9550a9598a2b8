"""Prevents an output from overwriting an input, another output or a file of a suite."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from dotime.errors import DataError, UsageError
from dotime.files import StrPath
from dotime.format.manifest import MANIFEST, is_suite_folder, read_manifest
from dotime.format.suite_folder import suite_files
from dotime.importers.choice import direct_files
from dotime.store.cache import cache_root
from dotime.store.derived import DERIVED


def refuse_overwrite(
    outputs: Sequence[tuple[str, Path]],
    inputs: Iterable[StrPath] = (),
    suites: Iterable[StrPath] = (),
) -> None:
    """Raise a UsageError if an output is the same file as one that must be kept.

    Each output is paired with the option that named it. `suites` holds the names or paths of the
    suites that are read. Suites in the cache are protected too, as is any suite whose folder
    contains an output.
    """
    written: dict[object, str] = {}
    for option, path in outputs:
        file = _identity(path)
        if file in written:
            raise UsageError(f"{written[file]} and {option} {path} are one file; choose another")
        written[file] = f"{option} {path}"

    def refuse(paths: Iterable[StrPath], what: str) -> None:
        for path in paths:
            output = written.get(_identity(path))
            if output:
                raise UsageError(f"{output} would overwrite {path}, {what}; choose another file")

    named, root = [_real(suite) for suite in suites], cache_root()
    folders = {*named, *(path.parent for path in named), *root.glob("[!.]*")}
    folders.update(root.glob(f"{DERIVED}/suites/[!.]*"))
    for _, path in outputs:
        folders.update(_real(path).parents, (_real(path.parent) / path.name).parents)
    for folder in filter(is_suite_folder, folders):
        refuse(_files_of_suite(folder), "a file of a suite")
    if any(isinstance(file, tuple) for file in written):  # an input is a file that exists
        refuse(inputs, "which this command reads")
        for path in named:
            if not is_suite_folder(path):
                refuse(direct_files(path), "which this command reads")


def _real(path: StrPath) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 (it never raises)


def _identity(path: StrPath) -> object:
    """Return a value that is equal for any two paths to one file, even if it does not exist."""
    real = _real(path)
    with suppress(OSError):
        status = real.stat()
        return status.st_dev, status.st_ino
    return os.path.normcase(real)


def _files_of_suite(folder: Path) -> list[Path]:
    try:
        return suite_files(folder, read_manifest(folder))
    except (DataError, OSError):
        return [folder / MANIFEST, *folder.glob("shard-*.parquet")]
