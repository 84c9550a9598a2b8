"""Our interventions in Interfere's own metrics."""

import importlib.util

import pytest

from tests.support import interfere_document, run_python, write_json

LOAD = """
import copy, pickle, sys
from dotime.interfere import load_benchmark
data = load_benchmark(sys.argv[1])
ours = data.do_intervention
pickled = pickle.dumps(ours)
"""
SCORE = """
import interfere
arms = data.forecast_states, data.causal_resp_states, data.forecast_states + 1
metric = interfere.metrics.RootMeanStandardizedSquaredError()
for one in (ours, pickle.loads(pickled), pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)):
    assert metric(*arms, one) == metric(*arms, [3, 1, 0]) != metric(*arms, [])
    assert isinstance(one, interfere.ExogIntervention)
    assert not isinstance(one, interfere.PerfectIntervention)
print(b"interfere" in pickle.dumps(ours).replace(b"dotime.interfere", b""))
"""


@pytest.mark.skipif(not importlib.util.find_spec("interfere"), reason="needs the peers")
@pytest.mark.parametrize("start", ["", "import interfere"])
def test_its_metrics_take_our_interventions_whenever_it_was_imported(tmp_path, start):
    path = write_json(tmp_path / "a.json", interfere_document())
    assert run_python(start + LOAD + SCORE, path) == "False\n"


@pytest.mark.slow
def test_we_never_import_it(tmp_path):
    path = write_json(tmp_path / "a.json", interfere_document())
    code = LOAD + "print(ours.__class__ is type(ours), 'interfere' in sys.modules)"
    assert run_python(code, path) == "True False\n"
