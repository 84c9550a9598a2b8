"""`effect_skill` and `effect_sign`, against their definitions written out with loops."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from polars import col

import dotime
from tests.scoring.models import log_tail

RNG = np.random.default_rng
ONSET, LENGTH = 5, 8


def trial(n_units=12, doses=(1.0,), *, arms=2, effect=1.0, seed=0, episodes=None, **more):
    """A random walk that each dose shifts, with an episode for each unit and dose."""
    rng, n_plans = RNG(seed), len(doses)
    x_obs = np.zeros((n_units * n_plans, LENGTH, 2))
    x_obs[..., 1] = rng.normal(size=(n_units, LENGTH)).cumsum(axis=1).repeat(n_plans, axis=0)
    x_int, driven = x_obs.copy(), np.zeros(x_obs.shape, bool)
    dose = np.tile(doses, n_units)[:, None]
    x_int[:, ONSET:, 0], driven[:, ONSET:, 0] = dose, True
    x_int[:, ONSET:, 1] += effect * dose * rng.uniform(0.5, 1.5, n_units).repeat(n_plans)[:, None]
    labels = {"unit": [f"u{n}" for n in range(n_units) for _ in doses], **(episodes or {})}
    given = {"x_int": x_int, "x_obs": x_obs} if arms == 2 else {"x_int": x_int}
    return dotime.from_arrays(
        **given, driven=driven, episodes=labels, var_names=["dose", "y"], targets=["y"], **more
    )


def linear(slope):
    def model(problem):
        dose = problem.intervention.values if problem.intervention.targets else 0
        return problem.history[-1, problem.query_target] + slope * np.mean(dose)

    model.__name__ = f"slope {slope}"
    return model


def by_definition(queries):
    errors = sizes = 0
    for rows in queries.partition_by("unit", "var", "step"):
        true, predicted = rows["y_true"].to_list(), rows["prediction"].to_list()
        if "obs_prediction" in rows and rows["y_obs"].count():
            true.append(rows["y_obs"][0])
            predicted.append(rows["obs_prediction"][0])
        c, p = (
            log_tail((np.array(values) - rows["history_mean"][0]) / rows["scale"][0])
            for values in (true, predicted)
        )
        c, p = c - c.mean(), p - p.mean()
        errors, sizes = errors + ((p - c) ** 2).sum(), sizes + (c**2).sum()
    return 1 - errors / sizes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("doses", "arms", "both_arms"),
    [((1.0,), 2, True), ((0.0, 1, 30), 1, False), ((1.0, 2), 2, False), ((1.0, 2, 30), 2, True)],
)
def test_effect_skill_is_as_defined(doses, arms, both_arms, monkeypatch):
    monkeypatch.setattr("dotime.store.reader.CHUNK_EPISODES", 5)
    sql = "SELECT episode, 1 AS var, unnest([6, 7]) AS step FROM episodes"
    suite = trial(doses=doses, arms=arms).with_queries(sql)
    results = dotime.evaluate(linear(0.7), suite, both_arms=both_arms)
    pooled = results.pooled
    assert pooled["effect_skill"] == pytest.approx(by_definition(results.queries))
    assert pooled["effect_skill_ci_low"] < pooled["effect_skill"] < pooled["effect_skill_ci_high"]
    assert results.queries["contrast"].n_unique() == 24
    assert ("effect_sign" in pooled) == both_arms
    for cell in results.by("horizon").iter_rows(named=True):
        own = results.queries.filter(horizon=cell["horizon"])
        assert cell["effect_skill"] == pytest.approx(by_definition(own))


@pytest.mark.parametrize("model", ["Zero", "Mean", "AR1"])
@pytest.mark.parametrize("doses", [(1.0,), (0.1, 0.2, 0.7)])
def test_a_model_that_ignores_the_intervention_gets_exactly_0(model, doses):
    pooled = dotime.evaluate(model, trial(doses=doses), both_arms=True).pooled
    ends = ("", "_ci_low", "_ci_high")
    assert [pooled[f"effect_skill{end}"] for end in ends] == [0, 0, 0]
    assert [pooled[f"effect_sign{end}"] for end in ends] == [0.5, 0.5, 0.5]


@pytest.mark.slow
def test_the_right_effect_wins_however_bad_the_forecast():
    suite = trial(60)
    queries = suite.query("SELECT episode, y_true, y_obs, effect FROM queries")
    exact = queries.select("episode", prediction=col("effect") + 1, obs_prediction=1.0)
    backwards = queries.select("episode", prediction="y_true", obs_prediction=col("y_true") + 0.3)
    runs = {
        name: dotime.score(table, suite, both_arms=True)
        for name, table in (("exact", exact), ("backwards", backwards))
    }
    assert dotime.compare(runs)["model"][0] == "backwards"
    board = dotime.compare(runs, metric=["effect_skill", "effect_sign"])
    assert board.select("model", "effect_sign").rows() == [("exact", 1), ("backwards", 0)]
    assert board["effect_skill"][0] > 0.95 > 0 > board["effect_skill"][1]


@pytest.mark.slow
def test_effect_sign_counts_effects_of_a_tenth_of_the_scale():
    results = dotime.evaluate(linear(1), trial(40, (0.01, 1, -0.3), effect=1), both_arms=True)
    wrong = results.queries.select(
        "episode", obs_prediction=0.0, prediction=col("dose").replace({0.01: -1, -0.3: 0})
    )
    large = results.queries.filter(col("effect").abs() >= col("scale") / 10)
    assert set(large["dose"]) == {1, -0.3}
    scored = dotime.score(wrong, trial(40, (0.01, 1, -0.3)), both_arms=True)
    assert scored.pooled["effect_sign"] == pytest.approx(1 - (large["dose"] < 0).mean() / 2)


@pytest.mark.slow
def test_a_failure_predicts_no_effect():
    def fragile(problem):
        return linear(1)(problem) + 0 / (problem.id % 3 or not problem.intervention.targets)

    results = dotime.evaluate(fragile, trial(), both_arms=True, on_error="record")
    failed, _ = results.by("failed").sort("failed", descending=True).rows(named=True)
    assert (failed["n"], failed["effect_skill"], failed["effect_sign"]) == (4, 0, 0.5)
    assert results.queries.filter("failed")["predicted_effect"].to_list() == [0] * 4
    plans = dotime.evaluate(fragile, trial(doses=(1.0, 2, 3), arms=1), on_error="record")
    assert plans.by("failed")["effect_skill"].to_list()[1] == 0


def test_a_model_that_uses_the_dose_of_the_untreated_arm_is_told_why_it_fails():
    with pytest.raises(dotime.ModelError, match="has no targets, and its dose is NaN"):
        dotime.evaluate(lambda p: p.intervention(p.onset), trial(), both_arms=True)


@pytest.mark.slow
def test_there_is_no_value_without_a_contrast_or_an_effect():
    one_arm = dotime.evaluate(linear(1), trial(arms=1), both_arms=True)
    own_noise = trial(episodes={"shared_noise": False})
    for results, cause in [
        (one_arm, "no scored query has a true value both with and without"),
        (dotime.evaluate(linear(1), own_noise, both_arms=True), "the arms do not share their"),
    ]:
        assert "effect_skill" not in results.pooled
        assert f"no effect_skill: {cause}" in repr(results)
        with pytest.raises(dotime.NotFoundError, match=cause):
            results.by(metric="effect_sign")
    runs = [dotime.evaluate(linear(s), trial(effect=1e-9), both_arms=True) for s in (0, 1)]
    assert np.isnan(runs[1].pooled["effect_skill"])
    assert "no effect_skill: the interventions have no effect" in repr(runs[1])
    assert "effect_skill" not in dotime.compare(runs)


def test_the_summary_says_how_to_get_it_and_then_leads_with_it(demo):
    assert "(effect_skill), pass both_arms=True" in repr(dotime.evaluate("Mean", demo[:9]))
    results = dotime.evaluate("Mean", demo[:9], both_arms=True)
    assert results.headline[:3] == ["scaled_mae", "effect_skill", "effect_sign"]
    assert "dir_acc_effect" in results.pooled
    assert "dir_acc_effect" not in repr(results)
    assert "both_arms" not in repr(results)


def contrasts(x, dose, **more):
    """Of episodes of one unit. Variable 0 is the dose, 1 the outcome, and any other is given."""
    x, driven = x.copy(), np.zeros(x.shape, bool)
    x[:, ONSET:, 0], driven[:, ONSET:, 0] = np.reshape(dose, (-1, 1)), True
    more["episodes"] = {"unit": "a", **more.get("episodes", {})}
    suite = dotime.from_arrays(x_int=x, driven=driven, targets=[1], **more)
    return dotime.evaluate("Zero", suite).queries["contrast"].to_list()


@pytest.mark.slow
def test_a_contrast_differs_in_nothing_but_the_intervention():
    x = RNG(0).integers(3, size=(1, LENGTH, 3)).repeat(3, axis=0).astype(float)
    doses, apart = [1, 2, 3], [0, 0, None]
    assert contrasts(x, doses) == [0, 0, 0]
    assert contrasts(x, [1, 1, 1]) == [None] * 3
    for step, var, options in ((0, 2, {}), (4, 1, {}), (6, 2, {"drivers": [2]})):
        other = x.copy()
        other[2, step, var] += 1
        assert contrasts(other, doses, **options) == apart
    assert contrasts(x, doses, episodes={"unit": list("aab")}) == apart
    assert contrasts(x, doses, episodes={"age": [30, 30, 31]}, static=["age"]) == apart
    assert contrasts(x, doses, episodes={"age": [30, 30, 31]}) == [0, 0, 0]
    times = np.tile(np.arange(LENGTH, dtype=float), (3, 1))
    times[2, 0] = -1
    assert contrasts(x, doses, times=times) == apart
    assert contrasts(x[[0] * 5], [1, 1, 2, 2, 1]) == [0, 1, 0, 1, None]


def test_an_episode_with_no_intervention_is_a_plan():
    x = RNG(0).normal(size=(1, LENGTH, 2)).repeat(2, axis=0)
    driven = np.zeros(x.shape, bool)
    x[1, ONSET:], driven[1, ONSET:, 0] = 2, True
    suite = dotime.from_arrays(x_int=x, driven=driven, targets=[1], episodes={"unit": "a"})
    asked = suite.with_queries("SELECT episode, 1 AS var, unnest([5, 7]) AS step FROM episodes")
    assert dotime.evaluate("Mean", asked).queries["contrast"].to_list() == [0, 1, 0, 1]


@pytest.mark.slow
def test_self_queries_are_in_no_contrast_under_either_protocol():
    sql = "SELECT episode, unnest([0, 1]) AS var, 7 AS step FROM episodes"
    suite = trial(doses=(1.0, 2)).with_queries(sql)
    default, published = (
        dotime.evaluate(linear(0.5), suite, both_arms=True, protocol=protocol).pooled
        for protocol in ("default", "published")
    )
    for name in ("effect_skill", "effect_sign"):
        assert default[name] == pytest.approx(published[name])


def test_a_factual_forecast_has_no_score_of_effects():
    results = dotime.evaluate(linear(1), trial(doses=(1.0, 2)))
    assert "effect_skill" in results.pooled
    assert "effect_skill" not in replace(results, run=replace(results.run, factual=True)).pooled


def test_compare_shows_it_only_if_all_have_the_same_contrasts():
    suite = trial(doses=(1.0, 2))
    plain, other = (dotime.evaluate(linear(slope), suite) for slope in (1, 0))
    board = dotime.compare(plain, other)
    assert board.columns[2:8] == [
        *("scaled_mae", "ci_low", "ci_high"),
        *("effect_skill", "effect_skill_ci_low", "effect_skill_ci_high"),
    ]
    own = board.filter(model=plain.model).row(0, named=True)
    for name in board.columns[5:8]:
        assert own[name] == pytest.approx(plain.pooled[name])
    pair = dotime.compare(plain, other, pairwise=True).row(0, named=True)
    assert abs(pair["effect_skill_difference"]) == pytest.approx(plain.pooled["effect_skill"])
    both = dotime.evaluate(linear(2), suite, both_arms=True)
    assert "effect_skill" not in dotime.compare(plain, both)
    with pytest.raises(dotime.UsageError, match="different contrasts; score both with both_arms"):
        dotime.compare(plain, both, metric="effect_skill")
    with pytest.raises(dotime.NotFoundError, match=r"slope 1 has no effect_sign: .* both_arms"):
        dotime.compare(both, plain, metric="effect_sign")


@pytest.mark.slow
def test_over_suites_it_is_the_mean_of_those_that_have_a_value():
    suites = [
        trial(20, name="weak", effect=0.5),
        trial(30, name="strong", effect=2, seed=1),
        trial(name="inert", effect=0, seed=2),
        trial(name="logs", arms=1, seed=3),
    ]
    runs = [dotime.evaluate(linear(s), own, both_arms=True) for s in (0.8, 0) for own in suites]
    values = [run.pooled["effect_skill"] for run in runs[:2]]
    beside, ranked = (dotime.compare(runs, metric=name) for name in (None, "effect_skill"))
    for board, prefix in ((beside, "effect_skill_"), (ranked, "")):
        row = board.filter(model="slope 0.8").row(0, named=True)
        assert row["effect_skill"] == pytest.approx(np.mean(values))
        assert row[f"{prefix}ci_low"] < row["effect_skill"] < row[f"{prefix}ci_high"]
        assert "effect_skill is the mean over weak, strong." in dotime.format_table(board)
    assert ranked.select("weak", "strong", "inert", "logs").row(0) == (*values, None, None)
    assert ranked.select("mean_rank", "n_units").rows() == [(1, 20), (2, 20)]
    assert dotime.format_table(ranked, "latex").count(r"\textbf") == 3
    by_suite = dotime.compare(runs, by="suite").filter(model="slope 0.8")
    assert by_suite["effect_skill"].to_list() == pytest.approx([None, None, *values[::-1]])
    assert by_suite["effect_skill_suites"].to_list() == [None, None, "strong", "weak"]


@pytest.mark.slow
def test_tables_and_plots_show_it():
    pytest.importorskip("matplotlib")
    runs = [dotime.evaluate(linear(s), trial(doses=(1.0, 2)), both_arms=True) for s in (1, 0)]
    board = dotime.compare(runs)
    lines = dotime.format_table(board).splitlines()
    assert lines[0].replace(" ", "").startswith("|rank|model|scaled_mae|effect_skill|difference|")
    assert "The rank and the difference are by scaled_mae." in lines[-1]
    labels = ["scaled_mae (lower is better)", "effect_skill (higher is better)"]
    assert [axes.get_xlabel() for axes in dotime.plot(board).axes] == labels
    curves = dotime.plot(dotime.compare(runs, by=pl.col("dose")))
    assert [axes.get_ylabel() for axes in curves.axes] == labels


def without_events(doses, n_units, **episodes):
    """Nobody has an event before the onset. Those with a dose have one at the end."""
    x = np.zeros((len(doses), LENGTH, 2))
    x[:, ONSET:, 0] = np.reshape(doses, (len(doses), -1))
    x[:, -1, 1] = x[:, -1, 0] > 0
    driven = np.zeros(x.shape, bool)
    driven[:, ONSET:, 0] = True
    episodes["unit"] = np.arange(len(doses)) * n_units // len(doses)
    return dotime.from_arrays(x_int=x, driven=driven, targets=[1], episodes=episodes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_units", "stated", "are_plans"),
    [
        (12, {}, True),  # each patient has each plan once
        (3, {}, False),  # hospitals, which treat the sick
        (3, {"planned": True}, True),
        (12, {"planned": False}, False),
    ],
)
def test_patients_who_only_share_a_lack_of_events_are_no_plans(n_units, stated, are_plans):
    results = dotime.evaluate(linear(1), without_events([0, 1] * 12, n_units, **stated))
    assert results.pooled.get("effect_skill") == (pytest.approx(1) if are_plans else None)
    changing = without_events([[0, 0, 0], [0, 1, 2]] * 12, n_units, **stated)
    if are_plans:
        assert dotime.evaluate("Mean", changing).pooled["effect_skill"] == 0
    else:
        with pytest.raises(dotime.UsageError, match="may have reacted to the outcome"):
            dotime.evaluate("Mean", changing)


def paired_events(n=80):
    """A drug raises the risk of an event from 10% to 30%, and both arms share their noise."""
    draws, x_obs = RNG(0).random((n, LENGTH)), np.zeros((n, LENGTH, 2))
    x_obs[..., 1] = draws < 0.1
    x_int, driven = x_obs.copy(), np.zeros(x_obs.shape, bool)
    x_int[:, ONSET:, 0], x_int[:, ONSET:, 1] = 1, draws[:, ONSET:] < 0.3
    driven[:, ONSET:, 0] = True
    return dotime.from_arrays(x_obs, x_int, driven, targets=[1], episodes={"shared_noise": True})


@pytest.mark.slow
def test_the_summary_prints_no_measure_of_effects_that_misleads():
    constant = dotime.evaluate(lambda _: 0.5, paired_events())
    assert constant.pooled["dir_acc_effect"] == 1
    assert "dir_acc_effect" not in repr(constant)
    factual = dotime.evaluate(linear(1), trial(), both_arms=True, factual=True)
    assert [name for name in factual.headline if "effect" in name] == []


@pytest.mark.slow
def test_a_sparse_outcome_has_no_win_rate_since_no_event_wins_most_units():
    def runs(suite):
        return {"true risk": dotime.evaluate(lambda _: 0.3, suite)}, dotime.evaluate("Zero", suite)

    events, levels = runs(paired_events()), runs(trial(name="levels"))
    board = dotime.compare(events)
    assert board.select("model", "win_rate").rows() == [("true risk", None), ("Zero", None)]
    assert dotime.compare(events, pairwise=True)["win_rate"].to_list() == [None]
    assert dotime.compare(events, levels)["win_rate"].to_list() == [None, None]
    assert dotime.compare(levels)["win_rate"].sum() == 1


@pytest.mark.slow
def test_over_suites_the_interval_of_effect_sign_is_that_of_a_share():
    suites = [trial(name="a"), trial(name="b", seed=1)]
    runs = [
        dotime.evaluate(linear(slope), suite, both_arms=True, name=name, seed=seed)
        for name, slopes in {"right": [1], "unsteady": [1, -1]}.items()
        for seed, slope in enumerate(slopes)
        for suite in suites
    ]
    right, unsteady = dotime.compare(runs, metric="effect_sign").select("ci_low", "ci_high").rows()
    assert right == pytest.approx((0.025 ** (1 / 12), 1))
    assert unsteady == (0, 1)


def test_one_arm_prints_no_score_of_the_other():
    assert "nan" not in repr(dotime.evaluate(linear(1), trial(arms=1), both_arms=True))


def test_plans_that_an_earlier_release_scored_need_scoring_again():
    results = dotime.evaluate(linear(1), trial(arms=1))
    with pytest.raises(dotime.NotFoundError, match="plans; score its predictions again"):
        replace(results, run=replace(results.run, scale=2)).by(metric="effect_skill")
