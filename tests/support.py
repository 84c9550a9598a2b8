"""Test data, written without dotime's own writer, and ways to run other processes."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

from dotime import BenchmarkSuite, Episode, InterventionSpec, SuiteMetadata
from dotime.core.intervention import SineIntervention, TrajectoryIntervention
from dotime.format.contracts import VIEW_CONTRACTS
from dotime.views.selection import VIEWS

ROOT = Path(__file__).parents[1]
SHARED = Path(os.environ.get("DOTIME_TEST_DATA", ROOT.parent / "shared" / "data"))
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the real test data is not here")
EPISODE_VIEWS = [view for view in VIEWS if view != "suites"]


def intervention(targets=(0,), times=(5,), kind="hard", value=2.0):
    values = value if isinstance(value, dict) else {"kind": "scalar", "data": value}
    cell = {"targets": [*targets], "times": [*times], "intervention_type": kind, "values": values}
    return json.dumps(cell)


def arms(seed=0, length=10, n_vars=3, onset=5):
    """Arms that agree before the onset, and differ by exactly 1 from it on."""
    x_obs = np.random.default_rng(seed).integers(1, 4000, (length, n_vars)) / 64
    return x_obs, x_obs + (np.arange(length) >= onset)[:, None]


def row(seed=0, *, x=None, step=7, var=2, metadata=None, **cells):
    """A release row. Its query's row is recorded unless `metadata` is given."""
    x_obs, x_int = arms(seed) if x is None else x
    return {
        "scm_id": seed,
        "structure": "",
        "tier": 1,
        "n_vars": x_obs.shape[1],
        "length": len(x_obs),
        "x_obs": x_obs.ravel().tolist(),
        "x_int": x_int.ravel().tolist(),
        "intervention_json": intervention(),
        "query_target": [var],
        "query_time": [float(step)],
        "y_true": [x_int[step, var]],
        "metadata_json": json.dumps({"query_time_idx": [step]} if metadata is None else metadata),
        **cells,
    }


def write_release(folder, *parts, name="mine", version="1.0.0", **manifest):
    """A suite folder as the publisher writes it, from one list of rows a shard."""
    folder.mkdir(parents=True, exist_ok=True)
    extended = any({"obs_times", "obs_mask"} & set(cells) for rows in parts for cells in rows)
    entries = []
    for number, rows in enumerate(parts):
        table = pa.Table.from_pylist(
            [{k: v for k, v in r.items() if "obs_" not in k} for r in rows]
        )
        for column, kind in (("obs_times", pa.float64()), ("obs_mask", pa.bool_())) * extended:
            values = pa.array([cells.get(column) for cells in rows], pa.list_(kind))
            table = table.append_column(column, values)
        path = folder / f"shard-{number:04d}.parquet"
        pq.write_table(table, path)
        entries.append({"file": path.name, "n_episodes": len(rows), "md5": md5(path.read_bytes())})
    header = {"name": name, "version": version, "schema_version": "2" if extended else "1"}
    header |= {"n_episodes": sum(map(len, parts)), "shards": entries}
    write_json(folder / "manifest.json", header | manifest)
    return folder


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def md5(content):
    return hashlib.md5(content).hexdigest()


