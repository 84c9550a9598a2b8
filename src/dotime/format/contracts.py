"""The pandera contracts of a shard's rows, of the index and of each view.

A check returns one boolean a row, and its name is the rule that a report shows.
"""

from collections.abc import Set
from typing import Any

import pandera.polars as pa
import polars as pl
from polars import col

from dotime.format.view_columns import VIEW_COLUMNS

Field = pa.Field

_RULES: dict[type, list[pl.Expr]] = {}


class Rule:
    """A check across columns, named after its attribute. A row for which it is null passes."""

    def __init__(self, holds: pl.Expr) -> None:
        self._holds = holds.fill_null(True)

    def __set_name__(self, model: type, name: str) -> None:
        def check(_: type, data: pa.PolarsData) -> pl.LazyFrame:
            return data.lazyframe.select(self._holds)

        check.__name__ = name  # pandera forgets `name=` in a subclass
        setattr(model, name, pa.dataframe_check(check))
        _RULES.setdefault(model, []).append(self._holds.alias(name))


def rules_of(contract: type[pa.DataFrameModel], without: Set[str] = frozenset()) -> list[pl.Expr]:
    """Return a contract's rules as boolean expressions, which run much faster than pandera.

    Rules that read one of the columns in `without` are left out.
    """
    rules = [rule for model in reversed(contract.__mro__) for rule in _RULES.get(model, ())]
    return [rule for rule in rules if without.isdisjoint(rule.meta.root_names())]


def _all(column: str, holds: pl.Expr) -> pl.Expr:
    return col(column).list.eval(holds).list.all()


def _finite(*columns: str) -> pl.Expr:
    return pl.all_horizontal(col(name).is_finite().fill_null(True) for name in columns)


def _fills_shape(column: str) -> pl.Expr:
    return col(column).list.len() == col("length") * col("n_vars")


def _below(limit: str, *columns: str) -> pl.Expr:
    """Check that every entry of these lists is at least 0 and less than the column `limit`."""
    lists = col(*columns).list
    return pl.all_horizontal((lists.min() >= 0) & (lists.max() < col(limit)))


_is_number = pl.element().is_finite().fill_null(False)
_src, _dst, _lag = (pl.element().list.get(place) for place in range(3))


class ReleaseRows(pa.DataFrameModel):
    """A shard's row: one episode."""

    scm_id: int = Field(ge=-1)
    structure: str = Field(nullable=True)
    tier: int = Field(nullable=True)
    n_vars: int = Field(ge=1)
    length: int = Field(ge=1)
    x_obs: list[float]
    x_int: list[float]
    intervention_json: str
    query_target: list[int]
    query_time: list[float]
    y_true: list[float]
    metadata_json: str = Field(nullable=True)
    obs_times: list[float] = Field(nullable=True)
    obs_mask: list[bool] = Field(nullable=True)

    x_obs_fills_its_shape = Rule(_fills_shape("x_obs"))
    x_int_fills_its_shape = Rule(_fills_shape("x_int"))
    obs_mask_fills_its_shape = Rule(_fills_shape("obs_mask"))
    obs_mask_marks_the_nan_cells = Rule(
        col("x_obs").list.eval(pl.element().is_not_nan().fill_null(False)) == col("obs_mask")
    )
    obs_times_has_one_time_a_row = Rule(col("obs_times").list.len() == col("length"))
    obs_times_increase = Rule(
        _all("obs_times", _is_number & (pl.element().diff().fill_null(1) > 0))
    )
    query_lists_agree_in_length = Rule(
        (col("query_time").list.len() == col("query_target").list.len())
        & (col("y_true").list.len() == col("query_target").list.len())
    )
    query_target_is_a_variable = Rule(
        (col("query_target").list.min() >= 0) & (col("query_target").list.max() < col("n_vars"))
    )


class Schema1Rows(ReleaseRows):
    """A shard's row in schema 1, which has no missing cells."""

    x_obs_is_finite = Rule(_all("x_obs", _is_number))
    x_int_is_finite = Rule(_all("x_int", _is_number))
    y_true_is_finite = Rule(_all("y_true", _is_number))


def _columns_of(view: str) -> Any:
    """Make a pandera model with a field for each column that is declared for the view."""
    description, columns = VIEW_COLUMNS[view]
    fields = {
        name: Field(
            nullable=column.nullable,
            unique=column.unique,
            ge=column.minimum,
            isin=column.choices,
            description=column.description,
        )
        for name, column in columns.items()
    }
    kinds = {name: column.kind for name, column in columns.items()}
    config = type("Config", (), {"description": description})
    members = {"__annotations__": kinds, "Config": config, **fields}
    return type(f"{view.title()}Columns", (pa.DataFrameModel,), members)


