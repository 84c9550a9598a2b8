"""This module has what all plots share: the figure, its colours, legends and captions.

Names in the data are shown literally. They are never parsed as formulas, and their control
characters are removed, because an SVG file cannot hold them.
"""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from dotime.core.text import one_line
from dotime.errors import UsageError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colour-blind-safe palette, followed by colours from Paul Tol's.
BLUE, RED, GREEN, PINK = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
PALETTE = (BLUE, RED, GREEN, PINK, "#E69F00", "#56B4E9", "#000000", "#882255", "#999933", "#332288")
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
LONGEST_NAME = 44


def require_matplotlib() -> Any:
    """Import and return `pyplot`, or raise an error that says how to install it."""
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError:
        raise UsageError(
            "plots need matplotlib, from the 'plot' extra: pip install matplotlib"
        ) from None
    return pyplot


def new_figure(width: float, height: float, title: str) -> "Figure":
    figure: Figure = require_matplotlib().figure(figsize=(width, height), layout="constrained")
    figure.suptitle(textwrap.fill(one_line(title), int(width * 11)), fontsize=11, **PLAIN)
    return figure


def style(axes: "Axes", title: str = "", x_label: str = "", y_label: str = "") -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.set_title(one_line(title), loc="left", fontsize=9, pad=3, **PLAIN)
    axes.set_xlabel(one_line(x_label), fontsize=9, **PLAIN)
    axes.set_ylabel(one_line(y_label), fontsize=9, **PLAIN)


def name_rows(axes: "Axes", labels: Sequence[str]) -> None:
    """Label the rows of a panel, with row 0 at the top."""
    axes.set_yticks(range(len(labels)), [one_line(label) for label in labels], **PLAIN)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(color="0.92", linewidth=0.6)
    axes.set_axisbelow(True)


def add_legend(
    figure: "Figure",
    handles: Mapping[str, Any],
    place: Any = "outside lower center",
    ncols: int = 1,
) -> None:
    # The labels are set afterwards, since matplotlib drops one that starts with an underscore.
    blank = [" "] * len(handles)
    legend = figure.legend(
        handles.values(), blank, loc=place, ncols=ncols, frameon=False, fontsize=8
    )
    for text, label in zip(legend.get_texts(), handles, strict=True):
        text.set(text=one_line(label), **PLAIN)


def add_caption(figure: "Figure", sentences: Sequence[str]) -> None:
    text = textwrap.fill(one_line(" ".join(sentences)), int(figure.get_figwidth() * 17))
    figure.supxlabel(text, x=0.01, ha="left", fontsize=7.5, color="0.3", **PLAIN)


def short(name: object) -> str:
    """Shorten a long name by cutting its middle, since similar names often differ at the end."""
    text = " ".join(one_line(str(name)).split())
    half = LONGEST_NAME // 2
    return text if len(text) <= LONGEST_NAME else f"{text[:half]}…{text[1 - half :]}"
