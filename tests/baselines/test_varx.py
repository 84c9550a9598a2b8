"""VARX against simulated linear systems, whose expected response is known."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import dotime
from dotime import InterventionSpec
from dotime.baselines import get
from tests.baselines.problems import NOTHING, problem_of
from tests.support import ROOT, SHARED, needs_shared

ONSET = 3000
LAGGED = np.array([[0.5, 0, 0], [0.4, 0.7, 0], [0, -0.5, 0.6]])
FUTURE = [(ONSET + step, var) for step in range(20) for var in range(3)]
WINDOW = [*range(ONSET, ONSET + 8)]
predict = get("VARX").predict


def simulate(rng, length=ONSET):
    rows = rng.normal(size=(length, 3)) * 0.3
    for step in range(1, length):
        rows[step] += LAGGED @ rows[step - 1]
    return rows


HISTORY = simulate(np.random.default_rng(0))


def expected_under(spec, state=HISTORY[-1]):
    rows = []
    for step in range(ONSET, ONSET + 20):
        state = LAGGED @ state
        for var, dose in zip(spec.targets, np.resize(spec(step), len(spec.targets)), strict=True):
            if not np.isnan(dose):
                state[var] = dose + state[var] * (spec.intervention_type == "soft")
        rows.append(state)
    return np.ravel(rows)


@pytest.mark.parametrize("edges", [None, [[0, 1, 1], [1, 2, 1]]])
@pytest.mark.parametrize(
    "spec",
    [
        NOTHING,
        InterventionSpec([0], WINDOW, "hard", 1.0),
        InterventionSpec([0], WINDOW, "soft", 0.5),
        InterventionSpec([1], WINDOW[::3], "time_varying", np.array([1.0, -1, 2])),
        InterventionSpec([1, 0], WINDOW[:3], "time_varying", [[1, np.nan], [np.nan, -1], [0, 1]]),
    ],
    ids=repr,
)
def test_it_follows_the_intervention(spec, edges):
    answer = predict(problem_of(HISTORY, spec, FUTURE, edges=edges))
    assert answer[0.5] == pytest.approx(expected_under(spec), abs=0.15)


def test_a_cell_that_is_given_is_exact():
    dose = InterventionSpec([0], WINDOW, "hard", 0.7)
    answer = predict(problem_of(HISTORY, dose, [(ONSET + 2, 0), (5, 1)]))
    assert all(values.tolist() == [0.7, HISTORY[5, 1]] for values in answer.values())


def test_units_do_not_matter():
    dose = InterventionSpec([0], WINDOW, "soft", 1.0)
    answer = predict(problem_of(HISTORY, dose, FUTURE))
    other = predict(problem_of(HISTORY * 1e-6 + 5, replace(dose, values=1e-6), FUTURE))
    assert (other[0.9] - 5) * 1e6 == pytest.approx(answer[0.9], abs=1e-5)


def test_the_observational_future_is_not_used():
    problem = problem_of(HISTORY, queries=FUTURE)
    shown = problem_of(HISTORY, queries=FUTURE, future=HISTORY[:20] + 9, drivers=[])
    np.testing.assert_equal(predict(shown), predict(problem))


@pytest.mark.slow
def test_the_interval_covers_four_in_five():
    rng, inside = np.random.default_rng(1), []
    for _ in range(150):
        rows = simulate(rng, 80)
        steps, variables = np.array(queries := [(60, 0), (65, 1), (79, 2)]).T
        answer, truth = predict(problem_of(rows[:60], queries=queries)), rows[steps, variables]
        inside.append((answer[0.1] <= truth) & (truth <= answer[0.9]))
    assert np.mean(inside) == pytest.approx(0.8, abs=0.05)


def same_step_answer(edges, hidden=()):
    """The response of x2 = 2 x0 to setting x0 to 1."""
    cause, other = np.random.default_rng(2).normal(size=(2, 200))
    cause[-1] = 0  # so that nothing carries over
    history = np.column_stack([cause, other, 2 * cause])
    problem = problem_of(history, InterventionSpec([0], [200], "hard", 1), [(200, 2)], edges=edges)
    problem.obs_mask[:, hidden], problem.x_obs[:200, hidden] = False, 0
    return predict(problem)[0.5].item()


@pytest.mark.parametrize(
    ("edges", "hidden", "response"),
    [
        (None, [], 2),
        ([[0, 2, 0]], [], 2),
        ([[0, 1, 0], [1, 1, 1], [1, 2, 0]], [1], 2),  # through a hidden variable
        ([[0, 3, 0], [3, 2, 0]], [], 2),  # through one with no column
        ([[1, 0, 0], [1, 2, 0]], [1], 0),  # only confounded
        ([[0, 2, 1]], [], 0),
        ([[0, 2, 0], [2, 0, 0]], [], 0),  # a cycle acts a step later
    ],
)
def test_the_graph_says_what_acts_within_a_step(edges, hidden, response):
    assert same_step_answer(edges, hidden) == pytest.approx(response, abs=0.35)


def test_a_longer_lag_in_the_graph():
    cause = np.random.default_rng(3).normal(size=203)
    dose, queries = InterventionSpec([0], [200], "hard", 4), [(step, 1) for step in range(200, 204)]
    problem = problem_of(np.column_stack([cause[3:], cause[:-3]]), dose, queries, edges=[[0, 1, 3]])
    assert predict(problem)[0.5] == pytest.approx([*cause[-3:], 4], abs=0.1)


def test_a_drivers_future_is_used():
    driver = np.random.default_rng(4).normal(size=120)
    future = np.column_stack([driver[100:], np.full(20, np.nan)])
    history, queries = driver[:100, None] * [1, -3], [(step, 1) for step in range(100, 120)]
    answer = predict(problem_of(history, queries=queries, future=future))
    assert answer[0.5] == pytest.approx(-3 * driver[100:], abs=0.01)


def test_a_dose_in_the_last_row_of_the_history_acts_on_the_first_step():
    dose = InterventionSpec([0], [ONSET - 1, *WINDOW], "hard", 2.0)
    answer = predict(problem_of(HISTORY, dose, FUTURE, edges=[[0, 1, 1], [1, 2, 1]]))
    start = np.array([2, *HISTORY[-1, 1:]])
    assert answer[0.5] == pytest.approx(expected_under(dose, start), abs=0.2)


def test_decay_follows_the_clock():
    rng = np.random.default_rng(5)
    gaps, values = [*rng.exponential(size=2000), 0.01, 2, 50], [0.0]
    for kept in np.exp(-0.3 * np.array(gaps[1:2000])):
        values.append(kept * values[-1] + np.sqrt(1 - kept**2) * rng.normal())
    gaps[1999], values[-1] = 100, 3
    future, queries = np.full((3, 1), np.nan), [(step, 0) for step in range(2000, 2003)]
    history = np.array(values)[:, None]
    answer = predict(problem_of(history, queries=queries, future=future, times=np.cumsum(gaps)))
    kept = np.exp(-0.3 * np.cumsum(gaps[2000:]))
    assert answer[0.5] == pytest.approx(3 * kept, abs=0.2)
    assert answer[0.9] - answer[0.5] == pytest.approx(1.28 * np.sqrt(1 - kept**2), rel=0.1)


def test_an_explosive_fit_is_damped():
    history, future = 1.5 ** np.arange(30.0)[:, None], np.full((2000, 1), np.nan)
    answer = predict(problem_of(history, queries=[(2029, 0)], future=future))
    assert 0 < answer[0.5] < 2000 * history[-1]


def test_a_smooth_curve_that_no_line_fits_gets_a_wide_interval():
    wave, queries = np.sin(np.arange(1020) / 50)[:, None], [(1019, 0)]
    answer = predict(problem_of(wave[:1000], queries=queries))
    assert answer[0.1] < wave[-1] < answer[0.9]


@needs_shared
@pytest.mark.slow
def test_the_ceiling_in_the_docs_is_the_true_systems_score():
    forecasts = pl.read_parquet(SHARED / "oracle-continuous.parquet")
    suite = dotime.open_suite(SHARED / "released" / "dot-Continuous-v1-1.0.0")
    pooled = dotime.score(forecasts, suite.take(forecasts["episode"].to_list())).pooled
    figures = " | ".join(f"{pooled[name]:.3f}" for name in ("scaled_mae", "mae", "dir_acc_effect"))
    assert f"| the true system | {figures} |" in (ROOT / "docs/reference/baselines.md").read_text()
