"""No damage to a derived file, or to the index that a suite carries, gives a wrong value."""

import gc
import json
import multiprocessing
import os
import pickle
import shutil
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import dotime
from dotime.cli import main
from dotime.store import admission, derived, indexing
from tests.simulators import make
from tests.store.far import _quiet_start, url_of  # noqa: F401
from tests.support import assert_same_views, random_suite, row, suite_of, write_json, write_release

ASKED = {"episode": [0, 1], "var": [2, 2], "step": [8, 9]}


def episodes(suite):
    return [(e.x_obs.tobytes(), e.x_int.tobytes(), e.y_true.tolist(), e.metadata) for e in suite]


def rows_of(view):
    return lambda suite: suite.scan(view).collect().rows()


def flip(path, random):
    status, content = path.stat(), bytearray(path.read_bytes())
    content[random.integers(len(content))] ^= 1 << random.integers(8)
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def zipped(folder):
    archive = folder.with_suffix(".zip")
    return archive if archive.exists() else shutil.make_archive(folder, "zip", folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "place", "read"),
    [
        ("receipts/*.json", str, episodes),
        ("index/*.parquet", str, episodes),
        ("index/*.xxh3", str, episodes),
        ("index/*-*.parquet", str, lambda suite: episodes(suite.with_queries(ASKED))),
        ("arrays/*.arrow", str, episodes),
        ("views/*.parquet", str, rows_of("queries")),
        ("scales/*[!3]", str, lambda suite: dotime.evaluate("Mean", suite).pooled["scaled_mae"]),
        ("suites/*/*", zipped, episodes),
        ("manifests/*.json", url_of, lambda suite: episodes(pickle.loads(pickle.dumps(suite)))),
        ("remote/*.parquet", url_of, lambda suite: next(suite.batches(9))["x_int"].tolist()),
        ("remote/*.arrow", url_of, episodes),
    ],
)
def test_a_hundred_flipped_bits_give_no_wrong_value(tmp_path, cache, files, place, read):
    folder = write_release(tmp_path / "suite", [row(0), row(1), row(2)])
    random, right = np.random.default_rng(0), read(dotime.open_suite(place(folder)))
    for _ in range(100):
        paths = sorted(cache.glob(f".derived/{files}"))
        flip(paths[random.integers(len(paths))], random)
        derived.distrust_earlier_checks()  # as in a new process
        assert read(dotime.open_suite(place(folder))) == right


def test_cache_verify_names_and_deletes_a_damaged_derived_file(tmp_path, cache):
    dotime.open_suite(write_release(tmp_path / "suite", [row(0)]))[0]
    [copy] = cache.glob(".derived/arrays/*.arrow")
    flip(copy, np.random.default_rng(0))
    assert f"{copy}: damaged, and deleted" in CliRunner().invoke(main, ["cache", "verify"]).output
    assert not copy.exists()


def index_rows(suite):
    return json.dumps(pq.read_table(suite.source.index).to_pylist())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_the_carried_index_is_the_one_that_the_shards_give(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("dotime.format.writer.SHARD_EPISODES", 7)
    suite, originals = random_suite(seed)
    for number, episode in enumerate(originals[::3]):  # units named like other episodes' ids
        episode.metadata["dotime"] = {"unit": str(number)}
    order = np.random.default_rng(seed).permutation(len(suite))
    saved = suite_of(originals).take(order).save(tmp_path / "first").save(tmp_path / "s")
    with monkeypatch.context() as patch:
        patch.delattr(indexing, "write_index")
        carried = dotime.open_suite(saved.path, cache_dir=tmp_path / "one")
    (saved.path / "dotime-index.bin").unlink()
    assert index_rows(carried) == index_rows(
        dotime.open_suite(saved.path, cache_dir=tmp_path / "2")
    )


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["damaged", "outdated", "of other shards"])
def test_a_carried_index_that_does_not_fit_is_worked_out_again(tmp_path, monkeypatch, fault):
    built, other = (dotime.build(make, [part], tmp_path / str(part)) for part in (1, 2))
    if fault == "damaged":
        flip(built.path / "dotime-index.bin", np.random.default_rng(0))
    elif fault == "outdated":
        monkeypatch.setattr(admission, "DECODING_VERSION", 0)
    else:
        carry(built.path, pq.read_table(other.source.index), of=other.path)
    opened = dotime.open_suite(built.path, cache_dir=tmp_path / "another cache")
    assert not opened.source.stored.key.endswith(admission.CARRIED)
    assert_same_views(opened, dotime.from_arrays(**make(1)))


