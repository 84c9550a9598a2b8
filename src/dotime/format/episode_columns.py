"""Declare the columns of the `episodes` view, apart from `suite` and `episode`.

The view's SQL, contract and documentation, the index, and the columns of results and exports are
all made from this declaration. Every query reads it, so it must not import DuckDB or Polars.
"""

from typing import Any, NamedTuple


class Column(NamedTuple):
    kind: Any
    description: str
    nullable: bool = False
    minimum: int | None = None
    choices: list[str] | None = None
    unique: bool = False


INTERVENTION_TYPE = Column(
    str,
    "'hard' sets a variable to a constant, 'soft' adds to it, and 'time_varying' sets it to a "
    "different value at each step.",
    choices=["hard", "soft", "time_varying"],
)

EPISODE_COLUMNS = {
    "name": Column(
        str,
        "Your own id for the episode, or the folder and name of its Interfere file.",
        nullable=True,
    ),
    "structure": Column(
        str, "The name of the causal structure, or of the Interfere system.", nullable=True
    ),
    "variant": Column(
        str,
        "Which version of a run this is: your own treatment plan, Interfere's noise level, or "
        "DoTime's observation setting, sampling schedule or family of systems.",
        nullable=True,
    ),
    "unit": Column(
        str,
        "A label shared by episodes that are not independent, such as one patient's. Splits and "
        "confidence intervals keep the episodes of a unit together.",
    ),
    "scm_id": Column(
        int, "The id that the generator gave the causal model.", nullable=True, minimum=0
    ),
    "tier": Column(int, "The difficulty level that the suite's author gave it.", nullable=True),
    "n_vars": Column(int, "The number of variables, including hidden ones.", minimum=1),
    "length": Column(int, "The number of steps in each arm.", minimum=1),
    "onset_step": Column(
        int,
        "The first step of the intervention. NULL if there is no intervention.",
        nullable=True,
        minimum=0,
    ),
    "last_step": Column(
        int,
        "The last step at which the intervention acts. NULL if there is no intervention.",
        nullable=True,
        minimum=0,
    ),
    "intervention_type": INTERVENTION_TYPE,
    "treated": Column(list[int], "The variables that the intervention acts on."),
    "planned": Column(
        bool,
        "True if the author declared that the doses were fixed before the onset, or drawn at "
        "random. False if they may have reacted to the outcome. NULL if the author did not say.",
        nullable=True,
    ),
    "n_queries": Column(int, "The number of values that a model is asked to predict.", minimum=0),
    "effect": Column(
        float,
        "The mean effect over the episode's queries, leaving out self-queries. NULL if none of "
        "them has a known effect.",
        nullable=True,
    ),
    "diverged": Column(bool, "True if the simulation blew up and an arm was stored as zeros."),
    "shared_noise": Column(
        bool,
        "True if both arms were run with the same noise, as the author declared or as their "
        "values show. NULL if that is unknown.",
        nullable=True,
    ),
    "self_query": Column(
        bool, "True if every query is a self-query, whose answer is among a model's inputs."
    ),
    "metadata": Column(str, "The stored metadata as JSON, with the facts that dotime worked out."),
}
