"""Doses that may have reacted to the outcome are scored only as a marked forecast."""

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

import dotime
from dotime.cli import main
from tests.support import SHARED, needs_shared

NO = np.nan  # no dose at this step
ONSET = 6


def suite_of(*doses, histories=None, onsets=None, arms=("x_int",), **arguments):
    """An episode for each list of doses, which runs from its onset to its query.

    Episodes that have one number in `histories` are cut from one run.
    """
    histories = range(len(doses)) if histories is None else histories
    onsets = onsets or [ONSET] * len(doses)
    width = np.ndim(doses[0]) + 1
    x = np.stack([np.random.default_rng(seed).normal(size=(14, width)) for seed in histories])
    driven = np.zeros(x.shape, bool)
    for run, cells, onset, own in zip(x, driven, onsets, doses, strict=True):
        levels = np.reshape(own, (len(own), -1))
        cells[onset : onset + len(own), 1:] = np.isfinite(levels)
        run[cells] = levels[np.isfinite(levels)]
    length = [onset + len(own) for onset, own in zip(onsets, doses, strict=True)]
    runs = dict.fromkeys(arms, x)
    return dotime.from_arrays(**runs, driven=driven, length=length, targets=[0], **arguments)


def is_refused(suite):
    try:
        dotime.evaluate("Mean", suite)
    except dotime.UsageError as error:
        return "may have reacted to the outcome" in str(error)
    return False


@pytest.mark.parametrize(
    ("doses", "refused"),
    [
        ([[1, 1, 1], [2, 2, 2]], False),
        ([[1, 1, 1], [2, 2, 3]], True),
        ([[1, 1, 1], [2, NO, 2]], True),
        ([[1, NO, NO], [2, NO, NO, NO]], False),  # single doses
        ([[1, 1, NO], [2, 2, NO], [3]], False),  # a fixed course
        ([[1, 1, NO, NO], [2, 2, 2, NO]], True),  # treated until it worked
        ([[[1, 5], [1, 5]], [[2, 3], [2, 3]]], False),  # two drugs at two levels
        ([[[1, 5], [1, 5]], [[2, 3], [2, 4]]], True),
        ([[[1, 5], [1, 5]], [[2, NO], [2, 3]]], True),  # a second drug is added
        ([[[1, 5]], [[2, 3]]], False),
    ],
)
def test_which_doses_change(doses, refused):
    assert is_refused(suite_of(*doses)) == refused


def test_a_soft_dose_is_what_is_added():
    x = np.random.default_rng(0).normal(size=(4, 9, 2))
    driven = np.zeros(x.shape, bool)
    driven[:, 6:, 0] = True
    assert not is_refused(dotime.from_arrays(x_int=x, driven=driven, shift=0.5 * driven))
    assert is_refused(dotime.from_arrays(x_int=x, driven=driven, shift=x))


def test_only_the_doses_that_a_model_is_shown_count():
    suite = suite_of([1, 1, 2, 3], [2, 2, NO, 2])
    for step, refused in ((ONSET + 1, False), (ONSET + 2, True)):
        for episode in (0, 1):
            asked = suite.with_queries({"episode": [episode], "var": [0], "step": [step]})
            assert is_refused(asked) == refused


@pytest.mark.parametrize(
    ("arms", "planned", "refused"),
    [
        (["x_int"], None, True),
        (["x_int"], True, False),
        (["x_int"], [True, None], True),
        (["x_obs", "x_int"], None, False),
        (["x_obs", "x_int"], False, True),
    ],
)
def test_a_declaration_overrules_the_arms(arms, planned, refused):
    suite = suite_of([1, 2], [3, 1], arms=arms, episodes={"planned": planned})
    assert is_refused(suite) == refused
    assert not is_refused(suite_of([1, 1], [3, 3], arms=arms, episodes={"planned": planned}))


@pytest.mark.parametrize(
    ("doses", "histories", "onsets", "refused"),
    [
        ([[1, 2, 3], [1, 2, 4]], [0, 0], None, False),
        ([[1, 2], [1, 3, 4]], [0, 0], None, False),
        ([[1, 2, 3], [0, 0, 0]], [0, 0], None, False),
        ([[1, 2, 3], [1, NO, 3]], [0, 0], None, False),
        ([[1, 2], [1, 2, 3]], [0, 0], None, True),  # two horizons of one log
        ([[1, 2, 3], [1, 2, 3]], [0, 0], None, True),
        ([[1, 2, 3], [2, 3, 4]], [0, 0], [6, 7], True),  # two origins
        ([[1, 2, 3], [1, 2, 4]], [0, 1], None, True),  # two patients of one hospital
        ([[1, 2, 3], [1, 2, 4]], [0, 1], [0, 0], True),
        ([[1, 2], [1, 3], [1, 4]], [0, 0, 1], None, True),
    ],
)
def test_what_counts_as_another_plan(doses, histories, onsets, refused):
    suite = suite_of(*doses, histories=histories, onsets=onsets, episodes={"unit": "one"})
    assert is_refused(suite) == refused
    if not refused:
        assert not is_refused(suite[:1])


