"""The views as plain Parquet files."""

from collections.abc import Sequence
from pathlib import Path

import duckdb

from dotime.catalog.connection import literal, reading
from dotime.catalog.source import VIEWS, Source
from dotime.errors import unknown
from dotime.progress import progress


def write_views(source: Source, folder: Path, views: Sequence[str]) -> None:
    for view in views:
        if view not in VIEWS:
            raise unknown("view", view, VIEWS)
    with (
        reading([source]) as connection,
        progress("Exporting", len(views), "views") as done,
    ):
        # Keeping the order would buffer whole shards.
        connection.execute("SET preserve_insertion_order = false")
        for view in views:
            # Not every engine reads Parquet's JSON type.
            columns = "* REPLACE (metadata::VARCHAR AS metadata)" if view == "episodes" else "*"
            path = folder / f"{view}.parquet"
            try:
                connection.execute(f"COPY (SELECT {columns} FROM {view}) TO {literal(str(path))}")
            except duckdb.IOException as error:
                raise OSError(str(error)) from None
            done(1)
