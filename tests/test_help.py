"""`help()` explains every public name, and each example in it runs."""

import dataclasses
import doctest
import inspect
import re
from functools import cached_property

import numpy as np
import polars as pl
import pytest
from matplotlib import pyplot

import dotime
from tests.support import interfere_document, write_json


def public():
    """Each public function, class, method and property, once, under its first name."""
    found = {}
    for module in (dotime, dotime.baselines, dotime.benchmarks, dotime.interfere):
        for name in module.__all__:
            thing = getattr(module, name)
            if inspect.isfunction(thing) or inspect.isclass(thing):
                found.setdefault(thing, f"{module.__name__}.{name}")
    for owner, prefix in list(found.items()):
        for name, member in vars(owner).items() if inspect.isclass(owner) else ():
            member = getattr(member, "__func__", member)
            is_code = inspect.isfunction(member) or isinstance(member, property | cached_property)
            if is_code and not name.startswith("_"):
                found[member] = f"{prefix}.{name}"
    return {name: thing for thing, name in found.items()}


PUBLIC = public()


def is_explained_in_a_line(thing):
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)
    return is_error or not callable(thing) or "For dotime's own use" in thing.__doc__


@pytest.mark.parametrize("name", PUBLIC)
def test_its_parameters_are_explained(name):
    thing = PUBLIC[name]
    text = thing.__doc__
    assert text
    if is_explained_in_a_line(thing):
        return
    if inspect.isfunction(thing):
        parameters = set(inspect.signature(thing).parameters) - {"self", "cls"}
    elif dataclasses.is_dataclass(thing):
        parameters = {field.name for field in dataclasses.fields(thing)}
    else:
        own = vars(thing).get("__init__", lambda: None)
        parameters = set(inspect.signature(own).parameters) - {"self"}
    assert parameters <= set(re.findall(r"^ +\**(\w+):", text, re.M))


@pytest.mark.parametrize(
    "name", [n for n, thing in PUBLIC.items() if ">>>" in (thing.__doc__ or "")]
)
def test_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_json(tmp_path / "Lorenz1.json", interfere_document())
    thing = PUBLIC[name]
    names = {"dotime": dotime, "np": np, "pl": pl, getattr(thing, "__name__", "_"): thing}
    names["SuiteMetadata"] = dotime.SuiteMetadata
    example = doctest.DocTestParser().get_doctest(thing.__doc__, names, name, None, None)
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    pyplot.close("all")
    assert outcome.attempted
    assert not outcome.failed
