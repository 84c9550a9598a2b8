"""The metrics. Each is a function of sums, so that a bootstrap over units is a matrix product.

To add one, write its class and list it in `metrics_for`.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dotime.scoring.predictions import Levels, quantile_column
from dotime.scoring.scored_rows import ScoredRows

DIRECTION_THRESHOLD = 0.1
RELATIVE_LIMITS = (0.01, 100)

Values = Any  # an array with a number for each row, unit or resample; or one number


@dataclass(frozen=True)
class Arm:
    """The columns that hold one arm's true and predicted values."""

    prefix: str  # of its metrics' names
    truth: str
    prediction: str
    failed: str

    def counted(self, rows: ScoredRows) -> Values:
        return rows.scored & ~np.isnan(rows[self.truth])

    def errors(self, rows: ScoredRows) -> Values:
        return rows[self.prediction] - rows[self.truth]


INTERVENED = Arm("", "y_true", "prediction", "failed")
OBSERVATIONAL = Arm("obs_", "y_obs", "obs_prediction", "obs_failed")


@dataclass(frozen=True)
class Metric:
    """By default, the mean of `losses` over the queries that count."""

    arm: Arm = INTERVENED

    label: ClassVar[str]
    # For ranking: 1 if lower is better, -1 if higher is, and 0 if one unit has no useful value.
    sign: ClassVar[int] = 1
    # What its first term adds up, if that is an error that one unit can dominate.
    total: ClassVar[str | None] = None
    has_interval: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return self.arm.prefix + self.label

    def counted(self, rows: ScoredRows) -> Values:
        return self.arm.counted(rows)

    def failed(self, rows: ScoredRows) -> Values:
        """Where a baseline stands in for an answer that this metric reads."""
        return rows.flags(self.arm.failed)

    def losses(self, rows: ScoredRows) -> Values:
        raise NotImplementedError

    def terms(self, rows: ScoredRows) -> list[Values]:
        """Numbers for each row, which are summed over the rows that count."""
        return [self.losses(rows), 1]

    def value(self, *sums: Values) -> Values:
        return sums[0] / sums[1]

    def details(self, *sums: float) -> dict[str, float]:
        """Other figures to report beside the value."""
        return {}


class MAE(Metric):
    label, total = "mae", "absolute error"

    def losses(self, rows: ScoredRows) -> Values:
        return abs(self.arm.errors(rows))


class ScaledMAE(MAE):
    label, total = "scaled_mae", "scaled error"

    def losses(self, rows: ScoredRows) -> Values:
        return super().losses(rows) / rows["scale"]


class RMSE(Metric):
    label, total = "rmse", "squared error"

    def losses(self, rows: ScoredRows) -> Values:
        return self.arm.errors(rows) ** 2

    def value(self, *sums: Values) -> Values:
        return np.sqrt(super().value(*sums))


class NMSE(Metric):
    """The mean squared error over the variance of the true values."""

    label, sign = "nmse", 0

    def terms(self, rows: ScoredRows) -> list[Values]:
        truth, counted = rows[self.arm.truth], self.counted(rows)
        centred = truth - (truth[counted].mean() if counted.any() else 0)
        return [self.arm.errors(rows) ** 2, 1, centred, centred**2]

    def value(self, *sums: Values) -> Values:
        errors, count, total, squares = sums
        variation = squares - total**2 / count
        return np.where(variation > 1e-12 * squares, errors / variation, np.nan)


class R2(NMSE):
    label = "r2"

    def value(self, *sums: Values) -> Values:
        return 1 - super().value(*sums)


class LevelDirection(Metric):
    """The share of right signs. A failure is a miss, whatever stands in for it."""

    label, sign = "dir_acc_level", -1

    def origin(self, rows: ScoredRows) -> Values:
        return 0

    def counted(self, rows: ScoredRows) -> Values:
        return rows.scored & (abs(rows[self.arm.truth] - self.origin(rows)) >= DIRECTION_THRESHOLD)

    def losses(self, rows: ScoredRows) -> Values:
        origin, arm = self.origin(rows), self.arm
        is_right = np.sign(rows[arm.prediction] - origin) == np.sign(rows[arm.truth] - origin)
        return is_right & ~rows.flags(arm.failed)

    def details(self, *sums: float) -> dict[str, float]:
        accuracy, count = self.value(*sums), int(sums[1])
        prefix, kind = self.arm.prefix, self.label.removeprefix("dir_acc_")
        return {
            f"{prefix}dir_n_valid_{kind}": count,
            f"{prefix}dir_acc_se_{kind}": float(np.sqrt(accuracy * (1 - accuracy) / sums[1])),
            f"{prefix}dir_acc": float(accuracy),  # the effect's comes later, and replaces it
        }


class EffectDirection(LevelDirection):
    label = "dir_acc_effect"

    def origin(self, rows: ScoredRows) -> Values:
        return rows["y_obs"]


