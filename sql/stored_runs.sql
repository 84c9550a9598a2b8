-- One suite's episodes with their arrays, which are still lists here.
-- The join comes before any unnest, so that a filter on the index skips whole shards.
SELECT
    indexed.*,
    CASE
        WHEN {repaired} AND obs_columns IS NOT NULL THEN list_select(
            shard.x_obs,
            [cell - cell % n_vars + obs_columns[cell % n_vars + 1] + 1
                FOR cell IN range(length * n_vars)]
        )
        ELSE shard.x_obs
    END AS x_obs,
    shard.x_int,
    shard.obs_times,
    shard.obs_mask
FROM (
    SELECT
        file_index::BIGINT AS shard,
        file_row_number AS shard_row,
        x_obs,
        x_int,
        {obs_times}::DOUBLE[] AS obs_times,
        {obs_mask}::BOOLEAN[] AS obs_mask
    FROM read_parquet(
        {shards},
        hive_partitioning = false,
        -- A shard whose obs_times are all null may have no type for them.
        union_by_name = {extended},
        -- Claiming many rows makes DuckDB hash the index, and stream the trajectories past it.
        explicit_cardinality = 1000000000000
    )
) AS shard
JOIN (
    FROM ({stored_index})
    -- A connection can outlive its files, and this index must not meet other shards.
    WHERE (
        SELECT CASE WHEN ({stamps}) = {stamps_when_opened} THEN true ELSE error({changed}) END
    )
) AS indexed USING (shard, shard_row)
