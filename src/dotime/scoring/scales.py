"""What predictions are measured against: a derived file, made in one pass over a stored suite.

A scale must not depend on what is selected, or one prediction would have several scores.
Nor may one answer set it, or a large answer would lower its own weight. So it is the spread of a
unit's histories, with a floor for flat ones that comes from all episodes of the structure.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import pyarrow as pa

from dotime.core.ragged import Array, Ragged
from dotime.progress import progress
from dotime.scoring.histories import Histories, arm_columns, histories, spreads
from dotime.store.admission import Admitted
from dotime.store.chunk import Chunk
from dotime.store.derived import derive
from dotime.store.reader import EpisodeReader, open_reader
from dotime.store.runs import chunk_digests

FLOOR_SHARE = 0.1  # of the usual spread of the whole arm
LOG_TAIL_FROM = 10  # scales


FROM_HISTORY = ("n_observed", "history_mean", "mean", "hold")
FROM_SUITE = ("scale", "floor")  # known only once every episode has been read
PER_VARIABLE = (*FROM_HISTORY, *FROM_SUITE)


class Scales:
    """A suite's file of scales, which is made if need be."""

    def __init__(self, suite: Admitted) -> None:
        path = derive(suite.root, f"scales/{suite.key}-floors.arrow", partial(_write, suite))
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
        return columns

    def run_digests(self, episodes: Array) -> Array:
        """For ids in order, 64 bits of the digest by which a run is recognised in any suite."""
        digests = np.empty(len(episodes), np.uint64)
        for batch, rows, own in self._parts(episodes):
            digests[own] = batch["run_digest"].to_numpy()[rows]
        return digests

    def _parts(self, episodes: Array) -> Iterator[tuple[pa.RecordBatch, Array, slice]]:
        """Each batch that has some of the episodes, their rows in it, and their places."""
        bounds = episodes.searchsorted(self._starts)
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            own = slice(bounds[number], bounds[number + 1])
            yield self._batches[number], episodes[own] - self._starts[number], own


def in_scales(distance: Array, scale: Array) -> Array:
    """The distance over the scale, with a log tail, so that no exploding run outweighs the rest.

    It rises with the distance, so a true median or quantile is still the best prediction.
    """
    distance, scale = np.broadcast_arrays(distance, scale)
    with np.errstate(over="ignore"):
        scaled: Array = distance / scale
    far = abs(scaled) > LOG_TAIL_FROM
    # A difference of logs, since the quotient may have overflowed.
    log_ratio = np.log(abs(distance[far])) - np.log(LOG_TAIL_FROM * scale[far])
    scaled[far] = np.sign(distance[far]) * LOG_TAIL_FROM * (1 + log_ratio)
    return scaled


def floored(spread: Array, floor: Array) -> Array:
    """The scale for a spread of history. It is 1 for a variable that never varies."""
    scales = np.maximum(spread, floor)
    return np.where(scales > 0, scales, 1)


def _write(suite: Admitted, path: Path) -> None:
    """The scales are known only after the pass, so until then the rest waits on disk."""
    reader = open_reader(suite, suite.index)
    n_episodes, numbering = suite.starts[-1], _Numbering()
    in_history, in_arm = [], []
    with TemporaryFile(dir=path.parent) as waiting:
        with (
            pa.ipc.new_stream(waiting, _schema(FROM_HISTORY)) as writer,
            progress("Working out the scales", n_episodes, "episodes") as advance,
            np.errstate(all="ignore"),
        ):
            for chunk in reader.chunks(range(n_episodes)):
                found = histories(chunk)
                is_live = ~chunk.rows.diverged.repeat(chunk.rows.n_vars)
                in_history.append(np.where(is_live & (found.n_observed > 0), found.spread, np.nan))
                in_arm.append(np.where(is_live, spreads(arm_columns(chunk)), 0))
                numbering.add(chunk)
                writer.write_batch(_batch(chunk, found))
                advance(len(chunk))
        scales, floors = _scales_and_floors(
            reader, numbering, np.concatenate(in_history), np.concatenate(in_arm)
        )
        waiting.seek(0)
        with pa.ipc.new_file(str(path), _schema(PER_VARIABLE)) as writer:
            for batch in pa.ipc.open_stream(waiting):
                offsets = batch["mean"].offsets
                own_scales, scales = np.split(scales, [offsets[-1].as_py()])
                own_floors, floors = np.split(floors, [offsets[-1].as_py()])
                added = [pa.ListArray.from_arrays(offsets, own) for own in (own_scales, own_floors)]
                writer.write_batch(pa.record_batch([*batch.columns, *added], _schema(PER_VARIABLE)))


def _schema(per_variable: tuple[str, ...]) -> pa.Schema:
    lists = dict.fromkeys(per_variable, pa.list_(pa.float64()))
    return pa.schema({"run_digest": pa.uint64(), **lists})


def _batch(chunk: Chunk, found: Histories) -> pa.RecordBatch:
    columns = {"run_digest": chunk_digests(chunk)}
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

    def groups(self, labels: pa.Array, n_vars: Array) -> Array:
        """For each variable of each episode, a number for it together with the episode's label."""
        of_episode = labels.fill_null("").dictionary_encode().indices.to_numpy().astype(np.int64)
        pairs = of_episode.repeat(n_vars) * len(self._numbers) + np.concatenate(self._parts)
        return np.unique(pairs, return_inverse=True)[1]

    def _numbered(self, names: tuple[str | None, ...]) -> list[int]:
        are_distinct = len(set(names)) == len(names)
        keys = [name if name and are_distinct else var for var, name in enumerate(names)]
        return [self._numbers.setdefault(key, len(self._numbers)) for key in keys]


def _scales_and_floors(
    reader: EpisodeReader, numbering: _Numbering, in_history: Array, in_arm: Array
) -> tuple[Array, Array]:
    """From the spreads of each episode's variables. A history's is NaN if it does not count."""
    index = reader.index
    by_unit = numbering.groups(index.arrow("unit"), index.n_vars)
    counts = np.bincount(by_unit, ~np.isnan(in_history))
    totals = np.bincount(by_unit, np.where(np.isnan(in_history), 0, in_history))
    unit_spread = totals / counts.clip(min=1)
    by_structure = numbering.groups(index.arrow("structure"), index.n_vars)
    usual_spread = _positive_medians(by_structure, in_arm)
    floors = FLOOR_SHARE * usual_spread[by_structure]
    return floored(unit_spread[by_unit], floors), floors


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
