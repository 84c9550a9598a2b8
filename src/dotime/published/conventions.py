"""Infer the facts that a suite does not state, such as which runs diverged.

The index records them in each episode's metadata, and `save` writes that metadata. So a copy is
read the same way under any name.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from dotime.core.arms import blank_columns, column_cells
from dotime.core.metadata import published_effect
from dotime.core.query_rows import EpisodeQueries, infer_encoding, query_rows, rows_on_grid
from dotime.core.ragged import Array, Ragged, spans
from dotime.errors import DataError
from dotime.format.manifest import Manifest
from dotime.format.rows import ParsedRows, RowError
from dotime.format.shards import read_batches
from dotime.published import errata
from dotime.published.generators import GENERATOR_ENCODINGS, FamilyDraw, origin_of

# Inferred values for some fields of Facts, one for each row. None keeps the row's stated value.
Implied = dict[str, Sequence[Any]]
FAMILIES = ("chain", "regime", "diverse")
FAMILY_BLOCK = 8192


class Conventions:
    """The rules for inferring facts about one suite's rows.

    If the manifest does not say which rule applies, it reads ahead in `shards` to find out.
    """

    def __init__(self, manifest: Manifest, shards: Iterable[Path]) -> None:
        self._origin, self._shards = origin_of(manifest), shards

    def implied(self, rows: ParsedRows) -> Implied:
        origin = self._origin
        implied: Implied = {"query_steps": self._query_steps(rows)}
        if origin is None:
            # In other suites zeros may be data, and a structure's name is only a label.
            return implied
        implied |= _diverged_and_hidden(rows)
        is_continuous = origin.generator == "continuous"
        if origin.generator in GENERATOR_ENCODINGS and any(rows.structure):
            implied |= self._graphs(rows, implied["hidden"], is_continuous=is_continuous)
        if is_continuous:
            implied["last_step"] = _window_ends(rows)
        if origin.families:
            implied["variant"] = _families(origin.families, rows.scm_id)
        return implied

    def _query_steps(self, rows: ParsedRows) -> list[Any]:
        unstated = [row for row, facts in enumerate(rows.facts) if facts.query_steps is None]
        steps: list[Any] = [None] * len(rows)
        if not unstated:
            return steps
        try:
            encoding = self._encoding
        except DataError as error:
            raise RowError(unstated[0], error) from None
        times = rows.query_time
        found = times.like(rows_on_grid(times.values, times.each(rows.length), encoding))
        # Handle episodes one at a time if they have their own clock, or must raise an error.
        one_by_one = (found.any(found.values < 0) | (rows.obs_times.sizes > 0)).tolist()
        on_grid = found.tuples()
        for row in unstated:
            if not one_by_one[row]:
                steps[row] = on_grid[row]
                continue
            try:
                steps[row] = tuple(query_rows(rows.queries(row), encoding))
            except DataError as error:
                raise RowError(row, error) from None
        return steps

    def _graphs(self, rows: ParsedRows, zeroed: Sequence[Any], *, is_continuous: bool) -> Implied:
        """Look up each named structure's graph and, for the faulty build, its order of x_obs."""
        var_names: list[Any] = [None] * len(rows)
        edges: list[Any] = [None] * len(rows)
        obs_columns: list[Any] = [None] * len(rows)
        hidden = list(zeroed)
        for row, (name, facts) in enumerate(zip(rows.structure, rows.facts, strict=True)):
            structure = errata.STRUCTURES.get(name or "")
            if structure is None or len(structure.columns) != rows.n_vars[row]:
                continue
            if facts.var_names is None and facts.edges is None:
                graph = errata.graph_of(structure, is_continuous)
                var_names[row], edges[row] = graph.var_names, graph.edges
                hidden[row] = _union(graph.hidden, zeroed[row] or facts.hidden)
            if self._is_misordered:
                obs_columns[row] = structure.misordered
        return {
            "var_names": var_names,
            "edges": edges,
            "obs_columns": obs_columns,
            "hidden": hidden,
        }

    @cached_property
    def _encoding(self) -> str:
        if self._origin and self._origin.generator in GENERATOR_ENCODINGS:
            return GENERATOR_ENCODINGS[self._origin.generator]
        return infer_encoding(self._unstated_queries())

    def _unstated_queries(self) -> Iterator[EpisodeQueries]:
        for rows in self._all_rows():
            for row, facts in enumerate(rows.facts):
                if facts.query_steps is None:
                    yield rows.queries(row)

    @cached_property
    def _is_misordered(self) -> bool:
        """Whether this is the faulty build, not a corrected one or a repaired copy."""
        assert self._origin
        if self._origin.is_misordered is not None:
            return self._origin.is_misordered
        return all(map(_looks_like_faulty_build, self._all_rows()))

    def _all_rows(self) -> Iterator[ParsedRows]:
        # A malformed row ends this look-ahead. Decoding reports it later.
        with suppress(DataError):
            for shard in self._shards:
                for batch in read_batches(shard):
                    yield ParsedRows(batch)


def _looks_like_faulty_build(rows: ParsedRows) -> bool:
    """Recognise the faulty build by two other mistakes that it makes.

    It records the outcome's level as the effect, and it leaves hidden variables in x_obs.
    """
    levels = [list(answers) for answers in rows.y_true.tuples()]
    effects = [published_effect(metadata) for metadata in rows.metadata]
    if effects != levels or any(facts.repaired for facts in rows.facts):
        return False
    zeroed_columns = blank_columns(rows.x_obs, rows.n_vars, ~rows.x_obs.is_blank)
    return len(zeroed_columns.values) == 0


