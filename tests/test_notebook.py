"""In a real Jupyter kernel, where DuckDB, pickling and progress bars all behave differently."""

import json

import pytest

from tests.support import run_python

pytestmark = pytest.mark.slow

CELLS = {
    "import dotime; suite = dotime.load_benchmark('demo'); suite": "BenchmarkSuite(demo@1.0.0",
    "suite[3]": "shape=(60, 3)",
    "dotime.query('SELECT structure, avg(effect) FROM episodes', suites=suite)": "back_door",
    "dotime.validate(suite[:5])": "demo@1.0.0: valid",
    "def one(problem): return 1\ndotime.evaluate(one, suite[:5], workers=2)": "one on demo@1.0.0",
}


def test_each_cell_shows_something_useful():
    code = """
        import json, sys, nbclient
        from nbformat.v4 import new_code_cell, new_notebook
        notebook = new_notebook(cells=[new_code_cell(source) for source in sys.argv[1:]])
        cells = nbclient.NotebookClient(notebook).execute().cells
        results = [out for cell in cells for out in cell.outputs if "execution_count" in out]
        print(json.dumps([result.data["text/plain"] for result in results]))
    """
    shown = json.loads(run_python(code, *CELLS))
    for text, expected in zip(shown, CELLS.values(), strict=True):
        assert expected in text
