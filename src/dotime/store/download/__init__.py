"""Fetching published suites into the cache."""
