"""The baselines on the real suites."""

import json

import pytest

import dotime
from tests.baselines.problems import assert_sound
from tests.support import SHARED, needs_shared

pytestmark = [pytest.mark.slow, needs_shared]
SCORES = (
    json.loads((SHARED / "expected-scores.json").read_text()) if SHARED.exists() else {"none": {}}
)
PUBLISHED = ["VAR-OLS", "NaiveOLS", "BackDoorOLS", "IV2SLS"]


@pytest.fixture(scope="module")
def interfere_sample(tmp_path_factory):
    archive = SHARED / "interfere" / "InterfereBenchmark-sample.zip"
    return dotime.convert(archive, out=tmp_path_factory.mktemp("interfere") / "suite")


@pytest.mark.parametrize("key", SCORES)
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_papers_regressions_give_the_reference_scores(key, name):
    results = dotime.evaluate(name, SHARED / key, protocol="published", observed_future=True)
    expected = SCORES[key]["baselines"][name]
    # The reference computes partly in float32, which shows in VAR-OLS's ill-conditioned fits.
    tolerance = 1e-3 if name == "VAR-OLS" else 1e-6
    assert {m: results.pooled[m] for m in expected} == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize(
    "key", [key for key in SCORES if key.startswith("samples")] + ["Interfere"]
)
def test_every_answer_is_finite(key, interfere_sample):
    suite = interfere_sample if key == "Interfere" else dotime.open_suite(SHARED / key)
    for problem in suite.problems():
        for name in [*PUBLISHED, "VARX"]:
            assert_sound(dotime.baselines.get(name).predict(problem), problem)


def test_varx_on_the_whole_continuous_suite():
    pooled = dotime.evaluate("VARX", SHARED / "released" / "dot-Continuous-v1-1.0.0").pooled
    assert pooled["mae"] <= 0.65
    assert pooled["dir_acc_effect"] >= 0.77
    assert pooled["coverage"] == pytest.approx(0.8, abs=0.02)


def test_varx_beats_holding_the_last_row_on_interfere(interfere_sample):
    assert dotime.evaluate("VARX", interfere_sample).pooled["relative_rmse"] < 0.6
