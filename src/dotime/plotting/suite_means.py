"""This module computes the means and intervals that `plotting.suite` draws.

It reads the suite once, in order, and adds the steps and variables that are drawn into sums of a
fixed size. Memory therefore does not grow with the number of values in the suite.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np
import polars as pl
from polars import col

from dotime.core.ragged import Array, Ragged
from dotime.progress import progress
from dotime.scoring.bootstrap import Estimate, studentised_intervals
from dotime.scoring.scales import Scales, in_scales
from dotime.store.chunk import Chunk
from dotime.suite.benchmark_suite import BenchmarkSuite, reader_of
from dotime.views.scans import scan_index

MAX_GROUPS = 80
MAX_POINTS = 100  # on one line; a longer line averages neighbouring steps
MAX_BUNDLES = 200  # a line's units are resampled in at most this many bundles of whole units
MIN_RESPONSE = 20  # the steps to show from the onset, even for the shortest intervention
SHOWN_HISTORY = 10  # steps before the onset, in a picture of values
# The difference between the arms over this many steps before the onset is taken as the noise.
NOISE_STEPS = 5
REGIMES = ("int", "obs")
FIGURES = dict.fromkeys(("mean", "low", "high"), pl.Float64)


@dataclass(frozen=True)
class EffectSizes:
    """The absolute differences between the arms, in units of each variable's scale."""

    episodes: pl.DataFrame  # those with an effect: its mean `size`, and the `noise` before onset
    lines: pl.DataFrame  # for each `group` and `step` since the onset: `mean`, `low` and `high`
    window: pl.DataFrame  # for each `step`, the share of episodes that are `treated`
    are_queried: bool  # whether sizes are taken at the queries, or at all cells from the onset on
    is_pooled: bool  # whether there are too many groups to draw a line for each


def grouped_episodes(suite: BenchmarkSuite) -> tuple[pl.DataFrame, str | None]:
    """Return the episodes that did not diverge, each with a `group`, and the column grouped by."""
    columns = ["episode", "structure", "variant", "unit", "length", "onset_step", "last_step"]
    columns += ["shared_noise", "exact", "absent_arm"]
    episodes = scan_index(suite.source.current()).filter(~col("diverged")).select(columns).collect()
    known = [key for key in ("structure", "variant") if episodes[key].count()]
    varying = [key for key in known if episodes[key].n_unique() > 1]
    key = next(iter(varying + known), None)
    labels = episodes[key].fill_null(f"no {key}") if key else pl.Series(["all"] * len(episodes))
    counts = labels.alias("group").value_counts().sort("count", "group", descending=[True, False])
    if len(counts) > MAX_GROUPS:
        largest = labels.is_in(counts["group"][: MAX_GROUPS - 1].implode())
        labels = labels.set(~largest, f"{len(counts) - MAX_GROUPS + 1:,} others")
    return episodes.with_columns(group=labels), key


def effects(suite: BenchmarkSuite, episodes: pl.DataFrame, max_lines: int) -> EffectSizes | None:
    """Return the effect sizes, or None if no episode has an untreated variable in both arms."""
    paired = episodes.filter(col("absent_arm").is_null(), col("onset_step").is_not_null())
    outcomes, asked = _outcomes(suite, paired.select("episode", "onset_step"))
    if outcomes.is_empty():
        return None
    episodes = paired.join(outcomes, on="episode", how="semi", maintain_order="left")
    if asked is None:
        episodes = episodes.with_columns(last_asked=col("length") - 1)
    else:
        episodes = episodes.join(asked, on="episode", maintain_order="left")
    is_pooled = episodes["group"].n_unique() > max_lines
    on_lines = episodes.with_columns(group=pl.lit("all")) if is_pooled else episodes

    # A long, flat tail would squeeze the response to a short intervention out of sight.
    followed = (3 * (col("last_step") - col("onset_step") + 1)).clip(MIN_RESPONSE)
    followed = pl.max_horizontal(followed, col("last_asked") - col("onset_step") + 1)
    end = _typical(on_lines, pl.min_horizontal(followed, col("length") - col("onset_step")))
    placed = _bundled(on_lines).select("episode", "group", "bundle", origin="onset_step")
    columns = outcomes.join(placed, on="episode", maintain_order="left")
    columns = columns.with_columns(line=col("group").rank("dense") - 1)
    groups = columns["group"].unique().sort()

    lines, treated = _LineSums(len(groups), 0, end), _LineSums(len(groups), 0, end)
    measured = []
    # Without queries, an episode's size is the mean to its last step, which its line may not show.
    for grid in _step_grids(suite, columns, -NOISE_STEPS, None if asked is None else end):
        measured.append(_add_effects(grid, lines, treated))
    sizes = pl.concat(measured).fill_nan(None)
    sizes = sizes if asked is None else sizes.drop("size")
    episodes = episodes.join(sizes, on="episode", maintain_order="left").drop_nulls("size")
    if episodes.is_empty():
        return None
    means = lines.means(groups.to_frame())
    shares = treated.pooled_means().rename({"mean": "treated"})
    shares = shares.join(means.drop_nulls("mean"), on="step", how="semi", maintain_order="left")
    return EffectSizes(episodes, means, shares, are_queried=asked is not None, is_pooled=is_pooled)


