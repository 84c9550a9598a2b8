"""This module draws a suite's effects by structure and over time.

A suite with no effects is drawn as its mean values. `suite_means` computes the numbers.
"""

from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from polars import col

from dotime.errors import UsageError
from dotime.plotting import suite_means
from dotime.plotting.canvas import (
    BLUE,
    PALETTE,
    add_caption,
    add_legend,
    name_rows,
    new_figure,
    require_matplotlib,
    short,
    style,
)
from dotime.plotting.episode import ARM_NAMES
from dotime.plotting.suite_means import EffectSizes
from dotime.scoring.bootstrap import MIN_UNITS
from dotime.scoring.scales import LOG_TAIL_FROM
from dotime.suite.benchmark_suite import BenchmarkSuite

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_VARIABLES = 12
MAX_DOTS = 10  # a group with no more episodes than this shows each of them
SIZE = "mean |effect|, in SDs"
NOISE: dict[str, Any] = {"marker": "D", "markersize": 4, "markerfacecolor": "w", "linestyle": ""}


def draw_suite(suite: BenchmarkSuite) -> "Figure":
    require_matplotlib()  # before a large suite is read
    episodes, key = suite_means.grouped_episodes(suite)
    if episodes.is_empty():
        cause = "every episode diverged" if len(suite) else "it has no episodes"
        raise UsageError(f"there is nothing to draw of {suite!r}: {cause}")
    effects = suite_means.effects(suite, episodes, max_lines=len(PALETTE))
    if effects is None:
        figure, notes = _draw_values(suite, episodes)
    else:
        figure, notes = _draw_effects(suite, effects, key)
    n_drawn = len(effects.episodes if effects else episodes)
    left_out = {
        "that diverged": len(suite) - len(episodes),
        "with no such variable in both arms": len(episodes) - n_drawn,
    }
    counts = [f"{n:,} {cause}" for cause, n in left_out.items() if n]
    if counts:
        notes.append(f"Episodes left out: {', and '.join(counts)}.")
    add_caption(figure, notes)
    return figure


def _draw_effects(
    suite: BenchmarkSuite, effects: EffectSizes, key: str | None
) -> tuple["Figure", list[str]]:
    episodes, is_pooled = effects.episodes, effects.is_pooled
    groups = suite_means.group_means(episodes)
    colours = _colours(groups["group"])
    has_noise = not episodes["shared_noise"].all()  # `all` skips the episodes where this is unknown

    spare = max(0.15 * len(groups) - 3.2, 0)  # extra height in inches, for a long list of groups
    heights = [2.8, 0.4, spare] if spare else [2.8, 0.4]
    figure = new_figure(9, 4.6 + spare, _title(suite))
    grid = figure.add_gridspec(len(heights), 2, width_ratios=(2, 3), height_ratios=heights)
    by_group, over_time = figure.add_subplot(grid[:, 0]), figure.add_subplot(grid[0, 1])
    treated = figure.add_subplot(grid[1, 1], sharex=over_time)

    for row, group in enumerate(groups.fill_null(np.nan).iter_rows(named=True)):
        colour = colours[group["group"]]
        by_group.plot([group["low"], group["high"]], [row, row], color=colour, gid="interval")
        by_group.plot(group["mean"], row, "o", color=colour, markersize=5, gid="mean")
        if 1 < group["n"] <= MAX_DOTS:
            sizes = episodes.filter(group=group["group"])["size"]
            by_group.plot(sizes, [row] * len(sizes), "|", color=colour, alpha=0.6, gid="episodes")
        if has_noise:
            by_group.plot(group["noise"], row, color=colour, gid="noise", **NOISE)
    name_rows(by_group, [f"{short(name)} ({n:,})" for name, n in groups["group", "n"].rows()])
    where = "at the queries" if effects.are_queried else "from the onset on"
    style(by_group, f"Effect {where}" + (f", by {key}" if key else ""), SIZE)

    for (name,), line in effects.lines.group_by("group", maintain_order=True):
        _draw_line(over_time, line, "0.15" if is_pooled else colours[name], name)
    style(over_time, "Response over time" + (", all together" if is_pooled else ""), "", SIZE)
    over_time.tick_params(labelbottom=False)
    _draw_window(treated, effects.window)
    _scale_sizes(by_group, over_time, groups["mean"])

    return figure, _about_effects(effects, groups)


def _about_effects(effects: EffectSizes, groups: pl.DataFrame) -> list[str]:
    which = "the queried variables" if effects.are_queried else "all variables"
    notes = [
        f"Absolute difference between the arms, for {which} that are observed and untreated, in "
        "the scale of the scores: standard deviations (SDs) of a unit's history, with a floor for "
        f"flat ones. Past {LOG_TAIL_FROM} SDs a size grows as its logarithm. A sparse "
        "variable, such as a rare event, has its SD in the whole suite instead. The number "
        "of episodes is in brackets.",
        _about_intervals(groups),
        *_about_lines(effects.lines),
    ]
    if groups["n"].is_between(2, MAX_DOTS).any():
        notes.append("A tick is one episode.")
    shared_noise = effects.episodes["shared_noise"]
    if not shared_noise.all():
        notes.append(
            f"In {(~shared_noise).sum():,} episodes the arms do not share their noise, so these "
            "sizes include noise: a diamond is the difference before the onset, which is noise "
            "alone."
        )
    elif shared_noise.has_nulls():
        notes.append("The arms may not share their noise, and then these sizes include noise.")
    elif not effects.episodes["exact"].all():
        notes.append("The response over time includes measurement noise.")
    return notes


