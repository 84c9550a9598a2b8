"""This module has the `plot` command, which saves a picture to a file."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import dotime
from dotime.cli.output import check_outputs
from dotime.cli.suites import announce
from dotime.errors import UsageError
from dotime.files import atomic_file

if TYPE_CHECKING:
    from dotime.core.episode import Episode
    from dotime.suite.benchmark_suite import BenchmarkSuite

FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("arguments", nargs=-1, required=True, metavar="SUITE [EPISODE]")
@click.option(
    "-o",
    "--output",
    type=FILE,
    help="The .png, .svg or .pdf file to write. Default: suite.png, episode-ID.png or "
    "leaderboard.png.",
)
@click.option(
    "--id",
    "episode_id",
    type=click.IntRange(0),
    help="Draw the episode with this id. Ids count from 0.",
)
@click.option("--name", help="Draw the episode with this name, or with this id in your own tables.")
@click.option(
    "--predictions",
    type=FILE,
    multiple=True,
    help="Predictions to draw on the episode: saved results, or a file that `dotime score` "
    "takes. Repeat it for several models.",
)
@click.option(
    "--var",
    "variables",
    multiple=True,
    help="A variable to draw, by name or index. Repeatable. Default: all that are not hidden.",
)
@click.option(
    "--history", type=click.IntRange(0), help="The number of rows to show before the onset."
)
@click.option(
    "--compare", is_flag=True, help="Draw a leaderboard. The arguments are then saved results."
)
@click.option("--metric", help="The metric that --compare ranks by.")
def plot(
    arguments: tuple[str, ...],
    output: Path | None,
    episode_id: int | None,
    name: str | None,
    compare: bool,
    metric: str | None,
    **options: Any,
) -> None:
    """Draw a suite's effects, one episode, or a leaderboard.

    EPISODE is an id or a name. Where it could be either, use --id or --name.

    \b
    Examples:
      dotime plot demo -o effects.pdf
      dotime plot demo 7 -o seven.png
      dotime plot interfere Deterministic/Lorenz1 --predictions sindy.parquet
      dotime plot --compare mean.parquet mine.parquet
    """
    if output and output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"{output}: a picture's extension must be .png, .svg or .pdf")
    if metric and not compare:
        raise UsageError("--metric is for --compare")
    options["variables"] = options["variables"] or None
    files = options["predictions"]
    options["predictions"] = files[0] if len(files) == 1 else files or None
    keys = [key for key in (episode_id, name) if key is not None]
    if not keys and (compare or len(arguments) == 1):
        if any(option is not None for option in options.values()):
            raise UsageError("--predictions, --var and --history are for one episode; name one")
    elif compare or len(keys) + len(arguments) > 2:
        raise UsageError("give a suite and at most one episode, or --compare and saved results")
    subject: Any
    if compare:
        inputs: dict[str, Any] = {"results": tuple(map(Path, arguments))}
        subject, default = dotime.compare(arguments, metric=metric), "leaderboard.png"
    else:
        from dotime.suite.opening import as_suite

        inputs = {"suite": arguments[0], "predictions": options["predictions"]}
        subject, default = as_suite(arguments[0]), "suite.png"
        announce(subject.source)
        if keys or len(arguments) > 1:
            subject = _episode(subject, keys[0] if keys else _id_or_name(subject, arguments[1]))
            default = f"episode-{subject.id}.png"
    output = output or Path(default)
    check_outputs({"output": output, **inputs})
    figure = dotime.plot(subject, **options)
    with atomic_file(output) as draft:
        figure.savefig(draft, format=output.suffix[1:].lower(), dpi=200)
    click.echo(output)

    from matplotlib import pyplot  # `dotime.plot` has checked that it is installed

    pyplot.close(figure)


def _id_or_name(suite: "BenchmarkSuite", text: str) -> int | str:
    """Decide whether the EPISODE argument is an id or a name, and raise if it could be both."""
    if not text.isdecimal():
        return text
    named = suite.where("name = ?", [text]).ids
    number = int(text)
    if named and number in suite.ids and list(named) != [number]:
        raise UsageError(
            f"{text} is one episode's id and another's name; say --id {number} or --name {text}"
        )
    return text if named else number


def _episode(suite: "BenchmarkSuite", key: int | str) -> "Episode":
    if isinstance(key, str):
        return suite[key]
    if key not in suite.ids:
        raise UsageError(f"{suite!r} has no episode {key}")
    return suite[suite.ids.index(key)]
