"""The numbers in a suite's picture. SQL adds up the cells, so that only small tables come back."""

from dataclasses import dataclass
from math import ceil

import numpy as np
import polars as pl
from polars import col

from dotime.scoring.unit_sums import DRAWS, interval
from dotime.suite.benchmark_suite import BenchmarkSuite

PART_SIZE = 5000  # episodes that one query reads, which bounds its memory
MAX_GROUPS = 80
MAX_POINTS = 100  # of a line; a longer one averages neighbouring steps
MAX_BUNDLES = 200  # more units than this are resampled in bundles of whole units
MIN_UNITS = 5  # resampling fewer gives an interval that is far too narrow
MIN_RESPONSE = 20  # steps that are followed after even the shortest intervention
SHOWN_HISTORY = 10  # steps before the onset, in a picture of values

_GAPS = ", ".join(
    f"abs(max(value) FILTER (regime = 'int' AND step = onset_step - {lag})"
    f" - max(value) FILTER (regime = 'obs' AND step = onset_step - {lag}))"
    for lag in range(1, 6)
)
# The floor keeps a flat history, or a run that explodes later, from outweighing all the others.
# Values past 1e150 have no variance in floating point.
_SCALES = f"""
    WITH measured AS (
        SELECT
            episode, var,
            greatest(
                stddev_pop(small) FILTER (regime = 'obs' AND step < onset_step),
                stddev_pop(small) / 10
            ) AS spread,
            list_avg([{_GAPS}]) AS gap
        FROM (SELECT *, if(abs(value) < 1e150, value, NULL) AS small FROM observations)
        JOIN outcomes USING (episode, var)
        GROUP BY ALL
        HAVING count(small) = count(value)
            AND bool_or(regime = 'obs' AND value IS NOT NULL)
            AND bool_or(regime = 'int' AND value IS NOT NULL)
    )
    SELECT
        episode, var, if(spread > 0, spread, 1) AS scale, gap / scale AS noise,
        1 / count(*) OVER (PARTITION BY episode) AS weight
    FROM measured
"""


@dataclass(frozen=True)
class Outcomes:
    """The variables whose effects are drawn."""

    scales: pl.DataFrame  # episode, var, scale, noise, and the variable's weight in its episode
    are_queried: bool


def grouped_episodes(suite: BenchmarkSuite) -> tuple[pl.DataFrame, str | None]:
    """The episodes that did not diverge, each with its `group`, and the column that gave that."""
    episodes = suite.query("""
        SELECT episode, structure, variant, unit, length, onset_step, last_step, shared_noise
        FROM episodes WHERE NOT diverged ORDER BY episode
    """)
    known = [key for key in ("structure", "variant") if episodes[key].count()]
    key = next((key for key in known if episodes[key].n_unique() > 1), known[0] if known else None)
    labels = episodes[key].fill_null(f"no {key}") if key else pl.Series(["all"] * len(episodes))
    counts = labels.alias("group").value_counts().sort("count", "group", descending=[True, False])
    if len(counts) > MAX_GROUPS:
        largest = labels.is_in(counts["group"][: MAX_GROUPS - 1].implode())
        labels = labels.set(~largest, f"{len(counts) - MAX_GROUPS + 1:,} others")
    return episodes.with_columns(group=labels), key


def find_outcomes(suite: BenchmarkSuite) -> Outcomes:
    """The observed, untreated variables that are queried, or all of them if none is."""
    candidates = suite.query("""
        SELECT episode, var, onset_step, asked.var IS NOT NULL AS is_asked
        FROM variables JOIN episodes USING (episode) LEFT JOIN (
            SELECT DISTINCT episode, var FROM queries JOIN episodes USING (episode)
            WHERE step >= onset_step AND queries.effect IS NOT NULL
        ) AS asked USING (episode, var)
        WHERE role = 'observed' AND NOT diverged AND onset_step IS NOT NULL
    """)
    are_queried = candidates["is_asked"].any()
    outcomes = candidates.filter("is_asked") if are_queried else candidates
    return Outcomes(_in_parts(suite, _SCALES, outcomes=outcomes), are_queried)


def effect_sizes(suite: BenchmarkSuite, episodes: pl.DataFrame, outcomes: Outcomes) -> pl.DataFrame:
    """The episodes with an effect: its mean `size`, the `noise` before it, and `last_asked`."""
    sizes = _in_parts(
        suite,
        f"""
        SELECT episode, avg(abs(effect) / scale) AS size, avg(noise) AS noise,
            max(step) AS last_asked
        FROM {"queries" if outcomes.are_queried else "effects"}
        JOIN scales USING (episode, var) JOIN kept USING (episode)
        WHERE step >= onset_step AND effect IS NOT NULL GROUP BY ALL
        """,
        scales=outcomes.scales,
        kept=episodes,
    )
    return episodes.join(sizes, on="episode", maintain_order="left")


def group_means(episodes: pl.DataFrame) -> pl.DataFrame:
    """A row a group, largest effect first: `mean`, `low`, `high`, `noise` and `n`."""
    sums = (
        _bundled(episodes)
        .group_by("group", "bundle")
        .agg(total=col("size").sum(), weight=pl.len(), step=pl.lit(0))
    )
    others = episodes.group_by("group").agg(col("noise").mean(), n=pl.len())
    means = _means(sums, "group").join(others, on="group")
    return means.sort("mean", "group", descending=[True, False])


