"""This module draws a leaderboard: scores, or differences between models, with intervals.

A leaderboard that is broken down by a label has a panel for each value of the label. One that is
broken down by a number has a curve for each model instead. Scores other than the ranking metric,
such as `effect_skill`, get panels of their own.
"""

from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dotime.errors import UsageError, first_few
from dotime.leaderboard.paper_table import (
    SIDES,
    interval_notes,
    is_in_name,
    keys_of,
    marks_of,
    other_scores,
    rows_by,
    score_name,
    sign_of,
    suite_notes,
    values_of,
)
from dotime.plotting.canvas import (
    BLUE,
    PALETTE,
    PLAIN,
    add_caption,
    add_legend,
    name_rows,
    new_figure,
    short,
    style,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

MAX_ROWS = 1000
MAX_POINTS = 100_000
MAX_PANELS = 64
DASHES = ("-", "--", ":", "-.")
MAX_CURVES = len(PALETTE) * len(DASHES)

Row = dict[str, Any]


@dataclass(frozen=True)
class PlottedMetric:
    """The metric that a panel shows, and the leaderboard's columns that hold it."""

    metric: str
    columns: list[str]  # the value, then the low and high ends of its interval

    @property
    def is_difference(self) -> bool:
        return self.columns[0] == "difference"

    @property
    def is_skill(self) -> bool:
        return self.metric.rpartition("_")[2] == "skill"

    @property
    def has_zero_line(self) -> bool:
        return self.is_difference or self.is_skill

    @property
    def axis_label(self) -> str:
        if not sign_of(self.metric):
            return self.metric
        is_lower = sign_of(self.metric) > 0
        if self.is_difference:
            side = "below" if is_lower else "above"
            return f"difference in {self.metric} ({side} 0, the first is better)"
        return f"{self.metric} ({'lower' if is_lower else 'higher'} is better)"

    def numbers(self, rows: list[Row]) -> NDArray[np.float64]:
        return np.array([[row[name] for name in self.columns] for row in rows], np.float64)


class Panel(NamedTuple):
    title: str
    rows: list[Row]
    shown: PlottedMetric


def draw_board(board: pl.DataFrame) -> "Figure":
    shown, keys = _shown(board), keys_of(board)
    along = _key_of_curves(board, keys)
    keys = [key for key in keys if key != along]
    parts = rows_by(board, keys)
    most_rows = MAX_ROWS if along is None else MAX_POINTS
    if len(board) > most_rows or len(parts) > MAX_PANELS:
        raise UsageError(
            f"a plot shows up to {most_rows:,} rows of a leaderboard in {MAX_PANELS} panels, not "
            f"{len(board):,} in {len(parts):,}; filter it"
        )
    rows = board.rows(named=True)
    if along is not None and shown.is_difference:
        rows = _in_one_order(rows)
    others = [] if shown.is_difference else other_scores(board)
    scores = [
        shown,
        *(PlottedMetric(name, [name, f"{name}_ci_low", f"{name}_ci_high"]) for name in others),
    ]
    scores = scores[: MAX_PANELS // len(parts)]
    panels = []
    for part in parts:
        title = ", ".join(f"{short(key)}: {short(rows[part[0]][key])}" for key in keys)
        panels += [Panel(title, [rows[number] for number in part], score) for score in scores]
    notes = _notes(board, shown)
    if along is None:
        figure = _draw_as_rows(panels, len(scores))
    else:
        figure = _draw_as_curves(panels, len(scores), along)
        notes += _curve_notes(rows, along)
    if len(parts) > 1:
        notes.append("Each panel has its own scale.")
    add_caption(figure, notes)
    return figure


def _key_of_curves(board: pl.DataFrame, keys: list[str]) -> str | None:
    """Choose the x-axis for curves: the numeric key with the most values, if any has several."""
    numeric = [key for key in keys if board.schema[key].is_numeric()]
    counts = {key: values_of(board, key).n_unique() for key in numeric}
    return max((key for key in counts if counts[key] > 1), key=counts.__getitem__, default=None)


def _shown(board: pl.DataFrame) -> PlottedMetric:
    if board.is_empty():
        raise UsageError("there is nothing to draw: the leaderboard has no rows")
    metric = score_name(board)
    if "versus" in board:
        columns = ["difference", "difference_ci_low", "difference_ci_high"]
    else:
        columns = [metric, "ci_low", "ci_high"]
    if not metric or not {"model", *columns} <= set(board.columns):
        raise UsageError(
            "plot takes a frame from compare, with the model, the metric and its interval; "
            f"this one has {first_few(board.columns, 8)}"
        )
    return PlottedMetric(metric, columns)


def _notes(board: pl.DataFrame, shown: PlottedMetric) -> list[str]:
    notes = []
    if board[shown.columns[1]].count():
        notes.append("95% intervals resample independent units.")
        if not shown.is_difference:
            notes.append("Models whose intervals overlap may still differ.")
    notes += [*interval_notes(board), *suite_notes(board)]
    if "effect_skill" in board:
        notes.append("A model that ignores the intervention has an effect_skill of 0.")
    if shown.metric == "skill" and not shown.is_difference:
        notes.append("The Mean baseline has a skill of 0.")
    if "rank" in board and board["rank"].has_nulls():
        notes.append("An unranked model failed too often, so its score is partly a baseline's.")
    return notes


def _draw_as_rows(panels: list[Panel], n_scores: int) -> "Figure":
    """Draw a row for each model. Several scores go side by side, and share the models' names."""
    n_columns = n_scores if n_scores > 1 else 1 + (len(panels) >= 5)
    longest_panel = max(len(panel.rows) for panel in panels)
    longest_label = max(len(_label([row])) for panel in panels for row in panel.rows)
    n_rows = ceil(len(panels) / n_columns)
    width = max(4 * n_columns + 0.065 * longest_label * (n_columns // n_scores), 6)
    figure = new_figure(width, 0.9 + n_rows * (0.5 + 0.24 * longest_panel), "")
    for number, (title, rows, shown) in enumerate(panels, 1):
        axes = figure.add_subplot(n_rows, n_columns, number)
        is_at_bottom = number > len(panels) - n_columns
        style(axes, title, x_label=shown.axis_label if is_at_bottom else "")
        numbers = shown.numbers(rows)
        for place, row in enumerate(rows):
            _draw_row(axes, place, row, *numbers[place])
        is_first = (number - 1) % n_scores == 0
        name_rows(axes, [_label([row]) * is_first for row in rows])
        _choose_axis_scale(axes, axes.xaxis, shown, numbers)
        if shown.has_zero_line:
            axes.axvline(0, color="0.4", linewidth=0.8, zorder=1)
    return figure


def _draw_row(axes: "Axes", place: int, row: Row, value: float, low: float, high: float) -> None:
    colour = "0.55" if row.get("rank", 1) is None else BLUE
    face = "w" if any(_phrases(row, side) for side in SIDES) else colour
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


def _draw_as_curves(panels: list[Panel], n_scores: int, along: str) -> "Figure":
    curves = _curves([row for panel in panels[::n_scores] for row in panel.rows])
    if len(curves) > MAX_CURVES:
        raise UsageError(f"a plot shows up to {MAX_CURVES} curves, not {len(curves):,}; filter it")
    labels = {name: _label(rows) for name, rows in curves.items()}
    n_columns = n_scores if n_scores > 1 else min(len(panels), 2 if len(panels) < 5 else 3)
    n_rows = ceil(len(panels) / n_columns)
    width = max(3.4 * n_columns, 5) + 0.6 + 0.065 * max(map(len, labels.values()))
    figure = new_figure(width, max(1 + 2.6 * n_rows, 1 + 0.18 * len(curves)), "")
    lines = {}
    for number, (title, rows, shown) in enumerate(panels):
        axes = figure.add_subplot(n_rows, n_columns, number + 1)
        y_label = "" if number % n_columns and n_scores == 1 else shown.axis_label
        style(axes, title, x_label=short(along), y_label=y_label)
        placed = [row for row in rows if row[along] is not None]
        for name, own in _curves(placed).items():
            own.sort(key=lambda row: row[along])
            lines[name] = _draw_curve(axes, own, shown, along, list(curves).index(name))
        if all(isinstance(row[along], int) for row in placed):
            axes.locator_params(axis="x", integer=True)
        _choose_axis_scale(axes, axes.yaxis, shown, shown.numbers(rows))
        if shown.has_zero_line:
            axes.axhline(0, color="0.4", linewidth=0.8, zorder=1)
    handles = {labels[name]: lines[name] for name in curves if name in lines}
    add_legend(figure, handles, place="outside right upper")
    return figure


def _curves(rows: list[Row]) -> dict[tuple[str, ...], list[Row]]:
    """Group the rows by model, or by pair of models."""
    curves: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        name = tuple(row[side] for side in SIDES if side in row)
        curves.setdefault(name, []).append(row)
    return curves


def _in_one_order(rows: list[Row]) -> list[Row]:
    """Put the two models of each pair in the same order in every row.

    A leaderboard lists the better model first, and which one that is may change along a curve.
    """
    seen, swapped = set(), []
    for row in rows:
        if (row["versus"], row["model"]) in seen:
            row = _swapped(row)
        seen.add((row["model"], row["versus"]))
        swapped.append(row)
    return swapped


def _swapped(pair: Row) -> Row:
    """Return the row of a pair with its two models swapped."""
    swaps = {name: name.removeprefix("versus_") for name in pair if name.startswith("versus_")}
    swaps |= {"versus": "model", "difference_ci_low": "difference_ci_high"}
    swaps |= {other: name for name, other in swaps.items()}
    swapped: Row = {name: pair.get(swaps.get(name, name)) for name in pair}
    for name in ("difference", "difference_ci_low", "difference_ci_high"):
        swapped[name] = None if swapped[name] is None else -float(swapped[name])
    return swapped


def _draw_curve(
    axes: "Axes", rows: list[Row], shown: PlottedMetric, along: str, number: int
) -> Any:
    dashes, colour = divmod(number, len(PALETTE))
    places = np.array([row[along] for row in rows], np.float64)
    values, lows, highs = shown.numbers(rows).T
    axes.fill_between(places, lows, highs, color=PALETTE[colour], alpha=0.15, linewidth=0)
    (line,) = axes.plot(
        places,
        values,
        color=PALETTE[colour],
        linestyle=DASHES[dashes],
        marker="o",
        markersize=3 if len(rows) <= 50 else 1,
        gid="curve",
    )
    is_apart = _has_own_marks(rows)
    axes.plot(places[is_apart], values[is_apart], "o", color=PALETTE[colour], mfc="w", ms=4)
    return line


def _has_own_marks(rows: list[Row]) -> list[bool]:
    """Return, for each point of a curve, whether it has a mark that the curve's label lacks."""
    counts = [sum(len(_phrases(row, side)) for side in SIDES) for row in rows]
    n_shared = sum(len(_shared_phrases(rows, side)) for side in SIDES)
    return [count > n_shared for count in counts]


def _curve_notes(rows: list[Row], along: str) -> list[str]:
    notes = []
    if any(any(_has_own_marks(own)) for own in _curves(rows).values()):
        notes.append(
            "A hollow point has a caveat or failures that its curve's label omits: see the table."
        )
    if any(row[along] is None for row in rows):
        notes.append(f"Queries with no {short(along)} are left out.")
    return notes


def _choose_axis_scale(
    axes: "Axes", axis: "Axis", shown: PlottedMetric, numbers: NDArray[np.float64]
) -> None:
    """Switch to a log scale if one extreme score would hide the differences among the others."""
    numbers = numbers[np.isfinite(numbers[:, 0])]
    if not len(numbers) or shown.is_difference:
        return
    is_x = axis is axes.xaxis
    set_scale = axes.set_xscale if is_x else axes.set_yscale
    if shown.is_skill and numbers[:, 0].min() < -3:
        set_scale("symlog", linthresh=1, linscale=3, subs=range(2, 10))
        axis.set_major_formatter("{x:g}")
        set_limits = axes.set_xlim if is_x else axes.set_ylim
        set_limits(1.5 * np.nanmin(numbers), 1)  # skill cannot exceed 1
    elif sign_of(shown.metric) > 0 and 0 < 30 * np.nanmin(numbers) < numbers[:, 0].max():
        set_scale("log")


def _label(rows: list[Row]) -> str:
    """Return the name of the rows' model or pair, with the marks that all of the rows have."""
    names = []
    for side in (side for side in SIDES if side in rows[0]):
        name, phrases = short(rows[0][side]), _shared_phrases(rows, side)
        names.append(f"{name} ({', '.join(phrases)})" if phrases else name)
    return " vs ".join(names)


def _shared_phrases(rows: list[Row], side: str) -> list[str]:
    first, *others = (_phrases(row, side) for row in rows)
    return [phrase for phrase in first if all(phrase in own for own in others)]


def _phrases(row: Row, side: str) -> list[str]:
    """Return the caveats to show beside one model of a row, such as "unranked"."""
    if side not in row:
        return []
    marks = marks_of(row, SIDES[side])
    phrases = [short(mark.phrase) for mark in marks if not is_in_name(mark, str(row[side]))]
    n_failed = row.get(f"{SIDES[side]}n_failed")
    if "versus" in row and n_failed:  # pairs have no rank
        phrases.append(f"{n_failed:,} failed")
    if row.get("rank", 1) is None:
        phrases.append("unranked")
    return phrases
