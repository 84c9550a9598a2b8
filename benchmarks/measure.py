"""This module times a program and measures its peak memory. It works only on Linux."""

import os
import re
import statistics
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    seconds: float
    resident: float  # peak MB, with mapped files
    private: float  # peak MB, without them


@dataclass
class Program:
    python: str
    code: str
    cache: Path
    prepare: Callable[[], object] = lambda: None
    env: dict[str, str] = field(default_factory=dict)

    def run(self) -> Usage:
        self.prepare()
        os.sync()  # so that one job does not pay for the writes of the last
        env = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
        env |= {"DOTIME_CACHE": str(self.cache), "DATASETS_CACHE": str(self.cache / "datasets")}
        env |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
        env |= self.env
        private, ended, start = [0], threading.Event(), time.perf_counter()
        command = [self.python, "-I", "-c", self.code]
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as process:
            watcher = threading.Thread(target=_watch, args=(process.pid, private, ended))
            watcher.start()
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
            ended.set()
            watcher.join()
        if status:
            raise SystemExit(f"this job failed:\n{self.code}")
        return Usage(float(output or seconds), usage.ru_maxrss * 1024 / 1e6, max(private) / 1e6)


def _watch(pid, samples, ended):
    while not ended.wait(0.02):
        try:
            status = Path(f"/proc/{pid}/status").read_text()
        except OSError:
            return
        samples += [int(kb) * 1024 for kb in re.findall(r"RssAnon:\s*(\d+)", status)]


def interleaved(programs: list[Program], runs: int) -> list[Usage]:
    """Each program's medians, from taking turns."""
    rounds = [[program.run() for program in programs] for _ in range(runs)]
    by_program = zip(*rounds, strict=True)
    return [Usage(*map(statistics.median, zip(*each, strict=True))) for each in by_program]
