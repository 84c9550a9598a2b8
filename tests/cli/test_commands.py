import json
import os
import pty
import subprocess
import sys
import termios

import polars as pl
import pytest
from click.testing import CliRunner

import dotime
from dotime.cli import main
from dotime.interfere.discovery import GROUP_BYTES
from tests.support import ROOT, row, run_python, write_release

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def run(*arguments, status=0, stdin=None):
    result = CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def states():
    listed = json.loads(run("list", "--format", "json").stdout)
    return {f"{entry['name']}@{entry['version']}": entry["state"] for entry in listed}


def test_results_go_to_stdout_and_the_suites_covered_to_stderr(cache):
    write_release(cache / "dot-Wide-v1-1.0.0", [row()], name="dot-Wide-v1")
    result = run("query", "SELECT structure, avg(effect) FROM episodes")
    assert (
        result.stdout == "structure  avg(effect)\n---------  -----------\nNULL                 1\n"
    )
    assert "dot-Wide-v1@1.0.0: 1 episodes (not the published shards)" in result.stderr
    assert "largest gap" in result.stderr


@pytest.mark.slow
def test_each_format_holds_every_row_and_type(monkeypatch):
    monkeypatch.setattr("dotime.views.query.STREAM_ROWS", 64)
    sql = "SELECT episode, treated, INTERVAL 1 DAY i, 0 / 0 x FROM episodes WHERE tier < ?"
    query = ("query", "-", "-s", "demo", "-p", "9")
    assert json.loads(run(*query, "--format", "json", stdin=sql).stdout)[199]["treated"] == [0]
    assert "the first 100 rows" in run(*query, stdin=sql).stderr
    for name, read in (
        ("o.csv", pl.read_csv),
        ("o.json", pl.read_json),
        ("o.PARQUET", pl.read_parquet),
    ):
        assert run(*query, "-o", name, stdin=sql).stdout == ""
        assert read(name)["episode"].to_list() == list(range(200))


def test_a_numeric_parameter_is_a_number():
    sql = "SELECT min(tier), ? AS a, ? AS b FROM episodes WHERE tier > ?"
    result = run("query", sql, "-s", "demo", "-p007", '-p"5"', "-p1.6", "--format", "json")
    assert json.loads(result.stdout) == [{"min(tier)": 2, "a": "007", "b": "5"}]


@pytest.mark.slow
@pytest.mark.parametrize(("format", "text"), [("csv", "tier\n"), ("json", "[]\n")])
def test_an_empty_result(format, text):
    sql = "SELECT tier FROM episodes WHERE false"
    assert run("query", sql, "-s", "demo", "--format", format).stdout == text


def test_an_error_late_in_a_result_leaves_no_file(tmp_path):
    sql = "SELECT if(range < 4000000, 1, error('late')) FROM range(5000000)"
    assert "late" in run("query", sql, "-s", "demo", "-o", "x.parquet", status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


def test_text_stays_text_in_a_spreadsheet_and_a_terminal():
    query = (
        "query",
        'SELECT ? AS "=a", ? AS b, -1 AS c',
        "-s",
        "demo",
        "-p",
        "=1+1",
        "-p",
        "\x1b[2J",
    )
    assert run(*query, "--format", "csv").stdout_bytes == b"'=a,b,c\n'=1+1,\x1b[2J,-1\n"
    assert r"\x1b[2J" in run(*query).stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["query", "SELECT 1"], 2, "dotime download NAME"),
        (["query", "SELECT nope FROM episodes", "-s", "demo"], 2, "Candidate bindings"),
        (["query", "SELECT 1", "-s", "demo", "-o", "x.xlsx"], 2, "extension must be"),
        (["info", "dmeo"], 2, "did you mean demo"),
        (["info", "broken"], 1, "episode 0: x_obs has 1 values"),
        (["download", "dot-Wide-v2"], 2, "did you mean dot-Wide-v1"),
        (["convert", "absent.zip"], 2, "no such file"),
        (["convert", "broken/manifest.json", "--name", "../x"], 2, "cannot be a suite's name"),
        (["convert", "broken/manifest.json"], 1, "the key is missing"),
        (["export", "demo", "--out", "x", "--view", "edge"], 2, "did you mean edges"),
        (["evaluate", "demo", "-m", "mean"], 2, "did you mean Mean"),
        (["evaluate", "demo", "-m", "no.such:Model"], 2, "cannot import"),
        (["evaluate", "demo", "-m", "sys:exit"], 1, "failed on episode 0: SystemExit"),
        (["evaluate", "demo", "-m", "Mean", "--save", "r.csv"], 2, ".parquet"),
        (["evaluate", "demo", "-m", "math:sqrt"], 1, "failed on episode 0"),
        (["evaluate", "demo", "-m", "Mean", "--by", "colour"], 2, "colour"),
        (["compare", "broken/manifest.json"], 1, "not a file of results"),
        (["plot", "demo", "999"], 2, "has no episode 999"),
    ],
)
def test_bad_data_exits_1_and_bad_usage_2(tmp_path, arguments, status, message):
    write_release(tmp_path / "broken", [row(x_obs=[1.0])])
    assert message in run(*arguments, status=status).stderr


