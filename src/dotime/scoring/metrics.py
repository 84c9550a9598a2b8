"""The metrics, as functions of sums over units, so that a bootstrap is one matrix product."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dotime.interfere.stages import STAGE_COLUMNS, STAGES

Floats = NDArray[np.float64]
Sums = Mapping[str, Floats]

DIRECTION_THRESHOLD = 0.1
RELATIVE_LIMITS = (0.01, 100)
DRAWS = 1000


class Tally:
    """The sums, for each unit, of some rows of a `Results`. A null y_true marks an unscored row."""

    def __init__(self, rows: pl.DataFrame, *, effects: bool, relative: bool) -> None:
        self._units = (rows["unit"].rank("dense") - 1).to_numpy().astype(np.intp)
        self.n_units = int(self._units.max(initial=-1)) + 1
        self.sums: dict[str, Floats] = {}
        self.formulas: dict[str, Callable[[Sums], Floats]] = {}
        self._rows, self._scored = rows, rows["y_true"].is_not_null().to_numpy()
        y, predicted, y_obs = (rows[name].to_numpy() for name in ("y_true", "prediction", "y_obs"))
        with np.errstate(all="ignore"):
            self._add_errors(y, predicted)
            self._add_direction("dir_acc_level", y, predicted)
            if effects:
                self._add_direction("dir_acc_effect", y - y_obs, predicted - y_obs)
                self._add_direction(
                    "dir_acc_effect_of_mean", y - y_obs, rows["mean"].to_numpy() - y_obs
                )
            if relative:
                self._add_relative(y, predicted)

    def values(self, sums: Sums) -> dict[str, Floats]:
        with np.errstate(all="ignore"):
            return {name: formula(sums) for name, formula in self.formulas.items()}

    def total(self) -> dict[str, float]:
        totals: dict[str, Any] = {name: column.sum() for name, column in self.sums.items()}
        return {name: float(value) for name, value in self.values(totals).items()}

    def draws(self, seed: int) -> dict[str, Floats]:
        """Each metric in each resample of the units. Equal units and seeds give equal resamples."""
        rng, n = np.random.default_rng(seed), self.n_units
        if n < 2:
            return {name: np.full(DRAWS, np.nan) for name in self.formulas}
        sums = np.array(list(self.sums.values()))
        with np.errstate(all="ignore"):
            drawn = np.array(
                [sums @ np.bincount(rng.integers(n, size=n), minlength=n) for _ in range(DRAWS)]
            )
        return self.values(dict(zip(self.sums, drawn.T, strict=True)))

    def summary(self, seed: int) -> dict[str, float]:
        """Counts, then each metric with its 95% interval."""
        rows, total, draws = self._rows, self.total(), self.draws(seed)
        summary: dict[str, float] = {
            "n": int(self._scored.sum()),
            "n_episodes": rows["episode"].n_unique(),
            "n_units": self.n_units,
        }
        for name, value in total.items():
            summary[name] = value
            if name != "dir_acc_effect_of_mean":
                summary[f"{name}_ci_low"], summary[f"{name}_ci_high"] = interval(draws[name])
        for kind in (kind for kind in ("level", "effect") if f"dir_acc_{kind}" in total):
            accuracy, count = total[f"dir_acc_{kind}"], int(self.sums[f"dir_acc_{kind} n"].sum())
            error = (accuracy * (1 - accuracy) / count) ** 0.5 if count else np.nan
            summary |= {
                f"dir_n_valid_{kind}": count,
                f"dir_acc_se_{kind}": error,
                "dir_acc": accuracy,
            }
        if STAGE_COLUMNS[0] in rows:
            # Scales differ by thousands between systems, so raw errors are shown within one only.
            means = rows.unique("episode", maintain_order=True).select(STAGE_COLUMNS).mean().row(0)
            for name, mean in zip(STAGE_COLUMNS, means, strict=True):
                summary[name] = mean if self.n_units == 1 and mean is not None else np.nan
        return summary

    def _add(self, name: str, values: Any, where: Any, units: Any = None) -> None:
        units = self._units if units is None else units
        self.sums[name] = np.bincount(units, np.where(where, values, 0), self.n_units).astype(float)

    def _add_errors(self, y: Floats, predicted: Floats) -> None:
        centred = y - (y[self._scored].mean() if self._scored.any() else 0)
        terms = {
            "n": 1,
            "se": (predicted - y) ** 2,
            "ae": abs(predicted - y),
            "y": centred,
            "yy": centred**2,
        }
        for name, values in terms.items():
            self._add(name, values, self._scored)

        def nmse(sums: Sums) -> Floats:
            variation = sums["yy"] - sums["y"] ** 2 / sums["n"]
            return np.where(variation > 1e-12 * sums["yy"], sums["se"] / variation, np.nan)

        self.formulas |= {
            "rmse": lambda sums: np.sqrt(sums["se"] / sums["n"]),
            "mae": lambda sums: sums["ae"] / sums["n"],
            "nmse": nmse,
            "r2": lambda sums: 1 - nmse(sums),
        }

    def _add_direction(self, name: str, target: Floats, predicted: Floats) -> None:
        valid = abs(target) >= DIRECTION_THRESHOLD
        self._add(f"{name} n", 1, valid)
        self._add(name, np.sign(predicted) == np.sign(target), valid)
        self.formulas[name] = lambda sums: sums[name] / sums[f"{name} n"]

    def _add_relative(self, y: Floats, predicted: Floats) -> None:
        rows = self._rows
        _, first, episode = np.unique(rows["episode"], return_index=True, return_inverse=True)

        def root_error(values: Floats) -> Floats:
            errors = np.bincount(episode, np.where(self._scored, (values - y) ** 2, 0))
            return np.sqrt(errors / np.bincount(episode, self._scored))

        self._add_ratio("", root_error(predicted), root_error(rows["hold"].to_numpy()), first)
        for stage in STAGES if STAGE_COLUMNS[0] in rows else ():
            own, held = (
                rows[f"{stage}_{name}"].to_numpy()[first]
                for name in ("rmse_endogenous", "hold_rmse")
            )
            self._add_ratio(f"{stage}_", own, held, first)

    def _add_ratio(self, prefix: str, own: Floats, held: Floats, first: Any) -> None:
        """Each episode's error over that of holding the last row."""
        ratio = np.where(own == held, 1, own / held).clip(*RELATIVE_LIMITS)
        count, logs, wins = (f"{prefix}{name}" for name in ("ratios", "log ratio", "wins"))
        for name, values in ((count, 1), (logs, np.log(ratio)), (wins, ratio < 1)):
            self._add(name, values, ~np.isnan(ratio), self._units[first])
        self.formulas[f"{prefix}relative_rmse"] = lambda sums: np.exp(sums[logs] / sums[count])
        self.formulas[f"{prefix}win_rate"] = lambda sums: sums[wins] / sums[count]


def interval(draws: Floats) -> tuple[float, float]:
    """The 95% percentile interval of the resamples in which a metric is defined."""
    if not len(defined := draws[np.isfinite(draws)]):
        return np.nan, np.nan
    low, high = np.quantile(defined, [0.025, 0.975]).tolist()
    return low, high
