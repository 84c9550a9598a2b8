import polars as pl
import pytest

import dotime


def offset(demo, by, name):
    """Predictions that are wrong by up to `by`, in 200 steps."""
    wrong = pl.col("y_true") + (pl.col("episode") + 1) / 200 * by
    return dotime.score(demo.scan("queries").select("episode", prediction=wrong), demo, name=name)


@pytest.mark.slow
def test_paired_intervals_separate_models_whose_own_intervals_overlap(demo):
    far, near, twin = (offset(demo, *one) for one in ((0.101, "far"), (0.1, "near"), (0.1, "twin")))
    board = dotime.compare(far, near, twin)
    assert board.select("rank", "model", "win_rate").rows() == [
        (1, "near", 0.75),
        (1, "twin", 0.75),
        (3, "far", 0),
    ]
    best, _, worst = board.iter_rows(named=True)
    assert worst["ci_low"] < best["ci_high"]
    assert worst["difference"] == pytest.approx(0.01 * best["scaled_mae"])
    assert worst["difference_ci_low"] == pytest.approx(0.01 * best["ci_low"], rel=0.03)
    pairs = dotime.compare([far, near, twin], metric="mae", pairwise=True)
    assert pairs.select("model", "versus", "win_rate").rows() == [
        ("near", "twin", 0.5),
        ("near", "far", 1),
        ("twin", "far", 1),
    ]
    assert pairs["difference"][1] == pytest.approx(-0.0005025)


def test_accuracy_ranks_highest_first(demo):
    board = dotime.compare(
        dotime.evaluate("Zero", demo), offset(demo, 0, "oracle"), metric="dir_acc_level"
    )
    assert board.select("model", "dir_acc_level").rows() == [("oracle", 1), ("Zero", 0)]


@pytest.mark.slow
def test_results_of_different_runs_are_refused(demo, tmp_path):
    base = dotime.evaluate("Mean", demo[:9])
    for cause, other in (
        ("data", dotime.evaluate("Mean", demo[1:10].save(tmp_path / "s"))),
        ("selections", dotime.evaluate("Mean", demo[1:10])),
        ("settings", dotime.evaluate("Mean", demo[:9], protocol="published")),
    ):
        with pytest.raises(dotime.UsageError, match=f"different {cause}"):
            dotime.compare(base, other)
    assert dotime.compare(base, dotime.evaluate("Mean", demo[8::-1]))["model"].to_list() == [
        "Mean #1",
        "Mean #2",
    ]


def test_a_metric_that_cannot_rank_is_not_called_unknown():
    runs = [dotime.evaluate(model, "demo") for model in ("Mean", "AR1")]
    with pytest.raises(dotime.NotFoundError, match="r2 cannot rank models; choose from scaled_mae"):
        dotime.compare(runs, metric="r2")
