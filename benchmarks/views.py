"""Time ordinary queries on the two large views, and the same queries on a Parquet export.

The export gives the floor, which is the time to compare with. It is queried with plain DuckDB on a
connection that stays open, or with plain Polars for a scan. The two sides take turns, and the
benchmark stops if their answers differ.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import duckdb
import polars as pl
from polars import col
from polars.testing import assert_frame_equal

import dotime

EPISODE = 7777
ENGINES = ("query", "connect", "scan")
QUERY_SECONDS = 1.5  # after a first run, a query is repeated for about this long, up to 25 times
ALLOWANCE = 0.005  # seconds, added to both times before they are divided
KEYS = ["suite", "episode"]


def weights():
    return pl.DataFrame({"episode": range(0, 10_000, 50), "weight": range(200)})


def visits():
    return pl.DataFrame({"episode": range(1000, 1200), "time": [t % 40 + 0.5 for t in range(200)]})


TABLES = {"weights": weights, "visits": visits}

# Each query in SQL, and in Polars as a function of a view's name.
QUERIES = {
    "count": (
        "SELECT count(*) FROM observations",
        lambda view: view("observations").select(pl.len()),
    ),
    "count of effects": (
        "SELECT count(*) FROM effects",
        lambda view: view("effects").select(pl.len()),
    ),
    "count of values": (
        "SELECT count(value) FROM observations",
        lambda view: view("observations").select(col("value").count()),
    ),
    "head": ("FROM observations LIMIT 5", lambda view: view("observations").head(5)),
    "head of effects": ("FROM effects LIMIT 5", lambda view: view("effects").head(5)),
    "one episode": (
        f"FROM observations WHERE episode = {EPISODE}",
        lambda view: view("observations").filter(episode=EPISODE),
    ),
    "one episode's effects": (
        f"FROM effects WHERE episode = {EPISODE}",
        lambda view: view("effects").filter(episode=EPISODE),
    ),
    "500 episodes": (
        "FROM observations WHERE episode BETWEEN 4800 AND 5299",
        lambda view: view("observations").filter(col("episode").is_between(4800, 5299)),
    ),
    "large values": (
        "FROM observations WHERE value > 100",
        lambda view: view("observations").filter(col("value") > 100),
    ),
    "values in a band": (
        "SELECT count(*) FROM observations WHERE value BETWEEN 1 AND 1.1",
        lambda view: view("observations").filter(col("value").is_between(1, 1.1)).select(pl.len()),
    ),
    "mean by arm and variable": (
        "SELECT regime, var, avg(value) FROM observations GROUP BY ALL",
        lambda view: view("observations").group_by("regime", "var").agg(col("value").mean()),
    ),
    "one arm and phase": (
        "SELECT stddev(value) FROM observations WHERE regime = 'int' AND phase = 'forecast'",
        lambda view: (
            view("observations").filter(regime="int", phase="forecast").select(col("value").std())
        ),
    ),
    "one variable, early on": (
        "SELECT step, avg(value) FROM observations WHERE var = 1 AND time < 10 GROUP BY ALL",
        lambda view: (
            view("observations")
            .filter(col("var") == 1, col("time") < 10)
            .group_by("step")
            .agg(col("value").mean())
        ),
    ),
    "effect at one lag": (
        "SELECT var, avg(effect) FROM effects WHERE steps_since_onset = 3 GROUP BY ALL",
        lambda view: (
            view("effects").filter(steps_since_onset=3).group_by("var").agg(col("effect").mean())
        ),
    ),
    "effect by lag, in the window": (
        "SELECT steps_since_onset, avg(abs(effect)) FROM effects WHERE in_window GROUP BY ALL",
        lambda view: (
            view("effects")
            .filter("in_window")
            .group_by("steps_since_onset")
            .agg(col("effect").abs().mean())
        ),
    ),
    "large effects": (
        "SELECT episode, step, effect FROM effects WHERE effect > 20",
        lambda view: view("effects").filter(col("effect") > 20).select("episode", "step", "effect"),
    ),
    "count of sizeable effects": (
        "SELECT count(*) FROM effects WHERE effect > 3",
        lambda view: view("effects").filter(col("effect") > 3).select(pl.len()),
    ),
    "episodes with the largest effect": (
        "SELECT episode, max(abs(effect)) AS top FROM effects GROUP BY ALL "
        "ORDER BY top DESC NULLS LAST, episode LIMIT 5",
        lambda view: (
            view("effects")
            .group_by("episode")
            .agg(top=col("effect").abs().max())
            .sort("top", "episode", descending=[True, False], nulls_last=True)
            .head(5)
        ),
    ),
    "join to episodes": (
        "SELECT intervention_type, n_vars, avg(f.effect) FROM effects f "
        "JOIN episodes USING (suite, episode) GROUP BY ALL",
        lambda view: (
            view("effects")
            .join(view("episodes").select(*KEYS, "intervention_type", "n_vars"), on=KEYS)
            .group_by("intervention_type", "n_vars")
            .agg(col("effect").mean())
        ),
    ),
    "join to some episodes": (
        "SELECT regime, avg(value) FROM observations JOIN episodes USING (suite, episode) "
        "WHERE effect > 1 GROUP BY ALL",
        lambda view: (
            view("observations")
            .join(
                view("episodes").filter(col("effect") > 1).select(KEYS),
                on=KEYS,
            )
            .group_by("regime")
            .agg(col("value").mean())
        ),
    ),
    "join to a user's frame": (
        "SELECT var, sum(weight * value) FROM observations JOIN weights USING (episode) "
        "GROUP BY ALL",
        lambda view: (
            view("observations")
            .join(weights().lazy(), on="episode")
            .group_by("var")
            .agg((col("weight") * col("value")).sum())
        ),
    ),
    "window": (
        "SELECT avg(abs(change)) FROM (SELECT value - lag(value) OVER "
        "(PARTITION BY episode, regime, var ORDER BY step) AS change "
        "FROM observations WHERE episode < 1000)",
        lambda view: (
            view("observations")
            .filter(col("episode") < 1000)
            .select(col("value").diff().over("episode", "regime", "var", order_by="step"))
            .select(col("value").abs().mean())
        ),
    ),
    "ASOF join": (
        "SELECT episode, value FROM visits ASOF JOIN (FROM observations WHERE regime = 'obs' "
        "AND var = 0 AND episode BETWEEN 1000 AND 1199) USING (episode, time)",
        lambda view: (
            visits()
            .lazy()
            .sort("time")
            .join_asof(
                view("observations")
                .filter(col("episode").is_between(1000, 1199), regime="obs", var=0)
                .sort("time"),
                on="time",
                by="episode",
                check_sortedness=False,
            )
            .select("episode", "value")
        ),
    ),
    "pivot": (
        "PIVOT (SELECT episode, step, var, regime, value FROM observations WHERE episode < 200) "
        "ON regime USING first(value)",
        lambda view: (
            view("observations")
            .filter(col("episode") < 200)
            .pivot("regime", ["int", "obs"], index=["episode", "step", "var"], values="value")
        ),
    ),
}


def runners(suite, export: Path, engine: str):
    """For each query: its name, and functions that run it on the suite and on the export."""
    if engine == "scan":

        def tidy(view):
            return pl.scan_parquet(export / f"{view}.parquet")

        for name, (_, frame) in QUERIES.items():
            yield name, *(partial(_collect, frame, view) for view in (suite.scan, tidy))
        return
    plain = duckdb.connect()
    plain.execute("SET enable_progress_bar = false")
    for file in export.glob("*.parquet"):
        plain.read_parquet(str(file)).create_view(file.stem)
    held = dotime.connect(suite) if engine == "connect" else None
    for name, (sql, _) in QUERIES.items():
        tables = {table: make() for table, make in TABLES.items() if table in sql}
        ours = (
            partial(_sql, held, sql, tables) if held else partial(suite.query, sql, tables=tables)
        )
        yield name, ours, partial(_sql, plain, sql, tables)


def _collect(frame, view):
    return frame(view).collect()


def _sql(connection, sql, tables):
    for name, frame in tables.items():
        connection.register(name, frame)
    return connection.sql(sql).pl()


def timed(run, clock):
    start = clock()
    run()
    return clock() - start


def compare(suite: Path, export: Path):
    """Print each query's milliseconds and its floor's. Each engine gets a process."""
    if not export.exists():
        views = ["observations", "effects", "episodes"]
        dotime.export(suite, export, views=views, cache_dir=suite.parent)
    times = {}
    for engine in ENGINES:
        command = [sys.executable, "-m", "benchmarks.views", suite, export, engine]
        environment = os.environ | {"DOTIME_CACHE": str(suite.parent)}
        lines = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1])
        times[engine] = {name: pair for name, *pair in map(json.loads, lines.splitlines())}
    print(f"| {suite.name} | {' | '.join(ENGINES)} |")
    for name in QUERIES:
        pairs = (times[engine][name] for engine in ENGINES)
        cells = (f"{a * 1000:.0f} / {b * 1000:.0f} ({ratio(a, b):.2f})" for a, b in pairs)
        print(f"| {name} | {' | '.join(cells)} |")
    for label, summary in (("geometric mean", statistics.geometric_mean), ("worst", max)):
        ratios = (summary(ratio(*pair) for pair in times[engine].values()) for engine in ENGINES)
        print(f"| {label} | {' | '.join(f'{value:.2f}' for value in ratios)} |", flush=True)


def ratio(ours, floor):
    return (ours + ALLOWANCE) / (floor + ALLOWANCE)


def main(folder, export, engine, clock=time.perf_counter):
    """Print each query's name, its warm time and its floor, as a line of JSON."""
    for name, ours, floor in runners(dotime.open_suite(folder), Path(export), engine):
        answer, expected = ours(), floor()
        if name.startswith("head"):  # any five rows will do
            assert answer.shape == expected.shape
        else:
            assert_frame_equal(answer, expected, check_row_order=False, check_dtypes=False)
        turns, start = [], time.perf_counter()
        while len(turns) < 25 and time.perf_counter() - start < QUERY_SECONDS:
            turns.append((timed(ours, clock), timed(floor, clock)))
        print(json.dumps([name, *map(statistics.median, zip(*turns, strict=True))]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
