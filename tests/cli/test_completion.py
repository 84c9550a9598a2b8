"""Shell completion, in a real bash with the line that the docs give."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, row, write_release

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("bash"), reason="no bash")]

# Outside a terminal `compopt` cannot run, so it prints the request for file names instead.
PRESS_TAB = """
compopt() { echo "$2"; }
COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
$(complete -p dotime | sed 's/.*-F \\([^ ]*\\).*/\\1/') dotime
echo "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("qu", "query"),
        ("export demo --to p", "parquet"),
        ("query --suite de", "demo"),
        ("cache remove mi", "mine"),
        ("download dot-W", "dot-Wide-v1"),
        ("schema e", "edges effects episodes"),
        ("evaluate demo --model VARX", "VARX"),
        ("convert ru", "default"),
        ("info ./fol", "default"),
    ],
)
def test_bash_completes(cache, typed, offered):
    write_release(cache / "mine-1.0.0", [row()])
    [setup] = re.findall(r"(?m)^eval .*bash_source.*", (ROOT / "docs/guides/tools.md").read_text())
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", "-c", setup + PRESS_TAB, "bash", "dotime", *typed.split()]
    done = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == (offered, "")
