"""This module has the commands that run and score models: evaluate, predict and score."""

import pkgutil
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import dotime
from dotime.cli.leaderboard import emit_board
from dotime.cli.output import (
    FILE_FORMATS,
    PAPER_FORMATS,
    Command,
    check_outputs,
    emit,
    note,
    output_options,
    printable_lines,
)
from dotime.cli.suites import announce
from dotime.errors import ModelError, UsageError
from dotime.files import digest
from dotime.interrupts import plain_interrupts

if TYPE_CHECKING:
    from dotime.scoring.results import Results
    from dotime.suite.benchmark_suite import BenchmarkSuite

FILE = click.Path(dir_okay=False, path_type=Path)
FILE_OR_FOLDER = click.Path(path_type=Path)
MAX_PART = 60  # characters for each part of a file name, so that it fits any file system


def running_options(command: Command) -> Command:
    for option in (
        click.option(
            "--on-error",
            type=click.Choice(["raise", "record"]),
            default="raise",
            help="What to do if the model fails on an episode: stop (raise), or go on and "
            "give that episode the baseline's error (record).",
        ),
        click.option(
            "--batch-size",
            type=click.IntRange(1),
            default=64,
            help="The most problems to pass to one call of predict_batch.",
        ),
        click.option(
            "--workers", type=click.IntRange(1), default=1, help="The number of processes."
        ),
        click.option(
            "--torch", is_flag=True, help="Give the model PyTorch tensors instead of NumPy arrays."
        ),
    ):
        command = option(command)
    return command


def scoring_options(command: Command) -> Command:
    for option in (
        output_options,
        click.option(
            "--save",
            type=FILE_OR_FOLDER,
            help="Save the results to this .parquet file or folder, for `dotime compare`.",
        ),
        click.option(
            "--by",
            multiple=True,
            metavar="COLUMN",
            help="Break the scores down by this column or SQL expression. Repeatable.",
        ),
        click.option(
            "--observed-future",
            is_flag=True,
            help="Show the model the whole observational arm, not only the history.",
        ),
        click.option(
            "--both-arms",
            is_flag=True,
            help="Also score predictions for the arm with no intervention.",
        ),
        click.option(
            "--factual",
            is_flag=True,
            help="Allow doses that may have reacted to the outcome, and mark the scores.",
        ),
        click.option(
            "--protocol",
            type=click.Choice(["default", "published"]),
            default="default",
            help="With 'published', score every episode and query on the arrays as stored, "
            "as the DoTime paper does.",
        ),
        click.option(
            "--where",
            metavar="SQL",
            help="Score only the episodes that meet this condition on the episodes view.",
        ),
    ):
        command = option(command)
    return command


