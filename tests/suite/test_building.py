import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dotime
from dotime.format import writer
from tests.simulators import make, simulate
from tests.support import ROOT, assert_same_views, run_python, snapshot


class Counting:
    """Runs `make`, notes each part, and fails at one of them."""

    def __init__(self, make=make, failing=None):
        self.make, self.failing, self.parts = make, failing, []

    def __call__(self, part):
        self.parts.append(part)
        if part == self.failing:
            raise ZeroDivisionError("no luck")
        return self.make(part)


def interrupted(out, n_parts=10, at=7, make=make):
    with pytest.raises(dotime.DataError, match=f"part {at} failed: ZeroDivisionError: no luck"):
        dotime.build(Counting(make, at), n_parts, out, name="prior")


@pytest.mark.slow
def test_a_built_suite_is_its_parts_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_EPISODES", 25)
    suite = dotime.build(make, 3, tmp_path / "prior", license="CC0-1.0", description="Small")
    assert (suite.meta.name, suite.meta.license, suite.meta.description) == (
        "prior",
        "CC0-1.0",
        "Small",
    )
    assert list(suite) == [e for part in range(3) for e in dotime.from_arrays(**make(part))]
    assert suite.query("SELECT count(DISTINCT unit) FROM episodes").item() == 120
    assert dotime.validate(suite.path)
    assert [path.name for path in tmp_path.iterdir()] == ["prior"]


@pytest.mark.slow
def test_nothing_claims_a_licence_that_was_not_given(tmp_path):
    suite = dotime.build(make, 1, tmp_path / "s")
    assert suite.query("SELECT license FROM suites").item() is None
    assert dotime.from_arrays(**make(0)).save(tmp_path / "t").meta.license == ""
    assert suite.save(tmp_path / "u", license="MIT").save(tmp_path / "v").meta.license == "MIT"


@pytest.mark.slow
def test_the_files_do_not_depend_on_the_workers(tmp_path):
    dotime.build(make, 5, tmp_path / "one", name="s")
    dotime.build(lambda part: make(part), 5, tmp_path / "two", name="s", workers=2)
    with ThreadPoolExecutor(3) as threads:
        dotime.build(make, 5, tmp_path / "threads", name="s", executor=threads)
    assert (
        snapshot(tmp_path / "one") == snapshot(tmp_path / "two") == snapshot(tmp_path / "threads")
    )


def test_parts_may_be_settings_and_give_episodes_or_nothing(demo, tmp_path):
    suite = dotime.build(lambda ids: demo.take(ids), [[3, 4], [], [9]], tmp_path / "s")
    assert list(suite) == [demo[3], demo[4], demo[9]]
    assert suite[0].x_obs.dtype == np.float32


@pytest.mark.slow
def test_a_failed_build_leaves_no_suite_and_resumes_after_a_sample(tmp_path):
    interrupted(tmp_path / "s", at=9)
    assert not (tmp_path / "s").exists()
    counting = Counting()
    dotime.build(counting, 10, tmp_path / "s", name="prior")
    assert counting.parts == [0, 1, 2, 8, 9]
    dotime.build(make, 10, tmp_path / "clean", name="prior")
    assert snapshot(tmp_path / "s") == snapshot(tmp_path / "clean")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clean", "s"]


@pytest.mark.slow
def test_a_killed_build_resumes(tmp_path):
    code = """
        import os, sys, dotime
        from tests.simulators import make
        def dying(part):
            return os.kill(os.getpid(), 9) if part == 10 else make(part)
        dotime.build(dying, 12, sys.argv[1])
    """
    run_python(code, tmp_path / "s", status=-signal.SIGKILL, cwd=ROOT)
    counting = Counting()
    assert len(dotime.build(counting, 12, tmp_path / "s")) == 480
    assert counting.parts == [0, 1, 2, 9, 10, 11]