def snapshot(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def random_episode(rng, dtype=np.float64):
    """Any shape, any kind of intervention, and sometimes gaps, a clock or placeholders."""
    length, n_vars = int(rng.integers(4, 12)), int(rng.integers(1, 5))
    x_obs, x_int = rng.normal(size=(2, length, n_vars)).astype(dtype)
    times = np.flatnonzero(rng.random(length) < rng.choice([0, 0.3, 0.9], p=[0.1, 0.5, 0.4]))
    targets = rng.permutation(n_vars)[: rng.integers(1, 3)].tolist()
    values = [
        float(rng.normal()),
        rng.normal(size=(len(times),) * (1 + (len(times) == len(targets)))),
        rng.normal(size=(len(times) or 1, len(targets))),
        SineIntervention(1, 0.3),
        TrajectoryIntervention({int(t): float(t) for t in times}),
    ][rng.integers(5) if len(times) else 0]
    kind = rng.choice(["hard", "soft"]) if isinstance(values, float) else "time_varying"
    if len(times) and rng.random() < 0.5:
        x_int[: times[0]] = x_obs[: times[0]]
    metadata, mask = {"tier": int(rng.integers(3)), "note": "it's ü"}, None
    if rng.random() < 0.4:
        x_obs[rng.random(x_obs.shape) < 0.2] = np.nan
        mask = ~np.isnan(x_obs) if rng.random() < 0.5 else None
    if rng.random() < 0.2:
        x_obs[:, -1] = x_int[:, -1] = 0
        metadata["graph"] = {"hidden": [n_vars - 1], "latent": ["u"], "edges": [[0, n_vars, 1]]}
        mask = None
    if rng.random() < 0.15:
        x_int[:], metadata["diverged"] = 0, True
    cells = rng.permutation(length * n_vars)[: rng.integers(0, 4)]
    steps, columns = cells // n_vars, cells % n_vars
    return Episode(
        x_obs,
        x_int,
        InterventionSpec(targets if len(times) else [], times.tolist(), kind, values),
        x_int[steps, columns],
        columns,
        steps.astype(dtype),
        structure=[None, "a", "b"][rng.integers(3)],
        scm_id=[None, 7, int(rng.integers(100))][rng.integers(3)],
        metadata=metadata | {"query_time_idx": steps.tolist()},
        obs_times=np.cumsum(rng.random(length) + 0.1) if rng.random() < 0.5 else None,
        obs_mask=mask,
    )


def suite_of(episodes, name="mine"):
    return BenchmarkSuite(SuiteMetadata(name, "1.0.0", "", "", "", len(episodes)), episodes)


def random_suite(seed, n=25):
    rng = np.random.default_rng(seed)
    episodes = [random_episode(rng, [np.float64, np.float32][seed % 2]) for _ in range(n)]
    return suite_of(episodes), episodes


def assert_same_rows(left, right):
    assert_frame_equal(left, right, check_row_order=False, check_exact=True)


def assert_engines_agree(suite):
    """SQL and Polars give the same rows, and those meet the views' contracts."""
    for view in VIEWS:
        rows = suite.scan(view).collect()
        assert_same_rows(suite.query(f"FROM {view}"), rows)
        VIEW_CONTRACTS[view].validate(rows)


def assert_same_views(left, right, ignore=("suite",)):
    for view in EPISODE_VIEWS:
        frames = (suite.scan(view).drop(ignore, strict=False).collect() for suite in (left, right))
        assert_same_rows(*frames)


def assert_values_match_arrays(suite):
    """Every cell has one row, and every value that is not NULL is the array's."""
    rows = suite.scan("observations").sort("regime", "step", "var").collect()
    parts = rows.partition_by("episode", as_dict=True)
    for episode in suite:
        stored = np.concatenate([episode.x_int, episode.x_obs]).ravel()
        part = parts[episode.id,]
        known = part["value"].is_not_null().to_numpy()
        np.testing.assert_array_equal(part["value"].to_numpy()[known], stored[known])
        assert not np.nan_to_num(stored[~known], posinf=0, neginf=0).any()
        np.testing.assert_array_equal(part["time"].unique().sort(), episode.times)


def interfere_document(seed=0, **changes):
    """A small file whose rows differ at every seam, with unsorted exogenous indices."""
    rng = np.random.default_rng(seed)
    initial, train, forecast, response = (rng.normal(size=(n, 4)) for n in (2, 30, 6, 6))
    response[:, [3, 0]] = forecast[:, [3, 0]]
    future = [3.9 + 0.1 * i for i in range(6)]
    return {
        "metadata": {"date_created": "today"},
        "model_description": "Wilson\u2013Cowan",
        "initial_condition_states": initial.tolist(),
        "initial_condition_times": [0.9, 1.0],
        "train_states": train.tolist(),
        "train_times": [1 + 0.1 * i for i in range(29)] + [3.9],
        "train_exog_idxs": [3, 0],
        "forecast_states": forecast.tolist(),
        "forecast_times": future,
        "forecast_exog_idxs": [3, 0],
        "causal_resp_states": response.tolist(),
        "causal_resp_times": future,
        "causal_resp_exog_idxs": [3, 1, 0],
        "target_idx": 2,
    } | changes


def closed_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def python_command(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def run_python(code, *arguments, status=0, **options):
    command = python_command(code, *arguments)
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == status, done.stderr
    return done.stdout
