"""A picture of a leaderboard: each model's score, or each pair's difference, with its interval."""

from collections.abc import Iterator
from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dotime.errors import UsageError
from dotime.plotting.canvas import BLUE, PLAIN, add_caption, name_rows, new_figure, short, style
from dotime.scoring.metrics import Metric

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_ROWS = 1000
MAX_PANELS = 64
MARKS = {"self_reported": "self-reported", "in_sample": "in sample"}


def draw_board(board: pl.DataFrame) -> "Figure":
    is_pairwise = "versus" in board
    metric, figures = _columns(board, is_pairwise)
    keys = board.columns[: min(board.columns.index(n) for n in ("rank", "model") if n in board)]
    keys = [key for key in keys if key not in figures]
    panels = board.partition_by(keys) if keys else [board]
    if len(board) > MAX_ROWS or len(panels) > MAX_PANELS:
        raise UsageError(
            f"a plot shows up to {MAX_ROWS:,} rows of a leaderboard in {MAX_PANELS} panels, not "
            f"{len(board):,} in {len(panels):,}; filter it"
        )
    is_lower = _sign(metric) > 0
    if is_pairwise:
        x_label = (
            f"difference in {metric} ({'below' if is_lower else 'above'} 0, the first is better)"
        )
    else:
        x_label = f"{metric} ({'lower' if is_lower else 'higher'} is better)"
    n_columns = 1 if len(panels) < 5 else 2
    n_rows = ceil(len(panels) / n_columns)
    height = 0.9 + n_rows * (0.5 + 0.24 * max(map(len, panels)))
    label_width = 0.065 * max(len(_label(row)) for row in board.iter_rows(named=True))
    figure = new_figure(max(n_columns * (4 + label_width), 6), height, "")
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(n_rows, n_columns, number)
        title = ", ".join(f"{short(key)}: {short(panel[key][0])}" for key in keys)
        style(axes, title, x_label if number > len(panels) - n_columns else "")
        _draw_rows(axes, panel, figures)
        if is_pairwise or metric == "skill":
            axes.axvline(0, color="0.4", linewidth=0.8, zorder=1)
    notes = ["95% intervals resample independent units."]
    if not is_pairwise:
        notes.append("Models whose intervals overlap may still differ.")
    if metric == "skill" and not is_pairwise:
        notes.append("The Mean baseline has a skill of 0.")
    if "rank" in board and board["rank"].has_nulls():
        notes.append("An unranked model failed too often, so its score is partly a baseline's.")
    if len(panels) > 1:
        notes.append("Each panel has its own scale.")
    add_caption(figure, notes)
    return figure


def _draw_rows(axes: "Axes", panel: pl.DataFrame, figures: list[str]) -> None:
    labels = []
    numbers = panel.select(figures).cast(pl.Float64).to_numpy()
    for place, (row, (value, low, high)) in enumerate(
        zip(panel.iter_rows(named=True), numbers, strict=True)
    ):
        is_unranked = row.get("rank", 1) is None
        colour = "0.55" if is_unranked else BLUE
        face = "w" if _marks(row, "") or _marks(row, "versus_") else colour
        axes.plot([low, high], [place, place], color=colour, linewidth=1.5, gid="interval")
        axes.plot(value, place, "o", color=colour, markerfacecolor=face, markersize=5, gid="score")
        axes.annotate(
            "none" if np.isnan(value) else f"{value:#.3g}".removesuffix("."),
            (1.02, place),
            xycoords=axes.get_yaxis_transform(),
            va="center",
            fontsize=8,
            **PLAIN,
        )
        labels.append(_label(row))
    name_rows(axes, labels)
    _make_room(axes, figures[0], numbers[np.isfinite(numbers[:, 0])])


def _make_room(axes: "Axes", column: str, numbers: NDArray[np.float64]) -> None:
    """Use a log scale where one wild model would hide what separates the others."""
    if not len(numbers) or column == "difference":
        return
    if column == "skill" and numbers[:, 0].min() < -3:
        axes.set_xscale("symlog", linthresh=1, linscale=3, subs=range(2, 10))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xlim(1.5 * np.nanmin(numbers), 1)  # no skill is over 1
    elif _sign(column) > 0 and 0 < 30 * np.nanmin(numbers) < numbers[:, 0].max():
        axes.set_xscale("log")


def _label(row: dict[str, Any]) -> str:
    sides = [(row["model"], _marks(row, ""))]
    if "versus" in row:
        sides.append((row["versus"], _marks(row, "versus_")))
    return " vs ".join(short(name) + (f" ({marks})" if marks else "") for name, marks in sides)


def _marks(row: dict[str, Any], prefix: str) -> str:
    marks = [mark for key, mark in MARKS.items() if row.get(prefix + key)]
    if "versus" in row and (n_failed := row.get(f"{prefix}n_failed")):  # pairs have no rank
        marks.append(f"{n_failed:,} failed")
    if not prefix and row.get("rank", 1) is None:
        marks.append("unranked")
    return ", ".join(marks)


def _columns(board: pl.DataFrame, is_pairwise: bool) -> tuple[str, list[str]]:
    """The metric's name, and the columns of the value and its interval."""
    if board.is_empty():
        raise UsageError("there is nothing to draw: the leaderboard has no rows")
    if is_pairwise:
        metric = str(board["metric"][0]) if "metric" in board else ""
        figures = ["difference", "difference_ci_low", "difference_ci_high"]
    else:
        after_model = board.columns[board.columns.index("model") :] if "model" in board else []
        metric = next(filter(_sign, after_model), "")
        figures = [metric, "ci_low", "ci_high"]
    if not _sign(metric) or not {"model", *figures} <= set(board.columns):
        raise UsageError(
            "plot takes a frame from compare, with the model, the metric and its interval; "
            f"this one has {', '.join(board.columns)}"
        )
    return metric, figures


def _sign(name: str) -> int:
    """1 if lower is better, -1 if higher is, and 0 if nothing is ranked by that name."""
    signs = {kind.label: kind.sign for kind in _kinds(Metric)} | {"skill": -1}
    return signs.get(name, signs.get(name.partition("_")[2], 0))  # after an arm's or stage's prefix


def _kinds(parent: type[Metric]) -> Iterator[type[Metric]]:
    for kind in parent.__subclasses__():
        yield kind
        yield from _kinds(kind)