class Observations(_columns_of("observations")):  # type: ignore[misc]
    """The contract of the `observations` view."""

    numbers_are_finite = Rule(_finite("time", "value"))


class Episodes(_columns_of("episodes")):  # type: ignore[misc]
    """The contract of the `episodes` view."""

    window_is_inside_the_trajectory = Rule(
        col("last_step").is_between(col("onset_step"), col("length") - 1)
    )
    treated_are_variables = Rule(
        (col("treated").list.min() >= 0) & (col("treated").list.max() < col("n_vars"))
    )
    effect_is_finite = Rule(_finite("effect"))
    diverged_has_no_effect = Rule(~col("diverged") | col("effect").is_null())


class IndexRows(Episodes):
    """An episode as it was decoded. The views are worked out from this and the stored arrays."""

    query_var: list[int]
    query_step: list[int]
    query_time: list[float]
    y_true: list[float]
    y_obs: list[float]
    query_effect: list[float]
    driven_steps: list[int] = Field(nullable=True)
    driven_times: list[float] = Field(nullable=True)
    levels: list[float] = Field(nullable=True)
    obs_blank: list[int] = Field(nullable=True)
    int_blank: list[int] = Field(nullable=True)
    obs_columns: list[int] = Field(nullable=True)
    absent_arm: str = Field(isin=["obs", "int"], nullable=True)
    hidden: list[int] = Field(nullable=True)
    drivers: list[int] = Field(nullable=True)
    edges: list[list[int]] = Field(nullable=True)

    query_lists_have_an_entry_a_query = Rule(
        pl.all_horizontal(
            col(
                "query_var", "query_step", "query_time", "y_true", "y_obs", "query_effect"
            ).list.len()
            == col("n_queries")
        )
    )
    variables_exist = Rule(
        _below("n_vars", "query_var", "obs_blank", "int_blank", "obs_columns", "hidden", "drivers")
    )
    steps_exist = Rule(_below("length", "query_step", "driven_steps"))
    times_are_finite = Rule(_all("query_time", _is_number) & _all("driven_times", _is_number))
    numbers_are_finite = Rule(
        pl.all_horizontal(
            _all(column, pl.element().is_finite())
            for column in ("y_true", "y_obs", "query_effect", "levels")
        )
    )
    effect_is_the_difference = Rule(
        (col("y_true") - col("y_obs") - col("query_effect")).list.eval(pl.element() == 0).list.all()
    )
    edges_are_not_negative = Rule(_all("edges", pl.element().list.min() >= 0))
    no_instant_self_edge = Rule(_all("edges", (_src != _dst) | (_lag > 0)))


class Queries(_columns_of("queries")):  # type: ignore[misc]
    """The contract of the `queries` view."""

    numbers_are_finite = Rule(_finite("time", "y_true", "y_obs", "effect"))
    effect_is_the_difference = Rule(col("effect") == col("y_true") - col("y_obs"))


class Effects(_columns_of("effects")):  # type: ignore[misc]
    """The contract of the `effects` view."""

    numbers_are_finite = Rule(_finite("time", "obs", "int", "effect"))
    effect_is_the_difference = Rule(col("effect") == col("int") - col("obs"))


class Interventions(_columns_of("interventions")):  # type: ignore[misc]
    """The contract of the `interventions` view."""

    numbers_are_finite = Rule(_finite("time", "value"))


class Variables(_columns_of("variables")):  # type: ignore[misc]
    """The contract of the `variables` view."""


class Edges(_columns_of("edges")):  # type: ignore[misc]
    """The contract of the `edges` view."""

    no_instant_self_edge = Rule((col("src") != col("dst")) | (col("lag") > 0))


class Attributes(_columns_of("attributes")):  # type: ignore[misc]
    """The contract of the `attributes` view. Subclass it to declare your own columns."""


class Suites(_columns_of("suites")):  # type: ignore[misc]
    """The contract of the `suites` view."""


VIEW_CONTRACTS: dict[str, type[pa.DataFrameModel]] = {
    model.__name__.lower(): model
    for model in (
        *(Observations, Episodes, Queries, Effects, Interventions),
        *(Variables, Edges, Attributes, Suites),
    )
}
