import json
import math
import pickle
import random
import zipfile

import numpy as np
import pytest

import dotime
from dotime.format import writer
from dotime.interfere import document
from tests.support import (
    assert_engines_agree,
    assert_same_views,
    interfere_document,
    snapshot,
    write_json,
)

pytestmark = pytest.mark.usefixtures("cache")
DOCUMENT = interfere_document()


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def with_cell(key, value, row=3):
    states = [list(cells) for cells in DOCUMENT[key]]
    states[row][1] = value
    return {key: states}


@pytest.mark.slow
def test_a_file_is_an_episode(benchmark_folder):
    suite = dotime.convert(benchmark_folder, name="interfere")
    facts = "SELECT name, structure, unit, variant, onset_step, treated, shared_noise FROM episodes"
    assert dotime.query(facts).rows()[2] == ("Low/A", "A", "A", "Low", 30, [1], None)
    episode = suite["Low/A"]
    history = DOCUMENT["initial_condition_states"][:-1] + DOCUMENT["train_states"][:-1]
    assert episode.x_obs.tolist() == history + DOCUMENT["forecast_states"]
    assert episode.x_int.tolist() == history + DOCUMENT["causal_resp_states"]
    assert episode.intervention.values.tolist() == [[r[1]] for r in DOCUMENT["causal_resp_states"]]
    assert episode.y_true.tolist() == [r[2] for r in DOCUMENT["causal_resp_states"][1:]]
    one = suite.take(["Low/A"])
    roles = one.query("SELECT role FROM variables ORDER BY var")["role"].to_list()
    assert roles == ["driver", "treatment", "observed", "driver"]
    phases = one.query("SELECT phase, count(DISTINCT step) FROM observations")
    assert dict(phases.rows()) == {"initial": 1, "train": 29, "forecast": 6}
    assert_engines_agree(suite)
    both = dotime.query("SELECT count(DISTINCT suite) FROM effects", suites=["interfere", "demo"])
    assert both.item() == 2


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"target_idx": None, "extra": {"n": [10**30, -0.0, None, "ü", math.nan]}, "keys": True},
        with_cell("causal_resp_states", math.nan) | with_cell("train_states", -math.inf, -1),
        with_cell("forecast_states", -0.0) | with_cell("train_states", 5e-324),
        {"initial_condition_times": [], "initial_condition_states": []},
        {"initial_condition_times": [1], "initial_condition_states": [[1.0, 0.0, 1.0, 0.0]]},
        {"initial_condition_times": [-2, -1]},
        {"train_times": [*DOCUMENT["train_times"][:-1], 3.9 + 1e-14]},
        {"train_exog_idxs": [], "forecast_exog_idxs": []},
    ],
)
def test_export_writes_the_source_again(tmp_path, changes):
    source = write_json(tmp_path / "Low" / "ü.json", DOCUMENT | changes)
    suite = dotime.convert(source).save(tmp_path / "saved", name="renamed")
    assert dotime.validate(suite)
    dotime.export(suite, tmp_path / "out", to="interfere")
    assert (tmp_path / "out" / "Low" / "ü.json").read_text() == source.read_text()


@pytest.mark.slow
def test_with_no_target_every_endogenous_column_is_queried(tmp_path):
    drivers = {"train_exog_idxs": [], "forecast_exog_idxs": [], "causal_resp_exog_idxs": [3, 1]}
    content = {key: value for key, value in (DOCUMENT | drivers).items() if key != "target_idx"}
    suite = dotime.convert(write_json(tmp_path / "a.json", content))
    assert suite.query("SELECT var, count(*) FROM queries ORDER BY 1").rows() == [(0, 5), (2, 5)]
    assert "target_idx" not in suite[0].scenario.document


