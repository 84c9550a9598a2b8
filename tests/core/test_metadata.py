import dataclasses
import json

import numpy as np
import pytest

import dotime
from dotime.core.facts import Facts
from dotime.core.metadata import metadata_json, read_facts, with_facts
from tests.support import ROOT, arms, intervention, row, suite_of, write_release

OWN_KEYS = {
    "schedule": "weekly",
    "observation": {"measurement": {"unit": "mg"}},
    "interfere": {"displaced": "no"},
    "driver": "Ann",
}


def with_metadata(episode, **keys):
    return dataclasses.replace(episode, metadata=episode.metadata | keys)


@pytest.mark.parametrize("seed", range(50))
def test_facts_come_back_whatever_the_other_keys_say(seed):
    rng = np.random.default_rng(seed)
    choices = {
        "name": ["a"],
        "variant": ["v"],
        "unit": ["1"],
        "tier": [2],
        "query_steps": [(), (3, 4)],
        "clean_y_obs": [(1.5, None)],
        "last_step": [0, 9],
        "diverged": [True, False],
        "absent_arm": ["obs", "int"],
        "shared_noise": [True, False, "unknown"],
        "measurement_noise": [True],
        "var_names": [("a", "b")],
        "edges": [((0, 1, 1),)],
        "hidden": [(1,)],
        "drivers": [(1, 0)],
        "obs_columns": [(1, 0)],
        "static": [("age",)],
    }
    facts = Facts(**{k: v[rng.integers(len(v))] for k, v in choices.items() if rng.random() < 0.5})
    others = OWN_KEYS | {"latent_row": 3, "obs_cell": "c", "dotime": {"shared_noise": None}}
    metadata = {key: value for key, value in others.items() if rng.random() < 0.5}
    written = json.loads(metadata_json(with_facts(metadata, facts)))
    for stored in (True, False):
        assert read_facts(written, stored=stored)._replace(attributes={}) == facts


@pytest.mark.slow
def test_a_users_own_keys_change_nothing(demo, tmp_path):
    mine = suite_of([with_metadata(demo[0], **OWN_KEYS)])
    for suite in (mine, mine.save(tmp_path / "s"), suite_of(list(mine))):
        assert suite.query("SELECT variant FROM episodes").item() is None
        assert suite.query("SELECT bool_and(exact) FROM effects").item()
        assert suite[0].metadata.items() >= OWN_KEYS.items()
        assert suite[0].facts.default_metric is None


def test_the_publishers_keys_keep_their_meaning_in_a_copy(tmp_path):
    metadata = {
        "query_time_idx": [7],
        "schedule": "poisson",
        "observation": {"measurement": {"snr": 3}},
    }
    theirs = dotime.open_suite(write_release(tmp_path, [row(metadata=metadata)]))
    for suite in (theirs, suite_of(list(theirs))):
        assert suite.query("SELECT variant FROM episodes").item() == "poisson"
        assert not suite.query("SELECT bool_or(exact) FROM effects").item()


@pytest.mark.slow
@pytest.mark.parametrize(("text", "flag"), [("false", False), ("no", False), ("true", True)])
def test_a_flag_given_as_text_means_what_it_says(demo, text, flag):
    driver = {"column": 1, "known_future": text, "observed": "true"}
    episode = with_metadata(demo[0], diverged=text, driver=driver, dotime={"shared_noise": text})
    suite = suite_of([episode])
    assert suite.query("SELECT diverged, shared_noise FROM episodes").row(0) == (flag, flag)
    assert next(suite.problems()).drivers == [1] * flag
    with pytest.raises(dotime.DataError, match=r"episode 0: metadata_json\.diverged"):
        suite_of([with_metadata(demo[0], diverged="perhaps")])


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        ({"edges": [[0, 3, 1]]}, r"edges has \[0, 3, 1\], but there are 3 variables and 0 latent"),
        ({"edges": [[4, 0, 1]], "latent": ["u"]}, r"edges has \[4, 0, 1\]"),
        ({"columns": ["a", "b"]}, "columns has 2 names for 3 variables"),
    ],
)
def test_a_graph_that_fits_no_variable_is_refused(demo, tmp_path, graph, cause):
    with pytest.raises(dotime.DataError, match=f"episode 1: metadata.graph.{cause}"):
        suite_of([demo[0], with_metadata(demo[1], graph=graph)])
    rows = [row(metadata={"query_time_idx": [7], "graph": graph})]
    with pytest.raises(dotime.DataError, match=f"parquet: episode 0: metadata.graph.{cause}"):
        dotime.open_suite(write_release(tmp_path, rows))


