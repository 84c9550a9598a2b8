"""No baseline may depend on the clock's unit or the order of columns, or miss a treatment."""

import numpy as np
import pytest

import dotime
from dotime.baselines import Regressor
from tests.baselines.test_regressor import Ridge

NAMES = ["first", "second", "outcome"]
ONSET = 15


def two_drugs(seed=0, n=200, in_history=1.0, given=None):
    """The first dose lowers the next outcome, and the second raises it twice as much."""
    rng = np.random.default_rng(seed)
    doses = in_history * rng.normal(size=(n, 20, 2))
    driven = np.zeros((n, 20, 3), bool)
    driven[:, ONSET:, :2] = True if given is None else given[:, None]
    doses[:, ONSET:] = rng.normal(0, 2, (n, 1, 2)) * driven[:, ONSET:, :2]
    outcome = np.roll(doses @ [-1, 2], 1, axis=1) + 0.1 * in_history * rng.normal(size=(n, 20))
    outcome[:, 0] = 0
    times = rng.uniform(0.5, 1.5, (n, 20)).cumsum(axis=1)
    return np.dstack([doses, outcome]), driven, times


def suite_of(x, driven, times, order=(0, 1, 2), named=True, **options):
    return dotime.from_arrays(
        x_int=x[..., order],
        driven=driven[..., order],
        times=times,
        var_names=[NAMES[var] for var in order] if named else None,
        targets=[order.index(2)],
        episodes={"planned": True, **options.pop("episodes", {})},
        **options,
    )


def predictions(model, suite):
    return dotime.evaluate(model, suite).queries["prediction"].to_numpy()


@pytest.fixture(scope="module")
def fitted():
    return Regressor(Ridge(), lags=2).fit(suite_of(*two_drugs()))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Regressor", "VARX", "VAR-OLS", "NaiveOLS", "AR1"])
def test_the_clocks_unit_and_origin_do_not_matter(name, fitted):
    model, (x, driven, hours) = fitted if name == "Regressor" else name, two_drugs(1, n=10)
    in_seconds = predictions(model, suite_of(x, driven, 3600 * hours + 1.7e9))
    assert in_seconds == pytest.approx(predictions(model, suite_of(x, driven, hours)))


@pytest.mark.parametrize("onset", [0, 1, ONSET])
def test_a_regressor_learns_the_same_in_any_unit_of_time(onset):
    x, driven, hours = (array[:, ONSET - onset :] for array in two_drugs(n=30))
    one, other = (
        Regressor(Ridge(), 2).fit(suite_of(x, driven, times)).estimator.X
        for times in (hours, hours / 24)
    )
    assert other == pytest.approx(one)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Regressor", "VARX", "VAR-OLS"])
def test_the_order_of_columns_does_not_matter(name, fitted):
    model, arrays = fitted if name == "Regressor" else name, two_drugs(1, n=10)
    reordered = predictions(model, suite_of(*arrays, order=(2, 1, 0)))
    assert reordered == pytest.approx(predictions(model, suite_of(*arrays)))


@pytest.mark.slow
def test_unnamed_columns_may_be_in_any_order_that_training_and_test_share():
    def in_order(order):
        train, test = (suite_of(*two_drugs(seed, n=40), order, named=False) for seed in (0, 1))
        return predictions(Regressor(Ridge(), 2).fit(train), test)

    assert in_order((1, 2, 0)) == pytest.approx(in_order((0, 1, 2)))


def test_back_door_finds_the_outcome_in_any_column():
    arrays = two_drugs(n=10, given=np.tile([True, False], (10, 1)))
    edges = [("first", "second", 0), ("second", "outcome", 1)]
    graph = {"edges": edges, "episodes": {"structure": "confounder_mediator"}}
    last, first = (
        predictions("BackDoorOLS", suite_of(*arrays, order, **graph))
        for order in ((0, 1, 2), (2, 0, 1))
    )
    assert first == pytest.approx(last)
    assert last == pytest.approx(predictions("NaiveOLS", suite_of(*arrays)))  # no mediator is held


@pytest.mark.slow
@pytest.mark.parametrize("in_history", [1, 0], ids=["seen before", "first doses"])
@pytest.mark.parametrize("together", [True, False])
def test_every_treatment_counts(in_history, together):
    given = None if together else np.eye(2, dtype=bool)[np.arange(200) % 2]
    train, test = (suite_of(*two_drugs(seed, 200, in_history, given)) for seed in (0, 1))
    own, blind = (
        dotime.evaluate(model, test).pooled["mae"]
        for model in (Regressor(Ridge(), 2).fit(train), "Mean")
    )
    assert own < 0.25 * blind


@pytest.mark.slow
def test_a_regressor_learns_the_untreated_arm():
    def trial(seed):
        """Everyone gets the same dose, which adds 1. Both arms rise by 3 of their own accord."""
        x_obs = np.random.default_rng(seed).normal(size=(200, 20, 2))
        x_obs[:, ONSET:, 1] += 3
        x_int = x_obs.copy()
        x_int[:, ONSET:, 0] = 1
        x_int[:, ONSET:, 1] += 1
        driven = np.zeros(x_obs.shape, bool)
        driven[:, ONSET:, 0] = True
        return dotime.from_arrays(x_obs=x_obs, x_int=x_int, driven=driven, targets=[1])

    rows = dotime.evaluate(Regressor(Ridge(), 2).fit(trial(0)), trial(1), both_arms=True).queries
    assert (rows["prediction"] - rows["obs_prediction"]).mean() == pytest.approx(1, abs=0.2)
