import dataclasses
import shutil
from contextlib import ExitStack

import pytest
from click.testing import CliRunner

import dotime
from dotime.cli import main
from dotime.published.registry import get_release
from tests.published.server import Services, register
from tests.support import assert_same_views, row, snapshot, write_release

CONCEPT, DOI, WIDE = "10.5281/zenodo.500", "10.5281/zenodo.77", "dot-Wide-v1"


@pytest.fixture
def upload(cache, tmp_path, monkeypatch):
    """Put a suite of three episodes on Zenodo's stand-in."""
    with ExitStack() as stack:

        def serve(name="theirs", version="2.0", *, concept=CONCEPT, record="77"):
            folder = write_release(tmp_path / "up", [row()] * 3, name=name, version=version)
            release = dataclasses.replace(get_release(WIDE), zenodo_record_id=record, doi=concept)
            services = stack.enter_context(Services(release, snapshot(folder)).running())
            monkeypatch.setenv("DOTIME_ZENODO_URL", services.urls["zenodo"])
            return services

        yield serve


def download(*words):
    return CliRunner().invoke(main, ["download", *words], catch_exceptions=False)


@pytest.mark.parametrize("doi", [DOI, CONCEPT])
@pytest.mark.parametrize("form", ["{}", "doi:{}", "DOI: {} ", "https://doi.org/{}"])
def test_any_suite_arrives_by_its_doi_once(upload, cache, doi, form):
    services = upload("their süite")
    for _ in range(2):
        assert download(form.format(doi)).stdout == f"{cache / 'their süite-2.0'}\n"
    assert snapshot(dotime.load_benchmark("their süite").path) == services.files["zenodo"]
    assert len(services.asked("zenodo", "shard-0000.parquet")) == 1


@pytest.mark.slow
def test_an_exported_suite_arrives_by_its_doi_and_opens_as_a_zip(upload, demo, tmp_path):
    mine = demo[:9].save(tmp_path / "mine", name="mine")
    folder = dotime.export(mine, tmp_path / "exported", to="hub")
    upload().files["zenodo"] = snapshot(folder)
    assert download(DOI).exit_code == 0
    zipped = dotime.open_suite(shutil.make_archive(tmp_path / "zipped", "zip", folder))
    for suite in (dotime.load_benchmark("mine"), zipped):
        assert_same_views(mine, suite)


def test_a_cut_shard_is_mended_by_the_same_doi(upload, cache):
    services = upload()
    download(DOI)
    (cache / "theirs-2.0" / "shard-0000.parquet").write_bytes(b"PAR")
    assert download(DOI).exit_code == 0
    assert snapshot(cache / "theirs-2.0") == services.files["zenodo"]


def test_the_publishers_next_version_becomes_what_its_name_means(upload):
    upload(WIDE, "1.1.0", concept=get_release(WIDE).doi)
    assert download(get_release(WIDE).doi).exit_code == 0
    assert dotime.load_benchmark(WIDE).meta.version == "1.1.0"


@pytest.mark.slow
def test_the_publishers_next_version_can_be_submitted_but_a_namesake_cannot(
    upload, cache, tmp_path
):
    def submit(suite):
        return dotime.evaluate("Mean", suite, protocol="published").to_submission()

    concept = get_release(WIDE).doi
    upload(WIDE, "1.1.0", concept=concept)
    download(concept)
    CliRunner().invoke(main, ["cache", "clean"])
    copy = shutil.copytree(cache / f"{WIDE}-1.1.0", tmp_path / "elsewhere")
    for suite in (dotime.load_benchmark(WIDE), dotime.open_suite(copy)):
        assert submit(suite)["suite_version"] == "1.1.0"
        assert (suite.meta.doi, suite.meta.zenodo_record_id) == (concept, "77")

    write_release(copy, [row(5)] * 3, name=WIDE, version="1.1.0")
    for namesake in (copy, tmp_path / "up"):  # other shards; the same, but not from that DOI
        with pytest.raises(dotime.UsageError, match="not the published shards"):
            submit(namesake)


@pytest.mark.parametrize("concept", [None, ""])
def test_a_record_with_no_concept_doi_takes_only_a_name_of_its_own(upload, cache, concept):
    upload(WIDE, "9.0.0").record_changes = {"conceptdoi": concept}
    assert "reserved for another suite" in download(DOI).stderr
    assert not cache.exists()
    upload("theirs").record_changes = {"conceptdoi": concept}
    assert download(DOI).exit_code == 0


@pytest.mark.parametrize(
    ("metadata", "said"),
    [
        ({"access_right": "restricted"}, "it is restricted, so"),
        ({"access_right": "embargoed", "embargo_date": "2031-05-01"}, "embargoed until 2031-05-01"),
        ({"access_right": "embargoed", "embargo_date": "soon"}, "it is embargoed, so"),
        ({"access_right": "open"}, "has no 'manifest.json'"),
    ],
)
def test_a_record_that_withholds_its_files_says_so(upload, metadata, said):
    services = upload()
    services.record_changes = {"files": [], "metadata": metadata}
    assert said in download(DOI).stderr
    assert len(services.requests) == 1


@pytest.mark.parametrize("record", ["77", get_release(WIDE).zenodo_record_id])
def test_a_published_version_needs_the_published_md5s(upload, cache, monkeypatch, record):
    services = upload(WIDE, "1.0.0", record=record)
    assert "other data than was published" in download(f"10.5281/zenodo.{record}").stderr
    assert not (cache / f"{WIDE}-1.0.0").exists()
    register(monkeypatch, WIDE, services.files["zenodo"])
    assert download(f"10.5281/zenodo.{record}").exit_code == 0
    assert dotime.query("SELECT official FROM suites").item()


@pytest.mark.parametrize(
    ("name", "version"),
    [
        *[(name, "9") for name in ("../out", "a\\b", ".derived", "", "a@b", "C:x", "a\x1b[2J")],
        *[(name, "9") for name in ("\u202ea", "\ud800", "\u20ac" * 99, "demo", WIDE, WIDE.upper())],
        *[("a", version) for version in ("1/../../out", "latest", "1.", "")],
        ("dot-Wide", "v1-1.0.0"),
        (WIDE, "latest"),
    ],
    ids=ascii,
)
def test_an_unsafe_or_borrowed_name_is_refused_before_anything_is_written(
    upload, cache, name, version
):
    upload(name, version)
    result = download(DOI, "--force")
    assert result.exit_code == 1
    assert f"could not download {DOI}" in result.stderr
    assert result.stderr.strip().isprintable()
    assert not cache.exists()


@pytest.mark.parametrize("force", [[], ["--force"]])
def test_a_record_never_replaces_a_users_suite_of_the_same_name(upload, cache, force):
    before = snapshot(write_release(cache / "theirs-2.0", [row(5)], name="theirs", version="2.0"))
    upload()
    assert "holds other data" in download(DOI, *force).stderr
    assert snapshot(cache / "theirs-2.0") == before


def test_what_cannot_be_fetched_says_why(upload, monkeypatch):
    services = upload()
    assert "not a Zenodo DOI" in download("10.1000/182").stderr
    assert "not found" in download("10.5281/zenodo.9").stderr
    assert "dotime download DOI" in download(f"{WIDE}@3").stderr
    assert "only the suites that" in download(DOI, "--source", "hf").stderr
    del services.files["zenodo"]["manifest.json"]
    assert "has no 'manifest.json'" in download(DOI).stderr
    services.requests.clear()
    monkeypatch.setenv("DOTIME_OFFLINE", "1")
    assert "forbids requests" in download(DOI).stderr
    assert not services.requests
