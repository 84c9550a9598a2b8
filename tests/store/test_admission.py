import json
import os
import pickle
import shutil

import pytest

import dotime
from tests.support import intervention, row, run_python, snapshot, write_json, write_release


@pytest.fixture
def folder(tmp_path, cache):
    return write_release(tmp_path / "suite", [row(0), row(1)], [row(2), row(3)])


def refused(folder, message):
    before = snapshot(folder)
    with pytest.raises(dotime.DataError, match=message):
        dotime.open_suite(folder)
    assert snapshot(folder) == before


def flip_a_byte(path):
    """Leaves the size and the mtime as they were."""
    status, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 4] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def profile(name, **params):
    return intervention(value={"kind": "profile", "name": name, "params": params})


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"x_obs": [1.0] * 29}, "x_obs has 29 values, but its shape needs 10 x 3"),
        ({"x_int": None}, "x_int has 0 values"),
        ({"obs_times": [1.0, 2.0]}, "obs_times has 2 values"),
        ({"obs_times": [1.0] * 10}, "obs_times are not finite and strictly increasing"),
        ({"obs_mask": [True]}, "obs_mask has 1 values"),
        ({"n_vars": 0}, "length 10 and n_vars 0 must both be positive"),
        ({"y_true": [1.0, 2.0]}, "query_target, query_time and y_true have 1, 1 and 2"),
        ({"query_target": [3]}, "query_target 3 is outside"),
        ({"metadata_json": '{"query_time_idx": [10]}'}, "the query's row 10 is outside"),
        ({"metadata_json": '{"query_time_idx": [-1]}'}, "the query's row -1 is outside"),
        ({"metadata_json": '{"query_time_idx": [1, 2]}'}, "metadata.query_time_idx has 2"),
        ({"metadata_json": "{}", "query_time": [55.0]}, r"query_time \[55.0\].* is outside"),
        ({"metadata_json": "{broken"}, "metadata_json: Invalid JSON"),
        ({"metadata_json": "[]"}, "metadata_json: .*dictionary"),
        ({"metadata_json": "[" * 5000}, "metadata_json: .*recursion limit"),
        ({"metadata_json": '{"graph": {"edges": [[0]]}}'}, r"metadata_json.graph.edges\[0\]"),
        ({"intervention_json": ""}, "intervention_json: Invalid JSON"),
        ({"intervention_json": intervention(kind="gentle")}, "intervention_json.intervention_type"),
        ({"intervention_json": intervention(times=[10])}, "the intervention's step 10 is outside"),
        ({"intervention_json": intervention(targets=[-1])}, "the intervention's target -1"),
        ({"intervention_json": profile("StepIntervention", when=1)}, "intervention_json.values"),
        ({"intervention_json": profile("Unheard")}, "intervention_json.values.profile.name"),
    ],
)
def test_a_bad_row_is_named_with_its_file_and_cause(tmp_path, cells, cause):
    folder = write_release(tmp_path, [row(0), row(1)], [row(2), row(3) | cells])
    refused(folder, rf"shard-0001\.parquet: episode 3: {cause}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"schema_version": "3"}, "unknown schema version '3'"),
        ({"dotime": {"format": 2}}, "upgrade dotime"),
        ({"n_episodes": 5}, "n_episodes is 5, but its shards hold 4"),
        ({"name": None}, "name: Input should be a valid string"),
        ({"shards": ["a"]}, r"shards\[0\]: Input should be a valid dictionary"),
        ({"shards": [{"file": "shard-0000.parquet"}] * 2}, "listed twice"),
        *(
            ({"shards": [{"file": path}]}, "leaves the suite's folder")
            for path in ("../x.parquet", "/x.parquet", "a/../../x", "..\\x", "C:x", "")
        ),
    ],
)
def test_a_bad_manifest_is_refused(folder, change, message):
    path = folder / "manifest.json"
    write_json(path, json.loads(path.read_text()) | change)
    refused(folder, rf"manifest\.json: .*{message}")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_byte, "its md5 is [0-9a-f]{32}, but the manifest says [0-9a-f]{32}"),
        (os.unlink, "the manifest lists this shard, but it is missing"),
        (lambda path: os.truncate(path, 500), "truncated or damaged"),
    ],
)
@pytest.mark.parametrize("opened_before", [False, True])
def test_a_damaged_shard_is_refused(folder, damage, message, opened_before):
    earlier = dotime.open_suite(folder) if opened_before else None
    damage(folder / "shard-0001.parquet")
    refused(folder, rf"shard-0001\.parquet: {message}")
    if earlier:
        for use in (lambda: earlier.query("FROM episodes"), earlier.scan, lambda: earlier[3]):
            with pytest.raises(dotime.DataError, match=message):
                use()


