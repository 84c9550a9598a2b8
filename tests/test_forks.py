"""Polars hangs in a process that was forked after it ran. No public call may hang there."""

import json

import pytest

import dotime
from tests.support import ROOT, run_python

pytestmark = pytest.mark.slow

WORKING = {
    "BenchmarkSuite": "dotime.BenchmarkSuite(suite.meta, [suite[0]])[0]",
    "available_suites": "dotime.available_suites()",
    "build": "dotime.build(make, 2, 'built')",
    "collate": "dotime.collate(make(0)), dotime.collate([suite[0]])",
    "connect": "dotime.connect(suite).sql('FROM queries').fetchall()",
    "convert": "dotime.convert(files, out='converted')",
    "export": "dotime.export(suite, 'tidy'), dotime.export(suite, 'hub', to='hub')",
    "from_arrays": "list(dotime.from_arrays(**make(0), episodes={'unit': range(40)}))",
    "load_benchmark": "dotime.load_benchmark('demo', cache_dir='cold')[0]",
    "open_suite": "dotime.open_suite(suite.path, cache_dir='colder')[0]",
    "query": "dotime.query('FROM effects', suites=suite), suite.query('FROM edges')",
    "selections": "suite.where('tier > 0').take([1]), suite.split(0.5), suite.without(suite[:2])",
    "inputs": "next(suite.with_inputs(history=2).batches(2)), next(suite.problems())",
    "save": "suite.save('saved')",
    "Regressor": "dotime.baselines.Regressor(Ridge()).fit(suite)",
}
REFUSED = {
    "compare": "dotime.compare(results, results_too)",
    "evaluate": "dotime.evaluate('Mean', suite)",
    "format_table": "dotime.format_table(board)",
    "from_frame": "dotime.from_frame(frame, frame)",
    "plot": "dotime.plot(suite)",
    "plot an episode": "dotime.plot(suite[0], predictions=results)",
    "plot a board": "dotime.plot(board)",
    "predict": "dotime.predict('Mean', suite)",
    "score": "dotime.score(frame, suite)",
    "validate": "dotime.validate(suite)",
    "scan": "suite.scan('edges')",
    "features": "suite.features()",
    "take a frame": "suite.take(frame)",
    "with_queries": "suite.with_queries('FROM queries')",
    "from_arrays with a frame": "dotime.from_arrays(**make(0, 9), episodes=times)",
    "frames": "next(suite.problems()).frames()",
    "Results": "dotime.Results.load('results.parquet')",
    "Results.save": "results.save('again.parquet')",
    "Results.by": "results.by('structure')",
    "Results.pooled": "results_too.pooled",
    "Results.queries": "results_too.queries, results_too.episodes",
    "printed results": "str(results_too)",
}
CALLS = """
    import json, os, signal, sys, dotime
    from sklearn.linear_model import Ridge
    from tests.simulators import make

    calls, files = json.loads(sys.argv[1]), sys.argv[2]
    os.chdir(sys.argv[3])
    suite = dotime.load_benchmark("demo")[:9]
    frame = suite.scan("queries").collect()
    times = frame.select("time")
    results, results_too = (dotime.evaluate(name, suite) for name in ("Mean", "AR1"))
    results.save("results.parquet")
    board = dotime.compare(results, dotime.evaluate("Zero", suite))
    dotime.plot(board)
    for name, call in calls.items():
        if not os.fork():
            signal.alarm(20)
            try:
                eval(call)
            except dotime.UsageError as error:
                os._exit(1 if "start them with 'spawn'" in str(error) else 2)
            except BaseException:
                sys.excepthook(*sys.exc_info())
                os._exit(2)
            os._exit(0)
        calls[name] = os.waitstatus_to_exitcode(os.wait()[1])
    print(json.dumps(calls))
"""


def test_every_public_call_works_or_says_why_not(benchmark_folder, tmp_path):
    functions = {
        name for name in dotime.__all__ if name.islower() and callable(getattr(dotime, name))
    }
    assert functions <= {*WORKING, *REFUSED}
    calls = json.dumps(WORKING | REFUSED)
    statuses = json.loads(run_python(CALLS, calls, benchmark_folder, tmp_path, cwd=ROOT))
    assert statuses == dict.fromkeys(WORKING, 0) | dict.fromkeys(REFUSED, 1)


def test_the_guard_needs_no_proc_and_allows_polars_that_is_imported_after_the_fork():
    code = """
        import os, signal, sys, dotime

        def hide_proc(event, arguments):
            if event in ("open", "os.scandir", "os.listdir") and str(arguments[0])[:5] == "/proc":
                raise FileNotFoundError(arguments[0])

        def scan_in_a_fork():
            if not os.fork():
                signal.alarm(60)
                try:
                    dotime.load_benchmark("demo").scan("queries").collect()
                except dotime.UsageError:
                    os._exit(1)
                os._exit(0)
            return os.waitstatus_to_exitcode(os.wait()[1])

        sys.addaudithook(hide_proc)
        before = scan_in_a_fork()
        dotime.load_benchmark("demo").scan("queries").collect()
        print(before, scan_in_a_fork())
    """
    assert run_python(code) == "0 1\n"