def responses(
    suite: BenchmarkSuite, episodes: pl.DataFrame, outcomes: Outcomes
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Each group's mean size at each step since the onset, and the share being treated then.

    The second frame also says whether all the effects of that step are `exact`.
    """
    # A long, flat tail would squeeze the response to a short intervention out of sight.
    followed = (3 * (col("last_step") - col("onset_step") + 1)).clip(MIN_RESPONSE)
    followed = pl.max_horizontal(followed, col("last_asked") - col("onset_step") + 1)
    end = _typical(episodes, pl.min_horizontal(followed, col("length") - col("onset_step")))
    cells = outcomes.scales.join(_bundled(episodes), on="episode")
    sums = _in_parts(
        suite,
        """
        SELECT
            "group", bundle, steps_since_onset // $width * $width AS step,
            sum(weight * abs(effect) / scale) AS total, sum(weight) AS weight,
            sum(weight * in_window::INT) AS treated, bool_and(exact IS NOT false) AS exact
        FROM effects JOIN cells USING (episode, var)
        WHERE effect IS NOT NULL AND steps_since_onset < $end GROUP BY 1, 2, 3
        """,
        {"end": end, "width": ceil(end / MAX_POINTS)},
        cells=cells.select("episode", "var", "scale", "weight", "group", "bundle"),
    )
    means = _means(sums, "group")
    window = sums.group_by("step").agg(
        col("treated").sum() / col("weight").sum(), col("exact").all()
    )
    return means, window.join(means.drop_nulls("mean"), on="step", how="semi").sort("step")


def mean_values(
    suite: BenchmarkSuite, episodes: pl.DataFrame, n_variables: int
) -> tuple[pl.DataFrame, int]:
    """The first variables' means by `name`, `regime`, group and step; and how many there are.

    Steps count from the onset if every episode has one.
    """
    is_aligned = not episodes["onset_step"].has_nulls()
    episodes = episodes.with_columns(origin=col("onset_step") if is_aligned else 0)
    variables = suite.query("""
        SELECT episode, var, coalesce(name, 'var ' || var) AS name
        FROM variables WHERE role <> 'hidden' ORDER BY var, name
    """)
    names = variables["name"].unique(maintain_order=True)
    cells = variables.filter(col("name").is_in(names[:n_variables].implode()))
    cells = cells.join(_bundled(episodes), on="episode")
    end = _typical(episodes, col("length") - col("origin"))
    sums = _in_parts(
        suite,
        """
        SELECT
            name, regime, "group", bundle,
            floor((step - origin) / $width)::BIGINT * $width AS step,
            sum(value) AS total, count(value) AS weight
        FROM observations JOIN cells USING (episode, var)
        WHERE value IS NOT NULL AND step - origin BETWEEN $start AND $end - 1
        GROUP BY 1, 2, 3, 4, 5
        """,
        {"start": -SHOWN_HISTORY, "end": end, "width": ceil(end / MAX_POINTS)},
        cells=cells.select("episode", "var", "name", "origin", "group", "bundle"),
    )
    means = _means(sums, "name", "regime", "group")
    return names.to_frame().join(means, on="name", maintain_order="left_right"), len(names)


def _in_parts(
    suite: BenchmarkSuite, sql: str, params: dict[str, int] | None = None, **tables: pl.DataFrame
) -> pl.DataFrame:
    """The rows that each part of the suite gives. Every table has an `episode` column."""
    ids, results = sorted(suite.ids), []
    for start in range(0, len(ids), PART_SIZE):
        bounds = ids[start], ids[min(start + PART_SIZE, len(ids)) - 1]
        own = {name: t.filter(col("episode").is_between(*bounds)) for name, t in tables.items()}
        part = suite.where("episode BETWEEN ? AND ?", bounds)
        results.append(part.query(sql, params, tables=own))
    return pl.concat(results)


def _typical(episodes: pl.DataFrame, steps: pl.Expr) -> int:
    """The longest of the groups' median lengths."""
    medians = episodes.group_by("group").agg(steps=steps.median())
    return max(ceil(max(medians["steps"])), 1)


def _bundled(episodes: pl.DataFrame) -> pl.DataFrame:
    number = col("unit").rank("dense").over("group").cast(pl.Int64) - 1
    return episodes.with_columns(bundle=number % MAX_BUNDLES)


def _means(sums: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """From each bundle's `total` and `weight`, the `mean` at each step and its 95% interval.

    A step has none if it lacks over half of its line's episodes, which would bend the line.
    """
    figures = dict.fromkeys(("mean", "low", "high"), pl.Float64)
    lines = [pl.DataFrame(schema={**sums.select(*keys, "step").schema, **figures})]
    for _, own in sums.sort(*keys).group_by(*keys, maintain_order=True):
        steps, column = np.unique(own["step"].to_numpy(), return_inverse=True)
        bundles, row = np.unique(own["bundle"].to_numpy(), return_inverse=True)
        totals, weights = np.zeros((2, n := len(bundles), len(steps)))
        np.add.at(totals, (row, column), own["total"].to_numpy())
        np.add.at(weights, (row, column), own["weight"].to_numpy())
        counts = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), DRAWS).astype(float)
        with np.errstate(all="ignore"):
            means, draws = totals.sum(0) / weights.sum(0), (counts @ totals) / (counts @ weights)
        bounds = np.array([interval(at_step) for at_step in draws.T])
        bounds[(weights > 0).sum(0) < MIN_UNITS] = np.nan
        values = np.column_stack([means, bounds])
        values[weights.sum(0) < weights.sum(0).max() / 2] = np.nan
        line = pl.DataFrame({"step": steps, **dict(zip(figures, values.T, strict=True))})
        lines.append(own.select(keys)[:1].join(line, how="cross", maintain_order="right"))
    return pl.concat(lines).fill_nan(None)
