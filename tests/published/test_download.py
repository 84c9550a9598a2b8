import logging
import os
import shutil
import signal
import ssl
import subprocess
import textwrap
import time
import traceback

import pytest
from click.testing import CliRunner

import dotime
from dotime.cli import main
from dotime.published import http
from dotime.published.fetch import obtain
from dotime.published.registry import get_release, releases
from dotime.published.services import ask_zenodo
from dotime.suite.inventory import clean
from dotime.writing.download import fetch
from tests.published import server
from tests.published.server import (
    Services,
    cut,
    flipped,
    page,
    register,
    same_registry,
    stall,
    status,
)
from tests.support import (
    ROOT,
    SHARED,
    arms,
    closed_port,
    md5,
    needs_shared,
    python_command,
    row,
    run_python,
    snapshot,
    write_release,
)

NAME, FIRST, LAST = "dot-Wide-v1", "shard-0000.parquet", "shard-0001.parquet"
FOLDER, SHARD_HOST = f"{NAME}-1.0.0", {"zenodo": "zenodo", "hf": "cdn"}
TOKEN = "hf_verySecretToken"
LOAD = f"import dotime; print(len(dotime.load_benchmark({NAME!r})))"


def release_files(folder, seed=0):
    shards = ([row(x=arms(seed + i, length=20_000))] for i in range(2))
    return snapshot(write_release(folder, *shards, name=NAME))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return release_files(tmp_path_factory.mktemp("published"))


@pytest.fixture
def serve(cache, monkeypatch):
    monkeypatch.setattr(http, "FIRST_PAUSE", 0.01)

    def point_at(services):
        monkeypatch.setenv("DOTIME_ZENODO_URL", services.urls["zenodo"])
        monkeypatch.setenv("HF_ENDPOINT", services.urls["hf"])
        return services

    return point_at


@pytest.fixture
def services(files, serve, monkeypatch):
    with Services(register(monkeypatch, NAME, files), files).running() as running:
        yield serve(running)


def child(code):
    return same_registry(NAME) + textwrap.dedent(code)


def assert_nothing_bad_is_cached(cache, services):
    assert not (cache / FOLDER).exists()
    finished = [path for path in cache.glob(".downloads/*/*") if path.suffix != ".part"]
    assert all(md5(path.read_bytes()) == path.name for path in finished)
    services.faults.clear()
    assert snapshot(fetch(services.release, cache, source="hf")) == services.files["hf"]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_registry_has_ten_versions():
    assert sum(map(len, releases().values())) == 10
    assert get_release("dot-Identifiability-v1").version == "1.2.0"
    assert len(dotime.available_suites()) == 8


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("source", ["zenodo", "hf"])
def test_the_real_suite_arrives_by_either_route(serve, source):
    real = snapshot(SHARED / "released" / "dot-Continuous-v1-1.0.0")
    with Services(get_release("dot-Continuous-v1"), real).running() as services:
        serve(services)
        result = CliRunner().invoke(main, ["download", "dot-Continuous-v1", "--source", source])
    assert result.exit_code == 0
    assert dotime.query("SELECT official, n_episodes FROM suites").rows() == [(True, 9999)]
    assert bool(services.asked("zenodo")) == (source == "zenodo")


def test_zenodo_comes_first_and_a_cached_suite_needs_no_request(services, cache, files):
    assert len(dotime.load_benchmark(NAME)) == len(dotime.load_benchmark(NAME, "1.0.0")) == 2
    assert snapshot(cache / FOLDER) == files
    assert (len(services.asked("zenodo")), len(services.requests)) == (4, 4)
    assert not (cache / ".downloads" / FOLDER).exists()


@pytest.mark.parametrize("source", ["zenodo", "hf"])
@pytest.mark.parametrize("honour_range", [True, False])
@pytest.mark.parametrize(
    "faults",
    [
        [cut],
        [cut, cut],
        [flipped],
        [cut, flipped],
        [cut, server.wrong_range],
        [stall],
        [status(503), status(429)],
    ],
)
def test_a_passing_fault_is_retried(
    services, cache, files, monkeypatch, source, honour_range, faults
):
    monkeypatch.setenv("DOTIME_TIMEOUT", "0.5" if stall in faults else "30")
    services.honour_range = honour_range
    services.fail(SHARD_HOST[source], LAST, *faults)
    assert snapshot(fetch(services.release, cache, source=source)) == files
    if faults[0] is cut:
        assert services.asked(SHARD_HOST[source], LAST)[1].headers["Range"] != "bytes=0-"


