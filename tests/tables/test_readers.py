"""Tables as other programs write them give the right episodes, or an error with the cause."""

import bz2
import gzip
import lzma
import zipfile
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from polars import col

import dotime
from dotime.tables import spreadsheet
from tests.support import assert_same_views


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(cache, tmp_path, monkeypatch):
    (folder := tmp_path / "episode=above [1]").mkdir()
    monkeypatch.chdir(folder)


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


def runs(times=range(4), ids="ab"):
    """From the third time on, the intervened arm has a dose of 5, and y is 1 more."""
    times = pl.Series(times)
    rows = [
        (episode, step, var, regime, value)
        for episode in ids
        for step in range(len(times))
        for regime, dosed in (("obs", False), ("int", step >= 2))
        for var, value in (("dose", 5.0 * dosed), ("y", step + 0.5 + dosed))
    ]
    frame = pl.DataFrame(rows, ["episode", "time", "var", "regime", "value"], orient="row")
    return frame.with_columns(time=times.gather(frame["time"]))


def doses(start=2, end=None, ids="ab"):
    return pl.DataFrame([{"episode": e, "var": "dose", "start": start, "end": end} for e in ids])


def window(*tables):
    sql = "SELECT DISTINCT onset_step, last_step FROM episodes"
    (found,) = dotime.from_frame(*tables).query(sql).rows()
    return found


def saved(name, content):
    Path(name).write_text(content if isinstance(content, str) else content.write_csv())
    return name


def assert_is_the_trial(suite, ids="ab"):
    assert_same_views(suite, dotime.from_frame(runs(ids=ids), doses(ids=ids)))


NAIVE = [datetime(2023, 6, day) for day in range(1, 5)]
BERLIN = [day.replace(tzinfo=ZoneInfo("Europe/Berlin")) for day in NAIVE]


@pytest.mark.parametrize(
    ("times", "start"),
    [
        (BERLIN, "2023-06-03"),
        (BERLIN, date(2023, 6, 3)),
        (NAIVE, BERLIN[2]),
        (NAIVE, "2023-06-03T00:00+02:00"),
        ([*map(str, NAIVE[:3]), str(BERLIN[3])], "2023-06-03"),
    ],
)
def test_times_with_and_without_a_zone_do_not_mix(times, start):
    with pytest.raises(dotime.DataError, match=r"row \d+: .* has no time zone, but"):
        window(runs(times), doses(start))


def test_a_start_alone_lasts_to_the_last_time():
    assert window(runs(), doses().drop("end")) == (2, 3)


@pytest.mark.slow
def test_different_zones_are_one_clock():
    for start in (BERLIN[2].astimezone(UTC), "2023-06-02 22:00:00 UTC", "2023-06-03T07:00+0900"):
        assert window(runs(BERLIN), doses(start)) == (2, 3)


@pytest.mark.parametrize("step", [0.1, 1 / 3])
@pytest.mark.parametrize("narrow", ["clock", "widened clock", "window"])
def test_float32_times_meet_their_float64_twins(step, narrow):
    times = (np.arange(60) + 40_000) * step
    clock = times if narrow == "window" else times.astype(np.float32)
    ids = [f"e{first:02}" for first in range(1, 30)]
    given = pl.DataFrame({"episode": ids, "var": "dose", "start": times[1:30], "end": times[5:34]})
    if narrow == "window":
        given = given.with_columns(col("start", "end").cast(pl.Float32))
    asked = given.select("episode", var=pl.lit("y"), time="end")
    observed = runs(clock.astype(float) if narrow == "widened clock" else clock, ids)
    suite = dotime.from_frame(observed, given, asked)
    sql = "SELECT e.onset_step, last_step, step FROM episodes e JOIN queries USING (episode)"
    assert sorted(suite.query(sql).rows()) == [
        (first, first + 4, first + 4) for first in range(1, 30)
    ]


def test_arms_in_files_of_different_precision_share_their_times():
    rows = runs([4000.1, 4000.2, 4000.3, 4000.4])
    rows.filter(regime="obs").cast({"time": pl.Float32}).write_parquet("obs.parquet")
    rows.filter(regime="int").write_parquet("int.parquet")
    suite = dotime.convert("*.parquet", interventions=doses(4000.3))
    assert suite[0].obs_times.tolist() == [4000.1, 4000.2, 4000.3, 4000.4]


def test_a_float32_that_cannot_tell_times_apart_is_refused():
    seconds = 1_700_000_000 + np.arange(4)
    with pytest.raises(dotime.DataError, match="float32"):
        window(runs(seconds), doses(seconds[2]).cast({"start": pl.Float32}))
    with pytest.raises(dotime.DataError, match="float32"):
        window(runs(seconds.astype(np.float32)), doses(seconds[2]))


