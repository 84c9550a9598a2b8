-- An episode. `effect` is the mean over its queries that are not self-queries.
SELECT
    suite, episode, name, structure, variant, unit, scm_id, tier, n_vars, length,
    onset_step, last_step, intervention_type, treated, n_queries, effect,
    diverged, shared_noise, self_query,
    metadata::JSON AS metadata
FROM stored.index
