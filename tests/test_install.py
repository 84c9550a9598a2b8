"""An environment that cannot work gets its remedy, and nothing else."""

import os
import shutil
import subprocess

import pytest

from tests.support import ROOT, run_python

pytestmark = pytest.mark.slow


@pytest.fixture
def numpy_1_and_new_pyarrow(tmp_path):
    """An environment that seems to have NumPy 1, and a pyarrow that fails as 27 does beside it."""
    for name, version in (("numpy", "1.26.4"), ("pyarrow", "27.0.0")):
        folder = tmp_path / f"{name}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (tmp_path / "pyarrow.py").write_text("raise ImportError('pyarrow requires NumPy 2.0 or newer')")
    return os.environ | {"PYTHONPATH": str(tmp_path)}


def test_every_way_in_says_how_to_mend_pyarrow(numpy_1_and_new_pyarrow):
    code = """
        import dotime
        from click.testing import CliRunner
        from dotime.cli import main

        for name in dotime.__all__:
            try:
                getattr(dotime, name)
            except ImportError as error:
                assert "pyarrow<26" in str(error), name
                print(name)
        for words in (["list"], ["query", "SELECT 1", "-s", "demo"], ["info", "demo"]):
            said = CliRunner().invoke(main, words, catch_exceptions=False).stderr
            assert said.startswith("error: ") and "pyarrow<26" in said, words
    """
    refused = run_python(code, env=numpy_1_and_new_pyarrow).split()
    assert {"load_benchmark", "from_arrays", "evaluate", "benchmarks"} <= set(refused)


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("python", ["./old", "./absent"])
def test_make_with_an_old_python_says_one_line_and_leaves_nothing(tmp_path, python):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "old").write_text("#!/bin/sh\necho False\n")
    (tmp_path / "old").chmod(0o755)
    command = ["make", "--no-print-directory", "demo", f"PYTHON={python}"]
    environment = {"PATH": os.environ["PATH"]}  # without the flags of a make that runs the tests
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    (line,) = (done.stdout + done.stderr).splitlines()
    assert done.returncode
    assert f"needs Python 3.11 or later, which {python} is not" in line
    assert not (tmp_path / ".venv").exists()
