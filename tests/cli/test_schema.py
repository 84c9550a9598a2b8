import json

import pytest
from click.testing import CliRunner

from dotime.cli import main
from dotime.format.contracts import VIEW_CONTRACTS
from dotime.format.view_columns import VIEW_COLUMNS, descriptions
from dotime.views.source import VIEWS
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
    assert descriptions(view) == (contract.description, described)
    assert described == in_contract


def test_the_listing_has_every_description_whole():
    listing = " ".join(schema().stdout.split())
    for view in VIEWS:
        description, columns = descriptions(view)
        assert all(text in listing for text in [description, *columns.values()])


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