@pytest.mark.parametrize("kind", [pl.Duration("ns"), pl.Datetime("ns")])
def test_nanoseconds_near_zero_are_kept(kind):
    given = doses(500).cast({"start": kind})
    suite = dotime.from_frame(runs([0, 250, 500, 750]).cast({"time": kind}), given)
    np.testing.assert_allclose(suite[0].obs_times, [0, 250e-9, 500e-9, 750e-9], rtol=1e-15)
    assert suite[0].intervention.steps == range(2, 4)


@pytest.mark.slow
@pytest.mark.parametrize("as_csv", [False, True])
@pytest.mark.parametrize("kind", [pl.Datetime("ns"), pl.Duration("ns"), pl.Int64])
def test_nanoseconds_that_a_float_would_lose_are_refused(kind, as_csv):
    def tables(step):
        times = 1_700_000_000_000_000_001 + step * np.arange(4)
        both = runs(times).cast({"time": kind}), doses(times[2]).cast({"start": kind})
        is_text = as_csv and kind != pl.Duration
        return map(saved, ("runs.csv", "doses.csv"), both) if is_text else both

    for step in (1, 250, 1500):
        with pytest.raises(dotime.DataError, match="would lose their nanoseconds"):
            window(*tables(step))
    assert window(*tables(10**9)) == (2, 3)


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y", "%d-%m-%Y", "%d %b %Y"),
        *("%d-%b-%y", "%d%b%Y", "%B %d, %Y", "%A, %d %B %Y", "%m/%d/%Y %I:%M %p"),
        *("%d.%m.%Y %H:%M:%S", "%Y-%m-%dT%H:%M:%S.%f", "%Y-%m-%d %H:%M", "%Y%m%dT%H:%M"),
    ],
)
def test_dates_in_any_spelling(spelling):
    first = datetime(2024, 1, 18, *((15, 30) if "%M" in spelling else ()), tzinfo=UTC)
    days = [first + timedelta(weeks=week) for week in range(4)]
    text = [day.strftime(spelling) for day in days]  # the onset, 1 February, fits either order
    suite = dotime.from_frame(saved("runs.csv", runs(text)), saved("doses.csv", doses(text[2])))
    assert suite[0].obs_times.tolist() == [day.timestamp() for day in days]
    assert suite[0].intervention.steps == range(2, 4)


@pytest.mark.slow
def test_any_table_can_tell_the_day_from_the_month():
    days = ["01/01/2024", "01/02/2024", "01/03/2024", "01/04/2024"]
    for end, step in (("30/04/2024", 31), ("04/30/2024", 1)):
        suite = dotime.from_frame(runs(days), doses(days[2], end))
        assert np.diff(suite[0].obs_times)[0] == step * 86400


@pytest.mark.parametrize(
    ("days", "start", "message"),
    [
        (["01/02/2024", "02/02/2024"], "02/02/2024", "line 2: .*day first or the month first"),
        (["13.01.2024", "01.02.2024"], "01/02/2024", "day first or the month first"),
        (["13/01/24", "14/01/24"], "14/01/24", "day first or the year first"),
        (["13/01/2024", "14/01/2024", "01/15/2024"], "14/01/2024", "line 10: .* is not a date"),
        (["2024-02-28", "2024-02-30"], "2024-02-28", "line 6: time '2024-02-30' is not a date"),
        (["2024-02-28", "7"], "2024-02-28", "line 6: time '7' is not a date"),
        (["2024-02-28", "2024-02-29 10:00 EST"], "2024-02-28", "line 6: .* is not a date"),
    ],
)
def test_unclear_dates_are_refused(days, start, message):
    with pytest.raises(dotime.DataError, match=message):
        window(saved("runs.csv", runs(days)), doses(start))


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        '"","episode","site","unit"\n"1","NA","NA","NA"\n"2","b",NA,NA\n"3","c",NA,NA\n',
        'episode,site,unit\n"NA","NA","NA"\nb,NA,NA\nc,NA,NA\n',
        "episode,site,unit\nNA,NA,NA\nb,,\nc,,\n",
    ],
    ids=["write.csv", "readr", "pandas"],
)
def test_na_is_missing_only_where_its_writer_meant_that(text):
    ids = ["NA", "b", "c"]
    tables = saved("runs.csv", runs(ids=ids)), doses(ids=ids)
    suite = dotime.from_frame(*tables, episodes=saved("episodes.csv", text))
    rows = suite.query("SELECT name, metadata->>'site', unit = 'NA' FROM episodes ORDER BY episode")
    assert rows.rows() == [("NA", "NA", True), ("b", None, False), ("c", None, False)]
    assert suite.query("SELECT count(DISTINCT unit) FROM episodes").item() == 3


