"""Fetching published suites into the cache."""

DOWNLOADS = ".downloads"  # in the cache, for those that are unfinished
