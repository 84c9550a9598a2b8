"""The column `dose` of results: one number for the intervention that each query is under."""

import polars as pl
from polars import col


def doses(queries: pl.DataFrame, index: pl.LazyFrame) -> pl.Series:
    """The intervention's value, or its mean over the driven steps up to the query if it varies.

    It is null before the onset, and where several variables get values of their own.
    """
    is_treated = col("onset_step").is_not_null()
    is_constant = col("levels").list.len() == 1
    constant = index.filter(is_treated, is_constant).select(
        "episode", step="onset_step", dose=col("levels").list.first()
    )
    every_step = pl.int_ranges("onset_step", col("last_step") + 1)
    varying = (
        index.filter(is_treated, ~is_constant, col("treated").list.len() == 1)
        .select("episode", step=pl.coalesce("driven_steps", every_step), dose="levels")
        .filter(col("step").list.len() == col("dose").list.len())
        .explode("step", "dose")
        .filter(col("dose").is_finite())
        .with_columns((col("dose").cum_sum() / col("dose").cum_count()).over("episode"))
    )
    so_far = pl.concat([constant, varying]).sort("episode", "step").collect()
    if so_far.is_empty():
        return pl.repeat(None, len(queries), dtype=pl.Float64, eager=True).alias("dose")
    # Each query takes the last row of its episode that is not after it.
    key = col("episode") * (1 << 32) + col("step")
    keys, asked = (table.select(key).to_series() for table in (so_far, queries))
    last = (keys.search_sorted(asked, side="right").cast(pl.Int64) - 1).clip(0)
    is_own = (so_far["episode"].gather(last) == queries["episode"]) & (keys.gather(last) <= asked)
    return pl.select(dose=pl.when(is_own).then(so_far["dose"].gather(last))).to_series()
