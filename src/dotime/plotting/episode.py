"""This module draws one episode: its arms, its intervention, its queries and any predictions."""

from collections.abc import Sequence
from math import ceil
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dotime.core.episode import Episode
from dotime.core.numbers import to_numpy, whole_number
from dotime.errors import UsageError, unknown
from dotime.inputs.batches import whole_arrays
from dotime.plotting.canvas import (
    BLUE,
    GREEN,
    PALETTE,
    PINK,
    RED,
    add_legend,
    new_figure,
    short,
    style,
)
from dotime.plotting.episode_predictions import cells_by_model

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANELS = 64
LONG_HISTORY = 400  # rows of history shown by default; more would squeeze the intervention
MANY_POINTS = 20  # with this many, queries and predictions are too dense for a marker each
COLOURS = {"obs": BLUE, "int": RED}
ARM_NAMES = {"obs": "observational", "int": "intervened"}
# The arms have the palette's first two colours.
MODEL_COLOURS, MARKERS, DASHES = PALETTE[2:], "xsD^v", ("--", "-.", (0, (6, 1)), (0, (2, 4)), "-")
MAX_MODELS = len(MODEL_COLOURS) * len(MARKERS)
MODELS_APART = 4  # the offset in points between two models' markers, so that both are visible
POINTS_PER_INCH = 72


class PredictionStyle(NamedTuple):
    """How one model's predictions for one arm are drawn."""

    label: str
    colour: str
    marker: str = "x"
    dashes: Any = "--"
    range_label: str = ""
    shift: float = 0  # to the right, in points


ONE_MODEL = {
    "int": PredictionStyle("prediction", GREEN),
    "obs": PredictionStyle("forecast", PINK),
    "failed": PredictionStyle("baseline (the model failed)", "0.4"),
}


def draw_episode(
    episode: Episode, predictions: Any, variables: Sequence[int | str] | None, history: int | None
) -> "Figure":
    names = _names(episode)
    if variables is None:
        variables = [var for var in range(episode.n_vars) if var not in episode.facts.hidden]
    shown = _chosen([variables] if isinstance(variables, str) else variables, names, episode.n_vars)
    batch = whole_arrays(episode)
    arrays = {key: to_numpy(value[0]) for key, value in batch.items() if key != "static"}
    predicted = {} if predictions is None else cells_by_model(episode, predictions, names)
    looks = _looks(list(predicted))
    first = _first_row(episode, arrays, history)
    n_columns = min(ceil(len(shown) / 6), 5) if len(shown) < 20 else 4
    n_rows = ceil(len(shown) / n_columns)
    size = (8 if n_columns == 1 else 4 * n_columns, 1.1 + n_rows * (1.5 if n_rows < 7 else 1.15))
    figure = new_figure(*size, _title(episode, first))
    grid = figure.subplots(n_rows, n_columns, sharex=True, squeeze=False)
    legend: dict[str, Any] = {}
    for number, (axes, var) in enumerate(zip(grid.flat, shown, strict=False)):
        _draw_window(axes, var, arrays)
        _draw_arms(axes, var, episode, arrays, first)
        for cells, own_looks in zip(predicted.values(), looks, strict=True):
            own = cells.filter(pl.col("prediction").is_finite(), pl.col("step") >= first, var=var)
            for regime, look in own_looks.items():
                _draw_predictions(axes, own.filter(regime=regime), arrays["times"], look)
        title = (f"{var}: {short(names[var])}" if names else f"var {var}") + _role(episode, var)
        is_last = number >= len(shown) - n_columns
        style(axes, title, ("step" if episode.obs_times is None else "time") * is_last)
        axes.tick_params(labelbottom=is_last)
        if episode.obs_times is None:
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        drawn = {*axes.collections, *axes.lines}
        # `get_legend_handles_labels` would drop a model whose name starts with an underscore.
        legend |= {str(own.get_label()): own for own in axes.get_children() if own in drawn}
    for axes in grid.flat[len(shown) :]:
        axes.remove()
    is_one_row = len(legend) < 7 and sum(map(len, legend)) < 90
    n_across = len(legend) if is_one_row else 4 if max(map(len, legend)) < 30 else 2
    figure.set_figheight(size[1] + 0.17 * max(ceil(len(legend) / max(n_across, 1)) - 2, 0))
    add_legend(figure, legend, ncols=n_across)
    return figure


def _first_row(episode: Episode, arrays: dict[str, NDArray[Any]], history: int | None) -> int:
    onset = next(iter(episode.intervention.window), int(arrays["onset"]))
    if history is None:  # if nothing follows the history, show all of it
        history = max(LONG_HISTORY, episode.length - onset) if onset < episode.length else onset
    return int(max(min([onset - whole_number("history", history), *arrays["query_time_idx"]]), 0))


