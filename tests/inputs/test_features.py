import numpy as np
import pytest

import dotime
from tests.support import random_suite


def by_definition(problem, query, lags):
    """One row of features, worked out from a Problem the slow way."""
    spec, step = problem.intervention, problem.query_time_idx[query]
    history = np.where(problem.obs_mask, problem.x_obs, np.nan)[: problem.onset].astype(float)
    y = history[:, problem.query_target[query]]
    a = history[:, spec.targets[0]] if spec.targets else y * np.nan
    row, centred = {}, {}
    for name, series in (("target", y), ("treatment", a)):
        seen = series[~np.isnan(series)]
        row[f"{name}_mean"], row[f"{name}_std"] = (
            (seen.mean(), seen.std()) if len(seen) else [None] * 2
        )
        centred[name] = np.nan_to_num(series - (row[f"{name}_mean"] or 0))
        for k in range(1, lags + 1):
            earlier = [value for value in series[: max(len(series) - k + 1, 0)] if value == value]
            row[f"{name}_lag_{k}"] = earlier[-1] if earlier else None
    for name, other, first in (("corr", "treatment", 0), ("autocorr", "target", 1)):
        now, then = centred["target"], centred[other]
        norm = np.linalg.norm(now) * np.linalg.norm(then)
        for k in range(first, lags + 1):
            row[f"{name}_lag_{k}"] = (
                now[k:] @ then[: len(now) - k] / norm if norm and len(now) > k else None
            )
    doses = {t: np.ravel(spec(t))[0] for t in spec.steps if t <= step}
    start = spec.steps[0] if spec.steps else problem.onset
    now = problem.times[step]
    return row | {
        "dose": doses.get(step),
        "dose_mean": np.mean([*doses.values()]) if doses else None,
        "in_window": step in spec.steps,
        "horizon": step - start,
        "time_since_onset": now - problem.times[start],
        "time_since_end": max(now - problem.times[spec.steps[-1]], 0) if spec.steps else None,
        "soft": spec.intervention_type == "soft",
        "time_varying": spec.intervention_type == "time_varying",
        "self_query": problem.query_target[query] in spec.targets or step < problem.onset,
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 2, 4])
def test_features_agree_with_their_definitions(seed):
    suite = random_suite(seed, n=60)[0][::-1]
    table = suite.features(lags=3)
    expected = [
        {"suite": "mine", "episode": problem.id, "query": query} | by_definition(problem, query, 3)
        for problem in suite.problems()
        for query in range(len(problem.query_target))
    ]
    for found, wanted in zip(table.drop("y_true").iter_rows(named=True), expected, strict=True):
        assert found == pytest.approx(wanted)
    answers = suite.query(
        """SELECT if(diverged, NULL, y_true) FROM queries JOIN episodes USING (episode)
        ORDER BY episode DESC, query"""
    )
    assert table["y_true"].to_list() == answers.to_series().to_list()


@pytest.mark.slow
def test_every_suite_has_the_same_columns(demo, benchmark_folder):
    no_queries = random_suite(0)[0].where("n_queries = 0")
    suites = (demo, dotime.open_suite(benchmark_folder), random_suite(1)[0], no_queries)
    assert len({str(suite.features().schema) for suite in suites}) == 1


@pytest.mark.parametrize("lags", [0, 1.5, 10_000])
def test_lags_are_limited(demo, lags):
    with pytest.raises(dotime.UsageError, match="lags must be"):
        demo.features(lags)