def group_means(episodes: pl.DataFrame) -> pl.DataFrame:
    """Return each group's `mean`, `low`, `high`, `noise` and `n`, with the largest effect first."""
    rows = []
    for (group,), own in episodes.group_by("group"):
        by_unit = own.group_by("unit").agg(col("size").sum(), pl.len()).sort("unit")
        (figures,) = _figures([by_unit["size", "len"].to_numpy().T])
        rows.append((group, *figures, own["noise"].mean(), len(own)))
    schema = {"group": pl.String, **FIGURES, "noise": pl.Float64, "n": pl.Int64}
    means = pl.DataFrame(rows, schema, orient="row").fill_nan(None)
    return means.sort("mean", "group", descending=[True, False])


def mean_values(
    suite: BenchmarkSuite, episodes: pl.DataFrame, n_variables: int
) -> tuple[pl.DataFrame, int]:
    """Return the means of the first `n_variables` variables, and the total number of variables.

    There is a mean for each `name`, `regime`, `group` and `step`. Steps count from the onset if
    every episode has one.
    """
    is_aligned = not episodes["onset_step"].has_nulls()
    episodes = episodes.with_columns(origin=col("onset_step") if is_aligned else 0)
    name = pl.coalesce("name", pl.format("var {}", "var"))
    shown = suite.scan("variables").filter(col("role") != "hidden")
    variables = shown.select("episode", "var", name=name).sort("episode", "var").collect()
    names = (
        variables["var", "name"].unique().sort("var", "name")["name"].unique(maintain_order=True)
    )
    keys = names[:n_variables].to_frame()
    keys = keys.join(
        episodes["group"].unique().sort().to_frame(), how="cross", maintain_order="left_right"
    )
    keys = keys.with_row_index("line")
    placed = _bundled(episodes).select("episode", "group", "bundle", "origin")
    columns = variables.join(placed, on="episode", maintain_order="left")
    columns = columns.join(keys, on=["name", "group"], maintain_order="left")

    end = _typical(episodes, col("length") - col("origin"))
    lines = {regime: _LineSums(len(keys), -SHOWN_HISTORY, end) for regime in REGIMES}
    for grid in _step_grids(suite, columns, -SHOWN_HISTORY, end):
        for regime in REGIMES:
            lines[regime].add(grid, grid.values(regime), 1)
    means = [lines[regime].means(keys).with_columns(regime=pl.lit(regime)) for regime in REGIMES]
    in_order = names.to_frame().join(pl.concat(means), on="name", maintain_order="left_right")
    return in_order, len(names)


def _outcomes(
    suite: BenchmarkSuite, episodes: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame | None]:
    """Find the observed, untreated variables that are queried, or all of them if none is.

    The first frame has `episode`, `var`, `scale` and `sparse`. The second has each episode's mean
    `size` at its queries, and its last queried step, `last_asked`. It is None if none of these
    variables is queried.
    """
    cell = ["episode", "var"]
    observed = suite.scan("variables").filter(role="observed").select(cell)
    variables = observed.join(episodes.lazy(), on="episode").collect()
    if variables.is_empty():
        return variables, None
    queries = suite.scan("queries").select(*cell, "step", "effect").drop_nulls("effect")
    queries = queries.join(variables.lazy(), on=cell).filter(col("step") >= col("onset_step"))
    asked = queries.sort(*cell, "step").collect()
    rows = asked if len(asked) else variables.sort(cell)
    found = Scales(suite.source.stored).at(rows["episode"].to_numpy(), rows["var"].to_numpy())
    scale, sparse = found["scale"], found["sparse"]
    outcomes = rows.select(*cell, scale=scale, sparse=sparse).unique(cell, maintain_order=True)
    if asked.is_empty():
        return outcomes, None
    asked = asked.with_columns(size=in_scales(abs(asked["effect"].to_numpy()), scale, sparse))
    return outcomes, asked.group_by("episode").agg(col("size").mean(), last_asked=col("step").max())


