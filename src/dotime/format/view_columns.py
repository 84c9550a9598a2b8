"""The columns of every view, with their types, ranges and descriptions.

The pandera contracts, the manual's reference, `dotime schema` and the comments in DuckDB are all
made from this declaration. Every query reads it, so it must not import DuckDB or Polars.
"""

from typing import NamedTuple

from dotime.errors import unknown
from dotime.format.episode_columns import EPISODE_COLUMNS, INTERVENTION_TYPE, Column


class View(NamedTuple):
    description: str
    columns: dict[str, Column]


KEYS = {
    "suite": Column(
        str, "The suite's name, or name@version if several of its versions are open together."
    ),
    "episode": Column(int, "The episode's position in the stored suite, from 0.", minimum=0),
}
_VAR = Column(int, "The variable's position in the episode, from 0.", minimum=0)
_STEP = Column(int, "The time step, from 0.", minimum=0)
_TIME = Column(float, "The time on the episode's clock. It equals `step` if there is no clock.")

_OBSERVATIONS = {
    "time": _TIME,
    "var": _VAR,
    "value": Column(
        float,
        "The value. NULL if it is missing, hidden or not finite, or if its arm diverged.",
        nullable=True,
    ),
    "regime": Column(
        str,
        "The arm: 'obs' is the run without the intervention, and 'int' is the run with it.",
        choices=["obs", "int"],
    ),
    "step": _STEP,
    "phase": Column(
        str,
        "'train' before the onset and 'forecast' from the onset on. Interfere's initial condition "
        "is 'initial'.",
        choices=["initial", "train", "forecast"],
    ),
}
_QUERIES = {
    "query": Column(int, "The query's position in its episode, from 0.", minimum=0),
    "var": _VAR,
    "step": _STEP,
    "time": _TIME,
    "y_true": Column(float, "The answer: the value with the intervention.", nullable=True),
    "y_obs": Column(float, "The value without the intervention, if it is known.", nullable=True),
    "effect": Column(float, "`y_true` minus `y_obs`.", nullable=True),
    "self_query": Column(
        bool,
        "True if the answer is among a model's inputs, because the variable is treated or is a "
        "driver, or because the step is in the history.",
    ),
}
_EFFECTS = {
    "var": _VAR,
    "step": _STEP,
    "time": _TIME,
    "obs": Column(float, "The value without the intervention.", nullable=True),
    "int": Column(float, "The value with the intervention.", nullable=True),
    "effect": Column(
        float, "`int` minus `obs`. NULL if either is NULL, or if the run diverged.", nullable=True
    ),
    "steps_since_onset": Column(
        int, "The number of steps since the intervention's first step.", minimum=0
    ),
    "steps_since_end": Column(
        int, "The number of steps since the intervention's last step. It is negative before that."
    ),
    "in_window": Column(bool, "True if the intervention acts at this step."),
    "exact": Column(
        bool,
        "True if the arms have the same noise, so that `effect` is due to the intervention alone. "
        "NULL if that is unknown.",
        nullable=True,
    ),
}
_INTERVENTIONS = {
    "var": _VAR,
    "step": _STEP,
    "time": _TIME,
    "type": INTERVENTION_TYPE,
    "value": Column(
        float,
        "The value that the variable is set to. For a soft intervention, the amount that is added.",
        nullable=True,
    ),
}
_VARIABLES = {
    "var": _VAR,
    "name": Column(str, "The variable's name, if the suite gives one.", nullable=True),
    "role": Column(
        str,
        "'treatment' if the intervention acts on it, 'hidden' if no model may see it, 'driver' if "
        "models may know its future, and otherwise 'observed'.",
        choices=["treatment", "driver", "hidden", "observed"],
    ),
    "is_queried": Column(bool, "True if a query asks for this variable."),
}
_EDGES = {
    "src": Column(
        int,
        "The `var` of the cause. NULL for a latent node, which has no values.",
        nullable=True,
        minimum=0,
    ),
    "dst": Column(
        int,
        "The `var` that the cause acts on. NULL for a latent node.",
        nullable=True,
        minimum=0,
    ),
    "src_name": Column(str, "The name of the cause.", nullable=True),
    "dst_name": Column(str, "The name of the variable that it acts on.", nullable=True),
    "lag": Column(int, "The number of steps that the cause takes to act.", minimum=0),
}
_SUITES = {
    "suite": Column(str, "The label that the other views use for this suite.", unique=True),
    "name": Column(str, "The suite's name."),
    "version": Column(str, "The suite's version."),
    "n_episodes": Column(int, "The number of episodes that are selected.", minimum=0),
    "license": Column(str, "The licence of the data, if it has one.", nullable=True),
    "doi": Column(str, "The DOI to cite, if it has one.", nullable=True),
    "fingerprint": Column(str, "A digest of the shards' checksums, which identifies the data."),
    "official": Column(bool, "True if the shards are exactly the published ones."),
    "caveats": Column(list[str], "Known problems to keep in mind when you use this suite."),
    "path": Column(str, "The suite's folder or URL."),
}

VIEW_COLUMNS = {
    "observations": View(
        "One row for each value: a variable at a step, in one arm of an episode.",
        KEYS | _OBSERVATIONS,
    ),
    "episodes": View(
        "One row for each episode, which is one system run without and with an intervention.",
        KEYS | EPISODE_COLUMNS,
    ),
    "queries": View("One row for each value that a model is asked to predict.", KEYS | _QUERIES),
    "effects": View(
        "One row for each variable and step from the onset on, with both arms side by side.",
        KEYS | _EFFECTS,
    ),
    "interventions": View(
        "One row for each variable and step at which the intervention acts.", KEYS | _INTERVENTIONS
    ),
    "variables": View("One row for each variable of each episode.", KEYS | _VARIABLES),
    "edges": View(
        "One row for each edge of an episode's causal graph, where the graph is known.",
        KEYS | _EDGES,
    ),
    "attributes": View(
        "One row for each episode, with a column for each of your own attributes, such as a "
        "patient's age, and for each descriptive key of an Interfere file.",
        KEYS,
    ),
    "suites": View("One row for each suite.", _SUITES),
}

SQL_TYPES = {
    str: "VARCHAR",
    int: "BIGINT",
    float: "DOUBLE",
    bool: "BOOLEAN",
    list[int]: "BIGINT[]",
    list[str]: "VARCHAR[]",
    "UBIGINT": "UBIGINT",  # Python has no unsigned type
}


def view_named(name: str) -> View:
    if name not in VIEW_COLUMNS:
        raise unknown("view", name, VIEW_COLUMNS)
    return VIEW_COLUMNS[name]


def sql_type(column: Column) -> str:
    """Return the column's type in DuckDB."""
    return "JSON" if column is EPISODE_COLUMNS["metadata"] else SQL_TYPES[column.kind]
