"""Contrasts: the predictions for one cell, from one history, under different interventions.

A model's inputs differ within a contrast only in the intervention. So the differences between its
predictions are the effects that it predicts, whatever it makes of the history.
"""

import numpy as np
import polars as pl
import pyarrow as pa
from polars import col

from dotime.core.numbers import scrambled
from dotime.core.ragged import Array
from dotime.scoring.scales import on_scale

# A true difference under this many scales is rounding noise, and counts as no effect.
NO_EFFECT = 1e-6
# Of a query that a contrast may hold. The published protocol also scores those that it may not.
SHOWS_EFFECT = col("scored") & ~col("self_query") & ~col("diverged")
# Of a query whose arm without the intervention can be set against it.
HAS_UNTREATED_ARM = (
    SHOWS_EFFECT
    & col("y_obs").is_not_null()
    & col("onset_step").is_not_null()
    & col("shared_noise").fill_null(True)
)
# Of an episode with its `input_digests`. A history that other units have too, such as one without
# events, does not show that two episodes are one individual. They may be a hospital's patients,
# whose doses were chosen for them, if their unit also has several histories or repeats a plan.
MAY_BE_A_STRANGER = (col("unit").n_unique().over("history_digest") > 1) & (
    (col("history_digest").n_unique().over("unit", "onset_step") > 1)
    | pl.struct("unit", "history_digest", "plan_digest").is_duplicated().any().over("unit")
)


def contrasts_of_plans(
    queries: pl.DataFrame, episodes: pl.DataFrame, positions: pl.Series
) -> pl.Series:
    """For each query, the first row of the contrast that it makes with other plans, or null.

    `episodes` have their `input_digests`, and `positions` has each query's row among them. If a
    plan was run several times from one history, its first run goes with the first runs of the
    other plans, and so on.
    """
    if not episodes["history_digest"].max():
        return pl.repeat(None, len(queries), dtype=pl.Int64, eager=True)
    is_plan = col("planned").fill_null(~MAY_BE_A_STRANGER)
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
    """A number from 0 for each key, which is the same for equal keys."""
    numbers: Array = pa.array(keys).dictionary_encode().indices.to_numpy()
    return numbers


def _repeats(keys: Array) -> Array:
    """For each key, how often it occurred before."""
    groups, repeats = numbered(keys), np.zeros(len(keys), np.uint64)
    repeated = np.flatnonzero(np.bincount(groups)[groups] > 1)
    in_order = repeated[groups[repeated].argsort(kind="stable")]
    repeats[in_order] = np.arange(len(in_order)) - groups[in_order].searchsorted(groups[in_order])
    return repeats


def _centred(
    contrasts: Array, values: Array, untreated: Array, is_known: Array, has_untreated: Array
) -> tuple[Array, Array]:
    """Subtract each contrast's mean from its values, and from that of its untreated arm.

    There is an entry for each query, and `contrasts` numbers them from 0. The untreated arm is one
    member of a contrast, with the mean of its queries' values. A member that is not known gets 0.
    """
    # Measured from one of its members, the values of a contrast that are all equal are exactly 0.
    origins = np.zeros(contrasts.max(initial=0) + 1)
    origins[contrasts[has_untreated]] = untreated[has_untreated]
    origins[contrasts[is_known]] = values[is_known]

    def total(terms: Array) -> Array:
        return np.bincount(contrasts, terms, len(origins))

    values = np.where(is_known, values - origins[contrasts], 0)
    n_untreated = total(has_untreated)
    untreated = total(np.where(has_untreated, untreated - origins[contrasts], 0))
    untreated = untreated / n_untreated.clip(min=1)
    means = (total(values) + untreated) / (total(is_known) + (n_untreated > 0)).clip(min=1)
    untreated = np.where(n_untreated > 0, untreated - means, 0)
    return np.where(is_known, values - means[contrasts], 0), untreated[contrasts]


def effect_terms(queries: pl.DataFrame) -> tuple[Array, Array]:
    """Each query's part of sum((p - c)^2) and of sum(c^2), the two sums of `effect_skill`.

    Both are NaN for a query in no contrast. A contrast's queries share the terms of its untreated
    arm equally, and the column `has_untreated_arm` says which of them have one.
    """
    is_member = queries["contrast"].is_not_null()
    rows = queries if is_member.all() else queries.filter(is_member)
    contrasts, has_arm = rows["contrast"].to_numpy(), rows["has_untreated_arm"].to_numpy()
    is_answered, is_arm_answered = ~rows["failed"].fill_null(False).to_numpy(), has_arm
    y_obs = obs_prediction = np.zeros(len(rows))
    if has_arm.any():
        is_arm_answered = has_arm & ~rows["obs_failed"].to_numpy()
        y_obs, obs_prediction = on_scale(rows, "y_obs"), on_scale(rows, "obs_prediction")
    every = np.ones(len(rows), bool)
    true = _centred(contrasts, on_scale(rows, "y_true"), y_obs, every, has_arm)
    predicted = _centred(
        contrasts, on_scale(rows, "prediction"), obs_prediction, is_answered, is_arm_answered
    )
    weights = 1, has_arm / np.bincount(contrasts, has_arm).clip(min=1)[contrasts]
    terms = np.zeros((2, len(rows)))
    for weight, c, p in zip(weights, true, predicted, strict=True):
        c[abs(c) < NO_EFFECT] = 0
        terms[0] += weight * (p - c) ** 2
        terms[1] += weight * c**2
    errors, sizes = np.full((2, len(queries)), np.nan)
    errors[is_member.to_numpy()], sizes[is_member.to_numpy()] = terms
    return errors, sizes
