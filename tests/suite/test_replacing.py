import json
import os
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

import dotime
from dotime.files import staging_folder
from dotime.format import writer
from dotime.places import folder as folder_place
from dotime.places.replacement import publish
from dotime.store import indexing, reader
from dotime.suite import inventory
from tests.simulators import make
from tests.support import python_command, snapshot

SUITE_FILES = ["dotime-index.bin", "manifest.json", "shard-0000.parquet"]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.slow
def test_the_folder_and_its_other_files_stay_where_they_are(demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    demo[:5].save(".")
    assert names(tmp_path) == SUITE_FILES
    for path in tmp_path.iterdir():
        path.chmod(0o640)
    with Path("train.log").open("w") as log:
        demo[:2].save(".", overwrite=True)
        log.write("kept")
    assert Path("train.log").read_text() == "kept"
    assert list(dotime.open_suite(".")) == list(demo[:2])
    Path("train.log").unlink()
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o640] * 3


@pytest.mark.slow
@pytest.mark.parametrize("keep_names", [False, True])
def test_a_kill_at_any_step_leaves_one_whole_suite(demo, tmp_path, monkeypatch, keep_names):
    monkeypatch.setattr(writer, "SHARD_EPISODES", 2)
    folder, new = demo[:5].save(tmp_path / "s").path, demo[5:8].save(tmp_path / "new").path
    published, kills, numbers = snapshot(new), [], count()

    def copying(act):
        def step(*arguments, **options):
            kills.append(shutil.copytree(folder, tmp_path / f"kill-{next(numbers)}"))
            return act(*arguments, **options)

        return step

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        publish(new, folder, replace=True, keep_names=keep_names)
    assert (snapshot(folder) == published) is keep_names
    found = []
    for left in {tuple(names(kill)): kill for kill in kills}.values():
        found.append(list(dotime.open_suite(left)))
        assert found[-1] in (list(demo[:5]), list(demo[5:8]))
        demo[:1].save(left, overwrite=True)
        assert len(names(left)) == 3
    assert {len(episodes) for episodes in found} == {5, 3}


def test_a_suite_that_the_earlier_release_moved_aside_is_recovered(demo, cache):
    demo[:5].save(cache / "mine-1", name="mine", version="1")
    for act in (inventory.clean, lambda _: dotime.open_suite(cache / "mine-1")):
        (cache / "mine-1").rename(cache / ".mine-1.dotime-previous")
        act(cache)
        assert names(cache / "mine-1") == SUITE_FILES


def test_cleaning_the_cache_spares_live_writers(demo, cache):
    folder = demo[:2].save(cache / "mine-1", name="mine", version="1").path
    places = [cache, folder, cache / ".derived" / "suites"]
    for place in places:
        with staging_folder(place / "x") as live:
            (dead := place / ".0.dotime-partial").write_text("half")
            os.utime(dead, (0, 0))
            inventory.clean(cache)
            assert (live.exists(), dead.exists()) == (True, False)


@pytest.mark.slow
def test_a_failed_clean_up_does_not_fail_a_published_build(tmp_path, monkeypatch, caplog):
    def forbid(_):
        raise PermissionError("no deleting")

    monkeypatch.setattr(folder_place, "discard", forbid)
    monkeypatch.setattr("dotime.places.replacement.discard", forbid)
    assert len(dotime.build(make, 2, tmp_path / "s")) == 80
    assert list(dotime.build(make, 1, tmp_path / "s", overwrite=True)) == list(
        dotime.from_arrays(**make(0))
    )
    assert "was written, but some files" in caplog.text


def once_after(monkeypatch, module, name, act, *, before=False):
    original = getattr(module, name)

    def call(*arguments, **options):
        monkeypatch.setattr(module, name, original)
        result = None if before else original(*arguments, **options)
        act()
        return original(*arguments, **options) if before else result

    monkeypatch.setattr(module, name, call)


def test_a_save_never_returns_the_next_writers_suite(demo, tmp_path, monkeypatch):
    once_after(
        monkeypatch, folder_place, "publish", lambda: demo[2:4].save(tmp_path, overwrite=True)
    )
    saved = demo[:2].save(tmp_path)
    with pytest.raises(dotime.DataError, match="was replaced"):
        saved.query("FROM queries")
    assert list(dotime.open_suite(tmp_path)) == list(demo[2:4])


