"""A picture of one episode: both arms, the window, the queries and any predictions."""

import os
from collections.abc import Sequence
from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dotime.core.episode import Episode
from dotime.core.numbers import one_per_query
from dotime.core.tensors import to_numpy
from dotime.errors import UsageError, unknown
from dotime.inputs.batches import collate
from dotime.scoring.prediction_table import keyed_rows, of_episode, open_predictions
from dotime.scoring.results import Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANELS = 64
LONG_HISTORY = 400  # rows; more would squeeze the part that matters
COLOURS = {"obs": "#0072B2", "int": "#D55E00"}  # told apart with any colour vision
LABELS = {"obs": "observational", "int": "intervened"}


def plot(
    episode: Episode,
    predictions: Any = None,
    *,
    variables: Sequence[int | str] | None = None,
    history: int | None = None,
) -> "Figure":
    """Draw a panel for each variable, and return the matplotlib Figure.

    `predictions` is a Results, a table that `score` takes, or one value for each query.
    `history` is the number of rows shown before the onset; a long one is cut by default.
    """
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError:
        raise UsageError(
            "plots need matplotlib, from the 'plot' extra: pip install matplotlib"
        ) from None
    if not isinstance(episode, Episode):
        raise UsageError(
            f"plot takes one episode, such as suite[0], not a {type(episode).__name__}"
        )
    names = _names(episode)
    shown = _chosen(variables, names, episode.n_vars)
    batch = collate([episode], observed_future=True)
    arrays = {key: to_numpy(value[0]) for key, value in batch.items() if key != "static"}
    predicted = _predicted(episode, predictions)
    onset = next(iter(episode.intervention.window), int(arrays["onset"]))
    if history is None:
        history = max(LONG_HISTORY, episode.length - onset)
    first = max(min(onset - history, *arrays["query_time_idx"], onset), 0)
    n_columns = min(ceil(len(shown) / 6), 5) if len(shown) < 20 else 4
    n_rows = ceil(len(shown) / n_columns)
    size = (8 if n_columns == 1 else 4 * n_columns, 1.1 + n_rows * (1.5 if n_rows < 7 else 1.15))
    figure, grid = pyplot.subplots(
        n_rows, n_columns, sharex=True, squeeze=False, figsize=size, layout="constrained"
    )
    legend: dict[str, Any] = {}
    for number, (axes, var) in enumerate(zip(grid.flat, shown, strict=False)):
        _draw(axes, var, episode, arrays, predicted, first)
        title = (f"{var}: {names[var]}" if names else f"var {var}") + _role(episode, var)
        axes.set_title(title, loc="left", fontsize=9, pad=2, parse_math=False)
        if number >= len(shown) - n_columns:
            axes.set_xlabel("step" if episode.obs_times is None else "time")
            axes.tick_params(labelbottom=True)
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    for axes in grid.flat[len(shown) :]:
        axes.remove()
    figure.legend(
        legend.values(), legend, loc="outside lower center", ncols=6, frameon=False, fontsize=9
    )
    figure.suptitle(_title(episode, first), fontsize=11, parse_math=False)
    return figure


def _draw(
    axes: "Axes",
    var: int,
    episode: Episode,
    arrays: dict[str, NDArray[Any]],
    predicted: dict[str, NDArray[Any]],
    first: int,
) -> None:
    times, window = arrays["times"], episode.intervention.window
    if window:
        edges = times[window[0]], times[window[-1]]
        axes.axvspan(*edges, facecolor="0.92", edgecolor="0.75", label="intervention window")
    for regime in ("int", "obs"):  # so that a shared history shows as observational
        if regime == episode.facts.absent_arm:
            continue
        values = np.where(arrays[f"{regime}_mask"], arrays[f"x_{regime}"], np.nan)[first:, var]
        dots = "." if np.isnan(values).any() else ""  # a value between two gaps has no line
        style: dict[str, Any] = {
            "color": COLOURS[regime],
            "linewidth": 1,
            "marker": dots,
            "markersize": 2,
        }
        axes.plot(times[first:], values, label=LABELS[regime], **style)
    if not arrays["obs_mask"][:, var].any() and not arrays["int_mask"][:, var].any():
        axes.set_yticks([])
    asked = (arrays["query_target"] == var) & arrays["query_mask"]
    if asked.any():
        at, answers = times[arrays["query_time_idx"][asked]], arrays["y_true"][asked]
        if len(at) < 20:
            axes.plot(at, answers, "o", color="k", fillstyle="none", markersize=7, label="query")
        else:  # as a halo under the line, which rings would hide
            axes.plot(at, answers, "o", color="#F0D442", markersize=5, zorder=1.5, label="query")
    for regime, cells in predicted.items():
        if len(steps := np.flatnonzero(np.isfinite(cells[:, var]))):
            shape = "x" if len(steps) < 20 else "--"
            colour, label = {"int": ("#009E73", "prediction"), "obs": ("#CC79A7", "forecast")}[
                regime
            ]
            axes.plot(
                times[steps], cells[steps, var], shape, color=colour, markeredgewidth=2, label=label
            )
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)


