"""Read and check `manifest.json`, which names a suite and lists its shards."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from pydantic_core import SchemaValidator, ValidationError, core_schema

from dotime.core.text import require_text
from dotime.errors import DataError, UsageError, describe_pydantic_error

MANIFEST = "manifest.json"
# The index is Parquet. Its suffix stops other programs from mistaking it for a shard.
CARRIED_INDEX = "dotime-index.bin"
SCHEMA_VERSIONS = ("1", "2")
FORMAT_VERSION = 1  # The version of the "dotime" sections that are added to manifests and metadata.
STRUCTURE_ALIASES = {"rct_no_confounding": "bi_variate"}
MAX_MANIFEST_BYTES = 16 << 20
MAX_SHARDS = 50_000  # The most that dotime writes. A manifest of the largest size can list them.


def _object(required: dict[str, Any], optional: dict[str, Any]) -> core_schema.CoreSchema:
    fields = {key: core_schema.typed_dict_field(kind) for key, kind in required.items()}
    for key, kind in optional.items():
        fields[key] = core_schema.typed_dict_field(
            core_schema.nullable_schema(kind), required=False
        )
    return core_schema.typed_dict_schema(fields)


_TEXT, _COUNT = core_schema.str_schema(), core_schema.int_schema()
_TEXTS = core_schema.list_schema(_TEXT)
# This uses pydantic_core, because importing pydantic itself would slow every query by a fifth.
MANIFEST_SCHEMA = _object(
    {
        "name": _TEXT,
        "version": _TEXT,
        "schema_version": core_schema.literal_schema([*SCHEMA_VERSIONS, 1, 2]),
        "shards": core_schema.list_schema(
            _object({"file": _TEXT}, {"n_episodes": _COUNT, "md5": _TEXT, "n_bytes": _COUNT})
        ),
    },
    {
        "n_episodes": _COUNT,
        "structures": core_schema.list_schema(),
        "license": _TEXT,
        "dotime": _object(
            {},
            {
                "format": core_schema.literal_schema([FORMAT_VERSION]),
                "dtype": core_schema.literal_schema(["float32", "float64"]),
                **dict.fromkeys(("repairs", "caveats", "skipped"), _TEXTS),
                **dict.fromkeys(("description", "doi", "origin", "answers_in"), _TEXT),
                "index": _object(dict.fromkeys(("file", "key", "checksum"), _TEXT), {}),
                "inputs": _object({}, {"history": _COUNT, "graph": core_schema.bool_schema()}),
            },
        ),
    },
)


class Shard(NamedTuple):
    file: str
    n_episodes: int | None
    md5: str | None
    n_bytes: int | None = None


@dataclass(frozen=True)
class Manifest:
    name: str
    version: str
    schema_version: str
    shards: tuple[Shard, ...]
    document: dict[str, Any]

    @property
    def dotime(self) -> dict[str, Any]:
        """The section that dotime added. It is empty if another program wrote the suite."""
        return dict(self.document.get("dotime") or {})

    @property
    def answers_in(self) -> str | None:
        """For a copy without answers, the name of the suite that has them."""
        return self.dotime.get("answers_in")

    @property
    def index_file(self) -> str | None:
        """The name of the index that the suite carries, which may be missing or outdated."""
        entry = self.dotime.get("index")
        return entry["file"] if entry else None


def is_suite_folder(folder: Path) -> bool:
    """Return whether a folder holds a suite, even a damaged one.

    A manifest.json is not enough, because other programs write files of that name too.
    """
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
    stated = document if isinstance(document, dict) else {}
    schema = str(stated.get("schema_version", "1"))
    if schema not in SCHEMA_VERSIONS:
        raise DataError(f"unknown schema version {schema!r}; this dotime reads 1 and 2")
    section = stated.get("dotime")
    if isinstance(section, dict) and section.get("format", FORMAT_VERSION) != FORMAT_VERSION:
        raise DataError(
            f"written in dotime format {section['format']!r}; upgrade dotime to read it"
        )
    try:
        SchemaValidator(MANIFEST_SCHEMA).validate_python(document, strict=True)
    except ValidationError as error:
        raise DataError(describe_pydantic_error(error.errors()[0]).lstrip(".: ")) from None
    shards = tuple(
        Shard(
            file=entry["file"],
            n_episodes=entry.get("n_episodes"),
            md5=(entry.get("md5") or "").lower() or None,
            n_bytes=entry.get("n_bytes"),
        )
        for entry in document["shards"]
    )
    seen = set()
    for shard in shards:
        if not stays_inside(shard.file):
            raise DataError(f"the shard path {shard.file!r} leaves the suite's folder")
        if Path(shard.file) in seen:
            raise DataError(f"the shard {shard.file!r} is listed twice")
        seen.add(Path(shard.file))
    manifest = Manifest(document["name"], document["version"], schema, shards, document)
    if manifest.index_file is not None and not stays_inside(manifest.index_file):
        raise DataError(f"the index's path {manifest.index_file!r} leaves the suite's folder")
    return manifest


def manifest_text(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=2) + "\n"


def stays_inside(relative: str) -> bool:
    """Return whether a relative path stays inside its folder on every operating system."""
    path = PureWindowsPath(relative)  # splits at both kinds of slash
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in relative


def folder_name(name: str, version: str) -> str:
    """Check a suite's name and version, and return the name of its folder in the cache."""
    for kind, text in (("name", name), ("version", version)):
        require_text(kind, text)
        if not re.fullmatch(r"[^./\\@\x00-\x1f][^/\\@\x00-\x1f]{0,99}", text):
            raise UsageError(
                f"{text!r} cannot be a suite's {kind}: use 1 to 100 characters, "
                "with no slash, no @ and no leading dot"
            )
    return f"{name}-{version}"
