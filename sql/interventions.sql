-- A driven cell. `value` is what the variable is set to or, for a soft one, what is added.
WITH cells AS (
    SELECT
        *,
        len(treated) AS n_treated,
        coalesce(len(driven_steps), last_step - onset_step + 1) * n_treated AS n_cells,
        unnest(range(n_cells)) AS cell
    FROM {index}
)
SELECT
    episode,
    treated[cell % n_treated + 1] AS var,
    coalesce(driven_steps[cell // n_treated + 1], onset_step + cell // n_treated) AS step,
    coalesce(driven_times[cell // n_treated + 1], step) AS time,
    intervention_type AS type,
    -- `levels` has one entry in all, one a step, or one a cell.
    levels[cell * len(levels) // n_cells + 1] AS value
FROM cells
WHERE value IS NOT NULL OR NOT own_schedules