@pytest.mark.parametrize("source", ["zenodo", "hf"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (cut, "the connection was cut"),
        (flipped, "its md5 is [0-9a-f]{32}, not"),
        (stall, "no answer for 0.2 s"),
        (page(200), "got an HTML page"),
        (page(403), ".*refused.*403"),
        (status(410), "deleted"),
        (status(429), "rate limited"),
        (status(429, **{"Retry-After": "9999"}), ".*asks for a wait of 9999 s"),
        (status(503), "unavailable"),
    ],
)
def test_a_lasting_fault_is_one_clear_error(services, cache, monkeypatch, source, fault, cause):
    services.honour_range = False
    services.fail(SHARD_HOST[source], LAST, fault, always=True)
    with monkeypatch.context() as patch:
        patch.setenv("DOTIME_TIMEOUT", "0.2" if fault is stall else "30")
        with pytest.raises(dotime.DownloadError, match=f"{LAST}: {cause}"):
            fetch(services.release, cache, source=source)
    assert len(services.asked(SHARD_HOST[source], LAST)) <= 5
    assert_nothing_bad_is_cached(cache, services)


@pytest.mark.parametrize("file", ["record", "manifest.json", LAST])
@pytest.mark.parametrize("fault", [page(200), page(403), status(410), status(503)])
def test_the_mirror_takes_over(services, cache, files, file, fault):
    services.fail("zenodo", file, fault, always=True)
    assert snapshot(fetch(services.release, cache)) == files


@pytest.mark.parametrize(
    "headers",
    [
        lambda: {"Retry-After": "1"},
        lambda: {"X-RateLimit-Reset": int(time.time()) + 2},
        lambda: {"RateLimit": '"resolvers";r=0;t=1'},
    ],
)
def test_rate_limit_headers_are_respected(services, cache, headers):
    services.fail("zenodo", "record", lambda handler: handler.answer(429, **headers()))
    fetch(services.release, cache)
    refused, retried = services.asked("zenodo", "record")
    assert retried.time - refused.time >= 0.99


@pytest.mark.parametrize("keep_manifest", [False, True])
def test_a_mirror_with_other_data_is_refused(services, cache, files, tmp_path, keep_manifest):
    other = release_files(tmp_path / "other", seed=5)
    services.files["hf"] = other | (
        {"manifest.json": files["manifest.json"]} if keep_manifest else {}
    )
    with pytest.raises(dotime.DownloadError, match="its md5 is" if keep_manifest else "other data"):
        fetch(services.release, cache, source="hf")
    services.files["hf"] = files
    assert_nothing_bad_is_cached(cache, services)


@pytest.mark.parametrize("key", ["../escaped", "/tmp/escaped", "..\\escaped"])
def test_a_record_whose_names_leave_the_folder_is_refused(services, cache, key):
    services.files["zenodo"][key] = b"x"
    with pytest.raises(dotime.DownloadError, match="leaves the suite's folder"):
        fetch(services.release, cache, source="zenodo")
    assert len(services.requests) == 1
    assert_nothing_bad_is_cached(cache, services)


def test_force_keeps_the_old_copy_until_the_new_one_is_good(services, cache, files, tmp_path):
    old = release_files(cache / FOLDER, seed=5)
    for host in SHARD_HOST.values():
        services.fail(host, LAST, flipped, always=True)
    with pytest.raises(dotime.DownloadError, match=r"(?s)Zenodo: .*Hugging Face: "):
        dotime.load_benchmark(NAME, force_download=True)
    assert snapshot(cache / FOLDER) == old
    services.faults.clear()
    dotime.load_benchmark(NAME, force_download=True)
    assert snapshot(cache / FOLDER) == files


