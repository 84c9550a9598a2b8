"""Results compare if their values are the same, whatever bytes their suites were written in."""

import hashlib
import json
import shutil
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from polars import col

import dotime
from tests.support import ROOT

STORED = ROOT / "tests" / "stored"


def rewritten(path, folder):
    """A copy in other bytes, as another version of pyarrow would write."""
    shutil.copytree(path, folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    for entry in manifest["shards"]:
        shard = folder / entry["file"]
        pq.write_table(pq.read_table(shard), shard, compression="gzip")
        entry.update(md5=hashlib.md5(shard.read_bytes()).hexdigest(), n_bytes=shard.stat().st_size)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return dotime.open_suite(folder)


def walks(name="walks", changed=None, **options):
    x = np.random.default_rng(0).normal(size=(12, 10, 3)).cumsum(axis=1)
    x[:, 6:, 0] = 1
    if changed:
        x[7][changed] += 1
    driven = np.zeros(x.shape, bool)
    driven[:, 6:, 0] = True
    options.setdefault("targets", [1])
    return dotime.from_arrays(x_int=x, driven=driven, name=name, **options)


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    suite = walks()
    return suite, rewritten(suite.path, tmp_path_factory.mktemp("copies") / "walks")


@pytest.mark.parametrize("cuts", [[slice(None)], [slice(6), slice(6, None)]], ids=["all", "halves"])
def test_other_bytes_give_the_same_table(copies, cuts):
    def runs(model, suite):
        return [dotime.evaluate(model, suite[cut]) for cut in cuts]

    one, other = copies
    first, second = runs("AR1", one), runs("Mean", other)
    assert first[0].fingerprint != second[0].fingerprint
    assert dotime.compare(first, second).equals(dotime.compare(first, runs("Mean", one)))


def test_other_bytes_with_other_inputs_and_another_order_of_queries(copies):
    one, other = copies
    cells = one.query("SELECT episode, step, var FROM queries ORDER BY step DESC")
    limited = other.with_queries(cells).with_inputs(history=2)
    board = dotime.compare(dotime.evaluate("AR1", one), dotime.evaluate("Mean", limited))
    assert (len(board), board.columns[2]) == (2, "scaled_mae")


def test_the_same_data_under_two_names(copies):
    suites = copies[0], walks("renamed", episodes={"site": "north"})
    runs = [dotime.evaluate(model, suite) for model in ("AR1", "Mean") for suite in suites]
    assert dotime.compare(runs[0], runs[3]).equals(dotime.compare(runs[0], runs[2]))
    assert dotime.compare(runs).columns[-2:] == ["walks", "renamed"]
    with pytest.raises(dotime.UsageError, match="has no results on"):
        dotime.compare(runs[0], dotime.evaluate("Mean", walks("changed", changed=(2, 1))))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"changed": (8, 2)}, "data in walks@.*the runs of episode 7"),
        ({"changed": (2, 1)}, "data in walks@.*the histories of episode 7"),
        ({"targets": [2]}, "queries of walks"),
        ({"episodes": {"unit": np.arange(12) // 2}}, "(units|data)"),
    ],
)
def test_other_values_are_refused_with_the_cause(copies, options, cause):
    with pytest.raises(dotime.UsageError, match=f"different {cause}"):
        dotime.compare(dotime.evaluate("AR1", copies[0]), dotime.evaluate("Mean", walks(**options)))


def test_older_results_compare_in_other_bytes_while_their_scales_hold(tmp_path):
    old = dotime.Results.load(STORED / "results-format-3.parquet")
    today = dotime.evaluate("Zero", rewritten(STORED / "suite-format-1", tmp_path / "suite"))
    assert old.fingerprint != today.fingerprint
    board = dotime.compare(old, today).filter(model=old.model)
    assert board["scaled_mae"].item() == pytest.approx(old.pooled["scaled_mae"])

    def changed(**columns):
        return replace(old, _queries=old._queries.with_columns(**columns))

    rescaled = changed(scale=col("scale") * 1.01)
    with pytest.raises(dotime.UsageError, match="scaled errors differently"):
        dotime.compare(rescaled, today)
    assert len(dotime.compare(rescaled, today, metric="mae")) == 2
    assert len(dotime.compare(changed(scale=col("scale") * (1 + 1e-12)), today)) == 2
    with pytest.raises(dotime.UsageError, match="the answers of episode 0"):
        dotime.compare(changed(y_true=col("y_true") + 1), today, metric="mae")