@pytest.fixture(scope="module")
def insulin():
    rng = np.random.default_rng(0)
    glucose, insulin = np.zeros((2, 40, 30))
    for t in range(1, 30):
        glucose[:, t] = 0.9 * glucose[:, t - 1] - 0.2 * insulin[:, t - 1] + rng.normal(size=40)
        insulin[:, t] = 0.5 * glucose[:, t]
    driven = np.zeros((40, 30, 2), bool)
    driven[:, 22:, 0] = True
    return dotime.from_arrays(x_int=np.dstack([insulin, glucose]), driven=driven, targets=[1])


def test_a_log_is_refused_before_the_model_runs_but_still_gives_batches(insulin):
    both_choices = "40 of these 40 episodes .*'planned': True.* factual=True"
    with pytest.raises(dotime.UsageError, match=both_choices):
        dotime.evaluate(lambda problem: 1 / 0, insulin)
    table = insulin.query("SELECT episode, query, 0.0 AS prediction FROM queries")
    for protocol in ("default", "published"):
        with pytest.raises(dotime.UsageError, match=both_choices):
            dotime.score(table, insulin, protocol=protocol)
    assert next(iter(insulin.batches(40)))["driven"].sum() == 40 * 8


def test_a_forecast_keeps_its_mark(insulin, tmp_path):
    results = dotime.evaluate("Mean", insulin, factual=True, protocol="published")
    results.save(tmp_path / "r.parquet")
    table = results.queries.select("episode", "query", "prediction")
    assert dotime.Results.load(tmp_path / "r.parquet").run.factual
    assert dotime.score(tmp_path / "r.parquet", insulin).run.factual
    assert dotime.score(table, insulin, factual=True).run.factual
    with pytest.raises(dotime.UsageError, match="scored with factual=True"):
        results.to_submission()


@pytest.mark.slow
def test_every_table_of_a_forecast_is_marked(insulin, tmp_path):
    runs = [dotime.evaluate(model, insulin, factual=True) for model in ("Mean", "AR1")]
    runs[0].save(tmp_path / "r.parquet")
    boards = [dotime.compare(runs), dotime.compare(runs, by="horizon")]
    own = [runs[0].queries, runs[0].episodes, runs[0].by("horizon")]
    for table in (*boards, *own, pl.read_parquet(tmp_path / "r.parquet")):
        assert table["factual"].all()
    assert "nothing about" in repr(runs[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "mark"),
    [
        ("table", "factual"),
        ("json", '"factual":true'),
        ("markdown", "says nothing about their effects"),
        ("latex", "says nothing about their effects"),
    ],
)
def test_the_commands_have_the_flag(insulin, format, mark, tmp_path):
    dotime.predict("Mean", insulin).write_csv(tmp_path / "p.csv")
    suite = str(insulin.path)
    for command in (
        ["evaluate", suite, "-m", "Mean"],
        ["evaluate", suite, "-m", "Mean", "-m", "AR1"],
        ["score", str(tmp_path / "p.csv"), suite, "--by", "horizon"],
    ):
        refused = CliRunner().invoke(main, command)
        assert (refused.exit_code, "--factual" in refused.output) == (2, True)
        assert mark in CliRunner().invoke(main, [*command, "--factual", "--format", format]).stdout


@pytest.mark.slow
@needs_shared
def test_the_tumour_plans_need_no_declaration():
    data = np.load(SHARED / "tumour" / "test_sequences.npz")
    doses = np.stack([data["chemo_application"], data["radio_application"]], axis=-1)
    runs = np.dstack([data["cancer_volume"], np.pad(doses, [(0, 0), (1, 0), (0, 0)])[:, :-1]])
    length = data["sequence_lengths"] + 1
    in_plan = np.isin(length[:, None] - np.arange(runs.shape[1]), range(1, 6))[..., None]
    suite = dotime.from_arrays(
        x_int=runs,
        driven=in_plan & [False, True, True],
        queries=in_plan & [True, False, False],
        length=length,
        episodes={"unit": data["patient_ids_all_trajectories"]},
    )
    assert dotime.evaluate("AR1", suite).pooled["n"] == 5 * len(runs)
