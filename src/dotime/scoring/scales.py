"""This module computes the scales that errors are divided by, and caches them for each suite.

A scale must not depend on which episodes are selected, or one prediction would have several scores.
It must not depend on one answer either, or a large answer would lower its own weight. So the scale
is the mean spread of the unit's histories so far. Flat histories get a floor, which comes from all
the episodes of the same structure. Sparse variables follow another rule, in `sparse.py`.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import polars as pl
import pyarrow as pa

from dotime.core.ragged import Array, Ragged
from dotime.progress import progress
from dotime.scoring.histories import Histories, arm_columns, histories, history_ends, spreads
from dotime.scoring.input_digests import INPUT_DIGESTS, input_digests
from dotime.scoring.sparse import outcomes, sparse_scales
from dotime.store.admission import OpenedSuite
from dotime.store.chunk import Chunk
from dotime.store.derived import derive
from dotime.store.index import Columns, history_rows
from dotime.store.reader import open_reader
from dotime.store.runs import chunk_digests

FLOOR_SHARE = 0.1  # the floor, as a share of the median spread of a whole arm
LOG_TAIL_FROM = 10  # beyond this many scales, distances grow logarithmically
CHUNKS_IN_A_BATCH = 16  # of the file, since every score pays for each batch that it reads

FROM_HISTORY = ("n_observed", "history_mean", "mean", "hold")
FROM_SUITE = ("scale", "floor", "sparse")  # known only once every episode has been read
PER_VARIABLE = (*FROM_HISTORY, *FROM_SUITE)
PER_EPISODE = ("run_digest", *INPUT_DIGESTS)


class Scales:
    """Reads a suite's file of scales, and computes it first if it is not in the cache."""

    def __init__(self, suite: OpenedSuite) -> None:
        path = derive(suite.root, f"scales/{suite.key}-plans.arrow", partial(_write, suite))
        with pa.memory_map(str(path)) as file:
            self._batches = pa.ipc.open_file(file).read_all().to_batches()
        self._starts = np.cumsum([0, *map(len, self._batches)])

    def at(self, episodes: Array, variables: Array) -> dict[str, Array]:
        """Return the `PER_VARIABLE` columns for (episode, variable) pairs, sorted by episode."""
        columns = {name: np.empty(len(episodes)) for name in PER_VARIABLE}
        for batch, rows, own in self._parts(episodes):
            positions = batch["scale"].offsets.to_numpy()[rows] + variables[own]
            for name, values in columns.items():
                values[own] = batch[name].values.to_numpy()[positions]
        return columns | {"sparse": columns["sparse"] > 0}

    def digests(self, episodes: Array) -> dict[str, Array]:
        """Return the `PER_EPISODE` digests for sorted ids. A run's digest is suite-independent."""
        columns = {name: np.empty(len(episodes), np.uint64) for name in PER_EPISODE}
        for batch, rows, own in self._parts(episodes):
            for name, digests in columns.items():
                digests[own] = batch[name].to_numpy()[rows]
        return columns

    def _parts(self, episodes: Array) -> Iterator[tuple[pa.RecordBatch, Array, slice]]:
        """Yield each batch that has some of the episodes, their rows in it, and their slice."""
        bounds = episodes.searchsorted(self._starts)
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            own = slice(bounds[number], bounds[number + 1])
            yield self._batches[number], episodes[own] - self._starts[number], own


def in_scales(distance: Array, scale: Array, is_sparse: Array) -> Array:
    """Divide distances by their scales, with a log tail so that no exploding run dominates.

    The result increases with the distance, so the true median or quantile is still the best
    prediction. A sparse variable gets no log tail, since that would discount its rare events.
    """
    distance, scale = np.broadcast_arrays(distance, scale)
    with np.errstate(over="ignore"):
        scaled: Array = distance / scale
    far = (abs(scaled) > LOG_TAIL_FROM) & ~is_sparse
    # Subtract logarithms, since the quotient may have overflowed.
    log_ratio = np.log(abs(distance[far])) - np.log(LOG_TAIL_FROM * scale[far])
    scaled[far] = np.sign(distance[far]) * LOG_TAIL_FROM * (1 + log_ratio)
    return scaled


