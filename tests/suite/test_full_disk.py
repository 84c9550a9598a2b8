"""A limit on the size of files stands in for a full disk, which a test cannot count on making."""

import errno
from dataclasses import replace
from pathlib import Path

import pytest

import dotime
from dotime.places import replacement
from dotime.places.folder import FolderDraft
from tests.simulators import make
from tests.support import ROOT, run_python, snapshot

pytestmark = pytest.mark.slow
pytest.importorskip("resource")

CODE = """
    import resource, sys, dotime
    from tests.simulators import make
    out, tidy = sys.argv[2:]
    suite = dotime.from_arrays(**make(0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
    try:
        eval(sys.argv[1])
    except dotime.StorageError as error:
        print(error)
"""


@pytest.mark.parametrize(
    ("call", "path"),
    [
        ("suite.save(out, overwrite=True)", "{out}:"),
        ("dotime.build(make, 2, out, overwrite=True)", "{out}:"),
        ("dotime.build(make, 2, out, overwrite=True, workers=2)", "{out}:"),
        ("dotime.convert(tidy, out=out, overwrite=True)", "a temporary file in"),
    ],
)
def test_the_error_names_the_path_and_the_old_suite_stays(tmp_path, cache, call, path):
    old = dotime.build(make, 1, tmp_path / "s")
    tidy, before = dotime.export(old, tmp_path / "tidy"), snapshot(old.path)
    said = run_python(CODE, call, old.path, tidy, cwd=ROOT)
    assert said.startswith(f"cannot write {path.format(out=old.path)}")
    assert snapshot(old.path) == before


def no_room(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def full_once_published(monkeypatch):
    """Call this to make the cache and the scratch folder fill as soon as a suite is in place."""
    publish = FolderDraft.publish

    def publish_and_fill(draft, **options):
        published = publish(draft, **options)
        monkeypatch.setattr(Path, "write_text", no_room)
        return published

    return lambda: monkeypatch.setattr(FolderDraft, "publish", publish_and_fill)


def test_a_cache_that_fills_after_publishing_fails_no_build(tmp_path, cache, full_once_published):
    full_once_published()
    assert len(dotime.build(make, 2, tmp_path / "s")) == 80


def test_a_copy_that_is_in_place_but_cannot_be_opened_says_so(
    tmp_path, demo, cache, full_once_published
):
    """A copy that awaits a repair cannot use the index that was written with it."""
    episode = demo[0]
    pending = episode.metadata | {"dotime": {"obs_columns": [1, 0, 2]}}
    suite = dotime.BenchmarkSuite(demo.meta, [replace(episode, metadata=pending)])
    full_once_published()
    with pytest.raises(dotime.StorageError, match="copy was written, but cannot be opened"):
        suite.save(tmp_path / "copy")
    assert (tmp_path / "copy" / "manifest.json").exists()


def test_an_index_that_cannot_be_moved_in_fails_no_replacement(tmp_path, cache, monkeypatch):
    dotime.build(make, 1, tmp_path / "s")
    monkeypatch.setattr(replacement, "_move_index", no_room)
    dotime.build(make, 2, tmp_path / "s", overwrite=True)
    assert len(dotime.open_suite(tmp_path / "s", cache_dir=tmp_path / "other cache")) == 80
