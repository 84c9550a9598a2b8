"""What predictions are measured against: a derived file, made in one pass over a stored suite.

A scale must not depend on what is selected, or one prediction would have several scores.
Nor may one answer set it, or a large answer would lower its own weight. So it is the spread of a
unit's histories so far, with a floor for flat ones that comes from all episodes of the structure.
Sparse variables have a rule of their own, in `sparse.py`.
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
from dotime.store.admission import Admitted
from dotime.store.chunk import Chunk
from dotime.store.derived import derive
from dotime.store.index import Columns, history_rows
from dotime.store.reader import open_reader
from dotime.store.runs import chunk_digests

FLOOR_SHARE = 0.1  # of the usual spread of the whole arm
LOG_TAIL_FROM = 10  # scales
CHUNKS_IN_A_BATCH = 16  # of the file, since every score pays for each batch that it reads

FROM_HISTORY = ("n_observed", "history_mean", "mean", "hold")
FROM_SUITE = ("scale", "floor", "sparse")  # known only once every episode has been read
PER_VARIABLE = (*FROM_HISTORY, *FROM_SUITE)
PER_EPISODE = ("run_digest", *INPUT_DIGESTS)


class Scales:
    """A suite's file of scales, which is made if need be."""

    def __init__(self, suite: Admitted) -> None:
        path = derive(suite.root, f"scales/{suite.key}-plans.arrow", partial(_write, suite))
        with pa.memory_map(str(path)) as file:
            self._batches = pa.ipc.open_file(file).read_all().to_batches()
        self._starts = np.cumsum([0, *map(len, self._batches)])

    def at(self, episodes: Array, variables: Array) -> dict[str, Array]:
        """Each of `PER_VARIABLE`, for pairs of an episode and a variable, in order of episode."""
        columns = {name: np.empty(len(episodes)) for name in PER_VARIABLE}
        for batch, rows, own in self._parts(episodes):
            positions = batch["scale"].offsets.to_numpy()[rows] + variables[own]
            for name, values in columns.items():
                values[own] = batch[name].values.to_numpy()[positions]
        return columns | {"sparse": columns["sparse"] > 0}

    def digests(self, episodes: Array) -> dict[str, Array]:
        """Each of `PER_EPISODE`, for ids in order. A run has one `run_digest` in any suite."""
        columns = {name: np.empty(len(episodes), np.uint64) for name in PER_EPISODE}
        for batch, rows, own in self._parts(episodes):
            for name, digests in columns.items():
                digests[own] = batch[name].to_numpy()[rows]
        return columns

    def _parts(self, episodes: Array) -> Iterator[tuple[pa.RecordBatch, Array, slice]]:
        """Each batch that has some of the episodes, their rows in it, and their places."""
        bounds = episodes.searchsorted(self._starts)
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            own = slice(bounds[number], bounds[number + 1])
            yield self._batches[number], episodes[own] - self._starts[number], own


def in_scales(distance: Array, scale: Array, is_sparse: Array) -> Array:
    """The distance over the scale, with a log tail, so that no exploding run outweighs the rest.

    It rises with the distance, so a true median or quantile is still the best prediction.
    A sparse variable has no tail, which would discount its rare events.
    """
    distance, scale = np.broadcast_arrays(distance, scale)
    with np.errstate(over="ignore"):
        scaled: Array = distance / scale
    far = (abs(scaled) > LOG_TAIL_FROM) & ~is_sparse
    # A difference of logs, since the quotient may have overflowed.
    log_ratio = np.log(abs(distance[far])) - np.log(LOG_TAIL_FROM * scale[far])
    scaled[far] = np.sign(distance[far]) * LOG_TAIL_FROM * (1 + log_ratio)
    return scaled


def on_scale(queries: pl.DataFrame, name: str) -> Array:
    """A column of values as places on their queries' scales. A null is NaN."""
    centres = queries["history_mean"]
    has_no_tail = queries["sparse"].fill_null(False) | centres.is_null()
    distances = (queries[name] - centres.fill_null(0)).to_numpy()
    return in_scales(distances, queries["scale"].to_numpy(), has_no_tail.to_numpy())


def floored(spread: Array, floor: Array) -> Array:
    """The scale for a spread of history. It is 1 for a variable that never varies."""
    scales = np.maximum(spread, floor)
    return np.where(scales > 0, scales, 1)


