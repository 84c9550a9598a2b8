"""This module has the benchmark jobs for making a suite from a simulator.

Each job is a whole program that prints its own time in seconds. Where a job is compared with the
write floor (the least work that writing a suite needs), the time spent in the simulator's `make` is
left out.
"""

from pathlib import Path

_START = f"""
import hashlib, os, shutil, sys, time
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from benchmarks import simulator
work, N_PARTS = os.environ["DOTIME_CACHE"], int(os.environ["PARTS"])
out, simulating = work + "/out", [0.0]
def make(part):
    began = time.perf_counter()
    arrays = simulator.make(part)
    simulating[0] += time.perf_counter() - began
    return arrays
"""


def timed(imports, job, seconds="time.perf_counter() - start"):
    return f"""{_START}{imports}
shutil.rmtree(out, ignore_errors=True)
start = time.perf_counter()
{job}
print({seconds})
"""


_BESIDES_MAKE = "time.perf_counter() - start - simulating[0]"
_ARROW = "import numpy as np, pyarrow as pa, pyarrow.parquet as pq"
_OURS = "import dotime; dotime.build, dotime.from_arrays"


def write_floor(options):
    """The least that writing a suite must do: the two arms through pyarrow, and an md5."""
    job = f"""
os.mkdir(out)
for part in range(N_PARTS):
    arrays = make(part)
    for half in (0, 1):
        path, columns = f"{{out}}/{{part}}-{{half}}", {{}}
        for arm in ("x_obs", "x_int"):
            values = np.split(arrays[arm], 2)[half].astype(np.float64)
            offsets = np.arange(len(values) + 1, dtype=np.int32) * values[0].size
            columns[arm] = pa.ListArray.from_arrays(offsets, values.ravel())
        pq.write_table(pa.table(columns), path, **{options!r})
        with open(path, "rb") as file:
            hashlib.file_digest(file, "md5")
"""
    return timed(_ARROW, job, _BESIDES_MAKE)


WRITE_FLOOR = write_floor({})
WRITE_FLOOR_AS_WE_ENCODE = write_floor(
    {
        "compression": "zstd",
        "compression_level": 1,
        "use_byte_stream_split": True,
        "use_dictionary": False,
        "write_statistics": False,
    }
)
BUILD_BESIDES_MAKE = timed(_OURS, "dotime.build(make, N_PARTS, out)", _BESIDES_MAKE)
BUILD_WITH_ATTRIBUTES = timed(
    _OURS
    + """
def labelled(part):
    arrays = make(part)
    return arrays | {"episodes": {"weight": arrays["x_obs"][:, 0, 1]}}
""",
    "dotime.build(labelled, N_PARTS, out)",
    _BESIDES_MAKE,
)
BUILD = timed(_OURS, "dotime.build(simulator.make, N_PARTS, out)")
BUILD_ON_TWO = timed(_OURS, "dotime.build(simulator.make, N_PARTS, out, workers=2)")
FROM_ARRAYS = timed(
    _OURS + "\narrays = simulator.make(0, N_PARTS * simulator.PART_EPISODES)",
    "suite = dotime.from_arrays(**arrays)",
)
KEEP = timed(_OURS, "dotime.build(simulator.make, N_PARTS, work + '/prior', workers=2)")
SAVE = timed(_OURS + "\nsuite = dotime.open_suite(work + '/prior')", "suite.save(out)")

# The same rows as a shard has, on two processes. Nothing is checked or indexed.
_GENERATE = """
def episodes(parts):
    for part in parts:
        arrays = simulator.make(part)
        for x_obs, x_int, driven in zip(arrays["x_obs"], arrays["x_int"], arrays["driven"]):
            onset = int(driven[:, 0].argmax())
            dose = {"kind": "scalar", "data": float(x_int[onset, 0])}
            done = {"targets": [0], "times": list(range(onset, 48)), "intervention_type": "hard"}
            yield {
                "scm_id": -1, "structure": "", "tier": 0, "n_vars": 4, "length": 48,
                "x_obs": x_obs.ravel().astype(float), "x_int": x_int.ravel().astype(float),
                "intervention_json": json.dumps(done | {"values": dose}),
                "query_target": [3], "query_time": [47.0], "y_true": [float(x_int[47, 3])],
                "metadata_json": json.dumps({"query_time_idx": [47], "graph": simulator.DECLARED}),
            }
parts = {"parts": list(range(N_PARTS))}
rows = datasets.Dataset.from_generator(episodes, gen_kwargs=parts, num_proc=2, cache_dir=out)
"""
FROM_GENERATOR = timed("import datasets, json", _GENERATE)
FROM_GENERATOR_TO_PARQUET = timed(
    "import datasets, json", _GENERATE + "rows.to_parquet(out + '/suite.parquet')"
)

HEADLINE = "SELECT structure, avg(effect) FROM episodes"
FIRST_OPEN = f"""
import dotime, os
dotime.query({HEADLINE!r}, suites=os.environ["DOTIME_CACHE"] + "/prior")
"""

_ZEROS = "dotime.evaluate(lambda problem: [0.0], suite).pooled"
_WARM = _OURS + f"\nsuite = dotime.open_suite(work + '/prior')\n{_ZEROS}"
EVALUATE_ZEROS = timed(_WARM, _ZEROS)
BARE_LOOP = timed(_WARM, "for episode in suite: episode.x_obs, episode.x_int")

URL = "s3://lab/prior"
UPLOAD = timed(_OURS, f"dotime.build(simulator.make, N_PARTS, {URL!r}, workers=2)")
# This one prints the bytes that came from the server.
REMOTE_QUERY = f"""
import dotime, s3fs
call, received = s3fs.S3FileSystem._call_s3, []
async def counted(self, method, *arguments, **options):
    answer = await call(self, method, *arguments, **options)
    received.append(answer["ContentLength"] if method == "get_object" else 0)
    return answer
s3fs.S3FileSystem._call_s3 = counted
dotime.open_suite({URL!r}).query({HEADLINE!r})
print(sum(received))
"""
REMOTE_EPOCH = timed(
    _OURS, f"for batch in dotime.open_suite({URL!r}).batches(256, shuffle=True): pass"
)
STREAMING_EPOCH = timed(
    "import datasets",
    f"""
suite = datasets.load_dataset(
    "parquet", data_files={URL!r} + "/shard-*", columns=["x_obs", "x_int", "y_true"], streaming=True
)["train"]
for batch in suite.shuffle(seed=0, buffer_size=10_000).with_format("numpy").iter(256):
    batch["x_obs"].reshape(-1, 48, 4), batch["x_int"].reshape(-1, 48, 4)
""",
)