class _StepGrid(NamedTuple):
    """A grid over a chunk, with a column for each episode's variable and a row for each step.

    Steps count from each column's `origin`.
    """

    chunk: Chunk
    columns: pl.DataFrame  # episode, var, origin, line, bundle
    slots: Array  # the position of each column's episode in the chunk
    offsets: Array  # each row's step, from the origin

    @property
    def steps(self) -> Array:
        return np.asarray(self.offsets[:, None] + self.columns["origin"].to_numpy())

    def values(self, regime: str) -> Array:
        """Return an arm's values as `observations` has them, with NaN for NULL and out of range."""
        rows, slots, steps = self.chunk.rows, self.slots, self.steps
        variables = self.columns["var"].to_numpy()
        blank = rows.obs_blank if regime == "obs" else rows.int_blank
        is_blank = blank.contains(Ragged(variables, np.bincount(slots, minlength=len(blank))))
        is_data = (steps >= 0) & (steps < rows.length[slots]) & ~is_blank
        cells = np.where(is_data, steps * rows.n_vars[slots] + variables, 0)
        arms = self._flat(f"x_{regime}")
        values = arms.values[arms.starts[slots] + cells].astype(np.float64)
        if regime == "obs":
            masks = self._flat("obs_mask")
            own = np.flatnonzero(masks.sizes[slots])
            is_data[:, own] &= masks.values[masks.starts[slots[own]] + cells[:, own]] > 0
        return np.where(is_data & np.isfinite(values), values, np.nan)

    def is_driven(self) -> Array:
        rows, steps = self.chunk.rows, self.steps
        driven = (steps >= rows.onset_step[self.slots]) & (steps <= rows.last_step[self.slots])
        for column in np.flatnonzero(rows.driven_steps.sizes[self.slots]).tolist():  # with gaps
            driven[:, column] = np.isin(steps[:, column], rows.driven_steps[self.slots[column]])
        return np.asarray(driven)

    def _flat(self, column: str) -> Ragged:
        grids = self.chunk.grids(column)
        return Ragged(np.concatenate(grids, axis=None), np.array([grid.size for grid in grids]))


def _step_grids(
    suite: BenchmarkSuite, columns: pl.DataFrame, first: int, end: int | None
) -> Iterator[_StepGrid]:
    """Yield a grid for each chunk, with steps from `first` to `end` or to the last step.

    `columns` must be sorted by episode.
    """
    episodes = columns["episode"].to_numpy()
    ids = np.unique(episodes).tolist()
    with progress("Reading the suite", len(ids), "episodes") as advance:
        for chunk in reader_of(suite).chunks(ids):
            present = chunk.rows.episode
            start, stop = episodes.searchsorted([present[0], present[-1] + 1]).tolist()
            own, slots = columns[start:stop], present.searchsorted(episodes[start:stop])
            longest = (chunk.rows.length[slots] - own["origin"].to_numpy()).max()
            yield _StepGrid(chunk, own, slots, np.arange(first, min(end or longest, longest)))
            advance(len(chunk))


def _add_effects(grid: _StepGrid, lines: "_LineSums", treated: "_LineSums") -> pl.DataFrame:
    """Add a grid's effect sizes to `lines`, and its treated steps to `treated`.

    Return each episode's mean `size` from the onset on, and its `noise` before the onset.
    """
    slots, n_episodes = grid.slots, len(grid.chunk)
    with np.errstate(all="ignore"):
        gaps = abs(grid.values("int") - grid.values("obs"))
        scale, sparse = (grid.columns[name].to_numpy() for name in ("scale", "sparse"))
        sizes = in_scales(np.where(np.isinf(gaps), np.nan, gaps), scale, sparse)
    before, after = sizes[:NOISE_STEPS], sizes[NOISE_STEPS:]
    # An episode counts once, however many variables it has.
    n_variables = np.bincount(slots, ~np.isnan(after).all(axis=0), n_episodes)
    weights = 1 / n_variables.clip(min=1)[slots]
    lines.add(grid, sizes, weights)
    treated.add(grid, np.where(np.isnan(sizes), np.nan, grid.is_driven()), weights)

    def episode_means(values: Array) -> Array:
        totals = np.bincount(slots, np.nansum(values, axis=0), n_episodes)
        with np.errstate(invalid="ignore"):
            return totals / np.bincount(slots, (~np.isnan(values)).sum(axis=0), n_episodes)

    means = {"size": episode_means(after), "noise": episode_means(before)}
    return pl.DataFrame({"episode": grid.chunk.rows.episode, **means})


