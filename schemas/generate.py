"""Write the published contracts from the Python types.

Run it as: python -m schemas.generate
"""

import json
from pathlib import Path

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from dotime.core.metadata import MetadataCell
from dotime.format import contracts
from dotime.format.manifest import MANIFEST_SCHEMA
from dotime.format.rows import InterventionCell
from dotime.format.view_columns import VIEW_COLUMNS
from dotime.interfere.document import InterfereDocument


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


if __name__ == "__main__":
    for name, text in published().items():
        Path(__file__).with_name(name).write_text(text)
