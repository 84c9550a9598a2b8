-- One suite's index or kept view, less the episodes outside the selection.
SELECT {suite} AS suite, *
FROM read_parquet({file}, hive_partitioning = false)
WHERE {selected}