@pytest.mark.slow
def test_na_in_other_places():
    given = "episode,var,start,end,type\na,dose,2023-06-03,2023-06-04,hard\nb,dose,2023-06-03,NA,NA"
    assert window(runs(NAIVE), saved("doses.csv", given)) == (2, 3)
    with pytest.raises(dotime.DataError, match="line 3: the unit NA could be"):
        window(runs(), doses(), None, saved("episodes.csv", "episode,unit\na,u1\nb,NA\n"))
    with pytest.raises(dotime.DataError, match="line 2: a row has no episode"):
        window(runs(), saved("doses.csv", '"episode","var","time"\nNA,"dose",2\n'))


def packed(name, content):
    pack = {
        ".gz": gzip.compress,
        ".bz2": bz2.compress,
        ".xz": lzma.compress,
        ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    }
    if name.endswith(".zip"):
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("table.csv", content)
    else:
        Path(name).write_bytes(pack[Path(name).suffix](content))
    return Path(name)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zst", ".zip"])
def test_compressed_csv(suffix, monkeypatch):
    path = packed(f"runs.csv{suffix}", runs().write_csv().encode())
    packed(f"interventions.csv{suffix}", doses().write_csv().encode())
    assert_is_the_trial(dotime.convert(Path.cwd()))
    assert dotime.convert(path, interventions=doses()).meta.name == "runs"
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(dotime.DataError, match="cannot be unpacked"):
        window(path, doses())
    monkeypatch.setattr(spreadsheet, "MAX_CSV_BYTES", 10_000)
    with pytest.raises(dotime.DataError, match="over the limit"):
        window(packed(path.name, b"episode,time" + b"\n" * 10_001), doses())


def write_parts(folder, frame, keys=()):
    for values, rows in frame.partition_by(keys, as_dict=True).items() if keys else [((), frame)]:
        at = Path(
            folder, *(f"{key}={v}".replace(" ", "%20") for key, v in zip(keys, values, strict=True))
        )
        at.mkdir(parents=True)
        for number, part in enumerate(rows.drop(keys).iter_slices(5)):
            part.write_parquet(at / f"part-{number}.snappy.parquet")
    Path(folder, "_SUCCESS").touch()
    Path(folder, "_temporary").mkdir()
    frame.write_parquet(Path(folder, "_temporary", "part-0.parquet"))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("keys", [(), ("episode",), ("regime", "time")])
@pytest.mark.parametrize("name", ["runs.parquet", "runs", "observations"])
def test_a_folder_of_parts_is_one_table(name, keys):
    ids = ["007", "a b"]
    folder = write_parts(name, runs(ids=ids), keys)
    given = write_parts("interventions", doses(ids=ids))
    assert_is_the_trial(dotime.from_frame(folder, given), ids)
    assert_is_the_trial(dotime.convert([folder, given]), ids)
    if name != "runs":  # in a folder of tables, only a name shows that a subfolder is one
        assert_is_the_trial(dotime.convert(Path.cwd()), ids)


@pytest.mark.slow
def test_predictions_in_parts_and_compressed():
    suite = dotime.from_frame(runs(), doses())
    answers = pl.DataFrame({"episode": ["a", "b"], "prediction": [5.5, 3.5]})
    parts = write_parts("mine", answers, ["episode"])
    for source in (parts, packed("mine.csv.gz", answers.write_csv().encode())):
        assert dotime.score(source, suite).pooled["rmse"] == 1


@pytest.mark.slow
def test_tables_in_a_folder_are_not_passed_over_for_parts_below_it():
    write_parts("older", runs(ids="c"))
    saved("runs.csv", runs())
    assert_is_the_trial(dotime.convert(Path.cwd(), interventions=saved("doses.csv", doses())))


def test_pandas_gaps_are_missing(pd):
    episodes = pd.DataFrame({"episode": ["a", "b"], "unit": np.nan, "site": ["x", np.nan]})
    suite = dotime.from_frame(runs(), doses().to_pandas(), episodes=episodes)
    sql = "SELECT count_if(unit ILIKE 'nan'), count(metadata->>'site') FROM episodes"
    assert suite.query(sql).row(0) == (0, 1)


def test_a_delta_table_is_not_read_as_all_its_parts():
    Path(write_parts("runs", runs()), "_delta_log").mkdir()
    with pytest.raises(dotime.DataError, match="which parts are current"):
        window("runs", doses())


