import json

from pydantic import TypeAdapter

from dotime.format.cells import ManifestDocument
from schemas.generate import published
from tests.support import ROOT


def test_the_published_contracts_are_current():
    """If this fails, run: python -m schemas.generate"""
    assert {path.name: path.read_text() for path in ROOT.glob("schemas/*.json")} == published()


def test_what_we_write_meets_the_manifests_contract(demo, tmp_path):
    manifest = json.loads((demo[:2].save(tmp_path / "s").path / "manifest.json").read_text())
    assert TypeAdapter(ManifestDocument).validate_python(manifest, strict=True) == manifest
