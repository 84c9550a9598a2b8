"""The DoTime generators' output is read by their conventions, whatever it is named."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import dotime
from dotime.cli import main
from tests.support import (
    SHARED,
    arms,
    assert_same_views,
    needs_shared,
    row,
    write_json,
    write_release,
)

SCRIPT_KEYS = {"scheme": "perepisode", "config_hash": "0123", "seed": 20264719}
SAMPLES = sorted(path.name for path in SHARED.glob("samples/dot-*"))


def rows_with_placeholders():
    """A diverged run, and a window of three steps beside a hidden variable."""
    x_obs, x_int = arms()
    x_int[5:8, 0] = 2
    return [row(x=(x_obs, x_int * 0)), row(1, x=(x_obs * [1, 0, 1], x_int * [1, 0, 1]))]


def reading(suite):
    """The numbers of diverged runs and of hidden variables, and the end of the window."""
    hidden = "SELECT count_if(role = 'hidden') FROM variables"
    return suite.query(f"SELECT count_if(diverged), ({hidden}), max(last_step) FROM episodes").row(
        0
    )


def info(folder):
    return CliRunner().invoke(main, ["info", str(folder)], catch_exceptions=False).stdout


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    write_json(path, json.loads(path.read_text()) | changes)


@pytest.mark.parametrize(
    ("manifest", "expected"),
    [
        ({"generator": "continuous"}, (1, 1, 7)),
        ({"generator": "generic"}, (1, 1, 5)),
        ({"generator": "regime"}, (1, 1, 5)),
        ({"generator": "identifiability"}, (1, 1, 5)),
        ({"generator": "their-next", **SCRIPT_KEYS}, (1, 1, 5)),
        ({"generator": "generic", "name": "dot-Continuous-v1"}, (1, 1, 5)),
        ({"name": "dot-Continuous-v1", "version": "7.0"}, (1, 1, 7)),
        ({"generator": "my simulator 2.1"}, (0, 0, 5)),
        ({"generator": {"kind": "continuous"}, **SCRIPT_KEYS}, (0, 0, 5)),
        ({}, (0, 0, 5)),
    ],
    ids=str,
)
def test_the_generator_decides_and_info_says_so(tmp_path, manifest, expected):
    folder = write_release(tmp_path / "s", rows_with_placeholders(), **manifest)
    assert reading(dotime.open_suite(folder)) == expected
    assert ("Made by the DoTime generator" in info(folder)) == bool(expected[0])
    assert ("does not know" in info(folder)) == (manifest.get("generator") == "their-next")


@pytest.mark.slow
def test_a_cached_index_is_not_used_for_another_generator(tmp_path):
    folder = write_release(tmp_path, rows_with_placeholders())
    for generator, expected in (
        (None, (0, 0, 5)),
        ("continuous", (1, 1, 7)),
        ("regime", (1, 1, 5)),
    ):
        edit_manifest(folder, generator=generator)
        assert reading(dotime.open_suite(folder)) == expected


def test_what_dotime_wrote_is_read_by_its_metadata_alone(tmp_path):
    plain = dotime.open_suite(write_release(tmp_path / "plain", rows_with_placeholders()))
    folder = plain.save(tmp_path / "saved").path
    edit_manifest(folder, generator="continuous", **SCRIPT_KEYS)
    assert reading(dotime.open_suite(folder)) == (0, 0, 5)


@pytest.mark.parametrize(
    ("settings", "bounds"),
    [
        ({}, (0.15, 0.3)),
        ({"chain_prob": 0.5, "regime_switching_prob": 0}, (0.5, 0.5)),
        ({"stability_retries": 3}, None),
        ({"stability_retries": 3, "name": "dot-Generic-100k", "version": "2.0"}, None),
        ({"scheme": "sequential"}, None),
        ({"chain_prob": "some"}, None),
    ],
    ids=str,
)
def test_families_are_given_only_where_the_seed_tells_them(tmp_path, settings, bounds):
    def family(scm_id):
        state = np.random.RandomState((SCRIPT_KEYS["seed"] * 1_000_003 + scm_id) % 2**31)
        uniform = state.randint(2**32, dtype=np.uint32) % 2**24 / 2**24
        return "chain" if uniform < bounds[0] else "regime" if uniform < bounds[1] else "diverse"

    manifest = {"generator": "generic", **SCRIPT_KEYS, **settings}
    suite = dotime.open_suite(write_release(tmp_path, [row(i) for i in range(40)], **manifest))
    found = suite.query("SELECT variant FROM episodes ORDER BY episode")["variant"].to_list()
    assert found == [family(scm_id) if bounds else None for scm_id in range(40)]


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_published_suite_means_the_same_under_another_name(tmp_path, sample):
    original = dotime.open_suite(SHARED / "samples" / sample)
    folder = shutil.copytree(original.path, tmp_path / "renamed")
    edit_manifest(folder, name="my-prior", version="0.1")
    renamed = dotime.open_suite(folder)
    assert_same_views(original, renamed)
    assert_same_views(original, renamed.save(tmp_path / "saved"), ignore=("suite", "metadata"))
