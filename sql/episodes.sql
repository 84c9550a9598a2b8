-- An episode. Its columns are declared in format/episode_columns.py.
SELECT * REPLACE (metadata::JSON AS metadata)
FROM (SELECT episode, {columns} FROM {index})