def _write(suite: Admitted, path: Path) -> None:
    """The scales are known only after the pass, so until then the rest waits on disk."""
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
    """Episodes that are alone in their units have no other plan, so their inputs are not hashed."""
    zeros = dict.fromkeys(INPUT_DIGESTS, np.zeros(len(chunk), np.uint64))
    columns = {"run_digest": chunk_digests(chunk), **(zeros if are_alone else input_digests(chunk))}
    for name in FROM_HISTORY:
        columns[name] = Ragged(getattr(found, name).astype(float), chunk.rows.n_vars).to_arrow()
    return pa.record_batch(columns)


class _Numbering:
    """Says which variables of different episodes are one: by name, or else by position."""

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
        """The number of each variable of each episode."""
        return np.concatenate(self._parts)

    def groups(self, labels: Array, n_vars: Array) -> Array:
        """For each variable of each episode, a number for it together with the episode's label."""
        pairs = labels.repeat(n_vars) * len(self._numbers) + self.variables()
        return np.unique(pairs, return_inverse=True)[1]

    def _numbered(self, names: tuple[str | None, ...]) -> list[int]:
        are_distinct = len(set(names)) == len(names)
        keys = [name if name and are_distinct else var for var, name in enumerate(names)]
        return [self._numbers.setdefault(key, len(self._numbers)) for key in keys]


def _scales_and_floors(
    index: Columns, numbering: _Numbering, in_history: Array, in_arm: Array
) -> tuple[Array, Array]:
    """From the spreads of each episode's variables. A history's is NaN if it does not count."""
    units, structures = (label_numbers(index, name) for name in ("unit", "structure"))
    by_unit = numbering.groups(units * (structures.max() + 1) + structures, index.n_vars)
    # Among histories that end at one time, as where the clock counts from the onset, a longer one
    # may still hold the answers of a shorter one.
    n_history = history_rows(index)
    times = np.unique(history_ends(index, n_history), return_inverse=True)[1]
    ends = np.unique(times * (n_history.max() + 1) + n_history, return_inverse=True)[1]
    unit_spread = _means_so_far(by_unit, ends.repeat(index.n_vars), in_history)
    by_structure = numbering.groups(structures, index.n_vars)
    usual_spread = _positive_medians(by_structure, in_arm)
    floors = FLOOR_SHARE * usual_spread[by_structure]
    return floored(unit_spread, floors), floors


def label_numbers(rows: Columns, name: str) -> Array:
    """A column of text as numbers from 0, which are equal where the texts are."""
    encoded = rows.arrow(name).fill_null("").dictionary_encode()
    return np.asarray(encoded.indices.to_numpy(), np.int64)


def _means_so_far(groups: Array, ends: Array, values: Array) -> Array:
    """For each value, the mean of those in its group that end no later. NaN does not count."""
    n_ends = ends.max() + 1
    pairs, pair_of_value = np.unique(groups * n_ends + ends, return_inverse=True)
    is_known, group_of_pair = ~np.isnan(values), pairs // n_ends
    counts = np.bincount(pair_of_value, is_known)
    totals = np.bincount(pair_of_value, np.where(is_known, values, 0))
    # Running sums within each group, by doubling the reach. Differences of one running sum over
    # all groups would lose a small variable beside a large one.
    reach = 1
    while (is_same := group_of_pair[reach:] == group_of_pair[:-reach]).any():
        for sums in (counts, totals):
            sums[reach:] += np.where(is_same, sums[:-reach], 0)
        reach *= 2
    return np.asarray(totals / counts.clip(min=1))[pair_of_value]


def _positive_medians(groups: Array, values: Array) -> Array:
    """For each group, the median of its values over 0, or 0 if it has none."""
    is_positive = values > 0
    counts = np.bincount(groups[is_positive], minlength=groups.max() + 1)
    ordered = values[is_positive][np.lexsort([values[is_positive], groups[is_positive]])]
    present = np.flatnonzero(counts)
    starts, sizes = (counts.cumsum() - counts)[present], counts[present]
    medians = np.zeros(len(counts))
    medians[present] = ordered[starts + (sizes - 1) // 2] / 2 + ordered[starts + sizes // 2] / 2
    return medians
