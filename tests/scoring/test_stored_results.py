"""These files are never regenerated: they stand for what users have on disk."""

import json
import re

import polars as pl
import pytest

import dotime
from tests.scoring.models import Drift
from tests.support import ROOT, run_python, suite_of

STORED = ROOT / "tests" / "stored"
SUITE = STORED / "suite-format-1"
INTERFERE = STORED / "interfere-format-1"


@pytest.mark.parametrize("kind", ["method", "problem"])
def test_interfere_results_in_format_1_keep_their_numbers(kind, tmp_path):
    expected = json.loads((INTERFERE / "pooled.json").read_text())[kind]
    expected = {
        k.replace("win_rate", "beats_hold"): v for k, v in expected.items() if "_ci_" not in k
    }
    dotime.Results.load(INTERFERE / f"{kind}.parquet").save(tmp_path / "again.parquet")
    for path in (INTERFERE / f"{kind}.parquet", tmp_path / "again.parquet"):
        pooled = dotime.Results.load(path).pooled
        assert {name: pooled[name] for name in expected} == pytest.approx(expected, nan_ok=True)


@pytest.mark.slow
def test_old_results_compare_but_never_across_baselines():
    now = dotime.evaluate(Drift(0.5), INTERFERE / "suite")
    board = dotime.compare(INTERFERE / "method.parquet", now)
    assert board["relative_rmse"].to_list() == [now.pooled["relative_rmse"]] * 2
    for other in (now, INTERFERE / "method.parquet"):
        with pytest.raises(dotime.UsageError, match="different baselines"):
            dotime.compare(INTERFERE / "problem.parquet", other)
    assert len(dotime.compare(INTERFERE / "problem.parquet", now, metric="mae")) == 2


@pytest.mark.slow
def test_old_results_compare_on_files_that_were_converted_again(tmp_path):
    files = dotime.export(INTERFERE / "suite", tmp_path / "files", to="interfere")
    old = dotime.Results.load(INTERFERE / "method.parquet")
    again = dotime.evaluate("AR1", dotime.convert(files, out=tmp_path / "suite", name="bench"))
    assert (again.run.suite, again.fingerprint != old.fingerprint) == (old.run.suite, True)
    assert len(dotime.compare(old, again)) == 2
    changed = json.loads((path := files / "Low" / "A.json").read_text())
    changed["causal_resp_states"][-1][2] += 1
    path.write_text(json.dumps(changed))
    other = dotime.convert(files, out=tmp_path / "other", name="bench")
    with pytest.raises(dotime.UsageError, match="different data"):
        dotime.compare(old, dotime.evaluate("AR1", other))


def test_results_with_no_scaled_error_compare_on_what_both_have():
    pair = STORED / "results-format-1.parquet", dotime.evaluate("Zero", STORED / "suite-format-1")
    assert dotime.compare(pair).columns[2] == dotime.compare(pair[::-1]).columns[2] == "rmse"
    with pytest.raises(dotime.UsageError, match="has no scaled_mae: an earlier release"):
        dotime.compare(pair, metric="scaled_mae")


@pytest.mark.parametrize("version", [1, 3])
def test_a_checkpoint_of_an_earlier_release_is_refused_and_kept(demo, tmp_path, version):
    (path := tmp_path / "run").write_text(text := f'{{"format": "dotime checkpoint {version}"}}\n')
    with pytest.raises(dotime.UsageError, match="another release of dotime"):
        dotime.evaluate("Mean", demo, checkpoint=path)
    assert path.read_text() == text


def test_results_in_format_2_still_open():
    results = dotime.Results.load(STORED / "results-format-2.parquet")
    expected = {
        "scaled_mae": 1.61177615,
        "pinball": 0.48653547,
        "coverage": 0.33333333,
        "obs_rmse": 1.13945055,
        "effect_rmse": 0.3320654,
        "n_failed": 1,
    }
    assert {name: results.pooled[name] for name in expected} == pytest.approx(expected)
    assert (results.run.levels, results.episodes["error"][1]) == (
        (0.1, 0.5, 0.9),
        "ValueError without the intervention: no fit",
    )
    assert results.by("horizon")["n"].sum() == results.pooled["n"]


