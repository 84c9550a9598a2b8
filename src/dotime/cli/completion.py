"""This module supplies Tab completion for arguments and option values.

Click completes commands, options and choices by itself. For plain text it offers nothing, not
even the file names that the shell would have offered without it.
"""

from collections.abc import Callable, Iterable

import click
from click.shell_completion import CompletionItem

from dotime.format.view_columns import VIEW_COLUMNS


class CompletedText(click.types.StringParamType):
    """A text parameter that completes to known names or, if none matches, to a path."""

    def __init__(self, names: Callable[[], Iterable[str]]) -> None:
        self._names = names

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        names = sorted({name for name in self._names() if name.startswith(incomplete)})
        return list(map(CompletionItem, names)) or [CompletionItem(incomplete, type="file")]


def _suite_names() -> list[str]:
    from dotime.published.registry import available_suites
    from dotime.store.cache import cache_root, cached_suites
    from dotime.suite.on_demand import DEMO

    cached = cached_suites(cache_root()).values()
    return [DEMO, *available_suites(), *(suite.name for suite in cached)]


def _model_names() -> list[str]:
    from dotime import baselines

    return baselines.available()


_NAMES: dict[str | None, Callable[[], Iterable[str]]] = {
    **dict.fromkeys(["suite", "suites", "trained_on", "arguments"], _suite_names),
    **dict.fromkeys(["view", "views"], VIEW_COLUMNS.keys),
    **dict.fromkeys(["model", "models"], _model_names),
}


def add_completion(command: click.Command) -> None:
    """Add completion to the text parameters of a command and its subcommands, by their names."""
    for parameter in command.params:
        if parameter.type is click.STRING:
            parameter.type = CompletedText(_NAMES.get(parameter.name, list))
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            add_completion(subcommand)