def _draw_window(axes: "Axes", window: pl.DataFrame) -> None:
    steps = window["step"].to_numpy()
    width = _step_width(window)
    edges = np.append(steps, steps[-1:] + width) - width / 2
    if len(steps):
        axes.stairs(window["treated"], edges, fill=True, color="0.75")
    axes.set_yticks([0, 1], ["0", "100%"])
    axes.set_ylim(0, 1)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    style(axes, "Share of episodes under intervention", "steps since the onset")


def _scale_sizes(by_group: "Axes", over_time: "Axes", means: pl.Series) -> None:
    """Start the size axes at zero, and make them logarithmic past 1 if one group dwarfs most."""
    sizes = means.to_numpy()
    if sizes.max() > 10 * max(np.median(sizes), 1):
        by_group.set_xscale("symlog", linthresh=1, subs=range(2, 10))
        over_time.set_yscale("symlog", linthresh=1, subs=range(2, 10))
        for axis in (by_group.xaxis, over_time.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.label.set_text(f"{SIZE}\n(log scale above 1)")
    else:
        by_group.locator_params(axis="x", nbins=5)
    by_group.update_datalim([(0, 0)])
    over_time.update_datalim([(0, 0)])
    by_group.autoscale_view(scaley=False)
    over_time.autoscale_view()


def _draw_values(suite: BenchmarkSuite, episodes: pl.DataFrame) -> tuple["Figure", list[str]]:
    if episodes["group"].n_unique() > len(PALETTE):
        episodes = episodes.with_columns(group=pl.lit("all"))
    means, n_variables = suite_means.mean_values(suite, episodes, MAX_VARIABLES)
    if means.is_empty():
        raise UsageError(f"there is nothing to draw of {suite!r}: it has no observed value")
    panels = means.partition_by("name")
    colours, arms = _colours(episodes["group"].unique()), means["regime"].unique().sort()
    is_aligned = not episodes["onset_step"].has_nulls()
    n_columns = min(len(panels), 3)
    n_rows = ceil(len(panels) / n_columns)
    figure = new_figure(9, 1.3 + 2 * n_rows, _title(suite))
    legend = {}
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(n_rows, n_columns, number, sharex=next(iter(figure.axes), None))
        for (group, arm), line in panel.group_by("group", "regime", maintain_order=True):
            label = short(group) + (f", {ARM_NAMES[arm]}" if len(arms) > 1 else "")
            dashes = "-" if arm == arms[0] else "--"
            legend[label] = _draw_line(axes, line, colours[group], label, dashes)
        if is_aligned:
            axes.axvline(0, color="0.6", linewidth=0.8, linestyle=":")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        x_label = "steps since the onset" if is_aligned else "step"
        style(axes, short(panel["name"][0]), x_label, "mean value" * ((number - 1) % 3 == 0))
    if len(legend) > 1:
        add_legend(figure, legend, "outside right center")
    notes = [
        "These are values, not effects: no episode has an untreated variable both with and without "
        "an intervention.",
        _about_intervals(means.drop_nulls("mean")),
        *_about_lines(means),
    ]
    if n_variables > MAX_VARIABLES:
        notes.append(f"The first {MAX_VARIABLES} of {n_variables:,} variables are shown.")
    return figure, notes


def _draw_line(axes: "Axes", line: pl.DataFrame, colour: str, label: str, dashes: str = "-") -> Any:
    steps, mean, low, high = (line[name].to_numpy() for name in ("step", "mean", "low", "high"))
    axes.fill_between(steps, low, high, color=colour, alpha=0.14, linewidth=0)
    dots = "." if line["mean"].count() <= suite_means.MIN_RESPONSE else ""
    return axes.plot(steps, mean, dashes, color=colour, linewidth=1.2, marker=dots, label=label)[0]


def _colours(groups: pl.Series) -> dict[str, str]:
    """Assign colours in order of name, so that suites with the same structures match."""
    if len(groups) > len(PALETTE):
        return dict.fromkeys(groups, BLUE)
    return dict(zip(groups.sort(), PALETTE, strict=False))


def _about_intervals(means: pl.DataFrame) -> str:
    n_missing = len(means.filter(col("low").is_null()))
    if n_missing == len(means):
        return f"There is no interval, since each mean has under {MIN_UNITS} independent units."
    where = f", where there are {MIN_UNITS} or more" if n_missing else ""
    return f"95% intervals resample independent units{where}."


def _about_lines(means: pl.DataFrame) -> list[str]:
    notes = ["A line covers only the steps that at least half of its episodes have."]
    width = _step_width(means)
    if width > 1:
        notes.append(f"Each of its points averages {width:,} steps.")
    return notes


def _step_width(rows: pl.DataFrame) -> int:
    return max(int(np.gcd.reduce(rows["step"].to_numpy())), 1)


def _title(suite: BenchmarkSuite) -> str:
    count = f"{len(suite):,} episode{'s' * (len(suite) != 1)}"
    return f"{short(suite.meta.name)} {suite.meta.version} · {count}"
