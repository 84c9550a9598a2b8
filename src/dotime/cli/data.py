"""This module has the commands that read and write data: query, convert and export."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

import dotime
from dotime.cli.output import TABLE_ROWS, check_outputs, emit, note, output_options
from dotime.cli.suites import announce


@click.command()
@click.argument("sql")
@click.option(
    "-s",
    "--suite",
    "suites",
    multiple=True,
    metavar="SUITE",
    help="A suite to query. Repeatable. Default: the suites of --results, or else the "
    "newest version of each cached suite.",
)
@click.option(
    "-p",
    "--param",
    "params",
    multiple=True,
    help="The value for the next ? in the SQL, read as JSON or else as text. Repeatable.",
)
@click.option(
    "--results",
    multiple=True,
    type=click.Path(path_type=Path),
    help="A file or folder of saved results, to query as the view `results`. Repeatable.",
)
@output_options
def query(
    sql: str,
    suites: tuple[str, ...],
    params: tuple[str, ...],
    results: tuple[Path, ...],
    format: str,
    output: Path | None,
) -> None:
    """Run a SQL query on the views of one or more suites.

    The views are observations, episodes, queries, effects, interventions, variables, edges,
    attributes and suites. `dotime schema` describes them. Pass - as SQL to read the query from
    standard input.

    \b
    Examples:
      dotime query "SELECT structure, avg(effect) FROM episodes" --suite demo
      dotime query "FROM observations WHERE episode = ?" -p 7 -s demo -o seven.csv
      dotime query "SELECT model, avg(scaled_error) FROM results WHERE scored" --results runs
    """
    # Read before importing Polars, after which Ctrl-C would not interrupt the read.
    if sql == "-":
        sql = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")

    from dotime.format.results_table import results_files
    from dotime.store.cache import cache_root
    from dotime.suite.protection import refuse_overwrite
    from dotime.suite.query_scope import query_scope
    from dotime.views.query import run_query, stream_query

    values = [_parameter(text) for text in params]
    files = tuple(dict.fromkeys(f for path in results for f in results_files(path.expanduser())))
    # Check the output again, now that the SQL and the files in the folders are known.
    check_outputs({"output": output, "sql": sql, "params": tuple(values), "results": files})
    runs = [dotime.Results.load(file) for file in files]  # this also reads earlier formats
    scope = query_scope(suites or None, runs or None, cache_root())
    sources, tables = scope.sources, scope.tables_for(sql, None)
    for source in sources:
        announce(source)
    if format == "table" and not output:
        emit(run_query(sources, sql, values, tables, limit=TABLE_ROWS + 1), format, output)
    else:
        # If the query computes the name of a file that it reads, that name is only known at run
        # time.
        check = (
            partial(refuse_overwrite, [("--output", output)])
            if output and output.exists()
            else None
        )
        emit(stream_query(sources, sql, values, check, tables), format, output)


def _parameter(text: str) -> Any:
    """Parse a value as JSON if possible. As text, 1.6 would be rounded to fit an integer column."""
    try:
        return json.loads(text)
    except ValueError:
        return text


@click.command()
@click.argument("sources", nargs=-1, required=True)
@click.option("--name", help="The suite's name. Default: the source's name.")
@click.option("--version", default="1.0.0", show_default=True, help="The suite's version.")
@click.option(
    "--out",
    metavar="FOLDER",
    help="The folder or URL to write the suite to. Default: a folder in the cache.",
)
@click.option("--overwrite", is_flag=True, help="Replace a suite that is already there.")
@click.option("--workers", type=click.IntRange(1), default=1, help="The number of processes.")
@click.option(
    "--skip-bad", is_flag=True, help="Skip invalid JSON files, and list them in the manifest."
)
@click.option(
    "--interventions",
    metavar="FILE",
    help="A table of interventions, with the columns episode, var, time and value.",
)
@click.option(
    "--queries",
    metavar="FILE",
    help="A table of the values to predict, with the columns episode, var and time.",
)
@click.option(
    "--episodes",
    metavar="FILE",
    help="A table with the column episode and each episode's attributes.",
)
@click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="OURS=YOURS",
    help="The name that your tables use for one of dotime's columns. Repeatable.",
)
@click.option(
    "--target",
    "targets",
    multiple=True,
    metavar="VAR",
    help="A variable to predict, if you give no --queries. Repeatable.",
)
@click.option(
    "--hidden", multiple=True, metavar="VAR", help="A variable that no model may see. Repeatable."
)
@click.option(
    "--edge",
    "edges",
    multiple=True,
    type=(str, str, int),
    metavar="SOURCE TARGET LAG",
    help="An edge of the causal graph. Repeatable.",
)
@click.option(
    "--driver",
    "drivers",
    multiple=True,
    metavar="VAR",
    help="A variable whose future values models may know. Repeatable.",
)
@click.option(
    "--static",
    multiple=True,
    metavar="COLUMN",
    help="An attribute that models may see. Repeatable.",
)
def convert(sources: tuple[str, ...], columns: tuple[str, ...], **options: Any) -> None:
    """Make a suite from Interfere JSON files or your own tables.

    SOURCES can be JSON files, or folders, globs or zip archives of them. They can also be CSV or
    Parquet tables, either with the columns (episode, time, var, value, regime) or with a column for
    each variable. A folder that `dotime export` wrote works too.

    \b
    Examples:
      dotime convert InterfereBenchmark.zip --name interfere --version 1.1.1
      dotime convert runs.csv --interventions doses.csv --name trial
      dotime convert visits.csv --column episode=patient_id --static age
      dotime convert runs.csv --interventions doses.csv --target level --edge dose level 1
    """
    names = {
        standard.strip(): yours for standard, _, yours in (pair.partition("=") for pair in columns)
    }
    if len(names) < len(columns) or not all(names.values()):
        raise click.BadParameter(
            "give each column once, in the form episode=patient_id", param_hint="--column"
        )
    for name in ("targets", "edges"):  # an empty list would declare that there are none
        options[name] = options[name] or None
    suite = dotime.convert(sources, columns=names, **options)
    notes = suite.source.stored.manifest.dotime
    for fault in notes.get("skipped", ()):
        note(f"left out {fault}")
    if notes.get("wide_columns"):
        note(f"took these columns as variables: {', '.join(notes['wide_columns'])}")
    if notes.get("default_targets"):
        scored = suite.query("SELECT count(*) FROM episodes WHERE n_queries > 0").item()
        note(f"scored variables: {', '.join(notes['default_targets'])}, in {scored:,} episodes")
    if notes.get("straight_lines"):
        lines = ", ".join(notes["straight_lines"])
        note(f"not scored, as they only keep time: {lines}; --target overrules this")
    note(f"{suite.meta.name}@{suite.meta.version}: {len(suite):,} episodes")
    click.echo(suite.path)


@click.command()
@click.argument("suites", metavar="SUITE...", nargs=-1, required=True)
@click.option(
    "--out",
    required=True,
    metavar="PATH",
    help="The folder to write to or, with --to duckdb, the file.",
)
@click.option(
    "--to",
    type=click.Choice(["parquet", "duckdb", "interfere", "hub"]),
    default="parquet",
    show_default=True,
    help="The format to write.",
)
@click.option(
    "--view", "views", multiple=True, help="A view to write. Repeatable. Default: all views."
)
@click.option("--url", help="With --to hub: the address that the uploaded folder will have.")
@click.option("--overwrite", is_flag=True, help="Replace files that have the same names.")
def export(suites: tuple[str, ...], out: str, views: tuple[str, ...], **options: Any) -> None:
    """Export a suite to Parquet, DuckDB, Interfere JSON or a hub.

    Parquet and DuckDB get a table for each view. Interfere JSON is for suites that were converted
    from it. With --to hub, the output is a folder that is ready to upload. Only a DuckDB file can
    hold several suites.

    \b
    Examples:
      dotime export demo --out tidy
      dotime export demo --to duckdb --out demo.duckdb
      dotime export interfere --to interfere --out files
      dotime export demo --to hub --out upload
    """
    suite = suites[0] if len(suites) == 1 else suites
    click.echo(dotime.export(suite, out, views=views or None, **options))
