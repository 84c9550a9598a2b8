"""The examples of docs/tools.md that need another program, run in that program."""

import pytest

from tests.support import run_python
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.slow

PAGE = ROOT / "docs" / "tools.md"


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