@pytest.mark.parametrize("last", ["absent", "cut short", "wrong"])
def test_the_reference_loaders_partial_folder_is_completed(services, cache, files, last):
    (cache / FOLDER).mkdir(parents=True)
    left = {FIRST: files[FIRST], "notes.txt": b"mine"} | {
        "absent": {"manifest.json": files["manifest.json"]},
        "cut short": {"manifest.json": files["manifest.json"], LAST: files[LAST][:1000]},
        "wrong": {LAST: files[FIRST]},
    }[last]
    for name, content in left.items():
        (cache / FOLDER / name).write_bytes(content)
    dotime.load_benchmark(NAME)
    assert snapshot(cache / FOLDER) == files | {"notes.txt": b"mine"}
    assert not services.asked("zenodo", FIRST)
    if last == "cut short":
        assert services.asked("zenodo", LAST)[0].headers["Range"] == "bytes=1000-"


@pytest.mark.parametrize("name", [NAME, "another"])
def test_other_data_in_the_folder_is_not_replaced_unasked(services, cache, name):
    folder = write_release(cache / FOLDER, [row(0)], [row(1)], name=name)
    (folder / FIRST).unlink()
    before = snapshot(folder)
    with pytest.raises(dotime.DownloadError, match="holds other data"):
        dotime.load_benchmark(NAME)
    assert snapshot(folder) == before


def test_a_linked_folder_is_filled_where_it_points(services, cache, files, tmp_path):
    for folder in (cache, tmp_path / "large disk"):
        folder.mkdir()
    (cache / FOLDER).symlink_to(tmp_path / "large disk")
    dotime.load_benchmark(NAME)
    assert snapshot(tmp_path / "large disk") == files
    assert (cache / FOLDER).is_symlink()


@pytest.mark.parametrize(
    ("variable", "value"), [("DOTIME_OFFLINE", "1"), ("HF_HUB_OFFLINE", "yEs")]
)
def test_offline_says_what_to_run_and_where_to_copy(services, cache, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(dotime.DownloadError, match=f"dotime download {NAME}@1.0.0") as error:
        dotime.load_benchmark(NAME)
    assert str(cache / FOLDER) in str(error.value)
    assert not services.requests


def test_the_token_goes_to_the_mirror_alone(services, cache, monkeypatch, caplog):
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}\n")
    caplog.set_level(logging.DEBUG)
    services.fail("zenodo", "record", status(410))
    services.fail("cdn", LAST, status(403), status(401))
    with pytest.raises(dotime.DownloadError) as error:
        fetch(services.release, cache)
    assert {r.service for r in services.requests} == {"zenodo", "hf", "cdn"}
    for request in services.requests:
        assert (TOKEN in str(request.headers)) == (request.service == "hf")
    assert len(services.asked("hf", LAST)) == 2  # an expired link is asked for again
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}\nsecond line")
    with pytest.raises(dotime.DownloadError, match="HF_TOKEN holds") as malformed:
        fetch(services.release, cache, source="hf")
    shown = "".join(
        line for e in (error, malformed) for line in traceback.format_exception(e.value)
    )
    assert TOKEN not in shown + caplog.text
    assert "Signature" not in shown


@pytest.mark.slow
def test_a_full_disk_is_one_clear_error(services, cache):
    """The kernel refuses the writes, by way of a limit on file size."""
    code = f"""
        import resource, dotime
        resource.setrlimit(resource.RLIMIT_FSIZE, (70_000, 70_000))
        try:
            dotime.load_benchmark({NAME!r})
        except dotime.StorageError as error:
            print(error)
    """
    assert f"cannot store {NAME}@1.0.0 in {cache}" in run_python(child(code))
    assert not services.asked("hf")
    assert_nothing_bad_is_cached(cache, services)