@pytest.mark.slow
@pytest.mark.parametrize("frequency", ["M", "Q", "W", "h"])
def test_pandas_periods_and_indexes(pd, frequency):
    periods, table = pd.period_range("2020-01", periods=4, freq=frequency), runs().to_pandas()
    table["time"] = periods[table["time"].to_numpy()]
    given = pd.DataFrame({"var": "dose", "start": periods[2], "end": pd.NaT}, index=["a", "b"])
    given = given.rename_axis("episode")
    table.set_index(["episode", "time"]).to_parquet("runs.parquet")
    series = table.set_index(["episode", "time", "var", "regime"])["value"]
    for observed in (series, table.set_index("time", drop=False), "runs.parquet"):
        episode = dotime.from_frame(observed, given)[0]
        assert episode.obs_times.tolist() == [period.start_time.timestamp() for period in periods]
        assert episode.intervention.steps == range(2, 4)


def test_a_pandas_index_that_parquet_keeps_as_a_range(pd):
    index = pd.RangeIndex(10, 30, 10, name="episode")
    pd.DataFrame({"var": "dose", "time": [2, 3]}, index=index).to_parquet("doses.parquet")
    suite = dotime.from_frame(runs(ids=[10, 20]), "doses.parquet")
    assert [list(episode.intervention.steps) for episode in suite] == [[2], [3]]


@pytest.mark.slow
def test_flags_among_numbers_are_zero_and_one(pd):
    rows = runs().with_columns(value=col("value").replace(5, 1))
    mixed = [
        row | {"value": bool(row["value"]) if row["var"] == "dose" else row["value"]}
        for row in rows.sort("var").to_dicts()
    ]
    frame = pd.DataFrame(mixed)
    frame.to_csv("runs.csv")
    wanted = dotime.from_frame(rows, doses())
    for table in (frame, "runs.csv", mixed, frame.to_dict("list")):
        assert_same_views(dotime.from_frame(table, doses()), wanted)


def test_whole_numbers_as_pandas_writes_them_beside_an_empty_cell():
    episodes = saved("episodes.csv", "episode,tier,diverged\na,2.0,0.0\nb,,\n")
    assert dotime.from_frame(runs(), doses(), episodes=episodes)[0].metadata["tier"] == 2


def test_a_fraction_after_many_whole_numbers_is_kept():
    rows = [row | {"value": 0} for row in runs(range(40), "a").to_dicts()]
    rows[-1]["value"] = 1.5
    assert dotime.from_frame(rows, doses(ids="a"))[0].y_true.tolist() == [1.5]


def test_python_times_with_and_without_a_zone_do_not_mix(pd):
    given = {"episode": ["a", "b"], "var": "dose", "time": [BERLIN[2], NAIVE[2]]}
    rows = pd.DataFrame(given).to_dict("records")
    for table in (given, rows, pd.DataFrame(given)):
        with pytest.raises(dotime.DotimeError, match="zone"):
            window(runs(BERLIN), table)


@pytest.mark.parametrize(
    ("role", "row", "cause"),
    [
        ("more", "b,1,y,obs,9", "duplicate cell"),
        ("more", "b,,y,obs,9", "a row has no time"),
        ("more", "b,1,,obs,9", "a row has no var"),
        ("more", "b,9,y,placebo,9", "regime must be"),
        ("more", "b,9,Y,obs,9", "never occur at the same time"),
        ("more", 'b,9,y,obs,"9,5"', "mixes decimal"),
        ("interventions", "b,does,1,1,", "has no variable 'does'"),
        ("interventions", "b,dose,3,3,", "driven twice"),
        ("interventions", "b,dose,-1,0,", "always treated or never"),
        ("interventions", "b,dose,0.2,0.4,", "no observations between"),
        ("interventions", "b,dose,0,0,firm", "needs one type"),
        ("interventions", "c,dose,0,0,", "episode 'c' has no observations"),
        ("queries", "b,y,2.5", "no observations at time 2.5"),
        ("queries", "b,y,3", "the same query twice"),
        ("episodes", "b,2,", "more than one row"),
        ("episodes", "a,high,", "not an integer"),
    ],
)
def test_an_error_about_a_row_gives_its_file_and_line(role, row, cause):
    texts = {
        "first": runs(ids="a").write_csv(),
        "more": runs(ids="b").write_csv(),
        "interventions": "episode,var,start,end,type\na,dose,2,3,\nb,dose,2,3,\n",
        "queries": "episode,var,time\na,y,3\nb,y,3\n",
        "episodes": 'episode,tier,note\nb,1,"two\nlines"\n',
    }
    texts[role] = f"A title\n{texts[role]}\n{row}\n"
    for name, text in texts.items():
        saved(f"{name}.csv", text)
    line = texts[role].count("\n")
    with pytest.raises(dotime.DataError, match=rf"{role}\.csv: line {line}: .*{cause}"):
        dotime.convert(Path.cwd())
