"""Present suites as tidy tables, called views, that DuckDB and Polars can query.

`definitions.py` writes each view's SQL, `query.py` runs a user's SQL, and `scans.py` makes
LazyFrames. The two large views, `observations` and `effects`, are defined in `cell_tables.py`.
"""
