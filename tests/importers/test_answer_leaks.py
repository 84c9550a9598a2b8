"""A variable that never changes is refused if it equals the answers, and stays otherwise."""

import numpy as np
import polars as pl
import pytest

import dotime
from dotime.format import writer
from tests.importers.test_builder import plans, rows

OUTCOME = np.random.default_rng(0).normal(size=(20, 12))
FINAL = OUTCOME[:, -1:]
STEPS = np.arange(12)
REFUSAL = "'extra' never changes .* equals the answers for 'y'"


@pytest.fixture(params=[7, 1000], autouse=True)
def _any_cut(request, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_EPISODES", request.param)


def beside(extra, outcome=OUTCOME):
    runs = np.dstack(np.broadcast_arrays(1.0 * (STEPS >= 8), outcome, extra))
    return plans(runs, [8] * 20) | {"var_names": ["dose", "y", "extra"]}


@pytest.mark.parametrize(
    "given",
    [
        beside(FINAL),
        beside(FINAL) | {"targets": ["y"], "drivers": ["extra"]},
        beside(FINAL) | {"queries": np.tile(np.c_[0 * STEPS, STEPS > 8, 0 * STEPS], (20, 1, 1))},
        beside(FINAL) | {"x_obs": beside(FINAL, OUTCOME + (STEPS > 8))["x_int"]},
        beside(FINAL.astype(np.float32)),
        beside(np.where(STEPS == 2, FINAL, np.nan)),
        beside(np.where(np.arange(20)[:, None] % 3, FINAL, np.nan)),
        beside(FINAL > 0, OUTCOME > 0),
    ],
    ids=["plain", "driver", "horizons", "two arms", "float32", "once", "with gaps", "flag"],
)
def test_a_copy_of_the_answers_is_refused(given):
    with pytest.raises(dotime.DataError, match=REFUSAL):
        rows(**given)


@pytest.mark.parametrize(
    "given",
    [
        beside(np.arange(20)[:, None] + 40),
        beside(OUTCOME[:, :1]),
        beside(np.vstack([FINAL[:-1], 0])),
        beside(0, OUTCOME * (STEPS < 11)),
        beside(np.where(STEPS == 11, FINAL, np.nan)),
        beside(FINAL) | {"hidden": ["extra"]},
    ],
    ids=["age", "baseline", "all but one", "no event", "only at the end", "hidden"],
)
def test_other_constants_stay(given):
    assert rows(**given)["n_vars"] == [3] * 20


@pytest.mark.usefixtures("cache")
def test_a_copy_that_a_table_keeps_as_a_variable_is_refused():
    table = pl.DataFrame(
        {"episode": np.arange(20).repeat(12), "time": np.tile(STEPS, 20), "dose": 0}
        | {"y": OUTCOME.ravel(), "extra": FINAL.repeat(12)}
    )
    doses = {"episode": range(20), "var": "dose", "start": 8}
    with_gap = table.with_columns(pl.when(pl.col("time") != 3).then("extra"))
    for given, options in ((table, {"edges": [("y", "extra", 0)]}), (with_gap, {})):
        with pytest.raises(dotime.DataError, match=REFUSAL):
            dotime.from_frame(given, doses, **options)
