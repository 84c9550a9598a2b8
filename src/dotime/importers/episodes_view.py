"""Reads a table of episodes that `export` wrote from a suite's `episodes` view.

Its computed columns must not become attributes, since some of them would give answers away. Its
`metadata` column records everything that was declared or inferred.
"""

from collections.abc import Collection, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from dotime.core.facts import Facts
from dotime.format.episode_columns import EPISODE_COLUMNS
from dotime.importers.labels import (
    LABELS,
    VIEW_LABELS,
    EpisodeErrorFactory,
    Labels,
    read_labels,
    stated_facts,
    typed_label,
)
from dotime.tables.keys import are_names

COMPUTED = tuple(name for name in EPISODE_COLUMNS if name not in LABELS)
# Every release's view has had these columns.
HALLMARKS = {*LABELS, "n_vars", "length", "onset_step", "last_step", "treated", "n_queries"}
HALLMARKS -= {"planned"}


def is_episodes_view(columns: Collection[str]) -> bool:
    return HALLMARKS.issubset(columns)


def without_computed(view: Mapping[str, pa.Array]) -> dict[str, pa.Array]:
    return {name: column for name, column in view.items() if name not in COMPUTED}


def common_names(view: Mapping[str, pa.Array], fault: EpisodeErrorFactory) -> Sequence[str] | None:
    """Return the names of the variables, if all the episodes have the same."""
    stated, _ = stated_facts(view["metadata"], None, fault)
    recorded = {facts.var_names for facts in stated}
    return recorded.pop() if len(recorded) == 1 else None


def recorded_labels(
    view: Mapping[str, pa.Array], shared: Facts, fault: EpisodeErrorFactory
) -> Labels:
    """Return labels that make each episode reproduce its row of the view."""
    given = without_computed(view)
    ids, units = given.pop("episode"), given["unit"]
    is_selection = are_names(ids.to_pylist())  # its ids were positions in another suite
    # An episode that is alone in its unit needs no label, since its unit defaults to its id.
    if not is_selection:
        taken = units.filter(pc.not_equal(units, ids))
        given["unit"] = pc.if_else(pc.is_in(units, taken), units, None)
    labels = read_labels(given, pa.nulls(len(ids)), shared, fault)
    if is_selection:
        labels.columns["source_episode"] = typed_label("scm_id", ids, fault)
    treated = view["treated"]  # which is text if the export went through a CSV
    is_list = pa.types.is_list(treated.type) or pa.types.is_large_list(treated.type)
    if (
        is_list
        and pa.types.is_integer(treated.type.value_type)
        and not treated.flatten().null_count
    ):
        labels.columns["treated"] = treated.cast(VIEW_LABELS["treated"])
    return labels
