import datetime
import unicodedata

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

import dotime
from dotime.importers import chunks
from tests.support import EPISODE_VIEWS, assert_same_views, random_suite

pytestmark = pytest.mark.usefixtures("cache")

OBSERVATIONS = pl.DataFrame(
    [
        (
            episode,
            time,
            var,
            0.0 if var == "zero" else time * 100.25 + (regime == "int") * (time > 1),
            regime,
        )
        for episode in ("007", "it's ü")
        for time in (0.5, 1.0, 2.5, 12.0)
        for var in ("dose", "level", "zero")
        for regime in ("obs", "int")
    ],
    ["episode", "time", "var", "value", "regime"],
    orient="row",
)
INTERVENTIONS = pl.DataFrame(
    {"episode": ["007", "it's ü"], "var": "dose", "time": 2.5, "value": 251.625}
)


@pytest.mark.slow
def test_names_are_kept_zeros_are_data_and_absent_cells_are_missing():
    rows = OBSERVATIONS[1:].sample(fraction=1, shuffle=True, seed=0)
    suite = dotime.from_frame(rows, interventions=INTERVENTIONS)
    assert [episode.name for episode in suite] == ["007", "it's ü"]
    assert suite["007"].obs_times.tolist() == [0.5, 1, 2.5, 12]
    assert suite.query("SELECT DISTINCT var, name, role FROM variables ORDER BY 1").rows() == [
        (0, "dose", "treatment"),
        (1, "level", "observed"),
        (2, "zero", "observed"),
    ]
    missing = suite.query("SELECT episode, step, var, regime FROM observations WHERE value IS NULL")
    assert missing.rows() == [(0, 0, 0, "obs")]
    asked = suite[1:].query("SELECT var, time, effect FROM queries")
    assert asked.rows() == [(1, 12, 1)]
    assert dotime.validate(suite)


def test_windows_queries_and_attributes():
    suite = dotime.from_frame(
        OBSERVATIONS,
        pl.DataFrame(
            {"episode": ["007", "it's ü"], "var": "dose", "start": [1, 2], "end": [3, None]}
        ),
        queries={"Episode": ["007"], "Var": ["level"], "Time": [2.5]},
        episodes={
            "episode": ["007", "it's ü"],
            "structure": "trial",
            "unit": 1,
            "Site": ["a", "b"],
        },
    )
    sql = (
        "SELECT onset_step, last_step, n_queries, structure, unit, metadata->>'Site' FROM episodes"
    )
    assert suite.query(sql).rows() == [(1, 2, 1, "trial", "1", "a"), (2, 3, 0, "trial", "1", "b")]
    np.testing.assert_array_equal(suite[0].intervention([1, 2]).ravel(), [100.25, 251.625])


def test_names_that_differ_in_case_alone_can_be_two_variables():
    rows = OBSERVATIONS.with_columns(pl.col("var").replace("zero", "Level"))
    assert dotime.from_frame(rows, INTERVENTIONS)[0].n_vars == 3


@pytest.mark.slow
def test_times_that_differ_by_rounding_are_one_time():
    nudged = OBSERVATIONS.with_columns(pl.col("time") * (1 + 1e-15 * (pl.col("regime") == "int")))
    assert_same_views(*(dotime.from_frame(rows, INTERVENTIONS) for rows in (nudged, OBSERVATIONS)))


def test_a_missing_last_value_is_counted_not_dropped():
    rows = OBSERVATIONS.remove(episode="007", time=12, var="level")
    assert (
        dotime.evaluate("Mean", dotime.from_frame(rows, INTERVENTIONS)).pooled["n_without_truth"]
        == 1
    )


