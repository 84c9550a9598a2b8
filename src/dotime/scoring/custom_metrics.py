"""This module parses the argument `metric`, which takes names of metrics and custom losses."""

from collections.abc import Sequence
from typing import TypeAlias

import polars as pl

from dotime.errors import UsageError
from dotime.scoring.breakdown import collected
from dotime.scoring.metrics import Metric, known_metric

MetricLike: TypeAlias = str | pl.Expr
COUNTS = ("n", "n_episodes", "n_units")


def asked_metrics(given: MetricLike | Sequence[MetricLike]) -> list[str | Metric]:
    """Turn each expression into a Metric. Names are left for each result to look up."""
    items = list(given) if isinstance(given, list | tuple) else [given]
    if not items:
        raise UsageError("metric is an empty list; leave it out to get the default")
    asked = [item if isinstance(item, str) else _custom_metric(item) for item in items]
    names = [item if isinstance(item, str) else item.name for item in asked]
    if len(set(names)) < len(names):
        raise UsageError(f"the metrics {names} repeat a name; rename one with alias()")
    return asked


def _custom_metric(loss: object) -> Metric:
    if not isinstance(loss, pl.Expr):
        raise UsageError(
            f"metric takes a name, a Polars expression or a list of them, not {loss!r:.60}"
        )
    name = loss.meta.output_name(raise_if_undetermined=False)
    # Without an alias, Polars would name the loss after the first column that it reads.
    if not name or (loss.meta.eq(loss.meta.undo_aliases()) and not loss.meta.is_column()):
        name = "loss"
    # Tables and plots tell from a column's name what it is, and whether higher is better.
    if known_metric(name) or name in COUNTS or name.endswith(("_skill", "ci_low", "ci_high")):
        raise UsageError(f"your loss cannot be called {name!r}; give it another name with alias()")
    is_scaled = bool({"scale", "scaled_error"} & set(loss.meta.root_names()))
    return Metric(name, loss, is_scaled=is_scaled, is_custom=True)


def custom_losses(rows: pl.LazyFrame, metric: Metric, n_rows: int) -> pl.Series:
    """Evaluate a custom loss, and check that it gives one number for each row."""
    found = collected(rows.select(metric.loss))
    if found.width != 1 or (n_rows and len(found) != n_rows):
        raise UsageError(
            f"the metric {metric.name} must give one loss for each query, and dotime takes their "
            f"mean; it gives {len(found):,} rows of {found.width} columns for {n_rows:,} queries"
        )
    losses = found.to_series().alias("loss").head(n_rows)
    if not (losses.dtype.is_numeric() or losses.dtype in (pl.Boolean, pl.Null)):
        raise UsageError(f"the metric {metric.name} must give numbers, not {losses.dtype}")
    return losses
