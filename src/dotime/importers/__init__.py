"""Converts users' files, tables and arrays to the rows that a suite's shards store.

Start with `choice`, which picks the importer for a path. Arrays go through `arrays`, and tables go
through `table_set`, `chunks` and `grids`. Both routes produce slabs, which are dense arrays for
some consecutive episodes (see `slabs`). Then `survey` infers what the user did not declare,
and `builder` turns each slab into rows. Tables that `export` wrote take the same route, but skip
the inference (see `episodes_view`).
"""
