"""SQL, Polars and NumPy over the DoTime and Interfere causal time-series benchmarks."""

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

# Each name is imported when first used, so that `import dotime` loads no engine.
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
    import_module("dotime.core")  # first, since it says what to do if pyarrow cannot be imported
    if name in ("baselines", "benchmarks", "interfere", "schemas"):
        return import_module(f"dotime.{name}")
    return getattr(import_module(f"dotime.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
