"""Run dotime and its peers side by side, and print their ratios. Usage: python -m benchmarks"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipfile
from functools import cache, partial
from pathlib import Path

from benchmarks import authoring, jobs, simulator, tumour, views
from benchmarks.measure import Program, interleaved
from dotime.files import size_of
from tests.conformance.s3_server import client_environment, s3_server

ROOT = Path(__file__).parents[1]
KINDS = ("views", "cells")  # of the derived files that an export reads


class Bench:
    def __init__(self, work: Path, data: Path, runs: int, n_simulated: int):
        self.work, self.data, self.runs = work, data, runs
        self.n_parts = n_simulated // simulator.PART_EPISODES

    def generic(self, n_episodes=100_000):
        """A cache that holds the suite, admitted. Built in a child, to keep this process small."""
        folder = self.work / str(n_episodes)
        build = [sys.executable, "-m", "benchmarks.generic", folder, str(n_episodes)]
        subprocess.run(build, check=True, cwd=ROOT)
        ours(jobs.EFFECTS, folder).run()
        return folder

    def effects(self):
        folder = self.generic()
        cold, warm, peer = interleaved(
            [
                ours(jobs.EFFECTS, folder, forget(folder / ".derived")),
                ours(jobs.EFFECTS, folder),
                Program(reference_python(), jobs.REFERENCE_EFFECTS, folder),
            ],
            self.runs,
        )
        versus("avg(effect), first time", cold, "reference", peer, "10x, under 600 MB")
        versus("avg(effect), warm", warm, "reference", peer, "100x")

    def admission(self):
        folder = self.generic()
        programs = [
            ours(jobs.EFFECTS, folder, forget(folder / ".derived")),
            ours(jobs.FLOOR, folder),
        ]
        cold, floor = interleaved(programs, self.runs)
        over_floor("first open", cold, "md5, decoding", floor, "1.7x, 600 MB")

    def inputs(self):
        folder = self.generic()
        ours(jobs.PASS, folder).run()  # builds the array copies
        chosen = (jobs.BATCHES, jobs.FEATURES, jobs.BARE_BATCHES)
        batches, features, bare = interleaved([ours(job, folder) for job in chosen], self.runs)
        over_floor("batches of 256", batches, "bare loop", bare, "4x")
        over_floor("features", features, "bare loop", bare, "14x, 600 MB")

    def episodes(self):
        folder = self.generic()
        first, peer_first, warm, peer_warm = interleaved(
            [
                ours(jobs.PASS, folder, forget(folder / ".derived" / "arrays")),
                Program(
                    reference_python(), jobs.DATASETS_PASS, folder, forget(folder / "datasets")
                ),
                ours(jobs.RANDOM, folder),
                Program(reference_python(), jobs.DATASETS_RANDOM, folder),
            ],
            self.runs,
        )
        versus("a random episode, warm", warm, "datasets", peer_warm, "15x")
        versus("first shuffled pass", first, "datasets", peer_first, "4x")

    def views(self):
        shapes = [self.generic() / f"{jobs.SUITE}-1.0.0", self.prior() / "prior"]
        if self.data.exists():
            shapes.insert(0, self.continuous() / "dot-Continuous-v1-1.0.0")
        for suite in shapes:
            self.first_queries(suite)
            views.compare(suite, self.work / "exports" / suite.name)

    def first_queries(self, suite):
        """The cost of making the tidy copies, and of a new process that finds them."""
        cache, copies = suite.parent, suite.parent / ".derived" / "cells"
        ours(jobs.on_suite(suite, "pass"), cache).run()  # the first open is timed elsewhere
        for label, job in jobs.FIRST_QUERIES.items():
            code = jobs.on_suite(suite, job)
            programs = [ours(code, cache, forget(copies)), ours(code, cache)]
            first, later = interleaved(programs, self.runs)
            print(
                f"{suite.name}, {label}: first {duration(first.seconds)}, {first.resident:.0f} MB;"
                f" in a new process {duration(later.seconds)}, {later.resident:.0f} MB",
                flush=True,
            )
        print(f"{suite.name}: {size_of(suite) / 1e6:.0f} MB, copies {size_of(copies) / 1e6:.0f} MB")

    def continuous(self):
        folder, name = self.work / "continuous", "dot-Continuous-v1-1.0.0"
        if not folder.exists():
            shutil.copytree(
                self.data / "released" / name, folder / name, copy_function=shutil.copyfile
            )
        return folder

    def floors(self):
        folder = self.generic()
        programs = [
            ours(jobs.VALIDATE, folder, forget(folder / ".derived")),
            ours(jobs.VALIDATE, folder),
            ours(jobs.FLOOR, folder),
        ]
        cold, warm, floor = interleaved(programs, self.runs)
        over_floor("validate, never opened", cold, "md5, decoding", floor, "3x, 600 MB")
        over_floor("validate", warm, "md5, decoding", floor, "3x, 600 MB")
        programs = [
            ours(jobs.EXPORT, folder, forget(*(folder / ".derived" / kind for kind in KINDS))),
            ours(jobs.BARE_EXPORT, folder),
        ]
        export, bare = interleaved(programs, self.runs)
        over_floor("export", export, "bare COPY", bare, "600 MB")
        ours(jobs.PASS, folder).run()  # builds the array copies
        chosen = (jobs.EVALUATE_GENERIC, jobs.BARE_BATCHES)
        mean, bare = interleaved([ours(job, folder) for job in chosen], self.runs)
        over_floor("evaluate Mean", mean, "bare loop", bare, "500 MB")
        if self.data.exists():
            self.small_queries()

    def small_queries(self):
        folder = self.continuous()
        for label, *query in jobs.SMALL_QUERIES:
            programs = [ours(job, folder) for job in jobs.query_loops(*query)]
            method, function, held = interleaved(programs, self.runs)
            over_floor(f"suite.query: {label}", method, "held connect", held, "3x")
            over_floor(f"dotime.query: {label}", function, "held connect", held, "3x")

    def evaluate(self):
        folder = self.continuous()
        programs = [
            ours(jobs.EVALUATE, folder),
            Program(reference_python(), jobs.REFERENCE_EVALUATE, folder),
        ]
        programs[0].run()
        mine, peer = interleaved(programs, self.runs)
        versus("evaluate Mean, warm", mine, "reference", peer, "5x")

    def convert(self):
        small, large = self.work / "180-files", self.work / "1800-files"
        with zipfile.ZipFile(self.data / "interfere" / "InterfereBenchmark-sample.zip") as archive:
            members = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
            for folder, copies in ((small, 6), (large, 60)):
                for copy in range(0 if folder.exists() else copies):
                    archive.extractall(folder / "json" / str(copy), members)
        chosen = (jobs.CONVERT_IN_TURNS, jobs.CONVERT, jobs.JSON_LOAD)
        programs = [*(ours(job, small) for job in chosen), ours(jobs.CONVERT, large)]
        ratio, mine, peer, tenfold = interleaved(programs, self.runs)
        print(
            f"{'convert 180 files, in one process':<36}{ratio.seconds:.3g}x json.load (target 2x)"
        )
        versus("the same, in a process each", mine, "json.load", peer, "none")
        growth("convert, 180 to 1,800 files", mine, tenfold)

    def tumour(self):
        chosen = [tumour.import_and_score(self.data, n) for n in (5, tumour.FULL_SIZE)]
        programs = [ours(job, self.work) for job in (*chosen, tumour.arrays_alone(self.data))]
        small, full, arrays = interleaved(programs, self.runs)
        growth("import and score, 56k to 560k", small, full)
        beyond = full.resident - arrays.resident
        print(f"{'the same, beyond the arrays':<36}{beyond:.0f} MB (target 1,500)")

    def simulated(self, code, *, n_parts=None, python=sys.executable, prepare=lambda: None, **env):
        """A job on the simulator's episodes, with a cache for their number."""
        n_parts = n_parts or self.n_parts
        folder = self.work / f"{n_parts}-parts"
        folder.mkdir(parents=True, exist_ok=True)
        return Program(python, code, folder, prepare, {"PARTS": str(n_parts), **env})

    def prior(self, n_parts=None):
        """The cache that holds the built suite."""
        keep = self.simulated(authoring.KEEP, n_parts=n_parts)
        if not (keep.cache / "prior").exists():
            keep.run()
        return keep.cache

    def writing(self):
        self.prior()
        floors = (authoring.WRITE_FLOOR, authoring.WRITE_FLOOR_AS_WE_ENCODE)
        labels = {
            authoring.BUILD_BESIDES_MAKE: "build, one worker",
            authoring.BUILD_WITH_ATTRIBUTES: "build, an attribute an episode",
            authoring.FROM_ARRAYS: "from_arrays",
            authoring.SAVE: "save",
        }
        chosen = (*floors, *labels)
        floor, encoded, *mine = interleaved([self.simulated(job) for job in chosen], self.runs)
        for label, usage in zip(labels.values(), mine, strict=True):
            over_floor(label, usage, "write floor", floor, "2x")
            over_floor("the same", usage, "with our codec", encoded, "none")

    def workers(self):
        programs = [
            self.simulated(authoring.BUILD),
            self.simulated(authoring.BUILD_ON_TWO),
            self.simulated(authoring.BUILD_ON_TWO, n_parts=max(self.n_parts // 10, 1)),
            self.simulated(authoring.FROM_GENERATOR, python=reference_python()),
            self.simulated(authoring.FROM_GENERATOR_TO_PARQUET, python=reference_python()),
        ]
        one, two, tenth, peer, peer_whole = interleaved(programs, self.runs)
        versus("build, two workers", two, "one worker", one, "1.6x")
        versus("the same", two, "datasets", peer, "5x")
        versus("the same", two, "+ to_parquet", peer_whole, "none")
        growth("the driver, a tenth to the whole", tenth, two)

    def carried(self):
        folder = self.prior()
        programs = [
            ours(authoring.FIRST_OPEN, folder, forget(folder / ".derived")),
            ours(jobs.FLOOR.replace("dot-*", "prior"), folder),
        ]
        cold, floor = interleaved(programs, self.runs)
        over_floor("first open of a built suite", cold, "md5, decoding", floor, "1.5x")

    def remote(self):
        if not shutil.which("weed"):
            print("remote: skipped, since `weed`, of conda-forge's seaweedfs, is not on the PATH")
            return
        folder = self.prior()
        size = sum(path.stat().st_size for path in (folder / "prior").iterdir())
        with tempfile.TemporaryDirectory(dir=self.work) as data, s3_server(Path(data)) as port:
            env = client_environment(port) | {"DOTIME_CACHE_LIMIT": str(size // 4)}
            job = partial(self.simulated, prepare=forget(folder / ".derived"), **env)
            job(authoring.UPLOAD).run()
            share = job(authoring.REMOTE_QUERY).run().seconds / size
            print(f"{'a remote open and avg(effect)':<36}{share:.1%} of the bytes (target 5%)")
            streaming = job(authoring.STREAMING_EPOCH, python=reference_python())
            mine, peer = interleaved([job(authoring.REMOTE_EPOCH), streaming], self.runs)
        versus("a shuffled epoch from S3", mine, "datasets", peer, "3x")

    def scoring(self):
        self.prior(10)
        chosen = (authoring.EVALUATE_ZEROS, authoring.BARE_LOOP)
        zeros, bare = interleaved([self.simulated(job, n_parts=10) for job in chosen], self.runs)
        over_floor("evaluate a function, small episodes", zeros, "bare loop", bare, "8x")
        folder = self.generic()
        ours(jobs.PASS, folder).run()  # builds the array copies
        programs = [
            ours(jobs.BY, folder),
            ours(jobs.PLOT, folder, forget(folder / ".derived/scales")),
        ]
        cell, plot = interleaved(programs, self.runs)
        print(f"{'a cell of by':<36}{duration(cell.seconds):>9} (target 5 ms)")
        print(f"{'plot(suite)':<36}{duration(plot.seconds):>9} (target 15 s)")

    def scaling(self):
        folders = [self.generic(10_000), self.generic()]
        for label, job in (
            ("one episode in SQL", jobs.ONE_IN_SQL),
            ("one episode in Polars", jobs.ONE_IN_POLARS),
            ("validate", jobs.VALIDATE),
            ("export", jobs.EXPORT),
            ("a full pass", jobs.PASS),
        ):
            programs = [
                ours(job, folder, forget(folder / ".derived" / "arrays")) for folder in folders
            ]
            growth(f"{label}, 10k to 100k", *interleaved(programs, self.runs))


ours = partial(Program, sys.executable)


def forget(*folders):
    return lambda: [shutil.rmtree(folder, ignore_errors=True) for folder in folders]


@cache
def reference_python():
    script = ROOT / "tests" / "conformance" / "reference-python"
    return subprocess.run([script], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def duration(seconds):
    return f"{seconds:.3g} s" if seconds > 0.001 else f"{seconds * 1e6:.3g} µs"


def versus(job, mine, name, peer, target):
    print(
        f"{job:<36}{duration(mine.seconds):>9} {mine.resident:>5.0f} MB | {name:<12}"
        f"{duration(peer.seconds):>9} {peer.resident:>5.0f} MB | "
        f"{peer.seconds / mine.seconds:.3g}x faster (target {target})",
        flush=True,
    )


def over_floor(job, mine, name, floor, target):
    print(
        f"{job:<36}{duration(mine.seconds):>9} {mine.resident:>5.0f} MB | {name:<14}"
        f"{duration(floor.seconds):>9} | {mine.seconds / floor.seconds:.3g}x its time, "
        f"{mine.private:.0f} MB private (target {target})",
        flush=True,
    )


def growth(job, small, large):
    print(
        f"{job:<36}{duration(small.seconds):>9} to {duration(large.seconds)} "
        f"({large.seconds / small.seconds:.2g}x) | private memory {small.private:.0f} to "
        f"{large.private:.0f} MB ({large.private / small.private:.2g}x)",
        flush=True,
    )


def main():
    groups = [
        "admission",
        "inputs",
        "effects",
        "episodes",
        "views",
        "evaluate",
        "convert",
        "scaling",
        "floors",
        "tumour",
        "scoring",
        "writing",
        "workers",
        "carried",
        "remote",
    ]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", action="append", choices=groups)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--simulated", type=int, default=1_000_000, help="episodes to build")
    parser.add_argument("--work", type=Path, help="keep the generated data (20 GB) here")
    parser.add_argument(
        "--data", type=Path, default=ROOT.parent / "shared" / "data", help="the real test data"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        work = (options.work or Path(temporary)).resolve()
        bench = Bench(work, options.data, options.runs, options.simulated)
        for group in options.only or groups:
            if group in ("evaluate", "convert", "tumour") and not options.data.exists():
                print(f"{group}: skipped, since {options.data} is not there")
            else:
                getattr(bench, group)()


main()