def test_a_suite_replaced_while_it_is_indexed_opens_as_the_new_one(demo, tmp_path, monkeypatch):
    folder, cold = demo[:2].save(tmp_path / "s").path, tmp_path / "cold"
    (folder / "dotime-index.bin").unlink()

    def replace():
        demo[2:4].save(folder, overwrite=True)

    once_after(monkeypatch, indexing, "write_index", replace, before=True)
    assert list(dotime.open_suite(folder, cache_dir=cold)) == list(demo[2:4])


def test_arrays_of_a_suite_replaced_meanwhile_say_so(demo, tmp_path, cache, monkeypatch):
    old = dotime.open_suite(demo[:2].save(tmp_path / "s").path)

    def replace():
        demo[2:4].save(old.path, overwrite=True)

    once_after(monkeypatch, reader, "read_batches", replace)
    with pytest.raises(dotime.DataError, match="was replaced"):
        old[0]


WORKER = """
    import collections, json, random, sys, time, dotime
    demo, folder, role = dotime.load_benchmark("demo"), sys.argv[1], int(sys.argv[2])
    sql = '''SELECT y_true, value FROM queries JOIN observations USING (episode, var, step)
             WHERE regime = 'int' ORDER BY 1'''
    def contents(suite):
        return suite.query(sql).rows(), [(e.x_int.tobytes(), e.structure) for e in suite]
    parts = [demo[k : k + 2] for k in (0, 2, 4)]
    wanted, seen = list(map(contents, parts)), collections.Counter()
    rng, end = random.Random(role), time.time() + float(sys.argv[3])
    while time.time() < end:
        suite = dotime.open_suite(folder) if role == 3 else parts[role].save(folder, overwrite=True)
        try:
            is_right = contents(suite) in (wanted if role == 3 else [wanted[role]])
            seen["right" if is_right else "wrong"] += 1
        except dotime.DotimeError as error:
            seen["replaced" if "was replaced" in str(error) else str(error)] += 1
        if role < 3:  # with no pauses, nearly every read would end in "replaced"
            time.sleep(rng.choice([0, 0, 0, 2]) * rng.random())
    print(json.dumps(seen))
"""


def stress(folder, seconds):
    """What three writers and a reader saw."""
    commands = [python_command(WORKER, folder, role, seconds) for role in range(4)]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    return [json.loads(worker.communicate()[0]) for worker in workers]


@pytest.mark.slow
def test_three_writers_and_a_reader_see_no_wrong_row_and_no_damage(demo, tmp_path):
    demo[:2].save(tmp_path / "s")
    for seen in stress(tmp_path / "s", 3):
        assert seen
        assert set(seen) <= {"right", "replaced"}
    assert dotime.validate(tmp_path / "s")
    assert len(names(tmp_path / "s")) == 3


@pytest.mark.slow
@pytest.mark.parametrize("file", ["manifest.json", "shard-0000.parquet"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"PAR1")])
def test_a_damaged_suite_that_was_made_on_the_way_is_rebuilt(cache, benchmark_folder, file, damage):
    for load in (
        lambda: dotime.load_benchmark("demo"),
        lambda: dotime.open_suite(benchmark_folder),
    ):
        before = snapshot(folder := load().path)
        damage(folder / file)
        assert snapshot(load().path) == before


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid these names")
def test_a_folder_name_that_is_not_utf8_is_named(demo, tmp_path):
    copy = shutil.copytree(demo.path, tmp_path / "caf\udce9")
    for act in (lambda: dotime.open_suite(copy), lambda: demo[:2].save(copy / "below")):
        with pytest.raises(dotime.UsageError, match="not UTF-8"):
            act()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid these names")
def test_a_name_that_duckdb_cannot_take_matters_only_for_the_cache(demo, tmp_path):
    saved = demo[:2].save(tmp_path / "a\\[b]")
    assert saved.query("FROM observations").height == demo[:2].query("FROM observations").height
    with pytest.raises(dotime.UsageError, match="backslash"):
        dotime.open_suite(saved.path, cache_dir=tmp_path / "c\\[d]").query("FROM observations")
