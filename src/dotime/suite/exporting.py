"""Writing a suite out for other programs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from dotime.catalog.export import write_views
from dotime.catalog.source import VIEWS
from dotime.errors import unknown
from dotime.files import StrPath, new_files
from dotime.suite.locate import SuiteLike
from dotime.suite.opening import as_suite


def export(
    suite: SuiteLike,
    out: StrPath,
    *,
    to: Literal["parquet", "interfere"] = "parquet",
    views: Sequence[str] | None = None,
    overwrite: bool = False,
) -> Path:
    """Fill the folder `out` with a Parquet file a view, or with the suite's Interfere files."""
    if to not in ("parquet", "interfere"):
        raise unknown("format", to, ["parquet", "interfere"])
    opened, folder = as_suite(suite), Path(out).expanduser().resolve()
    with new_files(folder, overwrite=overwrite) as staged:
        if to == "parquet":
            write_views(
                opened.source, staged, [views] if isinstance(views, str) else views or VIEWS
            )
        else:
            from dotime.interfere.episodes import write_files

            write_files(opened, len(opened), staged)
    return folder