def on_scale(queries: pl.DataFrame, name: str) -> Array:
    """Return a column as scaled distances from each query's history mean. Nulls become NaN."""
    centres = queries["history_mean"]
    has_no_tail = queries["sparse"].fill_null(False) | centres.is_null()
    distances = (queries[name] - centres.fill_null(0)).to_numpy()
    return in_scales(distances, queries["scale"].to_numpy(), has_no_tail.to_numpy())


def floored(spread: Array, floor: Array) -> Array:
    """Return the larger of the spread and its floor, or 1 for a variable that never varies."""
    scales = np.maximum(spread, floor)
    return np.where(scales > 0, scales, 1)


def _write(suite: OpenedSuite, path: Path) -> None:
    """Write the file of scales in one pass over the suite.

    The scales are known only at the end, so the other columns wait in a temporary file.
    """
    reader = open_reader(suite, suite.index)
    n_episodes, numbering = suite.starts[-1], _Numbering()
    in_history, in_arm, after_onset = [], [], []
    units = label_numbers(reader.index, "unit")
    is_alone = np.bincount(units)[units] == 1
    with TemporaryFile(dir=path.parent) as waiting:
        with (
            pa.ipc.new_stream(waiting, _schema(FROM_HISTORY)) as writer,
            progress("Working out the scales", n_episodes, "episodes") as advance,
            np.errstate(all="ignore"),
        ):
            for chunk in reader.chunks(range(n_episodes)):
                found, arms = histories(chunk), arm_columns(chunk)
                is_live = ~chunk.rows.diverged.repeat(chunk.rows.n_vars)
                in_history.append(np.where(is_live & (found.n_observed > 0), found.spread, np.nan))
                in_arm.append(np.where(is_live, spreads(arms), 0))
                after_onset.append(outcomes(chunk, arms))
                numbering.add(chunk)
                writer.write_batch(_batch(chunk, found, is_alone[chunk.rows.episode].all()))
                advance(len(chunk))
        scales, floors = _scales_and_floors(
            reader.index, numbering, np.concatenate(in_history), np.concatenate(in_arm)
        )
        with np.errstate(all="ignore"):
            chunks = reader.chunks(range(n_episodes))
            sparse = sparse_scales(after_onset, numbering.variables(), chunks)
        remaining = np.stack([np.where(sparse > 0, sparse, scales), floors, sparse > 0])
        waiting.seek(0)
        with pa.ipc.new_file(str(path), _schema(PER_VARIABLE)) as writer:
            for batch in _joined(pa.ipc.open_stream(waiting)):
                offsets = batch["mean"].offsets
                own, remaining = np.split(remaining, [offsets[-1].as_py()], axis=1)
                added = [pa.ListArray.from_arrays(offsets, values) for values in own]
                writer.write_batch(pa.record_batch([*batch.columns, *added], _schema(PER_VARIABLE)))