def _draw_window(axes: "Axes", var: int, arrays: dict[str, NDArray[Any]]) -> None:
    """Shade the steps at which this variable is treated or, if it never is, at which any is."""
    driven = arrays["driven"][:, var] if arrays["treated"][var] else arrays["driven"].any(axis=1)
    if not driven.any():
        return
    times = arrays["times"]
    edges = np.concatenate([times[:1], (times[:-1] + times[1:]) / 2, times[-1:]])
    changes = np.flatnonzero(np.diff(driven, prepend=False, append=False))
    axes.broken_barh(
        [(start, end - start) for start, end in edges[changes].reshape(-1, 2)],
        (0, 1),
        transform=axes.get_xaxis_transform(),
        color="0.9",
        linewidth=0.5,
        zorder=0,
        label="intervention",
    )
    axes.ignore_existing_data_limits = True  # the shading's height must not affect the y-axis


def _draw_arms(
    axes: "Axes", var: int, episode: Episode, arrays: dict[str, NDArray[Any]], first: int
) -> None:
    times = arrays["times"]
    for regime in ("int", "obs"):  # in this order, so that a shared history shows as observational
        if regime == episode.facts.absent_arm:
            continue
        values = np.where(arrays[f"{regime}_mask"], arrays[f"x_{regime}"], np.nan)[first:, var]
        axes.plot(
            times[first:],
            values,
            label=ARM_NAMES[regime],
            color=COLOURS[regime],
            linewidth=1,
            marker="." if np.isnan(values).any() else "",  # a value between two gaps has no line
            markersize=2,
        )
    if not arrays["obs_mask"][:, var].any() and not arrays["int_mask"][:, var].any():
        axes.set_yticks([])
    asked = (arrays["query_target"] == var) & arrays["query_mask"]
    if asked.any():
        at, answers = times[arrays["query_time_idx"][asked]], arrays["y_true"][asked]
        if len(at) < MANY_POINTS:
            axes.plot(at, answers, "o", color="k", fillstyle="none", markersize=7, label="query")
        else:  # a halo under the line, since so many rings would hide it
            axes.plot(at, answers, "o", color="#F0D442", markersize=5, zorder=1.5, label="query")


def _looks(models: list[str | None]) -> list[dict[str, PredictionStyle]]:
    """Return each model's style for each regime. Named models get a colour each."""
    if models == [None]:
        return [ONE_MODEL]
    if len(models) > MAX_MODELS:
        raise UsageError(f"a plot shows up to {MAX_MODELS} models, not {len(models)}; choose some")
    looks = []
    for number, model in enumerate(models):
        name, (turn, colour) = short(model), divmod(number, len(MODEL_COLOURS))
        shift = MODELS_APART * (number - (len(models) - 1) / 2) * min(1, 8 / len(models))
        look = PredictionStyle(
            name, MODEL_COLOURS[colour], MARKERS[turn], DASHES[turn], f"{name}, ", shift
        )
        untreated = look._replace(label=f"{name}, no intervention", marker="+", dashes=":")
        looks.append(
            {
                "int": look,
                "obs": untreated._replace(range_label=f"{untreated.label}, "),
                "failed": look._replace(label=f"baseline ({name} failed)", colour="0.4"),
            }
        )
    return looks


def _draw_predictions(
    axes: "Axes", cells: pl.DataFrame, times: NDArray[Any], look: PredictionStyle
) -> None:
    from matplotlib.transforms import ScaledTranslation

    points, drawn = cells.filter(quantile=0.5), list[Any]()
    is_line = len(points) >= MANY_POINTS
    if len(points):
        drawn += axes.plot(
            times[points["step"].to_numpy()],
            points["prediction"],
            linestyle=look.dashes if is_line else "",
            marker="" if is_line else look.marker,
            color=look.colour,
            markeredgewidth=2,
            label=look.label,
        )
    levels = cells["quantile"].unique().sort()
    if len(levels) > 1:
        low, high = (cells.filter(quantile=levels[end]) for end in (0, -1))
        band = low.join(high, on="step", maintain_order="left")
        shade = (axes.fill_between if is_line else axes.vlines)(
            times[band["step"].to_numpy()],
            band["prediction"].to_numpy(),
            band["prediction_right"].to_numpy(),
            color=look.colour,
            alpha=0.3,
            linewidth=0 if is_line else 4,
            label=f"{look.range_label}quantiles {levels[0]:g} to {levels[-1]:g}",
        )
        drawn.append(shade)
    if look.shift and not is_line:
        shift = ScaledTranslation(look.shift / POINTS_PER_INCH, 0, axes.figure.dpi_scale_trans)
        for artist in drawn:
            artist.set_transform(axes.transData + shift)


def _names(episode: Episode) -> list[str]:
    names = episode.facts.var_names or ()
    return list(names) if len(names) == episode.n_vars else []


def _chosen(variables: Sequence[int | str], names: list[str], n_vars: int) -> list[int]:
    numbers = {str(var): var for var in range(n_vars)}
    choices = numbers | {name: var for var, name in enumerate(names)}
    chosen = []
    for variable in variables:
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
    name, kind = episode.name, episode.intervention.intervention_type
    parts = [
        "Episode" if episode.id is None else f"Episode {episode.id}",
        f"named {name}" if name and name.isdecimal() else short(name or episode.structure or ""),
        f"{kind.replace('_', '-') if episode.intervention.window else 'no'} intervention",
        episode.facts.absent_arm and "one arm",
        episode.facts.diverged and "diverged",
        first and f"from step {first:,}",
    ]
    return " · ".join(str(part) for part in parts if part)
