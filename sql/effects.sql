-- A cell from the onset on, in both arms. `exact` is true where no noise differs between them.
WITH cells AS (
    SELECT
        suite, episode, n_vars, onset_step, last_step, in_window AS is_driven, obs_times,
        obs_blank, int_blank, diverged, exact,
        unnest(x_obs[onset_step * n_vars + 1:]) AS stored_obs,
        unnest(x_int[onset_step * n_vars + 1:]) AS stored_int,
        unnest(obs_mask[onset_step * n_vars + 1:]) AS observed,
        unnest(range(onset_step * n_vars, length * n_vars)) AS cell
    FROM stored.runs
),
cleaned AS (
    SELECT
        *,
        cell % n_vars AS var,
        cell // n_vars AS step,
        CASE
            WHEN NOT observed OR list_contains(obs_blank, var) THEN NULL
            WHEN isfinite(stored_obs) THEN stored_obs
        END AS obs,
        CASE
            WHEN list_contains(int_blank, var) THEN NULL
            WHEN isfinite(stored_int) THEN stored_int
        END AS "int"
    FROM cells
)
SELECT
    suite, episode, var, step,
    coalesce(obs_times[step + 1], step) AS time,
    obs,
    "int",
    CASE WHEN NOT diverged AND isfinite("int" - obs) THEN "int" - obs END AS effect,
    step - onset_step AS steps_since_onset,
    step - last_step AS steps_since_end,
    step <= last_step AND coalesce(is_driven[step - onset_step + 1], true) AS in_window,
    exact
FROM cleaned
