"""Tables as pharmacokinetic programs write them: several rows a time, and spaces for commas."""

from pathlib import Path

import numpy as np
import pytest

import dotime

pytestmark = pytest.mark.usefixtures("cache")

HEADER = "episode,time,amt,conc\n"
MERGED = [[100, 0.2], [np.nan, 5], [np.nan, 3]]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text, name="pk.csv"):
    Path(name).write_text(text)
    return name


@pytest.mark.parametrize(
    "first_rows",
    [
        "1,0.3,100,\n1,0.3,,0.2\n",
        "1,0.3,,0.2\n1,0.3,.,.\n1,0.3,100,NA\n",
        "1,0.3,100,0.2\n1,0.3,,0.2\n",
        "1,0.3,100,\n1,0.30000000000000004,,0.2\n",
    ],
)
def test_a_dose_row_and_a_sample_row_at_one_time_are_merged(first_rows):
    suite = dotime.from_frame(saved(HEADER + first_rows + "1,1,,5\n1,2,,3\n"))
    np.testing.assert_array_equal(suite[0].x_obs, MERGED)


def test_rows_of_two_files_are_merged_too():
    saved(HEADER + "1,0,100,\n", "doses.csv")
    saved(HEADER + "1,0,,0.2\n1,1,,5\n1,2,,3\n", "samples.csv")
    np.testing.assert_array_equal(dotime.convert("*.csv", out="pk")[0].x_obs, MERGED)


def test_two_values_for_one_cell_are_refused_with_the_line_and_the_column():
    message = r"pk.csv: line 4: .*time 0.0, var 'amt', .* is 0.0 here, but another row"
    with pytest.raises(dotime.DataError, match=message):
        dotime.from_frame(saved(HEADER + "1,0,100,\n1,1,,5\n1,0,0,0.2\n"))


@pytest.mark.parametrize("on_dose_row", ["{}", ""])
def test_an_attribute_may_be_on_either_row_or_on_both(on_dose_row):
    lines = [
        f"{n},0,100,,{on_dose_row.format(weight)}\n{n},0,,0.2,{weight}\n{n},1,,{n},{weight}\n"
        for n, weight in ((1, 70), (2, 82))
    ]
    suite = dotime.from_frame(saved("episode,time,amt,conc,weight\n" + "".join(lines)))
    assert [(episode.n_vars, episode.metadata["weight"]) for episode in suite] == [(2, 70), (2, 82)]


SPACED = "episode time amt conc\n1 0 100 0.2\n1 1 NA 5\n1 2 . 3\n"


@pytest.mark.parametrize("name", ["pk.csv", "pk.txt", "pk.dta", "pk.dat", "pk"])
def test_columns_may_be_separated_by_spaces_whatever_the_extension(name):
    for suite in (dotime.from_frame(saved(SPACED, name)), dotime.convert(name, out="made")):
        np.testing.assert_array_equal(suite[0].x_obs, MERGED)


@pytest.mark.parametrize(
    "text",
    [
        "TABLE NO.  1\n\n" + SPACED.replace(" ", "    ").replace("\n", "  \r\n ") + "\n",
        SPACED.replace("1 1 NA", "1\t1 \tNA") + SPACED.splitlines()[0],
        '"episode" "time" "amt" "conc in blood"\n"A b" 0 100 0.2\n"A b" 1 NA 5\n"A b" 2 NA 3\n',
        "time amt conc\n0 100 0,2\n1 NA 5\n2 NA 3",
        SPACED.replace(" ", "\u00a0").replace("conc", "conc,mg;l"),
        "episode time data\n" + SPACED.replace(" ", ","),
    ],
    ids=[
        "aligned",
        "tabs and a second header",
        "quoted",
        "decimal commas",
        "no-break",
        "only in a title",
    ],
)
def test_spaced_text_may_be_aligned_or_quoted(text):
    np.testing.assert_array_equal(dotime.from_frame(saved(text))[0].x_obs, MERGED)


def test_a_name_with_a_space_does_not_split_a_csv():
    sites = saved("age,site name\n41,New York\n", "sites.csv")
    suite = dotime.from_arrays(np.ones((1, 3, 1)), episodes=sites)
    assert suite[0].metadata["site name"] == "New York"


@pytest.mark.parametrize("row", ["1 1    5", "7 1 1 0 5"])
def test_a_spaced_row_with_a_cell_more_or_less_is_refused(row):
    with pytest.raises(dotime.DataError, match=r"line 3 has . cells .* separated by spaces"):
        dotime.from_frame(saved(SPACED.replace("1 1 NA 5", row)))
