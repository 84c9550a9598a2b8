"""What is timed. Each job is a whole program; one that prints a number reports its own seconds."""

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

AGGREGATE = f"""
import dotime, time
connection = dotime.connect({SUITE!r})
start = time.perf_counter()
connection.sql("SELECT regime, var, avg(value) FROM observations GROUP BY ALL").fetchall()
print(time.perf_counter() - start)
"""

LIMITED_AGGREGATE = AGGREGATE.replace(
    "start =", "connection.sql(\"SET memory_limit = '512MB'\")\nstart ="
)

HAND_WRITTEN_AGGREGATE = """
import duckdb, os, time
arm = '''SELECT '{0}' AS regime, n_vars, unnest(x_{0}) AS value, unnest(range(len(x_{0}))) AS cell
    FROM read_parquet($1)'''
cells = f"{arm.format('obs')} UNION ALL {arm.format('int')}"
sql = f"SELECT regime, cell % n_vars AS var, avg(value) FROM ({cells}) GROUP BY ALL"
connection = duckdb.connect()
connection.execute("SET enable_progress_bar = false; SELECT ?", [0]).fetchall()
start = time.perf_counter()
connection.execute(sql, [os.environ["DOTIME_CACHE"] + "/dot-*/*.parquet"]).fetchall()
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
