"""Every baseline answers every Problem."""

import os
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import dotime
from dotime import InterventionSpec
from tests.baselines.problems import NOTHING, assert_sound, problem_of
from tests.support import random_suite

RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=(40, 3))
HISTORIES = {
    **{f"{n} rows": NOISE[:n] for n in range(6)},
    "zeros": NOISE * 0,
    "constant": NOISE * 0 + 0.1,
    "copies": NOISE[:, [0, 0, 0]] * 1e9,
    "explosive": 3.0 ** np.arange(40)[:, None] * [1, -1, 2] + NOISE,
    "tiny": NOISE * 1e-100,
    "huge": NOISE * 1e100,
    "wide": RNG.normal(size=(10, 80)),
}


@pytest.fixture(params=dotime.baselines.available())
def model(request):
    return model_called(request.param)


def model_called(name):
    if name != "Chronos-2":
        return dotime.baselines.get(name)
    if "DOTIME_CHRONOS_WEIGHTS" not in os.environ:
        pytest.skip("Chronos-2 runs in tests/conformance/run-chronos")
    return dotime.baselines.Chronos2(os.environ["DOTIME_CHRONOS_WEIGHTS"])


@pytest.mark.parametrize("observed_future", [False, True])
def test_random_episodes(model, observed_future):
    for seed in range(2):
        for problem in random_suite(seed, 40)[0].problems(observed_future=observed_future):
            for structure in ("back_door", "instrumental_variable"):
                problem = replace(problem, structure=structure)
                assert_sound(model.predict(problem), problem)
            assert_sound(model.predict(replace(problem, intervention=NOTHING)), problem)


@pytest.mark.parametrize("kind", HISTORIES)
def test_degenerate_histories(model, kind):
    onset = len(HISTORIES[kind])
    queries = [(onset + step, var) for step in (0, 19) for var in range(3)]
    for structure, how in [("back_door", "hard"), ("instrumental_variable", "soft")]:
        dose = InterventionSpec([0], [onset, onset + 1], how, 2.0)
        problem = problem_of(HISTORIES[kind], dose, queries, structure=structure)
        assert_sound(model.predict(problem), problem)


def test_interfere_files(model, benchmark_folder, tmp_path):
    for problem in dotime.convert(benchmark_folder, out=tmp_path / "suite").problems():
        assert_sound(model.predict(problem), problem)


def test_a_users_table(model):
    cells = [(e, s, v) for e in "ab" for s in range(12) for v in ("dose", "size")]
    rows = pl.DataFrame(cells, ["episode", "time", "var"], orient="row")
    rows = rows.with_columns(value=NOISE.ravel()[:48]).filter(pl.col("value") < 1)
    arms = pl.concat(rows.with_columns(regime=pl.lit(arm)) for arm in ("obs", "int"))
    doses = pl.DataFrame({"episode": ["a", "b"], "time": 8, "var": "dose", "value": 1.0})
    suite = dotime.from_frame(arms, doses, doses.select("episode", time=10, var=pl.lit("size")))
    for problem in suite.problems():
        assert_sound(model.predict(problem), problem)


def test_tensors_get_the_same_answers(model, demo):
    pytest.importorskip("torch")
    some = demo[:8]
    for arrays, tensors in zip(some.problems(), some.with_format("torch").problems(), strict=True):
        np.testing.assert_equal(model.predict(tensors), model.predict(arrays))


@pytest.mark.parametrize("how", ["hard", "soft"])
@pytest.mark.parametrize("name", ["VARX", "Chronos-2"])
def test_the_unit_of_a_dose_that_was_never_given_before_does_not_matter(name, how):
    model = model_called(name)

    def quantiles(size):
        dose = InterventionSpec([0], [40, 41], how, size)
        answer = model.predict(problem_of(NOISE * [0, 1, 1], dose, [(41, 1), (45, 2)]))
        return np.array(list(answer.values()))

    assert quantiles(2000.0) == pytest.approx(quantiles(2.0))
