"""`without` and the training guard, which go by evidence that two units are one."""

import pickle

import numpy as np
import pytest

import dotime
from dotime.baselines import Regressor
from tests.baselines.test_regressor import Ridge


def noise(seed, n=12):
    return np.random.default_rng(seed).normal(size=(n, 40, 2))


def plans(x, onset=30, units=None):
    driven = np.broadcast_to((np.arange(40) >= onset)[:, None] & [True, False], x.shape)
    units = np.arange(len(x)) if units is None else units
    return dotime.from_arrays(x_int=x, driven=driven, episodes={"unit": units, "planned": True})


@pytest.fixture(scope="module")
def pairs():
    """Two plans a patient, with no value in common."""
    return plans(noise(0), units=np.arange(12) // 2)


@pytest.mark.slow
def test_other_plans_of_a_unit_are_dropped_in_the_suite_and_in_saved_copies(pairs, tmp_path):
    test, train = pairs[1::2], pairs[:4:2]
    saved_test, saved_train = test.save(tmp_path / "test"), train.save(tmp_path / "train")
    resaved = saved_train.save(tmp_path / "again", name="other")
    for one in (test, saved_test):
        for other in (train, saved_train, resaved):
            assert list(one.without(other)) == list(test[2:])


def test_equal_names_in_unrelated_suites_are_no_evidence(pairs, demo, tmp_path):
    assert len(pairs.without(plans(noise(1), units=np.arange(12) // 2))) == 12
    first, second = demo[:5].save(tmp_path / "a"), demo[5:10].save(tmp_path / "b")
    assert len(first.without(second)) == 5  # both name their units 0 to 4


def test_a_shared_run_ties_two_units_even_if_it_is_not_selected(pairs):
    x = noise(1, 4)
    x[0, 30:] = noise(0)[6, 30:]
    other = plans(x, units=["a", "a", "b", "b"])
    assert list(pairs[1::2].without(other[1:]).ids) == [1, 3, 5, 9, 11]


@pytest.mark.parametrize("onset", [9, 30, 37])
def test_a_shared_history_ties_two_units_whichever_is_longer(pairs, onset):
    x = noise(1, 4)
    x[2, : min(onset, 30)] = noise(0)[6, : min(onset, 30)]
    other = plans(x.astype(np.float32), onset)
    assert 3 not in {id // 2 for id in pairs.without(other).ids}
    assert (len(pairs.without(other)), list(other.without(pairs).ids)) == (10, [0, 1, 3])


def test_a_start_that_all_units_share_or_a_few_flags_are_no_evidence():
    x, y = noise(0), noise(1)
    x[:, :20] = y[:, :20] = noise(2)[0, :20]
    assert len(plans(x).without(plans(y))) == 12
    x, y = noise(0, 1), noise(1, 1)
    x[0, :8] = y[0, :8] = np.column_stack([np.arange(8), np.arange(8) % 2])
    assert len(plans(x, 8).without(plans(y, 8))) == 1


def test_a_split_by_declared_units_is_never_refused():
    x = noise(0, 2)
    x[1, :30] = x[0, :30]
    train, test = plans(x).split(0.5)
    assert len(test.without(train)) == 1


@pytest.mark.slow
def test_any_model_is_refused_on_units_that_it_was_trained_on(pairs):
    train, test = pairs[:4:2], pairs[1::2]
    regressor = pickle.loads(pickle.dumps(Regressor(Ridge(), 1).fit(train)))
    for model, options in (
        (regressor, {}),
        (regressor.predict, {}),
        (lambda problem: 0, {"trained_on": train}),
        ("Zero", {"trained_on": [pairs[:1], pairs[2:3]]}),
    ):
        with pytest.raises(dotime.UsageError, match="units of 2 of these 6 episodes"):
            dotime.evaluate(model, test, **options)
        assert not dotime.evaluate(model, test.without(train), **options).run.in_sample
        assert dotime.evaluate(model, test, in_sample=True, **options).run.in_sample


def test_nothing_overlaps_an_empty_suite(pairs):
    assert (len(pairs.without(pairs[:0])), len(pairs[:0].without(pairs))) == (12, 0)
