"""This module writes the summary that printing results shows: the main scores and their caveats."""

from typing import TYPE_CHECKING

import numpy as np
from polars import col

from dotime.core.notebook import html_table
from dotime.errors import first_few
from dotime.scoring.bootstrap import MIN_UNITS
from dotime.scoring.contrasts import HAS_UNTREATED_ARM, SHOWS_EFFECT
from dotime.scoring.events import MIN_EVENTS
from dotime.scoring.results_file import SCALE_VERSION, Record

if TYPE_CHECKING:
    from dotime.scoring.results import Results

# One unit's share of an error is reported only if there are many units and the share is large.
MANY_UNITS, LARGE_SHARE = 100, 0.1
FACTUAL_NOTE = (
    "Factual forecast: the doses may have reacted to the outcome, "
    "so these scores say nothing about effects."
)
PRINTED_COUNTS = {
    "n_diverged": "diverged episodes left out",
    "n_without_history": "episodes with no history left out",
    "n_without_truth": "queries with no true value left out",
    "n_without_queries": "episodes have no query",
    "n_failed": "episodes failed; each gets the baseline's error, and a miss on direction",
}


def summary(results: "Results") -> str:
    lines = [
        f"{name:<24}{value:>9}  {interval}".rstrip() for name, value, interval in _scores(results)
    ]
    return "\n  ".join([_title(results), *lines, *_remarks(results)])


def html_summary(results: "Results") -> str:
    headers = ["metric", "value", "95% interval"]
    return html_table(_title(results), _scores(results), headers, _remarks(results))


def _title(results: "Results") -> str:
    run = results.run
    size = "{n:,} queries, {n_episodes:,} episodes, {n_units:,} units".format(**results.pooled)
    return f"{run.model} on {run.suite} ({', '.join(_conditions(run))}): {size}"


def _remarks(results: "Results") -> list[str]:
    run = results.run
    lines = [f"variables scored: {first_few(run.variables, 12)}"] if run.variables else []
    lines += _how_to_read(run)
    for remarks in (_effects, _too_few_events, _dominant_units, _without_history, _set_apart):
        lines += remarks(results)
    return lines


def _conditions(run: Record) -> list[str]:
    """Return the conditions that a reader must know before comparing these scores with others."""
    holds = {
        f"{run.settings['protocol']} protocol": True,
        "observed_future": run.observed_future,
        f"history of {run.history} row{'s' * (run.history != 1)}": run.history is not None,
        "no graph": not run.graph,
        "repaired": run.settings["repaired"],
        "self-reported": run.self_reported,
        "in sample": run.in_sample,
        "factual forecast": run.factual,
        "own queries": run.queries,
        "an earlier release's scale": run.scale not in (None, SCALE_VERSION),
    }
    return [condition for condition in holds if holds[condition]]


def _scores(results: "Results") -> list[tuple[str, str, str]]:
    """Return the name, value and interval of each main metric."""
    rows = []
    for name in results.headline:
        low, high = (results.pooled.get(f"{name}_ci_{end}", np.nan) for end in ("low", "high"))
        has_interval = not (np.isnan(low) or results._metrics[name].is_raw)
        interval = f"[{low:.4g}, {high:.4g}]" if has_interval else ""
        rows.append((name, f"{results.pooled[name]:.4g}", interval))
    return rows


def _how_to_read(run: Record) -> list[str]:
    lines = []
    if run.factual:
        lines.append(FACTUAL_NOTE)
    if run.default_metric == "scaled_rmse":
        lines += [
            "scaled_rmse is the default metric, because these variables are sparse (they have two "
            f"values, or are mostly 0): {first_few(run.sparse_variables, 12)}",
            'an absolute error would rank "no event" above the true risk',
        ]
        if run.levels:
            lines.append("this model gave quantiles, so its median is scored in place of its mean")
    return lines


