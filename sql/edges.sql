-- A causal edge, where the graph is known. A latent node has a name and no column.
SELECT
    episode,
    CASE WHEN edge[1] < n_vars THEN edge[1] END AS src,
    CASE WHEN edge[2] < n_vars THEN edge[2] END AS dst,
    node_names[edge[1] + 1] AS src_name,
    node_names[edge[2] + 1] AS dst_name,
    edge[3] AS lag
FROM (SELECT *, unnest(edges) AS edge FROM {index})
