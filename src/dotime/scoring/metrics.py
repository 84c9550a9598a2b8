"""The metrics, and the rows that they read.

Each metric is a function of sums over queries. So a cell of a breakdown, a unit and a resample of
units all get their score in one way: by adding.

To add one, write its class and list it in `metrics_for`. It is then pooled, broken down, printed
and ranked.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import polars as pl

from dotime.core.ragged import Array
from dotime.interfere.stages import STAGE_ERRORS, STAGES
from dotime.scoring.predictions import Levels, quantile_column
from dotime.scoring.results_file import Record
from dotime.scoring.scales import in_scales

DIRECTION_THRESHOLD = 0.1
RELATIVE_LIMITS = (0.01, 100)
SCALED_DEFAULTS = ("scaled_mae", "scaled_rmse")

Values = Any  # an array with a number for each row, unit or resample; or one number


@dataclass(eq=False)
class ScoredRows:
    """Some queries, in the cells of a breakdown. Gives a column of them, or of their episodes."""

    queries: pl.DataFrame
    episodes: pl.DataFrame
    stages: pl.DataFrame
    positions: Array  # in `queries`; ordered by cell, and then by position
    cells: Array  # the number of each row's cell
    scored: Array  # False for a row that is here only for its episode's stages

    def __post_init__(self) -> None:
        self._columns: dict[str, Array] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.queries or name in self.episodes

    def __getitem__(self, name: str) -> Array:
        """A null number is NaN."""
        if name not in self._columns:
            self._columns[name] = self._gathered(name, null=None)
        return self._columns[name]

    def flags(self, name: str) -> Any:
        """False where null, and everywhere in results from before the column existed."""
        return self._gathered(name, null=False) if name in self else np.False_

    def of_stage(self, stage: str, name: str) -> Array:
        """For each row, its episode's error in one of Interfere's stages."""
        errors: Array = self.stages.filter(stage=stage)[name].to_numpy()[self.episode_positions]
        return errors

    @cached_property
    def episode_positions(self) -> Array:
        return self.episodes["episode"].to_numpy().searchsorted(self["episode"])

    @cached_property
    def starts_episode(self) -> Array:
        """Whether a row is the first of its episode in its cell."""
        is_new_episode = np.diff(self.episode_positions, prepend=-1) != 0
        starts: Array = is_new_episode | (np.diff(self.cells, prepend=-1) != 0)
        return starts

    def episode_means(self, values: Array, counted: Array) -> Array:
        """For each row, the mean of the counted values of its episode in its cell."""
        return _group_means(self.starts_episode.cumsum() - 1, values, counted)

    def cell_means(self, values: Array, counted: Array) -> Array:
        """For each row, the mean of the counted values in its cell."""
        return _group_means(self.cells, values, counted)

    def scaled_difference(self, first: str, second: str) -> Array:
        """One column of values minus another, on the scale."""
        if "history_mean" not in self:  # saved when the scale had no tail
            return np.asarray((self[first] - self[second]) / self["scale"])
        centre, scale = self["history_mean"], self["scale"]
        is_sparse = self.flags("sparse")
        one, other = (in_scales(self[name] - centre, scale, is_sparse) for name in (first, second))
        return np.asarray(one - other)

    def _gathered(self, name: str, null: Any) -> Array:
        is_of_queries = name in self.queries
        column = self.queries[name] if is_of_queries else self.episodes[name]
        values = (column if null is None else column.fill_null(null)).to_numpy()
        return np.asarray(values[self.positions if is_of_queries else self.episode_positions])


def _group_means(groups: Array, values: Array, counted: Array) -> Array:
    means = np.bincount(groups, np.where(counted, values, 0)) / np.bincount(groups, counted)
    return np.asarray(means[groups])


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
    stage: str | None = None  # of Interfere, if it scores that stage's trajectory and no query

    label: ClassVar[str]
    # For ranking: 1 if lower is better, -1 if higher is, and 0 if one unit has no useful value.
    sign: ClassVar[int] = 1
    at_most: ClassVar[float] = np.inf
    has_interval: ClassVar[bool] = True
    is_scaled: ClassVar[bool] = False  # so it compares only under one definition of the scale
    # Made of errors in the data's own units. A few runs carry those, so its interval is too narrow.
    is_raw: ClassVar[bool] = False
    # What its first term adds up, if that is an error that one unit can dominate.
    total: ClassVar[str | None] = None
    # The default metrics beside which it says nothing useful.
    unprinted_beside: ClassVar[tuple[str, ...]] = ()

    @property
    def name(self) -> str:
        return self._prefix + self.label

    def is_printed(self, default_metric: str) -> bool:
        if self.arm is OBSERVATIONAL:
            return self.label == default_metric
        return default_metric not in self.unprinted_beside

    def counted(self, rows: ScoredRows) -> Values:
        return self.arm.counted(rows)

    def failed(self, rows: ScoredRows) -> Values:
        """Where a baseline stands in for an answer that this metric reads."""
        return rows.flags(self.arm.failed)

    def clipped(self, rows: ScoredRows) -> Values:
        """Where a limit stands in for a loss."""
        return np.False_

    def losses(self, rows: ScoredRows) -> Values:
        raise NotImplementedError

    def terms(self, rows: ScoredRows) -> list[Values]:
        """Numbers for each row, which are summed over the rows that count. The second is 1."""
        return [self.losses(rows), 1]

    def value(self, *sums: Values) -> Values:
        """The score, from the sum of each of the `terms`."""
        return sums[0] / sums[1]

    def figures(self, sums: Array) -> dict[str, float]:
        """What is reported, from a row of sums for each term, with a column for each unit."""
        return {self.name: float(self.value(*sums.sum(axis=1)))}

    @property
    def _prefix(self) -> str:
        return f"{self.stage}_" if self.stage else self.arm.prefix


class ScaledMAE(Metric):
    label, total = "scaled_mae", "scaled error"
    is_scaled = True
    unprinted_beside = ("scaled_rmse", "rmse", "relative_rmse")

    def losses(self, rows: ScoredRows) -> Values:
        return abs(rows.scaled_difference(self.arm.prediction, self.arm.truth))


class ScaledRMSE(Metric):
    """A squared error rewards the mean, such as the true risk of an event, and not the median."""

    label, total = "scaled_rmse", "squared scaled error"
    is_scaled = True
    unprinted_beside = ("scaled_mae", "rmse", "relative_rmse")

    def losses(self, rows: ScoredRows) -> Values:
        return rows.scaled_difference(self.arm.prediction, self.arm.truth) ** 2

    def value(self, *sums: Values) -> Values:
        return np.sqrt(super().value(*sums))


class RawError(Metric):
    """An error in the data's own units."""

    is_raw = True
    unprinted_beside: ClassVar[tuple[str, ...]] = ("relative_rmse",)


