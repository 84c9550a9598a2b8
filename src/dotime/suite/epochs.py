"""Decides which episodes go in each batch of a training epoch, for each rank.

Every rank works out the same order from the seed, so ranks do not need to communicate. For a local
suite the ranks take turns along that order. Each step then covers the same episodes for any number
of ranks, as long as the global batch (the batch size times the number of ranks) stays the same.

For a remote suite each rank takes its own shards and reads a few at a time, so that it fetches each
shard once and never needs room for all of them. That order depends on the number of ranks.
"""

import logging

import numpy as np

from dotime.core.numbers import flag, generator, whole_number
from dotime.core.ragged import Array
from dotime.errors import UsageError
from dotime.views.selection import Selection

MIXED_SHARDS = 8


def plan_epoch(
    source: Selection,
    size: int,
    *,
    shuffle: bool,
    seed: int | None,
    drop_last: bool,
    rank: int,
    world_size: int,
    start: int,
) -> tuple[Array, list[int]]:
    """Return the ids that a rank has still to read, and the boundaries of its batches in them."""
    size = whole_number("the batch size", size, 1)
    world_size = whole_number("world_size", world_size, 1)
    start = whole_number("start", start, 0)
    shuffle, drop_last = flag("shuffle", shuffle), flag("drop_last", drop_last)
    if whole_number("rank", rank, 0) >= world_size:
        raise UsageError(
            f"rank counts from 0, so it must be under world_size, which is {world_size}"
        )
    if shuffle and seed is None and (world_size > 1 or start):
        raise UsageError("ranks and resumed epochs need a seed, or they would not share an order")

    order = np.asarray(source.episodes, np.int64)
    if not source.stored.is_remote:
        order = generator(seed).permutation(order) if shuffle else order
        order = order[rank::world_size]
    elif shuffle:
        order = _shuffled_by_shard(order, source.stored.starts, generator(seed), rank, world_size)
    else:
        order = np.array_split(order, world_size)[rank]
    bounds = _batch_bounds(len(order), len(source.episodes), size, world_size, drop_last=drop_last)
    if start >= len(bounds):
        raise UsageError(f"start is {start}, but this rank's epoch has {len(bounds) - 1} batches")
    is_at_last_step = 0 < start == len(bounds) - 2
    if is_at_last_step and rank == 0 and not (drop_last or source.stored.is_remote):
        _warn_of_deferred_episodes(len(source.episodes), size * world_size, world_size)
    return order[bounds[start] : bounds[-1]], [bound - bounds[start] for bound in bounds[start:]]


def _warn_of_deferred_episodes(n_episodes: int, global_batch: int, world_size: int) -> None:
    """Warn if more ranks would have kept some episodes of the step before for the last step.

    A resumed epoch cannot tell how many ranks ran before it, so it cannot read those episodes.
    """
    n_in_last_step = max((n_episodes - 1) % global_batch + 1, world_size)
    # Ranks with batches of 1 never defer an episode.
    if any(global_batch % ranks == 0 for ranks in range(n_in_last_step + 1, global_batch // 2 + 1)):
        logging.getLogger("dotime").warning(
            "This resumes at the epoch's last step. If the epoch began with world_size above %d, "
            "finish it with that world_size, or it skips episodes that those ranks kept for now",
            n_in_last_step,
        )


def _batch_bounds(
    n_own: int, n_in_all: int, size: int, world_size: int, *, drop_last: bool
) -> list[int]:
    """Return a rank's batch boundaries.

    All the ranks get the same number of batches, since they wait for each other at every step.
    """
    fewest, most = n_in_all // world_size, -(-n_in_all // world_size)
    if drop_last:
        return list(range(0, fewest + 1, size))
    if n_in_all and not fewest:
        raise UsageError(
            f"{world_size} ranks need at least as many episodes, but there are {n_in_all}"
        )
    n_batches = -(-most // size)
    if n_batches > fewest:
        raise UsageError(
            f"{n_in_all:,} episodes in batches of 1 cannot give {world_size} ranks the same number "
            f"of batches. Pass drop_last=True to leave out {n_in_all % world_size} of them, or use "
            "a larger batch"
        )
    # A rank that would be one batch short moves an episode from its last batch into a new one.
    return [min(batch * size, n_own - (n_batches - batch)) for batch in range(n_batches + 1)]


def _shuffled_by_shard(
    ids: Array, shard_starts: list[int], random: np.random.Generator, rank: int, world_size: int
) -> Array:
    """Shuffle the shards, take this rank's share, and mix the episodes of neighbouring shards."""
    ids = random.permutation(ids)
    shards = np.searchsorted(shard_starts, ids, side="right") - 1
    places_in_epoch = random.permutation(len(shard_starts))[shards]  # of each episode's shard
    own = np.array_split(np.argsort(places_in_epoch, kind="stable"), world_size)[rank]
    own_shards, places = np.unique(places_in_epoch[own], return_inverse=True)
    # A window slides over the shards. Each episode is read at a random time while its shard is
    # inside the window.
    enters = np.maximum(places - MIXED_SHARDS + 1, 0)
    leaves = np.minimum(places + 1, max(len(own_shards) - MIXED_SHARDS + 1, 1))
    mixed: Array = ids[own][np.argsort(random.uniform(enters, leaves))]
    return mixed
