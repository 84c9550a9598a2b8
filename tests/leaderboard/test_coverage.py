"""The simulation in the benchmarks, small and on the demo, so that it keeps running."""

import pytest

from benchmarks.coverage import EventSimulation, Simulation

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def simulation(demo):
    return Simulation(demo, seed=0)


def test_intervals_cover_the_whole_suites_score(simulation):
    assert simulation.share(simulation.covers_score, 20, 100) >= 0.88
    assert simulation.share(simulation.covers_difference, 20, 100) >= 0.85


def test_equal_models_are_seldom_called_worse(simulation):
    def of_models(samples, rng):
        return simulation.calls_a_model_worse(samples, rng, n_models=10)

    def of_seeds(samples, rng):
        return simulation.calls_seeds_worse(samples, rng, n_rows=2, n_seeds=3)

    assert simulation.share(of_models, 20, 30) <= 0.1
    assert simulation.share(of_seeds, 20, 30) <= 0.1


def test_a_near_copy_leaves_a_difference_to_be_found(simulation):
    def beside_a_copy(samples, rng):
        return simulation.finds_a_difference(samples, rng, with_near_copy=True)

    assert simulation.share(beside_a_copy, 50, 20) >= 0.9
    assert simulation.share(simulation.calls_a_model_worse_beside_a_near_copy, 50, 20) <= 0.1


def test_intervals_on_events_cover_or_are_not_given():
    simulation = EventSimulation("binary, risk 10% or 30%", 10_000, seed=0)
    for outcomes in simulation.outcomes(8, 50).values():
        assert outcomes.count() == 0
    for outcomes in simulation.outcomes(200, 50).values():
        assert outcomes.count() == 50
        assert outcomes.mean() >= 0.88
