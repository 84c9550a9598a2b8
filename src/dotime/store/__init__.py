"""Open, index and read stored suites.

`admission.py` opens a suite, which verifies its shards and finds or builds its index. The index is
a table with one small row for each episode. `reader.py` then reads episodes' arrays. This package
writes only derived files, which live in the cache and can always be made again.
"""
