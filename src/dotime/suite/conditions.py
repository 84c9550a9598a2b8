"""Finds the episodes that meet the condition of `BenchmarkSuite.where`."""

import re
import warnings

import polars as pl

from dotime.errors import UsageError, first_few, wrong_kind
from dotime.forks import require_polars
from dotime.format.view_columns import KEYS, VIEW_COLUMNS
from dotime.views.attributes import Attribute, attributes_of
from dotime.views.query import Params, run_query
from dotime.views.scans import scan
from dotime.views.selection import Selection


def episodes_where(source: Selection, condition: pl.Expr | str, params: Params) -> set[int]:
    if not isinstance(condition, str):
        require_polars("a Polars condition")
    attributes = attributes_of([source.current()])
    for attribute in attributes:
        if _is_hidden(attribute) and _mentions(condition, attribute.key):
            warnings.warn(
                f"in where(), {attribute.key} means the column of the episodes view; your "
                f"attribute of that name is {attribute.name}",
                stacklevel=3,
            )
    # Most conditions name no attribute, and should not pay for reading them.
    has_attributes = any(_mentions(condition, attribute.name) for attribute in attributes)
    try:
        if isinstance(condition, str):
            join = "JOIN attributes USING (suite, episode)" if has_attributes else ""
            sql = f"SELECT episode FROM episodes {join} WHERE {condition}"
            matches = run_query([source], sql, params, tables=None)
        else:
            rows = scan(source, "episodes")
            if has_attributes:
                rows = rows.join(scan(source, "attributes"), list(KEYS), maintain_order="left")
            matches = rows.filter(condition).select("episode").collect()
    except pl.exceptions.PolarsError as error:
        raise UsageError(str(error).partition("\n\n")[0] + _listing(attributes)) from None
    except TypeError:
        raise wrong_kind("the condition", "SQL or a Polars expression", condition) from None
    except UsageError as error:
        raise type(error)(f"{error}{_listing(attributes)}") from None
    return set(matches["episode"].to_list())


def _is_hidden(attribute: Attribute) -> bool:
    """Tell whether a column of the `episodes` view has the attribute's name, and so hides it.

    `self_query` does not count, since the published suites' attribute equals our column.
    """
    name = attribute.key.lower()
    return name in VIEW_COLUMNS["episodes"].columns and name != "self_query"


def _mentions(condition: pl.Expr | str, name: str) -> bool:
    if isinstance(condition, str):
        # Neither `episodes.length` nor the function `length(...)` can mean an attribute.
        spelling = re.escape(name.replace('"', '""'))
        word = rf"(?<!\w)(?<!episodes\.){spelling}(?![\w(])"
        return bool(re.search(word, condition, re.IGNORECASE))
    return isinstance(condition, pl.Expr) and name in condition.meta.root_names()


def _listing(attributes: list[Attribute]) -> str:
    names = [attribute.name for attribute in attributes]
    return f"\nThis suite's attributes are {first_few(names, 20)}." if names else ""