def _diverged_and_hidden(rows: ParsedRows) -> Implied:
    """Find diverged runs, which are all-zero arms, and hidden variables, which are all-zero
    columns.
    """
    obs_lives, int_lives = ~rows.x_obs.is_blank, ~rows.x_int.is_blank
    in_obs = blank_columns(rows.x_obs, rows.n_vars, obs_lives)
    in_int = blank_columns(rows.x_int, rows.n_vars, int_lives)
    in_both = in_obs.keep(in_int.contains(in_obs) | in_obs.each(~int_lives))
    in_int_alone = in_int.keep(in_int.each(~obs_lives))
    hidden: list[Any] = [None] * len(rows)
    for arm, columns in ((rows.x_obs, in_both), (rows.x_int, in_int_alone)):
        # A column that is missing throughout is not hidden: it has no zero in it.
        cells = column_cells(arm, rows.n_vars, columns)
        zeroed = columns.keep(cells.any(arm.values[cells.values] == 0))
        for row in np.flatnonzero(zeroed.sizes).tolist():
            hidden[row] = _union(rows.facts[row].hidden, zeroed[row].tolist())
    stated = np.array([bool(facts.diverged) for facts in rows.facts])
    return {"diverged": (stated | ~obs_lives | ~int_lives).tolist(), "hidden": hidden}


def _window_ends(rows: ParsedRows) -> list[int | None]:
    """Find the end of each window that is stored as its onset alone.

    The window lasts as long as the target stays at the intervention's value.
    """
    ends: list[int | None] = [None] * len(rows)
    chosen = [row for row in range(len(rows)) if _stores_only_onset(rows, row)]
    if not chosen:
        return ends
    specs = [rows.interventions[row] for row in chosen]
    onsets = np.array([spec["times"][0] for spec in specs])
    targets = np.array([spec["targets"][0] for spec in specs])
    values = np.array([spec["values"]["data"] for spec in specs])

    # The cells of each target, from the onset to the episode's end.
    widths = rows.n_vars[chosen]
    first_cells = rows.x_int.starts[chosen] + onsets * widths + targets
    cells = spans(first_cells, rows.length[chosen] - onsets, widths)
    found, wanted = rows.x_int.values[cells.values], cells.each(values)
    with np.errstate(over="ignore"):
        is_held = (found == wanted) | (found == wanted.astype(np.float32))
    last_steps = onsets + _count_leading(cells, is_held).clip(min=1) - 1
    for row, last_step in zip(chosen, last_steps.tolist(), strict=True):
        ends[row] = last_step
    return ends


def _stores_only_onset(rows: ParsedRows, row: int) -> bool:
    spec = rows.interventions[row]
    sets_one_value = (spec["intervention_type"], spec["values"]["kind"]) == ("hard", "scalar")
    if not sets_one_value or rows.facts[row].last_step is not None:
        return False
    if len(spec["times"]) != 1 or not spec["targets"]:
        return False
    # A step or a target outside the episode is reported by its decoding.
    has_onset = 0 <= spec["times"][0] < rows.length[row]
    return bool(has_onset and 0 <= spec["targets"][0] < rows.n_vars[row])


def _count_leading(cells: Ragged, flags: Array) -> Array:
    """Count the flags in each row that are set before the first one that is not."""
    unset_places = np.where(flags, cells.each(cells.sizes), cells.places)
    return np.minimum.reduceat(unset_places, cells.starts)


def _union(first: Sequence[int], other: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted({*first, *other}))


def _families(draw: FamilyDraw, scm_ids: Array) -> list[str | None]:
    """Recover the family of systems that the generic generator chose for each episode."""
    blocks, places = np.divmod(scm_ids, FAMILY_BLOCK)
    pairs = zip(blocks.tolist(), places.tolist(), strict=True)
    return [_family_block(draw, block)[place] if block >= 0 else None for block, place in pairs]


@lru_cache(16)
def _family_block(draw: FamilyDraw, block: int) -> list[str]:
    """Compute the families of a block of ids, which costs little more than computing a few.

    The generator chose each family with the first random number from the episode's own seed.
    """
    scm_ids = block * FAMILY_BLOCK + np.arange(FAMILY_BLOCK)
    seeds = (draw.seed * 1_000_003 % 2**31 + scm_ids % 2**31) % 2**31
    uniform = (_first_outputs(seeds.astype(np.uint32)) & 0xFFFFFF) / 2**24
    bounds = (draw.chain_share, draw.chain_share + draw.regime_share)
    return [FAMILIES[number] for number in np.searchsorted(bounds, uniform, side="right").tolist()]


def _first_outputs(seeds: Array) -> Array:
    """Compute MT19937's first output for many seeds, seeded as `numpy.random.RandomState` does.

    The first output depends on words 0, 1 and 397 of the state alone.
    """
    second = word = (seeds ^ (seeds >> 30)) * np.uint32(1812433253) + np.uint32(1)
    for place in range(2, 398):
        word = (word ^ (word >> 30)) * np.uint32(1812433253) + np.uint32(place)
    joined = (seeds & np.uint32(0x80000000)) | (second & np.uint32(0x7FFFFFFF))
    output: Array = word ^ (joined >> 1) ^ ((joined & 1) * np.uint32(0x9908B0DF))
    output ^= output >> 11
    output ^= (output << 7) & np.uint32(0x9D2C5680)
    output ^= (output << 15) & np.uint32(0xEFC60000)
    output ^= output >> 18
    return output
