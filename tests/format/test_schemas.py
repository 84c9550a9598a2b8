import json

from pydantic_core import SchemaValidator

from dotime.format.manifest import MANIFEST_SCHEMA
from schemas.generate import published
from tests.support import ROOT


def test_the_published_contracts_are_current():
    """If this fails, run: python -m schemas.generate"""
    assert {path.name: path.read_text() for path in ROOT.glob("schemas/*.json")} == published()


def test_what_we_write_meets_the_manifests_contract(demo, tmp_path):
    manifest = json.loads((demo[:2].save(tmp_path / "s").path / "manifest.json").read_text())
    checked = SchemaValidator(MANIFEST_SCHEMA).validate_python(manifest, strict=True)
    assert (checked["dotime"], checked["shards"]) == (manifest["dotime"], manifest["shards"])
