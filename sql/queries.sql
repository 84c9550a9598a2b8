-- A query: one cell of the intervened arm that a model is asked to predict.
SELECT
    episode,
    unnest(range(n_queries)) AS query,
    unnest(query_var) AS var,
    unnest(query_step) AS step,
    unnest(query_time) AS time,
    unnest(y_true) AS y_true,
    unnest(y_obs) AS y_obs,
    unnest(query_effect) AS effect,
    unnest(self_queries) AS self_query
FROM {index}