@pytest.mark.slow
def test_attributes_keep_their_meaning():
    episodes = {"episode": ["007", "it's ü"], "unit": ["1", None], "length": [9, 9]}
    suite = dotime.from_frame(OBSERVATIONS, INTERVENTIONS, episodes=episodes)
    assert suite.query("SELECT count(DISTINCT unit) FROM episodes").item() == 2
    assert suite[0].metadata["length"] == 9
    with pytest.raises(dotime.DataError, match="'graph' means something else"):
        dotime.from_frame(OBSERVATIONS, INTERVENTIONS, episodes=episodes | {"graph": "a"})


@pytest.mark.slow
def test_every_table_in_a_folder_is_read_and_time_zones_are_honoured(tmp_path):
    start = pl.lit(datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC))
    stamp = (start + pl.duration(milliseconds=pl.col("time") * 1000)).dt.convert_time_zone(
        "Asia/Tokyo"
    )
    for name, rows in (
        ("a", OBSERVATIONS[:24]),
        ("b", OBSERVATIONS[24:]),
        ("Interventions", INTERVENTIONS),
    ):
        rows.with_columns(time=stamp).write_csv(tmp_path / f"{name}.csv")
    assert_same_views(dotime.convert(tmp_path), dotime.from_frame(OBSERVATIONS, INTERVENTIONS))