@pytest.mark.slow
def test_a_scenario_has_the_documented_keys_and_signals(benchmark_folder):
    from_suite = dotime.open_suite(benchmark_folder)["Low/A"].scenario
    from_file = dotime.interfere.load_benchmark(benchmark_folder / "Low" / "A.json")
    for data in (from_suite, pickle.loads(pickle.dumps(from_file))):
        assert data["train_t"] is data.train_t
        assert {key: np.asarray(data[key]).tolist() for key in DOCUMENT} == DOCUMENT
        assert data.do_intervention.iv_idxs == [3, 1, 0]
        driven = data.do_intervention.eval_at_times(data.forecast_t)
        np.testing.assert_array_equal(driven, data.causal_resp_states[:, [3, 1, 0]])
        halfway = (data.train_states[-2] + data.forecast_states[0])[[3, 0]] / 2
        np.testing.assert_allclose(data.obs_intervention.eval_at_times([3.85])[0], halfway)


def test_the_same_inputs_give_the_same_shards_in_any_order(benchmark_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 5000)
    files = [*benchmark_folder.glob("*/*.json"), benchmark_folder / "Low"]
    dotime.convert(str(benchmark_folder / "**" / "*.json"), name="x", out=tmp_path / "a")
    random.Random(0).shuffle(files)
    dotime.convert(files, name="x", out=tmp_path / "b")
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")
    assert len(snapshot(tmp_path / "a")) == 4  # the manifest, the index, and two shards


@pytest.mark.slow
def test_litter_and_the_way_a_file_is_saved_make_no_difference(benchmark_folder, tmp_path):
    members = {".DS_Store": "x", "__MACOSX/bench/Low/._A.json": "x", "bench/Low/._A.json": "x"}
    for path in benchmark_folder.glob("*/*.json"):
        content = json.loads(path.read_text(), parse_int=float)
        text = json.dumps(content, indent=2, ensure_ascii=False)
        members[f"bench/{path.parent.name}/{path.stem}.JSON"] = "\ufeff" + text.replace(
            "\n", "\r\n"
        )
    (benchmark_folder / "Low" / "._B.json").write_bytes(b"\0")
    archive = zipped(tmp_path / "it's [1].ZIP", members)
    assert_same_views(dotime.convert(archive), dotime.convert(benchmark_folder))


def test_names_take_more_folders_only_where_needed(tmp_path):
    for name in ("one/Low/A", "two/Low/A", "two/Low/B"):
        write_json(tmp_path / "in" / f"{name}.json", DOCUMENT)
    suite = dotime.convert(tmp_path / "in")
    assert [episode.name for episode in suite] == ["Low/B", "one/Low/A", "two/Low/A"]
    twins = zipped(tmp_path / "t.zip", {"A.json": "{}", "A.JSON": "{}"})
    with pytest.raises(dotime.DataError, match="would get the same episode name"):
        dotime.convert(twins)


@pytest.mark.slow
def test_a_source_is_converted_on_the_way_once(benchmark_folder):
    first = dotime.open_suite(benchmark_folder)
    written = (first.path / "manifest.json").stat().st_mtime_ns
    assert dotime.query("SELECT count(*) FROM episodes", suites=benchmark_folder).item() == 4
    assert (
        dotime.open_suite(benchmark_folder).path / "manifest.json"
    ).stat().st_mtime_ns == written
    write_json(benchmark_folder / "Low" / "A.json", DOCUMENT | {"target_idx": 0})
    assert dotime.open_suite(benchmark_folder)["Low/A"].query_target[0] == 0


FAULTS = {
    r"train_states: ragged rows: row 29 has 1 values": {
        "train_states": [*DOCUMENT["train_states"][:-1], [1.0]]
    },
    r"forecast_states: 5 rows, but forecast_times has 6": {
        "forecast_states": DOCUMENT["forecast_states"][1:]
    },
    r"forecast_states: 2 columns": {"forecast_states": [[0.5, 0.5]] * 6},
    r"train_times\[1\]: times out of order": {"train_times": DOCUMENT["train_times"][::-1]},
    r"train_times\[0\]: times out of order": {"initial_condition_times": [5, 6]},
    r"causal_resp_times: differs": {"causal_resp_times": [4, 5, 6, 7, 8, 9]},
    r"target_idx: index 4 is out of range": {"target_idx": 4},
    r"forecast_exog_idxs: index -1 is out of range": {"forecast_exog_idxs": [-1]},
    r"causal_resp_exog_idxs: must hold": {"causal_resp_exog_idxs": [3, 0]},
    r"train_exog_idxs\[0\]: .*integer": {"train_exog_idxs": ["a"]},
    r"train_states\[3\]\[1\]: \"1.5\" is not a number": with_cell("train_states", "1.5"),
    r"train_states\[3\]\[1\]: null is not a number": with_cell("train_states", None),
    r"train_states\[3\]\[1\]: true is not a number": with_cell("train_states", True),
    r"train_states\[3\]\[1\]: \d+ is too large": with_cell("train_states", 2**53 + 1),
    r"train_states: expected a list, found None": {"train_states": None},
    r"train_states\[0\]: expected a row": {"train_states": [1.0] * 30},
    r"metadata: nested deeper": {"metadata": json.loads("[" * 150 + "]" * 150)},
}


