"""Write the SQL of each view, and make the derived files and helper tables that it reads."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import duckdb
from xxhash import xxh3_64_hexdigest

from dotime.errors import StorageError
from dotime.format.episode_columns import EPISODE_COLUMNS
from dotime.format.view_columns import VIEW_COLUMNS, View, sql_type
from dotime.interrupts import plain_interrupts
from dotime.store.derived import StampsByFile, derive, stamps_of
from dotime.views.attributes import attributes_of, attributes_sql
from dotime.views.cell_files import CellFiles
from dotime.views.cell_tables import CELL_VIEWS, cell_sql
from dotime.views.engine import (
    copy_to_parquet,
    identifier,
    literal,
    new_connection,
    read_parquet,
    sql_file,
)
from dotime.views.selection import Selection


class Definitions:
    """Writes the SELECT of each view, for one connection.

    Helper tables get names that start with `prefix`, and are temporary if `is_temporary` is set.
    """

    def __init__(
        self,
        connection: duckdb.DuckDBPyConnection,
        sources: Sequence[Selection],
        prefix: str = "stored.",
        *,
        is_temporary: bool = False,
    ) -> None:
        self.connection, self.sources = connection, sources
        self._prefix, self._is_temporary = prefix, is_temporary
        self.cells = [CellFiles(source.stored) for source in sources]
        self._selections = [self._selection(*each) for each in enumerate(sources)]
        self._stamps: dict[Path, StampsByFile] = {}  # of the derived files that the views read

    def select(self, view: str) -> str:
        """Return a view's SELECT. `observations` and `effects` cover only the prepared shards."""
        parts = [part for number in range(len(self.sources)) for part in self._parts(view, number)]
        return " UNION ALL ".join(parts) or f"{one_row(view, {})} WHERE false"

    def prepare_all_cells(self) -> None:
        for source, cells in zip(self.sources, self.cells, strict=True):
            cells.prepare(source.stored, [shard for shard in source.shards if shard not in cells])

    def has_first_rows(self, view: str, number: int, shards: list[int], n_rows: int) -> bool:
        """Whether a source's first shards, once prepared, hold its first `n_rows` rows."""
        parts = self.cells[number].parts(view, shards)
        if not parts or self.sources[number].has_whole_shards:
            return bool(parts) and parts[0].n_rows >= n_rows
        rows = f"FROM {read_parquet(*parts[0].paths)} WHERE {self._selections[number]}"
        count = self.connection.execute(f"SELECT count(*) FROM ({rows} LIMIT {n_rows})")
        return bool(count.fetchall()[0][0] == n_rows)

    def files_changed(self) -> bool:
        return any(stamps_of(path) != before for path, before in self._stamps.items())

    def close(self) -> None:
        for cells in self.cells:
            cells.close()

    def _parts(self, view: str, number: int) -> Iterator[str]:
        source, selected = self.sources[number], self._selections[number]
        if view == "suites":
            yield one_row(view, source.describe())
            return
        if view in CELL_VIEWS:
            parts = list(self._cell_parts(view, number))
            if source.has_whole_shards:  # with no filter, DuckDB counts rows from the footers
                selected = "true"
        elif view == "episodes":
            columns = ", ".join(EPISODE_COLUMNS)
            parts = [sql_file(view).format(columns=columns, index=self._read(source.index))]
        else:
            parts = [self._cached(source, view)]
        for part in parts:
            yield f"SELECT {literal(source.label)} AS suite, * FROM ({part}) WHERE {selected}"

    def _cell_parts(self, view: str, number: int) -> Iterator[str]:
        source, cells = self.sources[number], self.cells[number]
        self._stamps |= {folder: stamps_of(folder) for folder in cells.folders.values()}
        for table, select, paths in cells.parts(view, source.shards):
            # These let DuckDB skip rows by the files' statistics, as it would in a single file.
            options = {"can_have_nan": False, "maximum_files_for_stats": len(paths)}
            yield cell_sql(table, select, read_parquet(*paths, **options))
        if cells.streamed:
            from dotime.views.cell_stream import CellStream  # which imports pyarrow

            stream = CellStream(source.stored, sorted(cells.streamed), view)
            name = f"dotime_streamed_{view}_{number}"
            if self._is_temporary:
                self.connection.register(name, stream)
            else:
                self.connection.from_arrow(stream).create_view(name)
            yield f"FROM {name}"

    def _cached(self, source: Selection, view: str) -> str:
        try:
            return f"FROM {self._read(cached_view(source, view, self.sources))}"
        except StorageError:
            return _from_index(view, self._read(source.index), self.sources)

    def _read(self, path: Path) -> str:
        self._stamps[path] = stamps_of(path)
        return read_parquet(path)

    def _selection(self, number: int, source: Selection) -> str:
        """Write the SQL condition that keeps only the source's episodes."""
        selected = "episode BETWEEN {} AND {}".format(*source.bounds)
        if source.has_gaps:
            table = f"{self._prefix}selection_{number}"
            kind = "TEMP TABLE" if self._is_temporary else "TABLE"
            create = f"CREATE OR REPLACE {kind} {table} AS SELECT unnest(?::BIGINT[]) AS episode"
            # Pass the ids as one text. DuckDB binds a list item by item, a hundred times slower.
            self.connection.execute(create, [str(list(source.episodes))])
            selected += f" AND episode IN (FROM {table})"
        return selected


def one_row(view: str, values: Mapping[str, object]) -> str:
    """Write a SELECT of one row with the view's columns and types. Omitted values are NULL."""
    return "SELECT " + ", ".join(
        f'({literal(values.get(name))})::{sql_type(column)} AS "{name}"'
        for name, column in VIEW_COLUMNS[view].columns.items()
    )


def add_comments(
    connection: duckdb.DuckDBPyConnection, name: str, view: View, kind: str = "VIEW"
) -> None:
    """Describe a view, or a table that was made from it, and each of its columns."""
    statements = [f"COMMENT ON {kind} {name} IS {literal(view.description)}"]
    for column, declared in view.columns.items():
        text = literal(declared.description)
        statements.append(f"COMMENT ON COLUMN {name}.{identifier(column)} IS {text}")
    connection.execute(";".join(statements))


@plain_interrupts()
def cached_view(source: Selection, view: str, together: Sequence[Selection]) -> Path:
    """Return a cached Parquet file of a view's rows for the whole suite, without `suite`.

    The rows are ordered by episode.

    The columns of `attributes` depend on all the suites that are queried `together`.
    """
    name = f"views/{source.key}-{view}"
    if view == "attributes":
        name += "-" + xxh3_64_hexdigest(json.dumps(attributes_of(together)).encode())

    def write(draft: Path) -> None:
        with new_connection() as connection:
            # To keep the order, several threads would hold most of the rows in memory.
            connection.execute("SET threads = 1")
            select = _from_index(view, read_parquet(source.index), together)
            copy_to_parquet(connection, select, draft)

    return derive(source.stored.root, f"{name}.parquet", write)


def _from_index(view: str, index: str, together: Sequence[Selection]) -> str:
    if view == "attributes":
        return attributes_sql(index, attributes_of(together))
    return sql_file(view).format(index=index)
