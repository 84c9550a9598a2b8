"""One Interfere problem, under the names that Interfere's documentation uses."""

import sys
from abc import ABCMeta
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dotime.core.ragged import Floats
from dotime.errors import UsageError
from dotime.interfere.document import share_a_time


class Scenario(Mapping[str, Any]):
    """The contents of an Interfere file, with NumPy arrays for the times and states.

    Read a key either as `scenario["train_states"]` or as `scenario.train_states`. There are four
    extra keys, which Interfere's methods take: `train_t`, `forecast_t`, `obs_intervention` and
    `do_intervention`. Get a Scenario from `episode.scenario` or `dotime.interfere.load_benchmark`.

    Args:
        document: The file's keys, with arrays for the times and states.

    Example:
        >>> data = dotime.open_suite("Lorenz1.json")[0].scenario
        >>> endog, exog = data.do_intervention.split_exog(data["train_states"])
        >>> len(endog) == len(data.train_t)
        True
    """

    def __init__(self, document: Mapping[str, Any]) -> None:
        train_t, forecast_t = document["train_times"], document["forecast_times"]
        history = slice(-1 if share_a_time(train_t, forecast_t) else None)
        times = np.concatenate([train_t[history], forecast_t])

        def signals(arm: str) -> Signals:
            states = np.concatenate([document["train_states"][history], document[f"{arm}_states"]])
            return Signals(document[f"{arm}_exog_idxs"], times, states)

        self.document = dict(document)  # the file's own keys
        self._fields = {
            "model_description": "",
            "target_idx": None,
            **document,
            "train_t": train_t,
            "forecast_t": forecast_t,
            "obs_intervention": signals("forecast"),
            "do_intervention": signals("causal_resp"),
        }

    def __getitem__(self, key: str) -> Any:
        return self._fields[key]

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_fields"][name]
        except KeyError:
            raise AttributeError(f"the scenario has no key {name!r}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._fields]

    def __repr__(self) -> str:
        return (
            f"Scenario(train_states={self.train_states.shape}, "
            f"forecast_states={self.forecast_states.shape}, drivers={self.forecast_exog_idxs}, "
            f"intervened={self.causal_resp_exog_idxs}, target_idx={self.target_idx})"
        )


class Signals:
    """An intervention for Interfere's methods, which interpolates the columns `iv_idxs` linearly.

    It keeps no other column, so a method cannot read the answers from it.
    """

    def __init__(self, iv_idxs: Sequence[int], times: Floats, states: Floats) -> None:
        self.iv_idxs = list(iv_idxs)  # their order is the column order of `exog`
        self._times = np.array(times, dtype=np.float64)
        self._values = np.array(states[:, self.iv_idxs], dtype=np.float64)

    @property  # type: ignore[misc]
    def __class__(self) -> type["Signals"]:
        """Count as an `ExogIntervention` once `interfere` is imported, as its metrics require.

        `isinstance` reads this first, so it does not matter when the import happened.
        """
        theirs = getattr(sys.modules.get("interfere.base"), "ExogIntervention", None)
        if isinstance(theirs, ABCMeta):
            theirs.register(Signals)
        return type(self)

    @cached_property
    def _interpolators(self) -> list[Any]:
        # Unlike SciPy's splines, interp1d returns the stored value at a stored time exactly.
        from scipy.interpolate import interp1d

        return [interp1d(self._times, column, assume_sorted=True) for column in self._values.T]

    def eval_at_times(self, t: ArrayLike) -> Floats | None:
        """Return the driven columns at `t`, with shape (*t.shape, columns), or None if none are."""
        if not self.iv_idxs:
            return None
        t = np.asarray(t, dtype=np.float64)
        first, last = self._times[0], self._times[-1]
        mean_step = (last - first) / len(self._times)
        rounding = max(1e-6 * mean_step, 4 * np.spacing(max(abs(first), abs(last))))
        outside = ~((t >= first - rounding) & (t <= last + rounding))
        if outside.any():
            raise UsageError(
                f"time {t[outside].flat[0]} is outside the data, which runs from {first} to {last}"
            )
        inside = np.clip(t, first, last)
        return np.stack([interpolate(inside) for interpolate in self._interpolators], axis=-1)

    def __call__(self, x: ArrayLike, t: ArrayLike) -> Floats:
        """Copy the state `x`, with the driven columns set to their values at `t`."""
        state = np.array(x, dtype=np.float64)
        if self.iv_idxs:
            state[..., self.iv_idxs] = self.eval_at_times(t)
        return state

    def split_exog(self, X: Floats) -> tuple[Floats | None, Floats | None]:
        """Split `X` into its endogenous and its driven columns. An empty part is None."""
        endog, exog = np.delete(X, self.iv_idxs, axis=-1), X[..., self.iv_idxs]
        return endog if endog.shape[-1] else None, exog if self.iv_idxs else None

    def combine_exog(self, endo_X: Floats | None, exog_X: Floats | None) -> Floats:
        """Join the two parts that `split_exog` returns."""
        given = 0 if exog_X is None else exog_X.shape[-1]
        if given != len(self.iv_idxs):
            raise UsageError(f"expected {len(self.iv_idxs)} exogenous columns, got {given}")
        side_by_side = np.concatenate([x for x in (endo_X, exog_X) if x is not None], axis=-1)
        endogenous = np.delete(np.arange(side_by_side.shape[-1]), self.iv_idxs)
        return side_by_side[..., np.argsort([*endogenous, *self.iv_idxs])]

    def __repr__(self) -> str:
        return f"Signals(iv_idxs={self.iv_idxs}, t={self._times[0]:g}..{self._times[-1]:g})"
