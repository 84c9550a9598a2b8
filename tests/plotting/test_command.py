from pathlib import Path

import polars as pl
import pytest
from click.testing import CliRunner

import dotime
from dotime.cli import main


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plot(command, status=0):
    result = CliRunner().invoke(main, ["plot", *command.split()], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout.strip()


@pytest.mark.slow
def test_a_suite_and_a_leaderboard_are_saved(demo):
    assert Path(plot("demo")).read_bytes().startswith(b"\x89PNG")
    for name in ("Zero", "Mean"):
        dotime.evaluate(name, demo).save(f"{name}.parquet")
    picture = Path(plot("--compare Zero.parquet Mean.parquet --metric mae -o board.svg"))
    assert "mae (lower is better)" in picture.read_text()


@pytest.mark.slow
def test_a_number_that_is_an_id_and_a_name_must_say_which():
    rows = [(name, time, 1.0 * time) for name in (1, 2, 70) for time in range(4)]
    dotime.from_frame(pl.DataFrame(rows, ["episode", "time", "y"], orient="row")).save("own")
    assert "say --id 2 or --name 2" in plot("./own 2", status=2)
    for key, episode in {"--id 2": 2, "--name 2": 1, "70": 2, "0": 0}.items():
        assert plot(f"./own {key}") == f"episode-{episode}.png"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("demo 1 --id 2", "at most one episode"),
        ("demo 1 2", "at most one episode"),
        ("demo --var A", "for one episode"),
        ("demo --metric mae", "for --compare"),
        ("demo -o picture.gif", "extension"),
    ],
)
def test_options_that_do_not_go_together_are_refused(command, message):
    assert message in plot(command, status=2)


@pytest.mark.slow
def test_an_episode_is_drawn_with_several_models(demo):
    for name in ("AR1", "Mean"):
        dotime.evaluate(name, demo[:2]).save(f"{name}.parquet")
    files = "--predictions AR1.parquet --predictions Mean.parquet"
    picture = Path(plot(f"demo 1 {files} -o both.svg")).read_text()
    assert ("AR1" in picture, "Mean" in picture) == (True, True)
