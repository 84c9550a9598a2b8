"""Runs in the reference loader's environment: read a suite, and pickle it as plain values."""

import json
import pickle
import sys
from pathlib import Path

from dotime._release_io import read_suite

from dotime.benchmarks import _SUITE_REGISTRY, SuiteMetadata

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


if __name__ == "__main__":
    folder, out = map(Path, sys.argv[1:])
    name = json.loads((folder / "manifest.json").read_text())["name"]
    meta = _SUITE_REGISTRY.get(name) or SuiteMetadata(name, "1.0.0", "", "", "", 0)
    out.write_bytes(pickle.dumps([plain(episode) for episode in read_suite(meta, folder)]))
