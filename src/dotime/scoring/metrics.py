"""This module defines the metrics, as Polars expressions over the table of results.

A metric gives each query a loss, or null to leave it out. Its score is a function of sums over the
queries, so the score of a unit, a resample or a cell of a breakdown can be found by adding sums.

To add a metric, list it in `metrics_for` and in `_catalogue`. It is then pooled, broken down,
printed and ranked.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import polars as pl
from polars import col

from dotime.core.ragged import Array
from dotime.interfere.stages import STAGE_ERRORS, STAGES, stage_column
from dotime.scoring.columns import rows_for
from dotime.scoring.contrasts import HAS_UNTREATED_ARM, effect_terms
from dotime.scoring.predictions import Levels, quantile_column
from dotime.scoring.results_file import Record
from dotime.scoring.scales import on_scale

DIRECTION_THRESHOLD = 0.1  # in the data's own units, or for `effect_sign` in scales
RELATIVE_LIMITS = (0.01, 100)
DEFAULT_METRICS = ("scaled_mae", "scaled_rmse", "rmse", "relative_rmse")

Numeric = Any  # an array with a number for each unit or resample, or one number


def hidden(name: str) -> str:
    """Return the name of an internal column, which only the built-in metrics read."""
    return f"hidden {name}"


CELL = hidden("cell")  # the number of a query's cell in a breakdown
UNIT = hidden("unit")  # the number of a query's unit
EPISODE_IN_CELL = col(CELL) * (1 << 32) + col("episode")
STARTS_EPISODE = EPISODE_IN_CELL.is_first_distinct()
SHARES_NOISE = col("shared_noise").fill_null(False)


@dataclass(frozen=True, eq=False)
class Arm:
    """The columns that hold one arm's true and predicted values."""

    prefix: str  # starts the names of its metrics
    truth: pl.Expr
    prediction: pl.Expr
    scaled_error: pl.Expr
    failed: pl.Expr

    @property
    def error(self) -> pl.Expr:
        return self.prediction - self.truth


INTERVENED = Arm(
    "", col("y_true"), col("prediction"), col("scaled_error"), col("failed").fill_null(False)
)
OBSERVATIONAL = Arm(
    "obs_", col("y_obs"), col("obs_prediction"), col(hidden("obs error")), col("obs_failed")
)
EITHER_ARM_FAILED = INTERVENED.failed | OBSERVATIONAL.failed


def _mean(total: Numeric, count: Numeric) -> Numeric:
    return total / count


def _root_mean(total: Numeric, count: Numeric) -> Numeric:
    return np.sqrt(total / count)


@dataclass(frozen=True, eq=False)
class Metric:
    """A score. By default it is the mean of `loss` over the queries for which that is not null."""

    name: str
    loss: pl.Expr
    # These are summed along with the loss, and must be null where it is. The default weight is 1.
    weight: pl.Expr | None = None
    more_terms: tuple[pl.Expr, ...] = ()
    value: Callable[..., Numeric] = _mean  # computes the score from the sums of `terms`
    # Computes other figures to report, from sums with a row for each term and a column for each
    # unit.
    figures: Callable[[Array], dict[str, float]] | None = None

    # 1 if lower is better, -1 if higher is, and 0 if the metric cannot rank models unit by unit.
    sign: int = 1
    at_most: float = np.inf
    has_interval: bool = True
    is_scaled: bool = False  # if so, results must share the definition of the scale
    # Whether it uses errors in the data's own units. A few runs dominate those, so its interval is
    # too narrow.
    is_raw: bool = False
    is_of_effects: bool = False  # if so, it is averaged over the suites that have a value
    is_custom: bool = False  # a user wrote its loss
    # The name of the sum of its losses, used to warn when one unit dominates it.
    total: str | None = None
    printed_beside: tuple[str, ...] = DEFAULT_METRICS

    arm: Arm = INTERVENED
    stage: str | None = None  # the Interfere stage, if it scores a trajectory and not queries
    # True where a baseline's prediction replaced the model's.
    failed: pl.Expr = field(default_factory=lambda: INTERVENED.failed)
    clipped: pl.Expr | None = None  # true where the loss was clipped to a limit

    @property
    def terms(self) -> list[pl.Expr]:
        """The expressions to sum. Unless a weight is given, the second counts the losses."""
        weight = self.loss.is_not_null() if self.weight is None else self.weight
        return [self.loss, weight, *self.more_terms]


