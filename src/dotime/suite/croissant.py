"""Writes the Croissant file, which describes a shared suite to programs such as `mlcroissant`.

It says only what the manifest states. Fields that only the author can fill in are left out.
"""

import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pyarrow as pa

from dotime.errors import UsageError
from dotime.format.manifest import MANIFEST, Manifest, read_manifest
from dotime.format.shards import SCHEMA, md5_of
from dotime.suite.dataset_info import (
    COLUMNS,
    SHARDS,
    WITHOUT_ANSWERS,
    published_original,
    spdx_name_of,
)
from dotime.writing.card_files import CROISSANT

_PARQUET = "application/x-parquet"

# Croissant's core fields that a manifest may lack, and then the Responsible AI fields.
AUTHORS_FIELDS = {
    "description": "what the data set holds",
    "creator": "who made it",
    "url": "its page on the host",
    "datePublished": "the day of its publication",
    "citeAs": "how to cite it",
    "rai:dataLimitations": "what it is not fit for",
    "rai:dataBiases": "how it departs from what it stands for",
    "rai:personalSensitiveInformation": "any personal or sensitive information in it",
    "rai:dataUseCases": "what it is meant for",
    "rai:dataSocialImpact": "the good and the harm that it could do",
    "rai:hasSyntheticData": "whether any of it is simulated",
    "prov:wasDerivedFrom": "the data sets that it was made from",
    "prov:wasGeneratedBy": "how it was simulated or collected",
}

# The terms of Croissant 1.0's JSON-LD context that stand for themselves under `cr:`.
_CROISSANT_TERMS = (
    *("citeAs", "column", "equivalentProperty", "extract", "field", "fileObject", "fileProperty"),
    *("fileSet", "format", "includes", "isLiveDataset", "jsonPath", "key", "md5", "parentField"),
    *("path", "recordSet", "references", "regex", "repeated", "replace", "samplingRate"),
    *("separator", "source", "subField", "transform"),
)
_CONTEXT = {
    "@language": "en",
    "@vocab": "https://schema.org/",
    "sc": "https://schema.org/",
    "cr": "http://mlcommons.org/croissant/",
    "rai": "http://mlcommons.org/croissant/RAI/",
    "dct": "http://purl.org/dc/terms/",
    "prov": "http://www.w3.org/ns/prov#",
    "conformsTo": "dct:conformsTo",
    "data": {"@id": "cr:data", "@type": "@json"},
    "dataType": {"@id": "cr:dataType", "@type": "@vocab"},
    "examples": {"@id": "cr:examples", "@type": "@json"},
    **{term: f"cr:{term}" for term in _CROISSANT_TERMS},
}
_DATA_TYPES = {
    pa.int64(): "sc:Integer",
    pa.float64(): "sc:Float",
    pa.string(): "sc:Text",
    pa.bool_(): "sc:Boolean",
}

# These hosts serve a data set's files from another address than its page.
_FILES_OF_PAGE = {
    r"(https://huggingface\.co/datasets/[^/]+/[^/]+)": r"\1/resolve/main",
    r"(https://huggingface\.co/datasets/[^/]+/[^/]+)/tree/(.+)": r"\1/resolve/\2",
    r"(https://(?:sandbox\.)?zenodo\.org)/(?:records?|uploads)/(\d+)": r"\1/records/\2/files",
}


def check_address(url: object) -> None:
    """Refuse an address that a Croissant reader could not use, or that may hold a secret."""
    # The messages do not repeat the address, since it may hold a password.
    if not isinstance(url, str) or not re.fullmatch(r"https?://[^/\s]\S*", url):
        raise UsageError(
            "url must be the http(s) address that the folder will have, such as "
            "https://huggingface.co/datasets/YOU/NAME or https://zenodo.org/records/ID"
        )
    host = url.split("/")[2]
    if "@" in host or "?" in url or "#" in url:
        raise UsageError(
            "url will be published, and file names are added to its end. Give it without a user "
            "name, a password, or anything from ? or # on"
        )
    if host.endswith("doi.org"):
        raise UsageError("url is a DOI, which has no files below it. Give the page it leads to")


