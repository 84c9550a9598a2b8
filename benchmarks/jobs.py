"""This module has the jobs that the benchmarks time.

Each job is the source of a whole program. If it prints a number, that is taken as its time in
seconds, unless its comment says otherwise.
"""

SUITE = "dot-Generic-100k"
MAIN_JOB = "SELECT structure, avg(effect) FROM episodes"

EFFECTS = f"import dotime; dotime.query({MAIN_JOB!r}, suites={SUITE!r})"

REFERENCE_EFFECTS = f"""
from dotime.benchmarks import load_benchmark
from dotime.evaluation import query_obs_levels
for structure, episodes in load_benchmark({SUITE!r}).by_structure():
    live = [e for e in episodes if e.x_obs.any() and e.x_int.any()]
    sum(float((e.y_true - query_obs_levels(e)).mean()) for e in live) / len(live)
"""

# The least that a first open must do: every byte hashed and decoded, on two threads.
FLOOR = """
import glob, hashlib, os, pyarrow.parquet as pq
from concurrent.futures import ThreadPoolExecutor
def read(path):
    with open(path, "rb") as file:
        hashlib.file_digest(file, "md5")
    shard = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    for _ in shard.iter_batches(250, use_threads=False):
        pass
list(ThreadPoolExecutor(2).map(read, glob.glob(os.environ["DOTIME_CACHE"] + "/dot-*/*.parquet")))
"""

_OUR_ARMS = f"""
import dotime, random, time
import dotime.benchmarks
start = time.perf_counter()
suite = dotime.load_benchmark({SUITE!r})
def arms(i):
    episode = suite[i]
    return episode.x_obs, episode.x_int
"""

_DATASETS_ARMS = """
import datasets, glob, os, random, time
start = time.perf_counter()
files = sorted(glob.glob(os.environ["DOTIME_CACHE"] + "/dot-*/*.parquet"))
suite = datasets.Dataset.from_parquet(files, cache_dir=os.environ["DATASETS_CACHE"])
suite = suite.with_format("numpy", columns=["x_obs", "x_int", "n_vars"])
def arms(i):
    row = suite[i]
    return row["x_obs"].reshape(-1, row["n_vars"]), row["x_int"].reshape(-1, row["n_vars"])
"""

_PASS = """
for i in random.Random(0).sample(range(len(suite)), len(suite)):
    arms(i)
print(time.perf_counter() - start)
"""

_RANDOM = """
for i in range(len(suite)):  # a first epoch
    arms(i)
timed = random.Random(0).sample(range(len(suite)), 20_000)
start = time.perf_counter()
for i in timed:
    arms(i)
print((time.perf_counter() - start) / len(timed))
"""

PASS, DATASETS_PASS = _OUR_ARMS + _PASS, _DATASETS_ARMS + _PASS
RANDOM, DATASETS_RANDOM = _OUR_ARMS + _RANDOM, _DATASETS_ARMS + _RANDOM

_TIMED_PASS = f"""
import dotime, numpy, polars, time
suite = dotime.load_benchmark({SUITE!r})
start = time.perf_counter()
{{}}
print(time.perf_counter() - start)
"""
BATCHES = _TIMED_PASS.format("for batch in suite.batches(256): pass")
FEATURES = _TIMED_PASS.format("suite.features()")
BARE_BATCHES = _TIMED_PASS.format("""
for first in range(0, len(suite), 256):
    episodes = list(suite[first : first + 256])
    arms = numpy.zeros((2, len(episodes), 200, 10), numpy.float32)
    for slot, episode in enumerate(episodes):
        length, n_vars = episode.x_obs.shape
        arms[0, slot, :length, :n_vars] = episode.x_obs
        arms[1, slot, :length, :n_vars] = episode.x_int
""")

_AGGREGATE = "SELECT regime, var, avg(value) FROM observations GROUP BY ALL"
# The last of these leaves a copy of every shard.
FIRST_QUERIES = {
    "one episode in SQL": "suite.query('FROM observations WHERE episode = 7777')",
    "one episode in Polars": "suite.scan('observations').filter(episode=7777).collect()",
    "head(5) in Polars": "suite.scan('observations').head(5).collect()",
    "a full scan in 512 MB": f"""suite.query("SET memory_limit = '512MB'; {_AGGREGATE}")""",
    "a full scan": f"suite.query({_AGGREGATE!r})",
}


def on_suite(folder, job):
    return f"""
import dotime, time
suite = dotime.open_suite({str(folder)!r})
start = time.perf_counter()
{job}
print(time.perf_counter() - start)
"""


