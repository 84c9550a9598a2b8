"""An author's whole job, against a real S3 server and a real Dask cluster on loopback."""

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
from tests.conformance.s3_server import BUCKET, SECRET, client, client_environment, s3_server
from tests.simulators import make
from tests.support import ROOT, python_command, run_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("weed") and find_spec("s3fs") and find_spec("torch")),
        reason="needs an S3 server, s3fs and torch: tests/conformance/run",
    ),
]

URL, N_PARTS, PART_EPISODES = f"s3://{BUCKET}/prior", 20, 300

# Every step is a process of its own, as it would be for an author.
BUILD = f"""
    import sys, time, dotime
    from distributed import Client
    from tests.simulators import make

    def noted(part, log=sys.argv[1], pause=float(sys.argv[2])):
        with open(log, "a") as file:
            print(part, file=file)
        time.sleep(pause)
        return make(part, {PART_EPISODES})

    options = dict(host="127.0.0.1", dashboard_address=None)
    with Client(n_workers=2, threads_per_worker=1, **options) as dask:
        dotime.build(noted, {N_PARTS}, {URL!r}, license="CC0-1.0", executor=dask)
"""

TRAIN = f"""
    import json, sys, dotime, torch
    import torch.distributed as ranks

    rank = int(sys.argv[1])
    ranks.init_process_group("gloo", f"file://{{sys.argv[2]}}", rank=rank, world_size=2)
    torch.manual_seed(0)
    network = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).double())
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    suite, seen = dotime.open_suite({URL!r}).with_format("torch"), []
    for batch in suite[1:].batches(100, shuffle=True, seed=0, rank=rank, world_size=2):
        dose = batch["driven_value"][:, -1, :1]
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(network(dose), batch["y_true"]).backward()
        optimizer.step()
        seen += batch["id"].tolist()
    print(json.dumps([network.module.weight.item(), seen]))
    ranks.destroy_process_group()
"""


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


def environment(port, cache, **more):
    return os.environ | client_environment(port) | {"DOTIME_CACHE": str(cache)} | more


@pytest.fixture(scope="module")
def built(port, tmp_path_factory):
    """Killed with its cluster part of the way, and then resumed. Gives the parts of each run."""
    folder, store = tmp_path_factory.mktemp("author"), client(port)
    options = {"env": environment(port, folder / "cache"), "cwd": ROOT}
    command = python_command(BUILD, folder / "first", 0.5)
    with subprocess.Popen(command, start_new_session=True, **options) as first:
        while len(store.glob(f"{URL}/.dotime-build/*")) < 9:  # so that only a sample is made again
            assert first.poll() is None
            time.sleep(0.1)
        os.killpg(first.pid, signal.SIGKILL)
    assert not store.exists(f"{URL}/manifest.json")
    finished = {int(path.rpartition("/")[2]) for path in store.glob(f"{URL}/.dotime-build/*")}
    run_python(BUILD, folder / "second", 0, **options)
    return finished, [int(line) for line in (folder / "second").read_text().split()]


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    out = tmp_path_factory.mktemp("local") / "prior"
    return dotime.build(lambda part: make(part, PART_EPISODES), N_PARTS, out)


def test_a_killed_build_resumes_and_gives_the_suite_of_one_process(built, local, port):
    finished, made_later = built
    assert 9 <= len(finished) < N_PARTS
    assert len(finished.intersection(made_later)) == 4
    assert len(made_later) == N_PARTS - len(finished) + 4
    text = client(port).cat(f"{URL}/manifest.json").decode()
    assert [shard["md5"] for shard in json.loads(text)["shards"]] == local.source.stored.md5s
    assert len(client(port).find(URL)) == N_PARTS + 2
    assert SECRET not in text


def test_an_empty_cache_answers_from_the_index_and_validates(built, local, port, tmp_path):
    code = f"""
        import glob, os, dotime
        suite = dotime.open_suite({URL!r})
        print(suite.query("SELECT structure, avg(effect) FROM episodes").row(0)[1])
        print(len(glob.glob(os.environ["DOTIME_CACHE"] + "/.derived/remote/*")))
        print(dotime.validate(suite).ok)
    """
    effect, n_fetched, is_valid = run_python(code, env=environment(port, tmp_path)).split()
    assert float(effect) == pytest.approx(local.query("SELECT avg(effect) FROM episodes").item())
    assert (n_fetched, is_valid) == ("0", "True")


