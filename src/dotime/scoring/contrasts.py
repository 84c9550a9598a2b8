"""This module finds contrasts, and computes the terms of `effect_skill` from them.

A contrast is a set of predictions for one variable and step, from one history, under different
interventions. Within a contrast, a model's inputs differ only in the intervention. So the
differences between its predictions are its predicted effects, however well it forecasts.
"""

import numpy as np
import polars as pl
import pyarrow as pa
from polars import col

from dotime.core.numbers import scrambled
from dotime.core.ragged import Array
from dotime.scoring.scales import on_scale

# A true difference below this many scales is rounding error, and counts as no effect.
NO_EFFECT = 1e-6
# True for a query that may be in a contrast. The published protocol scores some that may not.
SHOWS_EFFECT = col("scored") & ~col("self_query") & ~col("diverged")
# True for a query that can be compared with its arm without the intervention.
HAS_UNTREATED_ARM = (
    SHOWS_EFFECT
    & col("y_obs").is_not_null()
    & col("onset_step").is_not_null()
    & col("shared_noise").fill_null(True)
)


def may_be_another_individual(episodes: pl.DataFrame) -> pl.Series:
    """Flag episodes that may be a different individual from those with their unit and history.

    If other units have the same history too (say, one with no events), sharing it proves little. If
    the unit also has several histories or repeats a plan, it may be a hospital whose patients got
    doses chosen for them. `episodes` must have their `input_digests`.
    """
    is_common = episodes.select(col("unit").n_unique().over("history_digest") > 1).to_series()
    if not is_common.any():
        return is_common
    has_several_histories = col("history_digest").n_unique().over("unit", "onset_step") > 1
    is_repeated = pl.struct("unit", "history_digest", "plan_digest").is_duplicated()
    may_be_a_group = has_several_histories | is_repeated.any().over("unit")
    return is_common & episodes.select(may_be_a_group).to_series()


def contrasts_of_plans(
    queries: pl.DataFrame, episodes: pl.DataFrame, positions: pl.Series
) -> pl.Series:
    """Return each query's contrast with other plans, as the row of its first query, or null.

    `episodes` must have their `input_digests`, and `positions` has each query's row in `episodes`.
    If plans were run several times from one history, their first runs form one contrast, their
    second runs another, and so on.
    """
    if not episodes["history_digest"].max():
        return pl.repeat(None, len(queries), dtype=pl.Int64, eager=True)
    is_plan = col("planned").fill_null(~may_be_another_individual(episodes))
    starts = episodes.select(
        "diverged",
        "plan_digest",
        history=pl.when(col("history_digest") != 0, is_plan).then(
            pl.struct("unit", "structure", "history_digest").hash()
        ),
    )
    rows = queries.select("var", "step", "time", "scored", "self_query").hstack(starts[positions])
    found = (
        rows.lazy()
        .with_row_index("row")
        .filter(SHOWS_EFFECT, col("history").is_not_null())
        .select("row", "plan_digest", cell=pl.struct("history", "var", "step", "time").hash())
        .collect()
    )
    members, plans, cells = (column.to_numpy() for column in found)
    groups = numbered(cells + _repeats(cells + scrambled(plans)))
    firsts = np.full(len(members), len(queries))
    np.minimum.at(firsts, groups, members.astype(np.int64))
    contrasts = np.full(len(queries), -1)
    contrasts[members] = np.where(np.bincount(groups)[groups] > 1, firsts[groups], -1)
    return pl.Series(pa.array(contrasts, mask=contrasts < 0))


def numbered(keys: Array) -> Array:
    """Number the distinct keys from 0, and return each key's number."""
    numbers: Array = pa.array(keys).dictionary_encode().indices.to_numpy()
    return numbers


def _repeats(keys: Array) -> Array:
    """Return, for each key, how many times it occurred earlier in the array."""
    ordered, repeats = np.sort(keys), np.zeros(len(keys), np.uint64)
    if (ordered[1:] != ordered[:-1]).all():  # the usual case, which is quick to see
        return repeats
    groups = numbered(keys)
    repeated = np.flatnonzero(np.bincount(groups)[groups] > 1)
    in_order = repeated[groups[repeated].argsort(kind="stable")]
    repeats[in_order] = np.arange(len(in_order)) - groups[in_order].searchsorted(groups[in_order])
    return repeats


def effect_terms(queries: pl.DataFrame) -> tuple[Array, Array]:
    """Return each query's share of sum((p - c)^2) and sum(c^2), the two sums of `effect_skill`.

    Here c is the true value and p the prediction, each scaled and centred within its contrast. Both
    terms are NaN for a query in no contrast. The untreated arm counts as one more member of a
    contrast, and its value is the mean over the queries for which `has_untreated_arm` is true.
    Those queries share its terms equally.
    """
    is_member = queries["contrast"].is_not_null()
    rows = queries if is_member.all() else queries.filter(is_member)
    contrasts = rows["contrast"].to_numpy()
    true, predicted = on_scale(rows, "y_true"), _answers(rows, "prediction", "failed")
    with_arm = np.flatnonzero(rows["has_untreated_arm"].to_numpy())
    if len(with_arm):
        owners, arms = np.unique(contrasts[with_arm], return_inverse=True)
        true_arms = _means(arms, on_scale(rows, "y_obs")[with_arm])
        predicted_arms = _means(arms, _answers(rows, "obs_prediction", "obs_failed")[with_arm])
        contrasts = np.append(contrasts, owners)
        true, predicted = np.append(true, true_arms), np.append(predicted, predicted_arms)

    c = true - _means(contrasts, true)[contrasts]
    c[abs(c) < NO_EFFECT] = 0
    p = predicted - _means(contrasts, predicted)[contrasts]
    p[np.isnan(predicted)] = 0  # a failure predicts no effect
    errors, sizes = np.full((2, len(queries)), np.nan)
    for found, terms in ((errors, (p - c) ** 2), (sizes, c**2)):
        of_queries, of_arms = np.split(terms, [len(rows)])
        if len(with_arm):
            of_queries[with_arm] += (of_arms / np.bincount(arms))[arms]
        found[is_member.to_numpy()] = of_queries
    return errors, sizes


def _answers(rows: pl.DataFrame, column: str, failed: str) -> Array:
    """Return the model's answers on their scales, with NaN where it failed."""
    return np.where(rows[failed].fill_null(False).to_numpy(), np.nan, on_scale(rows, column))


def _means(groups: Array, values: Array) -> Array:
    """Return the mean of each group's values, ignoring NaN. An empty group gets NaN."""
    origins = np.full(groups.max(initial=0) + 1, np.nan)
    is_known = ~np.isnan(values)
    if not is_known.all():
        groups, values = groups[is_known], values[is_known]
    # Subtract one member first, so that the mean of equal values is exactly that value.
    origins[groups] = values
    totals = np.bincount(groups, values - origins[groups], len(origins))
    return np.asarray(origins + totals / np.bincount(groups, minlength=len(origins)).clip(min=1))
