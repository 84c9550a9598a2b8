"""What needs no weights. tests/conformance/test_chronos.py has the rest."""

import pickle
import sys

import pytest

import dotime
from dotime.baselines import Chronos2


def test_without_the_extra_the_error_names_it(demo, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "chronos", None)
    (tmp_path / "config.json").touch()
    with pytest.raises(dotime.UsageError, match="needs dotime's `chronos` extra"):
        Chronos2(tmp_path).predict(next(demo.problems()))


def test_a_folder_with_no_model_is_refused_at_once(tmp_path):
    with pytest.raises(dotime.UsageError, match=r"absent has no config\.json"):
        Chronos2(tmp_path / "absent")


def test_a_worker_gets_the_folder_whatever_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").touch()
    assert pickle.loads(pickle.dumps(Chronos2("."))).weights == tmp_path
