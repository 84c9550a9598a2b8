"""Commands about models: evaluate, score and compare."""

import pkgutil
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import dotime
from dotime.cli.output import Command, emit, note, output_options, printable_lines
from dotime.cli.suites import announce
from dotime.errors import ModelError, UsageError

if TYPE_CHECKING:
    from dotime.scoring.results import Results
    from dotime.suite.benchmark_suite import BenchmarkSuite

FILE = click.Path(dir_okay=False, path_type=Path)


def scoring_options(command: Command) -> Command:
    for option in (
        output_options,
        click.option("--save", type=FILE, help="Save the results (Parquet), for `dotime compare`."),
        click.option(
            "--by", multiple=True, metavar="COLUMN", help="Break the scores down. Repeatable."
        ),
        click.option(
            "--seed",
            type=click.IntRange(0),
            default=0,
            show_default=True,
            help="For the bootstrap, and a method's generators.",
        ),
        click.option(
            "--observed-future", is_flag=True, help="The model sees the whole observational arm."
        ),
        click.option("--both-arms", is_flag=True, help="Score the arm with no intervention too."),
        click.option(
            "--protocol",
            type=click.Choice(["default", "published"]),
            default="default",
            help="published: every episode and query, arrays as stored.",
        ),
        click.option("--where", metavar="SQL", help="A condition on the episodes view."),
        click.option("--name", help="The model's name in the results."),
    ):
        command = option(command)
    return command


@click.command()
@click.argument("suite")
@click.option("-m", "--model", required=True, help="A baseline's name, or package.module:Name.")
@click.option("--torch", is_flag=True, help="Give the model Tensors.")
@click.option("--workers", type=click.IntRange(1), default=1, help="The number of processes.")
@click.option(
    "--batch-size", type=click.IntRange(1), default=64, help="Problems for each predict_batch."
)
@click.option("--in-sample", is_flag=True, help="Allow runs that the model was trained on.")
@click.option("--checkpoint", type=FILE, help="Keep progress here, and resume from it.")
@click.option(
    "--on-error",
    type=click.Choice(["raise", "record"]),
    default="raise",
    help="record: score the baseline there, and go on.",
)
@scoring_options
def evaluate(
    suite: str,
    model: str,
    torch: bool,
    where: str | None,
    by: tuple[str, ...],
    save: Path | None,
    format: str,
    output: Path | None,
    **options: Any,
) -> None:
    """Run a model on a suite, and score it.

    \b
    Examples:
      dotime evaluate demo --model Mean --by structure
      dotime evaluate interfere --model interfere:SINDy --workers 2 --save sindy.parquet
    """
    opened = _open(suite, where).with_format("torch" if torch else "numpy")

    def run() -> "Results":
        with redirect_stdout(sys.stderr):  # what the model prints is no result
            found = _import_model(model) if ":" in model else model
            return dotime.evaluate(found, opened, **options)

    _report(run, by, save, format, output)


@click.command()
@click.argument("predictions", type=FILE)
@click.argument("suite")
@scoring_options
def score(
    predictions: Path,
    suite: str,
    where: str | None,
    by: tuple[str, ...],
    save: Path | None,
    format: str,
    output: Path | None,
    **options: Any,
) -> None:
    """Score a CSV or Parquet file of predictions.

    Its columns are (episode, query, prediction), or (episode, regime, step, var, prediction).
    A quantile column gives each row's level.

    \b
    Example:
      dotime score predictions.csv demo --save mine.parquet
    """
    _report(
        lambda: dotime.score(predictions, _open(suite, where), **options), by, save, format, output
    )


@click.command()
@click.argument("results", nargs=-1, required=True, type=FILE)
@click.option("--metric", help="Default: the suite's default metric.")
@click.option("--pairwise", is_flag=True, help="A row for each pair of models.")
@click.option(
    "--seed", type=click.IntRange(0), default=0, show_default=True, help="For the bootstrap."
)
@output_options
def compare(results: tuple[Path, ...], format: str, output: Path | None, **options: Any) -> None:
    """Rank saved results, with paired intervals and win rates.

    \b
    Example:
      dotime compare mean.parquet mine.parquet
    """
    emit(dotime.compare(results, **options), format, output)


def _open(suite: str, where: str | None) -> "BenchmarkSuite":
    from dotime.suite.opening import as_suite

    opened = as_suite(suite).where(where) if where else as_suite(suite)
    announce(opened.source)
    return opened


def _import_model(path: str) -> Any:
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` does, for a model in the working folder
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"cannot import the model {path}: {error}") from None
    except Exception as error:
        raise ModelError(f"importing {path} raised {type(error).__name__}: {error}") from None


def _report(
    run: Callable[[], "Results"],
    by: tuple[str, ...],
    save: Path | None,
    format: str,
    output: Path | None,
) -> None:
    if save and save.suffix.lower() not in (".parquet", ".pq"):
        raise UsageError("--save takes a .parquet file")
    results = run()
    try:
        if save:
            results.save(save)
            note(f"saved the results to {save}")
    except OSError as error:
        raise OSError(f"cannot save the results to {save}: {error.strerror or error}") from None
    finally:
        _show(results, by, format, output)  # whatever happened: the run may have taken hours


def _show(results: "Results", by: tuple[str, ...], format: str, output: Path | None) -> None:
    import polars as pl

    summary = printable_lines(repr(results))
    try:
        table = results.by(*by) if by else pl.DataFrame([results.pooled]).fill_nan(None)
        if format != "table" or output:
            emit(table, format, output)
            return
    except (UsageError, OSError):
        note(summary)
        raise
    click.echo(summary)
    if by:
        raw = [
            name
            for name in ("forecast_rmse", "response_rmse")
            if name in table and table[name].count()
        ]
        click.echo()
        emit(table.select(*by, "n", *results.headline, *raw), format, None)
