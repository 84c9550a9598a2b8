-- A query: one cell of the intervened arm that a model is asked to predict.
SELECT
    episode, query, var, step, time, y_true, y_obs, effect,
    list_contains(treated, var) AS self_query
FROM (
    SELECT
        episode, treated,
        unnest(range(n_queries)) AS query,
        unnest(query_var) AS var,
        unnest(query_step) AS step,
        unnest(query_time) AS time,
        unnest(y_true) AS y_true,
        unnest(y_obs) AS y_obs,
        unnest(query_effect) AS effect
    FROM stored.index
)
