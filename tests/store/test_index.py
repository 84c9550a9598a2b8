import hashlib
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dotime
from dotime.format import shards
from dotime.store import indexing
from dotime.store.derived import DECODING_VERSION
from dotime.views.engine import sql_file
from tests.support import (
    ROOT,
    arms,
    intervention,
    md5,
    random_suite,
    row,
    write_json,
    write_release,
)

# When this test fails, raise DECODING_VERSION and add its digest. Never change an old one.
CACHED_VIEWS = ("queries", "interventions", "variables", "edges")
DIGESTS = {
    2: "7a735bc894234fda",
    3: "d094f46ce0901160",
    4: "6772a50c34cc458d",
    5: "e114359e361f224b",
}


def test_the_index_does_not_change_while_the_decoding_version_stays(tmp_path):
    x_obs, x_int = (np.arange(30.0).reshape(10, 3) + shift for shift in (1, 2))
    x_int[:5], x_int[5:8, 0] = x_obs[:5], 2
    profile = {"kind": "profile", "name": "StepIntervention", "params": {"step_time": 6}}
    pair = {"x": (x_obs, x_int), "query_time": [7 / 9], "metadata": {"schedule": "poisson"}}
    rows = [
        row(**pair, structure="mediator"),
        row(**pair | {"x": (x_obs * 0, x_int * [1, 0, 1])}),
        row(**pair, var=0, intervention_json=intervention([0, 1], [3, 6, 8], value=profile)),
        row(x=(x_obs, x_int), obs_times=[2.0**t for t in range(10)], obs_mask=[False] * 30),
    ]
    folders = [
        write_release(tmp_path, rows, name="dot-Continuous-v1"),
        *sorted(ROOT.glob("tests/stored/suite-*")),
    ]
    content = [pq.read_table(dotime.open_suite(f).source.index).to_pylist() for f in folders]
    text = json.dumps(
        [content, [sql_file(view).format(index="stored.index") for view in CACHED_VIEWS]]
    )
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == DIGESTS[DECODING_VERSION]


def test_the_first_bad_episode_is_named_whichever_check_finds_it(tmp_path):
    rows = [row(), row(intervention_json=intervention(times=[99])), row(n_vars=0)]
    with pytest.raises(dotime.DataError, match="episode 1: the intervention's step 99"):
        dotime.open_suite(write_release(tmp_path, rows))
    with pytest.raises(dotime.DataError, match=f"episode 0: the intervention's target {2**70}"):
        dotime.open_suite(write_release(tmp_path, [row(intervention_json=intervention([2**70]))]))


def test_the_effect_of_an_episode_leaves_out_self_queries(tmp_path):
    x_obs, x_int = arms()
    x_int[7] = x_obs[7] + [100, 1, 2]

    def asking(*variables):
        cells = row(x=(x_obs, x_int), metadata={"query_time_idx": [7] * len(variables)})
        lists = {"query_time": [7.0] * len(variables), "y_true": x_int[7, variables].tolist()}
        return cells | lists | {"query_target": list(variables)}

    suite = dotime.open_suite(write_release(tmp_path, [asking(0, 1, 2), asking(0)]))
    assert suite.query("SELECT effect FROM episodes ORDER BY episode").rows() == [(1.5,), (None,)]
    assert suite.query("SELECT max(effect), count(effect) FROM queries").row(0) == (100, 4)


@pytest.mark.slow
def test_in_window_follows_a_long_window_with_gaps(tmp_path):
    x = np.ones((200_000, 1))
    cells = row(x=(x, x), var=0, intervention_json=intervention(times=range(3, len(x) - 9, 2)))
    suite = dotime.open_suite(write_release(tmp_path, [cells]))
    driven = suite.query("SELECT step FROM effects WHERE in_window ORDER BY 1")["step"]
    assert driven.to_list() == list(range(3, len(x) - 9, 2))
    assert suite.scan("effects").filter("in_window").sort("step").collect()["step"].equals(driven)


@pytest.mark.slow
def test_generics_families_are_its_variants(tmp_path):
    ids = [0, 1, 2, 3, 8191, 8192, 99_999, *range(50, 90)]
    rows = [row(scm_id=scm_id) for scm_id in [*ids, -1]]
    suite = dotime.open_suite(write_release(tmp_path, rows, name="dot-Generic-100k", seed=20264719))

    def family(scm_id):
        state = np.random.RandomState((20264719 * 1_000_003 + scm_id) % 2**31)
        u = (int.from_bytes(state.bytes(4), "little") & 0xFFFFFF) / 2**24
        return "chain" if u < 0.15 else "regime" if u < 0.3 else "diverse"

    for version in (suite, suite.save(tmp_path / "copy", name="mine")):
        found = version.query("SELECT variant FROM episodes ORDER BY episode")["variant"].to_list()
        assert found == [*map(family, ids), None]
    assert set(found) == {"chain", "regime", "diverse", None}


@pytest.mark.parametrize(
    ("name", "version", "words"),
    [
        ("dot-Identifiability-v1", "1.0.0", "at the onset step"),
        ("dot-Identifiability-v1", "1.1.0", "mediator is 0"),
        ("dot-Identifiability-v1", "1.2.0", "shares runs with version 1.1.0 and dot-Observed"),
        ("dot-Observed-v1", "1.0.0", "shares runs with dot-Identifiability"),
        ("dot-ContinuousIrregular-v1", "1.0.0", "integrator"),
        ("dot-Continuous-v1", "1.0.0", "episode 6774"),
    ],
)
def test_a_suite_carries_its_caveats(tmp_path, name, version, words):
    write_release(tmp_path, [row()], name=name, version=version)
    assert words in " ".join(dotime.query("SELECT caveats FROM suites", suites=tmp_path).item())