class MAE(RawError):
    label, total = "mae", "absolute error"
    unprinted_beside = ("scaled_rmse", "relative_rmse")

    def losses(self, rows: ScoredRows) -> Values:
        return abs(self.arm.errors(rows))


class RMSE(RawError):
    label, total = "rmse", "squared error"

    def losses(self, rows: ScoredRows) -> Values:
        return self.arm.errors(rows) ** 2

    def value(self, *sums: Values) -> Values:
        return np.sqrt(super().value(*sums))


class NMSE(RawError):
    """The mean squared error over the variance of the true values."""

    label, sign = "nmse", 0
    unprinted_beside: ClassVar[tuple[str, ...]] = (*SCALED_DEFAULTS, "rmse", "relative_rmse")

    def terms(self, rows: ScoredRows) -> list[Values]:
        truth = rows[self.arm.truth]
        centred = truth - rows.cell_means(truth, self.counted(rows))
        return [self.arm.errors(rows) ** 2, 1, centred, centred**2]

    def value(self, *sums: Values) -> Values:
        errors, count, total, squares = sums
        variation = squares - total**2 / count
        return np.where(variation > 1e-12 * squares, errors / variation, np.nan)


class R2(NMSE):
    label, at_most = "r2", 1
    unprinted_beside = ("relative_rmse",)

    def value(self, *sums: Values) -> Values:
        return 1 - super().value(*sums)


class LevelDirection(Metric):
    """The share of right signs. A failure is a miss, whatever stands in for it."""

    label, sign, at_most = "dir_acc_level", -1, 1
    unprinted_beside: ClassVar[tuple[str, ...]] = ("scaled_rmse", "relative_rmse")

    def origin(self, rows: ScoredRows) -> Values:
        return 0

    def counted(self, rows: ScoredRows) -> Values:
        return rows.scored & (abs(rows[self.arm.truth] - self.origin(rows)) >= DIRECTION_THRESHOLD)

    def losses(self, rows: ScoredRows) -> Values:
        origin, arm = self.origin(rows), self.arm
        is_right = np.sign(rows[arm.prediction] - origin) == np.sign(rows[arm.truth] - origin)
        return is_right & ~rows.flags(arm.failed)

    def figures(self, sums: Array) -> dict[str, float]:
        n_right, count = sums.sum(axis=1)
        accuracy = float(n_right / count)
        prefix, kind = self.arm.prefix, self.label.removeprefix("dir_acc_")
        return {
            self.name: accuracy,
            f"{prefix}dir_n_valid_{kind}": int(count),
            f"{prefix}dir_acc_se_{kind}": float(np.sqrt(accuracy * (1 - accuracy) / count)),
            f"{prefix}dir_acc": accuracy,  # the effect's comes later, and may replace it
        }


