"""Giving each episode that states no unit one of its own."""

from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from dotime.core.metadata import metadata_json, parse_metadata, read_facts, with_facts


class Units:
    """Names each such unit after its episode's id, unless a stated unit has that name."""

    def __init__(self) -> None:
        self._stated: set[str] = set()
        self._ids: list[pa.Array] = []

    def fill(self, index: pa.Table) -> pa.Table:
        ids = index["episode"].cast(pa.string())
        self._stated.update(pc.unique(index["unit"]).drop_null().to_pylist())
        self._ids += ids.filter(pc.is_null(index["unit"])).chunks
        return _with_column(index, "unit", pc.coalesce(index["unit"], ids))

    def clash(self) -> bool:
        return bool(self._clashing)

    def settle(self, index: pa.Table, *, shared: bool) -> pa.Table:
        """State the units of the episodes whose id clashes.

        With `shared` they join the unit of that name, as the first release meant them to.
        """
        units, texts = index["unit"].to_pylist(), index["metadata"].to_pylist()
        for row, episode in enumerate(index["episode"].to_pylist()):
            if str(episode) in self._clashing:
                while not shared and units[row] in self._stated:
                    units[row] = f"episode {units[row]}"
                metadata = parse_metadata(texts[row])
                facts = read_facts(metadata)._replace(unit=units[row])
                texts[row] = metadata_json(with_facts(metadata, facts))
        return _with_column(_with_column(index, "unit", [units]), "metadata", [texts])

    @cached_property
    def _clashing(self) -> set[str]:
        ids = pa.chunked_array(self._ids, pa.string())
        return self._stated & set(ids.to_pylist()) if self._stated else set()


def _with_column(table: pa.Table, name: str, values: object) -> pa.Table:
    return table.set_column(table.schema.get_field_index(name), name, values)
