import pytest

import dotime

pytestmark = pytest.mark.usefixtures("cache")


@pytest.mark.parametrize(
    ("name", "converting", "opening"),
    [
        ("notes.pdf", "its name is not that of", "is not a suite folder, nor"),
        ("runs.XLSX", "save each sheet as CSV", "save each sheet as CSV"),
        ("runs.csv", "it lacks time", "it is a table; make one with `dotime convert`"),
        ("folder/runs.csv", "it lacks time", "it holds tables"),
        ("folder/notes.pdf", "no JSON file and no table", "no JSON file and no table"),
    ],
)
def test_what_cannot_be_read_is_called_what_it_is(tmp_path, name, converting, opening):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("episode\n" if name.endswith("csv") else "\0")
    for action, message in ((dotime.convert, converting), (dotime.open_suite, opening)):
        with pytest.raises(dotime.DotimeError, match=message):
            action(tmp_path / name.split("/")[0])


def test_skip_bad_records_a_file_of_no_known_kind(benchmark_folder, tmp_path):
    (notes := tmp_path / "notes.pdf").write_text("x")
    suite = dotime.convert([benchmark_folder, notes], skip_bad=True)
    assert len(suite) == len(dotime.open_suite(benchmark_folder))
    (skipped,) = suite.source.stored.manifest.dotime["skipped"]
    assert skipped.startswith(f"{notes}: its name is not")


def test_a_users_table_called_attributes_is_not_passed_over(tmp_path, demo):
    folder = dotime.export(demo[:3], tmp_path / "in", views=["observations", "interventions"])
    (folder / "attributes.csv").write_text("episode,age\n0,30\n1,40\n2,50\n")
    with pytest.raises(dotime.UsageError, match=r"attributes\.csv: give .* with episodes="):
        dotime.convert(folder, name="mine")
    suite = dotime.convert(folder, name="mine", episodes=folder / "attributes.csv")
    assert len(suite.where("age > 35")) == 2
