"""The names that programs import from DoTime's reference loader, with the same signatures.

A program that reads suites with that loader can keep its `dotime.benchmarks` imports.
"""

from dotime.core.episode import Episode
from dotime.core.intervention import InterventionSpec, InterventionType
from dotime.core.query_rows import ENCODINGS as QUERY_TIME_ENCODINGS
from dotime.core.query_rows import query_time_to_index
from dotime.published.registry import SuiteMetadata, available_suites
from dotime.suite.benchmark_suite import BenchmarkSuite
from dotime.suite.opening import load_benchmark

__all__ = [
    "QUERY_TIME_ENCODINGS",
    "BenchmarkSuite",
    "Episode",
    "InterventionSpec",
    "InterventionType",
    "SuiteMetadata",
    "available_suites",
    "load_benchmark",
    "query_time_to_index",
]
