"""Results as a few lines of text."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dotime.scoring.results import Results

# One unit's share of an error is worth a remark only where there are many units.
MANY_UNITS, LARGE_SHARE = 100, 0.1
COUNTS = {
    "n_diverged": "diverged episodes left out",
    "n_without_truth": "queries with no true value left out",
    "n_without_queries": "episodes have no query",
    "n_failed": "episodes failed, and score the baseline's error and a miss",
}


def summary_text(results: "Results") -> str:
    pooled, run = results.pooled, results.run
    notes = [f"{run.settings['protocol']} protocol"]
    notes += [key for key, value in run.settings.items() if value is True]
    notes += ["self-reported"] * run.self_reported + ["in sample"] * run.in_sample
    notes += ["own queries"] * bool(run.queries)
    size = "{n:,} queries, {n_episodes:,} episodes, {n_units:,} units".format(**pooled)
    lines = [_metric_line(name, pooled) for name in results.headline]
    sums = results._pooled_sums
    for name in results.headline if len(sums.units) > MANY_UNITS else ():
        if total := sums.metrics[name].total:
            unit, share = sums.largest_share(name)
            if share > LARGE_SHARE:
                lines.append(f"{name}: unit {unit!r} alone is {share:.0%} of the {total}")
    lines += [f"{pooled[key]:,} {text}" for key, text in COUNTS.items() if pooled[key]]
    if run.n_unscored_cells:
        lines.append(f"{run.n_unscored_cells:,} predicted cells not scored: no query asks for them")
    if pooled["n_self_queries"] and run.settings["protocol"] != "published":
        rmse = results._self_query_sums().total("rmse")
        lines.append(f"{pooled['n_self_queries']:,} self-queries scored apart: rmse {rmse:.4g}")
    return "\n  ".join([f"{run.model} on {run.suite} ({', '.join(notes)}): {size}", *lines])


def _metric_line(name: str, pooled: Mapping[str, float]) -> str:
    low, high = pooled.get(f"{name}_ci_low"), pooled.get(f"{name}_ci_high")
    spread = f"  [{low:.4g}, {high:.4g}]" if low is not None and low == low else ""
    return f"{name:<24}{pooled[name]:>9.4g}{spread}"