@pytest.mark.slow
def test_damaged_work_and_changed_parts_are_made_again(tmp_path):
    interrupted(tmp_path / "s")
    work = tmp_path / ".s.dotime-build"
    for damaged in (work / "00002", *work.glob("suite/shard-00003-*")):
        content = bytearray(damaged.read_bytes())
        content[len(content) // 2] ^= 1
        damaged.write_bytes(content)
    counting, parts = Counting(), [0, 1, 2, 3, 44, 5]
    dotime.build(counting, parts, tmp_path / "s", name="prior")
    assert counting.parts == [0, 1, 5, 2, 3, 44]
    dotime.build(make, parts, tmp_path / "clean", name="prior")
    assert snapshot(tmp_path / "s") == snapshot(tmp_path / "clean")


@pytest.mark.slow
@pytest.mark.parametrize(
    "edited", [lambda part: make(part + 100), lambda part: make(part) | {"hidden": [], "edges": []}]
)
def test_an_edited_simulator_is_refused_and_the_work_stays(tmp_path, edited):
    interrupted(tmp_path / "s")
    before = snapshot(tmp_path)
    with pytest.raises(dotime.UsageError, match=r"part 0 came out differently.*\.s\.dotime-build"):
        dotime.build(edited, 10, tmp_path / "s", name="prior", overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("edited", range(8))
def test_an_edit_to_any_of_eight_finished_parts_is_refused(tmp_path, edited):
    interrupted(tmp_path / "s", at=8)
    with pytest.raises(dotime.UsageError, match=f"part {edited} came out differently"):
        dotime.build(lambda part: make(part + 100 * (part == edited)), 10, tmp_path / "s")


@pytest.mark.slow
@pytest.mark.parametrize("emptied", [lambda array: array[:0], lambda _: [], lambda _: np.array([])])
def test_a_part_of_arrays_may_be_empty(tmp_path, emptied):
    def rejecting(part):
        return make(part) if part % 2 else {key: emptied(one) for key, one in simulate(0).items()}

    interrupted(tmp_path / "s", n_parts=5, at=3, make=rejecting)
    suite = dotime.build(rejecting, 5, tmp_path / "s")
    assert list(suite) == list(dotime.build(make, [1, 3], tmp_path / "expected"))
    with pytest.raises(dotime.DataError, match="no episode for any part"):
        dotime.build(rejecting, 1, tmp_path / "nothing")


@pytest.mark.slow
def test_an_edit_to_one_kind_of_a_grid_is_refused(tmp_path):
    parts = [{"kind": kind, "seed": 10 * kind + seed} for kind in range(3) for seed in range(10)]

    def by_kind(part, edited=None):
        return make(part["seed"] + 100 * (part["kind"] == edited))

    with pytest.raises(dotime.DataError, match="part 29"):
        dotime.build(Counting(by_kind, parts[-1]), parts, tmp_path / "s")
    with pytest.raises(dotime.UsageError, match=r"part 10 .* came out differently"):
        dotime.build(lambda part: by_kind(part, edited=1), parts, tmp_path / "s")


@pytest.mark.slow
def test_parts_that_are_generators_or_a_scripts_dataclasses_resume(tmp_path):
    code = """
        import dataclasses, sys, dotime, numpy as np
        from tests.simulators import make
        @dataclasses.dataclass
        class Part:
            number: int
            random: object
        def noted(part):
            print(part.number)
            return make(part.random) if part.number < int(sys.argv[2]) else sys.exit(3)
        parts = [Part(*pair) for pair in enumerate(np.random.default_rng(0).spawn(12))]
        dotime.build(noted, parts, sys.argv[1])
    """
    run_python(code, tmp_path / "s", 10, status=3, cwd=ROOT)
    assert run_python(code, tmp_path / "s", 12, cwd=ROOT).split() == [
        "0",
        "1",
        "2",
        "9",
        "10",
        "11",
    ]


@pytest.mark.slow
def test_a_task_that_outlives_its_build_cannot_get_into_the_next(tmp_path):
    has_started, may_end = threading.Event(), threading.Event()

    def old(part):
        if part == 0:
            has_started.wait(30)
            raise ZeroDivisionError
        has_started.set()
        may_end.wait(30)
        return make(99)

    def new(part):
        if part == 2:
            may_end.set()
            threads.shutdown()
        return make(part)

    threads = ThreadPoolExecutor(2)
    with pytest.raises(dotime.DataError, match="part 0 failed"):
        dotime.build(old, 2, tmp_path / "s", executor=threads)
    suite = dotime.build(new, 3, tmp_path / "s")
    assert list(suite[40:80]) == list(dotime.from_arrays(**make(1)))
    assert dotime.validate(suite)


@pytest.mark.slow
def test_a_dead_worker_and_a_suite_of_nothing_are_explained(tmp_path):
    with pytest.raises(dotime.DataError, match="a worker died while part 0 and the next"):
        dotime.build(lambda _: os._exit(9), 2, tmp_path / "s", workers=2)
    with pytest.raises(dotime.DataError, match="no episode for any part"):
        dotime.build(lambda _: [], 2, tmp_path / "s")


def a_seed_an_episode(part):
    runs = [simulate(part + number, n=1) for number in range(20)]
    return {key: np.concatenate([run[key] for run in runs]) for key in runs[0]}


def other_doses(part):
    arrays = simulate(0)
    arrays["x_int"] = np.where(arrays["driven"], part + 1.5, arrays["x_int"])
    return arrays


def other_doses_and_units(part):
    return other_doses(part) | {"episodes": {"unit": [f"{part}-{number}" for number in range(40)]}}


def flags(_):
    arrays = simulate(0)
    return {"x_int": (arrays["x_int"] > 0) * 1.0, "driven": arrays["driven"]}


@pytest.mark.parametrize(
    "slip", [lambda _: make(0), a_seed_an_episode, other_doses, other_doses_and_units, flags]
)
def test_parts_with_the_same_runs_are_refused_early_and_can_be_mended(tmp_path, slip):
    counting = Counting(slip)
    with pytest.raises(dotime.DataError, match="part 1 repeats runs of part 0"):
        dotime.build(counting, 100, tmp_path / "s")
    assert counting.parts == [0, 1]
    assert len(dotime.build(make, 2, tmp_path / "s")) == 80


def with_units(part, units):
    return make(part) | {"episodes": {"unit": units}}


def count_units(suite):
    return suite.query("SELECT count(DISTINCT unit) FROM episodes").item()


@pytest.mark.slow
@pytest.mark.parametrize(
    "episodes",
    [
        {"unit": np.arange(40)},
        {"unit": np.arange(40.0) - 5},
        {"unit": [f"{number:03d}" for number in range(40)]},
        {"episode": np.arange(40) // 2, "plan": ["low", "high"] * 20},
    ],
)
def test_parts_that_number_their_own_units_are_refused_early_and_can_be_mended(tmp_path, episodes):
    counting = Counting(lambda part: make(part) | {"episodes": episodes})
    with pytest.raises(dotime.DataError, match=r"part 1 has a unit numbered .* put the part in"):
        dotime.build(counting, 100, tmp_path / "s")
    assert counting.parts == [0, 1]

    def mended(part):
        return with_units(part, [f"{part}-{number}" for number in range(40)])

    assert count_units(dotime.build(mended, 3, tmp_path / "s")) == 120


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_number_that_recurs_after_resuming_costs_only_the_parts_that_have_it(tmp_path, workers):
    def numbered(part, clashing=None):
        return with_units(part, np.arange(40) + (81 if part == clashing else 100 * part))

    interrupted(tmp_path / "s", make=numbered)
    with pytest.raises(dotime.DataError, match="part 8 has a unit numbered 100,"):
        dotime.build(lambda part: numbered(part, 8), 9, tmp_path / "s", workers=workers)
    kept = sorted(int(path.name) for path in (tmp_path / ".s.dotime-build").glob("0*"))
    assert kept == [0, 2, 3, 4, 5, 6, 7]
    assert count_units(dotime.build(numbered, 9, tmp_path / "s")) == 360


@pytest.mark.slow
def test_plans_of_stated_units_and_chance_agreements_are_no_slip(tmp_path):
    units = {"episodes": {"unit": [f"patient {number}" for number in range(40)]}}
    suite = dotime.build(lambda part: other_doses(part) | units, 3, tmp_path / "plans")
    assert suite.query("SELECT count(DISTINCT unit) FROM episodes").item() == 40

    def after_one_warm_up(part):
        arrays = simulate(part) | {"episodes": {"unit": np.arange(40) + 40 * part}}
        arrays["driven"] = simulate(0, n=1)["driven"].repeat(40, axis=0)
        history = ~arrays["driven"].any(axis=2, keepdims=True)
        for arm in ("x_obs", "x_int"):
            arrays[arm] = np.where(history, simulate(0, n=1)["x_obs"], arrays[arm])
        return arrays

    assert len(dotime.build(after_one_warm_up, 3, tmp_path / "warm")) == 120

    def coins(part):
        x = np.random.default_rng(part).integers(2, size=(200, 3, 2)) * 1.0
        return {"x_int": x, "driven": np.broadcast_to(np.eye(3, 2, -2, dtype=bool), x.shape)}

    assert len(dotime.build(coins, 3, tmp_path / "coins")) == 600


@pytest.mark.parametrize(
    ("made", "error", "cause"),
    [
        (None, dotime.UsageError, "make must give a dict .* not NoneType"),
        ([1, 2], dotime.UsageError, "make must give a dict .* not int"),
        (make(0) | {"target": ["Y"]}, dotime.UsageError, ".*target"),
    ],
)
def test_a_faulty_part_is_named(tmp_path, made, error, cause):
    with pytest.raises(error, match=rf"part 0 \('low'\): {cause}"):
        dotime.build(lambda _: made, ["low"], tmp_path / "s")
    assert not list(tmp_path.iterdir())


def test_parts_must_agree_on_what_is_no_target(tmp_path):
    def with_counter(part):
        arrays = simulate(part)
        if part:
            arrays["x_obs"][:, :, 1] = arrays["x_int"][:, :, 1] = np.arange(12)
        return arrays

    with pytest.raises(dotime.DataError, match=r"part 1: .* only track time.* name the `targets`"):
        dotime.build(with_counter, 2, tmp_path / "s")


def test_a_suite_is_replaced_only_when_asked_and_only_by_a_whole_one(tmp_path):
    old = dotime.build(make, 1, tmp_path / "s")
    with pytest.raises(dotime.UsageError, match="already holds a suite"):
        dotime.build(Counting(failing=0), 2, old.path)
    with pytest.raises(dotime.DataError, match="part 1 failed"):
        dotime.build(Counting(failing=1), 2, old.path, overwrite=True)
    assert len(dotime.open_suite(old.path)) == 40
    assert len(dotime.build(make, 2, old.path, overwrite=True)) == 80
    manifest = json.loads((old.path / "manifest.json").read_text())
    listed = {"manifest.json", "dotime-index.bin", *(one["file"] for one in manifest["shards"])}
    assert set(snapshot(old.path)) == listed


@pytest.mark.slow
def test_convert_gives_the_same_suite_on_any_workers(benchmark_folder, demo, tmp_path):
    for number, source in enumerate([benchmark_folder, dotime.export(demo[:9], tmp_path / "tidy")]):
        one = dotime.convert(source, out=tmp_path / f"one-{number}")
        two = dotime.convert(source, out=tmp_path / f"two-{number}", workers=2)
        assert snapshot(one.path) == snapshot(two.path)
        assert_same_views(one, two)