_ONE_EPISODE = f"""
import dotime, statistics, timeit
suite = dotime.load_benchmark({SUITE!r})
print(statistics.median(timeit.repeat(lambda: {{}}, number=1, repeat=7)))
"""
ONE_IN_SQL = _ONE_EPISODE.format("suite.query('FROM observations WHERE episode = 7777')")
ONE_IN_POLARS = _ONE_EPISODE.format("suite.scan('observations').filter(episode=7777).collect()")

VALIDATE = f"import dotime; assert dotime.validate({SUITE!r})"
EXPORT = f"""
import dotime, os, tempfile
with tempfile.TemporaryDirectory(dir=os.environ["DOTIME_CACHE"]) as out:
    dotime.export({SUITE!r}, out)
"""

# The least that an export must do: the two long views written by DuckDB, with no cleaning.
BARE_EXPORT = """
import duckdb, os, tempfile
def cells(first, *arms):
    values = ", ".join(f"unnest(x_{arm}[{first} + 1:]) AS x_{arm}" for arm in arms)
    return f'''SELECT * EXCLUDE (cell, n_vars), cell % n_vars AS var, cell // n_vars AS step FROM (
        SELECT scm_id, n_vars, {values}, unnest(range({first}, len(x_obs))) AS cell
        FROM read_parquet($1))'''
both = f"{cells(0, 'obs')} UNION ALL {cells(0, 'int')}"
duckdb.execute("SET enable_progress_bar = false; SET preserve_insertion_order = false")
cache = os.environ["DOTIME_CACHE"]
with tempfile.TemporaryDirectory(dir=cache) as out:
    for number, rows in enumerate([both, cells("len(x_obs) // 2", "obs", "int")]):
        duckdb.execute(f"COPY ({rows}) TO $2", [cache + "/dot-*/*.parquet", f"{out}/{number}"])
"""

EVALUATE_GENERIC = (
    f"import dotime; dotime.evaluate('Mean', dotime.load_benchmark({SUITE!r})).pooled"
)

# This one prints the seconds for each cell.
BY = f"""
import dotime, time
results = dotime.evaluate("Mean", dotime.load_benchmark({SUITE!r})[:20_000])
start = time.perf_counter()
cells = results.by("horizon")
print((time.perf_counter() - start) / len(cells))
"""
PLOT = _TIMED_PASS.format("dotime.plot(suite)")

# A label, a suite, SQL and its parameters.
SMALL_QUERIES = [
    ("episodes", "suite", f"{MAIN_JOB} GROUP BY ALL", None),
    ("queries, a parameter", "suite", "FROM queries WHERE episode = ?", [7]),
    ("a selection", "suite[::3]", "SELECT count(*) FROM episodes", None),
    ("observations", "suite", "FROM observations WHERE episode = 7", None),
]
_IN_A_LOOP = """
import dotime, statistics, timeit
suite = dotime.load_benchmark("dot-Continuous-v1")
suite, sql, params = {}, {!r}, {!r}
held = dotime.connect(suite)
print(statistics.median(timeit.repeat(lambda: {}, number=1, repeat=50)))
"""


def query_loops(suite, sql, params):
    """The same query by way of the suite, of `dotime.query`, and of a held connection."""
    calls = (
        "suite.query(sql, params)",
        "dotime.query(sql, params, suites=suite)",
        "held.sql(sql, params=params).pl()",
    )
    return [_IN_A_LOOP.format(suite, sql, params, call) for call in calls]


EVALUATE = """
import dotime
suite = dotime.load_benchmark("dot-Continuous-v1")
dotime.evaluate("Mean", suite, protocol="published").pooled
"""

REFERENCE_EVALUATE = """
from dotime import baselines, benchmarks, evaluation
evaluation.evaluate(baselines.get("Mean"), benchmarks.load_benchmark("dot-Continuous-v1"))
"""

_FILES = """
import glob, json, numpy, os, statistics, tempfile, timeit
files = os.environ["DOTIME_CACHE"] + "/json"
def read():
    for path in glob.glob(files + "/*/*/*/*.json"):
        with open(path) as file:
            data = json.load(file)
        [numpy.array(value) for key, value in data.items() if key.endswith(("_states", "_times"))]
def convert(source=files):
    import dotime
    with tempfile.TemporaryDirectory(dir=os.environ["DOTIME_CACHE"]) as cache:
        dotime.convert(source, cache_dir=cache)
def seconds(job):
    return timeit.timeit(job, "gc.enable()", number=1)
"""
_IMPORTS = 'convert(files + "/0/*/Deterministic/Lorenz1.json")\n'

CONVERT = _FILES + _IMPORTS + "print(seconds(convert))"
JSON_LOAD = _FILES + "print(seconds(read))"
# This one prints a ratio.
CONVERT_IN_TURNS = (
    _FILES
    + _IMPORTS
    + "print(statistics.median(seconds(read) / seconds(convert) for _ in range(5)))"
)
