import json
import os
import pickle
import shutil
import subprocess
import traceback
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import dotime
from dotime.cli import main
from dotime.store import quota, reader
from tests.simulators import make
from tests.store.far import Far, _quiet_start, fetched_shards, url_of  # noqa: F401
from tests.support import (
    ROOT,
    assert_same_rows,
    assert_same_views,
    python_command,
    row,
    snapshot,
    write_release,
)

N_SHARDS = 24


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("far")
    return dotime.build(make, N_SHARDS, folder / "prior", cache_dir=folder / "cache")


@pytest.fixture
def remote(local):
    return dotime.open_suite(url_of(local.path))


@pytest.fixture
def quarter(local, monkeypatch):
    """A limit of a quarter of the suite."""
    limit = sum(path.stat().st_size for path in local.path.glob("shard-*")) // 4
    monkeypatch.setenv("DOTIME_CACHE_LIMIT", str(limit))
    return limit


def bytes_kept(cache):
    folder = cache / ".derived" / "remote"
    return sum(
        path.stat().st_size for kind in ("*.parquet", "*.arrow") for path in folder.rglob(kind)
    )


def ids_of(batches):
    return [batch["id"].tolist() for batch in batches]


@pytest.mark.slow
def test_the_index_answers_with_no_shard(local, remote):
    for view in ("episodes", "queries", "interventions", "variables", "edges"):
        assert remote.query(f"FROM {view}").equals(local.query(f"FROM {view}"))
    train, test = remote.where("effect > 0").split(0.8, stratify="onset_step")
    assert test.ids == local.where("effect > 0").split(0.8, stratify="onset_step")[1].ids
    assert len(train.sample(5).scan("queries").collect()) == 5
    assert "observations" in remote.query("SHOW TABLES")["name"]
    with pytest.raises(dotime.UsageError, match="Did you mean"):
        remote.query("FROM observation")
    assert remote.query("SELECT count(*) AS observations FROM queries -- effects").item() == 960
    assert Far.fetched == ["dotime-index.bin"]


@pytest.mark.slow
def test_a_shard_is_fetched_once_when_it_is_first_needed(local, remote):
    assert remote[85] == local[85]
    assert fetched_shards() == [2]
    assert_same_views(remote.take([85, 500, 90]), local.take([85, 500, 90]))
    sql = "FROM effects ORDER BY ALL"
    assert remote.take([85, 500]).query(sql).equals(local.take([85, 500]).query(sql))
    assert fetched_shards() == [2, 12]


@pytest.mark.slow
def test_every_pass_over_a_suite_fits_a_quarter_of_it(local, remote, quarter, cache, tmp_path):
    assert dotime.evaluate("AR1", remote).pooled == dotime.evaluate("AR1", local).pooled
    assert remote.features(2).equals(local.features(2))
    assert list(remote) == list(local)
    assert list(remote.save(tmp_path / "copy")) == list(local)
    assert dotime.validate(url_of(local.path))
    assert 0 < bytes_kept(cache) <= quarter


@pytest.mark.slow
def test_a_query_of_more_than_fits_is_answered_within_the_limit(local, remote, quarter, cache):
    sql = "SELECT count(value), count(DISTINCT episode), max(value) FROM observations"
    assert remote.query(sql).equals(local.query(sql))
    assert_same_rows(remote.scan("effects").collect(), local.query("FROM effects"))
    assert 0 < bytes_kept(cache) <= quarter


@pytest.mark.slow
def test_copies_that_are_in_use_leave_room_for_other_jobs(tmp_path, cache, monkeypatch):
    rng, suites = np.random.default_rng(0), []
    for name in "ab":
        shards = [[row(n, x=tuple(rng.normal(size=(2, 1500, 3))))] for n in range(12)]
        suites.append(dotime.open_suite(url_of(write_release(tmp_path / name, *shards, name=name))))
    monkeypatch.setenv("DOTIME_CACHE_LIMIT", "900kB")  # less than either suite
    monkeypatch.setattr(quota, "PATIENCE_SECONDS", 1)
    count = "SELECT count(value) FROM observations"
    assert dotime.query(count, suites=suites).item() == 24 * 9000
    held = suites[0].scan("observations")
    assert len(held.collect()) == 12 * 9000
    assert len(suites[0][6:].scan("observations").collect()) == 6 * 9000
    assert suites[1].query(f"{count} WHERE episode = 11").item() == 9000
    assert len(list(suites[1])) == 12
    assert bytes_kept(cache) <= 900_000


