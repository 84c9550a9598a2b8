"""Write the published contracts and the SQL reference from the Python types.

Run it as: python -m schemas.generate
"""

import json
import re
from pathlib import Path

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from dotime.core.metadata import MetadataCell
from dotime.format import contracts
from dotime.format.manifest import MANIFEST_SCHEMA
from dotime.format.rows import InterventionCell
from dotime.format.view_columns import KEYS, VIEW_COLUMNS, sql_type
from dotime.interfere.document import InterfereDocument

SQL_PAGE = Path(__file__).parents[1] / "docs/guides/query.md"
REFERENCE = re.compile(r"(?s)(?<=<!-- Written by python -m schemas.generate -->\n).*(?=<!-- End)")


def table_contract(model):
    schema = model.to_schema()
    columns = {
        name: {
            "type": str(column.dtype.type),
            "nullable": column.nullable,
            "checks": [check.error for check in column.checks] + ["unique"] * column.unique,
        }
        | ({"description": column.description} if column.description else {})
        for name, column in schema.columns.items()
    }
    rules = sorted(check.name for check in schema.checks)
    view = VIEW_COLUMNS.get(model.__name__.lower())
    return {"row": view.description if view else model.__doc__, "columns": columns, "rules": rules}


def published():
    """The text of each file in this folder."""
    tables = {f"view-{name}": model for name, model in contracts.VIEW_CONTRACTS.items()}
    tables |= {"shard-schema-1": contracts.Schema1Rows, "shard-schema-2": contracts.ReleaseRows}
    tables |= {"index": contracts.IndexRows}
    types = {
        "intervention_json": InterventionCell,
        "metadata_json": MetadataCell,
        "interfere": InterfereDocument,
    }
    contents = {f"{name}.json": table_contract(model) for name, model in tables.items()}
    contents |= {f"{name}.schema.json": TypeAdapter(t).json_schema() for name, t in types.items()}
    contents["manifest.schema.json"] = GenerateJsonSchema().generate(MANIFEST_SCHEMA)
    return {name: json.dumps(content, indent=2) + "\n" for name, content in contents.items()}


def column_table(columns):
    rows = [f"| `{name}` | {sql_type(one)} | {one.description} |" for name, one in columns.items()]
    return "\n".join(["| column | type | description |", "|---|---|---|", *rows])


def sql_page():
    """The text of docs/guides/query.md, with its reference of the views brought up to date."""
    parts = [column_table(KEYS)]
    for name, view in VIEW_COLUMNS.items():
        own = {key: column for key, column in view.columns.items() if column is not KEYS.get(key)}
        parts += [f"### {name}", view.description] + [column_table(own)] * bool(own)
    return REFERENCE.sub(lambda _: "\n" + "\n\n".join(parts) + "\n\n", SQL_PAGE.read_text())


if __name__ == "__main__":
    for name, text in published().items():
        Path(__file__).with_name(name).write_text(text)
    SQL_PAGE.write_text(sql_page())
