"""Write the reference pages for the Python API, the commands and the views from the source.

Run it as: python -m manual.references
"""

import inspect
from pathlib import Path

import click

import dotime
from dotime.cli import main
from dotime.format.result_columns import RESULTS
from dotime.format.view_columns import KEYS, VIEW_COLUMNS, sql_type

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- Do not edit this page. `python -m manual.references` writes it from the source. -->"

# A public name that is not listed here appears under "Other names".
API_SECTIONS = {
    "Open a suite": "load_benchmark open_suite available_suites BenchmarkSuite SuiteMetadata",
    "Query and validate": "query scan connect export validate Report",
    "Episodes and arrays": "Episode InterventionSpec InterventionType Scenario collate",
    "Score and compare": "evaluate predict score Problem Results compare format_table plot",
    "Make a suite": "convert from_frame from_arrays build",
}


def api_page():
    """Each `:::` line is replaced by that name's signature and docstring when the site is built."""
    public = {name: getattr(dotime, name) for name in dotime.__all__}
    modules = [thing for thing in public.values() if inspect.ismodule(thing)]
    sections = {title: names.split() for title, names in API_SECTIONS.items()}
    sections["Errors"] = [name for name in public if name.endswith("Error")]
    listed = {name for names in sections.values() for name in names}
    sections["Other names"] = [
        name for name, thing in public.items() if name not in listed and thing not in modules
    ]
    parts = [
        "# Python API",
        "This page lists every public name. The site shows each with its docstring, which is the "
        "text that `help(dotime.query)` prints in Python. The examples assume `import dotime`, "
        "`import numpy as np` and `import polars as pl`.",
    ]
    for title, names in sections.items():
        if names:
            parts += [f"## {title}", *(f"::: dotime.{name}" for name in names)]
    for module in modules:
        summary = inspect.getdoc(module).partition("\n\n")[0]
        parts += [f"## {module.__name__} {{#{module.__name__}}}", summary]
        parts += [module_entry(module, name, public) for name in module.__all__]
    return parts


def module_entry(module, name, public):
    """A name that `dotime` itself exports gets a link, and a contract links to its view."""
    path = f"{module.__name__}.{name}"
    heading = f"### `{path}` {{#{path}}}\n\n"
    if getattr(module, name) is public.get(name):
        return heading + f"This is the same as [`dotime.{name}`](#dotime.{name})."
    if module is dotime.schemas:
        view = name.lower()
        return heading + f"The contract of the view [`{view}`](views.md#{view})."
    return f"::: {path}"


def commands_page():
    parts = [
        "# Commands",
        "This page shows what `--help` prints for each command. [Command line](command-line.md) "
        "explains what all the commands have in common, such as output formats and exit statuses.",
    ]
    root = click.Context(main, info_name="dotime", terminal_width=88, **main.context_settings)
    for context in with_subcommands(root):
        parts += [f"## {context.command_path}", f"```text\n{context.get_help()}\n```"]
    return parts


def with_subcommands(context):
    yield context
    for name, command in getattr(context.command, "commands", {}).items():
        yield from with_subcommands(click.Context(command, context, info_name=name))


def views_page():
    parts = [
        "# Views and columns",
        "dotime presents every suite as the tables on this page, which are called views. "
        "`dotime schema` prints the same descriptions in a terminal.",
        "Values that are not real data are NULL. This applies to missing cells, hidden variables, "
        "NaN, infinities, and the zeros and effects of a run that diverged.",
        "Every view except `suites` starts with these two columns, so you can join any two of them "
        "with `USING (suite, episode)`:",
        column_table(KEYS),
    ]
    for name, view in (VIEW_COLUMNS | {"results": RESULTS}).items():
        own = {key: column for key, column in view.columns.items() if column is not KEYS.get(key)}
        parts += [f"## {name}", view.description] + [column_table(own)] * bool(own)
    return parts


def column_table(columns):
    rows = [
        f"| `{name}` | {sql_type(one)} | {'yes' if one.nullable else 'no'} | {one.description} |"
        for name, one in columns.items()
    ]
    return "\n".join(["| column | type | may be NULL | description |", "|---|---|---|---|", *rows])


def pages():
    """The text of each generated page, by its path."""
    parts = {"api.md": api_page(), "commands.md": commands_page(), "views.md": views_page()}
    return {
        FOLDER / name: "\n\n".join([title, NOTICE, *rest]) + "\n"
        for name, (title, *rest) in parts.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
