"""Provides `collate`, which combines a DataLoader's items into one batch.

It uses only NumPy and pyarrow, which still work in a forked process.
"""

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

Arguments = Mapping[str, Any]  # the arguments of `from_arrays`


def collate(
    episodes: Iterable[Episode] | Iterable[Problem] | Arguments | Iterable[Arguments],
    observed_future: bool = False,
) -> dict[str, Any]:
    """Combine Episodes, Problems or a simulator's arrays into one batch, padded with zeros.

    An Episode and its Problem give the same inputs, so a network can train on Episodes and predict
    on Problems. In the shapes below, B is the number of episodes, and T, N and Q are the largest
    numbers of steps, variables and queries. These keys are the model's inputs:

    - `x_obs`, `obs_mask` (B, T, N): the values that a model may see, and where they are. All other
      cells are 0 and False.
    - `driven`, `driven_value` (B, T, N): where the intervention acts, and its value there.
    - `treated`, `drivers` (B, N): which variables the intervention acts on, and which have a known
      future.
    - `times` (B, T): the time of each row.
    - `query_target`, `query_time_idx` (B, Q): the variable and the row of each query.
    - `id`, `length`, `n_vars`, `onset`, `first_step` (B): as in `Problem`.
    - `n_queries`, `first_treated` (B): the number of queries, and the first treated variable or -1.
    - `soft`, `time_varying` (B): the intervention's type, which is hard if both are false.
    - `structure`, `static`: a list of structure names, and a dict with a column for each static
      attribute.

    Episodes and arrays also give the answers, which you must not pass to a model:

    - `x_int`, `int_mask` (B, T, N): the run under the intervention, and where it has values.
    - `y_true`, `query_mask` (B, Q): the answer to each query, and where there is one.
    - `diverged` (B): whether the simulation diverged.

    All floats have the same type as the runs. If that is float32 and the times are too large for it
    to tell the steps apart well, as timestamps are, `times` counts from the episode's first row.

    Args:
        episodes: Episodes, Problems, or one or more dicts of arguments for `from_arrays`. Dicts
            give the same batch as a suite made from them would, without using the disk. If the
            arrays are Tensors, the batch holds Tensors too.
        observed_future: Show the whole untreated run, and not only the history. This can give the
            answer away if the two runs were simulated with the same noise. It has no effect on
            Problems, which show what they were made with.

    Returns:
        A dict with the keys above.

    Raises:
        UsageError: There is nothing to collate, or the items are of different kinds.
        DataError: The fields of an Episode are inconsistent.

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
    """Build and check episodes from arrays as for a suite, but keep them in memory."""
    # These are imported here because a worker that only collates Problems does not need them.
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
