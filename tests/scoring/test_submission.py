import json

import pytest

import dotime
from tests.support import ROOT, SHARED, needs_shared, row, write_release


def flat(document, prefix=""):
    """Each value by its path."""
    found = {}
    for key, value in document.items():
        found |= (
            flat(value, f"{prefix}{key}/") if isinstance(value, dict) else {prefix + key: value}
        )
    return found


def assert_same_entry(ours, theirs):
    """The reference computes its scores in float32."""
    expected = flat(theirs | {"package_version": dotime.__version__})
    assert flat(ours) == {
        key: pytest.approx(value, rel=1e-6, abs=1e-6) if isinstance(value, float) else value
        for key, value in expected.items()
    }


@pytest.mark.slow
@needs_shared
def test_mean_on_the_continuous_suite_equals_the_publishers_entry(tmp_path):
    suite = SHARED / "released" / "dot-Continuous-v1-1.0.0"
    dotime.evaluate("Mean", suite, protocol="published").save(tmp_path / "r.parquet")
    ours = json.loads(json.dumps(dotime.Results.load(tmp_path / "r.parquet").to_submission()))
    theirs = json.loads((SHARED / "submission-mean-continuous.json").read_text())
    assert_same_entry(ours, theirs)
    assert list(flat(ours)) == list(flat(theirs))


@pytest.mark.slow
def test_quantiles_are_entered_by_their_median_and_a_self_report_is_marked(demo):
    band = dotime.evaluate(
        lambda _: {0.1: -1, 0.5: 1, 0.9: 2}, demo, protocol="published", name="m"
    )
    ones = demo.query("SELECT episode, 1 AS prediction FROM queries")
    scored = dotime.score(ones, demo, protocol="published", name="m")
    assert scored.to_submission() == band.to_submission() | {"self_reported": True}
    assert "self_reported" not in band.to_submission()


def test_constant_targets_fail_the_check_and_are_valid_json(tmp_path):
    suite = write_release(tmp_path / "s", [row(0, structure="back_door")] * 3)
    entry = dotime.evaluate("Mean", suite, protocol="published").to_submission()
    assert json.loads(json.dumps(entry, allow_nan=False))["pooled"]["r2"] is None
    assert not entry["target_qa"]["passed"]
    assert "pooled y_int_level: the values do not vary" in entry["target_qa"]["problems"]
    assert "back_door y_int_level: the values do not vary" in entry["target_qa"]["notes"]


@pytest.mark.slow
def test_anything_but_the_published_task_is_refused(demo, tmp_path):
    def published(model="Mean", suite=demo, **options):
        return dotime.evaluate(model, suite, protocol="published", **options)

    asked = demo.with_queries("SELECT episode, var, step FROM queries WHERE episode > 0")
    for cause, results in {
        "protocol": dotime.evaluate("Mean", demo),
        "a selection": published(suite=demo[1:]),
        "other queries": published(suite=asked),
        "failed on 1 episodes": published(lambda problem: 1 / problem.id, on_error="record"),
        "in sample": published(in_sample=True),
        "not the published shards": published(
            suite=demo[:5].save(tmp_path / "s", name="dot-Continuous-v1")
        ),
        "protocol|earlier": dotime.Results.load(ROOT / "tests/stored/results-format-1.parquet"),
    }.items():
        with pytest.raises(dotime.UsageError, match=f"cannot be submitted.*({cause})"):
            results.to_submission()
