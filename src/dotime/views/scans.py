"""The views as Polars LazyFrames. Each mirrors its file in sql/, and a test holds them equal."""

from collections.abc import Callable
from itertools import groupby

import polars as pl
from polars import col

from dotime.errors import unknown
from dotime.views.source import VIEWS, Source

KEYS = ("suite", "episode")
EPISODE_COLUMNS = (
    *("name", "structure", "variant", "unit", "scm_id", "tier", "n_vars", "length"),
    *("onset_step", "last_step", "intervention_type", "treated", "n_queries", "effect"),
    *("diverged", "shared_noise", "self_query", "metadata"),
)
_ARRAYS = {
    "x_obs": pl.List(pl.Float64),
    "x_int": pl.List(pl.Float64),
    "obs_times": pl.List(pl.Float64),
    "obs_mask": pl.List(pl.Boolean),
}


def scan(source: Source, view: str) -> pl.LazyFrame:
    if view not in VIEWS:
        raise unknown("view", view, VIEWS)
    source = Source(source.label, source.stored.current(), source.episodes)
    if view == "suites":
        text = pl.String()
        types = {"license": text, "doi": text, "caveats": pl.List(text)}
        return pl.LazyFrame([source.describe()], schema_overrides=types)
    if view in FROM_INDEX:
        return FROM_INDEX[view](scan_index(source))
    return pl.concat(FROM_RUNS[view](runs, source) for runs in _scan_runs(source))


def scan_index(source: Source) -> pl.LazyFrame:
    index = pl.scan_parquet(source.stored.index, glob=False, hive_partitioning=False)
    index = index.filter(col("episode").is_between(*source.bounds))
    if source.has_gaps:
        index = index.filter(col("episode").is_in(pl.Series(source.episodes).implode()))
    return index.with_columns(suite=pl.lit(source.label))


def _scan_runs(source: Source) -> list[pl.LazyFrame]:
    """The episodes with their arrays, which are still lists here: a scan for each run of shards."""
    stored, index = source.stored, scan_index(source)
    absent = {name: pl.lit(None, kind) for name, kind in _ARRAYS.items()}
    present = list(_ARRAYS) if stored.extended else ["x_obs", "x_int"]

    def unchanged(rows: pl.DataFrame) -> pl.DataFrame:
        stored.current()  # a LazyFrame can outlive its files, and must not meet other shards
        return rows

    index = index.map_batches(
        unchanged, predicate_pushdown=True, projection_pushdown=True, validate_output_schema=False
    )
    runs = []
    for shards in _neighbours(source.shards):
        rows = pl.scan_parquet(
            [stored.shards[shard] for shard in shards],
            glob=False,
            hive_partitioning=False,
            schema={name: _ARRAYS[name] for name in present},
            extra_columns="ignore",
            row_index_name="position",
            row_index_offset=stored.starts[shards[0]],
        ).select(col("position").cast(pl.Int64).alias("episode"), *present)
        # Hashing the index lets the trajectories stream past, and skips shards with no match.
        runs.append(index.join(rows, on="episode", build_side="force_left"))
    return runs or [index.with_columns(**absent)]


def _neighbours(numbers: list[int]) -> list[list[int]]:
    """[0, 1, 5] as [[0, 1], [5]]."""
    groups = groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    return [[number for _, number in group] for _, group in groups]


def _at(values: str, position: pl.Expr) -> pl.Expr:
    return col(values).list.get(position, null_on_oob=True)


def _has(values: str, item: str) -> pl.Expr:
    return col(values).list.contains(col(item)).fill_null(False)


