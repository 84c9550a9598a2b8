"""This module has the commands that work on saved results: compare and submission."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import dotime
from dotime.cli.output import check_outputs, emit, note, output_options
from dotime.errors import UsageError
from dotime.files import atomic_file

if TYPE_CHECKING:
    import polars as pl

FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("results", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--metric",
    multiple=True,
    help="The metric to rank by. Repeat it to show other metrics as columns. Default: each "
    "suite's default metric.",
)
@click.option(
    "--by",
    multiple=True,
    metavar="COLUMN",
    help="Rank separately for each value of this column or SQL expression. Repeatable.",
)
@click.option("--pairwise", is_flag=True, help="Show a row for each pair of models.")
@click.option(
    "--seed",
    type=click.IntRange(0),
    default=0,
    show_default=True,
    help="The seed of the bootstrap.",
)
@output_options
def compare(results: tuple[Path, ...], format: str, output: Path | None, **options: Any) -> None:
    """Rank models by their saved results, on one suite or several.

    RESULTS are files that --save wrote, or folders of such files.

    \b
    Examples:
      dotime compare mean.parquet mine.parquet
      dotime compare runs --by structure --output table.tex
      dotime compare runs --metric effect_skill --metric scaled_mae --by "dose > 0 AS raised"
    """
    from dotime.format.results_table import results_files

    files = tuple(dict.fromkeys(file for path in results for file in results_files(path)))
    check_outputs({"output": output, "results": files})
    options["metric"] = options["metric"] or None
    emit_board(dotime.compare(files, **options), format, output)


def emit_board(board: "pl.DataFrame", format: str, output: Path | None) -> None:
    """Print or write a leaderboard. On a terminal, leave out the marks that no model has."""
    from dotime.leaderboard.ranking import MARK_COLUMNS

    if format == "table" and output is None:
        marks = [name for name in board.columns if name.removeprefix("versus_") in MARK_COLUMNS]
        unused = [name for name in marks if all(v is None or v is False for v in board[name])]
        board = board.drop(unused)
    emit(board, format, output)


@click.command()
@click.argument("results", type=FILE)
@click.option(
    "-o", "--output", type=FILE, help="The .json file to write. Default: print the entry."
)
def submission(results: Path, output: Path | None) -> None:
    """Turn saved results into an entry for the DoTime authors' leaderboard.

    The results must cover a whole suite, and be scored with --protocol published.

    \b
    Example:
      dotime evaluate dot-Continuous-v1 --model Mean --protocol published --save mean.parquet
      dotime submission mean.parquet --output submission.json
    """
    if output and output.suffix.lower() != ".json":
        raise UsageError(f"{output}: a submission's extension must be .json")
    text = json.dumps(dotime.Results.load(results).to_submission(), indent=2)
    if output is None:
        click.echo(text)
        return
    with atomic_file(output) as draft:
        draft.write_text(text + "\n")
    note(f"wrote {output}")
