"""Runs in the reference loader's environment: read a suite or run calls, and pickle the result."""

import dataclasses
import inspect
import json
import pickle
import sys
from pathlib import Path

from dotime._release_io import read_suite

from dotime.benchmarks import (
    _SUITE_REGISTRY,
    QUERY_TIME_ENCODINGS,
    SuiteMetadata,
    query_time_to_index,
)

FIELDS = ("x_obs", "x_int", "y_true", "query_target", "query_time", "query_time_idx")
FIELDS += ("obs_times", "obs_mask", "structure", "scm_id", "n_vars", "length", "is_self_query")


def portable(value):
    """A tensor as dtype, shape and bytes, which any version of NumPy reads."""
    if not hasattr(value, "numpy"):
        return value
    array = value.numpy()
    return array.dtype.str, array.shape, array.tobytes()


def plain(episode):
    values = {name: getattr(episode, name) for name in FIELDS}
    metadata = {key: value for key, value in episode.metadata.items() if key != "y_oracle"}
    return {
        "fields": {name: portable(value) for name, value in values.items()},
        "metadata": metadata,
        "intervention": json.dumps(episode.intervention.to_dict()),
    }


def rows_or_none(call):
    try:
        return query_time_to_index(*call)
    except ValueError:
        return None


def helper_facts(calls):
    versions = [
        meta.for_version(version)
        for meta in _SUITE_REGISTRY.values()
        for version in ("latest", *dict(meta.prior_versions))
    ]
    return {
        "encodings": QUERY_TIME_ENCODINGS,
        "parameters": list(inspect.signature(query_time_to_index).parameters),
        "rows": [rows_or_none(call) for call in calls],
        "versions": [dataclasses.asdict(meta) for meta in versions],
    }


if __name__ == "__main__":
    given, out = map(Path, sys.argv[1:])
    if given.is_file():
        found = helper_facts(json.loads(given.read_text()))
    else:
        name = json.loads((given / "manifest.json").read_text())["name"]
        meta = _SUITE_REGISTRY.get(name) or SuiteMetadata(name, "1.0.0", "", "", "", 0)
        found = [plain(episode) for episode in read_suite(meta, given)]
    out.write_bytes(pickle.dumps(found))
