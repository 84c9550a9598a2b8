"""What a URL and its storage options mean, and what is shown and kept of them."""

import pickle
from itertools import combinations

import fsspec
import pytest
from click.testing import CliRunner
from fsspec.implementations.memory import MemoryFileSystem
from sklearn.linear_model import Ridge

import dotime
from dotime.baselines import Regressor
from dotime.cli import main
from dotime.places import place_of
from tests.simulators import make
from tests.store.far import Far, _quiet_start  # noqa: F401
from tests.support import snapshot


class Guarded(Far):
    """A store that needs a token, and repeats a wrong one in its error."""

    protocol = "guarded"

    def __init__(self, token=None, **options):
        if token != "open-sesame":
            raise PermissionError(f"{token} is not accepted")
        super().__init__(**options)

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("guarded://").rstrip("/")


fsspec.register_implementation("guarded", Guarded, clobber=True)
OPTIONS = {"storage_options": {"token": "open-sesame"}}


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("abfs://train@account/suite", "abfs://train@account/suite"),
        ("abfs://name:hunter2@account/suite", "abfs://account/suite"),
        ("https://hunter2@host/suite/", "https://host/suite"),
        ("https://lab:pw@host/suite?mail=a@b&sig=hunter2", "https://host/suite"),
        ("https://lab:pw@host/a@b/suite", "https://b/suite"),
        ("https://host:8000/a@b/manifest.json?sig=a?b", "https://host:8000/a@b"),
        ("http://[::1]:8000/a@b", "http://[::1]:8000/a@b"),
        ("sftp://lab:hun/te?r2@host/suite", "sftp://host/suite"),
        ("hf://datasets/lab/prior@v1", "hf://datasets/lab/prior@v1"),
        ("zip://suite::filecache::s3://lab/all.zip", "zip://suite::s3://lab/all.zip"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert str(place_of(url)) == shown


def test_different_places_have_different_keys(monkeypatch):
    places = [
        *map(place_of, ["abfs://train@account/s", "abfs://test@account/s", "abfs://account/s"]),
        *map(place_of, ["sftp://ann:pw@host/s", "sftp://bob:pw@host/s"]),
        *map(place_of, ["https://u:p@one/a@b/s", "https://u:p@two/a@b/s"]),
        *map(place_of, ["https://host/s?v=1", "https://host/s?v=2", "s3://lab/s"]),
        place_of("s3://lab/s", {"endpoint_url": "http://one"}),
        place_of("s3://lab/s", {"client_kwargs": {"endpoint_url": "http://one"}}),
        place_of("s3://lab/s", {"client_kwargs": {"endpoint_url": "http://two"}}),
    ]
    assert all(one.key != other.key for one, other in combinations(places, 2))
    for url, variable in [("s3://lab/s", "AWS_ENDPOINT_URL"), ("hf://lab/s", "HF_ENDPOINT")]:
        before = place_of(url).key
        monkeypatch.setenv(variable, "http://127.0.0.1:1")
        assert place_of(url).key != before
    before = place_of("s3://lab/s").key
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": "http://three"})
    assert place_of("s3://lab/s").key != before


def test_a_new_password_or_another_spelling_keeps_the_key():
    spellings = [
        "sftp://ann:old@host/s",
        "sftp://ann:new@host/s/",
        "sftp://ann@host/s/manifest.json",
    ]
    assert len({place_of(url).key for url in spellings}) == 1
    assert len({place_of("sftp://host/s", {"password": word}).key for word in "ab"}) == 1


def test_a_query_never_becomes_part_of_a_name(demo):
    url = "memory://lab/suite?token=hunter2"
    for job in (demo.save, dotime.open_suite, lambda out: dotime.build(make, 1, out)):
        with pytest.raises(dotime.UsageError, match=r"^memory://lab/suite: .* as storage_options"):
            job(url)
    assert "hunter2" not in repr([*MemoryFileSystem.store, *MemoryFileSystem.pseudo_dirs])


@pytest.mark.parametrize("layer", ["simplecache", "filecache", "blockcache"])
def test_fsspecs_caches_never_serve_a_replaced_suite(demo, tmp_path, layer):
    url, options = f"far://host{tmp_path}/s", {layer: {"cache_storage": str(tmp_path / "theirs")}}
    for part in (demo[:3], demo[3:7]):
        part.save(url, overwrite=True)
        assert list(dotime.open_suite(f"{layer}::{url}", storage_options=options)) == list(part)


def test_an_option_survives_a_pickle_and_is_neither_shown_nor_stored(demo, tmp_path, monkeypatch):
    url = f"guarded://{tmp_path}/s"
    sent = pickle.dumps(demo[:5].save(url, **OPTIONS))
    monkeypatch.setenv("DOTIME_CACHE", str(tmp_path / "the worker's"))
    suite = pickle.loads(sent)
    assert list(suite) == list(demo[:5])
    dotime.evaluate("Mean", suite, checkpoint=tmp_path / "checkpoint").save(tmp_path / "r.parquet")
    assert "open-sesame" not in repr([snapshot(tmp_path), suite.source, suite.query("FROM suites")])
    with pytest.raises(dotime.DownloadError, match=r"PermissionError: \*\*\* is not accepted"):
        dotime.open_suite(url, storage_options={"token": "hunter2"})


@pytest.fixture(scope="module")
def guarded(demo, tmp_path_factory):
    url = f"guarded://{tmp_path_factory.mktemp('guarded')}/s"
    demo[:30].save(url, **OPTIONS)
    return url


CALLS = {
    "open_suite": dotime.open_suite,
    "load_benchmark": dotime.load_benchmark,
    "validate": lambda url, **given: dotime.validate(url, view="episodes", **given),
    "without": lambda url, **given: dotime.load_benchmark("demo").without(url, **given),
    "export": lambda url, **given: dotime.export(url, "tidy", views=["queries"], **given),
    "database": lambda url, **given: dotime.export([url], "a.duckdb", to="duckdb", **given),
    "score": lambda url, **given: dotime.score(
        dotime.evaluate("Mean", url, **given).queries, url, **given
    ),
    "evaluate": lambda url, **given: dotime.evaluate("Mean", url, **given),
    "query": lambda url, **given: dotime.query("FROM effects", suites={"a": url}, **given),
    "scan": lambda url, **given: dotime.scan("queries", suites=[url], **given),
    "connect": dotime.connect,
    "plot": dotime.plot,
    "fit": lambda url, **given: Regressor(Ridge()).fit(url, **given),
    "build": lambda url, **given: dotime.build(make, 1, f"{url}-built", **given),
    "convert": lambda url, **given: dotime.convert("bench", out=f"{url}-converted", **given),
}


@pytest.mark.parametrize("name", CALLS)
def test_options_are_taken_wherever_a_url_is(guarded, benchmark_folder, monkeypatch, name):
    monkeypatch.chdir(benchmark_folder.parent)
    with pytest.raises(dotime.DownloadError, match="not accepted"):
        CALLS[name](guarded)
    assert CALLS[name](guarded, **OPTIONS) is not None


@pytest.mark.parametrize(
    "command", ["convert {}", "download {}", "cache remove {}", "score {} demo"]
)
def test_a_url_where_none_is_taken_is_refused_without_its_secrets(command):
    result = CliRunner().invoke(main, command.format("far://lab:hunter2@host/a?b=hunter2").split())
    assert result.output.count("error: ") == 1
    assert "hunter2" not in result.output
