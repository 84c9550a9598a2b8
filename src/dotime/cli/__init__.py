"""This package is the `dotime` command line.

`main` lists the commands, which the other modules define by subject, and `output` prints their
results. A command imports DuckDB and Polars only when it runs, so that --help is instant.
"""

import os
import sys
from typing import Any

import click

from dotime.cli import data, leaderboard, plot, schema, scoring, suites
from dotime.cli.completion import add_completion
from dotime.cli.output import guarded, note
from dotime.errors import DotimeError, UsageError
from dotime.interrupts import defer_ctrl_c_during_imports, plain_interrupts
from dotime.version import VERSION

INTERRUPTED_STATUS = 130  # as shells report Ctrl-C


class Commands(click.Group):
    """Checks each command's output paths, and reports errors as a message and an exit status."""

    def invoke(self, ctx: click.Context) -> Any:
        defer_ctrl_c_during_imports()
        try:
            with plain_interrupts():
                return super().invoke(ctx)
        except KeyboardInterrupt:
            note("\ninterrupted")
            ctx.exit(INTERRUPTED_STATUS)
        except BrokenPipeError:  # the reader closed the pipe, as `head` does
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return None
        except (DotimeError, OSError) as error:
            note(f"error: {error}")
            ctx.exit(2 if isinstance(error, UsageError) else 1)

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        if cmd.callback:
            cmd.callback = guarded(cmd.callback)
        add_completion(cmd)
        super().add_command(cmd, name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="dotime")
def main() -> None:
    """Query, convert and score causal time-series benchmarks.

    A SUITE is a name, name@version, a path or a URL. The exit status is 1 for bad data and 2 for
    bad usage.

    \b
    Example:
      dotime query "SELECT structure, avg(effect) FROM episodes" --suite demo
    """


for command in (  # in the order of --help
    data.query,
    schema.schema,
    suites.list_suites,
    suites.info,
    suites.download,
    data.convert,
    data.export,
    suites.validate,
    scoring.evaluate,
    scoring.predict,
    scoring.score,
    leaderboard.compare,
    leaderboard.submission,
    plot.plot,
    suites.cache,
):
    main.add_command(command)
