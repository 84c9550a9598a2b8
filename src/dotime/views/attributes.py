"""The `attributes` view, which has a typed column for each of the users' own attributes.

The index stores an episode's attributes as one JSON object. This module finds their types, gives
them names that SQL can tell apart, and writes the SQL that reads them.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dotime.core.attribute_names import column_names
from dotime.errors import StorageError
from dotime.format.view_columns import VIEW_COLUMNS
from dotime.interrupts import plain_interrupts, stoppable
from dotime.store.derived import derive
from dotime.views.engine import (
    identifier,
    literal,
    new_connection,
    read_parquet,
    sql_file,
)
from dotime.views.selection import Selection

# Metadata whose keys differ in every episode would otherwise give a column for each episode.
MAX_ATTRIBUTES = 1_000


class Attribute(NamedTuple):
    key: str  # in the metadata
    name: str  # in the view
    type: str  # in DuckDB


def attributes_of(sources: Sequence[Selection]) -> list[Attribute]:
    """List the view's columns for these suites together, whichever episodes are selected."""
    types: dict[str, set[str]] = {}
    for source in sources:
        for key, found in _stored_types(source):
            types.setdefault(key, set()).update(found or ())
    # `where` joins the view to `episodes`, so it must not repeat any of that view's names.
    names = column_names(list(types), taken=VIEW_COLUMNS["episodes"].columns)
    return [Attribute(key, names[key], _common_type(found)) for key, found in types.items()]


def _common_type(types: set[str]) -> str:
    if types <= {"DOUBLE"} or types == {"BIGINT", "DOUBLE"}:
        return "DOUBLE"
    return next(iter(types)) if len(types) == 1 else "VARCHAR"


def _stored_types(source: Selection) -> Any:
    """Return each attribute's key with the types of its values. The result is cached on disk."""

    def write(draft: Path) -> None:
        draft.write_text(json.dumps(_find_types(source)), encoding="ascii")

    name = f"views/{source.stored.key}-attributes.json"
    try:
        return json.loads(derive(source.stored.root, name, write).read_bytes())
    except StorageError:
        return _find_types(source)


@plain_interrupts()
def _find_types(source: Selection) -> list[Any]:
    index = read_parquet(source.stored.index)
    sql = sql_file("attribute_types").format(index=index, limit=MAX_ATTRIBUTES)
    with new_connection() as connection:
        return stoppable(lambda: connection.execute(sql).fetchall(), connection.interrupt)


def attributes_sql(index: str, attributes: Sequence[Attribute]) -> str:
    """Write a SELECT that reads `episode` and these attributes from an index."""
    # A JSON pointer can name any key, which a JSON path cannot.
    pointers = ["/" + one.key.replace("~", "~0").replace("/", "~1") for one in attributes]
    cells = f"json_extract(attributes, {literal(pointers)}::VARCHAR[])"
    columns = [_typed(f"parsed.cells[{n}]", one) for n, one in enumerate(attributes, 1)]
    rows = f"(SELECT episode, {cells} AS cells FROM {index}) AS parsed"
    return f"SELECT {', '.join(['episode', *columns])} FROM {rows}"


def _typed(cell: str, attribute: Attribute) -> str:
    """Write the SQL for one attribute. NaN and infinities become NULL, since in DuckDB NaN > 70."""
    value = f"({cell} ->> '$')" if attribute.type == "VARCHAR" else f"{cell}::VARCHAR"
    is_real = f"{cell}::VARCHAR NOT IN ('NaN', 'Infinity', '-Infinity')"
    return f"CASE WHEN {is_real} THEN {value}::{attribute.type} END AS {identifier(attribute.name)}"
