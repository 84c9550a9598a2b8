"""How certain a table says that it is, and what it says was compared."""

import numpy as np
import polars as pl
import pytest
from polars import col

import dotime
from tests.leaderboard.trials import scored, trial
from tests.support import ROOT

ENDS = ["ci_low", "ci_high", "difference_ci_low", "difference_ci_high"]


def off_by(suite, errors, **options):
    truths = suite.query("SELECT episode, y_true FROM queries ORDER BY episode")
    table = truths.select("episode", prediction=col("y_true") + pl.lit(errors))
    return dotime.score(table, suite, **options)


def noisy(suite, name, seed, size=0.3):
    noise = np.random.default_rng([seed, *name.encode()]).normal(size=len(suite))
    return off_by(suite, size * noise, name=name, seed=seed)


def width(board, model, prefix=""):
    row = board.filter(model=model).row(0, named=True)
    return row[f"{prefix}ci_high"] - row[f"{prefix}ci_low"]


def walks(seed=0, n=40, units=None, noise=0.0, shift=0.0, **more):
    """Random walks, treated from step 15. `noise` is of measurement, and in the history alone."""
    x = np.random.default_rng(seed).normal(size=(n, 20, 2)).cumsum(axis=1) + shift
    x[:, :15] += noise * np.random.default_rng(99).normal(size=(n, 15, 2))
    driven = np.zeros(x.shape, bool)
    driven[:, 15:, 0] = True
    episodes = {"unit": [f"u{n}" for n in range(n)] if units is None else units, "planned": True}
    return dotime.from_arrays(x_int=x, driven=driven, episodes=episodes, **more)


@pytest.mark.parametrize("protocol", ["default", "published"])
def test_a_models_interval_is_the_one_that_its_results_have(demo, protocol):
    options = {"protocol": protocol} if protocol == "published" else {}
    runs = [dotime.evaluate(name, demo, **options) for name in ("AR1", "Mean")]
    board, metric = dotime.compare(runs), runs[0].default_metric
    expected = [runs[0].pooled[f"{metric}_{end}"] for end in ENDS[:2]]
    assert board.filter(model="AR1")[ENDS[:2]].row(0) == pytest.approx(expected)


@pytest.mark.slow
def test_the_critical_value_of_differences_grows_with_the_table(demo):
    runs = [noisy(demo, f"m{number}", 0) for number in range(8)]
    errors = {
        run.model: abs(
            run.queries.select((col("prediction") - col("y_true")) / col("scale"))
            .to_series()
            .to_numpy()
        )
        for run in runs
    }

    def critical_values(runs):
        found = []
        for pair in dotime.compare(runs, pairwise=True).iter_rows(named=True):
            error = (errors[pair["model"]] - errors[pair["versus"]]).std() / 200**0.5
            assert pair["difference_ci_low"] + pair["difference_ci_high"] == pytest.approx(
                2 * pair["difference"]
            )
            found.append((pair["difference_ci_high"] - pair["difference"]) / error)
        return found

    assert critical_values(runs[:2]) == [pytest.approx(1.97, abs=0.2)]
    many = critical_values(runs)
    assert many == pytest.approx([3.03] * 28, rel=0.2)  # Tukey's, for eight means
    assert np.mean(many) == pytest.approx(3.03, abs=0.2)