def metrics_for(queries: pl.DataFrame, episodes: pl.DataFrame, record: Record) -> list[Metric]:
    """Return every metric that these results have, in the order in which they are printed."""
    has_both_arms, shares_noise = "obs_prediction" in queries, episodes["shared_noise"].any()

    def of_arm(arm: Arm) -> list[Metric]:
        scaled = _scaled_errors(arm) if record.scale else []
        relative = _relative_errors(arm) if record.default_metric == "relative_rmse" else []
        return [*scaled, *_raw_errors(arm), _level_direction(arm), *relative]

    metrics = of_arm(INTERVENED)
    if record.scale and not record.factual and queries["contrast"].count():
        metrics += [EFFECT_SKILL, EFFECT_SIGN] if has_both_arms else [EFFECT_SKILL]
    for stage in sorted(STAGES, reverse=True):  # the response first
        if stage_column(stage, "rmse") in episodes:
            metrics += _stage_errors(stage)
    if record.shared_noise or (record.known_pairs_only and shares_noise):
        # With both arms, `effect_sign` is printed instead, since it does not favour a good
        # forecast.
        is_printed = record.is_published_protocol or not (EFFECT_SIGN in metrics or record.factual)
        metrics += _effect_directions(record.known_pairs_only, record.shared_noise, is_printed)
    if record.levels:
        metrics += _quantile_metrics(record.levels)
    if has_both_arms:
        metrics += map(_as_observational, of_arm(OBSERVATIONAL))
        metrics += [EFFECT_RMSE] if shares_noise and not record.factual else []
    return metrics


def hidden_columns(
    queries: pl.DataFrame, episodes: pl.DataFrame, levels: Levels
) -> list[pl.Series]:
    """Return the internal columns that metrics need: more scaled errors, and the effect terms."""
    has_both_arms, place = "obs_prediction" in queries, partial(on_scale, queries)
    columns = {name: place("y_true") - place(name) for name in map(quantile_column, levels)}
    if has_both_arms:
        columns["obs error"] = abs(place("obs_prediction") - place("y_obs"))
    if queries["contrast"].count():
        has_arm = HAS_UNTREATED_ARM if has_both_arms else pl.lit(False)
        rows = rows_for([has_arm], queries, episodes).with_columns(has_untreated_arm=has_arm)
        columns["effect error"], columns["effect size"] = effect_terms(rows)
    return [pl.Series(hidden(name), own, nan_to_null=True) for name, own in columns.items()]


def known_metric(name: str) -> Metric | None:
    """Return the built-in metric with this name, or None."""
    return _catalogue().get(name)


@cache
def _catalogue() -> dict[str, Metric]:
    metrics = [EFFECT_SKILL, EFFECT_SIGN, EFFECT_RMSE, *_quantile_metrics((0.1, 0.5))]
    metrics += _effect_directions(known_pairs_only=True, is_dir_acc=True, is_printed=True)
    for arm in (INTERVENED, OBSERVATIONAL):
        metrics += [*_scaled_errors(arm), *_raw_errors(arm), *_relative_errors(arm)]
        metrics.append(_level_direction(arm))
    for stage in STAGES:
        metrics += _stage_errors(stage)
    return {metric.name: metric for metric in metrics}


def _as_observational(metric: Metric) -> Metric:
    """Adapt a metric to the observational arm, for which only the default metric is printed."""
    label = metric.name.removeprefix(OBSERVATIONAL.prefix)
    return replace(metric, arm=OBSERVATIONAL, failed=OBSERVATIONAL.failed, printed_beside=(label,))


def _scaled_errors(arm: Arm) -> list[Metric]:
    return [
        Metric(
            f"{arm.prefix}scaled_mae",
            arm.scaled_error,
            is_scaled=True,
            total="scaled error",
            printed_beside=("scaled_mae",),
        ),
        # Squared error rewards predicting the mean, such as an event's true risk, and not the
        # median.
        Metric(
            f"{arm.prefix}scaled_rmse",
            arm.scaled_error.pow(2),
            value=_root_mean,
            is_scaled=True,
            total="squared scaled error",
            printed_beside=("scaled_rmse",),
        ),
    ]


