"""Ctrl-C is a KeyboardInterrupt, whichever engine is at work, and nothing is left half done."""

import sys

import pytest

import dotime
from tests.support import row, run_python, write_release

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")]

# Each would run for days. The second has given rows by the time that it is stopped.
ENDLESS = "SELECT sum(hash(range)) FROM range(1e15::BIGINT)"
STALLING = "FROM range(1e15::BIGINT) WHERE range < 1500000 OR hash(range) = 1"

PRELUDE = f"""
import os, signal, sys, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
import dotime, polars as pl
from dotime.views.query import stream_query

ENDLESS, STALLING = {ENDLESS!r}, {STALLING!r}
suite = dotime.load_benchmark("demo")
suite.query("FROM observations LIMIT 1")

def press_soon(seconds=0.3):
    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()
"""


def test_every_kind_of_query_is_interrupted_and_the_next_one_works():
    code = """
def forever(work):
    while True:
        work()

for call in (
    lambda: suite.query(ENDLESS),
    lambda: suite.query(STALLING),
    lambda: suite.query(f"CREATE TABLE t AS {ENDLESS}; FROM t"),
    lambda: suite.where(f"episode < ({ENDLESS})"),
    lambda: list(stream_query([suite.source], STALLING, None)),
    lambda: forever(lambda: suite.query("FROM queries", tables={"t": pl.DataFrame({"a": [1]})})),
    lambda: forever(lambda: suite.where(pl.col("tier") > 1)),
    lambda: dotime.evaluate(lambda problem: suite.query(ENDLESS), suite, on_error="record"),
):
    try:
        press_soon()
        try:
            call()
        finally:
            threading.Event().wait(0.01)  # Polars raises one, and then Python does
    except KeyboardInterrupt:
        print(suite.query("SELECT count(*) FROM episodes").item())
"""
    assert run_python(PRELUDE + code).split() == ["200"] * 8


def test_a_first_scan_stops_preparing_shards(tmp_path):
    code = """
import time
from dotime.views import cell_files, cells

cell_files.MAX_THREADS, write_cells, written = 1, cells.write_cells, []

def press_and_write(*arguments):
    if not written:
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.1)
    written.append(write_cells(*arguments))

cells.write_cells = press_and_write
frame = dotime.open_suite(sys.argv[1]).scan("effects")
try:
    try:
        frame.collect()
    finally:
        threading.Event().wait(0.01)
except KeyboardInterrupt:
    print(len(written) < 5, len(frame.collect()))
"""
    folder = write_release(tmp_path / "s", *([row(n)] for n in range(10)))
    assert run_python(PRELUDE + code, folder).split() == ["True", "150"]


def test_an_interrupted_export_leaves_no_file(tmp_path):
    code = """
from dotime.views.definitions import Definitions

select = Definitions.select
Definitions.select = lambda self, view: ENDLESS if view == "observations" else select(self, view)
try:
    press_soon()
    dotime.export(suite[:9], sys.argv[1], views=["queries", "observations"])
except KeyboardInterrupt:
    print("interrupted")
"""
    assert run_python(PRELUDE + code, tmp_path / "out") == "interrupted\n"
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "words", [[ENDLESS], [STALLING, "--output", "rows.parquet"]], ids=["print", "file"]
)
def test_a_command_says_one_word_and_keeps_the_old_output(tmp_path, words):
    code = """
from dotime.cli import main

sys.stderr = sys.stdout
press_soon(0.6)
main(["query", "--suite", "demo", *sys.argv[1:]])
"""
    (tmp_path / "rows.parquet").write_text("old")
    said = run_python(PRELUDE + code, *words, status=130, cwd=tmp_path)
    assert said.endswith("\ninterrupted\n")
    assert "Traceback" not in said
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"rows.parquet": "old"}


def test_a_command_ends_though_a_library_swallows_interrupts_while_it_imports(tmp_path):
    (tmp_path / "large.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    code = """
        import contextlib, signal, sys, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        import dotime
        from dotime.cli import main

        def validate(_, **options):
            with contextlib.suppress(KeyboardInterrupt):
                import large
            for _ in range(1000):
                time.sleep(0.01)

        dotime.validate, sys.stderr = validate, sys.stdout
        main(["validate", "demo"])
    """
    assert run_python(code, status=130, cwd=tmp_path) == "\ninterrupted\n"


@pytest.mark.parametrize("moment", ["starting", "working"])
def test_workers_are_silent_when_a_terminal_interrupts_them_all(moment):
    code = """
import multiprocessing, time

def press():
    os.killpg(0, signal.SIGINT)

def model(problem, moment=sys.argv[1]):
    if problem.id == 0 and moment == "working":
        time.sleep(0.5)  # for the other worker to be idle
        press()
    time.sleep(60 * (problem.id == 0))
    return [0.0]

def press_once_they_exist():
    while not multiprocessing.active_children():
        time.sleep(0.01)
    time.sleep(0.05)
    press()

os.dup2(1, 2)
if sys.argv[1] == "starting":
    threading.Thread(target=press_once_they_exist).start()
try:
    dotime.evaluate(model, suite[:40], workers=2, on_error="record")
except KeyboardInterrupt:
    print("interrupted")
"""
    # In a session of its own, so that the signal reaches no other process.
    assert run_python(PRELUDE + code, moment, start_new_session=True) == "interrupted\n"


def test_an_error_after_the_first_rows_is_the_querys_own(demo):
    with pytest.raises(dotime.UsageError, match=r"^Invalid Input Error: late"):
        demo.query("SELECT if(range > 3000000, error('late'), 0) FROM range(4000000)")
