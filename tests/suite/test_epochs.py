import numpy as np
import pytest

import dotime


def ids_of(suite, size, **options):
    return [batch["id"].tolist() for batch in suite.batches(size, **options)]


@pytest.mark.parametrize("seed", range(25))
def test_ranks_get_equal_numbers_of_batches_and_share_no_episode(demo, seed):
    rng = np.random.default_rng(seed)
    size, world_size = int(rng.integers(1, 5)), int(rng.integers(1, 5))
    suite = demo.sample(int(rng.integers(world_size, 30)), seed=seed)
    options = {"shuffle": seed % 2 == 0, "drop_last": seed % 3 == 0, "world_size": world_size}
    if size == 1 and len(suite) % world_size:
        options["drop_last"] = True
    ranks = [ids_of(suite, size, rank=rank, **options) for rank in range(world_size)]
    assert len({len(batches) for batches in ranks}) == 1
    sizes = {len(batch) for batches in ranks for batch in batches}
    assert sizes <= ({size} if options["drop_last"] else set(range(1, size + 1)))
    seen = [episode for batches in ranks for batch in batches for episode in batch]
    assert len(set(seen)) == len(seen)
    may_lose = size * world_size - 1 if options["drop_last"] else 0
    assert len(suite) - may_lose <= len(seen)
    start = int(rng.integers(len(ranks[0]) + 1))
    assert ids_of(suite, size, start=start, **options) == ranks[0][start:]


@pytest.mark.parametrize("is_remote", [False, True])
def test_batches_of_one_drop_no_episode_unless_asked_to(demo, tmp_path, is_remote):
    suite = demo[:11].save(f"memory://{tmp_path.name}") if is_remote else demo[:11]
    for rank in range(4):  # all must refuse, or the others would wait for the one that did
        with pytest.raises(dotime.UsageError, match="drop_last=True to leave out 3"):
            suite.batches(1, rank=rank, world_size=4)
    assert len(ids_of(suite, 1, world_size=4, drop_last=True)) == 2
    seen = [ids_of(suite[:8], 1, rank=rank, world_size=4) for rank in range(4)]
    assert sorted(np.ravel(seen)) == list(range(8))


def steps_of(suite, global_batch, world_size, **options):
    """The episodes that all ranks together read at each step."""
    size = global_batch // world_size
    ranks = [
        ids_of(suite, size, rank=r, world_size=world_size, **options) for r in range(world_size)
    ]
    return [sorted(np.concatenate(batches)) for batches in zip(*ranks, strict=True)]


@pytest.mark.parametrize("n_episodes", [48, 54, 59])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_an_epoch_resumes_on_other_ranks_with_the_same_global_batch(
    demo, n_episodes, shuffle, drop_last
):
    suite, options = demo.sample(n_episodes), {"shuffle": shuffle, "drop_last": drop_last}
    steps = steps_of(suite, 12, 1, **options)
    for start, world_size in enumerate([2, 3, 4, 6]):
        assert steps_of(suite, 12, world_size, start=start, **options) == steps[start:]


def test_a_last_step_with_fewer_episodes_than_ranks_borrows_from_the_one_before(demo):
    steps = steps_of(demo[:25], 12, 4)
    assert steps == [list(range(12)), [12, 13, 14, 15, 16, 17, 18, 19, 20], [21, 22, 23, 24]]


@pytest.mark.parametrize("n_episodes", range(24, 32))
def test_changing_ranks_at_the_last_step_loses_no_episode_silently(demo, caplog, n_episodes):
    suite = demo[:n_episodes]
    earlier = [steps_of(suite, 12, world_size)[:-1] for world_size in (1, 2, 3, 4, 6)]
    assert not caplog.records
    for world_size in (1, 2, 3, 4, 6):
        caplog.clear()
        (last,) = steps_of(suite, 12, world_size, start=len(earlier[0]))
        may_lose = any(len({*np.concatenate(done), *last}) < n_episodes for done in earlier)
        assert len(caplog.records) == may_lose


def test_a_seed_gives_the_order_that_it_always_gave(demo):
    order = np.random.default_rng(3).permutation(200).tolist()
    assert ids_of(demo, 150, shuffle=True, seed=3) == [order[:150], order[150:]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rank": 2, "world_size": 2}, "rank counts from 0"),
        ({"world_size": 2, "shuffle": True, "seed": None}, "need a seed"),
        ({"start": 8}, "start is 8, but this rank's epoch has 7 batches"),
        ({"world_size": 201}, "201 ranks need at least as many episodes"),
    ],
)
def test_an_epoch_that_cannot_be_divided_so_is_refused(demo, options, cause):
    with pytest.raises(dotime.UsageError, match=cause):
        demo.batches(32, **options)
