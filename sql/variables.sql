-- A column of an episode. `name` is NULL where the suite gives none.
SELECT
    episode,
    var,
    node_names[var + 1] AS name,
    CASE
        WHEN list_contains(treated, var) THEN 'treatment'
        WHEN list_contains(hidden, var) THEN 'hidden'
        WHEN list_contains(drivers, var) THEN 'driver'
        ELSE 'observed'
    END AS role,
    list_contains(query_var, var) AS is_queried
FROM (SELECT *, unnest(range(n_vars)) AS var FROM {index})
