"""The published suites' traps, each on rows whose right answer is known."""

import json

import numpy as np
import pytest

import dotime
from tests.support import (
    arms,
    assert_engines_agree,
    assert_same_views,
    intervention,
    row,
    write_release,
)

CLOCK = np.array([1, 2, 4, 5, 9, 10, 12, 17, 18, 21.0])
QUERY_TIME = {"step": 7.0, "index/T": 0.7, "index/(T-1)": 7 / 9, "time/span": 16 / 20}


@pytest.fixture
def opened(tmp_path):
    """Open rows as a suite, and check that both engines and a renamed copy agree about it."""

    def open_rows(*rows, repair=True, **manifest):
        suite = dotime.open_suite(write_release(tmp_path / "s", rows, **manifest), repair=repair)
        assert_engines_agree(suite)
        copy = suite.save(tmp_path / "copy", name="renamed", overwrite=True)
        assert_same_views(suite, copy, ignore=("suite", "metadata"))
        return suite

    return open_rows


def column(suite, name, view="episodes"):
    return suite.scan(view).collect()[name].to_list()


@pytest.mark.slow
@pytest.mark.parametrize("registered", [True, False])
@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("dot-Generic-100k", "step"),
        ("dot-SeasonalTrend-v1", "index/T"),
        ("dot-Continuous-v1", "index/(T-1)"),
        ("dot-ContinuousIrregular-v1", "time/span"),
    ],
)
def test_a_query_row_follows_the_suites_encoding(opened, name, encoding, registered):
    clock = {"obs_times": CLOCK.tolist()} if encoding == "time/span" else {}
    cells = row(metadata={}, query_time=[float(np.float32(QUERY_TIME[encoding]))], **clock)
    suite = opened(cells, name=name if registered else "unheard-of")
    assert column(suite, "step", "queries") == suite[0].query_time_idx.tolist() == [7]
    assert column(suite, "effect") == [1]


@pytest.mark.slow
def test_y_true_settles_an_encoding_and_otherwise_it_is_an_error(opened):
    assert opened(row(step=9, metadata={}, query_time=[1.0]))[0].query_time_idx == [9]
    assert opened(row(step=1, metadata={}, query_time=[1.0]))[0].query_time_idx == [1]
    with pytest.raises(dotime.DataError, match=r"could mean .*query_time_idx"):
        opened(row(x=(np.ones((10, 3)),) * 2, metadata={}, query_time=[1.0]))


@pytest.mark.slow
def test_the_effect_uses_the_latent_level_and_never_y_causal_effect(opened):
    level = arms()[1][7, 2]
    metadata = {"query_time_idx": [7], "y_causal_effect": [99]}
    suite = opened(row(metadata=metadata), row(metadata=metadata | {"y_obs_latent": [level - 3]}))
    assert column(suite, "effect") == [1, 3]
    exact = suite.query("SELECT episode, bool_and(exact) FROM effects ORDER BY 1")
    assert exact.rows() == [(0, True), (1, False)]


@pytest.mark.slow
@pytest.mark.parametrize("published", [True, False])
def test_zeros_are_placeholders_only_under_a_published_name(opened, published):
    x_obs, x_int = arms()
    hidden = [1, 0, 1]
    suite = opened(
        row(x=(x_obs, x_int * 0)),
        row(x=(x_obs * 0, x_int)),
        row(x=(x_obs * hidden, x_int * hidden)),
        name="dot-Generic-100k" if published else "mine",
    )
    nulls = suite.query(
        "SELECT episode, regime, count(*) FROM observations WHERE value IS NULL ORDER BY ALL"
    )
    expected = [(0, "int", 30), (1, "obs", 30), (2, "int", 10), (2, "obs", 10)]
    assert nulls.rows() == (expected if published else [])
    assert column(suite, "diverged") == [published, published, False]
    assert [effect is None for effect in column(suite, "effect")] == [published, published, False]
    assert ("hidden" in column(suite, "role", "variables")) == published
    assert not suite[0].x_int.any()


@pytest.mark.slow
def test_metadata_marks_placeholders_under_any_name(opened):
    x_obs, x_int = arms()
    suite = opened(
        row(x=(x_obs, x_int * 0), metadata={"query_time_idx": [7], "diverged": True}),
        row(metadata={"query_time_idx": [7], "graph": {"hidden": [1]}}),
    )
    assert column(suite, "y_true", "queries") == [None, x_int[7, 2]]
    assert suite.query("SELECT count(value) FROM observations WHERE episode = 1").item() == 40


def identifiability(*, faulty):
    x_obs, x_int = arms(n_vars=4)
    x_int[:, 1] = 0
    stored = np.empty_like(x_obs)
    stored[:, [2, 0, 1, 3]] = x_obs
    x_obs[:, 1] = 0
    metadata = {"y_causal_effect": [x_int[7, 2] if faulty else 1.0]}
    x = (stored if faulty else x_obs, x_int)
    cells = row(x=x, structure="instrumental_variable", metadata=metadata, query_time=[0.7])
    return cells, x_obs


