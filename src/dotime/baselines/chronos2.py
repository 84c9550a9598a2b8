"""This module wraps Amazon's pretrained forecaster Chronos-2 as a baseline."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dotime.baselines.scaling import QUANTILE_LEVELS, ScaledProblem
from dotime.core.numbers import to_numpy
from dotime.core.ragged import Array
from dotime.errors import DataError, DownloadError, UsageError
from dotime.files import StrPath
from dotime.inputs.problem import Problem

HUB_NAME = "amazon/chronos-2"
# The network forecasts this many rows at a time.
PATCH = 16
# The number of series in one pass of the network. It bounds memory use on long histories.
BATCH_SERIES = 64
# The network computes in float32, so inputs are clipped to a size that it can still square.
MAX_INPUT = 1e12
MEDIAN = QUANTILE_LEVELS.index(0.5)


class Chronos2:
    """Forecast with Chronos-2, zero-shot on the CPU, given the treatments and drivers.

    The treatments and drivers are known covariates, and all other observed variables are forecast
    together. At steps where the intervention does not set a treatment, the model uses its own
    forecast of that treatment without the intervention, plus any soft dose. It ignores the time
    stamps and the graph.

    The model needs the `chronos` extra. Each process loads the weights when it first predicts.

    Args:
        weights: A folder with `config.json` and `model.safetensors`. By default they come from
            `amazon/chronos-2` on the Hugging Face hub, and stay in that library's cache.

    Raises:
        UsageError: `weights` is not a model's folder.

    Example:
        >>> model = dotime.baselines.Chronos2()
        >>> model.name
        'Chronos-2'
    """

    name = "Chronos-2"

    def __init__(self, weights: StrPath | None = None) -> None:
        # The path is made absolute, since a worker may run in another folder.
        self.weights = None if weights is None else Path(weights).expanduser().absolute()
        self._commit: str | None = None
        if self.weights and not (self.weights / "config.json").is_file():
            raise UsageError(f"{self.weights} has no config.json; give a folder with {HUB_NAME}")

    @property
    def revision(self) -> str:
        """The commit of the weights on the hub, or the SHA-256 of local ones. Results record it."""
        if self.weights:
            return _folder_revision(self.weights)
        if not find_spec("chronos"):  # checked first, to avoid a useless download of 456 MB
            raise _lacking_extra("No module named 'chronos'")
        # Remember the commit, so that workers load these weights even if the hub changes.
        self._commit = self._commit or _from_the_hub(None).name
        return self._commit

    def predict(self, problem: Problem) -> dict[float, Array]:
        """Predict one problem. `predict_batch` is faster for many.

        Args:
            problem: What the model may see of an episode.

        Returns:
            A dict from each quantile level, 0.1 to 0.9, to an array with a value for each query.

        Raises:
            UsageError: The `chronos` extra is not installed.
            DownloadError: The weights could not be fetched.
            DataError: The folder's weights could not be read.
        """
        return self.predict_batch([problem])[0]

    def predict_batch(self, problems: Sequence[Problem]) -> list[dict[float, Array]]:
        """Predict several problems. A prediction does not depend on the rest of the batch.

        Args:
            problems: What the model may see of each episode.

        Returns:
            For each problem, a dict like the one that `predict` returns.

        Raises:
            UsageError: The `chronos` extra is not installed.
            DownloadError: The weights could not be fetched.
            DataError: The folder's weights could not be read.
        """
        pipeline = _pipeline(self.weights, self._commit)
        plans = [_ForecastPair(problem) for problem in problems]
        undisturbed = _forecasts(pipeline, [plan.undisturbed() for plan in plans])
        treated = _forecasts(pipeline, list(map(_ForecastPair.treated, plans, undisturbed)))
        return list(map(_ForecastPair.answers, plans, undisturbed, treated))


class _Request(NamedTuple):
    """The inputs of one forecast."""

    past: Array  # (onset, n_vars), NaN where missing
    future: Array  # (horizon, n_vars), NaN for a variable whose future is unknown
    is_target: Array
    is_covariate: Array


class _ForecastPair:
    """Splits a problem into two forecasts, one without the intervention and one with it.

    The second forecast needs the treatments' future values. The first supplies them at the steps
    that the intervention does not set. The network would accept NaN at those steps, but it would
    then be as confident about the outcome as if the treatment were known.
    """

    def __init__(self, problem: Problem) -> None:
        self.scaled = scaled = ScaledProblem(problem)
        rows = slice(scaled.onset, scaled.onset + scaled.horizon)
        self.known, self.added = scaled.known[rows], scaled.added[rows]
        self.is_driver = np.isin(np.arange(problem.n_vars), problem.drivers)
        is_dosed = np.isfinite(self.known) | (self.added != 0)
        self.is_treated = is_dosed.any(axis=0) & ~self.is_driver
        self.is_guess = np.isnan(self.known[:, self.is_treated]).any(axis=1)

    def undisturbed(self) -> _Request:
        drivers = np.where(self.is_driver, self.known, np.nan)
        return self._request(~self.is_driver & self.is_guess.any(), drivers)

    def treated(self, undisturbed: Array) -> _Request:
        # Soft doses are added to the forecast treatment. As a covariate of their own they would be
        # 0 throughout the history, so the network could learn nothing about them.
        guess = np.where(self.is_treated, undisturbed[..., MEDIAN] + self.added, np.nan)
        path = np.where(np.isnan(self.known), guess, self.known)
        return self._request(~self.is_driver & ~self.is_treated, path)

    def answers(self, undisturbed: Array, treated: Array) -> dict[float, Array]:
        # Where the treatment was only guessed, the second forecast is too confident. Keep its
        # median, and take the spread from the first.
        widened = treated[..., [MEDIAN]] + undisturbed - undisturbed[..., [MEDIAN]]
        quantiles = np.where(self.is_guess[:, None, None], widened, treated)
        quantiles[:, self.is_treated] = (undisturbed + self.added[..., None])[:, self.is_treated]
        return self.scaled.answers(quantiles)

    def _request(self, is_target: Array, future: Array) -> _Request:
        scaled, future = self.scaled, future.clip(-MAX_INPUT, MAX_INPUT)
        past = np.where(scaled.is_observed, scaled.history, np.nan)
        return _Request(past, future, is_target & scaled.varies, ~is_target & scaled.varies)


def _forecasts(pipeline: Any, requests: list[_Request]) -> list[Array]:
    """Return a forecast of shape (horizon, n_vars, levels) for each request.

    Variables that are not targets stay at 0, which is their mean after scaling.
    """
    forecasts = [np.zeros((*each.future.shape, len(QUANTILE_LEVELS))) for each in requests]
    by_shape = defaultdict(list)  # the library accepts only one shape in each call
    for request, forecast in zip(requests, forecasts, strict=True):
        if len(forecast) and request.is_target.any():
            # Round up to whole patches. The horizon affects a forecast, so it must not depend on
            # the other requests in the batch.
            horizon = len(forecast) + -len(forecast) % PATCH
            shape = horizon, request.is_target.sum(), request.is_covariate.sum()
            by_shape[shape].append((request, forecast))
    for (horizon, *_), group in by_shape.items():
        inputs = [_inputs(request, horizon) for request, _ in group]
        outputs, _ = pipeline.predict_quantiles(
            inputs, horizon, list(QUANTILE_LEVELS), batch_size=BATCH_SERIES
        )
        for (request, forecast), output in zip(group, outputs, strict=True):
            ordered = np.sort(to_numpy(output))  # the network's quantiles can cross
            forecast[:, request.is_target] = ordered.swapaxes(0, 1)[: len(forecast)]
    return forecasts


def _inputs(request: _Request, horizon: int) -> dict[str, Any]:
    past, future, is_target, is_covariate = request
    future = np.pad(future, ((0, horizon - len(future)), (0, 0)), constant_values=np.nan)
    return {
        "target": past.T[is_target],
        "past_covariates": {str(n): each for n, each in enumerate(past.T[is_covariate])},
        "future_covariates": {str(n): each for n, each in enumerate(future.T[is_covariate])},
    }


@cache
def _pipeline(folder: Path | None, commit: str | None) -> Any:
    try:
        from chronos import Chronos2Pipeline  # with torch, it takes seconds to import
    except ImportError as error:
        raise _lacking_extra(error) from error
    folder = folder or _from_the_hub(commit)
    try:
        return Chronos2Pipeline.from_pretrained(str(folder))
    except Exception as error:  # chronos, transformers and safetensors share no error class
        raise DataError(f"{folder}: cannot load Chronos-2 from it: {error}") from error


def _from_the_hub(commit: str | None) -> Path:
    """Fetch the weights of a commit, or the newest, and return their folder.

    The folder is named after the commit.
    """
    # Both modules are slow to import, and huggingface_hub is only installed with the extra.
    from huggingface_hub import snapshot_download

    from dotime.published.http import offline_variable

    is_offline = bool(offline_variable())
    try:
        return Path(snapshot_download(HUB_NAME, revision=commit, local_files_only=is_offline))
    except Exception as error:  # the hub's errors and its HTTP client's share no base
        raise DownloadError(
            f"cannot fetch {HUB_NAME} from the model hub; download it elsewhere and give its "
            f"folder to dotime.baselines.Chronos2: {error}"
        ) from error


def _folder_revision(folder: Path) -> str:
    try:
        with (folder / "model.safetensors").open("rb") as file:
            return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise DataError(f"{folder}: cannot load Chronos-2 from it: {error}") from error


def _lacking_extra(cause: object) -> UsageError:
    return UsageError(
        f"Chronos-2 needs dotime's `chronos` extra, which installs chronos-forecasting: {cause}"
    )
