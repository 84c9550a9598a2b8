import os

import pytest

import dotime
from tests.support import closed_port, interfere_document, write_json

os.environ["MPLBACKEND"] = "Agg"


@pytest.fixture(autouse=True, scope="session")
def _isolated(tmp_path_factory):
    """No test reaches the user's cache, their token or a real service."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOTIME_CACHE", str(tmp_path_factory.mktemp("cache")))
        for host in ("DOTIME_ZENODO_URL", "HF_ENDPOINT"):
            patch.setenv(host, f"http://127.0.0.1:{closed_port()}")
        patch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_TOKEN", "DOTIME_OFFLINE", "HF_HUB_OFFLINE", "DOTIME_TIMEOUT"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, for this test alone."""
    monkeypatch.setenv("DOTIME_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def demo(_isolated):
    return dotime.load_benchmark("demo")


@pytest.fixture
def benchmark_folder(tmp_path):
    """Two systems at two noise levels, laid out like the Interfere archive."""
    for seed, name in enumerate(["Low/A", "Low/B", "High/A", "High/B"]):
        write_json(tmp_path / "bench" / f"{name}.json", interfere_document(seed))
    return tmp_path / "bench"
