"""The format of a stored suite: its manifest, its shards and the rules that they must follow.

A suite is a folder with `manifest.json` and Parquet files, called shards, that have one row for
each episode. Start at `manifest.py` and `shards.py`. `view_columns.py` declares the views' columns.
"""