def rewritten(folder, **columns):
    shard, manifest = folder / "shard-0000.parquet", folder / "manifest.json"
    table = pq.read_table(shard)
    for name, column in columns.items():
        table = table.set_column(table.schema.get_field_index(name), name, column)
    pq.write_table(table, shard, compression="zstd")
    document = json.loads(manifest.read_text())
    document["shards"][0]["md5"] = md5(shard.read_bytes())
    write_json(manifest, document)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("column", ["x_obs", "y_true"])
def test_a_list_far_longer_than_the_shapes_is_refused_from_the_footer(tmp_path, column):
    zeros = pa.ListArray.from_arrays([0, 5_000_000], np.zeros(5_000_000))
    with pytest.raises(dotime.DataError, match=f"{column} has 5,000,000 values, but .* need 30"):
        dotime.open_suite(rewritten(write_release(tmp_path, [row()]), **{column: zeros}))


@pytest.mark.parametrize(
    ("limit", "cause"), [("MAX_CELLS", "an episode has 30 cells"), ("MAX_EPISODES", "3 episodes")]
)
def test_a_shard_past_a_limit_is_refused(tmp_path, monkeypatch, limit, cause):
    monkeypatch.setattr(shards, limit, 2)
    with pytest.raises(dotime.DataError, match=f"parquet: {cause}, over the limit of 2"):
        dotime.open_suite(write_release(tmp_path, [row()] * 3))


def test_one_long_text_repeated_in_every_row_is_refused_before_it_is_unpacked(tmp_path):
    text = pa.array([json.dumps({"query_time_idx": [7], "note": " " * 900_000})])
    repeated = pa.DictionaryArray.from_arrays(np.zeros(1000, np.int32), text)
    with pytest.raises(dotime.DataError, match="MiB of text, over the limit"):
        dotime.open_suite(
            rewritten(write_release(tmp_path, [row()] * 1000), metadata_json=repeated)
        )


@pytest.mark.parametrize("damage", ["bytes", "type"])
def test_a_damaged_shard_with_no_md5_is_named(tmp_path, damage):
    rows = [row(seed, **{"tier": "high"} if damage == "type" else {}) for seed in range(60)]
    write_release(tmp_path, rows, shards=[{"file": "shard-0000.parquet"}])
    if damage == "bytes":
        shard = tmp_path / "shard-0000.parquet"
        with shard.open("r+b") as file:
            file.seek(pq.read_metadata(shard).row_group(0).column(5).data_page_offset)
            file.write(b"\xff" * 200)
    with pytest.raises(dotime.DataError, match=r"shard-0000\.parquet: truncated or damaged"):
        dotime.open_suite(tmp_path)


@pytest.mark.slow
def test_a_self_query_is_of_a_dose_a_driver_or_the_history(tmp_path):
    x_obs, x_int = arms()
    steps, variables = [7, 7, 7, 4], [0, 1, 2, 2]
    cells = row(metadata={"query_time_idx": steps, "dotime": {"drivers": [1]}})
    cells |= {"query_target": variables, "query_time": [float(step) for step in steps]}
    cells["y_true"] = x_int[steps, variables].tolist()
    suite = dotime.open_suite(write_release(tmp_path, [cells]))
    flags = suite.query("SELECT self_query FROM queries ORDER BY query")["self_query"]
    assert flags.to_list() == [True, True, False, True]
    assert suite.query("SELECT effect FROM episodes").item() == x_int[7, 2] - x_obs[7, 2]
    asked = suite.with_queries({"episode": [0, 0], "var": [1, 2], "step": [8, 2]})
    assert asked.query("SELECT self_query FROM episodes").item()
    assert [asked[0].is_self_query, next(asked.problems()).is_self_query] == [True, True]
    assert [suite[0].is_self_query, next(suite.problems()).is_self_query] == [False, False]


def test_shared_noise_may_be_stated_unknown_or_left_to_the_arms(tmp_path):
    sections = [{"shared_noise": True}, {"shared_noise": None}, {"shared_noise": False}]
    rows = [row(metadata={"query_time_idx": [7], "dotime": section}) for section in sections]
    for number, (own, flags) in enumerate([(rows, [True, None, False]), ([row()], [True])]):
        suite = dotime.open_suite(write_release(tmp_path / str(number), own))
        assert suite.query("SELECT shared_noise FROM episodes").to_series().to_list() == flags


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_shard_read_whole_gives_the_index_of_one_read_in_pieces(seed, tmp_path, monkeypatch):
    suite, _ = random_suite(seed, n=60)
    written = json.dumps(pq.read_table(suite.source.index).to_pylist())
    (suite.path / "dotime-index.bin").unlink()
    monkeypatch.setattr(shards, "BATCH_BYTES", 4000)
    for name, limit in (("whole", 1 << 30), ("pieces", 1)):
        monkeypatch.setattr(indexing, "THREAD_BYTES", limit)
        again = dotime.open_suite(suite.path, cache_dir=tmp_path / name)
        assert json.dumps(pq.read_table(again.source.index).to_pylist()) == written
        assert list(again) == list(suite)
