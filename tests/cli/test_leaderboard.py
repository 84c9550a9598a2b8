import json
import shlex
import sys
from pathlib import Path

import pytest

import dotime
from tests.cli import test_commands
from tests.support import snapshot


@pytest.fixture(autouse=True)
def _suites(demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    demo[:10].save("a", name="a")
    demo[10:20].save("b", name="b")


def run(command, status=0):
    return test_commands.run(*shlex.split(command), status=status)


def rows(command):
    return json.loads(run(f"{command} --format json").stdout)


@pytest.mark.slow
def test_several_runs_are_ranked_saved_and_read_back():
    command = "evaluate ./a ./b ./a -m Zero -m AR1 --seed 0 --seed 1 --save runs --checkpoint kept"
    board = rows(command)
    assert [(row["n_seeds"], "a" in row, "b" in row) for row in board] == [(2, True, True)] * 2
    assert rows(command) == board == rows("compare runs")
    assert [len(list(Path(folder).glob("[!.]*"))) for folder in ("runs", "kept")] == [8, 8]
    run("evaluate ./a ./b -m Mean --save runs")
    assert len(rows("compare runs")) == 3
    assert next(iter(rows("compare runs --by structure")[0])) == "structure"
    for format, file in (("markdown", "t.md"), ("latex", "t.tex")):
        run(f"compare runs -o {file}")
        text = dotime.format_table(dotime.compare("runs"), format)
        assert Path(file).read_text() == run(f"compare runs --format {format}").stdout == text


@pytest.mark.slow
def test_any_names_give_distinct_files_inside_the_folder():
    names = ["../x", "X", "x", "模型", "y" * 400]
    run("evaluate ./a --save runs " + " ".join(f"-m Mean --name {name}" for name in names))
    assert len({path.name.lower() for path in Path("runs").glob("*.parquet")}) == len(names)
    assert {row["model"] for row in rows("compare runs")} == set(names)


@pytest.mark.slow
def test_two_classes_of_one_name_stay_apart():
    for number in (1, 2):
        Path(f"net{number}.py").write_text(f"class Net:\n def predict(self, _): return {number}")
    board = rows("evaluate ./a ./b -m net1:Net -m net2:Net")
    assert {row["model"] for row in board} == {"Net", "net2:Net"}


@pytest.mark.slow
def test_finished_runs_outlive_a_later_failure():
    failed = run("evaluate ./a ./b -m Mean -m math:sqrt --save runs", status=1)
    assert (failed.stdout, "Mean on b@" in failed.stderr) == ("", True)
    assert [row["skill"] for row in rows("compare runs")] == [0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate ./a -m Mean -m Zero --name x", "its own --name"),
        ("evaluate ./a -m Mean -m Zero --name x --name x", "its own --name"),
        ("evaluate ./a -m Mean -m Zreo --save new", "did you mean Zero"),
        ("evaluate ./a ./b -m Mean --save r.parquet", "need a folder"),
        ("evaluate ./a ./b -m Mean --checkpoint {file}", "need a folder"),
        ("evaluate ./a ./b -m Mean --save runs -o {file}", "choose another"),
        ("compare runs -o {file}", "choose another"),
        ("compare .", "has no .parquet file"),
        ("submission {file} -o s.json", "protocol"),
        ("query 'FROM range(10001)' -s ./a -o long.md", "at most 10,000 rows"),
    ],
)
def test_bad_usage_changes_no_file(tmp_path, command, message):
    run("evaluate ./a ./b -m Mean --save runs")
    before = snapshot(tmp_path)
    file = next(Path("runs").glob("*.parquet"))
    assert message in run(command.format(file=file), status=2).stderr
    assert snapshot(tmp_path) == before


def test_a_link_in_the_folder_does_not_overwrite_a_suite(tmp_path):
    run(command := "evaluate ./a -m Mean --save runs")
    (file,) = Path("runs").glob("*.parquet")
    file.unlink()
    file.symlink_to(tmp_path / "a" / "shard-0000.parquet")
    assert "a file of a suite" in run(command, status=2).stderr


@pytest.mark.slow
def test_one_self_reported_run_is_marked_in_every_format():
    run("query 'SELECT episode, 1 AS prediction FROM queries' -s ./a -o p.csv")
    marks = {"table": "self-reported", "csv": "true,false", "json": '"self_reported":true'}
    for format, mark in (marks | {"markdown": "p†", "latex": r"p$^\dagger$"}).items():
        for by in ("", "--by structure"):
            assert mark in run(f"score p.csv ./a --save runs --format {format} {by}").stdout


@pytest.mark.slow
def test_a_submission_is_printed_or_written():
    run("evaluate ./a -m Mean --protocol published --save r.parquet")
    run("submission r.parquet -o s.json")
    assert run("submission r.parquet").stdout == Path("s.json").read_text()
    assert (
        json.loads(Path("s.json").read_text()) == dotime.Results.load("r.parquet").to_submission()
    )


@pytest.mark.slow
def test_a_terminal_shows_only_the_marks_that_some_model_has():
    run("evaluate ./a -m Mean -m AR1 --save runs")
    assert "observed_future" not in run("compare runs").stdout
    assert "observed_future" in run("compare runs --format csv").stdout
    run("evaluate ./a -m Zero --observed-future --save runs")
    assert "observed_future" in run("compare runs").stdout
