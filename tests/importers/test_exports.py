"""An export goes through the same builder as a user's tables, and still comes back as it was."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import dotime
from tests.importers.round_trip import assert_survives
from tests.simulators import make

pytestmark = pytest.mark.usefixtures("cache")


@pytest.mark.slow
def test_episodes_that_a_users_tables_may_not_have_come_back(demo, tmp_path):
    untreated, unknown_shift, empty, unsorted = demo[:4]
    doses = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    episodes = [
        replace(untreated, intervention=dotime.InterventionSpec([], [], "hard", 0.0)),
        replace(unknown_shift, intervention=dotime.InterventionSpec([0], [30], "soft", np.nan)),
        replace(empty, x_obs=empty.x_obs * np.nan),
        replace(unsorted, intervention=dotime.InterventionSpec([1, 0], [7, 8, 9], "soft", doses)),
    ]
    assert_survives(dotime.BenchmarkSuite(demo.meta, episodes), tmp_path)


@pytest.mark.slow
def test_answers_that_differ_from_their_cells_by_rounding_come_back(demo, tmp_path):
    episodes = [replace(one, y_true=one.y_true.astype(float) * (1 + 2e-7)) for one in demo[:3]]
    suite = dotime.BenchmarkSuite(demo.meta, episodes)
    back = dotime.convert(dotime.export(suite, tmp_path / "tidy"))
    answers = "SELECT y_true FROM queries ORDER BY episode, query"
    assert back.query(answers).equals(suite.query(answers))
    assert [one.y_true.tolist() for one in back] == [one.y_true.tolist() for one in suite]


@pytest.mark.slow
def test_no_unit_is_inferred_anew(demo, tmp_path):
    twins = dotime.BenchmarkSuite(demo.meta, [demo[0], demo[0]])
    back = dotime.convert(dotime.export(twins, tmp_path / "tidy"))
    assert back.query("SELECT unit FROM episodes ORDER BY 1")["unit"].to_list() == ["0", "1"]


def test_edited_labels_overrule_the_metadata(demo, tmp_path):
    file = dotime.export(demo[:3], tmp_path / "tidy") / "episodes.parquet"
    edits = {"tier": 0, "shared_noise": False, "unit": pl.lit("ward")}
    pl.read_parquet(file.read_bytes()).with_columns(**edits).write_parquet(file)
    facts = [episode.facts for episode in dotime.convert(file.parent)]
    assert {(one.tier, one.shared_noise, one.unit) for one in facts} == {(0, False, "ward")}


@pytest.mark.slow
def test_an_attribute_in_the_metadata_can_be_made_static(tmp_path):
    suite = dotime.from_arrays(**make(0), episodes={"age": np.arange(40)})
    views = ["observations", "interventions", "queries", "episodes"]
    tidy = dotime.export(suite, tmp_path / "tidy", views=views)
    assert dotime.convert(tidy, static=["age"])[0].facts.static == ("age",)
    with pytest.raises(dotime.UsageError, match="no table has the column 'height'"):
        dotime.convert(tidy, name="other", static=["height"])