def carry(folder, index, of):
    """Give a suite this index, with a right checksum and the key of the suite in `of`."""
    footer = pq.read_metadata(folder / "dotime-index.bin").metadata[b"dotime"]
    with indexing.open_index_file(folder / "dotime-index.bin") as file:
        file.write_table(index.replace_schema_metadata())
        file.add_key_value_metadata({"dotime": footer})
    manifest = json.loads((folder / "manifest.json").read_text())
    entry = json.loads((of / "manifest.json").read_text())["dotime"]["index"]
    manifest["dotime"]["index"] = entry | {"checksum": derived.checksum(folder / entry["file"])}
    write_json(folder / "manifest.json", manifest)


@pytest.mark.slow
def test_validate_does_not_trust_a_carried_index(tmp_path):
    built = dotime.build(make, 1, tmp_path / "s")
    index = pq.read_table(built.source.index)
    effects = index["effect"].to_pylist()
    wrong = pa.array([*effects[:7], 99.0, *effects[8:]])
    place = index.schema.get_field_index("effect")
    carry(built.path, index.set_column(place, "effect", wrong), of=built.path)
    assert dotime.query("SELECT max(effect) FROM episodes", suites=built.path).item() == 99
    [failure] = dotime.validate(built.path).failures
    assert (failure.table, failure.episodes) == ("carried index", [7])
    assert dotime.query("SELECT max(effect) FROM episodes", suites=built.path).item() == max(
        effects
    )
    (built.path / "dotime-index.bin").unlink()
    assert dotime.validate(built.path)


@pytest.mark.slow
def test_other_queries_of_a_selection_are_indexed_for_it_alone(demo):
    sql = "SELECT episode, n_vars - 1 AS var, length - 1 AS step FROM episodes WHERE episode != 60"
    few, every = demo.take([150, 60, 7]).with_queries(sql), demo.with_queries(sql)
    assert pq.read_metadata(few.source.index).num_rows == 3
    assert episodes(few) == episodes(every.take(few.ids))
    assert_same_views(few, every.take(few.ids))
    assert dotime.validate(few)


@pytest.mark.slow
def test_a_temporary_suite_goes_with_its_derived_files_when_nothing_refers_to_it():
    suite = dotime.from_arrays(**make(0))
    dotime.evaluate("Mean", suite)
    suite.query("FROM queries")  # which leaves an idle connection
    folder, part, frame = suite.path.parent, suite[:5], suite.scan("episodes")
    del suite
    gc.collect()
    assert len(part.query("FROM observations")) == 5 * 12 * 3 * 2
    del part
    gc.collect()
    assert len(frame.collect()) == 40
    del frame
    gc.collect()
    assert not folder.exists()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_temporary_suite_stays_for_readers_out_of_sight():
    pickled = pickle.dumps(dotime.from_arrays(**make(0)))
    connection = dotime.connect(dotime.from_arrays(**make(1)))
    context = multiprocessing.get_context("fork")
    is_dropped = context.Event()

    def read_later(suite):
        is_dropped.wait(30)
        assert len(list(suite)) == 40

    child = context.Process(target=read_later, args=(dotime.from_arrays(**make(2)),))
    child.start()
    gc.collect()
    is_dropped.set()
    child.join(60)
    assert child.exitcode == 0
    assert len(list(pickle.loads(pickled))) == 40
    assert connection.sql("SELECT count(DISTINCT episode) FROM observations").fetchall() == [(40,)]


@pytest.mark.parametrize("inside", ["", "sent/mine/"])
def test_a_zipped_suite_opens(demo, tmp_path, inside):
    folder = demo[:9].save(tmp_path / "mine").path
    with zipfile.ZipFile(tmp_path / "sent.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in folder.iterdir():
            archive.write(path, inside + path.name)
            archive.writestr(f"__MACOSX/{inside}{path.name}", "litter")
    assert list(dotime.open_suite(tmp_path / "sent.zip")) == list(demo[:9])
    assert dotime.validate(str(tmp_path / "sent.zip"))


def test_a_zip_that_is_not_one_whole_suite_says_why(demo, tmp_path):
    for name in ("a", "b"):
        demo[:2].save(tmp_path / "both" / name)
    with pytest.raises(dotime.UsageError, match="holds several suites: a, b"):
        dotime.open_suite(zipped(tmp_path / "both"))
    (tmp_path / "both/a/shard-0000.parquet").rename(tmp_path / "both/a/other.parquet")
    with pytest.raises(dotime.DataError, match=r"a\.zip: manifest\.json lists shard-0000"):
        dotime.open_suite(zipped(tmp_path / "both" / "a"))
