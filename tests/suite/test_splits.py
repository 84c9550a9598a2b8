import dataclasses
from collections import Counter

import numpy as np
import pytest

import dotime
from tests.support import SHARED, needs_shared, random_suite, row, suite_of, write_release


@pytest.fixture
def grouped(tmp_path):
    """Thirty units of two episodes: 21 of structure a, 6 of b and 3 of c."""
    structures = "a" * 21 + "b" * 6 + "c" * 3
    metadata = [{"query_time_idx": [7], "latent_row": i, "site": i % 2} for i in range(30)]
    rows = [row(i, structure=structures[i % 30], metadata=metadata[i % 30]) for i in range(60)]
    return dotime.open_suite(write_release(tmp_path, rows))


def test_a_seed_gives_the_episodes_that_it_gave_in_the_first_release(demo):
    assert [part.ids for part in demo[:12].split(0.7, seed=3)] == [
        [0, 1, 2, 4, 5, 8, 9, 10],
        [3, 6, 7, 11],
    ]
    assert demo[:12].split([0.7, 0.3], seed=3)[1].ids == demo[:12].split(0.7, seed=3)[1].ids
    assert demo.sample(5, seed=3).ids == [16, 35, 36, 47, 159]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("stratify", [None, "structure", ["site", "structure"]])
def test_parts_and_folds_cover_the_suite_and_keep_units_whole(grouped, seed, stratify):
    parts = grouped.split([0.7, 0.1, 0.2], seed=seed, stratify=stratify)
    folds = grouped.folds(4, seed=seed, stratify=stratify)
    assert [len(part) for part in parts] == [42, 6, 12]
    assert sorted(len(test) for _, test in folds) == [14, 14, 16, 16]
    for division in (parts, [test for _, test in folds], *folds):
        assert sorted(episode for part in division for episode in part.ids) == list(range(60))
        assert sum(len({episode % 30 for episode in part.ids}) for part in division) == 30


@pytest.mark.parametrize("seed", range(4))
def test_each_stratum_gets_its_share(grouped, seed):
    for _, test in grouped.folds(3, seed=seed, stratify="structure"):
        assert Counter(episode.structure for episode in test) == {"a": 14, "b": 4, "c": 2}
    _, test = grouped.split(2 / 3, seed=seed, stratify="site")
    assert Counter(episode.metadata["site"] for episode in test) == {0: 10, 1: 10}


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda suite: suite.split([0.7, 0.2]), "sum to 0.9, not to 1"),
        (lambda suite: suite.split([70, 30]), "between 0 and 1"),
        (lambda suite: suite.split(1.0), "between 0 and 1"),
        (lambda suite: suite.split("half"), "between 0 and 1"),
        (lambda suite: suite[:2].split([0.5, 0.25, 0.25]), "3 parts need at least as many units"),
        (lambda suite: suite.folds(1), "2 or more"),
        (lambda suite: suite.split(0.5, stratify=np.arange(200) % 2), "names of columns"),
        (lambda suite: suite.sample(0.5), "cannot sample 0.5"),
        (lambda suite: suite.take("12"), r"such as \['12'\]"),
        (lambda suite: suite.take([1, None]), "ids or names, not None"),
        (lambda suite: suite.split(0.5, stratify="structur"), "did you mean structure"),
    ],
)
def test_a_bad_division_is_refused(demo, use, message):
    with pytest.raises(dotime.UsageError, match=message):
        use(demo)


@pytest.mark.slow
def test_without_knows_a_run_in_a_copy_another_type_or_under_noise(demo, tmp_path):
    def disguised(episode):
        noise = np.random.default_rng(episode.id).normal(size=episode.x_obs.shape)
        x_int = episode.x_int + noise * (np.arange(60) < episode.intervention.times[0])[:, None]
        return dataclasses.replace(episode, x_obs=episode.x_obs + noise, x_int=x_int, scm_id=None)

    saved = demo.take([9, 4]).save(tmp_path / "s", name="other")
    for other in (saved, saved.path, suite_of([disguised(episode) for episode in saved])):
        assert demo[:11].without(other).ids == [0, 1, 2, 3, 5, 6, 7, 8, 10]


def test_without_tells_apart_runs_with_the_same_short_or_zeroed_future():
    suite, _ = random_suite(0, n=80)
    assert suite.without(suite[:40]).ids == range(40, 80)


@pytest.mark.slow
@needs_shared
def test_the_published_overlaps_are_found():
    """The samples are small builds, so each has only some of the runs that it shares."""

    def sample(name):
        return dotime.open_suite(SHARED / "samples" / f"dot-{name}")

    def dropped(suite, other):
        return suite.take(set(suite.ids) - set(suite.without(other).ids))

    latest = sample("Identifiability-v1-1.2.0")
    noisy = dropped(sample("Observed-v1-1.0.0"), latest)
    assert noisy.query("SELECT count(*), count(DISTINCT unit) FROM episodes").row(0) == (12, 1)
    # 18 runs are the same whole, and the others have a variable with the same values.
    assert len(dropped(sample("Identifiability-v1-1.1.0"), latest)) == 41
    regular = dropped(sample("ContinuousIrregular-v1-1.0.0"), sample("Continuous-v1-1.0.0"))
    assert regular.query("SELECT variant, count(*) FROM episodes").rows() == [("regular", 19)]
    assert not dropped(sample("SeasonalTrend-v1-1.0.0"), latest)


def test_the_seed_matters_however_small_the_strata_are(demo):
    tests = [demo.split(0.8, seed=seed, stratify=["structure", "scm_id"])[1] for seed in range(4)]
    assert len({tuple(test.ids) for test in tests}) == 4
    for test in tests:
        assert [len(part) for _, part in test.by_structure()] == [10] * 4