def _joined(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    while group := list(islice(batches, CHUNKS_IN_A_BATCH)):
        yield pa.concat_batches(group)


def _schema(per_variable: tuple[str, ...]) -> pa.Schema:
    lists = dict.fromkeys(per_variable, pa.list_(pa.float64()))
    return pa.schema(dict.fromkeys(PER_EPISODE, pa.uint64()) | lists)


def _batch(chunk: Chunk, found: Histories, are_alone: bool) -> pa.RecordBatch:
    """Return a chunk's columns. Inputs are not hashed if each episode is alone in its unit."""
    zeros = dict.fromkeys(INPUT_DIGESTS, np.zeros(len(chunk), np.uint64))
    columns = {"run_digest": chunk_digests(chunk), **(zeros if are_alone else input_digests(chunk))}
    for name in FROM_HISTORY:
        columns[name] = Ragged(getattr(found, name).astype(float), chunk.rows.n_vars).to_arrow()
    return pa.record_batch(columns)


class _Numbering:
    """Numbers variables so that they match across episodes, by name or else by position."""

    def __init__(self) -> None:
        self._numbers: dict[str | int, int] = {}
        self._by_names: dict[tuple[str | None, ...], list[int]] = {}
        self._parts: list[Array] = []

    def add(self, chunk: Chunk) -> None:
        numbers: list[int] = []
        for nodes, n_vars in zip(
            chunk.rows.node_names.tuples(), chunk.rows.n_vars.tolist(), strict=True
        ):
            names = nodes[:n_vars] or (None,) * n_vars
            if names not in self._by_names:
                self._by_names[names] = self._numbered(names)
            numbers += self._by_names[names]
        self._parts.append(np.array(numbers, np.int32))

    def variables(self) -> Array:
        """Return the number of each variable of each episode."""
        return np.concatenate(self._parts)

    def groups(self, labels: Array, n_vars: Array) -> Array:
        """Return, for each variable of each episode, a number for the pair (label, variable)."""
        pairs = labels.repeat(n_vars) * len(self._numbers) + self.variables()
        return np.unique(pairs, return_inverse=True)[1]

    def _numbered(self, names: tuple[str | None, ...]) -> list[int]:
        are_distinct = len(set(names)) == len(names)
        keys = [name if name and are_distinct else var for var, name in enumerate(names)]
        return [self._numbers.setdefault(key, len(self._numbers)) for key in keys]


def _scales_and_floors(
    index: Columns, numbering: _Numbering, in_history: Array, in_arm: Array
) -> tuple[Array, Array]:
    """Compute the scales and floors from the spreads of each episode's variables.

    `in_history` is NaN for a history that does not count.
    """
    units, structures = (label_numbers(index, name) for name in ("unit", "structure"))
    by_unit = numbering.groups(units * (structures.max() + 1) + structures, index.n_vars)
    # Break ties in time by length. Histories can end at the same time, as when the clock counts
    # from the onset, and a longer one may still hold the answers of a shorter one.
    n_history = history_rows(index)
    times = np.unique(history_ends(index, n_history), return_inverse=True)[1]
    ends = np.unique(times * (n_history.max() + 1) + n_history, return_inverse=True)[1]
    unit_spread = _means_so_far(by_unit, ends.repeat(index.n_vars), in_history)
    by_structure = numbering.groups(structures, index.n_vars)
    usual_spread = _positive_medians(by_structure, in_arm)
    floors = FLOOR_SHARE * usual_spread[by_structure]
    return floored(unit_spread, floors), floors


def label_numbers(rows: Columns, name: str) -> Array:
    """Number the distinct values of a text column from 0, and return each row's number."""
    encoded = rows.arrow(name).fill_null("").dictionary_encode()
    return np.asarray(encoded.indices.to_numpy(), np.int64)


def _means_so_far(groups: Array, ends: Array, values: Array) -> Array:
    """Return, for each value, the mean of those in its group that end no later, ignoring NaN."""
    n_ends = ends.max() + 1
    pairs, pair_of_value = np.unique(groups * n_ends + ends, return_inverse=True)
    is_known, group_of_pair = ~np.isnan(values), pairs // n_ends
    counts = np.bincount(pair_of_value, is_known)
    totals = np.bincount(pair_of_value, np.where(is_known, values, 0))
    # Compute running sums within each group by doubling the reach. Taking differences of one
    # running sum over all groups would lose a small variable's precision next to a large one.
    reach = 1
    while (is_same := group_of_pair[reach:] == group_of_pair[:-reach]).any():
        for sums in (counts, totals):
            sums[reach:] += np.where(is_same, sums[:-reach], 0)
        reach *= 2
    return np.asarray(totals / counts.clip(min=1))[pair_of_value]


def _positive_medians(groups: Array, values: Array) -> Array:
    """Return the median of each group's positive values, or 0 if it has none."""
    is_positive = values > 0
    counts = np.bincount(groups[is_positive], minlength=groups.max() + 1)
    ordered = values[is_positive][np.lexsort([values[is_positive], groups[is_positive]])]
    present = np.flatnonzero(counts)
    starts, sizes = (counts.cumsum() - counts)[present], counts[present]
    medians = np.zeros(len(counts))
    medians[present] = ordered[starts + (sizes - 1) // 2] / 2 + ordered[starts + sizes // 2] / 2
    return medians
