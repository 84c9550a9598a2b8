import os
import shutil

import pytest
from click.testing import CliRunner

import dotime
from dotime.cli import main
from tests.support import row, write_release

COVERED = "SELECT suite, count(*) FROM episodes ORDER BY 1"


@pytest.fixture
def filled(cache):
    for version, n in (("1.9.0", 1), ("1.10.0", 2), ("1.10.0rc1", 3)):
        write_release(cache / f"mine-{version}", [row()] * n, version=version)
    write_release(cache / "dot-Wide-v1-1.0.0", [row()], name="dot-Wide-v1")
    return cache


@pytest.mark.slow
def test_a_query_sees_the_newest_of_each_cached_suite(filled, benchmark_folder):
    dotime.load_benchmark("demo")
    dotime.open_suite(benchmark_folder)
    shutil.copytree(filled / "mine-1.9.0", filled / "a backup")
    assert dotime.query(COVERED).rows() == [("dot-Wide-v1", 1), ("mine", 2)]
    assert len(dotime.load_benchmark("mine")) == 2
    assert len(dotime.load_benchmark("mine", "1.9.0")) == 1


@pytest.mark.slow
def test_versions_of_one_name_are_told_apart(filled):
    suites = ["mine", "mine@1.9.0", filled / "mine-1.9.0", "demo"]
    expected = [("demo", 200), ("mine@1.10.0", 2), ("mine@1.9.0", 1)]
    assert dotime.query(COVERED, suites=suites).rows() == expected


def test_two_selections_of_one_suite_need_labels(demo):
    with pytest.raises(dotime.UsageError, match="would both be called 'demo'"):
        dotime.query(COVERED, suites=[demo[:2], demo[2:]])
    assert dotime.query(COVERED, suites={"a": demo[:2], "b": demo[2:]}).rows() == [
        ("a", 2),
        ("b", 198),
    ]


def test_with_nothing_cached_a_query_says_what_to_run(cache):
    with pytest.raises(dotime.NotFoundError, match="dotime download NAME"):
        dotime.query(COVERED)
    with pytest.raises(dotime.NotFoundError, match=r"run: dotime download dot-Wide-v1@1\.0\.0"):
        dotime.query(COVERED, suites="dot-Wide-v1")


@pytest.mark.parametrize(
    ("name", "version", "message"),
    [
        ("dot-identifability-v1", "latest", "did you mean dot-Identifiability-v1"),
        ("mien", "latest", "did you mean mine"),
        ("dot-Wide-v1", "7", r"choose from 1\.0\.0"),
        ("dot-Wide-v1", "7", "dotime download DOI"),
        ("mine", "7", r"choose from 1\.9\.0"),
    ],
)
def test_an_unknown_suite_lists_near_names(filled, name, version, message):
    with pytest.raises(KeyError, match=message):
        dotime.benchmarks.load_benchmark(name, version)


def test_an_unfinished_download_is_not_a_suite_yet(filled):
    (filled / "dot-Wide-v1-1.0.0" / "manifest.json").unlink()
    assert dotime.query(COVERED).rows() == [("mine", 2)]


@pytest.mark.parametrize("file", ["manifest.json", "shard-0000.parquet"])
@pytest.mark.parametrize("folder", ["mine-1.10.0", "dot-Wide-v1-1.0.0"])
def test_a_damaged_suite_is_never_passed_over(filled, folder, file):
    os.truncate(filled / folder / file, 20)
    for suites in (None, folder.rpartition("-")[0]):
        with pytest.raises(dotime.DataError, match=f"{folder}/{file}") as error:
            dotime.query(COVERED, suites=suites)
        assert ("dotime download dot-Wide-v1@1.0.0" in str(error.value)) == (folder[0] == "d")


def test_a_folder_with_no_suite_is_refused(tmp_path):
    with pytest.raises(dotime.DataError, match=r"it has no manifest\.json"):
        dotime.open_suite(tmp_path)
    with pytest.raises(dotime.NotFoundError, match="no such file"):
        dotime.open_suite(tmp_path / "absent")


@pytest.mark.slow
def test_a_name_means_a_cached_version_newer_than_the_registrys_everywhere(filled):
    newer = write_release(
        filled / "dot-Wide-v1-1.10.0", [row()] * 4, name="dot-Wide-v1", version="1.10.0"
    )
    assert dotime.load_benchmark("dot-Wide-v1").path == newer
    for suites in (None, "dot-Wide-v1", "dot-Wide-v1@latest"):
        assert ("dot-Wide-v1", 4) in dotime.query(COVERED, suites=suites).rows()
    for command in ("info", "download"):
        assert str(newer) in CliRunner().invoke(main, [command, "dot-Wide-v1"]).stdout
    assert len(dotime.load_benchmark("dot-Wide-v1@1.0.0")) == 1
    with pytest.raises(dotime.NotFoundError, match="dotime download DOI"):
        dotime.load_benchmark("dot-Wide-v1", force_download=True)


def test_a_name_never_means_a_cached_version_older_than_the_registrys(cache, monkeypatch):
    name = "dot-Identifiability-v1"
    write_release(cache / f"{name}-1.1.0", [row()], name=name, version="1.1.0")
    monkeypatch.setenv("DOTIME_OFFLINE", "1")
    with pytest.raises(dotime.DownloadError, match=f"{name}@1.2.0 is not in the cache"):
        dotime.load_benchmark(name)
    with pytest.raises(dotime.NotFoundError, match=f"@1.2.0, or name the cached {name}@1.1.0"):
        dotime.query(COVERED, suites=name)
    assert dotime.query(COVERED).rows() == [(f"{name}@1.1.0", 1)]


def test_loading_a_folder_by_name_points_to_open_suite(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_release(tmp_path / "saved", [row()])
    with pytest.raises(dotime.NotFoundError, match=r"open_suite\('saved'\)"):
        dotime.load_benchmark("saved")