@pytest.mark.slow
def test_a_replaced_suite_is_read_afresh_and_its_old_handles_refuse(folder):
    old = dotime.open_suite(folder)
    reference, frame = pickle.dumps(old), old.scan("effects")
    each_view = [f"FROM {view} ORDER BY ALL" for view in ("episodes", "observations", "effects")]
    before = [old.query(sql).rows() for sql in each_view]
    with dotime.connect(old) as connection:
        write_release(folder, [row(9), row(8)], [row(7), row(6)])
        # A connection reads copies, so it keeps the old suite whole and mixes in nothing new.
        assert [connection.sql(sql).fetchall() for sql in each_view] == before
    assert dotime.open_suite(folder)[0].scm_id == 9
    for use in (lambda: old[0], lambda: pickle.loads(reference), frame.collect):
        with pytest.raises(dotime.DataError, match="replaced after it was opened"):
            use()


@pytest.mark.slow
def test_derived_files_are_disposable_and_never_in_the_suite(folder, cache):
    before, suite = snapshot(folder), dotime.open_suite(folder)
    expected = suite[3].x_obs
    for path in cache.rglob("*.*"):
        if path.is_file():
            os.truncate(path, path.stat().st_size // 2)
    assert (dotime.open_suite(folder)[3].x_obs == expected).all()
    shutil.rmtree(cache)
    assert suite.query("SELECT count(*) FROM episodes").item() == 4
    assert suite[0].scm_id == 0
    assert snapshot(folder) == before


@pytest.mark.slow
def test_a_damaged_index_is_rebuilt(folder, cache):
    expected = dotime.query("FROM episodes", suites=folder)
    with next(cache.glob(".derived/index/*.parquet")).open("r+b") as index:
        index.seek(4)
        index.write(bytes(500))
    assert dotime.query("FROM episodes", suites=folder).equals(expected)


@pytest.mark.parametrize("cells", [{"file_index": 1}, {"x_obs": [1] * 30}])
def test_a_column_that_the_engines_would_misread_is_refused(tmp_path, cells):
    refused(write_release(tmp_path, [row(**cells)]), f"the column .*{next(iter(cells))}")


@pytest.mark.slow
def test_a_warm_query_imports_only_its_engines(folder):
    dotime.open_suite(folder)
    code = """
        import sys, dotime
        dotime.query("SELECT structure, avg(effect) FROM episodes", suites=sys.argv[1])
        print(*sorted({"pandera", "pyarrow", "numpy", "scipy", "requests"} & set(sys.modules)))
    """
    assert run_python(code, folder).strip() == ""


def obey_permissions():
    """Root writes anywhere, until it gives up the capability to."""
    import ctypes

    if os.geteuid() == 0:
        capbset_drop, dac_override = 24, 1
        assert ctypes.CDLL(None).prctl(capbset_drop, dac_override, 0, 0, 0) == 0


@pytest.mark.slow
@pytest.mark.parametrize("warm", [False, True])
def test_a_read_only_suite_and_cache_work(folder, cache, tmp_path, warm):
    cache.mkdir()
    if warm:
        dotime.open_suite(folder)
    paths = [folder, *folder.rglob("*"), cache, *cache.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    (temporary := tmp_path / "tmp").mkdir()
    code = """
        import os, sys, dotime
        assert not os.access(os.environ["DOTIME_CACHE"], os.W_OK)
        suite = dotime.open_suite(sys.argv[1])
        print(suite[3].x_obs.shape, len(suite.query("FROM observations")))
        print(len(dotime.load_benchmark("demo")))
    """
    try:
        env = os.environ | {"TMPDIR": str(temporary)}
        assert (
            run_python(code, folder, preexec_fn=obey_permissions, env=env) == "(10, 3) 240\n200\n"
        )
    finally:
        for path in paths:
            path.chmod(0o755)
    assert not list(temporary.iterdir())