def _effects(results: "Results") -> list[str]:
    """Say how to get `effect_skill`, why it has no value, or that it covers only some queries."""
    run, pooled = results.run, results.pooled
    if "effect_skill" in pooled:
        if np.isnan(pooled["effect_skill"]):
            return ["no effect_skill: the interventions have no effect on the scored queries"]
        n_members = results._queries["contrast"].count()
        is_partial = n_members < pooled["n"]
        return [
            f"effect_skill covers only the {n_members:,} queries that are in a contrast"
        ] * is_partial
    if run.observed_future or run.factual or run.scale is None:
        return []
    if "obs_prediction" in results._queries:
        return [f"no effect_skill: {why_no_pairs_of_arms(results)}"]
    if not results._table.select(HAS_UNTREATED_ARM.any()).collect().item():
        return []
    table = ", with a column obs_prediction in the table" if run.self_reported else ""
    return [
        "these scores mix forecasting with effects; to score only the effect (effect_skill), "
        f"pass both_arms=True (--both-arms){table}"
    ]


def why_no_pairs_of_arms(results: "Results") -> str:
    """Say why results that were scored with `both_arms` have no effects to score."""
    has_both_values = SHOWS_EFFECT & col("y_obs").is_not_null() & col("onset_step").is_not_null()
    if results._table.select((has_both_values & ~col("shared_noise")).any()).collect().item():
        return "the arms do not share their noise, so their difference is not the effect"
    return "no scored query has a true value both with and without the intervention"


def _too_few_events(results: "Results") -> list[str]:
    sums = results._pooled_sums
    lacks_events = np.isnan(sums.estimate(sums.metrics[results.default_metric], 0).widening)
    if not lacks_events or results.run.is_published_protocol or len(sums.units) < MIN_UNITS:
        return []
    return [
        f"no intervals: fewer than {MIN_EVENTS} units have an event (an answer other than the "
        "most common one), or the model misses fewer than that"
    ]


def _dominant_units(results: "Results") -> list[str]:
    sums = results._pooled_sums
    if len(sums.units) <= MANY_UNITS:
        return []
    lines = []
    for name in results.headline:
        total, errors = sums.metrics[name].total, sums.sums[name][0]
        worst = errors.argmax()
        with np.errstate(all="ignore"):
            share = 1 if np.isinf(errors[worst]) else errors[worst] / errors.sum()
        if total and share > LARGE_SHARE:
            unit = results._unit_names[int(sums.units[worst])]
            lines.append(f"{name}: unit {unit!r} alone is {share:.0%} of the {total}")
    return lines


def _without_history(results: "Results") -> list[str]:
    count = results.pooled["n_queries_without_history"]
    if not count:
        return []
    if results._queries.select((col("no_history") & ~col("scored")).any()).item():
        return [f"{count:,} queries with no history scored separately: see by('no_history')"]
    is_all = count == results.pooled["n"]
    which = "no query has a history" if is_all else f"{count:,} queries have no history"
    return [f"{which}: a model cannot know the level, and Mean and AR1 predict 0"]


def _set_apart(results: "Results") -> list[str]:
    run, pooled = results.run, results.pooled
    lines = [f"{pooled[key]:,} {text}" for key, text in PRINTED_COUNTS.items() if pooled[key]]
    if run.n_unscored_cells:
        lines.append(f"{run.n_unscored_cells:,} predicted cells not scored: no query asks for them")
    if pooled["n_self_queries"] and not run.is_published_protocol:
        n_apart, rmse = pooled["n_self_queries"], results.self_queries["rmse"]
        lines.append(f"{n_apart:,} self-queries scored separately: rmse {rmse:.4g}")
    printed = [name for name in ("dir_acc_effect", "effect_rmse") if name in results.headline]
    n_shared, n_episodes = results._episodes["shared_noise"].sum(), len(results._episodes)
    if printed and run.known_pairs_only and n_shared < n_episodes:
        lines.append(
            f"{' and '.join(printed)}: scored only where the arms are known to share their noise: "
            f"{n_shared:,} of {n_episodes:,} episodes"
        )
    return lines
