"""A suite folder's `manifest.json`."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from dotime.errors import DataError, UsageError

MANIFEST = "manifest.json"
SCHEMA_VERSIONS = ("1", "2")
FORMAT_VERSION = 1  # of the "dotime" sections that we add to manifests and metadata
STRUCTURE_ALIASES = {"rct_no_confounding": "bi_variate"}
MAX_MANIFEST_BYTES = 16 << 20


class Shard(NamedTuple):
    file: str
    n_episodes: int | None
    md5: str | None


@dataclass(frozen=True)
class Manifest:
    name: str
    version: str
    schema_version: str
    shards: tuple[Shard, ...]
    document: dict[str, Any]

    @property
    def ours(self) -> dict[str, Any]:
        """What dotime recorded; empty in a suite written by another program."""
        return dict(self.document.get("dotime") or {})


def is_suite_folder(folder: Path) -> bool:
    """Whether it is meant as a suite, sound or not: other programs write a manifest.json too."""
    if not os.path.isfile(folder / MANIFEST):  # noqa: PTH113 (False, too, where access is denied)
        return False
    with suppress(DataError, OSError):
        return bool(read_manifest(folder))
    return any(folder.glob("*.parquet"))


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        with path.open("rb") as file:
            return parse_manifest(file.read(MAX_MANIFEST_BYTES + 1), str(path))
    except (FileNotFoundError, NotADirectoryError):
        raise DataError(f"{folder} is not a suite: it has no {MANIFEST}") from None


def parse_manifest(content: bytes, origin: str) -> Manifest:
    try:
        if len(content) > MAX_MANIFEST_BYTES:
            raise DataError(f"larger than the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
        return _checked(json.loads(content))
    except DataError as error:
        raise DataError(f"{origin}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{origin}: not valid JSON ({error})") from None


def _checked(document: Any) -> Manifest:
    schema = str(_field(document, "schema_version", (str, int)))
    if schema not in SCHEMA_VERSIONS:
        raise DataError(f"unknown schema version {schema!r}; this dotime reads 1 and 2")
    ours = _field(document, "dotime", dict, required=False) or {}
    if ours.get("format", FORMAT_VERSION) != FORMAT_VERSION:
        raise DataError(f"written in dotime format {ours['format']!r}; upgrade dotime to read it")
    _field(ours, "caveats", list, required=False)
    for key, kind in (("n_episodes", int), ("structures", list), ("license", str)):
        _field(document, key, kind, required=False)
    shards = tuple(
        Shard(
            _field(entry, "file", str),
            _field(entry, "n_episodes", int, required=False),
            (_field(entry, "md5", str, required=False) or "").lower() or None,
        )
        for entry in _field(document, "shards", list)
    )
    seen = set()
    for shard in shards:
        if not stays_inside(shard.file):
            raise DataError(f"the shard path {shard.file!r} leaves the suite's folder")
        if Path(shard.file) in seen:
            raise DataError(f"the shard {shard.file!r} is listed twice")
        seen.add(Path(shard.file))
    name, version = _field(document, "name", str), _field(document, "version", str)
    return Manifest(name, version, schema, shards, document)


def _field(holder: Any, key: str, kind: type | tuple[type, ...], *, required: bool = True) -> Any:
    if not isinstance(holder, dict):
        raise DataError(f"expected an object with {key!r}, found {str(holder)[:40]!r}")
    value = holder.get(key)
    if value is None and required:
        raise DataError(f"the key {key!r} is missing")
    if value is not None and not isinstance(value, kind):
        raise DataError(f"{key!r} has the wrong type: {str(value)[:40]!r}")
    return value


def stays_inside(relative: str) -> bool:
    """Whether a path names something below the folder it is joined to, on any system."""
    path = PureWindowsPath(relative)  # splits at both kinds of slash
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in relative


def folder_name(name: str, version: str) -> str:
    """The name of a suite's folder in the cache."""
    for kind, text in (("name", name), ("version", version)):
        if not re.fullmatch(r"[^./\\@\x00-\x1f][^/\\@\x00-\x1f]{0,99}", text):
            raise UsageError(
                f"{text!r} cannot be a suite's {kind}: use 1 to 100 characters, "
                "with no slash, no @ and no leading dot"
            )
    return f"{name}-{version}"
