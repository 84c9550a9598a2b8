"""Making shard rows of users' files, tables and arrays.

Arrays (`arrays`) and tables (`table_set`, then `chunks`, then `grids`) become slabs (`experiment`).
The `builder` makes rows of those, and asks `patterns` and `shared_noise` what was not declared.
"""
