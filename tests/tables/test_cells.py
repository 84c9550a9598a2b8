"""From a file or a frame to typed columns, without an importer."""

import csv
import gzip
import io
import subprocess
import sys
from datetime import date, datetime, time, timedelta, timezone
from pathlib import Path
from uuid import UUID

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dotime
from dotime.tables import numbers, spreadsheet
from dotime.tables.clock import on_one_clock
from dotime.tables.spreadsheet import LINE
from dotime.tables.table import numeric_columns, open_table, typed, without_row_numbers

INDIA = timezone(timedelta(hours=5, minutes=30))


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


def saved(text, name="table.csv"):
    Path(name).write_bytes(text.encode())
    return name


def opened(source, numbers=(), labels=()):
    table = open_table(source, "table", [], [*numbers, *labels])
    return typed(table, numbers=numbers, labels=labels)


def cells(source, numbers=(), labels=()):
    return opened(source, numbers, labels).rows.drop(LINE).collect().to_dict(as_series=False)


def keys(source):
    return [str(key) for key in cells(source, labels=["episode"])["episode"]]


def seconds(observations, *others):
    tables = [opened(source, ["time", "start"]) for source in (observations, *others)]
    return [
        t.rows.collect()[:, -1 if t.separator is None else 0].to_list()
        for t in on_one_clock(tables[:1], tables[1:])
    ]


def in_every_form(pd, name, values):
    frame = pd.DataFrame({name: values})
    frame.to_csv("table.csv", index=False)
    return {name: values}, [{name: value} for value in values], frame, "table.csv"


@pytest.mark.parametrize(
    ("ids", "texts"),
    [
        ([48.0, 1e15, 1.5], ["48", "1000000000000000", "1.5"]),
        (["a b", "a\u00a0b", "a b\u200b ", "007", "1.10"], ["a b", "a b", "a b", "007", "1.10"]),
        (["a", "a\0", "\x1b[32ma\x1b[0m"], ["a", "a", "a"]),
        ([UUID(int=2**127), UUID(int=1)], None),
        ([2**64 - 1, 2**64 - 2, 3], None),
        ([2**63 + 1, -1], None),
        ([2**127 + 1, 1], None),
    ],
)
def test_ids_are_the_same_however_they_are_saved(pd, ids, texts):
    for source in in_every_form(pd, "episode", ids):
        assert keys(source) == (texts or list(map(str, ids)))


def test_uuids_in_arrow_and_polars():
    ids = [UUID(int=2**127 + 7), UUID(int=1)]
    table = pa.table({"episode": pa.array([one.bytes for one in ids], pa.uuid())})
    pq.write_table(table, "table.parquet")
    for source in (table, "table.parquet", pl.DataFrame({"episode": ids})):
        assert keys(source) == list(map(str, ids))


def test_an_id_that_a_float_has_rounded_is_refused():
    with pytest.raises(dotime.DataError, match=r"row 1: episode .* more digits than a float"):
        keys({"episode": [1.0, float(2**53 + 1)]})


def test_an_offset_of_half_an_hour(pd):
    stamps = [datetime(2024, 1, 1, hour, tzinfo=INDIA) for hour in (0, 1)]
    frame = pd.DataFrame({"time": stamps})
    Path("parts").mkdir()
    frame[:1].to_parquet("parts/0.parquet", index=False)
    frame[1:].assign(time=frame.time.dt.tz_convert("Asia/Tokyo")).to_parquet(
        "parts/1.parquet", index=False
    )
    frame.to_parquet("table.parquet")
    arrow = pa.table(frame), frame.convert_dtypes(dtype_backend="pyarrow")
    for source in (*in_every_form(pd, "time", stamps), *arrow, "table.parquet", "parts"):
        assert seconds(source) == [[stamp.timestamp() for stamp in stamps]]


@pytest.mark.parametrize(
    ("times", "hours"),
    [
        ([time(0, 30), time(8), time(12, 15)], [0.5, 8, 12.25]),
        (["12:30 AM", "8:00 am", "12:15:00 PM", "1:00 PM"], [0.5, 8, 12.25, 13]),
        (["23:00", "25:30:00"], [23, 25.5]),
        ([timedelta(hours=20), timedelta(days=1), timedelta(hours=49)], [20, 24, 49]),
        ([timedelta(0), timedelta(days=2)], [0, 48]),
    ],
)
def test_times_of_day_and_durations_are_seconds(pd, times, hours):
    for source in in_every_form(pd, "time", times):
        assert seconds(source) == [[3600 * hour for hour in hours]]