def write_croissant(folder: Path, url: str | None) -> dict[str, str]:
    """Describe the suite in `folder`, and return the fields that its author must still add.

    With `url`, the file points to the data at that address, so it can be used on its own.
    """
    document = _document(folder, read_manifest(folder), url)
    (folder / CROISSANT).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    return {field: meaning for field, meaning in AUTHORS_FIELDS.items() if field not in document}


def _document(folder: Path, manifest: Manifest, url: str | None) -> dict[str, Any]:
    licence = manifest.document["license"]
    about = [manifest.dotime.get("description"), manifest.answers_in and WITHOUT_ANSWERS]
    spdx_name = spdx_name_of(licence)
    original = published_original(manifest)
    prefix = _files_address(url) if url else ""
    manifest_file = _file_object(prefix, MANIFEST, "application/json", md5_of(folder / MANIFEST))
    manifest_file["description"] = "The list of the shards, with their md5s."
    if url:
        # A web address cannot be searched for a pattern, so each shard is listed. `mlcroissant`
        # reads a record set from only one listed file, so each shard has its own.
        shards = [
            _file_object(prefix, shard.file, _PARQUET, shard.md5 or md5_of(folder / shard.file))
            for shard in manifest.shards
        ]
        names = [f"episodes-{number:04d}" for number in range(len(shards))]
        record_sets = [
            _record_set(name if len(shards) > 1 else "episodes", "fileObject", shard["@id"])
            for name, shard in zip(names, shards, strict=True)
        ]
    else:
        file_set = {"@type": "cr:FileSet", "@id": "shards", "name": "shards"}
        shards = [file_set | {"encodingFormat": _PARQUET, "includes": SHARDS}]
        record_sets = [_record_set("episodes", "fileSet", "shards")]
    document = {
        "@context": _CONTEXT,
        "@type": "sc:Dataset",
        "conformsTo": "http://mlcommons.org/croissant/1.0",
        "name": manifest.name,
        "version": manifest.version,
        "description": " ".join(filter(None, about)),
        "license": f"https://spdx.org/licenses/{spdx_name}.html" if spdx_name else licence,
        "url": url,
        "prov:wasDerivedFrom": {"@id": f"https://doi.org/{original.doi}"} if original else None,
        "distribution": [manifest_file, *shards],
        "recordSet": record_sets,
    }
    return {key: value for key, value in document.items() if value}


def _files_address(url: str) -> str:
    """Return what goes before a file's name to make its address."""
    url = url.rstrip("/")
    for page, files in _FILES_OF_PAGE.items():
        if match := re.fullmatch(page, url):
            return match.expand(files) + "/"
    return url + "/"


def _file_object(prefix: str, name: str, media_type: str, md5: str) -> dict[str, str]:
    return {
        "@type": "cr:FileObject",
        "@id": quote(name),
        "name": name,
        "contentUrl": prefix + quote(name),
        "encodingFormat": media_type,
        "md5": md5,
    }


def _record_set(name: str, source_kind: str, source_id: str) -> dict[str, Any]:
    def field(column: pa.Field) -> dict[str, Any]:
        is_list = pa.types.is_list(column.type)
        return {
            "@type": "cr:Field",
            "@id": f"{name}/{column.name}",
            "name": column.name,
            "description": COLUMNS[column.name],
            "dataType": _DATA_TYPES[column.type.value_type if is_list else column.type],
            "repeated": is_list,
            "source": {source_kind: {"@id": source_id}, "extract": {"column": column.name}},
        }

    return {
        "@type": "cr:RecordSet",
        "@id": name,
        "name": name,
        "description": "A system with and without an intervention, and queries about it.",
        "field": [field(column) for column in SCHEMA],
    }
