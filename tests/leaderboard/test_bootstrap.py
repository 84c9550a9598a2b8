import numpy as np
import pytest

from dotime.scoring.bootstrap import (
    DRAWS,
    Estimate,
    percentile_intervals,
    studentised_intervals,
)


def mean_of(losses, counts=None, function=np.divide, **more):
    counts = np.ones(len(losses)) if counts is None else counts
    return Estimate(function, np.array([losses, counts], float), **more)


def interval(estimate, seed=0):
    return studentised_intervals([estimate], seed)[0]


def test_a_ratio_gets_the_textbook_bootstrap_t():
    rng = np.random.default_rng(0)
    counts = rng.integers(1, 9, 40)
    losses = rng.gamma(counts)

    def ratio_and_error(units):
        ratio = losses[units].sum() / counts[units].sum()
        return ratio, np.linalg.norm(losses[units] - ratio * counts[units]) / counts[units].sum()

    ratio, error = ratio_and_error(np.arange(40))
    resamples = map(ratio_and_error, np.random.default_rng(3).integers(40, size=(DRAWS, 40)))
    t = sorted((drawn - ratio) / drawn_error for drawn, drawn_error in resamples)
    expected = (ratio - t[-25] * error, ratio - t[24] * error)
    assert interval(mean_of(losses, counts), seed=3) == pytest.approx(expected)


def test_an_interval_bends_with_its_function():
    losses = np.random.default_rng(0).gamma(2, size=30)
    root = mean_of(losses, function=lambda total, count: np.sqrt(total / count))
    falling = mean_of(losses, function=lambda total, count: 1 - total / count)
    low, high = interval(mean_of(losses))
    assert interval(root) == pytest.approx(np.sqrt([low, high]))
    assert interval(falling) == pytest.approx((1 - high, 1 - low))


@pytest.mark.slow
@pytest.mark.parametrize("n_units", [10, 2000])
def test_skewed_errors_are_covered(n_units):
    samples = np.random.default_rng(0).exponential(size=(600, n_units))
    intervals = studentised_intervals([mean_of(sample) for sample in samples], 0)
    assert 0.92 < np.mean([low < 1 < high for low, high in intervals]) < 0.98


@pytest.mark.parametrize(("n_units", "binomial_bound"), [(10, 0.555), (100, 0.946), (1000, 0.9944)])
def test_one_miss_gets_about_the_binomial_bound(n_units, binomial_bound):
    low, high = interval(mean_of(np.arange(n_units) > 0, at_most=1))
    assert 1 - low == pytest.approx(1 - binomial_bound, rel=0.45)
    assert 1 - 1 / n_units < high <= 1


def test_a_share_with_no_miss_is_not_certain():
    assert interval(mean_of([1] * 10, at_most=1)) == pytest.approx((0.6915, 1), abs=1e-4)
    assert interval(mean_of([0] * 10, at_most=1)) == pytest.approx((0, 0.3085), abs=1e-4)


def test_an_error_is_never_below_zero():
    assert interval(mean_of([0, 0, 0, 0, 0, 0, 0, 9]))[0] == 0


def test_equal_losses_have_no_width():
    assert interval(mean_of([0] * 9)) == (0, 0)
    assert interval(mean_of([0.3] * 9)) == pytest.approx((0.3, 0.3))


@pytest.mark.parametrize("method", [studentised_intervals, percentile_intervals])
def test_no_interval_under_five_units_that_count(method):
    four, five = (mean_of(np.arange(9) * (np.arange(9) < n), np.arange(9) < n) for n in (4, 5))
    without, given = method([four, five], 0)
    assert np.isnan(without).all()
    assert given[0] < 2 < given[1]
    assert np.isnan(method([mean_of([])], 0)).all()


def test_an_infinite_score_spoils_only_its_own_interval():
    infinite, finite = mean_of([1, 2, 3, 4, np.inf]), mean_of([1, 2, 3, 4, 5])
    spoilt, kept = studentised_intervals([infinite, finite], 0)
    assert np.isnan(spoilt).all()
    assert kept == pytest.approx(interval(finite))


@pytest.mark.parametrize("n_units", [7, 333])
def test_the_papers_method_draws_one_resample_after_another(n_units):
    losses, rng = np.random.default_rng(1).random(n_units), np.random.default_rng(5)
    means = [losses[rng.integers(n_units, size=n_units)].mean() for _ in range(DRAWS)]
    [found] = percentile_intervals([mean_of(losses)], 5)
    assert found == pytest.approx(np.quantile(means, [0.025, 0.975]), rel=1e-12)


def test_a_ratio_that_a_few_units_carry_is_covered():
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        weights = rng.normal(size=20) ** 2 * rng.lognormal(size=20)
        sums = np.array([weights * rng.gamma(2, 0.25, 20), weights])
        (interval,) = studentised_intervals([Estimate(np.divide, sums, is_weighted=True)], 0)
        covered.append(interval[0] <= 0.5 <= interval[1])
    assert np.mean(covered) > 0.91
