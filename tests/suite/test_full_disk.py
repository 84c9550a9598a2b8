"""A limit on the size of files stands in for a full disk, which a test cannot count on making."""

import pytest

import dotime
from tests.simulators import make
from tests.support import ROOT, run_python, snapshot

pytestmark = pytest.mark.slow
pytest.importorskip("resource")

CODE = """
    import resource, sys, dotime
    from tests.simulators import make
    out, tidy = sys.argv[2:]
    suite = dotime.from_arrays(**make(0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
    try:
        eval(sys.argv[1])
    except dotime.StorageError as error:
        print(error)
"""


@pytest.mark.parametrize(
    ("call", "path"),
    [
        ("suite.save(out, overwrite=True)", "{out}:"),
        ("dotime.build(make, 2, out, overwrite=True)", "{out}:"),
        ("dotime.build(make, 2, out, overwrite=True, workers=2)", "{out}:"),
        ("dotime.convert(tidy, out=out, overwrite=True)", "a temporary file in"),
    ],
)
def test_the_error_names_the_path_and_the_old_suite_stays(tmp_path, cache, call, path):
    old = dotime.build(make, 1, tmp_path / "s")
    tidy, before = dotime.export(old, tmp_path / "tidy"), snapshot(old.path)
    said = run_python(CODE, call, old.path, tidy, cwd=ROOT)
    assert said.startswith(f"cannot write {path.format(out=old.path)}")
    assert snapshot(old.path) == before
