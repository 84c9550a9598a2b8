"""Computes a row of features for each query, using only what a model may see."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from dotime.core.numbers import whole_number
from dotime.core.ragged import Array, spans
from dotime.errors import UsageError
from dotime.inputs.batches import answers
from dotime.inputs.visibility import Inputs, Shown

if TYPE_CHECKING:
    import polars as pl

MAX_LAGS = 1000


def checked_lags(lags: int) -> int:
    lags = whole_number("lags", lags, 1)
    if lags > MAX_LAGS:
        raise UsageError(f"lags must be {MAX_LAGS:,} or fewer, not {lags:,}")
    return lags


def feature_table(chunks: Iterable[Shown], label: str, lags: int) -> "pl.DataFrame":
    """Return a suite's features, with the extra columns `suite`, `self_query` and `y_true`."""
    import polars as pl  # imported here because workers that only predict do not need it

    lags, parts = checked_lags(lags), []
    for shown in chunks:
        columns = feature_columns(shown.inputs(), lags)
        columns["self_query"] = shown.chunk.rows.self_queries.values
        columns["y_true"] = answers(shown.chunk)
        for name, column in columns.items():
            if column.dtype == object:
                columns[name] = column.tolist()
        parts.append(pl.DataFrame(columns, nan_to_null=True))
    if not parts:
        raise UsageError("a suite with no episode has no features")
    table = pl.concat(parts, how="diagonal_relaxed")
    last = [*(name for name in table.columns if name.startswith("static_")), "y_true"]
    names = [name for name in table.columns if name not in last] + last
    return table[names].select(pl.lit(label).alias("suite"), pl.all())


def feature_columns(inputs: Inputs, lags: int) -> dict[str, Any]:
    """Return the columns `episode`, `query` and the features. An undefined feature is NaN."""
    queries = spans(0, inputs["n_queries"])
    slot, query = queries.rows, queries.values
    var, step = inputs["query_target"][slot, query], inputs["query_time_idx"][slot, query]
    # An episode can have hundreds of queries of one variable, so summarise each history once.
    width = inputs["x_obs"].shape[2]
    pairs, pair = np.unique(slot * width + var, return_inverse=True)
    of_pair = pairs // width
    target = _History(inputs, of_pair, pairs % width)
    treatment = _History(inputs, of_pair, inputs["first_treated"][of_pair])
    shared = {
        **target.summary("target", lags),
        **treatment.summary("treatment", lags),
        **{f"corr_lag_{k}": target.correlation(treatment, k) for k in range(lags + 1)},
        **{f"autocorr_lag_{k}": target.correlation(target, k) for k in range(1, lags + 1)},
    }
    return {
        "episode": inputs["id"][slot],
        "query": query,
        **{name: column[pair] for name, column in shared.items()},
        **_intervention(inputs, slot, step),
        "soft": inputs["soft"][slot],
        "time_varying": inputs["time_varying"][slot],
        **{
            f"static_{name}": (as_labels(column) if isinstance(column, list) else column)[slot]
            for name, column in inputs["static"].items()
        },
    }


def as_labels(values: Iterable[Any]) -> Array:
    """Convert an attribute's values to text, with None for missing ones.

    If an attribute is text in one episode, it is treated as text in all of them.
    """

    def label(value: Any) -> str | None:
        if value is None or isinstance(value, str):
            return value
        number = float(value)
        if np.isnan(number):
            return None
        # The code 1 is a number in a file with no code such as 3A, and must still match "1".
        return str(int(number) if number.is_integer() else number)

    return np.array(list(map(label, values)), object)


