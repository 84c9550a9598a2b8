import errno
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import dotime
from tests.cli.test_commands import run
from tests.support import snapshot


@pytest.fixture(autouse=True)
def _files(demo, tmp_path, monkeypatch, benchmark_folder):
    monkeypatch.chdir(tmp_path)
    demo.query("SELECT episode, 0.5 AS prediction FROM queries").write_csv("p.csv")
    demo[:3].save("mine")
    Path("r.parquet").write_text("results")
    Path("soft.csv").symlink_to("p.csv")
    Path("hard.csv").hardlink_to("p.csv")
    Path("hard.json").hardlink_to("mine/manifest.json")
    Path("picture.png").symlink_to("mine/manifest.json")
    Path("episode-1.png").symlink_to("p.csv")
    Path("tidy").mkdir()
    Path("tidy/edges.parquet").symlink_to("../mine/shard-0000.parquet")


@pytest.mark.parametrize(
    "command",
    [
        "score p.csv demo -o mine/../p.csv",
        "score p.csv demo -o soft.csv",
        "score hard.csv demo -o p.csv",
        "score r.parquet demo --save r.parquet",
        "compare r.parquet -o r.parquet",
        "info ./mine -o hard.json",
        "list -o mine/manifest.json",
        "validate bench -o bench/Low/A.json",
        "evaluate demo -m Mean --save mine/shard-0000.parquet",
        "evaluate demo -m Mean --save new.parquet -o mine/../new.parquet",
        "evaluate demo -m Mean --save new.parquet --checkpoint new.parquet",
        "evaluate demo -m Mean -o p.csv --where \"episode IN (SELECT episode FROM 'p.csv')\"",
        "plot demo 1 -o picture.png",
        "plot demo 1 --predictions p.csv",
        "export demo --out tidy --overwrite",
        "export bench --to interfere --out bench --overwrite",
        "query \"FROM 'p*.csv'\" -s demo -o hard.csv",
        "query 'FROM p.csv' -s demo -o p.csv",
        "query 'FROM read_csv(?)' -p p.csv -s demo -o p.csv",
        "query \"FROM read_csv('p.' || 'csv') LIMIT 1\" -s demo -o p.csv",
        "query - -s demo -o p.csv",
    ],
)
def test_no_command_writes_over_what_it_needs(tmp_path, command):
    before = snapshot(tmp_path)
    result = run(*shlex.split(command), status=2, stdin="FROM 'p.csv'")
    assert "choose another" in result.stderr
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_other_files_are_replaced_even_in_a_suites_folder():
    for number in (1, 2):
        run("query", f"SELECT {number} AS n, '*' AS star", "-s", "./mine", "-o", "mine/notes.csv")
    assert Path("mine/notes.csv").read_text() == "n,star\n2,*\n"


def fill_the_disk(_, path, **__):
    Path(path).write_text("half")
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.slow
def test_the_scores_are_printed_when_they_cannot_be_saved(monkeypatch):
    command = ("evaluate", "demo", "-m", "Mean", "--format", "json")
    monkeypatch.setattr(dotime.Results, "save", fill_the_disk)
    result = run(*command, "--save", "new.parquet", status=1)
    assert result.stdout == run(*command).stdout
    assert "cannot save the results to new.parquet: No space left" in result.stderr


def test_a_full_disk_leaves_the_old_picture(tmp_path, monkeypatch):
    Path("old.png").write_text("whole")
    before = snapshot(tmp_path)
    monkeypatch.setattr(Figure, "savefig", fill_the_disk)
    assert "old.png" in run("plot", "demo", "1", "-o", "old.png", status=1).stderr
    assert snapshot(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("'infinity'::TIMESTAMP", "infinity"),
        ("'infinity'::TIMESTAMP_NS", "infinity"),
        ("'-infinity'::DATE", "-infinity"),
        ("'12000-01-01'::DATE", "12000-01-01"),
        ("{'a': ['infinity'::TIMESTAMPTZ, NULL]}", {"a": ["infinity", None]}),
        ("['infinity', '2020-01-02'::DATE]", ["infinity", "2020-01-02"]),
        ("histogram(5.0::DOUBLE, [1.0])", {"1.0": 0, "inf": 1}),
        ("histogram([1, 2])", {"[1, 2]": 1}),
        ("histogram({'a': 1})", {"{'a': 1}": 1}),
        ("histogram('infinity'::DATE)", {"infinity": 1}),
        (f"{2**128 - 1}::UHUGEINT", str(2**128 - 1)),
        (f"[{2**128 - 1}::UHUGEINT]", f"[{2**128 - 1}]"),
    ],
)
def test_odd_values_are_printed_in_every_format(value, expected):
    command = ("query", f"SELECT {value} AS v UNION ALL SELECT NULL", "-s", "demo")
    assert json.loads(run(*command, "--format", "json").stdout) == [{"v": expected}, {"v": None}]
    part = expected if isinstance(expected, str) else next(iter(expected))
    for format in ("table", "csv"):
        assert part in run(*command, "--format", format).stdout
    run(*command, "-o", "odd.parquet")


NAMES = ["007", "7", "7.0", "NA", "null", "=1+1", "'=1+1", "-3", "+x", "@a", "\tb", " c ", "d  e"]
NAMES += ["f, g", 'h"i', "j\r\nk", "l;m", "n\u00a0o", "e\u0301", "1e5", "episode", "*"]


@pytest.mark.slow
@pytest.mark.parametrize("file", ["names.csv", "names.parquet"])
def test_episode_names_survive_a_query_into_score(file):
    x_int = np.random.default_rng(0).normal(size=(len(NAMES), 4, 2))
    driven = np.zeros(x_int.shape, bool)
    driven[:, 2:, 0] = True
    episodes = {"name": NAMES, "planned": True}
    dotime.from_arrays(x_int=x_int, driven=driven, episodes=episodes).save("named")
    sql = """SELECT 1 AS "a, b", e.name AS episode, y_true AS prediction
        FROM queries JOIN episodes e USING (episode) ORDER BY y_true"""
    run("query", sql, "-s", "./named", "-o", file)
    run("score", file, "./named", "--save", "scored.parquet")
    scores = dotime.Results.load("scored.parquet").pooled
    assert (scores["n"], scores["mae"]) == (len(NAMES), 0)


@pytest.mark.parametrize("format", ["table", "csv", "json", "markdown", "latex"])
@pytest.mark.parametrize("value", ["'=x'", "1.5", "DATE '2024-01-31'", "[{'*': 1, '^a.*$': 2}]"])
def test_a_column_named_like_a_pattern_is_printed_as_any_other(format, value):
    def printed(first, second):
        sql = f'SELECT 0 AS a, {value} AS "{first}", {value} AS "{second}"'
        return run("query", sql, "-s", "demo", "--format", format).stdout

    odd, plain = printed("*", "^a.*$"), printed("Q", "QQQQQ")
    if format in ("markdown", "latex"):  # these escape the header
        assert odd.splitlines()[-1].split() == plain.splitlines()[-1].split()
        assert len(odd.splitlines()) == len(plain.splitlines())
    else:
        assert odd == plain.replace("QQQQQ", "^a.*$").replace("Q", "*")