def test_values_that_could_be_one_a_time_or_one_a_target_are_refused(tmp_path):
    with pytest.raises(dotime.DataError, match="one a time or one a target"):
        dotime.InterventionSpec([0, 1], [5, 6], "hard", [1.0, 2.0])
    cell = intervention([0, 1], [5, 6], value={"kind": "tensor", "data": [1, 2]})
    with pytest.raises(dotime.DataError, match=r"episode 0: .* one a time or one a target"):
        dotime.open_suite(write_release(tmp_path, [row(intervention_json=cell)]))
    by_step = dotime.InterventionSpec([0, 1], [5, 6], "time_varying", lambda step: step)
    assert by_step.to_dict()["values"]["data"] == [[5, 5], [6, 6]]


@pytest.mark.slow
def test_a_stated_unit_never_merges_with_an_episodes_id(demo, tmp_path):
    units = ["1", None, "1", "episode 1", None]
    suite = suite_of([with_metadata(demo[i], dotime={"unit": u}) for i, u in enumerate(units)])
    sql = "SELECT list(episode ORDER BY episode) FROM episodes GROUP BY unit ORDER BY 1"
    assert suite.query(sql).to_series().to_list() == [[0, 2], [1], [3], [4]]
    renumbered = suite.take([0, 4]).save(tmp_path / "s")
    exported = dotime.convert(dotime.export(suite, tmp_path / "t"), out=tmp_path / "back")
    assert renumbered.query(sql).to_series().to_list() == [[0], [1]]
    assert exported.query(sql).equals(suite.query(sql))


@pytest.mark.slow
def test_a_masked_cell_is_missing(demo):
    x_obs = np.ma.masked_greater(demo[0].x_obs, 0)
    for mask in (None, np.ones(x_obs.shape, bool)):
        suite = suite_of([dataclasses.replace(demo[0], x_obs=x_obs, obs_mask=mask)])
        sql = "SELECT count(value), max(value) FROM observations WHERE regime = 'obs'"
        assert suite.query(sql).row(0) == (x_obs.count(), x_obs.max())
        assert dotime.validate(suite)
    with pytest.raises(dotime.DataError, match="episode 0: expected real numbers"):
        suite_of([dataclasses.replace(demo[0], x_obs=arms(length=60)[0] * 1j)])


@pytest.mark.slow
def test_what_the_first_release_let_through_still_opens(tmp_path):
    """It stored a unit "0" by leaving it out of episode 0, and checked neither of the others."""
    suite = dotime.open_suite(ROOT / "tests" / "stored" / "suite-format-1-lenient")
    assert suite.query("SELECT unit, variant, diverged FROM episodes ORDER BY episode").rows() == [
        ("0", None, False),
        ("0", "weekly", False),
        ("2", None, False),
    ]
    sql = "SELECT step, var, value FROM interventions WHERE episode = 2 ORDER BY ALL"
    assert suite.query(sql).rows() == [(5, 0, 1), (5, 1, 1), (6, 0, 2), (6, 1, 2)]
    assert "Episode 1: metadata.graph.edges" in suite.query("SELECT caveats FROM suites").item()[0]
    assert [failure.episodes for failure in dotime.validate(suite).failures] == [[1, 2]]
    assert list(suite.take([2]).save(tmp_path / "s")) == [suite[2]]


def test_an_interfere_files_descriptive_keys_are_attributes(benchmark_folder):
    assert dotime.open_suite(benchmark_folder)[0].facts.attributes == {
        "model_description": "Wilson\u2013Cowan",
        "date_created": "today",
        "target_idx": 2,
    }