def start_and_stall(services, cache, code=LOAD):
    services.fail("zenodo", LAST, stall)
    process = subprocess.Popen(python_command(child(code)))
    pool, md5s = cache / ".downloads" / FOLDER, services.release.shard_md5
    wait_until(lambda: (pool / md5s[FIRST]).exists())
    wait_until(lambda: any(part.stat().st_size for part in pool.glob(f"{md5s[LAST]}.*")))
    return process


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_download_resumes_and_finished_shards_stay(
    services, cache, files, monkeypatch, stop
):
    monkeypatch.setenv("DOTIME_TIMEOUT", "600")
    # Polars changes how Ctrl-C arrives.
    code = f"import signal; signal.signal(2, signal.default_int_handler); import polars; {LOAD}"
    with start_and_stall(services, cache, code) as process:
        clean(cache)  # which leaves a download in progress alone
        process.send_signal(stop)
        process.wait(50)
    assert not (cache / FOLDER).exists()
    assert snapshot(dotime.load_benchmark(NAME).path) == files
    assert len(services.asked("zenodo", FIRST)) == 1
    assert "Range" in services.asked("zenodo", LAST)[1].headers


@pytest.mark.slow
@pytest.mark.parametrize("force", [False, True])
def test_a_kill_before_any_change_to_the_disk_leaves_a_whole_suite_or_none(
    services, cache, files, tmp_path, force
):
    """A child for each audited change: the nth is killed at its nth, and the parent goes on."""
    release_files(tmp_path / "old", seed=5)
    code = f"""
        import itertools, os, shutil, sys
        from pathlib import Path
        from dotime.format.manifest import read_manifest
        from dotime.published.registry import get_release
        from dotime.store.cache import cached_suites
        from dotime.writing.download import fetch
        import filelock
        from tests.support import snapshot

        old, release, force = Path(sys.argv[1]), get_release({NAME!r}), {force}
        CHANGES = ("os.rename", "os.link", "os.remove", "os.mkdir", "os.rmdir", "shutil.copyfile")
        good = snapshot(fetch(release, old.with_name("good")))
        def shards(folder):
            listed = read_manifest(folder).shards
            return [(shard.md5, (folder / shard.file).read_bytes()) for shard in listed]
        new = shards(old.with_name("good") / {FOLDER!r})
        for nth in itertools.count():
            root = old.with_name(f"cache{{nth}}")
            if force:
                shutil.copytree(old, root / {FOLDER!r})
            if not os.fork():
                count = itertools.count()
                def die(event, arguments):
                    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
                    if (writes or event in CHANGES) and next(count) == nth:
                        os.kill(os.getpid(), 9)
                sys.addaudithook(die)
                fetch(release, root, force=force)
                os._exit(0)
            if (status := os.wait()[1]) != 9:
                break
            found = [shards(folder) for folder in cached_suites(root)]
            assert found in ([new], [shards(old)] * force), nth
            assert snapshot(fetch(release, root, force=force)) == good
        print(status, nth > 15)
    """
    assert run_python(child(code), tmp_path / "old", cwd=ROOT) == "0 True\n"


def test_a_download_finishes_though_another_process_deletes_its_part(services, tmp_path, files):
    remote_suite = ask_zenodo(services.release)

    def delete_parts(_):
        for part in tmp_path.glob("*.part"):
            part.unlink()

    services.fail("zenodo", FIRST, cut)
    found = obtain(remote_suite.shards[0], tmp_path, None, remote_suite.client, delete_parts)
    assert snapshot(tmp_path) == {found.name: files[FIRST]}
    assert len(services.asked("zenodo", FIRST)) == 2


@pytest.mark.slow
def test_kills_leave_one_part_of_a_shard_and_lose_no_progress(services, cache, files, monkeypatch):
    monkeypatch.setenv("DOTIME_TIMEOUT", "600")
    pool = cache / ".downloads" / FOLDER
    for kills in range(1, 4):
        with start_and_stall(services, cache) as process:
            wait_until(lambda kills=kills: len(services.asked("zenodo", LAST)) == kills)
            process.kill()
        (part,) = pool.glob("*.part")
    kept = part.read_bytes()
    (pool / part.name.replace(".part", "0.part")).write_bytes(kept[:5])  # a kill while copying
    assert snapshot(fetch(services.release, cache)) == files
    assert services.asked("zenodo", LAST)[-1].headers["Range"] == f"bytes={len(kept)}-"


