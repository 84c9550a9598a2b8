"""This module reads an episode's predictions, in any of the forms that `plot` accepts."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from polars import col

from dotime.core.episode import Episode
from dotime.core.numbers import one_per_query, to_numpy
from dotime.errors import DotimeError, UsageError
from dotime.scoring.prediction_table import episode_predictions
from dotime.scoring.predictions import quantile_column
from dotime.scoring.rescoring import saved_results
from dotime.scoring.results import Results

# A dict with one of these keys is a table. Any other dict maps model names to predictions.
TABLE_KEYS = {"episode", "prediction"}


def cells_by_model(
    episode: Episode, predictions: Any, names: list[str]
) -> dict[str | None, pl.DataFrame]:
    """Return each model's `_predicted_cells`. A single unnamed model has the key None."""
    models = _models(predictions)
    if models is None:
        return {None: _predicted_cells(episode, predictions, names)}
    cells: dict[str | None, pl.DataFrame] = {}
    for model, own in models.items():
        try:
            cells[model] = _predicted_cells(episode, own, names)
        except DotimeError as error:
            raise type(error)(f"{model}: {error}") from None
    return cells


def _models(given: Any) -> dict[str, Any] | None:
    """Return each model's predictions under a distinct name, or None for a single model."""
    if isinstance(given, Mapping):
        are_names = all(isinstance(key, str) and key.lower() not in TABLE_KEYS for key in given)
        return dict(given) if given and are_names else None
    if not isinstance(given, list | tuple) or not any(map(_is_results_or_table, given)):
        return None
    models = [saved_results(own) or own for own in given]
    names = list(map(_name, models))
    counts = Counter(names)
    return {
        name if counts[name] == 1 else f"{name} #{number}": own
        for number, (name, own) in enumerate(zip(names, models, strict=True), 1)
    }


def _is_results_or_table(given: Any) -> bool:
    return isinstance(given, Results | str | os.PathLike | dict) or hasattr(given, "columns")


def _name(predictions: Any) -> str:
    if isinstance(predictions, Results):
        return predictions.model
    return Path(predictions).stem if isinstance(predictions, str | os.PathLike) else "model"


def _predicted_cells(episode: Episode, predictions: Any, names: list[str]) -> pl.DataFrame:
    """Return rows of `regime`, `var`, `step`, `quantile` and `prediction`, sorted by step.

    A point prediction has the quantile 0.5. The regime is 'failed' where the model failed and a
    baseline's prediction was used instead.
    """
    steps, columns = to_numpy(episode.query_time_idx), to_numpy(episode.query_target).ravel()
    if results := saved_results(predictions):
        rows = _from_results(episode, results)
    elif _is_results_or_table(predictions):
        rows = episode_predictions(predictions, episode, names)
    else:
        try:
            values = one_per_query(predictions, len(steps))
        except ValueError as error:
            raise _mismatch_error(episode, error) from None
        rows = pl.DataFrame({"query": np.arange(len(steps)), "prediction": values})
    if not {"step", "var"} <= set(rows.columns):
        if "query" not in rows and len(steps) > 1:
            raise _mismatch_error(
                episode, f"it has {len(steps)} queries, but the predictions have no query column"
            )
        queries = rows["query"].to_numpy() if "query" in rows else np.zeros(len(rows), int)
        _check_range(episode, "query", queries, len(steps))
        rows = rows.with_columns(step=steps[queries], var=columns[queries])
    _check_range(episode, "step", rows["step"].to_numpy(), episode.length)
    _check_range(episode, "var", rows["var"].to_numpy(), episode.n_vars)
    return rows.select(
        "var",
        "step",
        "prediction",
        regime="regime" if "regime" in rows else pl.lit("int"),
        quantile=col("quantile").round(6) if "quantile" in rows else 0.5,
    ).sort("step")


def _from_results(episode: Episode, results: Results) -> pl.DataFrame:
    own = results._queries.drop_nulls("query").filter(episode=episode.id)
    truth, scored = to_numpy(episode.y_true).ravel(), own["y_true"].to_numpy()
    if len(truth) != len(scored) or ((truth != scored) & np.isfinite(scored)).any():
        raise UsageError(f"these results, on {results.run.suite}, did not score this episode")
    failed = col("failed") if "failed" in own else pl.lit(False)
    regime = pl.when(failed).then(pl.lit("failed")).otherwise(pl.lit("int"))
    levels = {level: quantile_column(level) for level in results.run.levels} | {0.5: "prediction"}
    parts = [
        own.filter(~failed | (level == 0.5)).select(
            "query", prediction=column, quantile=level, regime=regime
        )
        for level, column in levels.items()
    ]
    if "obs_prediction" in own:
        forecast = own.filter(~col("obs_failed"))
        parts.append(
            forecast.select(
                "query", prediction="obs_prediction", quantile=0.5, regime=pl.lit("obs")
            )
        )
    return pl.concat(parts, how="vertical_relaxed")


def _check_range(episode: Episode, key: str, numbers: Any, count: int) -> None:
    outside = numbers[(numbers < 0) | (numbers >= count)]
    if len(outside):
        raise _mismatch_error(episode, f"it has no {key} {outside[0]}")


def _mismatch_error(episode: Episode, cause: object) -> UsageError:
    return UsageError(f"the predictions do not fit episode {episode.id}: {cause}")
