import json
from pathlib import Path

import numpy as np
import pytest

import dotime
from dotime.format import writer
from tests.support import assert_same_views, random_suite, snapshot

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_save_then_open_returns_the_same_suite(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(writer, "SHARD_EPISODES", 4)
    suite, episodes = random_suite(seed, n=seed * 2)
    suite.save(tmp_path / "s", name="renamed")
    opened = dotime.open_suite(tmp_path / "s", cache_dir=tmp_path / "another cache")
    assert list(opened) == episodes
    for number, (found, episode) in enumerate(zip(opened, episodes, strict=True)):
        assert found.x_obs.dtype == found.y_true.dtype == episode.x_obs.dtype
        assert found.metadata == episode.metadata | {"source_episode": number}
        np.testing.assert_equal(found.obs_mask, episode.obs_mask)
        np.testing.assert_equal(found.obs_times, episode.obs_times)
    assert_same_views(suite, opened, ignore=("suite", "metadata"))


def test_a_saved_selection_is_renumbered_and_remembers_its_source(demo, tmp_path):
    saved = demo.take([150, 7]).save(tmp_path / "s")
    assert [(e.id, e.metadata["source_episode"]) for e in saved] == [(0, 150), (1, 7)]


def test_a_suite_is_replaced_only_when_asked_and_other_files_stay(demo, tmp_path):
    saved = demo[:5].save(tmp_path / "s")
    (saved.path / "notes").mkdir()
    (saved.path / "notes" / "mine.txt").write_text("keep")
    with pytest.raises(dotime.UsageError, match="already holds a suite"):
        demo[:2].save(saved.path)
    assert len(saved[:2].save(saved.path, overwrite=True)) == 2
    assert (saved.path / "notes" / "mine.txt").read_text() == "keep"
    assert [path.name for path in tmp_path.iterdir()] == ["s"]


def test_a_folder_that_is_no_suite_is_never_replaced(demo, tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"name": "a web app"}))
    before = snapshot(tmp_path)
    for path in (tmp_path, tmp_path / "manifest.json"):
        with pytest.raises(dotime.UsageError, match="is not a suite"):
            demo.save(path, overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("folder", "name"),
    [("dot-Wide-v1-1.0.0", "mine"), ("dot-Wide-v1-9", "dot-Wide-v1"), ("demo-1.0.0", "demo")],
)
def test_a_published_name_in_the_cache_is_refused(demo, cache, folder, name):
    with pytest.raises(dotime.UsageError, match="is kept for that suite's own data"):
        demo.save(cache / folder, name=name)


@pytest.mark.slow
def test_files_stored_in_format_1_still_open():
    """These files are never regenerated: they stand for what users have on disk."""
    suite = dotime.open_suite(STORED / "suite-format-1")
    facts = "SELECT name, unit, onset_step, last_step, diverged, round(effect, 4) FROM episodes"
    assert suite.query(facts).rows() == [
        ("Low/A", "A", 30, 35, False, 0.8499),
        (None, "1", 39, 48, False, 0.3321),
        (None, "2", 28, 37, True, None),
    ]
    assert suite["Low/A"].scenario.train_states.shape == (30, 4)
    assert dotime.validate(suite)
    results = dotime.Results.load(STORED / "results-format-1.parquet")
    assert results.pooled["rmse"] == pytest.approx(0.79763400)
    assert results.by("structure")["n"].sum() == results.pooled["n"]
    board = dotime.compare({"then": results, "now": dotime.evaluate("Mean", suite)}, metric="rmse")
    assert board.filter(model="then")["rmse"].item() == pytest.approx(0.79763400)


def test_a_query_moved_without_its_recorded_row_is_refused(demo):
    episode = demo[0]
    episode.query_time, episode.y_true = np.array([55]), episode.x_int[55, episode.query_target]
    with pytest.raises(dotime.DataError, match=r"episode 1: .* rows 55, but .* has 37"):
        dotime.BenchmarkSuite(demo.meta, [demo[1], episode])
    episode.metadata["query_time_idx"] = [55]
    assert dotime.BenchmarkSuite(demo.meta, [episode])[0].query_time_idx.tolist() == [55]


def test_save_refuses_what_validate_would_fault(demo, tmp_path):
    wrong, loop = demo[1], demo[2]
    wrong.y_true = wrong.y_true + 1
    loop.metadata["graph"]["edges"].append([1, 1, 0])
    for episode, cause in ((wrong, "y_true is not the value"), (loop, "its graph has an edge")):
        with pytest.raises(dotime.DataError, match=f"episode 1: {cause}"):
            dotime.BenchmarkSuite(demo.meta, [demo[0], episode]).save(tmp_path / "s")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_masked_cell_and_a_nan_are_both_saved_as_missing(demo, tmp_path):
    episode = demo[0]
    episode.obs_mask = np.ones(episode.x_obs.shape, bool)
    episode.obs_mask[3, 1], episode.x_obs[4, 1] = False, np.nan
    suite = dotime.BenchmarkSuite(demo.meta, [episode, demo[1]])
    saved = suite.save(tmp_path / "s")
    assert dotime.validate(saved)
    assert np.argwhere(~saved[0].obs_mask).tolist() == [[3, 1], [4, 1]]
    assert_same_views(suite, saved, ignore=("suite", "metadata"))


@pytest.mark.slow
def test_a_stored_suite_that_carries_an_index_still_opens():
    """Its index becomes outdated in time, and is then worked out again."""
    suite = dotime.open_suite(STORED / "built-format-1")
    assert suite.query("SELECT sum(effect) FROM episodes").item() == pytest.approx(
        -4.274567, abs=1e-6
    )
    assert suite[5].x_int[-1].tolist() == pytest.approx([-0.191411, 0.0, -3.125012], abs=1e-6)
    assert dotime.validate(suite)
