"""Export the views as Parquet files or a DuckDB database, which can be read without dotime."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import duckdb

from dotime.errors import UsageError, unknown
from dotime.files import atomic_file
from dotime.format.view_columns import VIEW_COLUMNS
from dotime.interrupts import plain_interrupts
from dotime.progress import progress
from dotime.views.cell_tables import CELL_VIEWS
from dotime.views.definitions import Definitions, add_comments
from dotime.views.engine import copy_to_parquet, literal, new_connection, run_writing
from dotime.views.selection import VIEWS, Selection, current

# The oldest file format that has every type we use, so that older R packages and BI tools open it.
STORAGE_VERSION = "v1.0.0"


def write_parquet(
    source: Selection, folder: Path, views: Sequence[str], footer: dict[str, str] | None
) -> None:
    """Write each view into the folder as VIEW.parquet, with `footer` as its metadata."""
    with _exporting([source], views) as (connection, selects):
        for view, select in selects:
            # Not every engine reads Parquet's JSON type.
            columns = "* REPLACE (metadata::VARCHAR AS metadata)" if view == "episodes" else "*"
            file = folder / f"{view}.parquet"
            copy_to_parquet(connection, f"SELECT {columns} FROM ({select})", file, footer)


def write_database(sources: Sequence[Selection], file: Path, views: Sequence[str]) -> None:
    """Write a DuckDB file with a table of each view. It appears whole or not at all."""
    log = Path(f"{file}.wal")
    if log.exists():  # DuckDB would replay it into the new file
        raise UsageError(f"{file} is open or was not closed; close it, or delete {log}")
    with atomic_file(file) as draft, _exporting(sources, views) as (connection, selects):
        draft.unlink(missing_ok=True)  # DuckDB does not open an empty file
        options = f"(STORAGE_VERSION '{STORAGE_VERSION}', RECOVERY_MODE 'no_wal_writes')"
        run_writing(connection, f"ATTACH {literal(str(draft))} AS exported {options}")
        for view, select in selects:
            run_writing(connection, f"CREATE TABLE exported.{view} AS {select}")
            add_comments(connection, f"exported.{view}", VIEW_COLUMNS[view], "TABLE")
        run_writing(connection, "CHECKPOINT exported")
        run_writing(connection, "DETACH exported")


@contextmanager
def _exporting(
    sources: Sequence[Selection], views: Sequence[str]
) -> Iterator[tuple[duckdb.DuckDBPyConnection, Iterator[tuple[str, str]]]]:
    """Yield a connection, and each view with its SELECT. A progress bar follows the loop."""
    for view in views:
        if view not in VIEWS:
            raise unknown("view", view, VIEWS)
    views = list(dict.fromkeys(views))
    with (
        plain_interrupts(),
        current(sources) as sources,
        new_connection() as connection,
        closing(Definitions(connection, sources)) as definitions,
    ):
        if set(views) & set(CELL_VIEWS):
            definitions.prepare_all_cells()
        # Keeping the order would hold many rows in memory.
        connection.execute("SET preserve_insertion_order = false")
        connection.execute("SET allocator_bulk_deallocation_flush_threshold = '16MB'")
        with progress("Exporting", len(views), "views") as advance:

            def selects() -> Iterator[tuple[str, str]]:
                for view in views:
                    yield view, definitions.select(view)
                    advance(1)

            yield connection, selects()