@click.command()
@click.argument("suites", nargs=-1, required=True)
@click.option(
    "-m",
    "--model",
    "models",
    multiple=True,
    required=True,
    help="The model to run: a baseline's name, or package.module:Name. Repeatable.",
)
@click.option(
    "--name",
    "names",
    multiple=True,
    help="The model's name in the results. Give one for each --model.",
)
@click.option(
    "--seed",
    "seeds",
    multiple=True,
    type=click.IntRange(0),
    default=[0],
    show_default=True,
    help="The seed of the bootstrap, and of the random generators of an Interfere-style "
    "method. Repeat it for several runs.",
)
@running_options
@click.option(
    "--history",
    type=click.IntRange(0),
    help="Show the model only this many of the latest rows of history.",
)
@click.option(
    "--no-graph",
    is_flag=True,
    help="Hide the causal graph and the structure's name from the model.",
)
@click.option(
    "--trained-on",
    multiple=True,
    metavar="SUITE",
    help="A suite that the model was trained on. Episodes whose runs or units are in it "
    "are refused. Repeatable.",
)
@click.option("--in-sample", is_flag=True, help="Allow episodes that the model was trained on.")
@click.option(
    "--checkpoint",
    type=FILE_OR_FOLDER,
    help="Keep progress in this file, and resume from it. For several runs, give a folder.",
)
@scoring_options
def evaluate(
    suites: tuple[str, ...],
    models: tuple[str, ...],
    names: tuple[str, ...],
    seeds: tuple[int, ...],
    torch: bool,
    history: int | None,
    no_graph: bool,
    where: str | None,
    by: tuple[str, ...],
    save: Path | None,
    checkpoint: Path | None,
    format: str,
    output: Path | None,
    **options: Any,
) -> None:
    """Run models on suites, and score their predictions.

    With several models, suites or seeds, every combination is run and the result is a leaderboard.

    \b
    Examples:
      dotime evaluate demo --model Mean --by structure
      dotime evaluate interfere --model interfere:SINDy --workers 2 --save sindy.parquet
      dotime evaluate dot-Continuous-v1 interfere -m VARX -m Mean --save runs --format latex
    """
    from dotime.leaderboard.entries import renamed

    has_a_name_each = len(models) == len(names) == len(set(names))
    if names and not has_a_name_each:
        raise UsageError("give each --model its own --name, in the same order, or give none")
    # Check everything possible before the first run, which may take hours.
    opened = {}
    for reference in suites:
        suite = _open(reference, where).with_format("torch" if torch else "numpy")
        if history is not None:
            suite = suite.with_inputs(history=history)
        if no_graph:
            suite = suite.with_inputs(graph=False)
        opened[suite.source.stored.fingerprint, suite.source.limits] = suite
    with redirect_stdout(sys.stderr):  # keep a model's prints out of the result
        found = {model: _find_model(model) for model in models}
    entries = dict.fromkeys(zip(models, names or [None] * len(models), strict=True))
    runs = list(product(entries, opened.values(), dict.fromkeys(seeds)))
    stems = [
        _stem(name or model, suite, seed, where, options) for (model, name), suite, seed in runs
    ]
    files, checkpoints = _results_paths(save, stems), _checkpoint_paths(checkpoint, stems)
    paths = {"save": tuple(files), "checkpoint": tuple(checkpoints), "output": output}
    check_outputs(paths | {"suites": (*suites, *options["trained_on"]), "where": where})
    finished, owners = [], dict[str, str]()
    for ((model, name), suite, seed), file, kept in zip(runs, files, checkpoints, strict=True):
        with redirect_stdout(sys.stderr):
            results = dotime.evaluate(
                found[model], suite, name=name, seed=seed, checkpoint=kept, **options
            )
        if len(runs) == 1:
            _report(results, by, file, format, output)
            return
        # Two models with one name, such as a:Net and b:Net.
        if owners.setdefault(results.model, model) != model:
            results = renamed(results, model)
        note(repr(results))  # report now, since a later run may fail
        _save(results, file)
        finished.append(results)
    emit_board(dotime.compare(finished, by=by, seed=seeds[0]), format, output)


@click.command()
@click.argument("suite")
@click.option(
    "-m",
    "--model",
    required=True,
    help="The model to run: a baseline's name, or package.module:Name.",
)
@click.option(
    "-o", "--output", type=FILE, required=True, help="The .parquet or .csv file to write."
)
@click.option(
    "--where",
    metavar="SQL",
    help="Predict only the episodes that meet this condition on the episodes view.",
)
@click.option("--both-arms", is_flag=True, help="Also predict the arm with no intervention.")
@click.option(
    "--seed",
    type=click.IntRange(0),
    default=0,
    help="The seed of the random generators of an Interfere-style method.",
)
@click.option("--checkpoint", type=FILE, help="Keep progress in this file, and resume from it.")
@running_options
def predict(
    suite: str, model: str, output: Path, where: str | None, torch: bool, **options: Any
) -> None:
    """Run a model, and write its predictions for `dotime score`.

    The suite does not need to hold the answers, so it can be the test set of a challenge.

    \b
    Example:
      dotime predict demo --model VARX --output varx.parquet
    """
    if output.suffix.lower() not in (".parquet", ".csv"):
        raise UsageError("--output takes a .parquet or .csv file, which `dotime score` can read")
    opened = _open(suite, where).with_format("torch" if torch else "numpy")
    with redirect_stdout(sys.stderr):
        table = dotime.predict(_find_model(model), opened, **options)
    emit(table, "csv", output)