class _History:
    """The values before the onset for pairs of an episode and a variable. Variable -1 is empty."""

    def __init__(self, inputs: Inputs, slots: Array, variables: Array) -> None:
        self._onset = inputs["onset"][slots]
        steps = np.arange(self._onset.max(initial=1))
        cells = slots, slice(len(steps)), variables
        n_rows = np.where(variables >= 0, self._onset, 0)
        self._seen = inputs["obs_mask"][cells] & (steps < n_rows[:, None])
        self._values = np.where(self._seen, inputs["x_obs"][cells], 0).astype(np.float64)
        count = self._seen.sum(axis=1)
        # Measured from the first value, a constant series has a spread of exactly 0.
        first = np.take_along_axis(self._values, self._seen.argmax(axis=1)[:, None], 1)
        with np.errstate(all="ignore"):
            shift = ((self._values - first) * self._seen).sum(axis=1) / count
            self.mean = first[:, 0] + shift
            self._centred = np.where(self._seen, self._values - self.mean[:, None], 0)
            self._norm = np.sqrt(np.einsum("ij,ij->i", self._centred, self._centred))
            self.spread = self._norm / np.sqrt(count)

    def summary(self, name: str, lags: int) -> dict[str, Array]:
        """Return the lagged values, the mean and the standard deviation.

        Lag 1 is the last row of the history. A missing cell takes the value before it.
        """
        latest = np.maximum.accumulate(np.where(self._seen, np.arange(self._seen.shape[1]), -1), 1)
        steps = self._onset[:, None] - np.arange(1, lags + 1)
        found = np.take_along_axis(latest, steps.clip(min=0), 1)
        values = np.where(
            (steps >= 0) & (found >= 0), np.take_along_axis(self._values, found, 1), np.nan
        )
        columns = {f"{name}_lag_{k}": values[:, k - 1] for k in range(1, lags + 1)}
        return columns | {f"{name}_mean": self.mean, f"{name}_std": self.spread}

    def correlation(self, earlier: "_History", lag: int) -> Array:
        """Return the sample correlation of this variable with `earlier`, `lag` steps before."""
        kept = max(self._centred.shape[1] - lag, 0)
        with np.errstate(all="ignore"):
            total = np.einsum("ij,ij->i", self._centred[:, lag:], earlier._centred[:, :kept])
            return np.where(self._onset > lag, total / (self._norm * earlier._norm), np.nan)


def _intervention(inputs: Inputs, slot: Array, step: Array) -> dict[str, Array]:
    """Return the features for the first treated variable's dose, and for the query's timing."""
    times, every = inputs["times"], np.arange(len(inputs["id"]))
    treatment = every, slice(None), inputs["first_treated"]
    driven, doses = inputs["driven"][treatment], inputs["driven_value"][treatment]
    has_one_treatment = inputs["treated"].sum(axis=1).max() < 2
    in_window = driven if has_one_treatment else _any_var(inputs["driven"])

    has_window: Any = in_window.any(axis=1)
    last_row = times.shape[1] - 1
    first = np.where(has_window, in_window.argmax(axis=1), inputs["onset"].clip(max=last_row))
    last = last_row - in_window[:, ::-1].argmax(axis=1)
    now = times[slot, step]
    since_end = (now - times[slot, last[slot]]).clip(min=0)

    total_dose = doses.cumsum(axis=1, dtype=np.float64)[slot, step]
    n_doses = driven.cumsum(axis=1)[slot, step]
    with np.errstate(all="ignore"):
        mean_dose = total_dose / n_doses
    return {
        "dose": np.where(driven[slot, step], doses[slot, step].astype(np.float64), np.nan),
        "dose_mean": mean_dose,
        "in_window": in_window[slot, step],
        "horizon": step - first[slot],
        "time_since_onset": now - times[slot, first[slot]],
        "time_since_end": np.where(has_window[slot], since_end, np.nan),
    }


def _any_var(driven: Array) -> Array:
    """Compute `driven.any(axis=2)` another way, since NumPy is slow along such a short axis."""
    found = np.zeros(driven.shape[:2], bool)
    found.flat[np.flatnonzero(driven) // driven.shape[2]] = True
    return found
