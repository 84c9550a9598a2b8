"""Reads users' tables from frames, Parquet files and CSV files, as people really save them.

Start with `table`, which opens any of these as a `Table`. It uses `frames` for frames and Parquet,
`spreadsheet` for CSV, and `numbers` to parse numbers in text. `clock` converts times to seconds,
and `keys` decides whether a user's key is an id or a name.
"""
