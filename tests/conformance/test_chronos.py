"""Chronos-2 on its real weights, which tests/conformance/run-chronos provides."""

import os
import pickle
import shutil

import numpy as np
import pytest

import dotime
from dotime import InterventionSpec
from dotime.baselines import Chronos2
from tests.baselines.problems import problem_of
from tests.support import ROOT, SHARED, needs_shared, run_python

WEIGHTS = os.environ.get("DOTIME_CHRONOS_WEIGHTS")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not WEIGHTS, reason="run tests/conformance/run-chronos"),
]
CAUSE = np.random.default_rng(0).normal(size=220)
HISTORY = CAUSE[:200, None] * [1, 2] + [10, 0]
WINDOW = [*range(200, 205)]


@pytest.fixture
def model():
    return Chronos2(WEIGHTS)


@pytest.mark.parametrize(("kind", "dose"), [("hard", 11.5), ("soft", 1.5)])
def test_the_treatment_acts_inside_its_window_only(model, kind, dose):
    queries = [(202, 0), (202, 1), (215, 0), (215, 1)]
    answer = model.predict(problem_of(HISTORY, InterventionSpec([0], WINDOW, kind, dose), queries))
    assert answer[0.5] == pytest.approx([11.5, 3, 10, 0], abs=1)
    assert (answer[0.9] - answer[0.1])[2:].min() > 1.5


def test_a_drivers_future_is_used(model):
    future = np.column_stack([CAUSE[200:] + 10, np.full(20, np.nan)])
    problem = problem_of(HISTORY, queries=[(step, 1) for step in range(200, 220)], future=future)
    assert model.predict(problem)[0.5] == pytest.approx(2 * CAUSE[200:], abs=0.5)


def test_an_answer_does_not_depend_on_the_batch(model, demo):
    problems = list(demo[:24].problems())
    for problem, in_batch in zip(problems, model.predict_batch(problems), strict=True):
        for level, alone in model.predict(problem).items():
            assert in_batch[level] == pytest.approx(alone, abs=1e-4)


def test_workers_load_the_weights_themselves(model, demo):
    here = dotime.evaluate(model, demo[:8])
    assert len(pickle.dumps(model)) < 1000
    there = dotime.evaluate(model, demo[:8], workers=2)
    assert there.pooled["mae"] == pytest.approx(here.pooled["mae"], abs=1e-4)


def test_damaged_weights_name_their_folder(demo, tmp_path):
    shutil.copy(f"{WEIGHTS}/config.json", tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(dotime.DataError, match=f"{tmp_path}: cannot load Chronos-2"):
        Chronos2(tmp_path).predict(next(demo.problems()))


@pytest.mark.parametrize("offline", ["0", "1"])
def test_without_the_hub_the_error_says_what_to_do(tmp_path, offline):
    code = """
        import dotime
        try:
            dotime.baselines.get("Chronos-2").predict(next(dotime.load_benchmark("demo").problems()))
        except dotime.DownloadError as error:
            print(error)
    """
    empty_cache = os.environ | {"HF_HUB_CACHE": str(tmp_path), "DOTIME_OFFLINE": offline}
    assert "give its folder to dotime.baselines.Chronos2" in run_python(code, env=empty_cache)


@needs_shared
def test_the_papers_300_episodes(model):
    suite = dotime.open_suite(SHARED / "released" / "dot-Continuous-v1-1.0.0")
    suite = suite.where("episode % 3333 < 100")
    chronos, varx, mean = (
        dotime.evaluate(each, suite, protocol="published").pooled
        for each in (model, "VARX", "Mean")
    )
    assert (mean["n"], round(mean["rmse"], 2)) == (300, 1.19)
    assert max(chronos["rmse"], varx["rmse"]) < mean["rmse"]
    assert [chronos["coverage"], varx["coverage"]] == pytest.approx([0.8, 0.8], abs=0.1)


@needs_shared
@pytest.mark.parametrize("protocol", ["default", "published"])
def test_the_docs_give_its_scores(model, protocol):
    suite = dotime.open_suite(SHARED / "released" / "dot-Continuous-v1-1.0.0")
    pooled = dotime.evaluate(model, suite.where("episode % 3333 < 100"), protocol=protocol).pooled
    page = (ROOT / "docs/reference/baselines.md").read_text()
    stated = page.split(f"| {protocol} | Chronos-2 |")[1].split("|")[:3]
    found = [pooled[name] for name in ("rmse", "scaled_mae", "dir_acc_effect")]
    assert found == pytest.approx(list(map(float, stated)), abs=1e-3)
