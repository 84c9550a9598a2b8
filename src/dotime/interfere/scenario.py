"""One Interfere problem, under the names that Interfere's documentation uses."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dotime.interfere.seams import share_a_time
from dotime.interfere.signals import Signals


class Scenario(Mapping[str, Any]):
    """Every key of an Interfere file, by key and as an attribute, with arrays for the numbers.

    It adds `train_t`, `forecast_t`, `obs_intervention` and `do_intervention`, which Interfere's
    methods take. Get one from `episode.scenario` or `dotime.interfere.load_benchmark`.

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