@pytest.fixture
def mixed(benchmark_folder, tmp_path):
    """Sources with four good files and one of every fault, and the message for each."""
    causes = {f"{number}.json: {cause}" for number, cause in enumerate(FAULTS)}
    for number, changes in enumerate(FAULTS.values()):
        write_json(benchmark_folder / "Bad" / f"{number}.json", DOCUMENT | changes)
    lacking = {key: value for key, value in DOCUMENT.items() if key != "train_times"}
    members = {"lacking.json": json.dumps(lacking), "cut.json": "{", "../../out.json": "{}"}
    (tmp_path / "page.zip").write_text("<!DOCTYPE html><html>Virus scan warning</html>")
    causes |= {
        "lacking.json: train_times: the key is missing",
        "cut.json: not valid JSON",
        "out.json: the member's path leaves the archive",
        "page.zip: not a zip archive: it is an HTML page",
    }
    return [benchmark_folder, zipped(tmp_path / "more.zip", members), tmp_path / "page.zip"], causes


def test_every_bad_file_is_reported_in_one_run_and_nothing_is_written(mixed, tmp_path):
    sources, causes = mixed
    before = snapshot(tmp_path)
    with pytest.raises(dotime.DataError, match=f"{len(causes)} bad files") as error:
        dotime.convert(sources, out=tmp_path / "out")
    for cause in causes:
        assert error.match(cause)
    assert snapshot(tmp_path) == before
    assert not (tmp_path / "out").exists()


def test_skip_bad_converts_the_rest_and_records_what_it_left_out(mixed):
    sources, causes = mixed
    suite = dotime.convert(sources, skip_bad=True)
    assert len(suite) == 4
    manifest = json.loads((suite.path / "manifest.json").read_text())
    assert len(manifest["dotime"]["skipped"]) == len(causes)


def test_a_file_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    with (tmp_path / "big.json").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(dotime.DataError, match=r"big\.json: .* over the limit of 64 MiB"):
        dotime.convert(tmp_path / "big.json")
    monkeypatch.setattr(document, "MAX_FILE_BYTES", 1 << 20)
    with pytest.raises(dotime.DataError, match="over the limit of 1 MiB"):
        dotime.convert(zipped(tmp_path / "bomb.zip", {"a.json": " " * (2 << 20)}))


def test_a_failed_overwrite_keeps_the_old_suite(benchmark_folder):
    before = snapshot(dotime.convert(benchmark_folder).path)
    (benchmark_folder / "Low" / "Z.json").write_text("{")
    with pytest.raises(dotime.DataError, match=r"Z\.json"):
        dotime.convert(benchmark_folder, overwrite=True)
    assert snapshot(dotime.load_benchmark("bench").path) == before


@pytest.mark.slow
def test_export_neither_leaves_its_folder_nor_replaces_files(benchmark_folder, tmp_path, demo):
    suite = dotime.open_suite(benchmark_folder)
    with pytest.raises(dotime.UsageError, match=r"already has High/A\.json"):
        dotime.export(suite, benchmark_folder, to="interfere")
    episode = suite[0]
    episode.metadata["dotime"]["name"] = "../escaped"
    with pytest.raises(dotime.DataError, match="leaves the output folder"):
        dotime.export(dotime.BenchmarkSuite(suite.meta, [episode]), tmp_path / "o", to="interfere")
    with pytest.raises(dotime.UsageError, match="not from an Interfere file"):
        dotime.export(demo, tmp_path / "o", to="interfere")
    assert not (tmp_path / "o").exists()
