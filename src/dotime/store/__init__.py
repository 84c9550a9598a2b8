"""Suites on disk: the cache, downloads, admission, the index and the array copies."""