@pytest.mark.parametrize(
    ("times", "start", "message"),
    [
        (["22:00", "23:00", "00:00", "01:00"], "23:00", "row 2: time 00:00:00 .* next day"),
        (["22:00", "22:61"], "22:00", "row 1: time '22:61' is not a time of day"),
        (["08:00", "09:00"], date(2024, 1, 1), "is not a date, but start 2024-01-01"),
        ([timedelta(days=4), timedelta(days=5)], 5, "start 5 has no unit, but time 4 days"),
        (["04:00", "05:00"], 5, "start 5 has no unit"),
        ([2003, 2004], "2004-01-01", "time 2003 is not a date, but start 2004-01-01"),
    ],
)
def test_times_that_would_be_misplaced_are_refused(times, start, message):
    with pytest.raises(dotime.DataError, match=message):
        seconds({"time": times}, {"start": [start]})


def test_a_number_beside_durations_may_be_seconds():
    assert seconds({"time": ["00:01", "00:02"]}, {"start": [120, 90]}) == [[60, 120], [120, 90]]


def test_an_infinite_start_among_dates_is_empty():
    assert seconds({"time": ["1970-01-02"]}, {"start": ["1970-01-02", "Inf"]})[1] == [86400, None]


def test_bands_are_text(pd):
    bands = pd.cut([1, 4, np.nan], [0, 2, 4])
    frame = pd.DataFrame({"band": pd.IntervalIndex.from_breaks([0, 2, 4])})
    frame.to_parquet("table.parquet")
    for source in (frame, "table.parquet"):
        assert cells(source) == {"band": ["(0, 2]", "(2, 4]"]}
    for source in (pd.DataFrame({"band": bands}), {"band": bands}):
        assert [band and band.replace(".0", "") for band in cells(source)["band"]] == [
            "(0, 2]",
            "(2, 4]",
            None,
        ]


def in_parts(*parts):
    Path("parts").mkdir()
    for number, part in enumerate(parts):
        pl.DataFrame(part).write_parquet(f"parts/{number}.parquet")
    return "parts"


@pytest.mark.parametrize(
    ("parts", "values"),
    [
        ([[1], [0.5], [None], [True]], [1, 0.5, None, 1]),
        ([np.float32([400.3]), [400.3]], [400.3, 400.3]),
        ([[1], ["0.5"]], [1, 0.5]),
    ],
)
def test_parts_whose_types_differ(parts, values):
    assert cells(in_parts(*({"y": part} for part in parts)), ["y"]) == {"y": values}


def test_hashes_in_parts_stay_exact():
    parts = {"episode": [-1]}, {"episode": np.uint64([2**64 - 1])}
    assert keys(in_parts(*parts)) == ["-1", str(2**64 - 1)]


@pytest.mark.parametrize(
    ("other", "message"),
    [({"y": [date(2024, 1, 1)]}, "have y as Date and Int64"), ({"y": [1], "z": 1}, "one lacks z")],
)
def test_parts_of_different_tables_are_refused(other, message):
    with pytest.raises(dotime.DataError, match=message):
        cells(in_parts({"y": [1]}, other))


@pytest.mark.parametrize(
    ("name", "values", "is_dropped"),
    [
        ("__null_dask_index__", [5, 5, 5, 5], True),
        ("Unnamed: 0", [0, 1, 2, 3], True),
        ("index", [3, 0, 2, 1], True),
        ("index", ["4", "9", "11", "20"], True),
        ("level_0", [0, 1, 0, 1], True),
        ("row_nr", [1, 2, 3, 4], True),
        ("index", [100.5, 101.2, 99.0, 98.1], False),
        ("index", [57, 103, 88, 61], False),
        ("index", [3, 3, 1, 3], False),
        ("visit", [0, 1, 2, 3], False),
    ],
)
def test_row_numbers(name, values, is_dropped):
    table = without_row_numbers(opened({name: values, "y": 1}))
    assert table.columns == (["y"] if is_dropped else [name, "y"])


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.dta", "Stata.*read_stata"), ("a.SAV", "SPSS.*read_spss"), ("a.xlsx", "Excel.*as CSV")],
)
def test_another_programs_file_is_named_with_the_way_in(name, message):
    for read in (dotime.from_frame, dotime.convert):
        with pytest.raises(dotime.DataError, match=message):
            read(saved("\0", name))


