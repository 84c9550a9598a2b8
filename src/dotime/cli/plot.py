"""The command that draws pictures."""

from pathlib import Path

import click

import dotime
from dotime.cli.guard import check_outputs
from dotime.cli.suites import announce
from dotime.errors import UsageError
from dotime.files import atomic_file

FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("suite")
@click.argument("episode")
@click.option("-o", "--output", type=FILE, help="A .png, .svg or .pdf. Default: episode-N.png.")
@click.option(
    "--predictions", type=FILE, help="Saved results, or a file that `dotime score` takes."
)
@click.option(
    "--var", "variables", multiple=True, help="A name or an index. Repeatable. Default: all."
)
@click.option("--history", type=click.IntRange(0), help="Rows to show before the onset.")
def plot(
    suite: str,
    episode: str,
    output: Path | None,
    predictions: Path | None,
    variables: tuple[str, ...],
    history: int | None,
) -> None:
    """Draw one episode, given by number or name.

    \b
    Examples:
      dotime plot demo 7 -o seven.png
      dotime plot interfere Deterministic/Lorenz1 --predictions sindy.parquet
    """
    from dotime.suite.opening import as_suite

    opened = as_suite(suite)
    announce(opened.source)
    chosen = opened.take([int(episode) if episode.isdecimal() else episode])[0]
    output = output or Path(f"episode-{chosen.id}.png")
    if output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"{output}: a picture's extension must be .png, .svg or .pdf")
    check_outputs({"output": output, "predictions": predictions, "suite": suite})  # the default too
    figure = dotime.plot(chosen, predictions, variables=variables or None, history=history)
    with atomic_file(output) as draft:
        figure.savefig(draft, format=output.suffix[1:].lower(), dpi=130)
    click.echo(output)
