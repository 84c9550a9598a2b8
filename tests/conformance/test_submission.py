"""The reference has no validator of submissions, so ours must equal those that it writes."""

import json
import os
import subprocess
from dataclasses import replace

import pytest

import dotime
from tests.scoring.test_submission import assert_same_entry
from tests.support import SHARED, needs_shared

PYTHON = os.environ.get("DOTIME_REFERENCE_PYTHON")
pytestmark = [
    pytest.mark.slow,
    needs_shared,
    pytest.mark.skipif(not PYTHON, reason="needs the peers: tests/conformance/run"),
]
SAMPLES = sorted(SHARED.glob("samples/dot-*"))
# Its command takes only a published suite's name, so its loader is pointed at each sample.
WRITE_ENTRIES = """
import sys
from pathlib import Path
from dotime._release_io import read_suite
from dotime.benchmarks import _SUITE_REGISTRY
from dotime.reference import submission

for folder in map(Path, sys.argv[2:]):
    name, _, version = folder.name.rpartition("-")
    meta = _SUITE_REGISTRY[name].for_version(version)
    submission.load_benchmark = lambda _: read_suite(meta, folder)
    out = f"{sys.argv[1]}/{folder.name}.json"
    submission.main(["--suite", name, "--baseline", "Mean", "--target-qa", "warn", "--out", out])
"""


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("entries")
    subprocess.run([PYTHON, "-I", "-c", WRITE_ENTRIES, folder, *SAMPLES], check=True)
    return folder


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_an_entry_equals_the_references(sample, entries):
    results = dotime.evaluate("Mean", sample, protocol="published")
    ours = replace(results, run=replace(results.run, official=True)).to_submission()
    theirs = json.loads(
        (entries / f"{sample.name}.json").read_text(), parse_constant=lambda _: None
    )
    is_superseded = sample.name.endswith(("Identifiability-v1-1.0.0", "Identifiability-v1-1.1.0"))
    assert ours.pop("suite_version", None) == (sample.name[-5:] if is_superseded else None)
    for entry in (ours, theirs):  # each words its findings in its own way
        for kind in ("problems", "notes"):
            entry["target_qa"][kind] = len(entry["target_qa"][kind])
    assert_same_entry(ours, theirs)
