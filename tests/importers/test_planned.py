"""Every way to declare that an episode's doses were planned."""

import numpy as np
import polars as pl
import pytest

import dotime

DECLARED = [True, False, None]


def arrays(seed=0, **more):
    x = np.random.default_rng(seed).normal(size=(3, 6, 2))
    driven = np.zeros(x.shape, bool)
    driven[:, 3:, 0] = True
    return {"x_int": x, "driven": driven, **more}


def planned(suite):
    return suite.query("SELECT planned FROM episodes ORDER BY episode")["planned"].to_list()


@pytest.mark.parametrize(
    ("episodes", "expected"),
    [
        ({}, [None] * 3),
        ({"planned": True}, [True] * 3),
        ({"Planned": DECLARED}, DECLARED),
        ({"planned": [1.0, 0.0, np.nan]}, DECLARED),
        ({"metadata": ['{"dotime": {"planned": true}}', "{}", "{}"]}, [True, None, None]),
    ],
)
def test_arrays(episodes, expected):
    assert planned(dotime.from_arrays(**arrays(episodes=episodes))) == expected


def test_a_column_of_that_name_that_is_no_flag_is_refused():
    with pytest.raises(dotime.DataError, match="planned 'elective' is neither true nor false"):
        dotime.from_arrays(**arrays(episodes={"planned": "elective"}))


@pytest.mark.parametrize("place", ["episodes", "wide", "long"])
def test_tables(place, tmp_path):
    flags = pl.DataFrame({"episode": ["a", "b", "c"], "PLANNED": ["Yes", "no", None]})
    rows = flags.join(pl.DataFrame({"time": range(4)}), how="cross").with_columns(
        dose=pl.int_range(12) % 5, level=pl.int_range(12) ** 2
    )
    if place == "long":
        rows = rows.unpivot(index=["episode", "time", "PLANNED"], variable_name="var")
    (rows.drop("PLANNED") if place == "episodes" else rows).write_csv(tmp_path / "rows.csv")
    doses = {"episode": ["a", "b", "c"], "var": "dose", "start": 2}
    described = {"episodes": flags} if place == "episodes" else {}
    suite = dotime.from_frame(tmp_path / "rows.csv", doses, **described)
    assert planned(suite) == DECLARED
    assert suite[0].n_vars == 2


def test_episodes():
    suite = dotime.from_arrays(**arrays())
    declared = suite[0]
    declared.metadata["dotime"]["planned"] = True
    again = dotime.BenchmarkSuite(suite.meta, [declared, suite[1]])
    assert planned(again) == [True, None]
    assert again[0].facts.planned


def test_a_build(tmp_path):
    built = dotime.build(
        lambda part: arrays(part, episodes={"planned": DECLARED}), 2, tmp_path / "b"
    )
    assert planned(built) == DECLARED * 2


@pytest.mark.slow
def test_copies_and_exports_keep_it(tmp_path):
    suite = dotime.from_arrays(**arrays(episodes={"planned": DECLARED}))
    assert planned(suite.save(tmp_path / "copy")) == DECLARED
    dotime.export(suite, tmp_path / "tidy")
    back = dotime.convert(tmp_path / "tidy", name="back", cache_dir=tmp_path / "cache")
    assert planned(back) == DECLARED
    assert [episode.metadata for episode in back] == [episode.metadata for episode in suite]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda episodes: episodes.with_columns(planned=True), True),
        (lambda episodes: episodes.drop("planned"), None),  # as an earlier release exported it
    ],
)
def test_an_edited_export(edit, expected, tmp_path):
    dotime.export(dotime.from_arrays(**arrays()), tmp_path / "tidy")
    file = tmp_path / "tidy" / "episodes.parquet"
    edit(pl.read_parquet(file.read_bytes())).write_parquet(file)
    back = dotime.convert(tmp_path / "tidy", name="back", cache_dir=tmp_path / "cache")
    assert planned(back) == [expected] * 3
    assert not back[0].facts.attributes