@click.command()
@click.argument("predictions", type=FILE)
@click.argument("suite")
@click.option("--name", help="The model's name in the results.")
@click.option(
    "--seed",
    type=click.IntRange(0),
    default=0,
    show_default=True,
    help="The seed of the bootstrap. It also tells several runs of one model apart.",
)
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
    Quantiles are columns such as quantile_0.1. `dotime predict` writes such a file.

    \b
    Example:
      dotime score predictions.csv demo --save mine.parquet
    """
    opened = _open(suite, where)
    stem = _stem(options["name"] or str(predictions), opened, options["seed"], where, options)
    (file,) = _results_paths(save, [stem])
    check_outputs({"save": file, "output": output, "predictions": predictions, "suite": suite})
    _report(dotime.score(predictions, opened, **options), by, file, format, output)


def _open(suite: str, where: str | None) -> "BenchmarkSuite":
    from dotime.suite.opening import as_suite

    opened = as_suite(suite).where(where) if where else as_suite(suite)
    announce(opened.source)
    return opened


def _find_model(path: str) -> Any:
    if ":" not in path:
        return dotime.baselines.get(path)
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` does, for a model in the working folder
    try:
        with plain_interrupts():
            return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"cannot import the model {path}: {error}") from None
    except Exception as error:
        raise ModelError(f"importing {path} raised {type(error).__name__}: {error}") from None


def _stem(
    model: str, suite: "BenchmarkSuite", seed: int, where: str | None, options: dict[str, Any]
) -> str:
    from dotime.core.input_limits import NO_LIMITS

    stored = suite.source.stored
    settings = [options.get(name) for name in ("protocol", "observed_future", "both_arms")]
    if suite.source.limits != NO_LIMITS:
        settings.append(suite.source.limits)
    return _file_stem(model, str(stored), seed, stored.fingerprint, where, *settings)


def _file_stem(model: str, suite: str, seed: int, *settings: object) -> str:
    """Return a portable file name that differs for any two runs, even if only in letter case."""
    parts = (re.sub(r"[^A-Za-z0-9]+", "-", text).strip("-")[:MAX_PART] for text in (model, suite))
    return "_".join([*filter(None, parts), f"seed{seed}", digest(model, suite, seed, settings)[:8]])


def _results_paths(save: Path | None, stems: Sequence[str]) -> Sequence[Path | None]:
    if save is None:
        return [None] * len(stems)
    suffix = "" if save.is_dir() else save.suffix.lower()
    if suffix in (".parquet", ".pq"):
        if len(stems) > 1:
            raise UsageError(f"--save {save} is one file, and {len(stems)} runs need a folder")
        return [save]
    if suffix in FILE_FORMATS or save.is_file():
        raise UsageError("--save takes a .parquet file or a folder")
    return [save / f"{stem}.parquet" for stem in stems]


def _checkpoint_paths(checkpoint: Path | None, stems: Sequence[str]) -> Sequence[Path | None]:
    if checkpoint is None or (len(stems) == 1 and not checkpoint.is_dir()):
        return [checkpoint] * len(stems)
    if checkpoint.is_file():
        raise UsageError(
            f"--checkpoint {checkpoint} is a file, and {len(stems)} runs need a folder"
        )
    return [checkpoint / f"{stem}.checkpoint" for stem in stems]


def _save(results: "Results", file: Path | None) -> None:
    if file:
        try:
            results.save(file)
        except OSError as error:
            raise OSError(f"cannot save the results to {file}: {error.strerror or error}") from None
        note(f"saved the results to {file}")


def _report(
    results: "Results", by: tuple[str, ...], file: Path | None, format: str, output: Path | None
) -> None:
    try:
        _save(results, file)
    finally:
        _show(results, by, format, output)  # even if saving failed, as the run may have taken hours


def _show(results: "Results", by: tuple[str, ...], format: str, output: Path | None) -> None:
    import polars as pl

    summary, run = printable_lines(repr(results)), results.run
    try:
        table = results.by(*by) if by else pl.DataFrame([results.pooled]).fill_nan(None)
        if format != "table" or output:
            written_as = FILE_FORMATS[output.suffix.lower()] if output else format
            if written_as in PAPER_FORMATS:
                ends = ("", "_ci_low", "_ci_high")
                names = [metric + end for metric in results.headline for end in ends]
                shown = [name for name in (*by, "n", *names, "n_failed") if name in table]
                table = table.select(pl.lit(run.model).alias("model"), *shown)
            marks = {name: getattr(run, name) for name in ("self_reported", "in_sample", "factual")}
            emit(table.with_columns(**marks), format, output)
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
