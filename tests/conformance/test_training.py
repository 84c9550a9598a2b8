"""The two models of the training guide, on the whole dot-Continuous-v1. `-s` shows their scores."""

import re

import pytest

import dotime
from tests.support import ROOT, SHARED, needs_shared

pytestmark = [pytest.mark.slow, needs_shared]


@pytest.mark.parametrize(("peer", "model"), [("lightgbm", "model"), ("torch", "net")])
def test_a_real_model_trains_on_a_split(peer, model):
    module = pytest.importorskip(peer, reason="needs the peers: tests/conformance/run")
    if peer == "torch":
        module.manual_seed(0)
    suite = dotime.open_suite(SHARED / "released" / "dot-Continuous-v1-1.0.0")
    train, _, test = suite.split([0.7, 0.1, 0.2], stratify="structure")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/train.md").read_text(), re.S)
    names = {"dotime": dotime, "train": train, "test": test}
    exec(next(block for block in blocks if f"import {peer}" in block), names)
    scored = test.with_format("torch") if peer == "torch" else test
    mine, mean = dotime.evaluate(names[model], scored), dotime.evaluate("Mean", test)
    print(mean)
    assert mine.pooled["n"] == mean.pooled["n"]
    assert mine.pooled["scaled_mae"] < 1.05 * mean.pooled["scaled_mae"]