@pytest.mark.slow
@pytest.mark.parametrize("faulty", [True, False])
def test_identifiability_1_0_0_is_repaired_exactly_once(opened, tmp_path, faulty):
    cells, x_obs = identifiability(faulty=faulty)
    suite = opened(cells, name="dot-Identifiability-v1")
    same_name = suite.save(tmp_path / "again").save(tmp_path / "and again")
    by_another_program = opened(cells | {"x_obs": x_obs.ravel().tolist()}, name=suite.meta.name)
    for version in (dotime.open_suite(tmp_path / "again"), same_name, by_another_program):
        np.testing.assert_array_equal(version[0].x_obs, x_obs)
        assert column(version, "effect") == [1]


@pytest.mark.slow
def test_an_unrepaired_copy_remembers_its_repair(opened, tmp_path):
    cells, x_obs = identifiability(faulty=True)
    as_stored = opened(cells, name="dot-Identifiability-v1", repair=False)
    assert as_stored[0].x_obs.ravel().tolist() == cells["x_obs"]
    np.testing.assert_array_equal(dotime.open_suite(tmp_path / "copy")[0].x_obs, x_obs)


@pytest.mark.slow
def test_shared_noise_is_unknown_without_history_or_with_a_zeroed_arm(opened):
    x_obs, x_int = arms()
    x_obs[0, 0] = x_int[0, 0] = np.nan
    differs = x_int.copy()
    differs[4, 2] += 1
    suite = opened(
        row(x=(x_obs, x_int), obs_times=None),
        row(x=(x_obs, differs)),
        row(x=(x_obs, np.nan_to_num(x_int))),
        row(x=(x_obs, x_int * 0)),
        row(intervention_json=intervention(times=[0])),
        name="dot-Wide-v1",
    )
    assert column(suite, "shared_noise") == [True, False, False, None, None]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "last"), [("dot-Continuous-v1", 7), ("dot-Observed-v1", 5)])
def test_a_continuous_window_lasts_while_the_target_is_held(opened, name, last):
    x_obs, x_int = arms()
    x_int[[5, 6, 7, 9], 0] = 2
    suite = opened(row(x=(x_obs, x_int)), name=name)
    assert (suite[0].intervention.times, suite[0].intervention.window) == ([5], range(5, last + 1))
    assert column(suite, "step", "interventions") == list(range(5, last + 1))
    assert sum(column(suite, "in_window", "effects")) == 3 * (last - 4)


@pytest.mark.slow
def test_self_queries_units_variants_and_aliases(opened):
    metadata = {"query_time_idx": [7], "latent_row": 4, "obs_cell": "snr3", "graph": "free text"}
    suite = opened(row(var=0, structure="rct_no_confounding"), row(metadata=metadata, scm_id=-1))
    assert suite.query(
        "SELECT self_query, unit, variant, structure, scm_id FROM episodes"
    ).rows() == [
        (True, "0", None, "bi_variate", 0),
        (False, "4", "snr3", None, None),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "edges"),
    [
        ("dot-Identifiability-v1", [("A", "M", 1), ("M", "Y", 0)]),
        ("dot-Continuous-v1", [("A", "M", 1), ("M", "Y", 1)]),
        ("mine", []),
    ],
)
def test_a_published_structure_fixes_the_graph(opened, name, edges):
    suite = opened(row(structure="mediator"), name=name)
    found = suite.query("SELECT src_name, dst_name, lag FROM edges WHERE src <> dst ORDER BY ALL")
    assert found.rows() == edges


@pytest.mark.slow
def test_latent_nodes_have_a_name_and_no_column_and_drivers_a_role(opened):
    graph = {"columns": ["a", "d", "y"], "latent": ["u"], "edges": [[3, 2, 2]]}
    driver = {"column": 1, "observed": True, "known_future": True}
    suite = opened(row(metadata={"query_time_idx": [7], "graph": graph, "driver": driver}))
    assert suite.query("SELECT * EXCLUDE (suite, episode) FROM edges").row(0) == (
        None,
        2,
        "u",
        "y",
        2,
    )
    assert column(suite, "role", "variables") == ["treatment", "driver", "observed"]
    assert json.loads(column(suite, "metadata")[0])["graph"] == graph


@pytest.mark.slow
def test_a_masked_cell_is_missing_even_if_it_holds_a_number(opened):
    mask = np.ones((10, 3), bool)
    mask[7, 2] = False
    suite = opened(row(obs_mask=mask.ravel().tolist()))
    assert suite.query("SELECT step, var FROM observations WHERE value IS NULL").rows() == [(7, 2)]
    assert column(suite, "effect") == [None]


@pytest.mark.parametrize(("value", "dtype"), [(0.5, np.float32), (0.1, np.float64)])
def test_arrays_are_float32_only_where_that_is_exact(tmp_path, value, dtype):
    x_obs, x_int = arms()
    x_int[-1, -1] = value
    suite = dotime.open_suite(write_release(tmp_path, [row()], [row(x=(x_obs, x_int))]))
    assert suite[0].x_obs.dtype == dtype
    assert suite[1].x_int[-1, -1] == value