@dataclass(frozen=True)
class EffectDirectionOfMean(EffectDirection):
    """What a model that ignores the intervention scores, which is not 0.5."""

    arm: Arm = Arm("", "y_true", "mean", failed="")
    label, sign, has_interval = "dir_acc_effect_of_mean", 0, False

    def details(self, *sums: float) -> dict[str, float]:
        return {}


class EffectRMSE(RMSE):
    """A failure in either arm predicts no effect."""

    label, total = "effect_rmse", "squared error of the effect"

    def counted(self, rows: ScoredRows) -> Values:
        return rows.scored & rows.flags("shared_noise") & ~np.isnan(rows["effect"])

    def failed(self, rows: ScoredRows) -> Values:
        return rows.flags("failed") | rows.flags("obs_failed")

    def losses(self, rows: ScoredRows) -> Values:
        predicted = np.where(self.failed(rows), 0, rows["prediction"] - rows["obs_prediction"])
        return (predicted - rows["effect"]) ** 2


@dataclass(frozen=True)
class Pinball(Metric):
    levels: Levels = ()
    label, total = "pinball", "quantile loss"

    def losses(self, rows: ScoredRows) -> Values:
        errors = ((q, rows["y_true"] - rows[quantile_column(q)]) for q in self.levels)
        return sum(np.maximum(q * error, (q - 1) * error) for q, error in errors) / len(self.levels)


class ScaledPinball(Pinball):
    label, total = "scaled_pinball", "scaled quantile loss"

    def losses(self, rows: ScoredRows) -> Values:
        return super().losses(rows) / rows["scale"]


@dataclass(frozen=True)
class Coverage(Metric):
    """The share of true values inside the widest interval. A failure covers nothing."""

    levels: Levels = ()
    label, sign = "coverage", 0

    def losses(self, rows: ScoredRows) -> Values:
        low, high = (rows[quantile_column(self.levels[end])] for end in (0, -1))
        return (low <= rows["y_true"]) & (rows["y_true"] <= high) & ~rows.flags("failed")


@dataclass(frozen=True)
class RelativeRMSE(Metric):
    """The geometric mean, over episodes, of the RMSE over that of holding the last row.

    With a `stage`, the RMSEs are those of that stage's whole trajectory, not of the queries.
    """

    stage: str | None = None
    label = "relative_rmse"

    @property
    def name(self) -> str:
        return f"{self.stage}_{self.label}" if self.stage else super().name

    def failed(self, rows: ScoredRows) -> Values:
        if self.stage == "forecast":  # without both_arms, only the episode's error records it
            return rows.episodes["error"].is_not_null().to_numpy()[rows.episode_positions]
        return super().failed(rows)

    def ratios(self, rows: ScoredRows) -> Values:
        """For each row, its episode's."""
        if self.stage:
            own, held = (rows[f"{self.stage}_{name}"] for name in ("rmse_endogenous", "hold_rmse"))
        else:
            truth, counted = rows[self.arm.truth], self.arm.counted(rows)
            own, held = (
                np.sqrt(rows.episode_means((rows[name] - truth) ** 2, counted))
                for name in (self.arm.prediction, "hold")
            )
        return np.where(own == held, 1, own / held).clip(*RELATIVE_LIMITS)

    def counted(self, rows: ScoredRows) -> Values:
        return rows.starts_episode & ~np.isnan(self.ratios(rows))

    def losses(self, rows: ScoredRows) -> Values:
        return np.log(self.ratios(rows))

    def value(self, *sums: Values) -> Values:
        return np.exp(super().value(*sums))


class WinRate(RelativeRMSE):
    """The share of episodes with a lower RMSE than holding the last row."""

    label, sign = "win_rate", 0

    def losses(self, rows: ScoredRows) -> Values:
        return self.ratios(rows) < 1

    def value(self, *sums: Values) -> Values:
        return Metric.value(self, *sums)


def metrics_for(
    rows: ScoredRows, levels: Levels, *, shared_noise: bool, relative: bool
) -> list[Metric]:
    """Every metric that these rows have the columns for."""

    def point_metrics(arm: Arm) -> list[Metric]:
        kinds: list[type[Metric]] = [ScaledMAE] if "scale" in rows else []
        kinds += [RMSE, MAE, NMSE, R2, LevelDirection]
        kinds += [RelativeRMSE, WinRate] if relative else []
        return [kind(arm) for kind in kinds]

    metrics = point_metrics(INTERVENED)
    if shared_noise:
        metrics += [EffectDirection(), EffectDirectionOfMean()]
    if levels:
        metrics += [Pinball(levels=levels), ScaledPinball(levels=levels)]
    if len(levels) > 1:
        metrics.append(Coverage(levels=levels))
    if OBSERVATIONAL.prediction in rows:
        metrics += point_metrics(OBSERVATIONAL)
        if rows.episodes["shared_noise"].any():
            metrics.append(EffectRMSE())
    for stage in rows.stages:
        metrics += [RelativeRMSE(stage=stage), WinRate(stage=stage)]
    return metrics
