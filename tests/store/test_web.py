"""Suites on a web server and on the Hugging Face Hub, over a bad link."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
import traceback

import numpy as np
import pytest

import dotime
from dotime.published import http
from tests.published.server import cut, flipped, page, stall, status
from tests.store.web_server import serving
from tests.support import (
    ROOT,
    closed_port,
    python_command,
    row,
    run_python,
    snapshot,
    write_release,
)

HUB_URL = "hf://datasets/lab/prior"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """Each of its three shards is several times as large as a piece of a download."""

    def make(part):
        return {"x_obs": np.random.default_rng(part).normal(size=(20, 2000, 2))}

    return dotime.build(make, 3, tmp_path_factory.mktemp("site") / "prior")


@pytest.fixture
def site(local, cache, monkeypatch):
    monkeypatch.setattr(http, "FIRST_PAUSE", 0.01)
    with serving(local.path.parent) as site:
        monkeypatch.setenv("HF_ENDPOINT", site.url)
        monkeypatch.setitem(sys.modules, "huggingface_hub.utils", None)  # see tests/conformance
        yield site


@pytest.fixture(params=["http", "hf"])
def url(request, site):
    return HUB_URL if request.param == "hf" else f"{site.url}/prior"


@pytest.mark.slow
def test_reading_needs_no_other_package_and_one_request_a_file(site, url):
    code = """
        import sys
        sys.modules.update(fsspec=None, aiohttp=None, huggingface_hub=None)
        import dotime
        print(sum(len(batch["id"]) for batch in dotime.open_suite(sys.argv[1]).batches(8)))
    """
    assert run_python(code, url) == "60\n"
    assert len(site.requests) == len({request.file for request in site.requests}) == 5


def test_a_cut_or_stalled_shard_resumes_where_it_stopped(local, site, url, monkeypatch):
    monkeypatch.setenv("DOTIME_TIMEOUT", "0.5")
    site.fail("shard", cut, stall)
    assert dotime.open_suite(url)[0] == local[0]
    first, *later = (request.headers["Range"] for request in site.asked("shard"))
    starts = [int(text.removeprefix("bytes=").rstrip("-")) for text in later]
    assert first is None
    assert 0 < starts[0] < starts[1]


@pytest.mark.slow
def test_a_slow_shard_may_take_longer_than_the_timeout(local, site, monkeypatch):
    def trickle(handler):
        def deliver(body):
            for start in range(0, len(body), len(body) // 15):
                handler.wfile.write(body[start : start + len(body) // 15])
                time.sleep(0.1)

        handler.serve(deliver)

    monkeypatch.setenv("DOTIME_TIMEOUT", "1")
    site.fail("shard", trickle, always=True)
    assert dotime.open_suite(f"{site.url}/prior")[0] == local[0]


@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [
        (lambda handler: handler.services.stopping.wait(60), dotime.DownloadError, "no answer"),
        (flipped, dotime.DataError, "its md5 is"),
        (status(403), dotime.DownloadError, "refused"),
        (status(404), dotime.DownloadError, "If the suite was replaced"),
    ],
)
def test_a_lasting_fault_names_the_shard_and_no_secret(site, monkeypatch, fault, error, cause):
    suite = dotime.open_suite(site.url.replace("//", "//lab:hunter2@") + "/prior?sig=hunter2")
    if cause == "no answer":
        monkeypatch.setenv("DOTIME_TIMEOUT", "0.1")
    site.fail("shard", fault, always=True)
    with pytest.raises(error, match=f"{site.url}/prior/shard-00000.*{cause}") as raised:
        suite[0]
    assert "hunter2" not in "".join(traceback.format_exception(raised.value, limit=0))


def redirected_and_refused(handler):
    if "moved" in handler.path:
        handler.answer(403)
    else:
        # The server hangs up after any fault, and the next request must not race with that.
        handler.answer(302, Location=f"{handler.path}?moved", Connection="close")


@pytest.mark.slow
@pytest.mark.parametrize("answer", [status(403), status(404), page(200), redirected_and_refused])
def test_a_missing_index_is_made_from_the_shards(local, site, answer):
    site.fail("dotime-index", answer, always=True)
    suite = dotime.open_suite(f"{site.url}/prior")
    assert suite.query("FROM queries").equals(local.query("FROM queries"))


def test_a_rate_limit_is_waited_out(local, site, url):
    site.fail("shard", status(429, **{"Retry-After": "1"}))
    assert dotime.open_suite(url)[0] == local[0]
    refused, served = site.asked("shard")
    assert served.time - refused.time >= 1


def test_a_proxy_is_used(local, site, monkeypatch):
    unreachable = f"http://127.0.0.1:{closed_port()}/prior"
    for name, value in {"http_proxy": site.url, "no_proxy": "", "NO_PROXY": ""}.items():
        monkeypatch.setenv(name, value)
    assert dotime.open_suite(unreachable)[0] == local[0]
    assert all(request.path.startswith(unreachable) for request in site.requests)


def test_credentials_reach_the_host_from_a_worker_and_go_nowhere_else(local, site, cache):
    url = site.url.replace("//", "//lab:hunter2@") + "/prior/manifest.json?sig=hunter2"
    suite = dotime.open_suite(url, storage_options={"headers": {"X-Key": "hunter2"}})
    with serving(site.folder) as other:
        site.fail("shard", lambda handler: handler.answer(302, Location=other.url + handler.path))
        assert pickle.loads(pickle.dumps(suite))[0] == local[0]
    for request in site.requests:
        assert request.path == f"/prior/{request.file}?sig=hunter2"
        assert request.headers["X-Key"] == "hunter2"
        assert request.headers["Authorization"].startswith("Basic ")
    assert not {"X-Key", "Authorization"} & set(other.requests[0].headers)
    assert suite.path == f"{site.url}/prior"
    assert "hunter2" not in repr([snapshot(cache), suite.source])


def test_the_sizes_that_a_manifest_lacks_are_asked_for_only_under_a_limit(tmp_path, monkeypatch):
    folder = write_release(tmp_path / "theirs", [row(0), row(1)], [row(2)])
    with serving(tmp_path) as site:
        dotime.open_suite(f"{site.url}/theirs", cache_dir=tmp_path / "unlimited")
        assert len(site.asked("shard")) == 2
        size = (folder / "shard-0000.parquet").stat().st_size
        monkeypatch.setenv("DOTIME_CACHE_LIMIT", str(size // 2))
        with pytest.raises(dotime.UsageError, match=f"needs {size / 1000:.1f} kB"):
            dotime.open_suite(f"{site.url}/theirs", cache_dir=tmp_path / "limited")


def test_the_hubs_offline_variable_stops_only_the_hub(local, site, monkeypatch):
    dotime.open_suite(HUB_URL)[0]
    site.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    suite = dotime.open_suite(HUB_URL)
    assert suite[1] == local[1]
    for job in (lambda: suite[20], lambda: dotime.open_suite(f"{HUB_URL}@v2")):
        with pytest.raises(dotime.DownloadError, match="HF_HUB_OFFLINE forbids"):
            job()
    assert not site.requests
    assert dotime.open_suite(f"{site.url}/prior")[20] == local[20]


@pytest.mark.parametrize(
    ("options", "sent"),
    [(None, "Bearer mine"), ({"hf": {"token": "other"}}, "Bearer other"), ({"token": False}, None)],
)
def test_the_hub_gets_the_token(site, monkeypatch, options, sent):
    monkeypatch.setenv("HF_TOKEN", "mine")
    dotime.open_suite(HUB_URL, storage_options=options)
    assert {request.headers["Authorization"] for request in site.requests} == {sent}


def test_writing_is_refused_before_any_work(demo, site, url):
    remedy = 'export.*to="hub"' if url == HUB_URL else "copy that to the server"
    for write in (lambda: demo.save(url), lambda: dotime.build(lambda _: 1 / 0, 2, url)):
        with pytest.raises(dotime.UsageError, match=remedy):
            write()
    assert not site.requests


@pytest.mark.parametrize(
    ("address", "options", "said"),
    [
        ("hf://datasets/prior", None, "should look like"),
        (f"{HUB_URL}?token=hunter2", None, "as storage_options"),
        (HUB_URL, {"key": "hunter2"}, "takes token, endpoint"),
        ("{}/prior", {"headers": "hunter2"}, "cannot be a str"),
        ("{}/prior", "hunter2", "must be a dict"),
        ("{}/prior.zip?sig=hunter2", None, "is a zip archive"),
        ("{}/nothing", None, "has no manifest.json"),
    ],
)
def test_a_wrong_address_or_option_is_explained(site, address, options, said):
    with pytest.raises(dotime.UsageError, match=said) as raised:
        dotime.open_suite(address.format(site.url), storage_options=options)
    assert "hunter2" not in str(raised.value)


def test_a_query_tells_two_suites_apart_offline(demo, site, tmp_path, monkeypatch):
    for count in (3, 4):
        demo[:count].save(tmp_path / "site" / "s", overwrite=True)
        site.folder = tmp_path / "site"
        dotime.open_suite(f"{site.url}/s?version={count}")
    shutil.rmtree(tmp_path / "site")
    monkeypatch.setenv("DOTIME_OFFLINE", "1")
    assert [len(dotime.open_suite(f"{site.url}/s?version={count}")) for count in (3, 4)] == [3, 4]


READERS = {
    "one episode": "suite[0].x_obs",
    "batches": "list(suite.batches(8))",
    "a query": "suite.query('SELECT avg(value) FROM observations')",
    "an iterator that is kept": "kept = suite.batches(8); next(kept); time.sleep(60)",
}


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
@pytest.mark.parametrize("job", READERS)
@pytest.mark.parametrize("scheme", ["http", "far"])
def test_ctrl_c_stops_a_stalled_read(local, site, scheme, job):
    code = f"""
        import signal, sys, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        import dotime, polars, requests
        from tests.store.far import Far

        def get_file(self, remote, local):
            with open(local, "wb") as file:
                file.write(requests.get("{site.url}/prior/" + remote.rpartition("/")[2]).content)

        Far.get_file = get_file
        suite = dotime.open_suite(sys.argv[1])
        {READERS[job]}
    """
    stalled = "shard-00001" if "kept" in job else "shard"
    site.fail(stalled, stall, always=True)
    url = f"{site.url}/prior" if scheme == "http" else f"far://host{local.path}"
    with subprocess.Popen(python_command(code, url), cwd=ROOT, stderr=subprocess.PIPE) as reader:
        try:
            while not site.asked(stalled) and reader.poll() is None:
                time.sleep(0.05)
            time.sleep(1 if "kept" in job else 0.1)
            reader.send_signal(signal.SIGINT)
            assert reader.communicate(timeout=15)[1].endswith(b"KeyboardInterrupt\n")
        finally:
            reader.kill()


@pytest.mark.slow
def test_leaving_a_loop_does_not_wait_for_a_stalled_shard_or_block_the_next_read(local, site):
    suite = dotime.open_suite(f"{site.url}/prior")
    site.fail("shard-00001", stall)
    batches = suite.batches(8)
    next(batches)
    while not site.asked("shard-00001"):
        time.sleep(0.01)
    del batches
    assert suite[20] == local[20]
    assert site.asked("shard-00001")[1].headers["Range"] is None  # the first never timed out


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="limits the size of files")
@pytest.mark.parametrize("scheme", ["http", "far"])
def test_a_full_disk_is_not_called_a_failed_download(local, site, cache, scheme):
    code = """
        import resource, sys, dotime, tests.store.far
        suite = dotime.open_suite(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            next(suite.batches(8))
        except dotime.StorageError as error:
            print(error)
    """
    url = f"{site.url}/prior" if scheme == "http" else f"far://host{local.path}"
    assert run_python(code, url, cwd=ROOT).startswith(f"cannot write {cache}/.derived/remote/")
    assert len(site.asked("shard-00000")) <= 1
    assert not list(cache.glob(".derived/remote/*.dotime-partial"))