@pytest.mark.parametrize("mark", ".,")
def test_headers_that_look_like_patterns_are_text(pd, mark):
    wanted = {"a": [1.5], "*": [2.5], "^a.*$": [3.5]}
    texts = {name: [str(value).replace(".", mark)] for name, (value,) in wanted.items()}
    pl.DataFrame(texts).write_csv("table.csv", separator=";")
    pl.DataFrame(texts).write_parquet("table.parquet")
    single = {"a": [1.5], "*": 2.5, "^a.*$": 3.5}
    for source in (wanted, single, texts, pd.DataFrame(texts), "table.csv", "table.parquet"):
        assert cells(source, list(wanted)) == wanted
        assert cells(source, labels=["*"])["a"] in (wanted["a"], texts["a"])


def test_which_columns_are_numbers():
    columns = {"late": [None] * 200 + ["1,5"], "*": "n/a", "flag": "TRUE", "site": "3A", "x": 1}
    assert numeric_columns(opened(columns), list(columns)) == ["late", "*", "flag", "x"]


def test_a_header_of_any_length_is_whole():
    names = [f"{number}".ljust(500, "x") for number in range(300)]
    assert list(cells(saved(",".join(names) + "\n"))) == names


@pytest.mark.parametrize("seed", range(8))
def test_blocks_may_end_anywhere(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    for name in ("BLOCK_CHARACTERS", "BLOCK_CELLS", "BLOCK_ROWS"):
        monkeypatch.setattr(spreadsheet, name, 3)
    words = ["a", "b;c", "d,e", 'f"g', "h\n\ni", "007", None]
    text, rows = io.StringIO(), []
    writer = csv.writer(text, delimiter=",;\t"[seed % 3])
    writer.writerows([["A title"], ["episode", "var", "two\nlines"]])
    for _ in range(20):
        writer.writerows([[]] * rng.integers(3))
        row = ["x", *rng.choice(words, 2)]
        rows.append((*row, text.getvalue().count("\n") + 1))
        writer.writerow(row)
    monkeypatch.setattr(spreadsheet, "HEADER_LINES", 4)
    table = open_table(saved(text.getvalue()), "table", ["episode"], ["var"])
    assert table.rows.collect().rows() == rows


def test_quotes_as_people_type_them():
    text = 'episode,note\na,5" pipe\nb,6" pipe\nc, "d, e"\nepisode,note\nf,\n'
    assert cells(saved(text))["note"] == ['5" pipe', '6" pipe', "d, e", None]
    with pytest.raises(dotime.DataError, match="line 2: a quote is not closed"):
        cells(saved('episode,note\na,"b\nc,d\n'))


@pytest.mark.parametrize("row", ["1,2,3", "1,2,3,4"])
def test_a_row_that_is_too_long_is_refused(row):
    with pytest.raises(dotime.DataError, match="line 4 has more cells"):
        cells(saved(f"a,b\n1,2,\n\n{row}\n"))


def test_a_table_that_needs_no_column_still_shows_its_header():
    assert cells(saved("Sites\n\nsite;age\nx;41,5\n"), ["age"]) == {"site": ["x"], "age": [41.5]}


@pytest.mark.parametrize(
    ("last", "result"),
    [("0,5", 1234), ("0.5", 1.234), ("7", "line 2: in 1.234"), ("x,5", "line 2: in 1.234")],
)
def test_the_decimal_mark_may_show_in_a_later_batch(monkeypatch, last, result):
    monkeypatch.setattr(numbers, "BATCH_CELLS", 1)
    source = saved("a;b\n1.234;1\n" + "1;1\n" * 600 + f"1;{last}\n")
    if isinstance(result, str):
        with pytest.raises(dotime.DataError, match=result):
            cells(source, ["a", "b"])
    else:
        assert cells(source, ["a", "b"])["a"][0] == result


@pytest.mark.parametrize(
    ("limit", "text", "message"),
    [
        ("MAX_COLUMNS", "a," * 20, "limit of 10 columns"),
        ("MAX_ROW_CHARACTERS", "a" * 20, "a line is over the limit"),
        ("BLOCK_CELLS", "a" + "," * 99 + "\n1" * 999, "far fewer cells"),
    ],
)
def test_limits(monkeypatch, limit, text, message):
    monkeypatch.setattr(spreadsheet, limit, 10)
    with pytest.raises(dotime.DataError, match=message):
        cells(saved(text))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_blank_rows_take_no_memory():
    header = ",".join(f"v{number}" for number in range(200))
    Path("blank.csv.gz").write_bytes(gzip.compress(f"{header}\n1".encode() + b"\n" * 1_000_000))
    script = """
from dotime.tables.table import open_table
print(len(open_table('blank.csv.gz', '', [], []).rows.collect()))
print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])
"""
    n_rows, kilobytes = subprocess.check_output([sys.executable, "-c", script]).split()
    assert int(n_rows) == 1
    assert int(kilobytes) < 600_000
