"""Compute `observations` or `effects` on the fly, when there is no room for a shard's tidy copy."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from dotime.format.view_columns import VIEW_COLUMNS
from dotime.store.admission import OpenedSuite
from dotime.views.cell_files import open_index
from dotime.views.cell_tables import cell_sql, selects
from dotime.views.cells import cells_of_shard
from dotime.views.engine import new_connection

_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}


class CellStream:
    """An Arrow stream of a view's rows in some shards, without `suite`. It can be reread."""

    def __init__(self, suite: OpenedSuite, shards: Sequence[int], view: str) -> None:
        self.suite, self.shards, self.view = suite, shards, view
        columns = VIEW_COLUMNS[view].columns.items()
        self.schema = pa.schema({name: _TYPES[c.kind] for name, c in columns if name != "suite"})

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        reader = pa.RecordBatchReader.from_batches(self.schema, self.batches())
        return reader.__arrow_c_stream__(requested_schema)

    def batches(self) -> Iterator[pa.RecordBatch]:
        suite = self.suite.current()
        index = open_index(suite)
        with new_connection() as connection:
            for shard in self.shards:
                with suite.reading(shard), suite.files.opened(shard) as file:
                    for table, cells in cells_of_shard(file, index.columns(shard), suite.dtype):
                        connection.register("cells", pa.table(cells))
                        for _, select in selects(self.view, [table]):
                            rows = connection.sql(cell_sql(table, select, "cells"))
                            yield from rows.to_arrow_table().to_batches()
                suite.current(shard)  # which raises if the shard changed while it was read
