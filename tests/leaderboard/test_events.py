"""Scores that rest on a few events have no interval."""

import numpy as np
import pytest
from polars import col

import dotime
from tests.leaderboard.trials import scored, trial

N = 100
ENDS = ["ci_low", "ci_high", "difference_ci_low", "difference_ci_high"]


def with_answers(answers, **options):
    outcome = np.random.default_rng(0).integers(2, size=(len(answers), 6)).astype(float)
    outcome[:, -1] = answers
    options.setdefault("episodes", {"unit": np.arange(len(answers))})
    return trial(outcome, 1.0, **options)


def first(count, size=N):
    return 1.0 * (np.arange(size) < count)


def has_interval(results):
    return not np.isnan(results.pooled[f"{results.default_metric}_ci_low"])


@pytest.mark.slow
@pytest.mark.parametrize("coding", [(0, 1), (1, 0), (1, 2), (0, 0.001)], ids=str)
@pytest.mark.parametrize("n_events", [0, 14, 15])
def test_an_interval_needs_15_events(n_events, coding):
    usual, rare = coding
    suite = with_answers(usual + (rare - usual) * first(n_events))
    runs = {str(p): scored(suite, np.full(N, usual + (rare - usual) * p)) for p in (0.1, 0.7)}
    board, is_enough = dotime.compare(runs), n_events == 15
    assert [has_interval(results) for results in runs.values()] == [is_enough] * 2
    assert board[ENDS].count().row(0) == (2 * is_enough,) * 4
    assert ("no intervals: fewer than 15" in str(runs["0.1"])) != is_enough
    assert ("under 15 events" in dotime.format_table(board)) != is_enough


@pytest.mark.slow
def test_an_interval_is_twice_as_wide_at_the_limit_and_usual_from_25_events():
    def widening(n_events):
        """Each width over the textbook's, which comes from the standard error of the risk."""
        suite = with_answers(first(n_events))
        runs = [scored(suite, np.full(N, risk), name=str(risk)) for risk in (0.2, 0)]
        low, high = (runs[0].pooled[f"mae_ci_{end}"] for end in ("low", "high"))
        pair = dotime.compare(runs, metric="scaled_mae", pairwise=True).row(0, named=True)
        difference = pair["difference_ci_high"] - pair["difference_ci_low"]
        risk, scale = n_events / N, runs[0].queries["scale"][0]
        usual = 2 * 1.96 * np.sqrt(risk * (1 - risk) / N)
        return [(high - low) / (0.6 * usual), difference * scale / (0.4 * usual)]

    assert widening(15) == pytest.approx([2, 2], rel=0.2)
    assert widening(25) == pytest.approx([1, 1], rel=0.2)


def test_the_events_of_one_unit_count_once():
    suite = with_answers(first(30), episodes={"unit": np.arange(N) // 3})
    assert not has_interval(scored(suite, np.full(N, 0.3)))


def test_a_model_that_seldom_misses_has_an_interval_only_beside_one_that_does():
    suite, foreseen = with_answers(first(50)), first(48)
    models = {"sure": foreseen, "careful": 0.1 + 0.8 * foreseen, "blind": np.full(N, 0.5)}
    runs = {name: scored(suite, own) for name, own in models.items()}
    assert dotime.compare(runs).drop_nulls("ci_low")["model"].to_list() == ["blind"]
    pairs = dotime.compare(runs, pairwise=True).drop_nulls("difference_ci_low")
    assert pairs["versus"].to_list() == ["blind", "blind"]


@pytest.mark.slow
def test_each_cell_and_each_suite_needs_its_own_events():
    suite = with_answers(np.concatenate([first(20), 3 * first(4)]))
    cells = scored(suite, np.full(2 * N, 0.2)).by(col("episode") >= N)
    assert cells["scaled_rmse_ci_low"].is_null().to_list() == [False, True]
    board = dotime.compare(dotime.evaluate("Zero", half) for half in (suite[:N], suite[N:]))
    assert board["ci_low"].to_list() == [None]


@pytest.mark.slow
def test_a_common_event_does_not_vouch_for_a_rare_one():
    def results(n_rare):
        x = np.random.default_rng(0).normal(size=(N, 6, 3))
        x[:, -1, 1:] = np.column_stack([first(40), first(n_rare)])
        driven = np.zeros(x.shape, bool)
        driven[:, -1, 0] = True
        return dotime.evaluate("Zero", dotime.from_arrays(x_int=x, driven=driven, targets=[1, 2]))

    assert [has_interval(results(n_rare)) for n_rare in (2, 20)] == [False, True]


def test_the_published_protocol_keeps_the_papers_intervals():
    suite = with_answers(first(3))
    runs = [dotime.evaluate(name, suite, protocol="published") for name in ("Zero", "Mean")]
    assert has_interval(runs[0])
    assert dotime.compare(runs)["ci_low"].count() == 2
