-- Each attribute's key, and the types of its values. The most common attributes come first.
SELECT key, list(DISTINCT type ORDER BY type) FILTER (type IS NOT NULL) AS types
FROM (
    SELECT key, position, CASE
        WHEN value IN ('NaN', 'Infinity', '-Infinity') THEN NULL
        WHEN value IN ('true', 'false') THEN 'BOOLEAN'
        WHEN starts_with(value, '"') THEN 'VARCHAR'
        WHEN contains(value, '.') OR contains(value, 'e') THEN 'DOUBLE'
        WHEN try_cast(value AS BIGINT) IS NOT NULL THEN 'BIGINT'
        ELSE 'VARCHAR'  -- an integer past 64 bits, such as a seed, which a DOUBLE would round
    END AS type
    FROM (
        SELECT
            unnest(keys) AS key,
            unnest(range(len(keys))) AS position,
            unnest(json_extract(attributes, '$.*'))::VARCHAR AS value
        FROM (SELECT attributes, json_keys(attributes) AS keys FROM {index})
    )
)
GROUP BY key
ORDER BY count(*) DESC, min(position), key
LIMIT {limit}
