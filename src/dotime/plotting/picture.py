"""This module has `plot`, which chooses the kind of picture from the type of its argument."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import polars as pl

from dotime.core.episode import Episode
from dotime.errors import UsageError
from dotime.files import StrPath
from dotime.forks import require_polars
from dotime.places import StorageOptions
from dotime.plotting.board import draw_board
from dotime.plotting.episode import draw_episode
from dotime.plotting.suite import draw_suite
from dotime.suite.benchmark_suite import BenchmarkSuite
from dotime.suite.opening import as_suite

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(
    episode: Episode | BenchmarkSuite | StrPath | pl.DataFrame,
    predictions: Any = None,
    *,
    variables: Sequence[int | str] | None = None,
    history: int | None = None,
    cache_dir: StrPath | None = None,
    storage_options: StorageOptions = None,
) -> "Figure":
    """Draw an episode, a suite or a leaderboard. It needs matplotlib, from the `plot` extra.

    - An episode gets a panel for each variable, with its arms, its queries and any predictions.
    - A suite gets the mean effect size for each structure, and over time. The size is the absolute
      effect, in standard deviations of the variable's history. Diverged episodes are left out, as
      are treated, hidden and driver variables. A suite with no effects shows its mean values
      instead.
    - A leaderboard gets each model's score, with its interval. If it is broken down by a number,
      such as the horizon, it gets a curve for each model.

    Args:
        episode: What to draw: an Episode; a suite, its name or its path; or a frame from `compare`.
        predictions: For an episode: Results, a table that `score` takes, or a value for each query.
            For several models, give a list of Results, tables or their files, or a dict from each
            model's name to its predictions.
        variables: For an episode: up to 64 names or indices. By default all that are not hidden.
        history: For an episode: how many rows to show before the onset. By default 400, or as many
            as follow the onset if that is more.
        cache_dir: The cache in which a suite's name is looked up.
        storage_options: Settings for a suite at a URL, such as credentials.

    Returns:
        A matplotlib Figure, to change or to save with its `savefig`.

    Raises:
        UsageError: There is nothing to draw, the predictions do not fit the episode, or matplotlib
            is not installed.
        NotFoundError: No suite or variable has that name.

    Example:
        >>> suite = dotime.load_benchmark("demo")
        >>> results = [dotime.evaluate(name, suite) for name in ("Zero", "Mean")]
        >>> len(dotime.plot(suite[7], results).axes)
        3
        >>> dotime.plot(suite).get_suptitle()
        'demo 1.0.0 · 200 episodes'
        >>> dotime.plot(dotime.compare(results)).axes[0].get_xlabel()
        'scaled_mae (lower is better)'
    """
    require_polars("plotting")
    if isinstance(episode, Episode):
        return draw_episode(episode, predictions, variables, history)
    if not isinstance(episode, BenchmarkSuite | str | os.PathLike | pl.DataFrame):
        raise UsageError(
            "plot takes an episode, a suite or a frame from compare, "
            f"not a {type(episode).__name__}; to draw results, use plot(compare(one, other)) or "
            "plot(episode, results)"
        )
    if any(option is not None for option in (predictions, variables, history)):
        raise UsageError("predictions, variables and history are for one episode, such as suite[0]")
    if isinstance(episode, pl.DataFrame):
        return draw_board(episode)
    return draw_suite(as_suite(episode, cache_dir, storage_options))