@pytest.mark.slow
def test_a_near_copy_of_one_model_does_not_hide_a_difference():
    rng = np.random.default_rng(0)
    dose, outcome = 1.5 * rng.normal(size=3000), rng.normal(size=(3000, 12))
    outcome[:, -1] += dose
    suite = trial(outcome, dose, episodes={"table": np.arange(3000) // 60})
    models = {"right": dose, "blind": 0 * dose, "near copy": 3.0 * (np.arange(3000) % 60 < 3)}
    board = dotime.compare({name: scored(suite, own) for name, own in models.items()}, by="table")
    assert (board.filter(model="blind")["difference_ci_low"] > 0).mean() > 0.9


@pytest.mark.slow
def test_the_spread_of_seeds_is_in_the_intervals(demo):
    def seeds(name, sizes):
        return [off_by(demo, size, name=name, seed=seed) for seed, size in enumerate(sizes)]

    lucky = dotime.compare(seeds("a", [0.1, 0.2, 0.3]), seeds("b", [0.15, 0.25, 0.35]))
    steady = dotime.compare(seeds("a", [0.199, 0.2, 0.201]), seeds("b", [0.249, 0.25, 0.251]))
    assert lucky["difference"][1] == pytest.approx(steady["difference"][1], rel=0.01)
    assert lucky["difference_ci_low"][1] < 0 < steady["difference_ci_low"][1]
    welch = 2.776 * lucky["seed_std"][0] * (2 / 3) ** 0.5
    assert width(lucky, "b", "difference_") / 2 == pytest.approx(welch, rel=0.15)
    assert width(lucky, "a") > 4 * width(steady, "a")


@pytest.mark.slow
def test_seeds_that_gave_the_same_predictions_all_count(demo):
    runs = [off_by(demo, size, name="m", seed=seed) for seed, size in enumerate([0.1, 1, 1, 1, 1])]
    scores = [run.pooled["scaled_mae"] for run in runs]
    assert dotime.compare(runs).select("scaled_mae", "n_seeds", "seed_std").rows() == [
        pytest.approx((np.mean(scores), 5, np.std(scores, ddof=1)))
    ]
    board = dotime.compare({"once": runs[:2], "mostly": runs}, pairwise=True)
    assert board["versus_same_as"][0] is None
    assert board["win_rate"][0] == pytest.approx(0.65)


def test_a_model_that_ignores_its_seed_scores_as_with_one(demo):
    runs = [dotime.evaluate("AR1", demo, seed=seed) for seed in range(3)]
    once, thrice = dotime.compare({"once": runs[0], "thrice": runs}).iter_rows(named=True)
    assert (thrice["n_seeds"], thrice["seed_std"], thrice["same_as"]) == (3, 0, "once")
    assert [thrice[end] for end in ENDS] == pytest.approx([once[end] for end in ENDS])


@pytest.mark.slow
def test_unnamed_models_are_never_averaged(demo):
    def runs(suite):
        return [dotime.evaluate(lambda _, n=seed: [n], suite, seed=seed) for seed in (0, 1)]

    assert sorted(dotime.compare(runs(demo))["model"]) == ["<lambda> #1", "<lambda> #2"]
    with pytest.raises(dotime.UsageError, match="called <lambda>; give each model its own name"):
        dotime.compare(runs(demo[:9]), runs(demo[9:20]))


def skill_width(*suites):
    return width(dotime.compare(dotime.evaluate("AR1", suite) for suite in suites), "AR1")


@pytest.mark.slow
@pytest.mark.parametrize("shared", ["runs", "units"])
def test_copies_of_a_suite_are_no_more_certain_than_it_is(shared):
    if shared == "runs":  # under other names, and with other noise in their histories
        names = [[f"{copy}-{unit}" for unit in range(40)] for copy in range(4)]
        copies = [walks(units=names[n], noise=n / 100, name=f"s{n}") for n in range(4)]
    else:  # in two suites of the same patients, no run is the same
        copies = [walks(shift=n, name=f"s{n}") for n in range(4)]
    assert skill_width(*copies) == pytest.approx(skill_width(*copies[:2]), rel=0.1)


@pytest.mark.slow
def test_names_do_not_chain_units_that_runs_pair_otherwise():
    shifted = [f"u{(n + 1) % 40}" for n in range(40)]
    alike, renamed = (walks(units=units, noise=0.1, name="b") for units in (None, shifted))
    first = walks(name="a")
    assert skill_width(first, renamed) == pytest.approx(skill_width(first, alike), rel=0.1)


@pytest.mark.slow
def test_no_interval_under_five_units_or_for_a_raw_error(demo):
    def board(*suites, **options):
        runs = (dotime.evaluate(name, suite) for name in ("Mean", "AR1") for suite in suites)
        return dotime.compare(runs, **options)

    for without in (board(demo[:4]), board(demo[:4], demo[4:]), board(demo, metric="rmse")):
        assert without[ENDS].rows() == [(None,) * 4] * 2
    assert "under 5 units" in dotime.format_table(board(demo[:4]))
    five = board(demo[:5])
    assert five["n_units"].to_list() == [5, 5]
    assert five[ENDS].null_count().row(0) == (0,) * 4


@pytest.mark.slow
def test_scores_that_differ_by_rounding_tie(demo):
    narrow = float(np.float32(0.3))
    for errors in ((0.3, 0.1 + 0.2, narrow), (0.0, 1e-15, -1e-16)):
        board = dotime.compare({str(error): off_by(demo, error) for error in errors})
        assert set(board.select("rank", "win_rate", "difference").rows()) == {(1, 0.5, 0)}
        assert board["difference_ci_low"].max() <= 0 <= board["difference_ci_high"].min()
    assert dotime.compare({"a": off_by(demo, 0.3), "b": off_by(demo, 0.30001)})["rank"][1] == 2


@pytest.mark.slow
def test_predictions_that_are_anothers_are_marked(demo):
    first, second = demo[:20], demo[20:50]

    def copies_on_the_first(problem):
        mean = problem.history[:, problem.query_target].mean(axis=0, dtype=float)
        return mean if problem.id < 20 else mean + 1

    runs = [dotime.evaluate(m, s) for m in (copies_on_the_first, "AR1") for s in (first, second)]
    assert dict(dotime.compare(runs[::2])["model", "same_as"].rows()) == {
        "copies_on_the_first": "Mean",
        "AR1": None,
    }
    assert set(dotime.compare(runs)["same_as"]) == {"Mean on demo@1.0.0 (20 episodes)", None}
    mirrored = {"a": off_by(demo, 1.0), "b": off_by(demo, -1.0), "c": off_by(demo, 1.0)}
    assert dotime.compare(mirrored, metric="mae")["same_as"].to_list() == [None, None, "a"]


@pytest.mark.slow
def test_a_clipped_ratio_is_marked(demo):
    suites = demo[:20], demo[20:50]
    runs = {"exact": [off_by(suites[0], 0.0), off_by(suites[1], 0.5)]}
    runs["usual"] = [off_by(suite, 0.5) for suite in suites]
    board = dotime.compare(runs)
    assert board["model", "clipped"].rows() == [("exact", True), ("usual", False)]
    assert "was clipped to" in dotime.format_table(board)


@pytest.mark.slow
def test_one_model_with_different_inputs_has_a_row_for_each(demo):
    suites = [demo, demo.with_inputs(history=5), demo.with_inputs(graph=False)]
    runs = [dotime.evaluate("VARX", suite, seed=seed) for seed, suite in enumerate(suites)]
    assert set(dotime.compare(runs)["model", "history_limit", "without_graph"].rows()) == {
        ("VARX", None, False),
        ("VARX (history 5)", 5, False),
        ("VARX (no graph)", None, True),
    }


def test_results_with_an_earlier_scale_are_refused_with_the_remedy():
    stored = ROOT / "tests" / "stored"
    old = dotime.Results.load(stored / "results-format-2.parquet")
    suite = dotime.open_suite(stored / "suite-format-1")
    again = dotime.score(old.queries["episode", "query", "prediction"], suite)
    with pytest.raises(dotime.UsageError, match=r"scaled errors differently.*score"):
        dotime.compare({"old": old, "new": again})
    assert dotime.compare({"old": old, "new": again}, metric="mae")["mae"].n_unique() == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["*", "^a.*$"])
def test_names_like_patterns_stay_names(name):
    x = np.random.default_rng(0).normal(size=(12, 9, 2))
    driven = (np.arange(9) > 5)[:, None] & np.array([True, False]) & np.ones(x.shape, bool)
    attributes = {name: ["p", "q"] * 6, "also": 1, "planned": True}
    suites = [
        dotime.from_arrays(x_int=x + n, driven=driven, episodes=attributes, name=f"s{n}")
        for n in (0, 1)
    ]
    board = dotime.compare({name: [dotime.evaluate("AR1", suite) for suite in suites]}, by=name)
    assert (board.columns[0], board[name].to_list()) == (name, ["p", "q"])
    assert dotime.format_table(board).count("\n|") == 3


@pytest.mark.slow
def test_a_table_over_suites_counts_the_units_of_the_smallest(demo):
    runs = [dotime.evaluate(m, s) for m in ("AR1", "Mean") for s in (demo[:6], demo[6:])]
    for board in (dotime.compare(runs), dotime.compare(runs, pairwise=True)):
        assert set(board["n_units"]) == {6}
        assert "Units in the smallest suite: 6." in dotime.format_table(board)
    parts = dotime.compare(runs, by=(col("episode") % 3 == 0).alias("third"))
    assert parts["n_units"].to_list() == [4, 4, 2, 2]
    assert "smallest" in dotime.format_table(parts, "latex")
