"""This module writes a synthetic suite with the shape and file format of dot-Generic-100k."""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dotime.format.shards import md5_of
from dotime.suite.demo import simulate

NAME, VERSION = "dot-Generic-100k", "1.0.0"
LENGTH, SHARD_EPISODES, DIVERGED = 200, 5000, 0.3


def build(cache: Path, n_episodes: int) -> Path:
    """Under its published name, so that it meets the same decoding as the real one."""
    folder = cache / f"{NAME}-{VERSION}"
    if (folder / "manifest.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    shards = []
    for number in range(n_episodes // SHARD_EPISODES):
        path = folder / f"shard-{number:04d}.parquet"
        pq.write_table(pa.Table.from_pylist(shard_rows(number)), path)
        shards.append({"file": path.name, "n_episodes": SHARD_EPISODES, "md5": md5_of(path)})
    manifest = {"name": NAME, "version": VERSION, "schema_version": "1", "shards": shards}
    (folder / "manifest.json").write_text(json.dumps({**manifest, "n_episodes": n_episodes}))
    return folder


def shard_rows(number):
    rng = np.random.default_rng(number)
    noise = rng.normal(size=(2, SHARD_EPISODES, LENGTH, 10))  # the arms do not share it
    weights = rng.uniform(-0.2, 0.2, (SHARD_EPISODES, 10, 10))
    runs = simulate(weights, noise).astype(np.float32).astype(np.float64)
    rows = []
    for i in range(SHARD_EPISODES):
        n_vars = int(rng.integers(3, 11))
        x_obs, x_int = runs[:, i, :, :n_vars] * (rng.random() > DIVERGED) + 0.0
        target = int(rng.integers(n_vars))
        rows.append(
            {
                "scm_id": number * SHARD_EPISODES + i,
                "structure": "",
                "tier": 1,
                "n_vars": n_vars,
                "length": LENGTH,
                "x_obs": x_obs.ravel(),
                "x_int": x_int.ravel(),
                "intervention_json": json.dumps(intervention(rng, n_vars)),
                "query_target": [target],
                "query_time": [LENGTH - 1.0],
                "y_true": [x_int[-1, target]],
                "metadata_json": '{"tier": 1}',
            }
        )
    return rows


def intervention(rng, n_vars):
    """The real suite's mix: half hard, 30% soft, and four profiles."""
    duration = int(rng.integers(10, LENGTH - 9))
    onset = int(rng.integers(10, LENGTH - duration + 1))
    times = list(range(onset, onset + duration))
    kind = str(rng.choice(["hard", "soft", "time_varying"], p=[0.5, 0.3, 0.2]))
    values = {"kind": "scalar", "data": rng.normal()}
    if kind == "time_varying":
        trajectory = dict(zip(times, rng.normal(size=duration), strict=True))
        name, params = [
            ("StepIntervention", {"step_time": onset + duration // 2}),
            ("RampIntervention", {"start_time": onset, "intervention_length": duration}),
            ("SineIntervention", {"start_time": onset, "freq": 2 * np.pi / duration}),
            ("TrajectoryIntervention", {"trajectory_dict": trajectory}),
        ][rng.integers(4)]
        values = {"kind": "profile", "name": name, "params": params}
    targets = rng.permutation(n_vars)[: rng.integers(1, 3)].tolist()
    return {"targets": targets, "times": times, "intervention_type": kind, "values": values}


if __name__ == "__main__":
    build(Path(sys.argv[1]), int(sys.argv[2]))
