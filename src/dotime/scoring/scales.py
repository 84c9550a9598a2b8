"""What predictions are measured against: a derived file, made in one pass over a stored suite.

A scale must not depend on what is selected, or one prediction would have several scores.
Nor may one answer set it, or a large answer would lower its own weight. So it is the spread of a
unit's histories, with a floor for flat ones that comes from all episodes of the structure.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dotime.core.arms import filled
from dotime.core.ragged import Array, Ragged
from dotime.progress import progress
from dotime.store.admission import Admitted
from dotime.store.chunk import Chunk
from dotime.store.derived import derive
from dotime.store.index import history_rows
from dotime.store.reader import EpisodeReader, open_reader
from dotime.store.runs import chunk_digests

FLOOR_SHARE = 0.1  # of the usual spread of the whole arm
LOG_TAIL_FROM = 10  # scales
# A spread under this share of the largest value is rounding noise. Sums drift by several units of
# the last place.
FLOAT32_NOISE, FLOAT64_NOISE = 1e-6, 1e-12


class Histories(NamedTuple):
    """An entry for each variable of each episode of a chunk. All are 0 if none was observed."""

    n_observed: Array
    history_mean: Array  # of the observed values
    mean: Array  # the baseline Mean's prediction, which counts the filled values too
    hold: Array  # the baseline AR1's
    spread: Array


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


def histories(chunk: Chunk) -> Histories:
    values, n_rows = _history_columns(chunk)
    is_observed = np.isfinite(values)
    n_observed = is_observed.sum(axis=0)
    is_in_history = np.arange(len(values))[:, None] < n_rows
    completed = np.where(is_observed, values, 0)
    total = _sum(completed)
    gapped = np.flatnonzero(n_observed < n_rows)
    if len(gapped):
        completed[:, gapped] = filled(values[:, gapped], len(values)) * is_in_history[:, gapped]
    return Histories(
        n_observed=n_observed,
        history_mean=total / n_observed.clip(min=1),
        mean=(_sum(completed) if len(gapped) else total) / n_rows.clip(min=1),
        hold=completed[n_rows - 1, np.arange(len(n_rows))].astype(np.float64),
        spread=_spreads(values),
    )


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
                in_arm.append(np.where(is_live, _spreads(_arm_columns(chunk)), 0))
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


# Below, a column is one variable of one episode, and a row a step. NaN is "not observed".


def _history_columns(chunk: Chunk) -> tuple[Array, Array]:
    """The histories, and the number of rows in each column's."""
    rows = chunk.rows
    n_rows = history_rows(rows)
    ends = n_rows - (rows.state_at_onset.sizes > 0)
    grids = _observed(chunk, np.arange(len(chunk)))
    grids = [grid[:end] for grid, end in zip(grids, ends.tolist(), strict=True)]
    for slot in np.flatnonzero(rows.state_at_onset.sizes).tolist():
        grids[slot] = np.vstack([grids[slot], rows.state_at_onset[slot]])
    values = _side_by_side(grids, chunk)
    first_column = rows.n_vars.cumsum() - rows.n_vars
    placeholders = rows.hidden.keep(rows.obs_blank.contains(rows.hidden))
    values[:, placeholders.each(first_column) + placeholders.values] = np.nan
    return values, n_rows.repeat(rows.n_vars)


def _arm_columns(chunk: Chunk) -> Array:
    """The intervened arms, or the observational one where there is no other."""
    grids = chunk.grids("x_int")
    lacking = np.flatnonzero(chunk.rows.absent_arm == "int")
    if len(lacking):
        for slot, grid in zip(lacking.tolist(), _observed(chunk, lacking), strict=True):
            grids[slot] = grid
    return _side_by_side(grids, chunk)


def _observed(chunk: Chunk, slots: Array) -> list[Array]:
    """The arm from which each of these episodes' history comes, with its mask applied."""
    is_plan = (chunk.rows.absent_arm == "obs").tolist()
    x_obs = chunk.grids("x_obs") if not all(is_plan) else []
    x_int = chunk.grids("x_int") if any(is_plan) else []
    grids = [x_int[slot] if is_plan[slot] else x_obs[slot] for slot in slots.tolist()]
    if not chunk.may_have("obs_mask"):
        return grids
    masks = chunk.grids("obs_mask")
    return [
        np.where(masks[slot], grid, np.nan) if len(masks[slot]) else grid
        for slot, grid in zip(slots.tolist(), grids, strict=True)
    ]


def _side_by_side(grids: list[Array], chunk: Chunk) -> Array:
    lengths = set(map(len, grids))
    if len(lengths) == 1 and 0 not in lengths:
        return np.concatenate(grids, axis=1, dtype=chunk.dtype)
    ends = chunk.rows.n_vars.cumsum().tolist()
    values = np.full((max(*lengths, 1), ends[-1]), np.nan, chunk.dtype)
    for grid, end in zip(grids, ends, strict=True):
        length, width = grid.shape
        values[:length, end - width : end] = grid
    return values


def _spreads(values: Array) -> Array:
    """Each column's standard deviation. 0 if it has no value, or varies only by rounding."""
    is_known = np.isfinite(values)
    is_whole = is_known.all()
    known = values if is_whole else np.where(is_known, values, 0)
    counts = len(values) if is_whole else is_known.sum(axis=0).clip(min=1)
    largest = abs(known).max(axis=0).astype(np.float64)
    # As shares of the largest value, whose squares neither overflow nor vanish.
    shares = known / np.where(largest > 0, largest, 1)
    shares -= _sum(shares) / counts
    if not is_whole:
        shares *= is_known
    shares *= shares
    spread = np.sqrt(_sum(shares) / counts)
    # The values tell their precision, whatever type the suite stores them in.
    unsure = np.flatnonzero((spread > 0) & (spread <= FLOAT32_NOISE))
    is_float32 = (known[:, unsure].astype(np.float32) == known[:, unsure]).all(axis=0)
    spread[unsure[is_float32 | (spread[unsure] <= FLOAT64_NOISE)]] = 0
    return np.asarray(spread * largest)


def _sum(values: Array) -> Array:
    """Of each column, from top to bottom, so that its rounding does not depend on the chunk."""
    if values.shape[1] == 1:  # NumPy would add a lone column in pairs
        return np.asarray(values.cumsum(axis=0, dtype=np.float64)[-1])
    return np.asarray(values.sum(axis=0, dtype=np.float64))
