"""This module has the `schema` command, which describes the views and their columns."""

import shutil
import textwrap
from pathlib import Path

import click

from dotime.cli.output import emit, output_options, printable
from dotime.errors import unknown
from dotime.format.result_columns import RESULTS
from dotime.format.view_columns import VIEW_COLUMNS, View, sql_type


@click.command()
@click.argument("view", required=False)
@output_options
def schema(view: str | None, format: str, output: Path | None) -> None:
    """Describe the columns of every view, or of one.

    \b
    Examples:
      dotime schema effects
      dotime schema --format json
    """
    views = VIEW_COLUMNS | {"results": RESULTS}
    if view and view not in views:
        raise unknown("view", view, views)
    views = {view: views[view]} if view else views
    if format == "table" and not output:
        click.echo("\n\n".join(_listing(*named) for named in views.items()))
        return
    import polars as pl

    rows = [
        (view_name, name, sql_type(column), column.nullable, column.description)
        for view_name, view in views.items()
        for name, column in view.columns.items()
    ]
    headers = ["view", "column", "type", "nullable", "description"]
    emit(pl.DataFrame(rows, headers, orient="row"), format, output)


def _listing(view_name: str, view: View) -> str:
    """Describe a view with wrapped text, since the usual table would cut descriptions short."""
    width = shutil.get_terminal_size((100, 24)).columns
    names = [printable(name) for name in view.columns]
    name_width = max(map(len, names))
    lines = [textwrap.fill(f"{view_name}: {view.description}", width), ""]
    for name, column in zip(names, view.columns.values(), strict=True):
        start = f"  {name:<{name_width}}  {sql_type(column):<9}  "
        room = max(width - len(start), 30)
        first, *others = textwrap.wrap(column.description, room, break_on_hyphens=False)
        lines += [start + first, *(" " * len(start) + line for line in others)]
    return "\n".join(lines)