def test_two_ranks_train_for_an_epoch_in_one_small_cache(built, local, port, tmp_path):
    limit = sum(path.stat().st_size for path in local.path.glob("shard-*")) // 4
    env = environment(port, tmp_path, DOTIME_CACHE_LIMIT=str(limit), GLOO_SOCKET_IFNAME="lo")
    commands = [python_command(TRAIN, rank, tmp_path / "meeting") for rank in range(2)]
    ranks = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for command in commands]
    (slope, seen), (other_slope, also_seen) = (json.loads(one.communicate()[0]) for one in ranks)
    assert slope == other_slope == pytest.approx(1, abs=0.2)  # Y follows the dose
    assert sorted(seen + also_seen) == list(range(1, len(local)))
    assert sum(path.stat().st_size for path in tmp_path.glob(".derived/remote/*.parquet")) <= limit


def test_dask_workers_evaluate_with_only_the_url(built, local, port, tmp_path):
    code = f"""
        import os, sys, dotime
        from distributed import Client
        options = dict(host="127.0.0.1", dashboard_address=None, env=dict(DOTIME_CACHE=sys.argv[1]))
        with Client(n_workers=2, threads_per_worker=1, **options) as dask:
            results = dotime.evaluate(lambda problem: [0.0], {URL!r}, executor=dask)
        print(results.pooled["scaled_mae"])
    """
    score = run_python(code, tmp_path / "workers", env=environment(port, tmp_path / "driver"))
    assert float(score) == dotime.evaluate("Zero", local).pooled["scaled_mae"]
    assert list(tmp_path.glob("workers/.derived/remote/*.parquet"))


@contextmanager
def cutting_proxy(port, n_cuts):
    """Yield a port that leads to `port`, and the cuts made: so many shards break off midway."""
    cuts = []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            asked = [b""]
            with socket.create_connection(("127.0.0.1", port)) as server, suppress(OSError):

                def pass_requests():
                    with suppress(OSError):
                        while data := self.request.recv(1 << 16):
                            asked[0] = data
                            server.sendall(data)
                        server.shutdown(socket.SHUT_RDWR)

                threading.Thread(target=pass_requests, daemon=True).start()
                while data := server.recv(1 << 14):
                    is_shard = asked[0].startswith(f"GET /{BUCKET}/prior/shard".encode())
                    if is_shard and len(cuts) < n_cuts and not data.startswith(b"HTTP"):
                        cuts.append(asked[0])
                        self.request.shutdown(socket.SHUT_RDWR)
                        break
                    self.request.sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy.server_address[1], cuts
        finally:
            proxy.shutdown()


READ = """
    import sys, dotime
    try:
        print(dotime.open_suite(sys.argv[1])[0].y_true.item())
    except dotime.DownloadError as error:
        print("DownloadError", error)
    except dotime.DataError as error:
        print("DataError", error)
"""


def test_a_cut_connection_is_tried_again_and_then_explained(built, local, port, tmp_path):
    with cutting_proxy(port, 2) as (proxy, cuts):
        answer = run_python(READ, URL, env=environment(proxy, tmp_path / "twice"))
        assert (float(answer), len(cuts)) == (local[0].y_true.item(), 2)
    with cutting_proxy(port, 1000) as (proxy, _):
        message = run_python(READ, URL, env=environment(proxy, tmp_path / "always"))
    assert message.startswith(f"DownloadError cannot read {URL}/shard-00000-000-")


def test_a_damaged_shard_and_a_wrong_key_are_explained(built, port, tmp_path):
    store, copy = client(port), f"s3://{BUCKET}/damaged"
    for path in store.find(URL):
        content = bytearray(store.cat(path))
        if "shard-00000" in path:
            content[len(content) // 2] ^= 1
        store.pipe(f"{copy}/{path.rpartition('/')[2]}", bytes(content))
    message = run_python(READ, copy, env=environment(port, tmp_path))
    assert message.startswith(f"DataError {copy}/shard-00000-000-")
    assert "its md5 is" in message
    env = environment(port, tmp_path, AWS_SECRET_ACCESS_KEY="not-the-secret")
    message = run_python(READ, URL, env=env)
    assert message.startswith(f"DownloadError cannot read {URL}/manifest.json: PermissionError")
    assert "not-the-secret" not in message
