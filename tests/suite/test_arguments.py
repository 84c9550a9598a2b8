"""An argument of the wrong kind gets our own error, which says what is wanted."""

import numpy as np
import pytest

import dotime

CALLS = {
    "dotime.collate(None)": "a list of Episodes or Problems",
    "dotime.collate(suite[0])": "a list of Episodes or Problems, or a dict, not .*Episode",
    "dotime.collate([None])": "collate takes Episodes",
    "dotime.open_suite(None)": "a path must be text or a Path, not None",
    "dotime.open_suite('a\\0b')": "NUL",
    "dotime.open_suite(suite.path, cache_dir=3)": "a path must be",
    "dotime.open_suite(suite.path, cache_dir='a\\udc80')": "not UTF-8",
    "dotime.load_benchmark(suite.path)": "open_suite takes a path",
    "dotime.load_benchmark('demo', 1.0)": "version must be text",
    "dotime.BenchmarkSuite('mine', [suite[0]])": "meta must be a SuiteMetadata",
    "dotime.BenchmarkSuite(suite.meta, suite[0])": "a list of Episodes",
    "dotime.BenchmarkSuite(suite.meta, [suite[0], {}])": "must be an Episode, not dict",
    "dotime.connect(3)": "suites must be",
    "dotime.export(suite, None)": "a path must be",
    "dotime.export(suite, 'tidy', views=3)": "unknown view 3",
    "suite.save('s', name='caf\\udce9')": "name is not valid Unicode",
    "suite.save('s', description='caf\\udce9')": "description is not valid Unicode",
    "suite.save('s', overwrite='no')": "overwrite must be True or False",
    "suite.save(suite.path / 'manifest.json' / 's')": "cannot write a suite at",
    "suite.save('s' * 300)": "cannot write a suite at",
    "dotime.build(print, 1, 's', license='\\udce9')": "license is not valid Unicode",
    "dotime.build(print, 1, 's', version=None)": "version must be text",
    "dotime.build(print, 1, 's', executor=3)": "executor must be",
    "dotime.build(print, iter(int, 1), 's')": "limit of 50,000 parts",
    "dotime.convert(None)": "a path must be",
    "dotime.convert(np.__file__, name=3)": "name must be text",
    "dotime.from_arrays(np.ones((1, 2, 1)), version='\\udce9')": "version is not valid Unicode",
    "suite.query(None)": "SQL text",
    "suite.query('SELECT ?', 3)": "params must be a list",
    "suite.query('FROM mine', tables=suite.query('SELECT 1'))": "a dict from names to frames",
    "suite.query('FROM mine', tables={1: suite.query('SELECT 1')})": "a name in tables",
    "suite.query('FROM mine', tables={'mine': None})": "must be a frame",
    "dotime.from_arrays(np.ones((1, 2, 1)), var_names=['\\udce9'])": "not valid Unicode",
    "dotime.from_arrays(np.ones((1, 2, 1)), episodes={'\\udce9': 1})": "not valid Unicode",
    "suite.save('~no such user/s')": "no such home folder",
    "suite.where(None)": "SQL or a Polars expression",
    "suite.where(lambda episode: True)": "SQL or a Polars expression",
    "suite.take(None)": "a list of ids or names",
    "suite.take(np.ones((2, 2), int))": "ids or names",
    "suite.sample(True)": "cannot sample",
    "suite.split([[0.5], [0.2, 0.3]])": "fractions between 0 and 1",
    "suite.batches(2, shuffle='false')": "shuffle must be True or False",
    "suite.batches(2, drop_last='no')": "drop_last must be True or False",
    # These would show the answers to a model.
    "suite.batches(2, observed_future='false')": "observed_future must be True or False",
    "dotime.collate([suite[0]], [suite[1]])": "observed_future must be True or False",
    "dotime.evaluate('Mean', suite, observed_future='no')": "observed_future must be True or False",
    "suite.problems(32)": "observed_future must be True or False",
}


@pytest.mark.parametrize(("call", "said"), CALLS.items())
def test_a_wrong_argument_is_explained(demo, tmp_path, monkeypatch, call, said):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(dotime.UsageError, match=said):
        eval(call, {"dotime": dotime, "np": np, "suite": demo})
    assert not list(tmp_path.rglob("*.*"))
