"""A copy without answers holds what a model may see, and nothing else."""

import json
from dataclasses import fields, replace

import numpy as np
import pyarrow.parquet as pq
import pytest

import dotime
from tests.inputs.test_no_leak import SAMPLES, one_arm_suite, scrambled, short_name, users_table
from tests.support import random_suite, suite_of, write_json

LIMITS = [{}, {"history": 2, "graph": False}, {"history": 0}]


def files_of(suite):
    return {path.name: path.read_bytes() for path in suite.path.iterdir() if path.is_file()}


def with_other_secrets(episode, problem, rng):
    """The same Problem, with other values for everything that a model is not shown."""
    first = problem.first_step
    was_zeroed = not np.nan_to_num(problem.x_obs).any()  # the flag then says that they are no data
    episode = scrambled(episode, rng)
    episode.y_true = episode.x_int[episode.query_time_idx, episode.query_target]
    episode.x_obs[:first] += 1
    if episode.obs_times is not None:
        episode.obs_times[:first] -= rng.random()
    secret = int(rng.integers(2**31))
    episode.metadata |= {"seed": secret, "tier": secret % 5, "y_causal_effect": [rng.normal()]}
    if not was_zeroed:
        episode.metadata["diverged"] = bool(secret % 2)
    episode.metadata["dotime"] = episode.metadata.get("dotime", {}) | {
        "name": f"run {secret}",
        "variant": f"died on day {secret}",
        "unit": f"patient {secret}",
        "shared_noise": bool(secret % 2),
        "planned": bool(secret % 3),
    }
    if episode.input_limits.graph is False:
        episode.structure = f"graph {secret}"
        graph = episode.metadata.get("graph", {})
        episode.metadata["graph"] = graph | {
            "latent": [f"u{secret}"],
            "edges": [[0, 0, 1 + secret]],
        }
    return replace(episode, scm_id=secret)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_no_withheld_value_changes_a_byte_of_the_copy(seed, tmp_path):
    rng, limits = np.random.default_rng(seed), LIMITS[seed // 2]
    suite = random_suite(seed, n=40)[0].with_inputs(**limits)
    pairs = zip(suite, suite.problems(), strict=True)
    other = suite_of([with_other_secrets(*pair, rng) for pair in pairs]).save(tmp_path / "other")
    manifest = json.loads((other.path / "manifest.json").read_text())
    manifest |= {"seed": seed, "generator": {"seed": seed}}
    manifest["dotime"] |= {"caveats": ["Episode 3 has the largest effect."], "doi": "10.1/answers"}
    write_json(other.path / "manifest.json", manifest)
    other = dotime.open_suite(other.path).with_inputs(**limits).take(rng.permutation(40).tolist())

    copies = [
        own.save(tmp_path / name, answers=False) for name, own in [("a", suite), ("b", other)]
    ]
    assert files_of(copies[0]) == files_of(copies[1])


@pytest.mark.parametrize("arm", ["obs", "int"])
def test_with_one_arm_nothing_after_the_last_query_changes_the_copy(arm, tmp_path):
    one, other = (one_arm_suite(arm, n).save(tmp_path / str(n), answers=False) for n in (1, 2))
    assert files_of(one) == files_of(other)


@pytest.fixture(params=["random", "table", "interfere", "obs", "int", *SAMPLES], ids=short_name)
def suite(request, benchmark_folder):
    if request.param in ("obs", "int"):
        return one_arm_suite(request.param, 1)
    if request.param in ("random", "table"):
        return random_suite(1, n=60)[0] if request.param == "random" else users_table()
    opened = dotime.open_suite(benchmark_folder if request.param == "interfere" else request.param)
    return opened[::3][:20]


@pytest.mark.slow
@pytest.mark.parametrize("limits", LIMITS, ids=str)
def test_the_copy_is_valid_and_gives_the_same_problems(suite, limits, tmp_path):
    suite = suite.with_inputs(**limits)
    copy = dotime.open_suite(suite.save(tmp_path / "public", answers=False).path)
    assert dotime.validate(copy).failures == []
    assert copy.query("SELECT count(y_true) FROM queries WHERE NOT self_query").item() == 0
    for expected, problem in zip(suite.problems(), copy.problems(), strict=True):
        assert problem.intervention == expected.intervention
        for name in {field.name for field in fields(problem)} - {"id", "scm_id", "intervention"}:
            np.testing.assert_equal(getattr(problem, name), getattr(expected, name), name)


def test_only_listed_keys_are_written(tmp_path):
    x = np.random.default_rng(0).normal(size=(4, 6, 3))
    suite = dotime.from_arrays(
        x_obs=x,
        x_int=x + 1,
        driven=np.broadcast_to((np.arange(6) >= 4)[:, None] & [True, False, False], x.shape),
        var_names=["dose", "level", "frailty"],
        hidden=["frailty"],
        edges=[("dose", "level", 1)],
        episodes={"age": [50, 60, 70, 80], "died": [0, 1, 1, 0], "unit": list("aabb")},
        static=["age"],
    )
    copy = suite[2:].save(tmp_path / "public", answers=False, name="challenge")
    rows = pq.read_table(copy.path / "shard-0000.parquet").to_pylist()
    assert json.loads(rows[0]["metadata_json"]) == {
        "age": 70,
        "source_episode": 2,
        "query_time_idx": [5],
        "graph": {
            "n": 3,
            "columns": ["dose", "level", "frailty"],
            "latent": [],
            "hidden": [2],
            "edges": [[0, 1, 1]],
        },
        "dotime": {"static": ["age"]},
    }
    manifest = json.loads((copy.path / "manifest.json").read_text())
    assert manifest["seed"] is None
    assert manifest["dotime"].keys() == {"description", "answers_in", "format", "dtype", "index"}
    assert copy.query("SELECT count(value) FROM observations").item() == 2 * 4 * 2


def test_the_copy_cannot_replace_the_answers(demo, tmp_path):
    private = demo[:5].save(tmp_path / "private")
    with pytest.raises(dotime.UsageError, match="holds this suite's answers"):
        private.save(tmp_path / "private", answers=False, overwrite=True)
    assert dotime.open_suite(tmp_path / "private")[0] == demo[0]


def windows(series, starts, onsets, horizon=2, **more):
    """Episodes cut from (units, steps) of `series`, for each unit and each start and onset."""
    n_units, n_cuts = len(series), len(onsets)
    starts, onsets = np.tile(starts, n_units), np.tile(onsets, n_units)
    steps = starts[:, None] + np.arange((onsets - starts).max() + horizon)
    outcome = np.take_along_axis(series.repeat(n_cuts, 0), steps.clip(max=series.shape[1] - 1), 1)
    driven = (steps >= onsets[:, None])[..., None] & [True, False]
    units = np.arange(n_units).repeat(n_cuts)
    return dotime.from_arrays(
        x_int=np.dstack([driven[..., 0], outcome]),
        driven=driven,
        length=onsets - starts + horizon,
        times=steps if more.get("clock") else None,
        targets=[1],
        episodes={"unit": more.get("units", lambda own: own)(units)},
    )


RNG = np.random.default_rng(0)
LEVELS, EVENTS = RNG.normal(size=(40, 60)), (RNG.random((40, 60)) < 0.3).astype(float)
LOG_COUNTS = np.log1p(RNG.poisson(3, (2000, 60)))


def apart(units):
    return np.arange(len(units))


@pytest.mark.parametrize(
    ("make", "is_exposed"),
    [
        (lambda: windows(LEVELS, [0, 0], [20, 22]), True),
        (lambda: windows(LEVELS, [0, 0], [20, 21]), False),  # the answer is at step 21
        (lambda: windows(LEVELS, [0, 0], [20, 20]), False),
        (lambda: windows(LEVELS, [0, 0], [20, 30], units=apart), True),
        (lambda: windows(LEVELS.astype("f4"), [0, 10], [20, 30], units=apart), True),
        (lambda: windows(LEVELS.round(2), [0, 2], [20, 30], units=apart), True),
        (lambda: windows(EVENTS, [0, 0], [3, 6]), True),
        (lambda: windows(EVENTS, [0, 21], [20, 41], clock=True), True),
        (lambda: windows(EVENTS, [0, 22], [20, 42], clock=True), False),
        (lambda: windows(LEVELS, [0, 0], [20, 30]).with_inputs(history=9), True),
        (lambda: windows(LEVELS, [0, 0], [20, 30]).with_inputs(history=8), False),
        (lambda: windows(LEVELS, [0, 0], [20, 30])[::2], False),
    ],
)
def test_a_history_that_holds_another_answer_is_refused(make, is_exposed, tmp_path):
    if is_exposed:
        with pytest.raises(dotime.UsageError, match="episode 1 holds an answer of episode 0"):
            make().save(tmp_path / "public", answers=False)
        assert not (tmp_path / "public").exists()
    else:
        assert len(make().save(tmp_path / "public", answers=False)) == len(make())


@pytest.mark.slow
@pytest.mark.parametrize("series", [LEVELS, EVENTS, LOG_COUNTS], ids=["levels", "events", "logs"])
def test_strangers_in_one_hospital_expose_nothing(series, tmp_path):
    onsets = np.random.default_rng(0).integers(10, 50, len(series))
    driven = (np.arange(60) >= onsets[:, None])[..., None] & [True, False]
    suite = dotime.from_arrays(
        x_int=np.dstack([driven[..., 0], series]),
        driven=driven,
        length=onsets + 2,
        episodes={"unit": np.arange(len(series)) % 4},
    )
    assert len(suite.save(tmp_path / "public", answers=False)) == len(series)


def sliding(series, length, stride, *, has_units=True):
    """Windows with no clock, each of which asks for variable 0 two steps after its onset."""
    starts = range(0, series.shape[1] - length + 1, stride)
    x = np.array([run[start : start + length] for run in series for start in starts])
    x = np.dstack([x, np.zeros(x.shape[:2])])
    driven = np.zeros(x.shape, bool)
    driven[:, -2:, -1] = True
    units = {"unit": np.arange(len(x)) // len(starts)} if has_units else None
    return dotime.from_arrays(x_int=x + driven, driven=driven, targets=[0], episodes=units)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("series", "length", "stride", "has_units", "is_exposed"),
    [
        (LEVELS, 6, 2, False, True),
        (LEVELS, 10, 7, False, True),
        (LEVELS, 10, 8, True, True),
        (LEVELS.round(2), 12, 2, True, True),
        (np.dstack([EVENTS, LEVELS]), 10, 8, True, True),
        (np.dstack([EVENTS, LEVELS.round(2), LEVELS[::-1].round(2)]), 10, 5, True, True),
        (np.dstack([EVENTS, LEVELS]), 10, 10, True, False),
        (LOG_COUNTS[:200], 6, 6, True, False),
    ],
)
def test_sliding_windows_need_no_clock(series, length, stride, has_units, is_exposed, tmp_path):
    suite = sliding(series, length, stride, has_units=has_units)
    if is_exposed:
        with pytest.raises(dotime.UsageError, match="holds an answer of episode"):
            suite.save(tmp_path / "public", answers=False)
    else:
        assert len(suite.save(tmp_path / "public", answers=False)) == len(suite)


def test_weather_that_every_hospital_shares_exposes_nothing(tmp_path):
    onsets = np.random.default_rng(0).integers(10, 50, len(EVENTS))
    driven = (np.arange(60) >= onsets[:, None])[..., None] & [True, False, False]
    suite = dotime.from_arrays(
        x_int=np.dstack([np.zeros(EVENTS.shape), EVENTS, LEVELS[[0] * len(EVENTS)]]),
        driven=driven,
        length=onsets + 2,
        targets=[1],
        episodes={"unit": np.arange(len(EVENTS)) % 4},
    )
    assert len(suite.save(tmp_path / "public", answers=False)) == len(EVENTS)


def test_a_control_that_shows_the_untreated_answer_is_refused(tmp_path):
    x_obs = np.random.default_rng(0).normal(size=(1, 20, 2)).repeat(2, axis=0)
    driven = np.zeros(x_obs.shape, bool)
    driven[0, 15:, 0] = True
    x_int = x_obs + driven.any(axis=2, keepdims=True)
    suite = dotime.from_arrays(x_obs=x_obs, x_int=x_int, driven=driven, episodes={"unit": [0, 1]})
    with pytest.raises(dotime.UsageError, match="episode 1 holds an answer of episode 0"):
        suite.save(tmp_path / "public", answers=False)


@pytest.mark.slow
@pytest.mark.parametrize("part", [slice(None), slice(2, 5)])
def test_an_upload_says_what_it_is_and_its_card_runs(demo, part, tmp_path, monkeypatch):
    test = demo[100:110]
    public = test.save(tmp_path / "public", answers=False, name="challenge", license="MIT")
    folder = dotime.export(public[part], tmp_path / "upload", to="hub")
    card = (folder / "README.md").read_text()
    assert "test set without its answers" in card
    assert "test set without its answers" in (folder / "croissant.json").read_text()
    monkeypatch.chdir(folder)
    exec(card.partition("## Predictions")[2].split("```")[1].removeprefix("python"), {})
    scored = dotime.score("predictions.csv", test[part])
    assert scored.pooled["mae"] == pytest.approx(dotime.evaluate("Mean", test[part]).pooled["mae"])