def _cells(runs: pl.LazyFrame, source: Source, first_step: pl.Expr, *arms: str) -> pl.LazyFrame:
    """A row for each cell from `first_step` on, with a column of clean values for each arm."""
    n_vars = col("n_vars")
    runs = runs.with_columns(cell=pl.int_ranges(first_step * n_vars, col("length") * n_vars))
    lists = {arm: col(f"x_{arm}").list.slice(first_step * n_vars) for arm in arms}
    lists |= {"var": col("cell") % n_vars, "step": col("cell") // n_vars}
    if "obs" in arms and source.stored.repaired:
        stored_var = col("obs_columns").fill_null(pl.int_ranges(n_vars)).list.gather(lists["var"])
        lists["obs"] = col("x_obs").list.gather(lists["step"] * n_vars + stored_var)
    # Everything that comes from a list is gathered here: an exploded row would copy that list.
    if source.stored.extended:
        times = col("obs_times").fill_null(pl.int_ranges("length"))
        lists["time"] = times.list.gather(lists["step"])
        mask = col("obs_mask").fill_null(pl.lit(True).repeat_by(col("length") * n_vars))
        lists["observed"] = mask.list.slice(first_step * n_vars)
    cells = runs.with_columns(**lists).explode(list(lists))
    if not source.stored.extended:
        cells = cells.with_columns(time=col("step").cast(pl.Float64), observed=True)
    real = {arm: col(arm).is_finite() & ~_has(f"{arm}_blank", "var") for arm in arms}
    if "obs" in arms:
        real["obs"] &= col("observed")
    return cells.with_columns(pl.when(real[arm]).then(arm).alias(arm) for arm in arms)


def _observations(runs: pl.LazyFrame, source: Source) -> pl.LazyFrame:
    phase = (
        pl.when(col("step") >= col("onset_step"))
        .then(pl.lit("forecast"))
        .when(col("step") < col("initial_steps"))
        .then(pl.lit("initial"))
        .otherwise(pl.lit("train"))
    )
    return pl.concat(
        _cells(runs, source, pl.lit(0), arm).select(
            *KEYS,
            "time",
            "var",
            col(arm).alias("value"),
            pl.lit(arm).alias("regime"),
            "step",
            phase=phase,
        )
        for arm in ("obs", "int")
    )


def _effects(runs: pl.LazyFrame, source: Source) -> pl.LazyFrame:
    runs = runs.filter(col("onset_step").is_not_null())
    effect = col("int") - col("obs")
    return _cells(runs, source, col("onset_step"), "obs", "int").select(
        *KEYS,
        *("var", "step", "time", "obs", "int"),
        effect=pl.when(~col("diverged") & effect.is_finite()).then(effect),
        steps_since_onset=col("step") - col("onset_step"),
        steps_since_end=col("step") - col("last_step"),
        in_window=pl.coalesce(
            col("driven_steps").list.contains(col("step")), col("step") <= col("last_step")
        ),
        exact="exact",
    )


def _episodes(index: pl.LazyFrame) -> pl.LazyFrame:
    return index.select(*KEYS, *EPISODE_COLUMNS)


def queries(index: pl.LazyFrame) -> pl.LazyFrame:
    lists = {
        "query": pl.int_ranges("n_queries"),
        "var": col("query_var"),
        "step": col("query_step"),
        "time": col("query_time"),
        "y_true": col("y_true"),
        "y_obs": col("y_obs"),
        "effect": col("query_effect"),
    }
    return (
        index.select(*KEYS, "treated", **lists)
        .explode(list(lists))
        .select(*KEYS, *lists, self_query=_has("treated", "var"))
    )


def _interventions(index: pl.LazyFrame) -> pl.LazyFrame:
    steps = col("driven_steps").fill_null(pl.int_ranges("onset_step", col("last_step") + 1))
    n_treated = col("treated").list.len().cast(pl.Int64)
    position, n_cells = col("cell") // n_treated, col("cell").list.len()
    return (
        index.filter(col("onset_step").is_not_null(), n_treated > 0)
        .with_columns(steps=steps, cell=pl.int_ranges(steps.list.len() * n_treated))
        .select(
            *KEYS,
            var=col("treated").list.gather(col("cell") % n_treated),
            step=col("steps").list.gather(position),
            time=col("driven_times").fill_null(col("steps")).list.gather(position),
            type="intervention_type",
            value=col("levels").list.gather(col("cell") * col("levels").list.len() // n_cells),
        )
        .explode("var", "step", "time", "value")
    )


def _variables(index: pl.LazyFrame) -> pl.LazyFrame:
    role = (
        pl.when(_has("treated", "var"))
        .then(pl.lit("treatment"))
        .when(_has("hidden", "var"))
        .then(pl.lit("hidden"))
        .when(_has("drivers", "var"))
        .then(pl.lit("driver"))
        .otherwise(pl.lit("observed"))
    )
    return (
        index.with_columns(col("query_var").list.unique(), var=pl.int_ranges("n_vars"))
        .explode("var")
        .select(
            *KEYS,
            "var",
            name=_at("node_names", col("var")),
            role=role,
            is_queried=_has("query_var", "var"),
        )
    )


def _edges(index: pl.LazyFrame) -> pl.LazyFrame:
    src, dst, lag = (col("edges").list.get(part) for part in range(3))
    return index.explode("edges", keep_nulls=False).select(
        *KEYS,
        src=pl.when(src < col("n_vars")).then(src),
        dst=pl.when(dst < col("n_vars")).then(dst),
        src_name=_at("node_names", src),
        dst_name=_at("node_names", dst),
        lag=lag,
    )


FROM_RUNS: dict[str, Callable[[pl.LazyFrame, Source], pl.LazyFrame]] = {
    "observations": _observations,
    "effects": _effects,
}
FROM_INDEX: dict[str, Callable[[pl.LazyFrame], pl.LazyFrame]] = {
    "episodes": _episodes,
    "queries": queries,
    "interventions": _interventions,
    "variables": _variables,
    "edges": _edges,
}
