"""This module turns results into an entry for the DoTime authors' leaderboard."""

import math
from typing import Any

import numpy as np
import polars as pl
from polars import col

from dotime.errors import UsageError
from dotime.published.registry import find_release
from dotime.scoring.results_file import Record
from dotime.version import VERSION

SCHEMA = "ctp-submission/1"
# The DoTime authors' limits, for their check that the true values are not degenerate.
THRESHOLDS = {
    "min_level_nonzero_frac": 0.5,
    "min_effect_nonzero_frac": 0.05,
    "min_group_n": 10,
    "min_pooled_n": 2,
}
# Queries that the treatment cannot reach, by the structure's graph, are exempt from that check.
HAS_NO_EFFECT = col("structure").is_in(["observed_confounder", "unobserved_confounder"]) | (
    (col("structure") == "mediator") & (col("step") <= col("onset_step"))
)


def submission(
    run: Record, pooled: dict[str, Any], by_structure: pl.DataFrame, queries: pl.DataFrame
) -> dict[str, Any]:
    name, _, version = run.suite.rpartition("@")
    latest = find_release(name)
    cause = _why_not_submittable(run, pooled, is_published=latest is not None)
    if cause:
        raise UsageError(f"{run.model} on {run.suite} cannot be submitted: {cause}")
    target = "effect" if run.shared_noise else "level"
    structures = by_structure.drop_nulls("structure").iter_rows(named=True)
    entry = {
        "suite": name,
        "baseline": run.model,
        "n_episodes": pooled["n_episodes"],
        "n_queries": pooled["n"],
        "dir_target": target,
        "dir_target_mode": "auto",
        "pairs_share_noise": run.shared_noise,
        "pooled": _scores(pooled, target),
        "per_structure": {row["structure"]: _scores(row, target) for row in structures},
        "model": run.model,
        "package_version": VERSION,
        "schema": SCHEMA,
        "target_qa": _target_check(queries, target),
    }
    # The schema has no fields for these facts, but a reader would be misled without them.
    if run.self_reported:
        entry["self_reported"] = True
    if latest and latest.version != version:
        entry["suite_version"] = version
    return entry


def _why_not_submittable(run: Record, pooled: dict[str, Any], *, is_published: bool) -> str | None:
    causes = {
        'it was not scored under the protocol "published"': not run.is_published_protocol,
        "it was scored on other queries than the suite's own": run.queries,
        "an earlier release saved it, with no record of whether the suite was whole; "
        "score it again": run.whole_suite is None,
        "it was scored on a selection, not on the whole suite": not run.whole_suite,
        "the suite has a published name, but not the published shards": (
            is_published and not run.official
        ),
        "the model was shown less than the suite's inputs": (
            run.history is not None or not run.graph
        ),
        "it was scored in sample": run.in_sample,
        "it was scored with factual=True, as a forecast": run.factual,
        f"it failed on {pooled['n_failed']:,} episodes": pooled["n_failed"],
        f"{pooled['n_without_truth']:,} queries have no true value": pooled["n_without_truth"],
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def _scores(summary: dict[str, Any], target: str) -> dict[str, float | None]:
    directions = ("dir_acc", "dir_n_valid", "dir_acc_se")
    names = ["rmse", "mae", "nmse", "r2"]
    names += [f"{name}_{kind}" for kind in dict.fromkeys(["level", target]) for name in directions]
    scores = {name: summary[name] for name in names}
    scores |= {name: scores[f"{name}_{target}"] for name in directions}
    # JSON has no NaN.
    return {k: v if v is not None and math.isfinite(v) else None for k, v in scores.items()}


def _target_check(queries: pl.DataFrame, target: str) -> dict[str, Any]:
    """Return statistics of the true values, overall and by structure, and any problems in them."""
    problems: list[str] = []
    notes: list[str] = []

    def checked(name: str, rows: pl.DataFrame, fewest: float) -> dict[str, Any]:
        exempt = rows.select(HAS_NO_EFFECT.fill_null(False)).to_series()
        found: dict[str, Any] = {
            "n": len(rows),
            "y_obs_level": _statistics(rows["y_obs"]),
            "y_int_level": _statistics(rows["y_true"]),
            "effect": _statistics(rows["effect"]),
            "n_null_effect_exempt": exempt.sum(),
        }
        if target == "effect":
            found["effect_checked"] = _statistics(rows["effect"].filter(~exempt))
        found["asserted"] = len(rows) >= fewest
        faults = [f"{name} {fault}" for fault in _faults(found, fewest)]
        (problems if found["asserted"] else notes).extend(faults)
        return found

    pooled = checked("pooled", queries, THRESHOLDS["min_pooled_n"])
    parts = queries.drop_nulls("structure").partition_by("structure", as_dict=True)
    groups = {
        key[0]: checked(key[0], parts[key], THRESHOLDS["min_group_n"]) for key in sorted(parts)
    }
    return {
        "passed": not problems,
        "problems": problems,
        "notes": notes,
        "dir_target": target,
        "check_effect": target == "effect",
        "thresholds": dict(THRESHOLDS),
        "label": None,
        "pooled": pooled,
        "groups": groups,
    }


def _statistics(column: pl.Series) -> dict[str, Any]:
    values = column.drop_nulls().cast(pl.Float64).to_numpy()
    measures: dict[str, Any] = {
        "nonzero_frac": lambda: np.mean(values != 0),
        "mean": values.mean,
        "var": values.var,
        "abs_max": abs(values).max,
    }
    found = {name: float(measure()) if len(values) else None for name, measure in measures.items()}
    return {"n": len(column), "n_nonfinite": column.null_count(), **found}


def _faults(found: dict[str, Any], fewest: float) -> list[str]:
    levels = ("y_obs_level", "y_int_level")
    floors = dict.fromkeys(levels, THRESHOLDS["min_level_nonzero_frac"])
    if "effect_checked" in found and found["effect_checked"]["n"] >= fewest:
        floors["effect_checked"] = THRESHOLDS["min_effect_nonzero_frac"]
    faults = [
        f"{arm}: {found[arm]['n_nonfinite']} values are missing or infinite"
        for arm in (*levels, "effect")
        if found[arm]["n_nonfinite"]
    ]
    faults += [f"{arm}: the values do not vary" for arm in levels if not found[arm]["var"]]
    return faults + [
        f"{arm}: under {floor:.0%} of the values differ from 0"
        for arm, floor in floors.items()
        if (found[arm]["nonzero_frac"] or 0) < floor
    ]