@pytest.mark.parametrize("version", [1, 2])
def test_old_predictions_are_scored_again_on_todays_scale(version):
    path, suite = STORED / f"results-format-{version}.parquet", dotime.open_suite(SUITE)
    old, new = dotime.Results.load(path), dotime.score(path, suite)
    assert (old.run.scale, new.run.scale) == ([None, 1][version - 1], 3)
    assert (new.model, new.run.self_reported, new.run.whole_suite) == (old.model, False, True)
    # One of the two episodes is not known to share its noise, so its effects no longer count.
    assert (old.pooled["dir_n_valid_effect"], new.pooled["dir_n_valid_effect"]) == (6, 1)
    kept = {
        k: v for k, v in old.pooled.items() if not re.search("scaled|dir_.*effect|^dir_acc$", k)
    }
    assert {name: new.pooled[name] for name in kept} == pytest.approx(kept, nan_ok=True)
    mean = dotime.evaluate("Mean", suite, name="today")
    assert new.queries["scale"].equals(mean.queries["scale"])
    assert dotime.compare(new, mean).columns[2] == "scaled_mae"


@pytest.mark.parametrize("kind", ["method", "problem"])
def test_old_interfere_predictions_are_scored_again_against_todays_baseline(kind):
    suite = dotime.open_suite(INTERFERE / "suite")
    old = dotime.Results.load(INTERFERE / f"{kind}.parquet")
    new = dotime.score(old, suite)
    assert new.stages.equals(old.stages)
    assert new.pooled["rmse"] == old.pooled["rmse"]
    board = dotime.compare(new, dotime.evaluate("AR1", suite))
    assert board.columns[2] == "relative_rmse"


@pytest.mark.slow
def test_scoring_again_keeps_the_selection_the_queries_and_the_inputs(demo):
    def model(problem):
        return {0.1: [-1, -1], 0.5: [0, 1 / (problem.id % 7)], 0.9: [2, 2]}

    sql = "SELECT episode, n_vars - 1 AS var, unnest([40, 45]) AS step FROM episodes"
    asked = demo[10:90:2].with_queries(sql).with_inputs(history=3, graph=False)
    first = dotime.evaluate(model, asked, on_error="record", both_arms=True, seed=4)
    for suite in (demo, asked):
        again = dotime.score(first, suite)
        assert again.run == first.run
        assert again.queries.equals(first.queries)
    assert dotime.score(first, demo[:20]).episodes["episode"].to_list() == [10, 12, 14, 16, 18]


def test_results_are_not_scored_again_on_other_data(demo):
    results = dotime.evaluate("Mean", demo[:3])
    for suite, cause in (
        (demo[5:], "share no episode"),
        (suite_of([demo[0]]), "has no episode 2"),
        (suite_of([demo[0], demo[2], demo[1]]), "episode 1"),
    ):
        with pytest.raises(dotime.UsageError, match=cause):
            dotime.score(results, suite)


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", [STORED / "results-format-1.parquet", INTERFERE / "method.parquet"]
)
def test_a_damaged_file_with_no_checksum_never_ends_the_process(path, tmp_path):
    code = """
        import pathlib, sys
        import numpy as np, dotime
        content, copy = pathlib.Path(sys.argv[1]).read_bytes(), pathlib.Path(sys.argv[2])
        rng, n_refused = np.random.default_rng(0), 0
        for _ in range(150):
            damaged = bytearray(content)
            damaged[rng.integers(len(content))] ^= 1 << int(rng.integers(8))
            copy.write_bytes(damaged)
            try:
                repr(dotime.Results.load(copy))
            except dotime.DataError as error:
                n_refused += str(error).startswith(str(copy))
        print(n_refused)
    """
    assert int(run_python(code, path, tmp_path / "damaged.parquet")) > 30


@pytest.mark.parametrize(("version", "scale"), [(3, 2), (4, 3)])
def test_results_in_formats_3_and_4_still_open(version, scale):
    results = dotime.Results.load(STORED / f"results-format-{version}.parquet")
    expected = json.loads((STORED / f"results-format-{version}.json").read_text())
    assert {name: results.pooled[name] for name in expected} == pytest.approx(expected)
    run = results.run
    assert (run.scale, run.history, run.graph, run.observed_future) == (scale, 3, False, False)
    today = dotime.evaluate("Mean", SUITE)
    for column in ("scale", "history_mean", "unit", "run_digest"):
        assert results.queries[column].equals(today.queries[column])
    assert len(dotime.compare(results, today)) == 2


def test_a_files_columns_are_told_apart_by_name(demo, tmp_path):
    results = dotime.evaluate("Mean", demo[:5])
    queries = results._queries.with_columns(added=1.0).select(pl.all().exclude("query"), "query")
    episodes = results._episodes.select("episode", "unit", pl.exclude("episode", "unit"), also=2)
    dotime.Results(results.run, queries, episodes).save(tmp_path / "r.parquet")
    loaded = dotime.Results.load(tmp_path / "r.parquet")
    assert loaded._queries.equals(queries)
    assert loaded._episodes.equals(episodes)
