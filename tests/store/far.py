"""A file system for fsspec that stands for a store far away: a local folder, watched."""

import re

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem


class Far(LocalFileSystem):
    """`far://user:password@host/folder` is /folder. `faults` are called with each download."""

    protocol = "far"
    fetched, faults = [], []

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.removeprefix("far://").rpartition("@")[2].partition("/")[2].rstrip("/")

    def get_file(self, rpath, lpath, **options):
        self.fetched.append(rpath.rpartition("/")[2])
        super().get_file(rpath, lpath, **options)
        if self.faults:
            self.faults.pop(0)(lpath)


fsspec.register_implementation("far", Far, clobber=True)


def url_of(folder):
    return f"far://lab:hunter2@host{folder}"


def fetched_shards():
    """The number of each, or of its part."""
    return [int(re.split("[-.]", name)[1]) for name in Far.fetched if name.startswith("shard")]


@pytest.fixture(autouse=True)
def _quiet_start(cache, monkeypatch):
    monkeypatch.setattr("dotime.places.fsspec_folder.RETRY_SECONDS", (0, 0))
    Far.fetched.clear()
    Far.faults.clear()