FLOCKS = {
    "working": "",
    "absent": "def flock(*_): raise OSError(38, 'not implemented')\nfcntl.flock = flock",
    "refused": "def flock(*_): raise OSError(37, 'no locks')\nfcntl.flock = flock",
    "doing nothing": "fcntl.flock = lambda *_: None",
}


@pytest.mark.slow
@pytest.mark.parametrize("flock", FLOCKS)
def test_seven_processes_finish_when_the_one_downloading_is_killed(services, cache, files, flock):
    ready = "import dotime.writing.download; print('ready', flush=True)"
    code = f"import fcntl\n{FLOCKS[flock]}\n{ready}\n{LOAD}"
    with start_and_stall(services, cache, code) as victim:
        others = [
            subprocess.Popen(python_command(child(code)), stdout=subprocess.PIPE, bufsize=0)
            for _ in range(7)
        ]
        assert [other.stdout.readline() for other in others] == [b"ready\n"] * 7
        os.kill(victim.pid, signal.SIGKILL)
    assert [other.communicate(timeout=120)[0] for other in others] == [b"2\n"] * 7
    assert snapshot(cache / FOLDER) == files
    if flock == "working":
        assert (len(services.asked("zenodo", FIRST)), len(services.asked("zenodo", LAST))) == (1, 2)


def test_zenodo_must_have_the_published_md5s(services, cache, tmp_path):
    services.files["zenodo"] = release_files(tmp_path / "other", seed=5)
    with pytest.raises(dotime.DownloadError, match="other data than was published"):
        fetch(services.release, cache, source="zenodo")
    assert not services.asked("zenodo", FIRST)
    assert_nothing_bad_is_cached(cache, services)


@pytest.mark.parametrize("entry", ["default", "machine 127.0.0.1"])
@pytest.mark.parametrize("token", ["", TOKEN])
def test_netrc_is_never_sent(services, cache, tmp_path, monkeypatch, entry, token):
    (tmp_path / ".netrc").write_text(f"{entry} login me password secret\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("NETRC", raising=False)
    monkeypatch.setenv("HF_TOKEN", token)
    services.fail("zenodo", "record", status(302, Location=f"{services.urls['zenodo']}/moved"))
    for source in (None, "zenodo"):
        fetch(services.release, cache, force=True, source=source)
    sent = {(r.service, r.headers.get("Authorization")) for r in services.requests}
    assert sent == {("zenodo", None), ("hf", f"Bearer {token}" if token else None), ("cdn", None)}


def test_a_login_in_the_mirrors_url_goes_to_the_mirror_alone(services, cache, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", services.urls["hf"].replace("//", "//a:b@"))
    fetch(services.release, cache, source="hf")
    sent = {(r.service, r.headers.get("Authorization")) for r in services.requests}
    assert sent == {("hf", "Basic YTpi"), ("cdn", None)}


def test_a_proxy_from_the_environment_is_used_after_redirects_too(
    services, cache, files, monkeypatch
):
    """Zenodo's stand-in plays the proxy, and nothing listens at the address asked for."""
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", services.urls["zenodo"].replace("//", "//a:b@"))
    monkeypatch.setenv("DOTIME_ZENODO_URL", f"http://127.0.0.1:{closed_port()}")
    services.fail("zenodo", "record", status(302, Location=services.release.zenodo_record_id))
    assert snapshot(fetch(services.release, cache, source="zenodo")) == files
    assert {r.headers["Proxy-Authorization"] for r in services.requests} == {"Basic YTpi"}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_a_ca_from_the_environment_is_trusted(serve, cache, files, tmp_path, monkeypatch, variable):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    with Services(register(monkeypatch, NAME, files), files).running(tls) as services:
        with pytest.raises(dotime.DownloadError, match="TLS certificate"):
            fetch(serve(services).release, cache)
        monkeypatch.setenv(variable, str(tmp_path / "cert"))
        assert snapshot(fetch(services.release, cache, source="hf")) == files


def test_requests_name_our_version_with_its_local_label(services, cache):
    fetch(services.release, cache)
    (agent,) = {request.headers["User-Agent"] for request in services.requests}
    assert agent.startswith(f"dotime/{dotime.__version__} (")
    assert dotime.__version__.endswith("+data")
