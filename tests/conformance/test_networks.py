"""Remote reading beside a real DataLoader, a real S3 server and the real `huggingface_hub`."""

import json
import os
import shutil
import signal
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec

import pytest

import dotime
from dotime.places import place_of
from tests.conformance.s3_server import BUCKET, KEY, SECRET, client, client_environment, s3_server
from tests.simulators import make
from tests.store.web_server import serving
from tests.support import closed_port, python_command, run_python, snapshot

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("weed") and all(map(find_spec, ["s3fs", "torch", "huggingface_hub"]))),
        reason="needs an S3 server, s3fs, torch and huggingface_hub: tests/conformance/run",
    ),
]
URL = f"s3://{BUCKET}/prior"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return dotime.build(make, 8, tmp_path_factory.mktemp("site") / "prior")


@pytest.fixture(scope="module")
def port(local, tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as port:
        for file in local.path.iterdir():
            client(port).pipe(f"{URL}/{file.name}", file.read_bytes())
        yield port


@pytest.fixture
def site(local):
    with serving(local.path.parent) as site:
        yield site


@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_a_data_loaders_workers_do_not_stall_their_parent(local, site, port, cache, protocol):
    code = """
        import gc, sys, time, dotime, torch

        def collate(episodes):
            batch = dotime.collate(episodes)
            if batch["id"][0] % 40 == 0:
                for _ in range(2):
                    gc.collect()  # as any worker does, sooner or later
                    time.sleep(0.5)
            return batch

        suite = dotime.open_suite(sys.argv[1])
        suite[0].x_obs
        ahead = suite[40:120].batches(40)
        next(ahead)  # the next shard may be on its way during the fork
        for first in (120, 200):
            loader = torch.utils.data.DataLoader(
                suite[first : first + 40],
                batch_size=8,
                num_workers=2,
                collate_fn=collate,
                multiprocessing_context="fork",
            )
            print([int(number) for batch in loader for number in batch["id"]])
            print(suite[first + 40].x_obs[0, 0].item())
    """
    # With this timeout, a stalled request outlasts the two minutes that the program is given.
    env = os.environ | client_environment(port) | {"DOTIME_TIMEOUT": "600"}
    command = python_command(code, URL if protocol == "s3" else f"{site.url}/prior")
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert "Traceback" not in done.stderr  # as from a worker that closes its parent's connections
    assert list(map(json.loads, done.stdout.splitlines())) == [
        answer
        for first in (120, 200)
        for answer in (list(range(first, first + 40)), local[first + 40].x_obs[0, 0].item())
    ]


@contextmanager
def stalling_relay(port, n_stalls):
    """Yield a port that leads to `port`, and the list of requests for shards that it swallowed."""
    stalled = []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as server, suppress(OSError):
                threading.Thread(target=self.pass_answers, args=[server], daemon=True).start()
                while data := self.request.recv(1 << 16):
                    if b"/shard-" in data and len(stalled) < n_stalls:
                        stalled.append(time.monotonic())
                    else:
                        server.sendall(data)

        def pass_answers(self, server):
            with suppress(OSError):
                while data := server.recv(1 << 16):
                    self.request.sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield relay.server_address[1], stalled
        finally:
            relay.shutdown()


READ = f"""
    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)
    import dotime
    print(len(list(dotime.open_suite({URL!r})[:40].batches(8))))
"""


def test_ctrl_c_stops_a_stalled_read_from_s3(port, cache):
    with stalling_relay(port, 1000) as (relay, stalled):
        env = os.environ | client_environment(relay)
        with subprocess.Popen(python_command(READ), env=env, stderr=subprocess.PIPE) as reader:
            try:
                while not stalled and reader.poll() is None:
                    time.sleep(0.05)
                reader.send_signal(signal.SIGINT)
                assert b"KeyboardInterrupt" in reader.communicate(timeout=10)[1]
            finally:
                reader.kill()


def test_a_silent_s3_server_is_asked_again_after_the_timeout(port, cache):
    with stalling_relay(port, 2) as (relay, stalled):
        env = os.environ | client_environment(relay) | {"DOTIME_TIMEOUT": "1"}
        assert run_python(READ, env=env) == "5\n"
    assert stalled[1] - stalled[0] < 10  # s3fs would wait for 15 s


def test_workers_reach_s3_with_nothing_but_the_storage_options(local, port, cache):
    code = f"""
        import dotime
        from tests.simulators import make
        options = dict(key={KEY!r}, secret={SECRET!r}, endpoint_url="http://127.0.0.1:{port}")
        url = "s3://{BUCKET}/by-options"
        dotime.build(make, 8, url, workers=2, storage_options=options)
        results = dotime.evaluate(lambda problem: [0.0], url, workers=2, storage_options=options)
        print(results.pooled["scaled_mae"])
    """
    wrong = client_environment(closed_port()) | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    score = run_python(code, env=os.environ | wrong)
    assert float(score) == dotime.evaluate("Zero", local).pooled["scaled_mae"]
    assert SECRET not in repr(snapshot(cache))


@pytest.mark.parametrize(
    "path",
    [
        "datasets/lab/prior",
        "datasets/lab/prior@v1.0/a folder/b@c",
        "datasets/lab/prior@refs/pr/3/sub",
        "datasets/lab/prior@refs/convert/parquet",
        "datasets/lab/prior@feature%2Fx/sub",
        "spaces/lab/prior/sub",
        "lab/prior/sub",
    ],
)
def test_a_hub_url_means_what_it_does_to_huggingface_hub(site, path):
    from huggingface_hub import HfFileSystem, hf_hub_url

    def exists(handler):
        handler.answer(200, b'{"id": "lab/prior"}')

    site.fail("", exists, always=True)
    file = HfFileSystem(endpoint=site.url, token=False).resolve_path(f"{path}/manifest.json")
    assert place_of(f"hf://{path}", {"endpoint": site.url}).address("manifest.json") == hf_hub_url(
        file.repo_id,
        file.path_in_repo,
        repo_type=file.repo_type,
        revision=file.revision,
        endpoint=site.url,
    )


def test_the_hub_gets_the_token_of_a_login_and_no_api_call(site, cache, tmp_path):
    (tmp_path / "token").write_text("hf_stored")
    code = "import dotime; print(len(list(dotime.open_suite('hf://datasets/lab/prior'))))"
    env = os.environ | {"HF_ENDPOINT": site.url, "HF_TOKEN_PATH": str(tmp_path / "token")}
    assert run_python(code, env=env | {"HF_HOME": str(tmp_path)}) == "320\n"
    assert {request.headers["Authorization"] for request in site.requests} == {"Bearer hf_stored"}
    assert ["/resolve/main/" in request.path for request in site.requests] == [True] * 10
