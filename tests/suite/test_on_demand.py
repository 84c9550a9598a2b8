"""The demo and converted Interfere files are made again only when their version changes."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import dotime
from dotime.suite import on_demand
from tests.support import interfere_document, run_python, write_json

pytestmark = pytest.mark.usefixtures("cache")

# When this test fails, raise CONVERSION_VERSION and add its digests. Never change an old one.
DIGESTS = {1: {"demo": "233a756632775c8d", "interfere": "bbcf3171d18cdaf2"}}

IDENTIFY = """
    import sys, dotime
    suites = dotime.load_benchmark("demo"), dotime.open_suite(sys.argv[1])
    print([(str(suite.path), suite.path.stat().st_ino) for suite in suites])
"""


def content_digest(suite):
    """Hash the rows and the manifest, without what depends on the versions of libraries."""
    manifest = json.loads((suite.path / "manifest.json").read_text())
    rows = [pq.read_table(suite.path / shard["file"]).to_pylist() for shard in manifest["shards"]]
    del manifest["shards"], manifest["package_version"], manifest["dotime"]["index"]
    return hashlib.sha256(json.dumps([manifest, rows], sort_keys=True).encode()).hexdigest()[:16]


def test_the_output_does_not_change_while_the_conversion_version_stays(benchmark_folder):
    no_drivers = {"train_exog_idxs": [], "forecast_exog_idxs": [], "causal_resp_exog_idxs": [1]}
    write_json(benchmark_folder / "Odd/free.json", interfere_document(4, **no_drivers))
    unfinished = interfere_document(5, target_idx=None)
    unfinished["causal_resp_states"][-1][2] = float("nan")
    write_json(benchmark_folder / "Odd/unfinished.json", unfinished)
    found = {
        "demo": content_digest(dotime.load_benchmark("demo")),
        "interfere": content_digest(dotime.open_suite(benchmark_folder)),
    }
    assert found == DIGESTS[on_demand.CONVERSION_VERSION]


@pytest.mark.slow
def test_a_new_version_makes_both_again(benchmark_folder, monkeypatch):
    def folders():
        return {dotime.load_benchmark("demo").path, dotime.open_suite(benchmark_folder).path}

    before = folders()
    monkeypatch.setattr(on_demand, "CONVERSION_VERSION", on_demand.CONVERSION_VERSION + 1)
    assert folders().isdisjoint(before)


@pytest.mark.slow
def test_an_edited_comment_makes_neither_again(tmp_path, benchmark_folder):
    edited = shutil.copytree(Path(dotime.__file__).parent, tmp_path / "edited" / "dotime")
    with (edited / "interfere" / "episodes.py").open("a") as module:
        module.write("# A comment.\n")
    environment = os.environ | {"PYTHONPATH": str(edited.parent)}
    before = run_python(IDENTIFY, benchmark_folder)
    assert run_python(IDENTIFY, benchmark_folder, env=environment) == before