def _raw_errors(arm: Arm) -> list[Metric]:
    def nmse(errors: Numeric, count: Numeric, total: Numeric, squares: Numeric) -> Numeric:
        variation = squares - total**2 / count
        return np.where(variation > 1e-12 * squares, errors / variation, np.nan)

    def r2(*sums: Numeric) -> Numeric:
        return 1 - nmse(*sums)

    raw = partial(Metric, is_raw=True, printed_beside=("scaled_mae", "scaled_rmse", "rmse"))
    prefix, squared = arm.prefix, arm.error.pow(2)
    centred = arm.truth - arm.truth.mean().over(CELL)
    normalised = partial(raw, loss=squared, more_terms=(centred, centred.pow(2)), sign=0)
    return [
        raw(f"{prefix}rmse", squared, value=_root_mean, total="squared error"),
        raw(
            f"{prefix}mae",
            arm.error.abs(),
            total="absolute error",
            printed_beside=("scaled_mae", "rmse"),
        ),
        normalised(f"{prefix}nmse", value=nmse, printed_beside=()),
        normalised(f"{prefix}r2", value=r2, at_most=1),
    ]


def _has_right_sign(predicted: pl.Expr, true: pl.Expr, failed: pl.Expr) -> pl.Expr:
    """Compare the signs, or give null if the true value is too small. A failure is a miss."""
    is_right = (predicted.sign() == true.sign()) & ~failed
    return pl.when(true.abs() >= DIRECTION_THRESHOLD).then(is_right)


def _direction_figures(sums: Array, prefix: str, kind: str, is_dir_acc: bool) -> dict[str, float]:
    n_right, count = sums.sum(axis=1)
    accuracy = float(n_right / count)
    figures = {
        f"{prefix}dir_n_valid_{kind}": int(count),
        f"{prefix}dir_acc_se_{kind}": float(np.sqrt(accuracy * (1 - accuracy) / count)),
    }
    return figures | {f"{prefix}dir_acc": accuracy} if is_dir_acc else figures


def _level_direction(arm: Arm) -> Metric:
    """Return the direction accuracy of levels. It is also `dir_acc`, unless that of effects is."""
    return Metric(
        f"{arm.prefix}dir_acc_level",
        _has_right_sign(arm.prediction, arm.truth, arm.failed),
        figures=partial(_direction_figures, prefix=arm.prefix, kind="level", is_dir_acc=True),
        sign=-1,
        at_most=1,
        printed_beside=("scaled_mae", "rmse"),
    )


def _effect_directions(known_pairs_only: bool, is_dir_acc: bool, is_printed: bool) -> list[Metric]:
    """Return the DoTime authors' metric, which compares a prediction with the true `y_obs`.

    Where the arms do not share their noise, the sign of their difference is partly due to noise.
    The second metric is the score of a model that ignores the intervention, which is not 0.5.
    """

    def has_right_sign(prediction: str, failed: pl.Expr) -> pl.Expr:
        is_right = _has_right_sign(col(prediction) - col("y_obs"), col("effect"), failed)
        return pl.when(SHARES_NOISE).then(is_right) if known_pairs_only else is_right

    # It is not printed for sparse outcomes, where any risk between 0 and 1 has every sign right.
    beside = ("scaled_mae", "rmse") if is_printed else ()
    share = partial(Metric, at_most=1, printed_beside=beside)
    return [
        share(
            "dir_acc_effect",
            has_right_sign("prediction", INTERVENED.failed),
            figures=partial(_direction_figures, prefix="", kind="effect", is_dir_acc=is_dir_acc),
            sign=-1,
        ),
        share(
            "dir_acc_effect_of_mean",
            has_right_sign("mean", pl.lit(False)),
            sign=0,
            has_interval=False,
        ),
    ]


def _explained_share(errors: Numeric, sizes: Numeric) -> Numeric:
    return np.where(sizes > 0, 1 - errors / sizes, np.nan)


