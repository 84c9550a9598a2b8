"""Measure how the cost of limiting the cache's size grows with a remote suite's shards.

Run `python -m benchmarks.cache_limit`. The shards are tiny and come through fsspec from this
machine, so most of the time is bookkeeping. Each pass starts with no shard in the cache.
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np

import dotime

LIMITS = {"no limit": None, "never reached": 10, "a quarter of the suite": 0.25}


def make(part):
    return {"x_obs": np.random.default_rng(part).normal(size=(4, 8, 2))}


def seconds_for_a_pass(folder, cache, share):
    size = sum(shard.stat().st_size for shard in folder.glob("shard-*"))
    os.environ["DOTIME_CACHE_LIMIT"] = str(int(size * share)) if share else ""
    suite = dotime.open_suite(f"local://{folder}", cache_dir=cache)
    start = time.process_time()
    for _ in suite.batches(64):
        pass
    return time.process_time() - start


def main():
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        for n_shards in (250, 1000):
            folder = dotime.build(
                make, n_shards, work / str(n_shards), cache_dir=work / "cache"
            ).path
            for label, share in LIMITS.items():
                seconds = seconds_for_a_pass(folder, work / f"{n_shards} {label}", share)
                print(f"{n_shards:>5} shards, {label:<24}{seconds:6.1f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