def test_a_query_of_one_episode_fetches_one_shard(remote):
    assert len(remote.query("FROM observations WHERE episode = 85"))
    assert len(remote.scan("effects").filter(episode=500).collect())
    assert fetched_shards() == [2, 12]


def test_a_job_that_cannot_fit_says_so_before_it_fetches(remote, quarter, monkeypatch):
    monkeypatch.setattr(reader, "STREAM_BYTES", quarter)
    with pytest.raises(dotime.UsageError, match="in this order"):
        next(remote.take(np.random.default_rng(0).permutation(len(remote))).problems())
    monkeypatch.setenv("DOTIME_CACHE_LIMIT", "1kB")
    for job in (lambda: remote.batches(8), lambda: remote[0]):
        with pytest.raises(dotime.UsageError, match=r"is 1\.0 kB"):
            job()
    assert not fetched_shards()


@pytest.mark.slow
def test_random_reads_that_only_go_round_in_circles_are_stopped(remote, quarter):
    with pytest.raises(dotime.UsageError, match=r"at random .* through batches"):
        [remote[position] for position in np.random.default_rng(0).permutation(len(remote))]
    assert len(fetched_shards()) < 3 * N_SHARDS


@pytest.mark.slow
def test_what_a_lazy_frame_needs_is_not_evicted(local, remote, quarter):
    frame = remote[:40].scan("observations")
    list(remote[40:].batches(64))
    assert frame.collect().height == local[:40].scan("observations").collect().height


@pytest.mark.slow
def test_a_closed_connection_gives_its_room_back(remote, quarter):
    for first in range(0, 600, 200):
        with dotime.connect(remote[first : first + 200]) as connection:
            assert connection.sql("SELECT min(episode) FROM effects").fetchall() == [(first,)]


@pytest.mark.slow
def test_processes_share_the_limit(local, quarter, cache):
    code = """
        import sys, dotime, tests.store.far
        suite = dotime.open_suite(sys.argv[1])
        epochs = (suite.batches(32, shuffle=True, seed=seed) for seed in range(3))
        print(sum(float(batch["y_true"].sum()) for epoch in epochs for batch in epoch))
    """
    command = python_command(code, url_of(local.path))
    readers = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) for _ in range(2)]
    while any(process.poll() is None for process in readers):
        try:
            assert bytes_kept(cache) <= quarter + quarter // 5  # a listing is no snapshot
        except FileNotFoundError:
            continue
        subprocess.run(["sleep", "0.02"], check=True)
    total = 3 * local.query("SELECT sum(y_true) FROM queries").item()
    assert [float(process.communicate()[0]) for process in readers] == pytest.approx([total] * 2)
    assert bytes_kept(cache) <= quarter


@pytest.mark.parametrize(
    ("text", "size"), [("1000", 1000), ("20GB", 20 * 10**9), ("1.5 mib", 3 << 19), ("2e9", 2e9)]
)
def test_the_limit_is_read_as_people_write_it(monkeypatch, text, size):
    monkeypatch.setenv("DOTIME_CACHE_LIMIT", text)
    assert quota.cache_limit() == size
    monkeypatch.setenv("DOTIME_CACHE_LIMIT", f"{text} or so")
    with pytest.raises(dotime.UsageError, match="such as 20GB"):
        quota.cache_limit()


