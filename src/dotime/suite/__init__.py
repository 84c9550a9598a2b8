"""Provides the public functions that open, query, create, validate and export suites.

Start with `benchmark_suite`, which defines the `BenchmarkSuite` that users work with. `opening`
finds one by name or path, `conversion` and `building` create one, and `sql` queries any number of
them.
"""
