"""Spelling out, in each episode's metadata, what its suite leaves implicit.

The rest of dotime reads only the explained metadata, and `save` writes it. That is why a
copy keeps its meaning under any name.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dotime.core import annotations
from dotime.core.query_rows import query_rows, settle_encoding
from dotime.errors import DataError
from dotime.format.manifest import Manifest
from dotime.format.rows import Row, parse_rows
from dotime.format.shards import read_batches
from dotime.published import errata
from dotime.published.registry import find_release, get_release


class Conventions:
    """How one suite is to be read."""

    def __init__(self, manifest: Manifest, shards: Sequence[Path]) -> None:
        self._manifest, self._shards = manifest, shards
        # What we write explains itself, so its name implies nothing.
        self._release = None if manifest.ours else find_release(manifest.name)
        self._continuous = manifest.name in errata.CONTINUOUS_SUITES

    def explain(self, row: Row) -> None:
        metadata = row.metadata
        recorded = metadata.get("query_time_idx")
        if recorded is None:
            metadata["query_time_idx"] = query_rows(row.queries, self._encoding)
        elif not isinstance(recorded, list):
            metadata["query_time_idx"] = [recorded]
        if self._release is None:
            return  # elsewhere zeros may be data, and a structure's name is only a label
        structure = errata.STRUCTURES.get(row.structure or "")
        if structure and len(structure.columns) == row.x_obs.shape[1]:
            if not metadata.get("graph"):
                metadata["graph"] = _graph(structure, self._continuous)
            if structure.misordered and self._misordered:
                annotations.annotate(metadata, "dotime", obs_columns=list(structure.misordered))
        _explain_zeros(row)
        if self._continuous and metadata.get("window_end_idx") is None:
            _recover_window(row)

    @cached_property
    def _encoding(self) -> str:
        if self._release:
            return self._release.query_time_encoding
        unrecorded = (row for row in self._rows() if row.metadata.get("query_time_idx") is None)
        return settle_encoding(row.queries for row in unrecorded)

    @cached_property
    def _misordered(self) -> bool:
        """Whether this is the faulty build, not a rebuild or a repaired copy of the same name."""
        if (self._manifest.name, self._manifest.version) != errata.MISORDERED_RELEASE:
            return False
        if get_release(*errata.MISORDERED_RELEASE).has_shards(s.md5 for s in self._manifest.shards):
            return True
        for row in self._rows():
            level_as_effect = row.metadata.get("y_causal_effect") == row.y_true
            if not level_as_effect or annotations.section(row.metadata, "dotime").get("repaired"):
                return False
            if zero_columns(row.x_obs) and row.x_obs.any():
                return False  # the faulty build leaves its hidden variables in
        return True

    def _rows(self) -> Iterator[Row]:
        # A faulty row ends the survey, and is reported when its own turn comes.
        with suppress(DataError):
            for shard in self._shards:
                for batch in read_batches(shard):
                    yield from parse_rows(batch)


@cache
def _graph(structure: errata.Structure, continuous: bool) -> dict[str, Any]:
    return structure.graph(continuous=continuous)


def zero_columns(arm: NDArray[np.float64]) -> list[int]:
    """The columns that hold nothing but zeros and missing cells."""
    last = arm[-1].tolist()
    if all(last) and (total := sum(last)) == total:
        return []  # settles most arms without reading them
    if not np.count_nonzero(arm):
        return list(range(len(last)))
    return [
        var
        for var, value in enumerate(last)
        if not abs(value) > 0 and not np.count_nonzero(np.abs(arm[:, var]) > 0)
    ]


def _explain_zeros(row: Row) -> None:
    """An all-zero arm is a diverged run. An all-zero column of the others is a hidden variable."""
    n_vars, metadata = row.x_obs.shape[1], row.metadata
    zeros = [zero_columns(row.x_obs), zero_columns(row.x_int)]
    live = [columns for columns in zeros if len(columns) < n_vars]
    metadata["diverged"] = len(live) < 2 or bool(metadata.get("diverged"))
    if live and all(live):
        # A column that is missing throughout is not hidden: it has no zero in it.
        arm = row.x_obs if len(zeros[0]) < n_vars else row.x_int
        found = {var for var in set(live[0]) & set(live[-1]) if (arm[:, var] == 0).any()}
        if not found <= (known := set(annotations.hidden_vars(metadata))):
            annotations.annotate(metadata, "graph", hidden=sorted(found | known))


def _recover_window(row: Row) -> None:
    """The window lasts as long as the target is held at its value."""
    cell, (length, n_vars) = row.intervention, row.x_int.shape
    held = cell["intervention_type"] == "hard" and cell["values"]["kind"] == "scalar"
    if not held or len(cell["times"]) != 1 or not cell["targets"]:
        return
    onset, target = cell["times"][0], cell["targets"][0]
    if 0 <= onset < length and 0 <= target < n_vars:
        run, value = row.x_int[onset:, target], cell["values"]["data"]
        holds = (run == value) | (run == float(np.float32(value)))
        steps = len(holds) if holds.all() else int(holds.argmin())
        row.metadata["window_end_idx"] = onset + max(steps, 1) - 1
