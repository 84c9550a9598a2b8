"""A program that follows the docs of the last release still runs. They come from git's history."""

import os
import shutil
import subprocess

import pytest

import dotime
from tests import test_docs
from tests.support import ROOT

RELEASE = "8f52a4b"


def git(*words):
    if not shutil.which("git"):
        return ""
    return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, encoding="utf-8").stdout


PAGES = git("grep", "-lE", "^```(python|console)", RELEASE, "--", "README.md", "docs").split()

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PAGES, reason="needs git's history"),
    # It takes minutes, and only that run has the torch and interfere that some examples import.
    pytest.mark.skipif(
        "DOTIME_REFERENCE_PYTHON" not in os.environ, reason="run by tests/conformance/run"
    ),
]
reader = test_docs.reader


@pytest.fixture
def released(tmp_path_factory):
    def write(name):
        page = tmp_path_factory.mktemp("released") / "page.md"
        page.write_text(git("show", name))
        return page

    return write


@pytest.mark.usefixtures("reader")
@pytest.mark.parametrize("name", PAGES)
def test_a_released_pages_examples_run(released, name):
    test_docs.test_a_pages_examples_run(released(name))


def test_each_released_query_has_an_answer(released):
    queries = test_docs.blocks(released(f"{RELEASE}:docs/sql.md"), "sql")
    assert queries
    for sql in queries:
        assert len(dotime.query(sql, suites="demo")), sql
