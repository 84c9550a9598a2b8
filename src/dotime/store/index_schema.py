"""The index: one small row an episode, from which SQL, Polars and the arrays all read."""

import polars as pl
import pyarrow as pa
from polars import col

_int, _text, _flag = pa.int64(), pa.string(), pa.bool_()
_ints, _floats = pa.list_(_int), pa.list_(pa.float64())

# What decoding finds in a row. A placeholder is NaN here, and an absent key is null.
FINDINGS = pa.struct(
    {
        "name": _text,
        "structure": _text,
        "variant": _text,
        "unit": _text,
        "scm_id": _int,
        "tier": _int,
        "n_vars": _int,
        "length": _int,
        "onset_step": _int,
        "last_step": _int,
        "intervention_type": _text,
        "treated": _ints,
        "diverged": _flag,
        "shared_noise": _flag,
        "metadata": _text,
        "query_var": _ints,
        "query_step": _ints,
        "query_time": _floats,
        "y_true": _floats,
        "y_obs": _floats,
        "stored_y_true": _floats,  # placeholders and all, for the published protocol
        "stored_y_obs": _floats,
        "driven_steps": _ints,  # null where the window has no gaps
        "driven_times": _floats,  # null where time is the step
        "levels": _floats,  # one in all, one a step, or one a step and target
        "obs_blank": _ints,  # the variables that are placeholders in each arm; null if none
        "int_blank": _ints,
        "obs_columns": _ints,  # the repair: where x_obs keeps each variable
        "hidden": _ints,
        "drivers": _ints,
        "node_names": pa.list_(_text),  # the columns, then the latent nodes
        "edges": pa.list_(_ints),
        "initial_steps": _int,
        "measurement_noise": _flag,
        "is_scenario": _flag,
    }
)


def complete(findings: list[pa.StructArray], shard: int, first_episode: int) -> pl.DataFrame:
    """One shard's index: its findings with their keys, their defaults and the effects."""

    def finite(values: pl.Expr) -> pl.Expr:
        return pl.when(values.is_finite()).then(values)

    def finite_each(lists: pl.Expr) -> pl.Expr:
        return lists.list.eval(finite(pl.element()))

    position = pl.int_range(pl.len())
    return (
        pl.LazyFrame(
            pa.Table.from_struct_array(pa.chunked_array(findings or [pa.array([], FINDINGS)]))
        )
        .select(
            pl.lit(shard, pl.Int64).alias("shard"),
            position.alias("shard_row"),
            (position + first_episode).alias("episode"),
            pl.all(),
        )
        .with_columns(
            finite_each(col("levels")),
            col("unit").fill_null(col("episode").cast(pl.String)),
            col("query_time").fill_null(col("query_step")),
            col("hidden", "drivers").fill_null([]),
            col("initial_steps").fill_null(0),
            col("is_scenario").fill_null(False),
            y_true=finite_each(pl.coalesce("y_true", "stored_y_true")),
            y_obs=finite_each(pl.coalesce("y_obs", "stored_y_obs")),
            n_queries=col("query_var").list.len().cast(pl.Int64),
            exact=col("shared_noise") & ~col("measurement_noise").fill_null(False),
        )
        .with_columns(
            query_effect=finite_each(
                col("y_true") - col("y_obs") + pl.when(~col("diverged")).then(0)
            ),
            self_query=(col("n_queries") > 0)
            & (col("query_var").list.set_difference("treated").list.len() == 0),
        )
        .with_columns(effect=finite(col("query_effect").list.mean()))
        .collect(engine="in-memory")
    )
