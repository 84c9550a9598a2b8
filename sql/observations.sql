-- One value. Missing cells, hidden variables, zeroed arms, NaN and infinities are NULL.
WITH cells AS NOT MATERIALIZED (
    SELECT
        suite, episode, n_vars, initial_steps, onset_step, obs_times,
        'obs' AS regime,
        obs_blank AS blank,
        unnest(x_obs) AS value,
        unnest(obs_mask) AS observed,
        unnest(range(length * n_vars)) AS cell
    FROM stored.runs
    WHERE absent_arm IS DISTINCT FROM 'obs'
    UNION ALL
    SELECT
        suite, episode, n_vars, initial_steps, onset_step, obs_times,
        'int' AS regime,
        int_blank AS blank,
        unnest(x_int) AS value,
        NULL AS observed,
        unnest(range(length * n_vars)) AS cell
    FROM stored.runs
    WHERE absent_arm IS DISTINCT FROM 'int'
),
placed AS (
    SELECT *, cell % n_vars AS var, cell // n_vars AS step FROM cells
)
SELECT
    suite,
    episode,
    coalesce(obs_times[step + 1], step) AS time,
    var,
    CASE
        WHEN NOT isfinite(value) OR NOT observed THEN NULL
        WHEN blank IS NULL THEN value
        WHEN NOT list_contains(blank, var) THEN value
    END AS value,
    regime,
    step,
    CASE
        WHEN step >= onset_step THEN 'forecast'
        WHEN step < initial_steps THEN 'initial'
        ELSE 'train'
    END AS phase
FROM placed