@pytest.mark.slow
def test_a_shuffled_epoch_fetches_each_shard_once_a_rank_and_mixes_them(remote, quarter, cache):
    seen = []
    for rank in range(2):
        shutil.rmtree(cache / ".derived" / "remote", ignore_errors=True)
        Far.fetched.clear()
        batches = ids_of(remote.batches(32, shuffle=True, seed=1, rank=rank, world_size=2))
        assert set(Counter(fetched_shards()).values()) == {1}
        assert len(fetched_shards()) <= N_SHARDS // 2 + 1
        assert min(len({episode // 40 for episode in batch}) for batch in batches) >= 4
        seen += [episode for batch in batches for episode in batch]
    assert sorted(seen) == list(range(len(remote)))


@pytest.mark.slow
def test_a_resumed_epoch_fetches_nothing_that_it_skips(local, remote, cache):
    whole = ids_of(remote.batches(32, shuffle=True, seed=2))
    shutil.rmtree(cache / ".derived" / "remote")
    Far.fetched.clear()
    rest = list(dotime.open_suite(url_of(local.path)).batches(32, shuffle=True, seed=2, start=25))
    assert ids_of(rest) == whole[25:]
    needed = {episode // 40 for ids in whole[25:] for episode in ids}
    assert set(fetched_shards()) == needed
    assert len(needed) < N_SHARDS / 2
    expected = next(local.take(whole[25]).batches(32))
    np.testing.assert_equal(rest[0], expected)


def cut(path):
    Path(path).write_bytes(b"PAR1")
    raise ConnectionResetError("cut while reading https://lab:hunter2@host/x?Signature=abcdef")


def garble(path):
    Path(path).write_bytes(Path(path).read_bytes()[::-1])


def test_a_cut_or_garbled_download_is_tried_again(local, remote):
    Far.faults += [cut, garble]
    assert remote[0] == local[0]
    assert len(fetched_shards()) == 3


@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [(cut, dotime.DownloadError, "ConnectionResetError"), (garble, dotime.DataError, "its md5 is")],
)
def test_a_lasting_fault_names_the_shard_and_no_credential(remote, fault, error, cause, cache):
    Far.faults += [fault] * (3 if fault is cut else 4)
    with pytest.raises(error, match=f"far://host/.*/shard-00000-.*: {cause}") as raised:
        remote[0]
    message = "".join(traceback.format_exception(raised.value))
    assert "hunter2" not in message
    assert "abcdef" not in message
    assert bytes_kept(cache) == 0


@pytest.mark.slow
def test_a_garbled_index_is_fetched_again_and_a_forbidden_one_is_done_without(local, tmp_path):
    def forbid(_):
        raise PermissionError

    Far.faults.append(garble)
    dotime.open_suite(url_of(local.path))
    assert not fetched_shards()
    Far.faults.append(forbid)
    assert len(dotime.open_suite(url_of(local.path), cache_dir=tmp_path / "cold")) == len(local)


@pytest.mark.parametrize("password", ["hun/ter2", "hun?ter2", "hun:ter2", "hun@ter2"])
@pytest.mark.parametrize("opening", [dotime.open_suite, dotime.load_benchmark])
def test_no_password_is_shown_however_it_is_spelt(local, tmp_path, password, opening):
    url = f" far://lab:{password}@host{local.path}/manifest.json"
    assert opening(url).path == f"far://host{local.path}"
    with pytest.raises(dotime.NotFoundError, match=r"^far://host/"):
        opening(f"far://lab:{password}@host{tmp_path}")


@pytest.mark.slow
def test_no_credential_is_shown_or_stored(remote, cache, tmp_path):
    results = dotime.evaluate("Mean", remote[:50])
    results.save(tmp_path / "results.parquet")
    saved = remote[:5].save(url_of(tmp_path / "saved"))
    shown = [remote.path, saved.path, remote.query("FROM suites").rows(), results, remote.source]
    assert "hunter2" not in repr([*shown, dotime.validate(saved), dotime.validate(saved).shards])
    assert not [name for name, content in snapshot(tmp_path).items() if b"hunter2" in content]


def test_offline_reads_the_cache_and_makes_no_request(local, remote, monkeypatch, tmp_path):
    next(remote[:40].batches(8))
    Far.fetched.clear()
    monkeypatch.setenv("DOTIME_OFFLINE", "1")
    again = dotime.open_suite(url_of(local.path))
    assert again[3] == local[3]
    for job in (
        lambda: again[50],
        lambda: dotime.open_suite(url_of(tmp_path)),
        lambda: local.save(url_of(tmp_path / "new")),
    ):
        with pytest.raises(dotime.DownloadError, match="DOTIME_OFFLINE"):
            job()
    assert not Far.fetched


def test_a_worker_needs_only_the_url(local, remote, tmp_path, monkeypatch):
    sent = pickle.dumps(remote[100:110])
    monkeypatch.setenv("DOTIME_CACHE", str(tmp_path / "the worker's"))
    assert list(pickle.loads(sent)) == list(local[100:110])
    assert bytes_kept(tmp_path / "the worker's")


@pytest.mark.slow
def test_another_programs_suite_is_indexed_from_its_shards(tmp_path):
    folder = write_release(tmp_path / "theirs", [row(0), row(1)], [row(2)])
    assert_same_views(dotime.open_suite(url_of(folder)), dotime.open_suite(folder))
    assert len(fetched_shards()) == 2
    write_release(folder, [row(0)], shards=[{"file": "shard-0000.parquet"}])
    with pytest.raises(dotime.DataError, match="needs its md5"):
        dotime.open_suite(url_of(folder))


@pytest.mark.slow
def test_writing_to_a_url_follows_the_rules_of_a_folder(demo, tmp_path):
    url = url_of(tmp_path / "s")
    demo[:9].save(url)
    old = dotime.open_suite(url)  # in an empty cache; that of `demo` may hold these episodes
    with pytest.raises(dotime.UsageError, match="already holds a suite"):
        demo[:2].save(url)
    (tmp_path / "s" / "notes.txt").write_text("mine")
    assert list(demo[9:11].save(url, overwrite=True)) == list(demo[9:11])
    assert len(os.listdir(tmp_path / "s")) == 4  # noqa: PTH208
    with pytest.raises(dotime.DownloadError, match="If the suite was replaced"):
        old[0]
    (tmp_path / "s" / "manifest.json").unlink()
    with pytest.raises(dotime.UsageError, match="is not a suite"):
        demo[:2].save(url, overwrite=True)
    with pytest.raises(dotime.NotFoundError, match=r"has no manifest\.json"):
        dotime.open_suite(url)


@pytest.mark.slow
def test_a_build_at_a_url_resumes_and_is_no_suite_until_it_is_whole(local, tmp_path):
    url, made = url_of(tmp_path / "prior"), []
    with pytest.raises(dotime.DataError, match="part 5 failed"):
        dotime.build(lambda part: make(part) if part < 5 else 1 / 0, N_SHARDS, url)
    with pytest.raises(dotime.NotFoundError):
        dotime.open_suite(url)
    built = dotime.build(lambda part: made.append(part) or make(part), N_SHARDS, url)
    assert made == list(range(N_SHARDS))  # the five finished parts are made again, as a check
    assert not Far.fetched
    assert built.query("FROM suites")["fingerprint"].equals(
        local.query("FROM suites")["fingerprint"]
    )
    manifest = json.loads((tmp_path / "prior" / "manifest.json").read_text())
    assert len(snapshot(tmp_path / "prior")) == len(manifest["shards"]) + 2


def test_a_store_that_forbids_deleting_still_takes_a_build(tmp_path, monkeypatch, caplog):
    def forbid(*_):
        raise PermissionError("no deleting")

    monkeypatch.setattr(Far, "rm_file", forbid)
    url = url_of(tmp_path / "prior")
    assert len(dotime.build(make, 2, url)) == 80
    assert len(dotime.build(make, 1, url, overwrite=True)) == 40
    assert len(dotime.open_suite(url)) == 40
    assert "was written, but some files" in caplog.text


@pytest.mark.slow
def test_commands_take_urls(local, benchmark_folder, tmp_path):
    url = url_of(tmp_path / "converted")
    for arguments in (
        ["convert", str(benchmark_folder), "--out", url],
        ["info", url],
        ["validate", url],
        ["query", "SELECT count(*) FROM observations", "--suite", url, "-o", tmp_path / "n.csv"],
        ["evaluate", url, "--model", "Mean", "--save", tmp_path / "mean.parquet"],
        ["export", url, "--out", tmp_path / "tidy"],
    ):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        assert "hunter2" not in result.output


def test_a_url_in_a_path_object_or_of_no_known_kind_is_explained(demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(dotime.UsageError, match="give the URL as text"):
        demo.save(Path("s3://lab/prior"))
    with pytest.raises(dotime.UsageError, match="only a suite can be at a URL"):
        dotime.evaluate("Mean", demo[:3]).save("s3://lab/mean.parquet")
    with pytest.raises(dotime.DownloadError, match="Protocol not known"):
        dotime.open_suite("nonesuch://lab/prior")
    assert len(dotime.open_suite(demo[:3].save((tmp_path / "a b").as_uri()).path)) == 3
    assert (tmp_path / "a b").is_dir()
