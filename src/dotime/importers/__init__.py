"""Making shard rows of users' files, tables and arrays.

Arrays (`arrays`) and tables (`table_set`, then `chunks`, then `grids`) become slabs (`experiment`).
The `survey` infers what was not declared, and the `builder` makes rows of each slab. An export
takes the same way, without the inference (`episodes_view`).
"""
