"""Declare the columns of the `results` view, for `dotime schema`, the manual and DuckDB's comments.

Unlike the other views, its columns vary with the run, so it has no pandera contract.
"""

from dotime.format.episode_columns import EPISODE_COLUMNS, Column
from dotime.format.view_columns import KEYS, VIEW_COLUMNS, View

_RUN = {
    "model": Column(str, "The model's name."),
    "seed": Column(int, "The seed of the run."),
    "factual": Column(
        bool,
        "True if the run used factual=True. It is then a forecast that says nothing about effects.",
    ),
}
_QUERY = {
    "var_name": Column(str, "The name of the variable that the query asks for.", nullable=True),
    "horizon": Column(int, "The number of steps from the onset to the query."),
    "dose": Column(
        float,
        "The intervention's value or, if that varies, its mean over the driven steps up to the "
        "query. NULL before the onset, and if several variables get values of their own.",
        nullable=True,
    ),
}
_PREDICTION = {
    "prediction": Column(float, "The model's prediction of `y_true`.", nullable=True),
    "failed": Column(bool, "True if the model failed, so that a baseline's prediction is used."),
    "error": Column(str, "The message of the model's failure on this episode.", nullable=True),
    "obs_prediction": Column(
        float, "The model's prediction of `y_obs`. Only runs with both_arms have it.", nullable=True
    ),
    "obs_failed": Column(bool, "As `failed`, for `obs_prediction`.", nullable=True),
    "predicted_effect": Column(
        float,
        "`prediction` minus `obs_prediction`, or 0 if either failed. NULL without both_arms.",
        nullable=True,
    ),
    "mean": Column(float, "The prediction of the baseline Mean.", nullable=True),
    "hold": Column(float, "The prediction of the baseline AR1: the last value.", nullable=True),
}
_SCORE = {
    "scored": Column(
        bool,
        "True if the query counts in the pooled scores. `self_query` and `no_history` say why it "
        "may not.",
    ),
    "no_history": Column(bool, "True if the model saw no earlier value of the variable."),
    "scaled_error": Column(
        float,
        "The absolute error on the query's scale. Its mean over the scored queries is scaled_mae.",
        nullable=True,
    ),
    "scale": Column(float, "The size of an error that counts as 1.", nullable=True),
    "history_mean": Column(
        float, "The mean of the variable's history, which is the scale's centre.", nullable=True
    ),
    "sparse": Column(bool, "True if the variable takes only two values or is mostly zero."),
    "contrast": Column(
        int,
        "A number that is shared by the queries of one run that ask for the same value, from the "
        "same history, under different interventions. NULL for other queries.",
        nullable=True,
    ),
    "run_digest": Column(
        "UBIGINT",
        "A digest of the episode's values, which shows when two runs scored the same data.",
    ),
}

_QUERIES = VIEW_COLUMNS["queries"].columns
RESULTS = View(
    "One row for each query of each model's run, with its prediction and its error. The view "
    "exists when you pass results=. A run may also have a column quantile_LEVEL for each quantile, "
    "the errors of Interfere's stages, and your own attributes.",
    KEYS
    | _RUN
    | _QUERIES
    | _QUERY
    | _PREDICTION
    | _SCORE
    | {name: one for name, one in EPISODE_COLUMNS.items() if name not in (*_QUERIES, "metadata")},
)
