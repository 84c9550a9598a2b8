-- One suite's index, less the episodes outside the selection.
SELECT {suite} AS suite, *
FROM read_parquet({index}, hive_partitioning = false)
WHERE {selected}