def test_dates_are_seconds_since_1970():
    day = (pl.lit(datetime.date(1970, 1, 1)) + pl.duration(days=pl.col("time") * 2)).alias("time")
    suite = dotime.from_frame(OBSERVATIONS.with_columns(day), INTERVENTIONS.with_columns(day))
    assert (suite[0].obs_times / 86400).tolist() == [1, 2, 5, 24]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_an_export_comes_back_with_the_same_rows(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(chunks, "CHUNK_CELLS", 300)
    suite, _ = random_suite(seed)
    dotime.export(suite, tmp_path / "tidy")
    assert_same_views(suite, dotime.convert(tmp_path / "tidy"))
    assert pq.read_schema(tmp_path / "tidy" / "episodes.parquet").field("metadata").type == "string"


@pytest.mark.slow
def test_an_exported_selection_and_scenarios_come_back(benchmark_folder, tmp_path):
    part = dotime.open_suite(benchmark_folder)[1::2]
    dotime.export(part, tmp_path / "tidy", views=EPISODE_VIEWS)
    back = dotime.convert(tmp_path / "tidy")
    assert_same_views(part.save(tmp_path / "saved"), back)
    assert (
        back["Low/B"].scenario.train_states.tolist() == part["Low/B"].scenario.train_states.tolist()
    )


@pytest.mark.parametrize(
    ("observations", "interventions", "message"),
    [
        (
            pl.concat([OBSERVATIONS, OBSERVATIONS[-1]]),
            INTERVENTIONS,
            "episode \"it's ü\": duplicate cell: time 12.0, var 'zero', regime 'int'",
        ),
        (
            OBSERVATIONS.filter((pl.col("episode") != "007") | (pl.col("regime") == "obs")),
            INTERVENTIONS,
            "episode '007': has an intervention, but its observations have no 'int' arm",
        ),
        (OBSERVATIONS.drop("value"), INTERVENTIONS, "lacks the column value"),
        (OBSERVATIONS.with_columns(regime=pl.lit("x")), INTERVENTIONS, "must be 'obs' or 'int'"),
        (OBSERVATIONS.with_columns(suite="episode"), INTERVENTIONS, "mixes the suites"),
        (OBSERVATIONS.with_columns(value=pl.lit("high")), INTERVENTIONS, "'high' is not a number"),
        (
            pl.concat([OBSERVATIONS[0].with_columns(var=pl.lit("Dose")), OBSERVATIONS[1:]]),
            INTERVENTIONS,
            "'Dose' and 'dose' never occur at the same time",
        ),
        (OBSERVATIONS, INTERVENTIONS.with_columns(end=12), "needs the columns start and end"),
        (
            OBSERVATIONS,
            INTERVENTIONS.rename({"time": "start", "value": "until"}),
            "needs the columns start and end",
        ),
        (OBSERVATIONS, INTERVENTIONS.with_columns(start=1, end=3), "a start, and a time"),
        (OBSERVATIONS, INTERVENTIONS.drop("time").with_columns(start=0), "always treated or never"),
        (OBSERVATIONS, INTERVENTIONS.drop("time").with_columns(start=13), "no intervention starts"),
        (
            OBSERVATIONS,
            INTERVENTIONS.with_columns(type=pl.lit("soft"), value=None),
            "needs its value",
        ),
        (
            OBSERVATIONS.with_columns(value=pl.when(regime="obs").then("value")),
            INTERVENTIONS,
            "has no value in its 'int' arm",
        ),
        (OBSERVATIONS, INTERVENTIONS[1:], "episode '007': has no intervention"),
        (OBSERVATIONS[:24], INTERVENTIONS, 'episode "it\'s ü" has no observations'),
        (OBSERVATIONS, INTERVENTIONS.with_columns(time=2.4), "no observations at time 2.4"),
        (OBSERVATIONS, INTERVENTIONS.with_columns(var=pl.lit("does")), "has no variable 'does'"),
        (OBSERVATIONS, pl.concat([INTERVENTIONS] * 2), "driven twice"),
        (OBSERVATIONS, INTERVENTIONS.with_columns(type=pl.lit("firm")), "needs one type"),
    ],
)
def test_bad_tables_are_refused_with_the_episode_and_cause(observations, interventions, message):
    with pytest.raises(dotime.DataError, match=message):
        dotime.from_frame(observations, interventions)


SAVED_AS = {
    "clean": lambda frame: frame.write_csv(),
    "mac accents": lambda frame: unicodedata.normalize("NFD", frame.write_csv()),
    "european": lambda frame: frame.write_csv(separator=";", decimal_comma=True),
    "quoted decimal commas": lambda frame: frame.write_csv(decimal_comma=True),
    "tabs and case": lambda frame: frame.rename(lambda name: f" {name.title()}").write_csv(
        separator="\t"
    ),
    "excel": lambda frame: (
        "\ufeffsep=,\r\nTrial 3,,\r\n\r\n" + frame.write_csv(line_terminator=",\r\n,,,\r\n\r\n")
    ),
    "thousands": lambda frame: frame.write_csv(separator=";", decimal_comma=True).replace(
        "1203", "1.203"
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("style", SAVED_AS)
def test_a_csv_as_a_spreadsheet_saves_it_reads_like_the_frame(tmp_path, style):
    for name, frame in (("runs [1].CSV", OBSERVATIONS), ("doses.csv", INTERVENTIONS)):
        (tmp_path / name).write_bytes(SAVED_AS[style](frame).encode())
    suite = dotime.convert(tmp_path / "runs [1].CSV", interventions=tmp_path / "doses.csv")
    assert_same_views(suite, dotime.from_frame(OBSERVATIONS, INTERVENTIONS))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"episode;time;var;value;regime\n0;1;0;1.234;obs", "could mark decimals or thousands"),
        (b"episode;time;var;value;regime\n0;1,5;0;1.5;obs", "mixes decimal points"),
        (
            b"Title\nepisode,time,var,value,regime\n\n0,1,0,x,obs",
            "line 4: value 'x' is not a number",
        ),
        (b"episode,time,var,value,regime\n0,1,0,1,5,obs", "line 2 has more cells"),
        (b"episode,time,var,regime\n0,1,0,obs", "lacks the column value"),
        (b"episode,time,var,value,Value,regime\n", "twice"),
        ("episode,time,var,value,regime\n".encode("utf-16"), "not UTF-8"),
        (b"", "found no header"),
    ],
)
def test_an_ambiguous_or_broken_csv_is_refused(tmp_path, content, message):
    (tmp_path / "runs.csv").write_bytes(content)
    with pytest.raises(dotime.DataError, match=rf"runs\.csv: .*{message}"):
        dotime.convert(tmp_path / "runs.csv", interventions=INTERVENTIONS)
