"""The examples of docs/guides/tools.md that need another program, run in that program."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import run_python
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.slow

PAGE = ROOT / "docs/guides/tools.md"


def test_the_duckdb_cli_opens_an_export_after_the_cache_is_gone(tmp_path, cache):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    if not shutil.which("duckdb", path=path):
        pytest.skip("the DuckDB CLI is not installed")

    def run(line):
        environment = os.environ | {"PATH": path, "HOME": str(tmp_path)}
        return subprocess.check_output(line, shell=True, cwd=tmp_path, env=environment, text=True)

    for session in blocks(PAGE, "console"):
        run(session.removeprefix("$ "))
    shutil.rmtree(cache)
    means, comments, counts = map(run, "".join(blocks(PAGE, "sh")).splitlines())
    assert "back_door" in means
    assert "The time step, from 0." in comments
    assert counts.count("39000") == 2


def test_a_marimo_sql_cell_queries_the_views(tmp_path, monkeypatch):
    pytest.importorskip("marimo")
    [code] = blocks(PAGE, "py")  # apart from the others, since marimo needs it in a file
    check = """
means = app.run()[1]["means"]
import dotime
print(len(means), "<table" in marimo.as_html(dotime.load_benchmark("demo")).text)
"""
    (tmp_path / "notebook.py").write_text(code + check)
    monkeypatch.setenv("HOME", str(tmp_path))  # marimo writes its settings there
    shown = run_python("import runpy; runpy.run_path('notebook.py')", cwd=tmp_path)
    assert shown.splitlines()[-1] == "4 True"