@dataclass(frozen=True)
class EffectDirection(LevelDirection):
    """Where the arms draw their own noise, the sign of their difference is partly that noise's."""

    known_pairs_only: bool = True  # so only the episodes that are known to share it count
    is_dir_acc: bool = False  # it is reported as `dir_acc` too, in place of the level's
    label = "dir_acc_effect"
    unprinted_beside = ("relative_rmse",)

    def origin(self, rows: ScoredRows) -> Values:
        return rows["y_obs"]

    def counted(self, rows: ScoredRows) -> Values:
        counted = super().counted(rows)
        return counted & rows.flags("shared_noise") if self.known_pairs_only else counted

    def figures(self, sums: Array) -> dict[str, float]:
        figures = super().figures(sums)
        if not self.is_dir_acc:
            del figures["dir_acc"]
        return figures


@dataclass(frozen=True)
class EffectDirectionOfMean(EffectDirection):
    """What a model that ignores the intervention scores, which is not 0.5."""

    arm: Arm = Arm("", "y_true", "mean", failed="")
    label, sign, has_interval = "dir_acc_effect_of_mean", 0, False

    def figures(self, sums: Array) -> dict[str, float]:
        return Metric.figures(self, sums)


class EffectRMSE(RMSE):
    """A failure in either arm predicts no effect."""

    label, total = "effect_rmse", "squared error of the effect"
    unprinted_beside = ()

    def counted(self, rows: ScoredRows) -> Values:
        return rows.scored & rows.flags("shared_noise") & ~np.isnan(rows["effect"])

    def failed(self, rows: ScoredRows) -> Values:
        return rows.flags("failed") | rows.flags("obs_failed")

    def losses(self, rows: ScoredRows) -> Values:
        predicted = np.where(self.failed(rows), 0, rows["prediction"] - rows["obs_prediction"])
        return (predicted - rows["effect"]) ** 2


@dataclass(frozen=True)
class Pinball(Metric):
    """The quantile loss, averaged over the levels."""

    levels: Levels = ()
    label, total = "pinball", "quantile loss"
    is_raw = True
    unprinted_beside: ClassVar[tuple[str, ...]] = (*SCALED_DEFAULTS, "relative_rmse")

    def shortfall(self, rows: ScoredRows, column: str) -> Values:
        return rows["y_true"] - rows[column]

    def losses(self, rows: ScoredRows) -> Values:
        total = 0
        for level in self.levels:
            shortfall = self.shortfall(rows, quantile_column(level))
            total += np.maximum(level * shortfall, (level - 1) * shortfall)
        return total / len(self.levels)


class ScaledPinball(Pinball):
    label, total = "scaled_pinball", "scaled quantile loss"
    is_scaled, is_raw = True, False
    unprinted_beside = ("rmse",)

    def shortfall(self, rows: ScoredRows, column: str) -> Values:
        return rows.scaled_difference("y_true", column)


@dataclass(frozen=True)
class Coverage(Metric):
    """The share of true values inside the widest interval. A failure covers nothing."""

    levels: Levels = ()
    label, sign, at_most = "coverage", 0, 1

    def losses(self, rows: ScoredRows) -> Values:
        low, high = (rows[quantile_column(self.levels[end])] for end in (0, -1))
        return (low <= rows["y_true"]) & (rows["y_true"] <= high) & ~rows.flags("failed")


