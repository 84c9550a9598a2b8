"""Reading stored suites: the cache, admission, the index and the array copies."""
