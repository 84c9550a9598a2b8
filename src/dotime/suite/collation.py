"""One batch from what a DataLoader holds. It needs only NumPy and pyarrow, which survive a fork."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dotime.core.episode import Episode
from dotime.core.numbers import flag, is_tensor, to_tensors
from dotime.errors import UsageError, wrong_kind
from dotime.inputs.batches import problem_batch, training_batch
from dotime.inputs.problem import Problem
from dotime.inputs.visibility import Shown
from dotime.store.chunk import Chunk

Arguments = Mapping[str, Any]  # of `from_arrays`


def collate(
    episodes: Iterable[Episode] | Iterable[Problem] | Arguments | Iterable[Arguments],
    observed_future: bool = False,
) -> dict[str, Any]:
    """Put Episodes, Problems or a simulator's arrays in one set of arrays, padded with zeros.

    B is their number, and T, N and Q the largest length, variable count and query count. The
    inputs are the same for an Episode and for its Problem, so one network can train on the
    first and predict on the second:

    - `x_obs`, `obs_mask` (B, T, N): the cells that a Problem shows, and 0 and False elsewhere.
    - `driven`, `driven_value` (B, T, N): where the intervention acts, and its value.
    - `treated`, `drivers` (B, N), `times` (B, T), `query_target`, `query_time_idx` (B, Q).
    - `id`, `length`, `n_vars`, `n_queries`, `onset`, `first_step`, `first_treated`, `soft`,
      `time_varying` (B).
    - `structure`, a list, and `static`, a dict with a column for each static attribute.

    Episodes add the answers, which must not go into a model: `x_int`, `int_mask` (B, T, N),
    `y_true`, `query_mask` (B, Q) and `diverged` (B).

    All floats have the type of the arms. Where that is float32 and would blur a clock's steps, as
    it does a timestamp's, `times` counts from the episode's first row.

    Args:
        episodes: Episodes; Problems; or a dict of `from_arrays`' arguments, or a list of those,
            which gives the batch of that suite with no use of the disk. If their arrays are
            Tensors, so are the batch's.
        observed_future: Show the whole observational arm of Episodes. It gives the answer away
            where the arms share their noise. A Problem shows what it was made with.

    Returns:
        A dict of the keys above.

    Raises:
        UsageError: There is nothing to collate, or different kinds are mixed.
        DataError: An Episode's fields do not fit each other.

    Example:
        >>> suite = dotime.load_benchmark("demo")
        >>> dotime.collate([suite[0], suite[1]])["x_obs"].shape
        (2, 60, 3)
        >>> "y_true" in dotime.collate(list(suite[:2].problems()))
        False
    """
    if not isinstance(episodes, Iterable):
        raise wrong_kind(
            "collate's argument", "a list of Episodes or Problems, or a dict", episodes
        )
    observed_future = flag("observed_future", observed_future)
    items: list[Any] = [episodes] if isinstance(episodes, Mapping) else list(episodes)
    if not items:
        raise UsageError("cannot collate an empty batch")
    if all(isinstance(item, Mapping) for item in items):
        batch = training_batch(Shown(_chunk_of_arrays(items), observed_future))
        has_tensors = is_tensor(items[0].get("x_obs")) or is_tensor(items[0].get("x_int"))
        return to_tensors(batch) if has_tensors else batch

    if all(isinstance(item, Problem) for item in items):
        batch = problem_batch(items)
    elif all(isinstance(item, Episode) for item in items):
        limits = {item.input_limits for item in items}
        if len(limits) > 1:
            raise UsageError("cannot collate Episodes of suites with different with_inputs")
        batch = training_batch(Shown(Chunk.of(items), observed_future, limits.pop()))
    else:
        raise UsageError(
            "collate takes Episodes, Problems or dicts of from_arrays' arguments, and only one kind"
        )
    if all(item.id is None for item in items):
        batch["id"] = np.arange(len(items))  # as a suite would number them
    return to_tensors(batch) if is_tensor(items[0].x_obs) else batch


def _chunk_of_arrays(parts: Sequence[Arguments]) -> Chunk:
    """Built and checked as for a suite, up to where its shards would be encoded."""
    # A worker that only collates Problems does without the importers.
    from dotime.importers.arrays import read_arrays
    from dotime.writing.checking import checked_shards

    contents = list(map(read_arrays, parts))
    shards = [shard for content in contents for shard in checked_shards(content)]
    decoded = pa.concat_tables(shard.rows for shard in shards)
    return Chunk.of_rows(
        batches=[batch for shard in shards for batch in shard.batches],
        decoded=decoded,
        ids=range(len(decoded)),
        dtype=np.result_type(*(content.dtype for content in contents)),
    )