class RelativeRMSE(Metric):
    """The geometric mean, over episodes, of the RMSE over that of holding the last row."""

    label = "relative_rmse"

    def failed(self, rows: ScoredRows) -> Values:
        if self.stage == "forecast":  # without both_arms, only the episode's error records it
            return rows.episodes["error"].is_not_null().to_numpy()[rows.episode_positions]
        return super().failed(rows)

    def ratios(self, rows: ScoredRows) -> Values:
        """For each row, its episode's."""
        if self.stage:
            own = rows.of_stage(self.stage, "rmse_endogenous")
            held = rows.of_stage(self.stage, "hold_rmse")
        else:
            own, held = self._rmse(rows, self.arm.prediction), self._rmse(rows, "hold")
        return np.where(own == held, 1, own / held).clip(*RELATIVE_LIMITS)

    def counted(self, rows: ScoredRows) -> Values:
        return rows.starts_episode & ~np.isnan(self.ratios(rows))

    def clipped(self, rows: ScoredRows) -> Values:
        return self.counted(rows) & np.isin(self.ratios(rows), RELATIVE_LIMITS)

    def losses(self, rows: ScoredRows) -> Values:
        return np.log(self.ratios(rows))

    def value(self, *sums: Values) -> Values:
        return np.exp(super().value(*sums))

    def _rmse(self, rows: ScoredRows, column: str) -> Values:
        squares = (rows[column] - rows[self.arm.truth]) ** 2
        return np.sqrt(rows.episode_means(squares, self.arm.counted(rows)))


class BeatsHold(RelativeRMSE):
    """The share of episodes with a lower RMSE than holding the last row."""

    label, sign, at_most = "beats_hold", 0, 1

    def losses(self, rows: ScoredRows) -> Values:
        return self.ratios(rows) < 1

    def value(self, *sums: Values) -> Values:
        return Metric.value(self, *sums)

    def figures(self, sums: Array) -> dict[str, float]:
        figures = super().figures(sums)
        # Saved results had the number under this name, and keep it.
        return figures | {f"{self._prefix}win_rate": figures[self.name]}


@dataclass(frozen=True)
class StageError(Metric):
    """Scales differ by thousands between systems, so this has a value only within one."""

    column: str = "rmse"
    sign, has_interval = 0, False

    @property
    def name(self) -> str:
        return self._prefix + self.column

    def is_printed(self, default_metric: str) -> bool:
        return False

    def counted(self, rows: ScoredRows) -> Values:
        return rows.starts_episode & ~np.isnan(self.losses(rows))

    def losses(self, rows: ScoredRows) -> Values:
        return rows.of_stage(str(self.stage), self.column)

    def figures(self, sums: Array) -> dict[str, float]:
        is_one_system = sums.shape[1] == 1
        return super().figures(sums) if is_one_system else {self.name: np.nan}


def metrics_for(rows: ScoredRows, record: Record) -> list[Metric]:
    """Every metric that these rows have the columns for, in the order in which they are printed."""
    levels, relative = record.levels, record.default_metric == "relative_rmse"
    known_pairs_only = record.known_pairs_only

    def point_metrics(arm: Arm) -> list[Metric]:
        kinds: list[type[Metric]] = [ScaledMAE, ScaledRMSE] if "scale" in rows else []
        kinds += [RMSE, MAE, NMSE, R2, LevelDirection]
        kinds += [RelativeRMSE, BeatsHold] if relative else []
        return [kind(arm) for kind in kinds]

    metrics = point_metrics(INTERVENED)
    for stage in rows.stages["stage"].unique().sort(descending=True):  # the response first
        metrics += [RelativeRMSE(stage=stage), BeatsHold(stage=stage)]
        metrics += [StageError(stage=stage, column=column) for column in STAGE_ERRORS]
    if record.shared_noise or (known_pairs_only and rows.episodes["shared_noise"].any()):
        metrics += [
            EffectDirection(known_pairs_only=known_pairs_only, is_dir_acc=record.shared_noise),
            EffectDirectionOfMean(known_pairs_only=known_pairs_only),
        ]
    if levels:
        metrics += [Pinball(levels=levels), ScaledPinball(levels=levels)]
    if len(levels) > 1:
        metrics.append(Coverage(levels=levels))
    if OBSERVATIONAL.prediction in rows:
        metrics += point_metrics(OBSERVATIONAL)
        if rows.episodes["shared_noise"].any():
            metrics.append(EffectRMSE())
    return metrics


def metric_kind(name: str) -> type[Metric] | None:
    """The class behind a name such as "obs_rmse", for tables that have only the name."""
    for prefix in (OBSERVATIONAL.prefix, *(f"{stage}_" for stage in STAGES)):
        name = name.removeprefix(prefix)
    kinds = [Metric]
    for kind in kinds:  # grows to all of its subclasses
        if vars(kind).get("label") == name:
            return kind
        kinds += kind.__subclasses__()
    return None
