"""The cache's limit holds, and keeping it takes time in proportion to the files."""

import os
import random

import pytest

from dotime.files import size_of
from dotime.store.derived import DERIVED, REMOTE, derive, derive_folder, derived_in, mark_used
from dotime.store.quota import Claim


def store(root, name, size, estimate=None):
    """Make a file, or a folder of two if the name says so."""

    def fill(folder):
        (folder / "a").write_bytes(bytes(size // 2))
        (folder / "b").write_bytes(bytes(size - size // 2))

    with Claim(root, {name: estimate or size}, "a test"):
        if name.endswith("folder"):
            mark_used(derive_folder(root, f"{REMOTE}/{name}", fill))
        else:
            mark_used(derive(root, f"{REMOTE}/{name}", lambda path: path.write_bytes(bytes(size))))


def kept(root):
    return {path.name: size_of(path) for path in derived_in(root / DERIVED / REMOTE)}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_limit_holds_for_files_folders_and_wrong_estimates(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    sizes = {f"{n}-{rng.choice(['file', 'folder'])}": rng.randint(10, 200) for n in range(40)}
    monkeypatch.setenv("DOTIME_CACHE_LIMIT", "1000")
    store(tmp_path, "held", 100)
    with Claim(tmp_path, {"held": 100}, "a test"):
        for name in rng.choices(list(sizes), k=80):
            estimate = round(sizes[name] * rng.choice([0.3, 1, 1, 2]))
            store(tmp_path, name, sizes[name], estimate)
            assert sum(kept(tmp_path).values()) <= 1000 + max(0, sizes[name] - estimate)
            assert {name, "held"} <= kept(tmp_path).keys()
    assert sum(kept(tmp_path).values()) > 400


def test_what_a_process_without_a_limit_stored_is_counted(tmp_path, monkeypatch):
    for number, limit in enumerate(["1000", *[""] * 12, "1000"]):
        monkeypatch.setenv("DOTIME_CACHE_LIMIT", limit)
        store(tmp_path, f"{number:02}", 100)
    assert sum(kept(tmp_path).values()) == 900


def test_files_that_just_fit_are_all_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("DOTIME_CACHE_LIMIT", "1000")
    for number in [*range(10)] * 2:
        store(tmp_path, str(number), 100)
    assert len(kept(tmp_path)) == 10


@pytest.mark.slow
@pytest.mark.parametrize("share", [None, 2, 0.5])
def test_the_names_listed_grow_with_the_files(tmp_path, monkeypatch, share):
    listed, listdir = [], os.listdir

    def counting(original):
        return lambda path: listed.append(len(listdir(path))) or original(path)

    def cost(count):
        monkeypatch.setenv("DOTIME_CACHE_LIMIT", str(int(count * 10 * share)) if share else "")
        listed.clear()
        for number in range(count):
            store(tmp_path / str(count), str(number), 10)
        return sum(listed)

    monkeypatch.setattr(os, "listdir", counting(os.listdir))
    monkeypatch.setattr(os, "scandir", counting(os.scandir))
    assert cost(600) < 6.5 * cost(150)  # it would be 16 times as much if it were quadratic