EFFECT_SKILL = Metric(
    "effect_skill",
    col(hidden("effect error")),
    weight=col(hidden("effect size")),
    value=_explained_share,
    sign=-1,
    is_scaled=True,
    is_of_effects=True,
    total="squared error of the effects",
)
# It is 1 for the right sign, 0 for the wrong one, and a half for predicting no effect.
EFFECT_SIGN = Metric(
    "effect_sign",
    pl.when(HAS_UNTREATED_ARM, col("effect").abs() >= DIRECTION_THRESHOLD * col("scale")).then(
        (1 + col("predicted_effect").sign() * col("effect").sign()) / 2
    ),
    sign=-1,
    at_most=1,
    is_scaled=True,
    is_of_effects=True,
    failed=EITHER_ARM_FAILED,
)
EFFECT_RMSE = Metric(
    "effect_rmse",
    pl.when(SHARES_NOISE).then((col("predicted_effect") - col("effect")).pow(2)),
    value=_root_mean,
    is_raw=True,
    total="squared error of the effect",
    failed=EITHER_ARM_FAILED,
)


def _quantile_metrics(levels: Levels) -> list[Metric]:
    def pinball(shortfalls: list[pl.Expr]) -> pl.Expr:
        losses = [
            pl.max_horizontal(level * shortfall, (level - 1) * shortfall)
            for level, shortfall in zip(levels, shortfalls, strict=True)
        ]
        return pl.mean_horizontal(losses)

    names = list(map(quantile_column, levels))
    metrics = [
        Metric(
            "pinball",
            pinball([col("y_true") - col(name) for name in names]),
            is_raw=True,
            total="quantile loss",
            printed_beside=("rmse",),
        ),
        Metric(
            "scaled_pinball",
            pinball([col(hidden(name)) for name in names]),
            is_scaled=True,
            total="scaled quantile loss",
            printed_beside=("scaled_mae", "scaled_rmse", "relative_rmse"),
        ),
    ]
    # The share of true values inside the widest interval. A failure covers nothing.
    is_covered = col("y_true").is_between(col(names[0]), col(names[-1])) & ~INTERVENED.failed
    coverage = Metric("coverage", is_covered, sign=0, at_most=1)
    return [*metrics, coverage] if len(levels) > 1 else metrics


def _relative_errors(arm: Arm) -> list[Metric]:
    def rmse(prediction: pl.Expr) -> pl.Expr:
        return (prediction - arm.truth).pow(2).mean().over(EPISODE_IN_CELL).sqrt()

    return _ratios_to_hold(arm.prefix, rmse(arm.prediction), rmse(col("hold")))


def _ratios_to_hold(prefix: str, own: pl.Expr, held: pl.Expr) -> list[Metric]:
    """Return two metrics that compare each episode's RMSE with that of holding its last row.

    They are the geometric mean of the ratio, and the share of episodes in which it is below 1.
    """

    def geometric_mean(logs: Numeric, count: Numeric) -> Numeric:
        return np.exp(logs / count)

    exact = pl.when(own == held).then(1).otherwise(own / held).fill_nan(None)
    ratio = pl.when(STARTS_EPISODE).then(exact.clip(*RELATIVE_LIMITS))
    clipped = (ratio <= RELATIVE_LIMITS[0]) | (ratio >= RELATIVE_LIMITS[1])
    return [
        Metric(f"{prefix}relative_rmse", ratio.log(), value=geometric_mean, clipped=clipped),
        Metric(f"{prefix}beats_hold", ratio < 1, sign=0, at_most=1),
    ]


def _stage_errors(stage: str) -> list[Metric]:
    """Return the metrics of a whole trajectory, for one of Interfere's stages."""

    def within_one_system(sums: Array, name: str) -> dict[str, float]:
        """Blank a raw error that pools several systems, whose scales differ by thousands."""
        return {} if sums.shape[1] == 1 else {name: np.nan}

    own, held = (col(stage_column(stage, name)) for name in ("rmse_endogenous", "hold_rmse"))
    metrics = _ratios_to_hold(f"{stage}_", own, held)
    for name in (stage_column(stage, error) for error in STAGE_ERRORS):
        loss = pl.when(STARTS_EPISODE).then(col(name).fill_nan(None))
        figures = partial(within_one_system, name=name)
        metrics.append(
            Metric(name, loss, figures=figures, sign=0, has_interval=False, printed_beside=())
        )
    # Without both_arms, only the episode's error records that the forecast failed.
    failed = col("error").is_not_null() if stage == "forecast" else INTERVENED.failed
    return [replace(metric, stage=stage, failed=failed) for metric in metrics]
