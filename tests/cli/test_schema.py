import json

import pytest
from click.testing import CliRunner

import dotime
from dotime.cli import main
from dotime.format.contracts import VIEW_CONTRACTS
from dotime.format.view_columns import VIEW_COLUMNS
from dotime.views.selection import VIEWS
from tests.support import run_python


def schema(*words):
    return CliRunner().invoke(main, ["schema", *words], catch_exceptions=False)


@pytest.mark.parametrize("view", VIEW_COLUMNS)
def test_it_gives_duckdbs_types_and_the_contracts_descriptions(demo, view):
    rows = json.loads(schema(view, "--format", "json").stdout)
    in_duckdb = demo.query(f"DESCRIBE FROM {view}").select("column_name", "column_type").rows()
    assert [(row["column"], row["type"]) for row in rows] == in_duckdb
    described = {row["column"]: row["description"] for row in rows}
    contract = VIEW_CONTRACTS[view].to_schema()
    in_contract = {name: column.description for name, column in contract.columns.items()}
    assert VIEW_COLUMNS[view].description == contract.description
    assert described == in_contract


def test_the_listing_has_every_description_whole():
    listing = " ".join(schema().stdout.split())
    for view in VIEWS:
        description, columns = VIEW_COLUMNS[view]
        assert description in listing
        assert all(column.description in listing for column in columns.values())


def test_it_describes_every_column_of_the_results_as_duckdb_does(demo):
    results = dotime.evaluate("AR1", demo[:20], both_arms=True)
    sql = "SELECT column_name, data_type, comment FROM duckdb_columns WHERE table_name = 'results'"
    in_duckdb = dotime.connect(demo, results=results).sql(f"{sql} AND schema_name = 'main'")
    rows = json.loads(schema("results", "--format", "json").stdout)
    described = [(row["column"], row["type"], row["description"]) for row in rows]
    assert sorted(described) == sorted(in_duckdb.fetchall())


def test_a_misspelt_view_gets_a_suggestion():
    result = schema("efects")
    assert result.exit_code == 2
    assert "did you mean effects?" in result.stderr


def test_the_descriptions_load_no_engine():
    code = """
        import sys
        from dotime.cli import main
        main(["schema"], standalone_mode=False)
        assert not {"pandera", "polars", "duckdb", "numpy"} & set(sys.modules)
    """
    assert "steps_since_onset" in run_python(code)