@pytest.mark.slow
def test_convert_info_export_and_validate(benchmark_folder, cache, tmp_path):
    assert run("convert", benchmark_folder, "--version", "2").stdout == f"{cache / 'bench-2'}\n"
    assert "--overwrite" in run("convert", benchmark_folder, "--version", "2", status=2).stderr
    assert "n_units       2\n" in run("info", "bench@2").stdout
    run("export", "bench", "--to", "interfere", "--out", "again")
    assert len(list((tmp_path / "again").glob("*/*.json"))) == 4
    assert "bench@2: valid" in run("validate", "bench").stdout
    write_release(tmp_path / "wrong", [row(y_true=[0.0])])
    assert json.loads(run("validate", "wrong", "--format", "json", status=1).stdout)[0][
        "episodes"
    ] == [0]


@pytest.mark.slow
def test_evaluate_score_compare_and_plot(tmp_path):
    (tmp_path / "my_models.py").write_text(
        "class One:\n    def predict(self, problem):\n        return 1"
    )
    shown = run(
        "evaluate",
        "demo",
        "-m",
        "my_models:One",
        "--by",
        "tier",
        "--save",
        "one.parquet",
        "--workers",
        2,
    )
    assert shown.stdout.startswith("One on demo@1.0.0")
    run(
        "query",
        "SELECT episode, y_true AS prediction FROM queries",
        "-s",
        "demo",
        "-o",
        "oracle.csv",
    )
    scored = run("score", "oracle.csv", "demo", "--save", "oracle.parquet", "--format", "json")
    assert json.loads(scored.stdout)[0]["rmse"] == 0
    board = json.loads(run("compare", "one.parquet", "oracle.parquet", "--format", "json").stdout)
    assert [entry["model"] for entry in board] == ["oracle", "One"]
    run("plot", "demo", 3, "--predictions", "one.parquet")
    assert (tmp_path / "episode-3.png").read_bytes().startswith(b"\x89PNG")


def test_the_cache_is_listed_verified_cleaned_and_pruned(cache):
    mine = write_release(cache / "mine-1.0.0", [row()])
    write_release(cache / "dot-Wide-v1-1.0.0", [row()], name="dot-Wide-v1")
    (cache / ".downloads" / "dot-Observed-v1-1.0.0").mkdir(parents=True)
    (cache / "notes.txt").write_text("mine")
    dotime.load_benchmark("mine")[0]
    listed = states()
    assert [
        listed[f"{name}@1.0.0"]
        for name in ("mine", "dot-Wide-v1", "dot-Observed-v1", "dot-Generic-100k", "demo")
    ] == [*("local", "unofficial", "partial", "not downloaded", "built in")]
    assert run("cache", "dir").stdout == f"{cache}\n"
    assert "mine@1.0.0: ok" in run("cache", "verify").stdout
    run("cache", "clean")
    kept = {"mine-1.0.0", "dot-Wide-v1-1.0.0", "notes.txt", ".downloads"}
    assert {path.name for path in cache.iterdir()} == kept
    assert states()["dot-Observed-v1@1.0.0"] == "not downloaded"
    assert dotime.load_benchmark("mine")[0].scm_id == 0
    with (mine / "shard-0000.parquet").open("r+b") as shard:
        shard.seek(50)
        shard.write(b"edited")
    assert "its md5 is" in run("cache", "verify", status=1).stdout
    assert (
        "cannot be downloaded again" in run("cache", "remove", "mine", stdin="n\n", status=1).stderr
    )
    assert mine.exists()
    run("cache", "remove", "mine", stdin="y\n")
    assert "mine@1.0.0" not in states()
    assert {path.suffix for path in cache.glob(".derived/*/*")} <= {".lock"}


def test_import_and_help_load_no_engine():
    code = """
        import sys, dotime.cli
        dotime.cli.main(["--help"], standalone_mode=False)
        print({"polars", "duckdb", "scipy", "pandera", "numpy", "pyarrow"} & set(sys.modules))
    """
    assert run_python(code).endswith("set()\n")
    assert all(getattr(dotime, name) for name in dotime.__all__)


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_and_a_pipe_does_not(benchmark_folder):
    with (benchmark_folder / "High" / "A.json").open("a") as file:
        file.write(" " * GROUP_BYTES)  # makes a second part, since a job of one step gets no bar
    command = [sys.executable, "-m", "dotime", "convert", benchmark_folder, "--overwrite"]
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    subprocess.run(command, stderr=theirs, stdout=subprocess.DEVNULL, check=True)
    assert b"0%|" in os.read(ours, 10_000)
    assert b"0%|" not in subprocess.run(command, capture_output=True, check=True).stderr
    for end in (ours, theirs):
        os.close(end)


@pytest.mark.parametrize("name", main.commands)
def test_every_command_is_documented_and_has_an_example(name):
    assert f"  dotime {name}" in run(name, "--help").stdout
    assert f"dotime {name}" in (ROOT / "docs/reference/commands.md").read_text()