def _predicted(episode: Episode, predictions: Any) -> dict[str, NDArray[Any]]:
    """For each regime, an array like the arms' with NaN where nothing was predicted."""
    if predictions is None:
        return {}
    steps, columns = to_numpy(episode.query_time_idx), to_numpy(episode.query_target)
    cells = {regime: np.full((episode.length, episode.n_vars), np.nan) for regime in COLOURS}
    if isinstance(predictions, Results):
        predictions = _own_results(episode, predictions)
    is_table = isinstance(predictions, str | os.PathLike | dict) or hasattr(predictions, "columns")
    rows = _own_rows(episode, predictions) if is_table else None
    try:
        if rows is None:
            cells["int"][steps, columns] = one_per_query(predictions, len(steps))
            return cells
        if not {"step", "var"} <= set(rows.columns):
            queries = rows["query"].to_numpy() if "query" in rows else [0]
            rows = rows.with_columns(step=steps[queries], var=columns[queries])
        for regime, grid in cells.items():
            part = rows.filter(pl.col("regime") == regime if "regime" in rows else regime == "int")
            grid[part["step"].to_numpy(), part["var"].to_numpy()] = part["prediction"].to_numpy()
    except (IndexError, ValueError) as error:
        raise UsageError(f"the predictions do not fit episode {episode.id}: {error}") from None
    return cells


def _own_results(episode: Episode, results: Results) -> NDArray[Any]:
    own = results._queries.drop_nulls("query").filter(episode=episode.id)
    truth, scored = to_numpy(episode.y_true).ravel(), own["y_true"].to_numpy()
    if len(truth) != len(scored) or ((truth != scored) & np.isfinite(scored)).any():
        raise UsageError(f"these results, on {results.run.suite}, did not score this episode")
    return own["prediction"].to_numpy()


def _own_rows(episode: Episode, predictions: Any) -> pl.DataFrame:
    table = of_episode(open_predictions(predictions), episode.id, episode.name)
    names = pl.Series(
        _names(episode) or [None] * episode.n_vars,
        dtype=pl.String,
    )
    itself = pl.DataFrame([(episode.id, episode.name)], {"episode": int, "name": str}, orient="row")
    variables = pl.LazyFrame(
        {"episode": [episode.id] * len(names), "var": range(len(names)), "name": names}
    )
    rows = keyed_rows(table, itself, variables)
    return rows.filter(pl.col("quantile").round(6) == 0.5) if "quantile" in rows else rows


def _names(episode: Episode) -> list[str]:
    names = episode.facts.var_names or ()
    return list(names) if len(names) == episode.n_vars else []


def _chosen(variables: Sequence[int | str] | None, names: list[str], n_vars: int) -> list[int]:
    numbers = {str(var): var for var in range(n_vars)}
    choices = numbers | {name: var for var, name in enumerate(names)}
    chosen = []
    for variable in range(n_vars) if variables is None else variables:
        among = choices if isinstance(variable, str) else numbers
        if str(variable) not in among:
            raise unknown("variable", variable, names or numbers)
        chosen.append(among[str(variable)])
    if not 0 < len(chosen) <= MAX_PANELS:
        raise UsageError(
            f"a plot shows 1 to {MAX_PANELS} variables, not {len(chosen)}; choose some"
        )
    return chosen


def _role(episode: Episode, var: int) -> str:
    for role, members in (
        ("treatment", episode.intervention.targets),
        ("hidden", episode.facts.hidden),
        ("driver", episode.facts.drivers),
    ):
        if var in members:
            return f" ({role})"
    return ""


def _title(episode: Episode, first: int) -> str:
    parts = [
        "Episode" if episode.id is None else f"Episode {episode.id}",
        episode.name or episode.structure,
        f"{episode.intervention.intervention_type} intervention",
        episode.facts.diverged and "diverged",
        first and f"from step {first:,}",
    ]
    return " · ".join(str(part) for part in parts if part)
