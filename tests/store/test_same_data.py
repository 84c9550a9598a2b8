"""A unit is recognised by any one variable that is its own, within a suite and between suites."""

import numpy as np
import pytest

import dotime
from tests.importers.test_builder import groups, section

pytestmark = pytest.mark.usefixtures("cache")

DRAWS = {
    "fractions": lambda rng, shape: rng.normal(size=shape),
    "rounded": lambda rng, shape: rng.normal(37, 0.4, shape).round(1),
    "counts": lambda rng, shape: rng.poisson(20, shape) * 1.0,
    "logarithms": lambda rng, shape: np.log(rng.poisson(2000, shape)),
    "flags": lambda rng, shape: rng.integers(2, size=shape) * 1.0,
}


def draw(seed, n=30, length=30, kind="fractions"):
    return DRAWS[kind](np.random.default_rng(seed), (n, length))


def trial(*columns, onset=24, **more):
    """A dose that starts at the onset, followed by these variables."""
    x = np.dstack(np.broadcast_arrays(0.0, *columns))
    driven = np.zeros(x.shape, bool)
    x[:, onset:, 0] = driven[:, onset:, 0] = 1
    return {"x_int": x, "driven": driven, **more}


def suite(*columns, **options):
    units = {"unit": np.arange(len(columns[0]))}
    return dotime.from_arrays(**trial(*columns, episodes=units, **options))


def other_plan(values, seed, onset=24):
    return np.hstack([values[:, :onset], values[:, onset:] + 1 + seed])


def n_shared(one, other):
    return len(one) - len(one.without(other)), len(other) - len(other.without(one))


@pytest.mark.slow
@pytest.mark.parametrize("kind", DRAWS)
def test_an_added_dropped_or_reordered_column_hides_no_unit(kind):
    a, b, c = (draw(seed, length=100, kind=kind) for seed in range(3))
    train = suite(a[:20], b[:20], onset=90)
    a, b, c = (other_plan(values[10:], 0, onset=80) for values in (a, b, c))
    for columns in ([c, a, b], [b], [b, a], [c, b]):
        assert n_shared(train, suite(*columns, onset=80)) == (10, 10)


def test_units_with_no_history_are_recognised_by_their_response():
    a, b = draw(0, length=6), draw(1, length=6)
    assert n_shared(suite(a, onset=0), suite(b[:9], a[:9], onset=0)) == (9, 9)


def test_rows_that_another_variable_adds_hide_no_unit():
    spread = np.full((30, 60), np.nan)
    spread[:, ::2] = draw(0)
    assert n_shared(suite(draw(0)), suite(spread, draw(1, length=60), onset=48)) == (30, 30)


def test_variables_that_are_too_short_alone_count_together_in_any_order():
    columns = [draw(seed, length=8, kind="counts") for seed in range(12)]
    others = [other_plan(values, 0, onset=6) for values in columns[::-1]]
    assert n_shared(suite(*columns, onset=6), suite(*others, onset=6)) == (30, 30)


def test_plans_that_are_one_unit_in_one_suite_are_one_unit_in_two():
    counts = draw(0, kind="counts")
    plans = [other_plan(counts, seed) for seed in range(2)]
    assert groups(section("unit", **trial(np.vstack(plans)))) == [*range(30)] * 2
    assert n_shared(*map(suite, plans)) == (30, 30)


@pytest.mark.parametrize("n_regions", [1, 3, 40])
def test_the_weather_of_a_region_is_no_evidence_even_for_its_only_patient(n_regions):
    weather = draw(9, n_regions)[np.random.default_rng(0).integers(n_regions, size=(2, 60))]
    train, test = (suite(draw(seed, 60), weather[seed]) for seed in range(2))
    assert n_shared(train, test) == (0, 0)
    assert groups(section("unit", **trial(draw(0, 60), weather[0]))) == [None] * 60


def test_an_age_a_driver_or_a_dose_that_strangers_share_is_no_evidence():
    ages = (40 + draw(5)[:, :1] + np.arange(30) / 12).round(3)
    suites = []
    for seed in range(2):
        arrays = trial(draw(seed), ages, draw(6), onset=10, drivers=[3])
        arrays["x_int"][:, 10:, 0] = draw(7)[:, 10:]
        suites.append(dotime.from_arrays(**arrays))
    assert n_shared(*suites) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "onset"),
    [("fractions", 1), ("rounded", 5), ("logarithms", 2), ("counts", 17), ("flags", 36)],
)
def test_strangers_do_not_match_by_chance(kind, onset):
    def strangers(seed):
        future = draw(seed + 2, 4000, 8)
        return suite(np.hstack([draw(seed, 4000, onset, kind), future]), onset=onset)

    assert n_shared(strangers(0), strangers(1)) == (0, 0)


@pytest.mark.parametrize(
    "extra", [np.arange(90)[:, None] // 30, draw(1, 90)], ids=["label", "noise"]
)
def test_plans_share_a_unit_although_another_column_differs(extra):
    outcome = np.vstack([other_plan(draw(0), seed) for seed in range(3)])
    units = section("unit", **trial(outcome, extra))
    assert groups(units) == [*range(30)] * 3
    assert section("unit", **trial(outcome[::-1], extra[::-1])) == units[::-1]


def test_a_warm_up_that_many_episodes_share_makes_no_unit():
    outcome = draw(0)
    outcome[:, :24] = outcome[0, :24]
    assert groups(section("unit", **trial(outcome, draw(1)))) == [None] * 30


def test_a_build_is_refused_if_an_outcome_repeats_beside_a_column_that_differs(tmp_path):
    def plans(part):
        return trial(other_plan(draw(0), part), part, targets=[1])

    with pytest.raises(dotime.DataError, match="part 1 repeats runs of part 0"):
        dotime.build(plans, 3, tmp_path / "plans")

    def one_region_each(part):
        return trial(draw(part), draw(9))

    assert len(dotime.build(one_region_each, 3, tmp_path / "regions")) == 90
