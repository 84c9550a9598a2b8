"""Query causal time-series benchmarks with SQL, Polars and NumPy, and score models on them.

A benchmark is called a suite. Open a published one with `load_benchmark`, or your own with
`open_suite`. Then use `query` or `scan` to explore it, and `evaluate` to score a model.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dotime import forks as _forks  # noqa: F401 (it must see a fork, even one before any call)
from dotime.errors import (
    DataError,
    DotimeError,
    DownloadError,
    InstallError,
    ModelError,
    NotFoundError,
    StorageError,
    UsageError,
)
from dotime.version import VERSION

if TYPE_CHECKING:
    from dotime import baselines, benchmarks, interfere, schemas
    from dotime.core.episode import Episode
    from dotime.core.intervention import InterventionSpec, InterventionType
    from dotime.format.report import Report
    from dotime.inputs.problem import Problem
    from dotime.interfere.scenario import Scenario
    from dotime.leaderboard.paper_table import format_table
    from dotime.leaderboard.ranking import compare
    from dotime.plotting.picture import plot
    from dotime.published.registry import SuiteMetadata, available_suites
    from dotime.scoring.evaluation import evaluate
    from dotime.scoring.results import Results
    from dotime.scoring.self_reported import score
    from dotime.scoring.unscored_run import predict
    from dotime.suite.benchmark_suite import BenchmarkSuite
    from dotime.suite.building import build
    from dotime.suite.collation import collate
    from dotime.suite.conversion import convert, from_arrays, from_frame
    from dotime.suite.export import export
    from dotime.suite.opening import load_benchmark, open_suite
    from dotime.suite.sql import connect, query, scan
    from dotime.suite.validation import validate

__version__ = VERSION

# Each name is imported on first use, so `import dotime` does not load DuckDB, Polars or NumPy.
_HOMES = {
    "BenchmarkSuite": "suite.benchmark_suite",
    "Episode": "core.episode",
    "InterventionSpec": "core.intervention",
    "InterventionType": "core.intervention",
    "Problem": "inputs.problem",
    "Report": "format.report",
    "Results": "scoring.results",
    "Scenario": "interfere.scenario",
    "SuiteMetadata": "published.registry",
    "available_suites": "published.registry",
    "build": "suite.building",
    "collate": "suite.collation",
    "compare": "leaderboard.ranking",
    "connect": "suite.sql",
    "convert": "suite.conversion",
    "evaluate": "scoring.evaluation",
    "export": "suite.export",
    "format_table": "leaderboard.paper_table",
    "from_arrays": "suite.conversion",
    "from_frame": "suite.conversion",
    "load_benchmark": "suite.opening",
    "open_suite": "suite.opening",
    "plot": "plotting.picture",
    "predict": "scoring.unscored_run",
    "query": "suite.sql",
    "scan": "suite.sql",
    "score": "scoring.self_reported",
    "validate": "suite.validation",
}

__all__ = [
    "BenchmarkSuite",
    "DataError",
    "DotimeError",
    "DownloadError",
    "Episode",
    "InstallError",
    "InterventionSpec",
    "InterventionType",
    "ModelError",
    "NotFoundError",
    "Problem",
    "Report",
    "Results",
    "Scenario",
    "StorageError",
    "SuiteMetadata",
    "UsageError",
    "available_suites",
    "baselines",
    "benchmarks",
    "build",
    "collate",
    "compare",
    "connect",
    "convert",
    "evaluate",
    "export",
    "format_table",
    "from_arrays",
    "from_frame",
    "interfere",
    "load_benchmark",
    "open_suite",
    "plot",
    "predict",
    "query",
    "scan",
    "schemas",
    "score",
    "validate",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'dotime' has no attribute {name!r}")
    import_module("dotime.core")  # This comes first because it explains a broken pyarrow install.
    if name in ("baselines", "benchmarks", "interfere", "schemas"):
        return import_module(f"dotime.{name}")
    return getattr(import_module(f"dotime.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
