"""What a notebook shows. One test runs in a real Jupyter kernel, where DuckDB, pickling and
progress bars all behave differently.
"""

import json
from html.parser import HTMLParser

import numpy as np
import pytest

import dotime
from tests.support import random_suite, run_python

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
        print(json.dumps([result.data for result in results]))
    """
    shown = json.loads(run_python(code, *CELLS))
    for forms, expected in zip(shown, CELLS.values(), strict=True):
        assert expected in forms["text/plain"]
        assert "<table" in forms["text/html"]


class Page(HTMLParser):
    """The tags and the texts of an object's HTML."""

    def __init__(self, thing):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(thing._repr_html_())

    def handle_starttag(self, tag, _):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


def test_users_text_is_shown_as_text(tmp_path):
    text = '<img src=x>&amp;"'
    x_obs = np.random.default_rng(0).normal(size=(6, 8, 2))
    driven = np.zeros((6, 8, 2), bool)
    driven[:, 4:, 0] = True
    suite = dotime.from_arrays(
        x_obs=x_obs,
        x_int=np.where(driven, 1, x_obs + (np.arange(8) >= 4)[:, None]),
        driven=driven,
        var_names=[text, f"{text}2"],
        episodes={"structure": [text] * 6, text: [text] * 6},
    ).save(tmp_path / "suite", description=text)
    file = tmp_path / f"{text}.parquet"
    suite.scan("queries").drop("step").sink_parquet(file)
    results = dotime.evaluate("Mean", suite, name=text)
    for thing in (suite, suite[0], results, dotime.validate(file, view="queries")):
        page = Page(thing)
        assert page.tags <= {"div", "p", "strong", "small", "table", "tr", "th", "td"}
        assert any(text in shown for shown in page.texts)


def test_the_tables_describe_the_selection_and_stay_small(demo):
    texts = Page(demo[:60]).texts
    assert "60 of 200 episodes" in texts[0]
    assert texts[texts.index("structures") + 1] == "back_door, front_door"
    assert "0 of 200" in Page(demo[:0]).texts[0]
    for episode in random_suite(0)[0]:
        assert f"{episode.length} steps, {episode.n_vars} variables" in Page(episode).texts
    episode.metadata |= {f"key {number}": "long " * 1000 for number in range(1000)}
    assert len(episode._repr_html_()) < 20_000
