from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import dotime

RNG = np.random.default_rng


def trial(outcomes, onset, dose=1.0, **more):
    """One arm. Variable 0 is a dose that is constant from the onset on."""
    x = np.dstack([np.zeros(outcomes.shape[:2]), outcomes])
    driven = np.zeros(x.shape, bool)
    x[:, onset:, 0], driven[:, onset:, 0] = np.reshape(dose, (-1, 1)), True
    return dotime.from_arrays(x_int=x, driven=driven, **more)


def events(shape, risk=0.2, seed=0):
    return (RNG(seed).random(shape) < risk).astype(float)


def queries_of(suite):
    return dotime.evaluate("Zero", suite).queries


@pytest.mark.slow
@pytest.mark.parametrize(("risk", "is_count"), [(0.02, False), (0.2, True)])
def test_the_true_risk_wins(risk, is_count):
    rng = RNG(0)
    dose, mean = rng.integers(2, size=20_000), np.full((20_000, 8), risk)
    mean[:, -1] *= 1 + 2 * dose
    drawn = rng.poisson(mean) if is_count else rng.random(mean.shape) < mean
    suite, table = trial(drawn.astype(float), 6, dose), pl.DataFrame({"episode": range(20_000)})
    board = dotime.compare(
        dotime.score(table.with_columns(prediction=factor * mean[:, -1]), suite, name=f"x{factor}")
        for factor in (0, 0.5, 1, 2)
    )
    assert (board.columns[2], board["model"][0]) == ("scaled_rmse", "x1")
    assert (board["difference_ci_low"][1:] > 0).all()
    assert "scaled_rmse" in dotime.format_table(board)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1e-200, 1, 1e200])
def test_the_scale_is_the_spread_of_the_known_cells_from_the_onset_on(factor, monkeypatch):
    monkeypatch.setattr("dotime.store.reader.CHUNK_EPISODES", 7)
    counts = RNG(0).poisson(0.3, (40, 9)).astype(float)
    counts[:, 6][::3], counts[0] = np.nan, 1000
    suite = trial(counts * factor, 5, episodes={"diverged": np.arange(40) == 0})
    scale = np.nanstd(counts[1:, 5:])
    results = dotime.evaluate(lambda _: 30 * factor, suite)
    assert (results.queries["scale"] / factor).to_list() == pytest.approx([scale] * 39)
    errors = (30 - counts[1:, -1]) / scale  # far enough out for a tail to show
    assert results.pooled["scaled_rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert queries_of(suite[3:5])["scale"].equals(results.queries["scale"][2:4])


@pytest.mark.parametrize(
    ("cells", "is_sparse"),
    [
        ([[1, 2], [2, 2]], True),
        ([[1, 1], [2, 2]], True),
        ([[0, 0], [1, 2]], True),
        ([[0, 3], [1, 2]], False),
        ([[1, 2], [2, 3]], False),
        ([[1, 1], [2, 2], [3, 3]], False),
        ([[0, 0], [0, 0]], False),
        ([[1, 2]], False),
    ],
)
def test_which_variables_are_sparse(cells, is_sparse):
    outcomes = np.hstack([RNG(0).normal(size=(len(cells), 5)), cells])
    results = dotime.evaluate("Zero", trial(outcomes, 5))
    assert results.queries["sparse"].to_list() == [is_sparse] * len(cells)
    assert results.default_metric == ("scaled_rmse" if is_sparse else "scaled_mae")


def test_zeros_without_the_treatment_do_not_make_a_variable_sparse():
    x_obs, driven = np.zeros((10, 8, 2)), np.zeros((10, 8, 2), bool)
    x_int = x_obs.copy()
    x_int[:3, 5:], driven[:3, 5:, 0] = RNG(0).uniform(1, 2, (3, 3, 2)), True
    assert not queries_of(dotime.from_arrays(x_obs, x_int, driven=driven))["sparse"].any()


@pytest.mark.slow
def test_the_default_metric_follows_the_variables_that_are_scored(tmp_path):
    outcomes = np.dstack([events((60, 9)), RNG(1).normal(size=(60, 9))])
    suite = trial(outcomes, 6, var_names=["dose", "stroke", "pressure"])
    dotime.evaluate("Mean", suite, both_arms=True).save(tmp_path / "r.parquet")
    results = dotime.Results.load(tmp_path / "r.parquet")
    assert results.headline[0] == "scaled_rmse"
    assert not {"scaled_mae", "mae"} & set(results.headline)
    assert "are sparse (they have two values, or are mostly 0): stroke\n" in repr(results)
    by_var = results.by("var", "sparse")
    assert by_var["sparse"].to_list() == [True, False]
    assert (by_var["scaled_rmse_ci_low"] < by_var["scaled_rmse"]).all()
    dense = suite.with_queries("SELECT episode, 2 AS var, 8 AS step FROM episodes")
    alone = dotime.evaluate("Mean", dense)
    assert (alone.default_metric, "sparse" in repr(alone)) == ("scaled_mae", False)
    assert alone.pooled["scaled_rmse"] == pytest.approx(by_var["scaled_rmse"][1])
    assert dotime.evaluate("Mean", suite, protocol="published").default_metric == "rmse"


def test_an_event_that_is_recorded_only_at_the_end():
    died = np.full((50, 8), np.nan)
    died[:, -1] = events(50)
    results = dotime.evaluate(lambda _: died[:, -1].mean(), trial(died, 5))
    assert (results.default_metric, results.pooled["scaled_rmse"]) == (
        "scaled_rmse",
        pytest.approx(1),
    )
    beside = dotime.evaluate("Mean", trial(np.dstack([died, RNG(1).normal(size=(50, 8))]), 5))
    assert (beside.default_metric, beside.pooled["n_queries_without_history"]) == ("scaled_mae", 50)


@pytest.mark.slow
def test_a_forecast_of_events_has_one_scale_whatever_is_asked():
    x = events((20, 10, 1))
    suite = dotime.from_arrays(x)
    for step in (3, 9):
        asked = suite.with_queries(f"SELECT episode, 0 AS var, {step} AS step FROM episodes")
        assert queries_of(asked)["scale"].to_list() == pytest.approx([x.std()] * 20)


@pytest.mark.slow
def test_each_suite_of_a_table_keeps_its_own_metric():
    sparse = trial(events((60, 9)), 6, name="events")
    dense = trial(RNG(1).normal(size=(60, 9)), 6, name="levels")
    runs = {(m, s): dotime.evaluate(m, s) for m in ("AR1", "Mean") for s in (dense, sparse)}
    row = dotime.compare(runs.values()).row(-1, named=True)
    ratios = [
        runs["AR1", suite].pooled[name] / runs["Mean", suite].pooled[name]
        for suite, name in ((dense, "scaled_mae"), (sparse, "scaled_rmse"))
    ]
    assert row["metric"] == "scaled_mae; scaled_rmse on events"
    assert row["skill"] == pytest.approx(1 - np.sqrt(np.prod(ratios)))


def test_results_from_before_the_rule_are_told_the_remedy():
    suite = trial(events((60, 9)), 6)
    new, made = dotime.evaluate("Mean", suite), dotime.evaluate("AR1", suite)
    run = replace(made.run, scale=2, default_metric="scaled_mae")
    old = replace(made, run=run, _queries=made._queries.with_columns(scale=0.3, sparse=False))
    for metric in (None, "scaled_rmse"):
        with pytest.raises(dotime.UsageError, match=r"dotime\.score\(results, suite\)"):
            dotime.compare(old, new, metric=metric)
    assert dotime.compare(dotime.score(old, suite), new).columns[2] == "scaled_rmse"