class _LineSums:
    """Accumulates weighted sums of values for each line, point and bundle of units."""

    def __init__(self, n_lines: int, first: int, end: int) -> None:
        self._first, self._end, self._width = first, end, ceil(end / MAX_POINTS)
        self._steps = np.arange(first // self._width * self._width, end, self._width)
        self._totals, self._weights = np.zeros((2, n_lines, len(self._steps), MAX_BUNDLES))

    def add(self, grid: _StepGrid, values: Array, weights: Array | float) -> None:
        is_drawn = (grid.offsets >= self._first) & (grid.offsets < self._end)
        points = (grid.offsets[is_drawn] - self._steps[0]) // self._width
        line, bundle = (
            grid.columns[name].to_numpy().astype(np.intp) for name in ("line", "bundle")
        )
        places = ((line * len(self._steps) + points[:, None]) * MAX_BUNDLES + bundle).ravel()
        drawn = values[is_drawn]
        is_known = ~np.isnan(drawn)
        with np.errstate(over="ignore", invalid="ignore"):
            np.add.at(self._totals.ravel(), places, np.where(is_known, drawn * weights, 0).ravel())
        np.add.at(self._weights.ravel(), places, np.where(is_known, weights, 0.0).ravel())

    def pooled_means(self) -> pl.DataFrame:
        """Return each `step` with its `mean` over all the lines."""
        with np.errstate(invalid="ignore"):
            means = self._totals.sum(axis=(0, 2)) / self._weights.sum(axis=(0, 2))
        return pl.DataFrame({"step": self._steps, "mean": means})

    def means(self, keys: pl.DataFrame) -> pl.DataFrame:
        """Return each line's row of `keys` with each `step`, its `mean` and a 95% interval.

        The mean is null at a step that over half of the line's episodes lack, because the change in
        episodes would bend the line.
        """
        parts = [keys.clear().hstack(pl.DataFrame(schema={"step": pl.Int64, **FIGURES}))]
        for line, (totals, weights) in enumerate(zip(self._totals, self._weights, strict=True)):
            at_step, bundles = weights.sum(axis=1), np.flatnonzero(weights.any(axis=0))
            points = np.flatnonzero(at_step)
            if not len(points):
                continue
            sums = np.stack([totals, weights], axis=1)[points][:, :, bundles]
            figures = np.array(_figures(list(sums)))
            figures[at_step[points] < at_step.max() / 2] = np.nan
            own = pl.DataFrame(
                {"step": self._steps[points], **dict(zip(FIGURES, figures.T, strict=True))}
            )
            parts.append(keys[[line] * len(points)].hstack(own))
        return pl.concat(parts).fill_nan(None)


def _figures(sums: list[Array]) -> list[tuple[float, float, float]]:
    """Return a mean and its interval for each array of two rows: the units' totals and weights."""
    estimates = [Estimate(np.divide, own.astype(np.float64)) for own in sums]
    intervals = studentised_intervals(estimates, seed=0)
    return [(one.value, *ends) for one, ends in zip(estimates, intervals, strict=True)]


def _typical(episodes: pl.DataFrame, steps: pl.Expr) -> int:
    """Return the largest of the groups' medians of `steps`."""
    medians = episodes.group_by("group").agg(steps=steps.median())
    return max(ceil(max(medians["steps"])), 1)


def _bundled(episodes: pl.DataFrame) -> pl.DataFrame:
    """Assign each unit to one of its group's bundles, which the bootstrap resamples."""
    number = col("unit").rank("dense").over("group").cast(pl.Int64) - 1
    return episodes.with_columns(bundle=number % MAX_BUNDLES)
