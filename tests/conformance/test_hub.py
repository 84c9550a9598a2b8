"""An exported folder in `datasets`, `mlcroissant` and the reference loader, with no network."""

import json
import os
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import dotime
from dotime.format import writer
from dotime.suite.croissant import AUTHORS_FIELDS
from tests.conformance.test_reference_loader import (
    PYTHON,
    assert_same_episodes,
    read_with_reference,
)
from tests.suite.test_hub import card_examples
from tests.support import SHARED, needs_shared, random_suite

PEERS = Path(__file__).with_name("hub_side.py")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON, reason="needs the peers: tests/conformance/run"),
]


def offline(home):
    switches = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return os.environ | switches | {"HF_HOME": str(home), "CROISSANT_CACHE": str(home)}


def run_peers(home, *arguments, cwd=None):
    command = [PYTHON, "-I", *arguments]
    done = subprocess.run(command, env=offline(home), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "`@context` is not standard" not in done.stderr
    return done.stdout


def stored_rows(folder):
    shards = dotime.open_suite(folder).source.stored.manifest.shards
    return [row for shard in shards for row in pq.read_table(folder / shard.file).to_pylist()]


def assert_peers_read(folder, home):
    suite = dotime.open_suite(folder)
    seen = json.loads(run_peers(home, PEERS, folder))
    rows = stored_rows(folder)
    for peer in ("datasets", "streamed", "croissant"):
        np.testing.assert_equal(seen[peer], rows, peer)
    assert seen["names"] == [suite.meta.name] * 2
    # It may miss only what the card asks the author for.
    assert all(any(field in warning for field in AUTHORS_FIELDS) for warning in seen["warnings"])
    assert_same_episodes(suite, read_with_reference(folder, home), same_dtype=False)


def test_a_suite_of_any_shapes_and_any_name(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_EPISODES", 10)
    labels = {"name": 'no: "é" *a*', "license": "Ask: us", "description": "---\n\na: b"}
    suite = random_suite(0)[0].save(tmp_path / "mine", **labels)
    folder = dotime.export(suite, tmp_path / "up", to="hub")
    assert len(list(folder.glob("shard-*"))) == 3
    assert (folder / "dotime-index.bin").exists()
    assert_peers_read(folder, tmp_path)


@needs_shared
def test_a_selection_of_a_published_suite_that_replaced_another_export(tmp_path):
    dotime.export("demo", tmp_path / "up", to="hub")
    suite = dotime.open_suite(SHARED / "samples" / "dot-Observed-v1-1.0.0")[::3]
    assert_peers_read(dotime.export(suite, tmp_path / "up", to="hub", overwrite=True), tmp_path)


@pytest.mark.parametrize("shard_episodes", [10, 100])
def test_the_croissant_file_alone_gives_every_record(tmp_path, monkeypatch, shard_episodes):
    monkeypatch.setattr(writer, "SHARD_EPISODES", shard_episodes)
    suite = random_suite(0)[0].save(tmp_path / "mine", license="MIT")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        url = f"http://127.0.0.1:{server.server_port}/up"
        folder = dotime.export(suite, tmp_path / "up", to="hub", url=url)
        (tmp_path / "alone").mkdir()
        file = (folder / "croissant.json").rename(tmp_path / "alone" / "croissant.json")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            records = json.loads(run_peers(tmp_path, PEERS, file))
        finally:
            server.shutdown()
    np.testing.assert_equal(records, stored_rows(folder))


def test_the_cards_example_for_datasets_runs(demo, tmp_path):
    folder = dotime.export(demo[5:8], tmp_path / "up", to="hub")
    shown = run_peers(tmp_path, "-c", card_examples(folder)["datasets"], cwd=folder)
    assert json.loads(shown) == demo[5].y_true.tolist()


def test_the_docs_command_validates_the_file_once_its_author_has_filled_it(tmp_path):
    file = dotime.export("demo", tmp_path / "up", to="hub") / "croissant.json"
    answers = dict.fromkeys(AUTHORS_FIELDS, "An answer.") | {
        "creator": {"@type": "sc:Organization", "name": "A lab"},
        "url": "https://example.org/demo",
        "datePublished": "2027-01-31",
        "rai:hasSyntheticData": True,
    }
    file.write_text(json.dumps(json.loads(file.read_text()) | answers))
    command = [Path(PYTHON).with_name("mlcroissant"), "validate", "--jsonld", file]
    done = subprocess.run(command, env=offline(tmp_path), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr.lower()
